"""One authenticated request, and the call that it makes."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from reach_workers.calls import Call, CallError, OnProgress, Request, Result
from reach_workers.catalog.names import alias
from reach_workers.client import requests
from reach_workers.client.transport import POLL_SECONDS, Undelivered
from reach_workers.errors import Unavailable
from reach_workers.gateway.api.calls import join_trace, unless_stopping
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.bodies import Headers, malformed, named_user
from reach_workers.gateway.connection import Connection
from reach_workers.gateway.mcp import tasks
from reach_workers.gateway.mcp.cancellation import Cancellations
from reach_workers.gateway.mcp.results import tool_result
from reach_workers.gateway.mcp.wire import CALL_TOOL, SESSION_HEADER, Json, wants_tasks
from reach_workers.gateway.problems import Problem, answer_to
from reach_workers.gateway.services import Services

_CALL_TOOL_NAMES = (CALL_TOOL, alias(CALL_TOOL))
_REQUEST_FIELDS = frozenset(("req_id", "trace_id", "traceparent", "max_wait", "require_confirmation"))
_CANCEL_AGAIN_SECONDS = 0.2
_SESSION = SESSION_HEADER.lower().encode()


class _Reading(Struct):
    """What `_meta` may say about the answer."""

    wait: Annotated[float, Meta(ge=0, le=300)] | None = None
    full: bool = False


class Exchange:
    __slots__ = ("_cancellations", "_connection", "_open_call", "headers", "identity", "services", "work")

    def __init__(
        self,
        services: Services,
        cancellations: Cancellations,
        identity: Identity,
        headers: Headers,
        connection: Connection,
    ) -> None:
        self.services = services
        self.identity = identity
        self.headers = headers
        self.work: asyncio.Task[Json] | None = None  # `call_tool`, where it runs as a task of its own
        self._cancellations = cancellations
        self._connection = connection
        self._open_call: str | None = None

    @property
    def takes_events(self) -> bool:
        return b"text/event-stream" in self.headers.get(b"accept", b"")

    def user(self, meta: Json) -> Any:
        return named_user(self.headers, meta.get("user_id"), meta.get("user"))

    def address(self, request_id: Any) -> str:
        """By which the same client, and no other, can cancel this request from elsewhere."""
        session = self.headers.get(_SESSION)
        return repr((self.identity.agent, self.identity.user, session, request_id)) if session else ""

    def cancel(self) -> None:
        self._cancellations.start(self._cancel())

    async def _cancel(self) -> None:
        """Again while the ledger does not know the call, which may still be on its way there."""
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
        call, refusal, reading = self._read(name, arguments or {}, meta)
        as_task = modern and wants_tasks(meta)
        wait = reading.wait if reading.wait is not None else tasks.AFTER_SECONDS if as_task else POLL_SECONDS
        making = self.services.calls.make(
            self.identity, call, refusal, wait=wait, full=reading.full, on_progress=on_progress
        )
        address = self._listen_for_cancellation(call.call_id, request_id, modern)
        try:
            result = await unless_stopping(making, self.services, self.identity, call.call_id, reading.full)
            if result.tool_name == "reach.wait_result" and result.status == "success":
                result = await self._awaited(call, result, reading.full)
        except Undelivered as failure:
            _, result = answer_to(failure)
        finally:
            self._open_call = self._connection.on_hang_up = None
            self._cancellations.listeners.pop(address, None)
        if as_task and not result.done:
            return tasks.created(result)
        return await tool_result(result, self.services.session, reading.full)

    def _read(self, name: Any, arguments: Any, meta: Json) -> tuple[Call, CallError | None, _Reading]:
        fields = {"tool_name": name, "arguments": arguments}
        for key in _REQUEST_FIELDS.intersection(meta):
            fields[key] = meta[key]
        join_trace(fields, self.headers)
        try:
            fields["user_id"] = self.user(meta)
            if name in _CALL_TOOL_NAMES:
                fields["tool_name"], fields["arguments"] = _unwrapped(arguments)
            return requests.new_call(msgspec.convert(fields, Request)), None, msgspec.convert(meta, _Reading)
        except Problem as problem:
            return *requests.malformed(fields, str(problem), None), _Reading()
        except msgspec.ValidationError as error:
            return *requests.malformed(fields, f"The request is malformed: {error}", None), _Reading()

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
        """The awaited call itself, whose images and status the built-in tool could only describe."""
        call_id = call.arguments.get("call_id") if isinstance(call.arguments, dict) else None
        if not isinstance(call_id, str):
            return relayed
        return await self.services.calls.wait(self.identity, call_id, 0, full=full)


def _unwrapped(arguments: Json) -> tuple[str, Any]:
    if not isinstance(arguments.get("name"), str) or not arguments.keys() <= {"name", "arguments"}:
        raise malformed(f"{CALL_TOOL} takes a tool's `name`, and all of that tool's own in `arguments`")
    return arguments["name"], arguments.get("arguments")
