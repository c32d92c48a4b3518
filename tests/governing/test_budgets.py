"""Budgets on the calls of tools, on a real fleet. Each test has an agent of its own."""

import json
import re
import urllib.request
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Celery

from reach_workers.devstack.system import free_port
from tests.console.shop import Visitor
from tests.fleet.support import (
    PATIENCE,
    call_all,
    outcome,
    pointed_at,
    read,
    registry,
    write,
)
from tests.governing.budgets import ANY_AMOUNT, agent, budget, off_the_hour, used  # noqa: F401
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples

PAGE = "how-to/budgets.md"
TOOLS = """
    from decimal import Decimal
    from pydantic import BaseModel

    class Payment(BaseModel):
        amount: Decimal

    @tool(level="L2")
    async def wire(payment: Payment):
        return "sent"

    @tool(level="L2", calls=["pay"])
    async def split(ctx, amount: float, parts: int):
        results = [await ctx.call("pay", {"amount": amount / parts}) for _ in range(parts)]
        return [each.error.type if each.error else each.status for each in results]
"""
TRIGGER = {"event": "due", "agent": "triggered", "tool": "pay", "from_event": {"amount": "data.amount"}}
FIVE_MINUTES_AGO = f"{datetime.now(UTC) - timedelta(minutes=5):%M %H} * * *"
SCHEDULE = {"cron": FIVE_MINUTES_AGO, "agent": "scheduled", "tool": "pay", "arguments": {"amount": 6}}
AGENTS = {
    "decimal": agent(budget(0.3)),
    "odd": agent(budget(10)),
    "refunded": agent(budget(100), auto_approve=["pay"]),
    "repeats": agent({"of": "calls", "max": 3, "per": "day"}),
    "costs": agent({"of": "cost", "max": 0.05, "per": "month"}),
    "users": agent(budget(10, each="user")),
    "nested": agent(budget(10)),
    "nested-asks": agent(budget(10, tools=["pay", "split"], then="approval")),
    "inner": agent(budget(1, tools=["wire"], of="payment.amount")),
    "doors": agent(budget(3)),
    "edited": agent(budget(10), {"of": "calls", "max": 100, "per": "day"}),
    "late": agent(),
    "scheduled": agent(budget(10, then="approval")),
    "triggered": agent(budget(10), sends_events=["*"]),
    **{per: agent({"of": "calls", "max": 1, "per": per}) for per in ("hour", "day", "week", "month")},
}


def files(agents=AGENTS):
    pay, refund = write("pay", input_schema=ANY_AMOUNT), write("orders.refund", input_schema=ANY_AMOUNT)
    retried = {"max_retries": 2, "backoff_seconds": 0.01}
    tools = pay, refund, read("look", cost=0.02, retry_policy=retried), read("free")
    manual = {f"manual{number}.yaml": text for number, text in enumerate(examples(PAGE, "yaml"))}
    return (
        registry(
            *tools,
            python=TOOLS,
            agents=agents,
            people={"root": {"admin": True}},
            triggers={"due": TRIGGER},
            schedules={"rent": SCHEDULE},
        )
        | manual
    )


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, shared_api):
    with Fleet(tmp_path_factory.mktemp("budgets"), pointed_at(shared_api, files())) as fleet:
        fleet.metrics_port = free_port(0)
        fleet.spawn("keeper", "--metrics-port", str(fleet.metrics_port))
        fleet.worker()
        fleet.gateway = Gateway(fleet)
        yield fleet


def pay(client, amount, **options):
    return client.call("pay", {"amount": amount}, **options)


