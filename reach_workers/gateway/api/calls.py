"""Making, fetching and cancelling calls."""

import asyncio
import re
from collections.abc import Awaitable
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from reach_workers.admission.refusal import MAX_MESSAGE_CHARS
from reach_workers.calls import Call, CallError, OnProgress, Request, Result
from reach_workers.client import requests
from reach_workers.client import transport as wire
from reach_workers.errors import ReachError
from reach_workers.gateway.api.operation import Asked, Operation
from reach_workers.gateway.api.replies import Reply, send_json, send_with_progress
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.auth.authenticator import bearer
from reach_workers.gateway.bodies import (
    CALL_BYTES,
    Headers,
    named_user,
    read_as,
    read_body,
    read_headers,
    read_object,
    refuse_query,
)
from reach_workers.gateway.problems import Problem, answer_to
from reach_workers.gateway.services import Services
from reach_workers.traces import clean_traceparent

PATH = "/v1/reach"
LONGEST_POLL = 300.0
_NONCE = "^[0-9a-f]{32}$"

Wait = Annotated[float, Meta(ge=0, description="Seconds to wait for the end; more than 300 counts as 300.")]
Full = Annotated[bool, Meta(description="Send `data` also when it is longer than the tool's `max_chars`.")]
Nonce = Annotated[
    str, Meta(pattern=_NONCE, description="Random. The same request sent again with it is the same call.")
]


class Unsendable(Struct, forbid_unknown_fields=True):
    """Why a client could not put a call into JSON. The call is refused with this error, and audited."""

    type: Literal["ValidationError", "TooLarge"]
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)]


class CallRequest(Request, kw_only=True):
    """A call. `agent_id` comes from the credential, and `user_id` too where a token names a user."""

    wait: Wait = wire.POLL_SECONDS
    full: Full = False
    unsendable: Unsendable | None = None


class CancelQuery(Struct, forbid_unknown_fields=True):
    full: Full = False


class FetchQuery(CancelQuery):
    wait: Wait = 0


_OF_THIS_DOOR = frozenset(CallRequest.__struct_fields__).difference(Request.__struct_fields__)
_is_nonce = re.compile(_NONCE.encode()).fullmatch
_NONCE_HEADER, _JSON_LINES = wire.NONCE_HEADER.lower().encode(), wire.JSON_LINES.encode()


async def serve_call(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """The hot path: plain ASGI, ahead of the router."""
    try:
        headers = read_headers(scope)
        credential = bearer(headers)
        identity = await services.authenticator.identify(credential)
        asked = await _read_call(scope, headers, receive, credential)
        if _JSON_LINES in headers.get(b"accept", b""):
            await send_with_progress(partial(_make, services, identity, *asked), scope, receive, send)
            return
        status, result = await _make(services, identity, *asked)
    except ReachError as error:
        status, result = answer_to(error)
    await send_json(scope, status, result)


async def _read_call(
    scope: Scope, headers: Headers, receive: Receive, credential: str
) -> tuple[Call, CallError | None, float, bool]:
    """A request that cannot be read still gives a call, so that its refusal is audited."""
    given: dict[str, Any] = {}
    call_id = None
    try:
        body = await read_body(receive, headers, CALL_BYTES)
        if (nonce := headers.get(_NONCE_HEADER)) is not None:
            call_id = _call_id(nonce, credential, body)
        given = read_object(body)
        refuse_query(scope)
        asked = read_as(given, CallRequest)
        if b"reach-user" in headers:
            given["user_id"] = named_user(headers, asked.user_id)
    except Problem as problem:
        return requests.malformed(given, str(problem), call_id)[0], problem.error, 0, False
    join_trace(given, headers)
    for name in _OF_THIS_DOOR.intersection(given):
        del given[name]
    call, refusal = requests.new_call(Request(**given), call_id), None
    if asked.unsendable:
        call.arguments, call.rule = None, "refused by the client"
        refusal = CallError(asked.unsendable.type, asked.unsendable.message, False)
    return call, refusal, min(asked.wait, LONGEST_POLL), asked.full


def _call_id(nonce: bytes, credential: str, body: bytes) -> str:
    if not _is_nonce(nonce):
        raise Problem(400, "ValidationError", f"{wire.NONCE_HEADER} must be 32 lower-case hex digits.")
    return wire.call_id_of(nonce.decode(), credential, body)


def join_trace(fields: dict[str, Any], headers: Headers) -> None:
    """The request's own `traceparent` comes before the header."""
    if header := headers.get(b"traceparent"):
        fields["traceparent"] = clean_traceparent(fields.get("traceparent")) or header.decode("latin-1")


async def _make(
    services: Services,
    identity: Identity,
    call: Call,
    refusal: CallError | None,
    wait: float,
    full: bool,
    on_progress: OnProgress | None = None,
) -> tuple[int, Result]:
    making = services.calls.make(identity, call, refusal, wait=wait, full=full, on_progress=on_progress)
    result = await unless_stopping(making, services, identity, call.call_id, full)
    # With no attempt made, it is the arguments that were too large, and not what the tool returned.
    if result.error and result.error.type == "TooLarge" and not result.attempts:
        return 413, result
    return 400 if refusal else 200, result


async def unless_stopping(
    work: Awaitable[Result], services: Services, identity: Identity, call_id: str, full: bool
) -> Result:
    try:
        return await work
    except asyncio.CancelledError:  # only a stopping server cancels a request, and it would answer 500
        return await services.calls.last_look(identity.owner, call_id, full)


async def make_call(asked: Asked) -> None:
    """Make a call

    Every call that was understood gets status 200 and the envelope, whatever its outcome. After `wait`
    seconds the status is `pending`: fetch the call by its id, and do not repeat it.
    """
    raise AssertionError("This only describes the route. `serve_call` takes it ahead of the router.")


async def fetch_call(asked: Asked) -> Any:
    """Fetch one of your calls

    With `wait`, the answer comes when the call ends or the time is up. Another's call is `NotFound`.
    """
    services, identity, request, _, query, _ = asked
    call_id, seconds = request.path_params["call_id"], min(query.wait, LONGEST_POLL)

    async def work(on_progress: OnProgress | None = None) -> tuple[int, Result]:
        waiting = services.calls.wait(identity, call_id, seconds, full=query.full, on_progress=on_progress)
        return 200, await unless_stopping(waiting, services, identity, call_id, query.full)

    streams = wire.JSON_LINES in request.headers.get("accept", "")
    return partial(send_with_progress, work) if streams else Reply(*await work())


async def cancel_call(asked: Asked) -> Result:
    """Cancel one of your calls

    The envelope says `Cancelled`, unless the call ended first.
    """
    call_id = asked.request.path_params["call_id"]
    return await asked.services.calls.cancel(asked.identity, call_id, full=asked.query.full)


OPERATIONS = [
    Operation(
        "POST",
        PATH,
        make_call,
        Result,
        body=CallRequest,
        headers={wire.NONCE_HEADER: Nonce},
        streams_progress=True,
    ),
    Operation("GET", "/v1/calls/{call_id}", fetch_call, Result, FetchQuery, streams_progress=True),
    Operation("DELETE", "/v1/calls/{call_id}", cancel_call, Result, CancelQuery),
]
