"""Whose a name is, and that one team's deploys, slips and exit leave the others alone."""

import json

import pytest

from tests.fleet.support import outcome
from tests.support.fleet import eventually
from tests.teams.company import BILLING, SUPPORT


def tool(name):
    return f"tools: [{{name: {name}, description: A tool., method: GET, endpoint: 'http://${{API}}/new'}}]\n"


def test_a_worker_with_another_teams_names_is_refused(company, helper):
    text = """
    team: sales
    upstreams: {books: {base_url: "http://${API}", concurrency: 1}}
    agents: {helper: {scopes: ["*"]}}
    tools:
      - {name: invoices.get, description: Ours., method: GET, upstream: books, endpoint: /x}
      - {name: staff__find, description: An alias., method: GET, upstream: books, endpoint: /x}
      - {name: agent.clerk, description: Not an agent., method: GET, upstream: books, endpoint: /x}
    """
    before = company.catalog().version
    refused = company.team("sales", {"registry.yaml": text}).run("worker", timeout=60)
    assert refused.returncode
    for problem in (
        "The tool 'invoices.get' belongs to the team billing",
        "The upstream 'books' belongs to the team billing",
        "The agent 'clerk' belongs to the team billing",
        "The agent 'helper' belongs to the team support",
        "The tool 'staff__find' belongs to the platform",
    ):
        assert problem in refused.stderr
    assert company.catalog().version == before
    assert outcome(helper.call("invoices.get")) == ("success", "yes")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SUPPORT + "tols: []", "unknown key 'tols'"),
        (SUPPORT.replace("team: support", ""), "this worker was started for 'support'"),
    ],
)
def test_a_bad_edit_changes_nothing(company, helper, text, problem):
    before = company.catalog().version
    company.publish(company.support, text, lambda: problem in str(company.problems("support")))
    assert company.catalog().version == before
    assert outcome(helper.call("tickets.get")) == ("success", "yes")
    company.publish(company.support, SUPPORT, lambda: not company.problems("support"))


def test_a_tool_moves_once_its_owner_has_dropped_it(company, helper, clerk):
    company.billing.write({"more.yaml": tool("rates.get")})
    eventually(lambda: "rates.get" in company.catalog().tools)
    company.support.write({"more.yaml": tool("rates.get")})
    eventually(lambda: "belongs to the team billing" in str(company.problems("support")))
    assert outcome(clerk.call("rates.get")) == ("success", "yes")

    company.ledger("override", "rates.get", "root", paused=True)
    waiting = clerk.submit("rates.get")
    company.support.write({"more.yaml": tool("rates.get, share: [billing]")})
    company.billing.write({"more.yaml": ""})
    eventually(lambda: getattr(company.catalog().tools.get("rates.get"), "team", "") == "support")
    company.ledger("override", "rates.get", "root", paused=False)
    assert outcome(helper.call("rates.get")) == ("success", "yes")
    assert clerk.wait(waiting).executed == "no"  # its arguments were meant for billing


def test_the_owners_worker_knows_a_new_agent_at_once_and_checks_it_again(company, helper):
    newcomer = company.client("newcomer")
    text = SUPPORT + "  newcomer: {scopes: [invoices.get]}\n"
    company.publish(company.support, text, lambda: "newcomer" in company.catalog().agents)
    assert outcome(newcomer.call("invoices.get")) == ("success", "yes")

    company.ledger("override", "invoices.get", "root", paused=True)
    calls = [(each, each.submit("invoices.get")) for each in (newcomer, helper)]
    company.publish(company.support, SUPPORT, lambda: "newcomer" not in company.catalog().agents)
    unshared = BILLING.replace("share: [support], ", "")
    company.publish(company.billing, unshared, lambda: not company.catalog().upstreams["books"].share)
    company.ledger("override", "invoices.get", "root", paused=False)
    assert [outcome(each.wait(call_id)) for each, call_id in calls] == [
        ("Unauthorized", "no"),
        ("NotFound", "no"),
    ]
    company.publish(company.billing, BILLING, lambda: company.catalog().upstreams["books"].share)


def test_a_team_without_workers_stays_until_it_is_removed(company, helper, clerk):
    assert "still has a live worker" in company.run("teams", "remove", "support").stderr
    company.stop(company.support.process)
    company.stop(company.platform)
    assert outcome(helper.call("invoices.get")) == ("success", "yes")
    listed = json.loads(company.run("teams", "list", "--json").stdout)
    assert [(each["team"], each["workers"], each["admins"]) for each in listed] == [
        ("platform", 0, ["root"]),
        ("billing", 1, ["bea"]),
        ("support", 0, ["sam"]),
    ]

    assert company.run("teams", "remove", "support").returncode == 0
    assert outcome(helper.call("invoices.get")) == ("Unauthorized", "no")
    assert list(company.catalog().triggers) == ["billing/on-order"]

    # The agent's keys are still valid, so its name is not free for the taking.
    company.billing.write({"more.yaml": "agents: {helper: {scopes: [invoices.margin]}}"})
    eventually(lambda: "reach teams release --agent helper" in str(company.problems("billing")))
    assert "still in the registry" in company.run("teams", "release", "--agent", "clerk").stderr
    assert company.run("teams", "release", "--agent", "helper").returncode == 0
    eventually(lambda: helper.call("invoices.margin").status == "success")
