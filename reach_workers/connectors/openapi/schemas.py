"""From the schemas of an OpenAPI document to a tool's JSON Schema 2020-12, in three steps.

1. `own_keywords` reads the keywords that hold no other schema. It corrects common slips and drops the rest.
2. `SchemaResolver` works `$ref` and `allOf` into one level of a schema, which gives a `SchemaNode`.
3. `bounded_schema` writes the nodes out, level by level, until the schema is as large as a model can use.

Whatever is dropped or does not fit is left for the upstream to check. So a tool's schema may accept more than
the document's, but never less.
"""

import re
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import isfinite
from typing import Any

import msgspec

from reach_workers.catalog.schemas import compile_schema
from reach_workers.connectors.openapi.document import (
    ApiDocument,
    Json,
    is_set,
    listed,
    mapping,
    prose,
    shortened,
)
from reach_workers.registry.documents import typed_value

_LONGEST_VALUE = 200
_LONGEST_PATTERN = 500
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")}
_TYPES |= {"none": "null", "file": "string", "int": "integer", "long": "integer", "bool": "boolean"}
_TYPES |= {"float": "number", "double": "number"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_NUMERIC = {*_BOUNDS, *_BOUNDS.values(), "multipleOf"}
_COMPOSING = {"$ref", "allOf", "anyOf", "oneOf", "nullable", "x-nullable"}
_MEMBERS = {"properties", "required", "patternProperties", "additionalProperties", "items", "prefixItems"}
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
    for key in _COUNTS:
        if key in raw and (count := _number(raw[key])) is not None and 0 <= count < 2**31:
            found[key] = int(count)
    if not _NUMERIC.isdisjoint(raw):
        found |= _bounds(raw)
    if "default" in raw or "example" in raw or "examples" in raw:
        found |= samples(raw)
    return found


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
    if isinstance(written, str) and written in _TYPES:
        return [_TYPES[written]]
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


def _bounds(raw: Json) -> Json:
    found: Json = {}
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


def samples(raw: Json) -> Json:
    found = {"default": raw["default"]} if raw.get("default") is not None else {}
    if raw.get("example") is not None:
        found["examples"] = [raw["example"]]
    elif isinstance(raw.get("examples"), list) and raw["examples"]:
        found["examples"] = raw["examples"][:1]
    return {key: value for key, value in found.items() if len(as_json(value)) <= _LONGEST_VALUE}


_MOST_ENUM_CHARS = 3000
_LISTED_OF_A_LONG_ENUM = 10


@dataclass(eq=False)
class SchemaNode:
    """One level of a schema.

    The schemas inside it stay as the document wrote them until they are asked for. A recursive or vast one
    therefore costs only as much as is shown of it.
    """

    keywords: Json = field(default_factory=dict)
    description: str = ""
    name: str = ""  # as the document calls it
    titles: dict[str, str] = field(default_factory=dict)  # of the values of its `enum`, by their JSON
    properties: Json = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    patterns: Json = field(default_factory=dict)
    others: Any = None  # `additionalProperties`, if it is stated
    items: Any = None
    first_items: list[Any] = field(default_factory=list)
    choices: list[list[Any]] = field(default_factory=list)  # the value suits a branch of each
    read_only: bool = False
    binary: bool = False
    extensible: bool = False  # it has a discriminator, so other schemas add properties to it

    @property
    def is_leaf(self) -> bool:
        inner = self.properties or self.patterns or self.items or self.first_items or self.choices
        return not inner and not isinstance(self.others, dict)

    @cached_property
    def shown(self) -> Json:
        """The keywords, with a few examples in place of an `enum` that is too long."""
        values = self.keywords.get("enum")
        if not values or len(as_json(values)) <= _MOST_ENUM_CHARS:
            return self.keywords
        short = [each for each in values[:_LISTED_OF_A_LONG_ENUM] if len(as_json(each)) < 100]
        return {key: each for key, each in self.keywords.items() if key != "enum"} | {"examples": short}

    @property
    def explanation(self) -> str:
        if not self.titles:
            return self.description
        values = map(as_json, self.keywords.get("enum", ()))
        legend = ", ".join(f"{value}: {self.titles[value]}" for value in values if value in self.titles)
        return f"{self.description} {legend}".strip()

    @cached_property
    def size(self) -> int:
        return len(as_json(self.shown))

    def allows(self, kind: str) -> bool:
        return kind in listed(self.keywords.get("type", kind))

    def merge(self, other: "SchemaNode") -> None:
        """For `allOf`. Where both state a keyword, `other` wins, which is never stricter than both."""
        self.keywords = self.keywords | other.keywords
        self.description = other.description or self.description
        self.titles = self.titles | other.titles
        self.name = self.name or other.name
        for name, schema in other.properties.items():
            self.properties[name] = _both(self.properties.get(name), schema)
        self.required = list(dict.fromkeys(self.required + other.required))
        self.patterns |= other.patterns
        self.others = self.others if other.others is None else other.others
        self.items = _both(self.items, other.items)
        self.first_items = other.first_items or self.first_items
        self.choices += [each for each in other.choices if each not in self.choices]
        self.read_only |= other.read_only
        self.binary |= other.binary
        self.extensible |= other.extensible


class SchemaResolver:
    """Makes the `SchemaNode` of each schema in one document, once."""

    def __init__(self, document: ApiDocument) -> None:
        self._document = document
        # Keyed by id(schema). The schema is kept too, so that Python does not give its id to another.
        self._known: dict[int, tuple[Any, SchemaNode]] = {}
        self._writable: dict[SchemaNode, tuple[dict[str, SchemaNode], list[str]]] = {}

    def of(self, raw: Any) -> SchemaNode:
        """Raises `UnusableOperation`."""
        if known := self._known.get(id(raw)):
            return known[1]
        if _COMPOSING.isdisjoint(written := mapping(raw)):
            node = _own_node(written)
        else:
            self._known[id(raw)] = raw, SchemaNode()  # ends the recursion of a schema that includes itself
            try:
                node = self._composed(written)
            finally:
                del self._known[id(raw)]
        self._known[id(raw)] = raw, node
        return node

    def writable(self, node: SchemaNode) -> tuple[dict[str, SchemaNode], list[str]]:
        """The properties that a request may have, and the names that it must have."""
        if node not in self._writable:
            every = {name: self.of(raw) for name, raw in node.properties.items()}
            kept = {name: each for name, each in every.items() if not each.read_only}
            required = [name for name in node.required if name in kept or name not in every]
            self._writable[node] = kept, required
        return self._writable[node]

    def _composed(self, raw: Json) -> SchemaNode:
        parts = [self._referred(raw["$ref"])] if isinstance(raw.get("$ref"), str) else []
        if parts and len(raw) == 1:
            return parts[0]
        parts += map(self.of, listed(raw.get("allOf")))
        node = _own_node(raw)
        _add_choices(node, raw)
        # "This or null" is the commonest choice, and needs no level of its own.
        optional = next(filter(None, map(_beside_null, node.choices)), None)
        if optional and len(node.choices) == 1:
            parts.append(self.of(optional))
            node.choices = []
        if parts:
            parts.append(node)
            node = SchemaNode()
            for part in parts:
                node.merge(part)
            # A parent that lists its children says nothing new about one of them.
            node.choices = [each for each in node.choices if not self._lists(each, raw)]
        if optional or is_set(raw.get("nullable")) or is_set(raw.get("x-nullable")):
            node.keywords = with_null(node.keywords)
            node.choices = [[*each, {"type": "null"}] for each in node.choices]
        return node

    def _referred(self, reference: str) -> SchemaNode:
        node = self.of(self._document.target(reference))
        node.name = reference.rpartition("/")[2]
        return node

    def _lists(self, branches: list[Any], raw: Json) -> bool:
        references = (mapping(each).get("$ref") for each in branches)
        return any(isinstance(each, str) and self._document.target(each) is raw for each in references)


def _own_node(raw: Json) -> SchemaNode:
    node = SchemaNode(
        own_keywords(raw),
        prose(raw.get("description")),
        read_only=is_set(raw.get("readOnly")),
        binary=_is_binary(raw),
        extensible="discriminator" in raw,
    )
    if not _MEMBERS.isdisjoint(raw):
        _add_members(node, raw)
    return node


def _add_choices(node: SchemaNode, raw: Json) -> None:
    """`oneOf` becomes `anyOf`: its branches often overlap, and always may once they are shortened."""
    for branches in filter(None, (listed(raw.get("anyOf")), listed(raw.get("oneOf")))):
        if all("const" in mapping(each) for each in branches):
            _add_constants(node, branches)
        else:
            node.choices.append(branches)


def _beside_null(branches: list[Any]) -> Any:
    others = [each for each in branches if each != {"type": "null"}]
    return others[0] if len(branches) == 2 and len(others) == 1 else None


def _add_members(node: SchemaNode, raw: Json) -> None:
    node.properties = dict(mapping(raw.get("properties")))
    if isinstance(raw.get("required"), list):
        node.required = list(dict.fromkeys(map(str, raw["required"])))
    patterns = mapping(raw.get("patternProperties"))
    if all(map(is_usable_pattern, patterns)):
        node.patterns = dict(patterns)
        if isinstance(others := raw.get("additionalProperties"), dict | bool):
            node.others = others == {} or others
    else:
        node.others = True
    if isinstance(items := raw.get("items"), list):
        # One schema in a list is a common slip for "every item".
        node.items, node.first_items = (items[0], []) if len(items) == 1 else (None, items)
    else:
        node.items, node.first_items = mapping(items) or None, listed(raw.get("prefixItems"))


def _add_constants(node: SchemaNode, branches: list[Json]) -> None:
    """A list of titled constants is an `enum` at a fifth of the size."""
    node.keywords["enum"] = [each["const"] for each in branches]
    titled = (each for each in branches if each.get("title") and not isinstance(each["const"], str))
    node.titles = {as_json(each["const"]): prose(each["title"]) for each in titled}


def _is_binary(raw: Json) -> bool:
    encoding = raw.get("contentEncoding")
    unencoded = encoding is None and isinstance(raw.get("contentMediaType"), str)
    is_file = unencoded and not raw["contentMediaType"].startswith(("text/", "application/json"))
    return is_file or raw.get("type") == "file" or "binary" in (raw.get("format"), encoding)


def _both(first: Any, second: Any) -> Any:
    if first is None or second is None or first is second:
        return second if first is None else first
    return {"allOf": [first, second]}


_STRUCTURE_CHARS = 18_000
_TOTAL_CHARS = 22_000  # descriptions share what the structure leaves
_DESCRIPTION_CHARS = (600, 300, 150, 80, 40)
_DEEPEST = 16
_WORTH_SHARING = 200  # characters
_PLACE_CHARS = 24  # the punctuation and type of one nested schema


def bounded_schema(arguments: dict[str, SchemaNode], others: Any, resolver: SchemaResolver) -> Json:
    """An object with all these properties, whatever their number. Raises `UnusableOperation`."""
    writer = _SchemaWriter(resolver)
    schema: Json = {
        "type": "object",
        "properties": {name: writer.place(each, 0, name) for name, each in arguments.items()},
        "additionalProperties": writer.inner(others, 0) if isinstance(others, dict) else bool(others),
    }
    definitions = writer.finish()
    return schema | {"$defs": definitions} if definitions else schema


class _SchemaWriter:
    """Writes nodes breadth first, and counts the characters that they take."""

    def __init__(self, resolver: SchemaResolver) -> None:
        self._resolver = resolver
        self._used = 0
        self._pending: deque[tuple[SchemaNode, Json, int]] = deque()
        self._places: dict[SchemaNode, list[Json]] = {}  # every use of a node; only the first is written out
        self._described: list[tuple[Json, str]] = []

    def place(self, node: SchemaNode, depth: int, name: str = "", *, branch: bool = False) -> Json:
        """The schema for one use of a node. It has only the type at first; `finish` adds what fits."""
        schema = {"type": node.keywords["type"]} if "type" in node.keywords else {}
        self._used += _PLACE_CHARS + len(name)
        is_small = node.is_leaf and node.size <= _WORTH_SHARING
        # Choices within choices are never shared, or a `$ref` could lead to itself on the same value.
        if not (branch and node.choices) and not is_small:
            places = self._places.setdefault(node, [])
            places.append(schema)
            if len(places) > 1:
                self._used += len(node.name)
                return schema
        if is_small:  # written now, so that a field never appears without its enum and bounds
            self._write(node, schema, depth)
        else:
            self._pending.append((node, schema, depth))
        if explanation := node.explanation:
            self._described.append((schema, explanation))
        return schema

    def inner(self, raw: Any, depth: int, *, branch: bool = False) -> Json:
        return self.place(self._resolver.of(raw), depth, branch=branch)

    def finish(self) -> Json:
        """Completes every place, and returns the definitions that several of them share."""
        while self._pending:
            node, schema, depth = self._pending.popleft()
            # An argument keeps its own small constraints even when the room is gone.
            if depth < _DEEPEST and (
                self._used + node.size < _STRUCTURE_CHARS or (not depth and node.size < _WORTH_SHARING)
            ):
                self._write(node, schema, depth + 1)
        self._describe()
        return self._share()

    def _write(self, node: SchemaNode, schema: Json, depth: int) -> None:
        schema.update(node.shown)
        self._used += node.size - (_PLACE_CHARS - 8 if "type" in schema else 0)
        if node.properties or node.required or node.patterns or node.others is not None:
            self._write_members(node, schema, depth)
        if node.first_items and self._has_room(len(node.first_items)):
            schema["prefixItems"] = [self.inner(each, depth) for each in node.first_items]
        if node.items and bool(node.first_items) == ("prefixItems" in schema):
            schema["items"] = self.inner(node.items, depth)
        for branches in node.choices:
            if self._has_room(len(branches)):
                choice = [self.inner(each, depth, branch=True) for each in branches]
                if schema.setdefault("anyOf", choice) is not choice:
                    schema.setdefault("allOf", []).append({"anyOf": choice})

    def _write_members(self, node: SchemaNode, schema: Json, depth: int) -> None:
        properties, required = self._resolver.writable(node)
        if required and self._has_room(len(required)):
            schema["required"] = list(required)
            self._used += sum(map(len, required)) + 3 * len(required) + 12
        whole = self._has_room(len(properties) + len(node.patterns))
        shown = {}
        for name in properties if whole else [*filter(properties.__contains__, required), *properties]:
            if not self._has_room(1):
                break
            if name not in shown:
                shown[name] = self.place(properties[name], depth, name)
        if shown:
            schema["properties"] = shown
            self._used += 16
        if whole and len(shown) == len(properties):
            self._write_others(node, schema, depth)

    def _write_others(self, node: SchemaNode, schema: Json, depth: int) -> None:
        if node.patterns:
            patterns = node.patterns.items()
            schema["patternProperties"] = {
                key: self.place(self._resolver.of(raw), depth, key) for key, raw in patterns
            }
        if isinstance(node.others, dict):
            schema["additionalProperties"] = self.inner(node.others, depth)
        elif node.others is False and not (node.extensible or node.choices):
            schema["additionalProperties"] = False
        self._used += 28 if "additionalProperties" in schema else 0

    def _has_room(self, places: int) -> bool:
        return self._used + places * _PLACE_CHARS < _STRUCTURE_CHARS

    def _describe(self) -> None:
        room = max(_TOTAL_CHARS - self._used, _TOTAL_CHARS - _STRUCTURE_CHARS)
        lengths = [len(text) for _, text in self._described]
        fitting = (most for most in _DESCRIPTION_CHARS if sum(min(n, most) + 17 for n in lengths) <= room)
        most = next(fitting, _DESCRIPTION_CHARS[-1])
        for schema, text in self._described:
            if (room := room - min(len(text), most) - 17) < 0:
                break
            schema["description"] = shortened(text, most)

    def _share(self) -> Json:
        definitions: Json = {}
        for node, places in self._places.items():
            if len(places) > 1 and places[0].keys() - {"type"}:
                name = re.sub(r"\W", "_", node.name[:60], flags=re.ASCII) or "shape"
                while name in definitions:
                    name += f"_{len(definitions)}"
                definitions[name] = dict(places[0])
                for schema in places:
                    schema.clear()
                    schema["$ref"] = f"#/$defs/{name}"
        return definitions
