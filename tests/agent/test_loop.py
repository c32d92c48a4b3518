"""The loop itself, in the test's process."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_workers import Agent, ReachError
from reach_workers.testing.model import Failure, ScriptedReply, ToolUse, use
from tests.agent.world import MODEL_KEY, PROVIDERS
from tests.support.upstream import most_at_once

LOOK = use("orders.get", tag="a")
either = pytest.mark.parametrize("provider", PROVIDERS)


def details(world, run, event):
    return [json.loads(row["detail"]) for row in world.trace(run.trace_id) if row["event"] == event]


@either
def test_text_is_streamed_as_it_comes(world, model, provider):
    model.play(LOOK, answer := "订单 a 已发货 📦, and it arrives on Monday.")
    seen = []
    world.agent(model, provider).run("Where is order a?", on_progress=seen.append)
    pieces = [each.message for each in seen if each.kind == "text"]
    assert len(pieces) > 1 and "".join(pieces) == answer
    assert [each.message for each in seen if each.kind == "result"] == ["orders.get: success"]


async def test_an_async_client_gives_an_awaitable_run(world, model):
    model.play(LOOK, "Shipped.")
    async with world.fleet.async_client() as reach:
        assert (await world.agent(model, reach=reach).run("Where is order a?")).answer == "Shipped."


def test_a_small_catalog_is_offered_whole(world, model):
    model.play("Hello.")
    world.agent(model, reach=world.fleet.client("small")).run("Hello")
    assert sorted(model.asked[0].tools) == ["messages__send", "orders__get"]


def test_a_large_catalog_is_routed_and_can_be_searched(world, model):
    model.play(use("reach.search_tools", query="forecast rain"), "Done.")
    world.agent(model).run("Refund my order")
    first, second = (each.tools for each in model.asked)
    assert first[0] == "orders__refund" and first[-1] == "reach__search_tools"
    assert "misc__weather" not in first and second[0] == "misc__weather"
    assert all(3 <= len(tools) - 1 <= 8 for tools in (first, second))


def test_a_near_tie_has_the_model_ask_a_question(world, model):
    model.play("The trip or the booking?", "Shall I?")
    agent = world.agent(model, reach=world.fleet.client("travel"))
    agent.run("cancel it")
    agent.run("cancel my trip")
    assert ["ask one short question" in each.system for each in model.asked] == [True, False]


@either
def test_calls_run_side_by_side_three_at_most(world, model, provider):
    held = [use("orders.get", tag=tag, hold=1) for tag in "012"]
    model.play([*held, *(use("orders.get", tag=tag) for tag in "34")], "Done.")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(world.agent(model, provider).run, "Check five orders.")
        world.shop.wait_for(count=3)
        time.sleep(0.1)  # for a fourth, should one be on its way
        world.shop.release()
        running.result()
    assert most_at_once(world.shop.log) == 3
    assert [json.loads(each)["tag"] for each in model.asked[1].results] == list("01234")


def test_mistakes_go_back_to_the_model(world, model):
    broken = ToolUse("orders__get", '{"tag": ')
    model.play([use("order.get"), use("orders.get", id="a"), broken], "", LOOK, "Shipped.")
    run = world.agent(model).run("Where is order a?")
    errors = [json.loads(each)["error"] for each in model.asked[1].results]
    assert [each["type"] for each in errors] == ["NotFound", "ValidationError", "ValidationError"]
    assert "orders.get" in errors[0]["suggestions"]
    assert "Your reply was empty" in model.asked[2].said[-1]
    assert (run.answer, world.paths()) == ("Shipped.", ["/order"])


def test_the_same_failing_call_is_not_repeated_endlessly(world, model):
    world.shop.script["gone"] = [(404, {})] * 9
    model.play(*[use("orders.get", tag="gone")] * 9)
    run = world.agent(model).run("Where is it?")
    assert (run.stopped_by, len(world.shop.log), len(model.asked)) == ("repetition", 2, 4)


def test_a_model_that_stutters_makes_its_write_once(world, model):
    model.play(*[[use("messages.send", tag="a")] * 3] * 5)
    assert world.agent(model).run("Send it.").stopped_by == "repetition"
    assert world.paths() == ["/message"]


def test_a_write_whose_fate_is_unknown_is_not_repeated(world, model):
    world.shop.script["lost"] = [(0, {})]
    model.play(*[use("messages.send", tag="lost")] * 2, "I am not sure that it was sent.")
    world.agent(model).run("Send it.")
    assert world.paths() == ["/message"]
    assert "may have taken effect" in model.asked[2].results[1]


@pytest.mark.parametrize(
    ("options", "limit", "steps"),
    [
        ({}, "max_steps", 10),
        ({"max_tokens": 25_000}, "max_tokens", 3),
        ({"max_cost": 0.15, "input_price": 10}, "max_cost", 2),
        ({"context_tokens": 200, "max_output_tokens": 100}, "context_tokens", 0),
    ],
)
def test_a_stop_names_the_budget_that_was_hit(world, model, options, limit, steps):
    model.play(*[ScriptedReply(calls=[LOOK], tokens=(10_000, 0))] * 12)
    run = world.agent(model, **options).run("Watch order a.")
    assert (run.status, run.stopped_by, len(model.asked)) == ("stopped", limit, steps)
    assert limit in run.answer


def test_the_time_budget_stops_a_slow_model(world, model):
    model.play(lambda _: time.sleep(3) or "Too late.")
    assert world.agent(model, max_seconds=0.5).run("Hurry.").stopped_by == "max_seconds"


@either
def test_no_call_is_made_from_a_reply_that_did_not_end(world, model, provider):
    send = [use("messages.send", tag="a")]
    endings = ["refusal", "content_filter", "pause_turn", "schema_enforcement_failed", "error"]
    early = [ScriptedReply("So far", send, ending=each) for each in endings]
    model.play(ScriptedReply(calls=send, cut_off=True), ScriptedReply("So far", send, broken=True), *early)
    agent = world.agent(model, provider)
    assert agent.run("Send it.").stopped_by == "max_output_tokens"
    assert agent.run("Send it.").status == "error"
    for ending in endings:
        run = agent.run("Send it.")
        assert (run.status, run.tokens) == ("error", 120) and ending in run.error
    assert world.paths() == []


@either
def test_arguments_that_the_model_left_open_are_not_completed_for_it(world, model, provider):
    model.play(ToolUse("messages__send", '{"tag": "a", "text": "Pay 1'), "Sorry.")
    run = world.agent(model, provider).run("Send it.")
    assert (run.calls[0].error, run.status, world.paths()) == ("ValidationError", "done", [])


@either
def test_a_stream_that_breaks_before_any_text_is_asked_for_again(world, model, provider):
    send = use("messages.send", tag="a")
    model.play(ScriptedReply(calls=[send], broken=True), send, ScriptedReply("Sent.", cached=80))
    run = world.agent(model, provider).run("Send it.")
    assert (run.answer, run.input_tokens, world.paths()) == ("Sent.", 200, ["/message"])


@either
def test_thinking_goes_back_even_when_the_loop_changes_what_came_before(world, model, provider):
    calls = [use("reach.search_tools", query="rain"), *(use("orders.get", tag=each) for each in "abc")]
    model.play(*(ScriptedReply("Next.", [each], thinking=f"I need {each.name}.") for each in calls), "Done.")
    assert world.agent(model, provider).run("Refund my order").answer == "Done."
    assert json.dumps(model.asked[-1].body).count("I need") == 4
    assert sum(bool(each.problem) for each in model.asked) == (provider == "anthropic")


@either
def test_a_run_whose_model_failed_can_be_resumed(world, model, provider):
    model.play(use("messages.send", tag="a"), Failure(401, f"Wrong key {MODEL_KEY}."), "Sent.")
    agent = world.agent(model, provider, api_key=MODEL_KEY)
    failed = agent.run("Send it.")
    assert "401" in failed.error and MODEL_KEY not in failed.checkpoint
    assert (agent.resume(failed).answer, world.paths()) == ("Sent.", ["/message"])


@either
def test_a_long_run_is_summarised_and_reminded_of_its_goal(world, model, provider):
    model.play(*(use("misc.report", rows=100 + number) for number in range(8)), "Done.")
    agent = world.agent(model, provider, context_tokens=6000, max_output_tokens=500)
    run = agent.run("Compare eight sales reports.")
    last = model.asked[-1]
    assert run.status == "done" and 1 <= len(last.results) < 8
    assert sum(map(len, last.results)) <= 0.4 * 5500 * 3
    assert run.calls[0].call_id in last.said[0] and "row 0" not in last.system
    assert "Compare eight sales reports." in last.said[-1]
    sizes = details(world, run, "compressed")
    assert sizes and all(each["tokens_after"] < each["tokens_before"] for each in sizes)


def test_a_summary_keeps_every_write_and_the_ids_and_amounts_within_long_texts(world, model):
    prose = "Thank you for your patience with this. " * 30
    write = use("messages.send", text=f"{prose} We owe you 1,250.50 EUR. {prose}", tag="RF-90817")
    reads = [use("misc.report", rows=100 + number) for number in range(14)]
    model.play("Noted.", ScriptedReply(f"{prose} The ticket is T-4417.", [write]), *reads, "Done.")
    agent = world.agent(model, context_tokens=5000, max_output_tokens=500, max_steps=20)
    first = agent.run(f"{prose * 4} My account is AC-5521. {prose * 4}")
    assert agent.run("Compare the sales reports.", after=first).status == "done"
    assert any("T-4417" in each.said[0] for each in model.asked)
    summary = model.asked[-1].said[0]
    assert "earlier ones are left out" in summary and len(summary) < 4000
    assert all(fact in summary for fact in ("messages.send", "RF-90817", "1,250.50 EUR", "AC-5521"))


def test_a_result_that_was_cut_can_be_read_further(world, model):
    def read_on(asked):
        call_id = asked.results[0].partition("call_id ")[2].split()[0]
        return use("reach.read_result", call_id=call_id, path="[149]")

    model.play(use("misc.report", rows=150), read_on, "Done.")
    world.agent(model, context_tokens=2600, max_output_tokens=100).run("Build the sales report.")
    assert "row 149" not in model.asked[1].results[0] and "reach__read_result" in model.asked[1].tools
    assert "row 149" in model.asked[2].results[-1]


def test_stages_pass_on_only_their_summaries(world, model):
    calls = [use("orders.get", tag="raw-detail"), use("messages.send", tag="already-sent")]
    model.play(calls, "It is late.", "Sorry for the delay.")
    run = world.agent(model, stages=["Find the facts.", "Write the reply."]).run("Handle the complaint.")
    (opening,) = model.asked[2].said
    assert run.answer == "Sorry for the delay." and not model.asked[2].results
    assert '"summary":"It is late."' in opening and "Write the reply." in opening
    assert "raw-detail" not in opening and "already-sent" in opening


def test_a_conversation_goes_on_after_a_run_of_the_same_user(world, model):
    model.play("Which order?", "Shipped.")
    agent = world.agent(model)
    first = agent.run("Where is my order?", user="dana")
    with pytest.raises(ValueError, match="another user"):
        agent.run("Order a.", user="lee", after=first)
    agent.run("Order a.", user="dana", after=first, background=["She prefers mornings."])
    earlier, latest = model.asked[1].said
    assert earlier == "Where is my order?" and "She prefers mornings." in latest


@either
def test_json_mode_needs_no_tool_calling(world, model, provider):
    call = {"calls": [{"tool": "orders__get", "arguments": {"tag": "a"}}], "answer": ""}
    model.play("Sure!", f"```json\n{json.dumps(call)}\n```", '{"calls": [], "answer": "Shipped."}')
    run = world.agent(model, provider, json_mode=True).run("Where is order a?")
    assert (run.answer, world.paths()) == ("Shipped.", ["/order"])
    assert not model.asked[0].tools and "orders__get" in model.asked[0].system
    assert ("response_format" in model.asked[0].body) == (provider == "openai")


@either
def test_a_paused_run_resumes_from_its_checkpoint(world, model, provider):
    model.play([use("messages.send", tag="a"), use("orders.refund", tag="a", amount=5)], "Refunded.")
    paused = world.agent(model, provider).run("Refund me.", user="dana")
    assert paused.status == world.agent(model, provider).resume(paused).status == "need_approval"
    world.decide(paused)
    assert world.agent(model, provider).resume(paused.checkpoint).answer == "Refunded."
    assert world.paths() == ["/message", "/refund"]


def test_a_run_can_wait_for_the_decision_and_does_not_ask_twice(world, model):
    def reject(progress):
        if progress.kind == "approval":
            dana.reject(progress.message.rpartition("/")[2], "Too much.")

    dana = world.gateway.client(person="dana")
    model.play(*[use("orders.refund", tag="a", amount=5)] * 2, "It was refused.")
    run = world.agent(model).run("Refund me.", user="dana", approval_wait=30, on_progress=reject)
    first, second = model.asked[2].results
    assert "Too much." in first and "has rejected this very call" in second
    assert (run.status, world.paths(), dana.approvals()) == ("done", [], [])


def test_a_rejection_is_remembered_after_its_result_has_expired(world, model):
    model.play(use("orders.refund", tag="a", amount=5), "It was refused.")
    paused = world.agent(model).run("Refund me.", user="dana")
    call_id = world.decide(paused, approve=False, reason="Too much.").call_id
    assert world.fleet.redis.delete(f"reach:done:{call_id}")
    assert world.agent(model).resume(paused).status == "done"
    assert "Too much." in model.asked[1].results[0]
    assert world.gateway.client(person="dana").approvals() == []
    assert world.fleet.client("stranger").wait(call_id, 0).error.type == "NotFound"


def test_resuming_after_a_crash_repeats_no_write(world, model):
    model.play(use("messages.send", tag="a"), "Sent.", "Sent.")
    saved = []
    world.agent(model).run("Send it.", on_checkpoint=lambda run: saved.append(run.checkpoint))
    before_the_write = next(each for each in saved if '"key"' in each)
    assert '"call_id"' not in before_the_write
    assert world.agent(model).resume(before_the_write).answer == "Sent."
    assert world.paths() == ["/message"]


def test_a_checkpoint_of_a_later_release_is_refused(world, model):
    with pytest.raises(ValueError, match="newer Reach Workers"):
        world.agent(model).resume('{"format": 2, "steps": {"changed": true}}')


def test_a_server_that_wants_the_newer_name_for_the_output_limit_gets_it(world, model):
    model.play(Failure(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."), "Hello.")
    assert world.agent(model).run("Hello").answer == "Hello."
    assert "max_tokens" not in model.asked[1].body and model.asked[1].body["max_completion_tokens"] == 4096


def test_only_twenty_calls_of_one_reply_are_made(world, model):
    model.play([use("orders.get", tag=str(number)) for number in range(100)], "Done.")
    assert world.agent(model).run("Check them all.").status == "done"
    assert len(world.shop.log) == 20 and "at most 20" in model.asked[1].results[-1]


def test_feedback_joins_the_trace(world, model):
    model.play("Hello.")
    run = world.agent(model).run("Hello", user="dana")
    world.fleet.client().feedback(run.trace_id, False, "Call me on +14155550123.", user="dana")
    (feedback,) = details(world, run, "feedback")
    assert feedback["helpful"] is False and "4155550123" not in feedback["comment"]


def test_an_agent_that_may_not_act_fails_before_the_model_is_asked(world, model):
    with pytest.raises(ReachError, match="may not act for"):
        world.agent(model, reach=world.fleet.client("small")).run("Hello", user="lee")
    assert not model.asked


def test_the_providers_key_does_not_go_to_another_server(world, model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", MODEL_KEY)
    model.play("Hello.", "Hello.")
    world.agent(model).run("Hello")
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    Agent(world.fleet.client(), model="openai:scripted").run("Hello")
    assert [each.key for each in model.asked] == ["none", MODEL_KEY]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "gpt"}, "openai:NAME"),
        ({"max_step": 3}, "max_step"),
        ({"max_parallel": 0}, "max_parallel"),
        ({"max_cost": 1}, "input_price"),
        ({"credential_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY"),
    ],
)
def test_wrong_options_are_named(world, model, options, complaint):
    with pytest.raises(ReachError, match=complaint):
        Agent(world.fleet.client(), **{"model": "openai:scripted", "base_url": model.url} | options)
