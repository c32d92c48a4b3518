"""The ledger as a worker uses it: its session of steps, and the blocking pops that wake it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import compress
from math import inf
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from reach_workers.background import BackgroundTasks
from reach_workers.calls import Progress
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import priority_queues_of, queue_of, signal_of
from reach_workers.ledger.connection import REPLY_SECONDS, RedisConnection, retry_once, run_script
from reach_workers.ledger.encoding import AttemptReport, PublishedSource
from reach_workers.ledger.status import WorkerStatus
from reach_workers.ledger.teams import check_claim

# Short enough that a dead worker's calls are settled within 10 s, long enough to outlast a hiccup.
LEASE_SECONDS = 6
_OFFER_SECONDS = 0.06  # a little over what `lua/workers.lua` gives one

Started = tuple[bytes, int, int, int, int]  # request, fence, attempt, milliseconds to begin within, approved
WriteCount = tuple[int, int]  # the steps that have started a write, and Redis's time in microseconds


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
    children: list[str] = []  # ids of calls to start, wherever they are on their queues
    offers: dict[str, str] = {}  # tool -> the gate for which to offer the room that is left
    tick: bool = False  # also renew the lease and advance timers
    find_work: bool = False  # also name other queues that hold calls
    # Filled in by the session.
    worker: str = ""
    epoch: str = ""
    number: int = 0
    counts_writes: bool = False  # Redis has had a replica; see `lua/recovery.lua`
    lease: int = LEASE_SECONDS * 1000


class StepReply(NamedTuple):
    started: list[Started]
    tasks: list[tuple[bytes, bytes, bytes, int]]  # each a `TakenMessage`
    backlog: list[tuple[bytes, int]]  # tool, messages left on its queue
    cancels: list[bytes]
    next_timer_ms: int  # -1 when none is known
    has_state: int | None  # at a tick: Redis has something that the keeper would restore
    writes: WriteCount | None
    has_keeper: int | None  # at a tick: one has worked on this Redis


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
        self.had_state = False  # Redis has had something that the keeper would restore
        self.had_keeper = False  # so the database says who owns which name
        self._writes: WriteCount | None = None  # the latest that every replica in touch has too
        self._writes_grew = False  # a tick has shown a count that they may not have yet
        self._number = 1  # of the next step; it moves on only with a reply

    @property
    def offering(self) -> bool:
        """Whether calls may have been started on an offer, and have not arrived yet."""
        return self._offers_end is not None

    async def awaits_keeper(self) -> bool:
        """Whether it is about to join for the first time, on a Redis that no keeper has worked on."""
        return self._epoch == 0 and not await self._redis.execute("EXISTS", "reach:restored")

    async def is_forgotten(self) -> bool:
        """Whether it had joined, and its lease has run out or Redis has been emptied since."""
        return self._epoch > 0 and not await self._redis.execute("EXISTS", f"reach:worker:{self._id}")

    async def join(
        self, description: WorkerStatus, sources: dict[str, PublishedSource], attempts: list[tuple[str, int]]
    ) -> set[tuple[str, int]]:
        """Publishes the worker's sources. Raises `NamesTaken` for another team's names.

        Returns those of its `attempts` (call id, fence) that are still its own.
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
            "had_state": self.had_state,
            "had_keeper": self.had_keeper,
            "writes": self._writes,
            "knows": list(knows),
            "unanswered": self._number,
        }
        own, *refused = await run_script(self._redis, "join", arguments)
        if refused:
            check_claim(refused[0])
        if not self._redis.subscribed:
            await self._redis.subscribe(f"reach:worker:{self._id}", self._on_message)
        self._offers_end = None
        return {knows[each.decode()] for each in own}

    async def step(self, step: StepInput) -> StepReply | None:
        """None when the worker must join again: Redis was emptied, or the lease or connection was lost."""
        if not self._redis.subscribed:
            return None
        step.worker, step.epoch, step.number = self._id, str(self._epoch), self._number
        step.counts_writes = self._writes is not None or self._redis.has_replicas
        sent_at = time.monotonic()
        if step.offers:
            self._offers_end = inf
        # No call begins, and no report is forgotten, until a failover can no longer undo this step.
        matters = bool(step.room or step.children or step.reports or (step.tick and self._writes_grew))
        # A connection that has gone silent must be replaced while the lease still lasts.
        reply = await run_script(self._redis, "step", step, seconds=LEASE_SECONDS / 2, replicated=matters)
        self._number += 1
        if step.offers:
            self._offers_end = time.monotonic() + _OFFER_SECONDS
        elif self._offers_end and sent_at > self._offers_end:
            self._offers_end = None
        if not reply:
            return None
        answer = StepReply(*reply)
        if step.tick:
            self.had_state = bool(answer.has_state)
            self.had_keeper |= bool(answer.has_keeper)
        if answer.writes:
            if matters:
                self._writes = answer.writes
            self._writes_grew = not self._writes or self._writes[0] != answer.writes[0]
        return answer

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
_SCAN_SECONDS = 0.1
_MOST_WATCHES = 32  # each takes a connection, until its queue has been idle for _BLOCK_SECONDS
_BLOCK_SECONDS = 20
_REST_SECONDS_PER_POP = 0.01


class _Pop:
    def __init__(self, url: str, wake_key: str, first: int) -> None:
        self.redis = RedisConnection(url)
        self.wake_key = wake_key  # a push to it ends the pop
        self.first = first  # the index of its first tool
        self.blocked_on: dict[str, str] | None = None  # signal -> tool


