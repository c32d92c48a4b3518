"""`reach mcp`: relays messages between a stdio client and the gateway, adding the HTTP headers."""

import asyncio
import sys
import threading
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from mcp.shared import inbound

from reach_workers.calls import MAX_RESULT_BYTES
from reach_workers.client.http_transport import CONNECT_SECONDS
from reach_workers.gateway.mcp import protocol
from reach_workers.gateway.mcp.protocol import Json

_ACCEPTS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
_LONGEST_EVENT = 4 * MAX_RESULT_BYTES
_SILENCE_SECONDS = 330  # longer than the gateway may be asked to wait


async def run_bridge(url: str, headers: dict[str, str]) -> None:
    """Returns once standard input has ended and every request is answered."""
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=_ACCEPTS | headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
            read_bufsize=_LONGEST_EVENT,
        ) as http,
        asyncio.TaskGroup() as group,
    ):
        bridge = _Bridge(http, url, group)
        async for line in _input_lines():
            await bridge.take(line)


class _Bridge:
    def __init__(self, http: aiohttp.ClientSession, url: str, group: asyncio.TaskGroup) -> None:
        self._http = http
        self._url = url
        self._group = group
        self._negotiated: dict[str, str] = {}  # the headers that `initialize` settled
        self._mirrors: dict[str, Any] = {}  # per tool, the arguments that travel in headers too
        self._open: dict[str, asyncio.Task[None]] = {}

    async def take(self, line: bytes) -> None:
        try:
            message = msgspec.json.decode(line, type=Json)
        except (ValueError, RecursionError) as error:
            _write(
                protocol.rpc_error(
                    None, protocol.PARSE_ERROR, f"Each line must be one JSON-RPC message: {error}"
                )
            )
            return
        if message.get("method") == "initialize":
            await self._forward(message, line)  # what follows needs its headers
            return
        if message.get("method") == "notifications/cancelled":
            # Closing the connection cancels from 2026-07-28, and the notification does before.
            if cancelled := self._open.get(repr(_params(message).get("requestId"))):
                cancelled.cancel()
            if not self._negotiated:
                return
        task = self._group.create_task(self._forward(message, line))
        if "id" in message:
            self._open[key := repr(message["id"])] = task
            task.add_done_callback(lambda _: self._open.pop(key, None))

    async def _forward(self, message: Json, line: bytes) -> None:
        try:
            headers = self._headers(message)
            async with self._http.post(self._url, data=line, headers=headers, allow_redirects=False) as reply:
                if session := reply.headers.get(protocol.SESSION_HEADER):
                    self._negotiated[protocol.SESSION_HEADER] = session
                if "id" in message:
                    await self._relay(message, reply)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            fate = "Nothing has run." if unsent else "A call that it had received may still run."
            problem = (
                f"The gateway at {self._url} did not answer: {str(error) or type(error).__name__}. {fate}"
            )
            print(problem, file=sys.stderr)
            if "id" in message:
                _write(protocol.rpc_error(message["id"], protocol.INTERNAL_ERROR, problem))

    async def _relay(self, request: Json, reply: aiohttp.ClientResponse) -> None:
        async for text in _messages(reply):
            message = msgspec.json.decode(text, type=Json)
            if "method" in message:
                _write(message)
            elif "jsonrpc" in message:
                self._learn(request.get("method"), message.get("result") or {})
                _write(message | {"id": request["id"]})  # an early refusal, such as a 401, has no id
                return
        raise ValueError(f"its reply, with status {reply.status}, held no result")

    def _learn(self, method: object, result: Json) -> None:
        if method == "initialize" and result:
            self._negotiated[inbound.MCP_PROTOCOL_VERSION_HEADER] = result["protocolVersion"]
        if method == "tools/list":
            for tool in result.get("tools", ()):
                self._mirrors[tool["name"]] = inbound.x_mcp_header_map(tool["inputSchema"])

    def _headers(self, message: Json) -> dict[str, str]:
        params = _params(message)
        version = _object(params.get("_meta")).get(protocol.VERSION_KEY)
        if not isinstance(version, str):
            return self._negotiated
        named = {
            inbound.MCP_PROTOCOL_VERSION_HEADER: version,
            inbound.MCP_METHOD_HEADER: message.get("method"),
            inbound.MCP_NAME_HEADER: params.get("name", params.get("taskId", params.get("uri"))),
        }
        headers = {
            key: inbound.encode_header_value(text) for key, text in named.items() if isinstance(text, str)
        }
        mirrors = self._mirrors.get(str(params.get("name")), {})
        return headers | inbound.mcp_param_headers(mirrors, _object(params.get("arguments")))


def _params(message: Json) -> Json:
    return _object(message.get("params"))


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


async def _messages(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    if reply.content_type == "application/json":
        yield await reply.read()
    elif reply.content_type == "text/event-stream":
        async for line in reply.content:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data


async def _input_lines() -> AsyncIterator[bytes]:
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[bytes] = asyncio.Queue()

    def read() -> None:
        # Not through sys.stdin, whose lock a blocked thread would hold while the interpreter exits.
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            for line in stream:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    while line := await lines.get():
        if line := line.removeprefix(BOM_UTF8).strip():
            yield line


def _write(message: Json) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()
