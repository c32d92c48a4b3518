"""JSON that people type or save: its one reader, the one wording of its faults, and the texts in a value."""

import json
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from math import isinf
from typing import Any, NoReturn, TypeVar

import msgspec

from reach_workers.errors import spelt

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_CENTS_AT_RISK = 1e13  # from here on, the 16th and 17th digits of an amount are its cents
_HINTS = {
    ("//", "/*", "#"): "JSON has no comments",
    ("`",): "remove the Markdown fence",
    ("'",): "JSON's quotes are double ones",
}


class InvalidJson(ValueError):
    """`str(error)` is a phrase with the cause and, if it is known, the line and column."""

    def __init__(self, reason: str, line: int = 0, column: int = 0) -> None:
        super().__init__(f"{reason} at line {line}, column {column}" if line else reason)
        self.reason, self.line, self.column = reason, line, column


class GivenTwice(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name[:80]!r} twice, with different values")


def once_each(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in pairs:
        if (first := found.setdefault(name, value)) is not value and repr(first) != repr(value):
            raise GivenTwice(name)
    return found


def read_decimal(text: str) -> float | str:
    """A JSON number with a fraction or an exponent. It stays text if a double would round it."""
    number = float(text)
    if len(text) <= 18 and abs(number) < _CENTS_AT_RISK:  # too short for 18 digits, so they need no counting
        return number
    if isinf(number):
        raise InvalidJson("it holds a number that is out of range")
    if len(text) <= 16:
        return number
    digits = len(text.lower().partition("e")[0].replace(".", "").lstrip("-0"))
    # Programs print a double with up to 17 digits, and not all of them get the last one right.
    if digits <= 17 and abs(number) < _CENTS_AT_RISK:
        return number
    in_full = f"{number:.{digits - 1}e}"  # some print more digits than they need
    return number if Decimal(text) in (Decimal(repr(number)), Decimal(in_full)) else text


def read_json(
    text: str | bytes,
    pairs: Callable[[list[tuple[str, Any]]], Any] = once_each,
    decimals: Callable[[str], Any] = float,
) -> Any:
    """Raises `InvalidJson`. Bytes may be UTF-8, UTF-16 or UTF-32, and `pairs` builds each object."""
    try:
        return json.loads(
            text,
            object_pairs_hook=pairs,
            parse_constant=_refuse_constant,
            parse_int=_integer,
            parse_float=decimals,
        )
    except GivenTwice as error:
        raise InvalidJson(f"it gives {error}") from None
    except UnicodeError:
        raise InvalidJson("it is not UTF-8 text") from None
    except RecursionError:
        raise InvalidJson("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise InvalidJson(json_fault(error), error.lineno, error.colno) from None


def _refuse_constant(name: str) -> NoReturn:
    raise InvalidJson(f"JSON has no {name}")


def _integer(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise InvalidJson("it holds an integer with too many digits") from None


def check_keys(text: bytes, decoded: Any) -> None:
    """Raises `GivenTwice`. A decoder keeps the last of two equal keys, and drops a colon with the first."""
    if _encode(decoded).count(b":") != text.count(b":") or b"\\u003" in text:
        json.loads(text, object_pairs_hook=once_each)


def json_fault(error: json.JSONDecodeError) -> str:
    """The parser's words, and the slip behind them where it is a usual one."""
    rest = error.doc[error.pos : error.pos + 2]
    hint = next((hint for signs, hint in _HINTS.items() if rest.startswith(signs)), None)
    if not rest[:1].isascii():
        hint = f"it has {spelt(rest[0])} there"
    elif rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        hint = "remove the comma before the bracket"
    elif not error.doc.strip():
        hint = "it is empty"
    return error.msg.removesuffix(" at") + (f" ({hint})" if hint else "")


def texts_in(value: Any) -> Iterator[str]:
    """Every string, key and whole number in order, since a link or a phone number may be any of them."""
    pending = [value]
    while pending:
        each = pending.pop()
        if isinstance(each, dict):
            for key, item in reversed(each.items()):
                pending += (item, key)
        elif isinstance(each, list):
            pending += reversed(each)
        elif type(each) in (str, int):
            yield str(each)
