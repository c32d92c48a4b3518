"""An upstream's credentials: what they add to a request, and the renewal of OAuth 2 access tokens."""

import asyncio
from base64 import b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Protocol, TypeVar
from urllib.parse import quote, quote_plus, unquote_plus, urlencode

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.connectors.http.network import CONNECT_SECONDS, client_certificate, httpx_options
from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.errors import ConfigError
from reach_workers.sandbox.runtime import Sandbox

_PREFETCH_SECONDS = 1
_RENEW_AHEAD_SECONDS = 60
_MAX_TOKEN_RESPONSE_BYTES = 1 << 16


class _HasStatus(Protocol):
    @property
    def status_code(self) -> int: ...


R = TypeVar("R", bound=_HasStatus)


class CredentialError(Exception):
    """There is no credential for the request, so it was not sent."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient

    def outcome(self) -> Outcome:
        outcome = failure("UpstreamError", str(self), "no", transient=self.transient)
        outcome.upstream_ok = False if self.transient else None
        return outcome


@dataclass(frozen=True, repr=False)
class AuthHeaders:
    """One credential as a request carries it: in `headers`, or as a `name=value` pair in `query`."""

    credential: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    query: str = ""
    certificate: str = ""  # for mutual TLS; it goes wherever the credential does

    def added_to(self, url: str) -> str:
        """For a URL without a fragment. A parameter of the same name is replaced, as a header would be."""
        if not self.query:
            return url
        address, _, query = url.partition("?")
        name = _name_in(self.query)
        others = [pair for pair in query.split("&") if pair and _name_in(pair) != name]
        return f"{address}?{'&'.join([*others, self.query])}"


class Credentials:
    """The credential of one upstream. `current` alone decides which one a request gets."""

    def __init__(self, server: Server, sandbox: Sandbox) -> None:
        self._auth = auth = server.auth
        self._server, self._sandbox = server, sandbox
        self._latest = AuthHeaders()
        self._tokens = _OAuthTokens(auth, server, sandbox) if auth and auth.type == "oauth2" else None
        self.renewable = self._tokens is not None
        self.user_token: str | None = None

    def for_user(self, token: str | None) -> "Credentials":
        """For the requests of one call. `token` is its user's own, if the upstream's `auth` is per user."""
        if not token:
            return self
        own = Credentials(self._server, self._sandbox)
        own.user_token = token
        return own

    async def warm(self) -> None:
        """Fetches the first token early. A failure is left for the first call to meet and report."""
        if (
            self._tokens
            and self._auth
            and (secret := self._sandbox.secrets.get(self._auth.credential_env or ""))
        ):
            await asyncio.wait([self._tokens.fetch(secret)], timeout=_PREFETCH_SECONDS)

    async def current(self, refused: AuthHeaders | None = None) -> AuthHeaders:
        """Raises `CredentialError`. It needs the sandbox's event loop only if `renewable`."""
        if self._server.client_certificate:
            self._latest = replace(self._latest, certificate=_certificate(self._server, self._sandbox))
        if not self._auth:
            return self._latest
        if self._auth.user_kind:
            if not (credential := self.user_token):
                raise CredentialError("The call has no token of its user's, and no other is used.")
        elif not (credential := self._sandbox.secrets.get(self._auth.credential_env or "")):
            raise CredentialError(f"The secret {self._auth.credential_env} is not set.")
        if self._tokens:
            credential = await self._tokens.current(credential, refused.credential if refused else None)
        if credential != self._latest.credential:
            self._latest = AuthHeaders(credential, *_placed(self._auth, credential), self._latest.certificate)
        return self._latest


async def send_with_auth(
    current: Callable[[AuthHeaders | None], Awaitable[AuthHeaders]],
    send: Callable[[AuthHeaders], Awaitable[R]],
    close: Callable[[R], Awaitable[None]],
    *,
    renew: bool,
) -> R:
    """Sends a request with the `current` credential. With `renew`, a 401 gets one more try with a new one.

    That is safe for a write too, since a 401 means that the upstream did not act.
    """
    auth = await current(None)
    response = await send(auth)
    if response.status_code == 401 and renew:
        await close(response)
        response = await send(await current(auth))
    return response


def _certificate(server: Server, sandbox: Sandbox) -> str:
    try:
        return client_certificate(server.client_certificate, sandbox.secrets)
    except ConfigError as error:
        raise CredentialError(str(error)) from None


