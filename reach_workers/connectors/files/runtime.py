"""The tools of a `files` upstream. Its folder is the one path that its sandbox is granted."""

import asyncio
import errno
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.files.finding import listing, search
from reach_workers.connectors.files.folder import Folder
from reach_workers.connectors.files.patience import Patience
from reach_workers.connectors.files.reading import read
from reach_workers.connectors.files.writing import write
from reach_workers.errors import ToolError
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Failed, Runtime
from reach_workers.sandbox.grants import private_paths
from reach_workers.sandbox.protocol import Job

_ACTIONS: dict[str, Callable[..., Any]] = {"list": listing, "read": read, "search": search, "write": write}
_SEARCHING_SHARE = 0.8  # of the timeout, so that what was found by then is still returned
_REASONS = {
    errno.ENOENT: "does not exist. List its folder to see what does.",
    errno.ENOTDIR: "is not a folder, or has a file where a folder should be.",
    errno.EACCES: (
        "is not open to this tool: either its permissions forbid it, or it is directly in a folder that "
        "holds Reach's secrets or state, where nothing can be added or replaced. Use a sub-folder."
    ),
}


class Plan(NamedTuple):
    action: Callable[..., Any]
    seconds: float


class Files(Runtime[Plan]):
    async def start(self) -> None:
        [top] = *self.sandbox.spec.read, *self.sandbox.spec.write
        self._folder = Folder(top, private_paths(self.sandbox.setup))

    def prepare(self, operation: Operation) -> Plan:
        return Plan(_ACTIONS[operation.config["action"]], operation.tool.timeout_seconds * _SEARCHING_SHARE)

    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        arguments, patience = msgspec.json.decode(job.arguments), Patience(plan.seconds)
        # JSON Schema takes 2.0 for an integer.
        given = {key: int(each) if type(each) is float else each for key, each in arguments.items()}
        act = partial(plan.action, self._folder, patience, **given)
        work = asyncio.get_running_loop().run_in_executor(None, act)
        try:
            return await shaper.shape(await asyncio.shield(work), job.call_id)
        except asyncio.CancelledError:
            patience.end()
            await asyncio.gather(work, return_exceptions=True)
            raise
        except ToolError as error:
            raise Failed(failure("ToolError", str(error), "no")) from None
        except OSError as error:
            reason = _REASONS.get(error.errno or 0, f"cannot be used: {error.strerror}.")
            raise Failed(failure("ToolError", f"{arguments.get('path', '.')!r} {reason}", "no")) from None


CONNECTOR = Files
