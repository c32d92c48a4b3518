"""A run that has no answer yet, or never gets one, says truly which of its calls have run."""

import json

from reach_workers.testing.model import Failure, use
from tests.mcp_server import support as mcp
from tests.support.fleet import eventually

SEND = use("messages.send", tag="sent")


def refund(tag="refund"):
    return use("orders.refund", tag=tag, amount=500)


def test_a_pause_after_a_write_names_the_write_and_so_does_its_cancellation(world):
    world.models["openai"].play(SEND, refund())
    paused = world.ask("openai")
    assert (paused.status, paused.executed, world.paths()) == ("need_approval", "yes", ["/message"])
    assert json.loads(paused.for_model())["next"].startswith("Calls that have run: messages.send. A person")

    gateway = world.gateway
    fetched = gateway.http.get(f"/v1/calls/{paused.call_id}", headers=gateway.headers("openai")).json()
    assert fetched["summary"] == "Calls that have run: messages.send."

    cancelled = world.fleet.client("openai").cancel(paused.call_id)
    assert (cancelled.error.type, cancelled.executed) == ("Cancelled", "yes")
    assert "messages.send" in cancelled.for_model() and "orders.refund" not in cancelled.for_model()


def test_the_command_line_names_the_write_too(world):
    world.models["openai"].play(SEND, refund())
    ran = world.fleet.run(
        "call", "agent.openai", '{"message": "Help."}', "--agent", "openai", "--user", "dana"
    )
    assert ran.returncode == 3
    assert "Calls that have run: messages.send. A person must approve" in ran.stderr
    world.fleet.client("openai").cancel(json.loads(ran.stdout)["call_id"])


def test_an_mcp_client_is_told_of_the_write_too(world):
    caller = {"agent": "openai", "headers": {"Reach-User": "dana"}}
    world.models["openai"].play(SEND, refund())
    answer = mcp.call(world.gateway, "agent.openai", {"message": "Help."}, **caller)
    world.fleet.client("openai").cancel(answer["_meta"]["call_id"])
    assert "Calls that have run: messages.send." in mcp.text(answer)
    assert "Nothing has run" not in json.dumps(answer)

    caller["capabilities"] = mcp.TASKS
    world.models["openai"].play(SEND, refund())
    task = {"taskId": mcp.call(world.gateway, "agent.openai", {"message": "Help."}, **caller)["taskId"]}
    said = eventually(lambda: mcp.rpc(world.gateway, "tasks/get", task, **caller).get("statusMessage"))
    mcp.rpc(world.gateway, "tasks/cancel", task, **caller)
    assert said.startswith("Calls that have run: messages.send.")


def test_a_pause_before_any_call_says_that_nothing_has_run(world):
    world.models["openai"].play(refund())
    paused = world.ask("openai")
    assert paused.executed == "no" and "Nothing has run" in paused.for_model()
    assert world.fleet.client("openai").cancel(paused.call_id).executed == "no"


def test_a_call_that_is_approved_during_the_pause_counts(world):
    client = world.fleet.client("openai")
    world.models["openai"].play([refund("a"), refund("b")])
    paused = world.ask("openai")
    world.decide(paused)
    eventually(lambda: "Calls that have run: orders.refund." in client.wait(paused.call_id, 0).for_model())
    assert client.cancel(paused.call_id).executed == "yes"


def test_a_write_by_an_agent_further_down_counts(world):
    world.models["openai"].play(use("agent.billing", message="Pay."))
    world.models["billing"].play(use("orders.refund", tag="small", amount=5), refund())
    paused = world.ask("openai")
    assert (paused.executed, paused.summary) == ("yes", "Calls that have run: orders.refund.")
    world.fleet.client("openai").cancel(paused.call_id)


def test_a_run_that_fails_after_a_rejection_has_executed_nothing(world):
    world.models["openai"].play(refund(), Failure(401))
    paused = world.ask("openai")
    world.decide(paused, approve=False)
    ended = world.end_of(paused)
    assert (ended.error.type, ended.executed, world.paths()) == ("UpstreamError", "no", [])


def test_a_run_that_is_cancelled_in_mid_write_names_both_kinds_of_call(world):
    client = world.fleet.client("openai")
    world.models["openai"].play(SEND, use("orders.ship", tag="held"))
    call_id = client.submit("agent.openai", {"message": "Ship it."})
    world.shop.wait_for("held")
    assert client.wait(call_id, 0).summary == (
        "Calls that have run: messages.send. Calls that may have run: orders.ship."
    )
    client.cancel(call_id)
    ended = client.wait(call_id, 60)
    world.shop.release()
    assert (ended.error.type, ended.executed) == ("Cancelled", "yes")
    assert "Calls that have run: messages.send. Calls that may have run: orders.ship." in ended.for_model()
    world.assert_nothing_is_left()
