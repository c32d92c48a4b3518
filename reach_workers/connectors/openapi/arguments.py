"""The arguments of an operation's tool, and where in the request each one goes.

Each parameter is an argument. So is each field of a body that is a plain object; any other body is one
argument as a whole.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, Literal

import msgspec

from reach_workers.catalog.definitions import Binding
from reach_workers.connectors.base import with_schema
from reach_workers.connectors.openapi.document import (
    ApiDocument,
    Json,
    UnusableOperation,
    is_set,
    mapping,
    prose,
    sentences,
)
from reach_workers.connectors.openapi.operations import ReservedParameters
from reach_workers.connectors.openapi.schemas import (
    SchemaNode,
    SchemaResolver,
    as_json,
    bounded_schema,
    never_absent,
    samples,
)
from reach_workers.connectors.openapi.spec import FORM, ApiInput, RequestBody, is_json
from reach_workers.registry.servers import HEADER_NAME

_LONGEST_NAME = 60
_DELIMITED = ("spaceDelimited", "pipeDelimited", "tabDelimited")
# The first of each is the default.
_STYLES = {
    "path": ("simple", "label", "matrix", *_DELIMITED),
    "query": ("form", "deepObject", *_DELIMITED),
    "header": ("simple", *_DELIMITED),
    "cookie": ("form", "cookie"),
    "body": ("form", "deepObject", *_DELIMITED),
}


class ArgumentCollector:
    def __init__(self, document: ApiDocument, resolver: SchemaResolver, bound: Collection[str]) -> None:
        self.document, self.resolver, self.bound = document, resolver, bound
        self.named: dict[str, SchemaNode] = {}
        self.declared: set[str] = set()  # parameters keep these names before a respelled one may have them
        self.defaults: Json = {}  # what the upstream assumes
        self.others: Any = False  # the schema of arguments beyond those that are named
        self._required: list[str] = []
        self._needs: dict[str, list[str]] = {}

    def add(self, name: str, place: str, node: SchemaNode, *, required: bool, note: str = "") -> str:
        """Returns the argument's name."""
        argument = self._free_name(name, place)
        keywords = node.keywords
        origin, default = f"`{name}` in the {place}." if argument != name else "", ""
        self.defaults[argument] = keywords.get("default")
        # A model tends to repeat a `default`, and in a PATCH that would overwrite what it should leave alone.
        if "default" in keywords and not required:
            keywords = dict(keywords)
            default = f"Default: {as_json(keywords.pop('default'))}."
        if origin or note or default:
            description = reduce(sentences, filter(None, (origin, node.description, note, default)), "")
            node = replace(node, keywords=keywords, description=description)
        self.named.setdefault(argument, node)
        if required and argument not in self._required:
            self._required.append(argument)
        return argument

    def add_parameter(self, raw: Json) -> ApiInput:
        name, place = raw["name"], raw["in"]
        if place in ("header", "cookie") and not re.fullmatch(HEADER_NAME, name):
            raise UnusableOperation(f"{name!r} is not a valid name for a {place}")
        media_type, media = next(iter(mapping(raw.get("content")).items()), (None, raw))
        node = self.resolver.of(self.document.follow(media).get("schema"))
        keywords = node.keywords | samples({"example": raw.get("example")})
        # OpenAPI allows no empty query value unasked, and leaving it out could widen a filter to everything.
        if place == "query" and not media_type and not is_set(raw.get("allowEmptyValue")):
            keywords = _never_empty(keywords)
        if (required := is_set(raw.get("required"))) and not media_type:
            keywords = never_absent(keywords)
        description = prose(raw.get("description")) or node.description
        node = replace(node, keywords=keywords, description=description)
        argument = self.add(name, place, node, required=required)
        how = {"media_type": media_type} if media_type else style_of(raw, place)
        return ApiInput(argument=argument, name=name, place=place, **how)

    def require_together(self, needed: list[str], members: list[str]) -> None:
        """For an optional body: giving any of its `members` requires all that are `needed`.

        Each member requires the first needed one, and that requires the others, which keeps the schema small.
        """
        self._needs = dict.fromkeys(members, needed[:1]) | {needed[0]: needed[1:]}

    def schema(self) -> Json:
        schema = bounded_schema(self.named, self.others, self.resolver)
        needs = {name: others for name, others in self._needs.items() if others}
        extras = {"required": self._required, "dependentRequired": needs}
        return schema | {key: value for key, value in extras.items() if value}

    def _free_name(self, name: str, place: str) -> str:
        plain = _plain_name(name) or place
        # A bound value fills every input of its name, or a caller could still choose the one in the body.
        is_free = plain not in self.named and (plain == name or plain not in self.declared)
        if is_free or plain in self.bound:
            return plain
        numbered = (f"{place}_{plain}"[:_LONGEST_NAME] + str(n or "") for n in range(len(self.named) + 1))
        return next(each for each in numbered if each not in self.named)


@lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    """Model providers refuse a whole request over one argument such as `filter[id]` or `$top`."""
    spelled = name.replace("<", "_lt").replace(">", "_gt")
    return "_".join(re.findall(r"[\w.-]+", spelled))[:_LONGEST_NAME]


def _never_empty(keywords: Json) -> Json:
    is_free_text = "string" in keywords.get("type", ()) and "enum" not in keywords
    return {"minLength": 1} | keywords if is_free_text and keywords.get("default") != "" else keywords


def style_of(raw: Json, place: str) -> Json:
    styles = _STYLES.get(place, ("form",))
    style = raw.get("style") if raw.get("style") in styles else styles[0]
    explode = is_set(raw["explode"]) if "explode" in raw else style in ("form", "cookie")
    return {"style": style, "explode": explode, "allow_reserved": is_set(raw.get("allowReserved"))}


Encoding = Literal["json", "form", "multipart", "raw"]

_PREFERRED: tuple[Encoding, ...] = ("json", "form", "multipart", "raw")
_MOST_FIELDS = 150
_TEXT_TYPE = re.compile(r"text/|.*(xml|yaml|json|graphql|sql)")
_TEXT = {"type": "string"}
_HASHED_WORDS = "A file: its content as plain text, or an object with either `text` or `base64`."
_SHOWN_WORDS = (
    "A file: its handle (file_...), its content as plain text, or an object with `text` or `base64`."
)
_FILE = {
    "description": _HASHED_WORDS,
    "type": ["string", "object"],
    "properties": {"text": _TEXT, "base64": _TEXT, "filename": _TEXT, "content_type": _TEXT},
    "additionalProperties": False,
}


def offering_handles(binding: Binding) -> Binding:
    """Changes the words only after the digest is made, so that approvals which predate handles still hold."""
    operation = binding.operation
    if operation.config.get("body", {}).get("encoding") not in ("multipart", "raw"):
        return binding
    text = msgspec.json.encode(operation.tool.input_schema).decode().replace(_HASHED_WORDS, _SHOWN_WORDS)
    return with_schema(binding, msgspec.json.decode(text))


def add_body(
    raw: Json, arguments: ArgumentCollector, withheld: ReservedParameters, wanted: str | None
) -> RequestBody | None:
    """`wanted` is the media type to use, if the operation offers it."""
    content = {kind.strip(): media for kind, media in mapping(raw.get("content")).items()}
    if not content:
        return None
    offered = wanted if wanted in content else min(content, key=_rank)
    if not (offered.isascii() and offered.isprintable()):
        raise UnusableOperation(f"{offered!r} is not a media type")
    return _BodyImporter(raw, offered, arguments.document.follow(content[offered]), arguments).body(withheld)


def _rank(media_type: str) -> tuple[int, bool, bool]:
    return _PREFERRED.index(_encoding(media_type)), "*" in media_type, media_type != "application/json"


def _encoding(media_type: str) -> Encoding:
    kind = media_type.lower()
    if is_json(kind) or kind in ("*/*", "application/*"):
        return "json"
    return "form" if kind.startswith(FORM) else "multipart" if kind.startswith("multipart/") else "raw"


