"""Moves events from Redis into the store, exactly once.

The store records the stream's position in the same transaction as the rows, and skips what lies before it.
So a batch may be read twice, by a second keeper or after a crash, and leaves Redis only once it is stored.
"""

import asyncio
import time
from contextlib import suppress

from reach_workers.keeper import audit_log
from reach_workers.keeper.outage import Outage
from reach_workers.keeper.rows import prepare
from reach_workers.keeper.tally import Tally
from reach_workers.keeper.tracing import Tracing
from reach_workers.ledger.streams import EventBatch, EventStream
from reach_workers.store import AuditStore

GATHER_SECONDS = 0.075
# A batch costs as much as some dozens of events, so a steady flow is gathered for longer.
BUSY_GATHER_SECONDS = 0.25
_BUSY_ENTRIES = 32
RETRY_SECONDS = 0.5
DRAIN_SECONDS = 15


class Mover:
    def __init__(
        self,
        stream: EventStream,
        store: AuditStore,
        tally: Tally,
        with_notices: bool,
        tracing: Tracing | None = None,
    ) -> None:
        self._stream = stream
        self._store = store
        self._tally = tally
        self._with_notices = with_notices
        self._tracing = tracing
        self._outage = Outage("Storing events")
        self._busy = False

    async def run(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            if not await self._move():
                gather = BUSY_GATHER_SECONDS if self._busy else GATHER_SECONDS
                await pause(stop, RETRY_SECONDS if self._outage.ongoing else gather)
        deadline = time.monotonic() + DRAIN_SECONDS
        while await self._move() and time.monotonic() < deadline:
            pass

    async def _move(self) -> bool:
        """Move one batch. True when more is waiting."""
        with self._outage:
            if self._outage.ongoing:  # cheaper than masking a whole batch only to fail again
                await asyncio.to_thread(self._store.check)
            batch = await self._stream.read()
            self._busy = len(batch.entries) >= _BUSY_ENTRIES
            if batch.entries:
                await asyncio.to_thread(self._keep, batch)
                await self._stream.trim(batch)
            return batch.full
        return False

    def _keep(self, batch: EventBatch) -> None:
        entries = [prepare(entry_id, payload, self._with_notices) for entry_id, payload in batch.entries]
        stored = self._store.append(batch.epoch, entries)
        self._tally.add(stored)
        if self._tracing and stored:  # the others were exported by the keeper that stored them
            self._tracing.add(payload for entry_id, payload in batch.entries if entry_id >= stored[0].id)
        audit_log.write_lines([row for entry in stored for row in entry.rows])


async def pause(stop: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)
