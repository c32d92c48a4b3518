"""A JSON value in both of its forms. Decoding is most of what a large result costs, so it is put off."""

import codecs
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from reach_workers.results.encoding import decode_json
from reach_workers.results.summary import KEYS, ROWS

LARGE = 1 << 16

_UNREAD = object()
_SKIMMED_LEVELS = 6  # each costs one more pass over the text
_NEEDLESS_ESCAPE = re.compile(rb"\\[u/]")
_NUMBER_SHAPES = bytes.maketrans(b"123456789E]}", b"000000000e,,")
_HUGE_EXPONENT = re.compile(rb"0e\+?000+,")

_decode = msgspec.json.Decoder().decode
_split = msgspec.json.Decoder(list[Raw] | dict[str, Raw] | str | int | float).decode
_encode = msgspec.json.Encoder().encode


class Document:
    __slots__ = ("_value", "data")

    def __init__(self, data: bytes, value: Any = _UNREAD) -> None:
        self.data = data
        self._value = value

    @classmethod
    def of(cls, value: Any) -> "Document":
        return cls(_encode(value), value)

    @classmethod
    def read(cls, body: bytes) -> "Document":
        """Compact, and with characters in place of escapes. Raises ValueError if the body is not JSON."""
        body = body.removeprefix(codecs.BOM_UTF8)
        if len(body) > LARGE and not _NEEDLESS_ESCAPE.search(body):
            data = msgspec.json.format(body, indent=-1)
            if _surely_decodes(data):
                return cls(data)
        return cls.of(decode_json(body))

    @property
    def value(self) -> Any:
        if self._value is _UNREAD:
            self._value = _decode(self.data)
        return self._value

    def skimmed(self, max_chars: int) -> Any:
        """The value, but what a summary of this length would only count stays `Raw`."""
        if self._value is not _UNREAD or len(self.data) <= LARGE:
            return self.value
        return _skimmed(self.data, 4 * max(max_chars, 1000), _SKIMMED_LEVELS)


def _surely_decodes(data: bytes) -> bool:
    """Compacting checks the syntax, but not that the text is UTF-8 and that each number is in range."""
    if not data.isascii():
        data.decode()
    shapes = data.translate(_NUMBER_SHAPES)
    return data[0] in b'[{"' and b"0" * 100 not in shapes and not _HUGE_EXPONENT.search(shapes)


def _skimmed(data: bytes | Raw, large: int, levels: int) -> Any:
    if len(data) <= large or not levels or _holds_tiny_scalars(data):
        return _decode(data)
    value = _split(data)
    if isinstance(value, dict):
        shown: set[Any] = {*islice(value, KEYS), *islice(reversed(value), KEYS)}
    else:
        shown = {*range(len(value))[:ROWS], *range(len(value))[-ROWS:]} if isinstance(value, list) else set()
    for place in shown:
        value[place] = _skimmed(value[place], large, levels - 1)
    return value


def _holds_tiny_scalars(data: bytes | Raw) -> bool:
    """Small numbers, true and null cost less decoded than `Raw`."""
    return bool(re.fullmatch(rb"\[[^\[{\".]*", memoryview(data)[:200]))


@contextmanager
def collector_paused() -> Iterator[None]:
    """JSON has no cycles, and looking for them among a million new objects triples the time to decode."""
    if was_running := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
