"""Noticing an emptied Redis, and repairing it from the database.

An emptied Redis gives its audit stream a new epoch. `ledger/lua/recovery.lua` lists what is restored.
"""

import asyncio
import logging

from reach_workers.keeper.metrics import EventCounters
from reach_workers.keeper.rows import PreparedEntry
from reach_workers.ledger import Ledger
from reach_workers.ledger.budgets import SavedAmount
from reach_workers.ledger.fleet import FleetIdentity
from reach_workers.logs import log
from reach_workers.store import AuditStore
from reach_workers.store.recovery import Backup
from reach_workers.store.tables import new_row

_BEFORE_ANY_EVENT = (0, 1)


class Recovery:
    def __init__(
        self, identity: FleetIdentity, ledger: Ledger, store: AuditStore, counters: EventCounters
    ) -> None:
        self._identity = identity
        self._ledger = ledger
        self._store = store
        self._counters = counters
        self._epoch: str | None = None
        self._saved: Backup | None = None
        self._saved_amounts: list[SavedAmount] = []

    async def follow(self, epoch: str) -> None:
        """Call this before storing each batch, so that what the audit shows has also been backed up."""
        if epoch != self._epoch:
            await self._identity.claim_for_database(self._store.has_stored)
            if await asyncio.to_thread(self._store.recovery.is_replacement, epoch):
                await self._repair(epoch)
            else:
                await self._ledger.restore(None)
            self._epoch = epoch
        state = await self._ledger.back_up(epoch)
        if state is not None and state != self._saved:
            await asyncio.to_thread(self._store.recovery.save, state)
            self._saved = state
        await self._back_up_budgets(epoch)

    async def _back_up_budgets(self, epoch: str) -> None:
        more = True
        while more:
            changed, more = await self._ledger.budgets.unsaved(epoch, self._saved_amounts)
            if changed:
                await asyncio.to_thread(self._store.recovery.budgets.save, changed)
            self._saved_amounts = changed

    async def _repair(self, epoch: str) -> None:
        saved = await asyncio.to_thread(self._store.recovery.load)
        amounts = await asyncio.to_thread(self._store.recovery.budgets.load)
        await self._ledger.restore(saved, amounts)
        lost = await asyncio.to_thread(self._store.recovery.endings_of_open_calls)
        restored = {key.removeprefix("reach:"): len(fields) for key, fields in saved.items()}
        if not any(saved.get("reach:owners", {}).values()):  # a fleet without teams
            restored.pop("owners", None)
        restored |= {"budgets": len(amounts)} if amounts else {}
        rows = [new_row("redis_emptied", None, {"lost_calls": len(lost), "restored": restored}), *lost]
        # As the new stream's first entry, it is stored once, however many keepers try.
        entry = PreparedEntry(_BEFORE_ANY_EVENT, rows, [], [row.tool_name for row in rows])
        self._counters.add(await asyncio.to_thread(self._store.append, epoch, [entry]))
        message = f"Redis was emptied. Limits and budgets are restored. Calls closed as lost: {len(lost)}."
        log("redis_emptied", message, logging.ERROR)
