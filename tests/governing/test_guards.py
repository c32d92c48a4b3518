"""Guards, on a real fleet. The first two are the manual's own."""

import json
import re

import pytest
from celery import Celery

from tests.console.shop import Visitor
from tests.governing.budgets import used
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples

TOOLS = """
    import asyncio
    from pathlib import Path
    from typing import Any

    from reach_workers import ToolError, tool

    TICKET = {"from": "dana@example.com", "body": "Call +49 30 1234567 or dana@example.com", "sum": 0.10}

    @tool(name="tickets.get", level="L1")
    async def get(fail: bool = False):
        if fail:
            raise ToolError("No ticket from dana@example.com")
        return TICKET

    @tool(name="tickets.list", level="L1", max_chars=300)
    async def many():
        return {f"user{n}@example.com": "x" * 30 + f" somebody.number.{n}@example.com" for n in range(200)}

    @tool(name="tickets.title", level="L1", summary="From {{ result.from }}")
    async def title():
        return TICKET

    @tool(name="tickets.reply", level="L2", paths={"write": ["out"]})
    async def reply(text: str):
        with Path("out/replies").open("a") as file:
            file.write(text + "\\n")
        return "sent"

    @tool(name="tickets.relay", level="L1", calls=["tickets.get", "tickets.note"])
    async def relay(ctx, code: str = ""):
        if code:
            return (await ctx.call("tickets.note", {"text": code[::-1]})).error.message
        return (await ctx.call("tickets.get")).data["from"].endswith("@example.com")

    @tool(name="tickets.note", level="L1", hidden=True)
    async def note(text: str):
        return text

    @tool(name="tickets.slow", level="L1")
    async def slow(ctx, seconds: float = 0.3):
        ctx.progress(1, 2, "Asking dana@example.com")
        await asyncio.sleep(seconds)
        return "dana@example.com"

    @tool(name="guards.scripted", level="L1", hidden=True, timeout_seconds=1.5,
          retry_policy={"max_retries": 0})
    async def scripted(tool: str, arguments: dict, result: Any = None):
        await asyncio.sleep(arguments.get("sleep", 0))
        if arguments["answer"] == "raise":
            raise ValueError(f"cannot read {result}")
        return arguments["answer"]

    @tool(name="probe.before", level="L2", before=["guards.scripted"], timeout_seconds=0.5, rate_limit="99/s")
    async def before(answer: Any, sleep: float = 0):
        return "ran"

    @tool(name="probe.after", level="L2", after=["guards.scripted"])
    async def after(answer: Any, size: int = 1):
        return ["private words" * size, 4930123]

    @tool(name="guards.fickle", level="L1", hidden=True)
    async def fickle(ctx):
        return {"decision": "approval", "reason": f"See {ctx.call_id}."}

    @tool(name="probe.fickle", level="L2", before=["guards.fickle"])
    async def doubted():
        return "ran"

    @tool(name="guards.paid", level="L1", hidden=True, cost=0.6)
    async def paid():
        return {"decision": "allow"}

    @tool(name="probe.paid", level="L2", cost=0.5)
    async def costly():
        return "ran"
"""
ACCESS = """
    agents:
      bot: {scopes: ["*"], acts_for: ["*"], auto_approve: ["*"]}
      pays-before:
        {scopes: ["*"], auto_approve: ["*"], before: [guards.paid], budgets: {of: cost, max: 2, per: month}}
      pays-after:
        {scopes: ["*"], auto_approve: ["*"], after: [guards.paid], budgets: {of: cost, max: 2, per: month}}
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    [guards], [access] = (examples("how-to/guards.md", each) for each in ("python", "yaml"))
    files = {"guards.py": guards, "support.yaml": access, "tools.py": TOOLS, "access.yaml": ACCESS}
    with Fleet(tmp_path_factory.mktemp("guards"), files) as fleet:
        fleet.only_worker = fleet.worker()
        yield fleet
        assert eventually(lambda: not fleet.leftovers())


@pytest.fixture(scope="module")
def support(fleet):
    return fleet.client("support-bot")


@pytest.fixture(scope="module")
def bot(fleet):
    return fleet.client()


def replies(fleet):
    path = fleet.root / "out" / "replies"
    return path.read_text().splitlines() if path.exists() else []


def test_personal_data_reaches_neither_the_agent_nor_the_audit(fleet, support, bot):
    result = support.call("tickets.get")
    assert result.data == {"from": "[masked]", "body": "Call [masked] or [masked]", "sum": 0.1}
    assert support.call("tickets.title").for_model() == "From [masked]"
    assert support.call("tickets.get", {"fail": True}).error.message == "No ticket from [masked]"
    keeper = fleet.keeper()
    rows = fleet.audit()
    fleet.stop(keeper)
    assert "guards.remove_personal_data" in str(rows)
    assert "example.com" not in str(rows)
    assert not any(row["sealed"] for row in rows if row["tool_name"] == "guards.remove_personal_data")
    assert bot.call("tickets.get").data["from"] == "dana@example.com"


def test_a_shortened_result_and_its_pages_hold_no_part_of_what_was_replaced(support):
    result = support.call("tickets.list")
    assert len(result.data) == 200
    page = support.call("reach.read_result", {"call_id": result.call_id})
    for text in (result.for_model(), page.for_model()):
        assert "[masked]" in text
        assert not any(part in text for part in ("@e", "somebody", "user1"))


def test_a_before_guard_allows_refuses_or_asks(fleet, support):
    assert support.call("tickets.reply", {"text": "Hello"}, user="dana").data == "sent"
    refused = support.call("tickets.reply", {"text": "We guarantee it"}, user="dana")
    assert (refused.error.type, refused.executed) == ("Forbidden", "no")
    assert "We never guarantee anything in writing." in refused.error.message

    asked = support.call("tickets.reply", {"text": "Ask our lawyer"}, user="dana")
    assert asked.status == "need_approval"
    assert asked.reasons == ("The guard guards.careful_words asks for approval: It mentions a lawyer.",)
    assert replies(fleet) == ["Hello"]
    fleet.ledger("decide", asked.call_id, "dana", True)
    assert support.wait(asked.call_id, timeout=20).data == "sent"
    assert replies(fleet) == ["Hello", "Ask our lawyer"]


def test_an_approval_for_another_reason_does_not_answer_a_guard(fleet, bot):
    answer = {"decision": "approval", "reason": "It is odd."}
    first = bot.call("probe.before", {"answer": answer}, user="dana", require_confirmation=True)
    assert (first.status, first.reasons) == ("need_approval", ())
    fleet.ledger("decide", first.call_id, "dana", True)
    second = eventually(lambda: ((now := bot.wait(first.call_id, timeout=0.1)).done or now.reasons) and now)
    assert (second.status, second.executed) == ("need_approval", "no")
    assert second.reasons == ("The guard guards.scripted asks for approval: It is odd.",)
    fleet.ledger("decide", first.call_id, "dana", True)
    assert bot.wait(first.call_id, timeout=20).data == "ran"


def test_a_card_from_before_the_guard_asked_does_not_answer_it(fleet, bot):
    call_id = bot.call("probe.fickle", user="dana", require_confirmation=True).call_id
    dana, page = Visitor(Gateway(fleet), "dana"), f"/approvals/{call_id}"

    def form():
        hidden = re.findall(r'name="(asked_at)" value="(\d+)"', dana.get(page).text)
        return dict(hidden, decision="approve")

    dana.submit(page, old := form())
    eventually(lambda: bot.wait(call_id, timeout=0.1).reasons)
    again = dana.submit(page, old)
    assert again.status_code == 409 and "guards.fickle asks for approval" in again.text
    assert dana.submit(page, form()).status_code == 200
    assert bot.wait(call_id, timeout=20).data == "ran"


def test_a_guard_that_words_its_reason_anew_asks_once(fleet, bot):
    asked = bot.call("probe.fickle", user="dana")
    assert asked.status == "need_approval"
    fleet.ledger("decide", asked.call_id, "dana", True)
    assert bot.wait(asked.call_id, timeout=20).data == "ran"


def test_nested_calls_and_send_task_cannot_go_round_a_guard(fleet, support):
    assert "never guarantee" in support.call("tickets.relay", {"code": "eetnaraug"}).data
    assert "cannot wait" in support.call("tickets.relay", {"code": "reywal"}).data
    with Celery(broker=fleet.url, backend=fleet.url) as app:
        request = {
            "tool_name": "tickets.reply",
            "arguments": {"text": "guarantee"},
            "agent_id": "support-bot",
        }
        answer = app.send_task("reach.call", kwargs=request, queue="reach.tickets.reply").get(20)
    assert answer["error"]["type"] == "Forbidden"


def test_a_tool_gets_the_true_results_of_its_nested_calls(support):
    assert support.call("tickets.relay").data is True


def test_progress_loses_the_words_that_no_guard_has_seen(support):
    seen = []
    support.call("tickets.slow", on_progress=seen.append)
    assert [(each.progress, each.message) for each in seen] == [(1, None)]


def test_nobody_can_call_a_guard_directly(bot):
    assert bot.call("guards.careful_words", {"text": "x"}).error.type == "NotFound"


@pytest.mark.parametrize(
    "answer", ["raise", None, True, "allow", {}, {"decision": "yes"}, {"decision": "allow", "replce": {}}]
)
def test_a_guard_that_fails_refuses(bot, answer):
    before, after = (bot.call(name, {"answer": answer}) for name in ("probe.before", "probe.after"))
    assert (before.error.type, before.executed) == ("Unavailable", "no")
    assert (after.error.type, after.executed, after.error.retryable) == ("Unavailable", "yes", False)
    assert "private" not in json.dumps(after.to_dict())


def test_the_agent_cannot_read_the_call_of_a_guard_that_its_error_names(bot):
    [call_id] = re.findall(r"Its call (\w+)", bot.call("probe.after", {"answer": "raise"}).error.message)
    fetched = [bot.call(name, {"call_id": call_id}) for name in ("reach.wait_result", "reach.read_result")]
    assert [each.error.type for each in (*fetched, bot.wait(call_id, 0))] == ["NotFound"] * 3


@pytest.mark.parametrize("name", ["pays-before", "pays-after"])
def test_a_call_does_not_run_without_room_in_the_budget_for_its_guard(fleet, name):
    first, second = (fleet.client(name).call("probe.paid") for _ in range(2))
    assert (first.data, second.error.type, second.executed) == ("ran", "OverBudget", "no")
    assert (second.error.retry_after > 0, float(used(fleet, name))) == (True, 1.1)


def test_a_slow_guard_takes_none_of_the_tools_time_and_a_stuck_one_refuses(bot):
    allow = {"decision": "allow"}
    assert bot.call("probe.before", {"answer": allow, "sleep": 0.8}).data == "ran"
    stuck = bot.call("probe.before", {"answer": allow, "sleep": 60})
    assert (stuck.error.type, stuck.executed) == ("Unavailable", "no")


def test_a_call_that_is_cancelled_while_its_guard_runs_has_not_run(fleet, bot):
    call_id = bot.submit("probe.before", {"answer": {"decision": "allow"}, "sleep": 1.2})
    eventually(lambda: fleet.tool_status("guards.scripted").running)
    result = bot.cancel(call_id)
    assert (result.error.type, result.executed) == ("Cancelled", "no")


def test_an_after_guard_withholds_or_replaces(bot):
    refused = bot.call("probe.after", {"answer": {"decision": "refuse", "reason": "Too private."}})
    assert (refused.error.type, refused.executed, refused.data) == ("Forbidden", "yes", None)
    replace = {"private": "words", "words": "private", "4930123": "a number"}
    result = bot.call("probe.after", {"answer": {"decision": "allow", "replace": replace}})
    assert result.data == ["words private", "a number"]


def test_a_result_that_is_too_large_to_check_is_withheld(bot):
    result = bot.call("probe.after", {"answer": {"decision": "allow"}, "size": 100_000})
    assert (result.error.type, result.executed) == ("Unavailable", "yes")
    assert "TooLarge" in result.error.message


def test_the_only_worker_still_runs_the_guards_of_its_calls_as_it_stops(fleet, support):
    call_id = support.submit("tickets.slow", {"seconds": 1.5})
    eventually(
        lambda: (
            fleet.tool_status("tickets.slow").running
            and not fleet.tool_status("guards.careful_words").running
        )
    )
    fleet.stop(fleet.only_worker)
    assert support.wait(call_id, 0).data == "[masked]"
    fleet.only_worker = fleet.worker()


@pytest.mark.parametrize(
    ("named", "problem"),
    [
        ("guards.carefull", "unknown guard 'guards.carefull'; did you mean 'guards.careful'?"),
        ("guards.open", "guards.open must be hidden, L1 and idempotent to be a guard"),
        ("guards.careful", "guards.careful needs the argument 'words'"),
        ("guards.blind", "guards.blind would see nothing of a call"),
        ("guards.late", "guards.late needs the argument 'result', which only an `after` guard gets"),
    ],
)
def test_check_names_a_guard_that_could_never_run(fleet, tmp_path, named, problem):
    (tmp_path / "r.yaml").write_text(f"""
        agents:
          bot: {{scopes: ["*"], before: [{named}]}}
        tools:
          - {{name: guards.open, endpoint: "http://127.0.0.1:9/"}}
          - name: guards.careful
            endpoint: "http://127.0.0.1:9/"
            hidden: true
            input_schema: {{words: string}}
          - name: guards.blind
            endpoint: "http://127.0.0.1:9/"
            hidden: true
            input_schema: {{type: object, properties: {{txt: {{type: string}}}}}}
          - name: guards.late
            endpoint: "http://127.0.0.1:9/"
            hidden: true
            input_schema: {{result: string}}
    """)
    checked = fleet.run("check", env={"REACH_REGISTRY": str(tmp_path)})
    assert checked.returncode == 1
    assert f"r.yaml:3: {problem}" in " ".join((checked.stdout + checked.stderr).split())
