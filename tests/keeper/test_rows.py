import json
import os
import subprocess
import time

import msgspec
import pytest

from reach_workers.calls import Call
from reach_workers.events import Event
from reach_workers.results.audit import SensitiveValues, safe_text
from tests.keeper.support import event
from tests.store.support import sql
from tests.support.fleet import eventually
from tests.support.programs import need

CARD = "4111 1111 1111 1111"


def test_a_row_and_its_log_line_tell_the_whole_story_with_nothing_private(each_site):
    arguments = {"order_id": "SO-2025-0003", "password": "open sesame", "note": f"card {CARD}"}
    call = {"arguments": arguments, "sensitive": ("password",), "user_id": "dana", "roles": ("support",)}
    call |= {"trace_id": "chat-1", "step": 2, "cost": 0.25, "approval": "user"}
    run = {"wait_ms": 7, "run_ms": 12, "worker": "w1", "actor": "root", "result_bytes": 22}
    each_site.publish(
        event("ran", call=call, preview='{"echo":"open sesame"}', at=1_760_000_000_000, **run),
        event("refused", error=("Forbidden", f"No: 'open sesame', {CARD}."), call=call),
        event("refused", "rejected", call=call, detail={"reason": f"open sesame is weak, as is {CARD}"}),
        Event(event="limits_changed", actor="root", detail={"tool": "orders.get", "concurrency": 3}),
    )
    keeper = each_site.keeper()
    ran, refused, rejected, change = each_site.stored()

    expected = run | {
        "call_id": "ran",
        "trace_id": "chat-1",
        "step": 2,
        "agent_id": "bot",
        "user_id": "dana",
        "roles": ["support"],
        "tool_name": "orders.get",
        "decision": "approval",
        "rule": "scope order.read",
        "arguments": {"order_id": "SO-2025-0003", "password": "[masked]", "note": "card [masked]"},
        "status": "success",
        "executed": "yes",
        "preview": '{"echo":"[masked]"}',
        "attempts": 1,
        "cost": 0.25,
    }
    assert expected.items() <= ran.items()
    assert (refused["decision"], refused["error_type"], refused["cost"]) == ("deny", "Forbidden", None)
    assert rejected["detail"] == {"reason": "[masked] is weak, as is [masked]"}
    assert change["detail"] == {"tool": "orders.get", "concurrency": 3}
    assert each_site.store.reveal("ran", "root")["arguments"] == arguments

    assert keeper.stop() == 0
    assert expected.items() <= keeper.log("audit")[0].items()
    table = str([tuple(row) for row in sql(each_site.database_url, "SELECT * FROM audit_events")])
    for private in ("sesame", CARD):
        assert private not in table + keeper.log_file.read_text()


def test_an_awkward_event_neither_blocks_the_stream_nor_vanishes(each_site):
    def with_text(call_id, text):
        return msgspec.json.encode(event(call_id, call={"arguments": {"a": "@"}})).replace(b'"@"', text)

    each_site.publish(
        event("nul", call={"user_id": "a\0b", "arguments": {"\0": "\0"}}, error=("ToolError", "\0")),
        with_text("surrogate", rb'"\ud800 \ud83d\ude00 \\ud800"'),
        with_text("not-utf8", b'"\xff"'),
        with_text("big", b"1" + b"0" * 40),
        with_text("endless", b"1e999"),
        event("slow", run_ms=10**30, wait_ms=-1, at=10**25, call={"cost": 3}),
        event("long" * 2000),
        b'{"event": "finished", "call": {"call_id": "wrong-form", "tool_name": ["hunter2"]}}',
        with_text("deep", b"[" * 100_000 + b"]" * 100_000),
        b"not JSON: hunter2",
        event("fine", call={"arguments": {"a": '"]},\\'}}),
    )
    each_site.publish(event("last"))
    keeper = each_site.keeper()
    stored = each_site.stored()

    by_id = {each["call_id"]: each for each in stored}
    unreadable = [each["call_id"] for each in stored if each["event"] == "unreadable"]
    assert (len(stored), unreadable[:3], len(unreadable)) == (12, ["endless", "wrong-form", "deep"], 4)
    assert (by_id["nul"]["user_id"], by_id["nul"]["arguments"]) == ("a\\u0000b", {"\0": "\0"})
    assert by_id["surrogate"]["arguments"] == {"a": "\\ud800 😀 \\ud800"}
    assert by_id["big"]["arguments"] == {"a": 10**40}
    assert "hunter2" not in json.dumps(stored)
    assert each_site.store.reveal(unreadable[3], "root")["arguments"] == "not JSON: hunter2"
    assert each_site.store.verify()["ok"]
    assert keeper.metric("reach_audit_unreadable_total") == [4]
    assert (keeper.stop(), len(keeper.log("audit"))) == (0, 12)


