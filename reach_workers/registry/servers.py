"""Where an outside system is, how to sign in to it, and what a sandbox may reach."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import SplitResult, parse_qsl, urlsplit

from pydantic import BeforeValidator, model_validator

from reach_workers.catalog.connections import AccountProvider
from reach_workers.catalog.definitions import ClientCertificate
from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.registry.documents import KEEP_IT_SECRET
from reach_workers.registry.fields import (
    Count,
    Entry,
    Flag,
    SecretAlias,
    Text,
    Texts,
    Words,
    any_case,
    comma_list,
    field,
    invalid,
    matching,
    text,
    written_as,
)

HEADER_NAME = r"[A-Za-z0-9!#$%&'*+.^_`|~-]+"

_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[\w*.-]+|[0-9a-f:.]+")
_SECRET_HEADERS = {"authorization", "proxy-authorization", "x-api-key", "api-key", "x-auth-token"}
_SECRET_PARAMETER = re.compile(r"api[_-]?key|(access_)?token|password|(client_)?secret", re.IGNORECASE)
_CLIENT = ("token_url", "client_id")
_OAUTH = (*_CLIENT, "scopes", "audience", "resource")
_AUTH_NEEDS = {"header": ("name",), "query": ("name",), "oauth2": _CLIENT, "token_exchange": _CLIENT}
_AUTH_TAKES = {
    "bearer": ("per_user",),
    "header": ("per_user", "name"),
    "query": ("per_user", "name"),
    "basic": ("per_user", "username"),
    "oauth2": _OAUTH,
    "user_oauth": (*_OAUTH, "authorization_url", "revocation_url"),
    "token_exchange": _OAUTH,
}


def checked_url(value: Any) -> str:
    parts = _split(written := text(value))
    if parts and "{" in parts.netloc:
        raise ValueError("a placeholder may not be in the host, or a caller could choose where requests go")
    if not parts or parts.scheme not in _PORTS or not _address(parts) or parts.fragment:
        raise ValueError(
            "must be a URL that starts with http:// or https://, with a valid host and no #fragment"
        )
    if "@" in parts.netloc:
        raise ValueError("this URL holds a user name or password; use `auth: {type: basic, ...}`")
    refuse_key_in_query(value)
    return written


def refuse_key_in_query(url: str) -> None:
    for name, value in parse_qsl(url.partition("?")[2]) if "?" in url else ():
        if _SECRET_PARAMETER.fullmatch(name) and "{" not in value and not getattr(url, "expanded", False):
            raise ValueError(f"{name!r} in this URL looks like a credential; {KEEP_IT_SECRET}")


def joined(base_url: str, endpoint: str) -> str:
    """Both may have a query."""
    base, _, base_query = base_url.partition("?")
    path, _, query = endpoint.partition("?")
    whole = f"{base.rstrip('/')}/{path.lstrip('/')}" if path else base
    return f"{whole}?{'&'.join(filter(None, (base_query, query)))}" if base_query or query else whole


def address(url: str) -> str:
    """`host:port` of a URL that `checked_url` has accepted."""
    return _address(urlsplit(url))


def origin(url: str) -> str:
    return f"{urlsplit(url).scheme}://{address(url)}"


def secrets_of(server: Server) -> tuple[str, ...]:
    certificate = server.client_certificate.secrets if server.client_certificate else ()
    shared = _shared_auth(server)
    return (shared.credential_env, *certificate) if shared and shared.credential_env else certificate


def addresses_of(server: Server) -> set[str]:
    shared = _shared_auth(server)
    return {address(each) for each in (server.base_url, shared and shared.token_url) if each}


def _shared_auth(server: Server) -> Auth | None:
    """The worker gets users' tokens, so a sandbox needs neither their client's secret nor its server."""
    return None if server.auth and server.auth.user_kind else server.auth


def account_provider(upstream: str, auth: Auth, address: str, **facts: Any) -> AccountProvider:
    """For an `auth` that is per user."""
    assert auth.user_kind
    settings = {name: getattr(auth, name) for name in (*_AUTH_TAKES["user_oauth"], "credential_env")}
    takes_pair = auth.type == "basic" and auth.username is None
    return AccountProvider(
        upstream=upstream, kind=auth.user_kind, address=address, takes_pair=takes_pair, **settings, **facts
    )


def network_address(value: Any) -> str:
    """`host:port`, `host:*` or a Unix socket's path. A bare host means port 443, and a URL its own port."""
    if text(value).startswith("/") and text(value).isprintable():
        return text(value)
    written = text(value).removesuffix(":*")
    parts = _split(written if "://" in written else f"https://{written}")
    if not parts or not _address(parts) or "@" in parts.netloc:
        raise ValueError("must be a host and port, such as api.example.com:443, or the path of a Unix socket")
    return _address(parts) if written == text(value) else f"{_address(parts).rpartition(':')[0]}:*"


