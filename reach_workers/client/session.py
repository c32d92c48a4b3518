"""Calls straight to the ledger, for any caller: what the Redis client, the gateway and workers share."""

import asyncio
import time

import msgspec

from reach_workers.admission import Admission
from reach_workers.calls import MAX_NAME_CHARS, Call, CallError, OnProgress, Result
from reach_workers.client.outbox import Outbox, Outgoing
from reach_workers.client.transport import Undelivered
from reach_workers.errors import Denied, Unavailable
from reach_workers.events import Note
from reach_workers.ledger import Ledger
from reach_workers.ledger.entries import Owner, unreadable
from reach_workers.ledger.link import twice
from reach_workers.ledger.messages import USABLE_ID
from reach_workers.ledger.replies import OUTAGE_SECONDS, Replies, Waiter, not_found

# How long `cancel` waits for a running call to stop, so that it can say how the call ended.
_STOP_SECONDS = 3


class Session:
    """Belongs to the event loop that made it. Its methods raise `Undelivered` when Redis is away."""

    def __init__(self, url: str, public_url: str | None = None) -> None:
        self.ledger = Ledger(url, public_url)
        self.bulk = Ledger(url)  # large results must not hold up other calls
        self._replies = Replies(url, self.ledger)
        self._outbox = Outbox(self.ledger, self._replies)
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            await self._replies.run()
        finally:
            self._outbox.close()
            await self.ledger.close()
            await self.bulk.close()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def admission(self) -> Admission:
        """The checks for the current catalog."""
        return await twice(self._outbox.admission)

    async def call(
        self,
        call: Call,
        refusal: CallError | None = None,
        *,
        wait: float | None = None,
        full: bool = True,
        on_progress: OnProgress | None = None,
        celery_task: str | None = None,
        lifetime: float | None = None,
        parent_fence: int | None = None,
    ) -> Result:
        """Admits and submits the call, and waits until it ends, needs approval, or `wait` is over."""
        waiter = Waiter(call.call_id, False, on_progress)
        notify = f"celery:{celery_task}" if celery_task else None if wait == 0 else self._replies.channel
        start_by = None if lifetime is None else time.monotonic() + lifetime
        item = Outgoing(call, waiter, refusal, wait, notify, start_by, parent_fence)
        self._replies.add(waiter)
        self._outbox.put(item)
        try:
            result = await waiter.future
        except Undelivered:
            raise
        except Unavailable as error:
            raise Undelivered(error, call.call_id, "unknown" if item.maybe_sent else "no", call) from error
        finally:
            self._replies.remove(waiter)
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
        await self.ledger.annotate(agent or "", notes)

    async def data(self, call_id: str) -> bytes | None:
        return await twice(lambda: self.bulk.data(call_id))

    async def _await(self, waiter: Waiter, deadline: float | None) -> Result:
        """Only for a call whose owner has been checked: a waiter takes whatever is published for its id."""
        waiter.accepted_at = time.monotonic()
        self._replies.add(waiter)
        try:
            waiter.offer(await self._look(waiter.call_id, Owner(), deadline, self._replies.channel))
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
        if result.truncated and not full:
            return msgspec.structs.replace(result, data_expired=False)
        try:
            data = await twice(lambda: self.bulk.deliver_data(result.call_id))
            if data is None:
                return result.without_its_data()
            return msgspec.structs.replace(
                result, data=msgspec.json.decode(data), truncated=False, data_expired=False
            )
        except Unavailable as error:
            raise Undelivered(error, result.call_id, "unknown") from error
        except (ValueError, RecursionError) as error:
            return unreadable(result.call_id, error)
