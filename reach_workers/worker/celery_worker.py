"""Starting a worker, and its place in Celery: the pool, remote control and task events.

Celery keeps the life cycle, remote control and events. The pool runs the `Runner` on a thread and a loop
of its own, because Celery's loop stops during a reconnect and at shutdown, just when leases matter most.
"""

import asyncio
import logging
import os
import secrets
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import uvloop
from celery import signals
from celery.concurrency.base import BasePool
from celery.events.dispatcher import EventDispatcher
from celery.exceptions import SecurityWarning
from celery.utils.functional import maybe_list
from celery.worker import control as celery_control
from celery.worker import state
from celery.worker.control import control_command, inspect_command, nok, ok

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.file_store import FileStore
from reach_workers.ledger import Ledger
from reach_workers.ledger.celery_messages import TASK_NAME, queue_of, tool_of
from reach_workers.ledger.encoding import AttemptReport
from reach_workers.ledger.status import WorkerStatus
from reach_workers.logs import log, log_to_stdout, warn
from reach_workers.sandbox.confinement import confines_files, in_force
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt
from reach_workers.worker.celery_tasks import CeleryApp
from reach_workers.worker.discovery import Discovery, LoadedRegistry
from reach_workers.worker.runner import Runner, claim_redis
from reach_workers.worker.teams import claim_at_start


def start(
    settings: Settings, tools: list[str], exclude: list[str], name: str | None, drain_seconds: float | None
) -> int:
    log_to_stdout("worker")
    name = name or f"reach-{os.getpid()}"
    me = WorkerStatus(
        id=secrets.token_hex(6),
        name=name if "@" in name else f"{name}@{socket.gethostname()}",
        pid=os.getpid(),
        tools=tools,
        exclude=exclude,
        confinement=in_force(),
        unconfined=settings.unconfined and not confines_files(),
        files=FileStore(settings).announcement(),
    )
    for warning in me.warnings():
        warn("unconfined", warning)
    url = settings.redis_url
    discovery = Discovery(settings, me)
    loaded = asyncio.run(_prepare(settings, me, discovery))
    return run_celery(url, me.name, lambda: Runner(url, settings, me, discovery, loaded, drain_seconds))


async def _prepare(settings: Settings, me: WorkerStatus, discovery: Discovery) -> LoadedRegistry:
    loaded = await discovery.load()
    me.team = loaded.registry.team
    _require_matches(me, loaded)
    await _check_redis(settings, loaded)
    await claim_at_start(settings, loaded)
    return loaded


async def _check_redis(settings: Settings, loaded: LoadedRegistry) -> None:
    ledger, warned = Ledger(settings.redis_url), False
    try:
        while True:
            try:
                await ledger.check()
                return await claim_redis(settings, loaded)
            except Unavailable as error:
                if not warned:
                    warn("redis_away", f"{error} Waiting for it.")
                warned = True
                await asyncio.sleep(0.2)
    finally:
        await ledger.close()


def _require_matches(me: WorkerStatus, loaded: LoadedRegistry) -> None:
    """A mistyped glob would give a worker that looks healthy and serves nothing."""
    names = [tool.name for source in loaded.sources.values() for tool in source.tools]
    matches = any(fnmatchcase(name, glob) for glob in me.tools for name in names)
    if me.tools and not loaded.missing and not matches:
        raise ConfigError(f"--tools {' '.join(me.tools)} matches no tool in the registry.")


# Celery notices a request to stop when its loop next wakes.
_NOTICE_SECONDS = 0.2
# Celery waits for ever on a Redis that has gone silent, so the process ends without it: this long after
# the pool has.
_CELERY_EXIT_SECONDS = 2
_SETTINGS = {
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
    "worker_cancel_long_running_tasks_on_connection_loss": True,  # Celery itself holds none
    "worker_redirect_stdouts": False,
}


