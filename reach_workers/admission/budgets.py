"""Which budgets a call counts against, and for how much. The ledger decides whether there is room."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from reach_workers.admission.guards import guards_of, named_guards
from reach_workers.admission.lookalikes import holds_lookalike
from reach_workers.admission.policy import approver_of
from reach_workers.calls import Approval, Call, Charge
from reach_workers.catalog import schemas
from reach_workers.catalog.budgets import CALLS, COST, Budget, added, fixed_point
from reach_workers.catalog.definitions import AGENT_PREFIX, BUILT_IN_PREFIX, Catalog, Tool
from reach_workers.catalog.names import matches

_DECIMAL = re.compile(r"[0-9]{1,40}(\.[0-9]{1,40})?")  # as a tool's `Decimal` argument is sent
_ZERO, _ONE, _UNCOUNTABLE = (0, 0), (1, 0), (-1, 0)


class _Sum(NamedTuple):
    agent: str
    id: str
    of: str
    approver: Approval | None  # if one of its budgets has `then: approval`


class Charges:
    """For one catalog."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._sums = lru_cache(16384)(self._list_sums)
        self._costly_guards = {
            name for name in named_guards(catalog) if name in catalog.tools and catalog.tools[name].cost
        }

    def of_call(self, call: Call, tool: Tool) -> tuple[Charge, ...]:
        """For a call whose arguments are final. The agents that handed the work down pay too."""
        if call.prepaid:
            return ()
        can_wait, charges = not (call.via or call.under_tool), []
        for agent, sum_id, of, approver in self._sums(call.agent_id or "", call.chain, tool.name):
            if of == CALLS:
                amount = _ZERO if call.under_guard else _ONE  # the registry has made those, and not the agent
            else:
                amount = _amount(tool.cost if of == COST else _argument(call.arguments, of))
            if amount != _ZERO:
                charges.append(Charge(*amount, agent, sum_id, approver if can_wait else None))
        return self._with_guards(charges, call, tool, can_wait) if self._costly_guards else tuple(charges)

    def _with_guards(self, own: list[Charge], call: Call, tool: Tool, can_wait: bool) -> tuple[Charge, ...]:
        """A call pays for its `after` guards at once, or it could run and then have its result withheld."""
        charges = {each.sum: each for each in own}
        for name in filter(self._costly_guards.__contains__, guards_of(self._catalog, tool, call).after):
            for agent, sum_id, of, asks in self._sums(call.agent_id or "", call.chain, name):
                if of == COST:
                    so_far = charges.get(sum_id)
                    amount = _amount(self._catalog.tools[name].cost)
                    amount = added(amount, (so_far.whole, so_far.trillionths)) if so_far else amount
                    approver = approver_of(tool) if asks and can_wait else None
                    charges[sum_id] = Charge(*amount, agent, sum_id, approver)
        return tuple(charges.values())

    def _list_sums(self, agent_id: str, chain: tuple[str, ...], tool_name: str) -> tuple[_Sum, ...]:
        tool, sums = self._catalog.tools[tool_name], dict[str, _Sum]()
        for agent, budget in _budgets_of(self._catalog, agent_id, chain):
            if covers(budget, tool):
                sum_id = budget.sum_id(agent)
                if budget.then == "approval":
                    sums[sum_id] = _Sum(agent, sum_id, budget.of, approver_of(tool))
                else:
                    sums.setdefault(sum_id, _Sum(agent, sum_id, budget.of, None))
        return tuple(sums.values())


def model_sums(catalog: Catalog, agent_id: str, chain: tuple[str, ...]) -> dict[str, str]:
    """The sums that the agent's model counts in, each with its owner. It counts as the tool `agent.NAME`."""
    return {
        budget.sum_id(agent): agent
        for agent, budget in _budgets_of(catalog, agent_id, chain)
        if budget.of == COST and matches(budget.tools or ("*",), AGENT_PREFIX + agent_id)
    }


def _budgets_of(catalog: Catalog, agent_id: str, chain: tuple[str, ...]) -> list[tuple[str, Budget]]:
    known = (name for name in dict.fromkeys((agent_id, *chain)) if name in catalog.agents)
    return [(name, budget) for name in known for budget in catalog.agents[name].budgets]


def covers(budget: Budget, tool: Tool) -> bool:
    if tool.name.startswith(BUILT_IN_PREFIX):  # a spent budget must not hide the results that it paid for
        return False
    if budget.tools:
        return matches(budget.tools, tool.name)
    return budget.of in (COST, CALLS) or argument_schema(tool, budget.of) is not None


def unmatched(catalog: Catalog, budget: Budget) -> list[str]:
    """The budget's globs that match no tool, or without globs, its argument if no tool has that."""
    models = [AGENT_PREFIX + name for name in catalog.agents if budget.of == COST]
    names = [*models, *(name for name, tool in catalog.tools.items() if covers(budget, tool))]
    if not budget.tools:
        return [] if names else [budget.of]
    return [glob for glob in budget.tools if not any(matches((glob,), name) for name in names)]


def argument_schema(tool: Tool, path: str) -> schemas.Schema | None:
    """Of an argument, or of a field inside one such as `payment.amount`; None if the tool has none."""
    found = tool.input_schema
    definitions = {key: found[key] for key in found.keys() & {"$defs", "definitions"}}
    for step in path.split("."):
        if (inner := schemas.properties(found).get(step)) is None:
            return None
        found = definitions | (inner if isinstance(inner, dict) else {})  # so that its references resolve
    return found


def _argument(value: Any, path: str) -> Any:
    for step in path.split("."):
        if not isinstance(value, dict) or holds_lookalike(value, step):
            return None
        value = value.get(step)
    return value


def _amount(value: Any) -> tuple[int, int]:
    """A missing amount is not taken for 0, since it could be a refund in full."""
    if type(value) in (int, float):
        return _number(value) if value >= 0 else _UNCOUNTABLE
    return fixed_point(Decimal(value)) if type(value) is str and _DECIMAL.fullmatch(value) else _UNCOUNTABLE


@lru_cache(maxsize=1024)
def _number(value: float) -> tuple[int, int]:
    """By its shortest digits, which are the ones that the caller wrote."""
    return fixed_point(Decimal(repr(value)))
