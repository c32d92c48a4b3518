"""Admission: the checks that every call passes, in order. Start at `Admission._check`."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import cached_property, lru_cache

from reach_workers.admission.arguments import ArgumentCheck
from reach_workers.admission.budgets import Charges
from reach_workers.admission.errors import Refusal, quoted
from reach_workers.admission.guards import (
    Guards,
    guards_of,
    named_guards,
    narrow_arguments,
    owners_of,
    why_no_guard,
)
from reach_workers.admission.plain import plain_arguments
from reach_workers.admission.policy import Caller, Denial, Policy
from reach_workers.admission.targets import Targets
from reach_workers.calls import MAX_CALL_DEPTH, Call, CallError
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Catalog, Tool
from reach_workers.catalog.names import alias, matches
from reach_workers.events import Note

_MOST_UNKNOWN_NAME_CHARS = 1000
_SHORTLIST = 30
_LEAST_LIKENESS = 0.6


class Admission:
    """Decides calls against one catalog. Safe to share between threads."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.has_guards = bool(named_guards(catalog))
        has_targets = any(tool.targets is not None for tool in catalog.tools.values())
        self.targets = Targets(catalog) if has_targets else None
        self._policy = Policy(catalog)
        self._charges = Charges(catalog) if any(each.budgets for each in catalog.agents.values()) else None
        # The first two more than halve the time of a check. Bounded, because callers choose the keys.
        self._caller = lru_cache(4096)(self._policy.caller)
        self._verdict = lru_cache(16384)(self._policy.verdict)
        self._reachable = lru_cache(64)(self._list_reachable)
        self._handles_sensitive = lru_cache(4096)(self._policy.handles_sensitive)
        self._argument_checks: dict[str, ArgumentCheck] = {}

    def admit(self, call: Call) -> Tool | CallError:
        """Returns the tool, or the error that refuses the call.

        It also completes the call with its final arguments, its roles, the rule that decided and any approval
        that it needs. The worker admits the call a second time, which changes nothing.
        """
        tool = self.find(call.tool_name)
        shared = self._note_teams(call, tool)
        _label(call, tool, shared)
        if tool and tool.agent:
            call.sensitive = self.sensitive(tool)
        if call.subject_token and not (tool and self._may_lead_to_exchange(tool)):
            call.subject_token = None
        if call.guard:
            narrow_arguments(call, tool)
        # First, so that a call refused for any reason can be encoded for the audit.
        unreadable = _copy_arguments(call)
        try:
            tool = self._check(call, tool, shared, unreadable)
        except Refusal as refusal:
            # The audit keeps no other trace of it, and a replay must ask as the call did.
            call.rule = f"{refusal.rule}; require_confirmation" if call.require_confirmation else refusal.rule
            if call.sensitive and call.arguments:
                _widen_sensitive(call, tool)
            return refusal.error
        if self._charges:
            call.charges = self._charges.of_call(call, tool)
        return tool

    def guards(self, call: Call, tool: Tool) -> Guards:
        """Of an admitted call."""
        return guards_of(self.catalog, tool, call)

    def sensitive(self, tool: Tool) -> tuple[str, ...]:
        """The arguments that the audit hides. An agent's message may spell out those of its own tools."""
        return ("message",) if tool.agent and self._handles_sensitive(tool.agent) else tool.sensitive

    def withhold_request(self, agent_id: str, notes: list[Note]) -> None:
        """When a run starts, nobody knows which words of its request will become a sensitive argument."""
        for note in notes:
            if note.event == "run_started" and self._handles_sensitive(agent_id):
                note.detail.pop("request", None)

    def visible(
        self,
        agent_id: str | None,
        user_id: str | None = None,
        token_roles: tuple[str, ...] = (),
        chain: tuple[str, ...] = (),
    ) -> list[Tool]:
        """The tools that this caller may call, at once or with approval."""
        try:
            return list(self._reachable(self._caller(agent_id, user_id, token_roles, chain), ()))
        except Refusal:
            return []

    def objection(
        self, agent_id: str | None, user_id: str | None, token_roles: tuple[str, ...]
    ) -> str | None:
        """Why this agent may not act for this user at all, if so."""
        try:
            self._caller(agent_id, user_id, token_roles, ())
        except Refusal as refusal:
            return refusal.error.message
        return None

    def permits(self, tool: Tool, agent_id: str, user_id: str | None, token_roles: tuple[str, ...]) -> bool:
        """Whether policy lets this caller call the tool, at once or with approval."""
        try:
            caller = self._caller(agent_id, user_id, token_roles, ())
        except Refusal:
            return False
        return not isinstance(self._verdict(caller, tool.name, ()), Denial)

    def holds_scope(self, person: str, token_roles: tuple[str, ...], scope: str, team: str = "") -> bool:
        """Whether that team's registry grants the person the scope. An unlisted user holds none."""
        return self._policy.holds_scope(person, token_roles, scope, team)

    def alias(self, tool_name: str) -> str:
        return alias(tool_name, self.catalog.tools)

    def find(self, name_or_alias: str) -> Tool | None:
        """Looks a tool up without asking who may see it."""
        return self.catalog.tools.get(name_or_alias) or self._by_alias.get(name_or_alias)

    def may_decide(self, call: Call, person: str, token_roles: tuple[str, ...] = ()) -> bool:
        """Whether the person may approve or reject this waiting call."""
        return self._policy.may_decide(call, person, token_roles)

    def is_admin(self, person: str, team: str = "") -> bool:
        """Of the whole fleet, or else of this team."""
        return self._policy.is_admin(person, team)

    def teams_run_by(self, person: str) -> tuple[str, ...]:
        """The teams whose own registries make the person an admin."""
        listed = ((name, team.people.get(person)) for name, team in self.catalog.teams.items() if name)
        return tuple(name for name, entry in listed if entry and entry.admin)

    @cached_property
    def _exchanging(self) -> set[str]:
        return {name for name, each in self.catalog.upstreams.items() if each.per_user == "token_exchange"}

    def _may_lead_to_exchange(self, tool: Tool) -> bool:
        return tool.upstream in self._exchanging or bool(self._exchanging and (tool.agent or tool.calls))

    @cached_property
    def _by_alias(self) -> dict[str, Tool]:
        return {self.alias(name): tool for name, tool in self.catalog.tools.items()}

    def _note_teams(self, call: Call, tool: Tool | None) -> bool:
        """Sets the call's two teams, and says whether the tool exists for the caller's."""
        parent = self.catalog.tools.get(call.via[-1]) if call.via else None
        team = call.caller_team = parent.team if parent else self.catalog.team_of_agent(call.agent_id)
        shared = tool is not None and (tool.team == team or self._policy.is_shared_with(tool, team))
        if call.guard:
            shared = bool(tool and parent and self._is_named_as_guard(tool, parent, call))
        call.team = tool.team if tool and shared and not tool.built_in else team
        return shared

    def _check(self, call: Call, tool: Tool | None, shared: bool, unreadable: Refusal | None) -> Tool:
        """Each step raises `Refusal`. Policy precedes arguments, so a stranger learns no schema."""
        caller = self._caller(call.agent_id, call.user_id, call.token_roles, call.chain)
        call.roles = caller.roles
        if tool is None or not shared:
            raise self._not_found(call, caller, "not shared" if tool else "no such tool")
        if call.guard:
            return self._check_guard(call, tool, unreadable)
        if tool.hidden and not self._parent_may_call(call, tool):
            raise self._not_found(call, caller, "hidden")
        call.tool_name = tool.name
        verdict = self._verdict(caller, tool.name, call.via)
        if isinstance(verdict, Denial):
            raise Refusal("Forbidden", *verdict)
        if tool.agent:
            self._caller(tool.agent, call.user_id, call.token_roles, ())  # it must act for this user too
        if unreadable:
            raise unreadable
        self._argument_check(tool).apply(call)
        self._policy.settle_approval(call, tool, verdict)
        return tool

    def _is_named_as_guard(self, guard: Tool, parent: Tool, call: Call) -> bool:
        """By a registry that may use it."""
        return any(
            guard.name in (*each.before, *each.after) and self._policy.is_shared_with(guard, each.team)
            for owners in owners_of(self.catalog, parent, call)
            for each in owners
        )

    def _check_guard(self, call: Call, guard: Tool, unreadable: Refusal | None) -> Tool:
        """Being named is a guard's grant: the caller needs no scope for it."""
        if problem := why_no_guard(guard) or (len(call.via) > 2 * MAX_CALL_DEPTH and "is nested too deeply"):
            raise Refusal("Forbidden", "not a guard", f"{guard.name} {problem}.")
        if unreadable:
            raise unreadable
        self._argument_check(guard).apply(call)
        call.tool_name, call.rule = guard.name, f"guard of {call.via[-1]}"
        return guard

    def _argument_check(self, tool: Tool) -> ArgumentCheck:
        check = self._argument_checks.get(tool.name)
        if check is None:
            check = self._argument_checks[tool.name] = ArgumentCheck(tool)
        return check

    def _parent_may_call(self, call: Call, tool: Tool) -> bool:
        parent = self.catalog.tools.get(call.via[-1]) if call.via else None
        return parent is not None and matches(parent.calls, tool.name)

    def _list_reachable(self, caller: Caller, via: tuple[str, ...]) -> tuple[Tool, ...]:
        tools = (tool for tool in self.catalog.tools.values() if via or not tool.hidden)
        return tuple(tool for tool in tools if not self._policy.denial(caller, tool, via))

    def _not_found(self, call: Call, caller: Caller, rule: str) -> Refusal:
        near = nearest(call.tool_name, [tool.name for tool in self._reachable(caller, call.via)])
        # A password sent to a misspelt name is still a password.
        call.sensitive += tuple(name for each in near for name in self.catalog.tools[each].sensitive)
        hint = f"Did you mean {' or '.join(near)}?" if near else "Use one of the tools that you were given."
        message = f"There is no tool {quoted(call.tool_name)}. {hint}"
        if refusals := self.catalog.team(caller.team).refusals:
            message += f" Some tools are not loaded, such as those of {min(refusals)}"
        return Refusal("NotFound", rule, message, suggestions=near)


