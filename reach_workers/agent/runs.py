"""The state of an agent's run. Its JSON is the checkpoint, so stored runs depend on these field names."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from reach_workers.calls import Call, CallError, ErrorType, Executed, Result, Status
from reach_workers.results.audit import SensitiveValues

MIN_RESULT_CHARS = 240  # of a result, once its step is summarised
FORMAT = 1  # of a checkpoint, which users store

StopReason = Literal[
    "max_steps",
    "max_tokens",
    "max_cost",
    "max_seconds",
    "max_output_tokens",
    "context_tokens",
    "repetition",
    "budget",
]


class ConversationTurn(Struct, frozen=True):
    """One earlier turn of a conversation."""

    request: str
    answer: str


class AgentCall(Struct, kw_only=True, omit_defaults=True):
    """A tool call that the model decided on, and what came of it."""

    id: str  # the provider's, which pairs the call with its result
    name: str  # as the model wrote it
    arguments: str  # the model's own JSON text
    key: str = ""  # unique within the run, and the same after a resume
    tool: str = ""
    reads: bool = False  # its tool is known to change nothing
    sensitive: tuple[str, ...] | None = None  # its tool's; None until that is known
    call_id: str | None = None
    status: Status = "pending"
    error: ErrorType | None = None
    executed: Executed = "unknown"
    text: str = ""  # what the model is shown
    long: bool = False  # the model may not be shown all of it, now or later
    approval_url: str | None = None
    echo: dict[str, Any] = {}  # as for a step

    @property
    def done(self) -> bool:
        return self.status in ("success", "error")

    @property
    def may_have_written(self) -> bool:
        return not self.reads and (self.executed != "no" or not self.done)

    @property
    def values(self) -> dict[str, Any]:
        """The arguments; none when the model's text is not a JSON object."""
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}

    def record_result(self, result: Result) -> None:
        self.tool, self.call_id = result.tool_name or self.tool, result.call_id or self.call_id
        self.status, self.executed, self.approval_url = result.status, result.executed, result.approval_url
        self.error = result.error.type if result.error else None
        self.text = result.for_model()
        self.long = not result.error and (result.summary is not None or len(self.text) > MIN_RESULT_CHARS)


class RunStep(Struct, kw_only=True, omit_defaults=True):
    """One decision of the model. It is kept or summarised whole, so no call is parted from its result."""

    text: str = ""
    actions: list[AgentCall] = []
    response: str = ""  # pydantic-ai's JSON of the reply, with the reasoning that the provider wants back
    thinking_bytes: int = 0  # of that reasoning
    # Release 0.1.0 saved these instead: Anthropic's blocks, or an OpenAI-compatible server's fields.
    blocks: list[dict[str, Any]] = []
    echo: dict[str, Any] = {}
    correction: str = ""  # why the reply could not be used
    at: float = 0  # seconds since 1970


class Run(Struct, kw_only=True):
    format: int = FORMAT
    id: str
    trace_id: str
    request: str
    user: str | None = None
    traceparent: str | None = None  # the caller's, for a run in its own process
    began: float = field(default_factory=time.time)
    status: Literal["running", "done", "need_approval", "stopped", "error"] = "running"
    answer: str = ""
    approval_url: str | None = None
    stopped_by: StopReason | None = None
    over_budget: CallError | None = None  # with "budget": which one, and when it has room
    error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    seconds: float = 0
    steps: list[RunStep] = []
    history: list[ConversationTurn] = []
    background: list[str] = []  # facts to start from, which the model is shown as data
    begun: bool = False
    handovers: list[dict[str, Any]] = []  # what each finished stage passed on
    stage_start: int = 0  # the first step of the current stage
    verbatim_from: int = 0  # the model is shown earlier steps only as a summary
    verbatim_history_from: int = 0

    def __str__(self) -> str:
        return self.answer

    @property
    def calls(self) -> list[AgentCall]:
        return [action for step in self.steps for action in step.actions]

    @property
    def open_calls(self) -> list[AgentCall]:
        return [action for step in self.steps[-1:] for action in step.actions if not action.done]

    @property
    def exchange(self) -> ConversationTurn:
        """What the conversation keeps. Of a failed run too, or "try again" would repeat its writes."""
        finished = self.status in ("done", "stopped")
        return ConversationTurn(self.request, self.answer if finished else f"(Not finished. {self.progress})")

    @property
    def progress(self) -> str:
        """By name only: this goes into the audit, and arguments may be sensitive."""
        done = _counted(each for each in self.calls if each.status == "success")
        note = f"Calls that succeeded: {done or 'none'}."
        unsure = _counted(each for each in self.calls if each.status != "success" and each.may_have_written)
        return f"{note} Calls that may have an effect all the same: {unsure}." if unsure else note

    def without_sensitive(self, text: str) -> str:
        """For the audit: the text without the sensitive arguments of the run's calls."""
        values = SensitiveValues()
        for each in (each for each in self.calls if each.sensitive):
            # In a call that was refused for its shape, the value may be under any name.
            arguments = each.values or each.arguments
            names = tuple(each.values) if each.error == "ValidationError" else each.sensitive
            values.add(Call(call_id="", tool_name=each.tool, arguments=arguments, sensitive=names or ()))
        return values.hidden_in(text)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def checkpoint(self) -> str:
        """JSON, for `Agent.resume`. It holds the request and the results, unmasked."""
        return msgspec.json.encode(self).decode()


class _Versioned(Struct):
    format: int


def read_checkpoint(checkpoint: str | bytes) -> Run:
    try:
        if msgspec.json.decode(checkpoint, type=_Versioned).format > FORMAT:
            raise ValueError("This checkpoint was saved by a newer Reach Workers. Upgrade this one.")
        return msgspec.json.decode(checkpoint, type=Run)
    except msgspec.DecodeError as error:
        raise ValueError(f"This is not a run's checkpoint: {error}") from None


def _counted(actions: Iterable[AgentCall]) -> str:
    counts = Counter(each.tool or each.name[:200] for each in actions)
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())
