"""Counts finished calls by tool, error and time, so that no chart has to scan the audit.

A call is in exactly one row for its tool, and in one for the whole fleet. Rows begin 15 seconds wide, merge
into wider ones as they age, and go after a day. They are written in the transaction that stores the events.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

from msgspec import Struct
from sqlalchemy import BigInteger, Connection, cast, func, select, text

from reach_workers.store.causes import FAILURES, PAUSED_DETAIL, cause_of
from reach_workers.store.database import StoreDatabase
from reach_workers.store.tables import AuditRow, activity, events, now_ms

FLEET = ""  # in place of a tool's name

_HELD = "CircuitOpen"  # the effect of other calls' errors, and never a cause
_OUT_OF_TIME = ("Expired", "RateLimited", "Overloaded", "Cancelled")
_LONGEST_MS = 30 * 86_400_000  # so that no sum can overflow
_ADD = """INSERT INTO tool_activity AS old
(span, tool, error, at, calls, timed, wait_ms, run_ms, slowest_ms, example)
{} ON CONFLICT (span, tool, error, at) DO UPDATE SET
calls = old.calls + excluded.calls, timed = old.timed + excluded.timed,
wait_ms = old.wait_ms + excluded.wait_ms, run_ms = old.run_ms + excluded.run_ms, example = excluded.example,
slowest_ms = CASE WHEN old.slowest_ms > excluded.slowest_ms THEN old.slowest_ms ELSE excluded.slowest_ms END
"""
_ADD_ROWS = _ADD.format("VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")
_ADD_COLUMNS = _ADD.format(
    f"SELECT * FROM unnest(%b::bigint[], %b::text[], %b::text[], {'%b::bigint[], ' * 6}%b::text[])"
)
_FOLD = text(
    _ADD.format(
        """SELECT :wider, tool, error, at / :wider * :wider,
        sum(calls), sum(timed), sum(wait_ms), sum(run_ms), max(slowest_ms), max(example)
        FROM tool_activity WHERE span = :span AND at < :before GROUP BY 2, 3, 4"""
    )
)
_DROP = text("DELETE FROM tool_activity WHERE span = :span AND at < :before")

_Sums = dict[tuple[str, str, int], list[Any]]  # tool, error, step -> the columns from `calls` on

_c = activity.c
_ADDITIVE = (_c.calls, _c.timed, _c.wait_ms, _c.run_ms)
_RATE_STEPS = 4


class Window(NamedTuple):
    title: str
    step_ms: int
    steps: int

    def start(self, now: int) -> int:
        """When the window begins. Its last step is the one under way."""
        return (now // self.step_ms - self.steps + 1) * self.step_ms


WINDOWS = {
    "5m": Window("5 minutes", 15_000, 20),
    "1h": Window("hour", 120_000, 30),
    "24h": Window("24 hours", 3_600_000, 24),
}
RECENT = WINDOWS["5m"]


class EntryRows(Protocol):
    rows: list[AuditRow]
    tools: list[str | None]  # for each row, the real tool that it is about


class ActivityWriter:
    def __init__(self) -> None:
        self._folded: dict[Window, int] = {}

    def add(self, connection: Connection, entries: Iterable[EntryRows]) -> None:
        """Counts the finished calls among these rows. The transaction must hold the write lock."""
        step = RECENT.step_ms
        sums = _with_fleet(_sum(entries, step))
        if records := [(step, tool, error, at * step, *each) for (tool, error, at), each in sums.items()]:
            _write(connection, records)
            self._age(connection, now_ms())

    def _age(self, connection: Connection, now: int) -> None:
        """Merges old rows into wider ones. Safe to skip or repeat: readers add up rows of every width."""
        windows = list(WINDOWS.values())
        for window, wider in zip_longest(windows, windows[1:]):
            step = (wider or window).step_ms
            before = window.start(now) // step * step
            if self._folded.get(window) != before:
                self._folded[window] = before
                aged = {"span": window.step_ms, "before": before}
                if wider:
                    connection.execute(_FOLD, aged | {"wider": step})
                connection.execute(_DROP, aged)


def _sum(entries: Iterable[EntryRows], step: int) -> _Sums:
    """Uses plain lists, since every event passes here. A made-up tool name counts for the fleet only."""
    sums: _Sums = {}
    for entry in entries:
        for tool, row in zip(entry.tools, entry.rows, strict=True):
            if row.event != "finished":
                continue
            error = _error_key(row.error_type, row) if row.error_type else ""
            key = ((tool and row.tool_name) or FLEET, error, row.at // step)
            each = sums.get(key) or sums.setdefault(key, [0, 0, 0, 0, 0, ""])
            each[0] += 1
            if row.error_type:
                each[5] = row.call_id or ""
            wait, run = row.wait_ms or 0, row.run_ms or 0
            if (row.attempts or (wait and _gave_up_waiting(row))) and wait + run < _LONGEST_MS:
                each[1] += 1
                each[2] += wait
                each[3] += run
                if wait + run > each[4]:
                    each[4] = wait + run
    return sums


def _gave_up_waiting(row: AuditRow) -> bool:
    """Of the calls that never ran, only these say how fast a tool is. A refusal or a pause says nothing."""
    return row.error_type in _OUT_OF_TIME and row.detail != PAUSED_DETAIL


def _error_key(error_type: str, row: AuditRow) -> str:
    """The error's type, followed by its cause where the type alone would suggest another."""
    cause = cause_of(error_type, partial(getattr, row))
    return error_type if cause == _read_error_key(error_type)[1] else f"{error_type}/{cause}"


