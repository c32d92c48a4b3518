"""`ctx.http`: an httpx client for each call, so that no cookie or header carries over, on shared connections.

Hosts are checked and credentials added below the client, where each hop of a redirect passes too.
"""

import re
import ssl
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, cast

import httpx
import msgspec

from reach_workers.connectors.http import KEEP_ALIVE_SECONDS
from reach_workers.connectors.http.auth import Credentials, NoCredential, Pass
from reach_workers.connectors.http.spec import Server
from reach_workers.errors import ToolError
from reach_workers.sandbox.connector import Sandbox
from reach_workers.sandbox.network import Network, line_to_add

Wait = Callable[[Coroutine[Any, Any, Any]], Any]

_TIMEOUT = httpx.Timeout(None, connect=5)  # the tool's own timeout bounds the rest
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_is_token = re.compile(rb"[\w!#$%&'*+.^`|~-]+").fullmatch
_has_control = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


class Clients:
    def __init__(self, sandbox: Sandbox, *, blocking: bool) -> None:
        self._server = msgspec.convert(sandbox.spec.config.get("server") or {}, Server)
        self._allows = lru_cache(256)(Network(sandbox.spec.network).allows)
        self._base = httpx.URL(self._server.base_url or "")
        self._home = _origin(self._base)
        self.credentials = Credentials(self._server, sandbox)
        if not blocking:
            from reach_workers.connectors.python.transport import Transport

            self._async = _Async(self, Transport())

    @cached_property
    def _plain(self) -> httpx.HTTPTransport:
        """It never speaks TLS, so it is spared loading the certificates."""
        return httpx.HTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), limits=_LIMITS)

    @cached_property
    def _secure(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(verify=ssl.create_default_context(), limits=_LIMITS)

    def blocking(self, url: httpx.URL) -> httpx.HTTPTransport:
        return self._secure if url.scheme == "https" else self._plain

    def for_async_call(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            transport=self._async, base_url=self._base, timeout=_TIMEOUT, trust_env=False
        )

    def for_blocking_call(self, wait: Wait, check: Callable[[], None]) -> httpx.Client:
        """`check` raises once the call is cancelled."""
        transport = _Blocking(self, wait, check)
        return httpx.Client(transport=transport, base_url=self._base, timeout=_TIMEOUT, trust_env=False)

    def admit(self, request: httpx.Request) -> bool:
        """Raises for a host that the tool may not reach. True if the request is for the upstream."""
        scheme, host, port = origin = _origin(request.url)
        if scheme not in _DEFAULT_PORTS:
            raise httpx.UnsupportedProtocol("Give a whole http(s) URL, or give the tool an `upstream`.")
        if not self._allows(host, port):
            raise ToolError(line_to_add(host, port))
        _check_head(request)
        return origin == self._home

    async def sign(self, refused: Pass | None = None) -> Pass:
        with _as_tool_errors():
            return await (self.credentials.renewed(refused) if refused else self.credentials.current())

    def signed(self, request: httpx.Request, signed: Pass | None) -> httpx.Request:
        """A copy: httpx builds redirects and error messages from the original."""
        if signed is None:
            return request
        copy: httpx.Request = object.__new__(httpx.Request)  # `copy.copy` would leave out the body
        vars(copy).update(vars(request))
        if signed.query:
            copy.url = httpx.URL(signed.added_to(str(request.url.copy_with(fragment=None))))
        copy.headers = request.headers.copy()
        copy.headers.update(
            {name: value for name, value in self._server.headers.items() if _unset(request, name)}
        )
        copy.headers.update(signed.headers)
        return copy

    def may_renew(self, request: httpx.Request, response: httpx.Response) -> bool:
        repeatable = isinstance(request.stream, httpx.ByteStream)
        return response.status_code == 401 and self.credentials.renewable and repeatable


class _Async(httpx.AsyncBaseTransport):
    def __init__(self, clients: Clients, transport: httpx.AsyncBaseTransport) -> None:
        self._clients = clients
        self._transport = transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        signed = await self._clients.sign() if self._clients.admit(request) else None
        response = await self._send(request, signed)
        if signed and self._clients.may_renew(request, response):
            await response.aclose()
            return await self._send(request, await self._clients.sign(refused=signed))
        return response

    async def _send(self, request: httpx.Request, signed: Pass | None) -> httpx.Response:
        return await self._transport.handle_async_request(self._clients.signed(request, signed))


class _Blocking(httpx.BaseTransport):
    def __init__(self, clients: Clients, wait: Wait, check: Callable[[], None]) -> None:
        self._check = check
        self._clients = clients
        self._wait = wait

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        self._check()
        signed = self._sign() if self._clients.admit(request) else None
        response = self._send(request, signed)
        if signed and self._clients.may_renew(request, response):
            response.close()
            return self._send(request, self._sign(refused=signed))
        return response

    def _sign(self, refused: Pass | None = None) -> Pass:
        """Only a token needs the event loop, and a hop to its thread costs as much as the request."""
        if self._clients.credentials.renewable:
            return cast(Pass, self._wait(self._clients.sign(refused)))
        with _as_tool_errors():
            return self._clients.credentials.fixed()

    def _send(self, request: httpx.Request, signed: Pass | None) -> httpx.Response:
        return self._clients.blocking(request.url).handle_request(self._clients.signed(request, signed))


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except NoCredential as error:
        raise (httpx.ConnectError if error.transient else ToolError)(str(error)) from None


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
