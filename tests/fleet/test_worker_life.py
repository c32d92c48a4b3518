"""What a worker serves, and how it stops."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from tests.fleet.support import (
    PATIENCE,
    call_all,
    is_alive,
    let_time_pass,
    outcome,
    pointed_at,
    read,
    registry,
    sandbox_pids,
    upstream,
    write,
)
from tests.support.fleet import Fleet, eventually
from tests.support.upstream import most_at_once

REGISTRY = registry(read("shop.look"), write("shop.pay"), read("crm.look"))
PARENT = """
@tool(calls=["shop.*"], timeout_seconds=90)
async def parent(ctx: Context) -> str:
    "Looks, then pays."
    await ctx.call("shop.look", {"hold": True})
    return (await ctx.call("shop.pay")).status
"""


def begin_draining(worker, number=signal.SIGTERM):
    worker.send_signal(number)
    eventually(lambda: "worker_draining" in worker.log.read_text())


def test_a_worker_serves_only_its_tools_but_publishes_all(own_fleet):
    own_fleet.worker("--tools", "shop.*", "--exclude", "*.pay")
    bot = own_fleet.client()
    assert bot.call("shop.look").status == "success"
    others = call_all(own_fleet, [("shop.pay", {}), ("crm.look", {})], max_wait=0.5)
    assert [outcome(each) for each in others] == [("Expired", "no")] * 2
    assert "no worker" in others[0].error.message
    assert [own_fleet.tool_status(name).workers for name in ("shop.look", "shop.pay")] == [1, 0]


def test_a_glob_that_matches_nothing_is_an_error(own_fleet):
    ended = own_fleet.run("worker", "--tools", "shpo.*", timeout=PATIENCE)
    assert ended.returncode != 0
    assert "shpo.*" in ended.stderr


def test_sigterm_finishes_running_calls_and_takes_no_new_ones(own_fleet, api):
    worker, bot = own_fleet.worker(), own_fleet.client()
    running = bot.submit("shop.pay", {"hold": True})
    api.wait_for()
    sandboxes = sandbox_pids(worker)
    begin_draining(worker)
    later = bot.submit("shop.pay", max_wait=PATIENCE)
    api.release()
    assert worker.wait(PATIENCE) == 0
    assert (bot.wait(running, 0).status, outcome(bot.wait(later, 0))) == ("success", ("pending", "no"))
    assert own_fleet.ledger("status").workers == []
    assert not any(map(is_alive, sandboxes))
    bot.cancel(later)


def test_a_rolling_deploy_lets_long_writes_finish_and_moves_long_reads(own_fleet, api):
    old, bot = own_fleet.worker(), own_fleet.client()
    writes = [bot.submit("shop.pay", {"tag": f"pay-{n}", "hold": True}) for n in range(3)]
    look = bot.submit("shop.look", {"tag": "look", "hold": True})
    api.wait_for(count=4)
    begin_draining(old)
    own_fleet.worker()
    assert "draining" in own_fleet.run("status").stdout
    api.wait_for("look", count=2)  # after 20 s, which is several leases
    let_time_pass(1)
    assert "Waiting for shop.pay (3 calls), shop.look, for at most" in old.log.read_text()
    api.release()
    assert {outcome(bot.wait(each, PATIENCE)) for each in [*writes, look]} == {("success", "yes")}
    assert sorted(each.tag for each in api.seen(path="/shop.pay")) == ["pay-0", "pay-1", "pay-2"]
    assert old.wait(PATIENCE) == 0


def test_a_flag_bounds_the_drain(own_fleet, api):
    worker, bot = own_fleet.worker("--drain-seconds", "1"), own_fleet.client()
    call_id = bot.submit("shop.pay", {"hold": True})
    api.wait_for()
    assert own_fleet.stop(worker) == 0
    assert outcome(bot.wait(call_id, 0)) == ("WorkerLost", "unknown")
    assert len(api.log) == 1


def test_a_draining_worker_leaves_a_wait_for_a_result_to_the_next(own_fleet):
    worker, bot = own_fleet.worker("--tools", "crm.*"), own_fleet.client()
    awaited = bot.submit("shop.look", max_wait=PATIENCE)
    waiting = bot.submit("reach.wait_result", {"call_id": awaited}, max_wait=PATIENCE)
    eventually(lambda: bot.wait(waiting, 0).attempts)
    begin_draining(worker)
    assert worker.wait(PATIENCE) == 0
    own_fleet.worker()
    result = bot.wait(waiting, PATIENCE)
    assert (result.data, result.attempts) == ({"tag": ""}, 2)


def test_celery_is_heard_while_draining_and_a_second_ctrl_c_ends_the_worker(own_fleet, api):
    worker, bot = own_fleet.worker(), own_fleet.client()
    revoked, _ = (bot.submit("shop.pay", {"hold": True}) for _ in range(2))
    api.wait_for(count=2)
    with Celery(broker=own_fleet.url, set_as_current=False) as app:
        eventually(lambda: app.control.ping(timeout=2, limit=1), PATIENCE)
        begin_draining(worker, signal.SIGINT)
        app.control.revoke(revoked, terminate=True)
    assert outcome(bot.wait(revoked, PATIENCE)) == ("Cancelled", "unknown")
    worker_id = own_fleet.worker_id(worker)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(PATIENCE) == 1
    assert "worker_stopped" not in [
        json.loads(line)["action"] for line in worker.log.read_text().splitlines()
    ]
    own_fleet.ledger("operate", "leave", worker=worker_id)  # sooner than its lease would run out


def test_sigterm_ends_a_worker_although_celery_waits_on_a_silent_connection(own_fleet, proxy):
    worker = own_fleet.worker(env={"REACH_REDIS_URL": proxy.url})
    with Celery(broker=own_fleet.url, set_as_current=False) as app:
        eventually(lambda: app.control.ping(timeout=2, limit=1), PATIENCE)
    assert proxy.lose_reply(request=b"worker.heartbeat", silent=True).wait(PATIENCE)
    assert own_fleet.stop(worker, PATIENCE) == 0


def test_a_draining_worker_still_runs_the_children_of_its_calls(own_fleet, api):
    own_fleet.write({"tools.py": registry(python=PARENT)["tools.py"]})
    worker, bot = own_fleet.worker(), own_fleet.client()
    call_id = bot.submit("parent")
    api.wait_for()
    begin_draining(worker)
    api.release()
    assert bot.wait(call_id, PATIENCE).data == "success"
    assert worker.wait(PATIENCE) == 0


def test_sigterm_under_load_loses_no_call_and_no_celery_message(own_fleet, api):
    workers = own_fleet.workers(3)
    request = {"tool_name": "shop.pay", "agent_id": "bot", "max_wait": PATIENCE}
    bot, ids = own_fleet.client(), []
    with Celery(broker=own_fleet.url, set_as_current=False) as app:
        for worker in workers[:2]:
            api.wait_for(count=len(ids))
            for n in range(100):
                ids.append(app.send_task("reach.call", kwargs=request, queue="reach.shop.pay").id)
                ids.append(bot.submit("shop.pay", max_wait=PATIENCE))
                if n == 50:
                    worker.send_signal(signal.SIGTERM)
            assert worker.wait(PATIENCE) == 0
    api.wait_for(count=len(ids))
    assert {outcome(bot.wait(call_id, PATIENCE)) for call_id in ids} == {("success", "yes")}
    assert len(api.log) == len(ids)


def test_a_purged_queue_loses_no_accepted_call(own_fleet):
    own_fleet.stop(own_fleet.worker())
    bot = own_fleet.client()
    ids = [bot.submit("shop.pay", max_wait=PATIENCE) for _ in range(5)]
    assert own_fleet.redis.delete("reach.shop.pay")
    own_fleet.worker()
    assert {bot.wait(call_id, PATIENCE).status for call_id in ids} == {"success"}


def test_a_worker_with_many_tools_hears_each_of_them(own_fleet, api):
    tools = [read(f"t{n}", upstream="all") for n in range(300)]
    own_fleet.write(pointed_at(api, registry(*tools, upstreams={"all": upstream()})))
    own_fleet.worker()
    bot = own_fleet.client()
    assert bot.call("t0").status == "success"
    # More tools than count as busy, and a wait that is shorter than a blocking pop.
    for _ in range(2):
        assert {bot.call(f"t{n}", max_wait=10).status for n in range(0, 300, 6)} == {"success"}


def test_a_worker_removes_the_private_folders_that_a_killed_one_left(own_fleet, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    env = {"TMPDIR": str(temp)}
    killed = own_fleet.worker("--tools", "shop.*", env=env)
    own_fleet.worker("--tools", "crm.*", env=env)
    bot = own_fleet.client()
    assert bot.call("crm.look").status == "success"
    in_use = set(temp.iterdir())
    assert bot.call("shop.look").status == "success"
    killed.kill()
    killed.wait()
    for folder in temp.iterdir():
        os.utime(folder, (0, 0))
    assert set(temp.iterdir()) > in_use > set()

    own_fleet.worker(env=env)
    eventually(lambda: set(temp.iterdir()) == in_use)


def test_a_worker_never_runs_more_of_a_tool_than_its_per_worker(tmp_path, api):
    def calls_in_a_row(bot):
        return [bot.call("narrow", {"sleep": 0.002 * (number % 3)}) for number in range(60)]

    with Fleet(tmp_path, pointed_at(api, registry(read("narrow", per_worker=2)))) as fleet:
        fleet.worker()
        with ThreadPoolExecutor(3) as threads:
            rows = list(threads.map(calls_in_a_row, [fleet.client() for _ in range(3)]))
    assert {(each.status, each.attempts) for row in rows for each in row} == {("success", 1)}
    assert len(api.log) == 180 and most_at_once(api.log) <= 2
