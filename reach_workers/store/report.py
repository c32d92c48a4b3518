"""The figures of `reach report`. The database adds them up; only a few rows for each tool come back."""

from collections import Counter
from datetime import datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    and_,
    case,
    cast,
    func,
    literal_column,
    or_,
    select,
    union,
)

from reach_workers.catalog.definitions import AGENT_PREFIX, BUILT_IN_PREFIX
from reach_workers.catalog.memory import SEARCH
from reach_workers.results.masking import MASK
from reach_workers.store.causes import CAUSE, CAUSES
from reach_workers.store.tables import events, involves, iso_time, joined_a_trace, json_value, to_ms

Record = dict[str, Any]
Condition = ColumnElement[bool]

EXAMPLES = 3

_c = events.c
_count = func.count().label("count")
_tool = _c.tool_name.label("tool")
_FAILED = _c.error_type.is_not(None)  # spelled as in the index of failures
_RAN = _c.attempts > 0
# These two refusals come before the tool is looked up, so its name may be anything.
_WAS_READ = _c.rule.is_distinct_from("malformed request") & _c.rule.is_distinct_from("refused by the client")
# By a real tool's schema, or by the system behind it.
_ARGUMENTS_REFUSED = _c.error_type.in_(("ValidationError", "UpstreamError")) & (CAUSE == "model") & _WAS_READ
# These two are slow by nature: one waits for a model, the other for another call.
_TIMED = _RAN & ~_c.tool_name.startswith(AGENT_PREFIX) & (_c.tool_name != "reach.wait_result")
_EXTRA_GOOD_CALLS = 10  # calls, so that one failure in one call does not outrank 400 in 1,000


