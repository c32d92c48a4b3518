"""`agent.<name>`: pauses, crashes, hand-offs and conversations."""

import json

import pytest

from reach_workers.errors import RegistryError
from reach_workers.registry.loading import read_registry
from reach_workers.testing.model import Failure, ScriptedReply, use
from tests.agent.world import MODEL_KEY
from tests.support.fleet import eventually
from tests.support.processes import sandboxes_of


def refund(amount, tag="a"):
    return use("orders.refund", tag=tag, amount=amount)


def echo(asked):
    return asked.results[-1]


def error_in(result):
    return json.loads(result.data["answer"])["error"]


def test_a_rejection_and_an_expiry_wake_the_run(world):
    world.models["openai"].play(refund(90), use("orders.credit", tag="a"), "Neither went through.")
    paused = world.ask("openai")
    world.decide(paused, approve=False, reason="Too much.")
    assert world.end_of(paused).data["answer"] == "Neither went through."
    errors = [json.loads(each)["error"]["type"] for each in world.models["openai"].asked[2].results]
    assert (errors, world.paths()) == (["Rejected", "Expired"], [])
    world.assert_nothing_is_left()


def test_the_caller_sees_each_approval_in_turn_however_long_they_take(world):
    model, client = world.models["openai"], world.fleet.client("openai")
    model.play([refund(90, "a"), refund(91, "b")], "Both are paid.")
    first = world.ask("openai")
    world.decide(first)
    world.shop.wait_for("a")
    second = client.wait(first.call_id, 0)
    assert second.status == "need_approval" and second.approval_url != first.approval_url
    # As when more than 15 minutes pass between the two decisions.
    eventually(lambda: world.fleet.redis.delete(f"reach:done:{first.approval_url.rpartition('/')[2]}"))
    world.decide(second)
    assert world.end_of(first).data["answer"] == "Both are paid."
    assert model.asked[1].results == ['{"tag":"a"}', '{"tag":"b"}']
    assert world.paths() == ["/refund"] * 2


def test_a_paused_run_holds_no_permit_and_its_cancellation_withdraws_the_approval(world):
    world.models["openai"].play(refund(90), "Hello.")
    paused = world.ask("openai")  # whose concurrency is 1
    assert world.ask("openai").data["answer"] == "Hello."
    assert world.fleet.client("openai").cancel(paused.call_id).error.type == "Cancelled"
    assert world.gateway.client(person="root").approvals() == []
    world.assert_nothing_is_left()


def test_a_run_outlives_its_worker_without_repeating_a_write(world):
    def crash(_):
        world.worker.kill()
        return "Never heard."

    model = world.models["openai"]
    model.play(use("messages.send", tag="a"), crash, "Sent once.")
    client = world.fleet.client("openai")
    call_id = client.submit("agent.openai", {"message": "Send it."})
    world.worker.wait(60)
    world.worker = world.fleet.worker()
    result = client.wait(call_id, 60)
    assert (result.data["answer"], result.attempts, world.paths()) == ("Sent once.", 2, ["/message"])
    world.assert_nothing_is_left()


def test_a_run_whose_sandbox_dies_in_mid_write_gets_that_writes_result(world):
    def agent_sandboxes():
        children = sandboxes_of(world.worker)
        return [each for each in children if any("jiter" in one.path for one in each.memory_maps())]

    world.models["openai"].play(use("orders.ship", tag="a"), echo)
    client = world.fleet.client("openai")
    call_id = client.submit("agent.openai", {"message": "Ship it."})
    world.shop.wait_for("a")
    for sandbox in agent_sandboxes():
        sandbox.kill()
    eventually(lambda: client.wait(call_id, 0).attempts == 2, 60)
    world.shop.release()
    assert (client.wait(call_id, 60).data["answer"], world.paths()) == ('{"tag":"a"}', ["/ship"])


def test_a_models_failure_is_a_result_without_its_key(world):
    world.models["openai"].play(use("messages.send", tag="a"), Failure(401, f"Wrong key {MODEL_KEY}."))
    result = world.ask("openai")
    assert (result.error.type, result.executed, result.error.retryable) == ("UpstreamError", "yes", False)
    assert "messages.send" in result.error.message
    assert MODEL_KEY not in f"{result} {world.trace(result.trace_id)}"


