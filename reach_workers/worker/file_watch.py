"""Noticing that files have changed, by comparing a stamp of them with an earlier one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

Stamp = list[tuple[str, int, int, int]]


def stamp_of(paths: Iterable[str | Path]) -> Stamp:
    """By the time of the last change, since a copy can keep the time of modification and a `chmod` does."""
    stamp = []
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (pathlib is too slow for thousands of files, polled)
            stamp.append((str(path), status.st_ino, status.st_ctime_ns, status.st_size))
    return sorted(stamp)


def files_in(top: Path) -> Iterator[str]:
    """As the registry is read: through links, and without hidden folders such as `.git`."""
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        yield from (f"{folder}/{name}" for name in names)
