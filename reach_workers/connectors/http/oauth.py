"""Access tokens from OAuth 2's client credentials grant."""

import asyncio
from time import monotonic
from urllib.parse import quote_plus, urlencode

import msgspec

from reach_workers.connectors.http.auth import NoCredential, basic
from reach_workers.connectors.http.connections import Broke, Connections, split
from reach_workers.connectors.http.requests import UrlTemplate
from reach_workers.connectors.http.spec import Auth
from reach_workers.sandbox.connector import Sandbox

_FETCH_SECONDS = 5
_PREFETCH_SECONDS = 1
_MAX_ANSWER_BYTES = 1 << 16
_RENEW_AHEAD_SECONDS = 60


class _Answer(msgspec.Struct):
    access_token: str = ""
    expires_in: float | None = None
    error: str = ""


class Tokens:
    def __init__(self, auth: Auth, sandbox: Sandbox) -> None:
        self._auth = auth
        self._sandbox = sandbox
        self._token = self._secret = ""
        self._renew_at = 0.0
        self._connections: Connections | None = None
        self._fetch: asyncio.Task[None] | None = None

    async def prefetch(self, secret: str) -> None:
        """A failure is left for the first call to meet and report."""
        await asyncio.wait([self._fetching(secret)], timeout=_PREFETCH_SECONDS)

    async def current(self, secret: str) -> str:
        if secret != self._secret or monotonic() >= self._renew_at:
            # Shielded, because other calls wait for the same fetch.
            await asyncio.shield(self._fetching(secret))
        return self._token

    def discard(self, token: str) -> None:
        if token == self._token:  # otherwise another call has renewed it already
            self._renew_at = 0

    def _fetching(self, secret: str) -> asyncio.Task[None]:
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._renew(secret))
            self._fetch.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._fetch

    async def _renew(self, secret: str) -> None:
        began = monotonic()
        status, answer = await self._ask(secret, in_header=True)
        if status in (400, 401):  # the standard prefers the header, but some issuers read only the form
            status, answer = await self._ask(secret, in_header=False)
        if status != 200 or not answer.access_token:
            problem = f"The OAuth token endpoint gave no token (HTTP {status}). {answer.error}".strip()
            raise NoCredential(problem, transient=status >= 500 or status == 429)
        self._sandbox.learn(answer.access_token)
        lifetime = answer.expires_in or 3600
        self._token, self._secret = answer.access_token, secret
        self._renew_at = began + lifetime - min(_RENEW_AHEAD_SECONDS, lifetime / 2)

    async def _ask(self, secret: str, *, in_header: bool) -> tuple[int, _Answer]:
        auth, client = self._auth, self._auth.client_id or ""
        form = {"grant_type": "client_credentials"} | (
            {"scope": " ".join(auth.scopes)} if auth.scopes else {}
        )
        headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
        if in_header:
            headers["Authorization"] = basic(f"{quote_plus(client)}:{quote_plus(secret)}")
        else:
            form |= {"client_id": client, "client_secret": secret}
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                return await self._post(headers, urlencode(form).encode())
        except (Broke, TimeoutError) as error:
            problem = f"The OAuth token endpoint did not answer: {str(error) or 'timed out'}"
            raise NoCredential(problem, transient=True) from None

    async def _post(self, given: dict[str, str], body: bytes) -> tuple[int, _Answer]:
        origin, target = split(UrlTemplate(str(self._auth.token_url)).fill({}, ""))
        headers = origin.headers()
        headers.update(given)
        self._connections = (
            self._connections or Connections()
        )  # only now is this sure to be the loop's thread
        response = await self._connections.send(origin, "POST", target, headers, body, connect_seconds=None)
        try:
            return response.status, _parsed(await response.read_up_to(_MAX_ANSWER_BYTES))
        finally:
            response.release()


def _parsed(body: bytes) -> _Answer:
    try:
        return msgspec.json.decode(body, type=_Answer, strict=False)
    except ValueError:
        return _Answer()
