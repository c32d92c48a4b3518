import copy
import json
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID

import jsonschema_rs
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.calls import MAX_ARGUMENT_BYTES
from reach_workers.catalog.schemas import compile_schema
from tests.support.programs import shared_data

INTEGER, NUMBER, STRING, NULL = ({"type": name} for name in ("integer", "number", "string", "null"))
POINT = {"type": "object", "properties": {"x": INTEGER, "note": STRING}, "required": ["x"]}
TREE = {
    "type": "object",
    "properties": {"size": INTEGER, "child": {"anyOf": [{"$ref": "#/$defs/tree"}, NULL]}},
}
PETS = {
    "oneOf": [
        {"type": "object", "properties": {"kind": {"const": "cat"}, "tag": STRING}},
        {"type": "object", "properties": {"kind": {"const": "dog"}, "tag": INTEGER, "age": INTEGER}},
    ]
}
OPEN = {"type": "object"}


def taking(**properties):
    return {"type": "object", "properties": properties, "$defs": {"tree": TREE}}


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        (INTEGER, "5", 5),
        (INTEGER, "5.0", 5),
        (INTEGER, 5.0, 5),
        (INTEGER, "12345678901234567890123", 12345678901234567890123),
        (NUMBER, "19.90", 19.9),
        (STRING, 100023, "100023"),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, 2, "2"),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        (POINT, '{"x": "3", "note": null}', {"x": 3}),
        ({"anyOf": [POINT, NULL]}, '{"x": 3}', {"x": 3}),
        ({"anyOf": [INTEGER, NULL]}, None, None),
        (PETS, {"kind": "dog", "tag": 7, "age": "3"}, {"kind": "dog", "tag": 7, "age": 3}),
        ({"$ref": "#/$defs/tree"}, {"child": {"child": {"size": "1"}}}, {"child": {"child": {"size": 1}}}),
        (STRING, '{"x": 3}', '{"x": 3}'),
        ({"type": ["string", "integer"]}, "5", "5"),
        ({"anyOf": [POINT, STRING]}, '{"x": 3}', '{"x": 3}'),
    ],
)
def test_a_value_with_one_lossless_reading_is_converted(checker, schema, sent, meant):
    call, error = checker(taking(a=schema, other=INTEGER))({"a": sent, "other": "1"})
    assert error is None
    assert json.dumps(call.arguments) == json.dumps({"a": meant, "other": 1})


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (INTEGER, "5.5"),
        (INTEGER, "007"),
        (INTEGER, "1,000"),
        (INTEGER, True),
        (INTEGER, "true"),
        (NUMBER, "NaN"),
        (NUMBER, "1e999"),
        (NUMBER, "0.12345678901234567890123"),
        (STRING, 1.10),
        (STRING, True),
        ({"type": "boolean"}, 1),
        ({"enum": [1]}, "true"),
        ({"type": "array"}, "one"),
        ({"type": "array", "items": STRING}, [None]),
        ({"type": "object", "additionalProperties": STRING}, {"label": None}),
        ({"allOf": [INTEGER, STRING]}, 5),
        (PETS | {"oneOf": [taking(x=STRING, y=STRING), taking(x=INTEGER, y=INTEGER)]}, {"x": 1, "y": "2"}),
    ],
)
def test_a_value_with_no_reading_or_two_is_refused(checker, schema, sent):
    _, error = checker(taking(a=schema))({"a": sent})
    assert error.type == "ValidationError"


def test_null_for_an_optional_argument_of_a_read_counts_as_left_out(checker):
    admit = checker(taking(a=STRING, b=INTEGER | {"default": 3}, c=STRING) | {"required": ["c"]})
    assert admit({"a": None, "b": None, "c": "x"})[0].arguments == {"b": 3, "c": "x"}
    assert "'c' is required" in admit({"c": None})[1].message


def test_defaults_are_private_to_each_call(checker):
    admit = checker(taking(tags={"type": "array", "default": ["new"]}))
    admit({})[0].arguments["tags"].append("changed")
    assert admit({})[0].arguments == {"tags": ["new"]}


def test_a_default_that_its_schema_rejects_is_not_sent(checker):
    call, error = checker(taking(a=INTEGER | {"default": "auto"}, b=INTEGER | {"default": None}))({})
    assert (call.arguments, error) == ({}, None)


def test_an_invented_argument_gets_the_fields_and_an_example(checker):
    schema = taking(order_id=STRING | {"examples": ["SO-1"]}, page=INTEGER) | {"required": ["order_id"]}
    _, error = checker(schema)({"orderId": "SO-2"})
    assert (error.type, error.retryable) == ("ValidationError", False)
    assert error.support_fields == ["order_id", "page"]
    assert "no argument 'orderId' (did you mean 'order_id'?)" in error.message
    assert error.message.endswith('Example: {"order_id":"SO-1"}')


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (OPEN, True),
        (taking(a=STRING), False),
        (taking(a=STRING) | {"additionalProperties": False}, False),
        (taking(a=STRING) | {"additionalProperties": True}, True),
        (taking(a=STRING) | {"patternProperties": {"^ex": STRING}}, True),
        (taking(a=STRING) | {"anyOf": [{"properties": {"extra": STRING}}]}, True),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"properties": {"a": STRING}}}}, False),
    ],
)
def test_listed_properties_are_all_there_is_unless_the_schema_says_otherwise(checker, schema, allowed):
    assert (checker(schema)({"a": "x", "extra": "y"})[1] is None) == allowed


