"""The list of tools, and one tool's page: its health, its definition, the try-it form, pause and limits."""

import asyncio
import re
from typing import Any, Literal

from msgspec import Struct
from starlette.responses import PlainTextResponse, Response

from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Rate, Tool, read_rate
from reach_workers.client.formats import export
from reach_workers.console.calls import ActingAs, call_for, call_view, make_call, new_form_id, rights_of
from reach_workers.console.overview import ToolFilter, read_overview
from reach_workers.console.pages import PageRequest, page
from reach_workers.console.try_form import arguments_from, fields_of
from reach_workers.errors import Denied, ReachError
from reach_workers.file import FileError, check_size
from reach_workers.file_store import FileOwner, StoreUnavailable
from reach_workers.gateway.api.files import streamed_body
from reach_workers.gateway.http_io import CALL_BYTES, HttpProblem
from reach_workers.store.activity import WINDOWS

_TRY_SECONDS = 3  # after which the page follows the call by itself
_MOST_CONCURRENCY = 1_000_000
_LIMITS = ("concurrency", "rate_limit", "user_rate_limit")


class ToolQuery(Struct):
    window: Literal["5m", "1h", "24h"] = "5m"


async def listing(request: PageRequest) -> Response:
    wanted, rights = request.query(ToolFilter), await rights_of(request)
    tools = (await request.services.session.admission()).catalog.tools.values()

    def render() -> Response:
        found = [
            tool
            for tool in tools
            if wanted.fits(tool.name) and (request.runs(tool.team) or rights.may_call(tool))
        ]
        found.sort(key=lambda tool: (tool.name.startswith(BUILT_IN_PREFIX), tool.name))
        return request.render("tools.html", tools=found[wanted.rows], matching=len(found), listing=wanted)

    return await asyncio.to_thread(render)


async def show(request: PageRequest, status: int = 200, **news: Any) -> Response:
    tool, admission = await _tool(request), await request.services.session.admission()
    values = {
        "tool": tool,
        "admin": request.runs(tool.team),
        "for_model": export([(admission.alias(tool.name), tool)], "openai")[0]["function"],
        "choices": list((await rights_of(request)).choices(tool)),
        "fields": fields_of(tool),
        "form_id": new_form_id(),
        "typed": request.form,
        "call_view": None,
        "try_problem": None,
        "problem": None,
        "unsaved": {},
        "upstream": admission.catalog.upstreams.get(tool.upstream or ""),
    }
    if request.runs(tool.team):
        values |= await _health(request, tool)
    return await request.render_in_thread("tool.html", status, **values | news)


async def try_it(request: PageRequest) -> Response:
    tool = await _tool(request)
    acting_as = await _acting_as(request, tool)
    try:
        arguments = arguments_from(tool, request.form)
    except ReachError as error:
        return await show(request, 400, try_problem=str(error))
    call = call_for(tool, acting_as, arguments, request.form.get("form_id") or new_form_id())
    return await show(
        request, call_view=await call_view(request, await make_call(request, call, _TRY_SECONDS))
    )


async def upload(request: PageRequest) -> Response:
    """Stores a file for the try-it form, as the agent and user of the call to come, and gives its id."""
    owner, http = FileOwner(*await _acting_as(request, await _tool(request))), request.http
    try:
        check_size(int(http.headers.get("content-length", 0)))
        # The name decides the type: on Windows, a browser calls a CSV file an Excel workbook.
        handle = await request.services.files.upload(
            owner,
            request.form.get("name", ""),
            None,
            streamed_body(http.scope, http.receive),
            request.identity.person,
        )
    except (FileError, StoreUnavailable) as error:
        raise HttpProblem(409, "Unavailable", str(error)) from None  # the page for a 503 would blame Redis
    return PlainTextResponse(handle.file)


async def steer(request: PageRequest) -> Response:
    tool, action, edited = await _tool(request), request.form.get("action"), _edited(request.form)
    if not request.runs(tool.team):
        raise Denied("Only an admin of the tool's own team may steer it.")
    try:
        changes = _changes(action, edited)
    except ReachError as error:
        return await show(request, 400, problem=str(error), unsaved=edited)
    if edited or action != "limits":
        await request.services.session.ledger.override(tool.name, request.identity.person or "", **changes)
    if edited and action in ("pause", "resume"):
        return await show(request, unsaved=edited)
    return request.redirect(f"/tools/{tool.name}")


async def _tool(request: PageRequest) -> Tool:
    """A tool that a person may not try does not exist for them."""
    tool = (await request.services.session.admission()).catalog.tools.get(request.http.path_params["name"])
    if not tool or not (request.runs(tool.team) or (await rights_of(request)).may_call(tool)):
        raise HttpProblem(404, "NotFound", "There is no such tool, or none that you may try.")
    return tool


async def _acting_as(request: PageRequest, tool: Tool) -> ActingAs:
    for each in (await rights_of(request)).choices(tool):
        if each.key == request.form.get("as"):
            return each
    raise Denied("You may not call this tool as that agent, or for that user.")


async def _health(request: PageRequest, tool: Tool) -> dict[str, Any]:
    window = request.query(ToolQuery).window
    _, seen = await read_overview(
        request, lambda name: name == tool.name, slice(1), WINDOWS[window], tool.name
    )
    if not seen.tools:
        raise HttpProblem(404, "NotFound", "This tool has just been removed.")
    return {"view": seen.tools[0], "warnings": seen.warnings, "window": window, "windows": WINDOWS}


def _edited(form: dict[str, str]) -> dict[str, str]:
    """The limits that were changed in this form. Someone else may have set the others since it was loaded."""
    typed = {name: form.get(name, "").strip() for name in _LIMITS}
    return {name: text for name, text in typed.items() if text != form.get(f"was:{name}", "")}


def _changes(action: str | None, edited: dict[str, str]) -> dict[str, Any]:
    if action in ("pause", "resume"):
        return {"paused": action == "pause"}
    if action == "reset":
        return {"reset": True}
    if action != "limits":
        raise ReachError("Choose to pause, resume, set limits or reset them.")
    given = {name: (_concurrency if name == "concurrency" else _rates)(text) for name, text in edited.items()}
    return given | {"restore": tuple(given)}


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
    page("/tools/{name}", form_bytes=CALL_BYTES, get=show, post=try_it),
    page("/tools/{name}/files", put=upload),
    page("/tools/{name}/steer", "team admins", post=steer),
]
