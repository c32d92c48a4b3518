"""A Celery chain goes on, whatever happens to the connection on which a worker continues it."""

from celery import Celery

from tests.fleet.support import pointed_at, registry, write
from tests.fleet.test_celery import task
from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.replicated import Replicated
from tests.support.upstream import Upstream


def run_chain(fleet, *tags):
    url = "redis://:{password}@{host}:{port}".format(**fleet.redis.get_connection_kwargs())
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        first, second = (task(app, "pay", {"tag": tag}) for tag in tags)
        return (first | second).delay().get(60)["status"]


def test_a_worker_sends_the_rest_of_a_chain_to_the_new_primary(tmp_path):
    """After a planned switch the old primary takes writes for ten seconds more, and then discards them."""
    with Upstream() as api, Fleet(tmp_path, pointed_at(api, registry(write("pay")))) as fleet:
        redis = Replicated(fleet)
        fleet.worker()
        assert run_chain(fleet, "a", "b") == "success"
        redis.sentinel.execute_command("SENTINEL", "FAILOVER", "main")
        redis.await_switch()
        assert run_chain(fleet, "c", "d") == "success"
        assert [each.tag for each in api.log] == ["a", "b", "c", "d"]


def test_a_lost_reply_is_not_stored_as_the_failure_of_a_write_that_ran(tmp_path):
    with (
        Upstream() as api,
        Fleet(tmp_path, pointed_at(api, registry(write("pay")))) as fleet,
        Proxy(fleet.url) as proxy,
    ):
        fleet.worker(env={"REACH_REDIS_URL": proxy.url})
        lost = proxy.lose_reply(b"celery-task-meta-lose-me", b"")
        with Celery(broker=fleet.url, backend=fleet.url, set_as_current=False) as app:
            first, second = (task(app, "pay", {"tag": tag}) for tag in "ab")
            last = (first.set(task_id="lose-me") | second).delay()
            assert lost.wait(30)
            assert last.parent.get(60)["status"] == last.get(60)["status"] == "success"
        assert [each.tag for each in api.log] == ["a", "b"]