def test_alternatives_at_the_root_are_enforced_and_explained(checker):
    admit = checker(
        taking(id=INTEGER, mail=STRING) | {"anyOf": [{"required": ["id"]}, {"required": ["mail"]}]}
    )
    assert admit({"id": "4"})[0].arguments == {"id": 4}
    assert "'id' is required, or 'mail' is required" in admit({})[1].message


def test_errors_name_the_place_and_the_demand(checker):
    schema = taking(p={"anyOf": [POINT, NULL]}, size={"enum": list("SMLX")}, n={"maximum": 9})
    _, error = checker(schema)({"p": {"x": "many"}, "size": "huge", "n": 10})
    for part in ("p.x: must be of type integer", 'size: must be one of ["S","M","L","X"]', "maximum of 9"):
        assert part in error.message


@pytest.mark.parametrize(
    "schema",
    [
        INTEGER,
        {"enum": ["a"]},
        {"type": "object", "additionalProperties": False, "properties": {"a": {}}},
        {"type": "object", "additionalProperties": INTEGER},
        {"type": "object", "propertyNames": {"maxLength": 2}},
        {"type": "object", "unevaluatedProperties": False},
        {"anyOf": [{"additionalProperties": INTEGER}, {"additionalProperties": NULL}]},
        {"not": {}},
    ],
)
def test_errors_never_repeat_a_sensitive_value(checker, schema):
    call, error = checker(taking(card=schema), sensitive=("card",))({"card": {"hunter2": "hunter2"}})
    assert error.type == "ValidationError"
    assert "hunter2" not in repr(error)
    assert call.sensitive == ("card",)


def test_errors_stay_short(checker):
    admit = checker(taking(a={"type": "array", "items": {"enum": [f"option {n}" for n in range(500)]}}))
    for arguments in ({"a": ["x" * 500] * 500}, {f"{n}" * 300: 1 for n in range(500)}):
        assert len(admit(arguments)[1].message) <= 1500


@pytest.mark.parametrize(
    ("sent", "meant"), [(None, {}), ("", {}), ('{"a": 1}', {"a": 1}), (b'{"a": 1}', {"a": 1})]
)
def test_arguments_may_be_absent_or_json_text(checker, sent, meant):
    call, error = checker(OPEN)(sent)
    assert (call.arguments, error) == (meant, None)


@pytest.mark.parametrize("sent", ['{"a": {}, "a": {"n": 500}}', {"a": '{"a": 5, "a": 500}'}])
def test_json_text_that_gives_a_name_two_values_is_refused(checker, sent):
    _, error = checker(taking(a={"type": "object"}))(sent)
    assert "'a' twice" in error.message


def test_python_values_with_one_json_form_are_taken(checker):
    colour = Enum("Colour", {"RED": "red"})
    sent = {"day": date(2025, 1, 2), "sum": Decimal("9.50"), "id": UUID(int=0), "pair": (colour.RED, {1: 2})}
    call, _ = checker(taking(day=STRING, sum=NUMBER, id=STRING, pair={}))(sent)
    assert call.arguments == {
        "day": "2025-01-02",
        "sum": 9.5,
        "id": str(UUID(int=0)),
        "pair": ["red", {"1": 2}],
    }


def test_the_callers_object_is_never_changed_or_shared(checker):
    sent = {"p": {"x": "1"}}
    call, _ = checker(taking(p=POINT, n={"default": 1}))(sent)
    assert sent == {"p": {"x": "1"}}
    sent["p"]["x"] = 999
    assert call.arguments == {"p": {"x": 1}, "n": 1}


def cycle():
    value = {}
    value["a"] = value
    return value


def explosion():
    value = []
    for _ in range(60):
        value = [value, value]
    return {"a": value}


