"""Waiting for calls: the ledger publishes each result to its waiters' channels."""

import asyncio
import secrets
import time
from contextlib import suppress

import msgspec

from reach_workers.background import BackgroundTasks
from reach_workers.calls import CallError, OnProgress, Progress, Result
from reach_workers.errors import Unavailable
from reach_workers.ledger.connection import RedisConnection
from reach_workers.ledger.encoding import read_result
from reach_workers.ledger.operations import Ledger

# How long a waiter sits out an outage of Redis before its caller hears of it.
OUTAGE_SECONDS = 60
_REREAD_SECONDS = 5
_REREAD_BATCH = 500


class Waiter:
    """One caller that waits for one call. With `through_approval`, `need_approval` does not end the wait."""

    def __init__(self, call_id: str, through_approval: bool, on_progress: OnProgress | None) -> None:
        self.call_id = call_id
        self.through_approval = through_approval
        self.on_progress = on_progress
        # None as a result means that the time is up.
        self.future: asyncio.Future[Result | None] = asyncio.get_running_loop().create_future()
        self.accepted_at: float | None = None  # when the ledger was known to have the call
        self.early: Result | None = None  # it came before that, so a failover may yet take the call back

    def update(self, result: Result) -> None:
        if self.accepted_at is None:
            self.early = result
        elif result.done or (result.status == "need_approval" and not self.through_approval):
            self.end(result)

    def end(self, result: Result | None) -> None:
        if not self.future.done():
            self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


def not_found(call_id: str) -> Result:
    message = "You have no call with this id. Results are kept for 15 minutes at most."
    return Result(
        call_id=call_id, status="error", error=CallError("NotFound", message, False), executed="unknown"
    )


class ReplyListener:
    """One subscription for all of a client's waiters. Messages can be lost, so it also rereads records."""

    def __init__(self, url: str, ledger: Ledger) -> None:
        self.channel = f"reach:replies:{secrets.token_hex(8)}"
        self.confirms_all = False  # set where traces are kept
        self._ledger = ledger
        self._redis = RedisConnection(url)
        self._waiters: dict[str, list[Waiter]] = {}
        self._outage: Unavailable | None = None
        self._first_try_over = asyncio.Event()  # to subscribe
        self._answered_at = time.monotonic()
        self._confirming = BackgroundTasks()

    async def run(self) -> None:
        try:
            await asyncio.gather(self._listen(), self._poll())
        except Exception as error:
            self._fail_all(error)  # a fault of ours must not pass for a closed client
            raise
        finally:
            for task in self._confirming:
                task.cancel()
            await self._redis.close()
            self._fail_all(Unavailable("The client was closed."))

    async def require_connection(self) -> None:
        """Raises while Redis is known to be away, so that nothing is sent into a dead connection."""
        await self._first_try_over.wait()
        if self._outage:
            raise Unavailable(str(self._outage))

    def add(self, waiter: Waiter) -> None:
        self._waiters.setdefault(waiter.call_id, []).append(waiter)

    def remove(self, waiter: Waiter) -> None:
        others = self._waiters[waiter.call_id]
        others.remove(waiter)
        if not others:
            del self._waiters[waiter.call_id]

    async def _listen(self) -> None:
        while True:
            try:
                await self._redis.subscribe(self.channel, self._dispatch)
                self._outage = None
                self._first_try_over.set()
                await self._reread(older_than=0)
                await self._redis.until_lost()
            except Unavailable as error:
                await self._redis.close()
                self._outage = error
                self._first_try_over.set()
                await asyncio.sleep(0.1)

    def _dispatch(self, message: bytes) -> None:
        if message.startswith(b"~"):
            progress = msgspec.json.decode(message[1:], type=Progress)
            for waiter in self._waiters.get(progress.call_id, ()):
                if waiter.on_progress:
                    # A callback that raises must not stop other callers' results.
                    asyncio.get_running_loop().call_soon(waiter.on_progress, progress)
            return
        for envelope in message.split(b"\n"):
            result = read_result(envelope)
            if (result.executed == "no" or self.confirms_all) and result.done and self._ledger.has_replicas:
                self._confirming.start(self._confirm(result))
            else:
                self._update(result)

    async def _confirm(self, result: Result) -> None:
        """A caller that hears "it did not run" will repeat the call, so no failover may undo that end.

        Nor may one make a trace forget a result that its model has read.
        """
        with suppress(Unavailable):  # it is reread later
            if confirmed := (await self._ledger.look([result.call_id]))[0]:
                self._update(confirmed)

    def _update(self, result: Result) -> None:
        for waiter in self._waiters.get(result.call_id, ()):
            waiter.update(result)

    async def _poll(self) -> None:
        seconds = 0
        while True:
            await asyncio.sleep(1)
            seconds += 1
            if not self._waiters:
                self._answered_at = time.monotonic()
                continue
            with suppress(Unavailable):
                # With no worker or keeper alive, the waiter itself must end calls that are overdue.
                await self._ledger.tick()
                self._answered_at = time.monotonic()
                if seconds % _REREAD_SECONDS == 0:
                    await self._reread(older_than=1)
            if time.monotonic() - self._answered_at > OUTAGE_SECONDS:
                self._fail_all(Unavailable(f"Redis has been away for {OUTAGE_SECONDS} seconds."))

    async def _reread(self, older_than: float) -> None:
        before = time.monotonic() - older_than
        ids = [
            call_id
            for call_id, waiters in self._waiters.items()
            if any(waiter.accepted_at and waiter.accepted_at <= before for waiter in waiters)
        ]
        for first in range(0, len(ids), _REREAD_BATCH):
            batch = ids[first : first + _REREAD_BATCH]
            for call_id, result in zip(batch, await self._ledger.look(batch), strict=True):
                self._update(result or not_found(call_id))

    def _fail_all(self, error: Exception) -> None:
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.fail(error)
