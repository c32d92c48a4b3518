"""Signing a person in at the OIDC issuer: the authorization code flow, with PKCE, a state and a nonce."""

import asyncio
import secrets
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import jwt
from msgspec import Struct

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.auth.tokens import Claims, InvalidToken, IssuerMetadata, TokenVerifier, is_secure
from reach_workers.logs import warn
from reach_workers.proxies import proxy_for
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from authlib.integrations.httpx_client import AsyncOAuth2Client

CALLBACK = "/sign-in/callback"
ATTEMPT_SECONDS = 600


class SignInAttempt(Struct, array_like=True):
    """Kept in a signed cookie, so that only the browser that began a sign-in can finish it."""

    wanted: str  # the page to go to afterwards
    state: str
    nonce: str
    verifier: str
    until: float

    @classmethod
    def new(cls, wanted: str) -> Self:
        state, nonce, verifier = (secrets.token_urlsafe(32) for _ in range(3))
        return cls(wanted, state, nonce, verifier, time.time() + ATTEMPT_SECONDS)


class SingleSignOn:
    def __init__(self, api: TokenVerifier, client_id: str, secret: str | None, public_url: str) -> None:
        self._client_id, self._secret = client_id, secret
        self._redirect_uri = public_url + CALLBACK
        claims = replace(api.claims, person_clients=(client_id,))
        self._id_tokens = TokenVerifier(api.issuer, client_id, claims)

    @classmethod
    def from_settings(cls, settings: Settings, api: TokenVerifier | None, public_url: str) -> Self | None:
        if not (client_id := settings.get("OIDC_CLIENT_ID")):
            return None
        if not api:
            raise ConfigError("REACH_OIDC_CLIENT_ID needs REACH_OIDC_ISSUER and REACH_OIDC_AUDIENCE.")
        return cls(api, client_id, settings.get("OIDC_CLIENT_SECRET") or None, public_url)

    async def authorization_url(self, attempt: SignInAttempt) -> str:
        """Where to send the browser."""
        endpoint = (await self._metadata()).authorization_endpoint
        async with self._client() as client:
            url, _ = client.create_authorization_url(
                endpoint, attempt.state, attempt.verifier, nonce=attempt.nonce
            )
        return url

    async def finish(self, attempt: SignInAttempt | None, state: str, code: str) -> Identity:
        """The person who came back with this code. Raises `Unauthenticated`, or `Unavailable`."""
        if not attempt or attempt.until <= time.time() or attempt.state != state:
            raise Unauthenticated("That sign-in took too long, or began in another browser. Try again.")
        if not code:
            raise Unauthenticated("Your identity provider did not sign you in.")
        tokens = await self._redeem(code, attempt.verifier)
        claims = {"azp": self._client_id} | await self._id_tokens.verify(str(tokens.get("id_token")))
        if claims.get("nonce") != attempt.nonce:
            raise InvalidToken("it belongs to another sign-in")
        identity = self._id_tokens.claims.identity(claims | _okta_names(claims, tokens.get("access_token")))
        if not identity.person:
            raise InvalidToken("it is an agent's, or was issued to another client")
        return identity

    async def _redeem(self, code: str, verifier: str) -> dict[str, Any]:
        import httpx2
        from authlib.integrations.base_client import OAuthError

        endpoint = (await self._metadata()).token_endpoint
        try:
            transport = httpx2.AsyncHTTPTransport(proxy=proxy_for(endpoint))
            async with self._client(transport=transport) as client, asyncio.timeout(10):
                return await client.fetch_token(endpoint, code=code, code_verifier=verifier)
        except (OAuthError, httpx2.HTTPError, TimeoutError, ValueError) as error:
            warn("sign_in_failed", f"{endpoint} gave no token: {str(error) or 'no answer'}")
            if isinstance(error, OAuthError):
                raise Unauthenticated("Your identity provider refused this sign-in. Try again.") from None
            raise Unavailable("The token issuer cannot be reached.") from error

    async def _metadata(self) -> IssuerMetadata:
        found = await self._id_tokens.issuer.metadata()
        if not (is_secure(found.authorization_endpoint) and is_secure(found.token_endpoint)):
            raise Unavailable("The token issuer is down, or names no https:// endpoints for signing in.")
        return found

    def _client(self, **options: Any) -> "AsyncOAuth2Client":
        from authlib.integrations.httpx_client import AsyncOAuth2Client  # most gateways never need it

        return AsyncOAuth2Client(
            self._client_id,
            self._secret,
            scope="openid profile email",
            redirect_uri=self._redirect_uri,
            code_challenge_method="S256",
            timeout=10,
            **options,
        )


def _okta_names(id_claims: Claims, access_token: Any) -> Claims:
    """In Okta's ID token, `sub` is a user's id. In its access tokens it is their login, and `uid` the id.

    Agents hold access tokens, so the console must use the same name, or nobody could confirm their own calls.
    This one needs no signature check: it came straight from the issuer, beside the verified ID token.
    """
    try:
        access = jwt.decode(access_token, options={"verify_signature": False})
    except jwt.PyJWTError:  # other issuers' access tokens need not be JWTs
        return {}
    same_user = "uid" in access and access["uid"] == id_claims.get("sub")
    return {"sub": access.get("sub"), "uid": access["uid"]} if same_user else {}
