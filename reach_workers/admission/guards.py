"""Which guards a call must pass. A guard is a hidden tool; `worker/guards.py` calls it."""

from typing import NamedTuple

from reach_workers.calls import Call
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, AgentPolicy, Catalog, Tool, Upstream

# What a guard can be told. It gets those of them that its schema names.
GUARD_ARGUMENTS = ("tool", "arguments", "result", "text")


class Guards(NamedTuple):
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def named_guards(catalog: Catalog) -> set[str]:
    owners: list[AgentPolicy | Upstream | Tool] = [*catalog.agents.values(), *catalog.upstreams.values()]
    owners += catalog.tools.values()
    return {name for each in owners for name in (*each.before, *each.after)}


def owners_of(catalog: Catalog, tool: Tool, call: Call) -> tuple[list[AgentPolicy], list[Upstream | Tool]]:
    """Where the guards of a call of this tool may be named, outermost first."""
    # A request to an agent's own model is not a call that the agent makes.
    names = (name for name in (*call.chain, call.agent_id or "") if name != tool.agent)
    agents = filter(None, map(catalog.agents.get, names))
    upstream = catalog.upstreams.get(tool.upstream or "")
    return list(agents), [tool] if upstream is None else [upstream, tool]


def guards_of(catalog: Catalog, tool: Tool, call: Call) -> Guards:
    """In the order in which they run."""
    if tool.name.startswith(BUILT_IN_PREFIX):
        return Guards()  # they only read the catalog, or results that have passed their guards
    agents, own = owners_of(catalog, tool, call)
    # A guard may well belong to the upstream that it guards.
    own = [each for each in own if not (call.guard and tool.name in (*each.before, *each.after))]
    # An agent's guards would call themselves without end, and are not shown another team's inner workings.
    agents = [
        each for each in agents if not (call.under_guard or (call.via and each.team != call.caller_team))
    ]
    owners: list[AgentPolicy | Upstream | Tool] = [*agents, *own]
    before = (name for each in owners for name in each.before)
    # A tool needs the true results of its nested calls. Its own result is what reaches the agent.
    after = (name for each in reversed(own if call.via else owners) for name in each.after)
    return Guards(tuple(dict.fromkeys(before)), tuple(dict.fromkeys(after)))


def why_no_guard(tool: Tool) -> str | None:
    """What keeps a tool from being a guard, in words that follow its name."""
    if not (tool.hidden and tool.level == "L1" and tool.idempotent):
        return "must be hidden, L1 and idempotent to be a guard"
    if unknown := sorted(set(schemas.required(tool.input_schema, always=True)) - set(GUARD_ARGUMENTS)):
        return f"needs the argument {unknown[0]!r}, and a guard gets only {', '.join(GUARD_ARGUMENTS)}"
    named = schemas.properties(tool.input_schema)
    if named and named.keys().isdisjoint(GUARD_ARGUMENTS):  # it would let everything pass, unseen
        return f"would see nothing of a call, since a guard gets only {', '.join(GUARD_ARGUMENTS)}"
    return None


def narrow_arguments(call: Call, guard: Tool | None) -> None:
    """Leaves out what the guard does not ask for. The rest is not for the audit: it may be personal data."""
    wanted = schemas.properties(guard.input_schema) if guard else {}
    call.arguments = {name: value for name, value in call.arguments.items() if name in wanted}
    call.sensitive = GUARD_ARGUMENTS[1:]
