"""Which kinds of id an operation needs and supplies, so that a search can offer look-ups.

A kind is the stem of one word: `playlist_id`, `/playlists/{id}` and `PlaylistObject` are all "playlist".
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Tool
from reach_workers.connectors.openapi.document import ApiDocument, Json, UnusableOperation, listed, mapping
from reach_workers.connectors.openapi.operations import PLACEHOLDER, ApiOperation
from reach_workers.search.lexical import spaced, terms

_ID_WORDS = frozenset(terms("id ids sid sids uuid guid gid uri uris"))
_FILLERS = frozenset(terms("object response result model dto base schema info detail summary list item data"))
_DEPTH = 3  # of properties in a response: enough for a page of items within a wrapper


def with_id_kinds(document: ApiDocument, tools: list[tuple[Tool, ApiOperation]]) -> list[Tool]:
    """Keeps only the kinds that one tool supplies and another needs."""
    responses = _Responses(document)
    supplied = [responses.supplied(operation) for _, operation in tools]
    known = set[str]().union(*supplied)
    needed = [known & _needed(operation, tool.input_schema) for tool, operation in tools]
    wanted = set[str]().union(*needed)
    return [
        replace(tool, needs_ids=tuple(sorted(needs)), supplies_ids=tuple(sorted((supplies - needs) & wanted)))
        for (tool, _), needs, supplies in zip(tools, needed, supplied, strict=True)
    ]


class _Responses:
    def __init__(self, document: ApiDocument) -> None:
        self._document = document
        self._found: dict[tuple[int, str, int], set[str]] = {}

    def supplied(self, operation: ApiOperation) -> set[str]:
        """Only a read supplies any, since a look-up must change nothing."""
        kinds: set[str] = set()
        responses = mapping(operation.raw.get("responses")) if operation.method == "GET" else {}
        for response in (each for status, each in responses.items() if status.startswith("2")):
            with suppress(UnusableOperation, RecursionError):
                followed = self._document.follow(response)
                for media in (followed, *mapping(followed.get("content")).values()):
                    name = _kind(PLACEHOLDER.sub("", operation.path))
                    kinds |= self._within(mapping(media).get("schema"), name, _DEPTH)
        return kinds - {""}

    def _within(self, written: Any, name: str, depth: int) -> set[str]:
        """The kinds of the objects that have an id. Each goes by its schema's name, and by its place's."""
        key = id(written), name, depth  # the document outlives this object, so an id stays its schema's
        if not isinstance(written, dict) or key in self._found:
            return self._found.get(key, set())
        kinds = self._found[key] = set()  # at once, so that a schema which contains itself ends here
        schema, own = self._document.follow(written), _kind(str(written.get("$ref", "")).rpartition("/")[2])
        properties = mapping(schema.get("properties"))
        if any(_words(each) and _ID_WORDS.issuperset(_words(each)) for each in properties):
            kinds |= {own, name}
        parts = (
            each for keyword in ("allOf", "anyOf", "oneOf", "items") for each in listed(schema.get(keyword))
        )
        for part in parts:
            kinds |= self._within(part, own or name if "items" not in schema else name, depth)
        for place, part in properties.items() if depth else ():
            kinds |= self._within(part, _kind(place) or name, depth - 1)
        return kinds


def _needed(operation: ApiOperation, input_schema: Json) -> set[str]:
    described = {name: mapping(each) for name, each in schemas.properties(input_schema).items()}
    return {
        kind
        for name in schemas.required(input_schema)
        if name in described and "enum" not in described[name]
        for kind in _asked_for(name, str(described[name].get("description", "")), operation.path)
    }


def _asked_for(name: str, description: str, path: str) -> Iterator[str]:
    yield (named := _kind(name))
    before, in_path, _ = path.partition(f"{{{name}}}")
    if in_path and (not named or _ID_WORDS.isdisjoint(_words(name))):
        yield _kind(before.rstrip("/").rpartition("/")[2])  # /albums/{id}, /issues/{index}
    elif not named:
        yield from terms(description)  # ids: "The ids of the artists or users."


def _kind(name: str) -> str:
    telling = [each for each in _words(name) if each not in _ID_WORDS and each not in _FILLERS]
    return telling[-1] if telling else ""


@lru_cache(10_000)  # a document repeats its names many times
def _words(name: str) -> tuple[str, ...]:
    return tuple(terms(spaced(name)))
