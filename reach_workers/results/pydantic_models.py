"""A pydantic model that a tool returned, as plain values. pydantic is not imported here."""

from base64 import b64encode, urlsafe_b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset, deque)


def dump_model(model: Any) -> Any:
    """Not in JSON mode, which would turn some NaNs into null, and plain bytes into text."""
    dumped = model.model_dump()
    if not _has_encoded_bytes(model.__class__):
        return dumped
    # `Base64Bytes` is dumped as bytes that are base64 already, and those must not be encoded again.
    encoded = [encode(each) for each in _bytes_in(model) for encode in (b64encode, urlsafe_b64encode)]
    return _as_text(dumped, set(encoded), plain={id(each) for each in _bytes_in(model)})


@lru_cache(maxsize=256)
def _has_encoded_bytes(model: type) -> bool:
    """Walking a model takes many times as long as dumping it, so only those that need it are walked."""
    return "EncodedBytes" in repr(getattr(model, "__pydantic_core_schema__", None))


def _bytes_in(value: Any) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, Mapping):
        yield from _bytes_in(list(value.values()))
    elif isinstance(value, _COLLECTIONS):
        for item in value:
            yield from _bytes_in(item)
    elif hasattr(value, "model_dump") or is_dataclass(value):
        yield from _bytes_in(getattr(value, "__dict__", None))


def _as_text(value: Any, encoded: set[bytes], plain: set[int]) -> Any:
    if isinstance(value, bytes):
        return value.decode() if value in encoded and id(value) not in plain else value
    if isinstance(value, dict):
        return {key: _as_text(item, encoded, plain) for key, item in value.items()}
    return [_as_text(item, encoded, plain) for item in value] if isinstance(value, _COLLECTIONS) else value
