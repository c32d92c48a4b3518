"""Unpacks an HTTP body that came with a Content-Encoding, for the gateway and for the connectors."""

import gzip
import io
import zlib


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
    raise ValueError("its compressed body is damaged, or is neither gzip nor deflate")