def test_the_manual(fleet, api, capsys):
    for code in examples(PAGE, "python"):
        exec(code, {"reach": fleet.gateway.client("support-bot")})
    said, status = (re.sub(r"20\d\d-\d\d-\d\d", "DATE", text) for text in examples(PAGE, "text"))
    assert re.sub(r"20\d\d-\d\d-\d\d", "DATE", capsys.readouterr().out) == "success\n" * 5 + said
    assert len(api.log) == 5
    shown = re.sub(r"20\d\d-\d\d-\d\d", "DATE", fleet.run("status").stdout)
    assert all(line.split() in [each.split() for each in shown.splitlines()] for line in status.splitlines())

    with urllib.request.urlopen(f"http://127.0.0.1:{fleet.metrics_port}/metrics") as page:
        metrics = page.read().decode()
    labels = '{agent="support-bot",budget="cost per month",each="agent",then="refuse"}'
    assert f"reach_budget_used{labels} 0.07\n" in metrics and f"reach_budget_max{labels} 400.0\n" in metrics

    dana = fleet.gateway.client(person="dana")
    (waiting,) = dana.approvals()
    assert "budget of 100 per day" in waiting.reasons[0]
    dana.approve(waiting.call_id)
    assert fleet.client("support-bot").wait(waiting.call_id, PATIENCE).status == "success"
    assert used(fleet, "support-bot", "amount") == 120


def test_a_person_can_pass_the_budget_that_asks_but_not_the_one_that_refuses(fleet, api):
    bot = fleet.client("payout-bot")

    def refund(amount, tag):
        return bot.call("orders.refund", {"amount": amount, "tag": tag}, user="dana")

    first, second, rejected = refund(300, "first"), refund(300, "second"), refund(101, "rejected")
    assert refund(300, "first").call_id == first.call_id  # nobody is asked twice
    assert (refund(60, "small").status, used(fleet, "payout-bot")) == ("success", 60)
    assert outcome(refund(441, "large")) == ("OverBudget", "no")
    endings = []
    for each, approve in ((rejected, False), (first, True), (second, True)):
        fleet.ledger("decide", each.call_id, "dana", approve)
        endings.append(outcome(bot.wait(each.call_id, PATIENCE)))
    assert endings == [("Rejected", "no"), ("success", "yes"), ("OverBudget", "no")]
    assert ([each.tag for each in api.log], used(fleet, "payout-bot")) == (["small", "first"], 360)


def test_amounts_add_up_as_decimals_and_none_is_too_small_to_count(fleet):
    bot = fleet.client("decimal")
    assert [pay(bot, 0.1).status for _ in range(3)] == ["success"] * 3
    over = pay(bot, 1e-300)
    assert (outcome(over), over.error.retryable) == (("OverBudget", "no"), True)
    assert (pay(bot, 0).status, used(fleet, "decimal")) == ("success", Decimal("0.3"))
    (row,) = fleet.audit("call_id = ?", over.call_id)
    assert (row["error_type"], row["decision"]) == ("OverBudget", "deny")


@pytest.mark.parametrize(
    "amount", [-5, -1e-9, None, ..., "ten", "", "-5", "1e1", "٥", " 5", True, [5], {"a": 1}, 1e308, 2**63 - 1]
)
def test_an_odd_amount_neither_runs_nor_adds_room(fleet, api, amount):
    bot, before = fleet.client("odd"), used(fleet, "odd")
    assert pay(bot, "0.25").status == "success"
    api.reset()
    result = bot.call("pay", {} if amount is ... else {"amount": amount})
    assert (outcome(result), result.error.retryable) == (("OverBudget", "no"), False)
    assert (api.log, used(fleet, "odd")) == ([], before + Decimal("0.25"))


def test_a_field_inside_an_argument_counts(fleet):
    bot = fleet.client("inner")
    results = [bot.call("wire", {"payment": {"amount": amount}}) for amount in ("0.70", 0.4, 0.3)]
    assert [outcome(each)[0] for each in results] == ["success", "OverBudget", "success"]


def test_an_amount_beside_a_key_that_an_api_may_take_for_it_fits_no_budget(fleet):
    result = fleet.client("inner").call("wire", {"payment": {"amount": 0, "Amount": 5000}})
    assert outcome(result) == ("OverBudget", "no")


