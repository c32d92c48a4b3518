"""Calls straight to the ledger, for any caller: what the Redis client, the gateway and workers share."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from copy import copy
from math import inf

import msgspec

from reach_workers.admission import Admission
from reach_workers.admission.targets import opening
from reach_workers.calls import MAX_NAME_CHARS, Call, CallError, OnProgress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.catalog.definitions import Catalog
from reach_workers.client.requests import new_call_id
from reach_workers.client.transport import NewTrace, Undelivered
from reach_workers.errors import Denied, Unavailable
from reach_workers.events import Note
from reach_workers.ledger import Ledger
from reach_workers.ledger.celery_messages import USABLE_ID
from reach_workers.ledger.connection import NotRun, retry_once
from reach_workers.ledger.encoding import Owner, Submission, submission, unreadable
from reach_workers.ledger.replies import OUTAGE_SECONDS, ReplyListener, Waiter, not_found
from reach_workers.logs import log_bug

# How long `cancel` waits for a running call to stop, so that it can say how the call ended.
_STOP_SECONDS = 3

OnCatalog = Callable[[Catalog], Awaitable[None]]  # awaited before a new catalog admits any call


class LedgerClient:
    """Belongs to the event loop that made it. Its methods raise `Undelivered` when Redis is away."""

    def __init__(self, url: str, public_url: str | None = None, on_catalog: OnCatalog | None = None) -> None:
        self.ledger = Ledger(url, public_url)
        self.bulk = Ledger(url)  # large results must not hold up other calls
        self._replies = ReplyListener(url, self.ledger)
        self._submitter = Submitter(self.ledger, self._replies, on_catalog)
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            await self._replies.run()
        finally:
            self._submitter.close()
            await self.ledger.close()
            await self.bulk.close()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def admission(self) -> Admission:
        """The checks for the current catalog."""
        return await retry_once(self._submitter.admission)

    async def call(
        self,
        call: Call,
        refusal: CallError | None = None,
        *,
        wait: float | None = None,
        full: bool = True,
        on_progress: OnProgress | None = None,
        celery: tuple[str, str] | None = None,  # a task's waiter, and the key of its message
        lifetime: float | None = None,
        parent_fence: int | None = None,
    ) -> Result:
        """Admits and submits the call, and waits until it ends, needs approval, or `wait` is over."""
        notify = celery[0] if celery else None if wait == 0 else self._replies.channel
        item = PendingCall(call, refusal, wait, on_progress, notify, lifetime, parent_fence)
        if celery:
            item.message = celery[1]
        self._replies.add(item)
        self._submitter.put(item)
        try:
            result = await item.future
        except Undelivered:
            raise
        except Unavailable as error:
            raise Undelivered(error, call.call_id, "unknown" if item.maybe_sent else "no", call) from error
        finally:
            self._replies.remove(item)
            if item.timer:
                item.timer.cancel()
        if result is None:
            return await self.wait(call.call_id, Owner(), 0, full=full)
        if result.status == "pending" and wait != 0:
            # It joined an earlier call, whose result may have been published already.
            return await self.wait(result.call_id, Owner(), wait, full, on_progress, through_approval=False)
        return await self._with_data(result, full) if result.data_expired else result

    async def wait(
        self,
        call_id: str,
        owner: Owner,
        timeout: float | None,
        full: bool = True,
        on_progress: OnProgress | None = None,
        through_approval: bool = True,
    ) -> Result:
        """The final result, or at the timeout the call as it stands."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            result = await self._look(call_id, owner, deadline)
            if not result.done and timeout != 0:
                result = await self._await(Waiter(call_id, through_approval, on_progress), deadline)
        except Unavailable as error:
            raise Undelivered(error, call_id, "unknown") from error
        return await self._with_data(result, full) if result.data_expired else result

    async def cancel(self, call_id: str, owner: Owner, full: bool = True) -> Result:
        try:
            if (await self._look(call_id, owner, time.monotonic())).done:
                return await self.wait(call_id, owner, 0, full)
            await self.ledger.cancel(call_id, owner)
        except Unavailable as error:
            raise Undelivered(error, call_id, "unknown") from error
        return await self.wait(call_id, owner, _STOP_SECONDS, full)

    async def annotate(self, agent: str | None, notes: list[Note], token_roles: tuple[str, ...] = ()) -> None:
        """Raises `Denied` for an agent that may not act for a note's user, or `Unavailable`."""
        admission = await self.admission()
        for note in notes:
            if objection := admission.objection(agent, note.user_id, token_roles):
                raise Denied(objection)
        admission.withhold_request(agent or "", notes)
        await self.ledger.annotate(agent or "", notes)

    async def reserve(
        self, agent: str | None, wanted: Reservation, token_roles: tuple[str, ...] = ()
    ) -> Allowance:
        """For a model that runs outside the fleet. Raises like `annotate`."""
        admission = await self.admission()
        if objection := admission.objection(agent, wanted.user_id, token_roles):
            raise Denied(objection)
        return await retry_once(lambda: self.ledger.budgets.reserve(admission.catalog, agent or "", wanted))

    async def begin(self, agent: str | None, trace: NewTrace, token_roles: tuple[str, ...] = ()) -> str:
        """Returns the trace's id. Raises like `annotate`."""
        admission, trace_id = self._submitter.latest, trace.trace_id or new_call_id()
        # A trace grants nothing, so an older catalog will do, unless that would leave it unrecorded.
        if not (admission and admission.targets) or admission.objection(agent, trace.user_id, token_roles):
            admission = await self.admission()
        if objection := admission.objection(agent, trace.user_id, token_roles):
            raise Denied(objection)
        if admission.targets:
            start = opening(trace.request, trace.untrusted)
            await retry_once(lambda: self.ledger.begin(agent or "", trace.user_id, trace_id, start))
        return trace_id

    async def data(self, call_id: str) -> bytes | None:
        return await retry_once(lambda: self.bulk.data(call_id))

    async def _await(self, waiter: Waiter, deadline: float | None) -> Result:
        """Only for a call whose owner has been checked: a waiter takes whatever is published for its id."""
        waiter.accepted_at = time.monotonic()
        self._replies.add(waiter)
        try:
            waiter.update(await self._look(waiter.call_id, Owner(), deadline, self._replies.channel))
            await asyncio.wait([waiter.future], timeout=deadline and max(0, deadline - time.monotonic()))
        finally:
            self._replies.remove(waiter)
        result = waiter.future.result() if waiter.future.done() else None
        return result or await self._look(waiter.call_id, Owner(), deadline)

    async def _look(
        self, call_id: str, owner: Owner, deadline: float | None, notify: str | None = None
    ) -> Result:
        if not (isinstance(call_id, str) and USABLE_ID.fullmatch(call_id)):
            return not_found(ascii(call_id)[:MAX_NAME_CHARS])
        give_up = min(time.monotonic() + OUTAGE_SECONDS, deadline or float("inf"))
        tries = 0
        while True:
            try:
                return (await self.ledger.look([call_id], owner, notify))[0] or not_found(call_id)
            except Unavailable:
                if (tries := tries + 1) > 1 and time.monotonic() >= give_up:
                    raise
                await asyncio.sleep(0.1)

    async def _with_data(self, result: Result, full: bool) -> Result:
        """For an envelope that came without its data, which the ledger marks with `data_expired`."""
        if result.truncated and not full:
            return msgspec.structs.replace(result, data_expired=False)
        try:
            data = await retry_once(lambda: self.bulk.deliver_data(result.call_id))
            if data is None:
                return result.without_its_data()
            return msgspec.structs.replace(
                result, data=msgspec.json.decode(data), truncated=False, data_expired=False
            )
        except Unavailable as error:
            raise Undelivered(error, result.call_id, "unknown") from error
        except (ValueError, RecursionError) as error:
            return unreadable(result.call_id, error)


