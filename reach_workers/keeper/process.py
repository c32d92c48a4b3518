"""The keeper process: its tasks, and their start and stop."""

import asyncio
import gc
import signal
from contextlib import AsyncExitStack

import uvloop

from reach_workers.errors import ReachError
from reach_workers.keeper import archive, retention
from reach_workers.keeper.metrics import serve_metrics
from reach_workers.keeper.mover import RETRY_SECONDS, Mover, pause
from reach_workers.keeper.outage import Outage
from reach_workers.keeper.starts import start_calls
from reach_workers.keeper.tally import Tally
from reach_workers.keeper.tracing import Tracing
from reach_workers.keeper.webhook import Webhook
from reach_workers.ledger import Ledger
from reach_workers.ledger.streams import EventStream
from reach_workers.logs import log, log_to_stdout
from reach_workers.settings import Settings
from reach_workers.store import AuditStore


def run_keeper(settings: Settings, metrics_port: int | None = 9464, host: str = "127.0.0.1") -> None:
    """Blocks until SIGTERM or SIGINT, and stores what is waiting before it returns."""
    log_to_stdout("keeper")
    try:
        uvloop.run(_Keeper(settings).run(metrics_port, host))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class _Keeper:
    def __init__(self, settings: Settings) -> None:
        # Every setting is read now, so that a wrong one fails at once and not after an outage.
        self._redis_url = settings.redis_url
        self._public_url = settings.get("PUBLIC_URL")
        self._database = settings.database_url, settings.secret_key
        self._webhook = Webhook.from_settings(settings)
        self._retention = retention.retention_period(settings)
        self._tally = Tally()
        self._tracing = Tracing.start(settings)
        self._stop = asyncio.Event()

    async def run(self, metrics_port: int | None, host: str) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        async with AsyncExitStack() as stack:
            ledger = Ledger(self._redis_url)
            stack.push_async_callback(ledger.close)
            if metrics_port is not None:
                await stack.enter_async_context(serve_metrics(ledger, self._tally, host, metrics_port))
            await self._wait_for_redis(ledger)
            async with asyncio.TaskGroup() as tasks:
                # Timers, leases, schedules and triggers do not wait for the database.
                clock = tasks.create_task(ledger.keep_time())
                starts = tasks.create_task(start_calls(self._redis_url, self._public_url))
                if store := await self._wait_for_store():
                    stack.callback(store.close)
                    await self._work(store, tasks)
                clock.cancel()
                starts.cancel()
        log("keeper_stopped", "The keeper has stopped.")

    async def _wait_for_redis(self, ledger: Ledger) -> None:
        outage = Outage("The keeper")
        while not self._stop.is_set():
            with outage:
                await ledger.check()
                return
            await pause(self._stop, RETRY_SECONDS)

    async def _wait_for_store(self) -> AuditStore | None:
        outage = Outage("Storing events")
        while True:
            with outage:
                return await asyncio.to_thread(self._open_store)
            if self._stop.is_set():
                return None
            await pause(self._stop, RETRY_SECONDS)

    def _open_store(self) -> AuditStore:
        store = AuditStore(*self._database)
        try:
            store.check()
        except ReachError:
            store.close()
            raise
        return store

    async def _work(self, store: AuditStore, tasks: asyncio.TaskGroup) -> None:
        chores = [tasks.create_task(archive.archive_unused(store.memories))]
        if self._webhook:
            chores.append(tasks.create_task(self._webhook.deliver(store.outbox)))
        if self._retention:
            chores.append(tasks.create_task(retention.enforce(store, self._retention)))
        # A batch's short-lived objects would otherwise set off many collections that find nothing.
        gc.freeze()
        gc.set_threshold(50_000)
        log("keeper_ready", "The keeper is storing events.")
        stream = EventStream(self._redis_url)
        try:
            await Mover(stream, store, self._tally, bool(self._webhook), self._tracing).run(self._stop)
        finally:
            await stream.close()
            for chore in chores:
                chore.cancel()
            if self._tracing:
                await asyncio.to_thread(self._tracing.close)
