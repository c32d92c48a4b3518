import pytest
import redis

from reach_workers.devstack.redis_server import LocalRedis
from tests.keeper.support import Site
from tests.store.support import database_url, postgres  # noqa: F401


@pytest.fixture(scope="session")
def keeper_redis(tmp_path_factory):
    server = LocalRedis(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def open_site(tmp_path, keeper_redis):
    with redis.Redis.from_url(keeper_redis.start()) as client:
        client.flushall()
    return lambda url: Site(tmp_path, keeper_redis.url, url)


@pytest.fixture
def site(open_site, tmp_path):
    with open_site(f"sqlite:///{tmp_path / 'audit.db'}") as opened:
        yield opened


@pytest.fixture
def each_site(open_site, database_url):  # noqa: F811
    """On each of the two databases."""
    with open_site(database_url) as opened:
        yield opened
