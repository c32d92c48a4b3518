"""Tasks that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class BackgroundTasks(set[asyncio.Task[Any]]):
    """Those that are still running. The event loop holds a task only weakly, so it could vanish halfway."""

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task
