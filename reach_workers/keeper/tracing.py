"""Turns audit events into spans, after OpenTelemetry's conventions for generative AI, and exports them.

Spans hold names, times and error types. Arguments, results and error messages are never read here.
"""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from typing import Any, NamedTuple

from reach_workers.calls import MAX_NAME_CHARS, Call
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.errors import ConfigError, Unavailable, install_command
from reach_workers.events import CallStage, Event, Noted, RunFacts
from reach_workers.keeper.rows import UNKNOWN_TOOL, decode_entry
from reach_workers.logs import log, log_bug, warn
from reach_workers.results.audit import mask_text
from reach_workers.settings import Settings
from reach_workers.traces import Sampler, TraceContext, otlp_endpoint, span_id

_LOCAL_RUN = re.compile(r"run-([0-9a-f]{32})-.+")  # the req_id of a call by an `Agent`
_RUN_ERRORS = {"error": "UpstreamError", "stopped": "ToolError"}  # as for a run in the fleet

BACKLOG_BYTES = 32 << 20
_SPANS_PER_REQUEST = 512
_CLOSING_SECONDS = 3


class SpanData(NamedTuple):
    trace_id: str
    id: str
    parent: str | None
    name: str
    start: int  # milliseconds since 1970
    end: int
    attributes: dict[str, Any]  # None stands for absent
    error: str | None = None
    is_call: bool = False


