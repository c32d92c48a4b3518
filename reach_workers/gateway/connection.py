"""uvicorn's HTTP connection, plus limits on their number, headers and idle time, and a cheaper way to answer.

This is the only file that leans on uvicorn's internals. `tests/gateway/test_connection.py` covers each use.
"""

import asyncio
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

import httptools
import msgspec
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from reach_workers.calls import CallError, Result
from reach_workers.logs import warn

MAX_HEAD_BYTES = 65_536
_KEY = "reach.connection"
_SPARE_FILES = 128  # for Redis, the database, and the connections that are being refused
_WARN_SECONDS = 10
_FULL = "The gateway has as many connections as its limit on open files allows."


def raise_file_limit() -> None:
    """Each connection is an open file, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and still has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    GatewayConnection.most = inf if soft == resource.RLIM_INFINITY else soft - min(_SPARE_FILES, soft // 2)


class GatewayConnection(HttpToolsProtocol):
    most = inf  # with no file left, a connection would be dropped, and its caller left in doubt
    _warned_at = -inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {_KEY: self}
        self.on_hang_up: Callable[[], None] | None = None
        self._served: RequestResponseCycle | None = None  # with pipelining, `self.cycle` may be a later one
        self._is_surplus = len(self.connections) > self.most
        self._head_bytes = 0
        self._stalled = False
        self._look_for_a_stall()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        if self.on_hang_up:
            self.on_hang_up()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("This is not HTTP/1.1. The gateway speaks it plainly, without TLS.")
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The URL and headers are longer than {MAX_HEAD_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Skips uvicorn's keep-alive timer per response: `_look_for_a_stall` closes idle connections too."""
        self._stalled = False
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def note_progress(self) -> None:
        """For an upload whose caller is known, which may take as long as it keeps coming."""
        self._stalled = False

    async def answer(self, status: int, headers: bytes, body: bytes) -> None:
        """A whole response in one write, where ASGI takes two. `headers` are lines of our own making."""
        if self.flow.write_paused:
            await self.flow.drain()
        cycle = self._served
        assert cycle
        cycle.response_started = cycle.response_complete = True
        if self.transport.is_closing():
            return
        headers += header_lines(cycle.default_headers)
        if not cycle.keep_alive:
            headers += b"connection: close\r\n"
        shown = b"" if cycle.scope["method"] == "HEAD" else body
        self.transport.write(
            b"%b%bcontent-length: %d\r\n\r\n%b" % (STATUS_LINE[status], headers, len(body), shown)
        )
        if not cycle.keep_alive:
            self.transport.close()
        self.on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._served, self._stalled = cycle, False
        if self._is_surplus:
            cycle.keep_alive = False
            app = app if cycle.scope["path"] == "/healthz" else self._refuse
        super()._start_asgi_task(cycle, app)

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        if time.monotonic() - self._warned_at > _WARN_SECONDS:
            GatewayConnection._warned_at = time.monotonic()
            warn("gateway_full", f"{_FULL} Raise its hard limit, or run more gateways.", most=self.most)
        while (await receive()).get("more_body"):
            pass  # closing with a body unread would reset the connection
        error = CallError("Overloaded", f"{_FULL} Try again shortly.", True, 1)
        body = msgspec.json.encode(Result(call_id="", status="error", error=error))
        await self.answer(503, b"content-type: application/json\r\nretry-after: 1\r\n", body)

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves such a request alone

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses the request again without its `Upgrade` header, with which the parser would skip the body.

        Java's client and `curl --http2` send that header unasked.
        """
        headers = [each for each in self.headers if each[0] != b"upgrade"]
        if len(headers) == len(self.headers):
            self.send_400_response("The gateway is no proxy.")
            return
        start = b"%b %b HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(start + header_lines(headers) + b"\r\n")
        if rest and not self.transport.is_closing():
            self.data_received(rest)

    def _look_for_a_stall(self) -> None:
        """Closes a connection that has spent a whole period idle, or sending one head or one body."""
        cycle = self._served
        waits_for_us = cycle and not (cycle.more_body or cycle.response_complete)
        if self._stalled and not waits_for_us:
            self.transport.close()
        self._stalled = True
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._look_for_a_stall)


def connection_of(scope: Scope) -> GatewayConnection:
    connection: GatewayConnection = scope["state"][_KEY]
    return connection


def header_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % each for each in headers])
