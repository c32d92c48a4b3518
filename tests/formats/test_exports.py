import json
import re
from typing import Literal

import anthropic.types
import jsonschema_rs
import mcp.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest
from google.genai import types as gemini

from reach_workers.catalog.definitions import Tool
from reach_workers.client.formats import FORMATS, export, read_tool_calls
from tests.support.fleet import Fleet
from tests.support.programs import shared_data
from tests.support.upstream import Upstream


class Node(pydantic.BaseModel):
    kind: Literal["leaf"]
    children: "list[Node]" = pydantic.Field(max_length=5000)
    parent: "Node | None" = None


class Arguments(pydantic.BaseModel):
    tree: Node = pydantic.Field(description="Where to start.")
    size: tuple[int, int] | None = None
    code: str = pydantic.Field("A", pattern="^[A-Z]$")


NESTED = Arguments.model_json_schema()
EITHER = {
    "anyOf": [
        {"$ref": "#/definitions/ById"},
        {
            "properties": {"key": {"type": "string"}, "name": {"$ref": "#/anyOf/1/properties/key"}},
            "required": ["name"],
        },
    ],
    "definitions": {
        "ById": {"properties": {"id": {"type": "integer"}, "key": {"type": "integer"}}, "required": ["id"]}
    },
}
PROVIDERS = [each for each in FORMATS if each != "mcp"]


def tool(schema=NESTED, level="L1", **fields):
    return Tool(
        name="orders.get", description="Look up.", input_schema=schema, level=level, scope="s", **fields
    )


def entry(format, each):
    [exported] = export([("orders__get", each)], format)
    return exported["function_declarations"][0] if format == "gemini" else exported.get("function", exported)


def schema_for(format, schema):
    exported = entry(format, tool(schema))
    return next(value for key, value in exported.items() if re.search("parameters|[sS]chema", key))


@pytest.mark.parametrize("schema", [NESTED, EITHER, {}])
@pytest.mark.parametrize(
    ("format", "sdk_type"),
    [
        ("openai", openai.types.chat.ChatCompletionFunctionToolParam),
        ("openai-responses", openai.types.responses.FunctionToolParam),
        ("anthropic", anthropic.types.ToolParam),
        ("gemini", gemini.Tool),
        ("mcp", mcp.types.Tool),
    ],
)
def test_each_sdk_accepts_its_export_and_knows_every_key(format, sdk_type, schema):
    [exported] = export([("orders__get", tool(schema))], format)
    adapter = pydantic.TypeAdapter(sdk_type)
    read = adapter.validate_python(exported)
    assert adapter.dump_python(read, exclude_unset=True, by_alias=format == "mcp") == exported


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_sees_the_alias_and_when_to_use_the_tool(format):
    exported = entry(format, tool(when_to_use="The user asks."))
    assert exported["name"] == ("orders.get" if format == "mcp" else "orders__get")
    assert exported["description"] == "Look up.\n\nWhen to use: The user asks."
    assert export([], format) == []


@pytest.mark.parametrize("format", FORMATS)
def test_recursive_definitions_survive_and_the_catalog_is_not_shared(format):
    before, schema = json.dumps(NESTED), schema_for(format, NESTED)
    validator = jsonschema_rs.validator_for(schema, offline=True)
    leaf = {"kind": "leaf", "children": [], "parent": None}
    assert validator.is_valid({"tree": leaf | {"children": [leaf]}, "size": [1, 2]})
    assert not validator.is_valid({"tree": leaf | {"parent": leaf | {"kind": "twig"}}})
    schema["$defs"]["Node"]["required"].clear()
    assert json.dumps(NESTED) == before


@pytest.mark.parametrize("format", PROVIDERS)
def test_alternatives_at_the_root_become_one_plain_object(format):
    schema = schema_for(format, EITHER)
    assert schema.keys() == {"type", "properties", "description", "$defs"}
    assert '[["id"],["name"]]' in schema["description"]
    validator = jsonschema_rs.validator_for(schema, offline=True)
    assert validator.is_valid({"id": 1, "key": 2})
    assert validator.is_valid({"name": "a", "key": "b"})
    assert not validator.is_valid({"name": 1})


def test_openai_gets_items_on_every_array_and_strict_stated():
    assert schema_for("openai", NESTED)["properties"]["size"]["anyOf"][0]["items"] == {}
    assert entry("openai-responses", tool())["strict"] is False


def test_gemini_gets_lone_references_optional_cycles_and_the_rest_in_words():
    schema = schema_for("gemini", NESTED)
    tree, code, node = schema["properties"]["tree"], schema["properties"]["code"], schema["$defs"]["Node"]
    assert tree == {"description": "Where to start.", "anyOf": [{"$ref": "#/$defs/Node"}]}
    assert code == {"title": "Code", "type": "string", "description": '(default: "A", pattern: "^[A-Z]$")'}
    assert (schema["required"], node["required"]) == (["tree"], ["kind"])
    assert node["properties"]["kind"]["enum"] == ["leaf"]


def test_gemini_gets_joined_objects_as_one_even_when_they_refer_to_themselves():
    joined = {"allOf": [{"$ref": "#/$defs/Pet"}, {"properties": {"age": {"type": "integer"}}}]}
    schema = {"properties": {"pet": joined}, "$defs": {"Pet": {"properties": {"friend": joined}}}}
    lowered = schema_for("gemini", schema)
    assert lowered["properties"]["pet"]["properties"].keys() == {"friend", "age"}
    assert "allOf" not in json.dumps(lowered)


