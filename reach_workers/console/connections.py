"""The pages on which people connect their own accounts, allow agents to use them, and revoke them."""

from typing import NamedTuple

from starlette.responses import JSONResponse, Response

from reach_workers.catalog.connections import LISTING_AGENT, AccountProvider, connect_path
from reach_workers.connections.accounts import Accounts, callback_url
from reach_workers.connections.oauth import CLIENT_DOCUMENT_PATH, client_metadata, new_tokens
from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import Denied
from reach_workers.gateway.api.connections import administers, as_problems, revoke, visible
from reach_workers.gateway.http_io import HttpProblem, read_form


class _Link(NamedTuple):
    """What the address of the page asks for, once it is known to be for this person."""

    accounts: Accounts
    provider: AccountProvider
    user: str
    agents: frozenset[str]


async def show_connections(request: PageRequest, done: str | None = None) -> Response:
    services, person = request.services, request.identity.person or ""
    accounts, listing = await services.accounts(), {}
    for name, upstream in (await services.session.admission()).catalog.upstreams.items():
        if not (upstream.provider and await administers(services, request.identity, name)):
            continue
        if await accounts.is_mcp_server(upstream.provider):
            listing[name] = connect_path(name, person, [LISTING_AGENT])
    own = await visible(services, request.identity, None, person)
    return request.render(
        "connections.html", connections=own, listing=listing, done=done, lister=LISTING_AGENT
    )


async def revoke_own(request: PageRequest) -> Response:
    upstream = request.form.get("upstream", "")
    result = await revoke(request.services, request.identity, upstream, request.identity.person)
    advice = "" if result.provider_told else " To end the token itself, remove it there too."
    return await show_connections(request, f"No agent can use your account at {upstream} any more.{advice}")


async def show_link(request: PageRequest, status: int = 200, problem: str | None = None) -> Response:
    accounts, provider, user, agents = await _read_link(request)
    connection = await accounts.usable(provider, user)
    allowed = agents | connection.agents if connection else agents
    waiting = [
        each
        for each in await accounts.calls.waiting(provider.upstream, user)
        if allowed.issuperset(each.connect.agents)
    ]
    refused = any(each.connect.refused for each in waiting)
    return request.render(
        "connect.html",
        status,
        provider=provider,
        agents=sorted(agents),
        lister=LISTING_AGENT,
        tools=[each.tool for each in waiting],
        refused=refused,
        # Nothing records that a server has refused to list its tools, so an admin always signs in anew.
        connected=bool(connection) and not refused and LISTING_AGENT not in agents,
        problem=problem,
    )


async def answer_link(request: PageRequest) -> Response:
    accounts, provider, user, agents = await _read_link(request)
    decision = request.form.get("decision")
    if decision == "decline":
        await accounts.calls.decline(provider.upstream, user, agents)
        return await show_connections(request, "You declined, and the calls that waited will not run.")
    try:
        with as_problems():
            if decision == "allow":
                await accounts.allow(provider, user, agents)
            elif provider.kind == "user_oauth":
                return await _send_to_provider(request, _Link(accounts, provider, user, agents))
            else:
                tokens = new_tokens(request.form.get("token", "").strip())
                await accounts.set(provider, user, agents, tokens, user, keep_agents=True)
    except HttpProblem as problem:
        return await show_link(request, problem.status, str(problem))
    return request.render("connected.html", upstream=provider.upstream, onward=None)


async def _send_to_provider(request: PageRequest, link: _Link) -> Response:
    accounts, provider, user, agents = link
    url = await accounts.begin_sign_in(
        provider, user, agents, request.services.public_url, request.browser.form_token
    )
    # Not a redirect: the pages' policy lets a form lead only to this site, also through one.
    response = request.render("connected.html", upstream=provider.upstream, onward=url)
    response.headers["Refresh"] = f"0; url={url}"
    return response


async def from_provider(request: PageRequest) -> Response:
    services, upstream = request.services, request.http.path_params["upstream"]
    user, answer = request.identity.person or "", read_form(request.http.scope["query_string"])
    with as_problems():
        accounts = await services.accounts()
        await accounts.finish_sign_in(upstream, user, answer, services.public_url, request.browser.form_token)
    return request.render("connected.html", upstream=upstream, onward=None)


async def _read_link(request: PageRequest) -> _Link:
    upstream, query = request.http.path_params["upstream"], request.http.query_params
    user, agents = query.get("user", ""), frozenset(query.getlist("agent"))
    if user != request.identity.person:
        raise Denied("This link is for someone else. Only they can connect their account, once signed in.")
    if LISTING_AGENT in agents and not await administers(request.services, request.identity, upstream):
        raise Denied("Only an admin's account may be used to list a server's tools.")
    accounts = await request.services.accounts()
    with as_problems():
        return _Link(accounts, await accounts.provider(upstream, user, agents), user, agents)


async def client_document(request: PageRequest) -> Response:
    """Its own address is our client id at an authorization server that reads such documents."""
    services = request.services
    upstreams = (await services.session.admission()).catalog.upstreams
    names = (name for name, each in upstreams.items() if each.per_user == "user_oauth")
    about_us = client_metadata([callback_url(services.public_url, name) for name in names])
    return JSONResponse({"client_id": services.public_url + CLIENT_DOCUMENT_PATH} | about_us)


ROUTES = [
    page("/connections", get=show_connections, post=revoke_own),
    page("/connect/{upstream}", get=show_link, post=answer_link),
    page("/connect/{upstream}/callback", get=from_provider),
    page(CLIENT_DOCUMENT_PATH, "anyone", get=client_document),
]
