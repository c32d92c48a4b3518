"""All of the console's routes, and the page that shows the OpenAPI document."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Match, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from reach_workers.console import approvals, audit, calls, chat, connections, files, overview, sign_in, tools
from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import ReachError
from reach_workers.gateway import api
from reach_workers.gateway.api.routing import openapi_document
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import Services

Schema = dict[str, Any]

_BOUNDS = {"minimum": "at least", "maximum": "at most", "maxLength": "length at most", "pattern": "matches"}


def routes(services: Services) -> list[BaseRoute]:
    openapi = openapi_document(api.ROUTES, services.public_url)

    async def as_json(request: PageRequest) -> Response:
        return JSONResponse(openapi)

    async def as_page(request: PageRequest) -> Response:
        return request.render("docs.html", api=openapi, alternatives=_alternatives, bounds=_bounds)

    return [
        *(
            route
            for module in (overview, tools, calls, approvals, files, connections, audit, chat, sign_in)
            for route in module.ROUTES
        ),
        page("/openapi.json", "key holders", get=as_json),
        page("/docs", "key holders", get=as_page),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        _ForBrowsers("/{path:path}", page("/", "anyone", get=_no_such_page).endpoint, methods=["GET"]),
    ]


class _ForBrowsers(Route):
    """Takes what no other route does, but only from a browser: a program gets the API's JSON."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches(scope)
        path, wants_page = scope["path"], b"text/html" in dict(scope["headers"]).get(b"accept", b"")
        # The gateway first takes stray slashes off, and tries again.
        ours = match == Match.FULL and path == "/" + path.strip("/") and not path.startswith("/v1/")
        return (match, found) if ours and wants_page else (Match.NONE, {})


async def _no_such_page(request: PageRequest) -> Response:
    with suppress(ReachError):  # it only decides which links the page offers
        request.identity = await request.browser.identity()
        await request.find_rights()
    raise HttpProblem(404, "NotFound", "There is no page at this address.")


def _alternatives(schema: Schema) -> list[Schema]:
    options: list[Schema] = schema.get("anyOf", [schema])
    return options


def _bounds(schema: Schema) -> str:
    merged = {name: value for each in (*_alternatives(schema), schema) for name, value in each.items()}
    notes = [f"{words} {merged[name]}" for name, words in _BOUNDS.items() if name in merged]
    if merged.get("default") not in (None, "", {}):
        notes.append(f"default {str(merged['default']).lower()}")
    return " ".join(filter(None, (merged.get("description"), f"({', '.join(notes)})" if notes else "")))
