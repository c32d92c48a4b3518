"""One attempt at a call, from the ledger's start to the report of its outcome."""

import itertools
import random
import time
from asyncio import TimerHandle
from collections.abc import Callable
from typing import Protocol

import msgspec

from reach_workers.admission import Admission
from reach_workers.admission.guards import Guards
from reach_workers.admission.policy import approver_of
from reach_workers.admission.targets import Targets
from reach_workers.calls import Approval, Call, CallError, Charge, Executed, Outcome, Progress, Result
from reach_workers.catalog.connections import AccountProvider
from reach_workers.catalog.definitions import Tool
from reach_workers.file_store import FileStore
from reach_workers.ledger.encoding import AttemptReport, ConnectRequest, fingerprint, report, verdict

_LONGEST_BACKOFF = 30
_read_call = msgspec.json.Decoder(Call).decode
_json = msgspec.json.Encoder().encode
_numbers = itertools.count()


class Attempt:
    tool: Tool  # once admitted
    arguments: bytes
    guards = Guards()
    targets: Targets | None = None  # some tool has `targets`, so it matters which results are trusted
    traceparent: str | None = None  # set if the call is traced
    log: str | None = None  # what it has printed, once it has ended; see `output.py`
    # For an upstream whose `auth` is per user; see `connections.py`.
    provider: AccountProvider | None = None
    token: str | None = None
    connect: ConnectRequest | None = None  # it has ended for want of a token

    def __init__(self, request: bytes, fence: int, number: int, approved: bool, start_by: float) -> None:
        self.id = next(_numbers)
        self.call = _read_call(request)
        self.request = request
        self.fence = fence
        self.number = number
        self.approved = approved
        self.start_by = start_by
        self.began = time.monotonic()
        self.timer: TimerHandle | None = None
        self.interruption: Outcome | None = None  # why it is being stopped
        # Set by whatever runs the attempt. The outcome is reported once the work has really stopped.
        self.stop: Callable[[Attempt], None] = lambda _: None
        self.shown: str | None = None  # the request for the audit, where it differs from the ledger's

    def interrupt(self, outcome: Outcome) -> None:
        if not self.interruption:
            self.interruption = outcome
            self.stop(self)

    def admit(self, admission: Admission) -> AttemptReport | None:
        """Repeats admission from the worker's own files. A report means that the call must not run."""
        call = self.call
        asked, team, charged = (call.digest, call.approval), call.team, call.charges
        decision = admission.admit(call)
        if call.reasons:  # policy did not ask for this approval, so admission has dropped it
            call.approval = call.approval or asked[1]
        self.arguments = _json(call.arguments)
        request = _with_arguments(call, self.arguments) if call.arguments else _json(call)
        if request != self.request:
            self.shown = request.decode()
        if isinstance(decision, CallError):
            return self.refusal(decision)
        if call.team != team:
            message = "The tool has passed to another team since the call was made. Make the call again."
            return self.refusal(CallError("Conflict", message, False))
        if self.approved and (not decision.is_version(asked[0]) or call.approval not in (None, asked[1])):
            message = "The tool's definition changed after the call was approved. Make the call again."
            return self.refusal(CallError("Conflict", message, False))
        if call.charges != charged and (uncharged := self._uncharged(charged)):
            return uncharged
        if call.approval and not self.approved:
            return self.ask(call.approval)
        if admission.targets and (unchecked := self._unchecked(admission.targets, decision)):
            return unchecked
        self.tool, self.targets = decision, admission.targets
        if admission.has_guards:
            self.guards = admission.guards(call, decision)
        return None

    def _unchecked(self, targets: Targets, tool: Tool) -> AttemptReport | None:
        """Nobody knows what the caller had seen, so a person must judge its targets."""
        call = self.call
        if tool.targets is None or call.targets_checked or self.approved:
            return None
        if not ((found := targets.provenance(call, tool)) and found.may_hold):
            return None
        reason = (
            "Its targets were not checked: it comes from an older release, or from before the tool had any."
        )
        if call.via or call.under_tool:
            return self.refusal(CallError("Forbidden", reason, False))
        return self.ask(approver_of(tool), reason)

    def _uncharged(self, charged: tuple[Charge, ...]) -> AttemptReport | None:
        """A call from an older release, or from before a budget was added, goes back to be charged."""
        known = {each.sum for each in charged}
        if not (missing := tuple(each for each in self.call.charges if each.sum not in known)):
            return None
        request = _json(msgspec.structs.replace(_read_call(self.request), charges=charged + missing)).decode()
        return AttemptReport(self.call.call_id, self.fence, "not_begun", request=request, charges=missing)

    def ask(self, approver: Approval, *reasons: str) -> AttemptReport:
        """The call must wait for a person, who is shown the reasons. Once approved, it begins anew."""
        call = msgspec.structs.replace(self.call, approval=self.call.approval or approver)
        entry = AttemptReport(call.call_id, self.fence, "ask", reasons=(*call.reasons, *reasons) or None)
        entry.request, entry.print, entry.digest = _json(call).decode(), fingerprint(call), call.digest
        return entry

    def hide_arguments(self, scrubbed: bytes) -> None:
        """A caller passed one of the tool's own secrets, which must not reach the audit."""
        self.shown = _with_arguments(self.call, scrubbed).decode()

    def refusal(self, error: CallError) -> AttemptReport:
        return AttemptReport(self.call.call_id, self.fence, verdict=verdict(error), shown=self.shown)

    def unbegun(self) -> AttemptReport:
        if self.connect:
            return self._ask_to_connect(None)
        entry = AttemptReport(self.call.call_id, self.fence, "not_begun", shown=self.shown)
        # Or a slow guard would make the call miss its turn every time.
        if self.call.guarded:
            entry.request = _json(msgspec.structs.replace(_read_call(self.request), guarded=True)).decode()
        return entry

    def _ask_to_connect(self, executed: Executed | None) -> AttemptReport:
        entry = AttemptReport(self.call.call_id, self.fence, "connect", executed=executed, shown=self.shown)
        entry.connect, entry.print = self.connect, fingerprint(self.call)
        entry.log = self.log and _json(self.log).decode()
        return entry

    def conclude(self, outcome: Outcome) -> AttemptReport:
        """Decides, for every connector, what is safe to retry: an idempotent call, or one that did not run.

        That settles both the worker's own retries and the `retryable` that the caller is told.
        """
        if outcome.paused and self.tool.agent:
            return AttemptReport(
                self.call.call_id, self.fence, "suspend", executed="yes", upstream_ok=True, shown=self.shown
            )
        if self.connect:
            if outcome.error:
                self.connect.problem = outcome.error.message  # as any guards have left it
            return self._ask_to_connect(outcome.executed)
        safe = self.tool.idempotent or outcome.executed == "no"
        if error := outcome.error:
            retryable = safe and (outcome.transient or error.retryable)
            outcome.error = msgspec.structs.replace(error, retryable=retryable)
        entry = report(self.call.call_id, self.fence, outcome)
        entry.shown, entry.log = self.shown, self.log and _json(self.log).decode()
        if self.targets and not outcome.error:
            entry.trusted, entry.vouched = self.targets.vouched_by(self.call, self.tool, outcome.data)
        if self.call.guard and entry.preview:
            entry.preview = '""'  # a guard's answer quotes the text that it removes
        if self.provider and outcome.upstream_ok is not False:
            entry.hold = None  # the quota was one user's
        policy = self.tool.retry_policy
        resumes = safe or self.tool.agent  # a run goes on from its checkpoint
        if outcome.error and outcome.transient and resumes and self.number <= policy.max_retries:
            backoff = min(policy.backoff_seconds * 2 ** min(self.number - 1, 20), _LONGEST_BACKOFF)
            entry.kind = "retry"
            entry.backoff = round(1000 * max(backoff * random.uniform(0.5, 1.5), outcome.hold_seconds))
        return entry


