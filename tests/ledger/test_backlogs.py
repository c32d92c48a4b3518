"""A call that would only expire behind a backlog is refused early, and no other call is."""

import itertools

import pytest

from reach_workers.catalog.definitions import Limits, Rate, Tool
from reach_workers.ledger.encoding import AttemptReport, Owner
from tests.fleet.support import outcome
from tests.ledger.bench import DIGEST, Bench
from tests.support.fleet import eventually

HOUR = 3600
LIMITS = {
    "narrow": Limits(concurrency=2),
    "wide": Limits(concurrency=10_000),
    "paced": Limits(rate_limit=(Rate(count=2, seconds=HOUR),)),
}
TOOLS = tuple(
    Tool(name=name, input_schema={}, level="L1", scope=name, digest=DIGEST, limits=limits)
    for name, limits in LIMITS.items()
)
_ids = (f"c{number}" for number in itertools.count())


@pytest.fixture
def bench(bare_fleet):
    bench = Bench(bare_fleet, tools=TOOLS)
    bench.join("w")
    yield bench
    bench.close()


def calls(tool, count=1, user=None, max_wait=30):
    fields = {"tool_name": tool, "agent_id": "bot", "user_id": user, "max_wait": max_wait}
    return [fields | {"call_id": next(_ids)} for _ in range(count)]


def serve_until(bench, tool, condition):
    """As a worker with two processes, at 40 calls a second at most."""
    reports = []

    def turn():
        reports[:] = bench.successes(bench.step("w", reports, {tool: 2}, tick=True))
        return condition()

    found = eventually(turn, 60)
    bench.step("w", reports)
    return found


def refusal(bench, tool, **options):
    """Of one more call; one that is accepted is taken back."""
    (call,) = calls(tool, **options)
    (answer,) = bench.submit(call)
    bench.run(bench.ledger.cancel(call["call_id"], Owner()))
    return answer


@pytest.mark.parametrize("tool", ["narrow", "wide"], ids=["behind a limit", "behind busy workers"])
def test_a_call_behind_a_slow_backlog_is_refused_at_once(bench, tool):
    assert not any(bench.submit(*calls(tool, 3000, max_wait=HOUR)))
    assert not refusal(bench, tool), "nothing is known of the tool's pace yet"
    refused = serve_until(bench, tool, lambda: refusal(bench, tool))
    assert (*outcome(refused), refused.error.retryable) == ("Overloaded", "no", True)
    assert refused.error.retry_after > 30
    assert not refusal(bench, tool, max_wait=HOUR)


def test_a_flood_gets_no_other_caller_refused(bench):
    bench.submit(*calls("narrow", 3000, max_wait=HOUR))
    serve_until(bench, "narrow", lambda: refusal(bench, "narrow"))
    assert not any(bench.submit(*calls("narrow", 5, user="dana")))


def test_many_callers_with_few_calls_each_are_a_backlog_too(bench):
    bench.submit(*(call for n in range(100) for call in calls("narrow", 30, f"user-{n}", HOUR)))
    assert (
        outcome(serve_until(bench, "narrow", lambda: refusal(bench, "narrow", user="user-0")))[0]
        == "Overloaded"
    )


def test_the_end_of_a_hopeless_burst_is_told_before_its_deadline(bench):
    burst = calls("narrow", 5000, max_wait=40)
    assert not any(bench.submit(*burst))

    def ending(call):
        return bench.run(bench.ledger.look([call["call_id"]]))[0].error

    assert serve_until(bench, "narrow", lambda: ending(burst[-1])).type == "Overloaded"
    assert not ending(burst[20])


def test_a_pace_is_forgotten_with_its_backlog(bench):
    backlog = calls("narrow", 400, max_wait=HOUR)
    bench.submit(*backlog)
    serve_until(bench, "narrow", lambda: refusal(bench, "narrow", max_wait=1))
    for call in backlog:
        bench.run(bench.ledger.cancel(call["call_id"], Owner()))
    assert not any(bench.submit(*calls("narrow", 3000)))


def test_a_rate_limit_refuses_at_once_behind_other_callers_too(bench):
    for number in range(8):
        assert not any(bench.submit(*calls("paced", user=f"user-{number}", max_wait=24 * HOUR)))
    assert outcome(refusal(bench, "paced", user="dana", max_wait=2.5 * HOUR)) == ("RateLimited", "no")
    assert not refusal(bench, "paced", user="dana", max_wait=4.5 * HOUR)


def test_a_rate_limited_call_must_begin_soon_or_give_its_place_back(bench):
    bench.submit(*calls("paced", max_wait=HOUR / 2))
    reports, allowed = [], []
    for _ in range(4):
        turn = bench.step("w", reports, {"paced": 1})
        reports = [AttemptReport(each.id, each.fence, "late") for each in bench.successes(turn)]
        allowed += [(started[3], started[5]) for started in turn.started]
    assert allowed == [(1000, True), (1125, True), (1375, True), (1875, True)]
