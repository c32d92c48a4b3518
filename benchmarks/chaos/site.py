"""A whole deployment on loopback, with a proxy before Redis and another before the gateway."""

from contextlib import contextmanager

from benchmarks.chaos.traffic import REGISTRY
from reach_workers import AsyncReach
from tests.fleet.support import PATIENCE, pointed_at
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream


class Site:
    def __init__(self, fleet, api, database, redis_proxy):
        self.fleet, self.api, self.database, self.redis_proxy = fleet, api, database, redis_proxy
        fleet.env |= {
            "REACH_REDIS_URL": redis_proxy.url,
            "REACH_DATABASE_URL": database.url(),
            "REACH_SECRET_KEY": "a key for one chaos run, and for nothing else",
        }
        self.keepers = [fleet.keeper() for _ in range(2)]
        self.workers = fleet.workers(2)
        self.gateway = Gateway(fleet)
        self.gateway_proxy = Proxy(self.gateway.url + "/")

    def clients(self):
        over_http = AsyncReach(self.gateway_proxy.url, key=self.gateway.key())
        return [AsyncReach(self.redis_proxy.url, agent="bot"), over_http]

    def new_worker(self):
        """Does not ask Redis whether it is up, since Redis may be the next fault's victim."""
        process = self.fleet.spawn("worker")
        eventually(lambda: "worker_started" in process.log.read_text(), PATIENCE)
        return process


@contextmanager
def running_site(folder):
    with (
        Upstream() as api,
        Postgres() as database,
        Fleet(folder, pointed_at(api, REGISTRY)) as fleet,
        Proxy(fleet.url) as redis_proxy,
    ):
        site = Site(fleet, api, database, redis_proxy)
        with site.gateway_proxy:
            yield site
