"""Runs a Python tool inside its sandbox, and gives it the `ctx` that `reach_workers.tool.Context` describes.

The sandbox's `config` names a `file`, with either the `function` to run or the `functions` to describe.
"""

import asyncio
import concurrent.futures
import inspect
import sys
import threading
from collections.abc import Callable, Coroutine, Mapping
from functools import cached_property, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import msgspec

from reach_workers.calls import MAX_ARGUMENT_BYTES, Outcome, Result
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.python.process_pools import enable_process_pools
from reach_workers.connectors.python.signature import Signature, describe
from reach_workers.errors import ToolError
from reach_workers.file import NOT_A_HANDLE, File, FileError, id_in, received
from reach_workers.results.encoding import UnstoredFiles, encode
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.confinement import confines_files
from reach_workers.sandbox.environment import ToolEnvironment
from reach_workers.sandbox.files import JobFiles
from reach_workers.sandbox.jobs import BackgroundWork, background_work
from reach_workers.sandbox.protocol import Job
from reach_workers.sandbox.runtime import Outgrown, Runtime, Sandbox

if TYPE_CHECKING:
    from reach_workers.connectors.python.clients import Clients

Value = TypeVar("Value")
_Completion = asyncio.Future[tuple[Any, BaseException | None]]


class PythonRuntime(Runtime[None]):
    replace_after_cancel = True

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._file = sandbox.spec.config["file"]
        # httpx would import its command line, and rich and click with it: half of its time to load.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        if sandbox.spec.code and confines_files():
            enable_process_pools(sandbox.spec.code, sandbox.setup.root, self._file)
        self._environment = ToolEnvironment(sandbox.spec.env, sandbox.secrets)
        sandbox.modules.load(self._file)
        self._signature: Signature | None = None
        if name := sandbox.spec.config.get("function"):
            self._signature = Signature(sandbox.modules.function(self._file, name))
            if self._signature.context and not self._signature.is_async:
                self._thread = MainThread()
                self.main_thread = self._thread.serve

    async def start(self) -> None:
        self._resources = ToolResources(self.sandbox, blocking=bool(self.main_thread))
        if self._signature and self._signature.context and self._expects_http():
            await self._resources.http.credentials.warm()

    def _expects_http(self) -> bool:
        """A guess, which only decides whether httpx is imported now or during the first call."""
        spec = self.sandbox.spec
        mentioned = bool(spec.network and spec.code and ".http" in spec.code.files[self._file])
        return mentioned or bool(spec.config.get("server"))

    async def describe(self) -> list[dict[str, Any]]:
        return describe(self.sandbox.modules, self._file, self.sandbox.spec.config.get("functions", ()))

    def prepare(self, operation: Operation) -> None:
        """There is one tool, and it was loaded with the sandbox."""

    async def run(self, job: Job, plan: None, shaper: Shaper) -> Outcome:
        signature = self._signature
        assert signature
        if not self._environment.follow(self.sandbox.secrets):
            raise Outgrown
        run = self._run_async if signature.is_async else self._run_blocking
        files = JobFiles(self.sandbox, job)
        try:
            if signature.takes_files:
                received.set(await files.fetch_arguments())
            arguments = signature.convert(msgspec.json.decode(job.arguments))
            return await shaper.shape(
                await run(signature, arguments, job, files), job.call_id, files.store_result
            )
        finally:
            files.remove_copies()

    async def _run_async(
        self, signature: Signature, arguments: dict[str, Any], job: Job, files: JobFiles
    ) -> Any:
        if signature.context:
            arguments[signature.context] = AsyncContext(self._resources, job, files)
        background_work.set(started := BackgroundWork())
        try:
            return await signature.function(**arguments)
        finally:
            if (task := asyncio.current_task()) and task.cancelling():
                await started.end()

    async def _run_blocking(
        self, signature: Signature, arguments: dict[str, Any], job: Job, files: JobFiles
    ) -> Any:
        completion: _Completion = self._resources.loop.create_future()
        if signature.context:
            context = arguments[signature.context] = BlockingContext(self._resources, job, files)
            await self._thread.run(partial(signature.function, **arguments), completion, context.cancel)
        else:
            self._resources.loop.call_soon(_block_loop, partial(signature.function, **arguments), completion)
        value, error = await completion
        if error is not None:
            # Python turns a StopIteration that leaves a coroutine into a RuntimeError that hides it.
            raise RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
        return await value if inspect.isawaitable(value) else value


