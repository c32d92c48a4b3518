"""From the text of a YAML or JSON file to values that know their lines, and the problems found in them.

Every scalar is kept as text, so that the field decides whether `1.10` or `no` is a number, a flag or a word.
We build on the C parser's events, because PyYAML's loader would drop line numbers, let a repeated key win in
silence, and overflow its stack on deep nesting.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from math import isfinite
from types import TracebackType
from typing import Any, NamedTuple

import yaml

from reach_workers.catalog.credentials import find_credential
from reach_workers.catalog.definitions import MAX_TOOLS
from reach_workers.errors import RegistryError

KEEP_IT_SECRET = "put it in a secret, and name the alias in `credential_env` or `secrets`"

_MOST_PROBLEMS = 200
_MAX_DEPTH = 100
# Aliases may repeat what is written, in proportion: each tool can share a block, but no file can explode.
_FREE_REPEATS = 50_000
_REPEATS_PER_VALUE = 50
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_HINTS = {
    b"\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "this line or the one before has a no-break space; type a plain one",
    "：".encode(): "this line or the one before has a full-width colon; after a key, type ': '",
    "\N{IDEOGRAPHIC SPACE}".encode(): "this line or the one before has a full-width space; type a plain one",
    b"```": "remove the Markdown fence",
    b"": "check the indentation, and quote a value that holds ': ', '{' or '[', or starts with '*'",
}
_VARIABLE = re.compile(r"\$(\$)(?=\{)|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
# YAML 1.2, not PyYAML's 1.1, in which `no` is false, `010` is 8, `12:30` is 750 and a date is not JSON.
_NULLS = {"", "~", "null", "Null", "NULL"}
_WORDS = dict.fromkeys(_NULLS) | {
    spelling: word == "true" for word in ("true", "false") for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_JSON_STRING = re.compile(r'("(?:[^"\\]++|\\.)*+")(?:(\s*+):)?')


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def problem(self, message: str) -> RegistryError:
        return RegistryError([f"{self}: {message}"])


class Scalar(str):
    """A value as it was typed. `plain` gives what YAML makes of it."""

    quoted = False
    expanded = False  # it holds the value of an environment variable


class QuotedScalar(Scalar):
    quoted = True


class YamlMap(dict[str, Any]):
    null_keys: frozenset[str] = frozenset()  # where the word `null` stands, which in a schema names a type

    def __init__(self, place: Place) -> None:
        self.place = place
        self.places: dict[str, Place] = {}  # of each key

    def merged(self, winner: "YamlMap") -> "YamlMap":
        both = YamlMap(winner.place)
        both.update(self | winner)
        both.places = self.places | winner.places
        both.null_keys = (self.null_keys - winner.keys()) | winner.null_keys
        return both


class YamlList(list[Any]):
    def __init__(self, place: Place) -> None:
        self.place = place
        self.places: list[Place] = []  # of each item


def plain(value: Any) -> Any:
    """The value as JSON types, for a field that takes any."""
    if isinstance(value, Scalar):
        return typed_value(str(value)) if value and not value.quoted else str(value)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


def typed_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and isfinite(float(text)):
        return float(text)
    return text


class Problems:
    """`with problems:` notes a `RegistryError` and carries on, so that one run reports them all."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._causes: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if isinstance(error, RegistryError):
            self.add(error)
        return isinstance(error, RegistryError)

    def add(self, error: RegistryError) -> None:
        self._found += error.problems

    def add_cause(self, error: RegistryError) -> None:
        """For a value that could not be read. Other problems on its line follow from it, and are left out."""
        self._causes += error.problems

    def raise_any(self) -> None:
        """In the order of the files, each once, and not without end."""
        explained = set(map(position, self._causes))
        others = [each for each in self._found if position(each) not in explained]
        found = sorted(dict.fromkeys(self._causes + others), key=position)
        if len(found) > _MOST_PROBLEMS:
            found[_MOST_PROBLEMS:] = [f"... and {len(found) - _MOST_PROBLEMS:,} more problems"]
        if found:
            raise RegistryError(found)


def position(problem: str) -> tuple[str, int]:
    """The file and line that a problem or a warning starts with."""
    file, _, line = problem.partition(": ")[0].rpartition(":")
    return (file, int(line)) if line.isdigit() else (line, 0)


def too_many_tools(place: Place) -> RegistryError:
    return place.problem(f"a registry holds at most {MAX_TOOLS:,} tools")


