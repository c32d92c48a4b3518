"""What the keeper does when it meets a Redis for the first time."""

from reach_workers.ledger.fleet import FleetIdentity
from reach_workers.store import AuditStore


class Recovery:
    def __init__(self, identity: FleetIdentity, store: AuditStore) -> None:
        self._identity = identity
        self._store = store
        self._epoch: str | None = None

    async def follow(self, epoch: str) -> None:
        """Call this before storing each batch of events, with their stream's epoch."""
        if epoch != self._epoch:
            await self._identity.claim_for_database(self._store.has_stored)
            self._epoch = epoch
