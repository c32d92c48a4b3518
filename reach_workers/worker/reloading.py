"""Following the registry's files, and the outside systems that describe their own tools."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from reach_workers.errors import NamesTaken, ReachError
from reach_workers.logs import log, log_bug, warn
from reach_workers.worker.discovery import Discovery, LoadedRegistry, RemoteListing
from reach_workers.worker.file_watch import Stamp

_POLL_SECONDS = 0.3
_RECLAIM_SECONDS = 2
# Asking takes a process or two, so it grows rarer while the answer stays the same: (least, most) seconds.
_RETRY_MISSING = (5, 30)
_REFRESH = (60, 600)


class _Watch:
    """When to ask one outside system for its tools. It is asked in the background, as it may be slow."""

    def __init__(self, discovery: Discovery, loaded: LoadedRegistry, name: str) -> None:
        self._discovery, self._name = discovery, name
        self._part = loaded.registry.parts[name]
        self.spec = self._part.probe
        self._program = discovery.program_stamp(self._part)
        self._asking: asyncio.Task[RemoteListing] | None = None
        self._wait = self._due = 0.0
        if name not in loaded.missing:
            self.plan(failed=False, same=False)

    def poll(self, loaded: LoadedRegistry) -> RemoteListing | None:
        self._part = loaded.registry.parts[self._name]
        if self._asking and self._asking.done():
            asked, self._asking = self._asking, None
            return (
                RemoteListing(self.spec, failure=repr(asked.exception()))
                if asked.exception()
                else asked.result()
            )
        if not self._asking:
            before, self._program = self._program, self._discovery.program_stamp(self._part)
            if before != self._program or time.monotonic() >= self._due:
                self._asking = asyncio.create_task(self._discovery.ask(loaded.registry, self._name))
        return None

    def plan(self, *, failed: bool, same: bool) -> None:
        least, most = _RETRY_MISSING if failed else _REFRESH
        self._wait = max(least, min(2 * self._wait, most)) if same else least
        if fixed := self._part.refresh_seconds:
            self._wait = min(fixed, self._wait) if failed else fixed
        self._due = time.monotonic() + self._wait

    def hurry(self) -> None:
        self._due = 0

    def stop(self) -> None:
        if self._asking:
            self._asking.cancel()


class Reloader:
    """Polls, since that also sees mounted volumes and folders that are swapped whole."""

    def __init__(
        self,
        discovery: Discovery,
        loaded: LoadedRegistry,
        apply: Callable[[LoadedRegistry, list[str]], Awaitable[None]],
        claim: Callable[[LoadedRegistry], Awaitable[None]],
    ) -> None:
        """`apply` gets the registry to serve, and what is wrong with the files. `claim` may refuse it."""
        self._claim = claim
        self._unclaimed: LoadedRegistry | None = None  # refused for names that another team has
        self._claim_at = 0.0
        self._discovery = discovery
        self._loaded = loaded
        self._apply = apply
        self._tried = loaded.stamp
        self._problems: list[str] = []
        self._watches: dict[str, _Watch] = {}

    async def run(self) -> None:
        self._watch()
        try:
            await self._poll()
        finally:
            for watch in self._watches.values():
                watch.stop()

    async def _poll(self) -> None:
        before: Stamp = self._tried
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            stamp = await asyncio.to_thread(self._discovery.stamp)
            # A file that is being saved is empty for a moment, and an empty file is a valid one.
            if stamp == before and (stamp != self._tried or await self._names_came_free()):
                await self._reload(stamp)
            for name, watch in self._watches.items():
                if answer := watch.poll(self._loaded):
                    await self._take(name, answer)
            before = stamp

    async def _names_came_free(self) -> bool:
        if not self._unclaimed or time.monotonic() < self._claim_at:
            return False
        self._claim_at = time.monotonic() + _RECLAIM_SECONDS
        try:
            await self._claim(self._unclaimed)
        except NamesTaken:
            return False
        return True

    async def _reload(self, stamp: Stamp) -> None:
        self._unclaimed = None
        try:
            loaded, problems = await self._discovery.load(self._loaded), []
            await self._claim(loaded)
        except Exception as error:  # noqa: BLE001 - reported as the registry's problem
            # Whatever is in the files, the calls that are running must not die of it.
            if not isinstance(error, ReachError):
                log_bug("Reloading the registry failed")
            if isinstance(error, NamesTaken):
                self._unclaimed = loaded
            loaded, problems = self._loaded, str(error).splitlines() or [type(error).__name__]
        if await asyncio.to_thread(self._discovery.stamp) != stamp:
            return
        self._tried, self._loaded, self._problems = stamp, loaded, problems
        self._watch()
        await self._apply(loaded, problems)
        if problems:
            warn("registry_refused", "Keeping the last good registry. " + "\n".join(problems))
        else:
            log("registry_reloaded", f"Reloaded the registry: {len(loaded.bindings)} tools")

    def _watch(self) -> None:
        loaded, earlier, self._watches = self._loaded, self._watches, {}
        for name, part in loaded.registry.parts.items():
            if part.remote and self._discovery.wants(part):
                kept = name in earlier and earlier[name].spec == part.probe
                self._watches[name] = earlier.pop(name) if kept else _Watch(self._discovery, loaded, name)
                if name in loaded.missing:  # the edit may have been its cure, such as a secret in .env
                    self._watches[name].hurry()
        for watch in earlier.values():
            watch.stop()

    async def _take(self, name: str, answer: RemoteListing) -> None:
        before = self._loaded
        try:
            loaded = await self._discovery.with_answer(before, name, answer)
            await self._claim(loaded)
        except NamesTaken as error:
            loaded = await self._discovery.with_answer(before, name, RemoteListing(None, failure=str(error)))
        except Exception as error:  # noqa: BLE001 - reported as that source's failure
            log_bug(f"Reading the tools of {name} failed")
            loaded = await self._discovery.with_answer(before, name, RemoteListing(None, failure=repr(error)))
        same = (loaded.parts, loaded.missing) == (before.parts, before.missing)
        self._watches[name].plan(failed=name in loaded.missing, same=same)
        if same:
            return
        self._loaded = loaded
        await self._apply(loaded, self._problems)
        if name in loaded.missing:
            warn("upstream_missing", loaded.missing[name], source=name)
        else:
            log("upstream_loaded", f"{name} has {len(loaded.parts[name])} tools", source=name)