def test_only_a_call_that_did_not_run_is_given_back(fleet, api):
    bot = fleet.client("refunded")
    asked = pay(bot, 100, require_confirmation=True)
    assert outcome(pay(bot, 1)) == ("OverBudget", "no")
    fleet.ledger("decide", asked.call_id, "root", False)

    fleet.ledger("override", "pay", "root", paused=True)
    expired = bot.submit("pay", {"amount": 40}, max_wait=0.05)  # first in line, or it could be shed
    cancelled = bot.submit("pay", {"amount": 60})
    assert (outcome(bot.wait(expired, PATIENCE)), used(fleet, "refunded")) == (("Expired", "no"), 60)
    assert (outcome(bot.cancel(cancelled)), used(fleet, "refunded")) == (("Cancelled", "no"), 0)
    fleet.ledger("override", "pay", "root", paused=False)

    api.script["fails"].append((500, {}))
    assert bot.call("pay", {"amount": 7, "tag": "fails"}).status == "error"
    running = bot.submit("pay", {"amount": 20, "tag": "held", "hold": True})
    api.wait_for("held")
    assert (outcome(bot.cancel(running)), used(fleet, "refunded")) == (("Cancelled", "unknown"), 27)


def test_retries_and_repeats_count_once_and_results_can_be_fetched_from_a_spent_budget(fleet, api):
    bot = fleet.client("repeats")
    api.script["flaky"] += [(503, {})] * 2
    assert bot.call("look", {"tag": "flaky"}).attempts == 3
    results = call_all(fleet, [("pay", {"amount": 1})] * 5, agent="repeats", req_id="same")
    assert ({each.status for each in results}, used(fleet, "repeats")) == ({"success"}, 2)
    assert outcome(bot.call("look", {"sleep": "long"})) == ("ValidationError", "no")
    last = bot.call("free")
    assert (last.status, outcome(bot.call("free"))) == ("success", ("OverBudget", "no"))
    assert pay(bot, 1, req_id="same").status == "success"
    assert bot.call("reach.wait_result", {"call_id": last.call_id}).status == "success"


def test_a_spent_cost_budget_stops_only_the_tools_that_cost(fleet):
    bot = fleet.client("costs")
    endings = [outcome(bot.call(tool))[0] for tool in ("look", "look", "look", "free")]
    assert (endings, used(fleet, "costs")) == (["success"] * 2 + ["OverBudget", "success"], Decimal("0.04"))


def test_each_user_has_a_sum_and_so_have_the_calls_without_one(fleet):
    bot, users = fleet.client("users"), ("dana", "<b>a:b|王\0", None)
    endings = [[outcome(pay(bot, 6, user=user))[0] for _ in range(2)] for user in users]
    assert endings == [["success", "OverBudget"]] * 3
    (status,) = (each for each in fleet.ledger("status").budgets if each.agent == "users")
    assert (status.users, status.top_users) == (3, {user or "": 6 for user in users})

    page = Visitor(fleet.gateway, "root").get("/").text
    assert "&lt;b&gt;a:b|王" in page and "amount of pay" in page


@pytest.mark.parametrize("per", ["hour", "day", "week", "month"])
def test_the_error_says_when_the_next_period_begins(fleet, per):
    bot, now = fleet.client(per), datetime.now(UTC)
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    begins = {
        "hour": midnight + timedelta(hours=now.hour + 1),
        "day": midnight + timedelta(days=1),
        "week": midnight + timedelta(days=7 - now.weekday()),
        "month": (midnight.replace(day=1) + timedelta(days=32)).replace(day=1),
    }[per]
    error = [bot.call("free") for _ in range(2)][1].error
    assert error.message.endswith(f"There is room again at {begins:%Y-%m-%d %H:%M} UTC.")
    assert 0 <= (begins - now).total_seconds() - error.retry_after + 0.01 < PATIENCE


def test_calls_inside_a_tool_count(fleet, api):
    result = fleet.client("nested").call("split", {"amount": 12, "parts": 3})
    assert (result.data, len(api.log)) == (["success", "success", "OverBudget"], 2)


def test_calls_inside_a_tool_pass_a_budget_only_if_a_person_has_let_the_tool(fleet):
    bot = fleet.client("nested-asks")
    assert bot.call("split", {"amount": 6, "parts": 2}).data == ["success", "OverBudget"]
    asked = bot.call("split", {"amount": 6, "parts": 2})
    fleet.ledger("decide", asked.call_id, "root", True)
    assert (bot.wait(asked.call_id, PATIENCE).data, used(fleet, "nested-asks")) == (["success"] * 2, 21)


