"""JWTs from one OIDC issuer: fetching its keys, verifying a token, and deciding whom it stands for."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import jwt
import msgspec

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.logs import warn
from reach_workers.proxies import proxy_for
from reach_workers.settings import Settings

T = TypeVar("T")
Claims = dict[str, Any]
Jwk = dict[str, Any]

# With a symmetric algorithm, the issuer's public key would be the secret.
_ALGORITHMS = (*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
_CLOCK_SKEW = 60  # for "not before" only: expiry gets no grace
_LONGEST_TOKEN = 16_384
_CACHE_SECONDS = 60
_CACHED_TOKENS = 4096

_FRESH_SECONDS = 300
_STALE_SECONDS = 86_400  # how long known keys serve while the issuer cannot be reached
_REFETCH_SECONDS = 2  # the least time between fetches, since anyone can send a token with an unknown key

_CLIENT_CLAIMS = ("azp", "client_id", "appid", "cid")


class InvalidToken(Unauthenticated):
    def __init__(self, reason: object) -> None:
        super().__init__(f"The token is not valid: {ascii(str(reason))[1:-1][:300]}.")


class TokenVerifier:
    """Accepts the tokens that `issuer` made for one audience."""

    def __init__(self, issuer: "Issuer", audience: str, claims: "ClaimReader") -> None:
        self.issuer = issuer
        self.audience = audience
        self.claims = claims
        self._cache: dict[str, tuple[Identity, float]] = {}

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        issuer, audience = settings.get("OIDC_ISSUER"), settings.get("OIDC_AUDIENCE")
        if not issuer and not audience:
            return None
        if not issuer or not audience:
            raise ConfigError("Set both REACH_OIDC_ISSUER and REACH_OIDC_AUDIENCE, or neither.")
        return cls(Issuer(issuer), audience, ClaimReader.from_settings(settings, audience))

    async def identify(self, token: str) -> Identity:
        """Cached for a minute, because checking a signature costs about as much as the rest of a call."""
        known = self._cache.get(token)
        if known and known[1] > time.time():
            return known[0]
        identity = self.claims.identity(await self.verify(token))
        if len(self._cache) >= _CACHED_TOKENS:
            del self._cache[next(iter(self._cache))]
        self._cache[token] = identity, min(identity.expires_at, time.time() + _CACHE_SECONDS)
        return identity

    async def verify(self, token: str) -> Claims:
        if len(token) > _LONGEST_TOKEN:
            raise InvalidToken("it is too long")
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise InvalidToken("it must be signed with an asymmetric algorithm, such as RS256")
            for key in await self.issuer.keys(header.get("kid"), header["alg"]):
                with suppress(jwt.InvalidSignatureError):
                    return self._decode(token, key)
        except jwt.PyJWTError as error:
            raise InvalidToken(error) from None
        raise InvalidToken("none of the issuer's keys signed it")

    def _decode(self, token: str, key: jwt.PyJWK) -> Claims:
        claims = jwt.decode(
            token,
            key,
            [key.algorithm_name],
            options={"require": ["exp", "iss"], "verify_aud": False, "enforce_minimum_key_length": True},
            issuer=[self.issuer.name],
            leeway=_CLOCK_SKEW,
        )
        if self.audience not in _audiences(claims):
            raise InvalidToken(f"its audience is not {self.audience}")
        if float(claims["exp"]) <= time.time():
            raise InvalidToken("it has expired")
        return claims


def _audiences(claims: Claims) -> list[Any]:
    if "aud" not in claims and claims.get("token_use") == "access":
        # Cognito's access tokens have no `aud`. They name their client, and scopes such as `<API>/read`.
        apis = (scope.rpartition("/")[0] for scope in str(claims.get("scope")).split())
        return [claims.get("client_id"), *apis]
    return _as_list(claims.get("aud"))


class IssuerMetadata(msgspec.Struct):
    """What we read of an issuer's discovery document."""

    issuer: str
    jwks_uri: str
    authorization_endpoint: str = ""
    token_endpoint: str = ""
    cloud_instance_name: str | None = None  # only Entra has it


class _KeySet(msgspec.Struct):
    keys: list[Jwk]


