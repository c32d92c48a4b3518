"""A trace's events as bars on one time line.

The audit says when a call ended and how long it waited and ran, so its start is worked out from those.
"""

from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from reach_workers.calls import MAX_CALL_DEPTH

Event = dict[str, Any]

_OF_A_CALL = ("finished", "retried", "approval_requested", "approved", "rejected")


class Stretch(NamedTuple):
    kind: Literal["wait", "run", "failed", "person", "model", "mark"]
    start: int
    end: int


@dataclass
class Span:
    """A call with all its events, or one step of an agent."""

    events: list[Event]
    stretches: list[Stretch]
    children: list["Span"] = field(default_factory=list)
    depth: int = 0

    @property
    def last(self) -> Event:
        return self.events[-1]

    @property
    def start(self) -> int:
        return min(each.start for each in self.stretches)

    @property
    def end(self) -> int:
        return max(each.end for each in self.stretches)


class Waterfall:
    def __init__(self, events: list[Event]) -> None:
        """`events` are oldest first."""
        self.id, self.time = events[0]["trace_id"], events[0]["time"]
        own = _of_the_first_run(events)
        self.request = _said(own, "run_started", "request")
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


def _calls(events: list[Event], end: int) -> dict[str, Span]:
    by_call: dict[str, list[Event]] = {}
    for each in events:
        if each["event"] in _OF_A_CALL:
            by_call.setdefault(each["call_id"], []).append(each)
    return {call_id: Span(own, _stretches(own, end)) for call_id, own in by_call.items()}


def _stretches(events: list[Event], end: int) -> list[Stretch]:
    last, stretches = events[-1], []
    for asked, after in zip(events, [*events[1:], None], strict=True):
        if asked["event"] == "approval_requested":
            stretches.append(Stretch("person", asked["at"], after["at"] if after else end))
    began = last["at"] - (last["run_ms"] or 0)
    if last["wait_ms"]:
        stretches.append(Stretch("wait", began - last["wait_ms"], began))
    if last["event"] != "approval_requested":
        stretches.append(Stretch("failed" if last["error_type"] else "run", began, last["at"]))
    return stretches


def _steps(events: list[Event]) -> list[Span]:
    """A decision is noted when it is made. The model had been at it since the run's last activity."""
    steps: list[Span] = []
    latest: dict[str | None, int] = {}
    for each in events:
        run, at = each["parent_id"], each["at"]
        began: int = latest.get(run) or at
        if each["event"] == "model_decided":
            steps.append(Span([each], [Stretch("model", began, at)]))
        elif each["event"] in ("routed", "compressed"):  # noted along with the decision that they led to
            steps.append(Span([each], [Stretch("mark", began, began)]))
            continue
        elif each["event"] not in _OF_A_CALL:
            steps.append(Span([each], [Stretch("mark", at, at)]))
        latest[run] = at
    return steps


def _nested(spans: list[Span], calls: dict[str, Span]) -> list[Span]:
    """The outermost spans. A parent ends after its children, which also rules out a circle."""
    roots: list[Span] = []
    for span in spans:
        parent = calls.get(span.last["parent_id"])
        inside = parent is not None and _place(parent) > _place(span)
        (parent.children if parent and inside else roots).append(span)
    for call in sorted(calls.values(), key=_place):
        _cover_children(call)
    return roots


def _place(span: Span) -> tuple[int, int]:
    return span.last["at"], span.last["seq"]


def _cover_children(call: Span) -> None:
    """A run's own times leave out its pauses, so its bar is stretched back to its first step."""
    first, last = min((each.start for each in call.children), default=call.end), call.stretches[-1]
    if first < last.start:
        early = last.start - first
        moved = [each._replace(start=each.start - early, end=each.end - early) for each in call.stretches]
        kept = [new if old.kind == "wait" else old for old, new in zip(call.stretches, moved, strict=True)]
        call.stretches = [*kept[:-1], last._replace(start=first)]


def _in_order(spans: list[Span], depth: int = 0) -> list[Span]:
    ordered = []
    for span in sorted(spans, key=lambda each: (each.start, each.events[0]["seq"])):
        span.depth = min(depth, MAX_CALL_DEPTH)
        ordered += [span, *_in_order(span.children, depth + 1)]
    return ordered
