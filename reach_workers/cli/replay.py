"""`reach replay`."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from reach_workers.calls import DEFAULT_MAX_WAIT, LONGEST_WAIT
from reach_workers.cli import audit
from reach_workers.cli.output import AsJson, Styled, counted, json_text, print_json, print_table, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.keeper.replay import Plan, Replay, Replayer
    from reach_workers.store import Filters

T = TypeVar("T")

_MOST_LEFT_OUT = 20  # that are listed; `--json` has them all


def replay(
    call_ids: Annotated[list[str] | None, typer.Argument(metavar="[CALL_ID]...")] = None,
    tool: audit.Tool = None,
    agent: audit.Agent = None,
    user: audit.User = None,
    call: audit.Call = None,
    event: Annotated[str | None, typer.Option(hidden=True)] = None,
    status: Annotated[str | None, typer.Option(help="Only error, which is the default.")] = None,
    error: audit.Error = None,
    since: audit.Since = None,
    until: audit.Until = None,
    team: audit.Team = None,
    even_if_it_ran: Annotated[
        bool, typer.Option("--even-if-it-ran", help="Also send writes that may have had their effect.")
    ] = False,
    max_wait: Annotated[
        float, typer.Option(min=0, max=LONGEST_WAIT, help="Seconds that each call may wait to start.")
    ] = DEFAULT_MAX_WAIT,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be sent.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send failed calls again. Needs an admin's key in REACH_KEY."""
    import asyncio

    from reach_workers.client.session import LedgerClient
    from reach_workers.keeper.replay import Replayer

    named = [each.strip() for each in (*(call_ids or ()), *([] if call is None else [call]))]
    if not (named or any((tool, agent, user, status, error, since, until, team))):
        raise ReachError("Give a call's id, or a filter such as --tool orders.refund --since 2h.")
    if as_json and not (yes or dry_run):
        raise ReachError("--json cannot ask. Add --yes or --dry-run.")
    filters = audit.read_filters(tool, agent, user, None, event, status, error, since, until, team)
    if filters.event not in (None, "finished") or filters.status not in (None, "error"):
        raise ReachError("Only calls that have finished with an error can be replayed.")
    filters = replace(filters, event="finished", status=None if named else "error")

    def connected(work: Callable[["Replayer"], Awaitable[T]]) -> T:
        async def run() -> T:
            client = LedgerClient(Settings.load().redis_url)
            try:
                return await work(Replayer(store, client, admin, even_if_it_ran, max_wait))
            finally:
                await client.close()

        return asyncio.run(run())

    with audit.open_audit() as store:
        admin = audit.admin_name(store, "replay calls")
        plan = connected(lambda replayer: _plan(replayer, filters, named))
        if not as_json:
            _show(plan)
        if plan.replays and not (yes or dry_run):
            _confirm(plan)
            # Callers may have tried again while the question stood.
            shown = [each.failed for each in plan.replays]
            _show_left_out(current := connected(lambda replayer: replayer.plan(shown, chosen=True)))
            plan.replays, plan.left_out = current.replays, plan.left_out + current.left_out
        outcomes = list(map(_described, plan.replays))
        if not dry_run:
            connected(lambda replayer: _send_all(replayer, plan, outcomes, quiet=as_json))
    if as_json:
        left_out = [{"call_id": row["call_id"], "reason": why} for row, why in plan.left_out]
        print_json({"replays": outcomes, "left_out": left_out})
    failed = (named and plan.left_out) or any(each.get("status") == "error" for each in outcomes)
    raise typer.Exit(1 if failed else 0)


async def _plan(replayer: "Replayer", filters: "Filters", named: list[str]) -> "Plan":
    rows = await replayer.find([replace(filters, call_id=each) for each in named] or [filters])
    if unknown := set(named) - {row["call_id"] for row in rows}:
        raise ReachError(
            f"The audit has no finished call {min(unknown)!r} that matches. "
            "`reach replay --since 1h --dry-run` lists recent failures."
        )
    return await replayer.plan(rows, chosen=bool(named or filters.error_type))


def _confirm(plan: "Plan") -> None:
    try:
        typer.confirm(f"Send {counted(len(plan.replays), 'call')}?", abort=True)
    except typer.Abort:
        raise ReachError("Nothing was sent. To send without being asked, add --yes.") from None


async def _send_all(
    replayer: "Replayer", plan: "Plan", outcomes: list[dict[str, Any]], *, quiet: bool
) -> None:
    """One at a time, so that writes arrive in their first order and Ctrl-C leaves the rest unsent."""
    from reach_workers.keeper.replay import LeftOut

    for each, outcome in zip(plan.replays, outcomes, strict=True):
        try:
            outcome.update(await _send(replayer, each, quiet=quiet))
        except LeftOut as why:
            plan.left_out.append((each.failed, str(why)))
            say(f"{each.failed['call_id']}: {why}", stderr=True)


async def _send(replayer: "Replayer", replay: "Replay", *, quiet: bool) -> dict[str, Any]:
    call_id, result = replay.failed["call_id"], await replayer.send(replay)
    error = result.error and f"{result.error.type}: {result.error.message}"
    if not quiet:
        waits = f"awaits a person at {result.approval_url}" if result.approval_url else None
        style = "red" if error else "yellow" if waits else "green"
        say(f"{call_id} -> {result.call_id}  ", Styled(error or waits or result.status, style))
    return {"replayed_as": result.call_id, "status": result.status, "error": error}


def _described(replay: "Replay") -> dict[str, Any]:
    facts = {
        name: replay.failed[name] for name in ("call_id", "tool_name", "agent_id", "user_id", "arguments")
    }
    return facts | {"may_have_run": replay.may_have_run, "needs_approval": replay.needs_approval}


def _show(plan: "Plan") -> None:
    if plan.replays:
        columns = ("CALL", "TIME (UTC)", "TOOL", "BY", "FAILED WITH", "NOTE", "ARGUMENTS (MASKED HERE)")
        print_table(columns, map(_listed, plan.replays))
    _show_left_out(plan)
    if not plan.replays:
        say("There is nothing to send." if plan.left_out else "No failed call matches.")


def _listed(replay: "Replay") -> tuple[object, ...]:
    row = replay.failed
    notes = ["may have run"] * replay.may_have_run + ["needs approval"] * replay.needs_approval
    return (
        row["call_id"],
        row["time"][:19].replace("T", " "),
        row["tool_name"],
        " for ".join(filter(None, (row["agent_id"], row["user_id"]))),
        row["error_type"],
        Styled(", ".join(notes), "yellow"),
        json_text(row["arguments"]),
    )


def _show_left_out(plan: "Plan") -> None:
    for row, why in plan.left_out[:_MOST_LEFT_OUT]:
        say(Styled("Left out: ", "yellow"), f"{row['call_id']} ({row['tool_name']}). {why}")
    if (more := len(plan.left_out) - _MOST_LEFT_OUT) > 0:
        say(f"Left out: {more:,} more. `--dry-run --json` lists them all.")
