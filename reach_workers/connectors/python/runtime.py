"""Python tools. `config` has `file`, and `function` to run it or `functions` to describe it."""

import asyncio
import inspect
import sys
from typing import Any

import msgspec

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.python.blocking import MainThread
from reach_workers.connectors.python.context import AsyncContext, BlockingContext, Shared
from reach_workers.connectors.python.signature import Signature
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Runtime, Sandbox
from reach_workers.sandbox.loop import Offshoots, offshoots
from reach_workers.sandbox.protocol import Job


class Python(Runtime[None]):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._file = sandbox.spec.config["file"]
        # httpx would import its command line, and rich and click with it: half of its time to load.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        sandbox.modules.load(self._file)
        self._signature: Signature | None = None
        if name := sandbox.spec.config.get("function"):
            self._signature = Signature(sandbox.modules.function(self._file, name))
            if not self._signature.is_async:
                self._thread = MainThread()
                self.main_thread = self._thread.serve

    async def start(self) -> None:
        self._shared = Shared(self.sandbox, blocking=bool(self.main_thread))
        if self._signature and self._signature.context and self._expects_http():
            await self._shared.http.credentials.warm()

    def _expects_http(self) -> bool:
        spec = self.sandbox.spec
        mentioned = bool(spec.network and spec.code and ".http" in spec.code.files[self._file])
        return mentioned or bool(spec.config.get("server"))

    async def describe(self) -> list[dict[str, Any]]:
        from reach_workers.connectors.python.description import describe

        return describe(self.sandbox.modules, self._file, self.sandbox.spec.config.get("functions", ()))

    def prepare(self, operation: Operation) -> None:
        """There is one tool, and it was loaded with the sandbox."""

    async def run(self, job: Job, plan: None, shaper: Shaper) -> Outcome:
        signature = self._signature
        assert signature
        arguments = signature.convert(msgspec.json.decode(job.arguments))
        run = self._run_async if signature.is_async else self._run_blocking
        return await shaper.shape(await run(signature, arguments, job), job.call_id)

    async def _run_async(self, signature: Signature, arguments: dict[str, Any], job: Job) -> Any:
        if signature.context:
            arguments[signature.context] = AsyncContext(self._shared, job)
        offshoots.set(started := Offshoots())
        try:
            return await signature.function(**arguments)
        finally:
            if (task := asyncio.current_task()) and task.cancelling():
                await started.end()

    async def _run_blocking(self, signature: Signature, arguments: dict[str, Any], job: Job) -> Any:
        context = BlockingContext(self._shared, job)
        if signature.context:
            arguments[signature.context] = context
        value = await self._thread.run(lambda: signature.function(**arguments), on_cancel=context.cancel)
        return await value if inspect.isawaitable(value) else value


CONNECTOR = Python
