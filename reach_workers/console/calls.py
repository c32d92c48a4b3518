"""Calls that a person makes from the console: who may make which, and the page that follows one."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.responses import Response

from reach_workers.admission import Admission
from reach_workers.calls import Call, Request, Result
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Tool
from reach_workers.client.requests import new_call
from reach_workers.console.cards import Card, card_of, cards_of
from reach_workers.console.files import own_files_in
from reach_workers.console.pages import PageRequest, page
from reach_workers.console.try_form import fields_of
from reach_workers.errors import Denied, Unavailable
from reach_workers.events import CallLog, Event
from reach_workers.file import Handle
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.signing import Signer
from reach_workers.ledger.encoding import Owner


class ActingAs(NamedTuple):
    """The agent and the user that a call from the console is made as."""

    agent: str
    user: str | None  # the person, or nobody: never someone else

    @property
    def key(self) -> str:
        return f"{'you' if self.user else 'nobody'}:{self.agent}"


class CallRights:
    """Which tools a person may call from the console, and as which agent.

    The call still passes admission. These rules only keep a person from borrowing more from an agent than the
    registry has given the person.
    """

    def __init__(self, admission: Admission, identity: Identity, admin: bool) -> None:
        self._admission = admission
        self._person, self._roles = identity.person or "", identity.roles
        self._admin = admin

    def choices(self, tool: Tool) -> Iterator[ActingAs]:
        # The built-in tools read an agent's other results.
        if tool.hidden or tool.name.startswith(BUILT_IN_PREFIX):
            return
        catalog = self._admission.catalog
        for user in (self._person, None):
            teams = {team for team in catalog.teams if self._may_borrow(team, tool, user)}
            for agent in [tool.agent] if tool.agent else catalog.agents if teams else ():
                if catalog.team_of_agent(agent) in teams and self._admission.permits(
                    tool, agent, user, self._roles if user else ()
                ):
                    yield ActingAs(agent, user)

    def may_call(self, tool: Tool) -> bool:
        return any(self.choices(tool))

    def _may_borrow(self, team: str, tool: Tool, user: str | None) -> bool:
        """Only an agent's own registry can lend it to a person."""
        admin = self._admin or self._admission.is_admin(self._person, team)
        if user:
            return admin or self._admission.holds_scope(self._person, self._roles, tool.scope, team)
        # With no user on the call, an admin could approve their own dangerous call, or an agent's for them.
        return admin and tool.level != "L3" and not tool.agent


class CallView(NamedTuple):
    """A person's own call, as a page shows it."""

    result: Result
    receipt: str  # a call's id is no secret, so only this shows that the person made the call
    cards: list[Card]
    secret: list[str]  # the arguments that were typed into password fields
    files: list[Handle]  # in the result
    log: CallLog | None = None  # for an admin of the tool's team
    log_is_due: bool = False  # the keeper has yet to store the call


async def rights_of(request: PageRequest) -> CallRights:
    return CallRights(await request.services.session.admission(), request.identity, request.admin)


def new_form_id() -> str:
    return secrets.token_hex(16)


def call_for(tool: Tool, acting_as: ActingAs, arguments: Any, form_id: str) -> Call:
    call = Request(
        tool_name=tool.name,
        arguments=arguments,
        agent_id=acting_as.agent,
        user_id=acting_as.user,
        # A form that is sent twice is one call.
        req_id=f"console-{form_id[:64]}",
        # `auto_approve` is trust in the agent's judgement, not in whoever uses its name.
        require_confirmation=tool.level != "L1",
    )
    return new_call(call)


async def make_call(request: PageRequest, call: Call, wait: float) -> Result:
    services, person = request.services, request.identity
    detail = {"req_id": call.req_id, "tool": call.tool_name, "agent": call.agent_id}
    team = (await services.session.admission()).catalog.team_of_agent(call.agent_id)
    event = Event(event="console_call", actor=person.person, detail=detail, team=team)
    await services.session.ledger.record(event)
    caller = Identity(agent=call.agent_id, user=call.user_id, roles=person.roles if call.user_id else ())
    return await services.calls.make(caller, call, wait=wait)


async def show_call(request: PageRequest) -> Response:
    call_id, _, signature = request.http.path_params["receipt"].rpartition(".")
    if not _signer(request).verifies(f"{call_id} {request.identity.person}", signature):
        raise HttpProblem(404, "NotFound", "You made no such call.")
    result = await request.services.session.wait(call_id, Owner(), 0, full=False)
    return await request.render_in_thread("call.html", call_view=await call_view(request, result))


async def call_view(request: PageRequest, result: Result) -> CallView:
    signature = _signer(request).signature(f"{result.call_id} {request.identity.person}")
    tool = (await request.services.session.admission()).find(result.tool_name)
    secret = [each.name for each in (fields_of(tool) if tool else None) or [] if each.secret]
    cards = await cards_of(request, result)
    if not result.approval_url and await request.services.session.ledger.decision(result.call_id):
        with suppress(Denied):
            cards.append(await card_of(request, result.call_id))
    files = await own_files_in(request, result.for_model())
    view = CallView(result, f"{result.call_id}.{signature}", cards, secret, files)
    if result.attempts and request.runs(tool.team if tool else ""):
        with suppress(Unavailable):  # a result is worth showing while the database is away
            log = await request.services.read_audit(request.identity, lambda it: it.call_log(result.call_id))
            return view._replace(log=log, log_is_due=not log or log.status == "pending")
    return view


def _signer(request: PageRequest) -> Signer:
    return Signer(request.services.secret_key, "receipt")


ROUTES = [page("/calls/{receipt}", get=show_call)]
