"""The keeper process: its start and stop, its tasks, and its hourly upkeep of the audit and memory."""

import asyncio
import gc
import math
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import uvloop

from reach_workers.errors import ConfigError, ReachError
from reach_workers.keeper.audit_writer import RETRY_SECONDS, AuditWriter, pause
from reach_workers.keeper.metrics import EventCounters, serve_metrics
from reach_workers.keeper.recovery import Recovery
from reach_workers.keeper.schedules import start_calls
from reach_workers.keeper.tracing import SpanExporter
from reach_workers.keeper.webhook import Webhook
from reach_workers.ledger import Ledger
from reach_workers.ledger.fleet import FleetIdentity
from reach_workers.ledger.streams import EventStream
from reach_workers.logs import OutageLog, log, log_to_stdout, warn
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.call_logs import KEPT_FOR
from reach_workers.store.memory import MemoryStore

_CHORE_SECONDS = 3600
_MAX_AUDIT_DAYS = 36_500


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
        self._database = settings.database_url, *settings.secret_keys
        self._identity = FleetIdentity.of(settings, settings.secret_key)
        self._webhook = Webhook.from_settings(settings)
        self._retention = retention_period(settings)
        self._counters = EventCounters()
        self._tracing = SpanExporter.start(settings)
        self._stop = asyncio.Event()

    async def run(self, metrics_port: int | None, host: str) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        async with AsyncExitStack() as stack:
            ledger = Ledger(self._redis_url)
            stack.push_async_callback(ledger.close)
            if metrics_port is not None:
                await stack.enter_async_context(serve_metrics(ledger, self._counters, host, metrics_port))
            await self._wait_for_redis(ledger)
            async with asyncio.TaskGroup() as tasks:
                # Timers, leases, schedules and triggers do not wait for the database.
                clock = tasks.create_task(ledger.keep_time())
                starts = tasks.create_task(start_calls(self._redis_url, self._public_url))
                if store := await self._wait_for_store():
                    stack.callback(store.close)
                    await self._work(ledger, store, tasks)
                clock.cancel()
                starts.cancel()
        log("keeper_stopped", "The keeper has stopped.")

    async def _wait_for_redis(self, ledger: Ledger) -> None:
        outage = OutageLog("The keeper")
        while not self._stop.is_set():
            with outage:
                await ledger.check()
                await self._identity.check()
                return
            await pause(self._stop, RETRY_SECONDS)

    async def _wait_for_store(self) -> AuditStore | None:
        outage = OutageLog("Storing events")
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

    async def _work(self, ledger: Ledger, store: AuditStore, tasks: asyncio.TaskGroup) -> None:
        chores = [tasks.create_task(_archive_memories(store.memories))]
        if self._webhook:
            chores.append(tasks.create_task(self._webhook.deliver(store.outbox)))
        if self._retention:
            chores.append(tasks.create_task(_prune(ledger, store.prune, self._retention)))
        logs_kept_for = min(KEPT_FOR, self._retention or KEPT_FOR)
        chores.append(tasks.create_task(_prune(ledger, store.prune_logs, logs_kept_for)))
        # A batch's short-lived objects would otherwise set off many collections that find nothing.
        gc.freeze()
        gc.set_threshold(50_000)
        log("keeper_ready", "The keeper is storing events.")
        stream = EventStream(self._redis_url)
        try:
            recovery = Recovery(self._identity, ledger, store, self._counters)
            writer = AuditWriter(stream, store, recovery, self._counters, bool(self._webhook), self._tracing)
            await writer.run(self._stop)
        finally:
            await stream.close()
            for chore in chores:
                chore.cancel()
            if self._tracing:
                await asyncio.to_thread(self._tracing.close)


async def _archive_memories(entries: MemoryStore) -> None:
    """Every hour, moves the entries that have long been unused into memory's archive."""
    while True:
        try:
            while count := await asyncio.to_thread(entries.archive_unused):
                log("memory_archived", f"Unused entries moved to the archive: {count}.", entries=count)
                await asyncio.sleep(0.1)  # lets new events have the write lock
        except ReachError as error:
            warn("archive_failed", str(error))
        await asyncio.sleep(_CHORE_SECONDS)


def retention_period(settings: Settings) -> timedelta | None:
    text = settings.get("AUDIT_DAYS")
    if text is None:
        return None
    try:
        days = float(text)
    except ValueError:
        days = math.nan
    if not 0 < days <= _MAX_AUDIT_DAYS:
        raise ConfigError(
            f"REACH_AUDIT_DAYS must be a number of days above 0 and up to {_MAX_AUDIT_DAYS}, not {text!r}. "
            "Leave it unset to keep everything."
        )
    return timedelta(days=days)


async def _prune(ledger: Ledger, remove_some: Callable[[datetime], int], period: timedelta) -> None:
    """Every hour, removes the audit rows or the logs that are older than `period`."""
    while True:
        try:
            # On the clock that stamped the rows: this host's may be far ahead.
            before = datetime.fromtimestamp(await ledger.time(), UTC) - period
            while await asyncio.to_thread(remove_some, before):
                await asyncio.sleep(0.1)  # lets new events have the write lock
        except ReachError as error:
            warn("retention_failed", str(error))
        await asyncio.sleep(_CHORE_SECONDS)
