"""What the fleet is doing now."""

from fnmatch import fnmatchcase
from typing import Any, Literal

import msgspec
from msgspec import Struct

from reach_workers.catalog.definitions import Catalog, Limits, Tool
from reach_workers.ledger.connection import RedisConnection
from reach_workers.ledger.encoding import read_limits

LATE_SECONDS = 10  # for events to wait for a keeper

BreakerState = Literal["closed", "open", "half_open"]


class WorkerStatus(Struct, kw_only=True):
    id: str
    name: str  # its Celery node name
    pid: int
    tools: list[str]  # globs; none means all
    exclude: list[str]
    confinement: list[str]
    unconfined: bool = False  # it runs tool code that its kernel cannot confine
    problems: list[str] = []  # why its registry, or a part of it, is not loaded
    running: int = 0

    def warnings(self) -> list[str]:
        risk = "runs tool code unconfined (REACH_UNCONFINED=1), so any tool can read all of its secrets."
        notes = [f"{self.name} {risk}"] if self.unconfined else []
        return notes + [f"{self.name}: {problem}" for problem in self.problems]

    def serves(self, tool: str) -> bool:
        wanted = not self.tools or any(fnmatchcase(tool, glob) for glob in self.tools)
        # Any worker answers the built-in tools, or a fleet of `--tools` workers would have none that does.
        wanted = wanted or tool.startswith("reach.")
        return wanted and not any(fnmatchcase(tool, glob) for glob in self.exclude)


class ToolStatus(Struct, kw_only=True):
    name: str
    awaiting_approval: int
    waiting: int  # on a limit, or for a retry
    released: int  # on a worker
    running: int
    binding: str | None  # the limit that calls wait on: "<tool|upstream|agent> <name> <limit>"
    breaker: BreakerState
    paused: bool
    limits: Limits  # in force
    override: Limits | None  # the part of them that an operator set
    workers: int

    @property
    def in_flight(self) -> int:
        return self.awaiting_approval + self.waiting + self.released + self.running

    def stoppages(self) -> list[str]:
        notes = {
            "paused": self.paused,
            f"breaker {self.breaker.replace('_', ' ')}": self.breaker != "closed",
            "no worker serves it": not self.workers,
        }
        return [note for note, applies in notes.items() if applies]

    def waits(self) -> list[str]:
        notes = {
            f"waits on {self.binding or 'a retry or a limit'}": self.waiting and not self.paused,
            "waits on workers": self.released and self.workers,
            "waits on a person": self.awaiting_approval,
        }
        return [note for note, applies in notes.items() if applies]


class FleetStatus(Struct, kw_only=True):
    catalog_version: str | None
    tools: list[ToolStatus]
    workers: list[WorkerStatus]
    catalog_changes: list[dict[str, Any]]  # the latest first: source, at, added, changed, removed
    audit_backlog: int  # stream entries that no keeper has stored; each holds one or more events
    audit_lag_seconds: float  # the age of the oldest

    def warnings(self) -> list[str]:
        notes = [] if self.workers else ["No worker is running. Start one with `reach worker`."]
        if self.audit_lag_seconds >= LATE_SECONDS:
            late = f"The figures and the audit are {self.audit_lag_seconds:,.0f} s behind."
            notes.append(f"{late} Is `reach keeper` running, and its database up?")
        return notes + [note for worker in self.workers for note in worker.warnings()]


async def read_status(redis: RedisConnection, catalog: Catalog | None) -> FleetStatus:
    seconds, micros = await redis.execute("TIME")
    now = int(seconds) * 1000 + int(micros) // 1000
    workers = await read_workers(redis, now)
    oldest = await redis.execute("XRANGE", "reach:events", "-", "+", "COUNT", 1)
    return FleetStatus(
        catalog_version=catalog.version if catalog else None,
        tools=await _read_tools(redis, catalog, workers, now) if catalog else [],
        workers=workers,
        catalog_changes=[
            msgspec.json.decode(each) for each in await redis.execute("LRANGE", "reach:changes", 0, -1)
        ],
        audit_backlog=await redis.execute("XLEN", "reach:events"),
        audit_lag_seconds=max(0, now - int(oldest[0][0].partition(b"-")[0])) / 1000 if oldest else 0,
    )


async def read_workers(redis: RedisConnection, now: int) -> list[WorkerStatus]:
    workers = []
    for worker_id in await redis.execute("ZRANGE", "reach:workers", now, "+inf", "BYSCORE"):
        if description := await redis.execute("HGET", b"reach:worker:" + worker_id, "description"):
            workers.append(msgspec.json.decode(description, type=WorkerStatus))
            workers[-1].running = await redis.execute("SCARD", b"reach:running:" + worker_id)
    return sorted(workers, key=lambda worker: worker.name)


async def _read_tools(
    redis: RedisConnection, catalog: Catalog, workers: list[WorkerStatus], now: int
) -> list[ToolStatus]:
    names = [f"tool:{name}" for name in catalog.tools] + [f"upstream:{name}" for name in catalog.upstreams]
    states = await redis.execute("MGET", *(f"reach:gate:{name}" for name in names)) if names else []
    gates = {name: msgspec.msgpack.decode(state) for name, state in zip(names, states, strict=True) if state}
    flat = await redis.execute("HGETALL", "reach:overrides")
    overrides = {
        key.decode(): msgspec.json.decode(value) for key, value in zip(flat[::2], flat[1::2], strict=True)
    }
    return [
        _tool_status(tool, gates, overrides.get(f"tool:{name}", {}), workers, now)
        for name, tool in sorted(catalog.tools.items())
    ]


def _tool_status(
    tool: Tool, gates: dict[str, Any], override: dict[str, Any], workers: list[WorkerStatus], now: int
) -> ToolStatus:
    gate = gates.get(f"tool:{tool.name}", {})
    shares_breaker = tool.upstream and not tool.circuit_breaker
    open_until = (gates.get(f"upstream:{tool.upstream}", {}) if shares_breaker else gate).get("open_until")
    changed = read_limits(override)
    return ToolStatus(
        name=tool.name,
        awaiting_approval=gate.get("awaiting", 0),
        waiting=gate.get("waiting", 0),
        released=gate.get("claims", 0),
        running=gate.get("running", 0),
        binding=gate.get("binding") if gate.get("waiting") else None,
        breaker="closed" if not open_until else "open" if open_until > now else "half_open",
        paused=override.get("paused", False),
        limits=Limits(
            concurrency=override.get("concurrency", tool.limits.concurrency),
            rate_limit=changed.rate_limit or tool.limits.rate_limit,
            user_rate_limit=changed.user_rate_limit or tool.limits.user_rate_limit,
        ),
        override=changed if changed != Limits() else None,
        workers=sum(worker.serves(tool.name) for worker in workers),
    )