_SMALL_BATCH_CALLS, _BATCH_CALLS = 16, 256
_BATCH_BYTES = 1 << 20  # Redis holds a batch twice over while it decides whether there is room for it
# A call that may have arrived is sent again for less time than the ledger remembers an ended one.
_RESEND_SECONDS = 20
_CONNECT_SECONDS = 3


class PendingCall(Waiter):
    """A call from its caller's request to its result."""

    message: str | None = None  # see `Submission`
    maybe_sent = False
    failing_since = inf
    timer: asyncio.TimerHandle | None = None  # ends the wait

    def __init__(
        self,
        call: Call,
        refusal: CallError | None,
        wait: float | None,
        on_progress: OnProgress | None,
        notify: str | None,
        lifetime: float | None,
        parent_fence: int | None,
    ) -> None:
        super().__init__(call.call_id, False, on_progress)
        self.call = call
        self.refusal = refusal  # decided before admission
        self.wait = wait
        self.notify = notify  # who the ledger tells of the result
        self.start_by = None if lifetime is None else time.monotonic() + lifetime  # approved or not
        self.parent_fence = parent_fence


class Submitter:
    """Admits calls and submits them. Those that are waiting go to the ledger in batches."""

    def __init__(self, ledger: Ledger, replies: ReplyListener, on_catalog: OnCatalog | None) -> None:
        self._ledger = ledger
        self._replies = replies
        self._on_catalog = on_catalog
        self._queue: deque[PendingCall] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._admission: Admission | None = None

    @property
    def latest(self) -> Admission | None:
        return self._admission

    def put(self, item: PendingCall) -> None:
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
            if self._on_catalog:
                await self._on_catalog(catalog)
            self._admission = Admission(catalog)
            self._replies.confirms_all = self._admission.targets is not None
        return self._admission

    async def _send_all(self) -> None:
        while self._queue:
            began = time.monotonic()
            try:
                await self._send_batch()
            except Unavailable as error:
                self._give_up_after_outage(began, error)
                await asyncio.sleep(0.05)
            except Exception as error:  # noqa: BLE001 - handed to the callers
                # A fault of ours, and no outage. Nobody awaits this task, so the callers raise it.
                while self._queue:
                    self._queue.popleft().fail(error)

    async def _send_batch(self) -> None:
        await self._replies.require_connection()
        admission = self._admission or await self.admission()
        taken, batch, entries = self._admit(admission)
        unsent = [item for item in batch if not item.maybe_sent]
        _mark_sent(unsent, True)
        try:
            answers = await self._ledger.submit(entries, admission.catalog.version)
        except NotRun:
            _mark_sent(unsent, False)
            raise
        if answers is None:
            self._admission = None
            _mark_sent(unsent, False)
            return
        now = time.monotonic()
        for item, entry, answer in zip(batch, entries, answers, strict=True):
            _on_answer(item, entry, answer, now)
        for _ in range(taken):
            self._queue.popleft()

    def _admit(self, admission: Admission) -> tuple[int, list[PendingCall], list[Submission]]:
        """How many were taken from the front of the queue, and those of them that are to be sent."""
        batch: list[PendingCall] = []
        entries: list[Submission] = []
        taken = size = 0
        # Only a part, which workers run while Redis takes the rest: up to a sixth more calls a second.
        most = min(max(len(self._queue) // 4, _SMALL_BATCH_CALLS), _BATCH_CALLS)
        for item in self._queue:
            taken += 1
            if item.future.done():
                continue  # its caller has gone, or has been told that the call did not run
            batch.append(item)
            entries.append(_entry(item, admission))
            size += len(entries[-1].request)
            if len(entries) == most or size > _BATCH_BYTES:
                break
        return taken, batch, entries

    def _give_up_after_outage(self, failed_at: float, error: Exception) -> None:
        now = time.monotonic()
        for item in self._queue:
            # Without a connection, the time counts from the first failure: that may have been a stall of our
            # own process, which deserves another try.
            item.failing_since = min(item.failing_since, failed_at if item.maybe_sent else now)
            if now - item.failing_since >= (_RESEND_SECONDS if item.maybe_sent else _CONNECT_SECONDS):
                executed = "unknown" if item.maybe_sent else "no"
                item.fail(Undelivered(error, item.call.call_id, executed, item.call))  # type: ignore[arg-type]
        self._queue = deque(item for item in self._queue if not item.future.done())


def _mark_sent(items: list[PendingCall], maybe_sent: bool) -> None:
    for item in items:
        item.maybe_sent = maybe_sent


def _entry(item: PendingCall, admission: Admission) -> Submission:
    # Admission changes the call, and a newer catalog must see it as the caller gave it.
    call, provenance = copy(item.call), None
    try:
        decision = item.refusal or admission.admit(call)
        if admission.targets and not isinstance(decision, CallError):
            provenance = admission.targets.provenance(call, decision)
    except Exception as error:  # noqa: BLE001 - one call must not fail the others in its batch
        log_bug(f"Checking a call of {call.tool_name} failed")
        call.arguments = None
        decision = CallError(
            "InternalError", f"The call could not be checked ({type(error).__name__}).", False
        )
    if isinstance(decision, CallError):
        entry = submission(call, decision)
    else:
        entry = submission(call, None, write=not decision.idempotent)
        if provenance:
            entry.add_provenance(call, decision, provenance)
    entry.waiter, entry.parent_fence, entry.message = item.notify, item.parent_fence, item.message
    if item.start_by is not None:
        entry.lifetime = round((item.start_by - time.monotonic()) * 1000)
    return entry


def _on_answer(item: PendingCall, entry: Submission, answer: Result | None, now: float) -> None:
    item.accepted_at = now
    if item.early and not answer:
        item.update(item.early)
    if answer:
        item.end(answer)
    elif item.wait == 0:
        call = item.call
        item.end(
            Result(
                call_id=call.call_id,
                req_id=call.req_id,
                trace_id=call.trace_id,
                tool_name=entry.tool,
                status="pending",
            )
        )
    elif item.wait is not None and not item.future.done():
        item.timer = asyncio.get_running_loop().call_later(item.wait, item.end, None)
