"""Watching and steering a fleet: `reach status`, `health`, `limits set`, `pause`, `resume` and `adopt`."""

import socket
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.cli.common import operator, with_ledger
from reach_workers.cli.output import AsJson, Styled, counted, print_json, print_table, say
from reach_workers.errors import ConfigError, ReachError, Unavailable
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.catalog.definitions import Rate
    from reach_workers.ledger import Ledger
    from reach_workers.ledger.budgets import BudgetStatus
    from reach_workers.ledger.status import FleetStatus, ToolStatus, WorkerStatus


MOST_ROWS = 30
MOST_CHANGES = 5
MOST_HOLDERS = 5


def status(
    pattern: Annotated[str, typer.Argument(metavar="GLOB", help="Only these tools.")] = "*",
    show_all: Annotated[bool, typer.Option("--all", help="List every tool and budget.")] = False,
    live: Annotated[
        bool, typer.Option("--watch", "-w", help="Follow rates, latency and failures, as the console does.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what calls are waiting on, the budgets, the workers and the audit backlog."""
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
    _print_budgets(fleet.budgets, show_all)
    _print_workers(fleet.workers)
    say()
    _print_changes(fleet.catalog_changes)
    say(_audit(fleet))
    if fleet.replicas:
        say(f"Redis has {counted(fleet.replicas, 'replica')}.")
    if large := [each for each in fleet.memory[:MOST_HOLDERS] if each.share_used >= 0.01]:
        held = (
            f"{each.agent} {each.bytes / 1e6:,.1f} MB ({each.share_used:.0%} of its share)" for each in large
        )
        say(f"Memory held by waiting calls: {', '.join(held)}.")
    for warning in fleet.redis_warnings():
        say(Styled(warning, "red"))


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
    from reach_workers.catalog.definitions import limits_text

    depths = [tool.awaiting_approval, tool.waiting, tool.released, tool.running]
    limits = Styled(limits_text(tool.limits, tool.override), "yellow" if tool.override else "")
    return [tool.name, *(Styled(f"{each:,}", "" if each else "dim") for each in depths), limits, _state(tool)]


def _state(tool: "ToolStatus") -> Styled:
    if notes := tool.stoppages() + tool.waits():
        return Styled("; ".join(notes), "red" if tool.stoppages() else "yellow")
    return Styled("running", "green") if tool.running else Styled("idle", "dim")


def _print_budgets(budgets: list["BudgetStatus"], show_all: bool) -> None:
    if not budgets:
        return
    shown = budgets if show_all else budgets[:MOST_ROWS]
    print_table(["AGENT", "BUDGET", "USED", "STARTS AGAIN (UTC)", "STATE"], map(_budget_row, shown))
    if left := len(budgets) - len(shown):
        say(Styled(f"{counted(left, 'budget')} with more room not shown. Use --all.", "dim"))
    say()


def _budget_row(status: "BudgetStatus") -> list[object]:
    from reach_workers.catalog.budgets import amount_text

    budget, fullest = status.budget, next(iter(status.top_users), "")
    used = f"{amount_text(status.used)} of {amount_text(budget.max)}" + (f" ({fullest})" if fullest else "")
    return [
        status.agent,
        f"{budget.subject} {budget.span}" + (", then approval" if budget.then == "approval" else ""),
        used,
        f"{datetime.fromtimestamp(status.resets_at / 1000, UTC):%Y-%m-%d %H:%M}",
        Styled(
            status.state or "has room", "red" if status.share >= 1 else "yellow" if status.state else "dim"
        ),
    ]


def _print_workers(workers: list["WorkerStatus"]) -> None:
    if not workers:
        say(Styled("No worker is running. Start one with `reach worker`.", "red"))
        return
    print_table(["WORKER", "PID", "RUNNING", "TOOLS", "CONFINEMENT"], map(_worker_row, workers))
    for worker in workers:
        for warning in worker.warnings():
            say(Styled(warning, "red"))


def _worker_row(worker: "WorkerStatus") -> list[object]:
    served = (" ".join(worker.tools) or "all") + (f" of {worker.team}" if worker.team else "")
    if worker.exclude:
        served += f" except {' '.join(worker.exclude)}"
    return [
        worker.name,
        worker.pid,
        worker.running,
        Styled("none: draining", "yellow") if worker.draining else served,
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


def health(
    worker: Annotated[
        str | None, typer.Option(metavar="NAME", help="This worker, and not any on this host.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=300, help="Seconds that a worker may take.")] = 5,
    worker_only: Annotated[
        bool, typer.Option("--worker-only", help="Leave out what a restart of the worker would not mend.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Exit with 0 only if Redis can take calls and a worker proves that it consumes."""

    async def check(ledger: "Ledger") -> str:
        from reach_workers.ledger.requirements import check_redis

        if not worker_only and (await check_redis(url)).is_full:
            raise Unavailable("Redis is so short of memory that new calls are refused.")
        return await _consuming(ledger, worker, timeout)

    url = Settings.load().redis_url
    try:
        name = with_ledger(url, check)
    except (ConfigError, Unavailable) as error:
        if as_json:
            print_json({"ok": False, "problem": str(error)})
        raise
    if as_json:
        print_json({"ok": True, "worker": name})
    else:
        say(f"Healthy: Redis answers, and {name} takes messages.")


async def _consuming(ledger: "Ledger", wanted: str | None, seconds: float) -> str:
    workers = [each for each in (await ledger.status()).workers if _is_meant(each.name, wanted)]
    if not workers:
        which = f"named {wanted!r}" if wanted else "on this host"
        raise Unavailable(f"Redis answers, but no worker {which} is alive. `reach status` lists the workers.")
    for worker in workers:
        if await ledger.consumes(worker.id, seconds):
            return worker.name
    names = ", ".join(worker.name for worker in workers)
    raise Unavailable(f"Redis answers, but {names} took no message within {seconds:g} s.")


def _is_meant(name: str, wanted: str | None) -> bool:
    short, _, host = name.rpartition("@")
    return wanted in (name, short) if wanted else host == socket.gethostname()


limits_app = typer.Typer(help="Change a tool's limits, live.", no_args_is_help=True)

ToolName = Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name.")]


@limits_app.command("set")
def set_limits(
    tool: ToolName,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Calls running at once, fleet-wide.")
    ] = None,
    rate_limit: Annotated[
        list[str] | None,
        typer.Option("--rate-limit", "--rate", metavar="RATE", help="Such as 10/s. May be repeated."),
    ] = None,
    user_rate_limit: Annotated[
        list[str] | None,
        typer.Option("--user-rate-limit", "--user-rate", metavar="RATE", help="The same, for each user."),
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the registry's limits.")] = False,
    as_json: AsJson = False,
) -> None:
    """Override a tool's limits. An override lasts through deploys, until it is reset."""
    from reach_workers.catalog.definitions import limits_text

    if not (concurrency or rate_limit or user_rate_limit or reset):
        raise typer.BadParameter("Give --concurrency, --rate-limit, --user-rate-limit or --reset.")
    now = _override(
        tool,
        concurrency=concurrency,
        rate_limit=_read_rates("--rate-limit", rate_limit),
        user_rate_limit=_read_rates("--user-rate-limit", user_rate_limit),
        reset=reset,
    )
    pause_note = " It is still paused." if now.paused else ""
    _report_tool(now, f"{tool}: {limits_text(now.limits, now.override) or 'no limits'}.{pause_note}", as_json)


def pause(tool: ToolName, as_json: AsJson = False) -> None:
    """Start no more calls of a tool."""
    note = f"{tool} is paused. Running calls finish; others wait, up to their max_wait, for `reach resume`."
    _report_tool(_override(tool, paused=True), note, as_json)


def resume(tool: ToolName, as_json: AsJson = False) -> None:
    """Let a paused tool run again."""
    _report_tool(_override(tool, paused=False), f"{tool} runs again.", as_json)


def adopt() -> None:
    """Give Redis to this project, after a change of fleet name, secret key or whole registry."""
    import asyncio

    from reach_workers.ledger.fleet import ADOPT_SECONDS, FleetIdentity

    settings = Settings.load()
    identity = FleetIdentity.of(settings, settings.get("SECRET_KEY"))
    asyncio.run(identity.adopt())
    owner = f"the fleet {identity.name}" if identity.name else "this fleet"
    say(f"Redis now belongs to {owner}. For {ADOPT_SECONDS // 60} minutes, any registry may join.")


def _read_rates(option: str, texts: list[str] | None) -> tuple["Rate", ...] | None:
    from reach_workers.catalog.definitions import read_rate

    try:
        return tuple(rate for text in texts or () for rate in read_rate(text)) or None
    except ReachError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def _override(tool: str, **changes: Any) -> "ToolStatus":
    async def change(ledger: "Ledger") -> "ToolStatus":
        await ledger.override(tool, operator(), **changes)
        return next(each for each in (await ledger.status()).tools if each.name == tool)

    return with_ledger(Settings.load().redis_url, change)


def _report_tool(tool: "ToolStatus", note: str, as_json: bool) -> None:
    if as_json:
        print_json(tool)
    else:
        say(note)
