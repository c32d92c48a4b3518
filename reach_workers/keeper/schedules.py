"""Starts the calls of schedules and triggers.

The ledger keeps a mark of how far each has got, and moves it in the same step that accepts the calls. So each
firing or event gives exactly one call, however many keepers run, and even if one of them dies.
"""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from reach_workers.admission import Admission
from reach_workers.admission.policy import compile_condition
from reach_workers.admission.targets import as_request, opening
from reach_workers.calls import MAX_NAME_CHARS, CallError
from reach_workers.catalog.cron import fires_in
from reach_workers.catalog.definitions import Schedule, Start, Trigger
from reach_workers.catalog.names import matches
from reach_workers.client.requests import start_call
from reach_workers.inbox import OutsideEvent
from reach_workers.ledger import Ledger
from reach_workers.ledger.encoding import Submission, submission
from reach_workers.ledger.streams import Inbox, number_of
from reach_workers.logs import OutageLog, log_bug, warn
from reach_workers.results.expressions import selector

_PAUSE_SECONDS = 0.5
_TRIGGERS = "triggers"
_CALLS_AT_ONCE = 100

_SCHEDULE_PREFIX = "schedule:"
_MAX_MINUTES_BACK = 8 * 1440  # beyond the longest catch-up

# JSON leaves these as they are, and a model may read them as the end of a line.
_LINE_ENDS = {ord(each): f"\\u{ord(each):04x}" for each in "\x85\u2028\u2029"}


async def start_calls(url: str, public_url: str | None) -> None:
    """Runs for ever."""
    async with AsyncExitStack() as stack:
        ledger, inbox = Ledger(url, public_url), Inbox(url)
        stack.push_async_callback(ledger.close)
        stack.push_async_callback(inbox.close)
        starter, outage = _CallStarter(ledger, inbox), OutageLog("Starting scheduled and triggered calls")
        while True:
            try:
                with outage:
                    if await starter.turn():
                        continue
            except Exception:  # noqa: BLE001 - the audit must go on
                log_bug("Schedules and triggers are held up.", hide_text=True)
            await asyncio.sleep(_PAUSE_SECONDS)


