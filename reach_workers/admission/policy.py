"""Who may call which tool, and who must approve it. Whatever no rule grants is refused."""

from typing import Any, NamedTuple

from jsonschema_rs import Validator

from reach_workers.admission.errors import Refusal, quoted
from reach_workers.calls import MAX_CALL_DEPTH, Approval, Call
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Catalog, Person, Tool
from reach_workers.catalog.names import matches
from reach_workers.catalog.schemas import compile_schema

_UNLISTED = Person()
_KEYWORDS_BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties", "minProperties", "maxProperties"},
}


class Caller(NamedTuple):
    """All that policy knows of an agent and its user. Users with the same rights share one."""

    agent_id: str
    agent_scopes: tuple[str, ...]
    has_user: bool
    user_scopes: tuple[str, ...] | None  # None: no user, or an unlisted one, whom scopes do not restrict
    roles: tuple[str, ...]
    above: tuple["Caller", ...] = ()  # the agents that handed the work down: each must allow a call too


class AutoApprovalRule(NamedTuple):
    """An `auto_approve` rule for a tool."""

    rule: str
    condition: Validator | None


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
        scopes = self._scopes(agent.scopes, agent.roles)
        if user_id is None:
            return Caller(agent_id, scopes, False, None, agent.roles)
        if not matches(agent.acts_for, user_id):
            message = f"Agent {agent_id!r} may not act for {quoted(user_id)}: see its `acts_for`."
            raise Refusal("Forbidden", "acts_for", message)
        person = self._catalog.people.get(user_id, _UNLISTED)
        roles = self._roles(user_id, token_roles)
        listed = person is not _UNLISTED or token_roles
        return Caller(agent_id, scopes, True, self._scopes(person.scopes, roles) if listed else None, roles)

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
        auto_approvals = tuple(
            self._auto_approvals(each.agent_id, tool, rule) for each in (caller, *caller.above)
        )
        return Grant(f"{rule}; L2", approver_of(tool), auto_approvals)

    def _auto_approvals(self, agent_id: str, tool: Tool, rule: str) -> tuple[AutoApprovalRule, ...]:
        return tuple(
            AutoApprovalRule(
                f"{rule}; auto_approve {each.tool}", compile_condition(each.when) if each.when else None
            )
            for each in self._catalog.agents[agent_id].auto_approve
            if matches((each.tool,), tool.name)
        )

    def denial(self, caller: Caller, tool: Tool, via: tuple[str, ...]) -> Denial | None:
        denial = self._nested_denial(tool, via) if via else self._direct_denial(caller, tool)
        for each in () if via else caller.above:
            denial = denial or self._direct_denial(each, tool)
        if tool.agent and not denial:
            denial = _hand_off_denial(caller, tool)
        if not denial and not caller.has_user and "user_id" in tool.bind.values():
            return Denial("bind needs a user", f"{tool.name} acts for a user, and the call names none.")
        return denial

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
            message = f"{tool.name} needs approval, and this run was begun by a tool, which cannot wait."
            raise Refusal("Forbidden", "a tool cannot wait for approval", message)
        call.rule, call.approval = f"{rule}; for {' > '.join(call.chain)}" if call.chain else rule, approval

    def may_decide(self, call: Call, person: str, token_roles: tuple[str, ...]) -> bool:
        own = person == call.user_id
        if call.approval == "admin":
            return self.is_admin(person) and not own
        if call.approval == "approvers":
            tool = self._catalog.tools.get(call.tool_name)
            holds_role = tool is not None and not set(tool.approvers).isdisjoint(
                self._roles(person, token_roles)
            )
            return (holds_role and not own) or self.is_admin(person)
        return call.approval == "user" and (own or self.is_admin(person))

    def holds_scope(self, person: str, token_roles: tuple[str, ...], scope: str) -> bool:
        own = self._catalog.people.get(person, _UNLISTED).scopes
        return matches(self._scopes(own, self._roles(person, token_roles)), scope)

    def is_admin(self, person: str) -> bool:
        return self._catalog.people.get(person, _UNLISTED).admin

    def _roles(self, person: str, token_roles: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._catalog.people.get(person, _UNLISTED).roles, *token_roles)))

    def _scopes(self, own: tuple[str, ...], roles: tuple[str, ...]) -> tuple[str, ...]:
        return own + tuple(scope for role in roles for scope in self._catalog.roles.get(role, ()))

    def _direct_denial(self, caller: Caller, tool: Tool) -> Denial | None:
        name, scope, agent_id = tool.name, tool.scope, caller.agent_id
        if not name.startswith(BUILT_IN_PREFIX):
            if not matches(caller.agent_scopes, scope):
                return Denial(
                    f"agent lacks scope {scope}", f"{name} needs scope {scope!r}, which {agent_id!r} lacks."
                )
            if caller.user_scopes is not None and not matches(caller.user_scopes, scope):
                return Denial(
                    f"user lacks scope {scope}", f"{name} needs scope {scope!r}, which the user lacks."
                )
        if denial := _role_denial(caller, tool):
            return denial
        if tool.level == "L3" and not matches(self._catalog.agents[agent_id].dangerous_tools, name):
            message = (
                f"{name} is a dangerous tool (L3), and is not among the dangerous_tools of {agent_id!r}."
            )
            return Denial("L3 not in dangerous_tools", message)
        return None

    def _nested_denial(self, tool: Tool, via: tuple[str, ...]) -> Denial | None:
        if len(via) > MAX_CALL_DEPTH:
            return Denial("call depth limit", f"Calls may be nested at most {MAX_CALL_DEPTH} deep.")
        parent = self._catalog.tools.get(via[-1])
        if parent is None or not matches(parent.calls, tool.name):
            message = f"{via[-1]} may not call {tool.name}. To allow it, add {tool.name!r} to its `calls`."
            return Denial(f"not in calls of {via[-1]}", message)
        return None

    def _check_inherited_approval(self, call: Call, tool: Tool) -> None:
        # Only the outermost call can wait for approval, so its approver is the one who decided.
        outermost = self._catalog.tools.get(call.via[0])
        if not call.parent_approved or outermost is None:
            message = f"{tool.name} needs approval, and the call of {call.via[0]} above it had none."
            raise Refusal("Forbidden", "parent not approved", message)
        if not _approval_covers(outermost, tool):
            who = "an admin" if tool.level == "L3" else f"one of {', '.join(tool.approvers)}"
            message = f"{tool.name} needs the approval of {who}, and {outermost.name} does not ask for that."
            raise Refusal("Forbidden", "parent's approval is too weak", message)


def _role_denial(caller: Caller, tool: Tool) -> Denial | None:
    if not tool.allowed_roles or not set(tool.allowed_roles).isdisjoint(caller.roles):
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
    for rule, condition in auto_approvals:
        if condition is None or condition.is_valid(call.arguments):
            return rule
    return ""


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
