"""The keywords of a schema that hold no other schema, mended into JSON Schema 2020-12.

Whatever cannot be mended is dropped: the upstream still checks it, and nothing valid is refused.
"""

import re
from functools import lru_cache
from math import isfinite
from typing import Any

import msgspec

from reach_workers.catalog.schemas import compile_schema
from reach_workers.connectors.openapi.importer.document import Json, is_set, listed, shortened
from reach_workers.registry.scalars import typed_value

_LONGEST_VALUE = 200
_LONGEST_PATTERN = 500
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")}
_TYPES |= {"none": "null", "file": "string", "int": "integer", "long": "integer", "bool": "boolean"}
_TYPES |= {"float": "number", "double": "number"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_SCRIPT_LITERAL = re.compile(r"/\^.*/[a-z]*|/.*\$/[a-z]*")  # /^a+$/i, which as a pattern matches nothing


def own_keywords(raw: Json) -> Json:
    kinds = _types(raw.get("type", ()))
    found: Json = {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else {}
    if choices := [raw["const"]] if "const" in raw else listed(raw.get("enum")):
        found |= _choices(choices, kinds)
    if isinstance(raw.get("format"), str) or raw.get("type") == "file":
        found["format"] = shortened(raw.get("format") or "binary", 40)
    if isinstance(raw.get("pattern"), str) and is_usable_pattern(raw["pattern"]):
        found["pattern"] = raw["pattern"]
    if is_set(raw.get("uniqueItems")):
        found["uniqueItems"] = True
    return found | _numbers(raw) | _samples(raw)


def with_null(keywords: Json) -> Json:
    widened = dict(keywords)
    if "type" in keywords and "null" not in listed(keywords["type"]):
        widened["type"] = [*listed(keywords["type"]), "null"]
    if "enum" in keywords and None not in keywords["enum"]:
        widened["enum"] = [*keywords["enum"], None]
    return widened


def never_absent(keywords: Json) -> Json:
    """Outside JSON, null and an empty list are written as nothing, so a required input cannot be either."""
    narrowed = dict(keywords)
    if kinds := [each for each in listed(keywords.get("type")) if each != "null"]:
        narrowed["type"] = kinds[0] if len(kinds) == 1 else kinds
    return {"minItems": 1} | narrowed if "array" in kinds else narrowed


@lru_cache(maxsize=4096)
def is_usable_pattern(pattern: str) -> bool:
    if len(pattern) > _LONGEST_PATTERN or _SCRIPT_LITERAL.fullmatch(pattern):
        return False
    try:
        compile_schema({"pattern": pattern})
    except ValueError:
        return False
    return True


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _types(written: Any) -> list[str]:
    names = [_TYPES.get(str(each).lower(), "") for each in listed(written)]
    return list(dict.fromkeys(names)) if all(names) else []


def _choices(values: list[Any], kinds: list[str]) -> Json:
    """Authors often list numbers for a string, or the reverse; taken strictly, no value would pass."""
    if kinds == ["array"] and not any(isinstance(each, list) for each in values):
        return {}
    if kinds == ["string"]:
        values = [as_json(each) if isinstance(each, int | float) else each for each in values]
    elif kinds in (["integer"], ["number"], ["boolean"]):
        values = [typed_value(each) if isinstance(each, str) else each for each in values]
    return {"enum": values}


def _numbers(raw: Json) -> Json:
    found: Json = {}
    for key in _COUNTS:
        if key in raw and (count := _number(raw[key])) is not None and 0 <= count < 2**31:
            found[key] = int(count)
    for inclusive, exclusive in _BOUNDS.items():
        if (bound := _number(raw.get(inclusive))) is not None:
            found[exclusive if is_set(raw.get(exclusive)) else inclusive] = bound
        if (bound := _number(raw.get(exclusive))) is not None:
            found[exclusive] = bound
    if (step := _number(raw.get("multipleOf"))) and step > 0:
        found["multipleOf"] = step
    return found


def _number(written: Any) -> float | None:
    value = typed_value(written) if isinstance(written, str) else written
    return value if type(value) in (int, float) and abs(value) < 2**64 and isfinite(value) else None


def _samples(raw: Json) -> Json:
    found = {"default": raw["default"]} if raw.get("default") is not None else {}
    if raw.get("example") is not None:
        found["examples"] = [raw["example"]]
    elif isinstance(raw.get("examples"), list) and raw["examples"]:
        found["examples"] = raw["examples"][:1]
    return {key: value for key, value in found.items() if len(as_json(value)) <= _LONGEST_VALUE}
