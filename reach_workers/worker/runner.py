"""The worker's own loop: one script per turn reports what ended and starts what there is room for."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

from reach_workers.calls import CallError
from reach_workers.client.requests import malformed, read_request
from reach_workers.client.session import LedgerClient
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import CeleryTask, call_id_for, own_call_id, read_task
from reach_workers.ledger.encoding import NOT_LOADED, AttemptReport, PublishedSource, publishable
from reach_workers.ledger.operations import probe_tool
from reach_workers.ledger.status import WorkerStatus
from reach_workers.ledger.worker_session import (
    LEASE_SECONDS,
    QueueConsumer,
    Started,
    StepReply,
    WorkerSession,
)
from reach_workers.logs import log, warn
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, cancelled, lost
from reach_workers.worker.discovery import Discovery, Loaded
from reach_workers.worker.dispatcher import ActiveAttempts
from reach_workers.worker.reloading import Reloader

TICK_SECONDS = 0.1
_ROAMING_TICK_SECONDS = 0.001
# Orchestrators commonly allow 30 s; the rest of our 25 is for stopping what is left and reporting it.
DRAIN_SECONDS = 20
_STOP_SECONDS = 2
_REPORTS_PER_STEP = 512
_BYTES_PER_STEP = 16 << 20
_UNADMITTED_TASKS = 1000


class Runner:
    """Made and used on the pool's event loop."""

    def __init__(
        self, url: str, settings: Settings, me: WorkerStatus, discovery: Discovery, loaded: Loaded
    ) -> None:
        self._me = me
        self._wake = asyncio.Event()
        self._draining = asyncio.Event()
        self._session = LedgerClient(url, settings.get("PUBLIC_URL"))
        self._shift = WorkerSession(url, me.id, self._on_offer_taken)
        self._doorbells = QueueConsumer(url, me.id, self._on_message)
        self._reloader = Reloader(discovery, loaded, self._apply)
        self.desk = ActiveAttempts(settings, me, self._session, self._wake.set)
        self.tasks = CeleryTasks(self._session)
        self.suspended: set[str] = set()  # by Celery's `cancel_consumer`
        self._loaded = loaded
        self._sources: dict[str, PublishedSource] = {}
        self._joined = False
        self._taking = False  # a step may have started calls here, and its reply has not been seen
        self._backlog: dict[str, int] = {}  # tools whose queue may hold messages
        self._popped: dict[str, list[str]] = {}  # call ids that a doorbell took off their queue
        self._probes: list[str] = []
        self._next_tick = 0.0
        self._lease_until = 0.0
        self._stepped_at = 0.0  # when the last step that has been answered was sent

    async def run(self) -> None:
        await self._apply(self._loaded, [])
        log("worker_started", f"{self._me.name} serves {len(self.served)} tools", worker=self._me.id)
        try:
            async with asyncio.TaskGroup() as group:
                chores = [self._turn_for_ever(), self._reloader.run(), self.desk.toolbox.maintain()]
                running = [group.create_task(chore) for chore in chores]
                await self._draining.wait()
                await self._drain()
                for task in running:
                    task.cancel()
        finally:
            await self._sign_off()

    def drain(self) -> None:
        self._draining.set()

    @property
    def served(self) -> list[str]:
        names = [] if self._draining.is_set() else self.desk.toolbox.names
        return [name for name in names if name not in self.suspended]

    def listen(self) -> None:
        """Applies a change in what is served."""
        self._doorbells.serve([probe_tool(self._me.id), *self.served])
        self._backlog.clear()
        self._joined = False  # joining also withdraws its offers
        self._wake.set()

    async def _apply(self, loaded: Loaded, problems: list[str]) -> None:
        sources = await asyncio.to_thread(
            lambda: {name: publishable(each) for name, each in loaded.sources.items()}
        )
        self._sources = dict.fromkeys(loaded.missing, NOT_LOADED) | sources
        self._me.problems = [*problems, *loaded.problems][:20]
        self.desk.toolbox.serve(loaded)
        self.listen()

    def _on_message(self, tool: str, message: bytes) -> None:
        self._wake.set()
        if tool == probe_tool(self._me.id):
            return self._probes.append(message.decode(errors="replace"))
        if call_id := own_call_id(message):
            self._popped.setdefault(tool, []).append(call_id)
        else:
            self.tasks.take(message)
        self._backlog.setdefault(tool, 1)
        return self._doorbells.mute(tool)

    async def _turn_for_ever(self) -> None:
        loop, away = asyncio.get_running_loop(), False
        alarm, alarm_at = loop.call_later(0, self._wake.set), 0.0
        while True:
            await self._wake.wait()
            self._wake.clear()
            try:
                await self._turn()
            except Unavailable as error:
                if not away:
                    warn("redis_away", f"{error} Reconnecting.")
                away, self._joined = True, False
                await asyncio.sleep(TICK_SECONDS)
                self._wake.set()
                continue
            if away:
                log("redis_back", "Redis is back")
            away = False
            if alarm_at != self._next_tick:
                alarm.cancel()
                alarm, alarm_at = (
                    loop.call_later(self._next_tick - time.monotonic(), self._ring),
                    self._next_tick,
                )

    def _ring(self) -> None:
        self._next_tick = 0
        self._wake.set()

    async def _turn(self) -> None:
        if not self._joined:
            await self._join()
        desk, now = self.desk, time.monotonic()
        reports, room, tick = _first_reports(desk.reports), self._room(), now >= self._next_tick
        if tick and self._draining.is_set():
            self._adopt_children(room)
        if not (reports or room or tick or desk.notes or self._probes):
            return self._doorbells.stepped()
        popped, self._popped = self._popped, {}
        notes, desk.notes = desk.notes, []
        probes, self._probes = self._probes, []
        # A pop names one queue, but calls to the other busy tools have often come with it.
        roam = self._doorbells.roaming or (bool(popped) and self._doorbells.several_busy)
        offers = (
            {}
            if self.suspended or self._draining.is_set()
            else desk.toolbox.offers(tool for tool in room if room[tool])
        )
        turn, self._taking = None, bool(room)
        try:
            turn = await self._shift.step(reports, room, offers, popped, notes, probes, tick, roam)
        finally:
            if turn is None:
                # Both reports and popped ids are safe to send twice.
                for tool, ids in popped.items():
                    self._popped.setdefault(tool, []).extend(ids)
                self._joined = False
                self._wake.set()
        if turn:
            self._taking = False
            del desk.reports[: len(reports)]
            if tick:
                self._next_tick, self._lease_until = now + TICK_SECONDS, now + LEASE_SECONDS
            self._act_on(turn, now)
        return None

    async def _join(self) -> None:
        # Set first: a reload that lands during the join must cause another.
        self._joined, self._next_tick = True, 0
        known = [*self.desk.attempts, *((report.id, report.fence) for report in self.desk.reports)]
        own, missed = await self._shift.join(self._me, self._sources, known)
        for message in missed:
            self.tasks.take(message)
        self._taking = False
        for key, attempt in list(self.desk.attempts.items()):
            if key not in own:
                attempt.interrupt(lost("The worker lost its lease"))

    def _room(self) -> dict[str, int]:
        """Per tool, how many calls to take. A tool with a popped message is always named, to hand it back."""
        room = dict.fromkeys(self._popped, 0)
        if not self._draining.is_set() and len(self.tasks) < _UNADMITTED_TASKS:
            for tool in self._backlog.keys() | self.desk.freed:
                if tool not in self.suspended and (
                    free := self.desk.toolbox.room(tool, self._backlog.get(tool, 0))
                ):
                    room[tool] = free
        self.desk.freed.clear()
        return room

    def _adopt_children(self, room: dict[str, int]) -> None:
        """A draining worker still runs what its own calls are waiting for: it may be the only worker."""
        for tool, ids in self.desk.children_by_tool().items():
            if tool not in room and (free := ids[: self.desk.toolbox.room(tool, len(ids))]):
                room[tool], self._popped[tool] = len(free), free

    def _attempt(self, started: Started) -> Attempt:
        request, fence, number, ms_left, approved, _ = started
        start_by = min(self._lease_until, self._stepped_at + ms_left / 1000)
        return Attempt(request, fence, number, bool(approved), start_by)

    def _on_offer_taken(self, started: list[Started]) -> None:
        for attempt in map(self._attempt, started):
            # Another worker's registry may give the same upstream more tools.
            if self._doorbells.serves(attempt.call.tool_name):
                self.desk.begin(attempt)
            else:
                self.desk.reports.append(attempt.unbegun())
        if self.desk.reports:
            self._wake.set()

    def _act_on(self, turn: StepReply, sent_at: float) -> None:
        self._stepped_at = sent_at
        for started in turn.started:
            self.desk.begin(self._attempt(started))
        for message in turn.foreign:
            self.tasks.take(message)
        for name, left in turn.backlog:
            self._note_backlog(name.decode(), left)
        if turn.cancels:
            self._cancel({call_id.decode() for call_id in turn.cancels})
        if turn.next_timer_ms >= 0:
            self._next_tick = min(self._next_tick, time.monotonic() + turn.next_timer_ms / 1000)
        if self._doorbells.roaming:
            self._next_tick = min(self._next_tick, time.monotonic() + _ROAMING_TICK_SECONDS)
        if self._backlog or self.desk.reports:
            self._wake.set()
        self._doorbells.stepped()

    def _note_backlog(self, tool: str, left: int) -> None:
        if left and self._doorbells.serves(tool):
            self._backlog[tool] = left
            self._doorbells.mute(tool)
        elif tool in self._backlog and tool not in self._popped:
            del self._backlog[tool]
            self._doorbells.listen(tool)

    def _cancel(self, call_ids: set[str]) -> None:
        for (call_id, _), attempt in list(self.desk.attempts.items()):
            if call_id in call_ids:
                attempt.interrupt(cancelled())

    async def _drain(self) -> None:
        log("worker_draining", f"Draining: {len(self.desk.attempts)} calls are running")
        deadline = time.monotonic() + DRAIN_SECONDS
        await self._doorbells.close()
        _shut_down(filter(_only_waits, self.desk.attempts.values()))
        await self._settle(deadline)
        _shut_down(self.desk.attempts.values())
        await self._settle(time.monotonic() + _STOP_SECONDS)

    async def _settle(self, deadline: float) -> None:
        while self._has_work() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _has_work(self) -> bool:
        unheard = self._taking or self._shift.offering
        return bool(self.desk.attempts or self.desk.reports or self._popped or self.tasks or unheard)

    async def _sign_off(self) -> None:
        await self.desk.toolbox.close()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._shift.leave(), 1)
        await self._session.close()
        log("worker_stopped", f"{self._me.name} has stopped")


