"""Searching the audit, and showing one trace as a waterfall."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from operator import itemgetter
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlencode

from msgspec import Meta, Struct
from starlette.responses import Response

from reach_workers.calls import MAX_CALL_DEPTH
from reach_workers.console.pages import PageRequest, page
from reach_workers.events import CallLog
from reach_workers.gateway.http_io import HttpProblem
from reach_workers.ledger.status import lag_warnings
from reach_workers.store import AuditStore, Filters
from reach_workers.store.audit import SearchPage, browse

PAGE = 50
LONGEST_TRACE = 400
_LOG_CHARS = 300_000  # on one page

Event = dict[str, Any]

_ASKED = ("approval_requested", "connection_requested")
_OF_A_CALL = ("finished", "retried", *_ASKED, "approved", "rejected")
EVENTS = (
    *_OF_A_CALL,
    "run_ended",
    "feedback",
    "limits_changed",
    "catalog_changed",
    "console_call",
    "call_replayed",
    "file_uploaded",
    "file_downloaded",
)
_SEARCHED = {
    "tool": ("tool_name",),
    "agent": ("agent_id",),
    "user": ("user_id", "actor"),
    "event": ("event",),
}

_Text = Annotated[str, Meta(max_length=1000)]


class AuditSearch(Struct):
    id: str = ""  # of a trace or a call
    tool: _Text = ""
    agent: _Text = ""
    user: _Text = ""
    team: _Text = ""
    outcome: str = ""  # a status or an error's type
    event: _Text = ""
    since: str = ""
    until: str = ""
    before: Annotated[int, Meta(ge=0)] | None = None

    def filters(self, tools: Container[str]) -> Filters:
        """A name in quotes, or a tool's full name, is looked up in an index. Other text is searched for."""
        exact: dict[str, Any] = {}
        globs = []
        for name, columns in _SEARCHED.items():
            text = getattr(self, name).strip()
            text = "_".join(text.split()) if name == "event" else text
            if (name == "tool" and text in tools) or (name == "event" and text in EVENTS):
                exact[columns[0]] = text
            elif len(text) > 2 and text[0] == text[-1] == '"':
                exact[columns[0]] = text[1:-1]
            elif text:
                globs.append((columns, text if "*" in text else f"*{text}*"))
        is_status = self.outcome in ("success", "error")
        return Filters(
            trace_id=self.id.strip() or None,
            status=self.outcome if is_status else "error" if self.outcome else None,
            error_type=None if is_status else self.outcome or None,
            team=self.team or None,
            since=_moment(self.since),
            until=_moment(self.until),
            globs=tuple(globs),
            **exact,
        )


async def search(request: PageRequest) -> Response:
    wanted, session = request.query(AuditSearch), request.services.session
    catalog = (await session.admission()).catalog
    filters = wanted.filters(catalog.tools)
    found = await request.services.read_audit(
        request.identity, lambda store: _find(store, filters, wanted.before)
    )
    return await request.render_in_thread(
        "audit.html",
        wanted=wanted,
        found=found,
        older=_older(request, found),
        events=EVENTS,
        teams=sorted(team for team in catalog.teams if team and request.runs(team)),
        warnings=lag_warnings(await session.ledger.audit_lag()),
    )


async def trace(request: PageRequest) -> Response:
    wanted = request.http.query_params.get("id", "").strip()
    events = await request.services.read_audit(request.identity, lambda store: _trace(store, wanted))
    if not events:
        message = "The audit has no trace with this id. A call shows up a moment after it ends."
        raise HttpProblem(404, "NotFound", message)
    events, cut = events[:LONGEST_TRACE], len(events) > LONGEST_TRACE
    logs = await request.services.read_audit(request.identity, lambda store: store.call_logs(events))
    shown = {"cut": cut, "wanted": wanted, "logs": logs, "too_long": _too_long(logs, wanted)}
    return await request.render_in_thread("trace.html", 200, trace=Waterfall(events), **shown)


def _too_long(logs: dict[str, CallLog], wanted: str) -> set[str]:
    """The calls whose logs the page has no room for. The one asked for comes first, then failures."""
    room, left_out = _LOG_CHARS, set()
    for log in sorted(logs.values(), key=lambda each: (each.call_id != wanted, each.status != "error")):
        size = sum(len(each.text) for each in log.attempts)
        if size > room and log.call_id != wanted:
            left_out.add(log.call_id)
        else:
            room = max(0, room - size)
    return left_out


def _find(store: AuditStore, filters: Filters, before: int | None) -> SearchPage:
    if not filters.trace_id:
        return browse(store, filters, before, PAGE)
    as_call = replace(filters, trace_id=None, call_id=filters.trace_id)
    events = store.search(filters, before, PAGE) or store.search(as_call, before, PAGE)
    return SearchPage(events, events[-1]["seq"] if len(events) == PAGE else None)


def _older(request: PageRequest, found: SearchPage) -> str | None:
    """The query string that goes on from here."""
    query = {name: value for name, value in request.http.query_params.items() if value}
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
        raise HttpProblem(400, "ValidationError", "A time must look like 2026-03-01T09:30.") from None


