"""How long a call counts against a rate, and which calls are refused because they would wait in vain."""

import itertools
import time

import pytest

from reach_workers.catalog.definitions import Limits, Rate, Tool
from reach_workers.ledger.encoding import AttemptReport, Owner
from tests.fleet.support import outcome
from tests.ledger.bench import DIGEST, Bench
from tests.support.fleet import eventually

HOUR = 3600
LIMITS = {
    "narrow": Limits(concurrency=2),
    "each_second": Limits(rate_limit=(Rate(count=1, seconds=1),)),
    "paced": Limits(rate_limit=(Rate(count=2, seconds=HOUR),)),
}
ONE_AN_HOUR = Limits(rate_limit=(Rate(count=1, seconds=HOUR),))
HOURLY = Tool(
    name="hourly", input_schema={}, level="L1", scope="s", digest=DIGEST, limits=ONE_AN_HOUR, max_waiting=2
)
TOOLS = tuple(
    Tool(name=name, input_schema={}, level="L1", scope=name, digest=DIGEST, limits=limits)
    for name, limits in LIMITS.items()
)
_ids = (f"c{number}" for number in itertools.count())


@pytest.fixture
def bench(bare_fleet):
    bench = Bench(bare_fleet, tools=(*TOOLS, HOURLY))
    bench.join("w")
    yield bench
    bench.close()


def calls(tool, count=1, user=None, max_wait=30):
    fields = {"tool_name": tool, "agent_id": "bot", "user_id": user, "max_wait": max_wait}
    return [fields | {"call_id": next(_ids)} for _ in range(count)]


def refusal(bench, tool, **options):
    """Of one more call; one that is accepted is taken back."""
    (call,) = calls(tool, **options)
    (answer,) = bench.submit(call)
    bench.run(bench.ledger.cancel(call["call_id"], Owner()))
    return answer


def test_a_call_is_refused_once_its_line_has_waited_half_of_its_max_wait(bench):
    assert not any(bench.submit(*calls("narrow", 3000, max_wait=HOUR)))
    assert not refusal(bench, "narrow", max_wait=HOUR), "a burst is accepted"
    time.sleep(1.1)
    refused = refusal(bench, "narrow", max_wait=2)
    assert (*outcome(refused), refused.error.retryable) == ("Overloaded", "no", True)
    assert refused.error.retry_after > 1
    assert not refusal(bench, "narrow", max_wait=HOUR)


def test_a_flood_gets_no_other_caller_refused(bench):
    bench.submit(*calls("narrow", 100, max_wait=HOUR))
    time.sleep(2.1)
    bench.step("w", bench.successes(bench.step("w", room={"narrow": 2})))  # the flood has its turn
    assert not any(bench.submit(*calls("narrow", 5, user="dana", max_wait=4)))
    assert outcome(refusal(bench, "narrow", max_wait=4)) == ("Overloaded", "no")


def test_callers_that_wait_for_their_turn_are_a_line_too(bench):
    bench.submit(*(call for n in range(10) for call in calls("narrow", 1, f"user-{n}", HOUR)))
    time.sleep(1.1)
    assert outcome(refusal(bench, "narrow", user="dana", max_wait=2)) == ("Overloaded", "no")


def test_nothing_is_refused_once_the_line_has_gone(bench):
    backlog = calls("narrow", 10, max_wait=HOUR)
    bench.submit(*backlog)
    time.sleep(1.1)
    for call in backlog:
        bench.run(bench.ledger.cancel(call["call_id"], Owner()))
    assert not any(bench.submit(*calls("narrow", 100, max_wait=2)))


def test_an_approved_call_is_not_refused_for_load(bench):
    bench.submit(*calls("narrow", 10, max_wait=HOUR))
    (call,) = calls("narrow", max_wait=2)
    bench.submit(call | {"approval": "admin"})
    time.sleep(1.1)
    assert bench.run(bench.ledger.decide(call["call_id"], "root", True))[1].status == "pending"


def test_a_rate_limit_refuses_at_once_behind_other_callers_too(bench):
    for number in range(8):
        assert not any(bench.submit(*calls("paced", user=f"user-{number}", max_wait=24 * HOUR)))
    assert outcome(refusal(bench, "paced", user="dana", max_wait=2.5 * HOUR)) == ("RateLimited", "no")
    assert not refusal(bench, "paced", user="dana", max_wait=4.5 * HOUR)


def start(bench, tool):
    return bench.successes(bench.step("w", room={tool: 100}, tick=True))


def test_a_rate_limited_call_must_begin_within_the_margin_or_give_its_place_back(bench):
    bench.submit(*calls("hourly", max_wait=HOUR / 2))
    reports, allowed = [], []
    for _ in range(3):
        reply = bench.step("w", reports, {"hourly": 1})
        reports = [AttemptReport(each.id, each.fence, "not_begun") for each in bench.successes(reply)]
        allowed += [started[3] for started in reply.started]
    assert allowed == [500] * 3


@pytest.mark.parametrize("behind", [1, 2])
def test_a_call_that_is_put_back_is_not_refused_for_the_calls_behind_it(bench, behind):
    bench.submit(*calls("hourly"))
    [first] = start(bench, "hourly")
    assert not any(bench.submit(*calls("hourly", behind, max_wait=10 * HOUR)))
    bench.step("w", [AttemptReport(first.id, first.fence, "not_begun")])
    assert [each.id for each in start(bench, "hourly")] == [first.id]


def test_a_call_that_still_runs_holds_its_place_for_the_period_and_the_margin(bench):
    bench.submit(*calls("each_second", 2))
    began = time.monotonic()
    assert len(start(bench, "each_second")) == 1
    eventually(lambda: start(bench, "each_second"))
    assert time.monotonic() - began >= 1.5


def test_a_call_that_ends_within_the_margin_counts_from_its_end(bench):
    bench.submit(*calls("hourly"))
    bench.step("w", start(bench, "hourly"))
    assert HOUR - 60 < refusal(bench, "hourly").error.retry_after <= HOUR + 0.001
