"""The routes for people who decide."""

from typing import Annotated

from msgspec import Meta, Struct

from reach_workers.calls import Result
from reach_workers.client.transport import ApprovalList, PendingApproval
from reach_workers.gateway.api.operation import Asked, Operation
from reach_workers.gateway.approvals import MAX_REASON_CHARS

Reason = Annotated[
    str, Meta(max_length=MAX_REASON_CHARS, description="For the audit. A model reads a rejection's.")
]


class ApprovalsQuery(Struct, forbid_unknown_fields=True):
    page: Annotated[int, Meta(ge=0, le=1 << 31, description="The `next_page` of the last answer.")] = 0


class Decision(Struct, forbid_unknown_fields=True):
    reason: Reason | None = None


async def list_approvals(asked: Asked) -> ApprovalList:
    """List the calls that you may decide

    For people only. The oldest comes first.
    """
    return ApprovalList(*await asked.services.approvals.waiting(asked.identity, asked.query.page))


async def get_approval(asked: Asked) -> PendingApproval:
    """See one call that you may decide"""
    return await asked.services.approvals.get(asked.identity, asked.request.path_params["call_id"])


async def approve(asked: Asked) -> Result:
    """Approve a call

    The envelope is the call's, without data: `pending`, or `Conflict` if the tool's definition has changed.
    """
    return await _decide(asked, True)


async def reject(asked: Asked) -> Result:
    """Reject a call

    The envelope is the call's, with the error `Rejected`.
    """
    return await _decide(asked, False)


async def _decide(asked: Asked, approved: bool) -> Result:
    call_id = asked.request.path_params["call_id"]
    return await asked.services.approvals.decide(asked.identity, call_id, approved, asked.body.reason)


_ERRORS = (403, 409)
OPERATIONS = [
    Operation("GET", "/v1/approvals", list_approvals, ApprovalList, ApprovalsQuery, errors=(403,)),
    Operation("GET", "/v1/approvals/{call_id}", get_approval, PendingApproval, errors=_ERRORS),
    Operation("POST", "/v1/approvals/{call_id}/approve", approve, Result, body=Decision, errors=_ERRORS),
    Operation("POST", "/v1/approvals/{call_id}/reject", reject, Result, body=Decision, errors=_ERRORS),
]
