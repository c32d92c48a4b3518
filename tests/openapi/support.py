"""Small OpenAPI documents, and the tools that come of them."""

import json
from pathlib import Path

import pytest

from reach_workers.catalog.schemas import compile_schema
from reach_workers.registry.loading import read_registry
from tests.registry.registries import write

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "openapi"
needs_public_data = pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"there are no documents in {PUBLIC}")

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
BEARER = {"type": "bearer", "credential_env": "API_TOKEN"}
AGENTS = {"bot": {"scopes": ["*"], "acts_for": ["*"], "auto_approve": ["*"]}}


def document(paths, schemas=None, **more):
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas or {}}, **more}


def operation(name, *parameters, **more):
    return {"operationId": name, "parameters": list(parameters), **more}


def parameter(name, place="query", schema=TEXT, **more):
    return {"name": name, "in": place, "schema": schema, **more}


def body(schema, kind="application/json", required=True, **more):
    return {"required": required, "content": {kind: {"schema": schema, **more}}}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


class Api:
    """A document, imported as the upstream `api`. Text is saved as YAML, and a value as JSON."""

    def __init__(self, root, content, files=None, **upstream):
        as_json = isinstance(content, dict)
        file = "specs/api.json" if as_json else "specs/api.yaml"
        upstream = {"openapi": file, "base_url": "https://api.example/v1"} | upstream
        files = {file: json.dumps(content) if as_json else content, **(files or {})}
        files["api.yaml"] = json.dumps({"upstreams": {"api": upstream}})
        registry = read_registry(write(root, files), {})
        part = registry.parts["upstream:api"]
        registry.check({"upstream:api": part.resolve()})
        self.warnings = part.warnings
        self.bindings = {each.operation.tool.name.removeprefix("api."): each for each in part.resolve()}
        self.tools = {name: each.operation.tool for name, each in self.bindings.items()}
        self.urls = {name: each.operation.config["url"] for name, each in self.bindings.items()}

    def arguments(self, name):
        return self.tools[name].input_schema["properties"]

    def accepts(self, name, /, **arguments):
        return compile_schema(self.tools[name].input_schema).is_valid(arguments)


def with_body(root, schema, schemas=None, **more):
    """An API whose one tool, `t`, takes this body."""
    return Api(root, document({"/t": {"post": operation("t", requestBody=body(schema, **more))}}, schemas))


def registry_files(documents, upstreams):
    files = {f"specs/{name}.json": json.dumps(each) for name, each in documents.items()}
    return files | {"api.yaml": json.dumps({"upstreams": upstreams, "agents": AGENTS})}
