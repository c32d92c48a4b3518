"""An async httpx client's way onto `web.connections`: httpx's own pool slows down with many requests."""

from collections.abc import AsyncIterator
from typing import cast

import httpx
from multidict import CIMultiDict

from reach_workers.connectors.http import certificates
from reach_workers.connectors.http.connections import Body, Broke, Connections, Response, split


class Transport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        certificates.load()  # the tool may use aiohttp itself
        self._connections = Connections()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, timeouts = request.url, request.extensions.get("timeout", {})
        try:
            response = await self._connections.send(
                split(f"{url.scheme}://{url.netloc.decode()}")[0],
                request.method,
                url.raw_path.decode(),
                _headers(request.headers),
                _body(request),
                connect_seconds=timeouts.get("connect"),
                read_seconds=timeouts.get("read"),
            )
        except Broke as error:
            raise _translated(error) from error
        return httpx.Response(response.status, headers=response.message.raw_headers, stream=_Stream(response))


class _Stream(httpx.AsyncByteStream):
    def __init__(self, response: Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.read_some():
                yield chunk
        except Broke as error:
            raise _translated(error) from error

    async def aclose(self) -> None:
        self._response.release()


def _headers(given: httpx.Headers) -> CIMultiDict[str]:
    """From the bytes, which keep the names' letter case."""
    return CIMultiDict([(name.decode(), value.decode(given.encoding)) for name, value in given.raw])


def _body(request: httpx.Request) -> Body:
    if isinstance(request.stream, httpx.ByteStream):
        return b"".join(request.stream) or (b"" if "Content-Length" in request.headers else None)
    return cast(httpx.AsyncByteStream, request.stream)


def _translated(error: Broke) -> httpx.TransportError:
    """Tools take the two errors of connecting as safe to repeat."""
    if error.sent:
        return (httpx.ReadTimeout if error.timed_out else httpx.ReadError)(str(error))
    return (httpx.ConnectTimeout if error.timed_out else httpx.ConnectError)(str(error))
