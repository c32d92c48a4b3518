"""The transport of a trusted service, which holds the Redis URL and states its own agent."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from reach_workers.admission import Admission
from reach_workers.admission.errors import quoted
from reach_workers.calls import OnProgress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import AgentPolicy
from reach_workers.catalog.names import matches
from reach_workers.client.requests import read_request
from reach_workers.client.session import LedgerClient
from reach_workers.client.tools import search_tools
from reach_workers.client.transport import Download, NewTrace, PendingApproval, ToolInfo
from reach_workers.errors import Denied
from reach_workers.events import Note
from reach_workers.file import File, Handle
from reach_workers.file_store import FileOwner, FileStore
from reach_workers.inbox import OLDEST, EventPage, NewEvent, OutsideEvent, Receipt
from reach_workers.ledger.connection import retry_once
from reach_workers.ledger.encoding import Owner
from reach_workers.ledger.streams import Inbox, number_of
from reach_workers.settings import Settings

_PEOPLE_ONLY = "Approvals are for people. Go through the gateway with a person's key: Reach(url, key=...)."


class RedisTransport:
    def __init__(self, url: str, agent: str | None, settings: Settings) -> None:
        self._settings = settings
        self._session = LedgerClient(url, settings.get("PUBLIC_URL"))
        self._owner = Owner(agent)
        self._events = EventAccess(url, self._session.admission)

    async def call(
        self, fields: dict[str, Any], wait: float | None, on_progress: OnProgress | None
    ) -> Result:
        fields["agent_id"] = self._owner.agent
        return await self._session.call(*read_request(fields), wait=wait, on_progress=on_progress)

    async def wait(self, call_id: str, timeout: float | None, on_progress: OnProgress | None) -> Result:
        return await self._session.wait(call_id, self._owner, timeout, on_progress=on_progress)

    async def cancel(self, call_id: str) -> Result:
        return await self._session.cancel(call_id, self._owner)

    async def tools(
        self, user: str | None, query: str | None, k: int | None, group: str | None
    ) -> list[ToolInfo]:
        admission = await self._session.admission()
        return await search_tools(admission, self._owner.agent, user, query=query, k=k, group=group)

    async def begin(self, trace: NewTrace) -> str:
        return await self._session.begin(self._owner.agent, trace)

    async def annotate(self, notes: list[Note]) -> None:
        await self._session.annotate(self._owner.agent, notes)

    async def reserve(self, wanted: Reservation) -> Allowance:
        return await self._session.reserve(self._owner.agent, wanted)

    async def send_event(self, event: NewEvent) -> Receipt:
        return await self._events.send(self._owner.agent, event)

    def follow(self, after: str | None, types: str | None) -> AsyncGenerator[EventPage]:
        return self._events.follow(self._owner.agent, after, types)

    async def upload(self, file: File, user: str | None) -> Handle:
        return await self._files.upload(await self._file_owner(user), file.name, file.type, file.stream())

    @asynccontextmanager
    async def download(self, file_id: str, user: str | None) -> AsyncIterator[Download]:
        handle = await self._files.for_download(file_id, await self._file_owner(user))
        yield handle.name, self._files.read(handle)

    @cached_property
    def _files(self) -> FileStore:
        return FileStore(self._settings, self._session.ledger)

    async def _file_owner(self, user: str | None) -> FileOwner:
        if objection := (await self._session.admission()).objection(self._owner.agent, user, ()):
            raise Denied(objection)
        return FileOwner(self._owner.agent or "", user)

    async def approvals(self) -> list[PendingApproval]:
        raise Denied(_PEOPLE_ONLY)

    async def decide(self, call_id: str, approve: bool, reason: str | None) -> Result:
        raise Denied(_PEOPLE_ONLY)

    async def close(self) -> None:
        await self._events.close()
        await self._session.close()


# A follower's grants are looked up again this often, and it gets a page, which may be empty.
_POLL_SECONDS = 2


class EventAccess:
    """Sending and following events from outside, within an agent's grants. The gateway uses this too."""

    def __init__(self, url: str, admission: Callable[[], Awaitable[Admission]]) -> None:
        self._url = url
        self._admission = admission
        self._inbox = Inbox(url)

    async def close(self) -> None:
        await self._inbox.close()

    async def send(self, agent: str | None, event: NewEvent) -> Receipt:
        grants = await self._grants(agent)
        if not matches(grants.sends_events, event.type):
            raise Denied(f"Agent {agent!r} may not send {quoted(event.type)}: see its `sends_events`.")
        sent = OutsideEvent(
            id=event.id, type=event.type, data=event.data, sender=agent or "", team=grants.team
        )
        return await retry_once(lambda: self._inbox.add(sent))

    async def follow(
        self, agent: str | None, after: str | None, types: str | None
    ) -> AsyncGenerator[EventPage]:
        """The first page comes at once. Raises `Denied` or `Unavailable`, also later on."""
        wanted = tuple(each.strip() for each in (types or "*").split(","))
        inbox = Inbox(self._url)
        try:
            while True:
                page = await _page(inbox, after)
                grants = await self._grants(agent)
                if not (granted := grants.follows_events):
                    raise Denied(f"Agent {agent!r} may not follow events: see its `follows_events`.")
                own = (event for event in page.events if event.team == grants.team)
                events = [e for e in own if matches(granted, e.type) and matches(wanted, e.type)]
                yield EventPage(events, after := page.position, page.gap_until)
                await inbox.wait(number_of(after), _POLL_SECONDS)
        finally:
            await inbox.close()

    async def _grants(self, agent: str | None) -> AgentPolicy:
        admission = await self._admission()
        if objection := admission.objection(agent, None, ()):
            raise Denied(objection)
        return admission.catalog.agents[agent or ""]


async def _page(inbox: Inbox, after: str | None) -> EventPage:
    number = None if after is None else 0 if after == OLDEST else number_of(after)
    epoch, dropped, last, events = await inbox.read(number)
    if number is None:
        return EventPage([], f"{epoch}-{last}")
    oldest = f"{epoch}-{dropped}"
    # Another epoch, or a number from the future, means that Redis has lost its data since.
    if after != OLDEST and not (after == f"{epoch}-{number}" and dropped <= number <= last):
        return EventPage([], oldest, oldest)
    return EventPage(events, events[-1].position if events else f"{epoch}-{max(number, dropped)}")
