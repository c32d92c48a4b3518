"""Talking to an agent, and adding to a trace. A chat message is a call of `agent.<name>` like any other."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.responses import StreamingResponse

from reach_workers.calls import Name, Progress, Request, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import AGENT_PREFIX, MAX_MESSAGE_CHARS
from reach_workers.client import requests
from reach_workers.client.transport import EVENT_STREAM, POLL_SECONDS, BegunTrace, NewTrace, Notes
from reach_workers.errors import Denied, ReachError
from reach_workers.events import Feedback, Note
from reach_workers.gateway.api.calls import LONGEST_POLL, Wait
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.http_io import STREAM_HEADERS, error_reply, named_user, sse

_BODY_BYTES = 12 * MAX_MESSAGE_CHARS + 4096  # a character may be written as two \u escapes
_QUIET_SECONDS = 15  # proxies close a silent stream
_BACKLOG = 10_000  # events that wait for a slow reader


class ChatRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    message: str
    agent: Annotated[Name, Meta(description="Who answers; by default the key's own agent.")] | None = None
    conversation_id: Annotated[Name, Meta(description="From an earlier reply, or your own.")] | None = None
    user_id: Name | None = None
    req_id: Name | None = None
    trace_id: Name | None = None
    stream: Annotated[bool, Meta(description="The same as `Accept: text/event-stream`.")] = False
    wait: Wait = POLL_SECONDS


class ChatReply(Result, kw_only=True):
    """The agent's call. Its `data` has `answer`, `steps`, `tokens` and `cost`."""

    conversation_id: str = ""


class Accepted(Struct):
    recorded: int


async def chat(request: ApiRequest) -> Any:
    """Send a message to an agent

    With `need_approval` or `pending` the run goes on by itself: fetch its call for the answer. As server-sent
    events, `started` names the call; `text`, `call` and `result` follow as the agent works; `approval` has
    the envelope of each pause, through which the stream stays open; and `done` has the last envelope.
    """
    turn = _ChatCall(request, request.body)
    if turn.body.stream or EVENT_STREAM.encode() in request.headers.get(b"accept", b""):
        return StreamingResponse(turn.events(), media_type=EVENT_STREAM, headers=STREAM_HEADERS)
    return turn.reply(await turn.send(min(turn.body.wait, LONGEST_POLL)))


class _ChatCall:
    """One message to an agent, answered whole (`send`) or as a stream (`events`)."""

    def __init__(self, request: ApiRequest, body: ChatRequest) -> None:
        self.body = body
        self._services, self._identity = request.services, request.identity
        # A repeat under one req_id must have the same arguments.
        self._conversation = body.conversation_id or body.req_id or requests.new_call_id()
        call = Request(
            tool_name=AGENT_PREFIX
            + (body.agent or request.identity.owner.agent or "").removeprefix(AGENT_PREFIX),
            arguments={"message": body.message, "conversation_id": self._conversation},
            user_id=named_user(request.headers, body.user_id),
            req_id=body.req_id,
            trace_id=body.trace_id,
            traceparent=request.headers.get(b"traceparent", b"").decode("latin-1") or None,
        )
        self._call = requests.new_call(call)
        self._call.author = "user"
        self._events: asyncio.Queue[bytes] = asyncio.Queue()

    def reply(self, result: Result) -> dict[str, Any]:
        return result.to_dict() | {"conversation_id": self._conversation}

    async def send(self, wait: float) -> Result:
        services, identity = self._services, self._identity
        making = services.calls.make(identity, self._call, wait=wait, full=True)
        return await services.calls.unless_stopping(making, identity, self._call.call_id, True)

    async def events(self) -> AsyncIterator[bytes]:
        """A reader that leaves ends only its stream: the run goes on."""
        work = asyncio.create_task(self._follow())
        try:
            while not (work.done() and self._events.empty()):
                try:
                    yield await asyncio.wait_for(self._events.get(), _QUIET_SECONDS)
                except TimeoutError:
                    yield b": waiting\n\n"
            work.result()  # a fault of ours must reach the log, and break the stream
        finally:
            work.cancel()

    async def _follow(self) -> None:
        try:
            result = await self._services.calls.make(
                self._identity, self._call, full=True, on_progress=self._relay
            )
            if not result.done:
                result = await self._through_pauses(result)
        except ReachError as error:
            result = error_reply(error)[1]
        self._emit("done", self.reply(result))

    async def _through_pauses(self, result: Result) -> Result:
        """Follows a run through its approvals: one long wait relays its text, and a poll finds each pause."""
        wait = partial(self._services.calls.wait, self._identity, result.call_id, full=True)
        ending, shown = asyncio.create_task(wait(None, on_progress=self._relay)), None
        try:
            while not ending.done():
                if result.approval_url not in (None, shown):
                    shown = result.approval_url
                    self._emit("approval", self.reply(result))
                await asyncio.wait([ending], timeout=1)
                result = await wait(0)
            return ending.result()
        finally:
            ending.cancel()

    def _relay(self, progress: Progress) -> None:
        if progress.kind == "started":
            self._emit("started", {"call_id": progress.call_id, "conversation_id": self._conversation})
        elif progress.kind and self._events.qsize() < _BACKLOG:
            self._emit(progress.kind, {"step": int(progress.progress), "message": progress.message})

    def _emit(self, event: str, data: Any) -> None:
        self._events.put_nowait(sse(event, data))


