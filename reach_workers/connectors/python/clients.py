"""`ctx.http`: a new httpx client for each call, so that no cookie or header carries over to the next.

The clients share their transports. Those check the host and add the upstream's credential, so that each hop
of a redirect is checked too.
"""

import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from copy import copy as shallow_copy
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import httpx
import msgspec

from reach_workers.connectors.http.auth import AuthHeaders, CredentialError, Credentials, send_with_auth
from reach_workers.connectors.http.network import (
    CONNECT_SECONDS,
    KEEP_ALIVE_SECONDS,
    TransportError,
    httpx_options,
)
from reach_workers.connectors.http.responses import is_utf8
from reach_workers.connectors.http.spec import Server
from reach_workers.errors import ToolError
from reach_workers.sandbox.network.rules import NetworkRules, network_advice
from reach_workers.sandbox.runtime import Sandbox

if TYPE_CHECKING:
    from reach_workers.connectors.http.connections import Content, ResponseStream

T = TypeVar("T")
Wait = Callable[[Coroutine[Any, Any, Any]], Any]  # runs a coroutine on the sandbox's event loop

_TIMEOUT = httpx.Timeout(None, connect=CONNECT_SECONDS)  # the tool's own timeout bounds the rest
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_is_token = re.compile(rb"[\w!#$%&'*+.^`|~-]+").fullmatch
_has_control = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


class Clients:
    """Makes the `ctx.http` of each call in one sandbox."""

    def __init__(self, sandbox: Sandbox, *, blocking: bool) -> None:
        self._server = msgspec.convert(sandbox.spec.config.get("server") or {}, Server)
        self._allows = lru_cache(256)(NetworkRules(sandbox.spec.network).allows)
        # httpx would append each path to the query of a base URL, so `for_upstream` adds that query.
        base_url, _, query = (self._server.base_url or "").partition("?")
        base, self._base_query = httpx.URL(base_url), httpx.QueryParams(query)
        self._home = _origin(base)
        self._options: dict[str, Any] = {
            "base_url": base,
            "timeout": _TIMEOUT,
            "trust_env": False,
            "default_encoding": _encoding_of,
        }
        self.credentials = Credentials(self._server, sandbox)
        self._async_transport = None if blocking else _AsyncTransport(self)

    def for_async_call(self, user_token: str | None) -> httpx.AsyncClient:
        assert self._async_transport
        transport = shallow_copy(self._async_transport)  # with the same pool
        transport.credentials = self.credentials.for_user(user_token)
        return httpx.AsyncClient(transport=transport, **self._options)

    def for_blocking_call(
        self, user_token: str | None, wait: Wait, check: Callable[[], None]
    ) -> httpx.Client:
        """`check` raises once the call is cancelled."""
        transport = _BlockingTransport(self, self.credentials.for_user(user_token), wait, check)
        return httpx.Client(transport=transport, **self._options)

    def admit(self, request: httpx.Request) -> bool:
        """Raises for a request that the tool may not send. True if the request is for the upstream."""
        scheme, host, port = origin = _origin(request.url)
        if scheme not in _DEFAULT_PORTS:
            raise httpx.UnsupportedProtocol("Give a whole http(s) URL, or give the tool an `upstream`.")
        if not self._allows(host, port):
            raise ToolError(network_advice(host, port))
        _check_head(request)
        return origin == self._home

    def may_renew(self, request: httpx.Request) -> bool:
        """A streamed body cannot be sent a second time."""
        return self.credentials.renewable and isinstance(request.stream, httpx.ByteStream)

    def for_upstream(self, request: httpx.Request, auth: AuthHeaders) -> httpx.Request:
        """A copy with the credential, since httpx builds redirects and error messages from the original."""
        copy: httpx.Request = object.__new__(httpx.Request)  # `copy.copy` would leave out the body
        vars(copy).update(vars(request))
        for name, value in self._base_query.multi_items():
            if name not in request.url.params:
                copy.url = copy.url.copy_add_param(name, value)
        if auth.query:
            copy.url = httpx.URL(auth.added_to(str(copy.url.copy_with(fragment=None))))
        copy.headers = request.headers.copy()
        copy.headers.update(
            {name: value for name, value in self._server.headers.items() if _unset(request, name)}
        )
        copy.headers.update(auth.headers)
        return copy


