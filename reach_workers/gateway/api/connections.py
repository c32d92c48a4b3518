"""Connections over HTTP, for products whose users never see the console. The console's pages use them too."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from msgspec import Meta, Struct

from reach_workers.calls import Name
from reach_workers.connections.accounts import (
    ConnectionInfo,
    NotConnectable,
    Revocation,
    list_connections,
    revoke_connections,
)
from reach_workers.connections.oauth import ProviderError, new_tokens
from reach_workers.errors import Denied
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import Services


class ConnectionsQuery(Struct, forbid_unknown_fields=True):
    upstream: Name | None = None
    user: Name | None = None


class ConnectionList(Struct):
    connections: list[ConnectionInfo]


class NewConnection(Struct, forbid_unknown_fields=True):
    user: Name
    agents: Annotated[list[Name], Meta(min_length=1, description="The agents that may use it.")]
    access_token: str
    refresh_token: str | None = None
    expires_in: Annotated[float, Meta(gt=0, le=1e10, description="Seconds that the token lasts.")] | None = (
        None
    )


class WhoseConnection(Struct, forbid_unknown_fields=True):
    """Give one of the two."""

    user: Name | None = None
    everyone: bool = False


async def get_connections(request: ApiRequest) -> ConnectionList:
    """List connections

    For people only. You see your own, and an admin sees everyone's. No token is ever shown.
    """
    query = request.query
    return ConnectionList(await visible(request.services, request.identity, query.upstream, query.user))


async def set_connection(request: ApiRequest) -> ConnectionInfo:
    """Store a user's token

    For admins only. It replaces the user's earlier connection, and the calls that wait for it go on.
    """
    services, upstream, body = request.services, request.path["upstream"], request.body
    if not await administers(services, request.identity, upstream):
        raise Denied("Only an admin may store a token for someone.")
    accounts, agents = await services.accounts(), frozenset(body.agents)
    tokens = new_tokens(body.access_token.strip(), body.refresh_token, body.expires_in)
    with as_problems():
        provider = await accounts.provider(upstream, body.user, agents)
        return await accounts.set(provider, body.user, agents, tokens, request.identity.person or "")


async def revoke_connection(request: ApiRequest) -> Revocation:
    """Revoke connections

    You may revoke your own, and an admin anyone's. It takes effect within 5 seconds.
    """
    if bool(request.body.user) == request.body.everyone:
        raise HttpProblem(400, "ValidationError", 'Give either a `user` or `"everyone": true`.')
    return await revoke(request.services, request.identity, request.path["upstream"], request.body.user)


async def administers(services: Services, identity: Identity, upstream: str) -> bool:
    """Raises `Denied` for an agent."""
    found = (await services.session.admission()).catalog.upstreams.get(upstream)
    return await services.is_admin(identity, found.team if found else "")


async def visible(
    services: Services, identity: Identity, upstream: str | None, user: str | None
) -> list[ConnectionInfo]:
    person = await services.approvals.person(identity)
    found = await asyncio.to_thread(lambda: list_connections(services.store().connections, upstream, user))
    managed = {
        name for name in {each.upstream for each in found} if await administers(services, identity, name)
    }
    return [each for each in found if each.user == person or each.upstream in managed]


async def revoke(services: Services, identity: Identity, upstream: str, user: str | None) -> Revocation:
    """Without `user`, everyone's."""
    person = await services.approvals.person(identity)
    if user != person and not await administers(services, identity, upstream):
        raise Denied("Only an admin may revoke someone else's connection.")
    return await asyncio.to_thread(
        lambda: revoke_connections(services.store().connections, upstream, user, person)
    )


@contextmanager
def as_problems() -> Iterator[None]:
    """These errors are worded for the person who connects."""
    try:
        yield
    except NotConnectable as error:
        raise HttpProblem(400, "ValidationError", str(error)) from None
    except ProviderError as error:
        raise HttpProblem(502, "UpstreamError", str(error)) from None


_ONE = "/v1/connections/{upstream}"

ROUTES = [
    ApiRoute("GET", "/v1/connections", get_connections, ConnectionList, ConnectionsQuery, errors=(403,)),
    ApiRoute("POST", _ONE, set_connection, ConnectionInfo, body=NewConnection, errors=(403,)),
    ApiRoute("POST", f"{_ONE}/revoke", revoke_connection, Revocation, body=WhoseConnection, errors=(403,)),
]
