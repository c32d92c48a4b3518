"""Matching names against globs, and tool names in the form that every model provider accepts."""

import fnmatch
import hashlib
import re
from collections.abc import Container
from functools import lru_cache

_PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
HASHED_ALIAS = re.compile(r".*___[0-9a-f]{10}")


def matches(globs: tuple[str, ...], name: str) -> bool:
    return bool(globs) and _compiled(globs).match(name) is not None


@lru_cache(maxsize=4096)
def _compiled(globs: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)))


def alias(name: str, names: Container[str] = ()) -> str:
    """`orders.get` as `orders__get`. `names` are the catalog's tools, whose own names no alias may take.

    Apart from that an alias depends on nothing but its name, so a deploy does not change its meaning
    in the middle of a conversation.
    """
    if _PORTABLE.fullmatch(name):
        return name
    plain = name.replace(".", "__")
    reversible = "___" not in plain and "__" not in name
    if reversible and _PORTABLE.fullmatch(plain) and plain not in names:
        return plain
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    stem = stem if stem[:1].isalpha() else f"_{stem}"
    return f"{stem[:51]}___{hashlib.sha256(name.encode()).hexdigest()[:10]}"
