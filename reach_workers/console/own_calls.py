"""Calls that a person makes from the console, and the page that follows one to its end."""

import secrets
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.responses import Response

from reach_workers.calls import Call, Request, Result
from reach_workers.catalog.definitions import Tool
from reach_workers.client.requests import new_call
from reach_workers.client.transport import PendingApproval
from reach_workers.console.layout import Visit, page
from reach_workers.console.rights import Guise, Rights
from reach_workers.errors import Denied
from reach_workers.events import Event
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.problems import Problem
from reach_workers.gateway.signing import Signer
from reach_workers.ledger.encoding import Owner


class Standing(NamedTuple):
    result: Result
    receipt: str  # a call's id is no secret, so only this shows that the person made the call
    card: PendingApproval | None  # what it waits for, if this person may decide that


async def rights_of(visit: Visit) -> Rights:
    return Rights(await visit.services.session.admission(), visit.identity, visit.admin)


def new_form_id() -> str:
    return secrets.token_hex(16)


def call_for(visit: Visit, tool: Tool, guise: Guise, arguments: Any) -> Call:
    request = Request(
        tool_name=tool.name,
        arguments=arguments,
        agent_id=guise.agent,
        user_id=guise.user,
        # A form that is sent twice is one call.
        req_id=f"console-{(visit.form.get('form_id') or new_form_id())[:64]}",
        # `auto_approve` is trust in the agent's judgement, not in whoever uses its name.
        require_confirmation=tool.level != "L1",
    )
    return new_call(request)


async def make(visit: Visit, call: Call, wait: float) -> Standing:
    services, person = visit.services, visit.identity
    detail = {"req_id": call.req_id, "tool": call.tool_name, "agent": call.agent_id}
    await services.session.ledger.record(Event(event="console_call", actor=person.person, detail=detail))
    caller = Identity(agent=call.agent_id, user=call.user_id, roles=person.roles if call.user_id else ())
    return await _standing(visit, await services.calls.make(caller, call, wait=wait))


async def show(visit: Visit) -> Response:
    call_id, _, signature = visit.request.path_params["receipt"].rpartition(".")
    if not _signer(visit).vouches(f"{call_id} {visit.identity.person}", signature):
        raise Problem(404, "NotFound", "You made no such call.")
    result = await visit.services.session.wait(call_id, Owner(), 0, full=False)
    return await visit.render_aside("call.html", standing=await _standing(visit, result))


async def _standing(visit: Visit, result: Result) -> Standing:
    card = None
    if result.approval_url:
        with suppress(Denied, Problem):  # it is for someone else, or was decided just now
            card = await visit.services.approvals.get(visit.identity, result.approval_url.rpartition("/")[2])
    signature = _signer(visit).signature(f"{result.call_id} {visit.identity.person}")
    return Standing(result, f"{result.call_id}.{signature}", card)


def _signer(visit: Visit) -> Signer:
    return Signer(visit.services.secret_key, "receipt")


ROUTES = [page("/calls/{receipt}", get=show)]
