"""Calls a call's guards, before it runs and after, and does what they decide. A guard that fails refuses."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from reach_workers.background import BackgroundTasks
from reach_workers.calls import CallError, Outcome, Result
from reach_workers.catalog.definitions import Shaping
from reach_workers.catalog.json_text import texts_in
from reach_workers.logs import log_bug
from reach_workers.results.masking import Scrubber
from reach_workers.results.replacing import Replacer
from reach_workers.results.shaping import Shaper, offload_if_large
from reach_workers.results.summary import ELLIPSIS, cut
from reach_workers.worker.attempts import Attempt

_MAX_REASON_CHARS = 500


class Answer(Struct, forbid_unknown_fields=True):
    decision: Literal["allow", "refuse", "approval"]
    reason: str | None = None
    replace: dict[Annotated[str, Meta(min_length=1)], str] | None = None


class Stopped(Exception):
    """A guard has refused, or could not be asked."""

    def __init__(self, error: CallError) -> None:
        self.error = error


class CallGuard(Protocol):
    async def __call__(
        self, guarded: Attempt, name: str, arguments: dict[str, Any], *, after: bool
    ) -> Result: ...


class GuardRunner:
    def __init__(self, call_guard: CallGuard) -> None:
        self._call_guard = call_guard
        self._tasks = BackgroundTasks()

    def before(self, attempt: Attempt, then: Callable[[CallError | None, dict[str, str]], None]) -> None:
        """Gives `then` the refusal, or each guard's reason to ask a person, or at an interruption neither."""

        async def check() -> None:
            try:
                reasons = await self._check_arguments(attempt)
            except Stopped as stopped:
                return then(stopped.error, {})
            return then(None, reasons)

        def stop(_: Attempt) -> None:
            task.cancel()
            then(None, {})

        task, attempt.stop = self._tasks.start(check()), stop

    def after(self, attempt: Attempt, outcome: Outcome, then: Callable[[Outcome], None]) -> None:
        """Gives `then` the outcome that may leave the worker."""

        async def check() -> None:
            try:
                checked = await self._check_result(attempt, outcome)
            except Stopped as stopped:
                ran = "failed" if outcome.error else "ran"
                message = f"{attempt.tool.name} {ran}, but its answer is withheld. {stopped.error.message}"
                error = replace(stopped.error, message=message)
                checked = replace(outcome, data=b"null", summary=None, oversize=False, error=error)
            then(checked)

        attempt.stop = lambda _: None  # its sandbox has moved on
        self._tasks.start(check())

    async def _check_arguments(self, attempt: Attempt) -> dict[str, str]:
        reasons, text = {}, "\n".join(texts_in(attempt.call.arguments))
        for guard in attempt.guards.before:
            answer = await self._ask(attempt, guard, after=False, text=text)
            if answer.replace:
                raise _failed(guard, "Only an `after` guard can replace text.")
            # By the guard's name, since one that words its reason anew each time would ask for ever.
            is_granted = attempt.approved and guard in attempt.call.asked_by
            if answer.decision == "approval" and not is_granted:
                reasons[guard] = _sentence(guard, "asks for approval", answer)
        return reasons

    async def _check_result(self, attempt: Attempt, outcome: Outcome) -> Outcome:
        for guard in attempt.guards.after:
            try:
                result = await offload_if_large(len(outcome.data), msgspec.json.decode, outcome.data)
                words = outcome.error.message if outcome.error else outcome.summary
                text = "\n".join(dict.fromkeys(texts_in([result, words])))
                answer = await self._ask(attempt, guard, after=True, result=result, text=text)
                if answer.decision == "approval":
                    raise _failed(guard, "Only a `before` guard can ask for approval.")
                if answer.replace:
                    outcome = await _replaced(attempt, outcome, Replacer(answer.replace))
            except (ValueError, RecursionError) as error:
                raise _failed(guard, f"The result cannot be checked: {error}.") from None
        return outcome

    async def _ask(self, attempt: Attempt, guard: str, *, after: bool, **given: Any) -> Answer:
        """Raises `Stopped`, unless the guard lets the call go on."""
        arguments = {"tool": attempt.tool.name, "arguments": attempt.call.arguments, **given}
        try:
            result = await self._call_guard(attempt, guard, arguments, after=after)
        except Exception as error:  # noqa: BLE001 - whatever the cause, the attempt must end
            log_bug(f"Calling the guard {guard} failed", hide_text=True, call_id=attempt.call.call_id)
            raise _failed(guard, f"It could not be called ({type(error).__name__}).") from None
        # Nothing that a failed guard says is passed on: it may quote the very text that it was to remove.
        if problem := result.error:
            if problem.type == "OverBudget" and not result.attempts:  # so the words are the ledger's
                raise Stopped(problem)
            cause = f"Its call {result.call_id} ended with {problem.type}."
            raise _failed(guard, cause, problem.retryable)
        try:
            answer = msgspec.convert(result.data, Answer)
        except msgspec.ValidationError:
            shape = 'an object with a `decision` of "allow", "refuse" or "approval"'
            raise _failed(guard, f"It must return {shape}, and may add `reason` and `replace`.") from None
        if answer.decision == "refuse":
            raise Stopped(CallError("Forbidden", _sentence(guard, "refuses", answer), False))
        return answer


async def _replaced(attempt: Attempt, outcome: Outcome, replacer: Replacer) -> Outcome:
    if error := outcome.error:
        return replace(outcome, error=replace(error, message=replacer.text(error.message)))
    data = await offload_if_large(len(outcome.data), replacer.json, outcome.data)
    most = attempt.tool.max_chars
    shaped = await Shaper(Shaping(), most, Scrubber()).shape_json(data, attempt.call.call_id)
    # A summary with a gap may hold half of what was replaced, so the new one takes its place.
    if outcome.summary is not None and ELLIPSIS not in outcome.summary and not shaped.error:
        shaped.summary = cut(replacer.text(outcome.summary), most)
    return shaped


def _sentence(guard: str, verb: str, answer: Answer) -> str:
    reason = cut(" ".join((answer.reason or "").split()), _MAX_REASON_CHARS)
    return f"The guard {guard} {verb}: {reason}" if reason else f"The guard {guard} {verb}."


def _failed(guard: str, cause: str, retryable: bool = False) -> Stopped:
    return Stopped(CallError("Unavailable", f"The guard {guard} failed. {cause}", retryable))
