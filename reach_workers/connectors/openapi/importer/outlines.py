"""One level of a document's schema, with `$ref` and `allOf` worked in.

The schemas inside it stay as they are written until somebody asks, so a recursive or vast one costs only as
much as is shown of it.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reach_workers.connectors.openapi.importer.document import Document, Json, is_set, listed, mapping, prose
from reach_workers.connectors.openapi.importer.keywords import (
    as_json,
    is_usable_pattern,
    own_keywords,
    with_null,
)

_MOST_ENUM_CHARS = 3000
_LISTED_OF_A_LONG_ENUM = 10


@dataclass(eq=False)
class Outline:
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

    @cached_property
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

    @cached_property
    def explanation(self) -> str:
        values = map(as_json, self.keywords.get("enum", ())) if self.titles else ()
        legend = ", ".join(f"{value}: {self.titles[value]}" for value in values if value in self.titles)
        return f"{self.description} {legend}".strip()

    @cached_property
    def size(self) -> int:
        return len(as_json(self.shown))

    def allows(self, kind: str) -> bool:
        return kind in listed(self.keywords.get("type", kind))

    def absorb(self, other: "Outline") -> None:
        """Where both state a keyword, the later one counts, which is never stricter than both together."""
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


class Outlines:
    def __init__(self, document: Document) -> None:
        self._document = document
        # By identity. The schema is kept so that its id is not used again.
        self._known: dict[int, tuple[Any, Outline]] = {}
        self._writable: dict[Outline, tuple[dict[str, Outline], list[str]]] = {}

    def of(self, raw: Any) -> Outline:
        """Raises `Unusable`."""
        if known := self._known.get(id(raw)):
            return known[1]
        self._known[id(raw)] = raw, Outline()  # what a schema that includes itself finds
        try:
            outline = self._outline(mapping(raw))
        finally:
            del self._known[id(raw)]
        self._known[id(raw)] = raw, outline
        return outline

    def writable(self, outline: Outline) -> tuple[dict[str, Outline], list[str]]:
        """The properties that a request may have, and the names that it must have."""
        if outline not in self._writable:
            every = {name: self.of(raw) for name, raw in outline.properties.items()}
            kept = {name: each for name, each in every.items() if not each.read_only}
            required = [name for name in outline.required if name in kept or name not in every]
            self._writable[outline] = kept, required
        return self._writable[outline]

    def _outline(self, raw: Json) -> Outline:
        parts = [self._referred(raw["$ref"])] if isinstance(raw.get("$ref"), str) else []
        if parts and len(raw) == 1:
            return parts[0]
        parts += map(self.of, listed(raw.get("allOf")))
        outline = self._own(raw)
        # "This or null" is the commonest choice, and needs no level of its own.
        optional = next(filter(None, map(_beside_null, outline.choices)), None)
        if optional and len(outline.choices) == 1:
            parts.append(self.of(optional))
            outline.choices = []
        if parts:
            parts.append(outline)
            outline = Outline()
            for part in parts:
                outline.absorb(part)
            # A parent that lists its children says nothing new about one of them.
            outline.choices = [each for each in outline.choices if not self._lists(each, raw)]
        if optional or is_set(raw.get("nullable")) or is_set(raw.get("x-nullable")):
            outline.keywords = with_null(outline.keywords)
            outline.choices = [[*each, {"type": "null"}] for each in outline.choices]
        return outline

    def _referred(self, reference: str) -> Outline:
        outline = self.of(self._document.target(reference))
        outline.name = reference.rpartition("/")[2]
        return outline

    def _lists(self, branches: list[Any], raw: Json) -> bool:
        references = (mapping(each).get("$ref") for each in branches)
        return any(isinstance(each, str) and self._document.target(each) is raw for each in references)

    def _own(self, raw: Json) -> Outline:
        outline = Outline(
            own_keywords(raw),
            prose(raw.get("description")),
            read_only=is_set(raw.get("readOnly")),
            binary=_is_binary(raw),
            extensible="discriminator" in raw,
        )
        _add_members(outline, raw)
        # `oneOf` becomes `anyOf`: its branches often overlap, and always may once they are shortened.
        for branches in filter(None, (listed(raw.get("anyOf")), listed(raw.get("oneOf")))):
            if all("const" in mapping(each) for each in branches):
                _add_constants(outline, branches)
            else:
                outline.choices.append(branches)
        return outline


def _beside_null(branches: list[Any]) -> Any:
    others = [each for each in branches if each != {"type": "null"}]
    return others[0] if len(branches) == 2 and len(others) == 1 else None


def _add_members(outline: Outline, raw: Json) -> None:
    outline.properties = dict(mapping(raw.get("properties")))
    if isinstance(raw.get("required"), list):
        outline.required = list(dict.fromkeys(map(str, raw["required"])))
    patterns = mapping(raw.get("patternProperties"))
    if all(map(is_usable_pattern, patterns)):
        outline.patterns = dict(patterns)
        if isinstance(others := raw.get("additionalProperties"), dict | bool):
            outline.others = others == {} or others
    else:
        outline.others = True
    if isinstance(items := raw.get("items"), list):
        # One schema in a list is a common slip for "every item".
        outline.items, outline.first_items = (items[0], []) if len(items) == 1 else (None, items)
    else:
        outline.items, outline.first_items = mapping(items) or None, listed(raw.get("prefixItems"))


def _add_constants(outline: Outline, branches: list[Json]) -> None:
    """A list of titled constants is an `enum` at a fifth of the size."""
    outline.keywords["enum"] = [each["const"] for each in branches]
    titled = (each for each in branches if each.get("title") and not isinstance(each["const"], str))
    outline.titles = {as_json(each["const"]): prose(each["title"]) for each in titled}


def _is_binary(raw: Json) -> bool:
    encoding = raw.get("contentEncoding")
    unencoded = encoding is None and isinstance(raw.get("contentMediaType"), str)
    is_file = unencoded and not raw["contentMediaType"].startswith(("text/", "application/json"))
    return is_file or raw.get("type") == "file" or "binary" in (raw.get("format"), encoding)


def _both(first: Any, second: Any) -> Any:
    if first is None or second is None or first is second:
        return second if first is None else first
    return {"allOf": [first, second]}
