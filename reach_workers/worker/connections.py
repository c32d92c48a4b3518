"""Gives each attempt at a per-user upstream its user's token, or has the ledger ask the user to connect."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from reach_workers.background import BackgroundTasks
from reach_workers.calls import CallError, Outcome
from reach_workers.catalog.connections import AccountProvider, connect_path
from reach_workers.errors import ConfigError, Denied, ReachError, Unavailable
from reach_workers.ledger.connecting import connection_key
from reach_workers.ledger.encoding import ConnectRequest
from reach_workers.logs import log_bug, warn
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, Listener
from reach_workers.worker.secrets import MissingSecret, SecretReader

if TYPE_CHECKING:
    from reach_workers.connections.tokens import TokenSource

_PUBLISH_SECONDS = 5


class UserTokens:
    """The store and the OAuth libraries are loaded, off the event loop, only if an upstream needs them."""

    def __init__(self, settings: Settings, secrets: SecretReader, listener: Listener) -> None:
        self.providers: dict[str, AccountProvider] = {}  # by upstream
        self._settings = settings
        self._secrets = secrets
        self._listener = listener
        self._source: TokenSource | None = None
        self._opening = asyncio.Lock()
        self._changed = asyncio.Event()
        self._tasks = BackgroundTasks()

    def serve(self, providers: dict[str, AccountProvider]) -> None:
        self.providers = providers
        self._changed.set()

    def run(self, attempt: Attempt, provider: AccountProvider, start: Callable[[], None]) -> None:
        """Calls `start` once the attempt has its token. Otherwise the attempt ends without having begun."""
        attempt.provider = provider
        # A later attempt may follow a refusal of the very token that is at hand.
        if self._source and attempt.number == 1:
            attempt.token = self._source.at_hand(provider, attempt.call)
        if attempt.token:
            start()
        else:
            self._tasks.start(self._fetch_and_start(attempt, provider, start))

    def recover(self, attempt: Attempt, outcome: Outcome, then: Callable[[Attempt, Outcome], None]) -> None:
        """The upstream has refused the token. The call is retried with a new one, or waits for its user."""
        attempt.stop = lambda _: None  # its sandbox has moved on
        self._tasks.start(self._recover(attempt, outcome, then))

    async def keep_published(self) -> None:
        """The gateway has no registry and no secrets of tools, so it learns from here how people connect."""
        known: dict[str, AccountProvider | str] = {}  # by upstream: what was stored, or why it was not
        while True:
            self._changed.clear()
            for name, provider in self.providers.items():
                try:
                    if (complete := await with_secret(provider, self._secrets)) != known.get(name):
                        await asyncio.to_thread((await self._opened()).store.publish, complete)
                    known[name] = complete
                except ReachError as error:
                    if known.get(name) != str(error):
                        warn("connections_unavailable", f"This worker cannot set up {name}. {error}")
                    known[name] = str(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _PUBLISH_SECONDS if self.providers else None)

    async def close(self) -> None:
        if self._source:
            await self._source.close()

    async def _fetch_and_start(
        self, attempt: Attempt, provider: AccountProvider, start: Callable[[], None]
    ) -> None:
        error = None
        try:
            attempt.token = await self._token(attempt, provider)
        except Exception as failure:  # noqa: BLE001 - whatever the cause, the attempt must end
            error = _as_call_error(failure, provider, attempt.call.call_id)
        if attempt.token and not attempt.interruption:
            start()
        elif error and error.retryable:
            self._listener.finished(attempt, Outcome(error=error, executed="no", transient=True))
        else:
            self._listener.declined(attempt, error)

    async def _token(self, attempt: Attempt, provider: AccountProvider) -> str | None:
        """None if the call has to wait: for its user if `attempt.connect` is set, else for the provider."""
        source, complete = await self._opened(), await with_secret(provider, self._secrets)
        from reach_workers.connections.tokens import NotConnected, StillWaiting

        try:
            return await source.get(complete, attempt.call)
        except StillWaiting:
            return None
        except NotConnected as missing:
            await asyncio.to_thread(source.store.publish, complete)
            problem = f"{attempt.tool.name} needs the user's own account at {provider.upstream}."
            attempt.connect = _connect_request(attempt, provider, missing.refusal or problem)
            attempt.connect.refused = bool(missing.refusal)
            return None

    async def _recover(
        self, attempt: Attempt, outcome: Outcome, then: Callable[[Attempt, Outcome], None]
    ) -> None:
        from reach_workers.connections.tokens import NotConnected

        source, provider, refused = self._source, attempt.provider, attempt.token
        assert source and provider and refused and outcome.error
        try:
            if outcome.missing_scopes is None:
                await source.replace(await with_secret(provider, self._secrets), attempt.call, refused)
            elif not await source.has_other(provider, attempt.call, refused):
                # The registry's own `scopes` are all that is ever asked for.
                if provider.scopes or provider.kind != "user_oauth" or provider.authorization_url:
                    return then(attempt, outcome)
                raise NotConnected
            outcome.transient = True
        except NotConnected:
            request = _connect_request(attempt, provider, outcome.error.message)
            request.waits &= attempt.tool.idempotent or outcome.executed == "no"
            attempt.connect = replace(request, refused=True, scopes=outcome.missing_scopes or "")
        except Exception as failure:  # noqa: BLE001 - whatever the cause, the attempt must end
            outcome.error = _as_call_error(failure, provider, attempt.call.call_id)
        return then(attempt, outcome)

    async def _opened(self) -> "TokenSource":
        async with self._opening:
            self._source = self._source or await asyncio.to_thread(_open, self._settings)
        return self._source


def _open(settings: Settings) -> "TokenSource":
    from reach_workers.connections.tokens import TokenSource
    from reach_workers.store import AuditStore

    return TokenSource(AuditStore.open(settings).connections)


async def with_secret(provider: AccountProvider, secrets: SecretReader) -> AccountProvider:
    """Raises `MissingSecret`."""
    if not (alias := provider.credential_env):
        return provider
    return replace(provider, client_secret=await secrets.value(alias))


async def token_for_listing(
    settings: Settings, provider: AccountProvider, secrets: SecretReader
) -> str | None:
    """Raises `ReachError`."""

    def read(complete: AccountProvider) -> str | None:
        from reach_workers.connections.tokens import listing_token
        from reach_workers.store import AuditStore

        with AuditStore.open(settings) as store:
            return listing_token(store.connections, complete)

    return await asyncio.to_thread(read, await with_secret(provider, secrets))


def _connect_request(attempt: Attempt, provider: AccountProvider, problem: str) -> ConnectRequest:
    call = attempt.call
    user, agents = call.user_id or "", sorted({call.agent_id or "", *call.chain})
    return ConnectRequest(
        connection_key(provider.upstream, user),
        provider.upstream,
        agents,
        connect_path(provider.upstream, user, agents),
        problem,
        waits=not (call.via or call.under_tool),  # a tool above it cannot pause
    )


def _as_call_error(failure: Exception, provider: AccountProvider, call_id: str) -> CallError:
    """Call it while `failure` is being handled."""
    match failure:
        case Denied():
            return CallError("Unauthorized", str(failure), False)
        case Unavailable():  # its text names hosts and files
            warn("connections_unavailable", str(failure), call_id=call_id)
            return CallError("Unavailable", "The database of connections cannot be used at the moment.", True)
        case ConfigError() | MissingSecret():
            return CallError("Unavailable", f"The worker cannot use {provider.upstream}. {failure}", False)
        case ReachError():
            return CallError("UpstreamError", str(failure), getattr(failure, "transient", False))
    log_bug(f"Getting a token for {provider.upstream} failed", hide_text=True, call_id=call_id)
    return CallError("InternalError", f"No token could be had ({type(failure).__name__}).", False)
