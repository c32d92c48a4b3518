"""After a planned switch the old primary takes writes for ten seconds more, and then discards them."""

from celery import Celery

from tests.fleet.support import pointed_at, registry, write
from tests.fleet.test_celery import task
from tests.support.fleet import Fleet
from tests.support.replicated import Replicated
from tests.support.upstream import Upstream


def run_chain(fleet, *tags):
    url = "redis://:{password}@{host}:{port}".format(**fleet.redis.get_connection_kwargs())
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        first, second = (task(app, "pay", {"tag": tag}) for tag in tags)
        return (first | second).delay().get(60)["status"]


def test_a_worker_sends_the_rest_of_a_chain_to_the_new_primary(tmp_path):
    with Upstream() as api, Fleet(tmp_path, pointed_at(api, registry(write("pay")))) as fleet:
        redis = Replicated(fleet)
        fleet.worker()
        assert run_chain(fleet, "a", "b") == "success"
        redis.sentinel.execute_command("SENTINEL", "FAILOVER", "main")
        redis.await_switch()
        assert run_chain(fleet, "c", "d") == "success"
        assert [each.tag for each in api.log] == ["a", "b", "c", "d"]
