"""Narrowing the audit and the report to a team, in both databases."""

from datetime import UTC, datetime

import pytest

from reach_workers.store import Filters
from reach_workers.store.audit import browse
from tests.store.support import add, call_row


@pytest.fixture(autouse=True)
def rows(store):
    teams = [(None, None), ("billing", "billing"), ("billing", "support"), (None, "support"), ("hr", None)]
    add(store, *(call_row(n, team=own, caller_team=by, cost=1.0 + n) for n, (own, by) in enumerate(teams)))


def numbers(events):
    return sorted(int(each["call_id"].removeprefix("call-")) for each in events)


def test_a_team_has_the_rows_that_it_owns_or_called_for(store):
    assert numbers(store.search(Filters(team="support"))) == [2, 3]
    narrowed = store.of_teams(("billing", "hr"))
    assert numbers(narrowed.export(Filters())) == [1, 2, 4]
    assert numbers(narrowed.search(Filters(team="support"))) == [2]
    assert numbers(browse(narrowed, Filters(globs=((("tool_name",), "orders*"),)), None, 10)[0]) == [1, 2, 4]
    assert narrowed.search(Filters(call_id="call-0")) == store.of_teams(()).search(Filters()) == []
    assert store.verify()["ok"]


def test_a_teams_report_counts_only_its_calls(store):
    report = store.report(datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC), team="billing")
    assert report["calls"] == 2
    assert report["spend"]["by_team"] == [{"name": "support", "cost": 3}, {"name": "billing", "cost": 2}]
