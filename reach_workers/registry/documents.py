"""From a YAML file to nodes.

It is built on the C parser's events, because a loader would drop line numbers, let a repeated key win in
silence, and overflow its stack on deep nesting.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from reach_workers.catalog.definitions import MAX_TOOLS
from reach_workers.errors import RegistryError
from reach_workers.registry.nodes import Node, Problems
from reach_workers.registry.scalars import Scalars

_MAX_DEPTH = 100
# Aliases may repeat what is written, in proportion: each tool can share a block, but no file can explode.
_FREE_REPEATS = 50_000
_REPEATS_PER_VALUE = 50
_STANDARD_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}
_HINTS = {
    b"\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "this line or the one before has a no-break space; type a plain one",
    "：".encode(): "this line or the one before has a full-width colon; after a key, type ': '",
    "\N{IDEOGRAPHIC SPACE}".encode(): "this line or the one before has a full-width space; type a plain one",
    b"```": "remove the Markdown fence",
    b"": "check the indentation, and quote a value that holds ': ', '{' or '[', or starts with '*'",
}


def read_documents(content: bytes, file: str, scalars: Scalars, problems: Problems) -> list[Node]:
    """Raises `RegistryError` if the file cannot be read on; lesser faults go to `problems`."""
    try:
        return _Builder(yaml.parse(content, yaml.CSafeLoader), file, scalars, problems).documents()
    except yaml.MarkedYAMLError as error:
        raise RegistryError([_syntax_problem(error, file, content)]) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise RegistryError([f"{file}:{line}: {error.reason}; save the file as plain UTF-8 text"]) from None


def _syntax_problem(error: yaml.MarkedYAMLError, file: str, content: bytes) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = (
        f" {error.context} that starts on line {error.context_mark.line + 1}" if error.context_mark else ""
    )
    nearby = b"".join(content.splitlines()[max(line - 2, 0) : line])
    hint = next(hint for sign, hint in _HINTS.items() if sign in nearby)
    return f"{file}:{line}: not valid YAML: {error.problem}{context} ({hint})"


class _Builder:
    def __init__(self, events: Iterator[Any], file: str, scalars: Scalars, problems: Problems) -> None:
        self._events = events
        self._file = file
        self._scalars = scalars
        self._problems = problems
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its size and its height
        self._written = 0
        self._repeated = 0
        self._deepest = 0

    def documents(self) -> list[Node]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._node(next(self._events), 0) for _ in starts]

    def _node(self, event: Any, depth: int, line: int = 0) -> Node:
        """A value in a mapping takes its key's `line`."""
        line = line or event.start_mark.line + 1
        if type(event) is yaml.AliasEvent:
            return self._alias(str(event.anchor), depth, line)
        if event.anchor is None:
            return self._content(event, depth, line)
        size, deepest, self._deepest = self._written + self._repeated, self._deepest, depth
        node = self._content(event, depth, line)
        self._anchors[event.anchor] = (node, self._written + self._repeated - size, self._deepest - depth)
        self._deepest = max(deepest, self._deepest)
        return node

    def _content(self, event: Any, depth: int, line: int) -> Node:
        self._written += 1
        if event.tag and event.tag not in _STANDARD_TAGS:
            raise self._problem(line, f"the tag {event.tag} is not supported")
        if type(event) is yaml.ScalarEvent:
            self._written += len(event.value) // 100
            typed = not event.tag.endswith(":str") if event.tag else not event.style
            return self._scalars.read(event.value, self._file, line, typed=typed)
        self._reach(depth + 1, line)
        read = self._mapping if type(event) is yaml.MappingStartEvent else self._sequence
        return Node(read(depth + 1), self._file, line)

    def _alias(self, anchor: str, depth: int, line: int) -> Node:
        if anchor not in self._anchors:
            raise self._problem(
                line, f"*{anchor} refers to no finished anchor; quote a pattern that starts with '*'"
            )
        node, size, height = self._anchors[anchor]
        self._repeated += size
        if self._repeated > _FREE_REPEATS + _REPEATS_PER_VALUE * self._written:
            raise self._problem(line, "the aliases in this file expand to too much data")
        self._reach(depth + height, line)
        return replace(node, line=line)

    def _sequence(self, depth: int) -> list[Node]:
        items = []
        while type(event := next(self._events)) is not yaml.SequenceEndEvent:
            items.append(self._node(event, depth))
            if depth <= 2 and len(items) > MAX_TOOLS:
                raise too_many_tools(items[-1].place)
        return items

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        while type(event := next(self._events)) is not yaml.MappingEndEvent:
            line = event.start_mark.line + 1
            if type(event) is not yaml.ScalarEvent:
                raise self._problem(line, "a key must be plain text; quote a value that starts with '{'")
            key, node = event.value, self._node(next(self._events), depth, line)
            if key in own:
                self._problems.add(
                    self._problem(line, f"the key {key!r} is repeated; it is also at {own[key].place}")
                )
            own.setdefault(key, node)
        return _merged(own.pop("<<")) | own if "<<" in own else own

    def _reach(self, depth: int, line: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > _MAX_DEPTH:
            raise self._problem(line, f"this is nested more than {_MAX_DEPTH} levels deep")

    def _problem(self, line: int, message: str) -> RegistryError:
        return RegistryError([f"{self._file}:{line}: {message}"])


def _merged(node: Node) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    for each in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(each.value, dict):
            raise each.problem("`<<` takes a mapping or a list of mappings")
        merged = each.value | merged
    return merged


def too_many_tools(place: str) -> RegistryError:
    return RegistryError([f"{place}: a registry holds at most {MAX_TOOLS:,} tools"])
