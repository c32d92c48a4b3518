"""Whatever the released version stored, today's code carries on.

The release is driven only through its commands and HTTP. Then every process stops, Redis restarts from its
file, and today's code takes over.
"""

import json
import sqlite3
import subprocess
from contextlib import closing
from types import SimpleNamespace

import pytest

from reach_workers import Agent
from reach_workers.testing.model import ScriptedReply, use
from tests.support.fleet import eventually
from tests.support.gateway import Gateway, bearer

pytestmark = pytest.mark.timeout(600)  # the first test may have to install the release

NEED_APPROVAL = {
    "orders.refund": {"tag": "refund"},
    "credits.grant": {"tag": "credit"},
    "pets.addPet": {"tag": "pet"},
    "stock.set": {"item": "hat", "count": 7},
    "notes.write": {"path": "second.txt", "content": "Approved later."},
}
LOCAL_RUN = """
import os, sys
from reach_workers import Agent, Reach

with Reach(agent="assistant") as reach:
    agent = Agent(reach, f"{sys.argv[1]}:scripted", base_url=os.environ["MODEL_URL"])
    print(agent.run("Refund.", user="dana").checkpoint)
"""


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def fleet(request, deploy):
    with deploy(request.param) as fleet:
        worker, keeper = fleet.worker(), fleet.keeper()
        holders = {"bot": "--agent", "assistant": "--agent", "dana": "--person", "root": "--person"}
        fleet.keys = {name: fleet.reach("keys", "create", kind, name) for name, kind in holders.items()}
        gateway = Gateway(fleet)
        eventually(lambda: gateway.http.get("/readyz").is_success)
        fleet.before = store_state(fleet, gateway)
        for process in (gateway.process, worker):
            fleet.stop(process)
        eventually(lambda: not fleet.events())
        fleet.before.audit = fleet.reach("audit", "export").splitlines()
        fleet.stop(keeper)
        fleet.before.unstored = json.loads(fleet.run("call", "nothing", "--agent", "bot", "--json").stdout)
        fleet.server.stop()

        fleet.upgrade()
        fleet.start_redis()
        fleet.keeper()
        fleet.worker()
        fleet.gateway = Gateway(fleet)
        fleet.bot, fleet.dana = (fleet.gateway.client(key=fleet.keys[name]) for name in ("bot", "dana"))
        yield fleet


def store_state(fleet, gateway):
    def call(tool, arguments, expected="success", agent="bot", **fields):
        reply = gateway.post_call(tool, arguments, key=fleet.keys[agent], user_id="dana", **fields).json()
        assert reply["status"] == expected, json.dumps(reply)
        return reply["call_id"]

    before = SimpleNamespace()
    before.sent = call("messages.send", {"tag": "once"}, req_id="message-1")
    before.read = call("credits.double", {"points": 21})
    for _ in range(3):
        call("reports.make", {})
    call("memory.remember", {"text": "Dana wears size 39."})
    fleet.reach("memory", "add", "handbook")
    before.approvals = {tool: call(tool, each, "need_approval") for tool, each in NEED_APPROVAL.items()}

    fleet.model.play("Hello, Dana.", use("messages.send", tag="run"), use("orders.refund", tag="run"))
    call("agent.assistant", {"message": "I am Dana.", "conversation_id": "c"}, agent="assistant")
    request = {"message": "Tell me, then refund.", "conversation_id": "c"}
    before.run = call("agent.assistant", request, "need_approval", agent="assistant")
    before.checkpoints = {}
    for provider in ("openai", "anthropic"):
        calls = [use("orders.refund", tag=provider)]
        fleet.model.play(ScriptedReply("One moment.", calls, thinking="She is owed it."))
        command = [fleet.python, "-c", LOCAL_RUN, provider]
        before.checkpoints[provider] = subprocess.check_output(command, cwd=fleet.root, env=fleet.env)

    before.revoked = fleet.reach("keys", "create", "--agent", "bot")
    fleet.reach("keys", "revoke", before.revoked)
    fleet.reach("limits", "set", "credits.double", "--user-rate-limit", "1/h")
    fleet.reach("pause", "orders.get")
    before.waiting = [
        call("orders.get", {"tag": f"waited {n}"}, "pending", wait=0, max_wait=3600) for n in range(5)
    ]
    return before


def approve(fleet, tag):
    (waiting,) = (each for each in fleet.dana.approvals() if each.arguments.get("tag") == tag)
    fleet.dana.approve(waiting.call_id)


