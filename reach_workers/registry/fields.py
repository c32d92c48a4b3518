"""Readers, each of which turns a node into a checked value or raises `RegistryError`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from reach_workers.errors import RegistryError, spelt
from reach_workers.registry.nodes import Node, Problems, advice
from reach_workers.registry.scalars import typed_value

T = TypeVar("T")
Reader = Callable[[Node], T]
Readers = Mapping[str, Reader[Any]]

# Other spellings of keys. The first two are those of the Agent-Reach articles.
_SPELLINGS = {"parameters": "input_schema", "retrable_codes": "retryable_codes", "place": "in"}
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DECEPTIVE = re.compile(r"^[“”‘’„«「＂＇\s]|\s$|[\xa0\xad\u200b\u200e\u200f\u202a-\u202f\u2060-\u2069\ufeff]")
_GROUPED = re.compile(r"\s*[1-9][0-9]{0,2}\.[0-9]{3}(?![0-9])")
_LARGEST = 10**12  # the ledger counts in doubles


@dataclass(slots=True)
class Fields:
    """A mapping whose keys are all known and whose values are all read."""

    node: Node
    values: dict[str, Any]
    nodes: dict[str, Node]

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def __or__(self, winner: "Fields") -> "Fields":
        return Fields(winner.node, self.values | winner.values, self.nodes | winner.nodes)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def pick(self, *keys: str) -> dict[str, Any]:
        return {key: self.values[key] for key in keys if key in self.values}

    def problem(self, key: str, message: str) -> RegistryError:
        return self.nodes.get(key, self.node).problem(message)


def record(node: Node, readers: Readers, *, required: Collection[str] = ()) -> Fields:
    """A key with nothing after it counts as left out."""
    fields, problems = Fields(node, {}, {}), Problems()
    for written, child in entries(node).items():
        with problems:
            key = _known_key(written, child, readers, fields)
            if child.value is not None:
                fields.nodes[key] = child
                fields.values[key] = _read_under(written, readers[key], child)
    for key in required:
        if key not in fields.nodes:
            problems.add(node.problem(f"`{key}` is missing"))
    problems.raise_any()
    return fields


def _known_key(written: str, node: Node, readers: Readers, so_far: Fields) -> str:
    key = written if written in readers else _SPELLINGS.get(written, written)
    if key not in readers:
        raise RegistryError([f"{node.place}: unknown key {written!r}; {advice(written, readers)}"])
    if key in so_far.nodes:
        raise node.problem(f"{written!r} says the same as the key at {so_far.nodes[key].place}; keep one")
    return key


class Unfit(RegistryError):
    """A value of the wrong form. The enclosing record adds the name of its key."""

    def __init__(self, node: Node, wanted: str) -> None:
        super().__init__(node.problem(f"expected {wanted}").problems)
        self.node, self.wanted = node, wanted


def _read_under(key: str, read: Reader[T], node: Node) -> T:
    try:
        return read(node)
    except Unfit as unfit:
        raise unfit.node.problem(f"`{key}` must be {unfit.wanted}") from None


def entries(node: Node) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        raise Unfit(node, "a mapping of keys to values")
    return node.value or {}


def mapping(read: Reader[T]) -> Reader[dict[str, T]]:
    def read_mapping(node: Node) -> dict[str, T]:
        values, problems = {}, Problems()
        for key, child in entries(node).items():
            with problems:
                values[checked_name(key, child)] = _read_under(key, read, child)
        problems.raise_any()
        return values

    return read_mapping


def several(read: Reader[T], *, commas: bool = True) -> Reader[tuple[T, ...]]:
    """A list, or one value standing for a list. With `commas`, `a, b` is taken as `[a, b]`."""

    def read_several(node: Node) -> tuple[T, ...]:
        if not isinstance(node.value, list):
            return tuple(map(read, _split(node, ",，") if commas else [node]))
        values, problems = [], Problems()
        for item in node.value:
            with problems:
                values.append(read(item))
        problems.raise_any()
        return tuple(values)

    return read_several


def _split(node: Node, separators: str) -> list[Node]:
    if not isinstance(node.value, str) or node.blamed:
        return [node]
    pieces = [piece.strip() for piece in re.split(f"[{separators}]", node.value)]
    quoted = node.quoted and len(pieces) == 1
    return [Node(piece, node.file, node.line, piece, quoted=quoted) for piece in pieces if piece]


def text(node: Node) -> str:
    if node.text is None or node.value is None or node.blamed:
        raise Unfit(node, "text; quote it if it holds ': ' or starts with '{' or '['")
    return node.text.strip()


def matching(pattern: str, wanted: str) -> Reader[str]:
    compiled = re.compile(pattern)

    def read_matching(node: Node) -> str:
        if node.text is None or not compiled.fullmatch(text(node)):
            raise Unfit(node, wanted)
        return text(node)

    return read_matching


def choice(*options: str, **spellings: str) -> Reader[str]:
    """One of the options, in any case."""
    meanings = {option.lower(): option for option in options} | spellings

    def read_choice(node: Node) -> str:
        written = (node.text or "").strip().lower()
        if written not in meanings:
            raise Unfit(node, f"one of {', '.join(options)}" + (f", not {node.text!r}" if written else ""))
        return meanings[written]

    return read_choice


def flag(node: Node) -> bool:
    if (value := _FLAGS.get((node.text or "").strip().lower())) is None:
        raise Unfit(node, "true or false")
    return value


def integer(least: int, most: int = _LARGEST) -> Reader[int]:
    def read_integer(node: Node) -> int:
        refuse_grouped_digits(node)
        value = _numeric(node)
        if value is None or value != int(value) or not least <= value <= most:
            raise Unfit(node, "a whole number " + _span(least, most, value))
        return int(value)

    return read_integer


def refuse_grouped_digits(node: Node) -> None:
    if _GROUPED.match(node.text or ""):
        raise Unfit(node, "written without a '.' before three digits, which may or may not mean thousands")


def number(least: float, most: float = _LARGEST) -> Reader[float]:
    def read_number(node: Node) -> float:
        value = _numeric(node)
        if value is None or not least <= value <= most:
            raise Unfit(node, "a number " + _span(least, most, value))
        return value

    return read_number


def _numeric(node: Node) -> float | None:
    value = typed_value(re.sub(r"(?<=\d)_(?=\d{3})", "", (node.text or "").strip()))
    return value if type(value) in (int, float) else None


def _span(least: float, most: float, value: float | None) -> str:
    return f"from {least} to {most:,}" if most < _LARGEST or (value or 0) > most else f"of at least {least}"


def checked_name(name: str, node: Node) -> str:
    """One that only looks right matches nothing, and leaves a field unmasked or a person unrestricted."""
    if not name.isascii() and (odd := _DECEPTIVE.search(name)):
        raise node.problem(f"{name!r} holds {spelt(odd[0])}; type it again without that")
    return name


def _word(node: Node) -> str:
    if not (node.text and re.fullmatch(".+", word := text(node))):
        raise Unfit(node, "a word or a list of words")
    return checked_name(word, node)


def _field_path(node: Node) -> str:
    path = _word(node)
    if not node.quoted and re.search(r"[\s。．]", path):
        raise node.problem(
            f"write {path!r} with ',' between fields and a plain '.' between steps, or quote it"
        )
    return path


def _names(read: Reader[str], separators: str) -> Reader[tuple[str, ...]]:
    """An unquoted item of a list may itself be several, as in `[a，b]`."""
    items = several(lambda node: [*map(read, (not node.quoted and _split(node, separators)) or [node])])
    return lambda node: tuple(name for item in items(node) for name in item)


words = _names(_word, "，、；")  # not at a plain comma, which a role such as `cn=staff,ou=groups` holds
field_paths = _names(_field_path, ",;，、；")
secret_alias = matching(
    r"[A-Za-z_][A-Za-z0-9_]{0,127}", "the name of a secret, such as SHOP_TOKEN, not its value"
)
