"""What a verified token's claims mean.

An agent that acts for a user holds a token that names the user, and nothing in it says that no model is
involved. So a token is an agent's, unless the operator has named its client as one that only people use.
"""

from dataclasses import dataclass
from typing import Any, Self

from reach_workers.calls import MAX_NAME_CHARS
from reach_workers.errors import ConfigError
from reach_workers.gateway.auth.who import Identity
from reach_workers.settings import Settings

Claims = dict[str, Any]

_CLIENT = ("azp", "client_id", "appid", "cid")
# Keycloak gives these to everyone; counted, they would restrict each user to the scopes of no role.
_BUILT_IN_ROLES = ("offline_access", "uma_authorization", "default-roles-")


@dataclass(frozen=True)
class ClaimReader:
    audience: str
    person_clients: tuple[str, ...] = ()
    agent: str = "reach_agent"
    user: str = "sub"
    roles: str | None = None

    @classmethod
    def from_settings(cls, settings: Settings, audience: str) -> Self:
        names = {}
        for pair in _words(settings.get("OIDC_CLAIMS")):
            meaning, _, claim = pair.partition("=")
            if meaning not in ("agent", "user", "roles") or not claim:
                raise ConfigError("REACH_OIDC_CLAIMS must look like user=email,roles=groups,agent=app_name.")
            names[meaning] = claim
        return cls(audience, _words(settings.get("OIDC_PERSON_CLIENTS")), **names)

    def identity(self, claims: Claims) -> Identity:
        """Raises `ValueError`."""
        client = next(filter(None, (_name(claims, each) for each in _CLIENT)), None)
        named = _name(claims, self.agent) or _name(claims, "act.client_id") or _name(claims, "act.sub")
        if not (agent := named or client):
            raise ValueError(f"it names no agent or client in {self.agent}, {' or '.join(_CLIENT)}")
        expires_at = float(claims["exp"])
        if _is_for_a_machine(claims, agent, client):
            # Its roles are not a user's, and must not pass to a user whom the agent names.
            return Identity(agent=agent, client=client, expires_at=expires_at)
        if not (user := _name(claims, self.user)):
            raise ValueError(f"it names no user in {self.user}")
        if self.user == "email" and claims.get("email_verified") is not True:
            raise ValueError("its email address is not verified")
        roles = self._roles(claims)
        if client in self.person_clients and not named and "act" not in claims:
            return Identity(person=user, roles=roles, client=client, expires_at=expires_at)
        return Identity(agent=agent, user=user, roles=roles, client=client, expires_at=expires_at)

    def _roles(self, claims: Claims) -> tuple[str, ...]:
        if self.roles:
            places = [_at(claims, self.roles)]
        else:
            of_client = _at(_at(claims, "resource_access"), self.audience)
            places = [_at(claims, "roles"), _at(claims, "realm_access.roles"), _at(of_client, "roles")]
        found = (role for place in places for role in (place if isinstance(place, list) else [place]))
        return tuple(dict.fromkeys(r for r in found if _is_name(r) and not r.startswith(_BUILT_IN_ROLES)))


def _is_for_a_machine(claims: Claims, agent: str, client: str | None) -> bool:
    """Whether it came from the client credentials grant, which each issuer marks in its own way."""
    subject = claims.get("sub")
    auth0 = subject == f"{client}@clients" or claims.get("gty") == "client-credentials"
    entra = claims.get("idtyp") == "app" or (
        "tid" in claims and "scp" not in claims and subject == claims.get("oid")
    )
    keycloak = claims.get("preferred_username") == f"service-account-{client}".lower() and (
        "clientHost" in claims or "clientId" in claims or "client_id" in claims
    )
    return subject in (None, client or agent) or auth0 or entra or keycloak


def _at(claims: Any, path: str) -> Any:
    """A claim by its whole name, which may be a URL, or else by a dotted path."""
    if not isinstance(claims, dict):
        return None
    first, dot, rest = path.partition(".")
    return claims.get(path) if path in claims or not dot else _at(claims.get(first), rest)


def _name(claims: Claims, path: str) -> str | None:
    value: str | None = _at(claims, path)
    if value is not None and not _is_name(value):
        raise ValueError(f"its claim {path} is not a name")
    return value


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARS and value.isprintable()


def _words(text: str | None) -> tuple[str, ...]:
    return tuple((text or "").replace(",", " ").split())
