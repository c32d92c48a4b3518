"""Who may call which tool, and who must approve it. Whatever no rule grants is refused.

Roles and people count only in their own registry. A call between two teams must pass the rules of both.
"""

from typing import Any, Literal, NamedTuple

from jsonschema_rs import Validator

from reach_workers.admission.errors import Refusal, quoted
from reach_workers.admission.lookalikes import has_lookalike
from reach_workers.calls import MAX_CALL_DEPTH, Approval, Call
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, PLATFORM, Catalog, Person, Tool
from reach_workers.catalog.names import matches
from reach_workers.catalog.schemas import compile_schema
from reach_workers.catalog.teams import team_label

_UNLISTED = Person()
_KEYWORDS_BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties", "minProperties", "maxProperties"},
}


Sharing = Literal["share", "auto_approve_from"]


class UserRights(NamedTuple):
    """What one registry grants a user."""

    scopes: tuple[str, ...] | None = None  # None: no user, or an unlisted one, whom scopes do not restrict
    roles: tuple[str, ...] = ()


class Caller(NamedTuple):
    """All that policy knows of an agent and its user. Users with the same rights share one."""

    agent_id: str
    agent_scopes: tuple[str, ...]
    has_user: bool
    user_scopes: tuple[str, ...] | None  # None: no user, or an unlisted one, whom scopes do not restrict
    roles: tuple[str, ...]
    above: tuple["Caller", ...] = ()  # the agents that handed the work down: each must allow a call too
    team: str = ""  # the agent's, whose registry gave the scopes and roles above
    elsewhere: tuple[tuple[str, UserRights], ...] = ()  # by team, where another registry knows the user

    def rights_in(self, team: str) -> UserRights:
        if team == self.team:
            return UserRights(self.user_scopes, self.roles)
        return dict(self.elsewhere).get(team, UserRights())


class AutoApprovalRule(NamedTuple):
    """An `auto_approve` rule for a tool."""

    rule: str
    condition: Validator | None
    schema: dict[str, Any]  # of the condition


class Grant(NamedTuple):
    """Policy allows the call. Whether it waits for a person may still depend on its arguments."""

    rule: str  # for the audit
    approval: Approval | None  # what the level asks for
    auto_approvals: tuple[
        tuple[AutoApprovalRule, ...], ...
    ]  # the agent's own, then those of each agent above it


class Denial(NamedTuple):
    rule: str
    message: str


