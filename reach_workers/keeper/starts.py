"""Starts the calls of schedules and triggers.

How far each has got is a mark in the ledger, which moves in the same step that accepts the calls. So a firing
or an event gives one call, however many keepers run, wherever one dies, and whatever becomes of the call.
"""

import asyncio
import logging
from contextlib import AsyncExitStack

from reach_workers.admission import Admission
from reach_workers.calls import MAX_NAME_CHARS, CallError
from reach_workers.catalog.definitions import Start
from reach_workers.client.requests import start_call
from reach_workers.keeper import schedules
from reach_workers.keeper.outage import Outage
from reach_workers.keeper.triggers import Triggers
from reach_workers.ledger import Ledger
from reach_workers.ledger.encoding import Submission, submission
from reach_workers.ledger.streams import Inbox, number_of
from reach_workers.logs import log, warn

_PAUSE_SECONDS = 0.5
_TRIGGERS = "triggers"
_CALLS_AT_ONCE = 100


async def start_calls(url: str, public_url: str | None) -> None:
    """Runs for ever."""
    async with AsyncExitStack() as stack:
        ledger, inbox = Ledger(url, public_url), Inbox(url)
        stack.push_async_callback(ledger.close)
        stack.push_async_callback(inbox.close)
        starter, outage = _Starter(ledger, inbox), Outage("Starting scheduled and triggered calls")
        while True:
            try:
                with outage:
                    if await starter.turn():
                        continue
            except Exception as error:  # the audit must go on
                log("starts_failed", f"Schedules and triggers are held up: {error!r}", logging.ERROR)
            await asyncio.sleep(_PAUSE_SECONDS)


class _Starter:
    _triggers: Triggers

    def __init__(self, ledger: Ledger, inbox: Inbox) -> None:
        self._ledger = ledger
        self._inbox = inbox
        self._admission: Admission | None = None

    async def turn(self) -> bool:
        """Whether to go straight on."""
        if not (catalog := await self._ledger.catalog()):
            return False
        if not self._admission or self._admission.catalog is not catalog:
            self._admission, self._triggers = Admission(catalog), Triggers(catalog.triggers)
        now, marks = await self._ledger.marks()
        await self._fire(self._admission, now, marks)
        return await self._react(self._admission, marks.get(_TRIGGERS, ""))

    async def _fire(self, admission: Admission, now: float, marks: dict[str, str]) -> None:
        for due in schedules.due(admission.catalog.schedules, marks, now):
            calls = [_entry(admission, due.label, due.start)] if due.start else []
            moved = await self._ledger.submit(calls, admission.catalog.version, due.move) is not None
            if moved and due.missed:
                warn("schedule_missed", f"{due.label} is skipped: no keeper ran within its catch_up_seconds.")

    async def _react(self, admission: Admission, mark: str) -> bool:
        seen = int(mark or 0)
        calls: list[Submission] = []
        for event in (await self._inbox.read(seen)).events:
            calls += (_entry(admission, *each) for each in self._triggers.started_by(event))
            seen = number_of(event.position)
            if sum(1 + len(each.request) // 2000 for each in calls) >= _CALLS_AT_ONCE:
                break
        if seen == int(mark or 0):
            await self._inbox.wait(seen, _PAUSE_SECONDS)
            return True
        move = (_TRIGGERS, mark, str(seen))
        return await self._ledger.submit(calls, admission.catalog.version, move) is not None


def _entry(admission: Admission, label: str, start: Start, refusal: CallError | None = None) -> Submission:
    call = start_call(start)
    call.req_id = label[:MAX_NAME_CHARS]
    decision = admission.admit(call)  # also for a refusal, whose sensitive arguments must be known
    entry = submission(call, refusal or (decision if isinstance(decision, CallError) else None))
    entry.req = None  # only a label for the audit: the agent's own req_ids must not be able to block it
    return entry
