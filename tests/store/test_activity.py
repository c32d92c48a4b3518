from dataclasses import replace

import pytest

from reach_workers.store import AuditStore, Filters, audit
from reach_workers.store.activity import FLEET, RECENT, WINDOWS
from reach_workers.store.tables import now_ms
from tests.store.support import SECRET, add, call_row, entry, sql

MINUTE, HOUR = 60_000, 3_600_000


def ran(number, ago=0, **columns):
    return call_row(number, **{"at": now_ms() - ago, "attempts": 1, "wait_ms": 10, "run_ms": 30} | columns)


def failed(number, kind, **columns):
    return ran(number, status="error", error_type=kind, error_message=f"Number {number}.", **columns)


def test_calls_are_counted_by_outcome_with_a_recent_example_of_each_error(store):
    refused = [failed(n, "Forbidden", attempts=0, wait_ms=0, run_ms=0) for n in (4, 5, 6)]
    add(store, ran(1), failed(2, "Timeout", run_ms=90), ran(9, event="retried"))
    add(
        store,
        failed(3, "Timeout"),
        *refused,
        ran(7, tool_name="other"),
        failed(8, "NotFound", tool_name=None),
    )
    found = store.activity.histories(["orders.get"], RECENT, now_ms())
    total = found["orders.get"].total
    assert (total.calls, total.succeeded, total.failed, total.refused) == (6, 1, 2, 3)
    assert (total.mean_wait_ms, total.mean_run_ms, total.slowest_ms) == (10, 50, 100)
    errors = [(each.type, each.calls, each.message) for each in found["orders.get"].errors]
    assert errors == [("Timeout", 2, "Number 3."), ("Forbidden", 3, "Number 6.")]
    totals = store.activity.totals(now_ms())
    assert {tool: each.calls for tool, each in totals.items()} == {FLEET: 8, "orders.get": 6, "other": 1}


def test_a_batch_that_two_keepers_store_counts_once(store, database_url):
    with AuditStore(database_url, SECRET) as second:
        for keeper, count in ((store, 2), (second, 3), (store, 3)):
            keeper.append("one", [entry((n, 0), ran(n)) for n in range(1, count + 1)])
    assert store.activity.totals(now_ms())["orders.get"].calls == 3


def test_old_buckets_are_folded_without_loss_and_go_after_a_day(store, database_url):
    ages = [0, 2 * MINUTE, *range(10 * MINUTE, 50 * MINUTE, 10_000), *range(2 * HOUR, 22 * HOUR, MINUTE)]
    for round_number in (1, 2):
        with AuditStore(database_url, SECRET) as keeper:
            rows = [ran(n, ago) for n, ago in enumerate([*ages, 26 * HOUR])]
            keeper.append("one", [entry((round_number, 0), *rows)])
    seen = [
        store.activity.histories(["orders.get"], each, now_ms())["orders.get"] for each in WINDOWS.values()
    ]
    assert [each.total.calls for each in seen] == [4, 484, 2 * len(ages)]
    assert all(sum(step.calls for step in each.steps) == each.total.calls for each in seen)
    [(rows, calls)] = sql(database_url, "SELECT count(*), sum(calls) FROM tool_activity WHERE tool <> ''")
    assert rows < 50 and calls == 2 * len(ages)


@pytest.mark.parametrize("seconds", [0, 60])
def test_browsing_in_slices_finds_each_event_once(store, monkeypatch, seconds):
    monkeypatch.setattr(audit, "_FIRST_SLICE", 7)
    monkeypatch.setattr(audit, "_BROWSE_SECONDS", seconds)
    # Many share a millisecond, and some were stored out of order.
    add(store, *(call_row(n, at=5000 + n // 9 - n % 4, user_id=f"u{n % 3}") for n in range(200)))
    filters, before, seen = Filters(user_id="u1"), None, []
    while True:
        found = audit.browse(store, filters, before, 5)
        seen += found.events
        if not (found.before or found.until):
            break
        filters, before = replace(filters, until=found.until or filters.until), found.before or before
    assert seen == store.search(Filters(user_id="u1"), limit=1000) and len(seen) == 67
