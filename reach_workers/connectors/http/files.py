"""Stored files in HTTP: a request's body that holds some, and a response that becomes one."""

import re
from collections.abc import AsyncIterator, Sequence
from email.message import Message
from email.utils import collapse_rfc2231_value
from mimetypes import types_map
from typing import Any
from urllib.parse import unquote

from reach_workers.calls import MAX_RESULT_BYTES
from reach_workers.connectors.http.connections import ResponseStream
from reach_workers.errors import Unavailable
from reach_workers.file import ANY_TYPE, CHUNK_BYTES, META_KEY, File, FileError, Handle, check_size
from reach_workers.results.content import blob
from reach_workers.sandbox.files import JobFiles, failed

# The most that fits in a result as base64, beside its handle.
_BLOB_BYTES = MAX_RESULT_BYTES * 3 // 4 - 1024


class StreamedBody:
    """Pieces of a request, some of them files. It can be sent again, as after a token has been renewed."""

    def __init__(self, pieces: Sequence[bytes | Handle], files: JobFiles) -> None:
        self._pieces = pieces
        self._files = files
        self.size = sum(len(each) if isinstance(each, bytes) else each.size for each in pieces)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            if isinstance(piece, bytes):
                yield piece
                continue
            try:
                async for chunk in (await self._files.open(piece.file))[1]:
                    yield chunk
            except (FileError, Unavailable) as error:
                raise failed(error, "unknown") from None


async def download(stream: ResponseStream, url: str, files: JobFiles, *, as_blob: bool) -> Any:
    """The handle of the stored body. With `as_blob`, a body that fits is a blob which carries its handle."""
    media_type = stream.headers.get("Content-Type", "")
    name, body, start = _name_of(stream, url), stream.chunks(), bytearray()

    async def chunks() -> AsyncIterator[bytes]:
        async for chunk in body:
            start.extend(chunk)
            while len(start) >= CHUNK_BYTES:
                yield bytes(start[:CHUNK_BYTES])
                del start[:CHUNK_BYTES]
        async for chunk in File(start).stream():
            yield chunk

    try:
        check_size(declared := int(stream.headers.get("Content-Length", 0)))
        while as_blob and max(declared, len(start)) <= _BLOB_BYTES:
            if not (chunk := await anext(body, b"")):
                return await _blob(bytes(start), name, media_type, files) if start else None
            start.extend(chunk)
        return await files.put(name, media_type, chunks())
    except (FileError, Unavailable) as error:
        raise failed(error, "yes") from None


async def _blob(content: bytes, name: str, media_type: str, files: JobFiles) -> dict[str, Any]:
    try:
        meta = {"_meta": {META_KEY: await files.put(name, media_type, File(content).stream())}}
    except (FileError, Unavailable):  # the result is whole without it, as in a fleet that has no store
        meta = {}
    return blob(content, media_type) | meta


def _name_of(stream: ResponseStream, url: str) -> str:
    header = Message()
    # A header's bytes are kept as surrogates, which the parser would take for another charset.
    header["Content-Disposition"] = _as_text(stream.headers.get("Content-Disposition", ""))
    # Where both are given, the plain one is only a fallback for the encoded one.
    given = [value for key, value in header.get_params([], "Content-Disposition") if key == "filename"]
    if encoded := next((each for each in given if isinstance(each, tuple)), None):
        return collapse_rfc2231_value(encoded)
    if given and given[0]:
        return given[0]
    last = unquote(url.partition("?")[0].rstrip("/").rpartition("/")[2])
    media_type = stream.headers.get("Content-Type", ANY_TYPE).partition(";")[0].strip().lower()
    is_named = re.search(r"\.[A-Za-z]\w{0,7}$", last) or media_type == ANY_TYPE
    return (
        last if is_named else last + next((end for end, kind in types_map.items() if kind == media_type), "")
    )


def _as_text(header: str) -> str:
    return header.encode(errors="surrogateescape").decode(errors="replace")
