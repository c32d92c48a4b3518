"""Logs and tool versions beside the audit's chain, in both databases."""

from datetime import UTC, datetime

from tests.store.support import add, call_row, entry, sql


def test_a_log_is_stored_once_and_can_go_before_its_row(store):
    for _ in range(2):  # as after a keeper's crash
        row = call_row(1, attempts=1)
        store.append("epoch", [entry((1, 0), row)], [(row, "a NUL \0\n")])
    assert [each.text for each in store.call_log("call-1").attempts] == ["a NUL \\u0000\n"]
    assert store.prune_logs(datetime.now(UTC)) == 1
    assert store.call_log("call-1").attempts[0].text == "" and store.verify()["ok"]
    assert store.call_log("call-2") is None


def test_the_chain_covers_a_tools_version(store, database_url):
    add(store, call_row(1), call_row(2, tool_version="abc"), call_row(3, tool_version="abc", team="hr"))
    assert store.verify()["ok"]
    sql(database_url, "UPDATE audit_events SET tool_version = CASE seq WHEN 1 THEN 'abc' WHEN 2 THEN 'x' END")
    assert [each["row"] for each in store.verify()["problems"]] == [1, 2, 3]