async def give_feedback(request: ApiRequest) -> Accepted:
    """Attach feedback to a trace

    It is recorded as a `feedback` event, under the key's agent and the user who gave it.
    """
    return await _annotate(request, [request.body.note()])


async def add_notes(request: ApiRequest) -> Accepted:
    """Add an agent's steps to a trace

    For a loop that runs outside the fleet, such as `Agent` in Python.
    """
    return await _annotate(request, request.body.notes)


async def reserve(request: ApiRequest) -> Allowance:
    """Reserve room in the cost budgets for a request to a model

    For a loop that runs outside the fleet. Afterwards, add a note with the request's `cost`, and with this
    `id` as `reservation` in its `detail`.
    """
    identity, wanted = request.identity, request.body
    wanted.user_id = _user_of(request, wanted.user_id)
    return await request.services.session.reserve(identity.owner.agent, wanted, identity.roles)


def _user_of(request: ApiRequest, stated: str | None) -> str | None:
    user = named_user(request.headers, stated)
    if mismatch := request.identity.mismatch(None, user):
        raise Denied(mismatch)
    return request.identity.user or user


async def begin_trace(request: ApiRequest) -> BegunTrace:
    """State a user's request, and get the trace for it

    Give the `trace_id` with each call that serves the request. Never let a model use this route.
    """
    identity, trace = request.identity, request.body
    user = named_user(request.headers, trace.user_id)
    if mismatch := identity.mismatch(None, user):
        raise Denied(mismatch)
    trace.user_id = identity.user or user
    return BegunTrace(await request.services.session.begin(identity.owner.agent, trace, identity.roles))


async def _annotate(request: ApiRequest, notes: list[Note]) -> Accepted:
    identity = request.identity
    for note in notes:
        note.user_id = _user_of(request, note.user_id)
    await request.services.session.annotate(identity.owner.agent, notes, identity.roles)
    return Accepted(len(notes))


ROUTES = [
    ApiRoute(
        "POST",
        "/v1/chat",
        chat,
        ChatReply,
        body=ChatRequest,
        errors=(403,),
        body_bytes=_BODY_BYTES,
        streams_events=True,
    ),
    ApiRoute(
        "POST", "/v1/traces", begin_trace, BegunTrace, body=NewTrace, errors=(403,), body_bytes=_BODY_BYTES
    ),
    ApiRoute("POST", "/v1/feedback", give_feedback, Accepted, body=Feedback, errors=(403,)),
    ApiRoute("POST", "/v1/notes", add_notes, Accepted, body=Notes, errors=(403,)),
    ApiRoute("POST", "/v1/reservations", reserve, Allowance, body=Reservation, errors=(403,)),
]