def _split(written: str) -> SplitResult | None:
    try:
        return None if re.search(r"[\x00-\x1f]", written) else urlsplit(written)
    except ValueError:
        return None


def _address(parts: SplitResult) -> str:
    try:
        host, port = parts.hostname or "", _PORTS.get(parts.scheme) if parts.port is None else parts.port
    except ValueError:
        return ""
    if not port or not _HOST.fullmatch(host):
        return ""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _header_names(headers: Any) -> Any:
    for name, value in headers.items() if isinstance(headers, dict) else ():
        if not re.fullmatch(HEADER_NAME, name):
            raise invalid(f"{name!r} is not a valid header name", name)
        if name.lower() in _SECRET_HEADERS and not getattr(value, "expanded", False):
            raise invalid(f"the {name} header holds a credential; {KEEP_IT_SECRET}", name)
    return headers


Url = Annotated[str, BeforeValidator(checked_url)]
HeaderValue = Annotated[str, matching(r"[\x20-\x7e]*", "one line of ASCII text")]
HeaderValues = Annotated[dict[str, HeaderValue], BeforeValidator(_header_names)]
Network = Annotated[tuple[Annotated[str, BeforeValidator(network_address)], ...], BeforeValidator(comma_list)]
AuthType = Annotated[
    Literal["bearer", "header", "query", "basic", "oauth2", "user_oauth", "token_exchange"],
    any_case(service_account="bearer"),
]
ParameterName = Annotated[str, matching(HEADER_NAME, "the name of a header or query parameter")]


class AuthEntry(Entry):
    type: AuthType = field(..., "How the credential is sent.")
    credential_env: SecretAlias | None = field(None, "The secret: a token, password or client secret.")
    per_user: Flag = field(False, "Whether each user gives a token of their own, in place of a secret.")
    name: ParameterName | None = field(None, "For header and query: the name to send it under.")
    username: Text | None = field(None, "For basic. Without it, the secret is user:password.")
    token_url: Url | None = field(None, "For OAuth: where tokens come from.")
    client_id: Text | None = field(None, "For OAuth: the client's id.")
    scopes: Words = field((), "For OAuth: the scopes to ask for.")
    audience: Text | None = field(None, "For OAuth: the API that tokens are for, as Auth0 asks.")
    resource: Text | None = field(None, "For OAuth: the API that tokens are for, as in RFC 8707.")
    authorization_url: Url | None = field(None, "For user_oauth: where people sign in.")
    revocation_url: Url | None = field(None, "For user_oauth: where to report a revoked connection.")

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        if missing := [f"`{key}`" for key in _AUTH_NEEDS.get(self.type, ()) if not self.states(key)]:
            raise ValueError(f"auth of type {self.type} needs {' and '.join(missing)}")
        others = self.model_fields_set - {"type", "credential_env", *_AUTH_TAKES.get(self.type, ())}
        self.refuse(sorted(others), f"has no meaning for auth of type {self.type}")
        if self.per_user:
            self.refuse(["credential_env"], "has no meaning with `per_user`: no call falls back on a secret")
        elif self.type not in ("user_oauth", "token_exchange"):
            if not self.credential_env:
                raise ValueError("`credential_env` is missing")
        elif not (self.token_url and self.client_id):
            # Or an MCP server could name any place to send the client's secret to.
            self.refuse(("credential_env", "authorization_url"), "needs a `token_url` and a `client_id`")
        return self


AuthSetting = Annotated[Auth, written_as(AuthEntry)]


class ClientCertificateEntry(Entry):
    certificate_env: SecretAlias = field(..., "The secret that holds the certificate and its chain, as PEM.")
    key_env: SecretAlias | None = field(None, "The secret that holds its private key, if that is another.")


ClientCertificateSetting = Annotated[ClientCertificate, written_as(ClientCertificateEntry)]


class PathsEntry(Entry):
    read: Texts = field((), "Files and folders that it may read.")
    write: Texts = field((), "Files and folders that it may read and write.")


class SandboxFields(Entry):
    """What a sandbox that runs someone else's code may use."""

    network: Network = field(
        (), "Each host:port or Unix socket that it may connect to. A bare host means port 443."
    )
    paths: PathsEntry | None = field(
        None, "The files that it may use, from the folder that holds the registry."
    )
    memory_mb: Count = field(1024, "The memory of its process, with any children.")

    @property
    def stated_paths(self) -> dict[str, tuple[str, ...]] | None:
        return None if self.paths is None else self.paths.stated("read", "write")
