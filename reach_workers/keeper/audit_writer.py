"""Moves events from Redis into the store, exactly once.

The store records the stream's position in the same transaction as the rows, and skips what lies before it.
So a batch may be read twice, by a second keeper or after a crash, and leaves Redis only once it is stored.
"""

import asyncio
import sys
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from reach_workers.keeper.metrics import EventCounters
from reach_workers.keeper.recovery import Recovery
from reach_workers.keeper.rows import prepare
from reach_workers.keeper.tracing import SpanExporter
from reach_workers.ledger.streams import EventBatch, EventStream
from reach_workers.logs import OutageLog
from reach_workers.store import AuditStore
from reach_workers.store.tables import iso_time, now_ms

GATHER_SECONDS = 0.075
# A batch costs as much as some dozens of events, so a steady flow is gathered for longer.
BUSY_GATHER_SECONDS = 0.25
_BUSY_ENTRIES = 32
RETRY_SECONDS = 0.5
DRAIN_SECONDS = 15

_encode_lines = msgspec.json.Encoder().encode_lines


class AuditWriter:
    def __init__(
        self,
        stream: EventStream,
        store: AuditStore,
        recovery: Recovery,
        counters: EventCounters,
        with_webhooks: bool,
        tracing: SpanExporter | None = None,
    ) -> None:
        self._stream = stream
        self._store = store
        self._recovery = recovery
        self._counters = counters
        self._with_webhooks = with_webhooks
        self._tracing = tracing
        self._outage = OutageLog("Storing events")
        self._busy = False

    async def run(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            if not await self._write_batch():
                gather = BUSY_GATHER_SECONDS if self._busy else GATHER_SECONDS
                await pause(stop, RETRY_SECONDS if self._outage.ongoing else gather)
        deadline = time.monotonic() + DRAIN_SECONDS
        while await self._write_batch() and time.monotonic() < deadline:
            pass

    async def _write_batch(self) -> bool:
        """Move one batch. True when more is waiting."""
        with self._outage:
            if self._outage.ongoing:  # cheaper than masking a whole batch only to fail again
                await asyncio.to_thread(self._store.check)
            batch = await self._stream.read()
            await self._recovery.follow(batch.epoch)
            self._busy = len(batch.entries) >= _BUSY_ENTRIES
            if batch.entries:
                await asyncio.to_thread(self._store_batch, batch)
                await self._stream.trim(batch)
            return batch.full
        return False

    def _store_batch(self, batch: EventBatch) -> None:
        entries = [prepare(entry_id, payload, self._with_webhooks) for entry_id, payload in batch.entries]
        stored = self._store.append(batch.epoch, entries, [log for entry in entries for log in entry.logs])
        self._counters.add(stored)
        if self._tracing and stored:  # the others were exported by the keeper that stored them
            self._tracing.add(payload for entry_id, payload in batch.entries if entry_id >= stored[0].id)
        _print_rows([row for entry in stored for row in entry.rows])


async def pause(stop: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)


def _print_rows(rows: list[Any]) -> None:
    """Prints the rows as JSON lines, changing them in place. On a terminal they would only be noise."""
    if not rows or sys.stdout.isatty():
        return
    for row in rows:
        _as_logged(row)
    # One `logging` record per event would cost more than storing it.
    start = f'\n{{"time":"{iso_time(now_ms())}","level":"info","process":"keeper","action":"audit",'
    lines = (b"\n" + _encode_lines(rows)).replace(b"\n{", start.encode())
    with suppress(OSError):  # a closed pipe or a full log disk must not stop the audit
        sys.stdout.buffer.write(lines[1:])
        sys.stdout.buffer.flush()


def _as_logged(row: Any) -> None:
    row.sealed = None
    row.arguments = row.arguments and Raw(row.arguments)
    row.roles = row.roles and Raw(row.roles)
    row.detail = row.detail and Raw(row.detail)
