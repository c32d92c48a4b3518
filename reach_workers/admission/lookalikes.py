"""Keys that an API may take for one that we check.

Go reads `email` as `Email`, and protobuf reads `fileId` as `file_id`. Where an object has both, the API may
act on the one that nobody looked at.
"""

from collections.abc import Collection
from typing import Any

_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_OF_ITEMS = {"items", "prefixItems", "contains"}


def is_lookalike(key: str, names: Collection[str]) -> bool:
    """Whether the key is none of the names, but differs from one only in case, `_` or `-`."""
    return key not in names and _folded(key) in map(_folded, names)


def holds_lookalike(keys: Collection[str], name: str) -> bool:
    """Whether one of the keys is a lookalike of this name. They are folded at once, since each call asks."""
    return _folded("\n".join(keys)).split("\n").count(_folded(name)) > (name in keys)


def has_lookalike(value: Any, schema: Any) -> bool:
    """Whether the value has a lookalike of a property that the schema names at that place."""
    if isinstance(schema, list):
        return any(has_lookalike(value, each) for each in schema)
    if not isinstance(schema, dict) or not isinstance(value, dict | list):
        return False
    if has_lookalike(value, [schema[each] for each in _IN_PLACE & schema.keys()]):
        return True
    if isinstance(value, list):
        items = [schema[each] for each in _OF_ITEMS & schema.keys()]
        return bool(items) and any(has_lookalike(each, items) for each in value)
    named, others = schema.get("properties", {}), schema.get("additionalProperties")
    return any(
        is_lookalike(key, named) or has_lookalike(each, named.get(key, others)) for key, each in value.items()
    )


def _folded(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "")
