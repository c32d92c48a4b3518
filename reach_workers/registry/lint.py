"""The warnings of `reach check`: what is valid, and yet probably not what its author wants."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import ceil
from typing import Any, NamedTuple

from reach_workers.admission import Admission
from reach_workers.admission.guards import named_guards
from reach_workers.admission.policy import Caller, Policy
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Catalog, Tool
from reach_workers.catalog.names import matches
from reach_workers.client.requests import start_call
from reach_workers.connectors.base import Connector, usable_connectors
from reach_workers.registry.documents import Place
from reach_workers.registry.fields import usual_spelling
from reach_workers.registry.loading import Registry
from reach_workers.registry.models import ToolFields
from reach_workers.registry.tools import SECRET_VARIABLE
from reach_workers.registry.variables import unset_variables
from reach_workers.search.lexical import spaced, terms

# Each rule's name, and what it says of many tools at once.
RULES = {
    "vague-description": "have vague descriptions",
    "overlapping-descriptions": "are described like another tool",
    "undescribed-parameter": "have undescribed parameters",
    "too-many-parameters": "have too many parameters",
    "no-output-format": "have no `output_format`",
    "invalid-mcp-header": "have an invalid `x-mcp-header`",
    "useless-retry": "have a retry policy that cannot apply",
    "uncallable": "may be called by nobody",
    "unstated-level": "state no `level`",
    "unset-variable": "read variables that they do not get",
    "no-targets": "are approved automatically, and have no `targets`",
    "schedule-needs-approval": "would wait for approval",
}
# Of one rule's findings in one file or upstream, how many are spelled out.
_LISTED = 10
_NAMED = 3
# Words that could stand in the description of any tool.
_FILLER = frozenset(
    terms(
        "get tool helper utility api endpoint use handle process manage perform operation data info "
        "information stuff thing various general generic misc useful needed related todo tbd description"
    )
)
_CHINESE_FILLER = re.compile("查询|获取|处理|数据|信息|工具|接口|相关|用于|一个|一些|的")
_GETTING = re.compile(r"\b(?:fetch(?:es)?|retrieves?|returns?|looks? up|lookup)\b", re.IGNORECASE)
_ALIKE = 0.85  # the share of their terms that two descriptions have in common
_ALIKE_IF_CONTAINED = 0.7  # where one says nothing that the other does not
_RIVALS_PER_TERM = 20  # keeps the search linear, however much the descriptions repeat each other
MOST_PARAMETERS = 10
_EXPLAINING = ("description", "enum", "const", "pattern", "format", "examples", "example", "properties")
_READING = {"get", "list", "search", "find", "query", "lookup", "fetch", "read"}
_CHANGING = {"create", "update", "delete", "remove", "send", "cancel", "reset", "restart", "approve"}
# Words in the name of an argument that says where an effect goes.
_PLACES = frozenset(
    "account address attendee bcc branch cc channel destination email guest host iban id invitee key "  # noqa: SIM905
    "member number owner participant path payee phone recipient repo repository to uri url user".split()
)
_FIXES = {
    "allowed_roles": "Give a role of its `allowed_roles` to an agent that has its scope, or to a user of one",
    "L3 not in dangerous_tools": "It is L3, so name it in an agent's `dangerous_tools`",
    "bind needs a user": "It binds `user_id`, so give an agent that has its scope an `acts_for`",
}


Terms = frozenset[str]


class Finding(NamedTuple):
    place: Place
    rule: str
    source: str  # the file or upstream that it is counted under
    subject: str
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.place}: {self.subject} {self.problem}. {self.fix}. [{self.rule}]"


class LintedTool(NamedTuple):
    """A tool, and where it comes from."""

    binding: Binding
    source: str
    place: Place
    written: ToolFields

    @property
    def tool(self) -> Tool:
        return self.binding.operation.tool

    @property
    def connector(self) -> type[Connector]:
        return usable_connectors().get(self.binding.sandbox.kind, Connector)

    def finding(self, rule: str, key: str, problem: str, fix: str) -> Finding:
        """About the field `key`: at its line, if it is written."""
        if self.source.startswith("upstream:") and rule != "uncallable":
            fix += ", under the upstream's `overrides`"
        place = self.written.place_of(key) if self.written.states(key) else self.place
        return Finding(place, rule, self.source, self.tool.name, problem, fix)


def lint(
    registry: Registry,
    parts: Mapping[str, list[Binding]],
    catalog: Catalog,
    *,
    with_tokens: bool,
    ignored: Collection[str] = (),
    unchecked: Collection[str] = (),
) -> list[str]:
    """One line for each warning, in the order of the files. With tokens, users may bring roles."""
    entries = list(_linted_tools(registry, parts))
    shown = [entry for entry in entries if not entry.tool.hidden]  # no model sees the others
    findings = [
        *_vague(shown),
        *_overlapping(shown),
        *(
            each
            for entry in shown
            for rule in (_parameters, _output_format, _mcp_header)
            for each in rule(entry)
        ),
        *(each for entry in entries for rule in (_retry_policy, _level) for each in rule(entry)),
        *(each for entry in entries for each in _variables(entry, registry)),
        *_uncallable(entries, catalog, with_tokens),
        *_without_targets(shown, catalog),
        *_waiting_schedules(registry, catalog),
    ]
    groups: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.rule not in ignored and finding.subject not in unchecked:
            groups[finding.rule, finding.source].append(finding)
    listed = (each for group in groups.values() for each in _summarised(group))
    return [str(each) for each in sorted(listed, key=lambda each: each.place)]


def _linted_tools(registry: Registry, parts: Mapping[str, list[Binding]]) -> Iterator[LintedTool]:
    """Not the tools that Reach itself describes: agents, and the built-in ones."""
    for source, bindings in parts.items():
        part = registry.parts[source]
        for binding in bindings:
            if not (tool := binding.operation.tool).agent:
                yield LintedTool(binding, source, part.places[tool.name], part.entries[tool.name])


def _summarised(group: list[Finding]) -> list[Finding]:
    if group[0].source.startswith("upstream:") and len(group) > _NAMED:
        return [_summary(group, f"tools of {group[0].source.partition(':')[2]}")]
    if len(group) > _LISTED + _NAMED:
        return [*group[:_LISTED], _summary(group[_LISTED:], "more in this file")]
    return group


def _summary(group: list[Finding], noun: str) -> Finding:
    first, names = group[0], ", ".join(each.subject for each in group[:_NAMED])
    subject = f"{len(group):,} {noun} ({names} and {len(group) - _NAMED:,} more)"
    return first._replace(
        subject=subject, problem=f"{RULES[first.rule]}. For one, {first.subject} {first.problem}"
    )


# Descriptions by which a model cannot choose a tool


def _vague(entries: list[LintedTool]) -> Iterator[Finding]:
    for entry in filter(_is_vague, entries):
        said = " ".join(entry.tool.description.split())[:60]
        problem = f"has a vague description, {said!r}" if said else "has no description"
        fix = "Say what it does and returns in `description`, and when to choose it in `when_to_use`"
        yield entry.finding("vague-description", "description", problem, fix)


def _overlapping(entries: list[LintedTool]) -> Iterator[Finding]:
    described = [(entry, frozenset(terms(_text(entry)))) for entry in entries if not _is_vague(entry)]
    frequency = Counter(term for _, own in described for term in own)
    earlier: defaultdict[str, list[tuple[LintedTool, Terms]]] = defaultdict(list)
    for entry, own in described:
        # Two descriptions that are alike enough must share one of their rarest terms.
        rarest = sorted(own, key=lambda term: (frequency[term], term))
        rarest = rarest[: len(own) - ceil(len(own) * _ALIKE_IF_CONTAINED) + 1]
        rivals = (each for term in rarest for each in earlier[term][-_RIVALS_PER_TERM:])
        if twin := next((other for other, theirs in rivals if _alike(own, theirs)), None):
            problem = f"is described almost like {twin.tool.name} ({twin.place})"
            fix = "Say what sets each apart, in `description` or `when_to_use`"
            yield entry.finding("overlapping-descriptions", "description", problem, fix)
            continue
        for term in rarest:
            earlier[term].append((entry, own))


def _text(entry: LintedTool) -> str:
    return _GETTING.sub("get", f"{entry.tool.description} {entry.tool.when_to_use}")


def _is_vague(entry: LintedTool) -> bool:
    telling = {term for term in terms(_CHINESE_FILLER.sub(" ", _text(entry))) if len(term) > 1}
    return len(telling - _FILLER) < 2


def _alike(one: Terms, other: Terms) -> bool:
    shared = len(one & other)
    contained = shared == min(len(one), len(other))
    return shared >= (_ALIKE_IF_CONTAINED if contained else _ALIKE) * (len(one) + len(other) - shared)


# The rules that look at one tool alone


def _parameters(entry: LintedTool) -> Iterator[Finding]:
    tool = entry.tool
    parameters = schemas.properties(tool.input_schema)
    if len(parameters) > MOST_PARAMETERS:
        problem = f"has {len(parameters)} parameters, which is many for a model to fill in"
        fix = f"Split it, or keep at most {MOST_PARAMETERS} in `input_schema`"
        yield entry.finding("too-many-parameters", "input_schema", problem, fix)
    bare = [name for name, schema in parameters.items() if not _explained(schema, tool.input_schema)]
    mentioned = set(terms(f"{tool.description} {tool.when_to_use}")) if bare else set()
    if unknown := [name for name in bare if not _is_mentioned(name, mentioned)]:
        names = ", ".join(map(repr, unknown[:5])) + (" and more" if len(unknown) > 5 else "")
        where = (
            "a line under `Args:` in the docstring"
            if entry.written.source.place.file.endswith(".py")
            else "a `description`"
        )
        yield entry.finding(
            "undescribed-parameter", "input_schema", f"does not describe {names}", f"Give each {where}"
        )


def _explained(schema: Any, root: schemas.Schema, depth: int = 3) -> bool:
    if not isinstance(schema, dict) or not depth:
        return False
    if any(map(schema.get, _EXPLAINING)):
        return True
    inner = [schemas.target(root, schema), schema.get("items")]
    inner += (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ()))
    return any(_explained(each, root, depth - 1) for each in inner)


def _is_mentioned(name: str, mentioned: set[str]) -> bool:
    """As `customer_id` is by "Look up one customer by id"."""
    words = terms(spaced(name))
    return bool(words) and mentioned.issuperset(words)


def _output_format(entry: LintedTool) -> Iterator[Finding]:
    """Code and SQL choose their own fields; it is an API's answer that nobody has looked through."""
    if (
        entry.connector.sends_http
        and entry.tool.level == "L1"
        and not entry.binding.operation.shaping.output_format
    ):
        problem = "has no `output_format`, so every field of the answer reaches the model"
        yield entry.finding(
            "no-output-format", "name", problem, "List the fields that it needs in `output_format`"
        )


