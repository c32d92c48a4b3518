"""A call may skip the queue for a worker that has just offered room, where nothing can go wrong by it."""

import itertools
import json

import msgspec
import pytest

from reach_workers.catalog.definitions import Limits, RetryPolicy, Tool, Upstream
from reach_workers.ledger.connection import RedisConnection, run_script
from reach_workers.ledger.worker_session import StepInput, StepReply
from tests.ledger.bench import DIGEST, Bench
from tests.support.fleet import eventually


def tool(name, idempotent=True, **fields):
    return Tool(
        name=name, input_schema={}, level="L1", scope=name, digest=DIGEST, idempotent=idempotent, **fields
    )


TOOLS = (
    tool("read", limits=Limits(concurrency=3)),
    tool("write", idempotent=False),
    tool("once", retry_policy=RetryPolicy(max_retries=0)),
    tool("first", upstream="shop"),
    tool("second", upstream="shop"),
)
_ids = (f"c{number}" for number in itertools.count())


@pytest.fixture
def bench(bare_fleet):
    bench = Bench(bare_fleet, tools=TOOLS, upstreams={"shop": Upstream()})
    bench.join("w")
    yield bench
    bench.close()


def offer(bench, name, room=10, gate=None):
    """It lasts, however slow the machine."""
    gate = gate or f"tool:{name}"

    def made():
        bench.step("w", room={name: room}, offers={name: gate})
        return bench.redis.persist(f"reach:direct:{gate}")

    eventually(made)


def submit(bench, name, count=1):
    ids = [next(_ids) for _ in range(count)]
    answers = bench.submit(*({"tool_name": name, "agent_id": "bot", "call_id": each} for each in ids))
    assert answers == [None] * count
    return ids


def dispatched(bench):
    bench.step("w")
    return [json.loads(request)["call_id"] for request, *_ in bench.dispatched]


@pytest.mark.parametrize(("room", "taken", "queued"), [(2, 2, 1), (10, 3, 0)])
def test_calls_start_at_once_as_far_as_room_and_limits_allow(bench, room, taken, queued):
    offer(bench, "read", room)
    ids = submit(bench, "read", 5)
    assert (dispatched(bench), bench.redis.llen("reach.read")) == (ids[:taken], queued)


def test_an_offer_serves_one_submission_so_that_other_workers_get_their_share(bench):
    offer(bench, "read")
    first, _ = submit(bench, "read"), submit(bench, "read")
    assert (dispatched(bench), bench.redis.llen("reach.read")) == (first, 1)


def test_a_busy_worker_makes_offers_only_while_it_is_alone_or_others_would_never_get_a_call(bench):
    offer(bench, "read")
    first = submit(bench, "read")
    offer(bench, "read")
    second = submit(bench, "read")
    bench.join("idle")
    bench.step("w", room={"read": 10}, offers={"read": "tool:read"})
    submit(bench, "read")
    assert (dispatched(bench), bench.redis.llen("reach.read")) == (first + second, 1)


def test_large_tasks_are_taken_a_few_at_a_time_or_redis_would_cut_off_the_subscribed_worker(bench):
    bench.redis.lpush("reach.read", *[b"x" * 1_000_000] * 20)
    link, step = (
        RedisConnection(bench.fleet.url),
        StepInput(worker="w", epoch="1", room={"read": 256}),
    )
    reply = StepReply(*bench.run(run_script(link, "step", step, seconds=90)))
    bench.run(link.close())
    assert 0 < len(reply.tasks) < 20
    assert reply.backlog == [[b"read", 20 - len(reply.tasks)]]


def test_an_offer_lapses(bench):
    bench.step("w", room={"read": 1}, offers={"read": "tool:read"})
    eventually(lambda: not bench.redis.exists("reach:direct:tool:read"))


def test_an_offer_for_an_upstream_covers_its_other_tools(bench):
    offer(bench, "first", gate="upstream:shop")
    assert submit(bench, "second") == dispatched(bench)


@pytest.mark.parametrize("name", ["write", "once"])
def test_a_call_that_could_not_be_run_again_always_takes_the_queue(bench, name):
    offer(bench, name)
    submit(bench, name)
    assert (dispatched(bench), bench.redis.llen(f"reach.{name}")) == ([], 1)


def test_no_call_overtakes_one_on_the_queue(bench):
    submit(bench, "second")
    offer(bench, "first", gate="upstream:shop")
    submit(bench, "second")
    assert (dispatched(bench), bench.redis.llen("reach.second")) == ([], 2)


@pytest.mark.parametrize(
    "mishap",
    [
        lambda bench: bench.redis.client_kill_filter(_type="pubsub"),
        lambda bench: bench.join("w"),
        lambda bench: bench.expire("w"),
    ],
    ids=["dies", "joins again", "loses its lease"],
)
def test_an_offer_is_void_once_its_worker(bench, mishap):
    offer(bench, "read")
    mishap(bench)
    submit(bench, "read")
    assert bench.redis.llen("reach.read") == 1


def test_calls_that_a_join_puts_back_are_not_also_heard_of(bench):
    offer(bench, "read")
    bench.redis.publish(
        "reach:worker:w", msgspec.msgpack.encode(["0", [["{}", 1, 1, 1, 0]]])
    )  # an earlier epoch
    assert dispatched(bench) == []

    submit(bench, "read")
    bench.join("w")
    assert bench.redis.llen("reach.read") == 1
