"""From whatever a tool returned to JSON."""

import math
import re
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import msgspec

from reach_workers.results.dataframes import plain_value

_encode = msgspec.json.Encoder().encode
_pack = msgspec.msgpack.Encoder().encode
# JSON encoding turns NaN and infinity into null. MessagePack keeps them, as floats that begin like this.
_PACKED_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_RUN = 256
_decode = msgspec.json.Decoder().decode
# An escaped backslash or a whole pair is matched first, so that only a lone half reaches the group.
_SURROGATE_ESCAPE = re.compile(
    rb"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})"
)


def decode_json(text: bytes | str) -> Any:
    """Decodes an upstream's JSON, reading half of an emoji as U+FFFD. Raises ValueError."""
    try:
        return _decode(text)
    except ValueError:
        return _decode(repair_surrogates(well_formed(text).encode() if isinstance(text, str) else text))


def repair_surrogates(data: bytes) -> bytes:
    """Puts U+FFFD for each lone surrogate escape in JSON. JavaScript writes one where it cuts an emoji."""
    return _SURROGATE_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)


def well_formed(text: str) -> str:
    """Puts U+FFFD for each lone surrogate, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encode(value: Any) -> bytes:
    """Compact JSON, with NaN and infinity as strings. Raises TypeError or ValueError if there is none."""
    if (data := _directly(value)) is not None:
        return data
    return _encode(_spelled_out(msgspec.to_builtins(value, enc_hook=_plainer)))


def _directly(value: Any) -> bytes | None:
    try:
        data = _encode(value)
        return data if b"null" not in data or not _PACKED_NOT_FINITE.search(_pack(value)) else None
    except (TypeError, OverflowError, UnicodeEncodeError):
        return None


def _plainer(value: Any) -> Any:
    """For a type that msgspec does not know. What this returns is converted in its turn."""
    if (plain := plain_value(value)) is not NotImplemented:
        return plain
    if isinstance(value, deque | Iterator | KeysView | ValuesView | ItemsView):
        return list(value)  # pydantic would write the bytes in it as text, not as base64
    if isinstance(value, Mapping):
        return dict(value)
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    if hasattr(value, "model_dump"):
        return value.model_dump()  # its JSON mode would turn some NaNs into null
    if hasattr(value, "get_secret_value"):
        return str(value)
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise TypeError(f"{type(value).__name__} objects have no JSON form") from None


def _spelled_out(value: Any) -> Any:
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
    # One NaN in a long list should not have every row walked.
    runs = (value[at : at + _RUN] for at in range(0, len(value), _RUN))
    return [item for run in runs for item in (run if _directly(run) else _spelled_out(run))]


def _key(key: Any) -> Any:
    if isinstance(key, str):
        return well_formed(key)
    return _encode(key).decode() if key is None or isinstance(key, bool) else key
