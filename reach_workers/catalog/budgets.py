"""An agent's budgets, and amounts in the exact form that the ledger adds up."""

from decimal import ROUND_CEILING, Context, Decimal
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from reach_workers.calls import CallError, Name

COST, CALLS = "cost", "calls"  # any other `of` names an argument
DECIMAL_PLACES = 12
LARGEST_MAX = 10**12
RESERVATION = "reservation"  # in a note's detail: the id of the `Reservation` that its cost replaces

Period = Literal["minute", "hour", "day", "week", "month"]
Each = Literal["agent", "user"]
Then = Literal["refuse", "approval"]

_EXACT = Context(prec=40, rounding=ROUND_CEILING)
_ONE: int = 10**DECIMAL_PLACES


class Budget(Struct, frozen=True, kw_only=True, omit_defaults=True):
    of: str
    max: Decimal
    per: Period
    tools: tuple[str, ...] = ()  # globs
    each: Each = "agent"
    then: Then = "refuse"

    def sum_id(self, agent: str) -> str:
        """Names what is added up. Budgets that differ only in `max` or `then` share one sum."""
        counted = [agent, self.of, sorted(set(self.tools)), self.per, self.each]
        return sha256(msgspec.json.encode(counted)).hexdigest()[:16]

    @property
    def subject(self) -> str:
        """Such as "amount of orders.refund"."""
        return f"{self.of} of {', '.join(sorted(set(self.tools)))}" if self.tools else self.of

    @property
    def span(self) -> str:
        return f"per {self.per}" + (" for each user" if self.each == "user" else "")

    def label(self, agent: str) -> str:
        return f"{agent}'s budget of {amount_text(self.max)} {self.span} ({self.subject})"


def fixed_point(amount: Decimal | int) -> tuple[int, int]:
    """The whole part and the trillionths, each of which a double holds exactly.

    Further digits round up, so no amount is too small to count. One above every `max` stays above it.
    """
    return divmod(int(_EXACT.to_integral_value(_EXACT.multiply(min(amount, LARGEST_MAX + 1), _ONE))), _ONE)


def added(one: tuple[int, int], other: tuple[int, int]) -> tuple[int, int]:
    return divmod((one[0] + other[0]) * _ONE + one[1] + other[1], _ONE)


def amount_text(amount: Decimal) -> str:
    return f"{amount.normalize(_EXACT):,f}"


class Reservation(Struct, forbid_unknown_fields=True):
    """Room in the cost budgets for one request to a model. The same `id` again replaces it."""

    id: Name
    least: Annotated[float, Meta(ge=0, description="With less room than this, it is refused.")]
    most: Annotated[float, Meta(ge=0, description="What the request can cost. 0 gives the room back.")]
    user_id: Name | None = None


class Allowance(Struct, omit_defaults=True):
    """The answer to a `Reservation`."""

    granted: Annotated[float, Meta(description="The most that the request may cost.")] = 0
    error: CallError | None = None
    paused: Annotated[bool, Meta(description="Only in the fleet: the run must await approval.")] = False
