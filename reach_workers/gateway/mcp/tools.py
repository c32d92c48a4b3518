"""Listing and calling tools for an MCP client, with progress and cancellation."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from math import inf
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.types import Scope, Send

from reach_workers.admission import Admission
from reach_workers.background import BackgroundTasks
from reach_workers.calls import Call, CallError, OnProgress, Progress, Request, Result
from reach_workers.catalog.names import alias
from reach_workers.catalog.schemas import may_mirror_headers
from reach_workers.client import requests
from reach_workers.client.tools import in_format
from reach_workers.client.transport import EVENT_STREAM, POLL_SECONDS, ToolInfo, Undelivered
from reach_workers.errors import Unavailable
from reach_workers.gateway.api.calls import join_trace
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.connection import GatewayConnection
from reach_workers.gateway.http_io import (
    Headers,
    HttpProblem,
    ProgressRelay,
    StreamingReply,
    error_reply,
    malformed,
    named_user,
    send_json,
    sse,
)
from reach_workers.gateway.mcp.protocol import CALL_TOOL, SESSION_HEADER, Json, wants_tasks
from reach_workers.gateway.mcp.results import TASK_AFTER_SECONDS, new_task, tool_result
from reach_workers.gateway.services import Services
from reach_workers.ledger.gateway_state import CancellationChannel

_CALL_TOOL_NAMES = (CALL_TOOL, alias(CALL_TOOL))
_REQUEST_FIELDS = frozenset(("req_id", "trace_id", "traceparent", "max_wait", "require_confirmation"))
_CANCEL_AGAIN_SECONDS = 0.2
_SESSION = SESSION_HEADER.lower().encode()

_FRESH_SECONDS = 1

_CALL_TOOL = ToolInfo(
    name=CALL_TOOL,
    alias=alias(CALL_TOOL),
    description="Call a tool that the search tool found, or that a result told you to call.",
    input_schema={
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": "The tool's name."},
            "arguments": {"type": "object", "description": "The tool's arguments."},
        },
        "required": ["name"],
        "additionalProperties": False,
    },
    level="L3",  # it may stand for any tool, so a client must assume the worst
)


class _AnswerOptions(Struct):
    """What `_meta` may say about the answer."""

    wait: Annotated[float, Meta(ge=0, le=300)] | None = None
    full: bool = False


class Cancellations:
    """Before 2026-07-28 a client cancels with a request of its own, which may reach any gateway process.

    That process tells all the others through Redis, and whichever holds the first request cancels its call.
    """

    def __init__(self, redis_url: str) -> None:
        self.listeners: dict[str, Callable[[], None]] = {}  # by `McpRequest.address`
        self._channel = CancellationChannel(redis_url)
        self._tasks = BackgroundTasks()

    def start(self, cancelling: Coroutine[Any, Any, None]) -> None:
        self._tasks.start(cancelling)

    async def announce(self, address: str) -> None:
        await self._channel.announce(address)

    async def run(self) -> None:
        await self._channel.listen(self._heard)

    def _heard(self, address: str) -> None:
        if listener := self.listeners.get(address):
            listener()


class McpRequest:
    """One authenticated request to `/mcp`, and the call that it makes."""

    __slots__ = ("_cancellations", "_connection", "_open_call", "headers", "identity", "services")

    def __init__(
        self,
        services: Services,
        cancellations: Cancellations,
        identity: Identity,
        headers: Headers,
        connection: GatewayConnection,
    ) -> None:
        self.services = services
        self.identity = identity
        self.headers = headers
        self._cancellations = cancellations
        self._connection = connection
        self._open_call: str | None = None

    @property
    def takes_events(self) -> bool:
        return b"text/event-stream" in self.headers.get(b"accept", b"")

    def user(self, meta: Json) -> Any:
        return named_user(self.headers, meta.get("user_id"), meta.get("user"))

    def address(self, request_id: Any) -> str:
        """Names this request in a cancellation. It holds the identity, so no other client can cancel it."""
        session = self.headers.get(_SESSION)
        return repr((self.identity.agent, self.identity.user, session, request_id)) if session else ""

    def cancel(self) -> None:
        self._cancellations.start(self._cancel())

    async def _cancel(self) -> None:
        """Tries until the ledger knows the call: the cancellation may have overtaken it."""
        while self._open_call:
            with suppress(Unavailable):
                if (await self.services.calls.cancel(self.identity, self._open_call)).tool_name:
                    return
            await asyncio.sleep(_CANCEL_AGAIN_SECONDS)

    async def call_tool(
        self,
        request_id: Any,
        name: str,
        arguments: Json | None,
        meta: Json,
        modern: bool,
        on_progress: OnProgress | None = None,
    ) -> Json:
        """The result of a `tools/call`. Refusals and failures are results too."""
        call, refusal, options = self._read(name, arguments or {}, meta)
        if call.tool_name.startswith("agent"):  # by its name or its alias
            call.author = "model"
        as_task = modern and wants_tasks(meta)
        wait = options.wait if options.wait is not None else TASK_AFTER_SECONDS if as_task else POLL_SECONDS
        making = self.services.calls.make(
            self.identity, call, refusal, wait=wait, full=options.full, on_progress=on_progress
        )
        address = self._listen_for_cancellation(call.call_id, request_id, modern)
        try:
            result = await self.services.calls.unless_stopping(
                making, self.identity, call.call_id, options.full
            )
            if result.tool_name == "reach.wait_result" and result.status == "success":
                result = await self._awaited(call, result, options.full)
        except Undelivered as failure:
            _, result = error_reply(failure)
        finally:
            self._open_call = self._connection.on_hang_up = None
            self._cancellations.listeners.pop(address, None)
        if as_task and not result.done:
            return new_task(result)
        return await tool_result(result, self.services.session, options.full)

    def _read(self, name: Any, arguments: Any, meta: Json) -> tuple[Call, CallError | None, _AnswerOptions]:
        fields = {"tool_name": name, "arguments": arguments}
        for key in _REQUEST_FIELDS.intersection(meta):
            fields[key] = meta[key]
        join_trace(fields, self.headers)
        try:
            fields["user_id"] = self.user(meta)
            if name in _CALL_TOOL_NAMES:
                fields["tool_name"], fields["arguments"] = _unwrapped(arguments)
            return (
                requests.new_call(msgspec.convert(fields, Request)),
                None,
                msgspec.convert(meta, _AnswerOptions),
            )
        except HttpProblem as problem:
            return *requests.malformed(fields, str(problem), None), _AnswerOptions()
        except msgspec.ValidationError as error:
            return *requests.malformed(fields, f"The request is malformed: {error}", None), _AnswerOptions()

    def _listen_for_cancellation(self, call_id: str, request_id: Any, modern: bool) -> str:
        """From 2026-07-28 a client cancels by hanging up, and before that with a request to this address."""
        self._open_call = call_id
        if not modern:
            if address := self.address(request_id):
                self._cancellations.listeners[address] = self.cancel
            return address
        self._connection.on_hang_up = self.cancel
        if self._connection.transport.is_closing():
            self.cancel()
        return ""

    async def _awaited(self, call: Call, relayed: Result, full: bool) -> Result:
        """After `reach.wait_result`, the awaited call's own result, so that its images and status arrive."""
        call_id = call.arguments.get("call_id") if isinstance(call.arguments, dict) else None
        if not isinstance(call_id, str):
            return relayed
        return await self.services.calls.wait(self.identity, call_id, 0, full=full)