class CeleryPool(BasePool):  # type: ignore[misc]
    runner: Runner

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.status = 0  # for the process to exit with
        self._closed = False
        self._under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # until Celery starts

    def on_start(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._made = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reach-pool")
        self._thread.start()
        self._made.wait()
        self._take_signals()

    def register_with_event_loop(self, hub: Any) -> None:
        hub.call_repeatedly(_NOTICE_SECONDS, lambda: None)

    def soon(self, action: Callable[..., object], *arguments: object) -> None:
        """Runs `action` on the pool's loop, from any thread."""
        if self._thread.is_alive() and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(action, *arguments)

    def on_close(self) -> None:
        if not self._closed:
            self._closed = True
            self.soon(lambda: self.runner.drain())

    def on_stop(self) -> None:
        self.on_close()
        self._thread.join()

    def on_terminate(self) -> None:
        # Sandboxes die with this process, and the ledger settles their calls.
        os._exit(1)

    def _take_signals(self) -> None:
        """Celery's handlers print into the JSON log, and wait for the pool even in a cold shutdown."""
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGHUP, signal.SIG_IGN if self._under_nohup else self._on_signal)
        signal.signal(signal.SIGQUIT, lambda *_: self.on_terminate())

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, lambda *_: self.on_terminate())
        self.on_close()

    def _exit_within(self, seconds: float) -> None:
        timer = threading.Timer(seconds, lambda: os._exit(self.status))
        timer.daemon = True
        timer.start()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as loop:
                loop.run(self._serve())
        except BaseException:
            logging.getLogger("reach").exception("The worker's loop failed")
            log("worker_failed", "Stopped after an internal error", logging.ERROR)
            self.status = 1
        finally:
            # Only now, so that Celery answers `revoke` and `inspect` while the pool drains.
            state.should_stop = self.status
            self._exit_within(_CELERY_EXIT_SECONDS)
            self._made.set()

    async def _serve(self) -> None:
        self.runner = self.app.runner = self.app.make_runner()
        self._made.set()
        await self.runner.run()

    def _get_info(self) -> dict[str, Any]:
        active = self.runner.active
        return {
            "implementation": f"{__name__}:CeleryPool",
            "running": len(active.attempts),
            "started": active.total,
        }


class _App(CeleryApp):
    runner: Runner

    def __init__(self, url: str, make_runner: Callable[[], Runner]) -> None:
        self.make_runner = make_runner
        super().__init__(url, _SETTINGS)


def run_celery(url: str, name: str, make_runner: Callable[[], Runner]) -> int:
    app = _App(url, make_runner)
    # Listed by `inspect registered`; the pool runs it.
    app.task(name=TASK_NAME, shared=False)(_never_run)
    _install_remote_control(app)
    # Our log format stays. Celery's warning about root is about pickle, which is never accepted here.
    signals.setup_logging.connect(_keep_logging)
    warnings.filterwarnings("ignore", category=SecurityWarning)
    worker = app.Worker(
        hostname=name, pool_cls=CeleryPool, quiet=True, without_mingle=True, without_gossip=True
    )
    app.amqp.queues.deselect([app.conf.task_default_queue])
    worker.start()
    return worker.pool.status or worker.exitcode or 0


def _never_run(**request: object) -> None:
    raise RuntimeError("reach.call runs only on a tool's own queue, reach.<tool name>.")


def _keep_logging(**_: object) -> None:
    pass


_REFUSED_COMMANDS = ("rate_limit", "time_limit", "pool_grow", "pool_shrink", "revoke_by_stamped_headers")
_celery_enable_events = celery_control.enable_events
_celery_stats = celery_control.stats


def _install_remote_control(app: Any) -> None:
    """Has Celery's commands answered from the pool. Arguments and results never appear in an answer."""
    inspect_command(name="active", alias="dump_active")(_active)
    inspect_command(name="query_task", variadic="ids")(_query_task)
    inspect_command(name="active_queues")(_active_queues)
    inspect_command(name="stats")(_stats)
    control_command(name="revoke", variadic="task_id")(_revoke)
    control_command(name="terminate", variadic="task_id", args=[("signal", str)])(_terminate)
    control_command(name="add_consumer", args=[("queue", str)])(_add_consumer)
    control_command(name="cancel_consumer", args=[("queue", str)])(_cancel_consumer)
    control_command(name="enable_events")(_enable_events)
    for name in _REFUSED_COMMANDS:
        control_command(name=name)(_refuse)
    app.events.dispatcher_cls = _HeartbeatEvents


class _HeartbeatEvents(EventDispatcher):  # type: ignore[misc]
    """The counts in a heartbeat, which Flower shows, would be those of Celery's idle tracer."""

    def send(self, type: str, **fields: Any) -> Any:
        if "processed" in fields:
            active = self.app.runner.active
            fields |= {"active": len(active.attempts), "processed": active.total}
        return super().send(type, **fields)


