"""The tools of a `files` upstream. Its folder is the one path that its sandbox is granted."""

import asyncio
import errno
from functools import partial
from typing import NamedTuple

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.files.actions import FileActions
from reach_workers.connectors.files.folder import Folder
from reach_workers.errors import ToolError
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Failed, Runtime
from reach_workers.sandbox.grants import private_paths
from reach_workers.sandbox.protocol import Job

_SEARCHING_SHARE = 0.8  # of the timeout, so that what was found by then is still returned
_REASONS = {
    errno.ENOENT: "does not exist. List its folder to see what does.",
    errno.ENOTDIR: "is not a folder, or has a file where a folder should be.",
    errno.EACCES: (
        "is not open to this tool: either its permissions forbid it, or it is directly in a folder that "
        "holds Reach's secrets or state, where nothing can be added or replaced. Use a sub-folder."
    ),
}


class FilesPlan(NamedTuple):
    action: str  # a method of `FileActions`
    seconds: float


class Files(Runtime[FilesPlan]):
    async def start(self) -> None:
        [top] = *self.sandbox.spec.read, *self.sandbox.spec.write
        self._folder = Folder(top, private_paths(self.sandbox.setup))

    def prepare(self, operation: Operation) -> FilesPlan:
        return FilesPlan(operation.config["action"], operation.tool.timeout_seconds * _SEARCHING_SHARE)

    async def run(self, job: Job, plan: FilesPlan, shaper: Shaper) -> Outcome:
        arguments, actions = msgspec.json.decode(job.arguments), FileActions(self._folder, plan.seconds)
        act = partial(getattr(actions, plan.action), **arguments)
        work = asyncio.get_running_loop().run_in_executor(None, act)
        try:
            return await shaper.shape(await asyncio.shield(work), job.call_id)
        except asyncio.CancelledError:
            actions.deadline = 0
            await asyncio.gather(work, return_exceptions=True)
            raise
        except ToolError as error:
            raise Failed(failure("ToolError", str(error), "no")) from None
        except OSError as error:
            reason = _REASONS.get(error.errno or 0, f"cannot be used: {error.strerror}.")
            raise Failed(failure("ToolError", f"{arguments.get('path', '.')!r} {reason}", "no")) from None


CONNECTOR = Files
