"""Finds the guards that could never run, so that `reach check` says so before every call is refused."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from reach_workers.admission.guards import why_no_guard
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import AgentPolicy, Tool, Upstream
from reach_workers.registry.documents import Place, advice, near_miss

if TYPE_CHECKING:
    from reach_workers.registry.loading import Registry


def guard_problems(registry: "Registry", tools: Mapping[str, Tool], complete: bool) -> Iterator[str]:
    """Unless `complete`, an unknown guard may belong to a part that is not loaded."""
    for owner, place in _owners(registry, tools):
        for name in (*owner.before, *owner.after):
            if guard := tools.get(name):
                if problem := why_no_guard(guard):
                    yield f"{place}: {name} {problem}"
                elif name in owner.before and "result" in schemas.required(guard.input_schema, always=True):
                    yield f"{place}: {name} needs the argument 'result', which only an `after` guard gets"
            # A team may use a guard that another registry shares, and that it cannot see from here.
            elif complete and (not registry.team or near_miss(name, tools)):
                yield f"{place}: unknown guard {name!r}; {advice(name, tools)}"


def _owners(
    registry: "Registry", tools: Mapping[str, Tool]
) -> Iterator[tuple[Tool | Upstream | AgentPolicy, Place]]:
    for name, upstream in registry.access.upstreams.items():
        yield upstream, registry.place("upstreams", name)
    for name, agent in registry.access.agents.items():
        yield agent, registry.place("agents", name)
    for part in registry.parts.values():
        yield from ((tools[name], place) for name, place in part.places.items() if name in tools)
