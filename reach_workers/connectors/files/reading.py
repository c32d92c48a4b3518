"""`read`: a range of one file, in memory that does not grow with the file."""

import codecs
import mimetypes
import os
from typing import Any, BinaryIO

from reach_workers.connectors.files.folder import Folder
from reach_workers.connectors.files.patience import Patience
from reach_workers.errors import ToolError
from reach_workers.results.content import blob

_CHUNK = 1 << 20
_USUAL_BYTES = 16_000
_WHOLE_BINARY = 8 << 20


def read(
    folder: Folder,
    patience: Patience,
    path: str,
    start_line: int | None = None,
    max_lines: int | None = None,
    offset: int | None = None,
    max_bytes: int | None = None,
) -> Any:
    if offset and start_line and start_line > 1:
        raise ToolError("Give either start_line or offset, not both.")
    real = folder.locate(path)
    with folder.open(real) as file:
        size = os.fstat(file.fileno()).st_size
        start = min(offset or _start_of(start_line or 1, file, patience), size)
        file.seek(start)
        # A character takes up to four bytes, so less room than that might never advance.
        data = file.read(max(4, max_bytes or _USUAL_BYTES))
        part = _text_part(data, start, size, max_lines)
        if part is None:
            kind = mimetypes.guess_type(real.name)[0] or ""
            if not start and not max_bytes and size <= _WHOLE_BINARY:
                return blob(data + file.read(_WHOLE_BINARY), kind)
            data = data[:max_bytes]
            part = {"binary": blob(data, "")}, len(data)
    end = start + part[1]
    more = {"has_more": end < size, "next_offset": end if end < size else None}
    return {"path": folder.shown(real), "size": size, "offset": start, **more, **part[0]}


def _start_of(line: int, file: BinaryIO, patience: Patience) -> int:
    position, left = 0, line - 1
    while left and (chunk := file.read(_CHUNK)):
        if patience.over():
            raise ToolError(f"Line {line:,} is too far into the file to count to. Use offset.")
        if (count := chunk.count(b"\n")) >= left:
            return position + len(chunk) - len(chunk.split(b"\n", left)[-1])
        position, left = position + len(chunk), left - count
    return position


def _text_part(
    data: bytes, start: int, size: int, max_lines: int | None
) -> tuple[dict[str, Any], int] | None:
    """The text and its length in bytes: whole lines where possible, else whole characters."""
    if b"\0" in data:
        return None
    if max_lines and len(pieces := data.split(b"\n", max_lines)) > max_lines:
        data = data[: len(data) - len(pieces[-1])]
    elif start + len(data) < size and b"\n" in data:
        data = data[: data.rindex(b"\n") + 1]
    # An offset may point into a character, whose tail is skipped.
    tail = 3 - len(data[:3].ljust(3).lstrip(bytes(range(0x80, 0xC0)))) if start else 0
    try:
        text, length = codecs.utf_8_decode(data[tail:], "strict", start + len(data) >= size)
    except UnicodeDecodeError:
        return None
    return {"text": text if start else text.removeprefix("\ufeff")}, tail + length