def test_the_next_turn_knows_what_a_failed_run_did(world):
    model = world.models["openai"]
    model.play(use("messages.send", tag="a"), Failure(), "It was sent already.")
    for message in ("Send it.", "Try again."):
        world.ask("openai", message, conversation_id="after-a-failure")
    assert "Calls that succeeded: messages.send" in json.dumps(model.asked[2].body)


def test_a_run_that_hit_a_budget_is_an_error_to_its_parent_and_in_the_audit(world):
    hand_off = use("agent.billing", message="Refund it.")
    world.models["openai"].play(hand_off, hand_off, "It is not finished.")
    world.models["billing"].play(refund(5), ScriptedReply("All is done and", cut_off=True))
    result = world.ask("openai")
    first, second = map(json.loads, world.models["openai"].asked[2].results)
    assert (first["error"]["type"], first["executed"]) == ("ToolError", "yes")
    assert first["error"]["message"].startswith("The run stopped before it was finished")
    assert "max_output_tokens" in str(first) and "orders.refund" in str(first)
    assert "would do it again" in second["error"]["message"] and world.paths() == ["/refund"]
    rows = [each for each in world.trace(result.trace_id) if each["tool_name"] == "agent.billing"]
    assert [each["status"] for each in rows] == ["error"]


def test_tokens_and_cost_are_reported_and_audited(world):
    world.models["openai"].play(use("orders.get", tag="a"), "Shipped.")
    result = world.ask("openai")
    assert (result.data["tokens"], result.data["cost"]) == (240, pytest.approx(0.0008))
    assert sum(row["cost"] or 0 for row in world.trace(result.trace_id)) == pytest.approx(0.0008)


@pytest.mark.parametrize(
    ("caller", "user", "call", "complaint"),
    [
        ("careful", "dana", refund(1), "which 'careful' lacks"),
        ("bot", "dana", use("messages.send", tag="a"), "which 'billing' lacks"),
        ("bot", "eve", refund(1), "which the user lacks"),
        ("careful", "dana", use("ops.restart", tag="a"), "dangerous_tools of 'careful'"),
        ("careful", "dana", use("agent.openai", message="You do it."), "which 'careful' lacks"),
        ("openai", "dana", use("agent.openai", message="You do it."), "The work came from 'openai'"),
    ],
)
def test_a_hand_off_never_widens_permissions(world, caller, user, call, complaint):
    model = world.models["billing"]
    model.play(call, echo)
    error = error_in(world.ask("billing", caller=caller, user=user))
    assert error["type"] == "Forbidden" and complaint in error["message"]
    assert call.name not in model.asked[0].tools and world.paths() == []


@pytest.mark.parametrize(
    ("caller", "amount", "status"),
    [
        ("billing", 90, "success"),
        ("openai", 20, "success"),
        ("openai", 90, "need_approval"),
        ("bot", 1, "need_approval"),
    ],
)
def test_auto_approve_counts_only_if_every_agent_in_the_chain_has_it(world, caller, amount, status):
    world.models["billing"].play(refund(amount), "Paid.")
    result = world.ask("billing", caller=caller)
    assert (result.status, len(world.paths())) == (status, status == "success")
    world.fleet.client(caller).cancel(result.call_id)


def test_a_tool_below_a_hand_off_is_held_to_the_chains_auto_approve_too(world):
    call = use("misc.delegate", tool="orders.refund", arguments={"tag": "a", "amount": 90})
    world.models["billing"].play(call, echo)
    assert error_in(world.ask("billing", caller="openai"))["type"] == "Forbidden"
    assert world.paths() == []


def test_approving_a_run_does_not_approve_its_calls(world):
    world.models["billing"].play(refund(500), "Paid.")
    client = world.fleet.client("bot")
    asked = client.call("agent.billing", {"message": "Pay."}, user="dana", require_confirmation=True)
    world.decide(asked)
    eventually(lambda: client.wait(asked.call_id, 0).approval_url, 60)
    assert client.cancel(asked.call_id).error.type == "Cancelled" and world.paths() == []


