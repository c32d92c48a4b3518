"""One route, described once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp

from reach_workers.errors import ReachError
from reach_workers.gateway.api.replies import Reply
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.bodies import (
    SMALL_BYTES,
    Headers,
    read_as,
    read_body,
    read_headers,
    read_object,
    read_query,
    refuse_query,
)
from reach_workers.gateway.problems import answer_to
from reach_workers.gateway.services import Services, services_of


class Asked(NamedTuple):
    """What a handler gets: the request, authenticated and parsed."""

    services: Services
    identity: Identity
    request: Request
    headers: Headers
    query: Any
    body: Any


@dataclass(frozen=True)
class Operation:
    """`handler` returns a value of type `reply`, or an ASGI response. Its docstring is the description."""

    method: str
    path: str
    handler: Callable[[Asked], Awaitable[Any]]
    reply: Any
    query: type[msgspec.Struct] | None = None
    body: type[msgspec.Struct] | None = None
    errors: tuple[int, ...] = ()  # besides those that follow from the other fields
    headers: dict[str, Any] = field(default_factory=dict)  # name -> annotated type
    streams_progress: bool = False
    streams_events: bool = False
    body_bytes: int = SMALL_BYTES
    needs_key: bool = True

    async def serve(self, request: Request) -> ASGIApp:
        try:
            answer = await self.handler(await self._read(request))
        except ReachError as error:
            return Reply(*answer_to(error))
        return answer if callable(answer) else Reply(200, answer)

    async def _read(self, request: Request) -> Asked:
        services, identity, body = services_of(request), Identity(), None
        headers = read_headers(request.scope)
        if self.needs_key:
            identity = await services.authenticator.from_headers(headers)
        if self.body:
            text = await read_body(request.receive, headers, self.body_bytes)
            refuse_query(request.scope)
            body = read_as(read_object(text.strip() or b"{}"), self.body)
        query = self.query and read_query(request.scope, self.query)
        return Asked(services, identity, request, headers, query, body)
