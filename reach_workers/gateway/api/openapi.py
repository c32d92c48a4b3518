"""The OpenAPI document, from the operations and the structs that they really decode and encode."""

import inspect
import re
from importlib.metadata import version
from typing import Any

import msgspec

from reach_workers.calls import Progress, Result
from reach_workers.client.transport import EVENT_STREAM, JSON_LINES
from reach_workers.gateway.api.operation import Operation

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}")
# Tools read the schema of an event stream as that of one event.
_EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("event", "data", "id")}}
_MEANINGS = {
    400: "The request is malformed.",
    401: "The key or token is missing or not valid.",
    403: "The key or token does not allow this.",
    404: "There is no such thing.",
    409: "The call no longer awaits a decision, or the event's id is taken.",
    413: "The request is too large, or nested too deeply.",
    503: "Redis, the database or the token issuer is away.",
}


def document(operations: list[Operation], public_url: str) -> Json:
    schemas: Json = {}
    paths: Json = {}
    for operation in operations:
        path = _PARAMETER.sub(r"{\1}", operation.path)
        paths.setdefault(path, {})[operation.method.lower()] = _describe(operation, schemas)
    bearer = {"type": "http", "scheme": "bearer", "description": "An API key, or a JWT from the OIDC issuer."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Reach Workers gateway", "version": version("reach-workers")},
        "servers": [{"url": public_url}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"bearer": bearer}},
    }


def _describe(operation: Operation, schemas: Json) -> Json:
    summary, _, description = (inspect.getdoc(operation.handler) or "").partition("\n\n")
    described = {
        "operationId": operation.handler.__name__,
        "summary": summary,
        "description": description.replace("\n", " "),
        "security": [{"bearer": []}] if operation.needs_key else [],
        "parameters": _parameters(operation, schemas),
        "responses": _responses(operation, schemas),
    }
    if operation.body:
        required = any(field.required for field in msgspec.structs.fields(operation.body))
        described["requestBody"] = {"required": required, "content": _content(operation.body, schemas)}
    return described


def _parameters(operation: Operation, schemas: Json) -> list[Json]:
    path = {name: {"type": "string", "minLength": 1} for name in _PARAMETER.findall(operation.path)}
    headers = {name: _schema(kind, schemas) for name, kind in operation.headers.items()}
    query = {}
    if operation.query:
        query = msgspec.json.schema(operation.query)["$defs"][operation.query.__name__]["properties"]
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


def _responses(operation: Operation, schemas: Json) -> Json:
    content = _content(operation.reply, schemas)
    if operation.streams_progress:
        content[JSON_LINES] = {"schema": {"anyOf": [_schema(each, schemas) for each in (Progress, Result)]}}
    if operation.streams_events:
        content[EVENT_STREAM] = {"schema": _EVENT}
    statuses = {
        *operation.errors,
        *((401, 503) if operation.needs_key else ()),
        *((400,) if operation.query else ()),
        *((400, 413) if operation.body else ()),
        *((404,) if "{" in operation.path else ()),
    }
    failures = {
        str(status): {"description": _MEANINGS[status], "content": _content(Result, schemas)}
        for status in sorted(statuses)
    }
    return {"200": {"description": "The request was understood.", "content": content}} | failures


def _content(kind: Any, schemas: Json) -> Json:
    return {"application/json": {"schema": _schema(kind, schemas)}}


def _schema(kind: Any, schemas: Json) -> Json:
    (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    schemas.update(components)
    return schema
