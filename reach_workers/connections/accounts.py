"""Connecting, listing and revoking, for the console, the HTTP API and `reach connections`.

The caller has checked who is asking.
"""

import asyncio
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import Struct

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.catalog.connections import LISTING_AGENT, AccountProvider
from reach_workers.catalog.definitions import Catalog
from reach_workers.connections import oauth
from reach_workers.errors import ReachError
from reach_workers.ledger import Ledger
from reach_workers.ledger.connecting import ConnectingCalls
from reach_workers.store.connections import Connection, ConnectionRow, ConnectionStore, Tokens
from reach_workers.store.tables import iso_time

MAX_TOKEN_CHARS = 16_384
_SIGN_IN_SECONDS = 600
_REVOCATIONS_AT_ONCE = 8


class NotConnectable(ReachError):
    """The request names no upstream that people connect to, or what it gives will not do."""


class ConnectionInfo(Struct):
    """A connection, without its tokens."""

    upstream: str
    user: str
    agents: list[str]
    state: Literal["connected", "expired", "unreadable"]
    connected_at: str | None


class Revocation(Struct):
    revoked: int
    provider_told: int  # how many of those the provider has confirmed


class _SignIn(Struct):
    """A person's visit to the authorization server."""

    provider: str
    agents: frozenset[str]
    authorization: oauth.Authorization
    verifier: str


class Accounts:
    """Each way to connect ends by letting the user's waiting calls go on."""

    def __init__(self, store: ConnectionStore, ledger: Ledger) -> None:
        self._store = store
        self._ledger = ledger
        self.calls = ConnectingCalls(ledger)

    async def provider(self, upstream: str, user: str, agents: frozenset[str]) -> AccountProvider:
        """Raises `NotConnectable` unless this user could connect to this upstream for these agents."""
        catalog = await self._ledger.catalog() or Catalog([])
        if not (found := catalog.upstreams.get(upstream)) or not found.provider:
            raise NotConnectable(f"{upstream!r} is not an upstream with per-user `auth`.")
        if not (user.strip() and user.isprintable() and len(user) <= MAX_NAME_CHARS):
            raise NotConnectable(f"A user's name has 1 to {MAX_NAME_CHARS} printable characters.")
        if not agents:
            raise NotConnectable("Name at least one agent that may use the connection.")
        for agent in agents - catalog.agents.keys() - {LISTING_AGENT}:
            raise NotConnectable(f"The registry has no agent {agent!r}.")
        if found.per_user == "token_exchange" and agents != {LISTING_AGENT}:
            raise NotConnectable(f"{upstream} exchanges each caller's own token, so nobody connects to it.")
        if not (provider := await asyncio.to_thread(self._store.provider, found.provider)):
            raise NotConnectable(
                f"No worker has set up {upstream} yet. One needs the secrets of its `auth`, and "
                "the gateway's REACH_DATABASE_URL and REACH_SECRET_KEY."
            )
        return provider

    async def is_mcp_server(self, provider_id: str) -> bool:
        provider = await asyncio.to_thread(self._store.provider, provider_id)
        return bool(provider and provider.is_mcp)

    async def usable(self, provider: AccountProvider, user: str) -> Connection | None:
        found = await asyncio.to_thread(self._store.get, provider.upstream, user)
        return found if found and found.provider == provider.id and found.is_usable(time.time()) else None

    async def set(
        self,
        provider: AccountProvider,
        user: str,
        agents: frozenset[str],
        tokens: Tokens,
        actor: str,
        *,
        keep_agents: bool = False,
    ) -> ConnectionInfo:
        """With tokens that were pasted in, or that come from elsewhere."""
        client = oauth.stated_client(provider) if provider.kind == "user_oauth" else None
        for token in (tokens.access, tokens.refresh or "-"):
            if not (token and token.isprintable() and len(token) <= MAX_TOKEN_CHARS):
                raise NotConnectable(f"A token is one line of 1 to {MAX_TOKEN_CHARS:,} printable characters.")
        if tokens.refresh and not client:
            raise NotConnectable("A refresh token needs `type: user_oauth`, a `token_url` and a `client_id`.")
        if provider.takes_pair and ":" not in tokens.access:
            raise NotConnectable(f"{provider.upstream} takes a user name and a password, as name:password.")
        new = Connection(provider.upstream, user, provider.id, agents, tokens, client, team=provider.team)
        return await self._add(new, actor, keep_agents)

    async def allow(self, provider: AccountProvider, user: str, agents: frozenset[str]) -> None:
        if not (connection := await asyncio.to_thread(self._store.allow, provider, user, agents)):
            raise NotConnectable("That connection has been revoked. Open the link again.")
        await self.calls.resume(provider.upstream, user, connection.agents)

    async def begin_sign_in(
        self, provider: AccountProvider, user: str, agents: frozenset[str], public_url: str, browser: str
    ) -> str:
        """Where to send the browser. `browser` is a secret that only its present session has."""
        redirect_uri = callback_url(public_url, provider.upstream)
        if provider.authorization_url and (client := oauth.stated_client(provider)):
            authorization = oauth.Authorization(provider.authorization_url, client, provider.scopes)
        else:
            from reach_workers.connections.mcp_discovery import discover  # loads the MCP SDK's client

            more = await self._scopes_to_keep_and_add(provider, user)
            authorization = await asyncio.to_thread(discover, provider, public_url, redirect_uri, more)
        state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
        plain = msgspec.json.encode(_SignIn(provider.id, agents, authorization, verifier))
        name = _sign_in_name(provider.upstream, user, browser, state)
        sealed = b64encode(self._store.keyring.encrypt(plain, "sign-in", name)).decode()
        await self._ledger.leave_once(name, sealed, _SIGN_IN_SECONDS)
        return await asyncio.to_thread(
            oauth.sign_in_url, provider, authorization, redirect_uri, state, verifier
        )

    async def finish_sign_in(
        self, upstream: str, user: str, answer: Mapping[str, str], public_url: str, browser: str
    ) -> ConnectionInfo:
        """`answer` is the query with which the authorization server has sent the browser back."""
        name = _sign_in_name(upstream, user, browser, answer.get("state", ""))
        sealed = await self._ledger.take_once(name)
        if not (plain := sealed and self._store.keyring.decrypt(b64decode(sealed), "sign-in", name)):
            raise NotConnectable("That took too long, or began in another browser. Open the link again.")
        sign_in = msgspec.json.decode(plain, type=_SignIn)
        provider, authorization = await self.provider(upstream, user, sign_in.agents), sign_in.authorization
        if provider.id != sign_in.provider:
            raise NotConnectable(f"The settings of {upstream} have just changed. Open the link again.")
        _check_answer(upstream, authorization, answer)
        asked = provider, authorization, callback_url(public_url, upstream), answer["code"], sign_in.verifier
        tokens = await asyncio.to_thread(oauth.redeem_code, *asked)
        new = Connection(
            upstream, user, provider.id, sign_in.agents, tokens, authorization.client, team=provider.team
        )
        return await self._add(new, user, keep_agents=True)

    async def _scopes_to_keep_and_add(self, provider: AccountProvider, user: str) -> tuple[str, ...]:
        """An MCP server may refuse a call for a scope that it had not asked for at first."""
        waiting = await self.calls.waiting(provider.upstream, user)
        added = tuple(scope for each in waiting for scope in each.connect.scopes.split())
        earlier = await self.usable(provider, user) if added else None
        return (*(earlier.tokens.scopes if earlier else ()), *added)

    async def _add(self, new: Connection, actor: str, keep_agents: bool) -> ConnectionInfo:
        new = await asyncio.to_thread(self._store.add, new, actor, keep_agents=keep_agents)
        await self.calls.resume(new.upstream, new.user, new.agents)
        return _info(new)


