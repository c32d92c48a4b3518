"""A Redis of our own: persistent, on loopback, with a password."""

import os
import secrets
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from reach_workers.devstack.guardian import GRACE_SECONDS, Guardian, Stage
from reach_workers.devstack.redis_program import redis_program
from reach_workers.devstack.system import (
    LOOPBACK,
    free_port,
    stop_processes,
    try_lock,
    wait_until,
    write_private,
)
from reach_workers.errors import Unavailable

LOAD_SECONDS = 300
# With `appendfsync everysec`, Redis answers before it writes whenever an fsync is under way, so a kill loses
# acknowledged calls. With `no` it always writes first, and `_flush` does the fsync from outside.
CONFIG = """\
bind {host}
port {port}
requirepass {password}
appendonly yes
appendfsync no
save ""
maxmemory 1gb
maxmemory-policy noeviction
"""


class LocalRedis:
    """The folder keeps the data, port and password, so a later start has the same URL and contents.

    `extra_args` are the server's own, such as "--maxmemory", "8mb". The server dies with this process.
    """

    url: str
    process: subprocess.Popen[bytes]

    def __init__(self, folder: Path, *extra_args: str, guardian: Guardian | None = None) -> None:
        self._folder = folder.resolve()
        self._extra_args = extra_args
        self._guardian = guardian
        self._own_guardian: Guardian | None = None

    @property
    def running(self) -> bool:
        return hasattr(self, "process") and self.process.poll() is None

    def start(self) -> str:
        """Returns the URL once the server has loaded its data and answers."""
        if self.running:
            return self.url
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._launch()
            self._wait_until_loaded()
        except BaseException:
            self.stop()
            raise
        return self.url

    def stop(self) -> None:
        if self.running:
            stop_processes([self.process], GRACE_SECONDS)
        if self._own_guardian:
            self._own_guardian.close()
            self._own_guardian = None

    def _launch(self) -> None:
        program = redis_program()
        with (self._folder / "lock").open("w") as lock:
            # The server inherits the lock: two servers would corrupt one append-only file.
            if not wait_until(lambda: try_lock(lock), seconds=5):
                raise Unavailable(f"Another Redis still runs in {self._folder}. Stop it first.")
            with (self._folder / "redis.log").open("w") as log:
                self.process = subprocess.Popen(
                    [program, self._configure(), *self._extra_args],
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,  # Ctrl-C must not stop Redis before those who need it
                )
        self._guard()
        threading.Thread(target=_flush, args=(self.process, self._folder), daemon=True).start()

    def _guard(self) -> None:
        if not (guardian := self._guardian or self._own_guardian):
            guardian = self._own_guardian = Guardian()
        guardian.watch(self.process.pid, Stage.REDIS)

    def _configure(self) -> Path:
        saved, config = self._folder / "url", self._folder / "redis.conf"
        last = urlsplit(saved.read_text() if saved.exists() else "")
        port, password = free_port(last.port or 0), last.password or secrets.token_hex(24)
        self.url = f"redis://:{password}@{LOOPBACK}:{port}/0"
        write_private(saved, self.url)
        write_private(config, CONFIG.format(host=LOOPBACK, port=port, password=password))
        return config

    def _wait_until_loaded(self) -> None:
        loaded = wait_until(lambda: not self.running or self._answers(), LOAD_SECONDS)
        if not (loaded and self.running):
            log = (self._folder / "redis.log").read_text(errors="replace").strip().splitlines()
            raise Unavailable("\n".join(["Redis did not start. The end of its log:", *log[-5:]]))

    def _answers(self) -> bool:
        try:
            with redis.Redis.from_url(self.url, socket_timeout=1, retry=Retry(NoBackoff(), 0)) as client:
                client.dbsize()  # refused while the append-only file is loading
        except redis.RedisError:
            return False
        return True


def _flush(server: subprocess.Popen[bytes], folder: Path) -> None:
    """A crash of the host then loses a second's writes, not the half minute that Linux may hold back."""
    while server.poll() is None:
        time.sleep(1)
        for path in folder.glob("appendonlydir/*.incr.aof"):
            with suppress(OSError), path.open("rb") as file:  # a rewrite may have just removed it
                os.fsync(file)
