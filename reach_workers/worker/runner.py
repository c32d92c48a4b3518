"""The worker's own loop: each step tells the ledger what has ended, and starts what there is room for."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from math import inf

from reach_workers.client.session import LedgerClient
from reach_workers.errors import Unavailable
from reach_workers.ledger.celery_messages import TakenMessage, probe_tool
from reach_workers.ledger.encoding import NOT_LOADED, AttemptReport, PublishedSource, publishable
from reach_workers.ledger.fleet import FleetIdentity
from reach_workers.ledger.status import AWAITING_KEEPER, WorkerStatus
from reach_workers.ledger.worker_session import (
    LEASE_SECONDS,
    QueueConsumer,
    Started,
    StepInput,
    StepReply,
    WorkerSession,
)
from reach_workers.logs import log, warn
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, cancelled, lost
from reach_workers.worker.celery_tasks import CeleryTasks
from reach_workers.worker.discovery import Discovery, LoadedRegistry
from reach_workers.worker.dispatcher import ActiveAttempts
from reach_workers.worker.recovery import saved_state
from reach_workers.worker.reloading import Reloader
from reach_workers.worker.teams import OtherTeams

TICK_SECONDS = 0.1
_POLL_SECONDS = 0.001
# How long a draining worker waits for a call that another worker can take over, and for Redis.
_HAND_OVER_SECONDS = 20
_DRAIN_LOG_SECONDS = 5
_STOP_SECONDS = 2
_REPORTS_PER_STEP = 512
_BYTES_PER_STEP = 16 << 20
_UNADMITTED_TASKS = 1000


class Runner:
    """Made and used on the pool's event loop."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        me: WorkerStatus,
        discovery: Discovery,
        loaded: LoadedRegistry,
        drain_seconds: float | None,
    ) -> None:
        self._drain_seconds = inf if drain_seconds is None else drain_seconds
        self._me = me
        self._settings = settings
        self._wake = asyncio.Event()
        self._draining = asyncio.Event()
        self._client = LedgerClient(url, settings.get("PUBLIC_URL"))
        self._session = WorkerSession(url, me.id, self._on_dispatch)
        self._consumer = QueueConsumer(url, me.id, self._on_work)
        self._teams = OtherTeams(self._client.ledger, me.team)
        self._reloader = Reloader(discovery, loaded, self._apply, self._teams.claim)
        self.active = ActiveAttempts(settings, me, self._client, self._wake.set)
        self.tasks = CeleryTasks(url, self._client)
        self.suspended: set[str] = set()  # by Celery's `cancel_consumer`
        self._loaded = loaded
        self._sources: dict[str, PublishedSource] = {}
        self._joined = False
        self._taking = False  # a step may have started calls here, and its reply has not been seen
        self._backlog: dict[str, int] = {}  # tools whose queue may hold messages
        self._signalled: set[str] = set()  # those of them that no step has named since
        self._probes: list[str] = []
        self._next_tick = 0.0
        self._lease_until = 0.0
        self._stepped_at = 0.0  # when the last step that has been answered was sent

    async def run(self) -> None:
        await self._apply(self._loaded, [])
        log("worker_started", f"{self._me.name} serves {len(self.served)} tools", worker=self._me.id)
        try:
            async with asyncio.TaskGroup() as group:
                loops = [self._step_for_ever(), self._reloader.run(), self.active.dispatcher.maintain()]
                loops.append(self._teams.follow(self._on_teams_change))
                loops.append(self.active.dispatcher.user_tokens.keep_published())
                running = [group.create_task(each) for each in loops]
                await self._draining.wait()
                await self._drain()
                for task in running:
                    task.cancel()
        finally:
            await self._leave()

    def drain(self) -> None:
        self._draining.set()

    @property
    def served(self) -> list[str]:
        names = [] if self._draining.is_set() else self.active.dispatcher.names
        return [name for name in names if name not in self.suspended]

    def listen(self) -> None:
        """Applies a change in what is served."""
        self._consumer.serve([probe_tool(self._me.id), *self.served])
        self._backlog.clear()
        self._joined = False  # joining also withdraws its offers
        self._wake.set()

    async def _apply(self, loaded: LoadedRegistry, problems: list[str]) -> None:
        sources = await asyncio.to_thread(
            lambda: {name: publishable(each) for name, each in loaded.sources.items()}
        )
        self._loaded = loaded
        self._sources = dict.fromkeys(loaded.missing_sources, NOT_LOADED) | sources
        self._me.problems = [*problems, *loaded.problems][:20]
        self.active.dispatcher.serve(loaded, self._teams)
        self.listen()

    def _on_teams_change(self) -> None:
        names = self.active.dispatcher.names
        self.active.dispatcher.know(self._teams)
        if set(self.active.dispatcher.names) != set(names):
            self.listen()

    def _on_work(self, tool: str, signal: bytes) -> None:
        self._wake.set()
        if tool != probe_tool(self._me.id):
            self._signalled.add(tool)
            self._backlog.setdefault(tool, 1)
            self._consumer.pause(tool)
        elif signal:
            self._probes.append(signal.decode(errors="replace"))

    async def _step_for_ever(self) -> None:
        loop, away = asyncio.get_running_loop(), False
        timer, timer_at = loop.call_later(0, self._wake.set), 0.0
        while True:
            await self._wake.wait()
            self._wake.clear()
            try:
                await self._step()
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
            if timer_at != self._next_tick:
                timer.cancel()
                timer, timer_at = (
                    loop.call_later(self._next_tick - time.monotonic(), self._on_timer),
                    self._next_tick,
                )

    def _on_timer(self) -> None:
        self._next_tick = 0
        self._wake.set()

    async def _step(self) -> None:
        if not self._joined:
            await self._join()
        active, now = self.active, time.monotonic()
        reports, room, tick = _first_reports(active.reports), self._room(), now >= self._next_tick
        children = self._children_to_adopt() if tick and self._draining.is_set() else []
        if not (reports or room or tick or active.progress or self._probes):
            return self._consumer.stepped()
        step = StepInput(
            reports=reports,
            progress=active.progress,
            probes=self._probes,
            room=room,
            children=children,
            tick=tick,
        )
        # A pop names one tool, but calls to other tools have often come with it.
        step.find_work = bool(self._signalled) or self._consumer.polling
        self._signalled, active.progress, self._probes = set(), [], []
        if not (self.suspended or self._draining.is_set()):
            step.offers = active.dispatcher.offers(tool for tool in room if room[tool])
        reply, self._taking = None, bool(room or children)
        try:
            reply = await self._session.step(step)
        finally:
            if reply is None:
                self._joined = False  # its reports are safe to send twice
                self._wake.set()
        if reply:
            self._taking = False
            del active.reports[: len(reports)]
            if tick:
                self._next_tick, self._lease_until = now + TICK_SECONDS, now + LEASE_SECONDS
            self._act_on(reply, now)
        return None

    async def _join(self) -> None:
        if await self._session.is_forgotten():
            await claim_redis(self._settings, self._loaded)
        if await self._session.awaits_keeper():
            saved = await asyncio.to_thread(saved_state, self._settings, self._loaded.registry)
            self._session.had_state, self._session.had_keeper = saved
            if saved.limits:
                log("keeper_awaited", AWAITING_KEEPER)
        # Set first: a reload that lands during the join must cause another.
        self._joined, self._next_tick = True, 0
        known = [*self.active.attempts, *((report.id, report.fence) for report in self.active.reports)]
        own = await self._session.join(self._me, self._sources, known)
        self._taking = False
        for key, attempt in list(self.active.attempts.items()):
            if key not in own:
                attempt.interrupt(lost("The worker lost its lease"))

    def _room(self) -> dict[str, int]:
        """Per tool, how many calls to take. A signalled tool is always named, to pass its signal on."""
        room = dict.fromkeys(self._signalled, 0)
        if not self._draining.is_set() and len(self.tasks) < _UNADMITTED_TASKS:
            for tool in self._backlog.keys() | self.active.freed:
                if tool not in self.suspended and (
                    free := self.active.dispatcher.room(tool, self._backlog.get(tool, 0))
                ):
                    room[tool] = free
        self.active.freed.clear()
        return room

    def _children_to_adopt(self) -> list[str]:
        """A draining worker still runs what its own calls are waiting for: it may be the only worker."""
        waiting = self.active.children_by_tool().items()
        return [each for tool, ids in waiting for each in ids[: self.active.dispatcher.room(tool, len(ids))]]

    def _attempt(self, started: Started) -> Attempt:
        request, fence, number, ms_left, approved = started
        start_by = min(self._lease_until, self._stepped_at + ms_left / 1000)
        return Attempt(request, fence, number, bool(approved), start_by)

    def _on_dispatch(self, started: list[Started]) -> None:
        for attempt in map(self._attempt, started):
            # Another worker's registry may give the same upstream more tools.
            if self._consumer.serves(attempt.call.tool_name):
                self.active.begin(attempt)
            else:
                self.active.reports.append(attempt.unbegun())
        if self.active.reports:
            self._wake.set()

    def _act_on(self, reply: StepReply, sent_at: float) -> None:
        self._stepped_at = sent_at
        for started in reply.started:
            self.active.begin(self._attempt(started))
        for message in map(TakenMessage._make, reply.tasks):
            self.tasks.take(message)
            self._consumer.watch(message.tool.decode())
        for name, left in reply.backlog:
            self._note_backlog(name.decode(), left)
        if reply.cancels:
            self._cancel({call_id.decode() for call_id in reply.cancels})
        if reply.next_timer_ms >= 0:
            self._next_tick = min(self._next_tick, time.monotonic() + reply.next_timer_ms / 1000)
        if self._consumer.polling:
            self._next_tick = min(self._next_tick, time.monotonic() + _POLL_SECONDS)
        if self._backlog or self.active.reports:
            self._wake.set()
        self._consumer.stepped()

    def _note_backlog(self, tool: str, left: int) -> None:
        if left and self._consumer.serves(tool):
            self._backlog[tool] = left
            self._consumer.pause(tool)
        elif tool in self._backlog and tool not in self._signalled:
            del self._backlog[tool]
            self._consumer.resume(tool)

    def _cancel(self, call_ids: set[str]) -> None:
        for (call_id, _), attempt in list(self.active.attempts.items()):
            if call_id in call_ids:
                attempt.interrupt(cancelled())

    async def _drain(self) -> None:
        log("worker_draining", f"Draining: {len(self.active.attempts)} calls are running")
        began, attempts = time.monotonic(), self.active.attempts.values()
        deadline = began + self._drain_seconds
        self._me.draining, self._joined = True, False
        await self._consumer.close()
        _shut_down(filter(_only_waits, attempts))
        await self._settle(min(deadline, time.monotonic() + 0.5))
        busy_at = began
        # Each attempt ends by its own timeout, and the steps go on renewing the lease.
        while self._has_work() and (now := time.monotonic()) < min(deadline, busy_at + _HAND_OVER_SECONDS):
            if now - began >= _HAND_OVER_SECONDS:
                _shut_down(filter(_can_move, attempts))
            if attempts:
                log("worker_waiting", _awaited(attempts, deadline))
                busy_at = now
            await self._settle(min(deadline, now + _DRAIN_LOG_SECONDS))
        _shut_down(attempts)
        await self._settle(time.monotonic() + _STOP_SECONDS)

    async def _settle(self, deadline: float) -> None:
        while self._has_work() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _has_work(self) -> bool:
        in_transit = self._taking or self._session.offering
        return bool(self.active.attempts or self.active.reports or self.tasks or in_transit)

    async def _leave(self) -> None:
        await self.active.dispatcher.close()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._session.leave(), 1)
        await self._client.close()
        log("worker_stopped", f"{self._me.name} has stopped")


