"""The pool of sandboxes that a worker keeps for each tool or upstream, and the attempts that run in them.

Sandboxes start on demand, get new values of their secrets, and stop when idle. Tool code shares a sandbox's
process, so whatever one says is checked and masked again here.
"""

import asyncio
import time
from collections.abc import Iterable
from math import isfinite

import msgspec

from reach_workers.background import BackgroundTasks
from reach_workers.calls import MAX_RESULT_BYTES, CallError, Outcome, Progress, failure
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.file import ids_in
from reach_workers.logs import log_bug, warn
from reach_workers.results.audit import Spellings
from reach_workers.results.masking import Scrubber, call_token
from reach_workers.sandbox import protocol
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, Listener, lost
from reach_workers.worker.files import CallFiles
from reach_workers.worker.output import id_fields
from reach_workers.worker.process import SandboxFailed, SandboxProcess
from reach_workers.worker.refusals import Refusals
from reach_workers.worker.secrets import MissingSecret, SecretReader

IDLE_SECONDS = 300
MOST_IDLE = 50  # in a whole worker
# For this long after a call, the sandbox of a tool that is called again and again is not idle. Or a worker
# with more busy tools than `MOST_IDLE` would start a process for every call.
_BETWEEN_CALLS_SECONDS = 5
_MOST_IDLE_USERS = 8  # with a sandbox of their own, in one pool
# After a failed start, calls get its error for this long before another start is tried.
_RETRY_START_SECONDS = 1
# How long a cancelled job gets to end before its process is killed.
_STOP_SECONDS = 1
_MAX_MESSAGE_CHARS = 4000
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class PooledSandbox:
    """One sandbox of a pool, with the attempts that it is running."""

    def __init__(self, spec: SandboxSpec, scrubber: Scrubber, listener: Listener) -> None:
        self.process = SandboxProcess(
            spec, scrubber, self._receive, self._on_exit, self.retire, self._refused
        )
        self._refusals = Refusals(scrubber)
        self.attempts: dict[int, Attempt] = {}
        self.process.output.running = self.attempts
        self.ready = False
        self.retired = False  # takes no new attempts, and ends with its last one
        self.replace_after_cancel = False
        self.user: object = None  # whose it has become, if the spec is `per_user`
        self.idle_since = time.monotonic()
        self._spec = spec
        self._scrubber = scrubber
        self._listener = listener
        self._defined: dict[str, Operation] = {}
        self._sensitive: dict[int, Spellings] = {}  # by attempt
        self._files: dict[int, CallFiles] = {}
        self._requests = BackgroundTasks()

    @property
    def takes_work(self) -> bool:
        """A call sent to a process that is known to be dead would end as unknown without having run."""
        return not (self.retired or self.process.dying or (self._spec.exclusive and self.attempts))

    def run(self, attempt: Attempt, operation: Operation) -> None:
        call = attempt.call
        if self._defined.get(call.tool_name) is not operation:
            self._defined[call.tool_name] = operation
            self.process.send(protocol.define(operation))
        if (scrubbed := self._scrubber.json(attempt.arguments)) is not attempt.arguments:
            attempt.hide_arguments(scrubbed)
        if call.sensitive:
            self._sensitive[attempt.id] = self.process.output.sensitive.add(call)
        if attempt.token:
            self.process.output.hide_token(attempt.token, attempt.began + attempt.tool.timeout_seconds)
        self.attempts[attempt.id] = attempt
        attempt.stop = self._stop
        self.process.note_busy(attempt.began)
        self.process.send(
            protocol.Job(
                attempt.id,
                call.tool_name,
                attempt.arguments,
                call.call_id,
                call.trace_id or call.call_id,
                call.agent_id or "",
                call.user_id,
                attempt.start_by,
                attempt.traceparent,
                attempt.token,
            )
        )

    def retire(self) -> None:
        self.retired = True
        if not self.attempts:
            self.process.kill()

    def _refused(self, text: str) -> None:
        self._refusals.add(text, list(self.attempts.values()))

    def _stop(self, attempt: Attempt) -> None:
        if self._spec.exclusive:
            self.retired = True
            return self.process.kill()
        if self.replace_after_cancel:
            self.retire()
        self.process.send(protocol.Cancel(attempt.id))
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._kill_if_running, attempt)
        return None

    def _kill_if_running(self, attempt: Attempt) -> None:
        if attempt.id in self.attempts:
            self.retired = True
            self.process.kill()

    def _receive(self, message: protocol.SandboxMessage) -> None:
        if (attempt := self.attempts.get(getattr(message, "id", -1))) is None:
            return None
        if not attempt.token:
            return self._act_on(message, attempt)
        before = call_token.set(attempt.token)
        try:
            return self._act_on(message, attempt)
        finally:
            call_token.reset(before)

    def _act_on(self, message: protocol.SandboxMessage, attempt: Attempt) -> None:
        if isinstance(message, protocol.Done):
            self._finish(attempt, message.outcome)
        elif isinstance(message, protocol.Declined):
            self.retired |= message.outgrown
            self._forget(attempt)
            self._listener.declined(attempt)
        elif isinstance(message, protocol.ProgressUpdate):
            self._listener.progressed(attempt, self._checked_progress(message.progress, attempt))
        elif isinstance(message, protocol.ChildCall):
            self._requests.start(self._call_child(attempt, message))
        elif isinstance(message, protocol.FileRequest):
            self._requests.start(self._transfer(self._files_of(attempt), message))
        elif isinstance(message, protocol.HostCall) and attempt.tool.agent:
            self._requests.start(self._answer_agent(attempt, message))

    def _finish(self, attempt: Attempt, reported: Outcome) -> None:
        # Work that ended in success just before it could be stopped is a success.
        outcome = (reported.error and attempt.interruption) or self._checked(reported, attempt)
        if attempt.interruption:
            self.process.kill_orphans()
        if outcome.error:
            self.retired |= self.process.fills_the_disk()
            if self.retired and len(self.attempts) == 1:
                # `_on_exit` reports it, once the sandbox's programs and files are gone.
                attempt.interruption = outcome
                return self.process.kill()
            outcome = self._refusals.explain(attempt, outcome)
        self._forget(attempt)
        return self._listener.finished(attempt, outcome)

    def _forget(self, attempt: Attempt) -> None:
        self.process.output.end(attempt)
        del self.attempts[attempt.id]
        if attempt.id in self._files:
            self._files.pop(attempt.id).close()
        if attempt.id in self._sensitive:
            self.process.output.release(self._sensitive.pop(attempt.id))
        if not self.attempts:
            self.idle_since = attempt.began
            if self.retired:
                self.process.kill()

    def _checked(self, outcome: Outcome, attempt: Attempt) -> Outcome:
        outcome.hold_seconds = min(outcome.hold_seconds, 3600) if outcome.hold_seconds > 0 else 0
        outcome.missing_scopes = outcome.missing_scopes and self._scrubber.text(outcome.missing_scopes)[:1000]
        if error := outcome.error:
            message = self._scrubber.text(error.message)[:_MAX_MESSAGE_CHARS]
            wait, status = outcome.hold_seconds or None, error.upstream_status
            if (
                attempt.tool.agent and error.type == "OverBudget"
            ):  # the ledger's own figure, which holds nobody
                wait = error.retry_after
            outcome.error = CallError(error.type, message, error.retryable, wait, upstream_status=status)
            return outcome
        if len(outcome.data) > MAX_RESULT_BYTES:
            return failure("TooLarge", f"The result is larger than {MAX_RESULT_BYTES >> 20} MiB.", "yes")
        try:
            _check_json(outcome.data if outcome.data.isascii() else outcome.data.decode())
            outcome.data = self._scrubber.json(outcome.data)
        except (ValueError, RecursionError):
            return failure("ToolError", "The tool's result is not valid JSON.", "yes")
        if outcome.summary is not None:
            outcome.summary = self._scrubber.text(outcome.summary)[: attempt.tool.max_chars]
        return outcome

    def _checked_progress(self, sent: Progress, attempt: Attempt) -> Progress:
        """JSON has no NaN or infinity, and a report that a client cannot read would cut off its replies."""
        done = sent.progress if isfinite(sent.progress) else 0
        total = sent.total if isfinite(sent.total or 0) else None
        text = sent.message and self._scrubber.text(sent.message)[:_MAX_MESSAGE_CHARS]
        return Progress(attempt.call.call_id, done, total, text, sent.kind)

    async def _call_child(self, parent: Attempt, message: protocol.ChildCall) -> None:
        # The child's sandbox must not be handed this one's secrets.
        tool, arguments = self._scrubber.text(message.tool), self._scrubber.json(message.arguments)
        result = await self._listener.call_child(parent, tool, arguments)
        encoded = msgspec.json.encode(result)
        if (file_ids := ids_in(encoded)) and parent.id in self.attempts:
            self._files_of(parent).given.update(file_ids)
        self.process.send(protocol.CallReply(message.number, encoded))

    def _files_of(self, attempt: Attempt) -> CallFiles:
        if attempt.id not in self._files:
            self._files[attempt.id] = CallFiles(self._listener.files, attempt, self._scrubber)
        return self._files[attempt.id]

    async def _transfer(self, files: CallFiles, request: protocol.FileRequest) -> None:
        self.process.send(protocol.CallReply(request.number, await files.answer(request)))

    async def _answer_agent(self, attempt: Attempt, message: protocol.HostCall) -> None:
        answer = await self._listener.answer_host_request(attempt, self._scrubber.json(message.request))
        self.process.send(protocol.CallReply(message.number, answer))

    def _on_exit(self, how: str) -> None:
        if not self.retired and self.ready:
            about = id_fields([each.call.call_id for each in self.attempts.values()])
            warn("sandbox_died", f"The sandbox of {self._spec.name} {how}", sandbox=self._spec.name, **about)
        self.retired = True
        attempts = self.attempts.copy()
        self.attempts.clear()
        while self._files:
            self._files.popitem()[1].close()
        for attempt in attempts.values():
            self.process.output.end(attempt)
            outcome = attempt.interruption or self._cause_of_death(how)
            self._listener.finished(attempt, self._refusals.explain(attempt, outcome))
        for task in self._requests:
            task.cancel()
        self._listener.room_changed()

    def _cause_of_death(self, how: str) -> Outcome:
        if self.process.exceeded:
            return failure("ToolError", self.process.exceeded, "unknown")
        return lost(f"The tool's process {how}")


