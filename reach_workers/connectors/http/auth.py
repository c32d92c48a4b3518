"""An upstream's credentials, as what to add to a request."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote_plus, urlencode

from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.sandbox.connector import Sandbox

if TYPE_CHECKING:
    from reach_workers.connectors.http.oauth import Tokens


class NoCredential(Exception):
    """The request cannot be signed, so it was not sent."""

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


@dataclass(frozen=True, repr=False)
class Pass:
    credential: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    query: str = ""

    def added_to(self, url: str) -> str:
        """For a URL without a fragment. As with a header, no argument may stand in for the credential."""
        if not self.query:
            return url
        address, _, query = url.partition("?")
        name = _name_in(self.query)
        others = [pair for pair in query.split("&") if pair and _name_in(pair) != name]
        return f"{address}?{'&'.join([*others, self.query])}"


class Credentials:
    def __init__(self, server: Server, sandbox: Sandbox) -> None:
        self._auth = server.auth
        self._sandbox = sandbox
        self._latest = Pass()
        self._tokens: Tokens | None = None
        if server.auth and server.auth.type == "oauth2":
            from reach_workers.connectors.http import oauth

            self._tokens = oauth.Tokens(server.auth, sandbox)

    async def warm(self) -> None:
        if self._tokens and self._auth and (secret := self._sandbox.secrets.get(self._auth.credential_env)):
            await self._tokens.prefetch(secret)

    async def current(self) -> Pass:
        return self._for(await self._tokens.current(self._secret())) if self._tokens else self.fixed()

    def fixed(self) -> Pass:
        """`current`, unless it is `renewable`."""
        return self._for(self._secret()) if self._auth else self._latest

    def _secret(self) -> str:
        assert self._auth
        if not (secret := self._sandbox.secrets.get(self._auth.credential_env)):
            raise NoCredential(f"The secret {self._auth.credential_env} is not set.")
        return secret

    def _for(self, credential: str) -> Pass:
        if self._auth and credential != self._latest.credential:
            self._latest = _pass(self._auth, credential)
        return self._latest

    @property
    def renewable(self) -> bool:
        return self._tokens is not None

    async def renewed(self, refused: Pass) -> Pass:
        """What to try after a 401."""
        if self._tokens:
            self._tokens.discard(refused.credential)
        return await self.current()


def with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url


def _name_in(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0])


def basic(user_and_password: str) -> str:
    return f"Basic {b64encode(user_and_password.encode()).decode()}"


def _pass(auth: Auth, credential: str) -> Pass:
    if auth.type == "query":
        return Pass(credential, query=urlencode({str(auth.name): credential}, quote_via=quote))
    if auth.type == "basic":
        pair = credential if auth.username is None else f"{auth.username}:{credential}"
        return Pass(credential, {"Authorization": basic(pair)})
    if not credential.isprintable():
        raise NoCredential(f"The secret {auth.credential_env} has a line break or control character in it.")
    if auth.type == "header":
        return Pass(credential, {auth.name or "Authorization": credential})
    return Pass(credential, {"Authorization": f"Bearer {credential}"})
