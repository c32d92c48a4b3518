"""The inbox of calls that await a person, and the page on which they decide one."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from starlette.responses import Response

from reach_workers.client.transport import PendingApproval
from reach_workers.console.cards import card_of
from reach_workers.console.chat import address_of, chats_of
from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import Denied
from reach_workers.gateway.api.admin import ApprovalsQuery
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import MAX_REASON_CHARS

_CHOSEN = "call:"
_ASKED_AGAIN = "The call was approved, and now waits for another reason. Read that, and decide again."
_TOO_LONG = f"Nothing was decided: a reason may have at most {MAX_REASON_CHARS:,} characters."


class ApprovalQuery(Struct):
    card: bool = False  # only the card, for the script that follows it


async def inbox(request: PageRequest, status: int = 200, **news: Any) -> Response:
    first = request.query(ApprovalsQuery).page
    waiting, next_page = await request.services.approvals.waiting(request.identity, first)
    alike = Counter(map(_request_of, waiting))
    values = {
        "waiting": [(each, alike[_request_of(each)] > 1) for each in waiting],
        "next_page": next_page,
        "typed": request.form,
        "problem": None,
        "done": None,
    }
    return await request.render_in_thread("inbox.html", status, **values | news)


async def reject_chosen(request: PageRequest) -> Response:
    """There is no approving several at once: each call's arguments must be read in full."""
    chosen = [name.removeprefix(_CHOSEN) for name in request.form if name.startswith(_CHOSEN)]
    reason, rejected = request.form.get("reason", ""), 0
    if not chosen or len(reason) > MAX_REASON_CHARS:
        return await inbox(request, 400, problem=_TOO_LONG if chosen else "Select the calls to reject first.")
    for call_id in chosen:
        with suppress(Denied, HttpProblem):
            await request.services.approvals.decide(request.identity, call_id, False, reason)
            rejected += 1
    late = f"{len(chosen) - rejected} of them no longer waited for you, and may have been approved."
    done = f"Rejected {rejected} call{'' if rejected == 1 else 's'}."
    return await inbox(request, typed={}, done=done, problem=late if rejected < len(chosen) else None)


async def show(request: PageRequest, status: int = 200, **news: Any) -> Response:
    card = await card_of(request, request.http.path_params["call_id"])
    values: dict[str, Any] = {"others": [], "more": False, "twins": [], "chat": None, "problem": None}
    if not request.query(ApprovalQuery).card:
        waiting, next_page = await request.services.approvals.waiting(request.identity)
        others = [each for each in waiting if each.call_id != card.call.call_id]
        own = card.pending and _request_of(card.pending)
        chats = (each for each in await chats_of(request) if each.call_id == card.call.trace_id)
        values |= {
            "others": sorted(others, key=lambda each: each.call_id < card.call.call_id),
            "more": next_page is not None,
            "twins": [each for each in others if _request_of(each) == own],
            "chat": next((address_of(each.agent, each.conversation) for each in chats), None),
        }
    return await request.render_in_thread(
        "approval.html", status, card=card, typed=request.form, **values | news
    )


async def decide(request: PageRequest) -> Response:
    """The address names the call, so a decision can only be about the card that held the form."""
    choice, reason = request.form.get("decision"), request.form.get("reason", "")
    if choice not in ("approve", "reject"):
        raise HttpProblem(400, "ValidationError", "Choose Approve or Reject.")
    if len(reason) > MAX_REASON_CHARS:
        return await show(request, 400, problem=_TOO_LONG)
    call_id, approved = request.http.path_params["call_id"], choice == "approve"
    # A guard may have put a new question since, which a second click or an old tab must not answer.
    awaiting = await request.services.session.ledger.parked(call_id) if approved else None
    if awaiting and request.form.get("asked_at") not in (None, str(awaiting.asked_at)):
        return await show(request, 409, problem=_ASKED_AGAIN)
    try:
        await request.services.approvals.decide(request.identity, call_id, approved, reason)
    except HttpProblem:
        first = await request.services.session.ledger.decision(call_id)
        if not first or (first.person, first.approved) != (request.identity.person, approved):
            return await show(request, 409, problem="Your decision came too late, and did not count.")
    return await show(request)


def _request_of(call: PendingApproval) -> bytes:
    return msgspec.json.encode([call.tool_name, call.agent_id, call.user_id, call.arguments], order="sorted")


ROUTES = [
    page("/approvals", get=inbox, post=reject_chosen),
    page("/approvals/{call_id}", get=show, post=decide),
]