def _label(call: Call, tool: Tool | None, shared: bool) -> None:
    """Overwrites the fields that only admission may set, whatever the caller put there."""
    call.roles, call.approval, call.charges = (), None, ()
    if tool is None:
        call.digest, call.sensitive, call.cost = "", (), 0
        return
    call.digest, call.sensitive, call.cost = tool.version, tool.sensitive, tool.cost
    if not shared:
        call.digest = ""  # it counts as no call of that tool
    # The result repeats the name, and mapping an alias back would show that a hidden tool exists.
    if shared and not tool.hidden:
        call.tool_name = tool.name


def _widen_sensitive(call: Call, tool: Tool | None) -> None:
    """A refused call may hold a sensitive value under a wrong name, such as `pwd`, or in a wrong shape."""
    declared = schemas.properties(tool.input_schema) if tool else {}
    unknown = [name for name in call.arguments if name not in declared]
    if sum(map(len, unknown)) > _MOST_UNKNOWN_NAME_CHARS:
        call.arguments = None
        return
    outermost = map(schemas.first_step, call.sensitive)
    # `sensitive` holds paths, in which a dot would divide a name. Separators do not count in a match.
    names = (name.replace(".", "_") for name in unknown)
    call.sensitive = tuple(dict.fromkeys((*call.sensitive, *outermost, *names)))


