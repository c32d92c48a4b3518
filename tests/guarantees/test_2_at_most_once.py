"""A call that is not idempotent runs at most once per call_id or req_id."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_workers import Reach
from tests.fleet.support import PATIENCE, call_all, outcome, pointed_at, registry, sandbox_pids, write
from tests.support.fleet import eventually
from tests.support.proxy import Proxy
from tests.support.upstream import HANG_UP, Upstream

REGISTRY = registry(
    write("pay", circuit_breaker=False),
    write("pay_again"),
    write("hasty", timeout_seconds=2, retry_policy={"retry_on_timeout": True}),
)


@pytest.mark.parametrize("answer", [(503, {}), HANG_UP], ids=["503", "hang-up"])
def test_a_write_that_may_have_arrived_is_not_retried(bot, api, answer):
    api.script["x"] = [answer]
    result = bot.call("pay", {"tag": "x"})
    assert (*outcome(result), result.error.retryable) == ("UpstreamError", "unknown", False)
    assert (result.attempts, len(api.log)) == (1, 1)


def test_a_write_that_timed_out_is_not_retried_even_if_the_policy_asks(bot, api):
    assert outcome(bot.call("hasty", {"hold": True})) == ("Timeout", "unknown")
    assert len(api.log) == 1


def test_a_write_whose_sandbox_is_killed_is_not_retried(fleet, bot, api):
    call_id = bot.submit("pay", {"hold": True})
    api.wait_for()
    for pid in sandbox_pids(fleet.processes[0]):
        os.kill(pid, signal.SIGKILL)
    assert outcome(bot.wait(call_id, PATIENCE)) == ("WorkerLost", "unknown")
    assert bot.call("pay").status == "success"
    assert len(api.log) == 2


def test_a_write_is_retried_after_a_refused_connection(own_fleet):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        policy = {"max_retries": 10, "backoff_seconds": 0.1}
        tool = write("pay", endpoint=f"http://127.0.0.1:{port}/", retry_policy=policy, circuit_breaker=False)
        own_fleet.write(registry(tool))
        own_fleet.worker()
        bot = own_fleet.client()
        call_id = bot.submit("pay", max_wait=PATIENCE)
        assert eventually(lambda: own_fleet.events(call_id))[0]["result"]["executed"] == "no"
    with Upstream(port) as late:
        result = bot.wait(call_id, PATIENCE)
    assert (result.status, len(late.log)) == ("success", 1)
    assert result.attempts > 1


def test_a_message_that_is_delivered_twice_runs_once(fleet, bot, api):
    fleet.ledger("override", "pay", "test", paused=True)
    call_id = bot.submit("pay", {"hold": True}, max_wait=PATIENCE)
    message = f'{{"headers":{{"task":"reach.run","lang":"py","id":"{call_id}"}}}}'
    fleet.ledger("override", "pay", "test", paused=False)
    api.wait_for()
    fleet.redis.lpush("reach.pay", message, message)
    eventually(lambda: not fleet.redis.llen("reach.pay"))
    api.release()
    assert (bot.wait(call_id, PATIENCE).attempts, len(api.log)) == (1, 1)


def test_a_repeated_req_id_returns_the_first_call(bot, api):
    first, again = (bot.call("pay", {"tag": "x"}, user="dana", req_id="repeat") for _ in range(2))
    assert first.status == "success"
    assert again == first
    assert len(api.log) == 1


def test_a_repeat_may_write_a_whole_number_with_or_without_its_point(bot, api):
    first, again, other = (bot.call("pay", {"sleep": each}, req_id="number") for each in (0, 0.0, 0.01))
    assert (first.status, again, other.error.type, len(api.log)) == ("success", first, "Conflict", 1)


def test_a_req_id_outlives_the_result(fleet, bot, api):
    first = bot.call("pay", {"tag": "x"}, req_id="old")
    fleet.redis.delete(f"reach:done:{first.call_id}")
    again = bot.call("pay", {"tag": "x"}, req_id="old")
    assert (again.call_id, *outcome(again), again.error.retryable) == (first.call_id, "Expired", "yes", False)
    assert len(api.log) == 1


def test_a_req_id_with_another_tool_user_or_arguments_is_a_conflict(bot, api):
    first = bot.call("pay", {"tag": "x"}, user="dana", req_id="taken")
    for tool, tag, user in [("pay_again", "x", "dana"), ("pay", "y", "dana"), ("pay", "x", "omar")]:
        assert outcome(bot.call(tool, {"tag": tag}, user=user, req_id="taken")) == ("Conflict", "no")
    assert bot.call("pay", {"tag": "x"}, user="dana", req_id="taken") == first
    assert len(api.log) == 1


def test_a_req_id_may_be_used_again_only_if_nothing_ran(bot, api):
    api.script["x"] = [(429, {}), (503, {})]
    endings = [outcome(bot.call("pay", {"tag": "x"}, req_id="again")) for _ in range(3)]
    assert endings == [("RateLimited", "no"), ("UpstreamError", "unknown"), ("UpstreamError", "unknown")]
    assert len(api.log) == 2


def test_concurrent_repeats_share_one_call(fleet, api):
    calls = [("pay", {"sleep": 0.2})] * 10
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda _: call_all(fleet, calls, req_id="race"), range(4)))
    assert len({(each.call_id, each.status) for batch in batches for each in batch}) == 1
    assert (batches[0][0].status, len(api.log)) == ("success", 1)


def test_a_req_id_is_private_to_its_agent(fleet, bot, api):
    ours, theirs = (
        bot.call("pay", {"tag": "a"}, req_id="1"),
        fleet.client("other").call("pay", {"tag": "b"}, req_id="1"),
    )
    assert (ours.data, theirs.data) == ({"tag": "a"}, {"tag": "b"})


@pytest.mark.parametrize("lost", [{"request": b"lose-me"}, {"reply": b"lose-me"}], ids=["submit", "result"])
def test_a_client_that_loses_a_reply_still_gets_its_one_result(fleet, api, lost):
    with Proxy(fleet.url) as proxy, Reach(proxy.url, agent="bot") as bot:
        assert bot.call("pay").status == "success"
        happened = proxy.lose_reply(**lost)
        result = bot.call("pay", {"tag": "lose-me", "sleep": 0.5})
    assert happened.is_set()
    assert (result.status, result.attempts, len(api.seen("lose-me"))) == ("success", 1, 1)
    assert len(fleet.events(result.call_id)) == 1


def test_a_worker_that_loses_replies_runs_and_reports_each_write_once(own_fleet, proxy, api):
    own_fleet.worker(env={"REACH_REDIS_URL": proxy.url})
    bot = own_fleet.client()
    # The reply that starts the call, the one that confirms its report, and one on a connection gone mute.
    for tag, where, silent in [
        ("start", "reply", False),
        ("report", "request", False),
        ("mute", "reply", True),
    ]:
        happened = proxy.lose_reply(**{where: f'"tag":"{tag}"'.encode()}, silent=silent)
        result = bot.call("pay", {"tag": tag}, max_wait=PATIENCE)
        assert happened.wait(PATIENCE)
        assert (*outcome(result), result.attempts, len(api.seen(tag))) == ("success", "yes", 1, 1)
        assert len(own_fleet.events(result.call_id)) == 1


def test_a_lost_write_is_not_retried_because_a_later_deploy_calls_it_idempotent(own_fleet, api):
    old, bot = own_fleet.worker(), own_fleet.client()
    call_id = bot.submit("pay", {"hold": True}, max_wait=PATIENCE)
    api.wait_for()
    own_fleet.write(pointed_at(api, registry(write("pay", idempotent=True))), "next")
    own_fleet.worker(env={"REACH_REGISTRY": "next"})
    old_id = own_fleet.worker_id(old)
    old.kill()
    old.wait()
    own_fleet.redis.zadd("reach:workers", {old_id: 0})  # saves waiting for the lease to end
    assert (outcome(bot.wait(call_id, 20)), len(api.log)) == (("WorkerLost", "unknown"), 1)
