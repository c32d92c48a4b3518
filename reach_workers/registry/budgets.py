"""An agent's `budgets` in the registry, and the checks that refuse one which could not work."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, PlainValidator, model_validator

from reach_workers.admission.budgets import argument_schema, covers
from reach_workers.catalog import schemas
from reach_workers.catalog.budgets import CALLS, COST, DECIMAL_PLACES, Budget, Each, Period, Then
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, AgentPolicy, Catalog, Tool
from reach_workers.catalog.names import matches
from reach_workers.registry.documents import advice, near_miss
from reach_workers.registry.fields import (
    Entry,
    Words,
    any_case,
    as_list,
    checked_name,
    field,
    invalid,
    matching,
    number,
    written_as,
)


def _maximum(value: Any) -> Decimal:
    found = number(value)
    written = str(value).strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", written):
        raise ValueError("must be written without a '.' before three digits, which may mean thousands")
    # From the text where it can, since a float has room for only 15 digits.
    exact = Decimal(written if re.fullmatch(r"[0-9]+\.[0-9]+", written) else repr(found)).normalize()
    if not exact.is_finite() or exact < 0:
        raise ValueError("must be a number that is not negative")
    if exact != round(exact, DECIMAL_PLACES):
        raise ValueError(f"must have at most {DECIMAL_PLACES} decimal places")
    return Decimal(f"{abs(exact):f}")


Counted = Annotated[
    str, matching(r"\S+", "cost, calls or the name of an argument"), AfterValidator(checked_name)
]
Maximum = Annotated[Decimal, PlainValidator(_maximum, json_schema_input_type=float)]
_PERIODS = any_case(hourly="hour", daily="day", weekly="week", monthly="month")


class BudgetEntry(Entry):
    of: Counted = field(..., "What it adds up: cost, calls, or a numeric argument such as amount.")
    max: Maximum = field(..., "The most in one period.")
    per: Annotated[Period, _PERIODS] = field(..., "The period, by the calendar in UTC.")
    tools: Words = field((), "Globs of the only tools that it counts.")
    each: Annotated[Each, any_case()] = field("agent", "With user, every user has a sum of their own.")
    then: Annotated[Then, any_case()] = field("refuse", "With approval, a call past it waits for a person.")

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if "tools" in self.source and not self.tools:
            raise invalid("`tools` is empty; remove it to count every tool", "tools")
        if self.of == CALLS and self.max % 1:
            raise invalid("must be a whole number of calls", "max")
        return self


def _without_rivals(budgets: tuple[Budget, ...]) -> tuple[Budget, ...]:
    """Two budgets may share a sum only so that the lower asks a person and the higher refuses."""
    for position, budget in enumerate(budgets):
        for other in (each for each in budgets[:position] if each.sum_id("") == budget.sum_id("")):
            if other.then == budget.then:
                raise invalid("an earlier budget counts the same; keep one", position)
            asking, refusing = (other, budget) if other.then == "approval" else (budget, other)
            if asking.max >= refusing.max:
                raise invalid("the budget with `then: approval` must have the lower `max`", position, "max")
    return budgets


Budgets = Annotated[
    tuple[Annotated[Budget, written_as(BudgetEntry)], ...],
    BeforeValidator(as_list),
    AfterValidator(_without_rivals),
]


def budget_problems(
    agent: AgentPolicy, catalog: Catalog, complete: bool
) -> Iterator[tuple[tuple[int, str], str]]:
    """Each with the position and key of the budget. Unless `complete`, some tools are not loaded."""
    for position, budget in enumerate(agent.budgets):
        tools = [tool for tool in catalog.tools.values() if covers(budget, tool)]
        unknown = [glob for glob in budget.tools if not any(matches((glob,), tool.name) for tool in tools)]
        for glob in unknown:
            if glob.startswith(BUILT_IN_PREFIX):
                yield (position, "tools"), f"no budget counts the built-in tools, such as {glob!r}"
            elif complete and not _may_be_another_teams(glob, agent, catalog):
                yield (position, "tools"), f"{glob!r} matches no tool; {advice(glob, catalog.tools)}"
        all_known = complete and not unknown and bool(budget.tools or not agent.team)
        if problem := _why_uncountable(budget, tools, catalog, all_known):
            yield (position, "of"), problem


def _may_be_another_teams(glob: str, agent: AgentPolicy, catalog: Catalog) -> bool:
    """A registry is checked alone. The platform's shows that it means a team's tool by naming its scope."""
    roles = catalog.team(agent.team).roles
    scopes = (*agent.scopes, *(scope for role in agent.roles for scope in roles.get(role, ())))
    own = {name.partition(".")[0] for name in catalog.tools}
    if near_miss(glob, list(catalog.tools)) or glob.partition(".")[0] in own - {"agent"}:
        return False
    return bool(agent.team) or matches(tuple(each for each in scopes if each != "*"), glob)


def _why_uncountable(budget: Budget, tools: list[Tool], catalog: Catalog, all_known: bool) -> str | None:
    if budget.of == CALLS:
        return None
    if budget.of == COST:
        free = budget.tools and all_known and not any(tool.cost or tool.agent for tool in tools)
        return "none of the budget's tools has a `cost`, so it would count nothing" if free else None
    if not tools and all_known:
        names = {name for tool in catalog.tools.values() for name in schemas.properties(tool.input_schema)}
        return f"no tool has an argument {budget.of!r}; {advice(budget.of, [COST, CALLS, *sorted(names)])}"
    for tool in tools:
        if (schema := argument_schema(tool, budget.of)) is None:
            near = near_miss(budget.of, [COST, CALLS, *schemas.properties(tool.input_schema)])
            cure = f"did you mean {near!r}?" if near else "name only the `tools` that have it"
            return f"{tool.name} has no argument {budget.of!r}; {cure}"
        if not _may_be_number(schema):
            return f"the argument {budget.of!r} of {tool.name} is not a number, so it cannot be added up"
    return None


def _may_be_number(schema: Any) -> bool:
    stated = (layer.get("type", ()) for layer in schemas.layers(schema))
    types = {name for each in stated for name in ([each] if isinstance(each, str) else each)}
    return not (types - {"null"}) or not types.isdisjoint(("number", "integer"))
