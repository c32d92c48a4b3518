"""A tool's schema, written out level by level until it is as large as a model can use.

What no longer fits keeps only its type, so a shortened schema accepts more than the document's, never less.
"""

import re
from collections import deque
from typing import Any

from reach_workers.connectors.openapi.importer.document import Json, shortened
from reach_workers.connectors.openapi.importer.outlines import Outline, Outlines

_STRUCTURE_CHARS = 18_000
_TOTAL_CHARS = 22_000  # descriptions share what the structure leaves
_DESCRIPTION_CHARS = (600, 300, 150, 80, 40)
_DEEPEST = 16
_WORTH_SHARING = 200  # characters
_PLACE_CHARS = 24  # the punctuation and type of one nested schema


def fitted(arguments: dict[str, Outline], others: Any, outlines: Outlines) -> Json:
    """An object with all these properties, whatever their number. Raises `Unusable`."""
    fitter = _Fitter(outlines)
    schema: Json = {
        "type": "object",
        "properties": {name: fitter.place(each, 0, name) for name, each in arguments.items()},
        "additionalProperties": fitter.inner(others, 0) if isinstance(others, dict) else bool(others),
    }
    definitions = fitter.finish()
    return schema | {"$defs": definitions} if definitions else schema


class _Fitter:
    def __init__(self, outlines: Outlines) -> None:
        self._outlines = outlines
        self._used = 0
        self._pending: deque[tuple[Outline, Json, int]] = deque()
        self._places: dict[Outline, list[Json]] = {}  # only the first of each is written out
        self._described: list[tuple[Json, str]] = []

    def place(self, outline: Outline, depth: int, name: str = "", *, branch: bool = False) -> Json:
        """A schema that holds the type now, and the rest when its turn comes."""
        schema = {"type": outline.keywords["type"]} if "type" in outline.keywords else {}
        self._used += _PLACE_CHARS + len(name)
        is_small = outline.is_leaf and outline.size <= _WORTH_SHARING
        # Choices within choices are never shared, or a `$ref` could lead to itself on the same value.
        if not (branch and outline.choices) and not is_small:
            places = self._places.setdefault(outline, [])
            places.append(schema)
            if len(places) > 1:
                self._used += len(outline.name)
                return schema
        if is_small:  # at once, so that an object is shown with its fields' choices and bounds, or not at all
            self._write(outline, schema, depth)
        else:
            self._pending.append((outline, schema, depth))
        if outline.explanation:
            self._described.append((schema, outline.explanation))
        return schema

    def inner(self, raw: Any, depth: int, *, branch: bool = False) -> Json:
        return self.place(self._outlines.of(raw), depth, branch=branch)

    def finish(self) -> Json:
        """Completes every place, and returns the definitions that several of them share."""
        while self._pending:
            outline, schema, depth = self._pending.popleft()
            # An argument keeps its own small constraints even when the room is gone.
            if depth < _DEEPEST and (
                self._used + outline.size < _STRUCTURE_CHARS or (not depth and outline.size < _WORTH_SHARING)
            ):
                self._write(outline, schema, depth + 1)
        self._describe()
        return self._share()

    def _write(self, outline: Outline, schema: Json, depth: int) -> None:
        schema.update(outline.shown)
        self._used += outline.size - (_PLACE_CHARS - 8 if "type" in schema else 0)
        if outline.properties or outline.required or outline.patterns or outline.others is not None:
            self._write_members(outline, schema, depth)
        if outline.first_items and self._has_room(len(outline.first_items)):
            schema["prefixItems"] = [self.inner(each, depth) for each in outline.first_items]
        if outline.items and bool(outline.first_items) == ("prefixItems" in schema):
            schema["items"] = self.inner(outline.items, depth)
        for branches in outline.choices:
            if self._has_room(len(branches)):
                choice = [self.inner(each, depth, branch=True) for each in branches]
                if schema.setdefault("anyOf", choice) is not choice:
                    schema.setdefault("allOf", []).append({"anyOf": choice})

    def _write_members(self, outline: Outline, schema: Json, depth: int) -> None:
        properties, required = self._outlines.writable(outline)
        if required and self._has_room(len(required)):
            schema["required"] = list(required)
            self._used += sum(map(len, required)) + 3 * len(required) + 12
        whole = self._has_room(len(properties) + len(outline.patterns))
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
            self._write_others(outline, schema, depth)

    def _write_others(self, outline: Outline, schema: Json, depth: int) -> None:
        if outline.patterns:
            patterns = outline.patterns.items()
            schema["patternProperties"] = {
                key: self.place(self._outlines.of(raw), depth, key) for key, raw in patterns
            }
        if isinstance(outline.others, dict):
            schema["additionalProperties"] = self.inner(outline.others, depth)
        elif outline.others is False and not (outline.extensible or outline.choices):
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
        for outline, places in self._places.items():
            if len(places) > 1 and places[0].keys() - {"type"}:
                name = re.sub(r"\W", "_", outline.name[:60], flags=re.ASCII) or "shape"
                while name in definitions:
                    name += f"_{len(definitions)}"
                definitions[name] = dict(places[0])
                for schema in places:
                    schema.clear()
                    schema["$ref"] = f"#/$defs/{name}"
        return definitions