def advice(name: str, valid: Iterable[str]) -> str:
    """What to write in place of `name`."""
    names = tuple(valid)
    if near := near_miss(name, names, 0.6):
        return f"did you mean {near!r}?"
    if not names:
        return "none is defined"
    return f"the nearest is {near_miss(name, names, 0)!r}; the choices are {', '.join(sorted(names)[:50])}"


def near_miss(name: str, valid: Iterable[str], likeness: float = 0.8) -> str | None:
    return _closest(name[:80], tuple(valid), likeness)


@lru_cache(maxsize=1024)
def _closest(name: str, valid: tuple[str, ...], likeness: float) -> str | None:
    close = [each for each in valid if each.lower() == name.lower()]
    close = close or get_close_matches(name, valid, cutoff=likeness)
    # difflib rates two swapped letters as a worse slip than one letter too many.
    return min(close, key=lambda each: sorted(each) != sorted(name), default=None)


def verbatim(text: str, place: Place, quoted: bool) -> Scalar | None:
    return QuotedScalar(text) if quoted else None if text in _NULLS else Scalar(text)


class ScalarReader:
    """Reads the operator's own values: it refuses credentials, and expands `${VARIABLE}`."""

    def __init__(self, env: Mapping[str, str], problems: Problems, variables: dict[str, Place]) -> None:
        self._env = env
        self._problems = problems
        self._variables = variables  # each one that is expanded is noted here

    def read(self, text: str, place: Place, quoted: bool) -> Scalar | None:
        if len(text) > 8 and self.holds_credential(text, place):
            return QuotedScalar()  # so that no later message can repeat it
        if "${" not in text:
            return verbatim(text, place, quoted)
        # No variable ends after the last brace. There, each `${A:-` would search the rest for one.
        end = text.rfind("}") + 1
        text, rest = text[:end], text[end:].replace("$${", "${")
        whole = _VARIABLE.sub(lambda match: self._expand(match, place), text) + rest
        scalar = verbatim(whole, place, quoted) if whole or quoted else Scalar()
        if scalar is not None:
            scalar.expanded = any(match[2] for match in _VARIABLE.finditer(text))
        return scalar

    def holds_credential(self, value: Any, place: Place) -> bool:
        if isinstance(value, dict | list):
            inside = value.values() if isinstance(value, dict) else value
            return any(self.holds_credential(each, place) for each in inside)
        if kind := isinstance(value, str) and find_credential(value):
            self._problems.add_cause(
                place.problem(f"this looks like a credential ({kind}); {KEEP_IT_SECRET}")
            )
        return bool(kind)

    def _expand(self, match: re.Match[str], place: Place) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return "$"
        self._variables.setdefault(name, place)
        if name not in self._env:
            # With a default, a slip in letter case would go unnoticed.
            other = next((each for each in (name.upper(), name.lower()) if each in self._env), None)
            fix = (
                f", but {other} is; spell both alike" if other else f"; set it, or write ${{{name}:-default}}"
            )
            if other or default is None:
                self._problems.add_cause(place.problem(f"the variable {name} is not set{fix}"))
        return self._env.get(name) or default or ""


ReadScalar = Callable[[str, Place, bool], Scalar | None]


def as_written(value: Any, place: Place, read: ReadScalar = verbatim) -> Any:
    """Values from Python, such as the keywords of `@tool`, as if a file had them all on one line."""
    if isinstance(value, dict):
        mapping = YamlMap(place)
        mapping.update({key: as_written(each, place, read) for key, each in value.items()})
        mapping.places = dict.fromkeys(value, place)
        return mapping
    if isinstance(value, list | tuple):
        return [as_written(each, place, read) for each in value]
    return None if value is None else read(str(value), place, isinstance(value, str))


def json_as_yaml(text: str) -> bytes:
    """Valid JSON on the same lines, in the spelling that the YAML parser reads as JSON means it."""

    def respelt(match: re.Match[str]) -> str:
        string = json.dumps(json.loads(match[1]), ensure_ascii=False)
        # YAML escapes a character beyond U+FFFF as one code, and wants a key's colon on the key's line.
        escaped = re.sub(r"[^ -~]", lambda odd: f"\\U{ord(odd[0]):08x}", string)
        return escaped if match[2] is None else f"{escaped}:{match[2]}"

    return _JSON_STRING.sub(respelt, text).replace("\t", " ").encode()


