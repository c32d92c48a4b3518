"""The ledger as a worker uses it: its session of steps, and the blocking pops that wake it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from reach_workers.calls import Progress
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import own_call_id, priority_queues_of, queue_of, tool_of
from reach_workers.ledger.connection import REPLY_SECONDS, RedisConnection, retry_once, run_script
from reach_workers.ledger.encoding import AttemptReport, PublishedSource, taken_names
from reach_workers.ledger.status import WorkerStatus

# Short enough that a dead worker's calls are settled within 10 s, long enough to outlast a hiccup.
LEASE_SECONDS = 6
_OFFER_SECONDS = 0.06  # a little over what `lua/workers.lua` gives one

Started = tuple[bytes, int, int, int, int]  # request, fence, attempt, milliseconds to begin within, approved


class ProgressReport(Struct):
    id: str
    fence: int
    progress: str


class StepInput(Struct, kw_only=True):
    """What a worker tells the ledger in one step; see `lua/step.lua`."""

    reports: list[AttemptReport] = []
    progress: list[ProgressReport] = []
    probes: list[str] = []  # health checks to answer
    room: dict[str, int] = {}  # tool -> how many calls to start
    popped: dict[str, list[str]] = {}  # tool -> the call ids that a pop has taken off its queue
    offers: dict[str, str] = {}  # tool -> the gate for which to offer the room that is left
    tick: bool = False  # also renew the lease and advance timers
    find_work: bool = False  # also name other queues that hold calls
    # Filled in by the session.
    worker: str = ""
    epoch: str = ""
    number: int = 0
    lease: int = LEASE_SECONDS * 1000


class StepReply(NamedTuple):
    started: list[Started]
    tasks: list[bytes]  # messages from `send_task`
    backlog: list[tuple[bytes, int]]  # tool, messages left on its queue
    cancels: list[bytes]
    next_timer_ms: int  # -1 when none is known


def progress_report(fence: int, progress: Progress) -> ProgressReport:
    return ProgressReport(progress.call_id, fence, msgspec.json.encode(progress).decode())


class WorkerSession:
    """One worker's lease and steps. `on_dispatch` gets the calls that were started on one of its offers."""

    def __init__(self, url: str, worker_id: str, on_dispatch: Callable[[list[Started]], None]) -> None:
        self._redis = RedisConnection(url)
        self._on_dispatch = on_dispatch
        self._offers_end: float | None = None
        self._id = worker_id
        self._epoch = 0
        self._number = 1  # of the next step; it moves on only with a reply

    @property
    def offering(self) -> bool:
        """Whether calls may have been started on an offer, and have not arrived yet."""
        return self._offers_end is not None

    async def is_forgotten(self) -> bool:
        """Whether it had joined, and its lease has run out or Redis has been emptied since."""
        return self._epoch > 0 and not await self._redis.execute("EXISTS", f"reach:worker:{self._id}")

    async def join(
        self, description: WorkerStatus, sources: dict[str, PublishedSource], attempts: list[tuple[str, int]]
    ) -> tuple[set[tuple[str, int]], list[bytes]]:
        """Publishes the worker's sources.

        Returns those of its `attempts` (call id, fence) that are still its own, and the messages from
        `send_task` that were in a lost reply. Raises `NamesTaken` for another team's names.
        """
        self._epoch += 1
        knows = {f"{call_id}#{fence}": (call_id, fence) for call_id, fence in attempts}
        arguments: dict[str, Any] = {
            "worker": self._id,
            "team": description.team,
            "epoch": str(self._epoch),
            "lease": LEASE_SECONDS * 1000,
            "description": msgspec.json.encode(description).decode(),
            "sources": sources,
            "knows": list(knows),
            "unanswered": self._number,
        }
        own, missed, *refused = await run_script(self._redis, "join", arguments)
        if refused:
            raise taken_names(refused[0])
        if not self._redis.subscribed:
            await self._redis.subscribe(f"reach:worker:{self._id}", self._on_message)
        self._number, self._offers_end = self._number + 1, None
        return {knows[each.decode()] for each in own}, missed

    async def step(self, step: StepInput) -> StepReply | None:
        """None when the worker must join again: Redis was emptied, or the lease or connection was lost."""
        if not self._redis.subscribed:
            return None
        step.worker, step.epoch, step.number = self._id, str(self._epoch), self._number
        sent_at = time.monotonic()
        if step.offers:
            self._offers_end = inf
        # A connection that has gone silent must be replaced while the lease still lasts.
        reply = await run_script(self._redis, "step", step, seconds=LEASE_SECONDS / 2)
        self._number += 1
        if step.offers:
            self._offers_end = time.monotonic() + _OFFER_SECONDS
        elif self._offers_end and sent_at > self._offers_end:
            self._offers_end = None
        return StepReply(*reply) if reply else None

    def _on_message(self, message: bytes) -> None:
        # Behind the reply to the step that made the offer, should the two have come together.
        asyncio.get_running_loop().call_soon(self._take_dispatch, *msgspec.msgpack.decode(message))

    def _take_dispatch(self, epoch: str, started: list[tuple[str, int, int, int, int]]) -> None:
        # A later join did not name these calls, so it has put them back.
        if epoch == str(self._epoch):
            self._on_dispatch([(each[0].encode(), *each[1:]) for each in started])

    async def leave(self) -> None:
        try:
            await run_script(self._redis, "leave", {"worker": self._id})
        finally:
            await self._redis.close()