class SpanBuilder:
    """All of a call's spans come from its `finished` event, so it does not matter which keeper stores it."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def of(self, event: Event) -> Iterator[SpanData]:
        if event.event == "finished" and (call := event.call):
            trace = self._sampler.trace(call.trace_id or call.call_id, call.traceparent)
            if trace.sampled:
                yield from _CallSpans(event, call, trace).all()
        elif event.noted and not event.noted.parent_id and (facts := event.noted.note.run):
            yield from self._of_local_run(event.at, event.noted, facts)

    def _of_local_run(self, end: int, noted: Noted, facts: RunFacts) -> Iterator[SpanData]:
        trace = self._sampler.trace(noted.note.trace_id, facts.traceparent)
        if trace.sampled:
            name, start = f"invoke_agent {noted.agent_id}", max(end - facts.elapsed_ms, 0)
            attributes = _agent_attributes(noted.agent_id, facts) | {"reach.trace.id": noted.note.trace_id}
            error = _RUN_ERRORS.get(str(noted.note.detail.get("status")))
            yield SpanData(trace.id, span_id(facts.id), trace.caller, name, start, end, attributes, error)


class _CallSpans:
    def __init__(self, event: Event, call: Call, trace: TraceContext) -> None:
        self._event, self._call, self._trace = event, call, trace
        self._id = span_id(call.call_id)
        self._tool = call.tool_name if call.digest else UNKNOWN_TOOL  # a made-up name could hold anything
        self._is_run = self._tool.startswith(AGENT_PREFIX)
        result = event.result
        error = result.error.type if result and result.error else None
        self._last = CallStage(event.at, event.wait_ms, event.run_ms, result.attempts if result else 0, error)

    def all(self) -> Iterator[SpanData]:
        stages = [*self._event.stages, self._last]
        before = CallStage(stages[0].at - stages[0].wait_ms - stages[0].run_ms, 0, 0, 0)
        yield self._whole(before.at)
        for stage in stages:
            yield from self._between(before, stage)
            before = stage

    def _whole(self, start: int) -> SpanData:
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
            name, attributes = f"invoke_agent {agent}", attributes | _agent_attributes(agent, self._event.run)
        parent = _parent_of(call) or self._trace.caller
        return SpanData(
            self._trace.id, self._id, parent, name, start, last.at, attributes, last.error, not self._is_run
        )

    def _between(self, before: CallStage, stage: CallStage) -> Iterator[SpanData]:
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

    def _wait(self, purpose: str, start: int, end: int) -> SpanData:
        own = span_id(self._call.call_id, f"{purpose} {start} {end}")
        attributes = {"reach.tool": self._tool, "reach.wait.for": purpose}
        return SpanData(self._trace.id, own, self._id, f"wait {purpose}", start, end, attributes)

    def _execution(self, start: int, stage: CallStage) -> SpanData:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self._tool,
            "gen_ai.tool.type": "extension",
            "gen_ai.agent.name": self._call.agent_id,
            "reach.call.id": self._call.call_id,
            "reach.attempt": stage.attempts,
        }
        own, name = span_id(self._call.call_id, stage.attempts), f"execute_tool {self._tool}"
        return SpanData(self._trace.id, own, self._id, name, start, stage.at, attributes, stage.error)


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


class SpanExporter:
    """Sends spans from a thread of its own, so that the audit never waits for the collector."""

    def __init__(self, spans: SpanBuilder, send: Callable[[list[SpanData]], None]) -> None:
        self._spans, self._send = spans, send
        self._waiting: SimpleQueue[bytes | None] = SimpleQueue()
        self._offered = self._taken = 0  # bytes; each is written by one thread only
        self._open, self._losing = True, False
        self._thread = threading.Thread(target=self._export, name="tracing", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, settings: Settings) -> "SpanExporter | None":
        """A platform may set OTEL_* for all its processes, so a bad setting must not stop the audit."""
        if not (endpoint := otlp_endpoint(settings.env)):
            return None
        try:
            return cls(SpanBuilder(Sampler(settings.env)), _sender(endpoint, settings))
        except ConfigError as error:
            warn("tracing_off", f"No spans are exported. {error}")
            return None

    def add(self, payloads: Iterable[bytes]) -> None:
        """Takes stream entries, and returns at once."""
        for payload in payloads:
            if self._offered - self._taken > BACKLOG_BYTES:
                self._report_loss("They come faster than the collector takes them.")
                return
            self._offered += len(payload)
            self._waiting.put(payload)

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _export(self) -> None:
        while self._open:
            try:
                spans = self._backlog()
                while batch := list(islice(spans, _SPANS_PER_REQUEST)):
                    self._deliver(batch)
            except Exception:  # noqa: BLE001 - whatever is wrong with one event, later ones must be exported
                log_bug("An event could not be turned into spans.", hide_text=True)

    def _backlog(self) -> Iterator[SpanData]:
        """Waits for an entry, and ends when no other is waiting."""
        while (payload := self._waiting.get()) is not None:
            self._taken += len(payload)
            for event in decode_entry(payload):
                yield from self._spans.of(event) if isinstance(event, Event) else ()
            if self._waiting.empty():
                return
        self._open = False

    def _deliver(self, batch: list[SpanData]) -> None:
        try:
            self._send(batch)
        except Unavailable as error:
            return self._report_loss(str(error))
        if self._losing and self._waiting.empty():
            self._losing = False
            log("tracing_resumed", "Spans reach the collector again.")
        return None

    def _report_loss(self, why: str) -> None:
        if not self._losing:
            warn("spans_dropped", f"Spans are being dropped; the audit is not affected. {why}")
        self._losing = True


def _sender(endpoint: str, settings: Settings) -> Callable[[list[SpanData]], None]:
    env = settings.env
    protocol = env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    if protocol.strip() not in ("", "http/protobuf"):
        raise ConfigError("Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, with the collector's HTTP port.")
    if not endpoint.lower().startswith(("http://", "https://")):
        raise ConfigError("The OTLP endpoint must be an http:// or https:// URL.")
    try:
        from reach_workers.keeper.otlp import OtlpSender

        return OtlpSender(endpoint, env).send
    except ImportError:
        raise ConfigError(f"Tracing needs its libraries: {install_command('otel')}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"The exporter refuses its OTEL_* settings ({type(error).__name__}).") from None
