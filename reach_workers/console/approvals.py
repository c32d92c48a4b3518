"""The page at `approval_url`, and the list of what waits."""

from starlette.responses import Response

from reach_workers.console.layout import Visit, page
from reach_workers.gateway.api.approvals import ApprovalsQuery
from reach_workers.gateway.approvals import MAX_REASON_CHARS
from reach_workers.gateway.problems import Problem


async def inbox(visit: Visit) -> Response:
    first = visit.query(ApprovalsQuery).page
    waiting, next_page = await visit.services.approvals.waiting(visit.identity, first)
    return visit.render("inbox.html", waiting=waiting, next_page=next_page)


async def show(visit: Visit) -> Response:
    call = await visit.services.approvals.get(visit.identity, visit.request.path_params["call_id"])
    return await visit.render_aside("approval.html", call=call, longest_reason=MAX_REASON_CHARS)


async def decide(visit: Visit) -> Response:
    decision, reason = visit.form.get("decision"), visit.form.get("reason", "")
    if decision not in ("approve", "reject") or len(reason) > MAX_REASON_CHARS:
        message = f"Choose Approve or Reject, with a reason of at most {MAX_REASON_CHARS:,} characters."
        raise Problem(400, "ValidationError", message)
    call_id, approved = visit.request.path_params["call_id"], decision == "approve"
    result = await visit.services.approvals.decide(visit.identity, call_id, approved, reason)
    return visit.render("decided.html", result=result, approved=approved)


ROUTES = [page("/approvals", get=inbox), page("/approvals/{call_id}", get=show, post=decide)]
