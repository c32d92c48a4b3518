"""Signing in, with a person's key, a one-time link or OIDC, and out."""

import re

from msgspec.structs import replace
from starlette.responses import RedirectResponse, Response

from reach_workers.catalog.definitions import Catalog
from reach_workers.console.pages import PageRequest, page
from reach_workers.events import Event
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.auth.single_sign_on import CALLBACK, SignInAttempt, SingleSignOn
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.signing import LINK_PATH, SignInLinks

HOME = "/"
_OWN_PATH = re.compile(r"(/[\w%-][\w.%-]*)+(\?[\w.%+=&~-]*)?", re.ASCII)
_SPENT = "That link was used or has expired. `reach console` prints a new one."
_LONGEST_PATH = 1500  # it travels in a cookie


async def show_form(request: PageRequest) -> Response:
    return _form(request, _own(request.http.query_params.get("next")))


async def with_key(request: PageRequest) -> Response:
    wanted = _own(request.form.get("next"))
    try:
        identity = await request.services.keys.identify(request.form.get("key", "").strip())
    except Unauthenticated as error:
        return _form(request, wanted, 401, str(error))
    if not identity.person:
        return _form(request, wanted, 403, "That is an agent's key. Use your own.")
    return await _let_in(request, identity, wanted)


async def offer_link(request: PageRequest) -> Response:
    """Opening the link does not spend it, since previews and scanners open links too."""
    code = request.http.query_params.get("code", "")
    if not await _links(request).works(code):
        return _form(request, HOME, 401, _SPENT)
    return request.render("link.html", code=code)


async def with_link(request: PageRequest) -> Response:
    if not (operator := await _links(request).use(request.form.get("code", ""))):
        return _form(request, HOME, 401, _SPENT)
    await request.services.session.ledger.record(Event(event="link_used", actor=operator))
    return await _let_in(request, Identity(person=operator, operator=True), HOME)


async def to_issuer(request: PageRequest) -> Response:
    attempt = SignInAttempt.new(_own(request.http.query_params.get("next")))
    response = RedirectResponse(await _flow(request).authorization_url(attempt), 303)
    request.browser.keep_attempt(response, attempt)
    return response


async def from_issuer(request: PageRequest) -> Response:
    attempt, query = request.browser.attempt, request.http.query_params
    wanted = attempt.wanted if attempt else HOME
    try:
        identity = await _flow(request).finish(attempt, query.get("state", ""), query.get("code", ""))
    except Unauthenticated as error:
        return _form(request, wanted, 401, str(error))
    await request.services.approvals.person(identity)
    catalog = (await request.services.session.admission()).catalog
    response = await _let_in(
        request, replace(identity, roles=_roles_that_matter(identity.roles, catalog)), wanted
    )
    request.browser.keep_attempt(response, None)
    return response


async def sign_out(request: PageRequest) -> Response:
    response = request.redirect("/sign-in")
    await request.browser.sign_out(response)
    return response


async def sign_another_out(request: PageRequest) -> Response:
    person = request.form.get("person", "").strip()
    if not await request.services.sign_ins.end(person):
        raise HttpProblem(404, "NotFound", "Nobody is signed in under that name.")
    event = Event(event="signed_out", actor=request.identity.person, detail={"person": person})
    await request.services.session.ledger.record(event)
    return request.render("signed_out.html", name=person)


def _form(request: PageRequest, wanted: str, status: int = 200, problem: str | None = None) -> Response:
    return request.render("sign_in.html", status, next=wanted, problem=problem)


async def _let_in(request: PageRequest, identity: Identity, wanted: str) -> Response:
    response = request.redirect(wanted)
    await request.browser.sign_in(response, identity)
    return response


def _links(request: PageRequest) -> SignInLinks:
    return SignInLinks(request.services.session.ledger, request.services.secret_key)


def _flow(request: PageRequest) -> SingleSignOn:
    if not request.services.single_sign_on:
        raise HttpProblem(404, "NotFound", "Single sign-on is not set up here. Sign in with a key.")
    return request.services.single_sign_on


def _roles_that_matter(roles: tuple[str, ...], catalog: Catalog) -> tuple[str, ...]:
    """Hundreds of groups would overflow a cookie. One stays, since any role holds a user to their scopes."""
    named = {role for tool in catalog.tools.values() for role in (*tool.approvers, *tool.allowed_roles)}
    named.update(*(team.roles for team in catalog.teams.values()))
    return tuple(role for role in roles if role in named) or roles[:1]


def _own(path: str | None) -> str:
    """A link must not be able to send someone who signs in to another site."""
    return path if path and len(path) <= _LONGEST_PATH and _OWN_PATH.fullmatch(path) else HOME


ROUTES = [
    page("/sign-in", "anyone", get=show_form, post=with_key),
    page(LINK_PATH, "anyone", get=offer_link, post=with_link),
    page("/sign-in/oidc", "anyone", get=to_issuer),
    page(CALLBACK, "anyone", get=from_issuer),
    page("/sign-out", "anyone", post=sign_out),
    page("/sign-out/person", "admins", post=sign_another_out),
]
