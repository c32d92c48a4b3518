"""A primary, a replica and a Sentinel. Each Redis is known only by the address of a proxy before it."""

import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import redis

from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.devstack.system import free_port
from tests.fleet.support import PATIENCE
from tests.support.fleet import eventually
from tests.support.programs import need
from tests.support.proxy import Proxy

# So long that the Sentinel fails over only when a fault means it to. A failover that met a restart could
# promote a replica that is out of touch, which the guarantees do not cover.
_NEVER_MS = 600_000


class Node:
    def __init__(self, folder, password, arguments):
        self.folder, self.url = folder, f"redis://:{password}@127.0.0.1:{free_port(0)}/0"
        folder.mkdir()
        (folder / "url").write_text(self.url)
        self.proxy = Proxy(self.url)
        self.port = urlsplit(self.proxy.url).port
        self.redis = redis.Redis.from_url(self.url, socket_timeout=5, retry=None)
        self._arguments = [
            *("--masterauth", password, "--replica-announce-port", str(self.port)),
            # Uncompressed, so that a secret in a snapshot can be found.
            *("--repl-diskless-sync-delay", "0", "--rdbcompression", "no"),
            *arguments,
        ]
        self.server = None

    def start(self, primary=None):
        role = ["--replicaof", "127.0.0.1", str(primary.port)] if primary else []
        self.server = LocalRedis(self.folder, *self._arguments, *role)
        assert self.server.start() == self.url

    def kill(self):
        if self.server:
            self.server.process.kill()
            self.server.process.wait()
            self.server.stop()


class RedisPair(ExitStack):
    """Takes the place of a fleet's own Redis. `fleet.redis` follows the primary."""

    def __init__(self, fleet, arguments=()):
        super().__init__()
        self._fleet, self._arguments = fleet, arguments

    def __enter__(self):
        with ExitStack() as unless_started:
            unless_started.push(self)
            self._start()
            unless_started.pop_all()
        return self

    def _start(self):
        fleet, password = self._fleet, urlsplit(self._fleet.url).password
        fleet.server.stop()
        self.nodes = [Node(fleet.root / f"redis-{name}", password, self._arguments) for name in "ab"]
        for node in self.nodes:
            self.enter_context(node.proxy)
            self.callback(node.kill)
        self.primary, self.replica = self.nodes
        self.primary.start()
        self.replica.start(self.primary)
        eventually(self._in_step, PATIENCE)
        port, config = free_port(0), fleet.root / "sentinel.conf"
        watch = [f"monitor main 127.0.0.1 {self.primary.port} 1", f"auth-pass main {password}"]
        watch += [f"down-after-milliseconds main {_NEVER_MS}", "failover-timeout main 10000"]
        lines = ["bind 127.0.0.1", f"port {port}", "logfile sentinel.log"]
        config.write_text("\n".join([*lines, *(f"sentinel {line}" for line in watch)]))
        fleet.processes.append(subprocess.Popen([need("redis-server"), config, "--sentinel"], cwd=fleet.root))
        self._sentinel = self.enter_context(redis.Redis("127.0.0.1", port))
        self.await_replica()
        fleet.url = fleet.env["REACH_REDIS_URL"] = f"redis+sentinel://:{password}@127.0.0.1:{port}/main"
        fleet.redis = self.primary.redis

    def switch(self):
        """A planned failover. The Sentinel makes the old primary a replica some ten seconds later."""
        eventually(self._asked_to_switch, PATIENCE)
        self._await_promotion()

    def kill_primary(self):
        self.primary.kill()
        self._sentinel.sentinel_set("main", "down-after-milliseconds", 1500)
        self._await_promotion()
        self._sentinel.sentinel_set("main", "down-after-milliseconds", _NEVER_MS)
        self.replica.start(self.primary)

    def await_replica(self):
        eventually(lambda: self._in_step() and self._known_to_sentinel(), PATIENCE)

    def _asked_to_switch(self):
        with suppress(redis.ResponseError):  # it has no recent word from the replica yet
            return self._sentinel.execute_command("SENTINEL", "FAILOVER", "main")

    def _await_promotion(self):
        eventually(lambda: self._sentinel.sentinel_master("main")["port"] == self.replica.port, PATIENCE)
        self.primary, self.replica = self.replica, self.primary
        self._fleet.redis = self.primary.redis

    def _in_step(self):
        """And the replica's own file is whole, so that it could be restarted once it is promoted."""
        with suppress(redis.RedisError):
            state = self.replica.redis.info()
            writing = state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]
            linked = state.get("master_link_status") == "up"
            return linked and not writing and "online" in str(self.primary.redis.info("replication"))

    def _known_to_sentinel(self):
        with suppress(redis.RedisError):
            return any(each["flags"] == "slave" for each in self._sentinel.sentinel_slaves("main"))