@pytest.mark.parametrize(
    ("arguments", "text", "expected"),
    [
        ({"pin": 4821, "id": "A-17"}, "4821 is wrong for A-17", "[masked] is wrong for A-17"),
        ({"pin": 4821.0}, "got 4821", "got [masked]"),
        ({"pin": 'say "hi" twice'}, r'{"a":"say \"hi\" twice"}', '{"a":"[masked]"}'),
        ({"pin": "a b/c&d=e"}, "GET /x?p=a+b%2Fc%26d%3De failed", "GET /x?p=[masked] failed"),
        (
            {"pin": "correct horse battery"},
            "'CORRECT HOR…attery' is too long",
            "'[masked]…[masked]' is too long",
        ),
        ({"pin": "芝麻开门"}, "口令芝麻开门不对", "口令[masked]不对"),
        ({"deep": [{"pin": {"x": ["swordfish"]}}]}, "not swordfish!", "not [masked]!"),
        ({"body": '{"pin": "swordfish", "to": "Lisbon"}'}, "swordfish in Lisbon", "[masked] in Lisbon"),
        ('{"pin": "swordfish"', "swordfish?", "[masked]?"),
        ({"pin": "swordfish"}, "." * 297 + "swo", "." * 297 + "[masked]"),
        ({"pin": "swordfish" * 1000}, "anything", "[masked]"),
        ({"other": "swordfish"}, "swordfish", "swordfish"),
    ],
)
def test_a_sensitive_value_does_not_reappear_in_a_text(arguments, text, expected):
    call = Call(call_id="c", tool_name="t", arguments=arguments, sensitive=("pin",))
    assert safe_text(text, call, 1000) == expected


def test_old_rows_go_only_when_retention_is_set(site):
    now = int(time.time() * 1000)
    site.publish(event("old", at=now - 40 * 86_400_000), event("recent", at=now - 86_400_000))
    keeper = site.keeper()
    site.stored()
    keeper.stop()
    assert site.stored_ids() == ["old", "recent"]
    site.keeper(AUDIT_DAYS="30")
    eventually(lambda: site.stored_ids() == ["recent", None])
    assert site.store.verify()["ok"]


def test_a_keeper_whose_clock_is_a_year_ahead_keeps_recent_rows(site):
    now = int(time.time() * 1000)
    site.publish(event("old", at=now - 100 * 86_400_000), event("recent", at=now - 1000))
    keeper = site.keeper()
    site.stored()
    keeper.stop()
    ahead = [need("faketime"), "--exclude-monotonic", "-m", "-f", "+365d", "env"]
    variables = dict(
        line.split("=", 1)
        for line in subprocess.check_output(ahead, text=True, env={"PATH": os.defpath}).splitlines()
    )
    site.env |= {name: variables[name] for name in ("LD_PRELOAD", "FAKETIME", "FAKETIME_DONT_FAKE_MONOTONIC")}
    keeper = site.keeper(AUDIT_DAYS="90").ready()
    assert int(keeper.log()[0]["time"][:4]) > time.gmtime(now / 1000 - 86_400).tm_year
    eventually(lambda: "old" not in site.stored_ids())
    assert "recent" in site.stored_ids()


def test_a_value_is_hidden_while_any_call_has_it():
    call = Call(call_id="c", tool_name="t", arguments={"pin": "4711"}, sensitive=("pin",))
    values = SensitiveValues()
    shown = []
    for forms in [values.add(call), values.add(call)]:
        shown.append(values.hidden_in("pin 4711"))
        values.remove(forms)
    assert [*shown, values.hidden_in("pin 4711")] == ["pin [masked]", "pin [masked]", "pin 4711"]
