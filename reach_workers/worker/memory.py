"""The `memory.*` tools. Whose memory it is comes from the call's record, never from its arguments."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgspec

from reach_workers.calls import Call, Outcome, failure
from reach_workers.catalog.definitions import Catalog
from reach_workers.catalog.memory import FORGET, REMEMBER, SEARCH
from reach_workers.catalog.teams import qualified
from reach_workers.errors import ConfigError, ToolError, Unavailable
from reach_workers.ledger import Ledger
from reach_workers.ledger.operations import ALL, WorkingMemory
from reach_workers.logs import warn
from reach_workers.memory import spaces
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.memory.long_term import Memory, MemoryMatch

_THREADS = 4


class MemoryTools:
    """The store and its libraries are loaded by the first call, off the event loop."""

    def __init__(self, settings: Settings, ledger: Ledger, catalog: Callable[[], Catalog]) -> None:
        self._settings = settings
        self._ledger = ledger
        self._catalog = catalog
        self._memory: Memory | None = None
        self._opening = threading.Lock()
        # Its own, so that a slow database cannot hold up the worker's other threads.
        self._threads = ThreadPoolExecutor(_THREADS, "memory")
        self.handlers: dict[str, Callable[[Call], Awaitable[Outcome]]] = {
            REMEMBER.name: self._remember,
            SEARCH.name: self._search,
            FORGET.name: self._forget,
        }

    async def _remember(self, call: Call) -> Outcome:
        text, collection = call.arguments["text"], call.arguments.get("share_with")
        if call.arguments.get("working"):
            if collection:
                return failure("ValidationError", "A working note cannot be shared.", "no")
            note_id, merged = await WorkingMemory(self._ledger, call).add(text)
        elif collection and collection not in (allowed := self._collections(call, "shares_memory")):
            choices = f"It may share with: {', '.join(allowed)}." if allowed else "Leave `share_with` out."
            message = f"Agent {call.agent_id!r} may not share there: see its `shares_memory`. {choices}"
            return failure("Forbidden", message, "no")
        else:
            note_id, merged = await self._use(lambda memory: _remember(memory, call))
        return _answer({"id": note_id, "merged": merged})

    async def _search(self, call: Call) -> Outcome:
        collections = self._collections(call, "reads_memory")
        found = await self._use(lambda memory: _search(memory, call, collections))
        working = await WorkingMemory(self._ledger, call).notes()
        return _answer({"results": found} | ({"working": working} if working else {}))

    async def _forget(self, call: Call) -> Outcome:
        if call.arguments["id"].startswith(ALL):
            count = await WorkingMemory(self._ledger, call).forget(call.arguments["id"])
        else:
            collections = self._collections(call, "shares_memory")
            count = await self._use(lambda memory: _forget(memory, call, collections))
        if not count and call.arguments["id"] != ALL:
            raise ToolError(
                "You have no note with this id. Passages of documents are an operator's to remove."
            )
        return _answer({"forgotten": count})

    def _collections(self, call: Call, grant: str) -> list[str]:
        """A hand-off cannot widen a grant, so every agent above must hold it too."""
        catalog = self._catalog()
        if any(catalog.team_of_agent(name) != call.team for name in call.chain):
            return []  # in another team, the same name is another collection
        agents = catalog.agents
        held = [set(getattr(agents.get(name or ""), grant, ())) for name in (call.agent_id, *call.chain)]
        return sorted(set.intersection(*held))

    async def _use(self, work: Callable[["Memory"], Any]) -> Any:
        try:
            return await asyncio.wrap_future(self._threads.submit(lambda: work(self._opened())))
        except ConfigError as error:
            raise ToolError(f"Memory is not set up on the worker. {error}") from None
        except Unavailable as error:  # its text names hosts and files
            warn("memory_away", str(error))
            raise Unavailable("Memory's database cannot be used at the moment.") from None

    def _opened(self) -> "Memory":
        from reach_workers.memory.long_term import Memory

        with self._opening:
            self._memory = self._memory or Memory(self._settings)
            return self._memory


def _remember(memory: "Memory", call: Call) -> tuple[str, bool]:
    collection = call.arguments.get("share_with")
    return memory.remember(_spaces(call, [collection] if collection else [])[-1], call.arguments["text"])


def _search(memory: "Memory", call: Call, collections: list[str]) -> list[dict[str, Any]]:
    readable, asked = [spaces.of_agent(call.agent_id or ""), *_spaces(call, collections)], call.arguments
    return list(map(_shown, memory.search(readable, asked["query"], asked["k"], asked["min_relevance"])))


def _forget(memory: "Memory", call: Call, collections: list[str]) -> int:
    return memory.entries.delete_note(_spaces(call, collections), call.arguments["id"])


def _spaces(call: Call, collections: list[str]) -> list[str]:
    """The caller's private space, followed by those of the collections."""
    shared = (spaces.shared(qualified(call.team, name)) for name in collections)
    return [spaces.private(call.agent_id or "", call.user_id), *shared]


def _shown(found: "MemoryMatch") -> dict[str, Any]:
    from reach_workers.store.tables import iso_time

    entry = found.entry
    origin = {
        "source": entry.source,
        "shared": spaces.described(entry.space).get("shared", "").split("/")[-1],
    }
    facts = {"id": entry.id, "text": entry.text, "relevance": round(found.relevance, 2)}
    return facts | {"saved": iso_time(entry.created_at)} | {key: each for key, each in origin.items() if each}


def _answer(data: dict[str, Any]) -> Outcome:
    return Outcome(msgspec.json.encode(data))
