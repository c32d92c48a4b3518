"""The routes for people and operators: approvals, the audit, and the two health probes."""

import asyncio
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from reach_workers.calls import Result
from reach_workers.client.transport import ApprovalList, PendingApproval
from reach_workers.errors import Unavailable
from reach_workers.events import CallLog
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.gateway.services import MAX_REASON_CHARS
from reach_workers.store import Filters
from reach_workers.store.audit import MAX_PAGE

Reason = Annotated[
    str, Meta(max_length=MAX_REASON_CHARS, description="For the audit. A model reads a rejection's.")
]

_UNDECIDABLE = (403, 409)

_LONGEST_TRACE = 10_000


class ApprovalsQuery(Struct, forbid_unknown_fields=True):
    page: Annotated[int, Meta(ge=0, le=1 << 31, description="The `next_page` of the last answer.")] = 0


class DecisionBody(Struct, forbid_unknown_fields=True):
    reason: Reason | None = None


async def list_approvals(request: ApiRequest) -> ApprovalList:
    """List the calls that you may decide

    For people only. The oldest comes first.
    """
    return ApprovalList(*await request.services.approvals.waiting(request.identity, request.query.page))


async def get_approval(request: ApiRequest) -> PendingApproval:
    """See one call that you may decide"""
    return await request.services.approvals.get(request.identity, request.path["call_id"])


async def approve(request: ApiRequest) -> Result:
    """Approve a call

    The envelope is the call's, without data: `pending`, or `Conflict` if the tool's definition has changed.
    """
    return await _decide(request, True)


async def reject(request: ApiRequest) -> Result:
    """Reject a call

    The envelope is the call's, with the error `Rejected`.
    """
    return await _decide(request, False)


async def _decide(request: ApiRequest, approved: bool) -> Result:
    call_id = request.path["call_id"]
    return await request.services.approvals.decide(request.identity, call_id, approved, request.body.reason)


class AuditQuery(Struct, forbid_unknown_fields=True):
    call_id: str | None = None
    trace_id: str | None = None
    tool_name: str | None = None
    agent_id: str | None = None
    user_id: str | None = None
    event: Annotated[str, Meta(description="Such as `finished` or `approved`.")] | None = None
    team: Annotated[str, Meta(description="As the owner of the tool, or as its caller.")] | None = None
    status: str | None = None
    error_type: str | None = None
    since: Annotated[datetime, Meta(description="RFC 3339; UTC unless it names a zone.")] | None = None
    until: datetime | None = None
    before: Annotated[int, Meta(ge=0, description="The `next_before` of the last answer.")] | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 50


class AuditPage(Struct):
    events: list[dict[str, Any]]
    next_before: int | None


class TraceEvents(Struct):
    trace_id: str
    events: list[dict[str, Any]]
    has_more: Annotated[bool, Meta(description="Beyond 10,000 events, page through `/v1/audit`.")]


async def search_audit(request: ApiRequest) -> AuditPage:
    """Search the audit

    For admins only. The newest event comes first, and all filters must match.
    """
    wanted = msgspec.structs.asdict(request.query)
    before, limit = wanted.pop("before"), wanted.pop("limit")
    events = await request.services.read_audit(
        request.identity, lambda store: store.search(Filters(**wanted), before, limit)
    )
    return AuditPage(events, events[-1]["seq"] if len(events) == limit else None)


async def get_trace(request: ApiRequest) -> TraceEvents:
    """Read one trace

    For admins only. The oldest event comes first.
    """
    trace_id = request.path["trace_id"]
    events = await request.services.read_audit(
        request.identity,
        lambda store: list(islice(store.export(Filters(trace_id=trace_id)), _LONGEST_TRACE + 1)),
    )
    if not events:
        raise HttpProblem(404, "NotFound", "The audit has no trace with this id.")
    return TraceEvents(trace_id, events[:_LONGEST_TRACE], len(events) > _LONGEST_TRACE)


async def get_log(request: ApiRequest) -> CallLog:
    """Read what a call printed, and its traceback

    For the fleet's admins, and those of the team that owns the tool.
    """
    call_id = request.path["call_id"]
    if log := await request.services.read_audit(request.identity, lambda store: store.call_log(call_id)):
        return log
    raise HttpProblem(404, "NotFound", "The audit has no such call. A call shows up a moment after it ends.")


class ProbeReply(Struct):
    status: Literal["ok"]


async def alive(request: ApiRequest) -> ProbeReply:
    """Check that the process answers"""
    return ProbeReply("ok")


async def ready(request: ApiRequest) -> ProbeReply:
    """Check that calls can be taken

    That takes Redis, a published catalog and the list of keys, but not the database.
    """
    if not request.services.keys.loaded:
        raise HttpProblem(503, "Unavailable", "The gateway has not been able to read its keys.")
    try:
        # Shielded: a probe that gives up must not break the connection that calls use.
        await asyncio.wait_for(asyncio.shield(request.services.session.admission()), 2)
    except (Unavailable, TimeoutError):
        raise HttpProblem(
            503, "Unavailable", "Redis is away, or no worker has published a catalog."
        ) from None
    return ProbeReply("ok")


ROUTES = [
    ApiRoute("GET", "/v1/approvals", list_approvals, ApprovalList, ApprovalsQuery, errors=(403,)),
    ApiRoute("GET", "/v1/approvals/{call_id}", get_approval, PendingApproval, errors=_UNDECIDABLE),
    ApiRoute(
        "POST", "/v1/approvals/{call_id}/approve", approve, Result, body=DecisionBody, errors=_UNDECIDABLE
    ),
    ApiRoute(
        "POST", "/v1/approvals/{call_id}/reject", reject, Result, body=DecisionBody, errors=_UNDECIDABLE
    ),
    ApiRoute("GET", "/v1/audit", search_audit, AuditPage, AuditQuery, errors=(403,)),
    ApiRoute("GET", "/v1/traces/{trace_id:path}", get_trace, TraceEvents, errors=(403,)),
    ApiRoute("GET", "/v1/logs/{call_id}", get_log, CallLog, errors=(403,)),
    ApiRoute("GET", "/healthz", alive, ProbeReply, needs_key=False),
    ApiRoute("GET", "/readyz", ready, ProbeReply, errors=(503,), needs_key=False),
]