class Policy:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def caller(
        self,
        agent_id: str | None,
        user_id: str | None,
        token_roles: tuple[str, ...],
        chain: tuple[str, ...] = (),
    ) -> Caller:
        """Raises `Refusal`."""
        above = tuple(self._single_caller(each, user_id, token_roles) for each in chain)
        return self._single_caller(agent_id, user_id, token_roles)._replace(above=above)

    def _single_caller(
        self, agent_id: str | None, user_id: str | None, token_roles: tuple[str, ...]
    ) -> Caller:
        if agent_id is None:
            raise Refusal(
                "Unauthorized", "no agent", "The call names no agent. Give an agent_id from the registry."
            )
        agent = self._catalog.agents.get(agent_id)
        if agent is None:
            raise Refusal("Unauthorized", "unknown agent", f"The registry has no agent {quoted(agent_id)}.")
        scopes = self._scopes(agent.team, agent.scopes, agent.roles)
        if user_id is None:
            return Caller(agent_id, scopes, False, None, agent.roles, team=agent.team)
        if not matches(agent.acts_for, user_id):
            message = f"Agent {agent_id!r} may not act for {quoted(user_id)}: see its `acts_for`."
            raise Refusal("Forbidden", "acts_for", message)
        rights = {team: self._user_rights(team, user_id, token_roles) for team in self._catalog.teams}
        own = rights.pop(agent.team)
        elsewhere = tuple((team, each) for team, each in rights.items() if each.scopes is not None)
        return Caller(agent_id, scopes, True, own.scopes, own.roles, team=agent.team, elsewhere=elsewhere)

    def _user_rights(self, team: str, user_id: str, token_roles: tuple[str, ...]) -> UserRights:
        person = self._catalog.team(team).people.get(user_id, _UNLISTED)
        if person is _UNLISTED and not token_roles:
            return UserRights()
        roles = tuple(dict.fromkeys((*person.roles, *token_roles)))
        return UserRights(self._scopes(team, person.scopes, roles), roles)

    def teams_in(self, tool: Tool, field: Sharing) -> tuple[str, ...]:
        """The tool's globs, or if it states none its upstream's."""
        globs: tuple[str, ...] | None = getattr(tool, field)
        upstream = self._catalog.upstreams.get(tool.upstream or "")
        return globs if globs is not None else getattr(upstream, field, ())

    def _allows_team(self, tool: Tool, field: Sharing, team: str) -> bool:
        return tool.built_in or team == tool.team or matches(self.teams_in(tool, field), team or PLATFORM)

    def is_shared_with(self, tool: Tool, team: str) -> bool:
        return self._allows_team(tool, "share", team)

    def _are_trusted(self, tool: Tool, via: tuple[str, ...], *teams: str) -> bool:
        """Whether these teams, and those of the tools in `via`, may all waive the tool's approval."""
        parents = [self._catalog.tools.get(name) for name in via]
        return all(parents) and all(
            self._allows_team(tool, "auto_approve_from", team)
            for team in (*teams, *(each.team for each in parents if each))
        )

    def verdict(self, caller: Caller, tool_name: str, via: tuple[str, ...]) -> Grant | Denial:
        """Decides without the arguments. `via` names the tools from inside which the call is made."""
        tool = self._catalog.tools[tool_name]
        if tool.agent == caller.agent_id and not (via or caller.above):
            # Its own model can do nothing that the agent's key could not do directly.
            return _role_denial(caller, tool) or Grant("its own model", None, ())
        if denial := self.denial(caller, tool, via):
            return denial
        built_in = tool.name.startswith(BUILT_IN_PREFIX)
        rule = f"calls of {via[-1]}" if via else "built in" if built_in else f"scope {tool.scope}"
        if tool.level == "L1":
            return Grant(rule, None, ())
        if tool.level == "L3":
            return Grant(f"{rule}; L3" if via else f"{rule}; L3 in dangerous_tools", "admin", ())
        agents = (caller, *caller.above)
        if not self._are_trusted(tool, via, *(each.team for each in agents)):
            return Grant(f"{rule}; L2; another team's", approver_of(tool), ())
        auto_approvals = tuple(self._auto_approvals(each.agent_id, tool, rule) for each in agents)
        return Grant(f"{rule}; L2", approver_of(tool), auto_approvals)

    def _auto_approvals(self, agent_id: str, tool: Tool, rule: str) -> tuple[AutoApprovalRule, ...]:
        return tuple(
            AutoApprovalRule(
                f"{rule}; auto_approve {each.tool}",
                compile_condition(each.when) if each.when else None,
                {"properties": each.when},
            )
            for each in self._catalog.agents[agent_id].auto_approve
            if matches((each.tool,), tool.name)
        )

    def denial(self, caller: Caller, tool: Tool, via: tuple[str, ...]) -> Denial | None:
        denial = self._nested_denial(caller, tool, via) if via else self._direct_denial(caller, tool)
        for each in () if via else caller.above:
            denial = denial or self._direct_denial(each, tool)
        if tool.agent and not denial:
            denial = _hand_off_denial(caller, tool)
        if denial or caller.has_user:
            return denial
        if "user_id" in tool.bind.values():
            return Denial("bind needs a user", f"{tool.name} acts for a user, and the call names none.")
        if self._uses_own_account(tool):
            message = f"{tool.name} runs with its user's own account, and the call names no user."
            return Denial("auth needs a user", message)
        return None

    def settle_approval(self, call: Call, tool: Tool, grant: Grant) -> None:
        """Sets `rule` and `approval` from the final arguments. Refuses a nested call that would wait."""
        rule, approval = grant.rule, grant.approval
        if call.require_confirmation:
            rule, approval = f"{rule}; require_confirmation", approver_of(tool)
        elif grant.auto_approvals and all(
            matched := [_matching_rule(each, call) for each in grant.auto_approvals]
        ):
            rule, approval = matched[0], None
        if approval and call.via:
            self._check_inherited_approval(call, tool)
            rule, approval = f"{rule}; parent approved", None
        if approval and call.under_tool:
            raise Refusal("Forbidden", "a tool cannot wait for approval", cannot_wait(call))
        call.rule, call.approval = f"{rule}; for {' > '.join(call.chain)}" if call.chain else rule, approval

    def may_decide(self, call: Call, person: str, token_roles: tuple[str, ...]) -> bool:
        """Only the registry that owns the tool says who its approvers and admins are."""
        own, admin = person == call.user_id, self.is_admin(person, call.team)
        if call.approval == "admin":
            return admin and not own
        if call.approval == "approvers":
            tool = self._catalog.tools.get(call.tool_name)
            approvers = tool.approvers if tool and tool.team == call.team else ()
            holds_role = not set(approvers).isdisjoint(
                self._user_rights(call.team, person, token_roles).roles
            )
            return (holds_role and not own) or admin
        return call.approval == "user" and (own or admin)

    def holds_scope(self, person: str, token_roles: tuple[str, ...], scope: str, team: str) -> bool:
        return matches(self._user_rights(team, person, token_roles).scopes or (), scope)

    def is_admin(self, person: str, team: str) -> bool:
        """The platform's admins are every team's too."""
        return any(self._catalog.team(each).people.get(person, _UNLISTED).admin for each in ("", team))

    def handles_sensitive(self, agent_id: str) -> bool:
        """Whether the agent's scopes, or those of one that it hands work to, cover a `sensitive` argument."""
        agents = [agent_id]
        for name in agents:
            if not (agent := self._catalog.agents.get(name)):
                continue
            scopes = self._scopes(agent.team, agent.scopes, agent.roles)
            for tool in self._catalog.tools.values():
                if not self.is_shared_with(tool, agent.team):
                    continue
                if tool.sensitive and matches(scopes, tool.scope):
                    return True
                if tool.agent and tool.agent not in agents and matches(scopes, tool.scope):
                    agents.append(tool.agent)
        return False

    def _scopes(self, team: str, own: tuple[str, ...], roles: tuple[str, ...]) -> tuple[str, ...]:
        defined = self._catalog.team(team).roles
        return own + tuple(scope for role in roles for scope in defined.get(role, ()))

    def _uses_own_account(self, tool: Tool) -> bool:
        upstream = self._catalog.upstreams.get(tool.upstream or "")
        return bool(upstream and upstream.per_user)

    def _direct_denial(self, caller: Caller, tool: Tool) -> Denial | None:
        name, scope, agent_id = tool.name, tool.scope, caller.agent_id
        if not self.is_shared_with(tool, caller.team):
            return _not_shared(tool, caller.team)
        if not name.startswith(BUILT_IN_PREFIX):
            if not matches(caller.agent_scopes, scope):
                return Denial(
                    f"agent lacks scope {scope}", f"{name} needs scope {scope!r}, which {agent_id!r} lacks."
                )
            if denial := _user_scope_denial(caller, tool, caller.team):
                return denial
            if not tool.built_in and (denial := _user_scope_denial(caller, tool, tool.team)):
                return denial
        if denial := _role_denial(caller, tool):
            return denial
        if tool.level == "L3" and not matches(self._catalog.agents[agent_id].dangerous_tools, name):
            message = (
                f"{name} is a dangerous tool (L3), and is not among the dangerous_tools of {agent_id!r}."
            )
            return Denial("L3 not in dangerous_tools", message)
        return None

    def _nested_denial(self, caller: Caller, tool: Tool, via: tuple[str, ...]) -> Denial | None:
        if len(via) > MAX_CALL_DEPTH:
            return Denial("call depth limit", f"Calls may be nested at most {MAX_CALL_DEPTH} deep.")
        parent = self._catalog.tools.get(via[-1])
        if parent is None or not matches(parent.calls, tool.name):
            message = f"{via[-1]} may not call {tool.name}. To allow it, add {tool.name!r} to its `calls`."
            return Denial(f"not in calls of {via[-1]}", message)
        if tool.built_in:  # it reads the agent's results and memory
            return None if parent.team == caller.team else _not_shared(tool, parent.team)
        # The user has allowed the agent, and not whichever team's code it may call.
        for above in filter(None, map(self._catalog.tools.get, via)) if self._uses_own_account(tool) else ():
            if above.team not in ("", caller.team, tool.team):
                message = f"{tool.name} runs with its user's own account, which {above.name} may not use."
                return Denial("a third team's tool", f"{message} Call it directly.")
        if parent.team == tool.team:
            return None
        # A tool lends its caller only what its own team has to give.
        if not self.is_shared_with(tool, parent.team):
            return _not_shared(tool, parent.team)
        return _user_scope_denial(caller, tool, tool.team) or _role_denial(caller, tool)

    def _check_inherited_approval(self, call: Call, tool: Tool) -> None:
        # Only the outermost call can wait for approval, so its approver is the one who decided.
        outermost = self._catalog.tools.get(call.via[0])
        if not call.parent_approved or outermost is None:
            message = f"{tool.name} needs approval, and the call of {call.via[0]} above it had none."
            raise Refusal("Forbidden", "parent not approved", message)
        crosses = any(
            each is None or each.team != tool.team for each in map(self._catalog.tools.get, call.via)
        )
        if crosses and (tool.level == "L3" or not self._are_trusted(tool, call.via)):
            message = f"{tool.name} needs the approval of {team_label(tool.team)}. Call it directly."
            raise Refusal("Forbidden", "another team's approval", message)
        if not _approval_covers(outermost, tool):
            who = "an admin" if tool.level == "L3" else f"one of {', '.join(tool.approvers)}"
            message = f"{tool.name} needs the approval of {who}, and {outermost.name} does not ask for that."
            raise Refusal("Forbidden", "parent's approval is too weak", message)


