"""A server at a URL: the upstream's credentials, and what an HTTP failure says about a call's fate."""

import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx2
import msgspec
from mcp.client.sse import sse_client
from mcp.client.streamable_http import LAST_EVENT_ID, MCP_SESSION_ID, streamable_http_client
from mcp.shared._per_request_error import PerRequestError

from reach_workers.calls import CallError, Outcome, failure
from reach_workers.connectors.http import KEEP_ALIVE_SECONDS
from reach_workers.connectors.http.auth import Credentials, NoCredential, Pass
from reach_workers.connectors.http.retry_after import seconds_in
from reach_workers.connectors.mcp.spec import RemoteServer
from reach_workers.connectors.mcp.troubles import LARGEST_MESSAGE, NotDelivered, outage, too_large
from reach_workers.sandbox.connector import Failed, Sandbox

_TIMEOUT = httpx2.Timeout(None, connect=5)  # the tool's own timeout bounds the rest
_LIMITS = httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS)
_UNREACHABLE = httpx2.ConnectError, httpx2.ConnectTimeout
_UNKNOWN_SESSION = re.compile(rb"session.?id|session not found|not initiali[sz]ed", re.IGNORECASE)


class _Refused(PerRequestError):
    """The SDK fails only that one request for this class, and hands it to the caller."""

    def __init__(self, failed: Failed) -> None:
        super().__init__(str(failed))
        self.failed = failed


class OverHttp:
    is_local = False

    def __init__(self, sandbox: Sandbox) -> None:
        self._address = msgspec.convert(sandbox.spec.config, RemoteServer)
        self._signer = _Signer(Credentials(self._address.server, sandbox))
        self._tls = ssl.create_default_context()
        self.modes: tuple[str, ...] = ("legacy",) if self._address.transport == "sse" else ("auto",)

    def explain(self, error: BaseException) -> Failed | None:
        if isinstance(error, _Refused):
            return error.failed
        # Not if it is the SDK's attempt to resume an answer: that call had arrived.
        if isinstance(error, _UNREACHABLE) and LAST_EVENT_ID not in error.request.headers:
            return outage(_unreachable(error), "no")
        return None

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        url, limit = self._address.url, LARGEST_MESSAGE
        if self._address.transport == "sse":
            async with sse_client(
                url, httpx_client_factory=self._client, max_sse_event_size=limit
            ) as streams:
                yield streams
            return
        async with (
            self._client() as client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _client(self, headers: Any = None, timeout: Any = None, auth: Any = None) -> httpx2.AsyncClient:
        """The SDK follows no redirect to another origin, so the credentials stay with the upstream."""
        return httpx2.AsyncClient(
            headers=self._address.server.headers,
            auth=self._signer,
            timeout=_TIMEOUT,
            transport=(_OldPosts if self._address.transport == "sse" else _Bounded)(self._tls),
            trust_env=False,
        )


class _Bounded(httpx2.AsyncHTTPTransport):
    """The SDK limits an event, but would read any other body without end."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        super().__init__(verify=tls, limits=_LIMITS)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await super().handle_async_request(request)
        if response.is_success and "text/event-stream" in response.headers.get("content-type", "").lower():
            return response
        body = bytearray()
        async with aclosing(response):
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > LARGEST_MESSAGE:
                    raise _Refused(too_large())
        for name in ("content-encoding", "content-length"):
            response.headers.pop(name, None)
        return httpx2.Response(response.status_code, headers=response.headers, content=bytes(body))


class _OldPosts(_Bounded):
    """On the older transport, any other failure of a POST silently ends the SDK's sending for good."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if request.method != "POST":
            return await super().handle_async_request(request)
        try:
            response = await super().handle_async_request(request)
        except _UNREACHABLE as error:
            raise _Refused(NotDelivered(_unreachable(error))) from None
        except httpx2.RequestError as error:
            raise _Refused(outage(f"The connection to the MCP server broke: {error}", "unknown")) from None
        status = response.status_code
        if 400 <= status < 500 and status not in (401, 403, 429):
            raise _Refused(NotDelivered(f"The MCP server answered HTTP {status}."))
        return response


class _Signer(httpx2.Auth):
    """Also reads each status, which the SDK would reduce to one vague error."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        try:
            signed = await self._credentials.current()
            response = yield _signed(request, signed)
            if response.status_code == 401 and self._credentials.renewable:
                response = yield _signed(request, await self._credentials.renewed(signed))
        except NoCredential as error:
            outcome = failure("UpstreamError", str(error), "no", transient=error.transient)
            raise _Refused(Failed(outcome)) from None
        if failed := _refusal(request, response):
            raise _Refused(failed)


def _unreachable(error: Exception) -> str:
    return f"The MCP server could not be reached: {str(error) or 'no answer'}"


def _signed(request: httpx2.Request, signed: Pass) -> httpx2.Request:
    request.headers.update(signed.headers)
    if signed.query:
        request.url = request.url.copy_merge_params(signed.query)
    return request


def _refusal(request: httpx2.Request, response: httpx2.Response) -> Failed | None:
    status = response.status_code
    said = f"The MCP server answered HTTP {status}."
    if status in (401, 403):
        return Failed(failure("UpstreamError", f"{said} Check the upstream's `auth`.", "no"))
    if status == 429:
        wait = seconds_in(response.headers.get("retry-after", ""))
        error = CallError("RateLimited", said, True, wait)
        return Failed(Outcome(error=error, executed="no", hold_seconds=wait or 0))
    # The specification says 404; servers built on the TypeScript SDK's examples say 400.
    if status in (400, 404) and MCP_SESSION_ID in request.headers and not _is_answer(response.content):
        return NotDelivered(f"{said} It does not know the session, or refuses the request.")
    # An old server may fail in any way at a method that it lacks. The SDK then tries the handshake.
    if status >= 500 and request.headers.get("mcp-method") != "server/discover":
        return outage(said, "unknown")
    return None


class _Reply(msgspec.Struct):
    id: int  # as the SDK numbers its requests


def _is_answer(body: bytes) -> bool:
    """Some servers give a tool's own failure such a status. The tool has run, and must not run again."""
    try:
        msgspec.json.decode(body, type=_Reply)
    except (ValueError, RecursionError):
        return False
    return not _UNKNOWN_SESSION.search(body)
