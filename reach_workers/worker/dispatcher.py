"""The attempts that a worker has under way, and how each reaches its sandbox or built-in tool."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from reach_workers.admission import Admission
from reach_workers.admission.policy import approver_of, cannot_wait
from reach_workers.background import BackgroundTasks
from reach_workers.calls import DEFAULT_MAX_WAIT, Call, CallError, Outcome, Progress, Result
from reach_workers.catalog.definitions import Binding, Catalog, Source
from reach_workers.client.requests import read_request
from reach_workers.client.session import LedgerClient
from reach_workers.client.transport import Undelivered
from reach_workers.file_store import FileStore
from reach_workers.ledger.encoding import AttemptReport
from reach_workers.ledger.status import WorkerStatus
from reach_workers.ledger.worker_session import ProgressReport, progress_report
from reach_workers.settings import Settings
from reach_workers.traces import Sampler, otlp_endpoint, span_id
from reach_workers.worker.attempts import Attempt, Listener, timed_out
from reach_workers.worker.builtins import Builtins
from reach_workers.worker.connections import UserTokens
from reach_workers.worker.discovery import LoadedRegistry
from reach_workers.worker.guards import GuardRunner
from reach_workers.worker.memory import MemoryTools
from reach_workers.worker.process import remove_abandoned_folders
from reach_workers.worker.runs import RunHost
from reach_workers.worker.sandboxes import IDLE_SECONDS, SandboxPool, bound_idle_sandboxes
from reach_workers.worker.secrets import SecretReader
from reach_workers.worker.teams import OtherTeams
from reach_workers.worker.templates import retire_templates

_UNSENT_PROGRESS = 1000
# A quick call's report waits a moment for the other calls of its tool, so that they share one step. Plain
# functions end singly, each in its own process, and this gives them a tenth more calls a second.
_QUICK_SECONDS, _GATHER_SECONDS = 0.005, 0.001

Watcher = Callable[[Attempt, AttemptReport | None], None]


class ActiveAttempts:
    """The `Listener` of all attempts. It holds their reports until the next step takes them to the ledger."""

    def __init__(
        self, settings: Settings, me: WorkerStatus, client: LedgerClient, wake: Callable[[], None]
    ) -> None:
        self.files = FileStore(settings, client.ledger)
        self.dispatcher = Dispatcher(settings, me, client, self)
        self.attempts: dict[tuple[str, int], Attempt] = {}  # by call id and fence
        self.reports: list[AttemptReport] = []
        self.progress: list[ProgressReport] = []
        self.freed: set[str] = set()  # the tools that have finished a call since the last step
        self.total = 0
        self.watcher: Watcher | None = None  # told of each begin (without a report) and end
        self.room_changed = wake
        self._client = client
        self._children: dict[str, str] = {}  # call id -> tool
        self._staging = BackgroundTasks()
        self._guards = GuardRunner(self._call_guard)
        self._loop = asyncio.get_running_loop()
        self._tracing, self._sampler = bool(otlp_endpoint(settings.env)), Sampler(settings.env)

    def begin(self, attempt: Attempt) -> None:
        if refusal := attempt.admit(self.dispatcher.admission):
            refusal.teams = self.dispatcher.admission.catalog.version
            self.reports.append(refusal)
            return
        tool, call = attempt.tool, attempt.call
        if self._tracing or call.traceparent:
            trace = self._sampler.trace(call.trace_id or call.call_id, call.traceparent)
            attempt.traceparent = trace.traceparent(span_id(call.call_id, attempt.number))
        self.attempts[call.call_id, attempt.fence] = attempt
        self.dispatcher.running[tool.name] += 1
        self.total += 1
        if self.watcher:
            self.watcher(attempt, None)
        if attempt.guards.before and not call.guarded:
            self._guards.before(attempt, partial(self._on_guards_answer, attempt))
        else:
            self._run(attempt)

    def _run(self, attempt: Attempt) -> None:
        attempt.timer = self._loop.call_later(attempt.tool.timeout_seconds, _time_out, attempt)
        self.dispatcher.run(attempt)

    def _on_guards_answer(self, attempt: Attempt, refusal: CallError | None, reasons: dict[str, str]) -> None:
        call, attempt.stop = attempt.call, lambda _: None
        if attempt.interruption:
            self.declined(attempt)
        elif refusal:
            transient = refusal.retryable and refusal.type != "OverBudget"
            self._report(attempt, Outcome(error=refusal, executed="no", transient=transient))
        elif not reasons:
            call.guarded, attempt.began = True, time.monotonic()
            self._run(attempt)
        elif call.via or call.under_tool:
            message = cannot_wait(call, *reasons.values())
            self.declined(attempt, CallError("Forbidden", message, False))
        else:
            call.asked_by += tuple(reasons)
            self._end(attempt, attempt.ask(approver_of(attempt.tool), *reasons.values()))

    def finished(self, attempt: Attempt, outcome: Outcome) -> None:
        error = outcome.error
        if error and attempt.token and (error.upstream_status == 401 or outcome.missing_scopes):
            return self.dispatcher.user_tokens.recover(attempt, outcome, self._conclude)
        return self._conclude(attempt, outcome)

    def _conclude(self, attempt: Attempt, outcome: Outcome) -> None:
        # An interruption is in our own words, and holds nothing of the tool's.
        if attempt.guards.after and not outcome.paused and outcome is not attempt.interruption:
            return self._guards.after(attempt, outcome, partial(self._report, attempt))
        return self._report(attempt, outcome)

    def _report(self, attempt: Attempt, outcome: Outcome) -> None:
        report = attempt.conclude(outcome)
        if not isinstance(report.data, bytes):
            return self._end(attempt, report)
        attempt.stop = lambda _: None  # its sandbox has moved on
        self._staging.start(self._end_with_bulk(attempt, report, report.data))
        return None

    async def _end_with_bulk(self, attempt: Attempt, report: AttemptReport, data: bytes) -> None:
        await self._client.bulk.stage(report, data)
        self._end(attempt, report)

    def declined(self, attempt: Attempt, error: CallError | None = None) -> None:
        self._end(attempt, attempt.refusal(error) if error else attempt.unbegun())

    def progressed(self, attempt: Attempt, progress: Progress) -> None:
        if attempt.guards.after and progress.kind in (None, "text"):
            progress = msgspec.structs.replace(progress, message=None)  # no guard has seen it
        if len(self.progress) < _UNSENT_PROGRESS and (progress.message or progress.kind != "text"):
            self.progress.append(progress_report(attempt.fence, progress))
            self.room_changed()

    async def call_child(self, parent: Attempt, tool: str, arguments: bytes) -> Result:
        """For `ctx.call`. The child inherits its parent's caller, trace and deadline."""
        call, refusal = _child_call(parent, tool, _decoded(arguments))
        if tool in call.via and not self.dispatcher.per_worker_room(self._name_of(tool)):
            refusal = CallError("Overloaded", f"The calls above this one hold every process of {tool}.", True)
        try:
            return await self._call_nested(parent, call, refusal, full=True, lifetime=call.max_wait)
        except Undelivered as failure:
            return failure.result

    async def _call_guard(
        self, guarded: Attempt, name: str, arguments: dict[str, Any], *, after: bool
    ) -> Result:
        call, refusal = _child_call(guarded, name, arguments)
        call.guard, call.under_guard, call.parent_approved = True, True, False
        call.prepaid = after
        call.max_wait = DEFAULT_MAX_WAIT  # the tool's timeout is for its own work
        try:
            return await self._call_nested(guarded, call, refusal, full=True, lifetime=call.max_wait)
        except Undelivered as failure:
            return failure.result

    async def answer_host_request(self, attempt: Attempt, request: bytes) -> bytes:
        return await RunHost(self._client, attempt, self._call_nested).answer(request)

    async def _call_nested(
        self,
        parent: Attempt,
        call: Call,
        refusal: CallError | None,
        full: bool = False,
        lifetime: float | None = None,
    ) -> Result:
        self._children[call.call_id] = self._name_of(call.tool_name)
        try:
            return await self._client.call(
                call, refusal, full=full, lifetime=lifetime, parent_fence=parent.fence
            )
        finally:
            del self._children[call.call_id]

    def _name_of(self, name_or_alias: str) -> str:
        found = self.dispatcher.admission.find(name_or_alias)
        return found.name if found else name_or_alias

    def children_by_tool(self) -> dict[str, list[str]]:
        """The ids of the nested calls that attempts here are waiting for, and that do not run here."""
        here, by_tool = {call_id for call_id, _ in self.attempts}, dict[str, list[str]]()
        for call_id, tool in self._children.items():
            if call_id not in here:
                by_tool.setdefault(tool, []).append(call_id)
        return by_tool

    def _end(self, attempt: Attempt, report: AttemptReport) -> None:
        del self.attempts[attempt.call.call_id, attempt.fence]
        if attempt.timer:
            attempt.timer.cancel()
            attempt.timer = None
        self.dispatcher.running[attempt.tool.name] -= 1
        self.freed.add(attempt.tool.name)
        self.reports.append(report)
        if self.watcher:
            self.watcher(attempt, report)
        if (
            not self.dispatcher.running[attempt.tool.name]
            or time.monotonic() - attempt.began > _QUICK_SECONDS
        ):
            self.room_changed()
        elif len(self.reports) == 1:  # otherwise a step is due already
            self._loop.call_later(_GATHER_SECONDS, self.room_changed)


