"""A second project that is pointed at a fleet's Redis is refused, and changes nothing."""

import pytest

from tests.fleet.support import pointed_at, read, registry
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.upstream import Upstream

PROCESSES = [("worker",), ("keeper", "--metrics-port", "0"), ("gateway", "--port", "0")]


@pytest.fixture(scope="module")
def api():
    with Upstream() as api:
        yield api


@pytest.fixture(scope="module")
def first(api, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("first"), pointed_at(api, registry(read("orders")))) as fleet:
        fleet.keeper()
        fleet.worker()
        Gateway(fleet).post_call("orders").raise_for_status()
        fleet.audit()
        yield fleet


@pytest.fixture(scope="module")
def second(api, first, tmp_path_factory):
    root = tmp_path_factory.mktemp("second")
    env = {
        "REACH_REDIS_URL": first.url,
        "REACH_DATABASE_URL": f"sqlite:///{root}/.reach/reach.db",
        "REACH_SECRET_KEY": "the-second-project-has-a-key-of-its-own",
    }
    with Fleet(root, pointed_at(api, registry(read("tickets"))), env) as fleet:
        yield fleet


def assert_refused(fleet, first, command, cause, env=None):
    def shared():
        values = first.redis.mget("reach:catalog", "reach:keys", "reach:public-url")
        return values, first.redis.hgetall("reach:fleet"), first.redis.zcard("reach:workers")

    before = shared()
    done = fleet.run(*command, env=env, timeout=60)
    assert done.returncode != 0
    assert "belongs to another fleet" in done.stderr
    assert cause in done.stderr
    assert shared() == before


@pytest.mark.parametrize("command", PROCESSES, ids=lambda each: each[0])
def test_another_projects_process_is_refused(first, second, api, command):
    assert_refused(second, first, command, "REACH_SECRET_KEY")
    seen = len(api.log)
    assert first.client().call("orders").status == "success"
    assert [each.path for each in api.log[seen:]] == ["/orders"]


def test_a_worker_without_a_key_is_told_apart_by_its_tools(first, second):
    assert_refused(second, first, ["worker"], "such as orders", {"REACH_SECRET_KEY": ""})


def test_staging_is_told_apart_by_its_name(first):
    staging = {"REACH_REDIS_URL": first.url, "REACH_FLEET": "staging"}
    assert_refused(first, first, ["worker"], "REACH_FLEET=staging", staging)


def test_a_redis_that_the_first_release_used_goes_only_to_its_own_project(first, second):
    first.redis.delete("reach:fleet")
    assert_refused(second, first, PROCESSES[0], "such as orders")
    assert_refused(second, first, PROCESSES[1], "REACH_DATABASE_URL")
    settings = first.settings
    own = {"REDIS_URL": first.url, "DATABASE_URL": settings.database_url, "SECRET_KEY": settings.secret_key}
    first.keeper({f"REACH_{name}": value for name, value in own.items()})
    eventually(lambda: first.redis.hget("reach:fleet", "key"))


def test_adopting_lets_a_renamed_fleet_in_with_a_new_registry(first, second, api):
    renamed = {"REACH_FLEET": "support", "REACH_SECRET_KEY": ""}
    assert second.run("adopt", env=renamed).returncode == 0
    second.spawn("worker", env=renamed)
    bot = first.client()
    eventually(lambda: bot.call("tickets").status == "success", 60)
    assert api.seen(path="/tickets")
