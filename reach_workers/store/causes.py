"""Whose failure a failed call is. The console and the report both go by this one table.

A cause is worked out from the columns of an audit row, and is not stored. So the rows of earlier releases
have one too, and the chain's format does not depend on it.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from sqlalchemy import ColumnElement, and_, case

from reach_workers.results.summary import json_text
from reach_workers.store.tables import events

Cause = Literal["model", "policy", "tool", "fleet", "cancelled"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
# Only these say something about a tool's health. The rest are a caller's mistake or a person's choice.
FAILURES: tuple[Cause, ...] = ("tool", "fleet")
PAUSED_DETAIL = json_text({"paused": True})  # of a call that expired because its tool was paused


def upstream_detail(status: int) -> str:
    """The `detail` of a row whose upstream refused the request with this HTTP status."""
    return json_text({"upstream_status": status})


class _CauseRule(NamedTuple):
    cause: Cause
    errors: tuple[str, ...]
    columns: dict[str, Any] = {}  # noqa: RUF012 - never changed


# The first rule that matches decides. Any other error is the fleet's.
_RULES = (
    _CauseRule("model", ("ValidationError", "NotFound", "Conflict")),
    _CauseRule("model", ("UpstreamError",), {"detail": upstream_detail(400)}),
    _CauseRule("model", ("UpstreamError",), {"detail": upstream_detail(422)}),
    # Before any attempt, these two are about the arguments' size and the registry's limits.
    _CauseRule("model", ("TooLarge",), {"attempts": 0}),
    _CauseRule("policy", ("RateLimited",), {"attempts": 0}),
    _CauseRule("policy", ("Unauthorized", "Forbidden", "Rejected", "OverBudget")),
    _CauseRule("policy", ("Expired",), {"decision": "approval", "actor": None}),  # nobody approved it
    _CauseRule("policy", ("Expired",), {"detail": PAUSED_DETAIL}),
    _CauseRule("tool", ("ToolError", "UpstreamError", "Timeout", "CircuitOpen", "RateLimited", "TooLarge")),
    _CauseRule("cancelled", ("Cancelled",)),
)


def cause_of(error_type: str, column: Callable[[str], Any]) -> Cause:
    """The cause of one row's error. `column` gives the row's value in a column."""
    for rule in _RULES:
        if error_type in rule.errors and all(column(name) == value for name, value in rule.columns.items()):
            return rule.cause
    return "fleet"


def is_refusal(row: dict[str, Any]) -> bool:
    """Whether a failed row, as `AuditStore.search` returns it, is no failure of the tool or the fleet."""
    stored = row | {"detail": row["detail"] and json_text(row["detail"])}
    return cause_of(row["error_type"], stored.get) not in FAILURES


def _matches(rule: _CauseRule) -> ColumnElement[bool]:
    equal = (events.c[name] == value for name, value in rule.columns.items())
    return and_(events.c.error_type.in_(rule.errors), *equal)


CAUSE = case(*((_matches(rule), rule.cause) for rule in _RULES), else_="fleet")  # `cause_of`, as SQL
