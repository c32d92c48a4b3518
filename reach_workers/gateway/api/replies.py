"""JSON replies, whole or as a stream."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from reach_workers.calls import OnProgress, Progress, Result
from reach_workers.client.transport import JSON_LINES
from reach_workers.errors import ReachError
from reach_workers.gateway.connection import connection_of
from reach_workers.gateway.problems import answer_to

STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no", "x-content-type-options": "nosniff"}

_encode = msgspec.json.Encoder().encode
_ALWAYS = b"content-type: application/json\r\ncache-control: no-store\r\nx-content-type-options: nosniff\r\n"
_BY_STATUS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}
_BACKLOG = 100  # progress reports that wait for a slow reader


def send_json(scope: Scope, status: int, value: Any, headers: bytes = b"") -> Awaitable[None]:
    return connection_of(scope).answer(
        status, _ALWAYS + (headers or _BY_STATUS.get(status, b"")), _json(value)
    )


class Reply:
    """The same as an ASGI response, for the router."""

    def __init__(self, status: int, value: Any, headers: bytes = b"") -> None:
        self._parts = status, value, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_json(scope, *self._parts)


class Stream:
    """A response that begins with its first part."""

    def __init__(self, send: Send, media_type: str) -> None:
        self.started = False
        self._send = send
        self._media_type = media_type

    async def write(self, part: bytes, last: bool = False) -> None:
        if not self.started:
            self.started = True
            named = STREAM_HEADERS | {"content-type": self._media_type}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": part, "more_body": not last})


class Relay:
    """Sends progress reports in order. A call that makes none costs no task."""

    def __init__(self, send: Callable[[Progress], Awaitable[None]]) -> None:
        self._send = send
        self._waiting: deque[Progress] = deque(maxlen=_BACKLOG)
        self._sender: asyncio.Task[None] | None = None
        self._open = True

    def report(self, progress: Progress) -> None:
        if self._open:
            self._waiting.append(progress)
            if not self._sender or self._sender.done():
                self._sender = asyncio.create_task(self._send_all())

    async def finish(self) -> None:
        """No report may follow the result."""
        self._open = False
        if self._sender:
            await self._sender

    async def _send_all(self) -> None:
        while self._waiting:
            await self._send(self._waiting.popleft())


def sse(event: str, data: Any, position: str | None = None) -> bytes:
    """One server-sent event."""
    mark = f"id: {position}\n" if position else ""
    return b"%bdata: %b\n\n" % (f"event: {event}\n{mark}".encode(), _encode(data))


async def send_with_progress(
    work: Callable[[OnProgress], Awaitable[tuple[int, Result]]], scope: Scope, receive: Receive, send: Send
) -> None:
    """A line for each progress report, then the envelope. With no report, it is an ordinary reply."""
    stream = Stream(send, JSON_LINES)
    relay = Relay(lambda progress: stream.write(_json(progress) + b"\n"))
    try:
        status, result = await work(relay.report)
    except ReachError as error:
        status, result = answer_to(error)
    await relay.finish()
    if stream.started:
        await stream.write(_json(result) + b"\n", last=True)
    else:
        await send_json(scope, status, result)


def _json(value: Any) -> bytes:
    return _encode(value.to_dict() if type(value) is Result else value)