class _BodyImporter:
    """Adds the arguments for one media type of a request body."""

    def __init__(self, raw: Json, media_type: str, media: Json, arguments: ArgumentCollector) -> None:
        self._arguments, self._resolver = arguments, arguments.resolver
        self._node = self._resolver.of(media.get("schema"))
        self._encodings = mapping(media.get("encoding"))
        self._required = is_set(raw.get("required"))
        self._description = prose(raw.get("description")) or self._node.description
        self._encoding = "raw" if self._node.binary else _encoding(media_type)
        usual = "application/json" if self._encoding == "json" else "application/octet-stream"
        self._media_type = usual if "*" in media_type else media_type

    def body(self, withheld: ReservedParameters) -> RequestBody:
        if self._encoding == "raw":
            how = self._raw()
        else:
            how = self._spread(withheld) if self._is_plain_object() else self._whole()
        return RequestBody(
            media_type=self._media_type, encoding=self._encoding, required=self._required, **how
        )

    def _is_plain_object(self) -> bool:
        node = self._node
        varies = node.choices or node.patterns or node.extensible
        return node.allows("object") and not varies and 0 < len(node.properties) <= _MOST_FIELDS

    def _raw(self) -> Json:
        is_text = _TEXT_TYPE.match(self._media_type) and not self._node.binary
        node = self._resolver.of(_TEXT if is_text else _FILE)
        if is_text and self._node.keywords.get("type") == "string":
            node = self._node
        fields = ", ".join(self._resolver.writable(self._node)[0])
        note = f"Sent as {self._media_type}." + (f" Its fields: {fields}." if fields else "")
        return {"argument": self._add_whole(_described(node, self._description), note)}

    def _spread(self, withheld: ReservedParameters) -> Json:
        properties, required = self._resolver.writable(self._node)
        fields, needed = [], []
        for name, node in (properties | {n: SchemaNode() for n in required if n not in properties}).items():
            if self._encoding != "json" and withheld.covers("body", name, node.description):
                continue
            must = name in required
            if must and self._encoding != "json":
                node = replace(node, keywords=never_absent(node.keywords))
            note = "Required whenever a body is sent." if must and not self._required else ""
            argument = self._arguments.add(
                name, "body", self._shown(name, node), required=must and self._required, note=note
            )
            fields.append(self._field(argument, name, node))
            needed += [argument] if note and argument not in self._arguments.bound else []
        if needed:
            self._arguments.require_together(needed, [each.argument for each in fields])
        self._arguments.others = self._node.others or False
        return {"fields": tuple(fields), "open": bool(self._node.others)}

    def _whole(self) -> Json:
        node = replace(self._node, description=self._description)
        members = dict(self._members(node))
        if self._encoding != "json":
            files = {
                name: _FILE for name, each in members.items() if each.binary and self._is_file(name, each)
            }
            node = replace(
                node, keywords=node.keywords | {"type": "object"}, properties=node.properties | files
            )
        bound = self._arguments.bound
        fields = [
            self._field(name if name in bound else "", name, each)
            for name, each in members.items()
            if name in bound or name in self._encodings or self._is_file(name, each)
        ]
        return {"argument": self._add_whole(node), "fields": tuple(fields)}

    def _members(self, node: SchemaNode) -> Iterator[tuple[str, SchemaNode]]:
        """The properties of the object and of its alternatives, where any may need special handling."""
        pending = [node] if self._encoding != "json" or self._arguments.bound else []
        seen = set(pending)
        for each in pending:
            yield from self._resolver.writable(each)[0].items()
            branches = dict.fromkeys(self._resolver.of(raw) for choice in each.choices for raw in choice)
            pending += [branch for branch in branches if branch not in seen]
            seen.update(branches)

    def _add_whole(self, node: SchemaNode, note: str = "") -> str:
        return self._arguments.add("body", "request", node, required=self._required, note=note)

    def _field(self, argument: str, name: str, node: SchemaNode) -> ApiInput:
        declared = mapping(self._encodings.get(name))
        how: dict[str, Any] = {"file": self._is_file(name, node)}
        if declared.keys() & {"style", "explode", "allowReserved"}:
            how |= style_of(declared, "body")
        if (kind := prose(declared.get("contentType")).partition(",")[0]) and "*" not in kind:
            how["media_type"] = kind
        return ApiInput(argument=argument, name=name, place="body", **how)

    def _is_file(self, name: str, node: SchemaNode) -> bool:
        if self._encoding != "multipart":
            return False
        inner = [node.items, *(each for choice in node.choices for each in choice)]
        # From 3.1 on, a file is a part with a media type and no JSON type.
        untyped = node.is_leaf and not node.keywords and "contentType" in mapping(self._encodings.get(name))
        return node.binary or untyped or any(self._resolver.of(each).binary for each in inner)

    def _shown(self, name: str, node: SchemaNode) -> SchemaNode:
        if not self._is_file(name, node):
            return node
        if node.items:
            return replace(node, items=_FILE)
        return _described(self._resolver.of(_FILE), node.description)


def _described(node: SchemaNode, text: str) -> SchemaNode:
    if text == node.description:
        return node
    return replace(node, description=f"{node.description} {text}".strip())
