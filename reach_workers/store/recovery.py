"""What the database can give back to an emptied Redis, and the calls that were lost with it."""

from typing import Any

import msgspec
from sqlalchemy import exists, literal_column, select

from reach_workers.store.budgets import BudgetStore
from reach_workers.store.database import StoreDatabase, run
from reach_workers.store.tables import AuditRow, events, now_ms

Backup = dict[str, dict[str, str]]  # Redis's key -> field -> value

_LOST = "Redis lost its data before the call's end was stored. It may have run: check before you repeat it."
_OF_AN_OPEN_CALL = ("approval_requested", "connection_requested", "approved", "retried")
_OF_THAT_EVENT = ("seq", "at", "event", "detail", "preview", "sealed", "cost", "hash")


class RecoveryStore:
    def __init__(self, database: StoreDatabase) -> None:
        self._database = database
        self.budgets = BudgetStore(database)

    def is_replacement(self, epoch: str) -> bool:
        """Whether this stream is new here, and another came before it."""
        with self._database.read() as connection:
            known = [row[0] for row in run(connection, "SELECT epoch FROM stream_positions")]
        return bool(known) and epoch not in known

    def save(self, backup: Backup) -> None:
        with self._database.write() as connection:
            run(connection, "DELETE FROM redis_backup")
            run(connection, "INSERT INTO redis_backup VALUES (?)", msgspec.json.encode(backup).decode())

    def load(self) -> Backup:
        with self._database.read() as connection:
            row = run(connection, "SELECT content FROM redis_backup").fetchone()
        return msgspec.json.decode(row[0], type=Backup) if row else {}

    def endings_of_open_calls(self) -> list[AuditRow]:
        """A `finished` row, yet to be stored, for each call that the audit knows and that has none."""
        later, c = events.alias("later"), events.c
        ended = exists().where(later.c.call_id == c.call_id, later.c.event == "finished")
        in_the_index = c.event != literal_column("'finished'")
        kept = [column for column in c if column.name not in _OF_THAT_EVENT]
        query = select(*kept).where(in_the_index, c.event.in_(_OF_AN_OPEN_CALL), ~ended).order_by(c.seq)
        with self._database.read() as connection:
            latest = {row["call_id"]: dict(row) for row in connection.execute(query).mappings()}
        # Even a call that awaited approval may have been approved and run, in events that were lost.
        ending: dict[str, Any] = {
            "status": "error",
            "error_type": "Unavailable",
            "error_message": _LOST,
            "executed": "unknown",
        }
        return [AuditRow(at=now_ms(), event="finished", **row | ending) for row in latest.values()]
