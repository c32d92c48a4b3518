"""Guards where two teams' workers, an agent's run, files and budgets meet."""

import pytest

from reach_workers.testing.model import ScriptedModel, use
from tests.fleet.support import PATIENCE
from tests.governing.budgets import used
from tests.support.fleet import eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples
from tests.support.upstream import Upstream
from tests.teams.company import Company

BILLING = """
team: billing
agents:
  advisor: {model: "openai:scripted", base_url: "${MODEL}", share: [support], scopes: ["invoices.*"],
            acts_for: ["*"], auto_approve: ["*"], recall: false}
"""
BILLING_CODE = """
from reach_workers import File, tool

SHARED = {"share": ["support"], "auto_approve_from": ["support"]}

@tool(name="invoices.get", level="L1", **SHARED)
async def get():
    return {"to": "dana@example.com"}

@tool(name="invoices.print", level="L1", **SHARED)
async def printed() -> dict:
    return {"to": "dana@example.com", "pdf": File(b"1234", name="invoice.pdf")}

@tool(name="invoices.size", level="L1", **SHARED)
async def size(file: File):
    return len(file.read_bytes())

@tool(name="invoices.refund", level="L2", before=["invoices.check"], **SHARED)
async def refund(amount: float, note: str = ""):
    return "refunded"

@tool(name="invoices.check", level="L1", hidden=True)
async def check(arguments: dict):
    return {"decision": "refuse" if arguments["amount"] == 13 else "allow"}
"""
SUPPORT = """
team: support
upstreams:
  crm: {base_url: "http://${API}", auth: {type: bearer, per_user: true}, after: [guards.remove_personal_data]}
tools:
  - {name: crm.find, method: GET, upstream: crm, endpoint: /find, input_schema: {tag: string}}
agents:
  helper:
    scopes: ["invoices.*", "crm.*", agent.advisor]
    acts_for: ["*"]
    auto_approve: ["*"]
    before: [guards.careful_words]
    after: [guards.remove_personal_data]
    budgets: [{tools: [invoices.refund], of: amount, max: 100, per: month}]
"""
SUPPORT_CODE = """
from reach_workers import tool

@tool(name="crm.relay", level="L1", calls=["crm.find"])
async def relay(ctx):
    return (await ctx.call("crm.find", {"tag": "bo@example.com"})).error.message.replace("@", " at ")
"""


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    [guards] = examples("how-to/guards.md", "python")
    root = tmp_path_factory.mktemp("company")
    with Upstream() as api, ScriptedModel() as model, Company(root, api, model) as company:
        state = {"REACH_HOME": str(company.root / ".reach")}  # for files and connections
        company.team("billing", {"registry.yaml": BILLING, "tools.py": BILLING_CODE}, **state).worker()
        support = {"registry.yaml": SUPPORT, "guards.py": guards, "tools.py": SUPPORT_CODE}
        company.team("support", support, **state).worker()
        company.api, company.gateway = api, Gateway(company)
        yield company


@pytest.fixture(scope="module")
def helper(company):
    return company.gateway.client("helper")


def test_the_guards_of_both_teams_hold_and_a_refused_call_takes_no_budget(company, helper):
    assert helper.call("invoices.get").data == {"to": "[masked]"}
    before = used(company, "helper")
    for arguments in ({"amount": 13}, {"amount": 5, "note": "We guarantee it"}):
        assert helper.call("invoices.refund", arguments, user="dana").error.type == "Forbidden"
    asked = helper.call("invoices.refund", {"amount": 5, "note": "Her lawyer wrote"}, user="dana")
    assert (asked.status, used(company, "helper") - before) == ("need_approval", 5)
    company.ledger("decide", asked.call_id, "dana", False)
    assert used(company, "helper") == before


def test_a_file_can_still_be_passed_on_from_a_result_that_a_guard_has_changed(helper):
    printed = helper.call("invoices.print").data
    assert printed["to"] == "[masked]"
    assert helper.call("invoices.size", {"file": printed["pdf"]}).data == 4


def test_an_agent_that_is_handed_work_is_guarded_and_its_run_waits_for_the_approval(company, helper):
    model, before = company.model, used(company, "helper")
    model.play(use("invoices.get"), use("invoices.refund", amount=7, note="lawyer"), "Told bo@example.com")
    paused = helper.call("agent.advisor", {"message": "Refund it."}, user="dana")
    assert paused.status == "need_approval"
    assert "[masked]" in model.asked[1].results[-1]
    company.ledger("decide", paused.approval_url.rpartition("/")[2], "dana", True)
    assert helper.wait(paused.call_id, PATIENCE).data["answer"] == "Told [masked]"
    assert used(company, "helper") - before == 7


def test_an_upstreams_refusal_of_a_users_token_passes_its_guards(company, helper):
    asked = helper.call("crm.find", {"tag": "x"}, user="dana")
    assert (asked.status, asked.connect) == ("need_approval", "crm")
    body = {"user": "dana", "agents": ["helper"], "access_token": "crm-token-7c41d0a9"}
    root = company.gateway.headers(person="root")
    eventually(lambda: company.gateway.http.post("/v1/connections/crm", json=body, headers=root).is_success)
    assert helper.wait(asked.call_id, PATIENCE).data == {"tag": "x"}

    company.api.script["bo@example.com"] += [(401, {})]
    said = helper.call("crm.relay", user="dana").data
    assert "can connect at" in said and "[masked]" in said and "example.com" not in said
