"""Runs one call in this process's own sandboxes, with no ledger and no Redis: the work of `reach run`.

A person has chosen the call, so only its arguments are checked. The calls that an agent's model chooses pass
the policy, and the person is asked about each that could change something.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, Protocol

import msgspec

from reach_workers.admission import Admission
from reach_workers.admission.arguments import ArgumentCheck
from reach_workers.admission.checks import nearest
from reach_workers.admission.errors import Refusal, quoted
from reach_workers.admission.plain import plain_arguments
from reach_workers.agent.host import AnyHostRequest, FindTools, HostReply, LoadedRun, LoadRun, MakeCall
from reach_workers.calls import MAX_CALL_DEPTH, Call, CallError, Outcome, Progress, Result, failure
from reach_workers.catalog.definitions import Binding, Catalog, Tool
from reach_workers.catalog.names import matches
from reach_workers.client.requests import read_request
from reach_workers.client.tools import search_tools
from reach_workers.file_store import FileStore
from reach_workers.ledger.status import WorkerStatus
from reach_workers.registry.tools import Part
from reach_workers.results.masking import Scrubber
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, cancelled, timed_out
from reach_workers.worker.connections import UserTokens
from reach_workers.worker.discovery import Discovery, LoadedRegistry
from reach_workers.worker.local_files import save_results, store_arguments
from reach_workers.worker.output import Terminal
from reach_workers.worker.process import SandboxFailed
from reach_workers.worker.sandboxes import PooledSandbox
from reach_workers.worker.search import search
from reach_workers.worker.secrets import MissingSecret, SecretReader

_TICK_SECONDS = 0.25
_json = msgspec.json.Encoder().encode


class Person(Protocol):
    """Whoever has started the run."""

    def terminal(self, on_input: Callable[[], None]) -> Terminal:
        """For one sandbox. `on_input` is called whenever that waits for the person."""

    def tell(self, text: str) -> None: ...

    def allows(self, call: Call) -> bool: ...


class LazyRegistry(Discovery):
    """A registry whose outside systems are started only once one of their tools is wanted."""

    loaded: LoadedRegistry
    admission: Admission

    def __init__(self, settings: Settings) -> None:
        # As for a worker with `--tools`, a file that cannot be imported spoils only its own tools.
        super().__init__(
            settings, WorkerStatus(id="", name="", pid=0, tools=["*"], exclude=[], confinement=[])
        )
        self._unasked: dict[str, Part] = {}

    def wants(self, part: Part) -> bool:
        return False

    async def open(self) -> None:
        self._adopt(await self.load())
        self._unasked = {name: part for name, part in self.loaded.registry.parts.items() if part.remote}

    async def find(self, name: str) -> Tool | None:
        def is_likely(part: Part) -> bool:
            return bool(part.probe and name.startswith(f"{part.probe.name}.")) or name in part.renamed

        if not self.admission.find(name):
            likely = [source for source, part in self._unasked.items() if is_likely(part)]
            await self.ask_systems(likely or None)
        return self.admission.find(name)

    async def ask_systems(self, sources: list[str] | None = None) -> None:
        for source in sources or list(self._unasked):
            if self._unasked.pop(source, None):
                answer = await self.ask(self.loaded.registry, source)
                self._adopt(await self.with_answer(self.loaded, source, answer))

    def _adopt(self, loaded: LoadedRegistry) -> None:
        self.loaded, self.admission = loaded, Admission(Catalog(list(loaded.sources.values())))


class _LocalAttempt(Attempt):
    def __init__(self, call: Call, tool: Tool, by_model: bool) -> None:
        super().__init__(_json(call), 1, 1, False, inf)
        self.tool, self.arguments = tool, _json(call.arguments)
        self.by_model = by_model  # a model chose this call, or one above it
        self.ended: asyncio.Future[Outcome | None] = asyncio.get_running_loop().create_future()


class Foreground:
    """The `Listener` of a run's attempts. Each call gets one attempt."""

    def __init__(self, settings: Settings, registry: LazyRegistry, person: Person) -> None:
        self.files = FileStore(settings)
        self._settings = settings
        self._registry = registry
        self._person = person
        self._secrets = SecretReader(settings)
        self._secrets.sources = registry.loaded.registry.secrets
        self._tokens = UserTokens(settings, self._secrets, self)
        self._sandboxes: list[tuple[Binding, PooledSandbox]] = []
        self._attempts: dict[int, _LocalAttempt] = {}
        self._timed = True

    async def run(self, call: Call) -> Result:
        """The person's own call. Raises `ReachError` for a file that cannot be passed."""
        if tool := await self._registry.find(call.tool_name):
            with suppress(Refusal):  # the call itself ends with it
                call.arguments = plain_arguments(call.arguments)
                await store_arguments(self.files, call, tool)
        result = await self._call(call, by_model=False)
        for path in await save_results(self.files, call, result.data):
            self._person.tell(f"Saved {path}")
        return result

    async def _call(self, call: Call, by_model: bool) -> Result:
        began, attempts = time.monotonic(), 0
        try:
            tool = await self._admit(call, by_model)
        except Refusal as refusal:
            outcome = Outcome(error=refusal.error, executed="no")
        else:
            outcome, attempts = await self._run(call, tool, by_model), 1
        return Result(
            call_id=call.call_id,
            trace_id=call.trace_id,
            tool_name=call.tool_name,
            status="error" if outcome.error else "success",
            data=msgspec.json.decode(outcome.data),
            error=outcome.error,
            executed=outcome.executed,
            attempts=attempts,
            duration_ms=round(1000 * (time.monotonic() - began)),
            summary=outcome.summary,
        )

    def cancel(self) -> bool:
        """Stops the calls that are running, and says whether there were any."""
        running = [each for each in self._attempts.values() if not each.interruption]
        for attempt in running:
            attempt.interrupt(cancelled())
        return bool(running)

    async def close(self) -> None:
        for _, sandbox in self._sandboxes:
            sandbox.retired = True  # or its end would be logged as a death
        await asyncio.gather(*(sandbox.process.close() for _, sandbox in self._sandboxes))
        await self._tokens.close()

    async def _admit(self, call: Call, by_model: bool) -> Tool:
        tool, admission = await self._registry.find(call.tool_name), self._registry.admission
        if len(call.via) + len(call.chain) > MAX_CALL_DEPTH:
            raise Refusal("Forbidden", "depth", f"Calls may be nested at most {MAX_CALL_DEPTH} deep.")
        if by_model:
            return self._admit_for_model(call)
        if not tool:
            near = nearest(call.tool_name, list(admission.catalog.tools))
            hint = f" Did you mean {' or '.join(near)}?" if near else ""
            raise Refusal("NotFound", "", f"The registry has no tool {quoted(call.tool_name)}.{hint}")
        if call.via and not matches(admission.catalog.tools[call.via[-1]].calls, tool.name):
            raise Refusal("Forbidden", "calls", f"{call.via[-1]} may not call {tool.name}: see its `calls`.")
        call.tool_name, call.sensitive = tool.name, admission.sensitive(tool)
        call.arguments = plain_arguments(call.arguments)
        ArgumentCheck(tool).apply(call)
        return tool

    def _admit_for_model(self, call: Call) -> Tool:
        admission = self._registry.admission
        if isinstance(tool := admission.admit(call), CallError):
            raise Refusal(tool.type, call.rule, tool.message)
        if any(admission.guards(call, tool)):
            raise Refusal("Unavailable", "guards", f"{tool.name} has guards, which run only in a fleet.")
        if call.approval or (tool.level != "L1" and not tool.agent):
            self._stop_clock()
            if not self._person.allows(call):
                raise Refusal("Rejected", "approval", "No person has approved the call.")
        return tool

    async def _run(self, call: Call, tool: Tool, by_model: bool) -> Outcome:
        if tool.name == "reach.search_tools" and by_model:
            return await search(self._registry.admission, call)
        if not (binding := self._registry.loaded.bindings.get(tool.name)):
            return failure("Unavailable", f"{tool.name} is a part of the fleet. Use `reach call`.", "no")
        if tool.agent:
            await self._registry.ask_systems()
        outcome = None
        try:
            while not outcome:  # it may have to wait for a token, or need a new sandbox
                sandbox = await self._sandbox_for(binding)
                outcome = await self._attempt(_LocalAttempt(call, tool, by_model), binding, sandbox)
        except (MissingSecret, SandboxFailed) as error:
            return failure("Unavailable", f"{binding.sandbox.name} cannot start. {error}", "no")
        return outcome

    async def _sandbox_for(self, binding: Binding) -> PooledSandbox:
        for known, sandbox in self._sandboxes:
            if known.sandbox == binding.sandbox and sandbox.ready and sandbox.takes_work:
                return sandbox
        values = await self._secrets.values(binding.sandbox.secrets, scrubber := Scrubber())
        sandbox = PooledSandbox(binding.sandbox, scrubber, self)
        self._sandboxes.append((binding, sandbox))
        terminal = sandbox.process.output.terminal = self._person.terminal(self._stop_clock)
        await sandbox.process.start(self._settings, values, self._secrets.files, terminal.keyboard)
        sandbox.ready = True
        return sandbox

    async def _attempt(
        self, attempt: _LocalAttempt, binding: Binding, sandbox: PooledSandbox
    ) -> Outcome | None:
        def start() -> None:
            if sandbox.takes_work:
                sandbox.run(attempt, binding.operation)
            else:
                self.declined(attempt)

        self._attempts[attempt.id] = attempt
        if self._timed:
            seconds, outcome = attempt.tool.timeout_seconds, timed_out(attempt.tool)
            attempt.timer = asyncio.get_running_loop().call_later(seconds, attempt.interrupt, outcome)
        if provider := self._registry.loaded.registry.providers.get(attempt.tool.upstream or ""):
            self._tokens.run(attempt, provider, start)
        else:
            start()
        while not attempt.ended.done():
            sandbox.process.note_busy(time.monotonic())
            await asyncio.wait([attempt.ended], timeout=_TICK_SECONDS)
        return attempt.ended.result()

    def _stop_clock(self) -> None:
        """Time spent in a debugger is not the tool's."""
        self._timed = False
        for attempt in self._attempts.values():
            if attempt.timer:
                attempt.timer.cancel()

    def _end(self, attempt: Attempt, outcome: Outcome | None) -> None:
        if attempt.timer:
            attempt.timer.cancel()
        self._attempts.pop(attempt.id).ended.set_result(outcome)

    # What sandboxes tell their listener

    def finished(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.conclude(outcome)  # which settles `retryable`
        self._end(attempt, outcome)

    def declined(self, attempt: Attempt, error: CallError | None = None) -> None:
        if attempt.connect:
            advice = "Name a user who has connected it with --user, and an agent they allow with --agent."
            error = CallError("Unauthorized", f"{attempt.connect.problem} {advice}", False)
        self._end(attempt, Outcome(error=error, executed="no") if error else attempt.interruption)

    def progressed(self, attempt: Attempt, progress: Progress) -> None:
        if progress.kind is None:
            amount = f"{progress.progress:g}" + (f" of {progress.total:g}" if progress.total else "")
            self._person.tell(f"Progress: {amount} {progress.message or ''}".rstrip())

    def room_changed(self) -> None:
        pass

    async def call_child(self, parent: Attempt, tool: str, arguments: bytes) -> Result:
        above = parent.call
        inherited = {"via": (*above.via, above.tool_name), "chain": above.chain}
        by_model = self._attempts[parent.id].by_model
        return await self._nested(above, above.agent_id, tool, arguments.decode(), inherited, by_model)

    async def answer_host_request(self, attempt: Attempt, request: bytes) -> bytes:
        """An agent's run starts with no history, and nothing of it is saved."""
        above, agent = attempt.call, attempt.tool.agent
        chain = (*above.chain, above.agent_id or "") if self._attempts[attempt.id].by_model else ()
        answer: object = None
        match msgspec.json.decode(request, type=AnyHostRequest):
            case LoadRun():
                answer = LoadedRun(None, [])
            case FindTools(query, k):
                admission = self._registry.admission
                answer = await search_tools(admission, agent, above.user_id, chain=chain, query=query, k=k)
            case MakeCall(_, tool, arguments):
                answer = await self._nested(above, agent, tool, arguments, {"chain": chain}, by_model=True)
        return _json(HostReply(msgspec.Raw(_json(answer))))

    async def _nested(
        self,
        above: Call,
        agent: str | None,
        tool: str,
        arguments: str,
        fields: dict[str, Any],
        by_model: bool,
    ) -> Result:
        caller = {"agent_id": agent, "user_id": above.user_id, "trace_id": above.trace_id}
        call, refusal = read_request({"tool_name": tool, "arguments": arguments, **caller})
        if refusal:
            return Result(call_id=call.call_id, status="error", error=refusal)
        self._person.tell(f"→ {tool}")
        result = await self._call(msgspec.structs.replace(call, parent_id=above.call_id, **fields), by_model)
        self._person.tell(
            f"← {tool}: {f'{result.error.type}: {result.error.message}' if result.error else 'success'}"
        )
        return result
