"""Whole jobs on the real fleet, with a scripted model behind each provider's real SDK."""

import json

import pytest

from reach_workers import ReachError
from reach_workers.testing.model import use
from tests.agent.world import MODEL_KEY, PROVIDERS, World
from tests.support.fleet import eventually

pytestmark = pytest.mark.parametrize("provider", PROVIDERS)

NOTIFY = [use("orders.get", tag="a"), use("messages.send", tag="a", text="door code 471100"), "I told her."]
STEP = ["routed", "model_decided"]


@pytest.mark.parametrize("way", ["redis", "http", "sandbox"])
def test_checks_an_order_and_notifies(world, provider, way):
    model, request = world.models[provider], "Check my order and text me on +14155550123."
    model.play(*NOTIFY)
    if way == "sandbox":
        result = world.ask(provider, request)
        answer, trace_id = result.data["answer"], result.trace_id
    else:
        reach = world.gateway.client() if way == "http" else None
        run = world.agent(model, provider, reach=reach, api_key=MODEL_KEY).run(request, user="dana")
        answer, trace_id = run.answer, run.trace_id

    assert answer == "I told her."
    assert world.paths() == ["/order", "/message"]
    assert [len(each.results) for each in model.asked] == [0, 1, 2]
    assert {(each.provider, each.key) for each in model.asked} == {(provider, MODEL_KEY)}
    trace = world.trace(trace_id)
    events = ["run_started", *STEP, "finished", *STEP, "finished", *STEP, "run_ended"]
    assert [row["event"] for row in trace] == events + ["finished"] * (way == "sandbox")
    assert {row["user_id"] for row in trace} == {"dana"}
    started, routed, decided = (json.loads(row["detail"]) for row in trace[:3])
    assert "request" not in started  # the agent has a tool with a sensitive argument
    assert "orders.get" in [each["tool"] for each in routed["candidates"]]
    assert decided == {"decision": "call", "calls": ["orders.get"], "input_tokens": 100, "output_tokens": 20}
    assert "4155550123" not in str(trace) and "471100" not in str(trace)
    world.assert_nothing_is_left()


def test_a_refund_pauses_survives_a_restart_and_is_approved(tmp_path, provider):
    with World(tmp_path) as world:
        fleet, model = world.fleet, world.models[provider]
        model.play(use("messages.send", tag="a"), use("orders.refund", tag="a", amount=90), "Refunded.")
        paused = world.ask(provider, "Refund my order.")
        assert paused.status == "need_approval"
        assert fleet.permits().keys() == {b"reach:gate:tool:orders.refund"}  # where it counts as awaiting
        assert not fleet.redis.keys("reach:running:*")

        world.worker.kill()
        world.keeper.kill()
        fleet.kill_redis()
        fleet.start_redis()
        assert fleet.client(provider).wait(paused.call_id, 0).approval_url == paused.approval_url
        assert world.decide(paused).error is None
        fleet.keeper()
        fleet.worker()

        assert world.end_of(paused).data["answer"] == "Refunded."
        assert world.paths() == ["/message", "/refund"]
        assert len(model.asked) == 3
        refund = [row for row in world.trace(paused.trace_id) if row["tool_name"] == "orders.refund"]
        assert [row["event"] for row in refund] == ["approval_requested", "approved", "finished"]
        world.assert_nothing_is_left()


def test_the_fix_after_a_diagnosis_needs_an_admin(world, provider):
    world.models[provider].play(use("ops.logs", tag="a"), use("ops.restart", tag="a"), "It runs again.")
    paused = world.ask(provider, "Why is the checkout down?")
    with pytest.raises(ReachError, match="an admin other than its user"):
        world.decide(paused, "dana")
    assert world.paths() == ["/logs"]
    world.decide(paused, "root")
    assert world.end_of(paused).data["answer"] == "It runs again."
    assert world.paths() == ["/logs", "/restart"]


def test_a_hand_off_keeps_the_user_and_the_trace_through_a_pause(world, provider):
    front, billing = world.models[provider], world.models["billing"]
    front.play(use("agent.billing", message="Refund order a."), lambda asked: f"Billing: {asked.results[0]}")
    billing.play(use("orders.refund", tag="a", amount=500), "Paid back.")
    paused = world.ask(provider, "I want my money back.")
    (waiting,) = eventually(world.gateway.client(person="dana").approvals)
    assert (waiting.agent_id, waiting.tool_name) == ("billing", "orders.refund")
    assert paused.approval_url.endswith(waiting.call_id)
    assert not world.fleet.redis.keys("reach:running:*")
    world.decide(paused)

    assert "Paid back." in world.end_of(paused).data["answer"]
    assert billing.asked[0].said == ["Refund order a."]
    calls = {row["tool_name"]: row for row in world.trace(paused.trace_id) if row["event"] == "finished"}
    assert calls["orders.refund"]["parent_id"] == calls["agent.billing"]["call_id"]
    assert calls["agent.billing"]["parent_id"] == paused.call_id
    assert {row["user_id"] for row in calls.values()} == {"dana"}
    world.assert_nothing_is_left()
