"""Webhooks that wait to be sent. They enter in the same transaction as their audit rows."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from reach_workers.store.chain import Chain
from reach_workers.store.database import StoreDatabase
from reach_workers.store.tables import new_row, now_ms, outbox


class WebhookMessage(NamedTuple):
    call_id: str
    body: str


class WebhookDelivery(NamedTuple):
    id: str
    call_id: str
    body: str
    attempts: int  # before this one


def enqueue(connection: Connection, webhooks: Sequence[WebhookMessage]) -> None:
    for message in webhooks:
        fresh = {"id": f"msg_{secrets.token_hex(16)}", "attempts": 0, "due_at": now_ms()}
        connection.execute(insert(outbox), message._asdict() | fresh)


class WebhookOutbox:
    def __init__(self, database: StoreDatabase, chain: Chain) -> None:
        self._database = database
        self._chain = chain

    def claim(self, limit: int, seconds: float) -> list[WebhookDelivery]:
        """Take what is due. It is due again after `seconds`, in case this keeper dies."""
        due = select(outbox).where(outbox.c.due_at <= now_ms()).order_by(outbox.c.due_at).limit(limit)
        with self._database.read() as connection:
            if not connection.execute(due).first():
                return []
        with self._database.write() as connection:
            claimed = [WebhookDelivery(*row[:4]) for row in connection.execute(due)]
            taken = update(outbox).where(outbox.c.id.in_([each.id for each in claimed]))
            connection.execute(taken.values(attempts=outbox.c.attempts + 1, due_at=_in(seconds)))
        return claimed

    def postpone(self, delivery: WebhookDelivery, seconds: float) -> None:
        with self._database.write() as connection:
            connection.execute(update(outbox).where(outbox.c.id == delivery.id).values(due_at=_in(seconds)))

    def remove(self, delivery: WebhookDelivery, failure: str | None = None) -> None:
        """Forget a delivery. One that was given up leaves an audit row."""
        with self._database.write() as connection:
            connection.execute(delete(outbox).where(outbox.c.id == delivery.id))
            if failure:
                detail = {"reason": failure, "attempts": delivery.attempts + 1}
                self._chain.append(
                    connection, [new_row("webhook_failed", None, detail, call_id=delivery.call_id)]
                )


def _in(seconds: float) -> int:
    return now_ms() + int(seconds * 1000)
