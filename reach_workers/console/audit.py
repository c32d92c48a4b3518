"""Audit search, and one trace as a waterfall."""

from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Annotated, Any
from urllib.parse import urlencode

from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.console.layout import Visit, page
from reach_workers.console.waterfall import Waterfall
from reach_workers.gateway.problems import Problem
from reach_workers.store import AuditStore, Filters
from reach_workers.store.browsing import Found, browse

PAGE = 50
LONGEST_TRACE = 400


class Search(Struct):
    id: str = ""  # of a trace or a call
    tool: str = ""
    agent: str = ""
    user: str = ""
    outcome: str = ""  # a status or an error's type
    event: str = ""
    since: str = ""
    until: str = ""
    before: Annotated[int, Meta(ge=0)] | None = None

    def filters(self) -> Filters:
        is_status = self.outcome in ("success", "error")
        return Filters(
            trace_id=self.id.strip() or None,
            tool_name=self.tool.strip() or None,
            agent_id=self.agent.strip() or None,
            user_id=self.user.strip() or None,
            event=self.event.strip() or None,
            status=self.outcome if is_status else "error" if self.outcome else None,
            error_type=None if is_status else self.outcome or None,
            since=_moment(self.since),
            until=_moment(self.until),
        )


async def search(visit: Visit) -> Response:
    wanted = visit.query(Search)
    filters = wanted.filters()
    found = await visit.services.read_audit(
        visit.identity, lambda store: _find(store, filters, wanted.before)
    )
    return await visit.render_aside("audit.html", wanted=wanted, found=found, older=_older(visit, found))


async def trace(visit: Visit) -> Response:
    wanted = visit.request.query_params.get("id", "").strip()
    events = await visit.services.read_audit(visit.identity, lambda store: _trace(store, wanted))
    if not events:
        message = "The audit has no trace with this id. A call shows up a moment after it ends."
        raise Problem(404, "NotFound", message)
    cut = len(events) > LONGEST_TRACE
    return await visit.render_aside("trace.html", trace=Waterfall(events[:LONGEST_TRACE]), cut=cut)


def _find(store: AuditStore, filters: Filters, before: int | None) -> Found:
    if not filters.trace_id:
        return browse(store, filters, before, PAGE)
    as_call = replace(filters, trace_id=None, call_id=filters.trace_id)
    events = store.search(filters, before, PAGE) or store.search(as_call, before, PAGE)
    return Found(events, events[-1]["seq"] if len(events) == PAGE else None)


def _older(visit: Visit, found: Found) -> str | None:
    """The query string that goes on from here."""
    query = {name: value for name, value in visit.request.query_params.items() if value}
    if found.until:
        query.pop("before", None)
        return urlencode(query | {"until": found.until.replace(tzinfo=None).isoformat("T", "milliseconds")})
    return urlencode(query | {"before": found.before}) if found.before else None


def _trace(store: AuditStore, wanted: str) -> list[dict[str, Any]]:
    """By its own id, or by that of any of its calls."""
    of_call = store.search(Filters(call_id=wanted), limit=1)
    trace_id = (of_call[0]["trace_id"] if of_call else None) or wanted
    return list(islice(store.export(Filters(trace_id=trace_id)), LONGEST_TRACE + 1))


def _moment(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise Problem(400, "ValidationError", "A time must look like 2026-03-01T09:30.") from None


ROUTES = [page("/audit", "admins", get=search), page("/trace", "admins", get=trace)]