def _only_waits(attempt: Attempt) -> bool:
    """Another worker can do that as well."""
    return attempt.tool.name == "reach.wait_result" and not attempt.call.parent_id


def _shut_down(attempts: Iterable[Attempt]) -> None:
    for attempt in list(attempts):
        attempt.interrupt(lost("The worker shut down"))


def _first_reports(reports: list[AttemptReport]) -> list[AttemptReport]:
    size = 0
    for count, report in enumerate(reports):
        if count == _REPORTS_PER_STEP or size > _BYTES_PER_STEP:
            return reports[:count]
        size += 0 if report.staged else report.size
    return reports[:]


# Options of the HTTP door, which mean nothing here: `get()` always gives the whole, final result.
_IGNORED = ("full", "wait")


class CeleryTasks:
    def __init__(self, session: LedgerClient) -> None:
        self._session = session
        self._pending: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        """How many messages are held only in this process."""
        return len(self._pending)

    def take(self, message: bytes) -> None:
        if task := read_task(message):
            self._keep(partial(self._submit, task))
            for follower in task.followers:
                self._keep(partial(self._submit, CeleryTask(follower, task.fields, problem=task.problem)))
        else:
            warn("message_dropped", "Dropped a message that is not a Celery task", size=len(message))

    def revoke(self, task_id: str, interrupt: bool) -> None:
        self._keep(partial(self._session.ledger.revoke, call_id_for(task_id), interrupt))

    def _keep(self, work: Callable[[], Awaitable[None]]) -> None:
        task = asyncio.create_task(_until_done(work))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)

    async def _submit(self, task: CeleryTask) -> None:
        call_id = call_id_for(task.id)
        fields = {key: value for key, value in task.fields.items() if key not in _IGNORED}
        call, refusal = (
            malformed(fields, task.problem, call_id) if task.problem else read_request(fields, call_id)
        )
        left = None if task.expires_at is None else task.expires_at - time.time()
        if task.too_large and task.problem:
            refusal = CallError("TooLarge", task.problem, False)
        elif not refusal and left is not None and left <= 0:
            refusal = CallError("Expired", "The task expired before a worker took it.", True)
        await self._session.call(call, refusal, wait=0, full=False, celery_task=task.id, lifetime=left)


async def _until_done(work: Callable[[], Awaitable[None]]) -> None:
    """Its message has left Redis, so it must outlast an outage."""
    while True:
        try:
            return await work()
        except Unavailable:
            await asyncio.sleep(0.2)
