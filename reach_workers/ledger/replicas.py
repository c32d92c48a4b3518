"""Waiting until Redis's replicas have a change, so that a failover cannot take it back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from reach_workers.errors import Unavailable

HAD_REPLICA = "reach:had-replica"
_SILENT_SECONDS = 3  # a replica reports every second; after this long it no longer counts
_BEHIND_SECONDS = 4  # longer than that, and shorter than a worker's lease
_RECOUNT_SECONDS = 1
_WAIT_MS = 50  # WAIT holds up the connection's other commands

Send = Callable[[tuple[Any, ...]], Awaitable[Any]]


class Replication(NamedTuple):
    is_primary: bool
    offset: int  # of the primary's last write
    replicas: list[int]  # the offset that each replica has confirmed, for those that are in touch


def read_replication(info: bytes) -> Replication:
    """From the reply to INFO replication."""
    fields = dict(line.split(":", 1) for line in info.decode().splitlines() if ":" in line)
    lines = (text for name, text in fields.items() if name.removeprefix("slave").isdigit())
    replicas = [dict(pair.partition("=")[::2] for pair in text.split(",")) for text in lines]
    online = [each for each in replicas if each.get("state") == "online" and "offset" in each]
    return Replication(
        fields.get("role") != "slave",
        int(fields.get("master_repl_offset", 0)),
        [int(each["offset"]) for each in online if int(each.get("lag", 0)) < _SILENT_SECONDS],
    )


class Replicas:
    """Those of one connection's Redis. It waits for all, since any of them may be promoted."""

    def __init__(self, send: Send, require_primary: Callable[[], Awaitable[None]]) -> None:
        self.count: int | None = None
        self._send = send
        self._require_primary = require_primary
        self._recount_at = 0.0
        self._waiters: list[asyncio.Future[None]] = []
        self._task: asyncio.Task[None] | None = None

    @property
    def are_absent(self) -> bool:
        return self.count == 0 and time.monotonic() < self._recount_at

    def caught_up(self) -> "asyncio.Future[None]":
        """Done when they have all that Redis has done so far. One wait serves all who ask meanwhile."""
        self._waiters.append(future := asyncio.get_running_loop().create_future())
        self._task = self._task or asyncio.create_task(self._serve_waiters())
        return future

    async def _serve_waiters(self) -> None:
        while self._waiters:
            waiters, self._waiters, failure = self._waiters, [], None
            try:
                await self._catch_up()
            except Exception as error:  # noqa: BLE001 - handed to the waiters
                failure = error
            for waiter in (each for each in waiters if not each.done()):
                waiter.set_exception(failure) if failure else waiter.set_result(None)
        self._task = None

    async def _catch_up(self) -> None:
        began = time.monotonic()
        if began < self._recount_at and await self._confirmed_soon():
            return
        state = await self._recount()
        target = state.offset
        while any(offset < target for offset in state.replicas) and not await self._confirmed_soon():
            if time.monotonic() - began > _BEHIND_SECONDS:
                raise Unavailable(f"A replica of Redis is more than {_BEHIND_SECONDS} seconds behind.")
            state = await self._recount()

    async def _confirmed_soon(self) -> bool:
        # WAIT proves only what came before this connection's last write, and the command may have written
        # nothing, as a repeated one does. A PUBLISH is replicated too, and needs no memory.
        mark = self._send(("PUBLISH", "reach:replicated", ""))
        try:
            wait = self._send(("WAIT", self.count, _WAIT_MS))
        except (
            Unavailable
        ):  # writing the mark ended the connection, and asyncio logs a failure that nobody reads
            await mark
            raise
        _, confirmed = await asyncio.gather(mark, wait)
        return bool(confirmed >= self.count)

    async def _recount(self) -> Replication:
        state = read_replication(await self._send(("INFO", "replication")))
        count = len(state.replicas)
        if not state.is_primary:
            raise Unavailable("This Redis is a replica.")
        # A replica that has just been promoted is gone in the same way as one that has died.
        # So is one that came and was promoted while this connection was idle.
        was_idle = time.monotonic() > self._recount_at + _RECOUNT_SECONDS
        if self.count is None or count < self.count or (was_idle and not count):
            await self._require_primary()
        if count and not self.count:
            with suppress(Unavailable):  # Redis may be full
                await self._send(("SET", HAD_REPLICA, 1))
        self.count, self._recount_at = count, time.monotonic() + _RECOUNT_SECONDS
        return state
