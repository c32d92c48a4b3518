"""Plain `def` tools run on the thread that imported them, as SQLite connections and `signal` require."""

import asyncio
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

Ending = asyncio.Future[tuple[Any, BaseException | None]]


class MainThread:
    def __init__(self) -> None:
        self._work: SimpleQueue[tuple[Callable[[], Any], Ending]] = SimpleQueue()

    def serve(self) -> None:
        while True:
            self._do(*self._work.get())

    async def run(self, function: Callable[[], Any], on_cancel: Callable[[], None]) -> Any:
        """Returns only once the function has, even when cancelled: a thread cannot be stopped."""
        ending: Ending = asyncio.get_running_loop().create_future()
        self._work.put((function, ending))
        while not ending.done():
            try:
                await asyncio.shield(ending)
            except asyncio.CancelledError:
                on_cancel()
        value, error = ending.result()
        if error is not None:
            # Python turns a StopIteration that leaves a coroutine into a RuntimeError that hides it.
            raise RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
        return value

    @staticmethod
    def _do(function: Callable[[], Any], ending: Ending) -> None:
        result: tuple[Any, BaseException | None]
        try:
            result = function(), None
        except BaseException as error:
            result = None, error
        ending.get_loop().call_soon_threadsafe(ending.set_result, result)
