"""Talking to an authorization server: the sign-in link, token requests and revocation. All of it blocks."""

import ssl
import time
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import httpx2
import msgspec
from msgspec import Struct

from reach_workers.catalog.connections import AccountProvider
from reach_workers.errors import ReachError
from reach_workers.results.masking import Scrubber, mask_tokens
from reach_workers.store.connections import OAuthClient, Tokens

if TYPE_CHECKING:
    from authlib.integrations.httpx_client import OAuth2Client

CLIENT_DOCUMENT_PATH = "/client-metadata.json"

_SECONDS = 10
_MAX_ANSWER_BYTES = 1 << 18
_RENEW_AHEAD_SECONDS = 60
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "subject_token", "token")
_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"


class ProviderError(ReachError):
    """The authorization server refused, or did not answer. The message holds no token."""

    def __init__(self, message: str, *, code: str | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.code, self.transient = code, transient


class Authorization(Struct, frozen=True, omit_defaults=True):
    """Where a person is sent to sign in, and what the answer is checked against."""

    url: str
    client: OAuthClient
    scopes: tuple[str, ...] = ()
    issuer: str | None = None
    names_itself: bool = False  # it has promised to send `iss`, as in RFC 9207


class TokenAnswer(Struct):
    access_token: str = ""
    token_type: str | None = None
    refresh_token: str | None = None
    expires_in: float | None = None
    scope: Any = None
    error: Any = None
    error_description: Any = None


def client_metadata(redirect_uris: list[str]) -> dict[str, Any]:
    """What we say of ourselves, when we register or in the document at `CLIENT_DOCUMENT_PATH`."""
    is_web = all(uri.startswith("https:") for uri in redirect_uris)
    return {
        "client_name": "Reach Workers",
        "application_type": "web" if is_web else "native",
        "redirect_uris": redirect_uris,
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }


def stated_client(provider: AccountProvider) -> OAuthClient | None:
    """The client that the registry describes, if it says enough."""
    if not (provider.client_id and provider.token_url):
        return None
    return OAuthClient(
        provider.client_id,
        provider.token_url,
        revocation_url=provider.revocation_url,
        resource=provider.resource,
    )


def sign_in_url(
    provider: AccountProvider, authorization: Authorization, redirect_uri: str, state: str, verifier: str
) -> str:
    # OpenID Connect gives no refresh token without a prompt.
    prompts = "offline_access" in authorization.scopes and "prompt=" not in authorization.url
    with http_client(authorization.client.client_id) as http:
        url, _ = http.create_authorization_url(
            authorization.url,
            state,
            verifier,
            redirect_uri=redirect_uri,
            scope=" ".join(authorization.scopes),
            audience=provider.audience,
            resource=authorization.client.resource,
            prompt="consent" if prompts else None,
        )
    return url


def redeem_code(
    provider: AccountProvider, authorization: Authorization, redirect_uri: str, code: str, verifier: str
) -> Tokens:
    form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
    asked = Tokens(scopes=authorization.scopes)
    return _request_tokens(provider, authorization.client, form | {"redirect_uri": redirect_uri}, asked)


def refresh(provider: AccountProvider, client: OAuthClient, old: Tokens) -> Tokens:
    form = {"grant_type": "refresh_token", "refresh_token": old.refresh or ""}
    return _request_tokens(provider, client, form, old)


def exchange(provider: AccountProvider, subject_token: str) -> Tokens:
    """RFC 8693. A refresh token is dropped, since it would outlive the caller's own token."""
    client = stated_client(provider)
    assert client
    form = {"grant_type": _EXCHANGE, "subject_token": subject_token, "subject_token_type": _ACCESS_TOKEN}
    form |= {"scope": " ".join(provider.scopes), "audience": provider.audience or ""}
    return msgspec.structs.replace(_request_tokens(provider, client, form, Tokens()), refresh=None)


def revoke(provider: AccountProvider, client: OAuthClient, tokens: Tokens) -> bool:
    """RFC 7009. Whether the server has confirmed it."""
    if not (client.revocation_url and tokens.access):
        return False
    hint = "refresh_token" if tokens.refresh else "access_token"
    form = {"token": tokens.refresh or tokens.access, "token_type_hint": hint}
    try:
        return _post(provider, client, client.revocation_url, form)[0] == 200
    except ProviderError:
        return False


def new_tokens(
    access: str, refresh: str | None = None, expires_in: float | None = None, scopes: tuple[str, ...] = ()
) -> Tokens:
    now = time.time()
    ahead = min(_RENEW_AHEAD_SECONDS, (expires_in or 0) / 4)
    return Tokens(access, refresh, now, now + expires_in - ahead if expires_in else None, scopes)


def _request_tokens(
    provider: AccountProvider, client: OAuthClient, form: dict[str, str], before: Tokens
) -> Tokens:
    """What the answer leaves out, such as a refresh token that does not rotate, stays as `before`."""
    status, answer = _post(provider, client, client.token_url, form | {"resource": client.resource or ""})
    if status != 200 or not answer.access_token:
        reason = ": ".join(str(each) for each in (answer.error, answer.error_description) if each)
        sent = (client.secret, provider.client_secret, *map(form.get, _SECRET_FIELDS))
        reason = mask_tokens(Scrubber(filter(None, sent)).text(reason))[:500]
        problem = f"The authorization server of {provider.upstream} gave no token (HTTP {status}). {reason}"
        raise ProviderError(problem.strip(), code=str(answer.error), transient=status >= 500 or status == 429)
    if not answer.access_token.isprintable() or (answer.token_type or "").lower() in ("dpop", "n_a"):
        raise ProviderError(f"The authorization server of {provider.upstream} gave no bearer token.")
    scopes = tuple(answer.scope.split()) if isinstance(answer.scope, str) else before.scopes
    return new_tokens(answer.access_token, answer.refresh_token or before.refresh, answer.expires_in, scopes)


def _post(
    provider: AccountProvider, client: OAuthClient, url: str, form: dict[str, str]
) -> tuple[int, TokenAnswer]:
    secret, form = (
        client.secret or provider.client_secret,
        {name: each for name, each in form.items() if each},
    )
    # The standard prefers the header, but some servers read only the form.
    usual = ["client_secret_basic", "client_secret_post"] if secret else ["none"]
    with http_client(client.client_id, secret) as http:
        for method in [client.method] if client.method else usual:
            try:
                response = http.post(url, data=form, auth=cast(httpx2.Auth, http.client_auth(method)))
            except httpx2.HTTPError as error:
                raise unreachable(f"The authorization server of {provider.upstream}", error) from None
            try:
                answer = msgspec.json.decode(response.content, type=TokenAnswer, strict=False)
            except (ValueError, RecursionError):
                answer = TokenAnswer()
            # Any other refusal may have spent a code or a refresh token, which must not be sent twice.
            if response.status_code != 401 and answer.error not in ("invalid_client", "invalid_request"):
                break
    return response.status_code, answer


def http_client(client_id: str | None = None, secret: str | None = None) -> "OAuth2Client":
    """Follows no redirect, and limits an answer's size and time, since an MCP server chooses whom we ask."""
    from authlib.integrations.httpx_client import OAuth2Client  # most gateways never need it

    headers = {"Accept": "application/json", "Accept-Encoding": "identity", "User-Agent": "reach-workers"}
    return OAuth2Client(
        client_id,
        secret,
        headers=headers,
        timeout=_SECONDS,
        code_challenge_method="S256",
        verify=_tls_context(),
        event_hooks={"response": [_LimitedBody]},
    )


@cache
def _tls_context() -> ssl.SSLContext:
    """Reading the certificate authorities takes longer than a request does."""
    return ssl.create_default_context()


def unreachable(who: str, error: httpx2.HTTPError) -> ProviderError:
    # A parser's message quotes the response, which may hold a token.
    cause = str(error) if isinstance(error, httpx2.ConnectError) else type(error).__name__
    return ProviderError(f"{who} did not answer: {cause}", transient=True)


class _LimitedBody(httpx2.SyncByteStream):
    """Puts itself in the place of a response's body."""

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.SyncByteStream)
        self._body, response.stream = response.stream, self
        response.headers.pop("Content-Encoding", None)  # none was asked for, and it would get round the limit

    def __iter__(self) -> Iterator[bytes]:
        size, deadline = 0, time.monotonic() + _SECONDS
        for chunk in self._body:
            if (size := size + len(chunk)) > _MAX_ANSWER_BYTES or time.monotonic() > deadline:
                raise httpx2.ReadError("The answer is too large or too slow.")
            yield chunk

    def close(self) -> None:
        self._body.close()
