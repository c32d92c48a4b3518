"""API keys, checked in memory.

Each process holds the hash of every valid key, and follows both the database and its mirror in Redis. So no
request waits on the database, an unknown key adds nothing to memory, and either source may be away.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from reach_workers.errors import Unavailable
from reach_workers.gateway.auth.who import Identity, Unauthenticated
from reach_workers.gateway.poller import Poller
from reach_workers.gateway.signing import Signer
from reach_workers.ledger.gateway_state import KeyMirror
from reach_workers.store import AuditStore
from reach_workers.store.database import Database
from reach_workers.store.keys import key_hash
from reach_workers.store.valid_keys import KeyList, ValidKey, read_valid_keys

_INVALID = "The key is unknown, expired or revoked."
_PATIENCE = 1.0  # for news of a key that may just have been made


def mirror_signer(secret_key: str) -> Signer:
    """Access to Redis alone must not be enough to make up an admin's key."""
    return Signer(secret_key, "key mirror")


class KeyIndex:
    def __init__(
        self, redis_url: str, database_url: str, secret_key: str, store: Callable[[], AuditStore]
    ) -> None:
        self._database_url = database_url
        self._database: Database | None = None
        self._store = store
        self._thread = ThreadPoolExecutor(1)  # its own, so that slow audit searches delay no revocation
        self._mirror = KeyMirror(redis_url)
        self._signer = mirror_signer(secret_key)
        self._stamp: bytes | None = None
        self._mirrored: KeyList | None = None
        self._list: KeyList | None = None
        self._revoked: dict[str, str] = {}
        self._by_hash: dict[str, Identity] = {}
        self._by_id: dict[str, Identity] = {}
        self._from_database = Poller("Reading keys from the database", self._follow_database)
        self._from_redis = Poller("Sharing keys through Redis", self._follow_mirror)

    @property
    def loaded(self) -> bool:
        return self._list is not None

    async def run(self) -> None:
        try:
            await asyncio.gather(self._from_database.run(), self._from_redis.run())
        finally:
            await self._mirror.close()
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def identify(self, key: str) -> Identity:
        digest = key_hash(key)
        if digest not in self._by_hash and key.startswith("reach_"):
            await self.catch_up()
        return self._valid(self._by_hash.get(digest))

    async def by_id(self, key_id: str) -> Identity:
        """For a session that was opened with this key."""
        if key_id not in self._by_id:
            await self.catch_up()
        return self._valid(self._by_id.get(key_id))

    async def catch_up(self) -> None:
        await asyncio.wait([self._from_database.next_round()], timeout=_PATIENCE)
        if not self._from_database.healthy:
            await asyncio.wait([self._from_redis.next_round()], timeout=_PATIENCE)

    def _valid(self, identity: Identity | None) -> Identity:
        if identity and identity.expires_at > time.time():
            return identity
        if not self.loaded:
            raise Unavailable("The gateway cannot check keys: its database is away, and Redis has no copy.")
        raise Unauthenticated(_INVALID)

    async def _follow_database(self) -> None:
        loop = asyncio.get_running_loop()
        current = await loop.run_in_executor(self._thread, self._read_database)
        if current is not self._list:
            self._adopt(current)
            self._from_redis.next_round()
        if len(self._by_id) < len(current.keys):
            overdue = {key.id: self._revoked[key.id] for key in current.keys if key.id in self._revoked}
            await loop.run_in_executor(self._thread, self._record_revocations, overdue)

    def _read_database(self) -> KeyList:
        self._database = self._database or Database(self._database_url)
        return read_valid_keys(self._database, self._list)

    def _record_revocations(self, revocations: dict[str, str]) -> None:
        """Those that were made while the database was away."""
        for key_id, actor in revocations.items():
            self._store().keys.revoke(key_id, actor)

    async def _follow_mirror(self) -> None:
        if (stamp := await self._mirror.stamp()) != self._stamp:
            signed, revoked = await self._mirror.read()
            self._stamp, self._mirrored = stamp, self._signer.read(signed, KeyList)
            self._revoked |= revoked
            self._adopt(self._list)
        ours, theirs = self._list, self._mirrored
        if theirs and not self._from_database.healthy:
            if not ours or theirs.version > ours.version:
                self._adopt(theirs)
        elif ours and (not theirs or theirs.version != ours.version):
            await self._mirror.write(self._signer.sign(ours))

    def _adopt(self, keys: KeyList | None) -> None:
        valid = [key for key in keys.keys if key.id not in self._revoked] if keys else []
        self._list = keys
        self._by_id = {key.id: _identity(key) for key in valid}
        self._by_hash = {key.hash: self._by_id[key.id] for key in valid}


def _identity(key: ValidKey) -> Identity:
    expires_at = float("inf") if key.expires_at is None else key.expires_at / 1000
    if key.kind == "agent":
        return Identity(agent=key.name, key_id=key.id, expires_at=expires_at)
    return Identity(person=key.name, key_id=key.id, expires_at=expires_at)
