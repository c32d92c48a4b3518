"""Signing a person in at the OIDC issuer: the authorization code flow, with PKCE, a state and a nonce."""

import hashlib
import secrets
import time
from base64 import b64encode, urlsafe_b64encode
from dataclasses import replace
from typing import Self
from urllib.parse import quote_plus, urlencode

import jwt
from msgspec import Struct

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.gateway.auth.claims import ClaimReader
from reach_workers.gateway.auth.issuer import fetch
from reach_workers.gateway.auth.tokens import Tokens
from reach_workers.gateway.auth.who import Identity, Unauthenticated
from reach_workers.logs import warn
from reach_workers.settings import Settings

CALLBACK = "/sign-in/callback"
ATTEMPT_SECONDS = 600


class Attempt(Struct, array_like=True):
    """What the browser that set out must bring back."""

    wanted: str
    state: str
    nonce: str
    verifier: str
    until: float

    @classmethod
    def new(cls, wanted: str) -> Self:
        state, nonce, verifier = (secrets.token_urlsafe(32) for _ in range(3))
        return cls(wanted, state, nonce, verifier, time.time() + ATTEMPT_SECONDS)


class _Granted(Struct):
    id_token: str


class CodeFlow:
    def __init__(self, settings: Settings, api: Tokens, client: str, public_url: str) -> None:
        self._issuer = api.issuer
        self._client = {"client_id": client, "redirect_uri": public_url + CALLBACK}
        self._secret = settings.get("OIDC_CLIENT_SECRET")
        self._claims = replace(ClaimReader.from_settings(settings, api.audience), person_clients=(client,))
        self._id_tokens = Tokens(api.issuer, client, self._claims)

    @classmethod
    def from_settings(cls, settings: Settings, api: Tokens | None, public_url: str) -> Self | None:
        if not (client := settings.get("OIDC_CLIENT_ID")):
            return None
        if not api:
            raise ConfigError("REACH_OIDC_CLIENT_ID needs REACH_OIDC_ISSUER and REACH_OIDC_AUDIENCE.")
        return cls(settings, api, client, public_url)

    async def address(self, attempt: Attempt) -> str:
        """Where to send the browser."""
        endpoint, _ = await self._issuer.endpoints()
        challenge = urlsafe_b64encode(hashlib.sha256(attempt.verifier.encode()).digest()).rstrip(b"=")
        query = self._client | {
            "response_type": "code",
            "scope": "openid profile email",
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
        }
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"

    async def finish(self, attempt: Attempt | None, state: str, code: str) -> Identity:
        """Raises `Unauthenticated`, or `Unavailable`."""
        if not attempt or attempt.until <= time.time() or attempt.state != state:
            raise Unauthenticated("That sign-in took too long, or began in another browser. Try again.")
        if not code:
            raise Unauthenticated("Your identity provider did not sign you in.")
        try:
            return await self._person(await self._redeem(code, attempt.verifier), attempt.nonce)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unauthenticated(f"The provider's token is not valid: {str(error)[:200]}.") from None

    async def _redeem(self, code: str, verifier: str) -> str:
        import aiohttp

        _, endpoint = await self._issuer.endpoints()
        form = self._client | {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(10), trust_env=True) as http:
                granted: _Granted = await fetch(http, endpoint, _Granted, form, self._client_header())
                return granted.id_token
        except (aiohttp.ClientError, TimeoutError) as error:
            warn("sign_in_failed", f"{endpoint} gave no token: {str(error) or 'no answer'}")
            if isinstance(error, aiohttp.ClientResponseError) and error.status < 500:
                raise Unauthenticated("Your identity provider refused this sign-in. Try again.") from None
            raise Unavailable("The token issuer is away.") from error

    def _client_header(self) -> dict[str, str]:
        if not self._secret:
            return {}
        pair = f"{quote_plus(self._client['client_id'])}:{quote_plus(self._secret)}"
        return {"Authorization": f"Basic {b64encode(pair.encode()).decode()}"}

    async def _person(self, id_token: str, nonce: str) -> Identity:
        claims = {"azp": self._client["client_id"]} | await self._id_tokens.verify(id_token)
        if claims.get("nonce") != nonce:
            raise ValueError("it belongs to another sign-in")
        identity = self._claims.identity(claims)
        if not identity.person:
            raise ValueError("it is an agent's, or was issued to another client")
        return identity