class QueueConsumer:
    """Tells a worker which of its queues have work. Only a step takes messages, so none can be lost here.

    The ledger signals the calls that it releases, and blocking pops wait for those signals. A pop costs Redis
    time for every tool that it names, so a worker with hundreds of tools has several. One of those that has
    returned rests for a moment, during which the worker polls: its steps ask which queues have work.

    `send_task` gives no signal. A scan finds its messages, and a queue that has had one is then watched.
    """

    def __init__(self, url: str, worker_id: str, on_work: Callable[[str, bytes], None]) -> None:
        """`on_work` gets the tool, and the signal's value if there was one."""
        self._url = url
        self._worker_id = worker_id
        self._on_work = on_work
        self._redis = RedisConnection(url)
        self._tasks = BackgroundTasks()
        self._tools: list[str] = []
        self._pops: list[_Pop] = []
        self._pop_of: dict[str, _Pop] = {}
        self._lists_of: dict[str, list[str]] = {}
        self._paused: set[str] = set()
        self._watched: set[str] = set()
        self._stepped = asyncio.Event()
        self._resting = 0
        self._tasks.start(self._scan_for_ever())

    def serve(self, tools: Iterable[str]) -> None:
        self._tools = list(tools)
        for pop in self._pops:
            self._wake(pop)
        for first in range(len(self._pops) * _TOOLS_PER_POP, len(self._tools), _TOOLS_PER_POP):
            self._pops.append(_Pop(self._url, f"reach:wake:{self._worker_id}:{first}", first))
            self._tasks.start(self._pop_for_ever(self._pops[-1]))
        self._pop_of = {tool: self._pops[index // _TOOLS_PER_POP] for index, tool in enumerate(self._tools)}
        self._lists_of = {tool: [queue_of(tool), *priority_queues_of(tool)] for tool in self._tools}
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
        if pop and pop.blocked_on is not None and signal_of(tool) not in pop.blocked_on:
            self._wake(pop)

    def watch(self, tool: str) -> None:
        """This queue has had a message from `send_task`, so the next should not have to wait for a scan."""
        if tool not in self._watched and len(self._watched) < _MOST_WATCHES and self.serves(tool):
            self._watched.add(tool)
            self._tasks.start(self._watch_until_idle(tool))

    def stepped(self) -> None:
        self._stepped.set()

    async def close(self) -> None:
        self._tools, self._pop_of = [], {}
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._redis.close()

    async def _next_step(self) -> None:
        self._stepped.clear()
        await self._stepped.wait()

    async def _pop_for_ever(self, pop: _Pop) -> None:
        try:
            while True:
                try:
                    await self._pop_once(pop)
                except Unavailable:
                    await asyncio.sleep(0.1)
        finally:
            await pop.redis.close()

    async def _pop_once(self, pop: _Pop) -> None:
        tools = self._tools[pop.first : pop.first + _TOOLS_PER_POP]
        pop.blocked_on = signals = {signal_of(tool): tool for tool in tools if tool not in self._paused}
        try:
            command = ("BLMPOP", _BLOCK_SECONDS, len(signals) + 1, pop.wake_key, *signals, "RIGHT")
            reply = await pop.redis.execute(*command, timeout=_BLOCK_SECONDS + REPLY_SECONDS)
        finally:
            pop.blocked_on = None
        if not reply or not (tool := signals.get(reply[0].decode())):
            return
        rests = len(self._pops) > 1
        self._resting += rests
        try:
            self._on_work(tool, reply[1][0])
            # The step usually empties the queue, and the next pop can then name it again.
            await self._next_step()
            if rests:
                await asyncio.sleep(_REST_SECONDS_PER_POP * len(self._pops))
        finally:
            self._resting -= rests

    async def _scan_for_ever(self) -> None:
        """This also finds calls whose signal a dying worker took, and those of the first release."""
        while True:
            await asyncio.sleep(_SCAN_SECONDS)
            tools = [tool for tool in self._tools if tool not in self._paused]
            lists = [each for tool in tools for each in self._lists_of[tool]]
            with suppress(Unavailable):
                if lists and await self._redis.execute("EXISTS", *lists):
                    lengths = await run_script(
                        self._redis, "queue_lengths", {"tools": tools}, replicated=False
                    )
                    for tool in filter(self.serves, compress(tools, lengths)):
                        self._on_work(tool, b"")

    async def _watch_until_idle(self, tool: str) -> None:
        redis, queue = RedisConnection(self._url), queue_of(tool)
        # Moving a queue's last message to its end changes nothing, and blocks while there is none.
        peek = ("BLMOVE", queue, queue, "RIGHT", "RIGHT", _BLOCK_SECONDS)
        try:
            with suppress(Unavailable):
                while await redis.execute(*peek, timeout=_BLOCK_SECONDS + REPLY_SECONDS) and self.serves(
                    tool
                ):
                    self._on_work(tool, b"")
                    while tool in self._paused:
                        await self._next_step()
        finally:
            self._watched.discard(tool)
            await redis.close()

    def _wake(self, pop: _Pop) -> None:
        """Ends a pop, so that it is sent again with the tools that it should name now."""
        if pop.blocked_on is not None:
            pop.blocked_on = None
            self._tasks.start(self._push(pop.wake_key))

    async def _push(self, wake_key: str) -> None:
        signal = {"key": wake_key, "token": 1, "seconds": _BLOCK_SECONDS}
        with suppress(Unavailable):
            await retry_once(lambda: run_script(self._redis, "signal", signal, replicated=False))
