"""Marks what a team's registry defines as that team's. The platform's is published as it is."""

import re
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from reach_workers.catalog.definitions import PLATFORM, AgentPolicy, Schedule, Source, Trigger, Upstream

# It is also a label's value in Kubernetes and Prometheus.
TEAM_NAME = r"[a-z](?:[a-z0-9-]{0,38}[a-z0-9])?"

Owned = TypeVar("Owned", Upstream, AgentPolicy, Schedule, Trigger)


def checked_team(name: str) -> str:
    """Raises `ValueError`."""
    if name == PLATFORM:
        raise ValueError(f"{PLATFORM!r} stands for the registry without a team; leave `team` out")
    if not re.fullmatch(TEAM_NAME, name):
        raise ValueError("a team's name must be at most 40 small letters, digits and '-', such as billing")
    return name


def team_label(team: str) -> str:
    """For a sentence."""
    return f"the team {team}" if team else "the platform"


def qualified(team: str, name: str) -> str:
    """The fleet-wide name of a schedule, trigger or memory collection, which each team names freely."""
    return f"{team}/{name}" if team else name


def team_sources(team: str, sources: dict[str, Source]) -> dict[str, Source]:
    """A registry's sources as the fleet knows them."""
    if not team:
        return sources
    return {source_name(team, name): _marked(team, source) for name, source in sources.items()}


def source_name(team: str, name: str) -> str:
    """`ledger/lua/catalog.lua` reads the team from it."""
    return f"team:{team}/{name}" if team else name


def _marked(team: str, source: Source) -> Source:
    def own(entries: Mapping[str, Owned]) -> dict[str, Owned]:
        return {name: replace(each, team=team) for name, each in entries.items()}

    return replace(
        source,
        team=team,
        tools=tuple(tool if tool.built_in else replace(tool, team=team) for tool in source.tools),
        upstreams=own(source.upstreams),
        agents=own(source.agents),
        schedules={qualified(team, name): each for name, each in own(source.schedules).items()},
        triggers={qualified(team, name): each for name, each in own(source.triggers).items()},
    )
