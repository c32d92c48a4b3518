"""Workers and clients come through restarts, resets and outages of Redis."""

import signal

from celery import Celery

from reach_workers import Reach
from reach_workers.ledger.worker_session import LEASE_SECONDS
from tests.fleet.support import PATIENCE, call_all, let_time_pass, outcome, read, registry, write
from tests.support.fleet import eventually, freeze

REGISTRY = registry(read("look"), write("pay"))


def test_a_worker_consumes_again_after_each_restart(own_fleet):
    worker_id, bot = own_fleet.worker_id(own_fleet.worker()), own_fleet.client()
    for _ in range(3):
        own_fleet.kill_redis()
        own_fleet.start_redis()
        assert own_fleet.ledger("consumes", worker_id, PATIENCE)
        assert bot.call("pay").status == "success"


def test_connections_that_are_reset_again_and_again_lose_and_repeat_nothing(own_fleet, proxy, api):
    own_fleet.worker(env={"REACH_REDIS_URL": proxy.url})
    ids = [each.call_id for each in call_all(own_fleet, [("pay", {"sleep": 0.03})] * 300, wait=0)]
    for seen in range(20, 280, 20):
        api.wait_for(count=seen)
        proxy.cut()
    with Reach(proxy.url, agent="bot") as bot:
        assert {outcome(bot.wait(call_id, PATIENCE)) for call_id in ids} == {("success", "yes")}
    assert sorted(each.headers["Idempotency-Key"] for each in api.log) == sorted(ids)


def test_the_health_check_fails_for_a_live_process_that_does_not_consume(own_fleet):
    worker = own_fleet.worker()
    worker_id = own_fleet.worker_id(worker)
    assert own_fleet.ledger("consumes", worker_id, PATIENCE)
    freeze(worker.pid)
    assert not own_fleet.ledger("consumes", worker_id, 0.5)
    worker.send_signal(signal.SIGCONT)
    assert own_fleet.ledger("consumes", worker_id, PATIENCE)


def test_after_an_outage_longer_than_a_lease_workers_get_time_to_renew(own_fleet, proxy, api):
    own_fleet.worker(env={"REACH_REDIS_URL": proxy.url})
    bot = own_fleet.client()
    call_id = bot.submit("pay", {"hold": True})
    api.wait_for()
    proxy.refusing = True
    own_fleet.kill_redis()
    api.release()
    let_time_pass(LEASE_SECONDS + 0.5)
    own_fleet.start_redis()
    own_fleet.ledger("tick")
    proxy.refusing = False
    assert outcome(bot.wait(call_id, PATIENCE)) == ("success", "yes")


def test_an_emptied_redis_gets_its_catalog_back(own_fleet, api):
    own_fleet.worker()
    bot = own_fleet.client()
    forgotten = bot.submit("look", {"hold": True})
    api.wait_for()
    own_fleet.redis.flushall()
    eventually(lambda: own_fleet.redis.exists("reach:catalog"))
    assert bot.call("look").status == "success"
    assert outcome(bot.wait(forgotten, PATIENCE)) == ("NotFound", "unknown")


def test_a_worker_stops_when_told_to_while_redis_is_away(own_fleet):
    worker = own_fleet.worker()
    own_fleet.kill_redis()
    eventually(lambda: "redis_away" in worker.log.read_text())
    assert own_fleet.stop(worker, PATIENCE) == 0
    own_fleet.start_redis()


def test_a_worker_started_before_redis_waits_for_it(own_fleet):
    own_fleet.kill_redis()
    worker = own_fleet.spawn("worker")
    eventually(lambda: "redis_away" in worker.log.read_text(), PATIENCE)
    own_fleet.start_redis()
    eventually(lambda: own_fleet.redis.exists("reach:catalog"), PATIENCE)
    assert own_fleet.client().call("look").status == "success"


def test_celery_messages_in_a_lost_reply_are_not_lost(own_fleet, proxy, api):
    request = {"tool_name": "pay", "agent_id": "bot", "max_wait": PATIENCE}
    with Celery(broker=own_fleet.url, backend=own_fleet.url, set_as_current=False) as app:
        sent = [app.send_task("reach.call", kwargs=request, queue="reach.pay") for _ in range(10)]
        happened = proxy.lose_reply(request=b"FCALL", reply=sent[-1].id.encode())
        own_fleet.worker(env={"REACH_REDIS_URL": proxy.url})
        assert {each.get(PATIENCE)["status"] for each in sent} == {"success"}
    assert (happened.is_set(), len(api.log)) == (True, 10)
