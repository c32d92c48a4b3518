"""A whole fleet on this machine, for `reach up`, the demo and the pytest fixture."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, Self, TypeVar

import msgspec
import psutil

from reach_workers.client.reach import local_gateway_file
from reach_workers.devstack.processes import GRACE_SECONDS, Child, ChildContext, Guardian, OnLine, StopOrder
from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.devstack.system import (
    LOOPBACK,
    free_port,
    stop_processes,
    try_lock,
    wait_until,
    write_private,
)
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.ledger import Ledger
from reach_workers.ledger.status import FleetStatus
from reach_workers.settings import Settings, read_environment

T = TypeVar("T")

START_SECONDS = 120


class LocalStack:
    """Redis (unless REACH_REDIS_URL is set), workers and a keeper, restarted when they die.

    `with LocalStack(settings) as stack:` returns once calls to `stack.url` are served. Nothing outlives the
    block or this process. A `metrics_port` that is taken gives way to a free one. With a `gateway_port`
    (0 for any), there is a gateway too, at `stack.gateway_url`. At the end, workers get `grace_seconds`
    for their running calls.
    """

    url: str

    def __init__(
        self,
        settings: Settings,
        *,
        workers: int = 1,
        gateway_port: int | None = None,
        metrics_port: int | None = None,
        grace_seconds: float = GRACE_SECONDS,
        on_line: OnLine = lambda child, line: None,
    ) -> None:
        self.settings = settings
        self.metrics_port = metrics_port
        self.gateway_url: str | None = None
        self._gateway_port = gateway_port
        self.redis: LocalRedis | None = None
        self.children: dict[str, Child] = {}
        self._worker_count = workers
        self._grace_seconds = grace_seconds
        self._on_line = on_line
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def workers(self) -> list[Child]:
        return self._at(StopOrder.WORKERS)

    def start(self) -> None:
        try:
            self._start_everything()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Workers drain, the keeper stores the rest, and Redis goes last."""
        self._undo.close()

    def kill_children(self) -> None:
        """Cut a `stop` short. The calls that were running are recovered at the next start."""
        for child in list(self.children.values()):
            child.process.kill()

    def status(self) -> FleetStatus:
        return self.on_ledger(Ledger.status)

    def on_ledger(self, work: Callable[[Ledger], Awaitable[T]]) -> T:
        """Runs `work` in a thread of its own, because the caller's may be running an event loop."""

        async def connected() -> T:
            ledger = Ledger(self.url)
            try:
                return await work(ledger)
            finally:
                await ledger.close()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, connected()).result()

    def add(self, name: str, arguments: list[str], stage: StopOrder) -> Child:
        """Run `reach ARGUMENTS` as part of the stack."""
        self.children[name] = Child(name, arguments, stage, self._context)
        return self.children[name]

    def _start_everything(self) -> None:
        guardian = Guardian(self._lock_home().fileno())
        self._undo.callback(guardian.close)
        self._hide_home_from_git()
        self._context = ChildContext(self.settings.root, self._environment(), guardian, self._on_line)
        self._start_redis(guardian)
        self._undo.callback(self._stop_children)
        self._start_children()
        self._wait_until_ready()
        self._start_supervising()

    def _lock_home(self) -> IO[str]:
        path = self.settings.make_home() / "up.lock"
        lock = self._undo.enter_context(path.open("a+"))
        if not try_lock(lock):
            owner = path.read_text().strip()
            # The guardian of a killed stack holds the lock while it stops what was left.
            leaving = owner.isdigit() and not psutil.pid_exists(int(owner))
            if not (leaving and wait_until(lambda: try_lock(lock), 3 * GRACE_SECONDS)):
                raise ConfigError(
                    f"`reach up` is already running in {self.settings.home} (process {owner}). "
                    "Use that one, stop it, or set another REACH_HOME."
                )
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        return lock

    def _hide_home_from_git(self) -> None:
        """It holds the secret key and the audit, and not every project began with `reach init`."""
        ignore = self.settings.home / ".gitignore"
        if self.settings.root in self.settings.home.parents and not ignore.exists():
            ignore.write_text("*\n")

    def _environment(self) -> dict[str, str]:
        """Without what came from `.env`: children read that file themselves, and so see rotated secrets."""
        loaded = read_environment(self.settings.env_file)
        return {
            name: value
            for name, value in self.settings.env.items()
            if name in os.environ or loaded.get(name) != value
        }

    def _start_redis(self, guardian: Guardian) -> None:
        if outside := self.settings.get("REDIS_URL"):
            # Reading these raises if they are unset, before any worker takes the outside fleet's calls.
            _ = self.settings.database_url, self.settings.secret_key
            self.url = outside
            return
        self.redis = LocalRedis(self.settings.home / "redis", guardian=guardian)
        self._undo.callback(self.settings.local_redis_file.unlink, missing_ok=True)
        self._undo.callback(self.redis.stop)
        self._publish_url(self.redis.start())

    def _publish_url(self, url: str) -> None:
        self.url = url
        write_private(self.settings.local_redis_file, url)

    def _start_children(self) -> None:
        self.metrics_port = free_port(self.metrics_port) if self.metrics_port else None
        self.add("keeper", ["keeper", "--metrics-port", str(self.metrics_port or 0)], StopOrder.KEEPER)
        for number in range(1, self._worker_count + 1):
            name = f"worker-{number}"
            self.add(name, ["worker", "--name", name], StopOrder.WORKERS)
        if self._gateway_port is not None:
            self._start_gateway(self._gateway_port or free_port())

    def _start_gateway(self, port: int) -> None:
        self.add("gateway", ["gateway", "--port", str(port)], StopOrder.GATEWAY)
        self.gateway_url = f"http://{LOOPBACK}:{port}"
        self._undo.callback(local_gateway_file(self.settings).unlink, missing_ok=True)
        write_private(local_gateway_file(self.settings), self.gateway_url)

    def _wait_until_ready(self) -> None:
        if not wait_until(self._is_ready, START_SECONDS):
            raise Unavailable(f"The workers were not ready after {START_SECONDS} s.")

    def _is_ready(self) -> bool:
        for child in self.children.values():
            if not child.running:
                messages = [parse_line(line).message for line in child.final_output()]
                raise Unavailable("\n".join([f"{child.name} did not start:", *messages]))
        # Any record will do: the keeper is ready, or the database is down, and calls need no database.
        if not any(parse_line(line).action for line in list(self.children["keeper"].last_lines)):
            return False
        if self.gateway_url and not self._has_logged("gateway", "gateway_ready"):
            return False
        serving = {worker.pid for worker in self.status().workers}
        return all(worker.process.pid in serving for worker in self.workers)

    def _has_logged(self, child: str, action: str) -> bool:
        return any(parse_line(line).action == action for line in list(self.children[child].last_lines))

    def _start_supervising(self) -> None:
        stopping = threading.Event()
        supervisor = threading.Thread(target=self._supervise, args=[stopping], daemon=True)
        supervisor.start()
        self._undo.callback(supervisor.join)
        self._undo.callback(stopping.set)

    def _supervise(self, stopping: threading.Event) -> None:
        while not stopping.wait(0.1):
            try:
                self._restart_redis_if_dead()
                for child in list(self.children.values()):
                    child.restart_if_dead()
            except (Unavailable, OSError) as error:
                self._on_line("up", str(error))
                stopping.wait(5)

    def _restart_redis_if_dead(self) -> None:
        if not self.redis or self.redis.running:
            return
        self._on_line("redis", "stopped; starting again")
        if (url := self.redis.start()) != self.url:  # another program took its port meanwhile
            self._publish_url(url)
            self.kill_children()

    def _stop_children(self) -> None:
        for stage in StopOrder:
            grace = self._grace_seconds if stage is StopOrder.WORKERS else GRACE_SECONDS
            stop_processes([child.process for child in self._at(stage)], grace)
        for child in self.children.values():
            child.final_output()

    def _at(self, stage: StopOrder) -> list[Child]:
        return [child for child in self.children.values() if child.stage is stage]


class LogLine(msgspec.Struct):
    """The parts of a child's JSON log line that the stack reads."""

    message: str = ""  # the keeper's audit lines, one per call, have none
    level: str = "info"
    action: str = ""
    call_id: str | None = None
    call_ids: tuple[str, ...] = ()


_decode = msgspec.json.Decoder(LogLine).decode


def parse_line(line: str) -> LogLine:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # a traceback, or the stack's own message about a child
        return LogLine(line, "warning")
