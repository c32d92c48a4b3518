"""What every page shares: the browser's session, who may see the page, its form check, and its frame.

Sessions live in signed cookies and in Redis, so any gateway process can serve any browser.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import Any, Literal, TypeVar, get_args
from urllib.parse import quote, urlencode, urlsplit

import jinja2
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from reach_workers.calls import ErrorType
from reach_workers.catalog.definitions import MAX_MESSAGE_CHARS, limits_text, rate_text
from reach_workers.console import charts
from reach_workers.console.formatting import markdown, moment, one_line, prose, visible
from reach_workers.errors import Denied, ReachError
from reach_workers.file import size_text
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.auth.single_sign_on import ATTEMPT_SECONDS, SignInAttempt
from reach_workers.gateway.http_io import (
    SMALL_BYTES,
    error_reply,
    read_body,
    read_form,
    read_headers,
    read_query,
)
from reach_workers.gateway.services import MAX_REASON_CHARS, services_of
from reach_workers.gateway.signing import Signer
from reach_workers.keeper.overview import duration, latency, share, throughput
from reach_workers.ledger.gateway_state import LONGEST_SECONDS
from reach_workers.store.causes import is_refusal

T = TypeVar("T")
Audience = Literal["admins", "team admins", "people", "key holders", "anyone"]

_NAVIGATION = (
    ("/", "Overview", "team admins"),
    ("/tools", "Tools", "people"),
    ("/approvals", "Approvals", "people"),
    ("/connections", "Connections", "people"),
    ("/audit", "Audit", "team admins"),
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

ISSUER_SESSION_SECONDS = 3600  # short, since nothing tells us when the issuer ends an account
_VISIT_SECONDS = 30 * 86_400  # a tab that is restored after a restart still has a form that counts


class StaleForm(Denied):
    """A form's token is not this browser's, or not this person's."""


class _SessionCookie(Struct, omit_defaults=True):
    until: float
    person: str
    mark: str  # must match the one in Redis, which signing out removes
    listed: bool  # whether the registry's `people` had them when they signed in
    key_id: str | None = None  # looked up at each request, so that the session dies with the key
    roles: tuple[str, ...] = ()
    operator: bool = False