def test_waiting_calls_stay_paused_and_then_run_once(fleet):
    assert fleet.bot.wait(fleet.before.waiting[0], 0.5).status == "pending"
    fleet.reach("resume", "orders.get")
    tags = [f"waited {n}" for n in range(5)]
    assert [fleet.bot.wait(each, 60).data["tag"] for each in fleet.before.waiting] == tags
    assert sorted(each.tag for each in fleet.shop.seen(path="/orders")) == tags


def test_waiting_approvals_of_every_kind_of_tool_can_be_given(fleet):
    results = {}
    for tool, call_id in fleet.before.approvals.items():
        fleet.dana.approve(call_id)
        results[tool] = fleet.bot.wait(call_id, 60)
    assert {tool: each.error for tool, each in results.items()} == dict.fromkeys(NEED_APPROVAL)
    assert [len(fleet.shop.seen(tag)) for tag in ("refund", "credit", "pet")] == [1, 1, 1]
    assert results["credits.grant"].data == {"points": 10, "for": "dana"}
    assert (fleet.root / "notes" / "second.txt").read_text() == "Approved later."
    with closing(sqlite3.connect(fleet.warehouse)) as database:
        assert database.execute("SELECT count FROM stock").fetchall() == [(7,)]


def test_a_repeated_req_id_gets_the_first_call(fleet):
    again = fleet.bot.call("messages.send", {"tag": "once"}, user="dana", req_id="message-1")
    assert (again.call_id, again.data) == (fleet.before.sent, {"tag": "once"})
    assert len(fleet.shop.seen("once")) == 1


def test_a_result_can_still_be_fetched(fleet):
    assert fleet.bot.wait(fleet.before.read, 0).data == 42


def test_a_used_up_rate_limit_stays_used_up(fleet):
    assert fleet.bot.call("reports.make", {}).error.type == "RateLimited"


def test_an_override_still_applies(fleet):
    first, second = (fleet.bot.call("credits.double", {"points": 1}, user="eve") for _ in range(2))
    assert (first.data, second.error.type) == (2, "RateLimited")


def test_a_paused_run_goes_on_with_its_conversation_and_repeats_no_call(fleet):
    fleet.model.play("Told and refunded.")
    approve(fleet, "run")
    result = fleet.gateway.client(key=fleet.keys["assistant"]).wait(fleet.before.run, 60)
    assert result.data["answer"] == "Told and refunded."
    assert [each.path for each in fleet.shop.seen("run")] == ["/messages", "/refunds"]
    assert fleet.model.asked[0].results == ['{"tag":"run"}'] * 2
    assert "Hello, Dana." in json.dumps(fleet.model.asked[0].body)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_checkpoint_that_a_program_kept_resumes_with_its_thinking(fleet, provider):
    fleet.model.play("Refunded.")
    approve(fleet, provider)
    agent = Agent(fleet.client("assistant"), f"{provider}:scripted", base_url=fleet.model.url)
    assert agent.resume(fleet.before.checkpoints[provider], approval_wait=60).answer == "Refunded."
    assert len(fleet.shop.seen(provider)) == 1
    assert "She is owed it." in json.dumps(fleet.model.asked[-1].body)


def test_a_revoked_key_stays_revoked(fleet):
    statuses = [
        fleet.gateway.http.get("/v1/tools", headers=bearer(key)).status_code
        for key in (fleet.keys["bot"], fleet.before.revoked)
    ]
    assert statuses == [200, 401]


def test_notes_and_documents_are_found(fleet):
    def best(query):
        return fleet.bot.call("memory.search", {"query": query}, user="dana").data["results"][0]["text"]

    assert best("What size does Dana wear?") == "Dana wears size 39."
    assert "thirty days" in best("Can shoes be returned?")


def test_the_audit_keeps_its_rows_and_its_chain_goes_on(fleet):
    new = fleet.bot.call("credits.double", {"points": 2})
    eventually(lambda: not fleet.events())
    rows = [json.loads(line) for line in fleet.reach("audit", "export").splitlines()]
    for earlier, row in zip(map(json.loads, fleet.before.audit), rows, strict=False):
        assert earlier.items() <= row.items()
    later = [row["call_id"] for row in rows[len(fleet.before.audit) :] if row["event"] == "finished"]
    assert later.count(fleet.before.unstored["call_id"]) == later.count(new.call_id) == 1
    fleet.reach("audit", "verify")
    refund = fleet.before.approvals["orders.refund"]
    assert (
        '"amount": 50' in fleet.run("audit", "reveal", refund, env={"REACH_KEY": fleet.keys["root"]}).stdout
    )
