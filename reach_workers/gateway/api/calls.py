"""Making, fetching and cancelling calls, and listing the tools that may be called."""

import re
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from reach_workers.admission.errors import MAX_MESSAGE_CHARS
from reach_workers.calls import Call, CallError, Name, OnProgress, Request, Result
from reach_workers.client import requests
from reach_workers.client.formats import FORMATS
from reach_workers.client.tools import in_format
from reach_workers.client.transport import JSON_LINES, NONCE_HEADER, POLL_SECONDS, call_id_of
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import (
    CALL_BYTES,
    Headers,
    HttpProblem,
    JsonReply,
    bearer,
    error_reply,
    malformed,
    named_user,
    read_as,
    read_body,
    read_headers,
    read_object,
    refuse_query,
    send_json,
    send_with_progress,
)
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
_is_nonce = re.compile(_NONCE.encode()).fullmatch
_NONCE_KEY, _LINES_TYPE = NONCE_HEADER.lower().encode(), JSON_LINES.encode()


class Unsendable(Struct, forbid_unknown_fields=True):
    """Why a client could not put a call into JSON. The call is refused with this error, and audited."""

    type: Literal["ValidationError", "TooLarge"]
    message: Annotated[str, Meta(max_length=MAX_MESSAGE_CHARS)]


class CallRequest(Request, kw_only=True):
    """A call. `agent_id` comes from the credential, and `user_id` too where a token names a user."""

    wait: Wait = POLL_SECONDS
    full: Full = False
    unsendable: Unsendable | None = None


_HTTP_ONLY_FIELDS = frozenset(CallRequest.__struct_fields__).difference(Request.__struct_fields__)


class CancelQuery(Struct, forbid_unknown_fields=True):
    full: Full = False


class FetchQuery(CancelQuery):
    wait: Wait = 0


async def serve_call(services: Services, scope: Scope, receive: Receive, send: Send) -> None:
    """`POST /v1/reach`. It is the hot path, so it is plain ASGI and comes before the router."""
    try:
        headers = read_headers(scope)
        identity = await services.authenticate(headers)
        request = await _read_call(scope, headers, receive)
        if _LINES_TYPE in headers.get(b"accept", b""):
            await send_with_progress(partial(_make, services, identity, *request), scope, receive, send)
            return
        status, result = await _make(services, identity, *request)
    except ReachError as error:
        status, result = error_reply(error)
    await send_json(scope, status, result)


async def _read_call(
    scope: Scope, headers: Headers, receive: Receive
) -> tuple[Call, CallError | None, float, bool]:
    """The call, why it is refused, `wait` and `full`. An unreadable request is a call too, to be audited."""
    given: dict[str, Any] = {}
    call_id = None
    try:
        body = await read_body(receive, headers, CALL_BYTES)
        if (nonce := headers.get(_NONCE_KEY)) is not None:
            call_id = _call_id(nonce, bearer(headers), body)
        given = read_object(body)
        refuse_query(scope)
        request = read_as(given, CallRequest)
        if b"reach-user" in headers:
            given["user_id"] = named_user(headers, request.user_id)
    except HttpProblem as problem:
        return requests.malformed(given, str(problem), call_id)[0], problem.error, 0, False
    join_trace(given, headers)
    for name in _HTTP_ONLY_FIELDS.intersection(given):
        del given[name]
    call, refusal = requests.new_call(Request(**given), call_id), None
    if request.unsendable:
        call.arguments, call.rule = None, "refused by the client"
        refusal = CallError(request.unsendable.type, request.unsendable.message, False)
    return call, refusal, min(request.wait, LONGEST_POLL), request.full


def _call_id(nonce: bytes, credential: str, body: bytes) -> str:
    if not _is_nonce(nonce):
        raise HttpProblem(400, "ValidationError", f"{NONCE_HEADER} must be 32 lower-case hex digits.")
    return call_id_of(nonce.decode(), credential, body)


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
    result = await services.calls.unless_stopping(making, identity, call.call_id, full)
    # With no attempt made, it is the arguments that were too large, and not what the tool returned.
    if result.error and result.error.type == "TooLarge" and not result.attempts:
        return 413, result
    return 400 if refusal else 200, result


async def make_call(request: ApiRequest) -> None:
    """Make a call

    Every call that was understood gets status 200 and the envelope, whatever its outcome. After `wait`
    seconds the status is `pending`: fetch the call by its id, and do not repeat it.
    """
    raise AssertionError("This only describes the route. `serve_call` takes it ahead of the router.")


async def fetch_call(request: ApiRequest) -> Any:
    """Fetch one of your calls

    With `wait`, the answer comes when the call ends or the time is up. Another's call is `NotFound`.
    """
    services, identity, query = request.services, request.identity, request.query
    call_id, seconds = request.path["call_id"], min(query.wait, LONGEST_POLL)

    async def work(on_progress: OnProgress | None = None) -> tuple[int, Result]:
        waiting = services.calls.wait(identity, call_id, seconds, full=query.full, on_progress=on_progress)
        return 200, await services.calls.unless_stopping(waiting, identity, call_id, query.full)

    streams = _LINES_TYPE in request.headers.get(b"accept", b"")
    return partial(send_with_progress, work) if streams else JsonReply(*await work())


async def cancel_call(request: ApiRequest) -> Result:
    """Cancel one of your calls

    The envelope says `Cancelled`, unless the call ended first.
    """
    call_id = request.path["call_id"]
    return await request.services.calls.cancel(request.identity, call_id, full=request.query.full)


class ToolsQuery(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(description="What you want done. The best tools come first.")] | None = None
    k: Annotated[int, Meta(ge=0, le=1 << 31, description="At most this many.")] | None = None
    group: Annotated[str, Meta(description="Only this group.")] | None = None
    user: Annotated[Name, Meta(description="Only what the agent may call for this user.")] | None = None
    agent: Annotated[Name, Meta(description="If given, it must be the credential's agent.")] | None = None
    format: Annotated[str, Meta(extra_json_schema={"enum": list(FORMATS)})] | None = None


class ToolList(Struct):
    """Without `format`, each has name, alias, description, input_schema, level, group and score."""

    tools: list[dict[str, Any]]
    ambiguous: Annotated[bool, Meta(description="The best tools are nearly tied, and do different things.")]


async def list_tools(request: ApiRequest) -> dict[str, Any]:
    """List the tools that you may call

    With `format`, the list is what that provider's SDK takes as `tools`.
    """
    wanted = request.query
    if mismatch := request.identity.mismatch(wanted.agent, wanted.user):
        raise Denied(mismatch)
    found = await request.services.calls.tools(
        request.identity,
        named_user(request.headers, wanted.user),
        query=wanted.query,
        k=wanted.k,
        group=wanted.group,
    )
    try:
        tools = in_format(found, wanted.format) if wanted.format else found
    except ValueError as error:
        raise malformed(error) from None
    return {"tools": tools, "ambiguous": any(tool.ambiguous for tool in found)}


ROUTES = [
    ApiRoute(
        "POST",
        PATH,
        make_call,
        Result,
        body=CallRequest,
        headers={NONCE_HEADER: Nonce},
        streams_progress=True,
    ),
    ApiRoute("GET", "/v1/calls/{call_id}", fetch_call, Result, FetchQuery, streams_progress=True),
    ApiRoute("DELETE", "/v1/calls/{call_id}", cancel_call, Result, CancelQuery),
    ApiRoute("GET", "/v1/tools", list_tools, ToolList, ToolsQuery, errors=(403,)),
]
