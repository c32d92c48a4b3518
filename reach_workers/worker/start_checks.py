"""A schedule or trigger whose every call would be refused fails the registry, before it is ever due."""

from collections.abc import Mapping

import msgspec

from reach_workers.admission import Admission
from reach_workers.calls import CallError
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import AGENT_PREFIX, Catalog, Source, Start, Trigger
from reach_workers.client.requests import start_call
from reach_workers.errors import RegistryError
from reach_workers.registry.folder import Registry
from reach_workers.registry.nodes import advice
from reach_workers.registry.tools import without_arguments


def check_starts(registry: Registry, sources: list[Source], complete: bool) -> None:
    """Raises `RegistryError`. Unless `complete`, an unknown tool may belong to a part that is not loaded."""
    sections: dict[str, Mapping[str, Start]] = {
        "schedules": registry.access.schedules,
        "triggers": registry.access.triggers,
    }
    problems = [
        f"{registry.place(section, name)}: {name}: {problem}"
        for section, starts in sections.items()
        for name, start in starts.items()
        if (problem := _problem(start, Catalog(sources), complete))
    ]
    if problems:
        raise RegistryError(problems)


def _problem(start: Start, catalog: Catalog, complete: bool) -> str | None:
    if start.agent not in catalog.agents:
        return f"unknown agent {start.agent!r}; {advice(start.agent, catalog.agents)}"
    if (tool := catalog.tools.get(start.tool)) is None:
        if start.tool == AGENT_PREFIX + start.agent:
            return f"the agent {start.agent!r} has no `model` to prompt"
        return f"unknown tool {start.tool!r}; {advice(start.tool, catalog.tools)}" if complete else None
    if isinstance(start, Trigger) and start.from_event:
        known = schemas.properties(tool.input_schema)
        for name in start.from_event.keys() - known.keys():
            if schemas.is_closed(tool.input_schema) or name in tool.bind:
                return f"`from_event` names {name!r}, which is no argument; {advice(name, known)}"
        # What the event will bring cannot be checked yet.
        rest = without_arguments(tool.input_schema, start.from_event)
        catalog.tools[tool.name] = msgspec.structs.replace(tool, input_schema=rest)
    decision = Admission(catalog).admit(start_call(start))
    return f"its call would be refused. {decision.message}" if isinstance(decision, CallError) else None
