"""`reach teams`: who is in the fleet, removing a team, and releasing a name."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from reach_workers.cli.common import operator, with_ledger
from reach_workers.cli.output import AsJson, print_json, print_table, say
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.ledger import Ledger

app = typer.Typer(help="List and remove the teams of a fleet.", no_args_is_help=True)


@app.command("list")
def list_teams(as_json: AsJson = False) -> None:
    """Show each team, with its tools, agents, live workers and admins."""
    teams = with_ledger(Settings.load().redis_url, _teams)
    if as_json:
        print_json(teams)
    elif teams:
        rows = ([*list(each.values())[:-1], ", ".join(each["admins"])] for each in teams)
        print_table(("TEAM", "TOOLS", "AGENTS", "WORKERS", "ADMINS"), rows)
    else:
        say("No worker has published a registry to this Redis yet.")


async def _teams(ledger: "Ledger") -> list[dict[str, Any]]:
    from reach_workers.catalog.definitions import PLATFORM

    if not (catalog := await ledger.catalog()):
        return []
    workers = (await ledger.status()).workers
    return [
        {
            "team": name or PLATFORM,
            "tools": sum(tool.team == name and not tool.built_in for tool in catalog.tools.values()),
            "agents": sum(agent.team == name for agent in catalog.agents.values()),
            "workers": sum(worker.team == name for worker in workers),
            "admins": sorted(person for person, entry in team.people.items() if entry.admin),
        }
        for name, team in sorted(catalog.teams.items())
    ]


@app.command()
def remove(team: Annotated[str, typer.Argument(metavar="TEAM", help="Its name.")]) -> None:
    """Take the tools, agents and schedules of a team out of the catalog. Stop its workers first."""
    from reach_workers.ledger.teams import remove_team

    with_ledger(Settings.load().redis_url, lambda ledger: remove_team(ledger, team, operator()))
    say(f"Removed {team}. The names of its agents and upstreams stay reserved: see `reach teams release`.")


@app.command()
def release(
    agent: Annotated[str | None, typer.Option(help="The name of an agent that no registry has.")] = None,
    upstream: Annotated[str | None, typer.Option(help="The same, of an upstream.")] = None,
) -> None:
    """Let another team take a name, with the keys, memories and connections that are kept under it."""
    from reach_workers.catalog.teams import team_label
    from reach_workers.ledger.teams import release_name

    if (agent is None) == (upstream is None):
        raise typer.BadParameter("Give either --agent or --upstream.")
    kind: Literal["agent", "upstream"] = "upstream" if agent is None else "agent"
    name = agent or upstream or ""
    team = with_ledger(Settings.load().redis_url, lambda ledger: release_name(ledger, kind, name, operator()))
    say(f"The {kind} {name} no longer belongs to {team_label(team)}. The next team to publish it has it.")
