"""Sends one request on aiohttp's connection pool, writer and parser. Only this file uses its private parts.

`ClientSession` is left out. It sends a PUT or DELETE again when a connection drops, hands a response that
came unasked to the next request, and takes 122 µs for a small call where this takes 63. pyproject.toml pins
aiohttp's minor version, and tests/sandbox/test_aiohttp_contract.py checks what is assumed here.
"""

import asyncio
import os
import re
import sys
from base64 import b64encode
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import cache, lru_cache

from reach_workers.compression import decompress, decompressed
from reach_workers.connectors.http.network import KEEP_ALIVE_SECONDS, TransportError, tls_context
from reach_workers.proxies import proxy_for


def _import_aiohttp() -> None:
    """Importing aiohttp reads the certificate authorities twice, which is a quarter of a sandbox's start.

    We bring our own TLS context, so aiohttp is shown an empty file of authorities meanwhile.
    """
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        import aiohttp  # noqa: F401
    finally:
        del os.environ["SSL_CERT_FILE"]
        os.environ.update({} if given is None else {"SSL_CERT_FILE": given})


if "aiohttp" not in sys.modules:
    _import_aiohttp()

# ruff: noqa: E402
from aiohttp import ClientError, ClientPayloadError, ClientRequest, ClientTimeout, StreamReader, TCPConnector
from aiohttp.client_exceptions import ClientHttpProxyError, ServerDisconnectedError
from aiohttp.connector import _SSL_CONTEXT_VERIFIED, Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

Content = bytes | AsyncIterable[bytes] | None

_ERRORS = (ClientError, HttpProcessingError, OSError)
_HEADERS = {"User-Agent": "reach-workers", "Accept-Encoding": "gzip, deflate"}
# Servers also put other words into Content-Encoding, such as "utf-8" or "aws-chunked". Those change nothing.
_COMPRESSION = re.compile(r"gzip|deflate|compress|zstd|\bbr\b", re.IGNORECASE)
_NOT_HTTP = "it is not an http or https address"
_ORIGIN_AND_TARGET = re.compile(r"([^/?#]*//[^/?#]*)/?([^#]*)")
# aiohttp's 8 KiB is less than some sites' Content-Security-Policy.
_LONGEST_HEADER = 1 << 16
_MOST_HEADERS = 256
_UNREADABLE = (
    f"the response is cut short, is not valid HTTP, or has over {_MOST_HEADERS} headers or one of over "
    f"{_LONGEST_HEADER >> 10} KiB"
)


@cache
def restore_aiohttp_certificates() -> None:
    """Makes up for `_import_aiohttp`, for a tool that uses aiohttp itself."""
    _SSL_CONTEXT_VERIFIED.load_default_certs()


def _transport_error(error: BaseException, *, sent: bool) -> TransportError:
    if isinstance(error, ClientHttpProxyError):
        return TransportError(f"the proxy answered HTTP {error.status} {error.message}", sent=False)
    # A parser's own message quotes a piece of the response, which may be half of a secret.
    unreadable = isinstance(error, HttpProcessingError | ClientPayloadError) or (
        isinstance(error, ServerDisconnectedError) and not isinstance(error.message, str)
    )
    message = _UNREADABLE if unreadable else str(error) or "timed out"
    return TransportError(message, sent=sent, timed_out=isinstance(error, TimeoutError))


class Origin:
    """A scheme, host and port, and how to connect to it."""

    def __init__(self, text: str, certificate: str) -> None:
        url = URL(text, encoded=True)
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ValueError(_NOT_HTTP)
        self.address = url.scheme, url.raw_host.lower(), url.port or 0
        proxy = URL(through) if (through := proxy_for(text)) else None
        self.proxy_headers = {}
        if proxy and (proxy.user or proxy.password):
            login = b64encode(f"{proxy.user or ''}:{proxy.password or ''}".encode()).decode()
            self.proxy_headers["Proxy-Authorization"] = f"Basic {login}"
        # A proxy forwards plain http, given the whole URL. For https, the pool has it open a tunnel.
        self.forwarded_as = str(url.origin()) if proxy and url.scheme == "http" else None
        # Never sent. It tells the pool where to connect, and works out Host, Accept and the like.
        self.template = ClientRequest(
            "GET",
            url,
            headers=_HEADERS,
            ssl=tls_context(text, certificate),
            proxy=proxy and proxy.origin(),  # without the password, which errors would quote
            proxy_headers=self.proxy_headers,
        )

    def headers(self) -> CIMultiDict[str]:
        return self.template.headers.copy()


_origin = lru_cache(256)(Origin)


def split_url(url: str, certificate: str = "") -> tuple[Origin, str]:
    """The origin and the request target of a URL that is percent-encoded already."""
    if not (found := _ORIGIN_AND_TARGET.match(url)):
        raise TransportError(_NOT_HTTP, sent=False)
    try:
        return _origin(found[1], certificate), f"/{found[2]}"
    except ValueError as error:
        raise _transport_error(error, sent=False) from None


