"""Which tools the model is offered at each step, and which of its calls are refused as harmful repeats."""

from collections.abc import Iterable
from typing import NamedTuple

from reach_workers.agent.host import Host
from reach_workers.agent.runs import AgentCall, Run
from reach_workers.calls import CallError, Result
from reach_workers.catalog.definitions import AGENT_PREFIX, BUILT_IN_PREFIX
from reach_workers.catalog.names import alias
from reach_workers.client.transport import ToolInfo

SEARCH, READ, WAIT = "reach.search_tools", "reach.read_result", "reach.wait_result"
MIN_TOOLS, MAX_TOOLS = 3, 8
_LISTED = 24  # enough to hold the built-in tools and to tell a small catalog from a large one
_QUERY_CHARS = 1000
_KEPT_FROM_SEARCH = 5


class ToolSelection(NamedTuple):
    tools: list[ToolInfo]
    candidates: list[ToolInfo]  # the best for the request, with their scores

    @property
    def ambiguous(self) -> list[ToolInfo]:
        return [tool for tool in self.candidates if tool.ambiguous]


class ToolSelector:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._found: dict[str | None, list[ToolInfo]] = {}

    async def for_step(self, run: Run, stage: str) -> ToolSelection:
        listed = await self._find(None)
        candidates = _without_builtins(await self._find(stage or run.request))
        small = len(_without_builtins(listed)) <= MAX_TOOLS
        routed = (
            _distinct(candidates + _without_builtins(listed)) if small else await self._route(run, candidates)
        )
        wanted = {SEARCH: not small, READ: any(action.long for action in run.calls)}
        return ToolSelection(routed + [tool for tool in listed if wanted.get(tool.name)], candidates)

    async def _route(self, run: Run, candidates: list[ToolInfo]) -> list[ToolInfo]:
        """What the model searched for comes first; then the request shares the rest with its context."""
        queries = [each.values.get("query") for each in run.calls if each.tool == SEARCH and not each.error]
        searched = (
            _without_builtins(await self._find(str(queries[-1])))[:_KEPT_FROM_SEARCH] if queries else []
        )
        # "Yes, the first one" names no tool; the turn before it does.
        context = [step.text for step in run.steps[-1:]] + [each.request for each in run.history[-1:]]
        nearby = [_without_builtins(await self._find(text))[:2] for text in context if text.strip()]
        chosen = _distinct([*searched, *candidates[:4], *(t for each in nearby for t in each), *candidates])
        return _distinct(chosen + _without_builtins(await self._find(None)))[
            : min(MAX_TOOLS, max(MIN_TOOLS, len(chosen)))
        ]

    async def _find(self, query: str | None) -> list[ToolInfo]:
        if query not in self._found:
            self._found[query] = await self._host.tools(
                query and query[:_QUERY_CHARS], MAX_TOOLS if query else _LISTED
            )
        return self._found[query]


def _without_builtins(tools: list[ToolInfo]) -> list[ToolInfo]:
    return [tool for tool in tools if not tool.name.startswith(BUILT_IN_PREFIX)]


def _distinct(tools: Iterable[ToolInfo]) -> list[ToolInfo]:
    return list({tool.name: tool for tool in tools}.values())


MAX_CALLS_PER_STEP = 20
_MAX_FAILURES = 2
_MAX_STUCK_STEPS = 2


def refuse_repeat(run: Run, action: AgentCall, earlier: list[AgentCall], repeatable: bool) -> Result | None:
    """`earlier` are the calls before it in the same reply; `repeatable`, whether its tool is idempotent."""
    if message := _reason_to_refuse(run, action, earlier, repeatable):
        return Result(call_id="", status="error", error=CallError("Conflict", message, False))
    return None


def is_stuck(run: Run) -> bool:
    """The latest steps asked for nothing but calls that the loop had to refuse."""
    latest = run.steps[run.stage_start :][-_MAX_STUCK_STEPS:]
    return len(latest) == _MAX_STUCK_STEPS and all(
        step.actions and all(each.done and not each.call_id for each in step.actions) for step in latest
    )


def _reason_to_refuse(run: Run, action: AgentCall, earlier: list[AgentCall], repeatable: bool) -> str | None:
    if len(earlier) >= MAX_CALLS_PER_STEP:
        return f"Not run: make at most {MAX_CALLS_PER_STEP} calls at a time."
    if any(_is_same(each, action) for each in earlier):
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
    if len(failures) >= _MAX_FAILURES:
        return f"Not run: this very call has failed {len(failures)} times. Try another way, or tell the user."
    return None


def _latest_calls(run: Run) -> list[AgentCall]:
    return next(
        (step.actions for step in reversed(run.steps) if any(each.call_id for each in step.actions)), []
    )


def _is_same(one: AgentCall, other: AgentCall) -> bool:
    return alias(one.name) == alias(other.name) and one.values == other.values


def _failures_since_success(calls: list[AgentCall]) -> list[AgentCall]:
    last = max((index for index, each in enumerate(calls) if not each.error), default=-1)
    return calls[last + 1 :]
