"""Every outcome reaches the audit exactly once, and under pressure only new calls are refused."""

from collections import Counter

from tests.fleet.support import PATIENCE, call_all, outcome, read, registry, write
from tests.support.fleet import eventually

REGISTRY = registry(
    read("look"),
    write("pay"),
    agents={"reader": {"scopes": ["look"]}},
    python="""
    @tool(level="L1")
    async def big() -> str:
        "Returns a megabyte."
        return "x" * 2**20
    """,
)


def test_each_outcome_has_one_row(own_fleet, api):
    fleet, bot = own_fleet, own_fleet.client()
    fleet.keeper()
    fleet.worker()
    api.script["retried"], api.script["failed"] = [(503, {})], [(400, {})]
    rejected, cancelled = (
        bot.submit("pay", {"tag": tag}, user="dana", require_confirmation=True) for tag in "ab"
    )
    fleet.ledger("decide", rejected, "dana", False)
    results = [
        bot.call("look", {"tag": "retried"}),
        bot.call("look", {"tag": "failed"}),
        bot.call("pay", req_id="once"),
        bot.call("pay", req_id="once"),
        bot.call("look", req_id="once"),
        bot.call("invented"),
        bot.call("look", {"invented": 1}),
        bot.call("look", max_wait=-1),
        fleet.client("reader").call("pay"),
        bot.wait(rejected),
        bot.cancel(cancelled),
    ]
    fleet.ledger("override", "look", "root", paused=True)
    results.append(bot.call("look", max_wait=0.1))

    rows = fleet.audit("event = 'finished'")
    audited = Counter((row["call_id"], row["error_type"] or row["status"], row["executed"]) for row in rows)
    assert audited == Counter({(each.call_id, *outcome(each)) for each in results})
    assert len({outcome(each) for each in results}) == 9
    assert [row["call_id"] for row in fleet.audit("event = 'retried'")] == [results[0].call_id]


def test_near_maxmemory_new_calls_are_refused_and_accepted_ones_are_kept(own_fleet, api):
    fleet, bot = own_fleet, own_fleet.client()
    worker = fleet.worker()
    fleet.redis.config_set("maxmemory", "16mb")
    fleet.ledger("override", "pay", "root", paused=True)
    results = call_all(fleet, [("pay", {"tag": f"{n:<100000}"}) for n in range(200)], wait=0)
    accepted = [each.call_id for each in results if not each.error]
    assert len(accepted) > 10
    assert {(*outcome(each), each.error.retryable) for each in results if each.error} == {
        ("Overloaded", "no", True)
    }

    # Redis now refuses ordinary writes, and no keeper is there to make room.
    fleet.redis.config_set("maxmemory", "2mb")
    fleet.ledger("override", "pay", "root", paused=False)
    assert {bot.wait(call_id, PATIENCE).status for call_id in accepted} == {"success"}
    assert len(api.log) == len(accepted)
    assert fleet.ledger("consumes", fleet.worker_id(worker), PATIENCE)

    fleet.redis.config_set("maxmemory", "16mb")
    fleet.keeper()
    audited = Counter(row["call_id"] for row in fleet.audit("event = 'finished'"))
    assert audited == Counter(each.call_id for each in results)
    eventually(lambda: bot.call("pay").status == "success")


def test_old_results_make_room_for_new_ones(own_fleet):
    own_fleet.worker()
    own_fleet.redis.config_set("maxmemory", "32mb")
    own_fleet.keeper()
    bot, results = own_fleet.client(), []
    # More than Redis could hold at once; a refusal only means waiting for the keeper or the sweep.
    for _ in range(40):
        results.append(eventually(lambda: (result := bot.call("big")).data and result, PATIENCE))
    assert eventually(lambda: bot.wait(results[0].call_id).data_expired)
    assert outcome(bot.wait(results[0].call_id)) == ("Expired", "yes")


def test_a_redis_that_could_forget_its_last_writes_is_pointed_out(own_fleet, caplog):
    own_fleet.ledger("check")
    assert not caplog.text
    own_fleet.redis.config_set("appendfsync", "everysec")
    own_fleet.ledger("check")
    assert "appendfsync always" in caplog.text


def test_a_worker_refuses_a_redis_that_evicts(own_fleet):
    own_fleet.redis.config_set("maxmemory-policy", "allkeys-lru")
    ended = own_fleet.run("worker", timeout=PATIENCE)
    assert ended.returncode != 0
    assert "noeviction" in ended.stderr