def _mcp_header(entry: LintedTool) -> Iterator[Finding]:
    if not schemas.may_mirror_headers(entry.tool.input_schema):
        return
    from mcp.shared.inbound import find_invalid_x_mcp_header

    if reason := find_invalid_x_mcp_header(entry.tool.input_schema):
        fix = "Give `x-mcp-header` a word of its own, on a string, integer or boolean that cannot be null"
        problem = f"would be left out by MCP clients: {reason}"
        yield entry.finding("invalid-mcp-header", "input_schema", problem, fix)


def _retry_policy(entry: LintedTool) -> Iterator[Finding]:
    if entry.written.retry_policy:
        stated = map(usual_spelling, entry.written.source["retry_policy"])
        if found := _why_no_retry(entry, "retryable_codes" in stated):
            reason, fix = found
            yield entry.finding(
                "useless-retry", "retry_policy", f"has a retry policy that can never apply: {reason}", fix
            )


def _why_no_retry(entry: LintedTool, names_codes: bool) -> tuple[str, str] | None:
    policy = entry.tool.retry_policy
    codes = policy.retryable_codes if names_codes else ()
    wish = "`retryable_codes`" if codes else "`retry_on_timeout`" if policy.retry_on_timeout else None
    if not wish:
        return None  # any tool is retried when its call provably did not run
    if not policy.max_retries:
        return "`max_retries` is 0", f"Raise it, or remove {wish}"
    if codes and not entry.connector.sends_http:
        return "only HTTP and OpenAPI tools are retried by status code", f"Remove {wish}"
    if not entry.tool.idempotent:
        fix = f"Set `idempotent: true` if running twice is safe, or remove {wish}"
        return "a call that may have changed something is not sent again", fix
    if fine := [code for code in codes if code < 300]:
        return f"HTTP {fine[0]} is a success", "List only the codes of failures"
    return None


