"""The OpenAPI document, and the page that shows it."""

from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from reach_workers.console.layout import Visit, page

Schema = dict[str, Any]

_BOUNDS = {"minimum": "at least", "maximum": "at most", "maxLength": "length at most", "pattern": "matches"}


def routes(openapi: Schema) -> list[Route]:
    async def as_json(visit: Visit) -> Response:
        return JSONResponse(openapi)

    async def as_page(visit: Visit) -> Response:
        return visit.render("docs.html", api=openapi, alternatives=_alternatives, bounds=_bounds)

    return [page("/openapi.json", "key holders", get=as_json), page("/docs", "key holders", get=as_page)]


def _alternatives(schema: Schema) -> list[Schema]:
    options: list[Schema] = schema.get("anyOf", [schema])
    return options


def _bounds(schema: Schema) -> str:
    merged = {name: value for each in (*_alternatives(schema), schema) for name, value in each.items()}
    notes = [f"{words} {merged[name]}" for name, words in _BOUNDS.items() if name in merged]
    if merged.get("default") not in (None, "", {}):
        notes.append(f"default {str(merged['default']).lower()}")
    return " ".join(filter(None, (merged.get("description"), f"({', '.join(notes)})" if notes else "")))
