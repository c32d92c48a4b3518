"""JSON in both directions: encoding whatever a tool returned, and decoding an upstream's answer."""

import codecs
import gc
import math
import os
import re
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from reach_workers.catalog.json_text import read_decimal
from reach_workers.file import File
from reach_workers.results.dataframes import plain_value
from reach_workers.results.pydantic_models import dump_model
from reach_workers.results.summary import KEYS, ROWS

UnstoredFiles = dict[str, File]

_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder().encode
# JSON encoding turns NaN and infinity into null. MessagePack keeps them, as floats that begin like this.
_PACKED_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_RUN = 256
_decode = msgspec.json.Decoder().decode
_decode_exactly = msgspec.json.Decoder(float_hook=read_decimal).decode
# An escaped backslash or a whole pair is matched first, so that only a lone half reaches the group.
_SURROGATE_ESCAPE = re.compile(
    rb"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})"
)
_STRING_OR_DECIMAL = re.compile(
    rb'"(?:[^"\\\n]++|\\.)*+"?|(-?\d{1,200}+\.\d++(?:[eE][+-]?\d\d?(?!\d)|(?![eE])))|[\d.]++'
)


def decode_json(text: bytes | str) -> Any:
    """An upstream's JSON, with U+FFFD for half of an emoji and long decimals as text. Raises ValueError."""
    try:
        return _decode_exactly(text)
    except ValueError:
        return _decode_exactly(
            repair_surrogates(well_formed(text).encode() if isinstance(text, str) else text)
        )


def repair_surrogates(data: bytes) -> bytes:
    """Puts U+FFFD for each lone surrogate escape in JSON. JavaScript writes one where it cuts an emoji."""
    return _SURROGATE_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)


def quote_long_decimals(data: bytes) -> bytes:
    """Makes text of the decimals that a double would round, for JSON that another decoder will read."""
    if not _may_hold_long_decimals(data.translate(_NUMBER_SHAPES)):
        return data
    return _STRING_OR_DECIMAL.sub(_quoted_if_long, data)


def _quoted_if_long(found: re.Match[bytes]) -> bytes:
    is_long = found[1] and isinstance(read_decimal(found[1].decode()), str)
    return b'"%b"' % found[0] if is_long else found[0]


def well_formed(text: str) -> str:
    """Puts U+FFFD for each lone surrogate, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode(value: Any, files: UnstoredFiles | None = None) -> bytes:
    """Compact JSON, with NaN and infinity as strings. Raises TypeError or ValueError if there is none.

    Each `File` in the value is added to `files`, and the JSON has its key in its place.
    """
    if (data := _directly(value)) is not None:
        return data
    return _encode(_spelled_out(msgspec.to_builtins(value, enc_hook=partial(_plainer, files))))


def _directly(value: Any) -> bytes | None:
    """None if the value needs `_spelled_out` first."""
    try:
        data = _encode(value)
        return data if b"null" not in data or not _PACKED_NOT_FINITE.search(_pack(value)) else None
    except (TypeError, OverflowError, UnicodeEncodeError):
        return None


def _plainer(files: UnstoredFiles | None, value: Any) -> Any:
    """For a type that msgspec does not know. What this returns is converted in its turn."""
    if isinstance(value, File) and files is not None:
        files[placeholder := os.urandom(16).hex()] = value
        return placeholder
    if (plain := plain_value(value)) is not NotImplemented:
        return plain
    if isinstance(value, range | deque | Iterator | KeysView | ValuesView | ItemsView):
        return list(value)  # pydantic would write the bytes in it as text, not as base64
    if isinstance(value, Mapping):
        return dict(value)
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    if hasattr(value, "model_dump"):
        return dump_model(value)
    if hasattr(value, "get_secret_value"):
        return str(value)
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise TypeError(f"{type(value).__name__} objects have no JSON form") from None


def _spelled_out(value: Any) -> Any:
    """A copy with a JSON form for NaN, infinity, lone surrogates and keys that are not text."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {_key(key): _spelled_out(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) <= _RUN:
        return [_spelled_out(item) for item in value]
    # Only the runs that need it are walked: three times quicker for one NaN among 20,000 rows.
    runs = (value[at : at + _RUN] for at in range(0, len(value), _RUN))
    return [item for run in runs for item in (run if _directly(run) else _spelled_out(run))]


def _key(key: Any) -> Any:
    if isinstance(key, str):
        return well_formed(key)
    return _encode(key).decode() if key is None or isinstance(key, bool) else key


LARGE = 1 << 16

_UNREAD = object()
_SKIMMED_LEVELS = 6  # each costs one more pass over the text
_NEEDLESS_ESCAPE = re.compile(rb"\\[u/]")
_NUMBER_SHAPES = bytes.maketrans(b"123456789E]}", b"000000000e,,")
_HUGE_EXPONENT = re.compile(rb"0e\+?000+,")

_split = msgspec.json.Decoder(list[Raw] | dict[str, Raw] | str | int | float).decode


class Document:
    """JSON text that is decoded only when its value is needed, which is most of a large result's cost."""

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
        """The value for a summary: rows that it would only count stay undecoded. This saves 30% at 1 MB."""
        if self._value is not _UNREAD or len(self.data) <= LARGE:
            return self.value
        return _skimmed(self.data, 4 * max(max_chars, 1000), _SKIMMED_LEVELS)


def _surely_decodes(data: bytes) -> bool:
    """Compacting checks the syntax, but not that the text is UTF-8 and that a double holds each decimal."""
    if not data.isascii():
        data.decode()
    shapes = data.translate(_NUMBER_SHAPES)
    if _may_hold_long_decimals(shapes):
        return False
    return data[0] in b'[{"' and b"0" * 100 not in shapes and not _HUGE_EXPONENT.search(shapes)


def _may_hold_long_decimals(shapes: bytes) -> bool:
    """Sixteen digits around a point, in JSON whose digits have all been made zeros."""
    return (b"00000000." in shapes or b".00000000" in shapes) and b"0" * 16 in shapes.replace(b".", b"")


def _skimmed(data: bytes | Raw, large: int, levels: int) -> Any:
    if len(data) <= large or not levels:
        return _decode(data)
    value = _split(data)
    if isinstance(value, dict):
        shown: set[Any] = {*islice(value, KEYS), *islice(reversed(value), KEYS)}
    else:
        shown = {*range(len(value))[:ROWS], *range(len(value))[-ROWS:]} if isinstance(value, list) else set()
    for place in shown:
        value[place] = _skimmed(value[place], large, levels - 1)
    return value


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
