"""The gateway as a program: its processes, and the ASGI application that routes each request."""

import asyncio
import gc
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from multiprocessing import parent_process
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.supervisors import Multiprocess

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.gateway.api import ROUTES, calls
from reach_workers.gateway.api.routing import starlette_routes
from reach_workers.gateway.connection import GatewayConnection, raise_file_limit
from reach_workers.gateway.http_io import HttpProblem, JsonReply, error_reply
from reach_workers.gateway.mcp import protocol
from reach_workers.gateway.mcp.endpoint import McpEndpoint, metadata_routes
from reach_workers.gateway.services import Services
from reach_workers.logs import log, log_to_stdout
from reach_workers.settings import Settings

# The console's routes. They are passed in, because the console is a layer above the gateway.
Pages = Callable[[Services], list[BaseRoute]]

_GRACE_SECONDS = 5  # after which a waiting request is answered with its call as it stands
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first


def run_gateway(settings: Settings, pages: Pages, host: str, port: int, processes: int) -> None:
    """Blocks until SIGTERM or SIGINT."""
    log_to_stdout("gateway")
    with _listen(host, port) as listener:
        own_url = _own_url(listener)
        public_url = _public_url(settings) or own_url
        _check(Services(settings, public_url))
        config = _config(partial(_app, settings, pages, public_url), processes)
        log("gateway_listening", f"The gateway is listening at {own_url}.", url=own_url)
        if processes > 1:
            Multiprocess(config, [listener]).run()
            return
        # uvicorn raises the signal again once it has stopped, which must not read as a crash.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def create_app(services: Services, pages: Pages) -> ASGIApp:
    mcp = McpEndpoint(services)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with services.running(), mcp.running():
            yield

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Calls, over HTTP or MCP, skip the router and its middleware."""
        path = scope.get("path")
        if path == calls.PATH and scope["method"] == "POST":
            return calls.serve_call(services, scope, receive, send)
        return (mcp.serve if path == protocol.PATH else routed)(scope, receive, send)

    async def unrouted(scope: Scope, receive: Receive, send: Send) -> None:
        """People add a slash at the end, or join a path to a base URL that ends in one."""
        if (path := "/" + scope["path"].strip("/")) == scope["path"]:
            raise HTTPException(404)
        await app({**scope, "path": path}, receive, send)

    handlers: dict[Any, Any] = {HTTPException: _no_such_route}
    routes = [*starlette_routes(ROUTES), *metadata_routes(services), *pages(services)]
    routed = Starlette(routes=routes, lifespan=lifespan, exception_handlers=handlers)
    routed.state.services = services
    routed.router.redirect_slashes, routed.router.default = False, unrouted
    return app


async def _no_such_route(request: Request, error: HTTPException) -> ASGIApp:
    message = "There is no such route, or it takes another method. /docs lists the routes."
    allowed = f"allow: {error.headers['Allow']}\r\n" if error.headers else ""
    return JsonReply(*error_reply(HttpProblem(error.status_code, "NotFound", message)), allowed.encode())


def _config(factory: partial[ASGIApp], processes: int) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=processes,
        loop="uvloop",
        http=GatewayConnection,
        interface="asgi3",
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        timeout_worker_healthcheck=30,
    )


def _app(settings: Settings, pages: Pages, public_url: str) -> ASGIApp:
    """Runs once in each process."""
    log_to_stdout("gateway")
    raise_file_limit()
    if parent_process():
        threading.Thread(target=_stop_with_parent, daemon=True).start()
    app = create_app(Services(settings, public_url), pages)
    # A request's short-lived objects would otherwise set off many collections that find nothing.
    gc.freeze()
    gc.set_threshold(20_000)
    return app


def _stop_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _check(services: Services) -> None:
    """A wrong database URL or secret key stops the start, as does a foreign Redis. An outage does not."""
    with suppress(Unavailable), services.store() as store:
        store.check()
        asyncio.run(services.fleet.claim_for_database(store.has_stored))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --port."
        ) from None
    if sys.platform == "linux":
        # A connection arrives only with its request, so one that must be refused holds its file only briefly.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 5)
    return listener


def _own_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _public_url(settings: Settings) -> str | None:
    url = settings.get("PUBLIC_URL")
    if url and not re.fullmatch(r'https?://[^/?#\s"]+[^?#\s"]*', url, re.IGNORECASE):
        raise ConfigError("REACH_PUBLIC_URL must look like https://reach.example.com.")
    return url and url.rstrip("/")