def _copy_arguments(call: Call) -> Refusal | None:
    try:
        call.arguments = plain_arguments(call.arguments)
    except Refusal as refusal:
        call.arguments = None
        return refusal
    return None


def nearest(wanted: str, names: Sequence[str]) -> list[str]:
    """Up to three tool names that are like one that does not exist."""
    wanted = wanted[:80].lower()
    likeness = {name: _likeness(wanted, name.lower()) for name in _shortlist(wanted, names)}
    ranked = sorted(likeness, key=likeness.__getitem__, reverse=True)
    return [name for name in ranked[:3] if likeness[name] >= _LEAST_LIKENESS]


def _shortlist(wanted: str, names: Sequence[str]) -> Sequence[str]:
    """Comparing in full with each of 10,000 names would hold up other calls; shared fragments are cheap."""
    if len(names) <= _SHORTLIST:
        return names
    lowered = {name.lower(): name for name in names}
    starts = range(0, len(wanted), 1 + len(wanted) // 24)
    shared: Counter[str] = Counter()
    for fragment in dict.fromkeys(wanted[start : start + 3] for start in starts):
        shared.update([name for name in lowered if fragment in name])
    return [lowered[name] for name, _ in shared.most_common(_SHORTLIST)]


def _likeness(wanted: str, name: str) -> float:
    """By spelling, or by words in any order: `get_order` is near `orders.get`."""
    pairs = ((wanted, name), (_sorted_words(wanted), _sorted_words(name)))
    return max(SequenceMatcher(None, *pair).ratio() for pair in pairs)


def _sorted_words(name: str) -> str:
    return " ".join(sorted(re.findall(r"[^\W_]+", name)))
