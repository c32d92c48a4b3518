"""`/mcp`: authenticating a request, and choosing who answers it.

A plain, well-formed `tools/call` is answered here, because the SDK would cost more than all the rest of the
call (`benchmarks/gateway.py` measures both). The SDK serves or refuses everything else.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from importlib import import_module
from typing import Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from reach_workers.errors import ReachError
from reach_workers.gateway.auth.tokens import words
from reach_workers.gateway.connection import connection_of
from reach_workers.gateway.http_io import (
    CALL_BYTES,
    Headers,
    HttpProblem,
    JsonReply,
    error_reply,
    public_message,
    read_body,
    read_headers,
    read_object,
    read_query,
    send_json,
)
from reach_workers.gateway.mcp import protocol
from reach_workers.gateway.mcp.protocol import PATH, Json
from reach_workers.gateway.mcp.tools import (
    App,
    Cancellations,
    ListingOptions,
    McpReply,
    McpRequest,
    MirroredArguments,
)
from reach_workers.gateway.services import Services

_is_loopback = re.compile(rb"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?").fullmatch

_MODERN = protocol.MODERN.encode()
_VERSIONS = (_MODERN, b"2025-11-25", b"2025-06-18")

_WELL_KNOWN = "/.well-known/oauth-protected-resource"


class McpEndpoint:
    """Serves `/mcp`, within `running()`."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._origin = _origin_of(services.public_url)
        self._cancellations = Cancellations(services.settings.redis_url)
        self._mirrored = MirroredArguments(services)
        self._sdk: App | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        listening = asyncio.create_task(self._cancellations.run())
        try:
            yield
        finally:
            listening.cancel()
            await asyncio.wait([listening])

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        code = protocol.INVALID_REQUEST
        try:
            request = await self._admit(scope)
            body = await read_body(receive, request.headers, CALL_BYTES)
            code = protocol.PARSE_ERROR
            message = read_object(body)
        except ReachError as error:
            await self._refuse(scope, error, code)
            return
        if self._mirrored.is_stale():
            await self._mirrored.refresh()
        headers = request.headers
        plain = read_plain_call(headers, message) if len(headers) == len(scope["headers"]) else None
        if plain and not self._mirrored.schema(plain.params.name):
            await serve_plain_call(request, plain, scope, send)
            return
        if message.get("method") == "notifications/cancelled":
            await self._pass_on_cancellation(request, message.get("params"))
        await (self._sdk or await self._load_sdk())(request, message, scope, send)

    async def _admit(self, scope: Scope) -> McpRequest:
        headers = read_headers(scope)
        origin = headers.get(b"origin")
        if origin and origin != self._origin and not _is_loopback(origin):
            raise HttpProblem(403, "Forbidden", "A web page of another origin may not use this server.")
        identity = await self._services.authenticate(headers)
        if scope["method"] != "POST":
            raise HttpProblem(
                405, "NotFound", "Use POST. This server has no standing streams and no sessions to end."
            )
        if scope["query_string"]:
            read_query(scope, ListingOptions)
        return McpRequest(self._services, self._cancellations, identity, headers, connection_of(scope))

    async def _refuse(self, scope: Scope, error: ReachError, code: int) -> None:
        status, _ = error_reply(error)
        headers = {401: challenge(self._services), 405: b"allow: POST\r\n"}.get(status, b"")
        code = protocol.INTERNAL_ERROR if status == 503 else code
        await send_json(scope, status, protocol.rpc_error(None, code, public_message(error)), headers)

    async def _pass_on_cancellation(self, request: McpRequest, params: object) -> None:
        request_id = params.get("requestId") if isinstance(params, dict) else None
        if isinstance(request_id, int | str) and (address := request.address(request_id)):
            await self._cancellations.announce(address)

    async def _load_sdk(self) -> App:
        """On first use: a gateway that no MCP client talks to is spared the SDK's time and memory."""
        module = await asyncio.to_thread(import_module, "reach_workers.gateway.mcp.sdk")
        self._sdk = self._sdk or module.create_app(self._mirrored.schema)
        return self._sdk


