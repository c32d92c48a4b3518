"""Makes the input schemas of an MCP server usable. What a server says about its tools is untrusted.

A rule that our validator cannot read is left for the server to check. So a loosened schema accepts more than
the server's own, never less.
"""

import re
from typing import Any

import msgspec

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema

_LONGEST_DESCRIPTION = 2000
_LARGEST_SCHEMA = 64 << 10
# What a model reads but a reviewer does not see: controls, marks of no width or of direction, and tags.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e01ef]"
)
_HOLDS_ONE = ("items", "additionalProperties", "propertyNames", "then", "else")
_HOLDS_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLDS_A_MAP = ("properties", "$defs", "definitions", "dependentSchemas")
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def visible_text(said: str) -> str:
    visible = _INVISIBLE.sub("", said).strip()
    return visible if len(visible) <= _LONGEST_DESCRIPTION else visible[: _LONGEST_DESCRIPTION - 1] + "…"


def usable_schema(given: Schema) -> tuple[Schema, list[str]]:
    """The schema to serve, and a phrase for each rule that it leaves unchecked. Raises `ValueError`."""
    schema: Schema = _with_visible_text(given)
    unchecked: list[str] = []
    if not _compiles(schema):
        # Without `$schema`, it is read in the current dialect, into which older spellings are translated.
        schema = _loosened(
            {key: each for key, each in schema.items() if key != "$schema"}, schema, "", unchecked
        )
    if _is_too_large(schema) or not _compiles(schema):
        schema, unchecked = _top_level(schema), ["any rule but the names and types of its arguments"]
    if _is_too_large(schema):
        raise ValueError(f"its input schema is over {_LARGEST_SCHEMA >> 10} KiB")
    schemas.compile_schema(schema)
    return schema, unchecked


def _loosened(schema: Any, root: Schema, field: str, unchecked: list[str]) -> Any:
    if not isinstance(schema, dict):
        if not isinstance(schema, bool):
            unchecked.append(f"the schema of {field}")
        return schema if isinstance(schema, bool) else {}
    kept: Schema = {}
    before = len(unchecked)
    for key, value in _in_current_dialect(schema).items():
        if key in _HOLDS_ONE:
            kept[key] = _loosened(value, root, field, unchecked)
        elif key in _HOLDS_A_LIST and isinstance(value, list) and value:
            kept[key] = [_loosened(each, root, field, unchecked) for each in value]
        elif key in _HOLDS_A_MAP and isinstance(value, dict):
            kept[key] = {
                name: _loosened(each, root, f"{field}.{name}".lstrip("."), unchecked)
                for name, each in value.items()
            }
        elif _is_checkable(key, value, root):
            kept[key] = value
        else:
            unchecked.append(f"`{key}` of {field or 'the arguments'}")
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept["additionalProperties"] = True
    if "oneOf" in kept and len(unchecked) > before:  # loosened branches may overlap
        kept.setdefault("anyOf", kept.pop("oneOf"))
    return kept


def _in_current_dialect(schema: Schema) -> Schema:
    """Draft 4 marks an exclusive bound with a flag, and drafts before 2020 list a tuple under `items`."""
    schema = dict(schema)
    for flag, bound in _EXCLUSIVE_BOUNDS.items():
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    return schema


def _is_checkable(key: str, value: Any, root: Schema) -> bool:
    if key == "$ref":
        return isinstance(value, str) and isinstance(schemas.at(root, value), dict | bool)
    return _compiles({key: value})


def _top_level(schema: Schema) -> Schema:
    arguments = {
        name: {key: each[key] for key in ("type", "description") if isinstance(each, dict) and key in each}
        for name, each in schemas.properties(schema).items()
    }
    return {
        "type": "object",
        "properties": arguments,
        "required": list(dict.fromkeys(schemas.required(schema))),
        "additionalProperties": not schemas.is_closed(schema),
    }


def _compiles(schema: Schema) -> bool:
    try:
        schemas.compile_schema(schema)
    except ValueError:
        return False
    return True


def _is_too_large(schema: Schema) -> bool:
    return len(msgspec.json.encode(schema)) > _LARGEST_SCHEMA


def _with_visible_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_visible_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: visible_text(each)
        if key in ("description", "title") and isinstance(each, str)
        else _with_visible_text(each)
        for key, each in value.items()
    }
