"""Serves /metrics: counters of the events that this keeper stored, and gauges read from the ledger."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.keeper.rows import UNKNOWN_TOOL, PreparedEntry
from reach_workers.ledger import Ledger
from reach_workers.ledger.budgets import BudgetStatus
from reach_workers.ledger.status import FleetStatus, ToolStatus

_STATUS_SECONDS = 5  # half of Prometheus's default scrape timeout
_DEPTHS = ("awaiting_approval", "waiting", "released", "running")
_BREAKER = ("closed", "open", "half_open")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)  # seconds
_COMMON_ERRORS = ("UpstreamError", "Timeout", "ToolError")  # all error types would be too many series


class EventCounters:
    """Counts only the events that this keeper stored, so the counts of all keepers add up to the fleet's."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._calls = self._counter("calls", "Calls that ended, refusals too.", "tool", "status", "error")
        self._retries = self._counter("retries", "Attempts that failed and were tried again.", "tool")
        self._cost = self._counter("cost", "The declared cost of the calls that ran.", "tool")
        self._approvals = self._counter("approvals", "Approvals asked for and decided.", "tool", "outcome")
        self._stored = self._counter("audit_events", "Events that this keeper stored.")
        self._unreadable = self._counter("audit_unreadable", "Events that were stored undecoded.")
        # Cached, since `labels` costs more than an observation.
        self._duration = cache(self._histogram("call_duration", "Time that calls spent running.").labels)
        self._wait = cache(self._histogram("wait", "Time that calls waited on limits and workers.").labels)

    def add(self, entries: list[PreparedEntry]) -> None:
        ended: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        for entry in entries:
            for name, row in zip(entry.tools, entry.rows, strict=True):
                tool = name or UNKNOWN_TOOL
                if row.event != "finished":
                    self._add_other(tool, row.event)
                    continue
                ended[tool, row.status or "", row.error_type or ""] += 1
                if row.attempts:
                    self._duration(tool).observe((row.run_ms or 0) / 1000)
                if row.attempts or row.wait_ms:  # a refusal never waited, but a call that expired did
                    self._wait(tool).observe((row.wait_ms or 0) / 1000)
                if row.cost:
                    self._cost.labels(tool).inc(row.cost)
        for labels, count in ended.items():
            self._calls.labels(*labels).inc(count)
        self._stored.inc(sum(len(entry.rows) for entry in entries))

    def start_at_zero(self, tools: Iterable[str]) -> None:
        """Prometheus's `rate` misses the first event of a series, unless it has seen the series at 0."""
        for tool in tools:
            self._calls.labels(tool, "success", "")
            for error in _COMMON_ERRORS:
                self._calls.labels(tool, "error", error)
            self._retries.labels(tool)
            self._cost.labels(tool)

    def _add_other(self, tool: str, event: str) -> None:
        if event == "retried":
            self._retries.labels(tool).inc()
        elif event in ("approval_requested", "approved", "rejected"):
            self._approvals.labels(tool, event.removeprefix("approval_")).inc()
        elif event == "unreadable":
            self._unreadable.inc()

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"reach_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"reach_{name}_seconds", text, ["tool"], registry=self.registry, buckets=_BUCKETS)


@asynccontextmanager
async def serve_metrics(ledger: Ledger, counters: EventCounters, host: str, port: int) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_FleetCollector(ledger, counters, asyncio.get_running_loop()))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(
            f"Cannot serve metrics on {host}:{port}: {error.strerror}. Choose another with --metrics-port."
        ) from error
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _FleetCollector(Collector):
    """Asks the ledger for its status at each scrape. `collect` runs in the HTTP server's threads."""

    def __init__(self, ledger: Ledger, counters: EventCounters, loop: asyncio.AbstractEventLoop) -> None:
        self._ledger = ledger
        self._counters = counters
        self._loop = loop
        self._teams: dict[str, str] = {}  # by tool; kept while Redis is away, and after a tool has gone

    def collect(self) -> Iterator[Metric]:
        """Each series of a team's tool gets the label `team`."""
        status = self._status()
        self._teams |= {tool.name: tool.team for tool in (status.tools if status else ())}
        for metric in self._metrics(status):
            for sample in metric.samples:
                if team := self._teams.get(sample.labels.get("tool", "")):
                    sample.labels["team"] = team
            yield metric

    def _metrics(self, status: FleetStatus | None) -> Iterator[Metric]:
        yield _gauge("redis_up", "Whether Redis answered this scrape.", "", [(status is not None,)])
        self._counters.start_at_zero(tool.name for tool in (status.tools if status else ()))
        yield from self._counters.registry.collect()
        if status:
            yield from _fleet_gauges(status)
            yield from _tool_gauges(status.tools)
            yield from _budget_gauges(status.budgets)

    def _status(self) -> FleetStatus | None:
        try:
            return asyncio.run_coroutine_threadsafe(self._ledger.status(), self._loop).result(_STATUS_SECONDS)
        except (Unavailable, TimeoutError):
            return None