def _not_shared(tool: Tool, team: str) -> Denial:
    return Denial("not shared", f"{tool.name} is not shared with {team_label(team)}.")


def _user_scope_denial(caller: Caller, tool: Tool, team: str) -> Denial | None:
    scopes, scope = caller.rights_in(team).scopes, tool.scope
    if scopes is None or matches(scopes, scope):
        return None
    return Denial(f"user lacks scope {scope}", f"{tool.name} needs scope {scope!r}, which the user lacks.")


def _role_denial(caller: Caller, tool: Tool) -> Denial | None:
    if not tool.allowed_roles or not set(tool.allowed_roles).isdisjoint(caller.rights_in(tool.team).roles):
        return None
    who = "user" if caller.has_user else "agent"
    return Denial(
        "allowed_roles", f"{tool.name} needs the {who} to hold a role of: {', '.join(tool.allowed_roles)}."
    )


def _hand_off_denial(caller: Caller, tool: Tool) -> Denial | None:
    if any(each.agent_id == tool.agent for each in (caller, *caller.above)):
        return Denial(
            "hand-off in a circle", f"The work came from {tool.agent!r}. Answer, and it goes back there."
        )
    if len(caller.above) >= MAX_CALL_DEPTH:
        return Denial("call depth limit", f"Work may be handed on at most {MAX_CALL_DEPTH} times.")
    return None