@cache
def _read_error_key(key: str) -> tuple[str, str]:
    error_type, _, cause = key.partition("/")
    return error_type, cause or cause_of(error_type, lambda _: None)


def _is_failure(key: str) -> bool:
    return _read_error_key(key)[1] in FAILURES


def _with_fleet(sums: _Sums) -> _Sums:
    alike: dict[tuple[str, str, int], list[list[Any]]] = {}
    for (_, error, at), each in sums.items():
        alike.setdefault((FLEET, error, at), []).append(each)
    for key, parts in alike.items():
        *additive, slowest, examples = zip(*parts, strict=True)
        sums[key] = [*map(sum, additive), max(slowest), max(examples)]
    return sums


def _write(connection: Connection, records: list[tuple[Any, ...]]) -> None:
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        driver.executemany(_ADD_ROWS, records)
    else:
        driver.execute(_ADD_COLUMNS, list(map(list, zip(*records, strict=True))))


class CallStats(Struct, gc=False):
    calls: int = 0
    failed: int = 0
    refused: int = 0
    timed: int = 0  # the calls that waited or ran
    wait_ms: int = 0
    run_ms: int = 0
    slowest_ms: int = 0
    held: int = 0  # the failed calls that a circuit breaker refused

    def add(self, error: str, calls: int, timed: int, wait_ms: int, run_ms: int, slowest_ms: int) -> None:
        self.calls += calls
        if error and _is_failure(error):
            self.failed += calls
            self.held += calls if error == _HELD else 0
        elif error:
            self.refused += calls
        self.timed += timed
        self.wait_ms += wait_ms
        self.run_ms += run_ms
        self.slowest_ms = max(self.slowest_ms, slowest_ms)

    @property
    def succeeded(self) -> int:
        return self.calls - self.failed - self.refused

    @property
    def mean_wait_ms(self) -> float:
        return self.wait_ms / (self.timed or 1)

    @property
    def mean_run_ms(self) -> float:
        return self.run_ms / (self.timed or 1)

    @property
    def mean_ms(self) -> float:
        return self.mean_wait_ms + self.mean_run_ms


class ErrorGroup(Struct):
    """Errors of one type and cause. The message and the trace are those of a recent one."""

    type: str
    calls: int = 0
    call_id: str = ""
    message: str | None = None
    trace_id: str | None = None


class ActivityHistory(NamedTuple):
    window: Window
    now: int
    steps: list[CallStats]
    total: CallStats
    errors: list[ErrorGroup]  # failures, then `CircuitOpen`, then refusals; the most frequent first

    @classmethod
    def empty(cls, window: Window, now: int) -> "ActivityHistory":
        return cls(window, now, [CallStats() for _ in range(window.steps)], CallStats(), [])

    @property
    def rate(self) -> float:
        """Calls a second over the last few steps: in the shortest window, about a minute."""
        step = self.window.step_ms
        ms = (_RATE_STEPS - 1) * step + self.now % step
        return sum(each.calls for each in self.steps[-_RATE_STEPS:]) * 1000 / ms


class ActivityReader:
    def __init__(self, database: StoreDatabase) -> None:
        self._database = database

    def totals(self, now: int, only: str | None = None) -> dict[str, CallStats]:
        """The totals of every tool that was called in the shortest window."""
        sums = (*(cast(func.sum(each), BigInteger) for each in _ADDITIVE), func.max(_c.slowest_ms))
        recent = select(_c.tool, _c.error, *sums).where(_c.span == RECENT.step_ms, _c.at >= RECENT.start(now))
        recent = recent if only is None else recent.where(_c.tool == only)
        found: defaultdict[str, CallStats] = defaultdict(CallStats)
        with self._database.read() as connection:
            for tool, *figures in connection.execute(recent.group_by(_c.tool, _c.error)).all():
                found[tool].add(*figures)
        return dict(found)

    def histories(self, tools: Collection[str], window: Window, now: int) -> dict[str, ActivityHistory]:
        """The history of each of these tools, and under `FLEET` that of the whole fleet."""
        start = window.start(now)
        found = {tool: ActivityHistory.empty(window, now) for tool in (*tools, FLEET)}
        spans = [each.step_ms for each in WINDOWS.values() if each.step_ms <= window.step_ms]
        query = select(_c.tool, _c.at, _c.example, _c.error, *_ADDITIVE, _c.slowest_ms)
        query = query.where(_c.span.in_(spans), _c.tool.in_(found), _c.at >= start).order_by(_c.at)
        errors: dict[tuple[str, str], ErrorGroup] = {}
        with self._database.read() as connection:
            for tool, at, example, error, calls, *times in connection.execute(query).all():
                # Redis's clock may be a little ahead of ours.
                step = min((at - start) // window.step_ms, window.steps - 1)
                found[tool].steps[step].add(error, calls, *times)
                found[tool].total.add(error, calls, *times)
                if error:
                    alike = errors.setdefault((tool, error), ErrorGroup(_read_error_key(error)[0]))
                    alike.calls, alike.call_id = alike.calls + calls, example
            _add_messages(connection, errors.values())
        for (tool, _), alike in sorted(
            errors.items(), key=lambda it: (not _is_failure(it[0][1]), it[0][1] == _HELD, -it[1].calls)
        ):
            found[tool].errors.append(alike)
        return found


def _add_messages(connection: Any, errors: Collection[ErrorGroup]) -> None:
    c = events.c
    query = select(c.call_id, c.event, c.error_message, c.trace_id)
    rows = connection.execute(query.where(c.call_id.in_({each.call_id for each in errors})))
    ended = {row.call_id: row[2:] for row in rows if row.event == "finished"}
    for each in errors:
        each.message, each.trace_id = ended.get(each.call_id, (None, None))
