"""Schemas as people write them, turned into JSON Schema."""

import re
from typing import Any

from jsonschema_rs import ValidationError, Validator

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema
from reach_workers.registry.fields import Unfit, choice, entries, flag, mapping, several, text
from reach_workers.registry.nodes import Node, Problems, advice, near_miss
from reach_workers.registry.scalars import typed_value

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
_SPELLINGS = {re.sub("[A-Z]", r"_\g<0>", each).lower(): each for each in _KEYWORDS} | {
    k: k for k in _KEYWORDS
}

_BOOLEANS = ("true", "false", "yes", "no")
_type_name = choice(
    *("string", "integer", "number", "boolean", "array", "object", "null"),
    **{
        "str": "string",
        "int": "integer",
        "float": "number",
        "bool": "boolean",
        "list": "array",
        "dict": "object",
    },
)
_texts = several(text)


def no_arguments() -> Schema:
    return {"type": "object", "properties": {}, "additionalProperties": False}


def input_schema(node: Node) -> Schema:
    if _is_json_schema(entries(node)):
        schema = {"type": "object"} | _Translator(strict=False).keywords(node)
    else:
        listing = Node({"properties": node}, node.file, node.line)
        schema = no_arguments() | _Translator(strict=True).keywords(listing)
    validator = compiled(schema, node)
    for name, default in schemas.defaults(schema).items():
        if not schemas.accepts(validator, name, default):
            raise _find(node, ["properties", name]).problem(
                f"the default of {name!r} does not fit its own schema"
            )
    return schema


def condition(node: Node) -> Schema:
    """An unknown keyword is an error here, since ignoring `maximun` would approve any amount."""
    if not isinstance(node.value, dict) or not node.value:
        raise Unfit(node, "a JSON Schema, such as {maximum: 20} or {const: draft}")
    schema = _Translator(strict=True, asserting=True).keywords(node)
    compiled(schema, node)
    return schema


def compiled(schema: Schema, node: Node) -> Validator:
    try:
        return schemas.compile_schema(schema)
    except ValidationError as error:
        if error.kind.name == "$ref" or "is not present in a registry" in error.message:
            message = f"a $ref must point into this schema, as nothing is ever fetched: {error.message}"
            raise node.problem(message) from None
        where = ".".join(map(str, error.instance_path))
        raise _find(node, error.instance_path).problem(
            f"invalid schema at {where or 'its root'}: {error.message}"
        ) from None
    except ValueError as error:
        raise node.problem(f"invalid schema: {error}") from None


def _find(node: Node, path: list[str | int]) -> Node:
    """The node nearest to a place in the translated schema."""
    for step in path:
        if isinstance(node.value, dict):
            node = node.value.get(step, node)
    return node


def _is_json_schema(keys: dict[str, Node]) -> bool:
    """Shorthand may well have arguments called `type` or `properties`, so the values decide."""
    if "type" in keys and keys["type"].value == "object":
        return True
    if any(key in keys for key in ("$schema", "$ref", "$defs", "$id")):
        return True
    if any(
        isinstance(keys[key].value, list) for key in keys.keys() & {"anyOf", "oneOf", "allOf", "required"}
    ):
        return True
    listed = keys["properties"].value if "properties" in keys else None
    return isinstance(listed, dict) and all(
        isinstance(each.value, dict) or key not in _SPELLINGS for key, each in listed.items()
    )


class _Translator:
    def __init__(self, *, strict: bool, asserting: bool = False) -> None:
        self._strict = strict  # else only near misses are errors, as JSON Schema allows keywords of one's own
        self._asserting = asserting

    def schema(self, node: Node) -> Schema | bool:
        if isinstance(node.value, dict):
            return self.keywords(node)
        if (node.text or "").lower() in _BOOLEANS:
            return flag(node)
        return {"type": _type_name(node)}

    def keywords(self, node: Node) -> Schema:
        schema: Schema = {}
        problems = Problems()
        # The type comes first, because it says how to read `default` and `enum`.
        for written, child in sorted(node.value.items(), key=lambda item: item[0] != "type"):
            with problems:
                keyword = self._keyword(written, child)
                if child.value is not None or keyword in ("default", "const", "type"):
                    schema[keyword] = self._value(keyword, child, schema.get("type"))
        problems.raise_any()
        _settle_required(schema, node)
        _settle_nullable(schema)
        return schema

    def _keyword(self, written: str, node: Node) -> str:
        keyword = _SPELLINGS.get(written)
        if self._asserting and (keyword == "format" or node.value is None) and keyword != "const":
            raise node.problem(f"`{written}` checks nothing here, so the condition would always hold")
        if self._asserting and written.startswith("$"):
            raise node.problem(f"`{written}` cannot be used in a condition; write the schema out")
        if not keyword and not written.startswith("x-") and (self._strict or near_miss(written, _KEYWORDS)):
            raise node.problem(f"unknown schema keyword {written!r}; {advice(written, _KEYWORDS)}")
        return keyword or written

    def _value(self, keyword: str, node: Node, kind: Any) -> Any:
        listed = isinstance(node.value, list)
        if keyword == "type":
            return [_type_name(each) for each in node.value] if listed else _type_name(node)
        if keyword in _MAP_OF_SCHEMAS:
            return mapping(self.schema)(node)
        if keyword in _LIST_OF_SCHEMAS or (keyword == "items" and listed):
            return list(several(self.schema)(node))
        if keyword in _ONE_SCHEMA:
            return self.schema(node)
        if keyword in ("enum", "examples"):
            return list(several(lambda each: _sample(each, kind), commas=keyword == "enum")(node))
        if keyword in _SAMPLES:
            return _sample(node, kind)
        if keyword == "required":
            return list(_texts(node)) if listed else flag(node)
        return _simple_value(keyword, node)


def _simple_value(keyword: str, node: Node) -> Any:
    if keyword in _FLAGS:
        return flag(node)
    if keyword in _NUMBERS and node.text:
        return typed_value(node.text)
    if keyword in _TEXTS:
        return node.text if keyword == "pattern" and node.text else text(node)
    return node.plain()


def _sample(node: Node, kind: Any) -> Any:
    """A value of the declared type, however YAML read it: `1.10` for a string, `yes` for a boolean."""
    kinds = set(kind if isinstance(kind, list) else [kind]) - {"null"}
    if node.text is None or node.value is None:
        return node.plain()
    if kinds == {"string"}:
        return node.text
    if kinds == {"boolean"}:
        return flag(node)
    return typed_value(node.text) if kinds <= {"integer", "number"} else node.value


def _settle_required(schema: Schema, node: Node) -> None:
    """Moves each property's `required: true` up into the list that JSON Schema wants."""
    names = schema["required"] if isinstance(schema.get("required"), list) else []
    schema.pop("required", None)
    if "properties" in schema:
        names += [name for name, each in node.value["properties"].value.items() if _is_required(each)]
    if names:
        schema["required"] = list(dict.fromkeys(names))


def _is_required(node: Node) -> bool:
    if not isinstance(node.value, dict):
        return (node.text or "").lower() not in _BOOLEANS
    said, default = node.value.get("required"), node.value.get("default")
    return bool(said and said.value is not None and said.text and flag(said)) and not (
        default and default.value is not None
    )


def _settle_nullable(schema: Schema) -> None:
    if schema.pop("nullable", False) and isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
        if "enum" in schema and None not in schema["enum"]:
            schema["enum"].append(None)
