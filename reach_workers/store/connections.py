"""People's connections: their tokens for an upstream, and the agents that may use them.

All of that is in one encrypted value, so access to the database neither shows a token nor allows an agent.
Each change takes a higher `version`, and a revoked connection leaves an empty row. Workers follow both.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection as Transaction
from sqlalchemy import delete, func, insert, select, update

from reach_workers.catalog.connections import AccountProvider
from reach_workers.errors import ConfigError
from reach_workers.store.chain import Chain
from reach_workers.store.database import StoreDatabase
from reach_workers.store.keyring import stamp_of
from reach_workers.store.tables import account_providers, connections, new_row, now_ms, storable_text

_c = connections.c
_ROWS = select(_c.upstream, _c.user_id, _c.version, _c.sealed)
_OTHER_KEY = "was encrypted with a key that is in neither REACH_SECRET_KEY nor REACH_OLD_SECRET_KEYS"


class Tokens(Struct, frozen=True, omit_defaults=True):
    """Times are seconds since 1970."""

    access: str = ""  # empty once the provider has ended the grant
    refresh: str | None = None
    obtained_at: float = 0
    use_until: float | None = None  # a little before it expires
    scopes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "<tokens>"

    def is_fresh(self, now: float) -> bool:
        return bool(self.access) and (self.use_until is None or now < self.use_until)


class OAuthClient(Struct, frozen=True, omit_defaults=True):
    """Who we are to an authorization server. It stays with the tokens, which must go to no other server."""

    client_id: str
    token_url: str
    secret: str | None = None  # from registering; otherwise the provider's current one applies
    method: str | None = None  # how the secret is sent, if known
    revocation_url: str | None = None
    resource: str | None = None

    def __repr__(self) -> str:
        return f"<client {self.client_id}>"


class Connection(Struct, frozen=True, omit_defaults=True):
    upstream: str
    user: str
    provider: str  # `AccountProvider.id`
    agents: frozenset[str]
    tokens: Tokens
    client: OAuthClient | None = None
    connected_at: int = 0  # milliseconds since 1970
    team: str = ""  # the upstream's, whose admins see its events in the audit

    def is_usable(self, now: float) -> bool:
        return bool(self.tokens.refresh) or self.tokens.is_fresh(now)


class ConnectionRow(NamedTuple):
    upstream: str
    user: str
    version: int
    sealed: bytes | None


class ConnectionStore:
    """Changes that a person makes are audited in the same transaction."""

    def __init__(self, database: StoreDatabase, chain: Chain) -> None:
        self._database = database
        self._chain = chain
        self.keyring = chain.keyring

    def publish(self, provider: AccountProvider) -> None:
        if self.provider(provider.id) != provider:
            with self._database.write() as transaction:
                self._chain.check_key(transaction)  # a worker with a wrong key must not lock the gateway out
                self._put_provider(transaction, provider.id, msgspec.json.encode(provider))

    def provider(self, provider_id: str) -> AccountProvider | None:
        with self._database.read() as transaction:
            stored = select(account_providers.c.sealed).where(account_providers.c.id == provider_id)
            sealed = transaction.scalar(stored)
        plain = sealed and self.keyring.decrypt(sealed, "provider", provider_id)
        return msgspec.json.decode(plain, type=AccountProvider) if plain else None

    def rows(self, upstream: str | None = None, user: str | None = None) -> list[ConnectionRow]:
        """Of the connections that are not revoked."""
        with self._database.read() as transaction:
            return _rows(transaction, upstream, user)

    def changes(self, since: int) -> list[ConnectionRow]:
        """The rows with a higher version, oldest first."""
        with self._database.read() as transaction:
            newer = _ROWS.where(_c.version > since).order_by(_c.version)
            return [ConnectionRow(*row) for row in transaction.execute(newer)]

    def decrypt(self, row: ConnectionRow) -> Connection | None:
        """None if none of our keys opens it."""
        plain = row.sealed and self.keyring.decrypt(row.sealed, "connection", row.upstream, row.user)
        return msgspec.json.decode(plain, type=Connection) if plain else None

    def get(self, upstream: str, user: str) -> Connection | None:
        with self._database.read() as transaction:
            return self._get(transaction, upstream, user)

    def add(self, new: Connection, actor: str, *, keep_agents: bool) -> Connection:
        """Replaces the user's earlier connection."""
        with self._database.write() as transaction:
            earlier = self._get(transaction, new.upstream, new.user)
            if keep_agents and earlier and earlier.provider == new.provider:
                new = replace(new, agents=new.agents | earlier.agents)
            self._put(transaction, new.upstream, new.user, new := replace(new, connected_at=now_ms()))
            self._audit(transaction, "connection_made", actor, new, new.agents)
        return new

    def allow(self, provider: AccountProvider, user: str, agents: frozenset[str]) -> Connection | None:
        """Adds agents to the user's connection. None if there is no connection."""
        with self._database.write() as transaction:
            found = self._get(transaction, provider.upstream, user)
            if not found or found.provider != provider.id:
                return None
            if added := agents - found.agents:
                found = replace(found, agents=found.agents | added)
                self._put(transaction, found.upstream, user, found, ends_refresh=False)
                self._audit(transaction, "connection_allowed", user, found, added)
        return found

    def revoke(self, upstream: str, user: str | None, actor: str) -> list[ConnectionRow]:
        """One user's connection, or everyone's. Returns the rows as they were."""
        with self._database.write() as transaction:
            rows = _rows(transaction, upstream, user)
            for row in rows:
                self._put(transaction, upstream, row.user, None)
                self._audit(transaction, "connection_revoked", actor, self.decrypt(row) or row)
        return rows

    def claim_refresh(self, stale: Connection, lease_ms: int) -> tuple[bool, Connection | None]:
        """Whether the caller alone may now refresh these tokens, and the connection as it stands."""
        with self._database.write() as transaction:
            self._chain.check_key(transaction)  # or the new tokens would be stored under a replaced key
            current = self._get(transaction, stale.upstream, stale.user)
            if not current or current.tokens != stale.tokens:
                return False, current
            free = _c.refreshing_until.is_(None) | (_c.refreshing_until < now_ms())
            claim = _update(stale).where(free).values(refreshing_until=now_ms() + lease_ms)
            return bool(transaction.execute(claim).rowcount), current

    def extend_refresh(self, stale: Connection, lease_ms: int) -> None:
        with self._database.write() as transaction:
            claimed = _update(stale).where(_c.refreshing_until.is_not(None))
            transaction.execute(claimed.values(refreshing_until=now_ms() + lease_ms))

    def end_refresh(self, stale: Connection, tokens: Tokens) -> Connection | None:
        """Stores the tokens, unless the connection has been revoked or replaced. Returns it as it stands."""
        with self._database.write() as transaction:
            current = self._get(transaction, stale.upstream, stale.user)
            if current and current.tokens == stale.tokens:
                self._put(transaction, stale.upstream, stale.user, current := replace(current, tokens=tokens))
                if not tokens.access:
                    self._audit(transaction, "connection_ended", None, stale)
        return current

    def reencrypt(self) -> int:
        """Moves everything to the current key, and counts the connections that had another."""
        with self._database.write() as transaction:
            self._chain.append(transaction, [])  # from here on, a process with only the old key cannot write
            old = [row for row in _rows(transaction) if stamp_of(row.sealed) != self.keyring.stamp]
            for row in old:
                self._put(transaction, row.upstream, row.user, self.require(row), ends_refresh=False)
            for provider_id, sealed in transaction.execute(select(account_providers)).all():
                if plain := self.keyring.decrypt(sealed, "provider", provider_id):
                    self._put_provider(transaction, provider_id, plain)
        return len(old)

    def require(self, row: ConnectionRow) -> Connection:
        if not (connection := self.decrypt(row)):
            raise ConfigError(f"The connection of {row.user} to {row.upstream} {_OTHER_KEY}.")
        return connection

    def _put_provider(self, transaction: Transaction, provider_id: str, plain: bytes) -> None:
        sealed = self.keyring.encrypt(plain, "provider", provider_id)
        transaction.execute(delete(account_providers).where(account_providers.c.id == provider_id))
        transaction.execute(insert(account_providers), {"id": provider_id, "sealed": sealed})

    def _get(self, transaction: Transaction, upstream: str, user: str) -> Connection | None:
        return next(map(self.decrypt, _rows(transaction, upstream, user)), None)

    def _put(
        self,
        transaction: Transaction,
        upstream: str,
        user: str,
        connection: Connection | None,
        *,
        ends_refresh: bool = True,
    ) -> None:
        # From the clock, so that versions still rise after the database is restored from a backup.
        version = max(now_ms() * 1000, (transaction.scalar(select(func.max(_c.version))) or 0) + 1)
        plain = connection and msgspec.json.encode(connection)
        sealed = plain and self.keyring.encrypt(plain, "connection", upstream, user)
        values = {"version": version, "sealed": sealed} | ({"refreshing_until": None} if ends_refresh else {})
        this = update(connections).where(_c.upstream == upstream, _c.user_id == user)
        if not transaction.execute(this.values(values)).rowcount:
            transaction.execute(insert(connections), values | {"upstream": upstream, "user_id": user})

    def _audit(
        self,
        transaction: Transaction,
        event: str,
        actor: str | None,
        about: Connection | ConnectionRow,
        agents: Iterable[str] = (),
    ) -> None:
        detail = {"upstream": about.upstream} | ({"agents": sorted(agents)} if agents else {})
        team = about.team if isinstance(about, Connection) else ""
        self._chain.append(
            transaction, [new_row(event, actor, detail, user_id=about.user, team=team or None)]
        )


def _rows(
    transaction: Transaction, upstream: str | None = None, user: str | None = None
) -> list[ConnectionRow]:
    query = _ROWS.where(_c.sealed.is_not(None)).order_by(_c.upstream, _c.user_id)
    for column, wanted in ((_c.upstream, upstream), (_c.user_id, user)):
        query = query if wanted is None else query.where(column == storable_text(wanted))
    return [ConnectionRow(*row) for row in transaction.execute(query)]


def _update(connection: Connection) -> Any:
    return update(connections).where(_c.upstream == connection.upstream, _c.user_id == connection.user)
