"""Runs HTTP tools in a sandbox. `Sender`, which OpenAPI tools use too, checks hosts and follows redirects."""

from functools import lru_cache, partial
from urllib.parse import urljoin

import msgspec
from msgspec.structs import replace

from reach_workers.calls import MAX_RESULT_BYTES, Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.auth import AuthHeaders, CredentialError, Credentials, send_with_auth
from reach_workers.connectors.http.connections import ConnectionPool, ResponseStream, split_url
from reach_workers.connectors.http.files import StreamedBody, download
from reach_workers.connectors.http.network import CONNECT_SECONDS, TransportError
from reach_workers.connectors.http.requests import HttpRequest, RequestBuilder, escape_url
from reach_workers.connectors.http.responses import MAX_ERROR_BYTES, HttpResponse, ResponseReader, is_binary
from reach_workers.connectors.http.spec import HttpEndpoint, Server
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.files import JobFiles
from reach_workers.sandbox.network.rules import NetworkRules
from reach_workers.sandbox.protocol import Job
from reach_workers.sandbox.runtime import Failed, Runtime, Sandbox

_READS = frozenset({"GET", "HEAD", "OPTIONS"})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_REDIRECTS = 5


class HttpTool:
    """What it takes to send one tool's requests and to read their responses."""

    stores_binary = False  # a response that is not text also becomes a file

    def __init__(self, operation: Operation, method: str, idempotency_header: str | None) -> None:
        self.as_file = bool(operation.config.get("as_file"))
        self.method = method.upper()
        self.writes = self.method not in _READS
        self.idempotency_header = idempotency_header if self.writes else None
        self.reader = ResponseReader(operation, writes=self.writes)
        # Well before the tool's timeout, after which nobody could say that nothing was sent.
        self.connect_seconds = min(CONNECT_SECONDS, operation.tool.timeout_seconds / 2)


class HttpRuntime(Runtime[tuple[HttpTool, RequestBuilder]]):
    async def start(self) -> None:
        self._sender = Sender(self.sandbox)
        await self._sender.credentials.warm()

    def prepare(self, operation: Operation) -> tuple[HttpTool, RequestBuilder]:
        endpoint = msgspec.convert(operation.config, HttpEndpoint)
        builder = RequestBuilder(endpoint, self._sender.server, operation.tool.input_schema)
        return HttpTool(operation, endpoint.method, endpoint.idempotency_header), builder

    async def run(self, job: Job, plan: tuple[HttpTool, RequestBuilder], shaper: Shaper) -> Outcome:
        tool, builder = plan
        response = await self._sender.send(tool, builder.build(msgspec.json.decode(job.arguments)), job)
        return await tool.reader.outcome(response, shaper, job.call_id)