UNUSABLE = {
    "a list": ([1], "ValidationError"),
    "broken text": ('{"a": ', "ValidationError"),
    "NaN": ({"a": [float("nan")]}, "ValidationError"),
    "NaN in a long list": ({"a": [1, 2.5] * 20 + [float("nan")]}, "ValidationError"),
    "one text many times": ({"a": ["x" * 1_000_000] * 100_000}, "TooLarge"),
    "one huge integer many times": ({"a": [10**4000] * 100_000}, "TooLarge"),
    "NaN as text": ('{"a": NaN}', "ValidationError"),
    "infinity": ({"a": Decimal("inf")}, "ValidationError"),
    "an object": ({"a": object()}, "ValidationError"),
    "bytes": ({"a": b"x"}, "ValidationError"),
    "a surrogate": ({"a": "\ud800"}, "ValidationError"),
    "a surrogate key": ({"\ud800": 1}, "ValidationError"),
    "a surrogate in text": ('{"a": "\ud800"}', "ValidationError"),
    "clashing keys": ({1: 1, "1": 2}, "ValidationError"),
    "an endless integer": ({"a": 10**5000}, "ValidationError"),
    "long": ({"a": "x" * MAX_ARGUMENT_BYTES}, "TooLarge"),
    "long in bytes": ({"a": "物" * (MAX_ARGUMENT_BYTES // 2)}, "TooLarge"),
    "deep": (nested(65), "TooLarge"),
    "deep as text": ("[" * 100_000, "TooLarge"),
    "deep once converted": ({"o": json.dumps(nested(64))}, "TooLarge"),
    "a cycle": (cycle(), "TooLarge"),
    "shared references": (explosion(), "TooLarge"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_unusable_arguments_are_refused_and_the_call_can_still_be_audited(checker, case):
    sent, kind = UNUSABLE[case]
    call, error = checker(taking(a={}, o=OPEN))(sent)
    assert (error.type, call.arguments) == (kind, None)
    assert msgspec.json.encode([call, error])


def test_a_call_refused_for_another_reason_can_be_audited_too(checker):
    call, error = checker(OPEN)({"a": object()}, agent_id="stranger")
    assert (error.type, call.arguments) == ("Unauthorized", None)


def test_arguments_at_the_limits_pass(checker):
    assert checker(OPEN)(nested(64))[1] is None
    assert checker(OPEN)({"a": "x" * (MAX_ARGUMENT_BYTES - len('{"a":""}'))})[1] is None


def test_a_remote_reference_in_a_published_schema_fails_the_call(checker):
    assert checker({"$ref": "https://schemas.invalid/a.json"})({})[1].type == "InternalError"


VALUES = st.recursive(
    st.sampled_from([None, True, 1, 2.0, 2.5, "1", "2.5", "null", "[1]", '{"x": "1"}', "cat", "dog"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["x", "kind", "tag", "child", "size"]), inner, max_size=3)
    ),
    max_leaves=5,
)
MIXED = taking(n=INTEGER | {"default": 1}, s=STRING, p=POINT, pet=PETS, tree={"$ref": "#/$defs/tree"})


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.dictionaries(st.sampled_from(list(MIXED["properties"])), VALUES, max_size=2))
def test_what_is_admitted_fits_the_schema_and_is_admitted_again_unchanged(checker, sent):
    admit = checker(MIXED, bind={"owner": "user_id"})
    first, error = admit(sent, user_id="dana")
    if error:
        assert error.type == "ValidationError"
        return
    assert compile_schema(MIXED).is_valid(first.arguments)
    assert admit(copy.deepcopy(first.arguments), user_id="dana") == (first, None)


def test_the_schema_check_passes_the_json_schema_test_suite():
    suite = shared_data("json-schema")
    remotes = jsonschema_rs.Registry(
        [
            (f"http://localhost:1234/{path.relative_to(suite / 'remotes')}", json.loads(path.read_bytes()))
            for path in (suite / "remotes").rglob("*.json")
        ]
    )
    cases = [(group, case) for group in suite_groups() for case in group["tests"]]
    wrong = [
        (group["description"], case["description"])
        for group, case in cases
        if compile_schema(group["schema"], remotes).is_valid(case["data"]) != case["valid"]
    ]
    assert (len(cases), wrong) == (1299, [])


def test_admission_agrees_with_the_test_suite_or_makes_the_value_fit(checker):
    """Each schema is taken apart for conversion, and the suite has the strangest ones."""
    checked = 0
    for group in suite_groups():
        if "localhost:1234" in json.dumps(group["schema"]):
            continue
        own = group["schema"]
        schema = taking(a=own if isinstance(own, bool) else {"$id": "urn:own"} | own)
        for whole in (schema, own) if isinstance(own, dict) else (schema,):
            admit, validator = checker(whole), compile_schema(whole)
            for case in group["tests"]:
                call, error = admit({"a": case["data"]} if whole is schema else case["data"])
                assert error.type == "ValidationError" if error else validator.is_valid(call.arguments)
                assert not (error and case["valid"] and whole is schema)
                checked += 1
    assert checked > 2000


def test_recursive_alternatives_are_followed_to_the_deepest_level(checker):
    node = {"$ref": "#/$defs/node"}
    branches = [{"type": "object", "properties": {"op": {"const": op}, "of": node}} for op in ("not", "neg")]
    admit = checker({"properties": {"a": node}, "$defs": {"node": {"anyOf": [*branches, INTEGER]}}})

    def around(value):
        for _ in range(63):
            value = {"op": "neg", "of": value}
        return {"a": value}

    assert admit(around("7"))[0].arguments == around(7)
    assert admit(around("seven"))[1].type == "ValidationError"


def suite_groups():
    paths = shared_data("json-schema").glob("tests/draft2020-12/*.json")
    return [group for path in sorted(paths) for group in json.loads(path.read_bytes())]
