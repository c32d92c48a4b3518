"""Spans from audit events, after OpenTelemetry's conventions for generative AI.

They hold names, times and error types. Arguments, results and error messages are never read here.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from reach_workers.calls import MAX_NAME_CHARS, Call
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.events import CallStage, Event, Noted, RunFacts
from reach_workers.keeper.tally import UNKNOWN_TOOL
from reach_workers.results.audit import mask_text
from reach_workers.traces import Sampler, Trace, span_id

_LOCAL_RUN = re.compile(r"run-([0-9a-f]{32})-.+")  # the req_id of a call by an `Agent`
_REMEMBERED_RUNS = 10_000
_RUN_ERRORS = {"error": "UpstreamError", "stopped": "ToolError"}  # as for a run in the fleet


class Span(NamedTuple):
    trace_id: str
    id: str
    parent: str | None
    name: str
    start: int  # milliseconds since 1970
    end: int
    attributes: dict[str, Any]  # None stands for absent
    error: str | None = None
    is_call: bool = False


class Spans:
    """All of a call's spans come from its `finished` event, so it does not matter which keeper stores it."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._runs: dict[str, RunFacts] = {}  # by the agent's call, which is about to finish

    def of(self, event: Event) -> Iterator[Span]:
        if event.event == "finished" and (call := event.call):
            facts = self._runs.pop(call.call_id, None)
            trace = self._sampler.trace(call.trace_id or call.call_id, call.traceparent)
            if trace.sampled:
                yield from _CallSpans(event, call, trace, facts).all()
        elif event.noted and (facts := event.noted.note.run):
            if event.noted.parent_id:
                self._remember(event.noted.parent_id, facts)
            else:
                yield from self._of_local_run(event.at, event.noted, facts)

    def _remember(self, call_id: str, facts: RunFacts) -> None:
        self._runs[call_id] = facts
        if len(self._runs) > _REMEMBERED_RUNS:
            del self._runs[next(iter(self._runs))]

    def _of_local_run(self, end: int, noted: Noted, facts: RunFacts) -> Iterator[Span]:
        trace = self._sampler.trace(noted.note.trace_id, facts.traceparent)
        if trace.sampled:
            name, start = f"invoke_agent {noted.agent_id}", max(end - facts.elapsed_ms, 0)
            attributes = _agent_attributes(noted.agent_id, facts) | {"reach.trace.id": noted.note.trace_id}
            error = _RUN_ERRORS.get(str(noted.note.detail.get("status")))
            yield Span(trace.id, span_id(facts.id), trace.caller, name, start, end, attributes, error)


class _CallSpans:
    def __init__(self, event: Event, call: Call, trace: Trace, facts: RunFacts | None) -> None:
        self._event, self._call, self._trace, self._facts = event, call, trace, facts
        self._id = span_id(call.call_id)
        self._tool = call.tool_name if call.digest else UNKNOWN_TOOL  # a made-up name could hold anything
        self._is_run = self._tool.startswith(AGENT_PREFIX)
        result = event.result
        error = result.error.type if result and result.error else None
        self._last = CallStage(event.at, event.wait_ms, event.run_ms, result.attempts if result else 0, error)

    def all(self) -> Iterator[Span]:
        stages = [*self._event.stages, self._last]
        before = CallStage(stages[0].at - stages[0].wait_ms - stages[0].run_ms, 0, 0, 0)
        yield self._whole(before.at)
        for stage in stages:
            yield from self._between(before, stage)
            before = stage

    def _whole(self, start: int) -> Span:
        call, last, result = self._call, self._last, self._event.result
        attributes = {
            "reach.call.id": call.call_id,
            "reach.trace.id": call.trace_id,
            "reach.tool": self._tool,
            "reach.caller": call.agent_id,
            "reach.attempts": last.attempts,
            "reach.executed": result and result.executed,
        }
        name = f"call {self._tool}"
        if self._is_run:
            agent = self._tool.removeprefix(AGENT_PREFIX)
            name, attributes = f"invoke_agent {agent}", attributes | _agent_attributes(agent, self._facts)
        parent = _parent_of(call) or self._trace.caller
        return Span(
            self._trace.id, self._id, parent, name, start, last.at, attributes, last.error, not self._is_run
        )

    def _between(self, before: CallStage, stage: CallStage) -> Iterator[Span]:
        """Counted back from the stage's end: the attempt, before it the queue, before that a person."""
        started = stage.at - (stage.run_ms - before.run_ms)
        queued = started - (stage.wait_ms - before.wait_ms)
        ran = stage.attempts > before.attempts
        if before.parked:
            yield self._wait("approval", before.at, queued)
        if ran or started > queued:
            yield self._wait("retry" if before.error else "start", queued, started)
        if ran and not self._is_run:
            yield self._execution(started, stage)

    def _wait(self, purpose: str, start: int, end: int) -> Span:
        own = span_id(self._call.call_id, f"{purpose} {start} {end}")
        attributes = {"reach.tool": self._tool, "reach.wait.for": purpose}
        return Span(self._trace.id, own, self._id, f"wait {purpose}", start, end, attributes)

    def _execution(self, start: int, stage: CallStage) -> Span:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self._tool,
            "gen_ai.tool.type": "extension",
            "gen_ai.agent.name": self._call.agent_id,
            "reach.call.id": self._call.call_id,
            "reach.attempt": stage.attempts,
        }
        own, name = span_id(self._call.call_id, stage.attempts), f"execute_tool {self._tool}"
        return Span(self._trace.id, own, self._id, name, start, stage.at, attributes, stage.error)


def _parent_of(call: Call) -> str | None:
    if call.parent_id:
        return span_id(call.parent_id, call.parent_attempt)
    run = _LOCAL_RUN.fullmatch(call.req_id or "")
    return span_id(run[1]) if run else None


def _agent_attributes(agent: str, facts: RunFacts | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent}
    if facts is None:
        return attributes
    provider, _, model = mask_text(facts.model, MAX_NAME_CHARS).partition(":")
    return attributes | {
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": facts.input_tokens,
        "gen_ai.usage.output_tokens": facts.output_tokens,
    }
