"""What the fleet is doing now."""

from fnmatch import fnmatchcase
from typing import Any, Literal

import msgspec
from msgspec import Struct

from reach_workers.catalog.definitions import Catalog, Limits, Rate, Tool
from reach_workers.ledger.budgets import BudgetLedger, BudgetStatus
from reach_workers.ledger.connection import RedisConnection, run_script
from reach_workers.ledger.encoding import read_limits
from reach_workers.ledger.replicas import HAD_REPLICA, read_replication

LATE_SECONDS = 10  # for events to wait for a keeper
AWAITING_KEEPER = (
    "Redis is new or was emptied. No call starts until `reach keeper` has restored any pauses and budgets."
)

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
    draining: bool = False  # it takes no more calls, and exits once the running ones have ended
    running: int = 0
    team: str = ""
    built_ins: bool = True  # whether it runs the built-in tools
    files: tuple[str, str] | None = None  # see `FileStore.announcement`

    def warnings(self) -> list[str]:
        risk = "runs tool code unconfined (REACH_UNCONFINED=1), so any tool can read all of its secrets."
        notes = [f"{self.name} {risk}"] if self.unconfined else []
        if "files" in self.confinement and "hosts" not in self.confinement:
            notes.append(f"{self.name} cannot keep tool code to the hosts that it declares.")
        return notes + [f"{self.name}: {problem}" for problem in self.problems]

    def runs(self, tool: Tool) -> bool:
        return (self.built_ins if tool.built_in else tool.team == self.team) and self.serves(tool.name)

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
    breaker_of: str | None  # the upstream, if the tool shares its breaker
    opened_by: str | None  # the tool whose error opened the breaker
    paused: bool
    limits: Limits  # in force
    override: Limits | None  # the part of them that an operator set
    workers: int
    team: str = ""

    @property
    def in_flight(self) -> int:
        return self.awaiting_approval + self.waiting + self.released + self.running

    @property
    def held(self) -> bool:
        """Whether its calls are refused because of another tool's errors."""
        return self.breaker == "open" and self.breaker_of is not None and self.opened_by != self.name

    def stoppages(self) -> list[str]:
        culprit = self.opened_by or "one of its tools"
        notes = {
            "paused": self.paused,
            "breaker open": self.breaker == "open" and not self.held,
            f"held by the breaker of upstream {self.breaker_of}, because {culprit} fails": self.held,
            "no worker serves it": not self.workers,
        }
        return [note for note, applies in notes.items() if applies]

    def waits(self) -> list[str]:
        notes = {
            f"waits on {self.binding or 'a retry or a limit'}": self.waiting and not self.paused,
            "waits on workers": self.released and self.workers,
            "waits on a person": self.awaiting_approval,
            "breaker half open: the next call tests it": self.breaker == "half_open",
        }
        return [note for note, applies in notes.items() if applies]


class MemoryHolder(Struct):
    """An agent whose calls wait, for a person or a limit."""

    agent: str
    bytes: int
    share_used: float  # at 1, its calls that would have to wait are refused


class FleetStatus(Struct, kw_only=True):
    catalog_version: str | None
    tools: list[ToolStatus]
    workers: list[WorkerStatus]
    catalog_changes: list[dict[str, Any]]  # the latest first: source, at, added, changed, removed
    audit_backlog: int  # stream entries that no keeper has stored; each holds one or more events
    audit_lag_seconds: float  # the age of the oldest
    replicas: int = 0  # of Redis, and in touch with it
    unprotected: bool = False  # it should have one, and has none
    emptied: bool = False  # Redis lost its data, less than an hour ago
    restoring: bool = False  # and no call starts until a keeper has restored the overrides
    memory: list[MemoryHolder] = []  # the largest first
    budgets: list[BudgetStatus] = []

    def redis_warnings(self) -> list[str]:
        notes = []
        if self.unprotected:
            notes.append("Redis is unprotected: it has no replica left, so a failover could lose calls.")
        if self.restoring:
            notes.append(AWAITING_KEEPER)
        elif self.emptied:
            notes.append("Redis was emptied in the last hour. See `reach audit list --event redis_emptied`.")
        for holder in (each for each in self.memory if each.share_used >= 0.9):
            notes.append(
                f"The waiting calls of {holder.agent} fill its share of memory, so more are refused."
            )
        return notes

    def warnings(self) -> list[str]:
        notes = [] if self.workers else ["No worker is running. Start one with `reach worker`."]
        notes += lag_warnings(self.audit_lag_seconds)
        return notes + self.redis_warnings() + [note for worker in self.workers for note in worker.warnings()]


