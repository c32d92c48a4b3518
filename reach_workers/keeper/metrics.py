"""Serves /metrics: this keeper's counters, and gauges that are read from the ledger at each scrape."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.keeper.tally import Tally
from reach_workers.ledger import Ledger
from reach_workers.ledger.status import FleetStatus, ToolStatus

_STATUS_SECONDS = 5  # half of Prometheus's default scrape timeout
_DEPTHS = ("awaiting_approval", "waiting", "released", "running")
_BREAKER = ("closed", "open", "half_open")


@asynccontextmanager
async def serve_metrics(ledger: Ledger, tally: Tally, host: str, port: int) -> AsyncIterator[None]:
    registry = CollectorRegistry()
    registry.register(_Fleet(ledger, tally, asyncio.get_running_loop()))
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


class _Fleet(Collector):
    """`collect` runs in the server's threads."""

    def __init__(self, ledger: Ledger, tally: Tally, loop: asyncio.AbstractEventLoop) -> None:
        self._ledger = ledger
        self._tally = tally
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield _gauge("redis_up", "Whether Redis answered this scrape.", "", [(status is not None,)])
        yield from self._tally.metrics(tool.name for tool in (status.tools if status else ()))
        if status:
            yield from _fleet_gauges(status)
            yield from _tool_gauges(status.tools)

    def _status(self) -> FleetStatus | None:
        try:
            return asyncio.run_coroutine_threadsafe(self._ledger.status(), self._loop).result(_STATUS_SECONDS)
        except (Unavailable, TimeoutError):
            return None


def _fleet_gauges(status: FleetStatus) -> Iterator[Metric]:
    yield _gauge("workers", "Live workers.", "", [(len(status.workers),)])
    unconfined = sum(worker.unconfined for worker in status.workers)
    yield _gauge("workers_unconfined", "Live workers that run tool code unconfined.", "", [(unconfined,)])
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
