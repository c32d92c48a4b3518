"""A request body as arguments: one for each field of a plain object, and otherwise one for all of it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from reach_workers.connectors.openapi.importer.arguments import Arguments, style_of
from reach_workers.connectors.openapi.importer.document import Json, Unusable, is_set, mapping, prose
from reach_workers.connectors.openapi.importer.keywords import never_absent
from reach_workers.connectors.openapi.importer.outlines import Outline
from reach_workers.connectors.openapi.importer.withheld import Withheld
from reach_workers.connectors.openapi.spec import FORM, Body, Input, is_json

Encoding = Literal["json", "form", "multipart", "raw"]

_PREFERRED: tuple[Encoding, ...] = ("json", "form", "multipart", "raw")
_MOST_FIELDS = 150
_TEXT_TYPE = re.compile(r"text/|.*(xml|yaml|json|graphql|sql)")
_TEXT = {"type": "string"}
_FILE = {
    "description": "A file: its content as plain text, or an object with either `text` or `base64`.",
    "type": ["string", "object"],
    "properties": {"text": _TEXT, "base64": _TEXT, "filename": _TEXT, "content_type": _TEXT},
    "additionalProperties": False,
}


def add_body(raw: Json, arguments: Arguments, withheld: Withheld, wanted: str | None) -> Body | None:
    """`wanted` is the media type to use, if the operation offers it."""
    content = {kind.strip(): media for kind, media in mapping(raw.get("content")).items()}
    if not content:
        return None
    offered = wanted if wanted in content else min(content, key=_rank)
    if not (offered.isascii() and offered.isprintable()):
        raise Unusable(f"{offered!r} is not a media type")
    return _Builder(raw, offered, arguments.document.follow(content[offered]), arguments).body(withheld)


def _rank(media_type: str) -> tuple[int, bool, bool]:
    return _PREFERRED.index(_encoding(media_type)), "*" in media_type, media_type != "application/json"


def _encoding(media_type: str) -> Encoding:
    kind = media_type.lower()
    if is_json(kind) or kind in ("*/*", "application/*"):
        return "json"
    return "form" if kind.startswith(FORM) else "multipart" if kind.startswith("multipart/") else "raw"


class _Builder:
    def __init__(self, raw: Json, media_type: str, media: Json, arguments: Arguments) -> None:
        self._arguments, self._outlines = arguments, arguments.outlines
        self._outline = self._outlines.of(media.get("schema"))
        self._encodings = mapping(media.get("encoding"))
        self._required = is_set(raw.get("required"))
        self._description = prose(raw.get("description")) or self._outline.description
        self._encoding = "raw" if self._outline.binary else _encoding(media_type)
        usual = "application/json" if self._encoding == "json" else "application/octet-stream"
        self._media_type = usual if "*" in media_type else media_type

    def body(self, withheld: Withheld) -> Body:
        if self._encoding == "raw":
            how = self._raw()
        else:
            how = self._spread(withheld) if self._is_plain_object() else self._whole()
        return Body(media_type=self._media_type, encoding=self._encoding, required=self._required, **how)

    def _is_plain_object(self) -> bool:
        outline = self._outline
        varies = outline.choices or outline.patterns or outline.extensible
        return outline.allows("object") and not varies and 0 < len(outline.properties) <= _MOST_FIELDS

    def _raw(self) -> Json:
        is_text = _TEXT_TYPE.match(self._media_type) and not self._outline.binary
        outline = self._outlines.of(_TEXT if is_text else _FILE)
        if is_text and self._outline.keywords.get("type") == "string":
            outline = self._outline
        fields = ", ".join(self._outlines.writable(self._outline)[0])
        note = f"Sent as {self._media_type}." + (f" Its fields: {fields}." if fields else "")
        return {"argument": self._add_whole(_described(outline, self._description), note)}

    def _spread(self, withheld: Withheld) -> Json:
        properties, required = self._outlines.writable(self._outline)
        fields, needed = [], []
        for name, outline in (properties | {n: Outline() for n in required if n not in properties}).items():
            if self._encoding != "json" and withheld.covers("body", name, outline.description):
                continue
            must = name in required
            if must and self._encoding != "json":
                outline = replace(outline, keywords=never_absent(outline.keywords))
            note = "Required whenever a body is sent." if must and not self._required else ""
            argument = self._arguments.add(
                name, "body", self._shown(name, outline), required=must and self._required, note=note
            )
            fields.append(self._field(argument, name, outline))
            needed += [argument] if note and argument not in self._arguments.bound else []
        if needed:
            self._arguments.require_together(needed, [each.argument for each in fields])
        self._arguments.others = self._outline.others or False
        return {"fields": tuple(fields), "open": bool(self._outline.others)}

    def _whole(self) -> Json:
        outline = replace(self._outline, description=self._description)
        members = dict(self._members(outline))
        if self._encoding != "json":
            files = {
                name: _FILE for name, each in members.items() if each.binary and self._is_file(name, each)
            }
            outline = replace(
                outline, keywords=outline.keywords | {"type": "object"}, properties=outline.properties | files
            )
        bound = self._arguments.bound
        fields = [
            self._field(name if name in bound else "", name, each)
            for name, each in members.items()
            if name in bound or name in self._encodings or self._is_file(name, each)
        ]
        return {"argument": self._add_whole(outline), "fields": tuple(fields)}

    def _members(self, outline: Outline) -> Iterator[tuple[str, Outline]]:
        """The properties of the object and of its alternatives, where any may need special handling."""
        pending = [outline] if self._encoding != "json" or self._arguments.bound else []
        seen = set(pending)
        for each in pending:
            yield from self._outlines.writable(each)[0].items()
            branches = dict.fromkeys(self._outlines.of(raw) for choice in each.choices for raw in choice)
            pending += [branch for branch in branches if branch not in seen]
            seen.update(branches)

    def _add_whole(self, outline: Outline, note: str = "") -> str:
        return self._arguments.add("body", "request", outline, required=self._required, note=note)

    def _field(self, argument: str, name: str, outline: Outline) -> Input:
        declared = mapping(self._encodings.get(name))
        how: dict[str, Any] = {"file": self._is_file(name, outline)}
        if declared.keys() & {"style", "explode", "allowReserved"}:
            how |= style_of(declared, "body")
        if (kind := prose(declared.get("contentType")).partition(",")[0]) and "*" not in kind:
            how["media_type"] = kind
        return Input(argument=argument, name=name, place="body", **how)

    def _is_file(self, name: str, outline: Outline) -> bool:
        if self._encoding != "multipart":
            return False
        inner = [outline.items, *(each for choice in outline.choices for each in choice)]
        # From 3.1 on, a file is a part with a media type and no JSON type.
        untyped = (
            outline.is_leaf and not outline.keywords and "contentType" in mapping(self._encodings.get(name))
        )
        return outline.binary or untyped or any(self._outlines.of(each).binary for each in inner)

    def _shown(self, name: str, outline: Outline) -> Outline:
        if not self._is_file(name, outline):
            return outline
        if outline.items:
            return replace(outline, items=_FILE)
        return _described(self._outlines.of(_FILE), outline.description)


def _described(outline: Outline, text: str) -> Outline:
    if text == outline.description:
        return outline
    return replace(outline, description=f"{outline.description} {text}".strip())
