"""A real primary, replica and Sentinel fail over under load. The upstream's log says what ran."""

import asyncio
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from reach_workers.errors import Unavailable
from reach_workers.ledger import Ledger
from tests.fleet.support import AGENT, PATIENCE, let_time_pass, outcome, pointed_at, read, registry, write
from tests.support.fleet import Fleet, eventually
from tests.support.replicated import Replicated

WIDE = {"concurrency": 200}
REGISTRY = registry(
    read("look", **WIDE),
    write("send", **WIDE),
    write("refund", **WIDE),
    agents={"bot": AGENT | {"auto_approve": ["send"]}},
)


@pytest.fixture
def fleet(tmp_path, api):
    with Fleet(tmp_path, pointed_at(api, REGISTRY)) as fleet:
        yield fleet


class Load:
    """Twenty writes a second, and some reads and approvals. It notes what the fleet has acknowledged."""

    def __init__(self, fleet):
        self.bot, self.ledger = fleet.async_client(), Ledger(fleet.url)
        self.accepted = {}  # tag -> call id
        self.results = {}  # tag -> final result
        self.written_at = []  # of each write that succeeded: when it was sent, and when it ended
        self.stopping = False

    async def run(self):
        async with self.bot, asyncio.TaskGroup() as calls:
            for number in count():
                if self.stopping:
                    break
                calls.create_task(self._call("send", f"send-{number}"))
                if number % 4 == 0:
                    calls.create_task(self._call("look", f"look-{number}"))
                    calls.create_task(self._call("refund", f"refund-{number}"))
                await asyncio.sleep(0.05)
        await self.ledger.close()

    async def serve(self, writes):
        goal = len(self.written_at) + writes
        await asyncio.to_thread(eventually, lambda: len(self.written_at) >= goal, 60)

    async def _call(self, tool, tag):
        began, wait = time.monotonic(), None if tool == "look" else 0
        result = await self.bot.call(
            tool, {"tag": tag, "sleep": 0.1}, user="dana", req_id=tag, wait=wait, max_wait=PATIENCE
        )
        if result.error and result.error.type == "Unavailable":
            assert result.executed == "no"
            return
        self.accepted[tag] = result.call_id
        while tool == "refund":
            with suppress(Unavailable):
                await self.ledger.decide(result.call_id, "dana", True)
                break
            await asyncio.sleep(0.1)
        self.results[tag] = await self.bot.wait(result.call_id, PATIENCE)
        if tool == "send":
            self.written_at.append((began, time.monotonic()))


def assert_nothing_lost_through(trouble, fleet, api, redis):
    fleet.keeper()
    fleet.workers(2)

    async def run():
        load = Load(fleet)
        running = asyncio.create_task(load.run())
        await load.serve(20)
        await trouble(load)
        await asyncio.to_thread(redis.await_switch)
        switched = time.monotonic()
        await asyncio.to_thread(eventually, lambda: any(sent > switched for sent, _ in load.written_at), 60)
        await load.serve(20)
        load.stopping = True
        await running
        back = min(ended for sent, ended in load.written_at if sent > switched) - switched
        print(f"{len(load.accepted)} calls; a new write had ended {back:.2f} s after the switch")
        return load

    load = asyncio.run(run())
    assert {tag: outcome(each) for tag, each in load.results.items() if each.status != "success"} == {}
    writes = [tag for tag in load.accepted if not tag.startswith("look")]
    assert Counter(each.tag for each in api.log if each.path != "/look") == Counter(writes)
    finished = Counter(row["call_id"] for row in fleet.audit("event = 'finished'"))
    assert finished == Counter(load.accepted.values())
    approved = Counter(row["req_id"] for row in fleet.audit("event = 'approved'"))
    assert approved == Counter(tag for tag in writes if tag.startswith("refund"))
    assert fleet.leftovers() == []


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_planned_switch_loses_nothing_and_repeats_no_write(fleet, api, replicas):
    redis = Replicated(fleet, replicas)

    async def switch(load):
        redis.sentinel.execute_command("SENTINEL", "FAILOVER", "main")

    assert_nothing_lost_through(switch, fleet, api, redis)


def test_nor_does_killing_the_primary_while_its_replica_is_a_second_behind(fleet, api):
    redis = Replicated(fleet)

    async def kill(load):
        redis.link.delay = 1
        await asyncio.sleep(1)
        await load.serve(20)
        await asyncio.sleep(0.5)
        fleet.kill_redis()

    assert_nothing_lost_through(kill, fleet, api, redis)
    assert "Redis is unprotected" in fleet.run("status").stdout