def lag_warnings(seconds: float) -> list[str]:
    late = f"The figures and the audit are {seconds:,.0f} s behind."
    return [f"{late} Is `reach keeper` running, and its database up?"] if seconds >= LATE_SECONDS else []


async def read_audit_lag(redis: RedisConnection) -> float:
    """The age, in seconds, of the oldest event that no keeper has stored."""
    seconds, micros = await redis.execute("TIME")
    oldest = await redis.execute("XRANGE", "reach:events", "-", "+", "COUNT", 1)
    now = int(seconds) * 1000 + int(micros) // 1000
    return max(0, now - int(oldest[0][0].partition(b"-")[0])) / 1000 if oldest else 0


async def read_status(redis: RedisConnection, catalog: Catalog | None) -> FleetStatus:
    seconds, micros = await redis.execute("TIME")
    now = int(seconds) * 1000 + int(micros) // 1000
    workers = await read_workers(redis, now)
    replicas = len(read_replication(await redis.execute("INFO", "replication")).replicas)
    needs_replica = redis.through_sentinels or bool(await redis.execute("EXISTS", HAD_REPLICA))
    restoring = bool(await redis.execute("HEXISTS", "reach:overrides", "*"))
    return FleetStatus(
        catalog_version=catalog.version if catalog else None,
        tools=await _read_tools(redis, catalog, workers, now) if catalog else [],
        workers=workers,
        catalog_changes=[
            msgspec.json.decode(each) for each in await redis.execute("LRANGE", "reach:changes", 0, -1)
        ],
        audit_backlog=await redis.execute("XLEN", "reach:events"),
        audit_lag_seconds=await read_audit_lag(redis),
        replicas=replicas,
        unprotected=needs_replica and not replicas,
        emptied=restoring or bool(await redis.execute("EXISTS", "reach:emptied")),
        restoring=restoring,
        memory=await _read_memory(redis),
        budgets=await BudgetLedger(redis).status(catalog) if catalog else [],
    )


async def _read_memory(redis: RedisConnection) -> list[MemoryHolder]:
    if not (flat := await redis.execute("HGETALL", "reach:held")):
        return []
    free = max(1, await run_script(redis, "headroom", replicated=False))
    held = sorted(zip(map(int, flat[1::2]), flat[::2], strict=True), reverse=True)
    return [MemoryHolder(agent.decode(), size, min(1.0, size / free)) for size, agent in held]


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
    tools = [
        _tool_status(tool, gates, overrides.get(f"tool:{name}", {}), workers, now)
        for name, tool in sorted(catalog.tools.items())
    ]
    # A message from `send_task` is no call yet, but it waits for a worker just the same.
    lengths = await run_script(
        redis, "queue_lengths", {"tools": [tool.name for tool in tools]}, replicated=False
    )
    for status, length in zip(tools, lengths, strict=True):
        status.released = max(status.released, length)
    return tools


def _tool_status(
    tool: Tool, gates: dict[str, Any], override: dict[str, Any], workers: list[WorkerStatus], now: int
) -> ToolStatus:
    gate = gates.get(f"tool:{tool.name}", {})
    breaker_of = None if tool.circuit_breaker else tool.upstream
    breaker = gates.get(f"upstream:{breaker_of}", {}) if breaker_of else gate
    open_until = breaker.get("open_until")
    changed = read_limits(override)
    return ToolStatus(
        name=tool.name,
        awaiting_approval=gate.get("awaiting", 0),
        waiting=gate.get("waiting", 0),
        released=gate.get("claims", 0),
        running=gate.get("running", 0),
        binding=gate.get("binding") if gate.get("waiting") else None,
        breaker="closed" if not open_until else "open" if open_until > now else "half_open",
        breaker_of=breaker_of,
        opened_by=breaker.get("opened_by") if open_until else None,
        paused=override.get("paused", False),
        limits=Limits(
            concurrency=override.get("concurrency", tool.limits.concurrency),
            rate_limit=_in_force(tool.limits.rate_limit, changed.rate_limit),
            user_rate_limit=_in_force(tool.limits.user_rate_limit, changed.user_rate_limit),
        ),
        override=changed if changed != Limits() else None,
        workers=sum(worker.runs(tool) and not worker.draining for worker in workers),
        team=tool.team,
    )


def _in_force(stated: tuple[Rate, ...], override: tuple[Rate, ...]) -> tuple[Rate, ...]:
    """As `merge_rates` in lua/limits.lua."""
    periods = {rate.seconds for rate in override}
    return (*override, *(rate for rate in stated if rate.seconds not in periods))
