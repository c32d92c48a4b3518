"""Schemas of arguments as people write them, turned into JSON Schema."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import jsonschema_rs
from pydantic import PlainValidator

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema
from reach_workers.registry.documents import YamlMap, advice, near_miss, plain, typed_value
from reach_workers.registry.fields import (
    Steps,
    all_invalid,
    as_list,
    checked_name,
    choice,
    comma_list,
    flag,
    invalid,
    text,
)

_ONE_SCHEMA = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "additionalProperties"),
    *("unevaluatedProperties", "propertyNames", "not", "if", "then", "else", "contentSchema"),
}
_LIST_OF_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP_OF_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_NUMBERS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties"),
}
_TEXTS = {"title", "description", "pattern", "format", "contentEncoding", "contentMediaType"}
_FLAGS = {"uniqueItems", "deprecated", "readOnly", "writeOnly", "nullable"}
_SAMPLES = {"enum", "examples", "default", "const", "example"}
_OTHERS = {
    *("type", "required", "dependentRequired", "dependencies", "$ref", "$id", "$schema", "$anchor"),
    *("$dynamicRef", "$dynamicAnchor", "$comment", "$vocabulary"),
}
_KEYWORDS = sorted(
    _ONE_SCHEMA | _LIST_OF_SCHEMAS | _MAP_OF_SCHEMAS | _NUMBERS | _TEXTS | _FLAGS | _SAMPLES | _OTHERS
)
_SPELLINGS = {form: each for each in _KEYWORDS for form in (each, re.sub("[A-Z]", r"_\g<0>", each).lower())}
_BOOLEANS = ("true", "false", "yes", "no")
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_type_name = choice(
    _TYPES, str="string", int="integer", float="number", bool="boolean", list="array", dict="object"
)


def no_arguments() -> Schema:
    return {"type": "object", "properties": {}, "additionalProperties": False}


def _input_schema(written: Any) -> Schema:
    if not isinstance(written, dict):
        raise ValueError("must be a mapping of keys to values")
    if _is_json_schema(written):
        schema = {"type": "object"} | _Translator(strict=False).translate(written)
    else:
        schema = no_arguments() | _Translator(strict=True).translate({"properties": written})
    validator = _compiled(schema)
    for name, default in schemas.defaults(schema).items():
        if not schemas.accepts(validator, name, default):
            raise invalid(f"the default of {name!r} does not fit its own schema", "properties", name)
    return schema


def _condition(written: Any) -> Schema:
    """An unknown keyword is an error here, since ignoring `maximun` would approve any amount."""
    if not isinstance(written, dict) or not written:
        raise ValueError("must be a JSON Schema, such as {maximum: 20} or {const: draft}")
    _compiled(schema := _Translator(strict=True, asserting=True).translate(written))
    return schema


def _compiled(schema: Schema) -> jsonschema_rs.Validator:
    try:
        return schemas.compile_schema(schema)
    except ValueError as error:
        raise invalid(schema_fault(error), *getattr(error, "instance_path", ())) from None


def schema_fault(error: ValueError) -> str:
    """Words for an error of `compile_schema`."""
    if not isinstance(error, jsonschema_rs.ValidationError):
        return f"invalid schema: {error}"
    if error.kind.name == "$ref" or "is not present in a registry" in error.message:
        return f"a $ref must point into this schema, as nothing is ever fetched: {error.message}"
    return f"invalid schema at {'.'.join(map(str, error.instance_path)) or 'its root'}: {error.message}"


def _is_json_schema(written: dict[str, Any]) -> bool:
    """Shorthand may well have arguments called `type` or `properties`, so the values decide."""
    if written.get("type") == "object" or any(key in written for key in ("$schema", "$ref", "$defs", "$id")):
        return True
    if any(isinstance(written.get(key), list) for key in ("anyOf", "oneOf", "allOf", "required")):
        return True
    listed = written.get("properties")
    return isinstance(listed, dict) and all(
        isinstance(each, dict) or key not in _SPELLINGS for key, each in listed.items()
    )


class _Translator:
    def __init__(self, *, strict: bool, asserting: bool = False) -> None:
        self._strict = strict  # else only near misses are errors, as JSON Schema allows keywords of one's own
        self._asserting = asserting
        self._steps: list[str | int] = []
        self._faults: list[tuple[str, Steps]] = []

    def translate(self, written: dict[str, Any]) -> Schema:
        schema = self._keywords(written)
        if self._faults:
            raise all_invalid(self._faults)
        return schema

    def _under(self, step: str | int, read: Callable[..., Any], *arguments: Any) -> Any:
        """Notes a fault with the way to it, and goes on."""
        self._steps.append(step)
        try:
            return read(*arguments)
        except ValueError as error:
            self._faults.append((str(error), tuple(self._steps)))
            return None
        finally:
            self._steps.pop()

    def _schema(self, written: Any, name: str = "") -> Schema | bool:
        checked_name(name)
        if isinstance(written, dict):
            return self._keywords(written)
        return flag(written) if _is_boolean(written) else {"type": _type_name(written)}

    def _keywords(self, written: dict[str, Any]) -> Schema:
        schema: Schema = {}
        # The type comes first, because it says how to read `default` and `enum`.
        for key in sorted(written, key="type".__ne__):
            value = _type_or_schema(written, key) if key == "type" else written[key]
            self._under(key, self._add, schema, key, value)
        if not self._faults:
            _settle_required(schema, written)
            _settle_nullable(schema)
        return schema

    def _add(self, schema: Schema, key: str, value: Any) -> None:
        keyword = _SPELLINGS.get(key)
        if self._asserting and (keyword == "format" or value is None) and keyword != "const":
            raise ValueError(f"`{key}` checks nothing here, so the condition would always hold")
        if self._asserting and key.startswith("$"):
            raise ValueError(f"`{key}` cannot be used in a condition; write the schema out")
        if not keyword and not key.startswith("x-") and (self._strict or near_miss(key, _KEYWORDS)):
            raise ValueError(f"unknown schema keyword {key!r}; {advice(key, _KEYWORDS)}")
        if value is not None or keyword in ("default", "const", "type"):
            schema[keyword or key] = self._value(keyword or key, value, schema.get("type"))

    def _value(self, keyword: str, value: Any, kind: Any) -> Any:
        listed = isinstance(value, list)
        if keyword == "type":  # YAML reads the type `null` as no value
            return (
                [_type_name("null" if each is None else each) for each in value]
                if listed
                else _type_name(value)
            )
        if keyword in _MAP_OF_SCHEMAS:
            if not isinstance(value, dict):
                raise ValueError("must be a mapping of keys to values")
            return {
                name: self._under(name, self._schema, _type_or_schema(value, name), name) for name in value
            }
        if keyword in _LIST_OF_SCHEMAS or (keyword == "items" and listed):
            each_one = ("null" if each is None else each for each in comma_list(value))
            return [self._under(index, self._schema, each) for index, each in enumerate(each_one)]
        if keyword in _ONE_SCHEMA:
            return self._schema(value)
        if keyword in ("enum", "examples"):
            return [_sample(each, kind) for each in (comma_list if keyword == "enum" else as_list)(value)]
        if keyword in _SAMPLES:
            return _sample(value, kind)
        if keyword == "required" and listed:
            return [text(each) for each in value]
        if keyword in _FLAGS or keyword == "required":
            return flag(value)
        if keyword in _NUMBERS and isinstance(value, str) and value:
            return typed_value(str(value))
        if keyword in _TEXTS:
            return str(value) if keyword == "pattern" and isinstance(value, str) else text(value)
        return plain(value)


def _type_or_schema(written: dict[str, Any], key: str) -> Any:
    """Here the word `null` names a type, though a key with nothing after it is still a gap."""
    return "null" if isinstance(written, YamlMap) and key in written.null_keys else written[key]


def _is_boolean(written: Any) -> bool:
    return isinstance(written, str) and written.lower() in _BOOLEANS


def _sample(value: Any, kind: Any) -> Any:
    """A value of the declared type, however YAML reads it: `1.10` for a string, `yes` for a boolean."""
    kinds = set(as_list(kind)) - {"null"}
    if not isinstance(value, str):
        return plain(value)
    if kinds == {"string"}:
        return str(value)
    if kinds == {"boolean"}:
        return flag(value)
    return typed_value(str(value)) if kinds <= {"integer", "number"} else plain(value)


def _settle_required(schema: Schema, written: dict[str, Any]) -> None:
    """Moves each property's `required: true` up into the list that JSON Schema wants."""
    names = schema["required"] if isinstance(schema.get("required"), list) else []
    schema.pop("required", None)
    if "properties" in schema:
        names += [name for name, each in written["properties"].items() if _is_required(each)]
    if names:
        schema["required"] = list(dict.fromkeys(names))


def _is_required(written: Any) -> bool:
    if not isinstance(written, dict):
        return not _is_boolean(written)
    said = written.get("required")
    return isinstance(said, str) and flag(said) and written.get("default") is None


def _settle_nullable(schema: Schema) -> None:
    if schema.pop("nullable", False) and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
        if "enum" in schema and None not in schema["enum"]:
            schema["enum"].append(None)


InputSchema = Annotated[Schema, PlainValidator(_input_schema, json_schema_input_type=Schema)]
Condition = Annotated[Schema, PlainValidator(_condition, json_schema_input_type=Schema)]