def _fleet_gauges(status: FleetStatus) -> Iterator[Metric]:
    yield _gauge("workers", "Live workers.", "", [(len(status.workers),)])
    unconfined = sum(worker.unconfined for worker in status.workers)
    yield _gauge("workers_unconfined", "Live workers that run tool code unconfined.", "", [(unconfined,)])
    yield _gauge("redis_replicas", "Replicas that are in touch with Redis.", "", [(status.replicas,)])
    yield _gauge("redis_unprotected", "1 while Redis has no replica left.", "", [(status.unprotected,)])
    yield _gauge("redis_emptied", "1 for an hour after Redis lost its data.", "", [(status.emptied,)])
    fullest = status.memory[0].share_used if status.memory else 0
    yield _gauge(
        "memory_share_used", "The most that any agent uses of its share of memory.", "", [(fullest,)]
    )
    yield _gauge("audit_backlog", "Stream entries that are not stored yet.", "", [(status.audit_backlog,)])
    yield _gauge("audit_lag_seconds", "Age of the oldest unstored event.", "", [(status.audit_lag_seconds,)])


def _tool_gauges(tools: list[ToolStatus]) -> Iterator[Metric]:
    depths = ((tool.name, state, getattr(tool, state)) for tool in tools for state in _DEPTHS)
    yield _gauge("queue_depth", "Calls that have not ended.", "tool state", depths)
    bindings = ((tool.name, *_owner_and_limit(tool.binding), 1) for tool in tools if tool.binding)
    yield _gauge("limit_binding", "1 for the limit that a tool's calls wait on.", "tool of limit", bindings)
    breakers = ((tool.name, state, tool.breaker == state) for tool in tools for state in _BREAKER)
    yield _gauge("breaker_state", "1 for the circuit breaker's current state.", "tool state", breakers)
    yield _gauge(
        "tool_workers", "Live workers that run a tool.", "tool", ((t.name, t.workers) for t in tools)
    )
    yield _gauge("tool_paused", "1 while a tool is paused.", "tool", ((t.name, t.paused) for t in tools))


def _budget_gauges(budgets: list[BudgetStatus]) -> Iterator[Metric]:
    used = _gauge("budget_used", "What is used of a budget; of one for each user, the most.", "", ())
    most = _gauge("budget_max", "The most that a budget allows in one period.", "", ())
    for status in budgets:
        budget = status.budget
        labels = {"agent": status.agent, "budget": f"{budget.subject} per {budget.per}"}
        labels |= {"each": budget.each, "then": budget.then} | ({"team": status.team} if status.team else {})
        used.add_sample(used.name, labels, float(status.used))
        most.add_sample(most.name, labels, float(budget.max))
    yield from (used, most)


def _owner_and_limit(binding: str) -> tuple[str, str]:
    """The name in the middle of "agent support-bot rate_limit" is left out, to keep the labels few."""
    words = binding.split()
    return words[0], words[-1]


def _gauge(name: str, text: str, labels: str, samples: Iterable[Sequence[str | float]]) -> Metric:
    """Each sample is its label values and then its number."""
    family = GaugeMetricFamily(f"reach_{name}", text, labels=labels.split())
    for *values, number in samples:
        family.add_metric([str(value) for value in values], float(number))
    return family