def _with_arguments(call: Call, arguments: bytes) -> bytes:
    """The call's JSON, around arguments that are JSON already."""
    return _json(msgspec.structs.replace(call, arguments=msgspec.Raw(arguments)))


class Listener(Protocol):
    """What the things that run attempts tell the worker."""

    files: FileStore

    def finished(self, attempt: Attempt, outcome: Outcome) -> None: ...

    def declined(self, attempt: Attempt, error: CallError | None = None) -> None:
        """The attempt never began. Without an error, the call goes back to its queue."""

    def progressed(self, attempt: Attempt, progress: Progress) -> None: ...

    async def call_child(self, parent: Attempt, tool: str, arguments: bytes) -> Result: ...

    async def answer_host_request(self, attempt: Attempt, request: bytes) -> bytes: ...

    def room_changed(self) -> None: ...


def timed_out(tool: Tool) -> Outcome:
    advice = "" if tool.idempotent else " It may have taken effect: check before you repeat it."
    error = CallError("Timeout", f"{tool.name} was stopped after {tool.timeout_seconds:g} s.{advice}", True)
    return Outcome(
        error=error, executed="unknown", transient=tool.retry_policy.retry_on_timeout, upstream_ok=False
    )


def cancelled() -> Outcome:
    error = CallError("Cancelled", "The call was cancelled while it ran; it may have taken effect.", False)
    return Outcome(error=error, executed="unknown")


def lost(cause: str) -> Outcome:
    error = CallError("WorkerLost", f"{cause} while the call ran; it may have taken effect.", False)
    return Outcome(error=error, executed="unknown", transient=True)