def _matching_rule(auto_approvals: tuple[AutoApprovalRule, ...], call: Call) -> str:
    """The first rule that covers the call; empty if none does."""
    for rule, condition, schema in auto_approvals:
        if condition is None or (
            condition.is_valid(call.arguments) and not has_lookalike(call.arguments, schema)
        ):
            return rule
    return ""


def cannot_wait(call: Call, *reasons: str) -> str:
    """Refuses a call below a tool that would need a person. `ledger/lua/approvals.lua` has the same words."""
    return " ".join(
        (*reasons, f"{call.tool_name} needs approval, and a tool cannot wait for it. Call it directly.")
    )


def approver_of(tool: Tool) -> Approval:
    return "admin" if tool.level == "L3" else "approvers" if tool.approvers else "user"


def _approval_covers(parent: Tool, child: Tool) -> bool:
    given, needed = approver_of(parent), approver_of(child)
    if given == needed == "approvers":
        return set(parent.approvers) <= set(child.approvers)
    return given == "admin" or needed == "user"


def compile_condition(when: dict[str, Any]) -> Validator:
    """Compiles the `when` of an `auto_approve` rule or a trigger."""
    return compile_schema(_strict({"properties": when}))


def _strict(schema: Any) -> Any:
    """In JSON Schema, `maximum: 20` holds for "5000", for null and for a missing value. Here it must not."""
    if not isinstance(schema, dict):
        return schema
    strict = dict(schema)
    if types := [name for name, keywords in _KEYWORDS_BY_TYPE.items() if keywords & schema.keys()]:
        strict.setdefault("type", types)
    if "properties" in schema:
        strict["properties"] = {name: _strict(each) for name, each in schema["properties"].items()}
        strict["required"] = list({*schema.get("required", ()), *schema["properties"]})
    for keyword in schema.keys() & {"items", "contains", "additionalProperties", "then", "else"}:
        strict[keyword] = _strict(schema[keyword])
    for keyword in schema.keys() & {"allOf", "anyOf", "oneOf", "prefixItems"}:
        strict[keyword] = [_strict(each) for each in schema[keyword]]
    return strict
