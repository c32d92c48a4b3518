"""The four tools of a `files` upstream: list, search, read and write.

They block, so each call runs in a thread. No file is held in memory whole unless it is small.
"""

import asyncio
import codecs
import errno
import heapq
import io
import mimetypes
import os
import re
import secrets
import stat
import unicodedata
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import translate
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NamedTuple

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.files.folder import Folder
from reach_workers.errors import ToolError, Unavailable
from reach_workers.file import CHUNK_BYTES, FileError, Handle, check_size
from reach_workers.results.content import blob
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.file_rules import private_paths
from reach_workers.sandbox.files import JobFiles, failed
from reach_workers.sandbox.protocol import Job
from reach_workers.sandbox.runtime import Failed, Runtime

_SEARCHING_SHARE = 0.8  # of the timeout, so that what was found by then is still returned
_REASONS = {
    errno.ENOENT: "does not exist. List its folder to see what does.",
    errno.ENOTDIR: "is not a folder, or has a file where a folder should be.",
    errno.EACCES: (
        "is not open to this tool: either its permissions forbid it, or it is directly in a folder that "
        "holds Reach's secrets or state, where nothing can be added or replaced. Use a sub-folder."
    ),
}
_CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 16
_DEFAULT_READ_BYTES = 16_000
_WHOLE_FILE_BYTES = 8 << 20
_OVERLAP_CHARS = 4096  # more than the longest query
_EXCERPT_CHARS = 240
_MAX_GLOB_CHOICES = 100
_UTF16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, all of a character but its first byte


class FilesPlan(NamedTuple):
    action: str  # a method of `FileActions`
    seconds: float


class FilesRuntime(Runtime[FilesPlan]):
    hides_env_files = True

    async def start(self) -> None:
        [top] = *self.sandbox.spec.read, *self.sandbox.spec.write
        self._folder = Folder(top, private_paths(self.sandbox.setup))

    def prepare(self, operation: Operation) -> FilesPlan:
        return FilesPlan(operation.config["action"], operation.tool.timeout_seconds * _SEARCHING_SHARE)

    async def run(self, job: Job, plan: FilesPlan, shaper: Shaper) -> Outcome:
        arguments, actions = msgspec.json.decode(job.arguments), FileActions(self._folder, plan.seconds)
        files = JobFiles(self.sandbox, job)
        try:
            if arguments.pop("as_file", False):
                return await shaper.shape(await self._store(files, **arguments), job.call_id)
            if "file" in arguments:
                if "content" in arguments:
                    raise ToolError("Give either content or file, not both.")
                _, chunks = await files.open(arguments.pop("file"))
                arguments["content"] = _for_a_thread(chunks, asyncio.get_running_loop())
            return await shaper.shape(await actions.in_thread(plan.action, arguments), job.call_id)
        except (FileError, Unavailable) as error:
            raise failed(error, "no") from None
        except ToolError as error:
            raise Failed(failure("ToolError", str(error), "no")) from None
        except OSError as error:
            reason = _REASONS.get(error.errno or 0, f"cannot be used: {error.strerror}.")
            raise Failed(failure("ToolError", f"{arguments.get('path', '.')!r} {reason}", "no")) from None

    async def _store(self, files: JobFiles, path: str, **part: int) -> Handle:
        if part:
            raise ToolError(f"as_file gives the whole file, so leave out {min(part)}.")
        real = self._folder.locate(path)
        with self._folder.open(real) as file:
            check_size(os.fstat(file.fileno()).st_size)

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                    yield chunk

            return await files.put(self._folder.shown(real), "", chunks())