def callback_url(public_url: str, upstream: str) -> str:
    """One for each upstream, so that one server's answer cannot pass for another's."""
    return f"{public_url}/connect/{upstream}/callback"


def _sign_in_name(*facts: str) -> str:
    """Another person or browser cannot even find a sign-in, let alone finish it."""
    return sha256(msgspec.json.encode(facts)).hexdigest()


def _check_answer(upstream: str, authorization: oauth.Authorization, answer: Mapping[str, str]) -> None:
    issuer = answer.get("iss")
    if authorization.issuer and issuer != authorization.issuer and (issuer or authorization.names_itself):
        raise NotConnectable(f"The answer did not come from {authorization.issuer}, so it was not used.")
    if not answer.get("code"):
        reason = answer.get("error_description") or answer.get("error") or "it gave no reason"
        raise NotConnectable(f"{upstream} did not give access: {reason[:300]}")


def list_connections(
    store: ConnectionStore, upstream: str | None = None, user: str | None = None
) -> list[ConnectionInfo]:
    """Blocks."""
    opened = ((row, store.decrypt(row)) for row in store.rows(upstream, user))
    return [
        _info(each) if each else ConnectionInfo(row.upstream, row.user, [], "unreadable", None)
        for row, each in opened
    ]


def revoke_connections(store: ConnectionStore, upstream: str, user: str | None, actor: str) -> Revocation:
    """Blocks. The tokens are deleted first, so that a provider that is down delays nothing."""
    rows = store.revoke(upstream, user, actor)
    return Revocation(len(rows), _tell_providers(store, rows))


def _tell_providers(store: ConnectionStore, rows: Iterable[ConnectionRow]) -> int:
    def tell(row: ConnectionRow) -> bool:
        connection = store.decrypt(row)
        if not (connection and connection.client and (provider := store.provider(connection.provider))):
            return False
        return oauth.revoke(provider, connection.client, connection.tokens)

    with ThreadPoolExecutor(_REVOCATIONS_AT_ONCE) as threads:
        return sum(threads.map(tell, rows))


def _info(connection: Connection) -> ConnectionInfo:
    return ConnectionInfo(
        connection.upstream,
        connection.user,
        sorted(connection.agents),
        "connected" if connection.is_usable(time.time()) else "expired",
        iso_time(connection.connected_at),
    )