class TraceBar(NamedTuple):
    kind: Literal["wait", "run", "failed", "person", "model", "mark"]
    start: int
    end: int


@dataclass
class TraceRow:
    """A call with all its events, or one step of an agent."""

    events: list[Event]
    bars: list[TraceBar]
    children: list["TraceRow"] = field(default_factory=list)
    depth: int = 0

    @property
    def last(self) -> Event:
        return self.events[-1]

    @property
    def start(self) -> int:
        return min(each.start for each in self.bars)

    @property
    def end(self) -> int:
        return max(each.end for each in self.bars)


class Waterfall:
    """A trace's events as bars on one time line.

    The audit says when a call ended and how long it waited and ran, so its start is worked out from those.
    """

    def __init__(self, events: list[Event]) -> None:
        """`events` are oldest first."""
        self.id, self.time = events[0]["trace_id"], events[0]["time"]
        own = _of_the_first_run(events)
        self.request = _said(own, "run_started", "request") or _said(own, "run_ended", "request")
        self.answer = _said(own[::-1], "run_ended", "answer")
        self.cost = sum(each["cost"] or 0 for each in events)
        self.end = events[-1]["at"]
        self.calls = _calls(events, self.end)
        self.spans = _in_order(_nested([*self.calls.values(), *_steps(events)], self.calls))
        self.start = min(each.start for each in self.spans)

    def percent(self, ms: int) -> float:
        return round(100 * ms / max(self.end - self.start, 1), 2)


def _of_the_first_run(events: list[Event]) -> list[Event]:
    """Anyone can add to a trace, but another caller's answer is no answer to this request."""
    caller = itemgetter("agent_id", "user_id")
    first = next((caller(each) for each in events if each["event"] == "run_started"), None)
    return [each for each in events if caller(each) == first]


def _said(events: list[Event], kind: str, name: str) -> Any:
    detail = next((each["detail"] for each in events if each["event"] == kind), None)
    return detail.get(name) if isinstance(detail, dict) else None


def _calls(events: list[Event], end: int) -> dict[str, TraceRow]:
    by_call: dict[str, list[Event]] = {}
    for each in events:
        if each["event"] in _OF_A_CALL:
            by_call.setdefault(each["call_id"], []).append(each)
    return {call_id: TraceRow(own, _bars(own, end)) for call_id, own in by_call.items()}


def _bars(events: list[Event], end: int) -> list[TraceBar]:
    last, bars = events[-1], []
    for asked, after in zip(events, [*events[1:], None], strict=True):
        if asked["event"] in _ASKED:
            bars.append(TraceBar("person", asked["at"], after["at"] if after else end))
    began = last["at"] - (last["run_ms"] or 0)
    if last["wait_ms"]:
        bars.append(TraceBar("wait", began - last["wait_ms"], began))
    if last["event"] not in _ASKED:
        bars.append(TraceBar("failed" if last["error_type"] else "run", began, last["at"]))
    return bars


def _steps(events: list[Event]) -> list[TraceRow]:
    """A decision is noted when it is made. The model had been at it since the run's last activity."""
    steps: list[TraceRow] = []
    latest: dict[str | None, int] = {}
    for each in events:
        run, at = each["parent_id"], each["at"]
        began: int = latest.get(run) or at
        if each["event"] == "model_decided":
            steps.append(TraceRow([each], [TraceBar("model", began, at)]))
        elif each["event"] in ("routed", "compressed"):  # noted along with the decision that they led to
            steps.append(TraceRow([each], [TraceBar("mark", began, began)]))
            continue
        elif each["event"] not in _OF_A_CALL:
            steps.append(TraceRow([each], [TraceBar("mark", at, at)]))
        latest[run] = at
    return steps


def _nested(spans: list[TraceRow], calls: dict[str, TraceRow]) -> list[TraceRow]:
    """The outermost spans. A parent ends after its children, which also rules out a circle."""
    roots: list[TraceRow] = []
    for span in spans:
        parent = calls.get(span.last["parent_id"])
        inside = parent is not None and _place(parent) > _place(span)
        (parent.children if parent and inside else roots).append(span)
    for call in sorted(calls.values(), key=_place):
        _cover_children(call)
    return roots


def _place(span: TraceRow) -> tuple[int, int]:
    return span.last["at"], span.last["seq"]


def _cover_children(call: TraceRow) -> None:
    """A run's own times leave out its pauses, so its bar is stretched back to its first step."""
    first, last = min((each.start for each in call.children), default=call.end), call.bars[-1]
    if first < last.start:
        early = last.start - first
        moved = [each._replace(start=each.start - early, end=each.end - early) for each in call.bars]
        kept = [new if old.kind == "wait" else old for old, new in zip(call.bars, moved, strict=True)]
        call.bars = [*kept[:-1], last._replace(start=first)]


def _in_order(spans: list[TraceRow], depth: int = 0) -> list[TraceRow]:
    ordered = []
    for span in sorted(spans, key=lambda each: (each.start, each.events[0]["seq"])):
        span.depth = min(depth, MAX_CALL_DEPTH)
        ordered += [span, *_in_order(span.children, depth + 1)]
    return ordered


ROUTES = [page("/audit", "team admins", get=search), page("/trace", "team admins", get=trace)]
