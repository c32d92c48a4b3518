"""API keys: checking them in memory, and creating and revoking them.

The database holds each key's hash, and Redis a signed copy of that list (the mirror). Every gateway process
polls both. So no request waits on the database, and keys keep working while either one is down.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from typing import TypeVar

from reach_workers.errors import ConfigError, ReachError, Unavailable
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.signing import Signer
from reach_workers.ledger.gateway_state import KeyMirror
from reach_workers.logs import log, warn
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.database import StoreDatabase
from reach_workers.store.keys import KeyList, Kind, Record, ValidKey, key_hash, read_valid_keys

_INVALID = "The key is unknown, expired or revoked."
_CATCH_UP_SECONDS = 1.0  # how long to wait for news of a key that may have just been created

_POLL_SECONDS = 1.0
_SHORTEST_GAP = 0.1

T = TypeVar("T")


class KeyIndex:
    """The valid keys, as this process knows them. `run` keeps them up to date."""

    def __init__(
        self, redis_url: str, database_url: str, secret_key: str, store: Callable[[], AuditStore]
    ) -> None:
        self._database_url = database_url
        self._database: StoreDatabase | None = None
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

    async def run(self, redis_is_ours: asyncio.Event) -> None:
        async def share() -> None:
            await redis_is_ours.wait()
            await self._from_redis.run()

        try:
            await asyncio.gather(self._from_database.run(), share())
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
        """Waits for one more poll, so that a key works as soon as it is created."""
        await asyncio.wait([self._from_database.next_round()], timeout=_CATCH_UP_SECONDS)
        if not self._from_database.healthy:
            await asyncio.wait([self._from_redis.next_round()], timeout=_CATCH_UP_SECONDS)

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
        self._database = self._database or StoreDatabase(self._database_url)
        return read_valid_keys(self._database, self._list)

    def _record_revocations(self, revocations: dict[str, str]) -> None:
        """Stores the revocations that reached only Redis, because the database was down."""
        for key_id, actor in revocations.items():
            self._store().keys.revoke(key_id, actor)

    async def _follow_mirror(self) -> None:
        """Trusts the mirror while the database is down, and otherwise keeps the mirror up to date."""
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


class Poller:
    """Repeats `work` every second, or sooner on request, but never more than ten times a second."""

    def __init__(self, title: str, work: Callable[[], Awaitable[None]]) -> None:
        self._title = title
        self._work = work
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._failing = False
        self._worked_at = float("-inf")

    @property
    def healthy(self) -> bool:
        return not self._failing and time.monotonic() - self._worked_at < 2 * _POLL_SECONDS

    def next_round(self) -> asyncio.Future[None]:
        """Done when a round that begins after now has ended, well or not. Shared: do not cancel it."""
        self._wanted.set()
        return self._next

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            this, self._next = self._next, asyncio.get_running_loop().create_future()
            await self._round()
            this.set_result(None)
            await asyncio.sleep(_SHORTEST_GAP)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS - _SHORTEST_GAP):
                    await self._wanted.wait()

    async def _round(self) -> None:
        try:
            await self._work()
        except Exception as error:  # noqa: BLE001 - if the rounds ended, revoked keys would stay valid
            if not self._failing:
                cause = error if isinstance(error, ReachError) else repr(error)
                warn("gateway_waiting", f"{self._title} has to wait. {cause}")
            self._failing = True
            return
        if self._failing:
            log("gateway_resumed", f"{self._title} has resumed.")
        self._failing, self._worked_at = False, time.monotonic()


class KeyAdmin:
    """What `reach keys` does; it blocks. `actor` is for the audit, and `warn` hears of a partial success."""

    def __init__(self, settings: Settings, actor: str, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._actor = actor
        self._warn = warn
        self._signer = mirror_signer(settings.secret_key)

    def create(self, kind: Kind, name: str, expires: datetime | None) -> str:
        with AuditStore.open(self._settings) as store:
            key = store.keys.create(kind, name, expires, self._actor)
        # The mirror may fail here: any gateway writes it too, within a second.
        with (
            suppress(ConfigError, Unavailable),
            closing(StoreDatabase(self._settings.database_url)) as database,
        ):
            signed = self._signer.sign(read_valid_keys(database))
            self._with_mirror(lambda mirror: mirror.write(signed))
        return key

    def revoke(self, key_id: str) -> Record:
        try:
            with AuditStore.open(self._settings) as store:
                record = store.keys.revoke(key_id, self._actor)
        except Unavailable as outage:
            return self._revoke_in_redis(key_id, outage)
        try:
            self._with_mirror(lambda mirror: mirror.revoke(key_id, self._actor))
        except Unavailable as error:
            self._warn(f"A gateway will learn of this only once it reaches the database. {error}")
        except ConfigError:
            pass  # no fleet is running here
        return record

    def _revoke_in_redis(self, key_id: str, outage: Unavailable) -> Record:
        mirrored = self._signer.read(self._with_mirror(KeyMirror.read)[0], KeyList)
        key = next((each for each in mirrored.keys if each.id == key_id), None) if mirrored else None
        if not key:
            raise Unavailable(f"Redis knows no valid key with that id. {outage}")
        self._with_mirror(lambda mirror: mirror.revoke(key_id, self._actor))
        self._warn("The database is away. Gateways refuse the key now, and record that when it is back.")
        return {"id": key.id, "kind": key.kind, "name": key.name}

    def _with_mirror(self, work: Callable[[KeyMirror], Awaitable[T]]) -> T:
        async def visit() -> T:
            mirror = KeyMirror(self._settings.redis_url)
            try:
                return await work(mirror)
            finally:
                await mirror.close()

        return asyncio.run(visit())


def mirror_signer(secret_key: str) -> Signer:
    """Access to Redis alone must not be enough to make up an admin's key."""
    return Signer(secret_key, "key mirror")
