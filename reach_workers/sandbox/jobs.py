"""The sandbox's side of the pipe: every job ends in exactly one `Done` or `Late`."""

import asyncio
import socket
from time import monotonic
from typing import Any

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox import lifetime, protocol
from reach_workers.sandbox.connector import Failed, Outgrown, Runtime, Sandbox
from reach_workers.sandbox.failures import Explainer
from reach_workers.sandbox.protocol import Described, Done, Job, Late, Pipe, Ready, ToSandbox


class Jobs:
    def __init__(self, sandbox: Sandbox, connector: Runtime[Any]) -> None:
        self._sandbox = sandbox
        self._connector = connector
        self._explainer = Explainer(sandbox)
        self._tools: dict[str, tuple[Any, Shaper] | Outcome] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._begun: set[int] = set()
        self._cancelled: set[int] = set()

    async def serve(self, channel: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe = Pipe(ToSandbox, self._receive, lifetime.end)
        self._sandbox.send = self._send = self._pipe.send
        self._starting = self._loop.create_task(self._start(channel))
        await asyncio.Event().wait()

    async def _start(self, channel: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self._pipe, sock=channel)
        try:
            await self._connector.start()
            self._send(Ready())
        except BaseException as error:
            self._send(self._explainer.broken(error))

    def _receive(self, message: ToSandbox) -> None:
        match message:
            case Job():
                self._tasks[message.id] = self._loop.create_task(self._answer(message))
            case protocol.Cancel():
                self._cancel(message.id)
            case protocol.ChildResult():
                if (reply := self._sandbox.children.get(message.number)) and not reply.done():
                    reply.set_result(message.result)
            case protocol.Define():
                self._define(msgspec.json.decode(message.operation, type=Operation))
            case protocol.Secrets():
                # The old values stay masked: running jobs hold them, and they may still be valid.
                self._sandbox.scrubber.add(*message.values.values())
                self._sandbox.secrets = self._sandbox.secrets | message.values
            case protocol.Describe():
                self._describing = self._loop.create_task(self._describe())

    async def _describe(self) -> None:
        try:
            await self._starting
            description = msgspec.json.encode(await self._connector.describe())
            self._send(Described(self._sandbox.scrubber.json(description)))
        except BaseException as error:
            self._send(self._explainer.broken(error))

    def _define(self, operation: Operation) -> None:
        tool, sandbox = operation.tool, self._sandbox
        try:
            file, _, name = (operation.shaping.summary_function or "").rpartition(":")
            summarise = sandbox.modules.function(file, name) if name else None
            shaper = Shaper(operation.shaping, tool.max_chars, sandbox.scrubber, summarise)
            self._tools[tool.name] = self._connector.prepare(operation), shaper
        except BaseException as error:
            # Only this tool fails: others may share the sandbox.
            problem = f"{tool.name} cannot run: {self._explainer.for_author(error)}"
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
            self._send(Late(job.id))
        else:
            self._begun.add(job.id)
            try:
                self._send(Done(job.id, await self._attempt(job)))
            except Outgrown:
                self._send(Late(job.id, outgrown=True))
            except BaseException as error:  # such as no memory left to explain or send the outcome
                self._explainer.print_traceback(error)
                problem = f"The tool ran, but its outcome could not be reported ({type(error).__name__})."
                self._send(Done(job.id, failure("ToolError", problem, "unknown")))
            self._begun.remove(job.id)
        del self._tasks[job.id]
        self._cancelled.discard(job.id)

    async def _attempt(self, job: Job) -> Outcome:
        tool = self._tools.get(job.tool) or failure("InternalError", f"{job.tool} was not defined.", "no")
        if isinstance(tool, Outcome):
            return tool
        try:
            return await self._connector.run(job, *tool)
        except Outgrown:
            raise
        except Failed as failed:
            return self._explainer.masked(failed.outcome)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and job.id in self._cancelled:
                return failure("Cancelled", "The call was cancelled while it ran.", "unknown")
            return self._explainer.outcome(error)
