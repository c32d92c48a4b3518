"""Budgets as the ledger takes and gives them: their limits, a model's spending, and what is used."""

from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from reach_workers.admission.budgets import model_sums, unmatched
from reach_workers.calls import Call, Result
from reach_workers.catalog.budgets import (
    DECIMAL_PLACES,
    RESERVATION,
    Allowance,
    Budget,
    Reservation,
    fixed_point,
)
from reach_workers.catalog.definitions import Catalog
from reach_workers.errors import Unavailable
from reach_workers.events import Note
from reach_workers.ledger.connection import RedisConnection, run_script

_NEARLY_SPENT = 0.9
_USERS_NAMED = 5
_SAVED_AT_ONCE = 2000


def budget_specs(agent: str, budgets: tuple[Budget, ...]) -> dict[str, Any]:
    """For the agent's limits: each sum by its id, as `lua/budgets.lua` reads it."""
    sums: dict[str, Any] = {}
    for budget in budgets:
        spec: dict[str, Any] = {"per": budget.per, "each_user": budget.each == "user", "budgets": []}
        limit = {"of": budget.of, "max": fixed_point(budget.max), "asks": budget.then == "approval"}
        sums.setdefault(budget.sum_id(agent), spec)["budgets"].append(limit | {"label": budget.label(agent)})
    return {"budgets": sums} if sums else {}


class BudgetStatus(Struct, kw_only=True):
    agent: str
    budget: Budget
    used: Decimal  # in this period; of a budget for each user, by the one who has used the most
    resets_at: int  # milliseconds since 1970
    users: int = 0  # for each user: how many have used any
    top_users: dict[str, Decimal] = {}  # and those who have used the most; "" is the calls without a user
    team: str = ""
    unmatched: list[str] = []  # what it names and no tool in the fleet has, such as a misspelt tool

    @property
    def share(self) -> float:
        return float(self.used / self.budget.max) if self.budget.max else 1.0

    @property
    def state(self) -> str:
        """Empty while it works and has room to spare."""
        notes = [f"no tool matches {', '.join(self.unmatched)}"] if self.unmatched else []
        if self.share >= _NEARLY_SPENT:
            spent = "spent" if self.share >= 1 else "nearly spent"
            notes.append(spent + (" by a user" if self.users else ""))
        return "; ".join(notes)


class SavedAmount(NamedTuple):
    """What one user has used of a sum in one period, as the keeper stores it."""

    sum_id: str
    ends_at: int
    user: str
    amount: str
    changed_at: int  # in microseconds


class BudgetLedger:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def reserve(
        self, catalog: Catalog, agent: str, wanted: Reservation, run: Call | None = None
    ) -> Allowance:
        """Before a request to the agent's model. `run` is the call of `agent.NAME`, in the fleet."""
        if not (sums := model_sums(catalog, agent, _chain(run))):
            return Allowance(wanted.most)
        arguments = _spending(sums, agent, wanted.user_id, wanted.id, max(wanted.least, wanted.most))
        if wanted.most or wanted.least:
            arguments["least"] = _exact(wanted.least)
        if run:
            arguments |= {"run": run.call_id} | ({} if run.via or run.under_tool else {"approver": "user"})
        outcome, *detail = await run_script(self._redis, "spend_on_model", arguments)
        if outcome == b"restoring":
            raise Unavailable("Redis is new or was emptied, and no keeper has restored its budgets yet.")
        if outcome == b"refused":
            return Allowance(error=msgspec.json.decode(b'{"call_id":"",%b}' % detail[0], type=Result).error)
        return Allowance(float(detail[0])) if detail else Allowance(paused=True)

    async def settle(self, catalog: Catalog, agent: str, notes: list[Note], run: Call | None) -> None:
        """Counts what the notes say that the model has cost, whether or not there is room: it is spent."""
        for note in notes:
            reservation = note.detail.pop(RESERVATION, None)
            if (note.cost or reservation) and (sums := model_sums(catalog, agent, _chain(run))):
                arguments = _spending(sums, agent, note.user_id, reservation, note.cost)
                await run_script(self._redis, "spend_on_model", arguments)

    async def status(self, catalog: Catalog) -> list[BudgetStatus]:
        """First those that name something unknown, then the fullest."""
        listed = [(name, each) for name, agent in sorted(catalog.agents.items()) for each in agent.budgets]
        if not listed:
            return []
        arguments = {"sums": [(each.sum_id(name), each.per) for name, each in listed], "users": _USERS_NAMED}
        replies = await run_script(self._redis, "read_budgets", arguments, replicated=False)
        found = []
        for (name, budget), (ends, users, flat) in zip(listed, replies, strict=True):
            top = {user.decode(): _decimal(text) for user, text in zip(flat[::2], flat[1::2], strict=True)}
            used, team = max(top.values(), default=Decimal(0)), catalog.team_of_agent(name)
            found.append(BudgetStatus(agent=name, budget=budget, used=used, resets_at=ends, team=team))
            found[-1].unmatched = unmatched(catalog, budget)
            if budget.each == "user":
                found[-1].users, found[-1].top_users = users, top
        return sorted(found, key=lambda each: (not each.unmatched, -each.share))

    async def unsaved(self, epoch: str, saved: list[SavedAmount]) -> tuple[list[SavedAmount], bool]:
        """Some amounts that have changed, and whether more wait. `saved` are those of the last answer."""
        stored = {
            f"{each.sum_id}:{each.ends_at}:{each.user}": f"{each.changed_at} {each.amount}" for each in saved
        }
        arguments = {"epoch": epoch, "saved": stored, "count": _SAVED_AT_ONCE}
        flat = await run_script(self._redis, "unsaved_budgets", arguments, replicated=False)
        changed = []
        for field, value in zip(flat[::2], flat[1::2], strict=True):
            (sum_id, ends, user), (at, amount) = field.decode().split(":", 2), value.decode().split()
            changed.append(SavedAmount(sum_id, int(ends), user, amount, int(at)))
        return changed, len(changed) == _SAVED_AT_ONCE


def _chain(run: Call | None) -> tuple[str, ...]:
    return (*run.chain, run.agent_id or "") if run else ()


def _spending(sums: dict[str, str], agent: str, user: str | None, name: Any, most: float) -> dict[str, Any]:
    arguments: dict[str, Any] = {"sums": sums, "most": _exact(most)} | ({"user": user} if user else {})
    # With the caller in it, so that nobody can replace another's reservation.
    return arguments | ({"key": msgspec.json.encode([agent, user, str(name)[:256]]).decode()} if name else {})


def _exact(cost: float) -> tuple[int, int]:
    """A product of tokens and prices, without the noise in a float's last digits."""
    return fixed_point(Decimal(f"{cost:.{DECIMAL_PLACES}f}"))


def _decimal(text: bytes) -> Decimal:
    return Decimal(text.decode().rstrip("0").removesuffix("."))
