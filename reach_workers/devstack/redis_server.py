"""A local Redis for `reach up` and tests: persistent, on loopback, with a password.

The program comes from PATH. Where there is none, Valkey is fetched from conda-forge into the user's cache.
"""

import asyncio
import fcntl
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from reach_workers.devstack.processes import GRACE_SECONDS, Guardian, StopOrder
from reach_workers.devstack.system import (
    LOOPBACK,
    free_port,
    stop_processes,
    try_lock,
    wait_until,
    write_private,
)
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.settings import cache_folder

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
OLDEST_VERSION = 7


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
        guardian.watch(self.process.pid, StopOrder.REDIS)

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


def redis_program() -> str:
    """Redis 7+ or Valkey from PATH, else conda-forge's Valkey in the user's cache."""
    for name in ("redis-server", "valkey-server"):
        if (path := shutil.which(name)) and _major_version(path) >= OLDEST_VERSION:
            return path
    return str(_cached_valkey())


def _major_version(program: str) -> int:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"\bv=(\d+)", banner)
    return int(found[1]) if found else 0


def _cached_valkey() -> Path:
    cache = cache_folder()
    prefix = cache / "valkey"
    complete = prefix / "installed"  # written last, so that an interrupted download is started again
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / "valkey.lock").open("w")
    except OSError as error:
        raise _cannot_fetch(error) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"No Redis {OLDEST_VERSION} or newer here: fetching Valkey into {prefix}", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            # The download gets its own thread because the caller's may already run an event loop.
            with tempfile.TemporaryDirectory(dir=cache) as downloads, ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _install(prefix, Path(downloads))).result()
            complete.touch()
    return prefix / "bin" / "valkey-server"


async def _install(prefix: Path, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, exceptions, install, solve

    try:
        records = await solve(
            ["conda-forge"],
            ["valkey-server"],
            gateway=Gateway(cache_dir=downloads / "index"),
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    except (exceptions.GatewayError, exceptions.SolverError, exceptions.InstallerError) as error:
        raise _cannot_fetch(error) from error


def _cannot_fetch(error: Exception) -> ConfigError:
    return ConfigError(
        f"Could not fetch Valkey from conda-forge: {str(error).strip()}\n"
        f"Install redis-server ({OLDEST_VERSION} or newer) or valkey-server, or set REACH_REDIS_URL."
    )
