"""Calls that the loop answers itself, because making them could only do harm."""

from reach_workers.agent.offers import READ, WAIT
from reach_workers.agent.runs import Action, Run
from reach_workers.calls import CallError, Result
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.catalog.names import alias

MAX_CALLS_PER_STEP = 20
_MOST_FAILURES = 2
_MOST_STUCK_STEPS = 2


def refusal(run: Run, action: Action, beside: list[Action], repeatable: bool) -> Result | None:
    """`beside` are the calls before it in the same reply; `repeatable`, whether its tool is idempotent."""
    if message := _objection(run, action, beside, repeatable):
        return Result(call_id="", status="error", error=CallError("Conflict", message, False))
    return None


def is_stuck(run: Run) -> bool:
    """The latest steps asked for nothing but calls that the loop had to refuse."""
    latest = run.steps[run.stage_start :][-_MOST_STUCK_STEPS:]
    return len(latest) == _MOST_STUCK_STEPS and all(
        step.actions and all(each.done and not each.call_id for each in step.actions) for step in latest
    )


def _objection(run: Run, action: Action, beside: list[Action], repeatable: bool) -> str | None:
    if len(beside) >= MAX_CALLS_PER_STEP:
        return f"Not run: make at most {MAX_CALLS_PER_STEP} calls at a time."
    if any(_is_same(each, action) for each in beside):
        return "Not run: this reply has the very same call already."
    if not repeatable and any(_is_same(each, action) and not each.error for each in _latest_calls(run)):
        return "Not run: this very call has just succeeded."
    made = [each for each in run.calls if each.call_id]
    # The same agent and user may have other runs, begun by callers with more rights than this one's.
    if alias(action.name) in (alias(READ), alias(WAIT)):
        wanted = action.values.get("call_id")
        if not any(each.call_id == wanted for each in made):
            return "Not run: give the call_id of a call that you made for this request."
    failures = _failures_since_success([each for each in made if _is_same(each, action)])
    if any(each.error == "Rejected" for each in failures):
        return "Not run: a person has rejected this very call. Tell the user."
    if not repeatable and any(each.executed == "unknown" for each in failures):
        return "Not run: this very call may have taken effect already. Check, or tell the user."
    if any(each.tool.startswith(AGENT_PREFIX) and each.executed == "yes" for each in failures):
        return "Not run: that agent has done part of this, and would do it again. Ask only for what is left."
    if len(failures) >= _MOST_FAILURES:
        return f"Not run: this very call has failed {len(failures)} times. Try another way, or tell the user."
    return None


def _latest_calls(run: Run) -> list[Action]:
    return next(
        (step.actions for step in reversed(run.steps) if any(each.call_id for each in step.actions)), []
    )


def _is_same(one: Action, other: Action) -> bool:
    return alias(one.name) == alias(other.name) and one.values == other.values


def _failures_since_success(calls: list[Action]) -> list[Action]:
    last = max((index for index, each in enumerate(calls) if not each.error), default=-1)
    return calls[last + 1 :]