class BrowserSession:
    """One browser's cookies: its session, a sign-in under way, and the random value behind form tokens."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._services = services_of(request)
        self._sessions = Signer(self._services.secret_key, "session")
        self._forms = Signer(self._services.secret_key, "form")
        self._attempts = Signer(self._services.secret_key, "sign-in attempt")
        self._secure = urlsplit(self._services.public_url).scheme == "https"
        # With this prefix, a browser lets no other host, not even a subdomain, set the cookie.
        prefix = "__Host-" if self._secure else ""
        self._session_cookie, self._visit_cookie = f"{prefix}reach_session", f"{prefix}reach_visit"
        self._attempt_cookie = f"{prefix}reach_attempt"
        self._session = request.cookies.get(self._session_cookie, "")
        self._visit = request.cookies.get(self._visit_cookie) or secrets.token_urlsafe(16)

    async def identity(self) -> Identity:
        """From a bearer credential if there is one, else from the session. Raises `Unauthenticated`."""
        if self._request.headers.get("authorization"):
            return await self._services.authenticate(read_headers(self._request.scope))
        if not (session := await self._live_session()):
            raise Unauthenticated("Sign in, or send a key in the header `Authorization: Bearer ...`.")
        if session.key_id:
            return await self._services.keys.by_id(session.key_id)
        return Identity(person=session.person, roles=session.roles, operator=session.operator)

    async def _live_session(self) -> _SessionCookie | None:
        session, sign_ins = self._sessions.read(self._session, _SessionCookie), self._services.sign_ins
        if not (
            session and session.until > time.time() and await sign_ins.holds(session.person, session.mark)
        ):
            return None
        if session.listed and not await self._is_listed(session.person):
            await sign_ins.end(session.person)
            return None
        return session

    async def _is_listed(self, person: str) -> bool:
        return person in (await self._services.session.admission()).catalog.team("").people

    @property
    def attempt(self) -> SignInAttempt | None:
        return self._attempts.read(self._request.cookies.get(self._attempt_cookie, ""), SignInAttempt)

    def keep_attempt(self, response: Response, attempt: SignInAttempt | None) -> None:
        value, seconds = (self._attempts.sign(attempt), ATTEMPT_SECONDS) if attempt else ("", 0)
        self._set(response, self._attempt_cookie, value, seconds)

    @property
    def form_token(self) -> str:
        """Its first half stands for the browser, and its second for the person. Both outlast a session."""
        session = self._sessions.read(self._session, _SessionCookie)
        person = session.person if session else ""
        return self._forms.signature(self._visit) + self._forms.signature(f"{self._visit} {person}")

    def sent(self, token: str) -> bool:
        """Whether a form came from one of our pages in this browser."""
        # SameSite alone would trust other ports and subdomains, and would not cover signing in.
        own_site = self._request.headers.get("sec-fetch-site", "same-origin") in ("same-origin", "none")
        return own_site and self._forms.verifies(self._visit, token[: len(token) // 2])

    def check_form(self, token: str, same_person: bool) -> None:
        if not self.sent(token):
            raise StaleForm("This form is out of date, or came from another site. Nothing was done.")
        if same_person and not secrets.compare_digest(token.encode(), self.form_token.encode()):
            raise StaleForm(
                "This form was opened by someone else, who has since signed out. Nothing was done."
            )

    def remember_visit(self, response: Response) -> None:
        if self._request.cookies.get(self._visit_cookie) != self._visit:
            self._set(response, self._visit_cookie, self._visit, _VISIT_SECONDS)

    async def sign_in(self, response: Response, who: Identity) -> None:
        assert who.person
        seconds = ISSUER_SESSION_SECONDS if who.client else LONGEST_SECONDS
        listed = not who.operator and await self._is_listed(who.person)
        mark = await self._services.sign_ins.begin(who.person)
        session = _SessionCookie(
            time.time() + seconds, who.person, mark, listed, who.key_id, who.roles, who.operator
        )
        self._set(response, self._session_cookie, self._sessions.sign(session), seconds)

    async def sign_out(self, response: Response) -> None:
        """In every browser, since nobody can tell a copy of a cookie from the original."""
        if session := await self._live_session():
            await self._services.sign_ins.end(session.person)
        self._set(response, self._session_cookie, "", 0)

    def _set(self, response: Response, name: str, value: str, seconds: int | None) -> None:
        # Lax, not Strict: an approval link is opened from a chat or an email.
        response.set_cookie(name, value, seconds, secure=self._secure, httponly=True, samesite="lax")


class PageRequest:
    """One request for a page. For a POST or a PUT, `form` has passed the CSRF check."""

    def __init__(self, http: Request) -> None:
        self.http = http
        self.services = services_of(http)
        self.browser = BrowserSession(http)
        self.identity = Identity()
        self.admin = False  # of the whole fleet
        self.teams: tuple[str, ...] = ()  # of which the person is an admin otherwise
        self.form: dict[str, str] = {}
        self._base = urlsplit(self.services.public_url).path  # where a proxy has mounted the gateway

    async def find_rights(self) -> None:
        self.admin = await self.services.is_admin(self.identity)
        self.teams = () if self.admin else await self.services.teams_run_by(self.identity)

    def runs(self, team: str) -> bool:
        """Whether the person is an admin for what this team owns."""
        return self.admin or team in self.teams

    def is_among(self, audience: str) -> bool:
        return {"admins": self.admin, "team admins": self.admin or bool(self.teams)}.get(audience, True)

    def query(self, kind: type[T]) -> T:
        return read_query(self.http.scope, kind)

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        frame = {
            "base": self._base,
            "here": self.http.scope["path"],
            "navigation": [(path, label) for path, label, who in _NAVIGATION if self.is_among(who)],
            "admin": self.is_among("team admins"),
            "fleet_admin": self.admin,
            "single_sign_on": self.services.single_sign_on is not None,
            "person": self.identity.person,
            "form_token": self.browser.form_token,
        }
        response = HTMLResponse(_templates().get_template(template).render(frame | values), status)
        self.browser.remember_visit(response)
        return response

    async def render_in_thread(self, template: str, status: int = 200, **values: Any) -> Response:
        """For a page that may be large: rendering it must not hold up calls."""
        return await asyncio.to_thread(self.render, template, status, **values)

    def redirect(self, path: str) -> Response:
        return RedirectResponse(self._base + path, 303)


View = Callable[[PageRequest], Awaitable[Response]]


def page(path: str, audience: Audience = "people", *, form_bytes: int = SMALL_BYTES, **views: View) -> Route:
    """The route of a page that only `audience` may see. `views` are by method: `get=...`, `post=...`."""

    async def endpoint(http: Request) -> Response:
        request = PageRequest(http)
        try:
            await _admit(request, audience, form_bytes)
            response = await views.get(http.method.lower(), views.get("get"))(request)  # type: ignore[misc]
        except ReachError as error:
            response = _explain(request, error, audience)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return Route(path, endpoint, methods=[method.upper() for method in views])


async def _admit(request: PageRequest, audience: Audience, form_bytes: int) -> None:
    posted = request.http.method not in ("GET", "HEAD")
    if posted:  # first, so that what was typed is at hand if the session has ended
        headers = read_headers(request.http.scope)
        if request.http.method == "PUT":  # the body is a file, which the view streams
            body = headers.get(b"reach-form", b"")
        else:
            body = await read_body(request.http.receive, headers, form_bytes)
        request.form = {name: typed.replace("\r\n", "\n") for name, typed in read_form(body).items()}
    if audience != "anyone":
        request.identity = await request.browser.identity()
    if audience == "key holders":
        with suppress(ReachError):  # it only decides which links the page offers
            await request.find_rights()
    elif audience != "anyone":
        await request.find_rights()
    if not request.is_among(audience):
        raise Denied("This page is for admins.")
    if posted:
        request.browser.check_form(request.form.get("form_token", ""), same_person=audience != "anyone")


def _explain(request: PageRequest, error: ReachError, audience: Audience) -> Response:
    status, result = error_reply(error)
    signed_out = isinstance(error, Unauthenticated)
    resendable = audience != "anyone" and request.browser.sent(request.form.get("form_token", ""))
    if resendable and (signed_out or status == HTTPStatus.SERVICE_UNAVAILABLE):
        return request.render("resend.html", status, form=request.form, signed_out=signed_out)
    if isinstance(error, StaleForm) and audience == "anyone":
        return request.render("sign_in.html", status, next=request.form.get("next", ""), problem=str(error))
    if not signed_out:
        return request.render("problem.html", status, title=HTTPStatus(status).phrase, error=result.error)
    path, query = quote(request.http.scope["path"]), request.http.url.query
    wanted = "/" if request.http.method in ("POST", "PUT") else f"{path}?{query}" if query else path
    if audience in ("admins", "team admins", "people"):
        return request.redirect(f"/sign-in?{urlencode({'next': wanted})}")
    # Programs ask for these too, and must not take a sign-in page for a success.
    response = request.render("sign_in.html", status, next=wanted, problem=None)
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
    helpers = (
        size_text,
        visible,
        one_line,
        markdown,
        moment,
        prose,
        duration,
        latency,
        throughput,
        rate_text,
    )
    environment.filters |= {each.__name__: each for each in helpers} | {"count": "{:,}".format}
    environment.globals |= {"share": share, "limits_text": limits_text, "charts": charts}
    environment.globals |= {"longest_reason": MAX_REASON_CHARS, "longest_message": MAX_MESSAGE_CHARS}
    environment.globals |= {"error_types": get_args(ErrorType), "is_refusal": is_refusal}
    return environment
