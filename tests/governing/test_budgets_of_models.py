"""What a model costs, in the fleet's loop and the local one, and what agents hand on to each other."""

from decimal import Decimal

import pytest

from reach_workers.agent.local import Agent
from reach_workers.testing.model import Failure, ScriptedModel, ScriptedReply, use
from tests.fleet.support import (
    PATIENCE,
    call_all,
    outcome,
    pointed_at,
    registry,
    write,
)
from tests.governing.budgets import ANY_AMOUNT, agent, budget, off_the_hour, used  # noqa: F401
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway

# A token of the reply costs 0.01, so the longest reply costs 1.
PRICED = {"output_price": 10_000, "max_output_tokens": 100, "recall": False}


def cost(most, **fields):
    return {"of": "cost", "max": most, "per": "day"} | fields


def reply(*calls, tokens=100):
    """It is cut off, as a provider's would be, where the request allows fewer tokens."""

    def answer(request):
        allowed = request.body.get("max_completion_tokens") or request.body["max_tokens"]
        if allowed < tokens:
            return ScriptedReply("Well", tokens=(1, allowed), cut_off=True)
        return ScriptedReply("" if calls else "Done.", calls=list(calls), tokens=(1, tokens))

    return answer


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, shared_api, model):
    agents = {
        "helper": agent(cost(1000), model="openai:x", base_url=model.url, **PRICED),
        "boss": agent(cost(10), budget(5)),
        "crowd": agent(cost(3.5)),
        "short": agent(cost(1.5)),
        "asks": agent(cost(1, then="approval", each="user")),
        "direct": agent(cost(2)),
        "remote": agent(cost(2)),
        "dense": agent(cost(12)),
        "unlucky": agent(cost(5)),
    }
    files = registry(write("pay", input_schema=ANY_AMOUNT, cost=0.5), write("note"), agents=agents)
    with Fleet(tmp_path_factory.mktemp("models"), pointed_at(shared_api, files)) as fleet:
        fleet.worker()
        yield fleet


def ask(fleet, name, **options):
    return fleet.client(name).call("agent.helper", {"message": "Do it."}, **options)


def test_work_that_is_handed_on_counts_for_both_agents(fleet, api, model):
    before = used(fleet, "helper")
    model.play(
        reply(use("pay", amount=4), tokens=30), reply(use("pay", amount=3), tokens=20), reply(tokens=7)
    )
    assert ask(fleet, "boss").status == "success"
    assert "boss's budget of 5 per day" in model.asked[2].results[-1] and len(api.log) == 1
    assert used(fleet, "boss", "cost") == used(fleet, "helper") - before == Decimal("1.07")


def test_runs_at_once_do_not_pass_a_budget(fleet, model):
    model.play(*[reply()] * 20)
    results = call_all(fleet, [("agent.helper", {"message": "Do it."})] * 12, agent="crowd")
    assert sorted(outcome(each)[0] for each in results) == ["OverBudget"] * 9 + ["success"] * 3
    assert used(fleet, "crowd") == Decimal("3.5")


def test_the_last_of_a_budget_pays_for_a_shorter_reply(fleet, model):
    model.play(reply(), reply(tokens=20), reply())
    assert [ask(fleet, "short").status for _ in range(2)] == ["success"] * 2
    error = ask(fleet, "short").error
    assert (error.type, error.retry_after > 0, used(fleet, "short")) == ("OverBudget", True, Decimal("1.5"))
    assert "There is room again at" in error.message
    assert outcome(ask(fleet, "short")) == ("OverBudget", "no") and len(model.asked) == 3


def test_a_run_pauses_at_a_budget_that_asks_and_the_approval_is_for_that_run(fleet, api, model):
    model.play(reply(use("note", tag="a")), reply(use("note", tag="b")), reply())
    paused = ask(fleet, "asks", user="dana")
    assert (paused.status, len(model.asked), used(fleet, "asks")) == ("need_approval", 1, 1)
    assert paused.reasons[0].startswith("The model's next request would pass asks's budget of 1 per day")
    fleet.ledger("decide", paused.call_id, "dana", True)
    assert fleet.client("asks").wait(paused.call_id, PATIENCE).data["answer"] == "Done."
    assert ([each.tag for each in api.log], used(fleet, "asks")) == (["a", "b"], 3)

    again = ask(fleet, "asks", user="dana")
    fleet.ledger("decide", again.call_id, "dana", False)
    assert outcome(fleet.client("asks").wait(again.call_id, PATIENCE)) == ("Rejected", "no")
    assert (len(model.asked), used(fleet, "asks")) == (3, 3)


def test_a_request_that_the_provider_refuses_costs_nothing(fleet, model):
    model.play(Failure(400, "No."))
    assert (outcome(ask(fleet, "unlucky"))[0], used(fleet, "unlucky")) == ("UpstreamError", 0)


@pytest.mark.parametrize("name", ["direct", "remote"])
def test_a_loop_in_your_own_process_is_held_too(fleet, model, name):
    reach = fleet.client(name) if name == "direct" else Gateway(fleet).client(name)
    model.play(reply(use("pay", amount=1)), reply(use("note"), tokens=40), reply())
    run = Agent(reach, "openai:x", base_url=model.url, **PRICED).run("Do it.")
    assert (run.status, run.stopped_by, run.over_budget.type) == ("stopped", "budget", "OverBudget")
    assert (len(model.asked), used(fleet, name)) == (2, Decimal("1.9"))


def test_a_prompt_that_takes_a_token_for_each_byte_does_not_pass_a_budget(fleet, model):
    request = "7" * 6000
    model.play(*[ScriptedReply("Done.", tokens=(len(request) + 500, 1))] * 2)
    local = Agent(fleet.client("dense"), "openai:x", base_url=model.url, input_price=1000, recall=False)
    assert [local.run(request).stopped_by for _ in range(2)] == [None, "budget"]
    assert used(fleet, "dense") == Decimal("6.5")
