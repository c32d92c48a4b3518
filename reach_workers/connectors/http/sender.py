"""Sends a built request: allowed hosts, credentials, redirects, and what is known when it fails."""

from functools import lru_cache
from urllib.parse import urljoin

from msgspec import Struct
from msgspec.structs import replace

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.auth import Credentials, NoCredential, Pass
from reach_workers.connectors.http.connections import Broke, Connections, Response, split
from reach_workers.connectors.http.requests import escaped
from reach_workers.connectors.http.responses import Reader
from reach_workers.connectors.http.spec import Server
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Failed, Sandbox
from reach_workers.sandbox.network import Network
from reach_workers.sandbox.protocol import Job

_READS = frozenset({"GET", "HEAD", "OPTIONS"})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 5
_CONNECT_SECONDS = 5


class Request(Struct):
    url: str  # percent-encoded already, without a fragment
    headers: dict[str, str]
    body: bytes | None = None


class Route:
    """What sending needs to know about one tool."""

    def __init__(self, operation: Operation, method: str, idempotency_header: str | None) -> None:
        self.method = method.upper()
        self.writes = self.method not in _READS
        self.idempotency_header = idempotency_header if self.writes else None
        self.reader = Reader(operation, writes=self.writes)
        # Well before the tool's timeout, after which nobody could say that nothing was sent.
        self.connect_seconds = min(_CONNECT_SECONDS, operation.tool.timeout_seconds / 2)


class Sender:
    """Build it on the event loop."""

    def __init__(self, server: Server, sandbox: Sandbox) -> None:
        self._headers = server.headers
        self._allows = lru_cache(256)(Network(sandbox.spec.network).allows)
        self._connections = Connections()
        self.credentials = Credentials(server, sandbox)

    async def send(self, route: Route, request: Request, job: Job, shaper: Shaper) -> Outcome:
        call_id = job.call_id
        if job.traceparent:
            request.headers["traceparent"] = job.traceparent
        try:
            response = await self._first_response(route, request, job)
            if response.status in _REDIRECTS and "Location" in response.headers:
                return await self._redirected(route, request, response, call_id, shaper)
            return await route.reader.read(response, call_id, shaper)
        except NoCredential as error:
            outcome = failure("UpstreamError", str(error), "no", transient=error.transient)
            raise Failed(replace(outcome, upstream_ok=False if error.transient else None)) from None
        except Broke as error:
            raise route.reader.broken(error) from None

    async def _first_response(self, route: Route, request: Request, job: Job) -> Response:
        if route.idempotency_header:
            request.headers[route.idempotency_header] = job.call_id
        signed = await self.credentials.current()
        response = await self._open(route, route.method, request, signed)
        if response.status == 401 and self.credentials.renewable:
            response.release()
            response = await self._open(route, route.method, request, await self.credentials.renewed(signed))
        return response

    async def _open(self, route: Route, method: str, request: Request, signed: Pass | None) -> Response:
        """Without a pass, the request is for a stranger, who gets none of the upstream's headers."""
        origin, target = split(signed.added_to(request.url) if signed else request.url)
        _, host, port = origin.address
        if not self._allows(host, port):
            how = "The tool's address is" if signed else "The upstream redirected to"
            raise Failed(
                failure("UpstreamError", f"{how} {host}:{port}, which the tool may not reach.", "no")
            )
        headers = origin.headers()
        for layer in (self._headers, request.headers, signed.headers) if signed else ():
            for name, value in layer.items():  # `update` would keep two spellings of one name
                headers[name] = value
        # Some servers refuse a write that does not state its length.
        body = request.body if method in _READS else request.body or b""
        return await self._connections.send(
            origin, method, target, headers, body, connect_seconds=route.connect_seconds
        )

    async def _redirected(
        self, route: Route, request: Request, response: Response, call_id: str, shaper: Shaper
    ) -> Outcome:
        if route.writes and response.status != 303:
            # Following would either send the write again, or turn it into a GET that looks like success.
            response.release()
            problem = f"The upstream redirected the write (HTTP {response.status}) to {_target(response)}."
            raise Failed(failure("UpstreamError", f"{problem} Correct the tool's endpoint.", "unknown"))
        try:
            return await route.reader.read(await self._follow(route, request, response), call_id, shaper)
        except Failed as failed:
            outcome = failed.outcome
        except (NoCredential, ValueError, Broke) as error:
            outcome = route.reader.broken(Broke(error, sent=True)).outcome
        raise Failed(route.reader.after_redirect(outcome))

    async def _follow(self, route: Route, request: Request, response: Response) -> Response:
        url, method = request.url, "GET" if route.writes else route.method
        home = split(url)[0].address
        for _ in range(_MAX_REDIRECTS):
            response.release()
            url = urljoin(url, escaped(response.headers["Location"].partition("#")[0]))
            signed = await self.credentials.current() if split(url)[0].address == home else None
            response = await self._open(route, method, Request(url, request.headers), signed)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
        response.release()
        raise Failed(failure("UpstreamError", f"The upstream redirected over {_MAX_REDIRECTS} times.", "yes"))


def _target(response: Response) -> str:
    return response.headers["Location"].partition("?")[0]
