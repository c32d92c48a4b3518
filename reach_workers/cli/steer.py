"""`reach limits set`, `pause` and `resume`: changes that the whole fleet follows at once."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.cli.fleet import operator, with_ledger
from reach_workers.cli.output import AsJson, print_json, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.catalog.definitions import Rate
    from reach_workers.ledger import Ledger
    from reach_workers.ledger.status import ToolStatus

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
    from reach_workers.registry.rates import limits_text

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
    _report(now, f"{tool}: {limits_text(now.limits, now.override) or 'no limits'}.{pause_note}", as_json)


def pause(tool: ToolName, as_json: AsJson = False) -> None:
    """Start no more calls of a tool."""
    note = f"{tool} is paused. Running calls finish; others wait, up to their max_wait, for `reach resume`."
    _report(_override(tool, paused=True), note, as_json)


def resume(tool: ToolName, as_json: AsJson = False) -> None:
    """Let a paused tool run again."""
    _report(_override(tool, paused=False), f"{tool} runs again.", as_json)


def _read_rates(option: str, texts: list[str] | None) -> tuple["Rate", ...] | None:
    from reach_workers.registry.rates import read_rate

    try:
        return tuple(rate for text in texts or () for rate in read_rate(text)) or None
    except ReachError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def _override(tool: str, **changes: Any) -> "ToolStatus":
    async def change(ledger: "Ledger") -> "ToolStatus":
        await ledger.override(tool, operator(), **changes)
        return next(each for each in (await ledger.status()).tools if each.name == tool)

    return with_ledger(Settings.load().redis_url, change)


def _report(tool: "ToolStatus", note: str, as_json: bool) -> None:
    if as_json:
        print_json(tool)
    else:
        say(note)
