"""Unpacks an HTTP body that came with a Content-Encoding, for the gateway and for the connectors."""

import gzip
import io
import zlib
from collections.abc import AsyncIterable, AsyncIterator

_DAMAGED = "its compressed body is damaged, or is neither gzip nor deflate"
_PIECE_BYTES = 1 << 18


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    """The content or, if that is longer than `limit`, its first `limit + 1` bytes.

    Raises `ValueError` for an unknown encoding, and for a stream that is damaged or cut short. aiohttp and
    httpx would take the first half of a stream for all of it.
    """
    encoding = encoding.strip().lower()
    if encoding in ("", "identity") or not body:
        return body
    try:
        if encoding in ("gzip", "x-gzip"):
            return gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        if encoding == "deflate":
            has_header = body[0] & 0xF == zlib.DEFLATED  # some servers leave it out
            inflater = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            content = inflater.decompress(body, limit + 1)
            if len(content) > limit or (inflater.eof and not inflater.unused_data):
                return content
    except (EOFError, OSError, zlib.error):
        pass
    raise ValueError(_DAMAGED)


async def decompressed(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """As `decompress`, for a body that is too large to hold. A piece is small, however well it was packed."""
    inflater = None
    async for rest in chunks:
        while rest:
            if not inflater or inflater.eof:  # gzip may have several members
                has_header = rest[0] == 0x1F or rest[0] & 0xF == zlib.DEFLATED
                inflater = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
            try:
                while piece := inflater.decompress(rest, _PIECE_BYTES):
                    yield piece
                    if inflater.eof:
                        break
                    rest = inflater.unconsumed_tail
            except zlib.error:
                raise ValueError(_DAMAGED) from None
            rest = inflater.unused_data
    if inflater and not inflater.eof:
        raise ValueError(_DAMAGED)
