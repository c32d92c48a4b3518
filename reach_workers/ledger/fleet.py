"""Whose Redis this is. A process of another fleet is refused before it changes anything.

The first process leaves its fleet's name, and a fingerprint of its secret key, in `reach:fleet`. Workers need
no secret key, so where the key cannot vouch for one, its tools are compared with the catalog's.
"""

import asyncio
import hmac
from collections.abc import Callable, Collection, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Source
from reach_workers.errors import ConfigError
from reach_workers.ledger.connection import RedisAddress
from reach_workers.ledger.operations import Ledger
from reach_workers.settings import Settings

ADOPT_SECONDS = 600
_IN_EVERY_FLEET = (BUILT_IN_PREFIX, "memory.")


@dataclass(frozen=True)
class FleetIdentity:
    """What a process knows of its fleet. Its methods raise `ConfigError` for another's Redis."""

    url: str
    name: str
    key: str | None  # the fingerprint
    owns_redis: bool  # it is the one that `reach up` runs in this project's folder
    old_keys: tuple[str, ...] = ()  # the fingerprints of those that its key replaces

    @classmethod
    def of(cls, settings: Settings, secret_key: str | None) -> Self:
        key, old_keys = secret_key and _fingerprint(secret_key), map(_fingerprint, settings.old_secret_keys)
        name, owns_redis = settings.get("FLEET") or "", not settings.get("REDIS_URL")
        return cls(settings.redis_url, name, key, owns_redis, tuple(old_keys))

    async def check(self) -> None:
        """Compares the name and the key, and changes nothing."""
        async with aclosing(_Visit(self)) as visit:
            await visit.compare("read")

    async def claim_for_database(self, has_stored: Callable[[str], bool]) -> None:
        """For a keeper or gateway. `has_stored` says whether its database has events of a stream's epoch."""
        async with aclosing(_Visit(self)) as visit:
            key, _, stored_epoch = await visit.compare("read")
            # The first release left no key here, but its keeper has noted the stream in its own database.
            if not key and stored_epoch and not await asyncio.to_thread(has_stored, stored_epoch):
                visit.refuse("its audit events have been stored in a database other than REACH_DATABASE_URL")
            await visit.compare("claim")

    async def claim_for_registry(self, sources: dict[str, Source], missing: Collection[str]) -> None:
        """For a worker. `missing` names the sources that it has, but has not loaded."""
        async with aclosing(_Visit(self)) as visit:
            key, adopted, _ = await visit.compare("read")
            if not (adopted or (key and self.key)):
                await visit.compare_tools(sources, missing)
            await visit.compare("claim")

    async def adopt(self) -> None:
        """Takes the Redis over, and lets workers with any registry join for a while."""
        async with aclosing(_Visit(self)) as visit:
            await visit.compare("adopt")


class _Visit:
    def __init__(self, identity: FleetIdentity) -> None:
        self._me = identity
        self._ledger = Ledger(identity.url)

    async def aclose(self) -> None:
        await self._ledger.close()

    async def compare(self, action: str) -> tuple[str, bool, str]:
        """Redis's key, whether it was adopted lately, and the epoch of events that were stored."""
        me = self._me
        action = "replace" if me.owns_redis and action == "claim" else action
        *texts, adopted = await self._ledger.operate(
            "fleet", action=action, name=me.name, key=me.key, old_keys=me.old_keys, seconds=ADOPT_SECONDS
        )
        name, key, stored_epoch = (each.decode() for each in texts)
        if name != me.name:
            self.refuse(f"that has {_named(name)}, and this process has {_named(me.name)}")
        if key and me.key and key != me.key:
            self.refuse("that has another REACH_SECRET_KEY than this process")
        return key, bool(adopted), stored_epoch

    async def compare_tools(self, sources: dict[str, Source], missing: Collection[str]) -> None:
        """Only with those of the worker's own team, so a new team is let in."""
        teams = {source.team for source in sources.values()}
        published = {
            name: each for name, each in (await self._ledger.sources()).items() if each.team in teams
        }
        ours = _tools([*sources.values(), *(published[name] for name in missing if name in published)])
        theirs = _tools(published.values())
        if 2 * len(ours & theirs) < min(len(ours), len(theirs)) or (theirs and not ours and not missing):
            some = ", ".join(sorted(theirs - ours)[:3])
            self.refuse(f"that has other tools than this worker's registry, such as {some}")

    def refuse(self, cause: str) -> None:
        if not self._me.owns_redis:
            raise ConfigError(
                f"Redis at {RedisAddress(self._me.url).name} belongs to another fleet: {cause}. "
                "Give each fleet its own Redis, or its own database number in REACH_REDIS_URL. "
                "If this is the same fleet, and you changed it on purpose, run `reach adopt`."
            )


def _fingerprint(secret_key: str) -> str:
    return hmac.digest(secret_key.encode(), b"reach fleet", "sha256").hex()[:16]


def _named(name: str) -> str:
    return f"REACH_FLEET={name}" if name else "no REACH_FLEET"


def _tools(sources: Iterable[Source]) -> set[str]:
    names = (tool.name for source in sources for tool in source.tools)
    return {name for name in names if not name.startswith(_IN_EVERY_FLEET)}
