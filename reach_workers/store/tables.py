"""The tables, for building queries, and the row of the audit. The migrations create tables and indexes."""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, column, func, literal_column, table

from reach_workers.results.summary import json_text

JSON_COLUMNS = ("roles", "arguments", "detail")
LAST_MOMENT = 253_402_300_799_999  # the end of the year 9999, and well within a BIGINT
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class AuditRow(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The chain's hash covers these fields in this order: a change needs a new `keyring.FORMAT`."""

    seq: int = 0
    at: int
    event: str
    call_id: str | None = None
    trace_id: str | None = None
    parent_id: str | None = None
    req_id: str | None = None
    step: int | None = None
    agent_id: str | None = None
    user_id: str | None = None
    roles: str | None = None
    tool_name: str | None = None
    decision: str | None = None
    rule: str | None = None
    arguments: str | None = None
    status: str | None = None
    error_type: str | None = None
    error_message: str | None = None
    executed: str | None = None
    preview: str | None = None
    result_bytes: int | None = None
    wait_ms: int | None = None
    run_ms: int | None = None
    attempts: int | None = None
    cost: float | None = None
    worker: str | None = None
    actor: str | None = None
    detail: str | None = None
    sealed: bytes | None = None  # the unmasked arguments: encrypted when the row joins the chain
    team: str | None = None  # see `Call`; None is the platform
    caller_team: str | None = None
    tool_version: str | None = None  # `Tool.version`


def hashed(values: Sequence[Any]) -> tuple[Any, ...]:
    """What the chain covers of a row. Without a version, or teams, it is hashed as before there were any."""
    if values[-1] is not None:
        return tuple(values)
    return tuple(values[:-3] if values[-2] is None and values[-3] is None else values[:-1])


def new_row(event: str, actor: str | None, detail: dict[str, Any], **columns: Any) -> AuditRow:
    """A row about something that happens now, in the store itself."""
    row = AuditRow(at=now_ms(), event=event, actor=actor, detail=json_text(detail), **columns)
    make_storable(row)
    return row


def make_storable(row: AuditRow) -> None:
    """Spell out the characters, and clamp the numbers, that a database would refuse."""
    for name in AuditRow.__struct_fields__:
        value = getattr(row, name)
        if isinstance(value, str):
            setattr(row, name, storable_text(value))
        elif isinstance(value, int):
            setattr(row, name, max(0, min(value, LAST_MOMENT)))


def storable_text(text: str) -> str:
    return text.replace("\0", "\\u0000").encode(errors="backslashreplace").decode()


def row_as_json(row: Mapping[Any, Any]) -> dict[str, Any]:
    shown = {"time": iso_time(row["at"]), **row}
    for name in JSON_COLUMNS:
        if shown[name] is not None:
            shown[name] = json_value(shown[name])
    shown["roles"] = shown["roles"] or []
    return shown


def json_value(text: str | bytes) -> Any:
    """Text that is not JSON, as in an edited row or an unreadable event, is shown as it stands."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: datetime) -> int:
    """A time without a zone is UTC, as are the times that the audit shows."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MILLISECOND


def iso_time(ms: int | None) -> str | None:
    if ms is None:
        return None
    return (_EPOCH + ms * _MILLISECOND).isoformat(timespec="milliseconds").replace("+00:00", "Z")


events = table("audit_events", *map(column, (*AuditRow.__struct_fields__, "hash")))
call_logs = table("call_logs", *map(column, ("seq", "at", "text")))
outbox = table("webhook_outbox", *map(column, ("id", "call_id", "body", "attempts", "due_at")))
activity = table(
    "tool_activity",
    *map(
        column,
        ("span", "tool", "error", "at", "calls", "timed", "wait_ms", "run_ms", "slowest_ms", "example"),
    ),
)
api_keys = table(
    "api_keys",
    *map(column, ("id", "hash", "kind", "name", "created_at", "created_by", "expires_at", "revoked_at")),
)
memories = table(
    "memories",
    *map(column, ("id", "space", "text", "source", "part", "model", "vector")),
    *map(column, ("created_at", "used_at", "archived_at")),
)
connections = table(
    "connections", *map(column, ("upstream", "user_id", "version", "sealed", "refreshing_until"))
)
account_providers = table("account_providers", *map(column, ("id", "sealed")))
memory_terms = table("memory_terms", *map(column, ("space", "term", "id")))


def involves(teams: Collection[str]) -> ColumnElement[bool]:
    """The rows in which one of these teams is the owner or the caller."""
    names = list(map(storable_text, teams))
    return events.c.team.in_(names) | events.c.caller_team.in_(names)


def joined_a_trace(c: Any) -> ColumnElement[bool]:
    """The rows that the index of traces holds: all but the calls that are a trace of their own."""
    joined: ColumnElement[bool] = c.trace_id != func.coalesce(c.call_id, literal_column("''"))
    return joined
