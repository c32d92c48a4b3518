"""The sandboxes of one spec: started on demand, kept in step with their secrets, stopped when idle."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from reach_workers.calls import CallError
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.logs import log_bug, warn
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox import protocol
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, Listener
from reach_workers.worker.process import SandboxFailed
from reach_workers.worker.sandbox import Sandbox
from reach_workers.worker.secrets import MissingSecret, Secrets

IDLE_SECONDS = 300
# After a failed start, calls get its error for this long before another start is tried.
_BROKEN_SECONDS = 1


class Sandboxes:
    def __init__(self, spec: SandboxSpec, settings: Settings, secrets: Secrets, listener: Listener) -> None:
        self.spec = spec
        self._settings = settings
        self._secrets = secrets
        self._listener = listener
        self._scrubber = Scrubber()
        self._values: dict[str, str] = {}
        self._members: list[Sandbox] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._rotating: asyncio.Task[None] | None = None
        self._broken: CallError | None = None
        self._broken_until = 0.0
        self._first_failure: float | None = None  # since the last good start

    def room(self, allowed: int, demand: int) -> int:
        """How many of `allowed` more calls could begin now. Starts processes for `demand` calls.

        A call is taken only for a warm process, so that it begins when the ledger says that it does.
        """
        usable = [each for each in self._members if each.takes_work]
        ready = sum(each.ready for each in usable)
        if not ready and self._broken and time.monotonic() < self._broken_until:
            return allowed
        wanted = min(allowed, demand, allowed if self.spec.exclusive else 1)
        for _ in range(wanted - len(usable)):
            self._start()
        return min(allowed, ready) if self.spec.exclusive or not ready else allowed

    def run(self, attempt: Attempt, operation: Operation) -> None:
        for each in self._members:
            if each.ready and each.takes_work:
                return each.run(attempt, operation)
        return self._listener.declined(attempt, self._broken)

    def maintain(self) -> None:
        now = time.monotonic()
        for each in self._members:
            if each.ready and not each.attempts and now - each.idle_since > IDLE_SECONDS:
                each.retire()
        self._members = [each for each in self._members if each.attempts or not each.retired]
        # In a task of its own, or a Vault that hangs would hold up the secrets of every other sandbox.
        if self._members and self.spec.secrets and (not self._rotating or self._rotating.done()):
            self._rotating = self._keep(self._rotate())

    def retire(self) -> None:
        """Running attempts end as they began; new ones go elsewhere."""
        for each in self._members:
            each.retire()

    @property
    def in_use(self) -> bool:
        return bool(self._members)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.retire()
        await asyncio.gather(*(each.process.close() for each in self._members))

    def _start(self) -> None:
        sandbox = Sandbox(self.spec, self._scrubber, self._listener)
        self._members.append(sandbox)
        self._keep(self._warm(sandbox))

    def _keep(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _warm(self, sandbox: Sandbox) -> None:
        began = time.monotonic()
        try:
            values = await self._secrets.values(self.spec.secrets, self._scrubber)
            self._share(values)
            await sandbox.process.start(self._settings, values, self._secrets.files)
        except Exception as error:  # whatever the cause, calls must not wait for a start that has ended
            if not isinstance(error, MissingSecret | SandboxFailed):
                log_bug(f"The sandbox of {self.spec.name} could not be started")
                error = SandboxFailed(f"The worker's log has the cause ({type(error).__name__}).")
            sandbox.retire()
            self._note_failure(error, began)
        else:
            sandbox.ready, sandbox.idle_since, self._broken = True, time.monotonic(), None
            self._first_failure = None
            if sandbox.retired:
                sandbox.process.kill()
            elif values != self._values:
                sandbox.process.send(protocol.Secrets(self._values))
        self._listener.room_changed()

    def _note_failure(self, cause: Exception, began: float) -> None:
        # One process that was killed as it started must not fail every call on the queue: try once more.
        self._first_failure = self._first_failure or time.monotonic()
        if began < self._first_failure:
            return
        error = CallError("Unavailable", f"{self.spec.name} cannot start. {cause}", True)
        if error != self._broken:
            warn("sandbox_failed", error.message, sandbox=self.spec.name)
        self._broken, self._broken_until = error, time.monotonic() + _BROKEN_SECONDS

    async def _rotate(self) -> None:
        try:
            self._share(await self._secrets.values(self.spec.secrets, self._scrubber))
        except MissingSecret:
            # A secret that was withdrawn must not live on in a warm process.
            self.retire()

    def _share(self, values: dict[str, str]) -> None:
        if values != self._values:
            self._values = values
            for each in self._members:
                if each.ready:
                    each.process.send(protocol.Secrets(values))
