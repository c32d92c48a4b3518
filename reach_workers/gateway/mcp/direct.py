"""The plain `tools/call`, answered without the SDK, which would cost more than the rest of the call.

It takes only what is certainly well formed. Whatever it passes over, the SDK serves or refuses.
"""

from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from starlette.types import Scope, Send

from reach_workers.calls import OnProgress, Progress
from reach_workers.client.transport import EVENT_STREAM
from reach_workers.gateway.api.replies import Stream, send_json, sse
from reach_workers.gateway.bodies import Headers
from reach_workers.gateway.mcp import wire
from reach_workers.gateway.mcp.exchange import Exchange
from reach_workers.gateway.mcp.progress import AdvancingRelay
from reach_workers.gateway.mcp.wire import Json

_MODERN = wire.MODERN.encode()
_VERSIONS = (_MODERN, b"2025-11-25", b"2025-06-18")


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
    version: str = field(name=wire.VERSION_KEY)
    capabilities: _Capabilities = field(name=wire.CAPABILITIES_KEY)
    client: _ClientInfo | UnsetType = field(name="io.modelcontextprotocol/clientInfo", default=UNSET)


def read(headers: Headers, message: Json) -> PlainCall | None:
    version = headers.get(b"mcp-protocol-version")
    if version not in _VERSIONS or not _takes_json(headers.get(b"accept", b"")):
        return None
    try:
        request = msgspec.convert(message, PlainCall)
        if type(request.params.meta.get("progressToken", 0)) not in (int, str):
            return None
        return request if version != _MODERN or _agrees(request.params, headers) else None
    except ValueError:
        return None


@lru_cache(64)
def _takes_json(accept: bytes) -> bool:
    return any(
        each.partition(b";")[0].strip() in (b"application/json", b"*/*") for each in accept.split(b",")
    )


def _agrees(params: _Params, headers: Headers) -> bool:
    return (
        msgspec.convert(params.meta, _ModernMeta).version == wire.MODERN
        and headers.get(b"mcp-method") == b"tools/call"
        and headers.get(b"mcp-name") == params.name.encode("ascii")
    )


async def serve(exchange: Exchange, request: PlainCall, scope: Scope, send: Send) -> None:
    token = request.params.meta.get("progressToken")
    if token is None or not exchange.takes_events:
        await send_json(scope, 200, await _answer(exchange, request))
        return
    stream = Stream(send, EVENT_STREAM)
    relay = AdvancingRelay(lambda progress: stream.write(sse("message", _notification(progress, token))))
    answer = await _answer(exchange, request, relay.report)
    await relay.finish()
    if stream.started:
        await stream.write(sse("message", answer), last=True)
    else:
        await send_json(scope, 200, answer)


async def _answer(exchange: Exchange, request: PlainCall, on_progress: OnProgress | None = None) -> Json:
    params, modern = request.params, exchange.headers[b"mcp-protocol-version"] == _MODERN
    result = await exchange.call_tool(
        request.id, params.name, params.arguments, params.meta, modern, on_progress
    )
    if modern:
        result.setdefault("resultType", "complete")
        result.setdefault("_meta", {})[wire.SERVER_INFO_KEY] = wire.SERVER_INFO
    return {"jsonrpc": "2.0", "id": request.id, "result": result}


def _notification(progress: Progress, token: int | str) -> Json:
    told = {"progress": progress.progress, "total": progress.total, "message": progress.message}
    params = {name: value for name, value in told.items() if value is not None} | {"progressToken": token}
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}
