"""Signing in, with a person's key, a one-time link or OIDC, and out."""

import re

from msgspec.structs import replace
from starlette.responses import RedirectResponse, Response

from reach_workers.catalog.definitions import Catalog
from reach_workers.console.layout import Visit, page
from reach_workers.events import Event
from reach_workers.gateway import links
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.auth.single_sign_on import CALLBACK, SignInAttempt, SingleSignOn
from reach_workers.gateway.problems import Problem

HOME = "/"
_OWN_PATH = re.compile(r"(/[\w%-][\w.%-]*)+(\?[\w.%+=&~-]*)?", re.ASCII)
_LONGEST_PATH = 1500  # it travels in a cookie


async def show_form(visit: Visit) -> Response:
    return _form(visit, _own(visit.request.query_params.get("next")))


async def with_key(visit: Visit) -> Response:
    wanted = _own(visit.form.get("next"))
    try:
        identity = await visit.services.authenticator.keys.identify(visit.form.get("key", "").strip())
    except Unauthenticated as error:
        return _form(visit, wanted, 401, str(error))
    if not identity.person:
        return _form(visit, wanted, 403, "That is an agent's key. Use your own.")
    return await _let_in(visit, identity, wanted)


async def offer_link(visit: Visit) -> Response:
    """Opening the link does not spend it, since previews and scanners open links too."""
    return visit.render("link.html", code=visit.request.query_params.get("code", ""))


async def with_link(visit: Visit) -> Response:
    ledger = visit.services.session.ledger
    operator = await links.Links(ledger, visit.services.secret_key).use(visit.form.get("code", ""))
    if not operator:
        return _form(visit, HOME, 401, "That link was used or has expired. `reach console` prints a new one.")
    await ledger.record(Event(event="link_used", actor=operator))
    return await _let_in(visit, Identity(person=operator, operator=True), HOME)


async def to_issuer(visit: Visit) -> Response:
    attempt = SignInAttempt.new(_own(visit.request.query_params.get("next")))
    response = RedirectResponse(await _flow(visit).authorization_url(attempt), 303)
    visit.browser.keep_attempt(response, attempt)
    return response


async def from_issuer(visit: Visit) -> Response:
    attempt, query = visit.browser.attempt, visit.request.query_params
    wanted = attempt.wanted if attempt else HOME
    try:
        identity = await _flow(visit).finish(attempt, query.get("state", ""), query.get("code", ""))
    except Unauthenticated as error:
        return _form(visit, wanted, 401, str(error))
    await visit.services.approvals.person(identity)
    catalog = (await visit.services.session.admission()).catalog
    response = await _let_in(
        visit, replace(identity, roles=_roles_that_matter(identity.roles, catalog)), wanted
    )
    visit.browser.keep_attempt(response, None)
    return response


async def sign_out(visit: Visit) -> Response:
    response = visit.redirect("/sign-in")
    await visit.browser.sign_out(response)
    return response


async def sign_another_out(visit: Visit) -> Response:
    person = visit.form.get("person", "").strip()
    if not await visit.services.sign_ins.end(person):
        raise Problem(404, "NotFound", "Nobody is signed in under that name.")
    event = Event(event="signed_out", actor=visit.identity.person, detail={"person": person})
    await visit.services.session.ledger.record(event)
    return visit.render("signed_out.html", name=person)


def _form(visit: Visit, wanted: str, status: int = 200, problem: str | None = None) -> Response:
    return visit.render("sign_in.html", status, next=wanted, problem=problem)


async def _let_in(visit: Visit, identity: Identity, wanted: str) -> Response:
    response = visit.redirect(wanted)
    await visit.browser.sign_in(response, identity)
    return response


def _flow(visit: Visit) -> SingleSignOn:
    if not visit.services.single_sign_on:
        raise Problem(404, "NotFound", "Single sign-on is not set up here. Sign in with a key.")
    return visit.services.single_sign_on


def _roles_that_matter(roles: tuple[str, ...], catalog: Catalog) -> tuple[str, ...]:
    """Hundreds of groups would overflow a cookie. One stays, since any role holds a user to their scopes."""
    named = {role for tool in catalog.tools.values() for role in (*tool.approvers, *tool.allowed_roles)}
    return tuple(role for role in roles if role in named or role in catalog.roles) or roles[:1]


def _own(path: str | None) -> str:
    """A link must not be able to send someone who signs in to another site."""
    return path if path and len(path) <= _LONGEST_PATH and _OWN_PATH.fullmatch(path) else HOME


ROUTES = [
    page("/sign-in", "anyone", get=show_form, post=with_key),
    page(links.PATH, "anyone", get=offer_link, post=with_link),
    page("/sign-in/oidc", "anyone", get=to_issuer),
    page(CALLBACK, "anyone", get=from_issuer),
    page("/sign-out", "anyone", post=sign_out),
    page("/sign-out/person", "admins", post=sign_another_out),
]
