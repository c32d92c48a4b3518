"""Cancelling calls whose clients have given up.

Before 2026-07-28 a client cancels with a request of its own, which may reach any gateway process. That one
tells all the others, and whichever holds the request cancels its call.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from reach_workers.ledger.gateway_state import CancellationChannel


class Cancellations:
    def __init__(self, redis_url: str) -> None:
        self.listeners: dict[str, Callable[[], None]] = {}  # by `Exchange.address`
        self._channel = CancellationChannel(redis_url)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, cancelling: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(cancelling)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def announce(self, address: str) -> None:
        await self._channel.announce(address)

    async def run(self) -> None:
        await self._channel.listen(self._heard)

    def _heard(self, address: str) -> None:
        if listener := self.listeners.get(address):
            listener()
