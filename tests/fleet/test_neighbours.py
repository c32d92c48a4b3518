"""One agent's memory, and one operator's override, leave the other limits as they were."""

import pytest

from reach_workers.catalog.definitions import Rate
from tests.fleet.support import AGENT, PATIENCE, outcome, pointed_at, read, registry, write
from tests.support.fleet import Fleet, eventually

CAREFUL = AGENT | {"auto_approve": ["send"]}
REGISTRY = registry(
    read("look"),
    read("scarce", rate_limit=["10/s", "3/h"]),
    write("send"),
    write("refund"),
    agents={"bot": CAREFUL, "other": CAREFUL},
)
LARGE = "x" * 200_000


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, shared_api):
    files = pointed_at(shared_api, REGISTRY)
    with Fleet(tmp_path_factory.mktemp("fleet"), files, redis_args=["--maxmemory", "24mb"]) as fleet:
        fleet.keeper()
        fleet.worker()
        yield fleet


@pytest.mark.parametrize("tool", ["refund", "send"], ids=["awaiting approval", "behind a pause"])
def test_an_agent_that_parks_large_calls_shuts_out_only_itself(fleet, api, bot, tool):
    fleet.ledger("override", "send", "dana", paused=True)
    parked = []
    while not (result := bot.call(tool, {"tag": f"{len(parked)}{LARGE}"}, wait=0, max_wait=600)).done:
        parked.append(result.call_id)
        if len(parked) % 5 == 0:
            eventually(lambda: not fleet.redis.xlen("reach:events"))
    assert outcome(result) == ("Overloaded", "no")
    assert "share" in result.error.message
    assert len(parked) > 20

    other = fleet.client("other")
    asked = [other.call("refund", {"tag": f"{n}{LARGE}"}) for n in range(3)]
    assert {each.status for each in asked} == {"need_approval"}
    assert [client.call("look").status for client in (other, bot)] == ["success"] * 2
    assert [each.path for each in api.log] == ["/look"] * 2
    assert "Memory held by waiting calls: bot" in fleet.run("status").stdout
    assert fleet.ledger("status").memory[0].share_used > 0.8

    for each in asked:
        other.cancel(each.call_id)
    for call_id in parked:
        bot.cancel(call_id)
    assert fleet.ledger("status").memory == []
    fleet.audit()


def test_bytes_that_an_older_worker_did_not_give_back_are_found(fleet, bot):
    call_id = bot.call("refund").call_id
    charges = {key: fleet.redis.hgetall(key) for key in ("reach:held", "reach:held-by-call")}
    bot.cancel(call_id)
    for key, fields in charges.items():
        fleet.redis.hset(key, mapping=fields)
    eventually(lambda: not fleet.ledger("status").memory)


def test_lowering_one_rate_loosens_no_other_and_a_reset_forgets_no_count(fleet, api, bot):
    def call_five_times():
        return [bot.call("scarce", max_wait=PATIENCE).status for _ in range(5)]

    assert call_five_times().count("success") == 3
    assert "5/s 3/h" in fleet.run("limits", "set", "scarce", "--rate-limit", "5/s").stdout
    call_five_times()
    fleet.ledger("override", "scarce", "dana", rate_limit=(Rate(count=20, seconds=60),))
    assert {rate.count for rate in fleet.tool_status("scarce").limits.rate_limit} == {20, 5, 3}
    fleet.ledger("override", "scarce", "dana", reset=True)
    call_five_times()
    assert len(api.log) == 3
