"""What one team's agents and people can do with another's tools."""

import pytest

from reach_workers.errors import Denied
from reach_workers.testing.model import use
from tests.fleet.support import outcome
from tests.support.fleet import eventually


def test_a_team_sees_its_own_tools_and_those_shared_with_it(company, helper):
    def own(client, *query):
        return {each.name for each in client.tools(*query) if each.group not in ("reach", "memory")}

    shared = {f"invoices.{name}" for name in ("get", "refund", "resend", "erase", "summary")}
    assert own(helper) == {"tickets.get", "tickets.relay", "staff.find", "agent.advisor", *shared}
    assert own(company.gateway.client("bot")) == {"staff.find", "staff.salary"}
    assert "invoices.margin" not in own(helper, "the margin of an invoice")
    found = helper.call("reach.search_tools", {"query": "the margin of an invoice"}).data["tools"]
    assert found and "invoices.margin" not in str(found)


def test_a_shared_tool_runs_on_its_owners_worker_and_an_unshared_one_does_not_exist(company, helper, clerk):
    assert outcome(helper.call("invoices.get")) == outcome(helper.call("staff.find")) == ("success", "yes")
    assert outcome(clerk.call("invoices.margin")) == ("success", "yes")
    for name in ("invoices.margin", "invoices__margin", "staff.salary"):
        refused = helper.call(name)
        assert (outcome(refused), refused.tool_name) == (("NotFound", "no"), name)
        assert name not in refused.error.suggestions
    assert [company.tool_status(name).workers for name in ("invoices.get", "reach.read_result")] == [1, 1]


def test_only_the_owner_gives_the_roles_and_scopes_that_its_tools_ask_for(helper):
    assert outcome(helper.call("invoices.list")) == ("Forbidden", "no")
    assert outcome(helper.call("invoices.list", user="sam")) == ("Forbidden", "no")
    assert outcome(helper.call("invoices.list", user="fin")) == ("success", "yes")
    assert outcome(helper.call("invoices.get", user="intern")) == ("Forbidden", "no")


def test_auto_approve_counts_only_where_the_owner_allows_it(helper, clerk):
    assert clerk.call("invoices.refund").status == helper.call("invoices.resend").status == "success"
    waiting = helper.call("invoices.refund")
    assert waiting.status == "need_approval"
    helper.cancel(waiting.call_id)


@pytest.mark.parametrize(
    ("tool", "person"), [("invoices.refund", "fin"), ("invoices.erase", "bea"), ("invoices.erase", "root")]
)
def test_only_the_owner_and_the_fleets_admins_decide(company, helper, tool, person):
    waiting, sam = helper.call(tool, user="dana"), company.gateway.client(person="sam")
    assert sam.approvals() == []
    with pytest.raises(Denied):
        sam.approve(waiting.call_id)
    company.gateway.client(person=person).approve(waiting.call_id)
    assert outcome(helper.wait(waiting.call_id)) == ("success", "yes")


def test_a_tool_takes_neither_its_rights_nor_its_approval_into_another_team(company, helper):
    def relayed(tool):
        waiting = helper.call("tickets.relay", {"tool": tool}, require_confirmation=True)
        assert company.gateway.client(person="bea").approvals() == []
        company.gateway.client(person="sam").approve(waiting.call_id)
        return helper.wait(waiting.call_id).data

    assert relayed("invoices.get") == relayed("invoices.resend") == "success"
    assert relayed("invoices.margin") == "NotFound"
    assert {relayed(f"invoices.{name}") for name in ("list", "refund", "erase")} == {"Forbidden"}


def test_a_shared_tool_calls_its_own_teams_tools_but_not_its_callers_memory(helper):
    assert helper.call("invoices.summary", {"tool": "invoices.margin", "arguments": {}}).data == "success"
    asked = {"tool": "memory.search", "arguments": {"query": "anything"}}
    assert helper.call("invoices.summary", asked).data == "Forbidden"


def test_a_shared_agent_does_no_more_than_its_caller_could(company, helper):
    def asked_for(tool):
        company.model.play(use(tool), lambda asked: asked.results[-1])
        return helper.call("agent.advisor", {"message": "Help."})

    assert "error" not in asked_for("invoices.get").data["answer"]
    assert "is not shared with the team support" in asked_for("invoices.margin").data["answer"]
    waiting = asked_for("invoices.refund")
    assert waiting.status == "need_approval"
    helper.cancel(waiting.call_id)


def test_each_team_has_its_own_collections_in_the_platforms_database(company, helper, clerk):
    note = {"text": "The margin on chairs is forty percent.", "share_with": "notes"}
    assert clerk.call("memory.remember", note).status == "success"
    [found] = clerk.call("memory.search", {"query": "margin on chairs"}, user="dana").data["results"]
    assert found["shared"] == "notes"
    assert helper.call("memory.search", {"query": "margin on chairs"}).data["results"] == []
    assert "chairs" in company.run("memory", "list", "--shared", "billing/notes").stdout


def test_an_event_stays_in_its_senders_team(company, helper, clerk):
    company.keeper()
    helper.send_event("order.placed", {}, id="from-support")
    clerk.send_event("order.placed", {}, id="from-billing")
    assert next(clerk.events(after="start")).id == "from-billing"
    rows = eventually(lambda: (found := company.audit("req_id LIKE 'trigger:%'"))[1:] and found)
    assert sorted((row["req_id"], row["status"]) for row in rows) == [
        ("trigger:billing/on-order:clerk:from-billing", "success"),
        ("trigger:support/on-order:helper:from-support", "success"),
    ]


def test_a_third_teams_tool_cannot_use_the_account_that_a_user_lent_to_an_agent(company, helper, clerk):
    body = {"user": "dana", "agents": ["helper", "clerk"], "access_token": "mail-token-7c41d0a9"}
    root = company.gateway.headers(person="root")
    eventually(lambda: company.gateway.http.post("/v1/connections/mail", json=body, headers=root).is_success)
    through_billing = "invoices.summary", {"tool": "mail.read", "arguments": {}}
    assert helper.call("mail.read", user="dana").status == "success"
    assert clerk.call(*through_billing, user="dana").data == "success"
    assert helper.call(*through_billing, user="dana").data == "Forbidden"
