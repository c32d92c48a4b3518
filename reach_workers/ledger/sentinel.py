"""Asking the Sentinels which Redis is the primary, and noticing when that changes."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

from redis import RedisError
from redis.asyncio import Redis

Place = tuple[str, int]

_POLL_SECONDS = 0.25
_STRAGGLER_SECONDS = 0.5  # once one Sentinel has answered


class Sentinels(NamedTuple):
    places: tuple[Place, ...]
    master_name: str
    options: tuple[tuple[str, Any], ...]  # redis-py's

    async def primary(self) -> Place:
        """Raises `RedisError` if no Sentinel answers, or while a replica is being promoted."""
        async with aclosing(_Clients(self)) as clients:
            return await clients.primary()

    def watch(self, place: Place, on_moved: Callable[[], None]) -> Callable[[], None]:
        """Calls `on_moved` once the primary is elsewhere. Returns the function that ends the watch.

        After a planned switch the old primary goes on taking writes for ten seconds, and then discards them.
        """
        key = self, asyncio.get_running_loop()
        watch = _watches[key] = _watches.get(key) or _Watch(self)
        watch.connections[on_moved] = place

        def stop() -> None:
            if watch.connections.pop(on_moved, None) and not watch.connections:
                _watches.pop(key).task.cancel()

        return stop


class _Watch:
    """One poll for all the connections of an event loop."""

    def __init__(self, sentinels: Sentinels) -> None:
        self.connections: dict[Callable[[], None], Place] = {}
        self.task = asyncio.create_task(self._poll(sentinels))

    async def _poll(self, sentinels: Sentinels) -> None:
        async with aclosing(_Clients(sentinels)) as clients:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                with suppress(RedisError):
                    primary = await clients.primary()
                    for on_moved, place in list(self.connections.items()):
                        if place != primary:
                            on_moved()


_watches: dict[tuple[Sentinels, asyncio.AbstractEventLoop], _Watch] = {}


class _Opinion(NamedTuple):
    """One Sentinel's. The greatest is the latest."""

    epoch: int
    leads_failover: bool
    primary: Place | None  # None until the replica that it is promoting has taken over


class _Clients:
    def __init__(self, sentinels: Sentinels) -> None:
        self._name = sentinels.master_name
        options: dict[str, Any] = dict(
            sentinels.options, retry=None, protocol=2, decode_responses=True, driver_info=None
        )
        self._clients: list[Any] = [Redis(host=host, port=port, **options) for host, port in sentinels.places]

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()

    async def primary(self) -> Place:
        """All are asked, since only the one that leads a failover knows of it from its start."""
        answers = await self._answers()
        if not (opinions := [each for each in answers if isinstance(each, _Opinion)]):
            raise RedisError(f"no Sentinel names the master {self._name}: {answers[0]}")
        if not (primary := max(opinions, key=lambda each: each[:2]).primary):
            raise RedisError("a failover is under way")
        return primary

    async def _answers(self) -> list[_Opinion | RedisError]:
        asked = [asyncio.create_task(self._ask(each)) for each in self._clients]
        try:
            for answer in asyncio.as_completed(asked):
                if isinstance(await answer, _Opinion):
                    break
            answered, _ = await asyncio.wait(asked, timeout=_STRAGGLER_SECONDS)
            return [each.result() for each in answered]
        finally:
            for each in asked:
                each.cancel()

    async def _ask(self, client: Any) -> _Opinion | RedisError:
        try:
            flat = await client.execute_command("SENTINEL", "MASTER", self._name)
            host, port = await client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._name)
        except RedisError as error:
            return error
        master = dict(zip(flat[::2], flat[1::2], strict=True))
        leads = "failover_in_progress" in master["flags"]
        promoting = leads and (host, port) == (master["ip"], master["port"])
        return _Opinion(int(master["config-epoch"]), leads, None if promoting else (host, int(port)))
