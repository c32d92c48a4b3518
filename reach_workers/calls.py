"""A call and its result: the vocabulary that every layer shares."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

MAX_ARGUMENT_BYTES = 1 << 20
MAX_ARGUMENT_DEPTH = 64
MAX_RESULT_BYTES = 16 << 20
MAX_CALL_DEPTH = 8
MAX_NAME_CHARS = 256
DEFAULT_MAX_WAIT = 30.0
LONGEST_WAIT = 7 * 86400.0

Status = Literal["success", "error", "need_approval", "pending"]
Executed = Literal["yes", "no", "unknown"]
ErrorType = Literal[
    "NotFound",
    "ValidationError",
    "Unauthorized",
    "Forbidden",
    "Rejected",
    "Conflict",
    "RateLimited",
    "OverBudget",
    "Overloaded",
    "CircuitOpen",
    "Expired",
    "Cancelled",
    "Timeout",
    "ToolError",
    "UpstreamError",
    "WorkerLost",
    "TooLarge",
    "Unavailable",
    "InternalError",
]
# Who may decide an approval: its user or an admin; a holder of one of the tool's `approvers` roles or
# an admin; an admin other than its user.
Approval = Literal["user", "approvers", "admin"]
# What an agent reports as it works: its message is a trace id, a piece of text, a tool or a link.
ProgressKind = Literal["started", "text", "call", "result", "approval"]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
# Of any type, since a malformed one is ignored and not refused.
Traceparent = Annotated[Any, Meta(description="W3C trace context.", extra_json_schema={"type": "string"})]


class Request(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a caller may say about a call, through any interface."""

    tool_name: Name
    arguments: Any = field(default_factory=dict)
    agent_id: Name | None = None
    user_id: Name | None = None
    req_id: Name | None = None
    trace_id: Name | None = None
    traceparent: Traceparent = None
    step: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    require_confirmation: bool = False
    max_wait: Annotated[float, Meta(ge=0, le=LONGEST_WAIT)] = DEFAULT_MAX_WAIT


class Charge(Struct, frozen=True, array_like=True, gc=False):
    """What a call counts for in one sum of an agent's budgets."""

    whole: int  # -1 if the amount cannot be counted
    trillionths: int
    agent: str
    sum: str  # see `Budget.sum_id`
    approver: Approval | None  # who may let it pass a budget with `then: approval`


class Call(Request, kw_only=True, omit_defaults=True, forbid_unknown_fields=False):
    """A request as the ledger records it, with what only the platform may add."""

    call_id: str
    # Set by the interface that the call came through.
    token_roles: tuple[str, ...] = ()
    subject_token: str | None = None  # the caller's own token, encrypted, if an upstream may exchange it
    author: Literal["user", "model"] | None = None  # of an agent's message, where the interface knows
    parent_id: str | None = None
    parent_attempt: int = 0  # of the tool that made this call; 0 under an agent, whose calls outlive attempts
    via: tuple[str, ...] = ()  # the tools above a nested call, outermost first, up to the nearest agent
    parent_approved: bool = False
    chain: tuple[str, ...] = ()  # the agents that handed the work down to `agent_id`, outermost first
    run_key: str | None = None  # names one of an agent's calls, the same on every attempt at its run
    under_tool: bool = False  # a tool above its agent waits for it, and a tool cannot pause
    guard: bool = False  # it is a guard of the call above it
    under_guard: bool = False  # it is a guard, or was made below one
    prepaid: bool = False  # it is an `after` guard, whose cost was charged to the call above it
    guarded: bool = False  # its `before` guards have let it pass, and then it went back to its queue
    asked_by: tuple[str, ...] = ()  # the guards whose request for approval has been put to a person
    # Set by admission.
    roles: tuple[str, ...] = ()  # the user's, or with no user the agent's
    rule: str = ""  # the registry rule that decided, in a few words
    approval: Approval | None = None
    digest: str = ""  # of the tool definition that was checked; empty when no tool matched
    sensitive: tuple[str, ...] = ()
    cost: float = 0
    charges: tuple[Charge, ...] = ()
    targets_checked: bool = False  # its submitter has given them to the ledger, as an older release does not
    team: str = ""  # the tool's; the caller's for a built-in tool, or one that it cannot see
    caller_team: str = ""  # that of the tool that made the call, or else the agent's
    # Set by the ledger: why a person was asked, beyond the tool's level. They may quote the arguments.
    reasons: tuple[str, ...] = ()


