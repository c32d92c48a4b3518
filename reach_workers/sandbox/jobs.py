"""Running jobs inside a sandbox: the server that answers the worker, its event loop, and the process's end.

A job is one attempt of a call. Every job gets exactly one answer, `Done` or `Declined`.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Coroutine
from contextvars import ContextVar
from functools import wraps
from time import monotonic
from typing import Any, NoReturn

import msgspec
import uvloop

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.results.masking import call_token
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox import protocol
from reach_workers.sandbox.descendants import tie_group
from reach_workers.sandbox.failures import ErrorReporter
from reach_workers.sandbox.output import current_job, labelled_streams, program_pipes
from reach_workers.sandbox.protocol import Declined, Described, Done, Job, MessagePipe, Ready, ToSandbox
from reach_workers.sandbox.runtime import Failed, Outgrown, Runtime, Sandbox

_PR_SET_PDEATHSIG = 1
_PIPES = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}  # the loop's defaults


class JobServer:
    """Receives the worker's messages, and runs each job as a task.

    Tool code may raise anything, even SystemExit. Hence the `except BaseException` clauses, each of which
    prints the traceback and tells the worker.
    """

    def __init__(self, sandbox: Sandbox, runtime: Runtime[Any]) -> None:
        self._sandbox = sandbox
        self._runtime = runtime
        self._errors = ErrorReporter(sandbox)
        self._tools: dict[str, tuple[Any, Shaper] | Outcome] = {}  # a plan and shaper, or the failure
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._begun: set[int] = set()
        self._cancelled: set[int] = set()

    async def serve(self, channel: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe = MessagePipe(ToSandbox, self._receive, exit_sandbox)
        self._sandbox.send = self._send = self._pipe.send
        self._starting = self._loop.create_task(self._start(channel))
        await asyncio.Event().wait()

    async def _start(self, channel: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self._pipe, sock=channel)
        try:
            await self._runtime.start()
            self._send(Ready(self._runtime.replace_after_cancel))
        except BaseException as error:  # noqa: BLE001 - tool code may raise anything; the worker is told
            self._send(self._errors.setup_failed(error))

    def _receive(self, message: ToSandbox) -> None:
        match message:
            case Job():
                self._tasks[message.id] = self._loop.create_task(self._answer(message))
            case protocol.Cancel():
                self._cancel(message.id)
            case protocol.CallReply():
                if (reply := self._sandbox.children.get(message.number)) and not reply.done():
                    reply.set_result(message.result)
            case protocol.Define():
                self._define(msgspec.json.decode(message.operation, type=Operation))
            case protocol.RotateSecrets():
                # The old values stay masked: running jobs hold them, and they may still be valid.
                self._sandbox.scrubber.add(*message.values.values())
                self._sandbox.secrets = self._sandbox.secrets | message.values
            case protocol.Describe():
                self._describing = self._loop.create_task(self._describe())

    async def _describe(self) -> None:
        try:
            await self._starting
            description = msgspec.json.encode(await self._runtime.describe())
            self._send(Described(self._sandbox.scrubber.json(description)))
        except BaseException as error:  # noqa: BLE001 - tool code may raise anything; the worker is told
            self._send(self._errors.setup_failed(error))

    def _define(self, operation: Operation) -> None:
        tool, sandbox = operation.tool, self._sandbox
        try:
            file, _, name = (operation.shaping.summary_function or "").rpartition(":")
            summarise = sandbox.modules.function(file, name) if name else None
            shaper = Shaper(operation.shaping, tool.max_chars, sandbox.scrubber, summarise)
            self._tools[tool.name] = self._runtime.prepare(operation), shaper
        except BaseException as error:  # noqa: BLE001 - tool code may raise anything
            # Only this tool fails: others may share the sandbox.
            problem = f"{tool.name} cannot run: {self._errors.for_author(error)}"
            self._tools[tool.name] = failure("ToolError", problem, "no")

    def _cancel(self, job_id: int) -> None:
        if job_id not in self._tasks or job_id in self._cancelled:
            return
        self._cancelled.add(job_id)
        # A task that is cancelled before its first step never runs, so it could not answer.
        if job_id in self._begun:
            self._tasks[job_id].cancel()

    async def _answer(self, job: Job) -> None:
        if job.id in self._cancelled:
            self._send(Done(job.id, failure("Cancelled", "The call was cancelled before it began.", "no")))
        elif monotonic() > job.start_by:
            self._send(Declined(job.id))
        else:
            self._begun.add(job.id)
            if not self._sandbox.spec.exclusive:
                current_job.set(job)
            if job.token:
                call_token.set(job.token)
            try:
                self._send(Done(job.id, await self._attempt(job)))
            except Outgrown:
                self._send(Declined(job.id, outgrown=True))
            except BaseException as error:  # noqa: BLE001 - such as no memory left to explain or send the outcome
                self._errors.print_traceback(error)
                problem = f"The tool ran, but its outcome could not be reported ({type(error).__name__})."
                self._send(Done(job.id, failure("ToolError", problem, "unknown")))
            program_pipes.flush()  # the answer must not overtake what they printed
            self._begun.remove(job.id)
        del self._tasks[job.id]
        self._cancelled.discard(job.id)

    async def _attempt(self, job: Job) -> Outcome:
        tool = self._tools.get(job.tool) or failure("InternalError", f"{job.tool} was not defined.", "no")
        if isinstance(tool, Outcome):
            return tool
        try:
            return await self._runtime.run(job, *tool)
        except Outgrown:
            raise
        except Failed as failed:
            return self._errors.masked(failed.outcome)
        except BaseException as error:  # noqa: BLE001 - whatever a tool raises becomes the call's error
            if isinstance(error, asyncio.CancelledError) and job.id in self._cancelled:
                if self._sandbox.spec.kind == "python":
                    self._errors.print_traceback(error)  # it shows what the tool was waiting for
                return failure("Cancelled", "The call was cancelled while it ran.", "unknown")
            return self._errors.outcome(error)


class BackgroundWork:
    """The threads and programs that one job started. Cancelling its task does not stop them."""

    __slots__ = ("programs", "threads")

    def __init__(self) -> None:
        self.threads: set[asyncio.Future[Any]] = set()
        self.programs: list[asyncio.SubprocessTransport | subprocess.Popen[Any]] = []

    async def end(self) -> None:
        for program in self.programs:
            with contextlib.suppress(ProcessLookupError):
                program.kill()
        # A thread cannot be stopped. If it goes on for too long, the worker kills the sandbox.
        while self.threads:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(self.threads)


background_work: ContextVar[BackgroundWork | None] = ContextVar("background_work", default=None)


class SandboxLoop(uvloop.Loop):
    """An event loop that records each job's threads and programs in its `BackgroundWork`."""

    @classmethod
    def serve(cls, main: Coroutine[Any, Any, None]) -> None:
        _track_blocking_programs()
        loop = cls()
        task = loop.create_task(main)
        while not task.done():
            # asyncio lets these two out of the loop from any task, and a tool may have started that task.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_until_complete(asyncio.wait([task]))
        if not task.cancelled() and task.exception():
            task.print_stack()
        exit_sandbox()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future: Any = super().run_in_executor(executor, func, *args)
        if (job := background_work.get()) is None:
            return future
        job.threads.add(future)
        future.add_done_callback(job.threads.discard)
        return asyncio.shield(future)

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        with labelled_streams(_PIPES | kwargs) as options:
            return _track_program(await super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        with labelled_streams(_PIPES | kwargs) as options:
            return _track_program(await super().subprocess_shell(*args, **options))


def _track_program(started: tuple[Any, Any]) -> tuple[Any, Any]:
    if job := background_work.get():
        job.programs.append(started[0])
    return started


def _track_blocking_programs() -> None:
    """Labels and records those that a tool starts with `subprocess`, itself or in a thread."""
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_and_track(program: Any, *args: Any, **kwargs: Any) -> None:
        # Streams that are given by position stay as they are.
        with contextlib.nullcontext(kwargs) if len(args) > 4 else labelled_streams(kwargs) as options:
            start(program, *args, **options)
        _track_program((program, None))

    subprocess.Popen.__init__ = start_and_track  # type: ignore[method-assign, assignment]


def tie_to_worker() -> None:
    """Has the kernel kill this process when its parent dies, and its group when it dies itself.

    The warden ends a sandbox. This is for when the warden itself is killed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if _leads_group():
            _kill_group_on_exit()


def exit_sandbox() -> NoReturn:
    """Ends this process and the programs that it started."""
    if _leads_group():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)


def _leads_group() -> bool:
    return os.getpgrp() == os.getpid()


def _kill_group_on_exit() -> None:
    ends = tie_group(os.getpgrp())

    def close_in_child() -> None:
        while ends:
            os.close(ends.pop())

    os.register_at_fork(after_in_child=close_in_child)
