"""Admission and submission: all calls that are waiting go to the ledger in one script."""

import asyncio
import time
from collections import deque
from copy import copy
from dataclasses import dataclass
from math import inf

from reach_workers.admission import Admission
from reach_workers.calls import Call, CallError, Result
from reach_workers.client.transport import Undelivered
from reach_workers.errors import Unavailable
from reach_workers.ledger import Ledger
from reach_workers.ledger.entries import Submission, submission
from reach_workers.ledger.link import NotRun
from reach_workers.ledger.replies import Replies, Waiter
from reach_workers.logs import log_bug

_BATCH_CALLS = 256
_BATCH_BYTES = 1 << 20  # Redis holds a batch twice over while it decides whether there is room for it
# A call that may have arrived is sent again for less time than the ledger remembers an ended one.
_RESEND_SECONDS = 20
_CONNECT_SECONDS = 3


@dataclass(slots=True)
class Outgoing:
    call: Call
    waiter: Waiter
    refusal: CallError | None = None  # decided before admission
    wait: float | None = None
    notify: str | None = None  # who the ledger tells of the result
    start_by: float | None = None  # on `time.monotonic()`; it must not start later, approved or not
    parent_fence: int | None = None
    maybe_sent: bool = False
    failing_since: float = inf
    timer: asyncio.TimerHandle | None = None


class Outbox:
    def __init__(self, ledger: Ledger, replies: Replies) -> None:
        self._ledger = ledger
        self._replies = replies
        self._queue: deque[Outgoing] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._admission: Admission | None = None

    def put(self, item: Outgoing) -> None:
        self._queue.append(item)
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_all())

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    async def admission(self) -> Admission:
        """The checks for the current catalog."""
        catalog = await self._ledger.catalog()
        if not catalog:
            raise Unavailable(
                "No worker has published a catalog. Start one with `reach worker` or `reach up`."
            )
        if not self._admission or self._admission.catalog is not catalog:
            self._admission = Admission(catalog)
        return self._admission

    async def _send_all(self) -> None:
        while self._queue:
            began = time.monotonic()
            try:
                await self._send_batch()
            except Unavailable as error:
                self._give_up_on_overdue(began, error)
                await asyncio.sleep(0.05)
            except Exception as error:
                # A fault of ours, and no outage. Nobody awaits this task, so the callers raise it.
                while self._queue:
                    self._queue.popleft().waiter.fail(error)

    async def _send_batch(self) -> None:
        await self._replies.require_connection()
        admission = self._admission or await self.admission()
        taken, batch, entries = self._admit(admission)
        first_timers = [item for item in batch if not item.maybe_sent]
        _mark_sent(first_timers, True)
        try:
            answers = await self._ledger.submit(entries, admission.catalog.version)
        except NotRun:
            _mark_sent(first_timers, False)
            raise
        if answers is None:
            self._admission = None
            _mark_sent(first_timers, False)
            return
        now = time.monotonic()
        for item, entry, answer in zip(batch, entries, answers, strict=True):
            _on_answer(item, entry, answer, now)
        for _ in range(taken):
            self._queue.popleft()

    def _admit(self, admission: Admission) -> tuple[int, list[Outgoing], list[Submission]]:
        """How many were taken from the front of the queue, and those of them that are to be sent."""
        batch: list[Outgoing] = []
        entries: list[Submission] = []
        taken = size = 0
        for item in self._queue:
            taken += 1
            if item.waiter.future.done():
                continue  # its caller has gone, or has been told that the call did not run
            batch.append(item)
            entries.append(_entry(item, admission))
            size += len(entries[-1].request)
            if len(entries) == _BATCH_CALLS or size > _BATCH_BYTES:
                break
        return taken, batch, entries

    def _give_up_on_overdue(self, failed_at: float, error: Exception) -> None:
        now = time.monotonic()
        for item in self._queue:
            item.failing_since = min(item.failing_since, failed_at)
            if now - item.failing_since >= (_RESEND_SECONDS if item.maybe_sent else _CONNECT_SECONDS):
                executed = "unknown" if item.maybe_sent else "no"
                item.waiter.fail(Undelivered(error, item.call.call_id, executed, item.call))  # type: ignore[arg-type]
        self._queue = deque(item for item in self._queue if not item.waiter.future.done())


def _mark_sent(items: list[Outgoing], maybe_sent: bool) -> None:
    for item in items:
        item.maybe_sent = maybe_sent


def _entry(item: Outgoing, admission: Admission) -> Submission:
    # Admission changes the call, and a newer catalog must see it as the caller gave it.
    call = copy(item.call)
    try:
        decision = item.refusal or admission.admit(call)
    except Exception as error:  # one call must not fail the others in its batch
        log_bug(f"Checking a call of {call.tool_name} failed")
        call.arguments = None
        decision = CallError(
            "InternalError", f"The call could not be checked ({type(error).__name__}).", False
        )
    if isinstance(decision, CallError):
        entry = submission(call, decision)
    else:
        entry = submission(call, None, write=not decision.idempotent)
    entry.waiter, entry.parent_fence = item.notify, item.parent_fence
    if item.start_by is not None:
        entry.lifetime = round((item.start_by - time.monotonic()) * 1000)
    return entry


def _on_answer(item: Outgoing, entry: Submission, answer: Result | None, now: float) -> None:
    waiter = item.waiter
    waiter.accepted_at = now
    if answer:
        waiter.end(answer)
    elif item.wait == 0:
        call = item.call
        ids = {"call_id": call.call_id, "req_id": call.req_id, "trace_id": call.trace_id}
        waiter.end(Result(tool_name=entry.tool, status="pending", **ids))  # type: ignore[arg-type]
    elif item.wait is not None and not waiter.future.done():
        item.timer = asyncio.get_running_loop().call_later(item.wait, waiter.end, None)
