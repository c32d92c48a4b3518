"""Argument schemas in the form that all providers share.

A lowered schema may accept more than the original, never less: admission checks against the original.
"""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import msgspec

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema

DEFINITIONS = "#/$defs/"

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not"}
_ONE_SCHEMA |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_LISTED_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_KEPT_AT_ROOT = ("title", "description", "additionalProperties", "patternProperties", "$defs")


def portable(schema: Schema) -> Schema:
    """A plain object at the root, every array with `items`, and every `$ref` aimed at `$defs`."""
    schema = _with_references_gathered(deepcopy(schema))
    return rewrite(flattened(schema), _with_items)


def rewrite(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Applies `change` to the schema and then to each schema inside it. References are not followed."""

    def inner(part: Any) -> Any:
        return rewrite(part, change) if isinstance(part, dict) else part

    changed = dict(change(schema))
    for keyword, value in changed.items():
        if keyword in _LISTED_SCHEMAS and isinstance(value, list):
            changed[keyword] = [inner(part) for part in value]
        elif keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: inner(part) for name, part in value.items()}
        elif keyword in _ONE_SCHEMA:
            changed[keyword] = inner(value)
    return changed


def noted(schema: Schema, note: str) -> Schema:
    return schema | {"description": f"{schema.get('description', '')} {note}".strip()}


def as_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def flattened(schema: Schema) -> Schema:
    """One object with the properties of all its parts. Providers refuse `anyOf` and its kin at the root."""
    flat: Schema = {"type": "object", "properties": schemas.properties(schema, always=True)}
    for name, variants in _alternatives(schema).items():
        flat["properties"].setdefault(name, variants[0] if len(variants) == 1 else {"anyOf": variants})
    if required := list(dict.fromkeys(schemas.required(schema))):
        flat["required"] = required
    flat |= {keyword: schema[keyword] for keyword in _KEPT_AT_ROOT if keyword in schema}
    choices = _choices(schema)
    return noted(flat, f"Give the arguments of one of these sets: {as_text(choices)}.") if choices else flat


def _alternatives(schema: Schema) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for layer in schemas.layers(schema):
        for name, variant in layer.get("properties", {}).items():
            if variant not in found.setdefault(name, []):
                found[name].append(variant)
    return found


def _choices(schema: Schema) -> list[list[str]]:
    """What each alternative requires, unless one of them requires nothing."""
    branches = [
        branch
        for layer in schemas.layers(schema, always=True)
        for branch in (*layer.get("anyOf", ()), *layer.get("oneOf", ()))
        if isinstance(branch, dict)
    ]
    choices = [schemas.required(branch | {"$defs": schema.get("$defs", {})}) for branch in branches]
    return choices if all(choices) else []


def _with_items(schema: Schema) -> Schema:
    if isinstance(schema.get("items"), list):  # a tuple, as older drafts wrote it
        schema = schema | {"prefixItems": schema["items"], "items": {}}
    kinds = schema.get("type", ())
    if "array" in ([kinds] if isinstance(kinds, str) else kinds) and not isinstance(
        schema.get("items"), dict
    ):
        return schema | {"items": {}}  # OpenAI refuses an array without it
    return schema


def _with_references_gathered(root: Schema) -> Schema:
    """A pointer to any other place would dangle once that place is lowered."""
    names = {DEFINITIONS + name: name for name in root.get("$defs", ()) if re.fullmatch(r"[\w.-]+", name)}
    gathered: dict[str, Any] = {}
    pending: list[str] = []

    def redirect(schema: Schema) -> Schema:
        pointer = schema.get("$ref")
        if not isinstance(pointer, str) or not pointer.startswith("#/") or schemas.at(root, pointer) is None:
            return schema
        if pointer not in names:
            names[pointer] = _free_name(pointer, {*names.values(), *root.get("$defs", ())})
            pending.append(pointer)
        return schema | {"$ref": DEFINITIONS + names[pointer]}

    schema = rewrite(root, redirect)
    for pointer in pending:
        target = schemas.at(root, pointer)
        gathered[names[pointer]] = rewrite(target, redirect) if isinstance(target, dict) else target
    return schema | {"$defs": schema.get("$defs", {}) | gathered} if gathered else schema


def _free_name(pointer: str, taken: set[str]) -> str:
    name = re.sub(r"\W", "_", pointer.rpartition("/")[2]) or "_"
    while name in taken:
        name += "_"
    return name