class Sender:
    """Sends the requests of one sandbox. Build it on the event loop."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.server = msgspec.convert(sandbox.spec.config, Server)
        self.credentials = Credentials(self.server, sandbox)
        self._allows = lru_cache(256)(NetworkRules(sandbox.spec.network).allows)
        self._sandbox = sandbox
        self._pool = ConnectionPool()

    async def send(self, tool: HttpTool, request: HttpRequest, job: Job) -> HttpResponse:
        """The last response, after any redirects. Raises `Failed` if there is none."""
        if job.traceparent:
            request.headers["traceparent"] = job.traceparent
        if tool.idempotency_header:  # first, so that a key which the caller gives replaces it
            request.headers = {tool.idempotency_header: job.call_id} | request.headers
        credentials = self.credentials.for_user(job.token)
        try:
            stream = await send_with_auth(
                credentials.current,
                partial(self._open, tool, tool.method, request),
                ResponseStream.aclose,
                renew=credentials.renewable,
            )
            if stream.status_code in _REDIRECTS and "Location" in stream.headers:
                return await self._redirect(tool, request, stream, credentials, job)
            response = await self._receive(tool, request, stream, job)
            if response.status == 401 and job.token:  # so that even a write may wait for a new token
                raise Failed(replace(tool.reader.error(response), executed="no"))
            return response
        except CredentialError as error:
            raise Failed(error.outcome()) from None
        except TransportError as error:
            raise Failed(_no_response(error)) from None

    async def _open(
        self, tool: HttpTool, method: str, request: HttpRequest, auth: AuthHeaders | None
    ) -> ResponseStream:
        """Without `auth`, a redirect has led to another origin, which gets none of the upstream's headers."""
        origin, target = (
            split_url(auth.added_to(request.url), auth.certificate) if auth else split_url(request.url)
        )
        _, host, port = origin.address
        if not self._allows(host, port):
            how = "The tool's address is" if auth else "The upstream redirected to"
            raise Failed(
                failure("UpstreamError", f"{how} {host}:{port}, which the tool may not reach.", "no")
            )
        headers = origin.headers()
        for layer in (self.server.headers, request.headers, auth.headers) if auth else ():
            for name, value in layer.items():  # `update` would keep two spellings of one name
                headers[name] = value
        # Some servers refuse a write that does not state its length.
        body = request.body if method in _READS else request.body or b""
        if isinstance(body, StreamedBody):
            headers["Content-Length"] = str(body.size)
        return await self._pool.send(
            origin, method, target, headers, body, connect_seconds=tool.connect_seconds
        )

    async def _receive(
        self, tool: HttpTool, request: HttpRequest, stream: ResponseStream, job: Job
    ) -> HttpResponse:
        status, headers = stream.status_code, stream.headers
        is_file = tool.as_file or (tool.stores_binary and is_binary(headers.get("Content-Type", "")))
        if not is_file or status >= 300 or status == 204 or tool.method == "HEAD":
            return await _read(stream)
        try:
            stored = await download(
                stream, request.url, JobFiles(self._sandbox, job), as_blob=not tool.as_file
            )
        finally:
            stream.release()
        return HttpResponse(status, headers, b"", stored)

    async def _redirect(
        self, tool: HttpTool, request: HttpRequest, stream: ResponseStream, credentials: Credentials, job: Job
    ) -> HttpResponse:
        if tool.writes and stream.status_code != 303:
            # Following would either send the write again, or turn it into a GET that looks like success.
            stream.release()
            target = stream.headers["Location"].partition("?")[0]
            problem = f"The upstream redirected the write (HTTP {stream.status_code}) to {target}."
            raise Failed(failure("UpstreamError", f"{problem} Correct the tool's endpoint.", "unknown"))
        try:
            stream = await self._follow(tool, request, stream, credentials)
            response = await self._receive(tool, request, stream, job)
            if response.status < 300:
                return response
            outcome = tool.reader.error(response)
        except Failed as failed:
            outcome = failed.outcome
        except CredentialError as error:
            outcome = error.outcome()
        except TransportError as error:
            outcome = _no_response(error)
        # The first request did arrive, whatever became of the later ones.
        outcome.executed = "yes"
        if outcome.error and tool.reader.writes:
            message = f"The request was accepted, but its redirect failed. {outcome.error.message}"
            outcome.error, outcome.transient = failure("UpstreamError", message, "yes").error, False
        raise Failed(outcome)

    async def _follow(
        self, tool: HttpTool, request: HttpRequest, stream: ResponseStream, credentials: Credentials
    ) -> ResponseStream:
        url, method = request.url, "GET" if tool.writes else tool.method
        home = split_url(url)[0].address
        for _ in range(_MAX_REDIRECTS):
            stream.release()
            try:
                url = urljoin(url, escape_url(stream.headers["Location"].partition("#")[0]))
            except ValueError:
                raise Failed(
                    failure("UpstreamError", "The upstream redirected to no valid URL.", "yes")
                ) from None
            auth = await credentials.current() if split_url(url)[0].address == home else None
            stream = await self._open(tool, method, HttpRequest(url, request.headers), auth)
            if stream.status_code not in _REDIRECTS or "Location" not in stream.headers:
                return stream
        stream.release()
        raise Failed(failure("UpstreamError", f"The upstream redirected over {_MAX_REDIRECTS} times.", "yes"))


async def _read(stream: ResponseStream) -> HttpResponse:
    status, headers = stream.status_code, stream.headers
    try:
        body = await stream.read_up_to(MAX_RESULT_BYTES if status < 300 else MAX_ERROR_BYTES)
    except TransportError:
        if status < 300:
            raise
        body = b""  # the status of an error says enough
    finally:
        stream.release()
    return HttpResponse(status, headers, body)


def _no_response(error: TransportError) -> Outcome:
    what = "The connection to the upstream broke" if error.sent else "The upstream could not be reached"
    outcome = failure("UpstreamError", f"{what}: {error}", "unknown" if error.sent else "no", transient=True)
    outcome.upstream_ok = False
    return outcome


RUNTIME = HttpRuntime
