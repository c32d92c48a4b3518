"""The audit store: what the keeper appends to, and the searches with which people read it."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from cryptography.exceptions import InvalidTag
from sqlalchemy import ColumnElement, Select, literal_column, or_, select

from reach_workers.errors import ReachError
from reach_workers.events import CallLog
from reach_workers.settings import Settings
from reach_workers.store.activity import ActivityReader, ActivityWriter, EntryRows
from reach_workers.store.call_logs import read_logs, remove_logs, store_logs
from reach_workers.store.chain import Chain, prune, verify
from reach_workers.store.connections import ConnectionStore
from reach_workers.store.database import StoreDatabase, run
from reach_workers.store.keyring import Keyring
from reach_workers.store.keys import Keys
from reach_workers.store.memory import MemoryStore
from reach_workers.store.outbox import WebhookMessage, WebhookOutbox, enqueue
from reach_workers.store.recovery import RecoveryStore
from reach_workers.store.replays import ReplayStore
from reach_workers.store.report import ReportBuilder
from reach_workers.store.tables import (
    LAST_MOMENT,
    AuditRow,
    events,
    involves,
    joined_a_trace,
    json_value,
    new_row,
    row_as_json,
    storable_text,
    to_ms,
)

_c = events.c
_SHOWN = [column for column in _c if column.name not in ("sealed", "hash")]
# Those that usually leave the fewest rows come first.
_EXACT = ("call_id", "trace_id", "error_type", "event", "user_id", "tool_name", "agent_id", "status")

MAX_PAGE = 1000
_EXPORT_PAGE = 200
_POSITION = "SELECT ms, number FROM stream_positions WHERE epoch = ?"
_MOVE_POSITION = """INSERT INTO stream_positions (epoch, ms, number) VALUES (?, ?, ?)
ON CONFLICT (epoch) DO UPDATE SET ms = excluded.ms, number = excluded.number"""

_FIRST_SLICE = 20_000  # rows
_LARGEST_SLICE = 160_000  # after any number of empty slices, the next may be one that must be read whole
_BROWSE_SECONDS = 0.08


@dataclass(frozen=True, kw_only=True)
class Filters:
    """All that are given must match. `since` is inclusive and `until` is not."""

    call_id: str | None = None
    trace_id: str | None = None
    tool_name: str | None = None
    agent_id: str | None = None
    user_id: str | None = None
    event: str | None = None
    status: str | None = None
    error_type: str | None = None
    team: str | None = None  # as the owner or the caller
    since: datetime | None = None
    until: datetime | None = None
    # Each is some columns, and a glob that one of them must match in any case. No index serves these.
    globs: tuple[tuple[tuple[str, ...], str], ...] = ()


def page_query(
    filters: Filters,
    past: tuple[int, int] | None,
    limit: int | None,
    *,
    newest_first: bool,
    force_index: bool,
) -> Select[Any]:
    """Rows in order of time, starting after the row whose (at, seq) is `past`.

    `force_index` forces the best filter's index on SQLite, which has no statistics to choose one by.
    """
    # `+ 0` keeps a planner from walking the whole time index for the few rows of one id.
    at = _c.at if filters.call_id is None and filters.trace_id is None else _c.at + literal_column("0")
    first, last = filters.since and to_ms(filters.since), filters.until and to_ms(filters.until) - 1
    query = select(*_SHOWN).where(*_matches(filters, force_index), *_hints(filters)).limit(limit)
    # One bound at each end: SQLite would use one of two, and not always the nearer.
    if past and newest_first:
        last = past[0] if last is None else min(last, past[0])
        query = query.where(or_(at < past[0], _c.seq < past[1]))
    elif past:
        first = max(first or 0, past[0])
        query = query.where(or_(at > past[0], _c.seq > past[1]))
    query = query if first is None else query.where(at >= first)
    query = query if last is None else query.where(at <= last)
    return query.order_by(at.desc(), _c.seq.desc()) if newest_first else query.order_by(at, _c.seq)


def _matches(filters: Filters, force_index: bool) -> Iterator[ColumnElement[bool]]:
    given = {name: value for name in _EXACT if (value := getattr(filters, name)) is not None}
    leading = next((name for name in given if (name, given[name]) != ("event", "finished")), None)
    for name, value in given.items():
        # No index serves an expression.
        column = literal_column(f"+{name}") if force_index and name != leading else _c[name]
        yield column == storable_text(value)
    if filters.team is not None:
        yield involves([filters.team])
    for names, glob in filters.globs:
        yield or_(*(_fits(_c[name], storable_text(glob), force_index) for name in names))


def _fits(column: ColumnElement[Any], glob: str, sqlite: bool) -> ColumnElement[bool]:
    """Only `*` is special in the glob."""
    if not sqlite:
        return column.ilike(re.sub(r"[\\%_]", r"\\\g<0>", glob).replace("*", "%"), escape="\\")
    # SQLite's LIKE knows the cases of ASCII letters only.
    cases = ({each, each.lower()[0], each.upper()[0]} for each in glob)
    pattern = ("*" if "*" in each else f"[{''.join(each)}]" if each != {"^"} else "^" for each in cases)
    return column.bool_op("GLOB")("".join(pattern))


def _hints(filters: Filters) -> Iterator[ColumnElement[bool]]:
    """Conditions that change no answer, but let a partial index apply."""
    if filters.trace_id is not None:
        trace_id = storable_text(filters.trace_id)
        yield or_(_c.call_id == trace_id, (_c.trace_id == trace_id) & joined_a_trace(_c))
    if filters.status == "error":
        yield _c.error_type.is_not(None)
    if filters.event not in (None, "finished") or filters.status not in (None, "success", "error"):
        yield _c.event != literal_column("'finished'")


class StreamEntry(EntryRows, Protocol):
    id: tuple[int, int]
    webhooks: list[WebhookMessage]


E = TypeVar("E", bound=StreamEntry)


class AuditStore:
    """Synchronous and safe to share between threads. Raises `Unavailable` while the database is away."""

    def __init__(self, database_url: str, secret_key: str, *old_keys: str) -> None:
        self._database = StoreDatabase(database_url)
        self._chain = Chain(Keyring(secret_key, *old_keys))
        self._teams: tuple[str, ...] | None = None
        self._buckets = ActivityWriter()
        self.activity = ActivityReader(self._database)
        self.keys = Keys(self._database, self._chain)
        self.connections = ConnectionStore(self._database, self._chain)
        self.memories = MemoryStore(self._database)
        self.recovery = RecoveryStore(self._database)
        self.replays = ReplayStore(self._database, self._chain)
        self.outbox = WebhookOutbox(self._database, self._chain)

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(settings.database_url, *settings.secret_keys)

    def of_teams(self, teams: tuple[str, ...]) -> Self:
        """The same store, whose searches, traces and exports find only the rows of these teams."""
        narrowed = copy(self)
        narrowed._teams = teams
        return narrowed

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self) -> None:
        """Raises unless the database answers and its audit was written with our secret key."""
        with self._database.read() as connection:
            self._chain.check_key(connection)

    def append(self, epoch: str, entries: Sequence[E], logs: Iterable[tuple[AuditRow, str]] = ()) -> list[E]:
        """Store, and return, the entries that lie past the position recorded for this stream."""
        with self._database.write() as connection:
            position = run(connection, _POSITION, epoch).fetchone() or (0, 0)
            fresh = [entry for entry in entries if entry.id > position]
            if fresh:
                self._chain.append(connection, chain.from_iterable(entry.rows for entry in fresh))
                store_logs(connection, logs)
                enqueue(connection, [message for entry in fresh for message in entry.webhooks])
                self._buckets.add(connection, fresh)
                run(connection, _MOVE_POSITION, epoch, *fresh[-1].id)
        return fresh

    def has_stored(self, epoch: str) -> bool:
        """Whether any event of this stream has been stored here."""
        with self._database.read() as connection:
            return run(connection, _POSITION, epoch).fetchone() is not None

    def search(
        self, filters: Filters | None = None, before: int | None = None, limit: int = 50
    ) -> list[dict[str, Any]]:
        """Newest first, at most MAX_PAGE. For the next page, pass the last event's `seq` as `before`."""
        past = None if before is None else (self.time_of(before), min(max(before, 0), LAST_MOMENT))
        limit = max(0, min(limit, MAX_PAGE))
        return self._fetch(filters, past, limit, newest_first=True)

    def trace(self, trace_id: str) -> list[dict[str, Any]]:
        """Every event of one trace, oldest first."""
        return self._fetch(Filters(trace_id=trace_id), None, None)

    def call_log(self, call_id: str) -> CallLog | None:
        """None until an attempt at the call has ended, and for the call of another team's tool."""
        return self.call_logs(self._fetch(Filters(call_id=call_id), None, None)).get(call_id)

    def call_logs(self, events: Iterable[dict[str, Any]]) -> dict[str, CallLog]:
        """By call id, the logs of the calls in these events, which are oldest first."""
        return read_logs(self._database, events, self._teams)

    def prune_logs(self, before: datetime) -> int:
        """Remove some of the logs that are older than `before`, and count them. Repeat until 0."""
        return remove_logs(self._database, before)

    def export(self, filters: Filters | None = None) -> Iterator[dict[str, Any]]:
        """Oldest first. No connection is held between pages, so a slow reader blocks nothing."""
        past = None
        while True:
            page = self._fetch(filters, past, _EXPORT_PAGE)
            if len(page) < _EXPORT_PAGE:
                yield from page
                return
            past = page[-1]["at"], page[-1]["seq"]
            yield from page

    def report(
        self, since: datetime, until: datetime, top: int = 5, team: str | None = None
    ) -> dict[str, Any]:
        """The figures of `reach report`, all of one moment of the database."""
        with self._database.read() as connection:
            return ReportBuilder(connection, since, until, top, team).build()

    def verify(self, anchor: str | None = None) -> dict[str, Any]:
        """`{ok, rows, anchor, problems}`, where a problem is `{row, kind, message}`."""
        with self._database.read() as connection:
            return verify(connection, self._chain, anchor)

    def reveal(self, call_id: str, admin: str) -> dict[str, Any] | None:
        """A call's unmasked arguments, or None for an unknown call. The caller has checked `admin`."""
        sealed = select(events).where(
            events.c.call_id == storable_text(call_id), events.c.sealed.is_not(None)
        )
        with self._database.write() as connection:
            self._chain.check_key(connection)
            row = max(connection.execute(sealed), key=lambda each: each.seq, default=None)
            if row is None:
                return None
            arguments = self._unseal(row.seq, row.sealed)
            call = {"call_id": row.call_id, "trace_id": row.trace_id, "tool_name": row.tool_name}
            record = new_row("arguments_revealed", admin, {"row": row.seq}, team=row.team, **call)
            self._chain.append(connection, [record])
        return call | {"arguments": arguments}

    def prune(self, before: datetime) -> int:
        """Remove some of the rows that are older than `before`, and count them. Repeat until 0."""
        with self._database.write() as connection:
            return prune(connection, self._chain, to_ms(before))

    def _unseal(self, seq: int, sealed: bytes) -> Any:
        try:
            return json_value(self._chain.keyring.unseal(seq, sealed))
        except InvalidTag:
            problem = f"The arguments in row {seq} were changed, or need a key that is not set."
            raise ReachError(f"{problem} Run `reach audit verify`.") from None

    def _fetch(
        self,
        filters: Filters | None,
        past: tuple[int, int] | None,
        limit: int | None,
        newest_first: bool = False,
    ) -> list[dict[str, Any]]:
        force_index = self._database.is_sqlite
        query = page_query(
            filters or Filters(), past, limit, newest_first=newest_first, force_index=force_index
        )
        if self._teams is not None:
            query = query.where(involves(self._teams))
        with self._database.read() as connection:
            rows = connection.execute(query)
            names = list(rows.keys())
            return [row_as_json(dict(zip(names, row, strict=True))) for row in rows]

    def time_of(self, seq: int) -> int:
        """The time of this row, or of the nearest before it; 0 if there is none."""
        nearest = select(events.c.at).where(events.c.seq <= min(max(seq, 0), LAST_MOMENT))
        with self._database.read() as connection:
            return connection.scalar(nearest.order_by(events.c.seq.desc()).limit(1)) or 0


