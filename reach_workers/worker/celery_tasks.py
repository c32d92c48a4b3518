"""Messages from Celery's `send_task`: each becomes a call, and Celery's own tracer runs what is linked to it.

`ledger/lua/celery.lua` keeps a message until it is dealt with, so anything here may be left half done.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import msgspec
from celery import Celery
from celery.app.trace import build_tracer
from celery.backends.redis import RedisBackend
from celery.exceptions import TaskError
from kombu.exceptions import OperationalError
from redis import RedisError

from reach_workers.background import BackgroundTasks
from reach_workers.calls import CallError
from reach_workers.client.requests import malformed, read_request
from reach_workers.client.session import LedgerClient
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import CeleryTask, TakenMessage, call_id_for, read_task
from reach_workers.ledger.connection import RedisAddress
from reach_workers.ledger.sentinel import Place
from reach_workers.logs import log_bug, warn

# Options of the HTTP API, which mean nothing here: `get()` always gives the whole, final result.
_IGNORED = ("full", "wait")


class CeleryTasks:
    """The messages that this worker has taken."""

    def __init__(self, url: str, client: LedgerClient) -> None:
        self._client = client
        self._canvas = _Canvas(url)
        self._pending = BackgroundTasks()

    def __len__(self) -> int:
        return len(self._pending)

    def take(self, message: TakenMessage) -> None:
        task = read_task(message.text)
        if not task:
            warn("message_dropped", "Dropped a message that is not a Celery task", size=len(message.text))
            self._keep(partial(self._forget, message.key.decode()))
        else:
            self._keep(
                partial(self._continue if message.has_ended else self._submit, task, message.key.decode())
            )

    def revoke(self, task_id: str, interrupt: bool) -> None:
        self._keep(partial(self._client.ledger.revoke, call_id_for(task_id), interrupt))

    def _keep(self, work: Callable[[], Awaitable[None]]) -> None:
        self._pending.start(_through_outages(work))

    async def _submit(self, task: CeleryTask, key: str) -> None:
        call_id, ledger = call_id_for(task.id), self._client.ledger
        if task.eta and await ledger.operate(
            "defer_message", key=key, id=call_id, eta=round(task.eta * 1000)
        ):
            return
        fields = {name: value for name, value in task.fields.items() if name not in _IGNORED}
        call, refusal = (
            malformed(fields, task.problem, call_id) if task.problem else read_request(fields, call_id)
        )
        left = None if task.expires_at is None else task.expires_at - time.time()
        if task.too_large and task.problem:
            refusal = CallError("TooLarge", task.problem, False)
        elif not refusal and left is not None and left <= 0:
            refusal = CallError("Expired", "The task expired before a worker took it.", True)
        waiter = f"celery-linked:{key}" if task.canvas else f"celery:{task.id}"
        await self._client.call(call, refusal, wait=0, full=False, celery=(waiter, key), lifetime=left)

    async def _continue(self, task: CeleryTask, key: str) -> None:
        # After a failure of Redis, the message comes round again.
        ledger = self._client.bulk
        with suppress(OperationalError, RedisError):
            # Without one, another worker has dealt with it, or this connection is still with an old primary.
            if envelope := await ledger.linked_result(key):
                await self._canvas.finish(task, envelope, primary := ledger.primary)
                await ledger.until_replicated()
                if ledger.primary == primary:  # or the failover may have discarded what Celery sent
                    await _through_outages(partial(self._forget, key))

    async def _forget(self, key: str) -> None:
        await self._client.ledger.operate("forget_message", key=key)


async def _through_outages(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except Unavailable:
            await asyncio.sleep(0.2)


class CeleryApp(Celery):  # type: ignore[misc]
    """Heeds no CELERY_* or Django variable: those are another app's, and may be a tool's secrets."""

    def __init__(self, url: str, settings: dict[str, Any]) -> None:
        settings = RedisAddress(url).for_celery() | settings
        self._url = settings.pop("broker_url")
        super().__init__(
            "reach", loader="app", backend="disabled", config_source=settings, fixups=(), set_as_current=False
        )

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self._url, **options)

    connection_for_read = connection_for_write


class _Backend(RedisBackend):  # type: ignore[misc]
    """Celery's result backend on the broker's connection, which knows of TLS, sockets and Sentinels."""

    @cached_property
    def client(self) -> Any:
        self._broker = self.app.connection_for_write().ensure_connection(max_retries=0)
        return self._broker.default_channel.client

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Celery would subscribe to the result of each task that is sent, and nobody reads those here."""

    def mark_as_failure(self, task_id: str, exc: Exception, *arguments: Any, **options: Any) -> None:
        """Celery would store a lost connection as the task's own failure, though its call has succeeded."""
        if isinstance(exc, OperationalError | RedisError):
            raise exc
        super().mark_as_failure(task_id, exc, *arguments, **options)


class _CanvasApp(CeleryApp):
    @cached_property
    def backend(self) -> _Backend:
        """Not a setting, which CELERY_RESULT_BACKEND would override."""
        return _Backend(app=self)


class _Canvas:
    """Ends a linked task as a stock worker would, by running a task that gives the call's envelope.

    Celery then sends its callbacks and the rest of its chain, stores its result, and counts it in its chord.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._thread = ThreadPoolExecutor(1, "reach-canvas")  # Celery blocks
        self._tracers: dict[Place | None, Callable[..., object]] = {}

    async def finish(self, task: CeleryTask, envelope: bytes, primary: Place | None) -> None:
        """Left to ask the Sentinels, Celery would stay with an old primary for as long as that answers."""
        await asyncio.get_running_loop().run_in_executor(self._thread, self._finish, task, envelope, primary)

    def _finish(self, task: CeleryTask, envelope: bytes, primary: Place | None) -> None:
        try:
            if primary not in self._tracers:
                self._tracers = {primary: self._new_tracer(primary)}
            self._tracers[primary](task.id, (envelope,), {}, task.canvas)
        except (OperationalError, RedisError):
            raise
        except Exception:  # noqa: BLE001 - a canvas that Celery cannot read must not come round for ever
            log_bug("Celery could not run what is linked to the task", call_id=call_id_for(task.id))

    def _new_tracer(self, primary: Place | None) -> Callable[..., object]:
        app = _CanvasApp(self._url, RedisAddress(self._url).for_celery(primary))
        app.set_current()  # for this thread
        task = app.task(name="reach.finish", shared=False, lazy=False, throws=(TaskError,))(_result_of)
        logging.getLogger("celery.app.trace").disabled = True  # it would log every result
        tracer: Callable[..., object] = build_tracer(task.name, task, app=app)
        return tracer


def _result_of(envelope: bytes) -> Any:
    result = msgspec.json.decode(envelope)
    if error := result.get("error"):
        # Celery's own class, since the sender may have no Reach code.
        raise TaskError(f"{error['type']}: {error['message']}", result)
    return result
