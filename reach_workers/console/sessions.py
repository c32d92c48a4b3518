"""Who a browser is, and whether a form is ours. State is in signed cookies and Redis, for any replica."""

import secrets
import time
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from reach_workers.errors import Denied
from reach_workers.gateway.auth import Identity, Unauthenticated
from reach_workers.gateway.auth.single_sign_on import ATTEMPT_SECONDS, SignInAttempt
from reach_workers.gateway.bodies import read_headers
from reach_workers.gateway.services import services_of
from reach_workers.gateway.signing import Signer
from reach_workers.ledger.gateway_state import LONGEST_SECONDS

ISSUER_SESSION_SECONDS = 3600  # short, since nothing tells us when the issuer ends an account


class _Ticket(Struct, omit_defaults=True):
    until: float
    person: str
    mark: str  # see `SignIns`
    listed: bool  # under the registry's `people`, at the sign-in
    key_id: str | None = None  # looked up at each request, so that the session dies with the key
    roles: tuple[str, ...] = ()
    operator: bool = False


class Browser:
    """The cookies of one request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._services = services_of(request)
        self._tickets = Signer(self._services.secret_key, "session")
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
        authenticator = self._services.authenticator
        if self._request.headers.get("authorization"):
            return await authenticator.from_headers(read_headers(self._request.scope))
        if not (ticket := await self._live_ticket()):
            raise Unauthenticated("Sign in, or send a key in the header `Authorization: Bearer ...`.")
        if ticket.key_id:
            return await authenticator.keys.by_id(ticket.key_id)
        return Identity(person=ticket.person, roles=ticket.roles, operator=ticket.operator)

    async def _live_ticket(self) -> _Ticket | None:
        ticket, sign_ins = self._tickets.read(self._session, _Ticket), self._services.sign_ins
        if not (ticket and ticket.until > time.time() and await sign_ins.holds(ticket.person, ticket.mark)):
            return None
        if ticket.listed and not await self._is_listed(ticket.person):
            await sign_ins.end(ticket.person)
            return None
        return ticket

    async def _is_listed(self, person: str) -> bool:
        return person in (await self._services.session.admission()).catalog.people

    @property
    def attempt(self) -> SignInAttempt | None:
        return self._attempts.read(self._request.cookies.get(self._attempt_cookie, ""), SignInAttempt)

    def keep_attempt(self, response: Response, attempt: SignInAttempt | None) -> None:
        value, seconds = (self._attempts.sign(attempt), ATTEMPT_SECONDS) if attempt else ("", 0)
        self._set(response, self._attempt_cookie, value, seconds)

    @property
    def form_token(self) -> str:
        return self._forms.signature(f"{self._visit} {self._session}")

    def check_form(self, token: str) -> None:
        # SameSite alone would trust other ports and subdomains, and would not cover signing in.
        foreign = self._request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none")
        if foreign or not self._forms.vouches(f"{self._visit} {self._session}", token):
            raise Denied("This form is out of date, or came from another site. Go back and reload the page.")

    def remember_visit(self, response: Response) -> None:
        if self._request.cookies.get(self._visit_cookie) != self._visit:
            self._set(response, self._visit_cookie, self._visit, None)

    async def sign_in(self, response: Response, who: Identity) -> None:
        assert who.person
        seconds = ISSUER_SESSION_SECONDS if who.client else LONGEST_SECONDS
        listed = not who.operator and await self._is_listed(who.person)
        mark = await self._services.sign_ins.begin(who.person)
        ticket = _Ticket(time.time() + seconds, who.person, mark, listed, who.key_id, who.roles, who.operator)
        self._set(response, self._session_cookie, self._tickets.sign(ticket), seconds)

    async def sign_out(self, response: Response) -> None:
        """In every browser, since nobody can tell a copy of a cookie from the original."""
        if ticket := await self._live_ticket():
            await self._services.sign_ins.end(ticket.person)
        self._set(response, self._session_cookie, "", 0)

    def _set(self, response: Response, name: str, value: str, seconds: int | None) -> None:
        # Lax, not Strict: an approval link is opened from a chat or an email.
        response.set_cookie(name, value, seconds, secure=self._secure, httponly=True, samesite="lax")