class ReportBuilder:
    """Works out the report for one period. `top` is the length of each list in it."""

    def __init__(
        self, connection: Connection, since: datetime, until: datetime, top: int, team: str | None
    ) -> None:
        self._connection, self._top = connection, top
        self._period = to_ms(since), to_ms(until)
        self._during: Condition = (_c.at >= self._period[0]) & (_c.at < self._period[1])
        if team is not None:
            self._during &= involves([team])
        self._calls: Condition = self._during & (_c.event == "finished")

    def build(self) -> Record:
        tools = self._tools()
        return {
            "since": iso_time(self._period[0]),
            "until": iso_time(self._period[1]),
            **self._outcomes(sum(each["calls"] for each in tools)),
            "slow_tools": self._slow_tools(tools),
            "slow_calls": self._slow_calls(),
            "fragile_tools": self._fragile_tools(tools),
            "argument_errors": self._argument_errors(),
            "unknown_tools": self._unknown_tools(),
            "descriptions": self._descriptions(tools),
            "spend": self._spend(tools),
        }

    def _tools(self) -> list[Record]:
        """One pass over all calls. Names that callers made up, which have no bound, count under None."""
        real = case((_RAN | _ARGUMENTS_REFUSED | (_c.error_type == "CircuitOpen"), _c.tool_name))
        each = select(real.label("tool"), _c.attempts, _c.run_ms, _c.wait_ms, _c.cost, _c.error_type)
        c = each.add_columns(case((_TIMED, 1)).label("timed")).where(self._calls).subquery().c
        return self._rows(
            select(
                c.tool,
                func.count().label("calls"),
                func.count(c.timed).label("timed"),
                _total(c.timed * c.run_ms).label("run_ms"),
                _total(c.timed * c.wait_ms).label("wait_ms"),
                func.max(c.run_ms).label("max_ms"),
                func.count(case(((c.attempts > 1) & c.error_type.is_(None), 1))).label("recovered"),
                func.coalesce(func.sum(c.cost), 0.0).label("cost"),
            ).group_by(c.tool)
        )

    def _outcomes(self, calls: int) -> Record:
        c = select(CAUSE.label("cause"), _c.error_type).where(self._calls, _FAILED).subquery().c
        errors: dict[str, Counter[str]] = {cause: Counter() for cause in CAUSES}
        for each in self._rows(select(c.cause, c.error_type, _count).group_by(*c).order_by(c.error_type)):
            errors[each["cause"]][each["error_type"]] = each["count"]
        succeeded = calls - sum(each.total() for each in errors.values())
        causes = {
            cause: {
                "calls": each.total(),
                "share": _share(each.total(), calls),
                "errors": dict(each.most_common()),
            }
            for cause, each in errors.items()
        }
        return {
            "calls": calls,
            "succeeded": succeeded,
            "success_rate": _share(succeeded, calls),
            "causes": causes,
        }

    def _slow_tools(self, tools: list[Record]) -> list[Record]:
        timed = [each for each in tools if each["timed"]]
        timed.sort(key=lambda each: (-(each["run_ms"] + each["wait_ms"]) / each["timed"], each["tool"]))
        return list(map(self._timing, timed[: self._top]))

    def _timing(self, tool: Record) -> Record:
        calls = tool["timed"]
        longest = (
            select(_c.run_ms)
            .where(self._calls, _RAN, _c.tool_name == tool["tool"])
            .order_by(_c.run_ms.desc())
        )
        return {
            "tool": tool["tool"],
            "calls": calls,
            "mean_wait_ms": round(tool["wait_ms"] / calls),
            "mean_ms": round(tool["run_ms"] / calls),
            "p95_ms": self._connection.scalar(longest.offset(calls // 20).limit(1)),
            "max_ms": tool["max_ms"],
        }

    def _slow_calls(self) -> list[Record]:
        query = select(_c.call_id, _tool, _c.wait_ms, _c.run_ms, _c.status, _c.error_type, _c.arguments)
        slowest = query.where(self._calls, _TIMED).order_by((_c.wait_ms + _c.run_ms).desc(), _c.seq)
        return self._rows(slowest.limit(self._top))

    def _fragile_tools(self, tools: list[Record]) -> list[Record]:
        at_fault = _FAILED & (CAUSE == "tool")
        failed = self._by_tool(at_fault)
        worst = self._worst(tools, failed + Counter({each["tool"]: each["recovered"] for each in tools}))
        return [
            {
                "tool": each["tool"],
                "calls": each["calls"],
                "failed": failed[each["tool"]],
                "failure_rate": _share(failed[each["tool"]], each["calls"]),
                "recovered": each["recovered"],
                "latest": next(iter(self._cases(at_fault & (_c.tool_name == each["tool"]))), None),
            }
            for each in worst
        ]

    def _argument_errors(self) -> list[Record]:
        query = select(_tool, _c.error_message, _count).where(self._calls, _FAILED, _ARGUMENTS_REFUSED)
        repeated = query.group_by(_c.tool_name, _c.error_message).having(func.count() > 1)
        found = self._rows(repeated.order_by(_count.desc(), _c.tool_name, _c.error_message).limit(self._top))
        for each in found:
            same = (_c.tool_name == each["tool"]) & (_c.error_message == each["error_message"])
            each["examples"] = [case["arguments"] for case in self._cases(_FAILED & same)]
        return found

    def _unknown_tools(self) -> list[Record]:
        query = select(_tool, _count, func.max(_c.error_message).label("error_message"))
        asked = query.where(self._calls, _FAILED, _c.rule == "no such tool").group_by(_c.tool_name)
        return self._rows(asked.order_by(_count.desc(), _c.tool_name).limit(self._top))

    def _descriptions(self, tools: list[Record]) -> list[Record]:
        """A description fails when a model gets the arguments wrong, or the answer helps nobody."""
        wrong, unhelpful = _FAILED & _ARGUMENTS_REFUSED, ~_FAILED & _c.seq.in_(self._disliked())
        refused, disliked = self._by_tool(wrong), self._by_tool(unhelpful)
        found = []
        own = [each for each in tools if not (each["tool"] or "").startswith(BUILT_IN_PREFIX)]
        for each in self._worst(own, refused + disliked):
            name = each["tool"]
            cases = [
                case for kind in (wrong, unhelpful) for case in self._cases(kind & (_c.tool_name == name))
            ]
            counts = {"calls": each["calls"], "wrong_arguments": refused[name], "unhelpful": disliked[name]}
            found.append({"tool": name, **counts, "cases": list(map(self._with_request, cases[:EXAMPLES]))})
        return found

    def _disliked(self) -> Any:
        """The calls that their own caller marked as unhelpful. A union, so that each half uses its index."""
        c, feedback = events.alias().c, events.alias().c
        calls = select(c.seq).where(
            _is_note(feedback.event, "feedback"),
            feedback.at >= self._period[0],
            feedback.detail.like('%"helpful":false%'),
            _may_judge(feedback, c),
            # A run is in its own trace, and so is the search of memory that it begins with.
            ~c.tool_name.startswith(AGENT_PREFIX),
            c.tool_name != SEARCH.name,
        )
        return union(
            calls.where(c.call_id == feedback.trace_id),
            calls.where(c.trace_id == feedback.trace_id, joined_a_trace(c)),
        )

    def _with_request(self, case: Record) -> Record:
        """Adds the agent's request, unless an argument in the trace is masked: the request may repeat it."""
        trace = (_c.trace_id == case["trace_id"]) & joined_a_trace(_c)
        masked = select(_c.seq).where(trace, _c.arguments.contains(MASK))
        if MASK in str(case["arguments"]) or self._connection.scalar(masked.limit(1)):
            return case | {"request": None}
        call = events.alias().c
        own = (call.seq == case["seq"]) & (_c.agent_id == call.agent_id) & _same_user(_c, call)
        notes = select(_c.detail).where(trace, own).limit(1)
        begun = notes.where(_c.event == "run_started", _c.seq < case["seq"]).order_by(_c.seq.desc())
        # An agent with sensitive tools tells its request only at the end.
        ended = notes.where(_c.event == "run_ended", _c.seq > case["seq"]).order_by(_c.seq)
        details = (json_value(self._connection.scalar(each) or "null") for each in (begun, ended))
        told = (each["request"] for each in details if isinstance(each, dict) and "request" in each)
        return case | {"request": next(told, None)}

    def _spend(self, tools: list[Record]) -> Record:
        of_models = self._during & _is_note(_c.event, "model_decided")
        on_models = self._connection.scalar(select(func.sum(_c.cost)).where(of_models)) or 0.0
        paid = sorted(
            (each for each in tools if each["cost"]), key=lambda each: (-each["cost"], each["tool"] or "")
        )
        on_tools = sum(each["cost"] for each in paid)
        spent = on_tools + on_models
        return {
            "total": _money(spent),
            "tools": _money(on_tools),
            "models": _money(on_models),
            "by_team": self._spenders(_c.caller_team, _c.caller_team.is_not(None)) if spent else [],
            "by_agent": self._spenders(_c.agent_id) if spent else [],
            "by_user": self._spenders(_c.user_id) if spent else [],
            "by_tool": [{"name": each["tool"], "cost": _money(each["cost"])} for each in paid[: self._top]],
        }

    def _spenders(self, name: ColumnElement[Any], *only: Condition) -> list[Record]:
        cost = func.sum(_c.cost).label("spent")
        query = select(name.label("name"), cost).where(
            self._during, _c.event.in_(("finished", "model_decided")), *only
        )
        rows = self._rows(
            query.where(_c.cost > 0).group_by(name).order_by(cost.desc(), name).limit(self._top)
        )
        return [{"name": each["name"], "cost": _money(each["spent"])} for each in rows]

    def _by_tool(self, condition: Condition) -> Counter[str]:
        rows = self._rows(select(_tool, _count).where(self._calls, condition).group_by(_c.tool_name))
        return Counter({each["tool"]: each["count"] for each in rows})

    def _worst(self, tools: list[Record], bad_calls: Counter[str]) -> list[Record]:
        affected = [each for each in tools if each["tool"] and bad_calls[each["tool"]]]
        affected.sort(
            key=lambda each: (-bad_calls[each["tool"]] / (each["calls"] + _EXTRA_GOOD_CALLS), each["tool"])
        )
        return affected[: self._top]

    def _cases(self, condition: Condition) -> list[Record]:
        """The latest calls that differ in their arguments."""
        latest = func.max(_c.seq)
        rows = select(latest).where(self._calls, condition).group_by(_c.arguments).order_by(latest.desc())
        chosen = self._connection.scalars(rows.limit(EXAMPLES)).all()
        query = select(_c.seq, _c.call_id, _c.trace_id, _c.arguments, _c.error_type, _c.error_message)
        return self._rows(query.where(_c.seq.in_(chosen)).order_by(_c.seq.desc()))

    def _rows(self, query: Executable) -> list[Record]:
        rows = [dict(row) for row in self._connection.execute(query).mappings()]
        for row in rows:
            if row.get("arguments"):
                row["arguments"] = json_value(row["arguments"])
        return rows


def _may_judge(feedback: Any, call: Any) -> Condition:
    """Anyone can name a trace. Only the agent that made a call, or handed its work on, may judge it."""
    run = events.alias().c
    # As expressions, so that the trace's index is used and not the far wider one of agents or users.
    runs = select(run.seq).where(
        run.agent_id + "" == feedback.agent_id,
        (run.user_id + "").is_not_distinct_from(call.user_id),
        run.tool_name.startswith(AGENT_PREFIX),
    )
    places = (run.call_id == call.trace_id, (run.trace_id == call.trace_id) & joined_a_trace(run))
    began_it = or_(*(runs.where(each).correlate_except(run.seq.table).exists() for each in places))
    by_its_agent = (feedback.agent_id == call.agent_id) | (call.parent_id.is_not(None) & began_it)
    return and_(or_(feedback.user_id.is_(None), _same_user(feedback, call)), by_its_agent)


def _same_user(one: Any, other: Any) -> Condition:
    same: Condition = one.user_id.is_not_distinct_from(other.user_id)
    return same


def _is_note(event: ColumnElement[Any], kind: str) -> Condition:
    """The second half lets the index of rare events apply."""
    return (event == kind) & (event != literal_column("'finished'"))


def _total(column: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.sum(column), BigInteger)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _money(amount: float) -> float:
    """Rounds away the error of adding floats."""
    return round(amount, 9)