async def claim_redis(settings: Settings, loaded: LoadedRegistry) -> None:
    """Raises `ConfigError` if Redis is another fleet's."""
    identity = FleetIdentity.of(settings, settings.get("SECRET_KEY"))
    await identity.claim_for_registry(loaded.sources, loaded.missing_sources)


def _only_waits(attempt: Attempt) -> bool:
    """Whether it only waits for another call, which another worker can do as well."""
    return attempt.tool.name == "reach.wait_result" and not attempt.call.parent_id


def _can_move(attempt: Attempt) -> bool:
    """Whether another worker would retry it, or go on from its checkpoint."""
    tool = attempt.tool
    return bool(tool.idempotent or tool.agent) and attempt.number <= tool.retry_policy.max_retries


def _awaited(attempts: Collection[Attempt], deadline: float) -> str:
    counts = Counter(attempt.tool.name for attempt in attempts)
    names = ", ".join(
        name if count == 1 else f"{name} ({count} calls)" for name, count in counts.most_common(10)
    )
    last = min(deadline, max(attempt.began + attempt.tool.timeout_seconds for attempt in attempts))
    return f"Waiting for {names}, for at most {max(0, last - time.monotonic()):,.0f} s more"


def _shut_down(attempts: Iterable[Attempt]) -> None:
    for attempt in list(attempts):
        attempt.interrupt(lost("The worker shut down"))


def _first_reports(reports: list[AttemptReport]) -> list[AttemptReport]:
    size = 0
    for count, report in enumerate(reports):
        if count == _REPORTS_PER_STEP or size > _BYTES_PER_STEP:
            return reports[:count]
        size += (0 if report.staged else report.size) + len(report.log or "")
    return reports[:]
