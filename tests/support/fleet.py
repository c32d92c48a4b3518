"""A real fleet for tests: Redis, and workers and keepers as processes, in a folder of their own."""

import asyncio
import json
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import redis

from reach_workers import AsyncReach, Reach
from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.ledger import Ledger
from reach_workers.settings import Settings
from tests.support.kernel import UNCONFINED_IF_NEEDED


def eventually(condition, seconds=20):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.05)
    return value


def freeze(pid):
    """Returns once every thread has stopped, which is some time after the signal."""
    os.kill(pid, signal.SIGSTOP)

    def stopped():
        with suppress(OSError):  # a thread has just ended
            stats = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/stat")]
            return all(each.rpartition(") ")[2][0] in "TZ" for each in stats)

    eventually(stopped)


class Fleet:
    """`files` are the registry's; `env` is added to every process's environment."""

    python = sys.executable

    def __init__(self, root, files, env=None, redis_args=()):
        self.root = root
        self.write(files)
        self.server = LocalRedis(root / ".reach" / "redis", *redis_args)
        self.url = self.server.start()
        (root / ".reach" / "redis-url").write_text(self.url)
        self.redis = redis.Redis.from_url(self.url)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
        self.env |= UNCONFINED_IF_NEEDED | (env or {})
        self.processes = []
        self._clients = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        for process in self.processes:
            process.kill()
            process.wait()
        self.redis.close()
        self.server.stop()

    @property
    def settings(self):
        return Settings(self.root, self.env)

    def write(self, files, folder="registry"):
        for name, text in files.items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def spawn(self, *arguments, env=None):
        """Starts `reach ...`; its output is in `process.log`."""
        log = self.root / f"{arguments[0]}-{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [self.python, "-m", "reach_workers", *arguments],
                cwd=self.root,
                env=self.env | (env or {}),
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        process.log = log
        self.processes.append(process)
        return process

    def run(self, *arguments, env=None, **options):
        """Runs `reach ...` to its end."""
        command = [self.python, "-m", "reach_workers", *arguments]
        env = self.env | (env or {})
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True, **options)

    def workers(self, count, *arguments, env=None):
        started = [self.spawn("worker", *arguments, env=env) for _ in range(count)]
        for process in started:
            eventually(lambda process=process: self._has_joined(process), 60)
        return started

    def worker(self, *arguments, env=None):
        return self.workers(1, *arguments, env=env)[0]

    def _has_joined(self, process):
        assert process.poll() is None, process.log.read_text()
        described = (
            self.redis.hget(key, "description") for key in self.redis.scan_iter("reach:worker:*", 10_000)
        )
        return any(each and json.loads(each)["pid"] == process.pid for each in described)

    def keeper(self, env=None):
        return self.spawn("keeper", "--metrics-port", "0", env=env)

    def stop(self, process, seconds=30):
        process.send_signal(signal.SIGTERM)
        return process.wait(seconds)

    def kill_redis(self):
        self.server.process.kill()
        self.server.process.wait()

    def start_redis(self):
        assert self.server.start() == self.url

    def client(self, agent="bot"):
        self._clients.append(Reach(self.url, agent=agent))
        return self._clients[-1]

    def async_client(self, agent="bot"):
        return AsyncReach(self.url, agent=agent)

    def ledger(self, operation, *arguments, **options):
        """Runs one method of `Ledger`, from synchronous code."""

        async def run():
            ledger = Ledger(self.url)
            try:
                return await getattr(ledger, operation)(*arguments, **options)
            finally:
                await ledger.close()

        return asyncio.run(run())

    def tool_status(self, name):
        return next(tool for tool in self.ledger("status").tools if tool.name == name)

    def audit(self, where="1", *values):
        """Rows of the SQLite audit store, once a keeper has emptied the stream."""
        eventually(lambda: self.redis.xlen("reach:events") == 0, 60)
        with closing(sqlite3.connect(self.root / ".reach" / "reach.db")) as database:
            database.row_factory = sqlite3.Row
            return [
                dict(row) for row in database.execute(f"SELECT * FROM audit_events WHERE {where}", values)
            ]

    def unfinished_keys(self):
        """Keys that only a call that has not ended should have."""
        kinds = (
            "call:*",
            "message*",
            "lane:*",
            "parked:*",
            "running:*",
            "cancels:*",
            "children:*",
            "writes:*",
            "ask*",
            "approvals",
        )
        return [key for kind in kinds for key in self.redis.scan_iter(f"reach:{kind}", 10_000)]

    def permits(self):
        """Per gate, whatever it still counts as in use."""
        counters = ("running", "claims", "lanes", "waiting", "awaiting")
        gates = {key: self.redis.get(key) for key in self.redis.scan_iter("reach:gate:*", 10_000)}
        states = {key: msgspec.msgpack.decode(packed) for key, packed in gates.items() if packed}
        return {key: state for key, state in states.items() if any(map(state.get, counters))}

    def leftovers(self):
        """Nothing, once every call has ended."""
        timers = [each for each in self.redis.zrange("reach:timers", 0, -1) if each.startswith(b"c")]
        return [
            *self.unfinished_keys(),
            *self.permits().items(),
            *self.redis.smembers("reach:contended"),
            *timers,
        ]

    def events(self, call_id=None):
        """The audit events that no keeper has taken."""
        batches = (json.loads(fields[b"e"]) for _, fields in self.redis.xrange("reach:events"))
        events = (event for batch in batches for event in batch)
        return [each for each in events if call_id in (None, each.get("call", {}).get("call_id"))]

    def worker_id(self, process):
        return next(each.id for each in self.ledger("status").workers if each.pid == process.pid)