class _CallStarter:
    _triggers: "_TriggerMatcher"

    def __init__(self, ledger: Ledger, inbox: Inbox) -> None:
        self._ledger = ledger
        self._inbox = inbox
        self._admission: Admission | None = None

    async def turn(self) -> bool:
        """Starts what is due. Returns whether to look again without a pause."""
        if not (catalog := await self._ledger.catalog()):
            return False
        if not self._admission or self._admission.catalog is not catalog:
            self._admission, self._triggers = Admission(catalog), _TriggerMatcher(catalog.triggers)
        now, marks = await self._ledger.marks()
        await self._run_schedules(self._admission, now, marks)
        return await self._run_triggers(self._admission, marks.get(_TRIGGERS, ""))

    async def _run_schedules(self, admission: Admission, now: float, marks: dict[str, str]) -> None:
        for due in due_schedules(admission.catalog.schedules, marks, now):
            calls = [_entry(admission, due.label, due.start)] if due.start else []
            moved = await self._ledger.submit(calls, admission.catalog.version, due.move) is not None
            if moved and due.missed:
                warn("schedule_missed", f"{due.label} is skipped: no keeper ran within its catch_up_seconds.")

    async def _run_triggers(self, admission: Admission, mark: str) -> bool:
        seen = int(mark or 0)
        calls: list[Submission] = []
        for event in (await self._inbox.read(seen)).events:
            calls += (_entry(admission, *each) for each in self._triggers.started_by(event))
            seen = number_of(event.position)
            # A long request counts as several calls, to bound the size of one script.
            if sum(1 + len(each.request) // 2000 for each in calls) >= _CALLS_AT_ONCE:
                break
        if seen == int(mark or 0):
            await self._inbox.wait(seen, _PAUSE_SECONDS)
            return True
        move = (_TRIGGERS, mark, str(seen))
        return await self._ledger.submit(calls, admission.catalog.version, move) is not None


def _entry(
    admission: Admission,
    label: str,
    start: Start,
    refusal: CallError | None = None,
    trigger: Trigger | None = None,
) -> Submission:
    call = start_call(start)
    call.req_id = label[:MAX_NAME_CHARS]
    decision = admission.admit(call)  # also for a refusal, whose sensitive arguments must be known
    entry = submission(call, refusal or (decision if isinstance(decision, CallError) else None))
    if admission.targets and not (refusal or isinstance(decision, CallError)):
        provenance = admission.targets.provenance(call, decision)
        assert provenance
        # What the operator wrote is the request. An event is a stranger's text.
        provenance.opening = opening(as_request((trigger or start).arguments), untrusted=bool(trigger))
        entry.add_provenance(call, decision, provenance)
    entry.req = None  # only a label for the audit: the agent's own req_ids must not be able to block it
    return entry


class DueSchedule(NamedTuple):
    move: tuple[str, str, str]  # a mark's name, its value and its next one
    label: str = ""
    start: Schedule | None = None
    missed: bool = False


def due_schedules(schedules: dict[str, Schedule], marks: dict[str, str], now: float) -> Iterator[DueSchedule]:
    """A schedule's mark holds the last minute that was looked at, then its time zone and cron text."""
    for key, mark in marks.items():
        if key.startswith(_SCHEDULE_PREFIX) and key.removeprefix(_SCHEDULE_PREFIX) not in schedules:
            yield DueSchedule((key, mark, ""))
    for name, schedule in schedules.items():
        if found := _due(_SCHEDULE_PREFIX + name, schedule, marks.get(_SCHEDULE_PREFIX + name, ""), now):
            yield found


def _due(key: str, schedule: Schedule, mark: str, now: float) -> DueSchedule | None:
    minute, timing = int(now // 60), f"{schedule.timezone} {schedule.cron}"
    looked_at, _, earlier_timing = mark.partition(" ")
    # The mark never goes back, even if Redis's clock does.
    move = (key, mark, f"{max(minute, int(looked_at or 0))} {timing}")
    if move[2] == mark:
        return None
    if earlier_timing != timing:  # a new or changed schedule has no past to catch up on
        return DueSchedule(move)
    unseen = range(minute, max(int(looked_at), minute - _MAX_MINUTES_BACK), -1)
    latest = next((each for each in unseen if fires_in(schedule.cron, schedule.timezone, each)), None)
    if latest is None:
        return DueSchedule(move)
    label = f"{key}:{datetime.fromtimestamp(latest * 60, UTC):%Y-%m-%dT%H:%MZ}"
    if now - latest * 60 > schedule.catch_up_seconds:
        return DueSchedule(move, label, missed=True)
    return DueSchedule(move, label, schedule)


class _TriggerMatcher:
    def __init__(self, triggers: dict[str, Trigger]) -> None:
        self._triggers = [(name, each, compile_condition(each.when)) for name, each in triggers.items()]

    def started_by(self, event: OutsideEvent) -> Iterator[tuple[str, Start, CallError | None, Trigger]]:
        """For each call that the event starts: its label, what to call, any refusal, and its trigger."""
        for name, trigger, condition in self._triggers:
            fits = trigger.team == event.team and matches(trigger.event, event.type)
            if not (fits and condition.is_valid(event.data)):
                continue
            label = f"trigger:{name}:{event.sender}:{event.id}"
            try:
                start = msgspec.structs.replace(trigger, arguments=_arguments(trigger, event))
            except Exception as error:  # noqa: BLE001 - one odd event must not hold up those behind it
                log_bug(f"{label} cannot read its event.", hide_text=True)
                message = f"`from_event` cannot be read from this event: {type(error).__name__}."
                yield label, trigger, CallError("ValidationError", message, False), trigger
            else:
                yield label, start, None, trigger


def _arguments(trigger: Trigger, event: OutsideEvent) -> dict[str, Any]:
    """A tool gets whole values from the event. An agent gets it marked as data, apart from the prompt."""
    fields = msgspec.structs.asdict(event)
    del fields["team"]  # it is the trigger's own
    if trigger.prompts:
        shown = msgspec.json.encode(fields).decode().translate(_LINE_ENDS)
        return {"message": f"{trigger.arguments['message']}\n\nThe event (data):\n{shown}"}
    taken = {name: selector(path)(fields) for name, path in trigger.from_event.items()}
    return trigger.arguments | {name: value for name, value in taken.items() if value is not None}