def _outcome_of(function: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return function(), None
    except BaseException as error:  # noqa: BLE001 - raised again in the task that awaits the tool
        return None, error


def _block_loop(function: Callable[[], Any], completion: _Completion) -> None:
    """A `def` tool without `ctx` needs nothing of the loop, and has the process to itself.

    Not handing it to another thread halves the sandbox's CPU time. It may run a loop of its own.
    """
    if completion.cancelled():
        return
    asyncio._set_running_loop(None)
    outcome = _outcome_of(function)
    asyncio._set_running_loop(completion.get_loop())
    completion.set_result(outcome)


class MainThread:
    """Runs `def` tools on the thread that imported them, as SQLite connections and `signal` require."""

    def __init__(self) -> None:
        self._work: SimpleQueue[tuple[Callable[[], Any], _Completion]] = SimpleQueue()

    def serve(self) -> None:
        while True:
            self._execute(*self._work.get())

    async def run(
        self, function: Callable[[], Any], completion: _Completion, on_cancel: Callable[[], None]
    ) -> None:
        """Returns only once the function has, even when cancelled: a thread cannot be stopped."""
        self._work.put((function, completion))
        while not completion.done():
            try:
                await asyncio.shield(completion)
            except asyncio.CancelledError:
                on_cancel()

    @staticmethod
    def _execute(function: Callable[[], Any], completion: _Completion) -> None:
        completion.get_loop().call_soon_threadsafe(completion.set_result, _outcome_of(function))


class ToolResources:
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


class _DeclaredSecrets(dict[str, str]):
    def __missing__(self, alias: str) -> NoReturn:
        raise KeyError(f'{alias} is not among this tool\'s secrets. Add to the tool: secrets: ["{alias}"]')

    def __repr__(self) -> str:
        return f"<secrets {', '.join(self)}>"


class _ToolContext:
    def __init__(self, resources: ToolResources, job: Job, files: JobFiles) -> None:
        self._resources = resources
        self._files = files
        self._job = job
        self.agent_id = job.agent_id
        self.user_id, self.user_token = job.user_id, job.token
        self.call_id = self.idempotency_key = job.call_id
        self.trace_id = job.trace_id
        self.secrets: Mapping[str, str] = _DeclaredSecrets(resources.sandbox.secrets)

    def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        # Checked here, where the tool sees the error: the worker hangs up on a malformed message.
        text = None if message is None else str(message).encode(errors="replace").decode()
        report = float(progress), None if total is None else float(total), text
        if threading.get_ident() == self._resources.loop_thread:
            self._resources.sandbox.report(self._job, *report)  # or it could follow the result
        else:
            self._resources.loop.call_soon_threadsafe(self._resources.sandbox.report, self._job, *report)

    def _traced(self, client: Any) -> Any:
        if self._job.traceparent:
            client.headers["traceparent"] = self._job.traceparent
        return client

    def _call(self, tool_name: str, arguments: Mapping[str, Any] | None) -> Coroutine[Any, Any, Result]:
        unstored: UnstoredFiles = {}
        encoded = encode(dict(arguments or {}), unstored)
        if len(encoded) > MAX_ARGUMENT_BYTES:
            raise ToolError(f"The arguments for {tool_name} are over {MAX_ARGUMENT_BYTES >> 20} MiB.")
        return self._send(msgspec.convert(tool_name, str), encoded, unstored)

    async def _send(self, tool_name: str, arguments: bytes, unstored: UnstoredFiles) -> Result:
        arguments = await self._files.store(arguments, unstored)
        return await self._resources.sandbox.call(self._job, tool_name, arguments)

    async def _file(self, handle: Any) -> File:
        if not (file_id := id_in(handle)):
            raise FileError("NotFound", NOT_A_HANDLE)
        return await self._files.fetch(file_id)


class AsyncContext(_ToolContext):
    @cached_property
    def http(self) -> Any:
        return self._traced(self._resources.http.for_async_call(self.user_token))

    async def call(self, tool_name: str, arguments: Mapping[str, Any] | None = None) -> Result:
        return await self._call(tool_name, arguments)

    async def file(self, handle: Any) -> File:
        return await self._file(handle)


class BlockingContext(_ToolContext):
    def __init__(self, resources: ToolResources, job: Job, files: JobFiles) -> None:
        super().__init__(resources, job, files)
        self._cancelled: concurrent.futures.Future[None] = concurrent.futures.Future()

    @cached_property
    def http(self) -> Any:
        return self._traced(self._resources.http.for_blocking_call(self.user_token, self._wait, self._check))

    def call(self, tool_name: str, arguments: Mapping[str, Any] | None = None) -> Result:
        return self._wait(self._call(tool_name, arguments))

    def file(self, handle: Any) -> File:
        return self._wait(self._file(handle))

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
        future = asyncio.run_coroutine_threadsafe(work, self._resources.loop)
        either: list[concurrent.futures.Future[Any]] = [future, self._cancelled]
        concurrent.futures.wait(either, return_when="FIRST_COMPLETED")
        if future.cancel():
            raise asyncio.CancelledError
        return future.result()


RUNTIME = PythonRuntime
