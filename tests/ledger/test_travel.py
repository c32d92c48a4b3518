"""How long a running call keeps its place in a rate limit."""

import itertools
import time

import pytest
from msgspec.structs import replace

from reach_workers.catalog.definitions import Limits, Rate, Tool
from reach_workers.ledger.encoding import AttemptReport
from tests.ledger.bench import DIGEST, Bench
from tests.support.fleet import eventually

RATE = 40
LIMITS = Limits(concurrency=1000, rate_limit=(Rate(count=RATE, seconds=1),))
TOOL = Tool(name="paced", input_schema={}, level="L1", scope="paced", digest=DIGEST, limits=LIMITS)
_ids = (f"c{number}" for number in itertools.count())


@pytest.fixture
def bench(bare_fleet):
    bench = Bench(bare_fleet, tools=(TOOL,))
    bench.join("w")
    yield bench
    bench.close()


def submit(bench, count, max_wait=600, agent="bot"):
    fields = {"tool_name": "paced", "agent_id": agent, "max_wait": max_wait}
    bench.submit(*(fields | {"call_id": next(_ids)} for _ in range(count)))


def start(bench):
    return bench.successes(bench.step("w", room={"paced": RATE}, tick=True))


def fill_the_rate(bench):
    submit(bench, RATE)
    running = []
    eventually(lambda: running.extend(start(bench)) or len(running) == RATE)
    return running


def run_a_quick_round(bench):
    began = time.monotonic()
    bench.step("w", fill_the_rate(bench))
    if time.monotonic() - began < 0.15:
        return True
    time.sleep(1.3)  # the machine is busy: try again with an empty window
    return False


def test_a_slow_tool_gets_its_rate_while_its_earlier_calls_still_run(bench):
    fill_the_rate(bench)
    assert len(fill_the_rate(bench)) == RATE


def test_stalled_calls_of_a_quick_tool_keep_their_places_since_their_requests_may_still_arrive(bench):
    eventually(lambda: run_a_quick_round(bench))
    stalled = fill_the_rate(bench)
    submit(bench, 1)
    time.sleep(3.2)  # beyond what a new tool is allowed
    assert start(bench) == []

    ended_at = time.monotonic()
    bench.step("w", stalled)
    eventually(lambda: start(bench))
    assert time.monotonic() - ended_at >= 1


def test_a_new_tools_calls_keep_their_places_while_they_may_be_opening_connections(bench):
    began = time.monotonic()
    fill_the_rate(bench)
    submit(bench, 1)
    eventually(lambda: start(bench))
    assert time.monotonic() - began >= 3


def test_a_tool_that_turns_out_slow_gets_the_least_allowance_before_its_calls_end(bench):
    def allowance_of_one_more():
        submit(bench, 1)
        return 2 * eventually(lambda: bench.step("w", room={"paced": 1}, tick=True).started)[0][3]

    time.sleep(allowance_of_one_more() / 1000 + 0.01)
    assert allowance_of_one_more() == 250


@pytest.fixture
def hourly(bare_fleet):
    limits = Limits(rate_limit=(Rate(count=1, seconds=3600),))
    bench = Bench(bare_fleet, tools=(replace(TOOL, limits=limits, max_waiting=2),))
    bench.join("w")
    yield bench
    bench.close()


@pytest.mark.parametrize("kind", ["late", "overdue"])
@pytest.mark.parametrize("behind", [1, 2])
def test_a_call_that_is_put_back_is_not_refused_for_the_calls_behind_it(hourly, kind, behind):
    submit(hourly, 1)
    [first] = start(hourly)
    submit(hourly, behind, max_wait=36_000)
    hourly.step("w", [AttemptReport(first.id, first.fence, kind)])
    assert [each.id for each in start(hourly)] == [first.id]


def test_an_overdue_call_keeps_its_turn_but_not_for_ever(hourly):
    submit(hourly, 1)
    [running] = start(hourly)
    submit(hourly, 1, max_wait=36_000, agent="other")
    first, kept = running.id, []
    for _ in range(6):
        hourly.step("w", [AttemptReport(running.id, running.fence, "overdue")])
        [running] = start(hourly)
        kept.append(running.id == first)
    assert kept == [True] * 5 + [False]
