"""`reach status`."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.cli.fleet import with_ledger
from reach_workers.cli.output import AsJson, Styled, counted, print_json, print_table, say
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.ledger.status import FleetStatus, ToolStatus, WorkerStatus

MOST_ROWS = 30
MOST_CHANGES = 5


def status(
    pattern: Annotated[str, typer.Argument(metavar="GLOB", help="Only these tools.")] = "*",
    show_all: Annotated[bool, typer.Option("--all", help="List every tool, however many.")] = False,
    live: Annotated[
        bool, typer.Option("--watch", "-w", help="Follow rates, latency and failures, as the console does.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what calls are waiting on, the workers and the audit backlog."""
    from reach_workers.catalog.names import matches

    if live:
        from reach_workers.cli.watch import watch

        watch(Settings.load(), pattern, as_json, show_all)
        return
    fleet = with_ledger(Settings.load().redis_url, lambda ledger: ledger.status())
    fleet.tools = [tool for tool in fleet.tools if matches((pattern,), tool.name)]
    if as_json:
        print_json(fleet)
        return
    _print_tools(fleet.tools, show_all)
    say()
    _print_workers(fleet.workers)
    say()
    _print_changes(fleet.catalog_changes)
    say(_audit(fleet))


def _print_tools(tools: list["ToolStatus"], show_all: bool) -> None:
    from reach_workers.catalog.definitions import BUILT_IN_PREFIX

    own = [tool for tool in tools if not tool.name.startswith(BUILT_IN_PREFIX) or _notable(tool)]
    tools = own if own and not show_all else tools
    if not tools:
        say("No tools.")
        return
    shown = tools if show_all else _worth_showing(tools)
    if shown:
        columns = ["TOOL", "APPROVAL", "WAITING", "RELEASED", "RUNNING", "LIMITS", "STATE"]
        print_table(columns, map(_tool_row, shown))
    if left := len(tools) - len(shown):
        busy = sum(map(_notable, tools)) - len(shown)
        note = f"{counted(left, 'tool')} not shown, {f'{busy:,} of them not' if busy else 'all'} idle."
        say(Styled(f"{note} Name some with a glob, or use --all.", "dim"))


def _worth_showing(tools: list["ToolStatus"]) -> list["ToolStatus"]:
    if len(tools) <= MOST_ROWS:
        return tools
    return sorted(filter(_notable, tools), key=_urgency, reverse=True)[:MOST_ROWS]


def _notable(tool: "ToolStatus") -> bool:
    return any(_urgency(tool))


def _urgency(tool: "ToolStatus") -> tuple[int, ...]:
    stopped = tool.paused or tool.breaker != "closed"
    queued = tool.waiting + tool.released
    return stopped, queued, tool.override is not None, tool.awaiting_approval + tool.running, not tool.workers


def _tool_row(tool: "ToolStatus") -> list[object]:
    from reach_workers.registry.rates import limits_text

    depths = [tool.awaiting_approval, tool.waiting, tool.released, tool.running]
    limits = Styled(limits_text(tool.limits, tool.override), "yellow" if tool.override else "")
    return [tool.name, *(Styled(f"{each:,}", "" if each else "dim") for each in depths), limits, _state(tool)]


def _state(tool: "ToolStatus") -> Styled:
    if notes := tool.stoppages() + tool.waits():
        return Styled("; ".join(notes), "red" if tool.stoppages() else "yellow")
    return Styled("running", "green") if tool.running else Styled("idle", "dim")


def _print_workers(workers: list["WorkerStatus"]) -> None:
    if not workers:
        say(Styled("No worker is running. Start one with `reach worker`.", "red"))
        return
    print_table(["WORKER", "PID", "RUNNING", "TOOLS", "CONFINEMENT"], map(_worker_row, workers))
    for worker in workers:
        for warning in worker.warnings():
            say(Styled(warning, "red"))


def _worker_row(worker: "WorkerStatus") -> list[object]:
    served = " ".join(worker.tools) or "all"
    if worker.exclude:
        served += f" except {' '.join(worker.exclude)}"
    return [
        worker.name,
        worker.pid,
        worker.running,
        served,
        ", ".join(worker.confinement) or Styled("none", "red"),
    ]


def _print_changes(changes: list[dict[str, Any]]) -> None:
    if changes:
        print_table(["CHANGED (UTC)", "SOURCE", "WHAT"], map(_change_row, changes[:MOST_CHANGES]))
        say()


def _change_row(change: dict[str, Any]) -> list[object]:
    kinds = [kind for kind in ("changed", "added", "removed") if change.get(kind)]
    what = "; ".join(f"{kind} {', '.join(sorted(change[kind]))}" for kind in kinds)
    return [f"{datetime.fromtimestamp(change['at'] / 1000, UTC):%Y-%m-%d %H:%M:%S}", change["source"], what]


def _audit(fleet: "FleetStatus") -> Styled:
    from reach_workers.ledger.status import LATE_SECONDS

    if not fleet.audit_backlog:
        return Styled("Audit backlog: none.", "")
    note = f"Audit backlog: {fleet.audit_backlog:,}, the oldest {fleet.audit_lag_seconds:,.1f} s old."
    if fleet.audit_lag_seconds < LATE_SECONDS:
        return Styled(note, "")
    return Styled(f"{note} Is `reach keeper` running, and its database up?", "red")
