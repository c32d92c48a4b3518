"""A document's schemas, as a model sees them and admission checks them."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reach_workers.catalog.schemas import compile_schema
from tests.openapi.support import (
    NUMBER,
    TEXT,
    Api,
    body,
    document,
    operation,
    parameter,
    record,
    ref,
    with_body,
)

CLOSED = {"additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"nullable": True, "enum": ["a"]}, [None, "a"], ["b"]),
        (TEXT | {"x-nullable": True}, [None], [1]),
        ({"allOf": [ref("Text")], "nullable": True}, [None, "a"], [1]),
        ({"oneOf": [TEXT, NUMBER], "nullable": True}, [None, 1], [[]]),
        ({"type": ["string", None]}, [None, "a"], [1]),
        (NUMBER | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
        (NUMBER | {"maximum": 1, "exclusiveMaximum": False}, [1], [2]),
        (NUMBER | {"exclusiveMaximum": 1}, [0], [1]),
        (TEXT | {"pattern": r"^[\w-.]+\Z", "maxLength": "3"}, ["a.b"], ["long"]),
        (TEXT | {"pattern": "/^a+$/"}, ["aa"], [1]),
        (TEXT | {"pattern": "^a+$"}, ["aa"], ["b"]),
        (TEXT | {"enum": [1, 2]}, ["1"], ["3"]),
        ({"type": "Int"}, [1], ["a"]),
        ({"oneOf": [record(a=TEXT), record(b=TEXT)]}, [{"a": "1"}], [1]),
        ({"oneOf": [{"const": 1, "title": "ONE"}, {"const": 2}]}, [2], [3]),
        ({"allOf": [record("a", a=TEXT) | CLOSED, record(b=TEXT)]}, [{"a": "1", "b": "2"}], [{"b": "2"}]),
        (record("id", id=TEXT | {"readOnly": True}), [{}], [1]),
        ({"type": "array", "prefixItems": [TEXT], "items": NUMBER}, [["a", 1]], [[1], ["a", "b"]]),
        (record(**{"$ref": TEXT, "nullable": NUMBER}), [{"$ref": "a"}], [{"nullable": "a"}]),
    ],
)
def test_a_schema_keeps_its_meaning(tmp_path, schema, good, bad):
    api = with_body(tmp_path, record(x=schema), {"Text": TEXT})
    assert [api.accepts("t", x=each) for each in good + bad] == [True] * len(good) + [False] * len(bad)


def test_an_all_of_body_is_spread_without_its_read_only_fields(tmp_path):
    schemas = {"Base": record("id", "name", id=ref("Id"), name=TEXT), "Id": NUMBER | {"readOnly": True}}
    api = with_body(tmp_path, {"allOf": [ref("Base"), record("age", age=NUMBER)]}, schemas)
    assert api.tools["t"].input_schema == record("name", "age", name=TEXT, age=NUMBER) | CLOSED


def test_the_default_of_an_optional_input_is_only_described(tmp_path):
    usual = NUMBER | {"default": 5}
    inputs = parameter("a", schema=usual, required=True), parameter("b", schema=usual)
    api = Api(tmp_path, document({"/t": {"get": operation("t", *inputs)}}))
    assert api.arguments("t") == {"a": usual, "b": NUMBER | {"description": "Default: 5."}}


def test_a_query_value_may_be_empty_only_where_the_document_allows_it(tmp_path):
    inputs = parameter("a"), parameter("b", allowEmptyValue=True)
    api = Api(tmp_path, document({"/t": {"get": operation("t", *inputs)}}))
    assert (api.accepts("t", a=""), api.accepts("t", b="")) == (False, True)


def test_a_required_form_field_cannot_be_what_a_form_leaves_out(tmp_path):
    schema = record("a", a={"type": "array", "nullable": True})
    api = with_body(tmp_path, schema, kind="application/x-www-form-urlencoded")
    assert [api.accepts("t", a=each) for each in (None, [], [1])] == [False, False, True]


def test_names_that_providers_refuse_are_respelled(tmp_path):
    inputs = map(parameter, ("Sent<", "Sent>", "$top", "top", "a[b]"))
    api = Api(tmp_path, document({"/t": {"get": operation("t", *inputs)}}))
    assert list(api.arguments("t")) == ["Sent_lt", "Sent_gt", "query_top", "top", "a_b"]


def test_a_recursive_schema_is_checked_at_any_depth(tmp_path):
    api = with_body(
        tmp_path, ref("Tree"), {"Tree": record(name=TEXT, twigs={"type": "array", "items": ref("Tree")})}
    )

    def tree(leaf, depth=25):
        return {"twigs": [tree(leaf, depth - 1)]} if depth else {"name": leaf}

    assert api.accepts("t", **tree("a"))
    assert not api.accepts("t", **tree(1))
    assert len(json.dumps(api.tools["t"].input_schema)) < 600


def test_a_parent_may_list_the_children_that_extend_it(tmp_path):
    schemas = {
        "Pet": record("kind", kind=TEXT) | {"oneOf": [ref("Cat"), ref("Dog")], "discriminator": {}},
        "Cat": {"allOf": [ref("Pet"), record("lives", lives=NUMBER)]},
        "Dog": {"allOf": [ref("Pet"), record("bark", bark=TEXT)]},
    }
    api = with_body(tmp_path, ref("Pet"), schemas)
    assert api.accepts("t", body={"kind": "cat", "lives": 9})
    assert not api.accepts("t", body={"kind": "cat"})


def branching(level):
    return record("k0", **{f"k{n}": ref(f"L{level + 1}_{n}") for n in range(12)}) | CLOSED


def nested(depth):
    return (
        {"k0": nested(depth - 1), "k11": {"k0": nested(0)} if depth == 2 else nested(depth - 1)}
        if depth
        else "leaf"
    )


WORDY = TEXT | {"description": "word " * 2000}
VAST = {
    "wide": (record(**{f"field_{n}": WORDY for n in range(500)}) | CLOSED, {"body": {"field_499": "a"}}),
    "many arguments": (record(**{f"field_{n}": WORDY for n in range(150)}), {"field_149": "a"}),
    "long enum": (record(x=TEXT | {"enum": [f"v{n}" for n in range(9000)]}), {"x": "v8999"}),
    "many branches": (record(x={"oneOf": [record(f"k{n}") for n in range(3000)]}), {"x": {"k2999": 1}}),
    "deep": (ref("L0_0"), nested(8)),
}


@pytest.mark.parametrize("name", VAST)
def test_a_vast_schema_is_bounded_and_refuses_nothing_valid(tmp_path, name):
    schema, valid = VAST[name]
    schemas = {
        f"L{level}_{n}": branching(level) if level < 8 else TEXT for level in range(9) for n in range(12)
    }
    api = with_body(tmp_path, schema, schemas)
    assert len(json.dumps(api.tools["t"].input_schema, separators=(",", ":"), ensure_ascii=False)) < 23_000
    assert api.accepts("t", **valid)


KEYS = """type format enum const default example examples pattern minimum exclusiveMinimum multipleOf
maxLength required properties patternProperties additionalProperties items prefixItems allOf anyOf oneOf
nullable readOnly description name in schema content style explode encoding title contentMediaType url a"""
WORDS = ["string", "object", "array", "file", "binary", "query", "header", "body", "formData", "a", "[", ""]
JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 2.5, 10**30, float("inf"), ref("A"), ref("B"), *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=5)
    ),
    max_leaves=15,
)


@settings(max_examples=100, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(JUNK, JUNK, JUNK)
def test_a_malformed_operation_is_imported_or_named(tmp_path, a, b, c):
    operations = {
        "/a": {"post": operation("a", parameter("p", schema=c), requestBody=body(ref("A")))},
        "/b": {
            "post": operation(
                "b", requestBody=body(record(x=ref("A"), y=ref("B")), "multipart/form-data", encoding=c)
            )
        },
        "/c": {"post": operation("c", c, requestBody=a, responses=b, servers=c, tags=a, consumes=b)},
    }
    api = Api(tmp_path, document(operations, {"A": a, "B": b}))
    assert len(api.tools) + len(api.warnings) == 3
    for tool in api.tools.values():
        compile_schema(json.loads(json.dumps(tool.input_schema))).is_valid({"body": {}, "x": 1, "y": [{}]})
