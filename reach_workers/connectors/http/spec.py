"""The connector settings of HTTP tools: what the registry hands to the sandbox."""

from typing import Literal

from msgspec import field

from reach_workers.catalog.definitions import ClientCertificate, Definition, UserAuthKind

RequestPart = Literal["path", "query", "header", "body"]


class Auth(Definition, frozen=True, kw_only=True):
    type: Literal["bearer", "header", "query", "basic", "oauth2", "user_oauth", "token_exchange"]
    credential_env: str | None = None  # a secret alias: the token, password or client secret
    name: str | None = None  # of the header or query parameter
    username: str | None = None  # basic; without it the credential is "user:password"
    token_url: str | None = None  # this and the rest: the three kinds of OAuth
    client_id: str | None = None
    scopes: tuple[str, ...] = ()
    audience: str | None = None
    resource: str | None = None
    authorization_url: str | None = None
    revocation_url: str | None = None
    per_user: bool = False  # the user gives the token

    @property
    def user_kind(self) -> UserAuthKind | None:
        """Set if each call has its user's own credential, which the worker gets, and sends with the job."""
        if self.type in ("user_oauth", "token_exchange"):
            return "user_oauth" if self.type == "user_oauth" else "token_exchange"
        return "token" if self.per_user else None


class Server(Definition, frozen=True, kw_only=True):
    """`SandboxSpec.config` of the http kind, and the `server` entry of a Python tool with an upstream."""

    base_url: str | None = None
    auth: Auth | None = None
    headers: dict[str, str] = field(default_factory=dict)
    client_certificate: ClientCertificate | None = None


class Placement(Definition, frozen=True, kw_only=True):
    """Where an argument goes, and under which name. In a body, a dotted name nests."""

    name: str
    place: RequestPart


class HttpEndpoint(Definition, frozen=True, kw_only=True):
    """`Operation.config` of the http kind."""

    method: str
    url: str  # whole, with {placeholders}
    headers: dict[str, str] = field(default_factory=dict)
    request: dict[str, Placement] = field(default_factory=dict)  # only arguments that are placed by hand
    idempotency_header: str | None = "Idempotency-Key"
    as_file: bool = False