class _AsyncTransport(httpx.AsyncBaseTransport):
    """Sends through the pool of the HTTP connector, since httpx's own slows down with many requests."""

    def __init__(self, clients: Clients) -> None:
        from reach_workers.connectors.http import connections  # a blocking tool is spared importing aiohttp

        connections.restore_aiohttp_certificates()
        self.credentials = clients.credentials
        self._clients, self._pool, self._split_url = (
            clients,
            connections.ConnectionPool(),
            connections.split_url,
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        clients = self._clients
        with _httpx_errors():
            if not clients.admit(request):
                return await self._send(request)
            return await send_with_auth(
                self.credentials.current,
                lambda auth: self._send(clients.for_upstream(request, auth), auth.certificate),
                httpx.Response.aclose,
                renew=clients.may_renew(request),
            )

    async def _send(self, request: httpx.Request, certificate: str = "") -> httpx.Response:
        from multidict import CIMultiDict

        url, given, timeouts = request.url, request.headers, request.extensions.get("timeout", {})
        stream = await self._pool.send(
            self._split_url(f"{url.scheme}://{url.netloc.decode()}", certificate)[0],
            request.method,
            url.raw_path.decode(),
            # From the bytes, which keep the names' letter case.
            CIMultiDict([(name.decode(), value.decode(given.encoding)) for name, value in given.raw]),
            _content(request),
            connect_seconds=timeouts.get("connect"),
            read_seconds=timeouts.get("read"),
        )
        return _with_web_charset(
            httpx.Response(stream.status_code, headers=stream.message.raw_headers, stream=_BodyStream(stream))
        )


class _BodyStream(httpx.AsyncByteStream):
    def __init__(self, stream: "ResponseStream") -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _httpx_errors():
            while chunk := await self._stream.read_some():
                yield chunk

    async def aclose(self) -> None:
        self._stream.release()


class _BlockingTransport(httpx.BaseTransport):
    """Sends from the tool's own thread, since a hop to the event loop's costs as much as the request."""

    def __init__(
        self, clients: Clients, credentials: Credentials, wait: Wait, check: Callable[[], None]
    ) -> None:
        self._clients, self._credentials, self._wait, self._check = clients, credentials, wait, check

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        self._check()
        if not self._clients.admit(request):
            return _send_blocking(request)
        send, renew = partial(self._send, request), self._clients.may_renew(request)
        with _httpx_errors():
            return _run_inline(send_with_auth(self._credential, send, self._close, renew=renew))

    # These three are coroutines only because `send_with_auth` takes such. They block, and never suspend.

    async def _credential(self, refused: AuthHeaders | None) -> AuthHeaders:
        current = self._credentials.current(refused)
        return cast(AuthHeaders, self._wait(current)) if self._credentials.renewable else await current

    async def _send(self, request: httpx.Request, auth: AuthHeaders) -> httpx.Response:
        return _send_blocking(self._clients.for_upstream(request, auth), auth.certificate)

    async def _close(self, response: httpx.Response) -> None:
        response.close()


def _send_blocking(request: httpx.Request, certificate: str = "") -> httpx.Response:
    pool = _blocking_pool(f"{request.url.scheme}://{request.url.netloc.decode()}", certificate)
    try:
        return _with_web_charset(pool.handle_request(request))
    except httpx.ProxyError as error:  # it opened no tunnel, so nothing was sent
        raise httpx.ConnectError(f"the proxy answered HTTP {error}") from error


@lru_cache(256)
def _blocking_pool(origin: str, certificate: str) -> httpx.HTTPTransport:
    return httpx.HTTPTransport(**httpx_options(origin, certificate), limits=_LIMITS)


def _run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("The coroutine needs an event loop.")


@contextmanager
def _httpx_errors() -> Iterator[None]:
    """Tools expect httpx's errors, and take the two errors of connecting as safe to repeat."""
    try:
        yield
    except CredentialError as error:
        raise (httpx.ConnectError if error.transient else ToolError)(str(error)) from None
    except TransportError as error:
        if error.sent:
            raise (httpx.ReadTimeout if error.timed_out else httpx.ReadError)(str(error)) from error
        raise (httpx.ConnectTimeout if error.timed_out else httpx.ConnectError)(str(error)) from error


def _content(request: httpx.Request) -> "Content":
    if isinstance(request.stream, httpx.ByteStream):
        return b"".join(request.stream) or (b"" if "Content-Length" in request.headers else None)
    return cast(httpx.AsyncByteStream, request.stream)


def _with_web_charset(response: httpx.Response) -> httpx.Response:
    """Servers say gb2312 or iso-8859-1 and send its superset, which browsers accept and Python garbles."""
    content_type = response.headers.get("Content-Type", "").lower()
    if "charset" in content_type and "utf-8" not in content_type:
        from w3lib.encoding import http_content_type_encoding

        if encoding := http_content_type_encoding(content_type):
            response.encoding = encoding
    return response


def _encoding_of(body: bytes) -> str:
    """For `response.text`, when the Content-Type names no charset."""
    if is_utf8(body):
        return "utf-8"
    from w3lib.encoding import html_encoding

    return html_encoding(None, body)


def _check_head(request: httpx.Request) -> None:
    """A tool may pass on a model's text here. A refusal further down would count against the upstream."""
    if not _is_token(request.method.encode()):
        raise ToolError("The request was not sent: its method must be one word, such as GET.")
    for name, value in request.headers.raw:
        if not _is_token(name):
            raise ToolError("The request was not sent: a header's name must be one word, such as X-Key.")
        if _has_control(value):
            raise ToolError(
                f"The request was not sent: {name.decode()} holds a line break or control character."
            )


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.raw_host.decode(), url.port or _DEFAULT_PORTS.get(url.scheme, 0)


def _unset(request: httpx.Request, name: str) -> bool:
    """Whether the tool left this header alone, so that the upstream's setting applies."""
    value = request.headers.get(name)
    return value is None or value == "*/*" or value.startswith("python-httpx/")