def _time_out(attempt: Attempt) -> None:
    attempt.interrupt(timed_out(attempt.tool))


def _child_call(parent: Attempt, tool: str, arguments: object) -> tuple[Call, CallError | None]:
    above = parent.call
    inherited = {name: getattr(above, name) for name in ("agent_id", "user_id", "trace_id", "step")}
    call, refusal = read_request({"tool_name": tool, "arguments": arguments, **inherited})
    call.max_wait = max(0.001, parent.began + parent.tool.timeout_seconds - time.monotonic())
    call.token_roles, call.chain, call.traceparent = above.token_roles, above.chain, above.traceparent
    call.subject_token, call.under_guard = above.subject_token, above.under_guard
    call.parent_id, call.parent_attempt = above.call_id, parent.number
    call.via = (*above.via, above.tool_name)
    call.parent_approved = parent.approved or above.parent_approved
    return call, refusal


def _decoded(arguments: bytes) -> object:
    try:
        return msgspec.json.decode(arguments)
    except (ValueError, RecursionError):
        # Admission explains what is wrong with it.
        return arguments.decode(errors="replace")


# The most calls of one tool that one step takes.
BATCH = 256
_MAINTAIN_SECONDS = 0.5


class Dispatcher:
    """The tools that a worker serves, its room for their calls, and what runs each of them."""

    admission: Admission

    def __init__(
        self, settings: Settings, me: WorkerStatus, client: LedgerClient, listener: Listener
    ) -> None:
        self.running: Counter[str] = Counter()
        self.names: list[str] = []
        self._settings = settings
        self._me = me
        self._listener = listener
        self._secrets = SecretReader(settings)
        self.user_tokens = UserTokens(settings, self._secrets, listener)
        memory = MemoryTools(settings, client.ledger, lambda: self.admission.catalog)
        self._builtins = Builtins(client, listener, memory)
        self._served: dict[str, tuple[Binding, SandboxPool]] = {}
        self._own: list[Source] = []
        self._offered_for: dict[str, str] = {}
        self._groups: list[SandboxPool] = []  # those of earlier registries too, while they still run calls

    def serve(self, loaded: LoadedRegistry, teams: OtherTeams) -> None:
        self._own = list(loaded.sources.values())
        self._secrets.sources = loaded.registry.secrets
        self.user_tokens.serve(loaded.registry.providers)
        before = {group for _, group in self._served.values()}
        by_name: dict[str, list[SandboxPool]] = {}
        for group in before:
            by_name.setdefault(group.spec.name, []).append(group)
        self._served = {
            name: (binding, self._group_for(binding, by_name.setdefault(binding.sandbox.name, [])))
            for name, binding in loaded.bindings.items()
            if self._me.serves(name)
        }
        current = {group for _, group in self._served.values()}
        for group in before - current:
            group.retire()
        self._groups = list(current | {group for group in self._groups if group.in_use})
        self.know(teams)

    def know(self, teams: OtherTeams) -> None:
        """Admits calls by the worker's own files, and by what the other teams have published."""
        platform_last = sorted([*teams.sources, *self._own], key=lambda source: not source.team)
        self.admission = Admission(Catalog(platform_last, teams.version))
        self._me.built_ins = teams.leave_built_ins_to_me
        self.names = [name for name, tool in self.admission.catalog.tools.items() if self._me.runs(tool)]
        self._offered_for = self._gates_to_offer()

    def offers(self, names: Iterable[str]) -> dict[str, str]:
        """Per tool, the gate for which its spare room may be offered; see `ledger/lua/workers.lua`."""
        return {name: gate for name in names if (gate := self._offered_for.get(name))}

    def room(self, name: str, demand: int) -> int:
        """How many more calls of this tool the worker could begin now."""
        if (served := self._served.get(name)) is None:
            return BATCH if name in self._builtins else 0
        return served[1].room(self.per_worker_room(name), demand)

    def per_worker_room(self, name: str) -> int:
        tool = self.admission.catalog.tools.get(name)
        return min(BATCH, max(0, tool.per_worker - self.running[name])) if tool and tool.per_worker else BATCH

    def run(self, attempt: Attempt) -> None:
        name, most = attempt.tool.name, attempt.tool.per_worker
        if most and self.running[name] > most:  # a step and an offer have both filled the same room
            self._listener.declined(attempt)
        elif served := self._served.get(name):
            if provider := self.user_tokens.providers.get(attempt.tool.upstream or ""):
                self.user_tokens.run(attempt, provider, partial(served[1].run, attempt, served[0].operation))
            else:
                served[1].run(attempt, served[0].operation)
        elif name in self._builtins:
            self._builtins.run(attempt)
        else:
            self._listener.declined(attempt)

    async def maintain(self) -> None:
        await asyncio.gather(
            self._secrets.maintain(), self._maintain_sandboxes(), self._listener.files.keep_sweeping()
        )

    async def _maintain_sandboxes(self) -> None:
        await asyncio.to_thread(remove_abandoned_folders)
        while True:
            await asyncio.sleep(_MAINTAIN_SECONDS)
            in_use = [group for group in self._groups if group.in_use]
            for group in in_use:
                group.maintain()
            bound_idle_sandboxes(in_use)
            # Python's stays, so that a tool that is seldom called still starts at once.
            retire_templates({"python", *(group.spec.kind for group in in_use)}, IDLE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(*(group.close() for group in self._groups if group.in_use))
        await self.user_tokens.close()

    def _gates_to_offer(self) -> dict[str, str]:
        """Room for one tool is room for its whole upstream, if one sandbox here runs all of that at once."""
        tools = [tool for tool in self.admission.catalog.tools.values() if tool.idempotent]
        runs_in: dict[str | None, set[SandboxPool | None]] = defaultdict(set)
        for tool in tools:
            served = self._served.get(tool.name)
            runs_in[tool.upstream].add(served[1] if served and not tool.per_worker else None)
        whole = {name for name, found in runs_in.items() if name and len(found) == 1 and None not in found}
        return {
            tool.name: f"upstream:{tool.upstream}" if tool.upstream in whole else f"tool:{tool.name}"
            for tool in tools
            if tool.name in self._served
        }

    def _group_for(self, binding: Binding, candidates: list[SandboxPool]) -> SandboxPool:
        for group in candidates:
            if group.spec == binding.sandbox:
                return group
        candidates.append(SandboxPool(binding.sandbox, self._settings, self._secrets, self._listener))
        return candidates[-1]