class ResponseStream:
    """A response whose body is still to be read. Always `release` it."""

    __slots__ = ("_connection", "_content", "headers", "message", "status_code")

    def __init__(self, message: RawResponseMessage, content: StreamReader, connection: Connection) -> None:
        self.message, self.status_code, self.headers = message, message.code, message.headers
        self._content, self._connection = content, connection

    async def read_some(self) -> bytes:
        """As it was sent, so perhaps compressed. Empty at the end."""
        try:
            return await self._content.readany()
        except _ERRORS as error:
            raise _transport_error(error, sent=True) from error

    async def read_up_to(self, limit: int) -> bytes:
        """The decompressed body, or if it is longer, a little over `limit` bytes of it."""
        chunks, size = [], 0
        while size <= limit and not self._content.at_eof():
            chunks.append(await self.read_some())
            size += len(chunks[-1])
        body, encoding = b"".join(chunks), self.headers.get("Content-Encoding")
        if not encoding or size > limit or not _COMPRESSION.search(encoding):
            return body
        try:
            return decompress(body, encoding, limit)
        except ValueError as error:
            raise TransportError(str(error), sent=True) from None

    async def chunks(self) -> AsyncIterator[bytes]:
        """The decompressed body, however long it is."""

        async def as_sent() -> AsyncIterator[bytes]:
            while not self._content.at_eof():
                if chunk := await self.read_some():
                    yield chunk

        is_compressed = _COMPRESSION.search(self.headers.get("Content-Encoding", ""))
        try:
            async for chunk in decompressed(as_sent()) if is_compressed else as_sent():
                yield chunk
        except ValueError as error:
            raise TransportError(str(error), sent=True) from None

    async def aclose(self) -> None:
        self.release()

    def release(self) -> None:
        """The connection is used again only if the whole request has left and the whole response has come."""
        transport = self._connection.transport
        if transport and transport.get_write_buffer_size():
            _abort(self._connection)
        self._connection.release()


class ConnectionPool:
    """Build it on the event loop. It keeps no cookie, follows no redirect and never repeats a request."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # The ledger limits concurrency and the worker limits time.
        self._pool = TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)

    async def send(
        self,
        origin: Origin,
        method: str,
        target: str,
        headers: CIMultiDict[str],
        body: Content,
        *,
        connect_seconds: float | None,
        read_seconds: float | None = None,
    ) -> ResponseStream:
        """Whoever gives a stream as the body also gives its Content-Length or Transfer-Encoding."""
        if origin.forwarded_as:
            target = origin.forwarded_as + target
            headers.update(origin.proxy_headers)
        connection = await self._connect(origin, _timeout(connect_seconds))
        protocol = connection.protocol
        assert protocol is not None
        try:
            protocol.set_response_params(
                skip_payload=method == "HEAD",
                read_until_eof=True,
                auto_decompress=False,
                read_timeout=read_seconds,
                max_line_size=_LONGEST_HEADER,
                max_field_size=_LONGEST_HEADER,
                max_headers=_MOST_HEADERS,
            )
            await _write(StreamWriter(protocol, self._loop), f"{method} {target} HTTP/1.1", headers, body)
            if read_seconds:
                protocol.start_timeout()
            message, content = await protocol.read()
            while message.code < 200:  # such as 103 Early Hints
                message, content = await protocol.read()
        except BaseException as error:
            _abort(connection)
            if isinstance(error, _ERRORS):
                raise _transport_error(error, sent=True) from error
            raise
        return ResponseStream(message, content, connection)

    async def _connect(self, origin: Origin, timeout: ClientTimeout) -> Connection:
        try:
            connection = await self._pool.connect(origin.template, [], timeout)
            while connection.protocol is not None and connection.protocol.should_close:
                connection.close()  # the server spoke while it was idle
                connection = await self._pool.connect(origin.template, [], timeout)
        except (*_ERRORS, ValueError) as error:
            raise _transport_error(error, sent=False) from error
        return connection


@lru_cache(256)
def _timeout(seconds: float | None) -> ClientTimeout:
    return ClientTimeout(connect=seconds)


async def _write(writer: StreamWriter, first_line: str, headers: CIMultiDict[str], body: Content) -> None:
    if body is not None and not isinstance(body, bytes):
        return await _stream(writer, first_line, headers, body)
    # A wrong length, perhaps from an argument, would make this request run into the next.
    headers.popall("Transfer-Encoding", None)
    if body is None:
        headers.popall("Content-Length", None)
    else:
        headers["Content-Length"] = str(len(body))
    await writer.write_headers(first_line, headers)
    if body:
        await writer.write(body, drain=False)  # the server may refuse it without reading it
    return writer.set_eof()


async def _stream(
    writer: StreamWriter, first_line: str, headers: CIMultiDict[str], body: AsyncIterable[bytes]
) -> None:
    if "Content-Length" in headers:
        writer.length = int(headers["Content-Length"])
        headers.popall("Transfer-Encoding", None)
    else:
        writer.enable_chunking()
    await writer.write_headers(first_line, headers)
    async for chunk in body:
        if writer.length is not None and len(chunk) > writer.length:  # aiohttp would drop the rest
            raise ValueError("The request's body is longer than its Content-Length.")
        try:
            await writer.write(chunk)
        except ConnectionError:
            return  # a server that hangs up may have said why
    if writer.length:  # the server would take the next request for the rest
        raise ValueError("The request's body is shorter than its Content-Length.")
    with suppress(ConnectionError):
        writer.set_eof()


def _abort(connection: Connection) -> None:
    """Closing alone would go on to deliver what is buffered."""
    if connection.protocol is not None:
        connection.protocol.abort()
    connection.close()