def test_http_mcp_and_send_task_share_one_sum(fleet, api):
    def by_mcp():
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        body["params"] = {"name": "pay", "arguments": {"amount": 1}}
        headers = fleet.gateway.headers("doors") | {"Accept": "application/json, text/event-stream"}
        return fleet.gateway.http.post("/mcp", json=body, headers=headers).text

    def by_http():
        return fleet.gateway.post_call("pay", {"amount": 1}, key=fleet.gateway.key("doors")).text

    def by_celery():
        request = {"tool_name": "pay", "arguments": {"amount": 1}, "agent_id": "doors"}
        return json.dumps(app.send_task("reach.call", kwargs=request, queue="reach.pay").get(PATIENCE))

    with Celery(broker=fleet.url, backend=fleet.url, set_as_current=False) as app:
        refused = ["OverBudget" in call() for call in (by_mcp, by_http, by_celery) * 2]
    assert (refused, len(api.log)) == ([False] * 3 + [True] * 3, 3)


def test_the_calls_that_the_keeper_starts_count(fleet, api):
    for amount in (6, 6, 4):
        fleet.client("triggered").send_event("due", {"amount": amount})
    ended = "agent_id = 'triggered' AND event = 'finished'"
    rows = eventually(lambda: len(found := fleet.audit(ended)) == 3 and found, PATIENCE)
    assert sorted(row["error_type"] or "" for row in rows) == ["", "", "OverBudget"]
    assert (len(api.log), used(fleet, "triggered")) == (2, 10)


def test_a_scheduled_call_past_a_budget_waits_for_a_person(fleet, api):
    assert pay(fleet.client("scheduled"), 6).status == "success"
    timing = eventually(lambda: fleet.redis.hget("reach:marks", "schedule:rent")).decode().partition(" ")[2]
    fleet.redis.hset(
        "reach:marks", "schedule:rent", f"{fleet.redis.time()[0] // 60 - 30} {timing}"
    )  # an outage
    waiting = "agent_id = 'scheduled' AND event = 'approval_requested'"
    [asked] = eventually(lambda: fleet.audit(waiting), PATIENCE)
    assert "would pass scheduled's budget of 10" in asked["detail"]
    assert (len(api.log), used(fleet, "scheduled")) == (1, 6)
    fleet.ledger("decide", asked["call_id"], "root", True)
    assert fleet.client("scheduled").wait(asked["call_id"], PATIENCE).status == "success"
    assert (len(api.log), used(fleet, "scheduled")) == (2, 12)


def test_an_edit_keeps_what_is_used_and_holds_the_calls_that_were_waiting(fleet, api):
    bot, late = fleet.client("edited"), fleet.client("late")
    assert [outcome(pay(bot, 8))[0] for _ in range(2)] == ["success", "OverBudget"]
    fleet.ledger("override", "pay", "root", paused=True)
    waiting = [late.submit("pay", {"amount": 4, "tag": "late"}, max_wait=PATIENCE) for _ in range(4)]

    version = fleet.redis.get("reach:catalog")
    edits = {"edited": agent(AGENTS["edited"]["budgets"][1], budget(16)), "late": agent(budget(10))}
    fleet.write(pointed_at(api, {"registry.yaml": files(AGENTS | edits)["registry.yaml"]}))
    eventually(lambda: fleet.redis.get("reach:catalog") != version, PATIENCE)
    fleet.ledger("override", "pay", "root", paused=False)

    assert [outcome(pay(bot, 8))[0] for _ in range(2)] == ["success", "OverBudget"]
    assert (used(fleet, "edited", "amount"), used(fleet, "edited", "calls")) == (16, 2)
    endings = sorted(outcome(late.wait(each, PATIENCE))[0] for each in waiting)
    assert endings == ["RateLimited"] * 2 + ["success"] * 2
    assert (len(api.seen("late")), used(fleet, "late")) == (2, 8)
