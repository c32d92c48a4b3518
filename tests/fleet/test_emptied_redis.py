"""Redis comes back without its data, and the keeper repairs what the database allows."""

import shutil
import urllib.request

from reach_workers.catalog.definitions import Rate
from reach_workers.devstack.system import free_port
from tests.fleet.support import AGENT, PATIENCE, let_time_pass, outcome, read, registry, write
from tests.support.fleet import eventually

REGISTRY = registry(
    read("look"), write("send"), write("refund"), agents={"bot": AGENT | {"auto_approve": ["send"]}}
)


def test_pauses_and_overrides_come_back_and_lost_calls_are_closed_once(own_fleet, api):
    fleet, bot = own_fleet, own_fleet.client()
    keeper, _ = fleet.keeper(), fleet.worker()
    fleet.ledger("override", "send", "dana", paused=True)
    fleet.ledger("override", "look", "dana", rate_limit=(Rate(count=2, seconds=3600),))
    rejected, *parked = (bot.call("refund", {"tag": str(n)}).call_id for n in range(6))
    fleet.ledger("decide", rejected, "dana", False)
    assert len(fleet.audit("event = 'approval_requested'")) == 6
    fleet.stop(keeper)
    let_time_pass(0.5)  # for a tick, at which the worker sees the overrides

    fleet.kill_redis()
    shutil.rmtree(fleet.root / ".reach" / "redis" / "appendonlydir")
    fleet.start_redis()
    eventually(lambda: fleet.redis.exists("reach:catalog"))
    early = eventually(lambda: (result := bot.call("send", max_wait=0.5)).error.type == "Expired" and result)
    assert "no keeper has restored" in early.error.message
    assert "No call starts until" in fleet.run("status").stdout
    held = bot.submit("look", max_wait=PATIENCE)
    fleet.ledger("override", "send", "dana", concurrency=1)

    port = free_port(0)
    fleet.spawn("keeper", "--metrics-port", str(port))
    fleet.keeper()
    assert bot.wait(held, PATIENCE).status == "success"
    assert outcome(bot.call("send", max_wait=0.2)) == ("Expired", "no")
    assert [bot.call("look", max_wait=1).status for _ in range(2)] == ["success", "error"]
    assert [each.path for each in api.log] == ["/look"] * 2

    endings = fleet.audit("event = 'finished' AND tool_name = 'refund'")
    assert sorted((row["call_id"], row["error_type"], row["executed"]) for row in endings) == sorted(
        [(rejected, "Rejected", "no"), *((each, "Unavailable", "unknown") for each in parked)]
    )
    (emptied,) = fleet.audit("event = 'redis_emptied'")
    assert '"lost_calls":5' in emptied["detail"]
    assert fleet.run("audit", "verify").returncode == 0
    assert "Redis was emptied in the last hour" in fleet.run("status").stdout
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        assert b"\nreach_redis_emptied 1.0" in page.read()


def test_a_worker_that_starts_with_the_emptied_redis_does_not_run_a_paused_tool(own_fleet, api):
    fleet = own_fleet
    keeper, worker = fleet.keeper(), fleet.worker()
    fleet.ledger("override", "send", "dana", paused=True)
    assert len(fleet.audit("event = 'limits_changed'")) == 1
    assert [fleet.stop(each) for each in (keeper, worker)] == [0, 0]
    fleet.redis.flushall()

    fleet.worker()
    assert "no keeper has restored" in fleet.client().call("send", max_wait=0.2).error.message
    fleet.keeper()
    assert fleet.client().call("look", max_wait=PATIENCE).status == "success"
    assert (fleet.tool_status("send").paused, [each.path for each in api.log]) == (True, ["/look"])