def _for_a_thread(chunks: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
    async def take() -> bytes:
        return await anext(chunks, b"")

    return iter(lambda: asyncio.run_coroutine_threadsafe(take(), loop).result(), b"")


class FileActions:
    """One call's work in a folder. A thread cannot be stopped from outside, so loops watch `deadline`."""

    def __init__(self, folder: Folder, seconds: float) -> None:
        self._folder = folder
        self.deadline = monotonic() + seconds
        self._skipped = 0  # files and folders that `search` could not read in full

    async def in_thread(self, action: str, arguments: dict[str, Any]) -> Any:
        work = asyncio.get_running_loop().run_in_executor(None, partial(getattr(self, action), **arguments))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            self.deadline = 0
            await asyncio.gather(work, return_exceptions=True)
            raise

    def list(self, path: str = ".", glob: str = "*", after: str = "", max_entries: int = 100) -> Any:
        if "/" in glob:
            raise ToolError("Here `glob` matches the names in one folder. Give the folder as `path`.")
        real, matches = self._folder.locate(path), _glob_matcher(glob)
        with self._folder.entered(real) as descriptor, os.scandir(descriptor) as found:
            entries = (self._entry(real / each.name) for each in found if matches(each.name))
            later = (entry for entry in entries if entry and entry["name"] > after)
            first = heapq.nsmallest(max_entries + 1, later, key=lambda entry: entry["name"])
        has_more = len(first) > max_entries
        return {"path": self._folder.shown(real), "entries": first[:max_entries], "has_more": has_more}

    def _entry(self, path: Path) -> dict[str, Any] | None:
        """A link stands for what it leads to. What is out of bounds is not listed."""
        try:
            real = self._folder.locate(str(path)) if path.is_symlink() else path
            status = real.stat()
        except (ToolError, OSError):
            return None
        if self._folder.is_closed(real):
            return None
        name = self._folder.shown(path).rpartition("/")[2]
        if not stat.S_ISREG(status.st_mode):
            return {"name": name, "type": "folder" if stat.S_ISDIR(status.st_mode) else "other"}
        modified = datetime.fromtimestamp(int(status.st_mtime), UTC)
        return {"name": name, "type": "file", "size": status.st_size, "modified": modified}

    def search(self, query: str, path: str = ".", glob: str = "*", max_results: int = 50) -> Any:
        if "\n" in query:
            raise ToolError("The query must be within one line.")
        top = self._folder.locate(path)
        files = self._files_under(top, glob) if stat.S_ISDIR(top.stat().st_mode) else iter([top])
        found = (match for file in files for match in self._matches_in(file, _folded(query)))
        matches = list(islice(found, max_results + 1))
        has_more = len(matches) > max_results or self._is_late()
        return {"matches": matches[:max_results], "has_more": has_more, "skipped": self._skipped}

    def _files_under(self, top: Path, glob: str) -> Iterator[Path]:
        """No link is followed: what one leads to is either searched in its own place, or out of bounds."""
        by_path = "/" in glob.removeprefix("**/")
        matches = _glob_matcher(glob.removeprefix("./").replace("**/", "*" if by_path else ""))
        for place, folders, names in os.walk(top, onerror=self._skip):
            if self._is_late():
                return
            folders[:] = sorted(name for name in folders if not self._folder.is_closed(Path(place, name)))
            for real in (Path(place, name) for name in sorted(names)):
                if self._is_late():
                    return
                fits = matches(str(real.relative_to(top)) if by_path else real.name)
                if fits and not (real.is_symlink() or self._folder.is_closed(real)):
                    yield real

    def _matches_in(self, real: Path, wanted: str) -> Iterator[dict[str, Any]]:
        number, reported, unfinished = 1, 0, ""
        try:
            for chunk in self._text_chunks(real):
                text = unfinished + chunk
                if wanted in _folded(text):
                    for at, line in enumerate(text.split("\n"), number):
                        if at > reported and wanted in _folded(line):
                            reported = at
                            yield {
                                "path": self._folder.shown(real),
                                "line": at,
                                "text": _excerpt(line, wanted),
                            }
                number += text.count("\n")
                # An unfinished line's end is searched again, or a match across two chunks would be missed.
                unfinished = text[-_OVERLAP_CHARS:].rpartition("\n")[2]
        except (ToolError, OSError) as error:
            self._skip(error)

    def _text_chunks(self, real: Path) -> Iterator[str]:
        """A byte that is not UTF-8 shows as `\\xe9`. A query could miss it, so the file counts as skipped."""
        decoder = codecs.getincrementaldecoder("utf-8-sig")()
        with self._open(real) as file:
            line_end = _line_end(file)
            while not self._is_late():
                chunk = file.read(_CHUNK_BYTES).replace(line_end, b"\n")
                if b"\0" in chunk:
                    raise ToolError("The file is binary.")
                state = decoder.getstate()
                try:
                    yield decoder.decode(chunk, final=not chunk)
                except UnicodeDecodeError as error:
                    self._skip(error)
                    decoder.setstate(state)
                    decoder.errors = "backslashreplace"
                    yield decoder.decode(chunk, final=not chunk)
                if not chunk:
                    return

    def _skip(self, cause: Exception) -> None:
        self._skipped += 1

    def read(
        self,
        path: str,
        start_line: int | None = None,
        max_lines: int | None = None,
        offset: int | None = None,
        max_bytes: int | None = None,
    ) -> Any:
        if offset and start_line and start_line > 1:
            raise ToolError("Give either start_line or offset, not both.")
        real = self._folder.locate(path)
        with self._open(real) as file:
            line_end, size = _line_end(file), file.seek(0, os.SEEK_END)
            start = min(offset or self._start_of_line(start_line or 1, file, line_end), size)
            cut_off = _rest_of_character(file, start)
            file.seek(start)
            # A character takes up to four bytes, so less room than that might never advance.
            data = file.read(max(4, max_bytes or _DEFAULT_READ_BYTES))
            content: dict[str, Any]
            if found := _as_text(data[cut_off:], max_lines, line_end, ends_file=start + len(data) >= size):
                text, length = found
                content, end = (
                    {"text": text if start else text.removeprefix("\ufeff")},
                    start + cut_off + length,
                )
            elif not start and not max_bytes and size <= _WHOLE_FILE_BYTES:
                return blob(data + file.read(_WHOLE_FILE_BYTES), mimetypes.guess_type(real.name)[0] or "")
            else:
                content, end = {"binary": blob(data[:max_bytes], "")}, start + len(data[:max_bytes])
        more = {"has_more": end < size, "next_offset": end if end < size else None}
        return {"path": self._folder.shown(real), "size": size, "offset": start, **more, **content}

    def _start_of_line(self, line: int, file: BinaryIO, line_end: bytes) -> int:
        position, left = file.seek(0), line - 1
        while left and (chunk := file.read(_CHUNK_BYTES)):
            if self._is_late():
                raise ToolError(f"Line {line:,} is too far into the file to count to. Use offset.")
            if (count := chunk.count(line_end)) >= left:
                return position + len(chunk) - len(chunk.split(line_end, left)[-1])
            position, left = position + len(chunk), left - count
        return position

    def _open(self, real: Path) -> BinaryIO:
        """Text that Windows saved as UTF-16, with a byte-order mark, is read as the same text in UTF-8."""
        file = self._folder.open(real)
        if file.read(2) in _UTF16_MARKS and os.fstat(file.fileno()).st_size <= _WHOLE_FILE_BYTES:
            file.seek(0)
            with suppress(UnicodeDecodeError):  # a binary file may begin with those two bytes
                if "\0" not in (text := file.read(_WHOLE_FILE_BYTES).decode("utf-16")):
                    file.close()
                    return io.BytesIO(text.encode())
        file.seek(0)
        return file

    def write(self, path: str, content: str | Iterator[bytes]) -> Any:
        """Writes beside the file and renames, so that a reader sees the old content or the new."""
        real = self._folder.locate(path)
        if path.endswith("/"):
            raise ToolError(f"{path!r} names a folder. Give the path of a file.")
        mode = self._mode_to_keep(real)
        if isinstance(content, str):
            chunks = iter([content.encode() if mode is None else self._encoded_like(real, content)])
        else:
            chunks = self._in_time(content)
        with self._folder.entered(real.parent, create=True) as parent:
            draft = f".reach-{secrets.token_hex(8)}.tmp"
            try:
                size = _save(chunks, draft, parent, mode)
                os.replace(draft, real.name, src_dir_fd=parent, dst_dir_fd=parent)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=parent)
                raise
            with suppress(OSError):  # the file is in place, and some file systems cannot sync a folder
                os.fsync(parent)
        return {"path": self._folder.shown(real), "size": size, "created": mode is None}

    def _in_time(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self._is_late():
                raise ToolError(
                    "The file could not be copied within the tool's timeout, so nothing was written."
                )
            yield chunk

    def _mode_to_keep(self, real: Path) -> int | None:
        """None for a new file."""
        try:
            status = real.lstat()
        except FileNotFoundError:
            return None
        self._folder.require_file(real, status)
        if not status.st_mode & 0o222:  # renaming over it would succeed
            raise ToolError(f"{self._folder.shown(real)!r} is read-only.")
        return stat.S_IMODE(status.st_mode) & 0o777

    def _encoded_like(self, real: Path, text: str) -> bytes:
        """`read` hides a byte-order mark, so `write` keeps it. Excel misreads a CSV file without it."""
        with suppress(PermissionError), self._folder.open(real) as file:
            head = file.read(3)
            if encoding := "utf-8" if head == codecs.BOM_UTF8 else _UTF16_MARKS.get(head[:2]):
                return ("\ufeff" + text.removeprefix("\ufeff")).encode(encoding)
        return text.encode()

    def _is_late(self) -> bool:
        return monotonic() >= self.deadline


def _folded(text: str) -> str:
    """Without differences of case, or of how an accent is stored."""
    return unicodedata.normalize("NFC", text.casefold())


def _glob_matcher(glob: str) -> Callable[[str], bool]:
    """A glob in any case. It may list choices, as in `*.{md,txt}`."""
    globs = [""]
    for at, piece in enumerate(re.split(r"\{([^{},]*,[^{}]*)\}", _folded(glob))):
        globs = [start + choice for start in globs for choice in (piece.split(",") if at % 2 else [piece])]
        if len(globs) > _MAX_GLOB_CHOICES:
            raise ToolError(f"A glob may stand for at most {_MAX_GLOB_CHOICES} choices.")
    pattern = re.compile("|".join(map(translate, globs)))
    return lambda name: bool(pattern.match(_folded(name)))


def _excerpt(line: str, wanted: str) -> str:
    if len(line := line.strip()) <= _EXCERPT_CHARS:
        return line
    # Folding changes the length of some letters, so the match's place is worked out in the line itself.
    at = _folded(line).find(wanted)
    at = bisect_left(range(len(line)), at, key=lambda end: len(_folded(line[:end])))
    start = max(0, at - _EXCERPT_CHARS // 3)
    return f"{'…' if start else ''}{line[start : start + _EXCERPT_CHARS]}…"


def _line_end(file: BinaryIO) -> bytes:
    """LF, unless the file begins with lines that end in CR alone, as Excel for the Mac has saved them."""
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return b"\r" if b"\n" not in head and b"\r" in head[: _HEAD_BYTES - 1] else b"\n"


def _rest_of_character(file: BinaryIO, start: int) -> int:
    """How many bytes from `start` on belong to a UTF-8 character that began before it."""
    file.seek(max(0, start - 3))
    before, after = file.read(min(3, start)), file.read(3)
    rest = after[: len(after) - len(after.lstrip(_CONTINUATION_BYTES))]
    try:
        (before.lstrip(_CONTINUATION_BYTES) + rest).decode()
    except UnicodeDecodeError:  # they are text in another encoding, such as Latin-1's "£"
        return 0
    return len(rest)


def _as_text(
    data: bytes, max_lines: int | None, line_end: bytes, *, ends_file: bool
) -> tuple[str, int] | None:
    """The text and its length in bytes: whole lines where possible, else whole characters."""
    if b"\0" in data:
        return None
    if max_lines and len(pieces := data.split(line_end, max_lines)) > max_lines:
        data = data[: len(data) - len(pieces[-1])]
    elif not ends_file and line_end in data:
        data = data[: data.rindex(line_end) + 1]
    try:
        return codecs.utf_8_decode(data, "strict", ends_file)
    except UnicodeDecodeError:
        return None


def _save(chunks: Iterator[bytes], name: str, parent: int, mode: int | None) -> int:
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
    with os.fdopen(descriptor, "wb") as file:
        if mode is not None:
            os.fchmod(descriptor, mode)
        file.writelines(chunks)
        file.flush()
        os.fsync(descriptor)
        return file.tell()


RUNTIME = FilesRuntime
