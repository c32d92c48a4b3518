"""API keys. Only their hashes are kept, and every change is audited in the same transaction."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from sqlalchemy import Connection, func, insert, or_, select, update

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.errors import ReachError
from reach_workers.store.chain import Chain
from reach_workers.store.database import StoreDatabase
from reach_workers.store.tables import api_keys, iso_time, new_row, now_ms, storable_text, to_ms

Kind = Literal["agent", "person"]
Record = dict[str, Any]  # id, kind, name, created_at, created_by, expires_at, revoked_at


class Keys:
    def __init__(self, database: StoreDatabase, chain: Chain) -> None:
        self._database = database
        self._chain = chain

    def create(self, kind: Kind, name: str, expires: datetime | None = None, actor: str | None = None) -> str:
        """Returns the new key, which cannot be read again."""
        _check(kind, name, expires)
        key = f"reach_{secrets.token_urlsafe(32)}"
        row = {
            "id": secrets.token_hex(6),
            "hash": key_hash(key),
            "kind": kind,
            "name": name,
            "created_at": now_ms(),
            "created_by": actor and storable_text(actor),
            "expires_at": to_ms(expires) if expires else None,
            "revoked_at": None,
        }
        with self._database.write() as connection:
            connection.execute(insert(api_keys), row)
            self._audit(connection, "key_created", actor, _record(row))
        return key

    def find(self, key: str) -> Record | None:
        """The record of a key that is valid now; None for an unknown, expired or revoked one."""
        unexpired = or_(api_keys.c.expires_at.is_(None), api_keys.c.expires_at > now_ms())
        valid = select(api_keys).where(api_keys.c.revoked_at.is_(None), unexpired)
        with self._database.read() as connection:
            row = connection.execute(valid.where(api_keys.c.hash == key_hash(key))).mappings().first()
        return _record(row) if row else None

    def revoke(self, key_id: str, actor: str | None = None) -> Record:
        this_key = api_keys.c.id == storable_text(key_id)
        revoking = update(api_keys).where(this_key, api_keys.c.revoked_at.is_(None))
        with self._database.write() as connection:
            changed = connection.execute(revoking.values(revoked_at=now_ms())).rowcount
            row = connection.execute(select(api_keys).where(this_key)).mappings().first()
            if row is None:
                raise ReachError("No key has that id. `reach keys list` shows the ids.")
            if changed:
                self._audit(connection, "key_revoked", actor, _record(row))
        return _record(row)

    def list(self) -> list[Record]:
        """Every key, oldest first, expired and revoked ones too."""
        with self._database.read() as connection:
            rows = connection.execute(select(api_keys).order_by(api_keys.c.created_at, api_keys.c.id))
            return [_record(row) for row in rows.mappings()]

    def _audit(self, connection: Connection, event: str, actor: str | None, record: Record) -> None:
        detail = {name: record[name] for name in ("id", "kind", "name", "expires_at")}
        self._chain.append(connection, [new_row(event, actor, detail)])


def _check(kind: str, name: str, expires: datetime | None) -> None:
    if kind not in ("agent", "person"):
        raise ReachError("A key is for an `agent` or a `person`.")
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARS):
        raise ReachError(f"A key needs a name of 1 to {MAX_NAME_CHARS} printable characters.")
    if expires and to_ms(expires) <= now_ms():
        raise ReachError("The key's expiry is in the past.")


def key_hash(key: str) -> str:
    """A key is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _record(row: Mapping[Any, Any]) -> Record:
    shown = {name: value for name, value in row.items() if name != "hash"}
    return shown | {name: iso_time(row[name]) for name in ("created_at", "expires_at", "revoked_at")}


class ValidKey(Struct, frozen=True, array_like=True):
    id: str
    hash: str
    kind: Kind
    name: str
    expires_at: int | None  # milliseconds since 1970


class KeyList(Struct, frozen=True):
    version: tuple[int, int]  # the number of creations and revocations so far, and the last creation's time
    keys: list[ValidKey]


def read_valid_keys(database: StoreDatabase, known: KeyList | None = None) -> KeyList:
    """The keys that are not revoked, for a gateway to cache. Returns `known` if nothing has changed."""
    changes = func.count() + func.count(api_keys.c.revoked_at)
    columns = (api_keys.c[name] for name in ValidKey.__struct_fields__)
    with database.read() as connection:
        count, newest = connection.execute(select(changes, func.max(api_keys.c.created_at))).one()
        version = (count, newest or 0)
        if known and known.version == version:
            return known
        rows = connection.execute(select(*columns).where(api_keys.c.revoked_at.is_(None)))
        return KeyList(version, [ValidKey(*row) for row in rows])
