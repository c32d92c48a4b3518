"""The `ctx` that a tool receives."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from reach_workers.calls import MAX_ARGUMENT_BYTES, Result
from reach_workers.errors import ToolError
from reach_workers.results.encoding import encode
from reach_workers.sandbox.connector import Sandbox
from reach_workers.sandbox.protocol import Job

if TYPE_CHECKING:
    from reach_workers.connectors.python.clients import Clients

Value = TypeVar("Value")


class Shared:
    """What the calls of one tool have in common."""

    def __init__(self, sandbox: Sandbox, *, blocking: bool) -> None:
        self.sandbox = sandbox
        self.loop = asyncio.get_running_loop()
        self.loop_thread = threading.get_ident()
        self._blocking = blocking

    @cached_property
    def http(self) -> "Clients":
        from reach_workers.connectors.python.clients import Clients

        return Clients(self.sandbox, blocking=self._blocking)


class _Secrets(dict[str, str]):
    def __missing__(self, alias: str) -> NoReturn:
        raise KeyError(f'{alias} is not among this tool\'s secrets. Add to the tool: secrets: ["{alias}"]')

    def __repr__(self) -> str:
        return f"<secrets {', '.join(self)}>"


class _Context:
    def __init__(self, shared: Shared, job: Job) -> None:
        self._shared = shared
        self._job = job
        self.agent_id = job.agent_id
        self.user_id = job.user_id
        self.call_id = self.idempotency_key = job.call_id
        self.trace_id = job.trace_id
        self.secrets: Mapping[str, str] = _Secrets(shared.sandbox.secrets)

    def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        # Checked here, where the tool sees the error: the worker hangs up on a malformed message.
        text = None if message is None else str(message).encode(errors="replace").decode()
        report = float(progress), None if total is None else float(total), text
        if threading.get_ident() == self._shared.loop_thread:
            self._shared.sandbox.report(self._job, *report)  # at once, or it could trail the result
        else:
            self._shared.loop.call_soon_threadsafe(self._shared.sandbox.report, self._job, *report)

    def _traced(self, client: Any) -> Any:
        if self._job.traceparent:
            client.headers["traceparent"] = self._job.traceparent
        return client

    def _call(self, tool_name: str, arguments: Mapping[str, Any] | None) -> Coroutine[Any, Any, Result]:
        encoded = encode(dict(arguments or {}))
        if len(encoded) > MAX_ARGUMENT_BYTES:
            raise ToolError(f"The arguments for {tool_name} are over {MAX_ARGUMENT_BYTES >> 20} MiB.")
        return self._shared.sandbox.call(self._job, msgspec.convert(tool_name, str), encoded)


class AsyncContext(_Context):
    @cached_property
    def http(self) -> Any:
        return self._traced(self._shared.http.for_async_call())

    async def call(self, tool_name: str, arguments: Mapping[str, Any] | None = None) -> Result:
        return await self._call(tool_name, arguments)


class BlockingContext(_Context):
    def __init__(self, shared: Shared, job: Job) -> None:
        super().__init__(shared, job)
        self._cancelled: concurrent.futures.Future[None] = concurrent.futures.Future()

    @cached_property
    def http(self) -> Any:
        return self._traced(self._shared.http.for_blocking_call(self._wait, self._check))

    def call(self, tool_name: str, arguments: Mapping[str, Any] | None = None) -> Result:
        return self._wait(self._call(tool_name, arguments))

    def cancel(self) -> None:
        """From now on, `call` and `http` raise `CancelledError`."""
        if not self._cancelled.done():
            self._cancelled.set_result(None)

    def _check(self) -> None:
        if self._cancelled.done():
            raise asyncio.CancelledError

    def _wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        if self._cancelled.done():
            work.close()
            raise asyncio.CancelledError
        future = asyncio.run_coroutine_threadsafe(work, self._shared.loop)
        either: list[concurrent.futures.Future[Any]] = [future, self._cancelled]
        concurrent.futures.wait(either, return_when="FIRST_COMPLETED")
        if future.cancel():
            raise asyncio.CancelledError
        return future.result()
