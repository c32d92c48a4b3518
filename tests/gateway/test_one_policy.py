"""The Redis client, `send_task` and HTTP all meet the same policy."""

import pytest
from celery import Celery

from tests.gateway.bank import error_type, new_tag, park
from tests.support.fleet import eventually

DECISIONS = [
    ("bot", None, "bank.balance", {}, "success"),
    ("bot", "dana", "bank__balance", {}, "success"),
    ("bot", "stranger", "bank.note", {}, "success"),
    ("bot", "dana", "bank.pay", {"amount": 20}, "success"),
    ("bot", "dana", "bank.pay", {"amount": 21}, "need_approval"),
    ("bot", "dana", "bank.pay", {"amount": "lots"}, "ValidationError"),
    ("bot", "dana", "bank.balance", {"invented": 1}, "ValidationError"),
    ("other", "dana", "bank.pay", {"amount": 1}, "need_approval"),
    ("bot", "dana", "bank.lend", {}, "need_approval"),
    ("bot", "dana", "bank.close", {}, "need_approval"),
    ("other", "dana", "bank.close", {}, "Forbidden"),
    ("other", "erin", "bank.balance", {}, "Forbidden"),
    ("reader", None, "bank.note", {}, "Forbidden"),
    ("reader", "dana", "bank.balance", {}, "Forbidden"),
    ("bot", "vic", "bank.note", {}, "Forbidden"),
    ("bot", "dana", "bank.review", {}, "Forbidden"),
    ("bot", "mona", "bank.review", {}, "success"),
    ("bot", None, "bank.balanse", {}, "NotFound"),
    ("nobody", None, "bank.balance", {}, "Unauthorized"),
]


@pytest.fixture(scope="module")
def celery(bank):
    with Celery(broker=bank.fleet.url, backend=bank.fleet.url, set_as_current=False) as app:
        yield app


def decision(envelope):
    return envelope["status"], envelope["error"], envelope["executed"], envelope["tool_name"]


@pytest.mark.parametrize(("agent", "user", "tool", "arguments", "expected"), DECISIONS)
def test_every_way_of_calling_gives_the_same_decision(bank, celery, agent, user, tool, arguments, expected):
    trace, tags = new_tag(), [new_tag() for _ in range(3)]
    first, second, third = (arguments | {"tag": tag} for tag in tags)
    direct = bank.fleet.client(agent).call(tool, first, user=user, trace_id=trace).to_dict()
    over_http = bank.post_call(tool, second, key=bank.key(agent), user_id=user, trace_id=trace)
    request = {"tool_name": tool, "arguments": third, "agent_id": agent, "user_id": user, "trace_id": trace}
    queue = tool.replace("__", ".").replace("balanse", "balance")
    task = celery.send_task("reach.call", kwargs=request, queue=f"reach.{queue}")

    assert (direct["error"] or {}).get("type", direct["status"]) == expected
    assert (over_http.status_code, decision(over_http.json())) == (200, decision(direct))
    if expected != "need_approval":
        assert decision(task.get(20)) == decision(direct)
    rows = eventually(lambda: len(found := bank.fleet.audit("trace_id = ?", trace)) == 3 and found)
    assert len({(row["event"], row["decision"], row["rule"], row["agent_id"]) for row in rows}) == 1
    assert [len(bank.upstream.seen(tag)) for tag in tags] == [int(expected == "success")] * 3


def test_no_agent_can_read_or_cancel_anothers_call(bank, celery):
    parked, _ = park(bank)
    ended = bank.post_call("py.echo", {"value": "private"}).json()["call_id"]
    for call_id in (parked, ended):
        for client in (bank.fleet.client("other"), bank.client("other"), bank.client(person="root")):
            assert client.wait(call_id, 0).error.type == client.cancel(call_id).error.type == "NotFound"
        for tool in ("reach.read_result", "reach.wait_result"):
            request = {"tool_name": tool, "arguments": {"call_id": call_id}, "agent_id": "other"}
            by_task = celery.send_task("reach.call", kwargs=request, queue=f"reach.{tool}").get(20)
            by_http = bank.client("other").call(tool, {"call_id": call_id})
            assert by_task["error"]["type"] == by_http.error.type == "NotFound"
    assert bank.client().wait(parked, 0).status == "need_approval"


@pytest.mark.parametrize("agent", ["bot", "other", "root"])
def test_no_agent_can_approve_anything(bank, celery, agent):
    call_id, tag = park(bank)
    headers = bank.headers(agent)
    for method, path in [
        ("GET", "/v1/approvals"),
        ("GET", f"/v1/approvals/{call_id}"),
        ("POST", f"/v1/approvals/{call_id}/approve"),
        ("POST", f"/v1/approvals/{call_id}/reject"),
        ("GET", f"/approvals/{call_id}"),
        ("POST", f"/approvals/{call_id}"),
        ("GET", "/v1/audit"),
        ("GET", f"/v1/traces/{call_id}"),
    ]:
        assert bank.http.request(method, path, headers=headers).status_code == 403, path
    for claim in (
        {"approval": None},
        {"parent_approved": True},
        {"token_roles": ["manager"]},
        {"call_id": call_id},
    ):
        request = {"tool_name": "bank.pay", "arguments": {"tag": tag}, "agent_id": agent, **claim}
        assert error_type(bank.http.post("/v1/reach", json=request, headers=headers)) == "ValidationError"
        assert (
            celery.send_task("reach.call", kwargs=request, queue="reach.bank.pay").get(20)["status"]
            == "error"
        )
    assert bank.client().wait(call_id, 0).status == "need_approval"
    assert not bank.upstream.seen(tag)
    attempts = bank.fleet.audit("event = 'decision_refused' AND detail LIKE ?", f"%{call_id}%")
    assert [row["actor"] for row in attempts] == [f"agent:{agent}"] * 2


@pytest.mark.parametrize("holder", [{"agent": "other"}, {"person": "root"}])
def test_a_name_that_contradicts_the_key_is_refused_and_audited_under_the_keys(bank, holder):
    arguments = {"amount": 1, "pin": "opensesame"}
    response = bank.post_call("bank.pay", arguments, key=bank.key(**holder), agent_id="bot", user_id="dana")
    assert (response.status_code, error_type(response)) == (200, "Forbidden")
    [row] = bank.fleet.audit("call_id = ?", response.json()["call_id"])
    assert (row["agent_id"], row["user_id"]) == (holder.get("agent"), holder.get("person", "dana"))
    assert row["rule"] == "contradicts the credential"
    assert "amount" in row["arguments"] and "opensesame" not in row["arguments"]
