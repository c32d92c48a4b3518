"""What the tests of budgets share."""

import time

import pytest

from tests.fleet.support import AGENT

# Anything passes as `amount`, so that only the budget stands between a call and the upstream.
ANY_AMOUNT = {
    "type": "object",
    "properties": {name: {} for name in ("amount", "order_id", "tag", "hold", "sleep")},
}


def budget(most, **fields):
    return {"tools": ["pay"], "of": "amount", "max": most, "per": "day"} | fields


def agent(*budgets, **fields):
    return AGENT | {"budgets": budgets} | fields


def used(fleet, name, of=None):
    return next(
        each.used
        for each in fleet.ledger("status").budgets
        if each.agent == name and of in (None, each.budget.of)
    )


@pytest.fixture(autouse=True)
def off_the_hour():
    """A period must not end in the middle of a test."""
    if (left := 3600 - time.time() % 3600) < 30:
        time.sleep(left)
