"""What every page shares: who may see it, the check of its form, its headers and its frame."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any, Literal, TypeVar, get_args
from urllib.parse import quote, urlencode, urlsplit

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from reach_workers.calls import ErrorType
from reach_workers.console import charts, text
from reach_workers.console.sessions import Browser
from reach_workers.errors import Denied, ReachError
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.bodies import SMALL_BYTES, read_body, read_form, read_headers, read_query
from reach_workers.gateway.problems import answer_to
from reach_workers.gateway.services import services_of
from reach_workers.keeper.overview import duration, pace, share
from reach_workers.registry.rates import limits_text, rate_text
from reach_workers.store.activity import REFUSALS

T = TypeVar("T")
Audience = Literal["admins", "people", "key holders", "anyone"]

_NAVIGATION = (
    ("/", "Overview", "admins"),
    ("/tools", "Tools", "people"),
    ("/approvals", "Approvals", "people"),
    ("/audit", "Audit", "admins"),
    ("/chat", "Chat", "people"),
    ("/docs", "API", "people"),
)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Visit:
    """One request for a page. For a POST, `form` has passed the CSRF check."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.services = services_of(request)
        self.browser = Browser(request)
        self.identity = Identity()
        self.admin = False
        self.form: dict[str, str] = {}
        self._base = urlsplit(self.services.public_url).path  # where a proxy has mounted the gateway

    def query(self, kind: type[T]) -> T:
        return read_query(self.request.scope, kind)

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        frame = {
            "base": self._base,
            "here": self.request.scope["path"],
            "navigation": [
                (path, label) for path, label, who in _NAVIGATION if self.admin or who != "admins"
            ],
            "admin": self.admin,
            "single_sign_on": self.services.single_sign_on is not None,
            "person": self.identity.person,
            "form_token": self.browser.form_token,
        }
        response = HTMLResponse(_templates().get_template(template).render(frame | values), status)
        self.browser.remember_visit(response)
        return response

    async def render_aside(self, template: str, status: int = 200, **values: Any) -> Response:
        """For a page that may be large: marking it up must not hold up calls."""
        return await asyncio.to_thread(self.render, template, status, **values)

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self._base + path, 303)


View = Callable[[Visit], Awaitable[Response]]


def page(path: str, audience: Audience = "people", **views: View) -> Route:
    """`views` are by method: `get=...`, `post=...`."""

    async def endpoint(request: Request) -> Response:
        visit = Visit(request)
        try:
            await _admit(visit, audience)
            response = await views.get(request.method.lower(), views.get("get"))(visit)  # type: ignore[misc]
        except ReachError as error:
            response = _explain(visit, error, audience)
        response.headers.update(_HEADERS)
        return response

    return Route(path, endpoint, methods=[method.upper() for method in views])


async def _admit(visit: Visit, audience: Audience) -> None:
    if audience != "anyone":
        visit.identity = await visit.browser.identity()
    if audience == "key holders":
        with suppress(ReachError):  # it only decides which links the page offers
            visit.admin = await visit.services.is_admin(visit.identity)
    elif audience != "anyone":
        visit.admin = await visit.services.is_admin(visit.identity)
    if audience == "admins" and not visit.admin:
        raise Denied("This page is for admins.")
    if visit.request.method not in ("GET", "HEAD"):
        body = await read_body(visit.request.receive, read_headers(visit.request.scope), SMALL_BYTES)
        visit.form = {name: typed.replace("\r\n", "\n") for name, typed in read_form(body).items()}
        visit.browser.check_form(visit.form.get("form_token", ""))


def _explain(visit: Visit, error: ReachError, audience: Audience) -> Response:
    status, result = answer_to(error)
    if not isinstance(error, Unauthenticated):
        return visit.render("problem.html", status, title=HTTPStatus(status).phrase, error=result.error)
    path, query = quote(visit.request.scope["path"]), visit.request.url.query
    wanted = f"{path}?{query}" if query else path
    if audience in ("admins", "people"):
        return visit.redirect(f"/sign-in?{urlencode({'next': wanted})}")
    # Programs ask for these too, and must not take a sign-in page for a success.
    response = visit.render("sign_in.html", status, next=wanted, problem=None)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    helpers = (text.visible, text.one_line, text.moment, text.prose, duration, pace, rate_text)
    environment.filters |= {each.__name__: each for each in helpers} | {"count": "{:,}".format}
    environment.globals |= {"share": share, "limits_text": limits_text, "charts": charts}
    environment.globals |= {"error_types": get_args(ErrorType), "refusals": REFUSALS}
    return environment
