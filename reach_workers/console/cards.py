"""A card: one call that needs approval, from the question, through the decision, to how the call ended.

Redis has a call while it waits, its result for minutes and its decision for days. The audit has the rest.
"""

import asyncio
from contextlib import suppress
from copy import deepcopy
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from reach_workers.admission import Admission
from reach_workers.admission.policy import approver_of
from reach_workers.calls import Call, CallError, Result
from reach_workers.client.transport import PendingApproval
from reach_workers.console.pages import PageRequest
from reach_workers.errors import Denied, Unavailable
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import may_decide, not_waiting
from reach_workers.ledger import AwaitingCall
from reach_workers.ledger.operations import Decision
from reach_workers.store import Filters

AuditEvents = dict[str, dict[str, Any]]  # one call's, by their kind

_MOST_CARDS = 100  # of one run: the latest


class Card(Struct, kw_only=True):
    call: Call  # once it no longer waits, its arguments are masked
    asked_at: int
    pending: PendingApproval | None = None
    warnings: list[str] = []  # why it might not run if it were approved now
    decision: Decision | None = None
    result: Result | None = None  # without data, which is for the agent

    @property
    def settled(self) -> bool:
        return not self.pending and (not self.result or self.result.done)


async def card_of(request: PageRequest, call_id: str) -> Card:
    """Raises `Denied` unless the person may, or might have, decided the call; or `HttpProblem`."""
    services = request.services
    ledger, admission = services.session.ledger, await services.session.admission()
    if awaiting := await services.approvals.awaiting(request.identity, call_id):
        return await _open_card(request, awaiting, admission)
    decision, [result] = await ledger.decision(call_id), await ledger.look([call_id])
    events: AuditEvents = {}
    if not (decision and result):
        try:
            events = await _audited(request, call_id)
        except Unavailable:
            if not (decision or result):
                raise
    if decision:
        card = Card(call=decision.call, asked_at=decision.asked_at, decision=decision)
    elif "approval_requested" in events:
        card = _audited_card(events, admission)
    else:
        raise not_waiting(call_id, result)
    person = await services.approvals.person(request.identity)
    if not may_decide(admission, card.call, person, request.identity):
        raise Denied("This call was not yours to decide.")
    card.result = replace(result, data=None, summary=None) if result else _audited_result(events)
    return card


async def cards_of(request: PageRequest, result: Result) -> list[Card]:
    """The cards of a call or an agent's run, oldest first, without those that are for someone else."""
    ids = await request.services.session.ledger.approvals_of(result.call_id)
    awaited = result.approval_url.rpartition("/")[2] if result.approval_url and not result.connect else None
    cards = []
    for call_id in dict.fromkeys(filter(None, [*ids[-_MOST_CARDS:], awaited])):
        with suppress(Denied, HttpProblem):
            cards.append(await card_of(request, call_id))
    return cards


async def _open_card(request: PageRequest, awaiting: AwaitingCall, admission: Admission) -> Card:
    call, pending = awaiting.call, await request.services.approvals.describe(awaiting, admission)
    if pending.outdated:
        warnings = [
            "This tool has changed since the call was made, so it cannot run. The agent has to ask again."
        ]
    elif isinstance(refusal := admission.admit(deepcopy(call)), CallError):
        warnings = [f"The policy now refuses this call, so it would not run. {refusal.message}"]
    else:
        tools = (await request.services.session.ledger.status(call.tool_name)).tools
        stoppages = [note for each in tools if each.name == call.tool_name for note in each.stoppages()]
        warnings = [
            f"The tool is not running calls ({note}), so this one may never run." for note in stoppages
        ]
    warnings += pending.file_problems
    return Card(call=call, asked_at=awaiting.asked_at, pending=pending, warnings=warnings)


async def _audited(request: PageRequest, call_id: str) -> AuditEvents:
    rows = await asyncio.to_thread(lambda: request.services.store().search(Filters(call_id=call_id)))
    return {row["event"]: row for row in reversed(rows)}


def _audited_card(events: AuditEvents, admission: Admission) -> Card:
    asked = events["approval_requested"]
    call = Call(
        **{name: asked[name] for name in ("call_id", "tool_name", "arguments", "agent_id", "user_id")}
    )
    tool = admission.find(call.tool_name)
    call.trace_id, call.approval = asked["trace_id"], approver_of(tool) if tool else "admin"
    call.team, call.reasons = asked["team"] or "", tuple((asked["detail"] or {}).get("reasons", ()))
    card = Card(call=call, asked_at=asked["at"])
    if row := events.get("approved") or events.get("rejected"):
        card.decision = Decision(
            call=call,
            asked_at=asked["at"],
            person=row["actor"],
            approved=row["event"] == "approved",
            reason=(row["detail"] or {}).get("reason"),
            at=row["at"],
        )
    return card


def _audited_result(events: AuditEvents) -> Result | None:
    if not (row := events.get("finished")):
        return None
    error = CallError(row["error_type"], row["error_message"], False) if row["error_type"] else None
    return Result(call_id=row["call_id"], status=row["status"], error=error, executed=row["executed"])
