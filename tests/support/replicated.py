"""Replicas and a Sentinel for a `Fleet`'s Redis, as real processes on loopback."""

import queue
import socket
import subprocess
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

import redis

from reach_workers.devstack.system import free_port
from tests.support.fleet import eventually
from tests.support.programs import need


class Replicated:
    """Points the fleet's later processes and clients at the Sentinel. The fleet's end is its end."""

    def __init__(self, fleet, replicas=1):
        self._fleet = fleet
        self._primary = urlsplit(fleet.url)
        secret = self._primary.password
        fleet.redis.config_set("repl-diskless-sync-delay", 0, "masterauth", secret)
        self.link = SlowLink(self._primary.port)
        fleet._clients.append(self.link)
        follow = [f"replicaof 127.0.0.1 {self.link.port}", f"requirepass {secret}", f"masterauth {secret}"]
        follow += ["repl-diskless-sync-delay 0"]
        self.replicas = [self._start(f"replica-{number}", follow)[0] for number in range(replicas)]
        eventually(lambda: str(fleet.redis.info("replication")).count("online") == replicas)
        watch = [f"monitor main 127.0.0.1 {self._primary.port} 1", f"auth-pass main {secret}"]
        watch += ["down-after-milliseconds main 3000"]
        config = ["requirepass other", *(f"sentinel {line}" for line in watch)]
        _, port = self._start("sentinel", config, "--sentinel")
        self.sentinel = redis.Redis("127.0.0.1", port, password="other")
        fleet._clients.append(self.sentinel)
        eventually(lambda: self._ready_replicas() == replicas)
        own = {"DATABASE_URL": fleet.settings.database_url, "SECRET_KEY": fleet.settings.secret_key}
        fleet.url = f"redis+sentinel://:{secret}@127.0.0.1:{port}/main?sentinel_password=other"
        fleet.env |= {f"REACH_{name}": value for name, value in (own | {"REDIS_URL": fleet.url}).items()}

    def await_switch(self):
        """Returns once the Sentinel names another primary, which `fleet.redis` then talks to."""
        eventually(lambda: self._primary_port() != self._primary.port, 60)
        self._fleet.redis.close()
        self._fleet.redis = redis.Redis("127.0.0.1", self._primary_port(), password=self._primary.password)

    def _primary_port(self):
        return self.sentinel.sentinel_get_master_addr_by_name("main", return_responses=True)[1]

    def _ready_replicas(self):
        with suppress(redis.RedisError):
            return sum(each["master-link-status"] == "ok" for each in self.sentinel.sentinel_slaves("main"))

    def _start(self, name, config, *arguments):
        (folder := self._fleet.root / name).mkdir()
        port = free_port(0)
        (folder / "redis.conf").write_text("\n".join(["bind 127.0.0.1", f"port {port}", *config]))
        command = [need("redis-server"), folder / "redis.conf", *arguments]
        self._fleet.processes.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
        return self._fleet.processes[-1], port


class SlowLink:
    """The network from a primary to its replicas. What is on its way when either end dies is lost."""

    def __init__(self, primary_port):
        self.delay = 0
        self._primary_port = primary_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        _in_background(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, replica):
        with replica, socket.create_connection(("127.0.0.1", self._primary_port)) as primary:
            for each in (replica, primary):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            on_the_way = queue.SimpleQueue()
            _in_background(self._deliver, on_the_way, replica)
            _in_background(self._acknowledge, replica, primary)
            try:
                while data := primary.recv(1 << 20):
                    on_the_way.put((time.monotonic() + self.delay, data))
            finally:
                on_the_way.put(None)
                replica.shutdown(socket.SHUT_RDWR)

    def _deliver(self, on_the_way, replica):
        for due, data in iter(on_the_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            replica.sendall(data)

    def _acknowledge(self, replica, primary):
        try:
            while data := replica.recv(1 << 20):
                primary.sendall(data)
        finally:
            primary.shutdown(socket.SHUT_RDWR)


def _in_background(function, *arguments):
    def run():
        with suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()
