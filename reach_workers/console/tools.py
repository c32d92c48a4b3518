"""The list of tools, and one tool's page: its health, its definition, the try-it form, pause and limits."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from starlette.responses import Response

from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Rate, Tool, read_rate
from reach_workers.catalog.schemas import is_closed, layers, properties, required
from reach_workers.client.formats import export
from reach_workers.console.calls import call_for, make_call, new_form_id, rights_of
from reach_workers.console.overview import ToolFilter, read_overview
from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.store.activity import WINDOWS

_TRY_SECONDS = 3  # after which the page follows the call by itself
_MOST_CONCURRENCY = 1_000_000

WHOLE = "arguments"  # the one field of a tool that does not list its arguments
_PREFIX = "argument:"
_MOST_FIELDS = 60


class ToolQuery(Struct):
    window: Literal["5m", "1h", "24h"] = "5m"


async def listing(request: PageRequest) -> Response:
    wanted, rights = request.query(ToolFilter), await rights_of(request)
    tools = (await request.services.session.admission()).catalog.tools.values()

    def render() -> Response:
        found = [
            tool for tool in tools if wanted.fits(tool.name) and (request.admin or rights.may_call(tool))
        ]
        found.sort(key=lambda tool: (tool.name.startswith(BUILT_IN_PREFIX), tool.name))
        return request.render("tools.html", tools=found[wanted.rows], matching=len(found), listing=wanted)

    return await asyncio.to_thread(render)


async def show(request: PageRequest, status: int = 200, **news: Any) -> Response:
    tool, admission = await _tool(request), await request.services.session.admission()
    values = {
        "tool": tool,
        "for_model": export([(admission.alias(tool.name), tool)], "openai")[0]["function"],
        "choices": list((await rights_of(request)).choices(tool)),
        "fields": fields_of(tool),
        "form_id": new_form_id(),
        "typed": request.form,
        "call_view": None,
        "problem": None,
    }
    if request.admin:
        values |= await _health(request, tool)
    return await request.render_in_thread("tool.html", status, **values | news)


async def try_it(request: PageRequest) -> Response:
    tool = await _tool(request)
    choices = (await rights_of(request)).choices(tool)
    acting_as = next((each for each in choices if each.key == request.form.get("as")), None)
    if not acting_as:
        raise Denied("You may not call this tool as that agent, or for that user.")
    call = call_for(request, tool, acting_as, arguments_from(request.form))
    return await show(request, call_view=await make_call(request, call, _TRY_SECONDS))


async def steer(request: PageRequest) -> Response:
    tool = await _tool(request)
    try:
        changes = _changes(request.form)
    except ReachError as error:
        return await show(request, 400, problem=str(error))
    await request.services.session.ledger.override(tool.name, request.identity.person or "", **changes)
    return request.redirect(f"/tools/{tool.name}")


async def _tool(request: PageRequest) -> Tool:
    """A tool that a person may not try does not exist for them."""
    tool = (await request.services.session.admission()).catalog.tools.get(request.http.path_params["name"])
    if not tool or not (request.admin or (await rights_of(request)).may_call(tool)):
        raise HttpProblem(404, "NotFound", "There is no such tool, or none that you may try.")
    return tool


async def _health(request: PageRequest, tool: Tool) -> dict[str, Any]:
    window = request.query(ToolQuery).window
    _, seen = await read_overview(
        request, lambda name: name == tool.name, slice(1), WINDOWS[window], tool.name
    )
    if not seen.tools:
        raise HttpProblem(404, "NotFound", "This tool has just been removed.")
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


class FormField(NamedTuple):
    """One argument in the try-it form. It goes to admission as text, which is read by the schema."""

    key: str
    name: str
    kind: str
    required: bool
    description: str
    choices: list[str]
    hint: str
    secret: bool


def fields_of(tool: Tool) -> list[FormField] | None:
    """None when the arguments are better typed as one JSON object."""
    named, needed = properties(tool.input_schema), required(tool.input_schema)
    if len(named) > _MOST_FIELDS or not (named or is_closed(tool.input_schema)):
        return None
    return [_field(tool, name, schema, name in needed) for name, schema in named.items()]


def arguments_from(form: Mapping[str, str]) -> Any:
    """A blank field is an argument that was left out."""
    if WHOLE in form:
        return form[WHOLE]
    return {key.removeprefix(_PREFIX): text for key, text in form.items() if key.startswith(_PREFIX)}


def _field(tool: Tool, name: str, schema: Any, needed: bool) -> FormField:
    parts = list(layers(schema))
    merged = {key: value for part in reversed(parts) for key, value in part.items()}
    types = (part.get("type", []) for part in parts)
    kinds = dict.fromkeys(kind for each in types for kind in ([each] if isinstance(each, str) else each))
    kind = " or ".join(each for each in kinds if each != "null") or "any"
    choices = [True, False] if kind == "boolean" else merged.get("enum", [])
    examples = merged.get("examples") or [merged.get("default")]
    return FormField(
        key=_PREFIX + name,
        name=name,
        kind=kind,
        required=needed,
        description=merged.get("description", ""),
        choices=[_as_text(each) for each in choices if each is not None],
        hint="" if examples[0] is None else _as_text(examples[0]),
        secret=name in tool.sensitive,
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


ROUTES = [
    page("/tools", get=listing),
    page("/tools/{name}", get=show, post=try_it),
    page("/tools/{name}/steer", "admins", post=steer),
]