def test_argument_names_that_anthropic_refuses_go_there_and_back():
    names = ["$filter", "created[gt]", "城市", "a.b", "x..24", "收货地址所在的城市", "n" * 65]
    schema = schema_for("anthropic", {"properties": {name: {} for name in names}, "required": names})
    assert all(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name) for name in schema["properties"])
    given = dict.fromkeys(schema["required"], 1)
    given["x.."] = dict.fromkeys(schema["properties"]["x.."]["required"], 1)
    block = {"type": "tool_use", "id": "1", "name": "t", "input": given}
    assert list(read_tool_calls(block).calls[0].arguments) == names


@pytest.mark.parametrize("format", PROVIDERS)
def test_lowering_never_refuses_what_the_public_test_suite_accepts(format):
    checked = 0
    for path in sorted(shared_data("json-schema/tests/draft2020-12").glob("*.json")):
        for case in json.loads(path.read_text()):
            text = json.dumps(case["schema"])
            if any(word in text for word in ("$id", "$anchor", "$dynamic", "localhost", '"$ref": "http')):
                continue
            # Each schema becomes that of one argument, so its pointers move with it.
            inner = json.loads(text.replace('"$ref": "#', '"$ref": "#/properties/value'))
            validator = jsonschema_rs.validator_for(
                schema_for(format, {"properties": {"value": inner}}), offline=True
            )
            for test in case["tests"]:
                if test["valid"] and "$ref" not in json.dumps(test["data"]):
                    assert validator.is_valid({"value": test["data"]}), (path.name, case["description"])
                    checked += 1
    assert checked > 500


@pytest.mark.parametrize(
    ("level", "hints"), [("L1", (True, False)), ("L2", (False, False)), ("L3", (False, True))]
)
def test_mcp_annotations_follow_the_level(level, hints):
    annotations = mcp.types.Tool.model_validate(entry("mcp", tool(level=level))).annotations
    assert (annotations.read_only_hint, annotations.destructive_hint) == hints


def test_an_unknown_format_is_refused_with_the_valid_ones():
    with pytest.raises(ValueError, match="openai, openai-responses, anthropic, gemini, mcp"):
        export([], "claude")


@pytest.mark.parametrize("format", PROVIDERS)
@pytest.mark.parametrize("pattern", [r"^[\p{L} ]+$", "^(?!x).+$", "^(?<year>.+)$", "[[:alpha:]]", r"(.)\1"])
def test_a_pattern_that_only_some_engines_read_moves_into_the_description(format, pattern):
    names = {"type": "array", "items": {"type": "string", "pattern": pattern}}
    exported = schema_for(format, {"properties": {"names": names}})["properties"]["names"]["items"]
    assert exported == {"type": "string", "description": f"(pattern: {json.dumps(pattern)})"}


@pytest.mark.parametrize("format", ["openai", "openai-responses", "anthropic"])
def test_a_plain_pattern_stays_and_repeated_values_go(format):
    plain = {"pattern": r"^(?:\(?\d+\)?|\\p)$"}
    repeats = {"type": ["object", "object"], "required": ["a", "a"], "enum": [1, True, 1, "1"]}
    exported = schema_for(format, {"properties": {"plain": plain, "repeats": repeats}})["properties"]
    assert exported["plain"] == plain
    assert (
        json.dumps(exported["repeats"]) == '{"type": ["object"], "required": ["a"], "enum": [1, true, "1"]}'
    )


@pytest.mark.parametrize("format", PROVIDERS)
def test_a_removed_pattern_never_makes_a_schema_accept_less(format):
    letters = {"pattern": r"^\p{L}+$"}
    properties = {
        "code": {"not": letters},
        "either": {"oneOf": [letters, {"pattern": "^[0-9]+$"}]},
        "labels": {"patternProperties": {letters["pattern"]: {}}, "additionalProperties": False},
    }
    validator = jsonschema_rs.validator_for(schema_for(format, {"properties": properties}), offline=True)
    assert validator.is_valid({"code": "1", "either": "1", "labels": {"é": 1}})


def test_a_fleet_exports_an_imported_schema_cleanly_and_still_enforces_it(tmp_path):
    schemas = {"name": {"type": "string", "pattern": r"^[\p{L} ]+$"}, "kind": {"enum": ["a", "a", "b"]}}
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in schemas.items()]
    find = {"operationId": "find", "parameters": parameters, "responses": {"200": {"description": "ok"}}}
    document = {"openapi": "3.0.3", "info": {"title": "t", "version": "1"}, "paths": {"/x": {"get": find}}}
    with Upstream() as api:
        registry = f"""
            agents: {{bot: {{scopes: ["api.*"]}}}}
            upstreams: {{api: {{openapi: specs/api.json, base_url: "http://{api.address}"}}}}
        """
        with Fleet(tmp_path, {"api.yaml": registry, "specs/api.json": json.dumps(document)}) as fleet:
            fleet.worker()
            reach = fleet.client()
            [exported] = reach.tools(group="api", format="openai")
            properties = exported["function"]["parameters"]["properties"]
            assert "pattern" not in properties["name"]
            assert properties["kind"]["enum"] == ["a", "b"]
            assert reach.call("api.find", {"name": "Zoë"}).status == "success"
            assert reach.call("api.find", {"name": "R2"}).error.type == "ValidationError"
