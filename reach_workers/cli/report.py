"""`reach report`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from reach_workers.cli.audit import Team, Until, open_audit, team_name
from reach_workers.cli.common import TIME_FORMS, read_time
from reach_workers.cli.output import (
    AsJson,
    Styled,
    counted,
    json_text,
    print_facts,
    print_json,
    print_table,
    say,
)
from reach_workers.errors import ReachError

Record = dict[str, Any]

_EXCERPT_CHARS = 200


def report(
    since: Annotated[str, typer.Option(help=f"From this time on: {TIME_FORMS}.")] = "7d",
    until: Until = None,
    team: Team = None,
    top: Annotated[int, typer.Option(min=1, max=100, help="How many entries each list has.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show what fails and why, what is slow, and what it all costs."""
    start, end = _in_utc(read_time(since)), _in_utc(read_time(until)) if until else datetime.now(UTC)
    if start >= end:
        raise ReachError(f"--since {since} is not before {'--until ' + until if until else 'now'}.")
    with open_audit() as store:
        figures = store.report(start, end, top, team_name(team))
    if as_json:
        return print_json(figures)
    period = " to ".join(figures[key][:16].replace("T", " ") for key in ("since", "until"))
    say(Styled(counted(figures["calls"], "call"), "bold"), f" from {period} UTC")
    for show in (_outcomes, _fragile, _slow, _argument_errors, _descriptions, _spend):
        show(figures)
    return None


def _outcomes(figures: Record) -> None:
    if not figures["calls"]:
        return say("For an earlier period, use --since.")
    rows: list[Sequence[object]] = [
        (Styled("succeeded", "green"), f"{figures['succeeded']:,}", _percent(figures["success_rate"]), None)
    ]
    for cause, each in figures["causes"].items():
        if each["calls"] or cause != "cancelled":
            errors = ", ".join(f"{kind} {count:,}" for kind, count in each["errors"].items())
            label = cause if cause == "cancelled" else f"failed: {cause}"
            rows.append(
                (
                    Styled(label, "red" if errors else "dim"),
                    f"{each['calls']:,}",
                    _percent(each["share"]),
                    errors,
                )
            )
    return _table("Outcomes", ("OUTCOME", "CALLS", "SHARE", "ERRORS"), rows)


def _fragile(figures: Record) -> None:
    rows = [
        (
            each["tool"],
            f"{each['calls']:,}",
            f"{each['failed']:,} ({_percent(each['failure_rate'])})",
            f"{each['recovered']:,}",
            each["latest"] and _excerpt("{error_type}: {error_message}".format_map(each["latest"]), 100),
        )
        for each in figures["fragile_tools"]
    ]
    _table("Fragile tools", ("TOOL", "CALLS", "FAILED", "SAVED BY RETRY", "LATEST FAILURE"), rows)


def _slow(figures: Record) -> None:
    times = ("mean_wait_ms", "mean_ms", "p95_ms", "max_ms")
    tools = [
        (each["tool"], f"{each['calls']:,}", *(_duration(each[key]) for key in times))
        for each in figures["slow_tools"]
    ]
    _table("Slowest tools", ("TOOL", "CALLS", "MEAN WAIT", "MEAN RUN", "P95 RUN", "LONGEST RUN"), tools)
    calls = [
        (
            each["tool"],
            _duration(each["wait_ms"]),
            _duration(each["run_ms"]),
            each["error_type"] or each["status"],
            each["call_id"],
        )
        for each in figures["slow_calls"]
    ]
    _table("Slowest calls", ("TOOL", "WAITED", "RAN", "OUTCOME", "CALL"), calls)


def _argument_errors(figures: Record) -> None:
    if figures["argument_errors"]:
        _heading("Repeated argument errors")
    for each in figures["argument_errors"]:
        say("  ", Styled(each["tool"], "bold"), f", {each['count']:,} times")
        sent = [("sent", json_text(example)) for example in each["examples"]]
        _facts([("error", each["error_message"]), *sent])
    rows = [
        (each["tool"], f"{each['count']:,}", _excerpt(each["error_message"]))
        for each in figures["unknown_tools"]
    ]
    _table("Tools that were asked for and do not exist", ("NAME", "CALLS", "ANSWER"), rows)


def _descriptions(figures: Record) -> None:
    if figures["descriptions"]:
        _heading("Descriptions that most need rewriting")
    for each in figures["descriptions"]:
        faults = {
            "had wrong arguments": each["wrong_arguments"],
            "led to an unhelpful answer": each["unhelpful"],
        }
        told = " and ".join(f"{count:,} {fault}" for fault, count in faults.items() if count)
        say("  ", Styled(each["tool"], "bold"), f": of {counted(each['calls'], 'call')}, {told}")
        _facts([fact for case in each["cases"] for fact in _case(case)])


def _case(case: Record) -> list[tuple[str, object]]:
    return [
        ("call", case["call_id"]),
        ("  request", case["request"]),
        ("  sent", json_text(case["arguments"])),
        ("  outcome", case["error_message"] or "Its caller marked the answer unhelpful."),
    ]


def _spend(figures: Record) -> None:
    spend = figures["spend"]
    rows = [
        (kind if position == 0 else None, each["name"] or f"(no {kind})", _amount(each["cost"]))
        for kind in ("team", "agent", "user", "tool")
        for position, each in enumerate(spend[f"by_{kind}"])
    ]
    total, tools, models = (_amount(spend[key]) for key in ("total", "tools", "models"))
    _table(f"Spend: {total} ({tools} on tools, {models} on models)", ("BY", "NAME", "COST"), rows)


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        _heading(title)
        print_table(columns, rows, indent=2)


def _heading(title: str) -> None:
    say("\n", Styled(title, "bold underline"))


def _facts(facts: Sequence[tuple[str, object]]) -> None:
    print_facts([(name, _excerpt(fact)) for name, fact in facts if fact], indent=4)


def _excerpt(value: object, limit: int = _EXCERPT_CHARS) -> str:
    text = str(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _percent(share: float) -> str:
    """Never rounded to none or to all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _duration(ms: int) -> str:
    return f"{ms} ms" if ms < 1000 else f"{ms / 1000:,.1f} s"


def _amount(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 or not cost else f"{cost:.6f}".rstrip("0").ljust(4, "0")


def _in_utc(moment: datetime) -> datetime:
    return moment.replace(tzinfo=moment.tzinfo or UTC)
