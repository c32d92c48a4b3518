"""The tools that a worker serves, and what runs each of them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable

from reach_workers.admission import Admission
from reach_workers.catalog.definitions import Binding, Catalog
from reach_workers.client.session import Session
from reach_workers.ledger.status import WorkerStatus
from reach_workers.settings import Settings
from reach_workers.worker.attempts import Attempt, Listener
from reach_workers.worker.builtins import Builtins
from reach_workers.worker.discovery import Loaded
from reach_workers.worker.memory import MemoryTools
from reach_workers.worker.sandboxes import Sandboxes
from reach_workers.worker.secrets import Secrets
from reach_workers.worker.temp_folders import remove_abandoned

# The most calls of one tool that one step takes.
BATCH = 256
_MAINTAIN_SECONDS = 0.5


class Toolbox:
    admission: Admission

    def __init__(self, settings: Settings, me: WorkerStatus, session: Session, listener: Listener) -> None:
        self.running: Counter[str] = Counter()
        self.names: list[str] = []
        self._settings = settings
        self._me = me
        self._listener = listener
        self._secrets = Secrets(settings)
        memory = MemoryTools(settings, session.ledger, lambda: self.admission.catalog)
        self._builtins = Builtins(session, listener, memory)
        self._served: dict[str, tuple[Binding, Sandboxes]] = {}
        self._offered_for: dict[str, str] = {}
        self._groups: list[Sandboxes] = []  # those of earlier registries too, while they still run calls

    def serve(self, loaded: Loaded) -> None:
        self.admission = Admission(Catalog(list(loaded.sources.values())))
        self._secrets.sources = loaded.registry.secrets
        before = {group for _, group in self._served.values()}
        by_name: dict[str, list[Sandboxes]] = {}
        for group in before:
            by_name.setdefault(group.spec.name, []).append(group)
        self._served = {
            name: (binding, self._group_for(binding, by_name.setdefault(binding.sandbox.name, [])))
            for name, binding in loaded.bindings.items()
            if self._me.serves(name)
        }
        current = {group for _, group in self._served.values()}
        for group in before - current:
            group.retire()
        self._groups = list(current | {group for group in self._groups if group.in_use})
        self.names = [name for name in self.admission.catalog.tools if self._me.serves(name)]
        self._offered_for = self._gates_to_offer()

    def offers(self, names: Iterable[str]) -> dict[str, str]:
        """Per tool, the gate for which its spare room may be offered; see `ledger/lua/offers.lua`."""
        return {name: gate for name in names if (gate := self._offered_for.get(name))}

    def room(self, name: str, demand: int) -> int:
        """How many more calls of this tool the worker could begin now."""
        if (served := self._served.get(name)) is None:
            return BATCH if name in self._builtins else 0
        return served[1].room(self.allowance(name), demand)

    def allowance(self, name: str) -> int:
        tool = self.admission.catalog.tools.get(name)
        return min(BATCH, max(0, tool.per_worker - self.running[name])) if tool and tool.per_worker else BATCH

    def run(self, attempt: Attempt) -> None:
        name, most = attempt.tool.name, attempt.tool.per_worker
        if most and self.running[name] > most:  # a step and an offer have both filled the same room
            self._listener.declined(attempt)
        elif served := self._served.get(name):
            served[1].run(attempt, served[0].operation)
        elif name in self._builtins:
            self._builtins.run(attempt)
        else:
            self._listener.declined(attempt)

    async def maintain(self) -> None:
        await asyncio.to_thread(remove_abandoned)
        while True:
            await asyncio.sleep(_MAINTAIN_SECONDS)
            for group in self._groups:
                if group.in_use:
                    group.maintain()

    async def close(self) -> None:
        await asyncio.gather(*(group.close() for group in self._groups if group.in_use))

    def _gates_to_offer(self) -> dict[str, str]:
        """Room for one tool is room for its whole upstream, if one sandbox here runs all of that at once."""
        tools = [tool for tool in self.admission.catalog.tools.values() if tool.idempotent]
        homes: dict[str | None, set[Sandboxes | None]] = defaultdict(set)
        for tool in tools:
            served = self._served.get(tool.name)
            homes[tool.upstream].add(served[1] if served and not tool.per_worker else None)
        whole = {name for name, found in homes.items() if name and len(found) == 1 and None not in found}
        return {
            tool.name: f"upstream:{tool.upstream}" if tool.upstream in whole else f"tool:{tool.name}"
            for tool in tools
            if tool.name in self._served
        }

    def _group_for(self, binding: Binding, candidates: list[Sandboxes]) -> Sandboxes:
        for group in candidates:
            if group.spec == binding.sandbox:
                return group
        candidates.append(Sandboxes(binding.sandbox, self._settings, self._secrets, self._listener))
        return candidates[-1]
