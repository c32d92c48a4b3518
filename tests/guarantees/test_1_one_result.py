"""An accepted call ends in exactly one result, whichever process is killed."""

import os
import signal
from collections import Counter

from tests.fleet.support import PATIENCE, is_alive, outcome, read, registry, sandbox_pids, write
from tests.support.fleet import eventually, freeze

REGISTRY = registry(read("look", concurrency=6, retry_policy={"max_retries": 5}), write("pay", concurrency=6))


def test_every_call_has_one_result_while_each_kind_of_process_is_killed(own_fleet, api):
    fleet, bot = own_fleet, own_fleet.client()
    keeper, (first, second) = fleet.keeper(), fleet.workers(2)
    eventually(lambda: fleet.redis.xlen("reach:events") == 0, 60)

    def kill_sandboxes():
        for pid in sandbox_pids(first) + sandbox_pids(second):
            os.kill(pid, signal.SIGKILL)

    def restart_redis():
        fleet.kill_redis()
        fleet.start_redis()

    calls, results = {}, {}
    for kill in (kill_sandboxes, keeper.kill, restart_redis, first.kill):
        seen, name = len(api.log), len(calls)
        for n in range(80):
            tool, tag = ("look", "pay")[n % 2], f"{name}-{n}"
            calls[bot.submit(tool, {"tag": tag, "sleep": 0.15}, max_wait=PATIENCE)] = tool, tag
        api.wait_for(count=seen + 20)
        kill()
        results |= {call_id: bot.wait(call_id, PATIENCE) for call_id in calls.keys() - results.keys()}

    for call_id, (tool, tag) in calls.items():
        ended, requests = outcome(results[call_id]), len(api.seen(tag))
        if tool == "look":
            assert ended == ("success", "yes")
        else:
            assert (ended, requests) == (("success", "yes"), 1) or (ended[1] == "unknown" and requests <= 1)
    assert any(result.attempts > 1 or result.error for result in results.values())
    fleet.keeper()
    assert Counter(row["call_id"] for row in fleet.audit("event = 'finished'")) == Counter(calls.keys())


def test_the_calls_of_a_killed_worker_are_settled_and_its_sandboxes_die(own_fleet, api):
    worker, bot = own_fleet.worker(), own_fleet.client()
    look = bot.submit("look", {"tag": "look", "hold": True}, max_wait=PATIENCE)
    pay = bot.submit("pay", {"tag": "pay", "hold": True}, max_wait=PATIENCE)
    api.wait_for(count=2)
    sandboxes = sandbox_pids(worker)
    worker.kill()

    # No worker and no keeper is left: the waiting caller alone moves time on.
    result = bot.wait(pay, PATIENCE)
    assert (*outcome(result), result.error.retryable) == ("WorkerLost", "unknown", False)
    assert sandboxes and not any(map(is_alive, sandboxes))

    own_fleet.worker()
    api.wait_for("look", 2)
    api.release()
    result = bot.wait(look, PATIENCE)
    assert (result.status, result.attempts, len(api.seen("pay"))) == ("success", 2, 1)


def test_a_frozen_worker_cannot_add_a_second_result_when_it_wakes(own_fleet, api):
    frozen, bot = own_fleet.worker(), own_fleet.client()
    look = bot.submit("look", {"tag": "look", "hold": True}, max_wait=PATIENCE)
    pay = bot.submit("pay", {"tag": "pay", "hold": True}, max_wait=PATIENCE)
    api.wait_for(count=2)
    freeze(frozen.pid)
    api.release()
    # The frozen worker's blocking pop swallows this call's message.
    swallowed = bot.submit("pay", {"tag": "swallowed"}, max_wait=PATIENCE)
    other = own_fleet.worker()
    assert outcome(bot.wait(swallowed, PATIENCE)) == ("success", "yes")
    assert outcome(bot.wait(pay, PATIENCE)) == ("WorkerLost", "unknown")
    api.wait_for("look", 2)

    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: len(own_fleet.ledger("status").workers) == 2)
    assert own_fleet.ledger("consumes", own_fleet.worker_id(frozen), PATIENCE)
    assert bot.wait(look, 0).status == "pending"
    api.release()
    assert bot.wait(look, PATIENCE).attempts == 2
    assert outcome(bot.wait(pay, 0)) == ("WorkerLost", "unknown")
    for call_id in (look, pay, swallowed):
        assert [each["event"] for each in own_fleet.events(call_id)].count("finished") == 1
    assert len(api.seen("swallowed")) == 1
    assert own_fleet.stop(other) == 0
    assert bot.call("pay").status == "success"
