"""The runtime of a connector that has `tools` and `call`. It gets the same `ctx` as an async Python tool."""

import asyncio
from typing import Any

import msgspec

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.base import restored_connector
from reach_workers.connectors.python.runtime import AsyncContext, ToolResources
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.confinement import require_confinement
from reach_workers.sandbox.environment import ToolEnvironment
from reach_workers.sandbox.files import JobFiles
from reach_workers.sandbox.jobs import BackgroundWork, background_work
from reach_workers.sandbox.protocol import Job
from reach_workers.sandbox.runtime import Outgrown, Runtime, Sandbox


class InstalledRuntime(Runtime[str]):
    replace_after_cancel = True

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        require_confinement(sandbox.setup)
        self._environment = ToolEnvironment(sandbox.spec.env, sandbox.secrets)
        self._connector = restored_connector(sandbox.spec)

    async def start(self) -> None:
        self._resources = ToolResources(self.sandbox, blocking=False)

    def prepare(self, operation: Operation) -> str:
        return str(operation.config["action"])

    async def run(self, job: Job, plan: str, shaper: Shaper) -> Outcome:
        if not self._environment.follow(self.sandbox.secrets):
            raise Outgrown
        files = JobFiles(self.sandbox, job)
        try:
            return await shaper.shape(await self._call(job, plan, files), job.call_id, files.store_result)
        finally:
            files.remove_copies()

    async def _call(self, job: Job, action: str, files: JobFiles) -> Any:
        arguments, context = msgspec.json.decode(job.arguments), AsyncContext(self._resources, job, files)
        background_work.set(started := BackgroundWork())
        try:
            return await self._connector.call(action, arguments, context)
        finally:
            if (task := asyncio.current_task()) and task.cancelling():
                await started.end()


RUNTIME = InstalledRuntime
