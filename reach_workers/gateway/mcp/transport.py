"""Stateless Streamable HTTP for the SDK's server: one parsed message in, and one answer out.

The SDK's own transport parses the body again, and opens task groups and memory streams for each request.
A call then takes two to four times the CPU. tests/mcp_server/test_transport.py compares the two.
"""

import secrets
from dataclasses import dataclass
from typing import Any, NoReturn

import anyio
from mcp.server import Server
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.shared import inbound
from mcp.shared.dispatcher import as_request_id
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    DEFAULT_NEGOTIATED_VERSION,
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    ErrorData,
    JSONRPCNotification,
    JSONRPCRequest,
    RequestId,
    RequestParams,
    jsonrpc_message_adapter,
)
from mcp_types.methods import validate_client_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.types import Scope, Send

from reach_workers.calls import OnProgress
from reach_workers.gateway.connection import connection_of
from reach_workers.gateway.http_io import send_json
from reach_workers.gateway.mcp.protocol import MODERN, SESSION_HEADER, Json
from reach_workers.gateway.mcp.tools import McpReply, McpRequest


@dataclass
class Exchange:
    """The SDK's `DispatchContext` for one request. A handler finds it as `context.request`."""

    request: McpRequest
    scope: Scope
    request_id: RequestId
    on_progress: OnProgress | None

    transport = TransportContext(kind="streamable-http", can_send_request=False)
    can_send_request = False

    @property
    def message_metadata(self) -> ServerMessageMetadata:
        return ServerMessageMetadata(request_context=self)

    @property
    def cancel_requested(self) -> anyio.Event:
        """Never set: `McpRequest` hears of a cancellation, and ends the call."""
        return anyio.Event()

    async def send_raw_request(self, method: str, params: Any, opts: Any = None) -> NoReturn:
        raise NoBackChannelError(method)

    notify = send_raw_request

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        raise NoBackChannelError("notifications/progress")  # handlers have `on_progress`


async def serve(server: Server[None], request: McpRequest, message: Json, scope: Scope, send: Send) -> None:
    headers = Headers(raw=scope["headers"])
    version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, DEFAULT_NEGOTIATED_VERSION)
    modern = version not in HANDSHAKE_PROTOCOL_VERSIONS  # or unknown, which the modern rules refuse
    try:
        if not (rpc := _read_request(message, version, modern)):
            return await connection_of(scope).answer(202, b"", b"")
        connection = (
            _connect(server, rpc, headers) if modern else Connection.from_envelope(version, None, None)
        )
    except MCPError as refusal:
        request_id = as_request_id(message.get("id")) if "method" in message else None
        return await send_json(scope, 400, _failure(request_id, refusal.error))
    reply = McpReply(request, progress_token_from_params(rpc.params), scope, send)
    exchange = Exchange(request, scope, rpc.id, reply.on_progress)
    try:
        result = await ServerRunner(server, connection, None).on_request(exchange, rpc.method, rpc.params)
    except Exception as cause:  # noqa: BLE001 - the SDK logs what it does not expect, and words the error
        error = modern_error_data(cause)
        return await reply.send(_status(error, rpc) if modern else 200, _failure(rpc.id, error))
    # Nothing is stored for a session. It tells apart the request ids of clients that share a key.
    session = f"{SESSION_HEADER}: {secrets.token_hex(16)}\r\n" if rpc.method == "initialize" else ""
    return await reply.send(200, {"jsonrpc": "2.0", "id": rpc.id, "result": result}, session.encode())


def _read_request(message: Json, version: str, modern: bool) -> JSONRPCRequest | None:
    """None for a message that is owed no answer. Raises `MCPError` for one that is refused."""
    try:
        if modern and "id" not in message:
            JSONRPCNotification.model_validate(message)
            _refuse(inbound.unsupported_protocol_version_rejection(version))
        elif modern or _expects_answer(message):
            return JSONRPCRequest.model_validate(message)
        else:
            jsonrpc_message_adapter.validate_python(message)
    except ValidationError:
        raise MCPError(INVALID_REQUEST, "The body must be one JSON-RPC request or notification.") from None
    return None


def _expects_answer(message: Json) -> bool:
    """Some older clients give a notification the id null."""
    if "id" not in message or "method" not in message:
        return False
    return as_request_id(message["id"]) is not None or not str(message["method"]).startswith("notifications/")


def _connect(server: Server[None], rpc: JSONRPCRequest, headers: Headers) -> Connection:
    """For a modern request, which describes its client and repeats parts of its body in headers."""
    if repeated := inbound.find_duplicated_routing_header(headers.items()):
        raise MCPError(HEADER_MISMATCH, f"{repeated} header appears more than once")
    declared, params = server.get_method(rpc.method), rpc.params or {}
    route = inbound.classify_inbound_request(
        {"method": rpc.method, "params": params},
        headers=headers,
        name_param=declared.name_param if declared else None,
    )
    if isinstance(route, inbound.InboundLadderRejection):
        raise MCPError(route.code, route.message, route.data)
    name, arguments = params.get("name"), params.get("arguments") or {}
    if rpc.method == "tools/call" and isinstance(name, str) and isinstance(arguments, dict):
        schema = server.get_tool_input_schema and server.get_tool_input_schema(name)
        if schema:
            _refuse(inbound.validate_mcp_param_headers(schema, arguments, headers))
    return Connection.from_envelope(route.protocol_version, route.client_info, route.client_capabilities)


def _refuse(rejection: inbound.InboundLadderRejection | None) -> None:
    if rejection:
        raise MCPError(rejection.code, rejection.message, rejection.data)


def _status(error: ErrorData, rpc: JSONRPCRequest) -> int:
    """In the modern revision. Invalid parameters are a bad request only if `_meta` is at fault."""
    if error.code != INVALID_PARAMS:
        return inbound.ERROR_CODE_HTTP_STATUS.get(error.code, 200)
    try:
        validate_client_request("server/discover", MODERN, rpc.params)  # which takes nothing but `_meta`
        RequestParams.model_validate(rpc.params, by_name=False)
    except ValidationError:
        return 400
    return 200


def _failure(request_id: RequestId | None, error: ErrorData) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": error.model_dump(mode="json", exclude_none=True)}
