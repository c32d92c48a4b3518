"""Calls that a person makes from the console, and the approval pages on which they decide others' calls."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.responses import Response

from reach_workers.admission import Admission
from reach_workers.calls import Call, Request, Result
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Tool
from reach_workers.client.requests import new_call
from reach_workers.client.transport import PendingApproval
from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import Denied
from reach_workers.events import Event
from reach_workers.gateway.api.admin import ApprovalsQuery
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import MAX_REASON_CHARS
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
        if not (self._admin or self._admission.holds_scope(self._person, self._roles, tool.scope)):
            return
        for user in self._users(tool):
            for agent in [tool.agent] if tool.agent else self._admission.catalog.agents:
                if self._admission.permits(tool, agent, user, self._roles if user else ()):
                    yield ActingAs(agent, user)

    def may_call(self, tool: Tool) -> bool:
        return any(self.choices(tool))

    def _users(self, tool: Tool) -> list[str | None]:
        # With no user on the call, an admin could approve their own dangerous call, or an agent's for them.
        alone = self._admin and tool.level != "L3" and not tool.agent
        return [self._person, None] if alone else [self._person]


class CallView(NamedTuple):
    """A person's own call, as a page shows it."""

    result: Result
    receipt: str  # a call's id is no secret, so only this shows that the person made the call
    card: PendingApproval | None  # what it waits for, if this person may decide that


async def rights_of(request: PageRequest) -> CallRights:
    return CallRights(await request.services.session.admission(), request.identity, request.admin)


def new_form_id() -> str:
    return secrets.token_hex(16)


def call_for(request: PageRequest, tool: Tool, acting_as: ActingAs, arguments: Any) -> Call:
    call = Request(
        tool_name=tool.name,
        arguments=arguments,
        agent_id=acting_as.agent,
        user_id=acting_as.user,
        # A form that is sent twice is one call.
        req_id=f"console-{(request.form.get('form_id') or new_form_id())[:64]}",
        # `auto_approve` is trust in the agent's judgement, not in whoever uses its name.
        require_confirmation=tool.level != "L1",
    )
    return new_call(call)


async def make_call(request: PageRequest, call: Call, wait: float) -> CallView:
    services, person = request.services, request.identity
    detail = {"req_id": call.req_id, "tool": call.tool_name, "agent": call.agent_id}
    await services.session.ledger.record(Event(event="console_call", actor=person.person, detail=detail))
    caller = Identity(agent=call.agent_id, user=call.user_id, roles=person.roles if call.user_id else ())
    return await _call_view(request, await services.calls.make(caller, call, wait=wait))


async def show_call(request: PageRequest) -> Response:
    call_id, _, signature = request.http.path_params["receipt"].rpartition(".")
    if not _signer(request).verifies(f"{call_id} {request.identity.person}", signature):
        raise HttpProblem(404, "NotFound", "You made no such call.")
    result = await request.services.session.wait(call_id, Owner(), 0, full=False)
    return await request.render_in_thread("call.html", call_view=await _call_view(request, result))


async def _call_view(request: PageRequest, result: Result) -> CallView:
    card = None
    if result.approval_url:
        with suppress(Denied, HttpProblem):  # it is for someone else, or was decided just now
            card = await request.services.approvals.get(
                request.identity, result.approval_url.rpartition("/")[2]
            )
    signature = _signer(request).signature(f"{result.call_id} {request.identity.person}")
    return CallView(result, f"{result.call_id}.{signature}", card)


def _signer(request: PageRequest) -> Signer:
    return Signer(request.services.secret_key, "receipt")


async def inbox(request: PageRequest) -> Response:
    first = request.query(ApprovalsQuery).page
    waiting, next_page = await request.services.approvals.waiting(request.identity, first)
    return request.render("inbox.html", waiting=waiting, next_page=next_page)


async def show_approval(request: PageRequest) -> Response:
    call = await request.services.approvals.get(request.identity, request.http.path_params["call_id"])
    return await request.render_in_thread("approval.html", call=call, longest_reason=MAX_REASON_CHARS)


async def decide(request: PageRequest) -> Response:
    decision, reason = request.form.get("decision"), request.form.get("reason", "")
    if decision not in ("approve", "reject") or len(reason) > MAX_REASON_CHARS:
        message = f"Choose Approve or Reject, with a reason of at most {MAX_REASON_CHARS:,} characters."
        raise HttpProblem(400, "ValidationError", message)
    call_id, approved = request.http.path_params["call_id"], decision == "approve"
    result = await request.services.approvals.decide(request.identity, call_id, approved, reason)
    return request.render("decided.html", result=result, approved=approved)


ROUTES = [
    page("/calls/{receipt}", get=show_call),
    page("/approvals", get=inbox),
    page("/approvals/{call_id}", get=show_approval, post=decide),
]