def _placed(auth: Auth, credential: str) -> tuple[dict[str, str], str]:
    """The headers and the query that carry the credential."""
    if auth.type == "query":
        return {}, urlencode({str(auth.name): credential}, quote_via=quote)
    if auth.type == "basic":
        pair = credential if auth.username is None else f"{auth.username}:{credential}"
        return {"Authorization": _basic(pair)}, ""
    if not credential.isprintable():
        raise CredentialError(
            f"The secret {auth.credential_env} has a line break or control character in it."
        )
    if auth.type == "header":
        return {auth.name or "Authorization": credential}, ""
    return {"Authorization": f"Bearer {credential}"}, ""


def _basic(user_and_password: str) -> str:
    return f"Basic {b64encode(user_and_password.encode()).decode()}"


def _name_in(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0])


class _TokenResponse(msgspec.Struct):
    access_token: str = ""
    expires_in: float | None = None
    error: str | None = None
    error_description: str | None = None


class _OAuthTokens:
    """Access tokens from the client credentials grant. All calls share one token, and one fetch of it."""

    def __init__(self, auth: Auth, server: Server, sandbox: Sandbox) -> None:
        self._auth, self._server, self._sandbox = auth, server, sandbox
        self._token = self._secret = ""
        self._renew_at = 0.0
        self._fetch: asyncio.Task[None] | None = None

    async def current(self, secret: str, refused: str | None) -> str:
        if refused == self._token:  # otherwise another call has renewed it already
            self._renew_at = 0
        if secret != self._secret or monotonic() >= self._renew_at:
            await asyncio.shield(self.fetch(secret))  # a cancelled call must not end the others' fetch
        return self._token

    def fetch(self, secret: str) -> asyncio.Task[None]:
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._renew(secret))
            # Keeps asyncio from logging a failure that no call was waiting for.
            self._fetch.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._fetch

    async def _renew(self, secret: str) -> None:
        status, answer = await self._request_token(secret, in_header=True)
        if status in (400, 401):  # the standard prefers the header, but some issuers read only the form
            status, answer = await self._request_token(secret, in_header=False)
        if status != 200 or not answer.access_token:
            reason = ": ".join(filter(None, (answer.error, answer.error_description)))
            problem = f"The OAuth token endpoint gave no token (HTTP {status}). {reason}".strip()
            raise CredentialError(problem, transient=status >= 500 or status == 429)
        self._sandbox.learn(answer.access_token)
        lifetime = answer.expires_in or 3600
        self._token, self._secret = answer.access_token, secret
        self._renew_at = monotonic() + lifetime - min(_RENEW_AHEAD_SECONDS, lifetime / 2)

    async def _request_token(self, secret: str, *, in_header: bool) -> tuple[int, _TokenResponse]:
        import httpx  # few upstreams use OAuth, and the import would slow every sandbox's start

        url, client_id = str(self._auth.token_url), self._auth.client_id or ""
        headers = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": "reach-workers"}
        auth, form = self._auth, {"grant_type": "client_credentials"}
        wanted = {"scope": " ".join(auth.scopes), "audience": auth.audience, "resource": auth.resource}
        form |= {name: value for name, value in wanted.items() if value}
        if in_header:
            headers["Authorization"] = _basic(f"{quote_plus(client_id)}:{quote_plus(secret)}")
        else:
            form |= {"client_id": client_id, "client_secret": secret}
        body = b""
        try:
            async with (
                asyncio.timeout(CONNECT_SECONDS),
                httpx.AsyncClient(**httpx_options(url, _certificate(self._server, self._sandbox))) as client,
                client.stream("POST", url, headers=headers, data=form) as response,
            ):
                async for chunk in response.aiter_bytes():
                    if len(body := body + chunk) > _MAX_TOKEN_RESPONSE_BYTES:
                        break
        except (httpx.HTTPError, TimeoutError) as error:
            # A parser's message quotes the response, which may hold a token that is not masked yet.
            unreachable = isinstance(error, httpx.ConnectError | httpx.ProxyError)
            cause = str(error) if unreachable else type(error).__name__
            raise CredentialError(
                f"The OAuth token endpoint did not answer: {cause}", transient=True
            ) from None
        try:
            return response.status_code, msgspec.json.decode(body, type=_TokenResponse, strict=False)
        except ValueError:
            return response.status_code, _TokenResponse()
