"""The two ways to reach an MCP server: as a child process on stdio, and at a URL."""

import asyncio
import json
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import anyio
import httpx2
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.sse import sse_client
from mcp.client.streamable_http import LAST_EVENT_ID, MCP_SESSION_ID, streamable_http_client
from mcp.shared._error_metadata import ErrorMetadata
from mcp.shared._per_request_error import PerRequestError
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
from msgspec.structs import replace

from reach_workers.calls import CallError, Outcome
from reach_workers.connectors.http.auth import AuthHeaders, CredentialError, Credentials, send_with_auth
from reach_workers.connectors.http.network import CONNECT_SECONDS, KEEP_ALIVE_SECONDS, httpx_options
from reach_workers.connectors.http.responses import HttpResponse, rate_limited, with_hold
from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.mcp.session import LARGEST_MESSAGE, UNREADABLE, NotDelivered, outage, too_large
from reach_workers.connectors.mcp.spec import RemoteServer, StdioServer
from reach_workers.results.encoding import quote_long_decimals, repair_surrogates
from reach_workers.sandbox.confinement import require_confinement
from reach_workers.sandbox.descendants import tie_group
from reach_workers.sandbox.runtime import Failed, Sandbox

_EXIT_SECONDS = 0.4
_ENDED = (
    "The MCP server's process ended; the worker's log has its output. It reaches only what its `paths` and "
    "`network` declare, within its `memory_mb`."
)
_TIMEOUT = httpx2.Timeout(None, connect=CONNECT_SECONDS)  # the tool's own timeout bounds the rest
_LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS)
_UNREACHABLE = httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # some programs expand ${NAME} themselves
_SCOPE = re.compile(r'(?<![\w-])scope=(?:"([ -!#-~]{1,1000})"|([^\s,"]{1,1000}))')
_UNKNOWN_SESSION = re.compile(rb"session.?id|session not found|not initiali[sz]ed", re.IGNORECASE)


class _NeverRead(ConnectionClosedError):
    """The server's process ended before it had read this request."""


_NEVER_READ = ErrorMetadata(error_type=_NeverRead)


