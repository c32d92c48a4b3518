"""Rewrites a tool's argument schema into what the model providers accept.

`portable` does what all of them need; `for_anthropic` and `for_gemini` go on from its result. A rewritten
schema may accept more than the original, never less. That is safe because admission checks each call
against the original.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

import msgspec

from reach_workers.catalog import schemas
from reach_workers.catalog.schemas import Schema

DEFINITIONS = "#/$defs/"

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "contains", "propertyNames", "not"}
_ONE_SCHEMA |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_LISTED_SCHEMAS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_NEGATING = {"not", "oneOf", "if", "then", "else", "maxContains", "unevaluatedItems", "unevaluatedProperties"}
# Unicode and POSIX classes, back-references, \A and \Z, look-arounds, named groups and inline flags.
_ENGINE_SPECIFIC = re.compile(r"\\[pPAZz1-9]|\[:\^?[a-z]+:\]|(?<!\\)\(\?(?!:)")
_KEPT_AT_ROOT = ("title", "description", "additionalProperties", "patternProperties", "$defs")


def portable(schema: Schema) -> Schema:
    """The schema without what makes a provider refuse a whole request.

    The root is a plain object, every array has `items`, every `$ref` points into `$defs`, no list of values
    repeats one, and patterns use only the syntax that all regex engines share.
    """
    schema = flattened(_with_references_gathered(deepcopy(schema)))
    schema = rewrite(schema, lambda each: _without_repeats(_with_items(each)))
    loosened = rewrite(schema, _with_portable_patterns)
    return schema if loosened == schema else rewrite(loosened, _without_negations)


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


def _without_repeats(schema: Schema) -> Schema:
    # Values are compared as JSON text, since Python takes 1 and true for the same.
    return schema | {
        keyword: list({as_text(value): value for value in schema[keyword]}.values())
        for keyword in ("enum", "required", "type")
        if isinstance(schema.get(keyword), list)
    }


def _with_portable_patterns(schema: Schema) -> Schema:
    """A pattern that a provider may refuse moves into the description, where the model still reads it."""
    schema = dict(schema)
    if not _is_portable(schema.get("pattern", "")):
        pattern = schema.pop("pattern")
        schema = noted(schema, f"(pattern: {as_text(pattern)})")
    if not all(map(_is_portable, schema.get("patternProperties", ()))):
        patterns = list(schema.pop("patternProperties"))
        schema.pop("additionalProperties", None)  # it would now refuse the keys that the patterns allowed
        schema = noted(schema, f"(patterns of keys: {as_text(patterns)})")
    return schema


def _is_portable(pattern: str) -> bool:
    if _ENGINE_SPECIFIC.search(pattern.replace("\\\\", "")):
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _without_negations(schema: Schema) -> Schema:
    """Under these keywords, a part that lost its pattern would make the whole accept less."""
    kept = {keyword: value for keyword, value in schema.items() if keyword not in _NEGATING}
    return {"anyOf": schema["oneOf"]} | kept if "oneOf" in schema else kept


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


_ANTHROPIC_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_ENCODED = "x.."


def for_anthropic(schema: Schema) -> Schema:
    """Anthropic refuses a whole request over one argument named like `$filter` or `created[gt]`.

    Such a name is encoded so that `with_real_names` can decode it without knowing the tool. Names that are
    too long even then are nested in one object, since only the outermost names are checked.
    """
    properties: Schema = {}
    needed = schema.get("required", ())
    for name, part in schema["properties"].items():
        spelling = _encoded_name(name)
        if spelling == _ENCODED:
            nest = properties.setdefault(_ENCODED, {"type": "object", "properties": {}, "required": []})
            nest["properties"][name] = part
            nest["required"] += [name] if name in needed else []
        else:
            renamed = spelling != name and isinstance(part, dict)
            properties[spelling] = noted(part, f"Its real name is {name}.") if renamed else part
    required = {"required": list(dict.fromkeys(map(_encoded_name, needed)))} if needed else {}
    return schema | {"properties": properties} | required


def with_real_names(arguments: Any) -> Any:
    """Undoes the renaming of `for_anthropic` in a call's arguments: an object, or the JSON text of one."""
    if isinstance(arguments, str) and f'"{_ENCODED}' in arguments:
        with suppress(ValueError, RecursionError):  # admission will say what is wrong with it
            arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        return arguments
    real: dict[str, Any] = {}
    for name, value in arguments.items():
        real |= value if name == _ENCODED and isinstance(value, dict) else {_real_name(name): value}
    return real


def _encoded_name(name: str) -> str:
    if _ANTHROPIC_NAME.fullmatch(name) and not name.startswith(_ENCODED):
        return name
    spelling = _ENCODED + re.sub(r"[^A-Za-z0-9_-]+", lambda odd: "." + odd[0].encode().hex("."), name)
    return spelling if _ANTHROPIC_NAME.fullmatch(spelling) else _ENCODED


def _real_name(name: str) -> str:
    return unquote(name.removeprefix(_ENCODED).replace(".", "%")) if name.startswith(_ENCODED) else name


_GEMINI_READS = {"$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "items"}
_GEMINI_READS |= {"prefixItems", "minItems", "minimum", "maximum", "anyOf", "properties", "required"}
_GEMINI_READS |= {"additionalProperties"}
# Gemini knows `maxItems`, but refuses a request once their sum nears a thousand.
_DESCRIBED = ("default", "examples", "pattern", "minLength", "maxLength", "maxItems", "uniqueItems")
_DESCRIBED_TOO = ("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum")


def for_gemini(root: Schema) -> Schema:
    """Gemini reads a subset of JSON Schema. What it cannot read moves into descriptions, for the model."""
    definitions = root.get("$defs", {})
    root = rewrite(root, lambda schema: _merged(schema, definitions))
    root = rewrite(root, _gemini_subset)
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


def _gemini_subset(schema: Schema) -> Schema:
    schema = dict(_all_as_any(schema))
    if "oneOf" in schema:  # without their constraints, several of the alternatives may match
        schema.setdefault("anyOf", schema.pop("oneOf"))
    if _is_listable(schema.get("const")):
        schema["enum"] = [schema.pop("const")]
    kept = {keyword: value for keyword, value in schema.items() if keyword in _GEMINI_READS}
    if not all(map(_is_listable, kept.get("enum", ()))):
        del kept["enum"]
    if "patternProperties" in schema:
        kept.pop("additionalProperties", None)  # it would now refuse the keys that the patterns allowed
    told = [
        f"{key}: {as_text(schema[key])}"
        for key in _DESCRIBED + _DESCRIBED_TOO
        if key in schema and key not in kept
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

    for_gemini: Schema = relaxed("#")
    return for_gemini | (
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
