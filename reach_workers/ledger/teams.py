"""Which team has which name, and an operator's changes to that. `lua/catalog.lua` has the rules."""

from typing import Literal

from msgspec.structs import replace

from reach_workers.catalog.teams import team_label
from reach_workers.errors import ReachError, Unavailable
from reach_workers.events import Event
from reach_workers.ledger.encoding import PublishedSource, taken_names
from reach_workers.ledger.operations import Ledger


def check_claim(taken: list[tuple[bytes, bytes, int]] | None) -> None:
    """Raises for a refusal by `catalog.claim`."""
    if taken is None:
        raise Unavailable(
            "Two teams claim one name on a new or emptied Redis. A keeper must say whose it is."
        )
    if taken:
        raise taken_names(taken)


async def has_keeper(ledger: Ledger) -> bool:
    """Whether one has worked on this Redis, which then knows who owns which name."""
    return bool(await ledger.operate("has_keeper"))


async def expect_names(ledger: Ledger) -> None:
    """If no keeper has restored this Redis, a fleet with teams starts no call until one has."""
    await ledger.operate("expect_names")


async def claim_names(ledger: Ledger, team: str, sources: dict[str, PublishedSource]) -> None:
    """Raises `NamesTaken` if any of them is another team's."""
    names = {name: replace(source, body="") for name, source in sources.items()}
    check_claim(await ledger.operate("claim", team=team, sources=names))


async def release_name(ledger: Ledger, kind: Literal["agent", "upstream"], name: str, actor: str) -> str:
    """Lets any team take the name, and returns the one that had it."""
    if not (reply := await ledger.operate("release", claim=f"{kind}:{name}")):
        raise ReachError(f"No team has an {kind} named {name!r}.")
    team: str = reply[0].decode()
    if reply[1]:
        raise ReachError(f"The {kind} {name!r} is still in the registry of {team_label(team)}.")
    await ledger.record(Event(event="name_released", actor=actor, detail={kind: name}, team=team))
    return team


async def remove_team(ledger: Ledger, team: str, actor: str) -> None:
    if not await _is_published(ledger, team):
        raise ReachError(f"There is no team {team!r}. `reach teams list` shows them.")
    await ledger.operate("remove_team", team=team)
    if await _is_published(ledger, team):
        raise ReachError(f"The team {team} still has a live worker. Stop its workers first.")
    await ledger.record(Event(event="team_removed", actor=actor, team=team))


async def _is_published(ledger: Ledger, team: str) -> bool:
    catalog = await ledger.catalog()
    return bool(team and catalog and team in catalog.teams)