class SandboxPool:
    """The sandboxes of one `SandboxSpec`: one for all calls, or one for each call or user if it says so."""

    def __init__(
        self, spec: SandboxSpec, settings: Settings, secrets: SecretReader, listener: Listener
    ) -> None:
        self.spec = spec
        self._settings = settings
        self._secrets = secrets
        self._listener = listener
        self._scrubber = Scrubber()
        self._values: dict[str, str] = {}
        self._sandboxes: list[PooledSandbox] = []
        self._tasks = BackgroundTasks()
        self._rotating: asyncio.Task[None] | None = None
        self._start_error: CallError | None = None
        self._retry_at = 0.0
        self._calls = 0
        self._first_failure: float | None = None  # since the last good start

    def room(self, allowed: int, demand: int) -> int:
        """How many of `allowed` more calls could begin now. Starts processes for `demand` calls.

        A call is taken only for a warm process, so that it begins when the ledger says that it does.
        """
        # The next call may be a new user's, so only a sandbox that is nobody's yet counts.
        usable = [each for each in self._sandboxes if each.takes_work and each.user is None]
        ready = sum(each.ready for each in usable)
        if not ready and self._start_error and time.monotonic() < self._retry_at:
            return allowed
        wanted = min(allowed, demand, allowed if self.spec.exclusive else 1)
        for _ in range(wanted - len(usable)):
            self._start()
        return min(allowed, ready) if self.spec.exclusive or not ready else allowed

    def run(self, attempt: Attempt, operation: Operation) -> None:
        # Without a user the agent counts as one, or the next user would inherit what it left in the process.
        user = (attempt.call.user_id or (attempt.call.agent_id,)) if self.spec.per_user else None
        for each in self._sandboxes:  # oldest first, so a user's own comes before the spare one
            if each.ready and each.takes_work and each.user in (user, None):
                each.user = user
                self._calls += 1
                return each.run(attempt, operation)
        return self._listener.declined(attempt, self._start_error)

    def maintain(self) -> None:
        """Stops idle sandboxes, and looks for new values of the secrets."""
        now = time.monotonic()
        for each in self._sandboxes:
            each.process.output.forget_tokens(now)
            if each.attempts:
                each.process.note_busy(now)
            if each.ready and not each.attempts and now - each.idle_since > IDLE_SECONDS:
                each.retire()
        owned = (each for each in self._sandboxes if each.user and not each.attempts)
        for each in sorted(owned, key=lambda each: each.idle_since)[:-_MOST_IDLE_USERS]:
            each.retire()
        self._sandboxes = [each for each in self._sandboxes if each.attempts or not each.retired]
        # In a task of its own, or a Vault that hangs would hold up the secrets of every other sandbox.
        if self._sandboxes and self.spec.secrets and (not self._rotating or self._rotating.done()):
            self._rotating = self._tasks.start(self._rotate())

    def retire(self) -> None:
        """Running attempts end as they began; new ones go elsewhere."""
        for each in self._sandboxes:
            each.retire()

    @property
    def idle(self) -> list[PooledSandbox]:
        since = time.monotonic() - (_BETWEEN_CALLS_SECONDS if self._calls > 1 else 0)
        waiting = (each for each in self._sandboxes if each.ready and not (each.attempts or each.retired))
        return [each for each in waiting if each.idle_since < since]

    @property
    def in_use(self) -> bool:
        return bool(self._sandboxes)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.retire()
        await asyncio.gather(*(each.process.close() for each in self._sandboxes))

    def _start(self) -> None:
        sandbox = PooledSandbox(self.spec, self._scrubber, self._listener)
        self._sandboxes.append(sandbox)
        self._tasks.start(self._start_process(sandbox))

    async def _start_process(self, sandbox: PooledSandbox) -> None:
        began = time.monotonic()
        try:
            values = await self._secrets.values(self.spec.secrets, self._scrubber)
            self._send_secrets(values)
            ready = await sandbox.process.start(self._settings, values, self._secrets.files)
        except Exception as error:  # noqa: BLE001 - whatever the cause, calls must not wait for a start that has ended
            if not isinstance(error, MissingSecret | SandboxFailed):
                log_bug(f"The sandbox of {self.spec.name} could not be started")
                error = SandboxFailed(f"The worker's log has the cause ({type(error).__name__}).")
            sandbox.retire()
            self._note_failure(error, began)
        else:
            sandbox.ready, sandbox.idle_since, self._start_error = True, time.monotonic(), None
            sandbox.replace_after_cancel, self._first_failure = ready.replace_after_cancel, None
            if sandbox.retired:
                sandbox.process.kill()
            elif values != self._values:
                sandbox.process.send(protocol.RotateSecrets(self._values))
        self._listener.room_changed()

    def _note_failure(self, cause: Exception, began: float) -> None:
        # One process that was killed as it started must not fail every call on the queue: try once more.
        self._first_failure = self._first_failure or time.monotonic()
        if began < self._first_failure:
            return
        error = CallError("Unavailable", f"{self.spec.name} cannot start. {cause}", True)
        if error != self._start_error:
            warn("sandbox_failed", error.message, sandbox=self.spec.name)
        self._start_error, self._retry_at = error, time.monotonic() + _RETRY_START_SECONDS

    async def _rotate(self) -> None:
        try:
            self._send_secrets(await self._secrets.values(self.spec.secrets, self._scrubber))
        except MissingSecret:
            # A secret that was withdrawn must not live on in a warm process.
            self.retire()

    def _send_secrets(self, values: dict[str, str]) -> None:
        if values != self._values:
            self._values = values
            for each in self._sandboxes:
                if each.ready:
                    each.process.send(protocol.RotateSecrets(values))


def bound_idle_sandboxes(pools: Iterable[SandboxPool]) -> None:
    """Stops those that were used longest ago. MCP servers go last: they start slowly, and may hold state."""
    idle = [(pool.spec.kind == "mcp", each) for pool in pools for each in pool.idle]
    for _, each in sorted(idle, key=lambda pair: (pair[0], pair[1].idle_since))[:-MOST_IDLE]:
        each.retire()