class Issuer:
    """The issuer's metadata and keys. Requests share one fetch, and known keys outlast an outage."""

    def __init__(self, url: str) -> None:
        if not is_secure(url):
            raise ConfigError("REACH_OIDC_ISSUER must be an https:// URL (http:// only for this machine).")
        self._url = url.rstrip("/")
        self._metadata = IssuerMetadata(url, "")
        self._keys: list[Jwk] = []
        self._fetched_at = self._tried_at = float("-inf")
        self._fetch: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        """As the issuer spells it, which may differ from the setting by a final slash."""
        return self._metadata.issuer

    async def metadata(self) -> IssuerMetadata:
        """If the issuer has never answered, it holds only the name from the settings."""
        if time.monotonic() - self._fetched_at > _FRESH_SECONDS:
            await asyncio.shield(self._refresh())
        return self._metadata

    async def keys(self, key_id: str | None, algorithm: str) -> list[jwt.PyJWK]:
        """The keys that may have signed a token with this header."""
        age = time.monotonic() - self._fetched_at
        overdue = age > _STALE_SECONDS or time.monotonic() - self._tried_at > _FRESH_SECONDS
        if overdue or not self._named(key_id):
            await asyncio.shield(self._refresh())
        elif age > _FRESH_SECONDS:
            self._refresh()  # the last try failed, so nobody waits for this one
        if time.monotonic() - self._fetched_at > _STALE_SECONDS:
            raise Unavailable("The gateway cannot check tokens: it could not get their issuer's keys.")
        return [key for each in self._named(key_id) if (key := _usable(each, algorithm))]

    def _named(self, key_id: str | None) -> list[Jwk]:
        return [key for key in self._keys if key_id in (None, key.get("kid"))]

    def _refresh(self) -> asyncio.Task[None]:
        if not self._fetch or self._fetch.done():
            self._fetch = asyncio.create_task(self._fetch_keys())
        return self._fetch

    async def _fetch_keys(self) -> None:
        # Authlib's HTTP client, so that both trust the same certificates. Most gateways never load it.
        import httpx2

        async def get(url: str, kind: type[T]) -> T:
            if not is_secure(url):
                raise ValueError(f"{url!r} is not an https:// URL")
            async with httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(proxy=proxy_for(url))) as http:
                return msgspec.json.decode((await http.get(url)).raise_for_status().content, type=kind)

        # Waiting for its turn, rather than refusing, lets the first token after a key rotation through.
        await asyncio.sleep(max(0, self._tried_at + _REFETCH_SECONDS - time.monotonic()))
        try:
            async with asyncio.timeout(10):
                found = await get(f"{self._url}/.well-known/openid-configuration", IssuerMetadata)
                if found.issuer.rstrip("/") != self._url:
                    raise ValueError(f"it calls itself {found.issuer!r}")
                self._keys = (await get(found.jwks_uri, _KeySet)).keys
                self._metadata, self._fetched_at = found, time.monotonic()
        except (httpx2.HTTPError, TimeoutError, ValueError) as error:
            warn("issuer_unavailable", f"Cannot get the keys of {self._url}: {str(error) or 'no answer'}")
        finally:
            self._tried_at = time.monotonic()


def _usable(key: Jwk, algorithm: str) -> jwt.PyJWK | None:
    """None for a key of another kind. One odd key in the issuer's set must not spoil the others."""
    if key.get("use", "sig") == "sig" and key.get("alg", algorithm) == algorithm:
        with suppress(jwt.PyJWTError, ValueError, TypeError):
            found = jwt.PyJWK(key, algorithm)
            found.Algorithm.prepare_key(found.key)  # only this notices a key on another curve
            return found
    return None


def is_secure(url: str) -> bool:
    parts = urlsplit(url)
    local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "localhost", "::1")
    return local or (parts.scheme == "https" and bool(parts.hostname))


