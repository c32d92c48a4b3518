"""From what a caller said to a checked call or event."""

import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from reach_workers.admission.errors import Refusal
from reach_workers.admission.plain import plain_arguments
from reach_workers.calls import MAX_NAME_CHARS, Call, CallError, Request
from reach_workers.catalog.definitions import Start
from reach_workers.inbox import EventTooLarge, NewEvent
from reach_workers.traces import clean_traceparent, trace_id_in

_REQUEST_FIELDS = frozenset(Request.__struct_fields__)


def new_call_id() -> str:
    """Time first, so that the audit store's indexes grow at their ends."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def new_call(request: Request, call_id: str | None = None) -> Call:
    return _with_trace(Call(call_id=call_id or new_call_id(), **msgspec.structs.asdict(request)))


def _with_trace(call: Call) -> Call:
    if call.traceparent is not None:
        call.traceparent = clean_traceparent(call.traceparent)
        call.trace_id = call.trace_id or trace_id_in(call.traceparent)
    call.trace_id = call.trace_id or call.call_id
    return call


def start_call(start: Start) -> Call:
    names = Request(tool_name=start.tool, agent_id=start.agent, user_id=start.user)
    return new_call(msgspec.structs.replace(names, arguments=start.arguments, max_wait=start.max_wait))


def read_request(fields: dict[str, Any], call_id: str | None = None) -> tuple[Call, CallError | None]:
    """A malformed request still gives a call, so that its refusal has an envelope and an audit event."""
    try:
        # A call has more fields than a request, and those are not for a caller to set.
        if not fields.keys() <= _REQUEST_FIELDS:
            msgspec.convert(fields, Request)  # raises, and names the field
        call = msgspec.convert(fields | {"call_id": call_id or new_call_id()}, Call)
        # Text that cannot be encoded must fail here, alone, and not later with its whole batch.
        msgspec.json.encode([call.tool_name, call.agent_id, call.user_id, call.req_id, call.trace_id])
    except ValueError as error:
        return malformed(fields, f"The request is malformed: {error}", call_id)
    return _with_trace(call), None


def malformed(fields: dict[str, Any], problem: str, call_id: str | None) -> tuple[Call, CallError]:
    def name(key: str) -> str | None:
        value = fields.get(key)
        return _encodable(value[:MAX_NAME_CHARS]) if isinstance(value, str) and value else None

    request = Request(tool_name=name("tool_name") or "?", agent_id=name("agent_id"), user_id=name("user_id"))
    request.traceparent = fields.get("traceparent")
    call = new_call(request, call_id)
    call.rule = "malformed request"
    return call, CallError("ValidationError", _encodable(problem[:500]), False)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def new_event(event_id: str, kind: str, data: Mapping[str, Any] | None) -> NewEvent:
    """Raises `ValueError`. An encoder alone would send NaN as null."""
    try:
        plain = plain_arguments(data)
    except Refusal as refusal:
        fault = EventTooLarge if refusal.error.type == "TooLarge" else ValueError
        raise fault(refusal.error.message.replace("The arguments", "The event's data")) from None
    if kind != kind.strip():  # a pattern's `$` lets a final line break pass
        raise ValueError("An event's type holds no white space.")
    return msgspec.convert({"id": event_id, "type": kind, "data": plain}, NewEvent)
