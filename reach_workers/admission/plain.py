"""Copies whatever a caller passed into plain JSON values, within the limits on size and depth."""

from collections.abc import Callable, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from math import isfinite
from typing import Any
from uuid import UUID

import msgspec

from reach_workers.admission.errors import Refusal
from reach_workers.calls import MAX_ARGUMENT_BYTES, MAX_ARGUMENT_DEPTH
from reach_workers.catalog.json_text import GivenTwice, InvalidJson, check_keys, read_decimal, read_json
from reach_workers.file import File

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(float_hook=read_decimal).decode
_SHORT = 1e18  # a number below this is finite and has few digits
_FEW = 8
_SUBCLASSED: dict[type, Callable[[Any], Any]] = {
    Mapping: dict,
    list: list,
    tuple: list,
    str: str.__str__,
    int: int,
    float: float,
}


def plain_arguments(given: Any) -> dict[str, Any]:
    """Takes a mapping or JSON text, and returns a copy that the caller cannot change. Raises `Refusal`."""
    if type(given) is not dict:
        given = _as_object(given)
    arguments: dict[str, Any] = _Copier().copy(given, 1)
    check_size(arguments)
    return arguments


def check_size(arguments: dict[str, Any]) -> None:
    try:
        size = len(_encode(arguments))
    except UnicodeEncodeError:
        raise _not_json("text with a lone surrogate") from None
    except ValueError:
        raise _not_json("an integer with too many digits") from None
    if size > MAX_ARGUMENT_BYTES:
        raise _too_long()


def _as_object(given: Any) -> Mapping[Any, Any]:
    if isinstance(given, str | bytes):
        given = _parse(given)
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise _invalid('The arguments must be a JSON object, such as {"name": "value"}.')
    return given


def decoded(text: str | bytes) -> Any:
    raw = text.encode() if isinstance(text, str) else text
    try:
        check_keys(raw, value := _decode(raw))
    except GivenTwice as error:
        raise _invalid(f"The arguments give {error}. Keep one.") from None
    return value


def _parse(text: str | bytes) -> Any:
    if len(text) > MAX_ARGUMENT_BYTES:
        raise _too_long()
    try:
        return decoded(text) if text.strip() else None
    except RecursionError:
        raise too_deep() from None
    except UnicodeError:
        raise _not_json("text that is not valid Unicode") from None
    except msgspec.DecodeError as error:
        fault = _fault(text, error)
        raise _invalid(f"The arguments must be a JSON object, and this text is not one: {fault}.") from None


def _fault(text: str | bytes, error: msgspec.DecodeError) -> str:
    """The slower reader's wording, which names the line and the usual slips."""
    try:
        read_json(text)
    except InvalidJson as fault:
        return str(fault)
    return str(error)


class _Copier:
    """Counts the size while it copies, since a few shared references can stand for gigabytes or a cycle."""

    __slots__ = ("room",)

    def __init__(self) -> None:
        self.room = MAX_ARGUMENT_BYTES

    def copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            self.room -= len(value)
        elif kind is int:
            self.room -= value.bit_length() >> 2
        elif kind is dict:
            self._enter(value, depth)
            return self._copy_object(value, depth + 1)
        elif kind is list:
            self._enter(value, depth)
            return self._copy_list(value, depth + 1)
        elif kind is float:
            if not isfinite(value):
                raise _not_json("NaN or an infinite number")
        elif kind is not bool and value is not None:
            return self.copy(_builtin(value), depth)
        if self.room < 0:
            raise _too_long()
        return value

    def _enter(self, container: Any, depth: int) -> None:
        self._spend(len(container) + 1)
        if depth > MAX_ARGUMENT_DEPTH:
            raise too_deep()

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise _too_long()

    def _copy_object(self, given: dict[Any, Any], depth: int) -> dict[str, Any]:
        copied = {}
        for key, value in given.items():
            name = key if type(key) is str else self._name(key)
            self.room -= len(name)
            copied[name] = self.copy(value, depth)
        if len(copied) < len(given):
            raise _not_json("two keys that read the same as text")
        return copied

    def _copy_list(self, given: list[Any], depth: int) -> list[Any]:
        if len(given) > _FEW:  # a third quicker for 1,000 ids than copying each
            kinds = set(map(type, given))
            if kinds == {str}:
                self._spend(sum(map(len, given)))
                return given.copy()
            if kinds <= {int, float} and all(map(_SHORT.__gt__, map(abs, given))):
                return given.copy()
        return [self.copy(item, depth) for item in given]

    def _name(self, key: Any) -> str:
        name = self.copy(key, 1)
        if type(name) is not str and not (type(name) is int and name.bit_length() <= 64):
            raise _not_json("a key that is not text")
        return str(name)


def _builtin(value: Any) -> Any:
    """The JSON form of a Python value that has exactly one."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal) and not value.is_finite():
        return float("nan")
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    for family, builtin in _SUBCLASSED.items():
        if isinstance(value, family):
            return builtin(value)
    if isinstance(value, File):
        raise _invalid("The arguments hold a File. Pass the handle that `upload` returns for it.")
    raise _not_json(f"a value of type {type(value).__name__}")


def _invalid(message: str) -> Refusal:
    return Refusal("ValidationError", "arguments are not a JSON object", message)


def _not_json(what: str) -> Refusal:
    return _invalid(f"The arguments hold {what}, which JSON cannot carry.")


def _too_long() -> Refusal:
    return Refusal(
        "TooLarge", "argument size limit", "The arguments are larger than 1 MiB. Send less at a time."
    )


def too_deep() -> Refusal:
    message = f"The arguments are nested more than {MAX_ARGUMENT_DEPTH} levels deep."
    return Refusal("TooLarge", "argument depth limit", message)