class SearchPage(NamedTuple):
    events: list[dict[str, Any]]
    before: int | None = None  # the page is full: go on before this row
    until: datetime | None = None  # time ran out: go on before this moment


def browse(store: AuditStore, filters: Filters, before: int | None, limit: int) -> SearchPage:
    """A search for the console, which answers quickly whatever is asked.

    No index serves every combination of filters. So this goes back a slice at a time, and stops when its
    time is spent. The page says where to go on.
    """
    deadline = time.monotonic() + _BROWSE_SECONDS
    newest = store.search(Filters(until=filters.until), before, 1)
    row, rows, until = newest[0]["seq"] if newest else 0, _FIRST_SLICE, filters.until
    events: list[dict[str, Any]] = []
    while True:
        began, row = time.monotonic(), row - rows
        edge = _edge(store, row, filters.since)
        events += store.search(replace(filters, since=edge or filters.since, until=until), before, limit)
        if len(events) >= limit:
            return SearchPage(events[:limit], before=events[limit - 1]["seq"])
        if not edge:
            return SearchPage(events)
        until = min(until or edge, edge, key=to_ms)
        if time.monotonic() > deadline and until is not filters.until:  # going on must get further
            return SearchPage(events, until=until)
        if time.monotonic() - began < _BROWSE_SECONDS / 8:
            rows = min(2 * rows, _LARGEST_SLICE)


def _edge(store: AuditStore, row: int, since: datetime | None) -> datetime | None:
    """The time of this row; None if the search ends before it gets there."""
    at = store.time_of(row)
    if not at or (since and at <= to_ms(since)):
        return None
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=at)
