"""Tools that policy leaves out of everyone's reach, and schedules that it would stop."""

from collections.abc import Iterator

from reach_workers.admission import Admission
from reach_workers.admission.policy import Caller, Policy
from reach_workers.catalog.definitions import Catalog, Tool
from reach_workers.catalog.names import matches
from reach_workers.cli.lint.findings import Entry, Finding
from reach_workers.client.requests import start_call
from reach_workers.registry.folder import Registry

_FIXES = {
    "allowed_roles": "Give a role of its `allowed_roles` to an agent that has its scope, or to a user of one",
    "L3 not in dangerous_tools": "It is L3, so name it in an agent's `dangerous_tools`",
    "bind needs a user": "It binds `user_id`, so give an agent that has its scope an `acts_for`",
}


def uncallable(entries: list[Entry], catalog: Catalog, with_tokens: bool) -> Iterator[Finding]:
    policy = Policy(catalog)
    callers = [_at_best(name, policy, catalog, with_tokens) for name in catalog.agents]
    tools = [entry.tool for entry in entries]
    direct = [
        tool for tool in tools if not tool.hidden and any(_allows(policy, each, tool) for each in callers)
    ]
    reachable = _with_nested(direct, tools)
    for entry in entries:
        if entry.tool.name not in reachable:
            yield entry.finding(
                "uncallable", "scope", "may be called by nobody", _fix(entry.tool, policy, callers)
            )


def _at_best(agent_id: str, policy: Policy, catalog: Catalog, with_tokens: bool) -> Caller:
    """The agent, with every role that any of its users could bring."""
    caller, users = policy.caller(agent_id, None, ()), catalog.agents[agent_id].acts_for
    roles = {role for name, each in catalog.people.items() if matches(users, name) for role in each.roles}
    if users and with_tokens:
        roles |= {role for tool in catalog.tools.values() for role in tool.allowed_roles}
    return caller._replace(has_user=bool(users), roles=(*caller.roles, *roles))


def _allows(policy: Policy, caller: Caller, tool: Tool) -> bool:
    return matches(caller.agent_scopes, tool.scope) and not policy.denial(caller, tool, ())


def _with_nested(direct: list[Tool], tools: list[Tool]) -> set[str]:
    reachable, level = {tool.name for tool in direct}, direct
    while globs := tuple({glob for tool in level for glob in tool.calls}):
        level = [tool for tool in tools if tool.name not in reachable and matches(globs, tool.name)]
        reachable.update(tool.name for tool in level)
    return reachable


def _fix(tool: Tool, policy: Policy, callers: list[Caller]) -> str:
    if tool.hidden:
        return "It is hidden, so name it in the `calls` of a tool that may be called"
    denials = (policy.denial(each, tool, ()) for each in callers if matches(each.agent_scopes, tool.scope))
    usual = f"Add {tool.scope!r} to the `scopes` of an agent or of its role"
    return next((_FIXES[each.rule] for each in denials if each and each.rule in _FIXES), usual)


def parked_schedules(registry: Registry, catalog: Catalog) -> Iterator[Finding]:
    admission = Admission(catalog)
    for name, schedule in catalog.schedules.items():
        admission.admit(call := start_call(schedule))
        if not call.approval:
            continue
        problem = f"would wait for a person to approve {call.tool_name} each time it is due"
        fix = f"Cover the call in the `auto_approve` of {schedule.agent}"
        if call.approval == "admin":
            fix = "An L3 tool is never approved automatically, so schedule one of a lower level"
        place = registry.place("schedules", name)
        yield Finding(
            "schedule-needs-approval", place.rpartition(":")[0], place, f"the schedule {name}", problem, fix
        )
