"""Gemini reads a subset of JSON Schema. What it cannot read moves into descriptions, for the model."""

from typing import Any

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema
from reach_workers.client.formats.lowering import DEFINITIONS, as_text, flattened, noted, rewrite

_READ = {"$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "items"}
_READ |= {"prefixItems", "minItems", "minimum", "maximum", "anyOf", "properties", "required"}
_READ |= {"additionalProperties"}
# Gemini knows `maxItems`, but refuses a request once their sum nears a thousand.
_TOLD = ("default", "examples", "pattern", "minLength", "maxLength", "maxItems", "uniqueItems")
_TOLD_TOO = ("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum")


def lowered(root: Schema) -> Schema:
    """Takes a schema that is already `portable`."""
    definitions = root.get("$defs", {})
    root = rewrite(root, lambda schema: _merged(schema, definitions))
    root = rewrite(root, _readable)
    return _without_required_cycles(root)


def _merged(schema: Schema, definitions: Schema) -> Schema:
    """Objects joined by `allOf` become one object."""
    if len(schema.get("allOf", ())) < 2 or not schemas.properties(whole := schema | {"$defs": definitions}):
        return schema
    flat = flattened(whole)
    del flat["$defs"]
    # What is copied in may lead back here, so it is not merged again.
    return rewrite(flat, _all_as_any)


def _all_as_any(schema: Schema) -> Schema:
    rest = {keyword: value for keyword, value in schema.items() if keyword != "allOf"}
    return {"anyOf": schema["allOf"]} | rest if "allOf" in schema else schema


def _readable(schema: Schema) -> Schema:
    schema = dict(_all_as_any(schema))
    if "oneOf" in schema:  # without their constraints, several of the alternatives may match
        schema.setdefault("anyOf", schema.pop("oneOf"))
    if _is_listable(schema.get("const")):
        schema["enum"] = [schema.pop("const")]
    kept = {keyword: value for keyword, value in schema.items() if keyword in _READ}
    if not all(map(_is_listable, kept.get("enum", ()))):
        del kept["enum"]
    if "patternProperties" in schema:
        kept.pop("additionalProperties", None)  # it would now refuse the keys that the patterns allowed
    told = [
        f"{key}: {as_text(schema[key])}" for key in _TOLD + _TOLD_TOO if key in schema and key not in kept
    ]
    kept = noted(kept, f"({', '.join(told)})") if told else kept
    if "$ref" in kept and len(kept) > 1:  # a reference must stand alone
        kept.setdefault("anyOf", [{"$ref": kept.pop("$ref")}])
    return kept


def _is_listable(value: Any) -> bool:
    return type(value) in (str, int, float)


def _without_required_cycles(root: Schema) -> Schema:
    """A cycle of references may pass only through optional properties, even where null would end it."""
    definitions = root.get("$defs", {})
    body = {keyword: value for keyword, value in root.items() if keyword != "$defs"}
    parts = {"#": body} | {DEFINITIONS + name: part for name, part in definitions.items()}
    sources: dict[str, set[str]] = {}
    for pointer, part in parts.items():
        for target in _references(part):
            sources.setdefault(target, set()).add(pointer)

    def relaxed(pointer: str) -> Any:
        leading_back = _leading_to(pointer, sources)
        part = parts[pointer]
        return rewrite(part, lambda each: _optional(each, leading_back)) if isinstance(part, dict) else part

    lowered: Schema = relaxed("#")
    return lowered | (
        {"$defs": {name: relaxed(DEFINITIONS + name) for name in definitions}} if definitions else {}
    )


def _references(schema: Any) -> set[str]:
    found: set[str] = set()

    def collect(each: Schema) -> Schema:
        if "$ref" in each:
            found.add(each["$ref"])
        return each

    if isinstance(schema, dict):
        rewrite(schema, collect)
    return found


def _leading_to(pointer: str, sources: dict[str, set[str]]) -> set[str]:
    found, more = {pointer}, {pointer}
    while more := {source for target in more for source in sources.get(target, ())} - found:
        found |= more
    return found


def _optional(schema: Schema, pointers: set[str]) -> Schema:
    properties = schema.get("properties", {})
    cyclic = [name for name in schema.get("required", ()) if _references(properties.get(name)) & pointers]
    if not cyclic:
        return schema
    rest = [name for name in schema["required"] if name not in cyclic]
    return noted(schema | {"required": rest}, f"Always give {', '.join(cyclic)}.")
