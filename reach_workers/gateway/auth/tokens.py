"""JWTs from one OIDC issuer."""

import time
from contextlib import suppress
from typing import Any, Self

import jwt

from reach_workers.errors import ConfigError
from reach_workers.gateway.auth.claims import ClaimReader
from reach_workers.gateway.auth.issuer import Issuer
from reach_workers.gateway.auth.who import Identity, Unauthenticated
from reach_workers.settings import Settings

# With a symmetric algorithm, the issuer's public key would be the secret.
_ALGORITHMS = (*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
_CLOCK_SKEW = 60  # for "not before" only: expiry gets no grace
_REMEMBER_SECONDS = 60
_REMEMBER_TOKENS = 4096
_LONGEST_TOKEN = 16_384


class Tokens:
    def __init__(self, issuer: Issuer, audience: str, claims: ClaimReader) -> None:
        self.issuer = issuer
        self.audience = audience
        self._claims = claims
        self._checked: dict[str, tuple[Identity, float]] = {}

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        issuer, audience = settings.get("OIDC_ISSUER"), settings.get("OIDC_AUDIENCE")
        if not issuer and not audience:
            return None
        if not issuer or not audience:
            raise ConfigError("Set both REACH_OIDC_ISSUER and REACH_OIDC_AUDIENCE, or neither.")
        return cls(Issuer(issuer), audience, ClaimReader.from_settings(settings, audience))

    async def identify(self, token: str) -> Identity:
        known = self._checked.get(token)
        if known and known[1] > time.time():
            return known[0]
        try:
            identity = self._claims.identity(await self.verify(token))
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unauthenticated(f"The token is not valid: {ascii(str(error))[1:-1][:200]}.") from None
        if len(self._checked) >= _REMEMBER_TOKENS:
            del self._checked[next(iter(self._checked))]
        self._checked[token] = identity, min(identity.expires_at, time.time() + _REMEMBER_SECONDS)
        return identity

    async def verify(self, token: str) -> dict[str, Any]:
        if len(token) > _LONGEST_TOKEN:
            raise ValueError("it is too long")
        header = jwt.get_unverified_header(token)
        if header.get("alg") not in _ALGORITHMS:
            raise ValueError("it must be signed with an asymmetric algorithm, such as RS256")
        for key in await self.issuer.keys(header.get("kid"), header["alg"]):
            with suppress(jwt.InvalidSignatureError):
                return self._decode(token, key)
        raise ValueError("none of the issuer's keys signed it")

    def _decode(self, token: str, key: jwt.PyJWK) -> dict[str, Any]:
        claims = jwt.decode(
            token,
            key,
            [key.algorithm_name],
            options={"require": ["exp", "iss", "aud"], "enforce_minimum_key_length": True},
            audience=self.audience,
            issuer=[self.issuer.name],
            leeway=_CLOCK_SKEW,
        )
        if float(claims["exp"]) <= time.time():
            raise ValueError("it has expired")
        return claims
