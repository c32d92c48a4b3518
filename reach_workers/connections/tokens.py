"""The token that a call runs with: from its user's connection, or in exchange for its caller's own token.

A worker keeps a copy of the connections, still encrypted, and asks the database for changes every second
while calls come. A copy that is older than `_TRUSTED_SECONDS` serves no call, so a revocation always arrives.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from reach_workers.calls import Call
from reach_workers.catalog.connections import LISTING_AGENT, AccountProvider
from reach_workers.connections import oauth
from reach_workers.connections.refresh import refreshed
from reach_workers.connections.subject_tokens import is_issuers_own, open_subject_token
from reach_workers.errors import Denied
from reach_workers.store.connections import Connection, ConnectionRow, ConnectionStore, Tokens

_READ_EVERY_SECONDS = 1
_TRUSTED_SECONDS = 3
# A call that waits for a provider holds its tool's permits, so after this long it lets others go first.
_WAIT_SECONDS = 0.5
_REMEMBER_FAILURE_SECONDS = 2
# If a token as new as this is refused, another would be too.
_NEW_SECONDS = 10
_EXCHANGED_SECONDS = 300  # the longest that an exchanged token is used
_MOST_EXCHANGED = 10_000
_THREADS = 32

Key = tuple[str, str]


class NotConnected(Exception):
    """The user has to connect, or to allow an agent."""

    def __init__(self, refusal: str | None = None) -> None:
        self.refusal = refusal  # why tokens that are still stored will not do


class StillWaiting(Exception):
    """A provider has been asked for the token, and has not answered yet."""


class TokenSource:
    """For one event loop. Methods that wait may raise `ProviderError`, `Unavailable` or `ConfigError`."""

    def __init__(self, store: ConnectionStore) -> None:
        self.store = store
        self._rows: dict[Key, ConnectionRow] = {}  # by upstream and user
        self._opened: dict[Key, Connection] = {}
        self._version = 0
        self._read_at = float("-inf")  # when the last good read began
        self._reading: asyncio.Task[None] | None = None
        self._exchanged: dict[Key, Tokens] = {}  # by provider and the caller's encrypted token
        self._requests: dict[Key, asyncio.Future[Any]] = {}
        # Its own threads, so that providers that hang cannot hold up the reading of revocations.
        self._threads = ThreadPoolExecutor(_THREADS, "tokens")

    def at_hand(self, provider: AccountProvider, call: Call) -> str | None:
        """The token, if it takes no waiting."""
        if provider.kind == "token_exchange":
            tokens = self._exchanged.get((provider.id, call.subject_token or ""))
            return tokens.access if tokens and _is_current(tokens) else None
        if (age := time.monotonic() - self._read_at) > _READ_EVERY_SECONDS:
            self._read()
        found = self._opened.get(key := (provider.upstream, call.user_id or ""))
        if age < _TRUSTED_SECONDS and found and _serves(found, provider, call) and key not in self._requests:
            return found.tokens.access if found.tokens.is_fresh(time.time()) else None
        return None

    async def get(self, provider: AccountProvider, call: Call, refused: str | None = None) -> str:
        """A token other than the `refused` one. Raises `NotConnected`, `Denied` or `StillWaiting`."""
        if provider.kind == "token_exchange":
            return await self._exchange(provider, call, refused)
        key = provider.upstream, call.user_id or ""
        # A token that is being replaced may look fresh, and yet have been refused.
        if (request := self._requests.get(key)) and (await asyncio.wait([request], timeout=_WAIT_SECONDS))[1]:
            raise StillWaiting
        found = await self._connection(provider, call)
        if not found.tokens.is_fresh(time.time()) or found.tokens.access == refused:
            if not found.tokens.refresh or (found.tokens.access == refused and _is_new(found.tokens)):
                raise NotConnected
            try:
                await self._request(key, partial(refreshed, self.store, provider, found))
            except oauth.ProviderError as error:
                if error.transient or error.code == "invalid_client":
                    raise
                # Gitea, for one, refuses an expired refresh token with the code for a wrong client secret.
                raise NotConnected(str(error)) from None
            found = await self._connection(provider, call)
        if not found.tokens.access or found.tokens.access == refused:
            raise NotConnected
        return found.tokens.access

    async def replace(self, provider: AccountProvider, call: Call, refused: str) -> None:
        """Like `get`, but waits for as long as it takes: a retry before then would be refused again."""
        while True:
            with suppress(StillWaiting):
                await self.get(provider, call, refused)
                return

    async def has_other(self, provider: AccountProvider, call: Call, refused: str) -> bool:
        """Whether the user has connected again since this token was taken."""
        return (
            provider.kind != "token_exchange"
            and (await self._connection(provider, call)).tokens.access != refused
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def _connection(self, provider: AccountProvider, call: Call) -> Connection:
        """As it is in the database now."""
        asked_at = time.monotonic()
        while self._read_at < asked_at:
            await asyncio.shield(self._read())
        key = provider.upstream, call.user_id or ""
        if key not in self._opened and key in self._rows:
            self._opened[key] = self.store.require(self._rows[key])
        if not (found := self._opened.get(key)) or not _serves(found, provider, call):
            raise NotConnected
        return found

    def _read(self) -> asyncio.Task[None]:
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read_changes())
            # Keeps asyncio from logging a failure that no call was waiting for.
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _read_changes(self) -> None:
        began = time.monotonic()
        for row in await asyncio.to_thread(self.store.changes, self._version):
            key, self._version = (row.upstream, row.user), row.version
            self._opened.pop(key, None)
            self._rows.pop(key, None)
            if row.sealed:
                self._rows[key] = row
        self._read_at = began

    async def _exchange(self, provider: AccountProvider, call: Call, refused: str | None) -> str:
        if not (call.subject_token and (own := open_subject_token(self.store.keyring, call))):
            raise Denied(
                f"{call.tool_name} runs with its user's own token. Call it through the gateway with a token "
                "that names the user, and not with an API key."
            )
        # Whoever gets the token can act as its agent, which may be another team's.
        if provider.team and not is_issuers_own(own, provider.token_url or ""):
            raise Denied(
                f"The `token_url` of {provider.upstream} is not at the issuer of the caller's token."
            )
        key = provider.id, call.subject_token
        known = self._exchanged.get(key)
        if known and known.access == refused and _is_new(known):
            raise Denied(
                f"{provider.upstream} refused the token that was exchanged for the user's (HTTP 401)."
            )
        if not known or known.access == refused or not _is_current(known):
            keep = partial(self._keep_exchanged, key)
            known = await self._request(key, partial(oauth.exchange, provider, own), keep)
        return known.access

    def _keep_exchanged(self, key: Key, tokens: Tokens) -> None:
        self._exchanged.pop(key, None)
        self._exchanged[key] = tokens
        if len(self._exchanged) > _MOST_EXCHANGED:
            del self._exchanged[next(iter(self._exchanged))]

    async def _request(
        self, key: Key, work: Callable[[], Any], keep: Callable[[Any], None] = lambda _: None
    ) -> Any:
        """All calls share one request. Its failure stays a moment, for those that gave up waiting."""
        loop = asyncio.get_running_loop()

        def on_done(request: asyncio.Future[Any]) -> None:
            if request.cancelled() or request.exception():
                loop.call_later(_REMEMBER_FAILURE_SECONDS, self._requests.pop, key)
            else:
                keep(self._requests.pop(key).result())

        if key not in self._requests:
            self._requests[key] = loop.run_in_executor(self._threads, work)
            self._requests[key].add_done_callback(on_done)
        done, _ = await asyncio.wait([self._requests[key]], timeout=_WAIT_SECONDS)
        if not done:
            raise StillWaiting
        return done.pop().result()


def _serves(connection: Connection, provider: AccountProvider, call: Call) -> bool:
    """A hand-off cannot widen a grant, so the user must have allowed every agent above this one too."""
    allowed = connection.agents
    return connection.provider == provider.id and call.agent_id in allowed and allowed.issuperset(call.chain)


def _is_new(tokens: Tokens) -> bool:
    return time.time() - tokens.obtained_at < _NEW_SECONDS


def _is_current(exchanged: Tokens) -> bool:
    now = time.time()
    return exchanged.is_fresh(now) and now - exchanged.obtained_at < _EXCHANGED_SECONDS


def listing_token(store: ConnectionStore, provider: AccountProvider) -> str | None:
    """For asking an MCP server for its tools: from the newest connection that allows that. It blocks."""
    now, stored = time.time(), filter(None, map(store.decrypt, store.rows(provider.upstream)))
    allowed = (each for each in stored if LISTING_AGENT in each.agents and each.provider == provider.id)
    found = max(
        (each for each in allowed if each.is_usable(now)), key=lambda each: each.connected_at, default=None
    )
    if found and not found.tokens.is_fresh(now):
        found = refreshed(store, provider, found)
    return found.tokens.access or None if found else None