class StdioTransport:
    """A server that is a child of the sandbox, and so is confined with it.

    The SDK's own transport reads lines without limit, and its process would outlive a killed sandbox.
    """

    is_local = True
    # The handshake goes first, since an old server may die of, or never answer, a method that it lacks.
    modes: tuple[str, ...] = ("legacy", "auto")

    def __init__(self, sandbox: Sandbox) -> None:
        require_confinement(sandbox.setup)
        self._sandbox = sandbox
        self._settings = msgspec.convert(sandbox.spec.config, StdioServer)
        self._program = Program(self._settings.command, sandbox.setup.root, self._settings.package)
        self._overflowed = False
        self._token: str | None = None

    def use_token(self, token: str) -> bool:
        before, self._token = self._token, token
        return token == before

    def explain(self, error: BaseException) -> Failed | None:
        if not isinstance(error, ConnectionClosedError):
            return None
        if isinstance(error, _NeverRead):
            return NotDelivered(_ENDED)
        if self._overflowed:
            return too_large()
        return outage(_ENDED, "unknown")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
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
            where = "" if "/" in name else " on PATH, in .venv or in node_modules/.bin"
            raise outage(f"There is no program {name!r}{where}.", "no")
        secrets = {
            variable: self._sandbox.secrets[alias] for variable, alias in self._settings.secrets.items()
        }
        if self._settings.token_env and self._token:
            secrets[self._settings.token_env] = self._token
        values = {"project": self._sandbox.setup.root} | secrets
        filled = partial(_PLACEHOLDER.sub, lambda found: values.get(found[1], found[0]))
        env = {variable: filled(value) for variable, value in self._settings.env.items()}
        try:
            return await asyncio.create_subprocess_exec(
                path,
                *map(filled, arguments),
                env={**os.environ, "PATH": self._program.search_path, **env, **secrets},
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
            yield SessionMessage(JSONRPCError(jsonrpc="2.0", id=request.id, error=error), _NEVER_READ)


def _message(line: bytes) -> SessionMessage | None:
    text = _repaired(line).decode()
    try:
        return SessionMessage(jsonrpc_message_adapter.validate_json(text, by_name=False))
    except ValueError:
        # Many servers print banners. A broken message may hold masked fields, so it stays out of the log.
        print("(a line that is not valid MCP)" if '"jsonrpc"' in text else text.rstrip())
    # If a more lenient parser finds an id, that call fails now and need not wait for its timeout.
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
    ends = tie_group(group)
    try:
        yield
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        for end in ends:
            os.close(end)


class _RequestFailed(PerRequestError):
    """For an error of this class, the SDK fails the one request and keeps the session."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(str(failed))
        self.failed = failed


class RemoteTransport:
    """A server at a URL, over streamable HTTP or the older HTTP with SSE."""

    is_local = False

    def __init__(self, sandbox: Sandbox, *, anonymous: bool = False) -> None:
        self._address = msgspec.convert(sandbox.spec.config, RemoteServer)
        server = self._address.server
        self._credentials = Credentials(replace(server, auth=None) if anonymous else server, sandbox)
        self.modes: tuple[str, ...] = ("legacy",) if self._address.transport == "sse" else ("auto",)

    def use_token(self, token: str) -> bool:
        self._credentials.user_token = token
        return True

    def explain(self, error: BaseException) -> Failed | None:
        if isinstance(error, _RequestFailed):
            return error.failed
        # Not if it is the SDK's attempt to resume an answer: that call had arrived.
        if isinstance(error, _UNREACHABLE) and LAST_EVENT_ID not in error.request.headers:
            return outage(_unreachable(error), "no")
        return None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url, limit = self._address.url, LARGEST_MESSAGE
        if self._address.transport == "sse":
            async with sse_client(
                url, httpx_client_factory=self._client, max_sse_event_size=limit
            ) as streams:
                yield streams
            return
        async with (
            self._client() as client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _client(self, headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        """The SDK follows no redirect to another origin, so the credentials stay with the upstream."""
        return httpx2.AsyncClient(
            headers=self._address.server.headers,
            timeout=_TIMEOUT,
            transport=_HttpTransport(self._address, self._credentials),
            trust_env=False,
        )


class _HttpTransport(httpx2.AsyncBaseTransport):
    """Adds the credential to the SDK's requests, and reads each status and body before the SDK does.

    The SDK would reduce any status to one vague error, and read a body that is not an event without limit.
    """

    def __init__(self, server: RemoteServer, credentials: Credentials) -> None:
        self._url, self._credentials, self._is_sse = server.url, credentials, server.transport == "sse"
        self._pools: dict[str, httpx2.AsyncHTTPTransport] = {}  # by client certificate, which may rotate

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # On the older transport, a POST that fails in any other way silently ends the SDK's sending for good.
        is_old_post = self._is_sse and request.method == "POST"
        current, renew = self._credentials.current, self._credentials.renewable
        try:
            response = await send_with_auth(
                current, partial(self._send, request), httpx2.Response.aclose, renew=renew
            )
        except CredentialError as error:
            raise _RequestFailed(Failed(error.outcome())) from None
        except httpx2.RequestError as error:
            if not is_old_post:
                raise
            if isinstance(error, _UNREACHABLE):
                raise _RequestFailed(NotDelivered(_unreachable(error))) from None
            raise _RequestFailed(
                outage(f"The connection to the MCP server broke: {error}", "unknown")
            ) from None
        if response.is_error and (failed := _status_failure(request, response, is_old_post)):
            raise _RequestFailed(failed)
        return response

    async def _send(self, request: httpx2.Request, auth: AuthHeaders) -> httpx2.Response:
        request.headers.update(auth.headers)
        if auth.query:
            request.url = httpx2.URL(auth.added_to(str(request.url)))
        if auth.certificate not in self._pools:
            options = httpx_options(self._url, auth.certificate)
            self._pools[auth.certificate] = httpx2.AsyncHTTPTransport(**options, limits=_LIMITS)
        response = await self._pools[auth.certificate].handle_async_request(request)
        status, headers = response.status_code, response.headers.copy()
        for name in ("content-encoding", "content-length"):
            headers.pop(name, None)
        if response.is_success and "text/event-stream" in headers.get("content-type", "").lower():
            return httpx2.Response(status, headers=headers, stream=_RepairedEvents(response))
        body = bytearray()
        async with aclosing(response):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > LARGEST_MESSAGE:
                    raise _RequestFailed(too_large())
        return httpx2.Response(status, headers=headers, content=_repaired(bytes(body)))


class _RepairedEvents(httpx2.AsyncByteStream):
    """An event stream, passed on in whole lines so that `_repaired` never sees half of a character."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        line = bytearray()
        async for chunk in self._response.aiter_bytes():
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if end or len(line) > LARGEST_MESSAGE:  # the SDK refuses an event as long as that
                yield _repaired(bytes(line) + chunk[:end])
                line.clear()
            line += chunk[end:]
        yield _repaired(bytes(line))

    async def aclose(self) -> None:
        await self._response.aclose()


def _repaired(message: bytes) -> bytes:
    """The SDK would round long decimals, and refuse a whole message over half an emoji or a stray byte."""
    if b'"structuredContent"' in message:
        message = quote_long_decimals(message)
    return repair_surrogates(message if message.isascii() else message.decode(errors="replace").encode())


def _unreachable(error: Exception) -> str:
    return f"The MCP server could not be reached: {str(error) or 'no answer'}"


def _status_failure(request: httpx2.Request, response: httpx2.Response, is_old_post: bool) -> Failed | None:
    """None for a status that the SDK deals with."""
    status = response.status_code
    said, whole = (
        f"The MCP server answered HTTP {status}.",
        HttpResponse(status, response.headers, response.content),
    )
    if limited := rate_limited(whole, said):
        return Failed(limited)
    if status in (401, 403):
        error = CallError(
            "UpstreamError", f"{said} Check the upstream's `auth`.", False, upstream_status=status
        )
        return Failed(Outcome(error=error, executed="no", missing_scopes=_missing_scopes(response)))
    if is_old_post and status < 500:
        return NotDelivered(said)
    # The specification says 404; servers built on the TypeScript SDK's examples say 400.
    if status in (400, 404) and MCP_SESSION_ID in request.headers and not _is_answer(response.content):
        return NotDelivered(f"{said} It does not know the session, or refuses the request.")
    # An old server may fail in any way at a method that it lacks. The SDK then tries the handshake.
    if status >= 500 and request.headers.get("mcp-method") != "server/discover":
        return Failed(with_hold(outage(said, "unknown").outcome, whole))
    return None


def _missing_scopes(response: httpx2.Response) -> str | None:
    challenge = response.headers.get("WWW-Authenticate", "")
    found = (
        _SCOPE.search(challenge)
        if response.status_code == 403 and "insufficient_scope" in challenge
        else None
    )
    return found[1] or found[2] if found else None


class _JsonRpcReply(msgspec.Struct):
    id: int  # as the SDK numbers its requests


def _is_answer(body: bytes) -> bool:
    """Some servers give a tool's own failure such a status. The tool has run, and must not run again."""
    try:
        msgspec.json.decode(body, type=_JsonRpcReply)
    except (ValueError, RecursionError):
        return False
    return not _UNKNOWN_SESSION.search(body)