def test_a_primary_whose_replica_goes_silent_serves_on_and_says_so(fleet, api):
    direct = fleet.url
    redis = Replicated(fleet)
    fleet.url = fleet.env["REACH_REDIS_URL"] = direct  # as with a hosted Redis, which has no Sentinel
    fleet.worker()
    bot = fleet.client()
    assert bot.call("send", {"tag": "before"}).status == "success"
    assert (fleet.ledger("status").replicas, fleet.ledger("status").unprotected) == (1, False)
    redis.replicas[0].send_signal(signal.SIGSTOP)
    assert bot.call("send", {"tag": "after"}).status == "success"
    assert fleet.ledger("status").unprotected
    redis.replicas[0].send_signal(signal.SIGCONT)
    eventually(lambda: not fleet.ledger("status").unprotected)
    assert [each.tag for each in api.log] == ["before", "after"]


@pytest.mark.parametrize("survivor", ["worker", "keeper"])
def test_a_replica_that_was_left_behind_repeats_no_write_that_it_saw_waiting(fleet, api, survivor):
    redis = Replicated(fleet)
    first, bot = fleet.worker(), fleet.client()
    assert bot.call("send", {"tag": "before"}).status == "success"
    for tool in ("send", "look"):
        fleet.ledger("override", tool, "dana", paused=True)
    waiting, reading = (bot.submit(tool, {"tag": tool}, max_wait=120) for tool in ("send", "look"))
    awaiting = bot.call("refund", {"tag": "refund"}).call_id

    redis.link.delay = 3600
    fleet.redis.client_kill_filter(_type="replica")
    fleet.ledger("override", "send", "dana", paused=False)
    fleet.ledger("decide", awaiting, "dana", True)
    assert [bot.wait(each, PATIENCE).status for each in (waiting, awaiting)] == ["success"] * 2
    # The worker that ran them is gone by the failover, and the process that is left has run nothing.
    if survivor == "worker":
        fleet.worker()
    else:
        keeper = fleet.keeper()
        eventually(lambda: "keeper_ready" in keeper.log.read_text(), PATIENCE)
    fleet.stop(first)
    let_time_pass(0.5)  # for two ticks
    fleet.kill_redis()
    redis.await_switch()
    eventually(lambda: fleet.redis.exists(f"reach:done:{waiting}"), PATIENCE)
    if survivor == "keeper":
        fleet.worker()

    for tool in ("send", "look"):
        fleet.ledger("override", tool, "dana", paused=False)
    fleet.ledger("decide", awaiting, "dana", True)
    ended = [outcome(bot.wait(each, PATIENCE)) for each in (waiting, awaiting, reading)]
    assert ended == [("WorkerLost", "unknown"), ("WorkerLost", "unknown"), ("success", "yes")]
    assert bot.call("send", {"tag": "after"}).status == "success"
    assert sorted(each.tag for each in api.log) == ["after", "before", "look", "refund", "send"]


def test_a_restart_of_a_primary_from_its_own_file_ends_no_waiting_write(fleet, api):
    direct = fleet.url
    Replicated(fleet)
    fleet.url = fleet.env["REACH_REDIS_URL"] = direct
    worker_id, bot = fleet.worker_id(fleet.worker()), fleet.client()
    awaiting = bot.call("refund").call_id
    assert bot.call("send").status == "success"
    fleet.kill_redis()
    fleet.start_redis()
    assert fleet.ledger("consumes", worker_id, PATIENCE)
    fleet.ledger("decide", awaiting, "dana", True)
    assert outcome(bot.wait(awaiting, PATIENCE)) == ("success", "yes")


def test_a_write_whose_end_redis_has_lost_is_unknown_and_does_not_run_again(fleet, api):
    worker, bot = fleet.worker(), fleet.client()
    call_id = bot.submit("send", {"tag": "once", "hold": True})
    api.wait_for("once")
    running = (f"reach:call:{call_id}", f"reach:running:{fleet.worker_id(worker)}", "reach:gate:tool:send")
    earlier = {key: fleet.redis.dump(key) for key in running}
    api.release()
    assert bot.wait(call_id).status == "success"
    with fleet.redis.pipeline() as back_in_time:
        for key, dumped in earlier.items():
            back_in_time.restore(key, 0, dumped, replace=True)
        back_in_time.delete(f"reach:done:{call_id}").execute()
    fleet.redis.client_kill_filter(_type="pubsub")
    assert outcome(bot.wait(call_id)) == ("WorkerLost", "unknown")
    assert len(api.log) == 1