def _level(entry: LintedTool) -> Iterator[Finding]:
    if entry.written.level or entry.connector.knows_levels:
        return
    fix = "Set `level`: L1 if it only reads, L2 if it changes something, L3 if that is dangerous"
    if not entry.connector.sends_http:
        yield entry.finding("unstated-level", "name", "states no level, so it is L2 and needs approval", fix)
    else:
        # An HTTP method states a level well enough, unless the tool's name contradicts it.
        verb = spaced(entry.tool.name.rpartition(".")[2]).lower().partition(" ")[0]
        if entry.tool.level == "L1" and verb in _CHANGING:
            problem = "sounds like a change, but by its method it is L1 and runs without approval"
            yield entry.finding("unstated-level", "name", problem, fix)
        elif entry.tool.level == "L2" and verb in _READING:
            problem = "sounds like a read, but by its method it is L2 and needs approval"
            yield entry.finding("unstated-level", "name", problem, fix)


def _without_targets(entries: list[LintedTool], catalog: Catalog) -> Iterator[Finding]:
    globs = tuple({rule.tool for agent in catalog.agents.values() for rule in agent.auto_approve})
    for entry in entries:
        tool = entry.tool
        if tool.level != "L2" or tool.targets is not None or not matches(globs, tool.name):
            continue
        names = [name for name in schemas.properties(tool.input_schema) if _names_a_place(name)]
        fix = "List the arguments that say where its effect goes in `targets`, or write `targets: []`"
        if names:
            fix = f"If these say where its effect goes, add `targets: [{', '.join(names)}]`"
        problem = "is approved automatically and has no `targets`, so a stranger's text could steer it"
        yield entry.finding("no-targets", "name", problem, fix)


