"""A tool's arguments, and where in the request each one goes."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Any

from reach_workers.connectors.openapi.importer.document import (
    Document,
    Json,
    Unusable,
    is_set,
    mapping,
    prose,
    sentences,
)
from reach_workers.connectors.openapi.importer.fitting import fitted
from reach_workers.connectors.openapi.importer.keywords import as_json, never_absent, own_keywords
from reach_workers.connectors.openapi.importer.outlines import Outline, Outlines
from reach_workers.connectors.openapi.spec import Input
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


class Arguments:
    """Collects the arguments of one operation."""

    def __init__(self, document: Document, outlines: Outlines, bound: Collection[str]) -> None:
        self.document, self.outlines, self.bound = document, outlines, bound
        self.named: dict[str, Outline] = {}
        self.declared: set[str] = set()  # parameters keep these names before a respelled one may have them
        self.defaults: Json = {}  # what the upstream assumes
        self.others: Any = False  # the schema of arguments beyond those that are named
        self._required: list[str] = []
        self._needs: dict[str, list[str]] = {}

    def add(self, name: str, place: str, outline: Outline, *, required: bool, note: str = "") -> str:
        """Returns the argument's name."""
        argument = self._free_name(name, place)
        keywords, notes = dict(outline.keywords), [outline.description, note]
        if argument != name:
            notes.insert(0, f"`{name}` in the {place}.")
        self.defaults[argument] = keywords.get("default")
        # A model tends to repeat a `default`, and in a PATCH that would overwrite what it should leave alone.
        if "default" in keywords and not required:
            notes.append(f"Default: {as_json(keywords.pop('default'))}.")
        description = reduce(sentences, filter(None, notes), "")
        if (keywords, description) != (outline.keywords, outline.description):
            outline = replace(outline, keywords=keywords, description=description)
        self.named.setdefault(argument, outline)
        if required and argument not in self._required:
            self._required.append(argument)
        return argument

    def add_parameter(self, raw: Json) -> Input:
        name, place = raw["name"], raw["in"]
        if place in ("header", "cookie") and not re.fullmatch(HEADER_NAME, name):
            raise Unusable(f"{name!r} is not a valid name for a {place}")
        media_type, media = next(iter(mapping(raw.get("content")).items()), (None, raw))
        outline = self.outlines.of(self.document.follow(media).get("schema"))
        keywords = outline.keywords | own_keywords({"example": raw.get("example")})
        # OpenAPI allows no empty query value unasked, and leaving it out could widen a filter to everything.
        if place == "query" and not media_type and not is_set(raw.get("allowEmptyValue")):
            keywords = _never_empty(keywords)
        if (required := is_set(raw.get("required"))) and not media_type:
            keywords = never_absent(keywords)
        description = prose(raw.get("description")) or outline.description
        outline = replace(outline, keywords=keywords, description=description)
        argument = self.add(name, place, outline, required=required)
        how = {"media_type": media_type} if media_type else style_of(raw, place)
        return Input(argument=argument, name=name, place=place, **how)

    def require_together(self, needed: list[str], members: list[str]) -> None:
        """Any of `members` requires all that are `needed`. Going through the first keeps the schema small."""
        self._needs = dict.fromkeys(members, needed[:1]) | {needed[0]: needed[1:]}

    def schema(self) -> Json:
        schema = fitted(self.named, self.others, self.outlines)
        needs = {name: others for name, others in self._needs.items() if others}
        extras = {"required": self._required, "dependentRequired": needs}
        return schema | {key: value for key, value in extras.items() if value}

    def _free_name(self, name: str, place: str) -> str:
        # Model providers refuse a whole request over one argument such as `filter[id]` or `$top`.
        spelled = name.replace("<", "_lt").replace(">", "_gt")
        plain = "_".join(re.findall(r"[\w.-]+", spelled))[:_LONGEST_NAME] or place
        # A bound value fills every input of its name, or a caller could still choose the one in the body.
        is_free = plain not in self.named and (plain == name or plain not in self.declared)
        if is_free or plain in self.bound:
            return plain
        numbered = (f"{place}_{plain}"[:_LONGEST_NAME] + str(n or "") for n in range(len(self.named) + 1))
        return next(each for each in numbered if each not in self.named)


def _never_empty(keywords: Json) -> Json:
    is_free_text = "string" in keywords.get("type", ()) and "enum" not in keywords
    return {"minLength": 1} | keywords if is_free_text and keywords.get("default") != "" else keywords


def style_of(raw: Json, place: str) -> Json:
    styles = _STYLES.get(place, ("form",))
    style = raw.get("style") if raw.get("style") in styles else styles[0]
    explode = is_set(raw["explode"]) if "explode" in raw else style in ("form", "cookie")
    return {"style": style, "explode": explode, "allow_reserved": is_set(raw.get("allowReserved"))}