@dataclass(frozen=True)
class ClaimReader:
    """Turns verified claims into an identity. `agent`, `user` and `roles` name the claims to read.

    An agent that acts for a user holds a token that names the user, and nothing in it shows that a model is
    involved. So a token is an agent's, unless the operator has listed its client as one that only people use.

    A token with no user or no roles is held to fewer limits, so a claim that cannot be read refuses the
    token. It never counts as absent.
    """

    audience: str
    person_clients: tuple[str, ...] = ()
    agent: str = "reach_agent"
    user: str = "sub"
    roles: str | None = None

    @classmethod
    def from_settings(cls, settings: Settings, audience: str) -> Self:
        names = {}
        for pair in words(settings.get("OIDC_CLAIMS")):
            meaning, _, claim = pair.partition("=")
            if meaning not in ("agent", "user", "roles") or not claim or meaning in names:
                raise ConfigError("REACH_OIDC_CLAIMS must look like user=email,roles=groups,agent=app_name.")
            names[meaning] = claim
        return cls(audience, words(settings.get("OIDC_PERSON_CLIENTS")), **names)

    def identity(self, claims: Claims) -> Identity:
        client = next(filter(None, (_name(claims, each) for each in _CLIENT_CLAIMS)), None)
        named = _name(claims, self.agent) or _name(claims, "act.client_id") or _name(claims, "act.sub")
        if "act" in claims and not named:
            raise InvalidToken("its claim act names no actor")
        if not (agent := named or client):
            raise InvalidToken(f"it names no agent or client in {self.agent}, {' or '.join(_CLIENT_CLAIMS)}")
        user, expires_at = _name(claims, self.user), float(claims["exp"])
        if _is_for_a_machine(claims, client or agent, user):
            # Its roles are not a user's, and must not pass to a user whom the agent names.
            return Identity(agent=agent, client=client, expires_at=expires_at)
        if not user:
            raise InvalidToken(f"it names no user in {self.user}, and a machine's has its client id as sub")
        if self.user == "email" and claims.get("email_verified") is not True:
            raise InvalidToken("its email address is not verified")
        roles = self._roles(claims)
        if client in self.person_clients and not named:
            return Identity(person=user, roles=roles, client=client, expires_at=expires_at)
        return Identity(agent=agent, user=user, roles=roles, client=client, expires_at=expires_at)

    def _roles(self, claims: Claims) -> tuple[str, ...]:
        if self.roles:
            paths, places = [self.roles], [_at(claims, self.roles)]
        else:
            paths = ["roles", "realm_access.roles", "resource_access"]
            *places, by_client = (_at(claims, path) for path in paths)
            places.append(_at(_object(by_client, "resource_access").get(self.audience), "roles"))
        found = [role for place in places for role in _as_list(place)]
        if not all(isinstance(role, str) and role and role.isprintable() for role in found):
            raise InvalidToken(f"its roles, in {' or '.join(paths)}, are not a list of names")
        roles = tuple(dict.fromkeys(role for role in found if not _is_everyones(role)))
        # Entra can be set to send groups as `roles`, so absent roles may be the groups that it left out.
        wanted = {*paths, *(path.partition(".")[0] for path in paths), *([] if roles else ["groups"])}
        if missing := wanted & _left_out(claims):
            raise InvalidToken(
                f"the issuer left out its {min(missing)}, as Entra does above 200 groups, so the user's "
                "roles are unknown. Use app roles, or send only the groups assigned to the application"
            )
        return roles


def _is_for_a_machine(claims: Claims, client: str, user: str | None) -> bool:
    """Whether it came from the client credentials grant. That takes one of the issuers' marks."""
    subject = claims.get("sub")
    # RFC 9068, Okta and Cognito. A user may have a client's name, but then the token says more about them.
    standard = subject == client and user in (None, client) and claims.keys().isdisjoint(("uid", "username"))
    auth0 = subject == f"{client}@clients" or claims.get("gty") == "client-credentials"
    own_object = bool(subject) and subject == claims.get("oid") and "tid" in claims and "scp" not in claims
    entra = claims.get("idtyp", "app" if own_object else "user") == "app"
    keycloak = claims.get("preferred_username") == f"service-account-{client}".lower() and (
        "clientHost" in claims or "clientId" in claims or "client_id" in claims
    )
    return standard or auth0 or entra or keycloak


def _is_everyones(role: str) -> bool:
    """Keycloak gives these to every user. If they counted, each would be held to the scopes of no role."""
    return role in ("offline_access", "uma_authorization") or role.startswith("default-roles-")


def _left_out(claims: Claims) -> set[str]:
    """The claims that the token says must be fetched from elsewhere."""
    names = set(_object(claims.get("_claim_names"), "_claim_names"))
    return names | {"groups"} if claims.get("hasgroups") else names


def _at(claims: Any, path: str) -> Any:
    """A claim by its whole name, which may be a URL, or else by a dotted path."""
    claims = _object(claims, f"that holds {path}")
    first, dot, rest = path.partition(".")
    return claims.get(path) if path in claims or not dot else _at(claims.get(first), rest)


def _object(value: Any, name: str) -> Claims:
    if value is not None and not isinstance(value, dict):
        raise InvalidToken(f"its claim {name} is not an object")
    return value or {}


def _name(claims: Claims, path: str) -> str | None:
    value = _at(claims, path)
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and value.isprintable()):
        return value
    raise InvalidToken(f"its claim {path} is not a name")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def words(setting: str | None) -> tuple[str, ...]:
    """The items of a setting that is a list, with commas or spaces between them."""
    return tuple((setting or "").replace(",", " ").split())