def _active(state: Any, **_: object) -> list[dict[str, Any]]:
    attempts = list(state.consumer.pool.runner.active.attempts.values())
    return [_describe(attempt, state.hostname) for attempt in attempts]


def _describe(attempt: Attempt, hostname: str) -> dict[str, Any]:
    return {
        "id": attempt.call.call_id,
        "name": TASK_NAME,
        "type": TASK_NAME,
        "args": [],
        "kwargs": {},
        "hostname": hostname,
        "time_start": time.time() - (time.monotonic() - attempt.began),
        "acknowledged": True,
        "delivery_info": {"exchange": "", "routing_key": queue_of(attempt.call.tool_name)},
        "worker_pid": None,
    }


def _query_task(state: Any, ids: Any, **_: object) -> dict[str, Any]:
    return {task["id"]: ("active", task) for task in _active(state) if task["id"] in maybe_list(ids)}


def _active_queues(state: Any, **_: object) -> list[dict[str, Any]]:
    queues = state.app.amqp.queues
    return [
        queues.new_missing(queue_of(tool)).as_dict(recurse=True) for tool in state.consumer.pool.runner.served
    ]


def _stats(state: Any, **_: object) -> Any:
    # Celery's account of the broker holds the password of a Unix socket's URL, and the Sentinels'.
    ours = {"broker": {"transport": "redis"}, "total": {TASK_NAME: state.consumer.pool.runner.active.total}}
    return _celery_stats(state) | ours


def _revoke(state: Any, task_id: Any, terminate: bool = False, **_: object) -> Any:
    pool, ids = state.consumer.pool, [str(each) for each in maybe_list(task_id) or []]
    for each in ids:
        pool.soon(pool.runner.tasks.revoke, each, bool(terminate))
    return ok(f"tasks {', '.join(ids)} flagged as revoked")


def _terminate(state: Any, signal: str, task_id: Any, **_: object) -> Any:
    return _revoke(state, task_id, terminate=True)


def _add_consumer(state: Any, queue: str, **_: object) -> Any:
    return _suspend(state, queue, False) or ok(f"add consumer {queue}")


def _cancel_consumer(state: Any, queue: str, **_: object) -> Any:
    return _suspend(state, queue, True) or ok(f"no longer consuming from {queue}")


def _suspend(state: Any, queue: str, suspended: bool) -> Any:
    pool, tool = state.consumer.pool, tool_of(queue)
    if queue != queue_of(tool) or tool not in pool.runner.active.dispatcher.names:
        return nok(f"{queue} is not the queue of a tool that this worker was started for")
    pool.soon(pool.runner.suspended.add if suspended else pool.runner.suspended.discard, tool)
    pool.soon(pool.runner.listen)
    return None


def _refuse(state: Any, **_: object) -> Any:
    return nok("Not on a Reach worker: limits and timeouts come from the registry and `reach limits set`.")


def _enable_events(state: Any, **_: object) -> Any:
    _watch(state.consumer)
    return _celery_enable_events(state)


def _watch(consumer: Any) -> None:
    def send(events: list[tuple[str, dict[str, Any]]]) -> None:
        for kind, fields in events if consumer.event_dispatcher else ():
            consumer.event_dispatcher.send(kind, **fields)

    def watcher(attempt: Attempt, report: AttemptReport | None) -> None:
        dispatcher = consumer.event_dispatcher
        if dispatcher and (not dispatcher.groups or "task" in dispatcher.groups):
            consumer.hub.call_soon(send, _events(attempt, report))

    consumer.pool.runner.active.watcher = watcher


def _events(attempt: Attempt, report: AttemptReport | None) -> list[tuple[str, dict[str, Any]]]:
    task = {"uuid": attempt.call.call_id}
    if report is None:
        queue = queue_of(attempt.call.tool_name)
        received = {
            "name": TASK_NAME,
            "args": "()",
            "kwargs": "{}",
            "retries": attempt.number - 1,
            "queue": queue,
        }
        return [("task-received", task | received), ("task-started", task)]
    if report.kind != "done":
        return [("task-retried", task | {"exception": "retry"})]
    if report.data is None:
        return [("task-failed", task | {"exception": "see the audit"})]
    return [("task-succeeded", task | {"result": "success", "runtime": time.monotonic() - attempt.began})]
