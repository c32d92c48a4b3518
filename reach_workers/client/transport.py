"""What a client needs from its transport, and what the HTTP one and the gateway agree on."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import AbstractAsyncContextManager
from hashlib import sha256
from typing import Annotated, Any, Protocol

from msgspec import Meta, Struct

from reach_workers.calls import Call, CallError, Executed, Name, OnProgress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import Level
from reach_workers.errors import Unavailable
from reach_workers.events import Note
from reach_workers.file import File, Handle
from reach_workers.inbox import EventPage, NewEvent, Receipt

Download = tuple[str, AsyncIterable[bytes]]  # a file's name and content

MAY_STILL_RUN = " The call may still run: wait for it by its call_id."


class ToolInfo(Struct, frozen=True, kw_only=True):
    """A tool as a caller sees it."""

    name: str
    alias: str  # the name for model providers; `call` accepts it too
    description: str
    input_schema: dict[str, Any]
    level: Level
    when_to_use: str = ""
    group: str | None = None
    idempotent: bool = False
    sensitive: tuple[str, ...] = ()  # the arguments that the audit hides
    score: float | None = None  # only in answer to a query
    ambiguous: bool = False  # nearly tied for first place with a tool that does something else


class PendingApproval(Struct, frozen=True, kw_only=True):
    """A call that awaits a person, with the arguments that it will run with."""

    call_id: str
    tool_name: str
    description: str
    level: Level | None  # None: the tool has been removed
    arguments: dict[str, Any]
    agent_id: str
    user_id: str | None
    trace_id: str | None
    rule: str
    reasons: tuple[str, ...] = ()  # why it waits, beyond the tool's level
    asked_at: str
    expires_at: str
    outdated: bool  # the tool's definition has changed since, so approving gives `Conflict`
    files: tuple[Handle, ...] = ()  # those that the arguments name, as the store describes them
    file_problems: tuple[str, ...] = ()  # why another that they name is not among them


class NewTrace(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    request: Annotated[str, Meta(description="The user's own words, and nothing else.")]
    user_id: Name | None = None
    untrusted: Annotated[
        bool, Meta(description="The model also gets other text, such as earlier turns or an attachment.")
    ] = False
    trace_id: Annotated[Name, Meta(description="An id of your own for the trace.")] | None = None


class BegunTrace(Struct):
    trace_id: str


class Undelivered(Unavailable):
    """Redis or the gateway was away. `result` says so, and whether the call may have run."""

    def __init__(self, cause: Exception, call_id: str, executed: Executed, call: Call | None = None) -> None:
        # A gateway's answer has the advice already.
        super().__init__(str(cause).removesuffix(MAY_STILL_RUN) + ("" if executed == "no" else MAY_STILL_RUN))
        error = CallError("Unavailable", str(self), retryable=executed == "no")
        self.result = Result(call_id=call_id, status="error", error=error, executed=executed)
        if call:
            self.result.req_id, self.result.trace_id = call.req_id, call.trace_id
            self.result.tool_name = call.tool_name


class Transport(Protocol):
    """Bound to one event loop and one identity. The methods that give a `Result` may raise `Undelivered`."""

    async def call(
        self, fields: dict[str, Any], wait: float | None, on_progress: OnProgress | None
    ) -> Result:
        """`fields` are those of `calls.Request`. With a `wait` of 0, it returns once the call is recorded."""

    async def wait(self, call_id: str, timeout: float | None, on_progress: OnProgress | None) -> Result: ...

    async def cancel(self, call_id: str) -> Result: ...

    async def tools(
        self, user: str | None, query: str | None, k: int | None, group: str | None
    ) -> list[ToolInfo]: ...

    async def begin(self, trace: NewTrace) -> str: ...

    async def annotate(self, notes: list[Note]) -> None: ...

    async def reserve(self, wanted: Reservation) -> Allowance: ...

    async def send_event(self, event: NewEvent) -> Receipt: ...

    def follow(self, after: str | None, types: str | None) -> AsyncGenerator[EventPage]:
        """One connection's worth of events."""

    async def upload(self, file: File, user: str | None) -> Handle: ...

    def download(self, file_id: str, user: str | None) -> AbstractAsyncContextManager[Download]: ...

    async def approvals(self) -> list[PendingApproval]: ...

    async def decide(self, call_id: str, approve: bool, reason: str | None) -> Result: ...

    async def close(self) -> None: ...


POLL_SECONDS = 25.0  # under common proxy timeouts
JSON_LINES = "application/x-ndjson"
EVENT_STREAM = "text/event-stream"
NONCE_HEADER = "Reach-Nonce"


class ApprovalList(Struct):
    approvals: list[PendingApproval]
    next_page: int | None


class Notes(Struct, forbid_unknown_fields=True):
    notes: list[Note]


def call_id_of(nonce: str, credential: str, body: bytes) -> str:
    """Both ends can work it out, so a client knows the id of a call whose reply it never got.

    A caller cannot choose it: that would let it join another's call, or put other arguments under an id
    that a person is about to approve. The nonce starts with the time, for the sake of the audit's indexes.
    """
    return nonce[:12] + sha256(f"{nonce} {credential} ".encode() + body).hexdigest()[:32]