def _names_a_place(name: str) -> bool:
    words = re.findall(r"[a-z]+", spaced(name).lower())
    return any(word in _PLACES or word.removesuffix("s") in _PLACES for word in words)


# Tools that policy leaves out of everyone's reach, and schedules that it would stop


def _variables(entry: LintedTool, registry: Registry) -> Iterator[Finding]:
    spec = entry.binding.sandbox
    for name, place in unset_variables(spec, registry.imports) if spec.kind == "python" else ():
        problem, fix = (
            f"reads the variable {name} at {place}, and does not get it",
            f'Add secrets: ["{name}"]',
        )
        if not SECRET_VARIABLE.search(name):
            fix = f'Add env: {{"{name}": "${{{name}}}"}}, or list it in `secrets` if it is one'
        yield entry.finding("unset-variable", "env", problem, fix)


def _uncallable(entries: list[LintedTool], catalog: Catalog, with_tokens: bool) -> Iterator[Finding]:
    policy = Policy(catalog)
    callers = [_at_best(name, policy, catalog, with_tokens) for name in catalog.agents]
    tools, guards = [entry.tool for entry in entries], named_guards(catalog)
    direct = [
        tool
        for tool in tools
        if policy.teams_in(tool, "share")
        or tool.name in guards
        or (not tool.hidden and any(_allows(policy, each, tool) for each in callers))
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
    people = catalog.team(caller.team).people
    roles = {role for name, each in people.items() if matches(users, name) for role in each.roles}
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


def _waiting_schedules(registry: Registry, catalog: Catalog) -> Iterator[Finding]:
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
        yield Finding(place, "schedule-needs-approval", place.file, f"the schedule {name}", problem, fix)
