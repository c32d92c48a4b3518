"""A whole deployment on loopback: a platform and two teams, with proxies before Redis and the gateway."""

import copy
import os
import time
from contextlib import contextmanager
from unittest.mock import patch

import httpx
from celery import Celery

from benchmarks.chaos.planted import UpstreamWithTokens, leaks_in_files, new_secret
from benchmarks.chaos.redis_pair import RedisPair
from benchmarks.chaos.registries import PLATFORM, SECRETS, TEAMS
from benchmarks.chaos.traffic import USERS
from reach_workers import AsyncReach
from reach_workers.connections.oauth import new_tokens, stated_client
from reach_workers.devstack.system import free_port
from reach_workers.store import AuditStore
from reach_workers.store.connections import Connection
from tests.fleet.support import PATIENCE, pointed_at
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy


class Site:
    def __init__(self, fleet, api, database, redis):
        self.fleet, self.api, self.database, self.redis = fleet, api, database, redis
        self._teams = {name: self._team(name, files) for name, files in TEAMS.items()} | {"platform": fleet}
        fleet.env |= {"REACH_DATABASE_URL": database.url(), "REACH_SECRET_KEY": new_secret("fleet")}
        self.keepers = [self.new_keeper() for _ in range(2)]
        self.workers = [self._spawn_worker(team) for team in ("platform", "platform", *TEAMS)]
        self.gateway = Gateway(fleet)
        self.gateway_proxy = Proxy(self.gateway.url + "/")
        for process in self.workers:
            _await_start(process)
        self.celery = {node: _celery_app(node.url) for node in redis.nodes}
        self.leaks_in_redis, self.unclean_exits = set(), []
        self._connect_users()

    def clients(self, agent):
        over_http = AsyncReach(self.gateway_proxy.url, key=self.gateway.key(agent))
        return [AsyncReach(self.fleet.url, agent=agent), over_http]

    def new_worker(self, team):
        return _await_start(self._spawn_worker(team))

    def new_keeper(self):
        port = free_port(0)
        process = self.fleet.spawn("keeper", "--metrics-port", str(port))
        process.metrics_url = f"http://127.0.0.1:{port}/metrics"
        return process

    def metrics(self):
        def scrape(keeper):
            try:
                return (
                    httpx.get(keeper.metrics_url, timeout=PATIENCE, trust_env=False).raise_for_status().text
                )
            except httpx.ConnectError:  # it has only just been started
                return None

        return [eventually(lambda each=each: scrape(each), PATIENCE) for each in self.keepers]

    def search_redis(self):
        """Its append-only files hold every value since they were last rewritten, as a failover does."""
        for node in self.redis.nodes:
            self.leaks_in_redis.update(leaks_in_files(node.folder.glob("appendonlydir/*")))

    def _team(self, name, files):
        """The same fleet, seen from a folder of the team's own, without the database and the secret key."""
        team = copy.copy(self.fleet)
        team.root, team.env = self.fleet.root / name, self.fleet.env | {"REACH_TEAM": name}
        team.write(pointed_at(self.api, files))
        return team

    def _spawn_worker(self, team):
        process = self._teams[team].spawn("worker", env={name: new_secret(team) for name in SECRETS[team]})
        process.team = team
        return process

    def _connect_users(self):
        """With tokens that have expired, so that each user's first call refreshes theirs."""
        upstreams = {"mail", "books", "desk"}
        eventually(
            lambda: (found := self.fleet.ledger("catalog")) and upstreams <= set(found.upstreams), PATIENCE
        )
        provider_id = self.fleet.ledger("catalog").upstreams["mail"].provider
        with AuditStore.open(self.fleet.settings) as store:
            client = stated_client(eventually(lambda: store.connections.provider(provider_id), PATIENCE))
            for user in USERS:
                tokens = new_tokens(new_secret(user, time.time()), new_secret(user), expires_in=0.001)
                connection = Connection("mail", user, provider_id, frozenset({"bot"}), tokens, client)
                store.connections.add(connection, "chaos", keep_agents=False)


def _await_start(worker):
    """Does not ask Redis whether it is up, since Redis may be the next fault's victim."""
    eventually(lambda: "worker_started" in worker.log.read_text() or worker.poll() is not None, PATIENCE)
    assert worker.poll() is None, f"A worker did not start:\n{worker.log.read_text()[-3000:]}"
    return worker


def _celery_app(url):
    app = Celery(broker=url, set_as_current=False)
    app.conf.broker_transport_options = {"max_retries": 0}
    return app


@contextmanager
def running_site(folder, redis_args=()):
    files = {"REACH_FILES_URL": str(folder.resolve() / "files")}
    with (
        patch.dict(os.environ, files),  # for this process's own clients
        UpstreamWithTokens() as api,
        Postgres() as database,
        Fleet(folder, pointed_at(api, PLATFORM), files) as fleet,
        RedisPair(fleet, redis_args) as redis,
    ):
        site = Site(fleet, api, database, redis)
        with site.gateway_proxy:
            yield site
