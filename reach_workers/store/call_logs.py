"""The logs of calls: what each attempt printed, stored under the audit row that tells how it ended.

They are no part of the audit's chain, so that they can be removed long before their rows.
"""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, delete, select

from reach_workers.events import AttemptLog, CallLog
from reach_workers.store.database import StoreDatabase, insert_many
from reach_workers.store.tables import AuditRow, call_logs, storable_text, to_ms

KEPT_FOR = timedelta(days=14)

_REMOVED_AT_ONCE = 1000  # the write lock is held meanwhile
_ENDS_AN_ATTEMPT = ("finished", "retried", "connection_requested")

Event = dict[str, Any]


def store_logs(connection: Connection, logs: Iterable[tuple[AuditRow, str]]) -> None:
    """After the rows have joined the chain. One that has no number was stored before, with its log."""
    if new := [(row.seq, row.at, storable_text(text)) for row, text in logs if row.seq]:
        insert_many(connection, call_logs, new)


def remove_logs(database: StoreDatabase, before: datetime) -> int:
    oldest = select(call_logs.c.seq).where(call_logs.c.at < to_ms(before)).limit(_REMOVED_AT_ONCE)
    with database.write() as connection:
        return connection.execute(delete(call_logs).where(call_logs.c.seq.in_(oldest))).rowcount


def read_logs(
    database: StoreDatabase, events: Iterable[Event], teams: Collection[str] | None
) -> dict[str, CallLog]:
    """By call id, for audit rows that are oldest first.

    A team reads only the logs of its own tools: a traceback shows the owner's code, and a printed line may
    show what the result leaves out.
    """
    ends = [each for each in events if each["event"] in _ENDS_AN_ATTEMPT]
    ends = [each for each in ends if teams is None or each["team"] in teams]
    wanted = select(call_logs.c.seq, call_logs.c.text).where(call_logs.c.seq.in_(row["seq"] for row in ends))
    with database.read() as connection:
        texts = {row.seq: row.text for row in connection.execute(wanted)}
    logs: dict[str, CallLog] = {}
    for row in ends:
        log = logs.setdefault(row["call_id"], CallLog(row["call_id"], row["tool_name"], row["status"], []))
        log.status = row["status"] if row["event"] == "finished" else "pending"
        attempt = _attempt(row, texts.get(row["seq"], ""))
        if log.attempts and log.attempts[-1].attempt == attempt.attempt:  # it ended before its next attempt
            attempt.text = log.attempts.pop().text + attempt.text
        log.attempts.append(attempt)
    return logs


def _attempt(row: Event, text: str) -> AttemptLog:
    error = row["error_type"] and f"{row['error_type']}: {row['error_message']}"
    return AttemptLog(row["attempts"] or 0, row["time"], row["tool_version"], error, text)