def read_yaml(
    content: bytes, file: str, problems: Problems, read: ReadScalar = verbatim
) -> list[tuple[Any, Place]]:
    """The documents that are not empty. Raises `RegistryError` if it cannot go on; else see `problems`."""
    try:
        return _YamlBuilder(yaml.parse(content, yaml.CSafeLoader), file, problems, read).documents()
    except yaml.MarkedYAMLError as error:
        line, start = error.problem_mark.line + 1 if error.problem_mark else 1, error.context_mark
        context = f" {error.context} that starts on line {start.line + 1}" if start else ""
        nearby = b"".join(content.splitlines()[max(line - 2, 0) : line])
        hint = next(hint for sign, hint in _HINTS.items() if sign in nearby)
        raise Place(file, line).problem(f"not valid YAML: {error.problem}{context} ({hint})") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise Place(file, line).problem(f"{error.reason}; save the file as plain UTF-8 text") from None


class _YamlBuilder:
    def __init__(self, events: Iterator[Any], file: str, problems: Problems, read: ReadScalar) -> None:
        self._events, self._file, self._problems, self._read = events, file, problems, read
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and its height
        self._written = self._repeated = self._deepest = 0

    def documents(self) -> list[tuple[Any, Place]]:
        firsts = (next(self._events) for each in self._events if type(each) is yaml.DocumentStartEvent)
        found = [(self._value(event, 0, place := self._place(event)), place) for event in firsts]
        return [each for each in found if each[0] is not None]

    def _place(self, event: Any) -> Place:
        return Place(self._file, event.start_mark.line + 1)

    def _value(self, event: Any, depth: int, place: Place) -> Any:
        """A value in a mapping takes the `place` of its key."""
        if type(event) is yaml.AliasEvent:
            return self._alias(str(event.anchor), depth, place)
        if event.anchor is None:
            return self._content(event, depth, place)
        size, deepest, self._deepest = self._written + self._repeated, self._deepest, depth
        value = self._content(event, depth, place)
        self._anchors[event.anchor] = (value, self._written + self._repeated - size, self._deepest - depth)
        self._deepest = max(deepest, self._deepest)
        return value

    def _content(self, event: Any, depth: int, place: Place) -> Any:
        self._written += 1
        if event.tag and event.tag not in _TAGS:
            raise place.problem(f"the tag {event.tag} is not supported")
        if type(event) is yaml.ScalarEvent:
            self._written += len(event.value) // 100
            return self._read(
                event.value, place, event.tag.endswith(":str") if event.tag else bool(event.style)
            )
        self._reach(depth + 1, place)
        return (self._mapping if type(event) is yaml.MappingStartEvent else self._sequence)(depth + 1, place)

    def _alias(self, anchor: str, depth: int, place: Place) -> Any:
        if anchor not in self._anchors:
            raise place.problem(
                f"*{anchor} refers to no finished anchor; quote a pattern that starts with '*'"
            )
        value, size, height = self._anchors[anchor]
        self._repeated += size
        if self._repeated > _FREE_REPEATS + _REPEATS_PER_VALUE * self._written:
            raise place.problem("the aliases in this file expand to too much data")
        self._reach(depth + height, place)
        return value

    def _sequence(self, depth: int, place: Place) -> YamlList:
        items = YamlList(place)
        while type(event := next(self._events)) is not yaml.SequenceEndEvent:
            items.places.append(place := self._place(event))
            items.append(self._value(event, depth, place))
            if depth <= 2 and len(items) > MAX_TOOLS:
                raise too_many_tools(place)
        return items

    def _mapping(self, depth: int, place: Place) -> YamlMap:
        own, nulls = YamlMap(place), []
        while type(event := next(self._events)) is not yaml.MappingEndEvent:
            place = self._place(event)
            if type(event) is not yaml.ScalarEvent:
                raise place.problem("a key must be plain text; quote a value that starts with '{'")
            key, value = event.value, self._value(event := next(self._events), depth, place)
            if value is None and type(event) is yaml.ScalarEvent and event.value.lower() == "null":
                nulls.append(key)
            if key in own:
                self._problems.add(
                    place.problem(f"the key {key!r} is repeated; it is also at {own.places[key]}")
                )
            else:
                own[key], own.places[key] = value, place
        if nulls:
            own.null_keys = frozenset(nulls)
        if "<<" in own:
            shared, place = own.pop("<<"), own.places.pop("<<")
            for each in shared if isinstance(shared, list) else [shared]:
                if not isinstance(each, YamlMap):
                    raise place.problem("`<<` takes a mapping or a list of mappings")
                own = each.merged(own)
        return own

    def _reach(self, depth: int, place: Place) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > _MAX_DEPTH:
            raise place.problem(f"this is nested more than {_MAX_DEPTH} levels deep")
