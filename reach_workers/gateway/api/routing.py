"""A route is declared once, as an `ApiRoute`, which both serves it and describes it in OpenAPI.

Its structs are the ones that the Python client encodes and decodes, so the document cannot drift from them.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from reach_workers.calls import Progress, Result
from reach_workers.client.transport import EVENT_STREAM, JSON_LINES
from reach_workers.errors import ReachError
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import (
    SMALL_BYTES,
    Headers,
    JsonReply,
    error_reply,
    read_as,
    read_body,
    read_headers,
    read_object,
    read_query,
    refuse_query,
)
from reach_workers.gateway.services import Services, services_of

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
# Tools read the schema of an event stream as that of one event.
_EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("event", "data", "id")}}
_MEANINGS = {
    400: "The request is malformed.",
    401: "The key or token is missing or not valid.",
    403: "The key or token does not allow this.",
    404: "There is no such thing.",
    409: "The call no longer awaits a decision, the event's id is taken, or files have no shared store.",
    413: "The request is too large, or nested too deeply.",
    503: "Redis, the database or the token issuer is away.",
}


class ApiRequest(NamedTuple):
    """What a handler gets: the request, authenticated and parsed."""

    services: Services
    identity: Identity
    path: dict[str, str]
    headers: Headers
    query: Any
    body: Any


@dataclass(frozen=True)
class ApiRoute:
    """`handler` returns a value of type `reply`, or an ASGI response. Its docstring is the description."""

    method: str
    path: str
    handler: Callable[[ApiRequest], Awaitable[Any]]
    reply: Any
    query: type[msgspec.Struct] | None = None
    body: type[msgspec.Struct] | None = None
    errors: tuple[int, ...] = ()  # besides those that follow from the other fields
    headers: dict[str, Any] = field(default_factory=dict)  # name -> annotated type
    streams_progress: bool = False
    streams_events: bool = False
    body_bytes: int = SMALL_BYTES
    needs_key: bool = True
    takes_bytes: bool = False  # the handler's response reads the body itself

    async def serve(self, request: Request) -> ASGIApp:
        try:
            answer = await self.handler(await self._read(request))
        except ReachError as error:
            return JsonReply(*error_reply(error))
        return answer if callable(answer) else JsonReply(200, answer)

    async def _read(self, request: Request) -> ApiRequest:
        services, identity, body = services_of(request), Identity(), None
        headers = read_headers(request.scope)
        if self.needs_key:
            identity = await services.authenticate(headers)
        if self.body:
            text = await read_body(request.receive, headers, self.body_bytes)
            refuse_query(request.scope)
            body = read_as(read_object(text.strip() or b"{}"), self.body)
        query = self.query and read_query(request.scope, self.query)
        return ApiRequest(services, identity, request.path_params, headers, query, body)


def starlette_routes(routes: list[ApiRoute]) -> list[Route]:
    """One for each path, so that a 405 lists all of that path's methods."""

    def for_path(path: str) -> Route:
        by_method = {route.method: route for route in routes if route.path == path}

        async def endpoint(request: Request) -> ASGIApp:
            return await by_method["GET" if request.method == "HEAD" else request.method].serve(request)

        return Route(path, endpoint, methods=list(by_method))

    return [for_path(path) for path in dict.fromkeys(route.path for route in routes)]


def openapi_document(routes: list[ApiRoute], public_url: str) -> Json:
    schemas: Json = {}
    paths: Json = {}
    for route in routes:
        path = _PARAMETER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _describe(route, schemas)
    bearer = {"type": "http", "scheme": "bearer", "description": "An API key, or a JWT from the OIDC issuer."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Reach Workers gateway", "version": version("reach-workers")},
        "servers": [{"url": public_url}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"bearer": bearer}},
    }


def _describe(route: ApiRoute, schemas: Json) -> Json:
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    described = {
        "operationId": route.handler.__name__,
        "summary": summary,
        "description": description.replace("\n", " "),
        "security": [{"bearer": []}] if route.needs_key else [],
        "parameters": _parameters(route, schemas),
        "responses": _responses(route, schemas),
    }
    if route.body:
        required = any(field.required for field in msgspec.structs.fields(route.body))
        described["requestBody"] = {"required": required, "content": _content(route.body, schemas)}
    if route.takes_bytes:
        described["requestBody"] = {"required": False, "content": _content(bytes, schemas)}
    return described


def _parameters(route: ApiRoute, schemas: Json) -> list[Json]:
    path = {name: {"type": "string", "minLength": 1} for name in _PARAMETER.findall(route.path)}
    headers = {name: _schema(kind, schemas) for name, kind in route.headers.items()}
    query = {}
    if route.query:
        query = msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"]
    places = {"path": path, "query": query, "header": headers}
    return [
        {"name": name, "in": place, "required": place == "path", "schema": _never_null(schema)}
        for place, named in places.items()
        for name, schema in named.items()
    ]


def _never_null(schema: Json) -> Json:
    """A query string has no null: an optional parameter is left out."""
    options: list[Json] = schema.get("anyOf", [schema])
    return next(option for option in options if option.get("type") != "null")


def _responses(route: ApiRoute, schemas: Json) -> Json:
    content = _content(route.reply, schemas)
    if route.streams_progress:
        content[JSON_LINES] = {"schema": {"anyOf": [_schema(each, schemas) for each in (Progress, Result)]}}
    if route.streams_events:
        content[EVENT_STREAM] = {"schema": _EVENT}
    statuses = {
        *route.errors,
        *((401, 503) if route.needs_key else ()),
        *((400,) if route.query else ()),
        *((400, 413) if route.body else ()),
        *((404,) if "{" in route.path else ()),
    }
    failures = {
        str(status): {"description": _MEANINGS[status], "content": _content(Result, schemas)}
        for status in sorted(statuses)
    }
    return {"200": {"description": "The request was understood.", "content": content}} | failures


def _content(kind: Any, schemas: Json) -> Json:
    if kind is bytes:
        return {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    return {"application/json": {"schema": _schema(kind, schemas)}}


def _schema(kind: Any, schemas: Json) -> Json:
    (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    schemas.update(components)
    return schema
