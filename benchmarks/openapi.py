"""Import rates and load times of OpenAPI documents: `python -m benchmarks.openapi`."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import yaml

from reach_workers.catalog.schemas import compile_schema
from reach_workers.registry.loading import read_registry

PUBLIC = Path(__file__).parents[2] / "shared" / "data" / "openapi"
METHODS = {"get", "put", "post", "delete", "options", "head", "patch", "trace", "query"}
OPERATIONS = 1000
RUNS = 3


def load(document):
    """Seconds from the files on disk to checked tools, and those tools."""
    with tempfile.TemporaryDirectory() as folder:
        upstream = {"openapi": str(document), "base_url": "http://127.0.0.1:9"}
        Path(folder, "api.yaml").write_text(json.dumps({"upstreams": {"api": upstream}}))
        began = time.perf_counter()
        registry = read_registry(Path(folder), {})
        bindings = registry.parts["upstream:api"].resolve()
        registry.check({"upstream:api": bindings})
        return time.perf_counter() - began, bindings


def report(label, document, operations):
    runs = [load(document) for _ in range(RUNS)]
    bindings = runs[0][1]
    schemas = [each.operation.tool.input_schema for each in bindings]
    for schema in schemas:
        compile_schema(schema)
    largest = max(
        (len(json.dumps(each, separators=(",", ":"), ensure_ascii=False)) for each in schemas), default=0
    )
    sandboxes = len({repr(each.sandbox) for each in bindings})
    print(
        f"{label:<52} {document.stat().st_size / 1e6:5.2f} MB  {len(bindings):>4} of {operations:>4} imported"
        f"  {statistics.median(seconds for seconds, _ in runs):5.2f} s  {sandboxes} sandbox"
        f"  largest schema {largest:,} characters"
    )


def count_operations(document):
    paths = yaml.load(document.read_bytes(), yaml.CBaseLoader).get("paths", {})
    return sum(
        len(METHODS & item.keys()) + len(item.get("additionalOperations", ())) for item in paths.values()
    )


def synthetic(links):
    """Resources of 20 fields and five operations. Each refers to `links` others, so all reach all."""
    chance, count = random.Random(1), OPERATIONS // 5
    schemas, paths = {}, {}
    for number in range(count):
        fields = {
            f"field_{n}": {
                "type": "string",
                "maxLength": 80,
                "description": f"Field {n} of resource {number}.",
            }
            for n in range(20)
        }
        fields |= {f"link_{n}": _reference(chance.randrange(count)) for n in range(links)}
        schemas[f"Resource{number}"] = {"type": "object", "required": ["field_0"], "properties": fields}
        paths[f"/resources{number}"] = {
            method: _operation(method, number, "all") for method in ("get", "post")
        }
        paths[f"/resources{number}/{{id}}"] = {
            "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}],
            **{method: _operation(method, number, "one") for method in ("get", "put", "delete")},
        }
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def _reference(number):
    return {"$ref": f"#/components/schemas/Resource{number}"}


def _operation(method, number, which):
    content = {"content": {"application/json": {"schema": _reference(number)}}}
    query = [
        {"name": name, "in": "query", "schema": {"type": "string"}} for name in ("fields", "sort", "cursor")
    ]
    return {
        "operationId": f"{method}_{which}_{number}",
        "summary": f"{method} {which} of resource {number}",
        "tags": [f"resource{number}"],
        "responses": {"200": {"description": "The resource.", **content}},
        **(
            {"requestBody": {"required": True, **content}}
            if method in ("post", "put")
            else {"parameters": query}
        ),
    }


def main():
    for document in sorted([*PUBLIC.glob("*/*.json"), *PUBLIC.glob("*/*.yaml")]):
        report(str(document.relative_to(PUBLIC)), document, count_operations(document))
    with tempfile.TemporaryDirectory() as folder:
        for label, links in (("separate schemas", 0), ("schemas that all reach each other", 3)):
            text = json.dumps(synthetic(links), indent=2)
            for suffix, content in (
                ("json", text),
                ("yaml", yaml.dump(json.loads(text), Dumper=yaml.CSafeDumper)),
            ):
                (document := Path(folder, f"large.{suffix}")).write_text(content)
                report(f"synthetic {suffix}, {label}", document, OPERATIONS)


if __name__ == "__main__":
    main()
