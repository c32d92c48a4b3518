"""Sending and following events from outside, within an agent's grants. The gateway uses this too."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from reach_workers.admission import Admission
from reach_workers.admission.refusal import quoted
from reach_workers.catalog.definitions import AgentPolicy
from reach_workers.catalog.names import matches
from reach_workers.errors import Denied
from reach_workers.inbox import OLDEST, NewEvent, OutsideEvent, Page, Receipt
from reach_workers.ledger.inbox import Inbox, number_of
from reach_workers.ledger.link import twice

# A follower's grants are looked up again this often, and it gets a page, which may be empty.
_POLL_SECONDS = 2


class Events:
    def __init__(self, url: str, admission: Callable[[], Awaitable[Admission]]) -> None:
        self._url = url
        self._admission = admission
        self._inbox = Inbox(url)

    async def close(self) -> None:
        await self._inbox.close()

    async def send(self, agent: str | None, event: NewEvent) -> Receipt:
        if not matches((await self._grants(agent)).sends_events, event.type):
            raise Denied(f"Agent {agent!r} may not send {quoted(event.type)}: see its `sends_events`.")
        sent = OutsideEvent(id=event.id, type=event.type, data=event.data, sender=agent or "")
        return await twice(lambda: self._inbox.add(sent))

    async def follow(self, agent: str | None, after: str | None, types: str | None) -> AsyncGenerator[Page]:
        """The first page comes at once. Raises `Denied` or `Unavailable`, also later on."""
        wanted = tuple(each.strip() for each in (types or "*").split(","))
        inbox = Inbox(self._url)
        try:
            while True:
                page = await _page(inbox, after)
                if not (granted := (await self._grants(agent)).follows_events):
                    raise Denied(f"Agent {agent!r} may not follow events: see its `follows_events`.")
                events = [e for e in page.events if matches(granted, e.type) and matches(wanted, e.type)]
                yield Page(events, after := page.position, page.gap_until)
                await inbox.wait(number_of(after), _POLL_SECONDS)
        finally:
            await inbox.close()

    async def _grants(self, agent: str | None) -> AgentPolicy:
        admission = await self._admission()
        if objection := admission.objection(agent, None, ()):
            raise Denied(objection)
        return admission.catalog.agents[agent or ""]


async def _page(inbox: Inbox, after: str | None) -> Page:
    number = None if after is None else 0 if after == OLDEST else number_of(after)
    epoch, dropped, last, events = await inbox.read(number)
    if number is None:
        return Page([], f"{epoch}-{last}")
    oldest = f"{epoch}-{dropped}"
    # Another epoch, or a number from the future, means that Redis has lost its data since.
    if after != OLDEST and not (after == f"{epoch}-{number}" and dropped <= number <= last):
        return Page([], oldest, oldest)
    return Page(events, events[-1].position if events else f"{epoch}-{max(number, dropped)}")
