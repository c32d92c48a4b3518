"""The ledger as a worker uses it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from reach_workers.calls import Progress
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import priority_queues_of, queue_of, tool_of
from reach_workers.ledger.connection import REPLY_SECONDS, RedisConnection, retry_once, run_script
from reach_workers.ledger.encoding import AttemptReport, PublishedSource
from reach_workers.ledger.status import WorkerStatus

# Short enough that a dead worker's calls are settled within 10 s, long enough to outlast a hiccup.
LEASE_SECONDS = 6
_OFFER_SECONDS = 0.06  # a little over what `lua/offers.lua` gives one

Started = tuple[bytes, int, int, int, int, int]  # request, fence, attempt, ms to begin, approved, rated


class ProgressReport(Struct):
    id: str
    fence: int
    progress: str


class StepInput(Struct, omit_defaults=True):
    """See `lua/operations/step.lua`."""

    worker: str
    epoch: str
    number: int
    lease: int
    reports: list[AttemptReport]
    room: dict[str, int]
    offers: dict[str, str]
    popped: dict[str, list[str]]
    progress: list[ProgressReport]
    probes: list[str]
    tick: bool = False
    roam: bool = False


class StepReply(NamedTuple):
    """The reply to a step."""

    started: list[Started]
    foreign: list[bytes]  # messages from `send_task`
    backlog: list[tuple[bytes, int]]  # tool, messages left on its queue
    cancels: list[bytes]
    next_timer_ms: int  # -1 when none is known


def progress_report(fence: int, progress: Progress) -> ProgressReport:
    return ProgressReport(progress.call_id, fence, msgspec.json.encode(progress).decode())


class WorkerSession:
    def __init__(self, url: str, worker_id: str, on_offer_taken: Callable[[list[Started]], None]) -> None:
        self._link = RedisConnection(url)
        self._on_offer_taken = on_offer_taken
        self._offers_end: float | None = None
        self._id = worker_id
        self._epoch = 0
        self._number = 1  # of the next step; it moves on only with a reply

    @property
    def offering(self) -> bool:
        """Whether calls may have been started on an offer, and not been heard of yet."""
        return self._offers_end is not None

    async def join(
        self, description: WorkerStatus, sources: dict[str, PublishedSource], attempts: list[tuple[str, int]]
    ) -> tuple[set[tuple[str, int]], list[bytes]]:
        """Publishes the worker's sources.

        Returns those of its `attempts` (call id, fence) that are still its own, and the messages from
        `send_task` that were in a lost reply.
        """
        self._epoch += 1
        knows = {f"{call_id}#{fence}": (call_id, fence) for call_id, fence in attempts}
        arguments: dict[str, Any] = {
            "worker": self._id,
            "epoch": str(self._epoch),
            "lease": LEASE_SECONDS * 1000,
            "description": msgspec.json.encode(description).decode(),
            "sources": sources,
            "knows": list(knows),
            "unanswered": self._number,
        }
        own, missed = await run_script(self._link, "join", arguments)
        if not self._link.subscribed:
            await self._link.subscribe(f"reach:worker:{self._id}", self._on_message)
        self._number, self._offers_end = self._number + 1, None
        return {knows[each.decode()] for each in own}, missed

    async def step(
        self,
        reports: list[AttemptReport],
        room: dict[str, int],
        offers: dict[str, str],
        popped: dict[str, list[str]],
        progress: list[ProgressReport],
        probes: list[str],
        tick: bool,
        roam: bool,
    ) -> StepReply | None:
        """None when the worker must join again: Redis was emptied, or the lease or connection was lost."""
        if not self._link.subscribed:
            return None
        sender = self._id, str(self._epoch), self._number, LEASE_SECONDS * 1000
        step = StepInput(*sender, reports, room, offers, popped, progress, probes, tick, roam)
        sent_at = time.monotonic()
        if offers:
            self._offers_end = inf
        # A connection that has gone silent must be replaced while the lease still lasts.
        reply = await run_script(self._link, "step", step, patience=LEASE_SECONDS / 2)
        self._number += 1
        if offers:
            self._offers_end = time.monotonic() + _OFFER_SECONDS
        elif self._offers_end and sent_at > self._offers_end:
            self._offers_end = None
        return StepReply(*reply) if reply else None

    def _on_message(self, message: bytes) -> None:
        # Behind the reply to the step that made the offer, should the two have come together.
        asyncio.get_running_loop().call_soon(self._hear, *msgspec.msgpack.decode(message))

    def _hear(self, epoch: str, started: list[tuple[str, int, int, int, int, int]]) -> None:
        # A later join did not name these calls, so it has put them back.
        if epoch == str(self._epoch):
            self._on_offer_taken([(each[0].encode(), *each[1:]) for each in started])

    async def leave(self) -> None:
        try:
            await run_script(self._link, "leave", {"worker": self._id})
        finally:
            await self._link.close()


_BUSY_TOOLS = 32
_TOOLS_PER_POP = 256
_TOOLS_PER_PRIORITY_POP = 2048  # only `send_task(priority=...)` uses those queues, so this pop seldom returns
_BLOCK_SECONDS = 20
_ROAM_AFTER_POPS, _ROAM_WITHIN_SECONDS, _ROAM_SECONDS = 20, 0.4, 1.0


class _Pop:
    def __init__(self, url: str, wake_key: str, queues: Callable[[], list[str]]) -> None:
        self.link = RedisConnection(url)
        self.wake_key = wake_key
        self.queues = queues
        self.blocked_on: set[str] | None = None


class QueueConsumer:
    def __init__(self, url: str, worker_id: str, on_message: Callable[[str, bytes], None]) -> None:
        self._url = url
        self._worker_id = worker_id
        self._on_message = on_message
        self._link = RedisConnection(url)
        self._tasks: set[asyncio.Task[None]] = set()
        self._shard_of: dict[str, int] = {}
        self._tools: list[str] = []
        self._shards: list[_Pop] = []
        self._priority_pops: list[_Pop] = []
        self._busy: dict[str, None] = {}  # the least recently used first
        self._muted: set[str] = set()
        self._stepped = asyncio.Event()
        self._open = True
        self._idle_pops_at: deque[float] = deque(maxlen=_ROAM_AFTER_POPS)
        self._roam_until = 0.0
        self._busy_pop = self._start(self._busy_queues)

    def serve(self, tools: Iterable[str]) -> None:
        self._tools = list(tools)
        self._shard_of = {tool: index // _TOOLS_PER_POP for index, tool in enumerate(self._tools)}
        self._spread(self._shards, _TOOLS_PER_POP, self._idle_queues)
        self._spread(self._priority_pops, _TOOLS_PER_PRIORITY_POP, _priority_queues)
        self._busy.clear()
        self._muted.clear()
        self._wake(self._busy_pop)

    @property
    def roaming(self) -> bool:
        return time.monotonic() < self._roam_until

    @property
    def several_busy(self) -> bool:
        return len(self._busy) > 1

    def serves(self, tool: str) -> bool:
        return tool in self._shard_of

    def mute(self, tool: str) -> None:
        """The worker knows that this queue has work, and takes it when it has room."""
        self._muted.add(tool)

    def listen(self, tool: str) -> None:
        """The worker has emptied this queue."""
        self._muted.discard(tool)
        if tool not in self._shard_of:
            return
        self._busy.pop(tool, None)
        self._busy[tool] = None
        self._cover(self._busy_pop, tool)
        if len(self._busy) > _BUSY_TOOLS:
            del self._busy[oldest := next(iter(self._busy))]
            if oldest not in self._muted:
                self._cover(self._shards[self._shard_of[oldest]], oldest)

    def stepped(self) -> None:
        self._stepped.set()

    async def close(self) -> None:
        """Lets each pop return rather than cutting it, or a message on its way would be lost."""
        self._open = False
        self._stepped.set()
        self.serve([])
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)
        for task in self._tasks:
            task.cancel()
        await self._link.close()

    def _busy_queues(self) -> list[str]:
        return [queue_of(tool) for tool in self._busy if tool not in self._muted]

    def _idle_queues(self, tools: list[str]) -> list[str]:
        return [queue_of(tool) for tool in tools if tool not in self._busy and tool not in self._muted]

    def _spread(self, pops: list[_Pop], size: int, queues: Callable[[list[str]], list[str]]) -> None:
        """Has the tools covered by `pops`, `size` of them to each."""

        def of_part(first: int) -> list[str]:
            return queues(self._tools[first : first + size])

        for pop in pops:
            self._wake(pop)
        for first in range(len(pops) * size, len(self._tools), size):
            pops.append(self._start(partial(of_part, first)))

    def _start(self, queues: Callable[[], list[str]]) -> _Pop:
        pop = _Pop(self._url, f"reach:wake:{self._worker_id}:{id(queues):x}", queues)
        self._keep(asyncio.create_task(self._run(pop)))
        return pop

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, pop: _Pop) -> None:
        try:
            while self._open:
                try:
                    await (asyncio.sleep(0.05) if self.roaming else self._pop_once(pop))
                except Unavailable:
                    await asyncio.sleep(0.1)
        finally:
            await pop.link.close()

    async def _pop_once(self, pop: _Pop) -> None:
        queues = pop.queues()
        pop.blocked_on = set(queues)
        try:
            command = ("BLMPOP", _BLOCK_SECONDS, len(queues) + 1, pop.wake_key, *queues, "RIGHT")
            reply = await pop.link.execute(*command, timeout=_BLOCK_SECONDS + REPLY_SECONDS)
        finally:
            pop.blocked_on = None
        if reply and (queue := reply[0].decode()) != pop.wake_key:
            if pop is not self._busy_pop:
                self._count_idle_pop()
            self._stepped.clear()
            self._on_message(tool_of(queue), reply[1][0])
            if self._open:
                # The step usually empties the queue, and the next pop can then name it again.
                await self._stepped.wait()

    def _count_idle_pop(self) -> None:
        times = self._idle_pops_at
        times.append(now := time.monotonic())
        if len(times) == _ROAM_AFTER_POPS and now - times[0] < _ROAM_WITHIN_SECONDS:
            self._roam_until = now + _ROAM_SECONDS

    def _cover(self, pop: _Pop, tool: str) -> None:
        if pop.blocked_on is not None and queue_of(tool) not in pop.blocked_on:
            self._wake(pop)

    def _wake(self, pop: _Pop) -> None:
        """Ends a pop, so that it is sent again with the queues that it should name now."""
        if pop.blocked_on is not None:
            pop.blocked_on = None
            self._keep(asyncio.create_task(self._push(pop.wake_key)))

    async def _push(self, wake_key: str) -> None:
        signal = {"key": wake_key, "token": 1, "seconds": _BLOCK_SECONDS}
        with suppress(Unavailable):
            await retry_once(lambda: run_script(self._link, "signal", signal))


def _priority_queues(tools: list[str]) -> list[str]:
    return [queue for tool in tools for queue in priority_queues_of(tool)]
