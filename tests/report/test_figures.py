"""The report's sums, on both databases."""

import itertools
import json
from datetime import UTC, datetime
from typing import get_args

import pytest

from reach_workers.calls import ErrorType
from reach_workers.store.causes import is_refusal
from reach_workers.store.tables import AuditRow, now_ms
from tests.store.support import START, add, call_row, database_url, postgres, store  # noqa: F401

_numbers = itertools.count(1)


@pytest.fixture
def report(store):  # noqa: F811
    def of(*rows, top=5):
        add(store, *rows)
        figures = store.report(datetime.fromtimestamp(START / 1000, UTC), datetime.now(UTC), top)
        return json.loads(json.dumps(figures))

    return of


def call(tool="orders.get", error=None, message="", arguments=None, **columns):
    usual = {
        "attempts": 1,
        "wait_ms": 0,
        "run_ms": 10,
        "agent_id": "bot",
        "arguments": json.dumps(arguments or {}),
    }
    failure = {"status": "error", "error_type": error, "error_message": message} if error else {}
    return call_row(next(_numbers), tool_name=tool, **usual | failure | columns)


def refused(error, tool="orders.get", message="", arguments=None, **columns):
    return call(tool, error, message, arguments, attempts=0, run_ms=0, **columns)


def note(event, trace_id, detail, **columns):
    text = json.dumps(detail, separators=(",", ":"))
    return AuditRow(
        at=START + next(_numbers) * 1000,
        event=event,
        trace_id=trace_id,
        detail=text,
        **{"agent_id": "bot"} | columns,
    )


def test_an_empty_period_has_no_rate(report):
    figures = report(call(at=START - 1), call(at=START * 2))
    assert (figures["calls"], figures["success_rate"], figures["spend"]["total"]) == (0, None, 0)


def test_each_failure_is_put_down_to_one_cause(report):
    figures = report(
        *(call() for _ in range(5)),
        call(event="retried", error="UpstreamError"),
        *map(refused, ["ValidationError", "NotFound", "TooLarge", "Forbidden", "Rejected", "RateLimited"]),
        call(error="UpstreamError", detail='{"upstream_status":422}'),
        call(error="UpstreamError", message="The upstream answered HTTP 422, say these words."),
        *(call(error=kind) for kind in ("RateLimited", "TooLarge", "WorkerLost", "Cancelled")),
        refused("Expired", decision="approval"),
        refused("Expired", decision="approval", actor="dana"),
        refused("Expired", decision="allow"),
    )
    assert (figures["calls"], figures["succeeded"], figures["success_rate"]) == (20, 5, 0.25)
    assert {cause: each["errors"] for cause, each in figures["causes"].items()} == {
        "model": {"ValidationError": 1, "NotFound": 1, "TooLarge": 1, "UpstreamError": 1},
        "policy": {"Forbidden": 1, "Rejected": 1, "RateLimited": 1, "Expired": 1},
        "tool": {"UpstreamError": 1, "RateLimited": 1, "TooLarge": 1},
        "fleet": {"WorkerLost": 1, "Expired": 2},
        "cancelled": {"Cancelled": 1},
    }
    assert figures["causes"]["model"]["share"] == 0.2


def test_the_console_and_the_report_agree_on_every_failure(report, store):  # noqa: F811
    variants = [{}, {"attempts": 0}, {"decision": "approval"}, {"detail": '{"upstream_status":400}'}]
    rows = [call(error=kind, at=now_ms() - 1000, **each) for kind in get_args(ErrorType) for each in variants]
    causes = report(*rows)["causes"]
    failed = causes["tool"]["calls"] + causes["fleet"]["calls"]
    totals = store.activity.totals(now_ms())["orders.get"]
    assert (totals.failed, totals.refused) == (failed, len(rows) - failed)
    assert sum(map(is_refusal, store.search(limit=1000))) == totals.refused


def test_slow_tools_and_calls_count_the_wait_but_not_refusals_or_agents(report):
    queued = call("queued", wait_ms=900, run_ms=1)
    figures = report(
        *(call("search", run_ms=ms) for ms in range(1, 101)),
        refused("ValidationError", "search"),
        queued,
        call("quick", run_ms=1),
        call("agent.front", run_ms=60_000),
        top=2,
    )
    assert [each["tool"] for each in figures["slow_tools"]] == ["queued", "search"]
    timing = {"calls": 100, "mean_wait_ms": 0, "mean_ms": 50, "p95_ms": 95, "max_ms": 100}
    assert figures["slow_tools"][1] == {"tool": "search", **timing}
    assert [(each["wait_ms"], each["run_ms"]) for each in figures["slow_calls"]] == [(900, 1), (0, 100)]
    assert figures["slow_calls"][0]["call_id"] == queued.call_id