def test_a_run_below_a_tool_cannot_pause(world):
    world.models["billing"].play(refund(500), echo)
    arguments = {"tool": "agent.billing", "arguments": {"message": "Pay."}}
    assert "cannot wait" in world.fleet.client().call("misc.delegate", arguments, user="dana").data
    world.assert_nothing_is_left()


def test_calling_an_agent_takes_its_scope_and_a_user_that_it_acts_for(world):
    assert "needs scope" in world.ask("billing", caller="stranger", user=None).error.message
    assert "'billing' may not act for" in world.ask("billing", caller="bot", user="sam").error.message
    assert not world.models["billing"].asked


def test_a_run_cannot_read_the_results_of_another(world):
    other = world.fleet.client("billing").call("orders.get", {"tag": "private"}, user="dana")
    world.models["billing"].play(use("reach.read_result", call_id=other.call_id), echo)
    assert "private" not in world.ask("billing", caller="careful").data["answer"]


def test_a_conversation_is_private_to_its_caller_and_user(world):
    def heard(message, **who):
        model.play("Noted.")
        world.ask("billing", message, conversation_id="one", **who)
        return model.asked[0].said

    model = world.models["billing"]
    heard("My code is 7.")
    assert heard("What is it?") == ["My code is 7.", "What is it?"]
    assert heard("What is it?", user="lee") == heard("What is it?", caller="bot") == ["What is it?"]


def test_a_conversation_is_bounded_and_expires(world):
    redis = world.fleet.redis
    before = set(redis.keys("reach:conversation:*"))
    world.models["billing"].play(*["Noted."] * 7)
    for number in range(7):
        assert (
            world.ask("billing", f"{number} {'word ' * 6000}", conversation_id="long").data["answer"]
            == "Noted."
        )
    (key,) = set(redis.keys("reach:conversation:*")) - before
    assert redis.llen(key) == 4 and 0 < redis.ttl(key) <= 86_400


def bindings_of(folder, agent):
    (folder / "agents.yaml").write_text(f"agents:\n  helper: {{{agent}}}\n")
    return read_registry(folder, {}).parts["agent:helper"].resolve()


def test_an_agents_sandbox_has_only_its_models_key_and_host(tmp_path):
    (binding,) = bindings_of(tmp_path, "model: 'anthropic:any'")
    assert (binding.sandbox.secrets, binding.sandbox.network) == (
        ("ANTHROPIC_API_KEY",),
        ("api.anthropic.com:443",),
    )


@pytest.mark.parametrize(
    ("agent", "complaint"),
    [
        ("model: gpt", "openai:NAME or anthropic:NAME"),
        ("instructions: Help.", "an agent with a `model`"),
        ("model: 'openai:any', max_cost: 1", "input_price"),
        ("model: 'openai:any', max_step: 1", "max_steps"),
    ],
)
def test_a_wrong_agent_is_refused_with_its_place(tmp_path, agent, complaint):
    with pytest.raises(RegistryError, match=f"agents.yaml:2: .*{complaint}"):
        bindings_of(tmp_path, agent)


@pytest.mark.parametrize("caller", ["fleet", "own process"])
def test_the_audit_has_no_sensitive_argument_that_a_request_or_answer_repeats(world, caller):
    model, request = world.models["openai"], "Check the order, then text him the code tulip-harbor."
    calls = use("orders.get", tag="a"), use("messages.send", tag="a", text="tulip-harbor or maple-quartz")
    model.play(*calls, "I sent tulip-harbor, and maple-quartz as a spare.")
    ended = world.ask("openai", request) if caller == "fleet" else world.agent(model).run(request)
    assert "maple-quartz" in (ended.data["answer"] if caller == "fleet" else ended.answer)
    rows = [dict(row) | {"sealed": None} for row in world.trace(ended.trace_id)]
    assert "tulip" not in str(rows) and "quartz" not in str(rows)
    (told,) = (json.loads(row["detail"]) for row in rows if row["event"] == "run_ended")
    assert told["request"].startswith("Check the order, then text him the code") and "spare" in told["answer"]


def test_an_agent_without_sensitive_tools_tells_its_request_at_the_start(world, model):
    model.play("Hello.")
    run = world.agent(model, reach=world.fleet.client("stranger")).run("Good morning")
    assert json.loads(world.trace(run.trace_id)[0]["detail"])["request"] == "Good morning"
