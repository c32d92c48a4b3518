"""`list` and `search`."""

import heapq
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

from reach_workers.connectors.files.folder import Folder
from reach_workers.connectors.files.patience import Patience
from reach_workers.errors import ToolError

_CHUNK = 1 << 20
_OVERLAP = 4096  # over the longest query, in bytes
_EXCERPT_CHARS = 240


def listing(
    folder: Folder,
    patience: Patience,
    path: str = ".",
    glob: str = "*",
    after: str = "",
    max_entries: int = 100,
) -> Any:
    real = folder.locate(path)
    with folder.entered(real) as descriptor, os.scandir(descriptor) as found:
        names = (each.name for each in found if each.name > after and _fits(each.name, glob))
        entries = filter(None, (_entry(folder, real / name) for name in names))
        first = heapq.nsmallest(max_entries + 1, entries, key=lambda entry: entry["name"])
    return {"path": folder.shown(real), "entries": first[:max_entries], "has_more": len(first) > max_entries}


def _fits(name: str, glob: str) -> bool:
    return fnmatchcase(name.lower(), glob.lower())


def _entry(folder: Folder, path: Path) -> dict[str, Any] | None:
    """A link stands for what it leads to. What is out of bounds is not listed."""
    with suppress(ToolError, OSError):
        real = folder.locate(str(path)) if path.is_symlink() else path
        if not folder.is_closed(real):
            return {"name": folder.shown(path).rpartition("/")[2], **_facts(real.stat())}
    return None


def _facts(status: os.stat_result) -> dict[str, Any]:
    if not stat.S_ISREG(status.st_mode):
        return {"type": "folder" if stat.S_ISDIR(status.st_mode) else "other"}
    return {
        "type": "file",
        "size": status.st_size,
        "modified": datetime.fromtimestamp(int(status.st_mtime), UTC),
    }


def search(
    folder: Folder, patience: Patience, query: str, path: str = ".", glob: str = "*", max_results: int = 50
) -> Any:
    found = _Search(folder, patience, query.casefold())
    matches: list[dict[str, Any]] = []
    for match in found.under(folder.locate(path), glob):
        if len(matches) == max_results:
            return {"matches": matches, "has_more": True, "skipped": found.skipped}
        matches.append(match)
    return {"matches": matches, "has_more": patience.over(), "skipped": found.skipped}


class _Search:
    def __init__(self, folder: Folder, patience: Patience, wanted: str) -> None:
        self._folder, self._patience, self._wanted = folder, patience, wanted
        self.skipped = 0  # binary and unreadable files, and unreadable folders

    def under(self, top: Path, glob: str) -> Iterator[dict[str, Any]]:
        files = self._files(top, glob) if stat.S_ISDIR(top.stat().st_mode) else [top]
        for real in files:
            try:
                with self._folder.open(real) as file:
                    for number, line in self._lines(file):
                        yield {"path": self._folder.shown(real), "line": number, "text": self._excerpt(line)}
            except (ToolError, OSError):
                self.skipped += 1

    def _files(self, top: Path, glob: str) -> Iterator[Path]:
        """No link is followed: what one leads to is either searched in its own place, or out of bounds."""
        for place, folders, names in os.walk(top, onerror=self._skip):
            here = Path(place)
            folders[:] = sorted(name for name in folders if not self._folder.is_closed(here / name))
            for real in (here / name for name in sorted(names)):
                if self._patience.over():
                    return
                label = str(real.relative_to(top)) if "/" in glob.removeprefix("**/") else real.name
                if _fits(label, glob.replace("**/", "*")) and not (
                    real.is_symlink() or self._folder.is_closed(real)
                ):
                    yield real
            if self._patience.over():
                return

    def _skip(self, _: OSError) -> None:
        self.skipped += 1

    def _lines(self, file: BinaryIO) -> Iterator[tuple[int, str]]:
        number, reported, rest = 1, 0, b""
        while not self._patience.over() and (chunk := file.read(_CHUNK)):
            if b"\0" in chunk:
                raise ToolError("binary")
            data = rest + chunk
            text = data.decode("utf-8-sig", "replace")
            if self._wanted in text.casefold():
                for at, line in enumerate(text.split("\n"), number):
                    if at > reported and self._wanted in line.casefold():
                        reported = at
                        yield at, line
            number += data.count(b"\n")
            # The end of an unfinished line goes round again, or a match across two chunks would be missed.
            rest = data[-_OVERLAP:].rpartition(b"\n")[2]

    def _excerpt(self, line: str) -> str:
        if len(line := line.strip()) <= _EXCERPT_CHARS:
            return line
        start = max(0, line.casefold().find(self._wanted) - _EXCERPT_CHARS // 3)
        return f"{'…' if start else ''}{line[start : start + _EXCERPT_CHARS]}…"