def test_fragile_tools_are_ranked_by_their_own_failures_and_retries(report):
    figures = report(
        call("rare", "Timeout"),
        *(call("busy", "UpstreamError" if n % 2 else None, f"fault {n}") for n in range(40)),
        *(call("flaky", attempts=2) for _ in range(3)),
        *(refused("Forbidden", "guarded") for _ in range(50)),
    )
    busy, flaky, rare = figures["fragile_tools"]
    assert (busy["tool"], busy["failure_rate"], busy["latest"]["error_message"]) == ("busy", 0.5, "fault 39")
    assert (flaky["tool"], flaky["failed"], flaky["recovered"], rare["tool"]) == ("flaky", 0, 3, "rare")


def test_repeated_argument_errors_come_with_different_examples(report):
    figures = report(
        *(refused("ValidationError", message="id: wrong", arguments={"id": n // 2}) for n in range(10)),
        refused("ValidationError", message="only once"),
        *(refused("ValidationError", "?", "malformed", rule="malformed request") for _ in range(2)),
        *(refused("ValidationError", "made.up", "max_wait", rule="refused by the client") for _ in range(2)),
        *(refused("NotFound", "order.find", "There is no tool.", rule="no such tool") for _ in range(2)),
    )
    examples = [{"id": 4}, {"id": 3}, {"id": 2}]
    assert figures["argument_errors"] == [
        {"tool": "orders.get", "error_message": "id: wrong", "count": 10, "examples": examples}
    ]
    assert [(each["tool"], each["count"]) for each in figures["unknown_tools"]] == [("order.find", 2)]
    assert [each["tool"] for each in figures["descriptions"]] == ["orders.get"]


def test_descriptions_fail_by_wrong_arguments_and_unhelpful_answers(report):
    alone = call("faq.find")
    figures = report(
        note("run_started", "a", {"request": "Where is order 3?"}),
        refused("ValidationError", arguments={"id": 3}, trace_id="a"),
        note("run_started", "b", {"request": "My PIN is 4711."}),
        call("bank.unlock", arguments={"pin": "[masked]"}, trace_id="b"),
        refused("ValidationError", arguments={"id": 5}, trace_id="b"),
        refused("ValidationError", arguments={"id": 4}),
        call("faq.find", trace_id="c"),
        call("agent.front", trace_id="c"),
        call("memory.search", trace_id="c"),
        call("reach.read_result", trace_id="c"),
        call("stock.count", trace_id="d"),
        alone,
        *(note("feedback", trace, {"helpful": False}) for trace in ("c", "c", alone.trace_id)),
        note("feedback", "d", {"helpful": True, "comment": '"helpful":false'}),
    )
    orders, faq = figures["descriptions"]
    assert (orders["wrong_arguments"], faq["tool"], faq["unhelpful"]) == (3, "faq.find", 2)
    assert [case["request"] for case in orders["cases"]] == [None, None, "Where is order 3?"]


@pytest.mark.parametrize(
    ("agent", "user", "blamed"),
    [
        ("bot", "dana", {"faq.find", "stock.count"}),
        ("bot", None, {"faq.find", "stock.count"}),
        ("bot", "lee", set()),
        ("stranger", "dana", set()),
        ("stranger", None, set()),
    ],
)
def test_feedback_counts_only_against_its_givers_own_calls(report, agent, user, blamed):
    dana = {"trace_id": "a", "user_id": "dana"}
    found = report(
        note("run_started", "a", {"request": "Planted."}, agent_id="stranger"),
        call("faq.find", **dana),
        call("stock.count", agent_id="specialist", parent_id="run", **dana),
        call("agent.specialist", call_id="run", **dana),
        note("feedback", "a", {"helpful": False}, agent_id=agent, user_id=user),
    )["descriptions"]
    assert {each["tool"] for each in found} == blamed
    assert not any(case["request"] for each in found for case in each["cases"])


def test_spend_adds_tools_and_models(report):
    spend = report(
        *(call(cost=0.1, user_id="dana") for _ in range(3)),
        call("sms.send", cost=2, agent_id="notifier"),
        note("model_decided", "a", {}, cost=0.5, agent_id="bot", user_id="lee"),
    )["spend"]
    assert (spend["total"], spend["tools"], spend["models"]) == (2.8, 2.3, 0.5)
    assert {
        kind: [tuple(each.values()) for each in spend[f"by_{kind}"]] for kind in ("agent", "user", "tool")
    } == {
        "agent": [("notifier", 2), ("bot", 0.8)],
        "user": [(None, 2), ("lee", 0.5), ("dana", 0.3)],
        "tool": [("sms.send", 2), ("orders.get", 0.3)],
    }
