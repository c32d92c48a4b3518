"""Which tools are failing or slow, and why: what the console and `reach status --watch` show."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from msgspec.structs import replace

from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Catalog
from reach_workers.errors import Unavailable
from reach_workers.ledger.status import FleetStatus, ToolStatus
from reach_workers.store import AuditStore
from reach_workers.store.activity import FLEET, RECENT, ActivityHistory, CallStats, Window
from reach_workers.store.tables import now_ms

FAILING_SHARE = 0.05
SLOW_WAIT_MS = 500
SLOW_SHARE_OF_TIMEOUT = 0.1

State = Literal["failing", "held", "stopped", "slow", "ok", "idle"]
_ORDER = {state: place for place, state in enumerate(get_args(State))}
_UNHEALTHY = ("failing", "held", "stopped", "slow")
_NOTHING = CallStats()


class ToolView(NamedTuple):
    status: ToolStatus
    state: State
    reasons: list[str]
    history: ActivityHistory


class Overview(NamedTuple):
    tools: list[ToolView]  # one page, the most pressing first
    matching: int
    troubled: int  # of those that match
    fleet: ActivityHistory
    warnings: list[str]


def overview(
    fleet: FleetStatus,
    catalog: Catalog,
    store: Callable[[], AuditStore],
    wanted: Callable[[str], bool],
    page: slice,
    window: Window = RECENT,
) -> Overview:
    """Reads the database, so it blocks. States go by the last 5 minutes, and histories by `window`."""
    now, warnings = now_ms(), fleet.warnings()
    tools = [each for each in fleet.tools if wanted(each.name)]
    try:
        totals = store().activity.totals(now, tools[0].name if len(tools) == 1 else None)
    except Unavailable:
        totals = None
    ranked = _ranked(tools, catalog, totals or {})
    names = [tool.name for _, tool, _ in ranked[page]]
    if totals is None:
        warnings.append("The database is away, so rates, latency and failures are missing.")
        histories = dict.fromkeys((*names, FLEET), ActivityHistory.empty(window, now))
    else:
        histories = store().activity.histories(names, window, now)
    views = [
        ToolView(tool, state, _reasons(tool, figures, histories[tool.name], catalog), histories[tool.name])
        for state, tool, figures in ranked[page]
    ]
    troubled = sum(state in _UNHEALTHY for state, _, _ in ranked)
    return Overview(views, len(ranked), troubled, histories[FLEET], warnings)


def duration(ms: float) -> str:
    if ms < 999.5:
        return f"{ms:.0f} ms" if ms >= 1 else "<1 ms"
    for unit, size, below in (("s", 1000, 100), ("min", 60_000, 100)):
        if ms < size * below:
            return f"{ms / size:.1f} {unit}"
    return f"{ms / 3_600_000:,.1f} h"


def latency(figures: CallStats) -> str:
    """The mean time of a call, or a dash if none waited or ran."""
    return duration(figures.mean_ms) if figures.timed else "–"


def throughput(per_second: float) -> str:
    if per_second >= 1:
        return f"{per_second:,.{int(per_second < 10)}f}/s"
    return f"{per_second * 3600:.1f}/h" if 0 < per_second < 1 / 120 else f"{per_second * 60:.0f}/min"


def share(part: int, whole: int) -> str:
    """A percentage that never rounds to 0% or 100%."""
    if part in (0, whole):
        return "100%" if part else "0%"
    percent = 100 * part / whole
    return "<0.1%" if percent < 0.1 else f"{min(percent, 99.9):.1f}%"


def _ranked(
    tools: list[ToolStatus], catalog: Catalog, totals: dict[str, CallStats]
) -> list[tuple[State, ToolStatus, CallStats]]:
    judged = []
    for tool in tools:
        figures = totals.get(tool.name, _NOTHING)
        state = _state(tool, figures, catalog)
        if state != "idle" or not tool.name.startswith(BUILT_IN_PREFIX) or len(tools) == 1:
            judged.append((state, tool, figures))
    return sorted(judged, key=lambda each: _urgency(*each))


def _state(tool: ToolStatus, figures: CallStats, catalog: Catalog) -> State:
    if tool.paused or (tool.in_flight and not tool.workers):  # an idle pool may have been scaled to zero
        return "stopped"
    if _fails(figures) or (tool.breaker == "open" and not tool.held):
        return "failing"
    if tool.held:
        return "held"
    if _backed_up(tool) or _waits_long(figures) or _runs_long(tool, figures, catalog):
        return "slow"
    return "ok" if figures.calls or tool.in_flight else "idle"


def _fails(figures: CallStats) -> bool:
    """Calls that a breaker refused are left out, since its cause may be another tool."""
    own = figures.failed - figures.held
    return bool(own) and own >= FAILING_SHARE * (own + figures.succeeded)


def _backed_up(tool: ToolStatus) -> bool:
    """A deep queue counts before any call in it has ended and shown in the figures."""
    return tool.waiting + tool.released > (tool.limits.concurrency or 10)


def _waits_long(figures: CallStats) -> bool:
    """The slowest call is left out: a tool's first one waits for its sandbox to start."""
    return figures.timed > 1 and figures.wait_ms - figures.slowest_ms >= SLOW_WAIT_MS * (figures.timed - 1)


def _runs_long(tool: ToolStatus, figures: CallStats, catalog: Catalog) -> bool:
    defined = catalog.tools.get(tool.name)
    return (
        defined is not None and figures.mean_run_ms >= SLOW_SHARE_OF_TIMEOUT * defined.timeout_seconds * 1000
    )


def _urgency(state: State, tool: ToolStatus, figures: CallStats) -> tuple[int, ...]:
    """Healthy rows do not trade places with every refresh: only twice the traffic moves one."""
    queued = tool.waiting + tool.released if state in _UNHEALTHY else 0
    failed = figures.failed - figures.held if state == "failing" else 0
    return _ORDER[state], tool.held, -failed, -queued.bit_length(), -figures.calls.bit_length()


def _reasons(tool: ToolStatus, figures: CallStats, history: ActivityHistory, catalog: Catalog) -> list[str]:
    reasons = tool.stoppages()
    if _fails(figures) and history.errors:
        top = history.errors[0]
        reasons.append(f"{top.type}: {top.message}" if top.message else top.type)
    elif figures.calls and figures.refused == figures.calls and not tool.paused:
        reasons.append("all its calls were refused")
    elif figures.held and tool.breaker != "open":
        reasons.append(f"a breaker refused {figures.held:,} of its calls earlier")
    # Every call is released for a moment, which is no news while the tool keeps up.
    reasons += (tool if _backed_up(tool) or _waits_long(figures) else replace(tool, released=0)).waits()
    if _waits_long(figures) and not (tool.waiting or tool.released):
        reasons.append(f"calls waited {duration(figures.mean_wait_ms)} on average")
    if _runs_long(tool, figures, catalog):
        timeout = duration(catalog.tools[tool.name].timeout_seconds * 1000)
        reasons.append(
            f"a call's attempts run for {duration(figures.mean_run_ms)} in all; each may take {timeout}"
        )
    return reasons
