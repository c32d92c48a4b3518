"""A sandbox at work: the attempts that it runs, and what it says about them."""

import asyncio
import time
from collections.abc import Coroutine
from math import isfinite
from typing import Any

import msgspec

from reach_workers.calls import MAX_RESULT_BYTES, CallError, Outcome, Progress, failure
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.logs import warn
from reach_workers.results.audit import Spellings
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox import protocol
from reach_workers.worker.attempts import Attempt, Listener, lost
from reach_workers.worker.process import Process

# How long a cancelled job gets to end before its process is killed.
_STOP_SECONDS = 1
_MESSAGE_CHARS = 4000
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class Sandbox:
    def __init__(self, spec: SandboxSpec, scrubber: Scrubber, listener: Listener) -> None:
        self.process = Process(spec, scrubber, self._receive, self._on_exit)
        self.attempts: dict[int, Attempt] = {}
        self.ready = False
        self.retired = False  # takes no new attempts, and ends with its last one
        self.idle_since = time.monotonic()
        self._spec = spec
        self._scrubber = scrubber
        self._listener = listener
        self._defined: dict[str, Operation] = {}
        self._sensitive: dict[int, Spellings] = {}  # by attempt
        self._children: set[asyncio.Task[None]] = set()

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
        self.attempts[attempt.id] = attempt
        attempt.stop = self._stop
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
            )
        )

    def retire(self) -> None:
        self.retired = True
        if not self.attempts:
            self.process.kill()

    def _stop(self, attempt: Attempt) -> None:
        if self._spec.exclusive:
            self.retired = True
            return self.process.kill()
        if self._spec.kind == "python":
            # Cancelling a task does not stop the threads and processes that it started.
            self.retire()
        self.process.send(protocol.Cancel(attempt.id))
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._kill_if_running, attempt)
        return None

    def _kill_if_running(self, attempt: Attempt) -> None:
        if attempt.id in self.attempts:
            self.retired = True
            self.process.kill()

    def _receive(self, message: protocol.Message) -> None:
        if (attempt := self.attempts.get(getattr(message, "id", -1))) is None:
            return
        if isinstance(message, protocol.Done):
            self._forget(attempt)
            # Work that ended in success just before it could be stopped is a success.
            stopped = message.outcome.error and attempt.interruption
            self._listener.finished(attempt, stopped or self._checked(message.outcome, attempt))
        elif isinstance(message, protocol.Late):
            self.retired |= message.outgrown
            self._forget(attempt)
            self._listener.declined(attempt)
        elif isinstance(message, protocol.Report):
            self._listener.progressed(attempt, self._checked_progress(message.progress, attempt))
        elif isinstance(message, protocol.ChildCall):
            self._attend(self._call_child(attempt, message))
        elif isinstance(message, protocol.Ask) and attempt.tool.agent:
            self._attend(self._run_errand(attempt, message))

    def _attend(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._children.add(task)
        task.add_done_callback(self._children.discard)

    def _forget(self, attempt: Attempt) -> None:
        del self.attempts[attempt.id]
        if attempt.id in self._sensitive:
            self.process.output.release(self._sensitive.pop(attempt.id))
        if not self.attempts:
            self.idle_since = attempt.began
            if self.retired:
                self.process.kill()

    def _checked(self, outcome: Outcome, attempt: Attempt) -> Outcome:
        """Tool code shares the sandbox's process, so nothing that comes out of it is taken on trust."""
        outcome.hold_seconds = min(outcome.hold_seconds, 3600) if outcome.hold_seconds > 0 else 0
        if error := outcome.error:
            message = self._scrubber.text(error.message)[:_MESSAGE_CHARS]
            outcome.error = CallError(error.type, message, error.retryable, outcome.hold_seconds or None)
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

    def _checked_progress(self, said: Progress, attempt: Attempt) -> Progress:
        """JSON has no NaN or infinity, and a report that a client cannot read would cut off its replies."""
        done = said.progress if isfinite(said.progress) else 0
        total = said.total if isfinite(said.total or 0) else None
        text = said.message and self._scrubber.text(said.message)[:_MESSAGE_CHARS]
        return Progress(attempt.call.call_id, done, total, text, said.kind)

    async def _call_child(self, parent: Attempt, message: protocol.ChildCall) -> None:
        # The child's sandbox must not be handed this one's secrets.
        tool, arguments = self._scrubber.text(message.tool), self._scrubber.json(message.arguments)
        result = await self._listener.call_child(parent, tool, arguments)
        self.process.send(protocol.ChildResult(message.number, msgspec.json.encode(result)))

    async def _run_errand(self, attempt: Attempt, message: protocol.Ask) -> None:
        answer = await self._listener.run_errand(attempt, self._scrubber.json(message.errand))
        self.process.send(protocol.ChildResult(message.number, answer))

    def _on_exit(self, how: str) -> None:
        if not self.retired and self.ready:
            warn("sandbox_died", f"The sandbox of {self._spec.name} {how}", sandbox=self._spec.name)
        self.retired = True
        attempts, self.attempts = self.attempts, {}
        for attempt in attempts.values():
            self._listener.finished(attempt, attempt.interruption or lost(f"The tool's process {how}"))
        for task in self._children:
            task.cancel()
        self._listener.room_changed()