_TOOLS_PER_POP = 256
_TOOLS_PER_PRIORITY_POP = 2048  # only `send_task(priority=...)` uses those queues, so this pop seldom returns
_BLOCK_SECONDS = 20
_REST_SECONDS_PER_POP = 0.01


class _Pop:
    def __init__(self, url: str, wake_key: str, queues: Callable[[], list[str]]) -> None:
        self.redis = RedisConnection(url)
        self.wake_key = wake_key  # a push to it ends the pop
        self.queues = queues
        self.blocked_on: set[str] | None = None


class QueueConsumer:
    """Blocking pops that tell a worker which of its queues has work.

    A pop takes one message, and the worker's next step takes the rest of that queue. A pop costs Redis time
    for every queue that it names, so a worker with hundreds of tools has several. One of those that has
    returned a call rests for a moment, during which the worker polls: its steps ask which queues have work.
    """

    def __init__(self, url: str, worker_id: str, on_message: Callable[[str, bytes], None]) -> None:
        self._url = url
        self._worker_id = worker_id
        self._on_message = on_message
        self._redis = RedisConnection(url)
        self._tasks: set[asyncio.Task[None]] = set()
        self._tools: list[str] = []
        self._pops: list[_Pop] = []
        self._priority_pops: list[_Pop] = []
        self._pop_of: dict[str, _Pop] = {}
        self._paused: set[str] = set()
        self._stepped = asyncio.Event()
        self._open = True
        self._resting = 0

    def serve(self, tools: Iterable[str]) -> None:
        self._tools = list(tools)
        self._spread(self._pops, _TOOLS_PER_POP, self._watched_queues)
        self._spread(self._priority_pops, _TOOLS_PER_PRIORITY_POP, _priority_queues)
        self._pop_of = {tool: self._pops[index // _TOOLS_PER_POP] for index, tool in enumerate(self._tools)}
        self._paused.clear()

    @property
    def polling(self) -> bool:
        return self._resting > 0

    def serves(self, tool: str) -> bool:
        return tool in self._pop_of

    def pause(self, tool: str) -> None:
        """The worker knows that this queue has work, and takes it when it has room."""
        self._paused.add(tool)

    def resume(self, tool: str) -> None:
        """The worker has emptied this queue."""
        self._paused.discard(tool)
        pop = self._pop_of.get(tool)
        if pop and pop.blocked_on is not None and queue_of(tool) not in pop.blocked_on:
            self._wake(pop)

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
        await self._redis.close()

    def _watched_queues(self, tools: list[str]) -> list[str]:
        return [queue_of(tool) for tool in tools if tool not in self._paused]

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
                    await self._pop_once(pop)
                except Unavailable:
                    await asyncio.sleep(0.1)
        finally:
            await pop.redis.close()

    async def _pop_once(self, pop: _Pop) -> None:
        queues = pop.queues()
        pop.blocked_on = set(queues)
        try:
            command = ("BLMPOP", _BLOCK_SECONDS, len(queues) + 1, pop.wake_key, *queues, "RIGHT")
            reply = await pop.redis.execute(*command, timeout=_BLOCK_SECONDS + REPLY_SECONDS)
        finally:
            pop.blocked_on = None
        if not reply or (queue := reply[0].decode()) == pop.wake_key:
            return
        # Polling finds only the calls that the ledger has released, and no message from `send_task`.
        rests = len(self._pops) > 1 and own_call_id(reply[1][0]) is not None
        self._resting += rests
        self._stepped.clear()
        self._on_message(tool_of(queue), reply[1][0])
        if self._open:
            # The step usually empties the queue, and the next pop can then name it again.
            await self._stepped.wait()
        if rests:
            await asyncio.sleep(_REST_SECONDS_PER_POP * len(self._pops))
            self._resting -= 1

    def _wake(self, pop: _Pop) -> None:
        """Ends a pop, so that it is sent again with the queues that it should name now."""
        if pop.blocked_on is not None:
            pop.blocked_on = None
            self._keep(asyncio.create_task(self._push(pop.wake_key)))

    async def _push(self, wake_key: str) -> None:
        signal = {"key": wake_key, "token": 1, "seconds": _BLOCK_SECONDS}
        with suppress(Unavailable):
            await retry_once(lambda: run_script(self._redis, "signal", signal))


def _priority_queues(tools: list[str]) -> list[str]:
    return [queue for tool in tools for queue in priority_queues_of(tool)]
