"""The connector settings of HTTP tools: what the registry hands to the sandbox."""

from typing import Literal

from msgspec import field

from reach_workers.catalog.definitions import ClientCertificate, Definition

RequestPart = Literal["path", "query", "header", "body"]


class Auth(Definition, frozen=True, kw_only=True):
    type: Literal["bearer", "header", "query", "basic", "oauth2"]
    credential_env: str  # a secret alias: the token, password or client secret
    name: str | None = None  # of the header or query parameter
    username: str | None = None  # basic; without it the credential is "user:password"
    token_url: str | None = None  # oauth2
    client_id: str | None = None
    scopes: tuple[str, ...] = ()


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