def _origin_of(url: str) -> bytes:
    """As a browser writes it, without the usual port."""
    parts = urlsplit(url.lower())
    return f"{parts.scheme}://{parts.netloc}".removesuffix(
        ":443" if parts.scheme == "https" else ":80"
    ).encode()


class _Params(Struct, forbid_unknown_fields=True):
    name: str
    arguments: Json | None = None
    meta: Json = field(name="_meta", default_factory=dict)


class PlainCall(Struct, forbid_unknown_fields=True):
    jsonrpc: Literal["2.0"]
    id: int | str
    method: Literal["tools/call"]
    params: _Params


class _ClientInfo(Struct):
    name: str
    version: str


class _Capabilities(Struct, forbid_unknown_fields=True):
    extensions: dict[str, Json] | UnsetType = UNSET
    experimental: dict[str, Json] | UnsetType = UNSET
    elicitation: dict[str, Json] | UnsetType = UNSET
    sampling: dict[str, Json] | UnsetType = UNSET
    roots: Json | UnsetType = UNSET


class _ModernMeta(Struct):
    version: str = field(name=protocol.VERSION_KEY)
    capabilities: _Capabilities = field(name=protocol.CAPABILITIES_KEY)
    client: _ClientInfo | UnsetType = field(name="io.modelcontextprotocol/clientInfo", default=UNSET)


def read_plain_call(headers: Headers, message: Json) -> PlainCall | None:
    """None for any request that is not certainly valid, which leaves it to the SDK."""
    version = headers.get(b"mcp-protocol-version")
    if version not in _VERSIONS or not _takes_json(headers.get(b"accept", b"")):
        return None
    try:
        call = msgspec.convert(message, PlainCall)
        if type(call.params.meta.get("progressToken", 0)) not in (int, str):
            return None
        return call if version != _MODERN or _agrees(call.params, headers) else None
    except ValueError:
        return None


@lru_cache(64)
def _takes_json(accept: bytes) -> bool:
    return any(
        each.partition(b";")[0].strip() in (b"application/json", b"*/*") for each in accept.split(b",")
    )


def _agrees(params: _Params, headers: Headers) -> bool:
    """The modern revision repeats the method and the name in headers, which must match the body."""
    return (
        msgspec.convert(params.meta, _ModernMeta).version == protocol.MODERN
        and headers.get(b"mcp-method") == b"tools/call"
        and headers.get(b"mcp-name") == params.name.encode("ascii")
    )


async def serve_plain_call(request: McpRequest, call: PlainCall, scope: Scope, send: Send) -> None:
    params, modern = call.params, request.headers[b"mcp-protocol-version"] == _MODERN
    reply = McpReply(request, params.meta.get("progressToken"), scope, send)
    result = await request.call_tool(
        call.id, params.name, params.arguments, params.meta, modern, reply.on_progress
    )
    if modern:
        result.setdefault("resultType", "complete")
        result.setdefault("_meta", {})[protocol.SERVER_INFO_KEY] = protocol.SERVER_INFO
    await reply.send(200, {"jsonrpc": "2.0", "id": call.id, "result": result})


def metadata_routes(services: Services) -> list[Route]:
    """The metadata that tells an OAuth client where to get a token (RFC 9728)."""

    async def metadata(_: Request) -> JsonReply:
        document: Json = {
            "resource": services.public_url + PATH,
            "resource_name": "Reach Workers",
            "bearer_methods_supported": ["header"],
        }
        if tokens := services.tokens:
            issuer = await tokens.issuer.metadata()
            document["authorization_servers"] = [issuer.issuer]  # clients compare it letter for letter
            # Entra refuses a sign-in without a scope, and takes the token's audience from it.
            usual = (f"{tokens.audience}/.default",) if issuer.cloud_instance_name else ()
            if scopes := words(services.settings.get("OIDC_SCOPES")) or usual:
                document["scopes_supported"] = scopes
        return JsonReply(200, document)

    return [Route(path, metadata) for path in (_WELL_KNOWN + PATH, _WELL_KNOWN)]


def challenge(services: Services) -> bytes:
    """The header of a 401, which points to that metadata."""
    return (
        f'www-authenticate: Bearer resource_metadata="{services.public_url}{_WELL_KNOWN}{PATH}"\r\n'.encode()
    )
