"""Making and revoking keys, so that gateways learn of it whichever of the database and Redis is away."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from datetime import datetime
from typing import TypeVar

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.gateway.auth.keys import mirror_signer
from reach_workers.ledger.gateway_state import KeyMirror
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.database import Database
from reach_workers.store.keys import Kind, Record
from reach_workers.store.valid_keys import KeyList, read_valid_keys

T = TypeVar("T")


class KeyAdmin:
    """Blocking. `actor` is for the audit; `warn` gets what the operator should know of a partial success."""

    def __init__(self, settings: Settings, actor: str, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._actor = actor
        self._warn = warn
        self._signer = mirror_signer(settings.secret_key)

    def create(self, kind: Kind, name: str, expires: datetime | None) -> str:
        with AuditStore.open(self._settings) as store:
            key = store.keys.create(kind, name, expires, self._actor)
        # Any gateway makes the copy too, within a second.
        with suppress(ConfigError, Unavailable), closing(Database(self._settings.database_url)) as database:
            signed = self._signer.sign(read_valid_keys(database))
            self._visit(lambda mirror: mirror.write(signed))
        return key

    def revoke(self, key_id: str) -> Record:
        try:
            with AuditStore.open(self._settings) as store:
                record = store.keys.revoke(key_id, self._actor)
        except Unavailable as outage:
            return self._revoke_in_redis(key_id, outage)
        try:
            self._visit(lambda mirror: mirror.revoke(key_id, self._actor))
        except Unavailable as error:
            self._warn(f"A gateway will learn of this only once it reaches the database. {error}")
        except ConfigError:
            pass  # no fleet is running here
        return record

    def _revoke_in_redis(self, key_id: str, outage: Unavailable) -> Record:
        mirrored = self._signer.read(self._visit(KeyMirror.read)[0], KeyList)
        key = next((each for each in mirrored.keys if each.id == key_id), None) if mirrored else None
        if not key:
            raise Unavailable(f"Redis knows no valid key with that id. {outage}")
        self._visit(lambda mirror: mirror.revoke(key_id, self._actor))
        self._warn("The database is away. Gateways refuse the key now, and record that when it is back.")
        return {"id": key.id, "kind": key.kind, "name": key.name}

    def _visit(self, work: Callable[[KeyMirror], Awaitable[T]]) -> T:
        async def visit() -> T:
            mirror = KeyMirror(self._settings.redis_url)
            try:
                return await work(mirror)
            finally:
                await mirror.close()

        return asyncio.run(visit())
