import json
from datetime import UTC, datetime

import pytest

from reach_workers.store import AuditStore, Filters
from reach_workers.store.audit import page_query
from tests.store.support import SECRET, START, add, call_row, entry, sql


def calls(events):
    return [int(each["call_id"].removeprefix("call-")) for each in events]


def test_filters_narrow_the_listing(store):
    add(
        store,
        call_row(1, agent_id="bot", user_id="dana"),
        call_row(2, agent_id="bot", tool_name="orders.refund", event="approved"),
        call_row(3, agent_id="other", user_id="dana", status="error", error_type="Forbidden"),
        call_row(4, agent_id="bot", status="error", error_type="Timeout"),
    )
    second = datetime.fromtimestamp(START / 1000 + 2, UTC)
    expected = {
        Filters(): [4, 3, 2, 1],
        Filters(agent_id="bot"): [4, 2, 1],
        Filters(agent_id="bot", user_id="dana"): [1],
        Filters(tool_name="orders.refund"): [2],
        Filters(event="approved"): [2],
        Filters(event="finished"): [4, 3, 1],
        Filters(status="error"): [4, 3],
        Filters(error_type="Timeout"): [4],
        Filters(call_id="call-3"): [3],
        Filters(since=second): [4, 3, 2],
        Filters(until=second.replace(tzinfo=None)): [1],
        Filters(agent_id="' OR 1=1 --"): [],
        Filters(trace_id="\0\ud800"): [],
    }
    assert {filters: calls(store.search(filters)) for filters in expected} == expected


@pytest.mark.parametrize(
    ("filters", "index"),
    [
        (Filters(status="error", error_type="Timeout", agent_id="bot"), "error"),
        (Filters(tool_name="orders.get", agent_id="bot", event="finished"), "tool"),
        (Filters(call_id="call-1", agent_id="bot"), "call"),
        (Filters(trace_id="call-1", agent_id="bot"), "trace"),
    ],
)
def test_sqlite_searches_by_the_narrowest_filter(tmp_path, filters, index):
    AuditStore(url := f"sqlite:///{tmp_path}/audit.db", SECRET).close()
    query = page_query(filters, None, 50, newest_first=True, force_index=True)
    plan = sql(url, f"EXPLAIN QUERY PLAN {query.compile(compile_kwargs={'literal_binds': True})}")
    assert f"INDEX audit_events_{index} (" in str(plan)


def test_pages_neither_skip_nor_repeat_events_of_one_millisecond(store):
    add(store, *(call_row(n, at=START + n // 150) for n in range(450)))
    listed = page = store.search(limit=100)
    while page := store.search(before=page[-1]["seq"], limit=100):
        listed = listed + page
    assert calls(listed) == list(reversed(range(450)))
    assert calls(store.export()) == list(range(450))
    assert store.search(before=-(10**30)) == []
    assert calls(store.search(before=10**30, limit=1)) == [449]


def test_a_trace_holds_an_agents_steps_which_belong_to_no_call(store):
    add(store, call_row(1, event="run_started", call_id=None, trace_id="call-2"), call_row(2))
    assert [each["event"] for each in store.trace("call-2")] == ["run_started", "finished"]


def test_a_trace_holds_its_first_call_and_those_that_joined_it(store):
    add(store, call_row(1), call_row(2), call_row(3, trace_id="call-1"), call_row(4, trace_id="chat"))
    assert calls(store.trace("call-1")) == [1, 3]
    assert calls(store.trace("chat")) == [4]
    assert store.trace("call-4") == []


def test_events_are_ready_for_json_and_hold_nothing_encrypted(store):
    add(store, call_row(0, arguments='{"city":"上海\\t\\\\N"}', roles='["support"]', sealed=b"{}"))
    [event] = json.loads(json.dumps(store.search()))
    assert event["time"] == "2025-10-09T08:53:20.000Z"
    assert (event["arguments"], event["roles"]) == ({"city": "上海\t\\N"}, ["support"])
    assert not {"sealed", "hash"} & set(event)


def test_an_entry_is_stored_once_for_each_life_of_the_stream(store):
    first, second = entry((9, 0), call_row(1)), entry((9, 1), call_row(2))
    assert store.append("one", [first]) == [first]
    assert store.append("one", [first, second]) == [second]
    assert len(store.append("two", [entry((1, 0), call_row(3))])) == 1
    assert store.append("one", [first, second]) == []
    assert calls(store.export()) == [1, 2, 3]
