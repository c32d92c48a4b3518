"""The ASGI application."""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from reach_workers import console as pages
from reach_workers.gateway.api import OPERATIONS, calls
from reach_workers.gateway.api.openapi import document
from reach_workers.gateway.api.operation import Operation
from reach_workers.gateway.api.replies import Reply
from reach_workers.gateway.mcp import oauth, wire
from reach_workers.gateway.mcp.door import McpDoor
from reach_workers.gateway.problems import Problem, answer_to
from reach_workers.gateway.services import Services


def create_app(services: Services) -> ASGIApp:
    mcp = McpDoor(services)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with services.running(), mcp.running():
            yield

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope.get("path")
        if path == calls.PATH and scope["method"] == "POST":
            return calls.serve_call(services, scope, receive, send)
        return (mcp.serve if path == wire.PATH else routed)(scope, receive, send)

    async def unrouted(scope: Scope, receive: Receive, send: Send) -> None:
        """People add a slash at the end, or join a path to a base URL that ends in one."""
        if (path := "/" + scope["path"].strip("/")) == scope["path"]:
            raise HTTPException(404)
        await app({**scope, "path": path}, receive, send)

    handlers: dict[Any, Any] = {HTTPException: _no_such_route}
    routes = [
        *_api_routes(),
        *oauth.routes(services),
        *pages.routes(document(OPERATIONS, services.public_url)),
    ]
    routed = Starlette(routes=routes, lifespan=lifespan, exception_handlers=handlers)
    routed.state.services = services
    routed.router.redirect_slashes, routed.router.default = False, unrouted
    return app


def _api_routes() -> list[Route]:
    by_path: dict[str, dict[str, Operation]] = defaultdict(dict)
    for operation in OPERATIONS:
        by_path[operation.path][operation.method] = operation
    return [_route(path, by_method) for path, by_method in by_path.items()]


def _route(path: str, by_method: dict[str, Operation]) -> Route:
    async def endpoint(request: Request) -> ASGIApp:
        return await by_method["GET" if request.method == "HEAD" else request.method].serve(request)

    return Route(path, endpoint, methods=list(by_method))


async def _no_such_route(request: Request, error: HTTPException) -> ASGIApp:
    message = "There is no such route, or it takes another method. /docs lists the routes."
    allowed = f"allow: {error.headers['Allow']}\r\n" if error.headers else ""
    return Reply(*answer_to(Problem(error.status_code, "NotFound", message)), allowed.encode())
