"""What a worker knows of the other teams in its fleet.

A worker repeats admission from its own files. Another team's agents and tools are not in those, so it follows
what that team has published. If it refuses a call while it is behind, the ledger offers the call again.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from reach_workers.catalog.definitions import Source
from reach_workers.errors import Unavailable
from reach_workers.ledger import Ledger
from reach_workers.ledger.encoding import publishable
from reach_workers.ledger.teams import claim_names, expect_names
from reach_workers.logs import warn
from reach_workers.settings import Settings
from reach_workers.worker.discovery import LoadedRegistry
from reach_workers.worker.recovery import saved_state

_POLL_SECONDS = 0.25


class OtherTeams:
    def __init__(self, ledger: Ledger, team: str) -> None:
        self._ledger = ledger
        self._team = team
        self.version = ""  # of the catalog that `sources` are from; empty in a fleet without teams
        self.sources: list[Source] = []

    @property
    def leave_built_ins_to_me(self) -> bool:
        """The platform runs them, as it has the database. A team does only in a fleet with no platform."""
        return not self._team or (bool(self.version) and all(source.team for source in self.sources))

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Runs for ever."""
        while True:
            with suppress(Unavailable):
                if (version := await self._ledger.teams_version()) != self.version:
                    catalog = await self._ledger.catalog() if version else None
                    published = catalog.sources if catalog else []
                    self.sources = [source for source in published if source.team != self._team]
                    self.version = version
                    on_change()
            await asyncio.sleep(_POLL_SECONDS)

    async def claim(self, loaded: LoadedRegistry) -> None:
        """Raises `NamesTaken`. It waits while Redis is away, or only the keeper can say whose a name is."""
        if not (self._team or self.version):
            return
        sources = await asyncio.to_thread(
            lambda: {n: publishable(each) for n, each in loaded.sources.items()}
        )
        warned = False
        while True:
            try:
                await claim_names(self._ledger, self._team, sources)
                return
            except Unavailable as error:
                if not warned:
                    warn("names_unchecked", f"{error} Waiting.")
                warned = True
            await asyncio.sleep(_POLL_SECONDS)


async def claim_at_start(settings: Settings, loaded: LoadedRegistry) -> None:
    """Raises `NamesTaken`. It comes before serving, so that a refused worker takes no call off a queue."""
    ledger = Ledger(settings.redis_url)
    try:
        teams = OtherTeams(ledger, loaded.registry.team)
        with suppress(Unavailable):  # joining checks again
            teams.version = await ledger.teams_version()
            if teams.version and (await asyncio.to_thread(saved_state, settings, loaded.registry)).names:
                await expect_names(ledger)
        await teams.claim(loaded)
    finally:
        await ledger.close()
