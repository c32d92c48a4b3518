"""The live overview."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.catalog.budgets import amount_text
from reach_workers.catalog.names import matches
from reach_workers.console.pages import PageRequest, page
from reach_workers.keeper.overview import Overview, overview
from reach_workers.ledger.status import FleetStatus
from reach_workers.store.activity import RECENT, Window

PAGE = 40
MOST_WORKERS = 50
MOST_BUDGETS = 50


class ToolFilter(Struct):
    """A page of the tools whose names fit."""

    q: Annotated[str, Meta(max_length=200)] = ""
    page: Annotated[int, Meta(ge=1, le=1_000_000)] = 1

    @property
    def rows(self) -> slice:
        return slice((self.page - 1) * PAGE, self.page * PAGE)

    def fits(self, name: str) -> bool:
        """Any part of a name, or a glob for the whole."""
        wanted = self.q.strip().casefold()
        return matches((wanted,), name.casefold()) if "*" in wanted else wanted in name.casefold()


async def show(request: PageRequest) -> Response:
    if not request.is_among("team admins"):
        return request.redirect("/approvals")
    listing = request.query(ToolFilter)
    fleet, seen = await read_overview(request, listing.fits, listing.rows)
    workers = sorted(fleet.workers, key=lambda each: -each.running)[:MOST_WORKERS]
    return await request.render_in_thread(
        "overview.html",
        seen=seen,
        fleet=fleet,
        workers=workers,
        listing=listing,
        budgets=fleet.budgets[:MOST_BUDGETS],
        amount_text=amount_text,
    )


async def read_overview(
    request: PageRequest,
    wanted: Callable[[str], bool],
    rows: slice,
    window: Window = RECENT,
    only: str | None = None,
) -> tuple[FleetStatus, Overview]:
    services = request.services
    catalog = (await services.session.admission()).catalog
    fleet = await services.session.ledger.status(only)
    fleet.tools = [tool for tool in fleet.tools if request.runs(tool.team)]
    fleet.workers = [worker for worker in fleet.workers if request.runs(worker.team)]
    fleet.budgets = [each for each in fleet.budgets if request.runs(each.team)]
    fleet.memory = [each for each in fleet.memory if request.runs(catalog.team_of_agent(each.agent))]
    return fleet, await asyncio.to_thread(overview, fleet, catalog, services.store, wanted, rows, window)


ROUTES = [page("/", get=show)]
