"""What each database gives back to an emptied Redis."""

import json

from tests.keeper.support import event
from tests.support.fleet import eventually

PAUSED = {"paused": True}


def test_a_pause_comes_back_and_every_open_call_is_closed_once(each_site):
    site = each_site
    site.keeper().ready()
    site.redis.hset("reach:overrides", "orders.get", json.dumps(PAUSED))
    kinds = ("approval_requested", "connection_requested", "retried")
    site.publish(*(event(kind, kind) for kind in kinds), event("ended", "approval_requested"), event("ended"))
    site.stored()

    site.redis.flushall()
    eventually(lambda: any(each["event"] == "redis_emptied" for each in site.stored()))
    assert json.loads(site.redis.hget("reach:overrides", "orders.get")) == PAUSED
    endings = [(each["call_id"], each["executed"]) for each in site.stored() if each["event"] == "finished"]
    assert sorted(endings) == sorted([("ended", "yes"), *((kind, "unknown") for kind in kinds)])
    assert site.store.verify()["ok"]
