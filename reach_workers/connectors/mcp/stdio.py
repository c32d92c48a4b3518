"""A server that is a child of the sandbox, and so is confined with it.

The SDK's own transport reads lines without limit, and its process would outlive a killed sandbox.
"""

import asyncio
import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.shared._error_metadata import ErrorMetadata
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage
from mcp_types import (
    CONNECTION_CLOSED,
    PARSE_ERROR,
    ErrorData,
    JSONRPCError,
    JSONRPCRequest,
    jsonrpc_message_adapter,
)

from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.mcp.spec import StdioServer
from reach_workers.connectors.mcp.troubles import LARGEST_MESSAGE, UNREADABLE, NotDelivered, outage, too_large
from reach_workers.sandbox.confinement import require_confinement
from reach_workers.sandbox.connector import Failed, Sandbox

_EXIT_SECONDS = 0.4
_ENDED = (
    "The MCP server's process ended; the worker's log has its output. It reaches only what its `paths` and "
    "`network` declare, within its `memory_mb`."
)


class _Unread(ConnectionClosedError):
    pass


_UNREAD = ErrorMetadata(error_type=_Unread)


class Stdio:
    is_local = True
    # The handshake goes first, since an old server may die of, or never answer, a method that it lacks.
    modes: tuple[str, ...] = ("legacy", "auto")

    def __init__(self, sandbox: Sandbox) -> None:
        require_confinement(sandbox.setup)
        self._sandbox = sandbox
        self._settings = msgspec.convert(sandbox.spec.config, StdioServer)
        self._program = Program(self._settings.command, sandbox.setup.root)
        self._overflowed = False

    def explain(self, error: BaseException) -> Failed | None:
        if not isinstance(error, ConnectionClosedError):
            return None
        if isinstance(error, _Unread):
            return NotDelivered(_ENDED)
        if self._overflowed:
            return too_large()
        return outage(_ENDED, "unknown")

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            process, self._overflowed = await self._spawn(theirs), False
            assert process.stdout
            from_server, incoming = anyio.create_memory_object_stream[SessionMessage]()
            outgoing, to_server = anyio.create_memory_object_stream[SessionMessage]()
            with _killed_afterwards(process.pid):
                pumps = [self._read(process.stdout, theirs, from_server), _write(to_server, ours.dup())]
                tasks = [asyncio.create_task(each) for each in pumps]
                try:
                    yield incoming, outgoing
                finally:
                    for task in tasks:
                        task.cancel()
                    ours.shutdown(socket.SHUT_WR)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(process.wait(), _EXIT_SECONDS)

    async def _spawn(self, stdin: socket.socket) -> asyncio.subprocess.Process:
        name, *arguments = self._settings.command
        if not (path := self._program.find(name)):
            raise outage(f"There is no program {name!r} on PATH, in .venv or in node_modules/.bin.", "no")
        secrets = {
            variable: self._sandbox.secrets[alias] for variable, alias in self._settings.secrets.items()
        }
        try:
            return await asyncio.create_subprocess_exec(
                path,
                *arguments,
                env={**os.environ, "PATH": self._program.search_path, **self._settings.env, **secrets},
                stdin=stdin.fileno(),
                stdout=asyncio.subprocess.PIPE,
                limit=LARGEST_MESSAGE,
                start_new_session=True,
            )
        except OSError as error:
            raise outage(f"The program {name!r} cannot be started: {error.strerror}.", "no") from None

    async def _read(
        self, output: asyncio.StreamReader, stdin: socket.socket, sink: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        with sink, suppress(OSError, anyio.BrokenResourceError):
            try:
                while line := await output.readline():
                    if message := _message(line):
                        await sink.send(message)
            except ValueError:
                self._overflowed = True
            for reply in _unread_requests(stdin):
                await sink.send(reply)


def _unread_requests(stdin: socket.socket) -> Iterator[SessionMessage]:
    """An error for each request that is still in a dead server's input, and so has provably not run."""
    left = bytearray()
    with suppress(BlockingIOError):
        while chunk := stdin.recv(1 << 16, socket.MSG_DONTWAIT):
            left += chunk
    for line in left.split(b"\n"):
        with suppress(ValueError):
            request = JSONRPCRequest.model_validate_json(line)
            error = ErrorData(code=CONNECTION_CLOSED, message="Connection closed")
            yield SessionMessage(JSONRPCError(jsonrpc="2.0", id=request.id, error=error), _UNREAD)


def _message(line: bytes) -> SessionMessage | None:
    text = line.decode(errors="replace")
    try:
        return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
    except ValueError:
        # Many servers print banners. A broken message may hold masked fields, so it stays out of the log.
        print("(a line that is not valid MCP)" if '"jsonrpc"' in text else text.rstrip())
    # Its call would otherwise wait out the timeout. This parser is the more lenient.
    with suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(text), dict) and reply.keys() & {"result", "error"}:
            error = ErrorData(code=PARSE_ERROR, message=UNREADABLE)
            return SessionMessage(JSONRPCError(jsonrpc="2.0", id=reply.get("id"), error=error))
    return None


async def _write(source: MemoryObjectReceiveStream[SessionMessage], channel: socket.socket) -> None:
    _, writer = await asyncio.open_unix_connection(sock=channel)
    try:
        with source, suppress(OSError):
            async for each in source:
                writer.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
                await writer.drain()
    finally:
        writer.transport.abort()


@contextmanager
def _killed_afterwards(group: int) -> Iterator[None]:
    """Also if the sandbox is killed first: the kernel then closes the pipe, and signals its owner."""
    ends = os.pipe()
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    try:
        yield
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        for end in ends:
            os.close(end)
