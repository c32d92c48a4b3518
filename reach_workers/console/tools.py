"""The list of tools, and one tool's page: how it is doing, what a model sees, trying it and steering it."""

import asyncio
import re
from typing import Any, Literal

from msgspec import Struct
from starlette.responses import Response

from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Rate, Tool
from reach_workers.client.formats import export
from reach_workers.console import own_calls
from reach_workers.console.fields import arguments_from, fields_of
from reach_workers.console.layout import Visit, page
from reach_workers.console.overview import Listing, look
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.problems import Problem
from reach_workers.registry.rates import read_rate
from reach_workers.store.buckets import WINDOWS

_TRY_SECONDS = 3  # after which the page follows the call by itself
_MOST_CONCURRENCY = 1_000_000


class ToolQuery(Struct):
    window: Literal["5m", "1h", "24h"] = "5m"


async def listing(visit: Visit) -> Response:
    wanted, rights = visit.query(Listing), await own_calls.rights_of(visit)
    tools = (await visit.services.session.admission()).catalog.tools.values()

    def render() -> Response:
        found = [tool for tool in tools if wanted.fits(tool.name) and (visit.admin or rights.may_call(tool))]
        found.sort(key=lambda tool: (tool.name.startswith(BUILT_IN_PREFIX), tool.name))
        return visit.render("tools.html", tools=found[wanted.rows], matching=len(found), listing=wanted)

    return await asyncio.to_thread(render)


async def show(visit: Visit, status: int = 200, **news: Any) -> Response:
    tool, admission = await _tool(visit), await visit.services.session.admission()
    values = {
        "tool": tool,
        "for_model": export([(admission.alias(tool.name), tool)], "openai")[0]["function"],
        "guises": list((await own_calls.rights_of(visit)).guises(tool)),
        "fields": fields_of(tool),
        "form_id": own_calls.new_form_id(),
        "typed": visit.form,
        "standing": None,
        "problem": None,
    }
    if visit.admin:
        values |= await _health(visit, tool)
    return await visit.render_aside("tool.html", status, **values | news)


async def try_it(visit: Visit) -> Response:
    tool = await _tool(visit)
    guises = (await own_calls.rights_of(visit)).guises(tool)
    guise = next((each for each in guises if each.key == visit.form.get("as")), None)
    if not guise:
        raise Denied("You may not call this tool as that agent, or for that user.")
    call = own_calls.call_for(visit, tool, guise, arguments_from(visit.form))
    return await show(visit, standing=await own_calls.make(visit, call, _TRY_SECONDS))


async def steer(visit: Visit) -> Response:
    tool = await _tool(visit)
    try:
        changes = _changes(visit.form)
    except ReachError as error:
        return await show(visit, 400, problem=str(error))
    await visit.services.session.ledger.override(tool.name, visit.identity.person or "", **changes)
    return visit.redirect(f"/tools/{tool.name}")


async def _tool(visit: Visit) -> Tool:
    """A tool that a person may not try does not exist for them."""
    tool = (await visit.services.session.admission()).catalog.tools.get(visit.request.path_params["name"])
    if not tool or not (visit.admin or (await own_calls.rights_of(visit)).may_call(tool)):
        raise Problem(404, "NotFound", "There is no such tool, or none that you may try.")
    return tool


async def _health(visit: Visit, tool: Tool) -> dict[str, Any]:
    window = visit.query(ToolQuery).window
    _, seen = await look(visit, lambda name: name == tool.name, slice(1), WINDOWS[window], tool.name)
    if not seen.tools:
        raise Problem(404, "NotFound", "This tool has just been removed.")
    return {"view": seen.tools[0], "warnings": seen.warnings, "window": window, "windows": WINDOWS}


def _changes(form: dict[str, str]) -> dict[str, Any]:
    action = form.get("action")
    if action in ("pause", "resume"):
        return {"paused": action == "pause"}
    if action == "reset":
        return {"reset": True}
    if action != "limits":
        raise ReachError("Choose to pause, resume, set limits or reset them.")
    # The form holds the whole override, so a field that was emptied goes back to the registry's value.
    rates = {name: _rates(form.get(name, "")) for name in ("rate_limit", "user_rate_limit")}
    return {"reset": True, "concurrency": _concurrency(form.get("concurrency", "").strip()), **rates}


def _concurrency(text: str) -> int | None:
    if text and not (re.fullmatch(r"[0-9]{1,7}", text) and 1 <= int(text) <= _MOST_CONCURRENCY):
        raise ReachError(f"Calls at once must be a whole number from 1 to {_MOST_CONCURRENCY:,}.")
    return int(text) if text else None


def _rates(text: str) -> tuple[Rate, ...]:
    """A comma before three digits is not split at: `1,000/h` must not become 1/m and a second rate."""
    parts = re.split(r"(?<!\d),|,(?!\d{3})", text)
    return tuple(rate for part in parts if part.strip() for rate in read_rate(part.strip()))


ROUTES = [
    page("/tools", get=listing),
    page("/tools/{name}", get=show, post=try_it),
    page("/tools/{name}/steer", "admins", post=steer),
]