class CallError(Struct, frozen=True, omit_defaults=True):
    """Why a call failed, in words that let a model correct itself."""

    type: ErrorType
    message: str
    retryable: bool
    retry_after: float | None = None
    suggestions: list[str] | None = None
    support_fields: list[str] | None = None
    upstream_status: int | None = None  # the HTTP status with which an upstream refused the request


class Result(Struct, kw_only=True):
    """The envelope that every call ends in."""

    call_id: str
    req_id: str | None = None
    trace_id: str | None = None
    tool_name: str = ""
    status: Status
    data: Any = None
    error: CallError | None = None
    executed: Executed = "no"
    attempts: int = 0
    duration_ms: int = 0
    approval_url: str | None = None
    reasons: tuple[str, ...] = ()  # why it awaits approval, beyond the tool's level; each is a sentence
    connect: str | None = None  # the upstream that the user must connect to, if that is what it waits for
    summary: str | None = None  # of `data`; for an agent's run that has no answer, the calls that have run
    truncated: bool = False  # `data` was left out for its size, and `summary` stands for it
    data_expired: bool = False  # with the error `Expired`: the call succeeded, but its `data` is gone

    @property
    def done(self) -> bool:
        return self.status in ("success", "error")

    @property
    def so_far(self) -> str:
        """What has run already, for a call that awaits approval. An agent may be halfway through its work."""
        if self.summary:
            return self.summary
        return "Nothing has run." if self.executed == "no" else "Part of this call may have run already."

    @property
    def awaited(self) -> str:
        """What a person has to do at `approval_url`."""
        if self.connect:
            return f"The user must connect their own account for {self.connect}"
        return " ".join((*self.reasons, "A person must approve a call"))

    def to_dict(self) -> dict[str, Any]:
        """The JSON envelope; the last six fields appear only where they apply."""
        envelope: dict[str, Any] = msgspec.structs.asdict(self)
        envelope["error"], envelope["reasons"] = msgspec.to_builtins(self.error), list(self.reasons)
        for name in ("approval_url", "reasons", "connect", "summary", "truncated", "data_expired"):
            if not envelope[name]:
                del envelope[name]
        return envelope

    def without_its_data(self) -> "Result":
        """What a caller gets for a success whose data has been dropped."""
        message = (
            "The call succeeded, but its result is no longer kept. Repeat it only if it changes nothing."
        )
        error = CallError("Expired", message, False)
        return msgspec.structs.replace(self, status="error", error=error, truncated=False, data_expired=True)

    def for_model(self) -> str:
        """The text to show a model: bounded by the tool's `max_chars`."""
        if self.error:
            so_far = {"so_far": self.summary} if self.summary else {}
            return _json_text({"error": self.error, "executed": self.executed, **so_far})
        if not self.done:
            return _json_text(self._how_to_continue())
        if self.summary is not None:
            return self.summary
        return self.data if isinstance(self.data, str) else _json_text(self.data)

    def _how_to_continue(self) -> dict[str, str]:
        then = "call reach.wait_result with this call_id. Do not repeat the call."
        note = {"status": self.status, "call_id": self.call_id}
        if self.status == "pending":
            return note | {"next": f"The call has not finished. To get its result, {then}"}
        return note | {
            "approval_url": self.approval_url or "",
            "next": f"{self.so_far} {self.awaited} at approval_url; after that, {then}",
        }


class Progress(Struct, frozen=True, omit_defaults=True):
    """What a running tool reports with `ctx.progress()`."""

    call_id: str
    progress: float
    total: float | None = None
    message: str | None = None
    kind: ProgressKind | None = None


OnProgress = Callable[[Progress], object]


class Outcome(Struct, omit_defaults=True):
    """How one attempt ended. The worker decides from it whether to try again."""

    data: bytes = b"null"  # JSON, already masked and shaped
    summary: str | None = None
    oversize: bool = False  # the data is longer than the tool's `max_chars`, so `summary` is set
    error: CallError | None = None
    executed: Executed = "yes"
    transient: bool = False  # another attempt may succeed; the worker still checks that one is safe
    upstream_ok: bool | None = None  # for the circuit breaker; None says nothing about the upstream
    hold_seconds: float = 0  # the upstream asked everyone to stay away for this long
    missing_scopes: str | None = None  # an MCP server has refused the token for want of these
    paused: bool = False  # an agent has saved its run, and its calls await a person


def failure(kind: ErrorType, message: str, executed: Executed, *, transient: bool = False) -> Outcome:
    """The worker works out `retryable` from `executed` and `transient`; see `Attempt.conclude`."""
    return Outcome(error=CallError(kind, message, False), executed=executed, transient=transient)


def _json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()
