"""Audit events, as the ledger appends them and the keeper reads them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from reach_workers.calls import Call, Name, Result, Status

NoteKind = Literal[
    "run_started", "recalled", "routed", "compressed", "model_decided", "run_ended", "feedback"
]


Count = Annotated[int, Meta(ge=0, le=1 << 53)]


class RunFacts(Struct, forbid_unknown_fields=True):
    """What a run's span needs to know. The audit does not keep it."""

    id: Name
    model: str
    elapsed_ms: Count  # since it began, pauses included
    input_tokens: Count
    output_tokens: Count
    traceparent: Name | None = None


class Note(Struct, forbid_unknown_fields=True):
    """What an agent adds to a trace, between its calls."""

    event: NoteKind
    trace_id: Name
    detail: dict[str, Any]  # not masked yet
    user_id: Name | None = None
    step: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    cost: Annotated[float, Meta(ge=0)] = 0
    run: RunFacts | None = None  # on `run_ended`


class Feedback(Struct, forbid_unknown_fields=True):
    """A user's verdict on an answer."""

    trace_id: Name
    helpful: bool
    comment: Annotated[str, Meta(max_length=1000)] | None = None
    user_id: Name | None = None

    def note(self) -> Note:
        return Note(
            "feedback", self.trace_id, {"helpful": self.helpful, "comment": self.comment}, self.user_id
        )


class Noted(Struct):
    """A note, with what only the platform may say of it."""

    note: Note
    agent_id: str
    parent_id: str | None = None  # the call of `agent.<name>`, for a run in the fleet


class CallStage(Struct, array_like=True):
    """A call's totals at a moment when an attempt failed, or when it began to wait for a person."""

    at: int
    wait_ms: int
    run_ms: int
    attempts: int
    error: str | None = None  # the attempt's error type
    parked: bool = False


class Event(Struct, kw_only=True, omit_defaults=True):
    """One thing that happened.

    About a call: `finished` (exactly one per call, refusals too), `retried`, `approval_requested`,
    `connection_requested`, `approved` and `rejected`. Other events, such as `catalog_changed`, have
    `actor` and `detail` only.
    """

    event: str
    at: int = 0  # milliseconds since 1970, on Redis's clock
    call: Call | None = None  # its arguments are not masked yet
    result: Result | None = None  # without `data` and `summary`; for `retried`, the failed attempt's
    preview: str | None = None  # the first PREVIEW_CHARS of the data's JSON, secrets masked
    log: str | None = None  # what the attempt that has just ended printed, secrets masked
    result_bytes: int = 0
    wait_ms: int = 0  # on limits and workers; not on a person
    run_ms: int = 0
    stages: tuple[CallStage, ...] = ()  # on `finished`
    run: RunFacts | None = None  # on `finished`, for an agent's run
    worker: str | None = None
    actor: str | None = None  # the person who acted; on `finished`, the approver
    detail: dict[str, Any] | None = None
    noted: Noted | None = None
    team: str = ""  # of an event that is not about a call


class AttemptLog(Struct):
    """What one attempt printed or logged, with its traceback."""

    attempt: Annotated[int, Meta(description="0 for a call that ended before any attempt.")]
    time: Annotated[str, Meta(description="When it ended.")]
    tool_version: str | None
    error: str | None
    text: str


class CallLog(Struct):
    call_id: str
    tool_name: str
    status: Status
    attempts: list[AttemptLog]


PREVIEW_CHARS = 300