App = Callable[[McpRequest, Json, Scope, Send], Awaitable[None]]


def _unwrapped(arguments: Json) -> tuple[str, Any]:
    if not isinstance(arguments.get("name"), str) or not arguments.keys() <= {"name", "arguments"}:
        raise malformed(f"{CALL_TOOL} takes a tool's `name`, and all of that tool's own in `arguments`")
    return arguments["name"], arguments.get("arguments")


class _AdvancingRelay(ProgressRelay):
    """MCP forbids a report that does not advance, and a retry starts again from nothing."""

    _reached = -inf

    def report(self, progress: Progress) -> None:
        if progress.progress > self._reached:
            self._reached = progress.progress
            super().report(progress)


class McpReply:
    """JSON, unless there is progress to send first: some clients cap an event at 1 MiB."""

    __slots__ = ("_relay", "_scope", "_stream", "on_progress")

    def __init__(self, request: McpRequest, token: int | str | None, scope: Scope, send: Send) -> None:
        self._scope = scope
        self.on_progress: OnProgress | None = None
        if token is not None and request.takes_events:
            stream = self._stream = StreamingReply(send, EVENT_STREAM)
            self._relay = _AdvancingRelay(
                lambda each: stream.write(sse("message", _notification(each, token)))
            )
            self.on_progress = self._relay.report

    async def send(self, status: int, answer: Json, headers: bytes = b"") -> None:
        if self.on_progress:
            await self._relay.finish()
            if self._stream.started:
                return await self._stream.write(sse("message", answer), last=True)
        return await send_json(self._scope, status, answer, headers)


def _notification(progress: Progress, token: int | str) -> Json:
    told = {"progress": progress.progress, "total": progress.total, "message": progress.message}
    params = {name: value for name, value in told.items() if value is not None} | {"progressToken": token}
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}


class ListingOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The query string of the server's URL."""

    mode: Literal["all", "search"] = "all"
    names: Literal["dotted", "portable"] = "dotted"

    async def entries(self, tools: list[ToolInfo]) -> list[Json]:
        if self.mode == "search" and tools:
            tools = [*(tool for tool in tools if tool.name == "reach.search_tools"), _CALL_TOOL]
        if self.names == "portable":
            tools = [msgspec.structs.replace(tool, name=tool.alias) for tool in tools]
        return await asyncio.to_thread(in_format, tools, "mcp")


class MirroredArguments:
    """Finds the tools with `x-mcp-header` arguments. The SDK takes their calls, to check those headers."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._admission: Admission | None = None
        self._schemas: dict[str, Json | None] = {}
        self._due = 0.0

    def is_stale(self) -> bool:
        return time.monotonic() >= self._due

    async def refresh(self) -> None:
        with suppress(Unavailable):
            if self._admission:
                self._due = time.monotonic() + _FRESH_SECONDS
            admission = await self._services.session.admission()
            if admission is not self._admission:
                self._admission, self._schemas = admission, {}

    def schema(self, name: str) -> Json | None:
        """The tool's schema, if it is such a tool."""
        if name not in self._schemas:
            if not (tool := self._admission and self._admission.find(name)):
                return None
            mirrors = not tool.hidden and may_mirror_headers(tool.input_schema)
            self._schemas[name] = tool.input_schema if mirrors else None
        return self._schemas[name]
