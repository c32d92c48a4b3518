"""What the audit, the metrics and the console say of teams, and to whom."""

import json
import re
import sqlite3
from contextlib import closing

import httpx
import pytest

from reach_workers.devstack.system import free_port
from tests.console.shop import Visitor
from tests.support.fleet import eventually


@pytest.fixture(scope="module", autouse=True)
def metrics_url(company):
    """Also makes the calls that the tests look for, all in one trace."""
    port = free_port()
    company.spawn("keeper", "--metrics-port", str(port))
    for agent, tool, arguments in [
        ("bot", "staff.salary", {}),
        ("clerk", "invoices.get", {}),
        ("helper", "tickets.get", {}),
        ("helper", "staff.find", {}),
        ("helper", "invoices.summary", {"tool": "invoices.margin", "arguments": {}}),
    ]:
        assert company.client(agent).call(tool, arguments, trace_id="one").status == "success"
    company.audit()
    return f"http://127.0.0.1:{port}/metrics"


SEEN_BY = {
    "sam": {"tickets.get", "staff.find", "invoices.summary"},
    "bea": {"invoices.get", "invoices.summary", "invoices.margin"},
}
EVERY = {"staff.salary", *SEEN_BY["sam"], *SEEN_BY["bea"]}


def tools_in(events):
    return {each["tool_name"] for each in events if each["event"] == "finished"}


def test_a_teams_admin_reads_only_its_rows_over_http(company):
    def read(person, path):
        return company.gateway.http.get(path, headers=company.gateway.headers(person=person))

    for person, seen in (SEEN_BY | {"root": EVERY}).items():
        assert tools_in(read(person, "/v1/audit").json()["events"]) == seen
        assert tools_in(read(person, "/v1/traces/one").json()["events"]) == seen
    assert tools_in(read("sam", "/v1/audit?team=billing").json()["events"]) == {"invoices.summary"}
    changes = read("sam", "/v1/audit?event=catalog_changed").json()["events"]
    assert {each["team"] for each in changes} == {"support"}
    assert read("fin", "/v1/audit").status_code == 403


def test_the_operators_commands_filter_by_team(company):
    assert (
        tools_in(json.loads(company.run("audit", "list", "--team", "support", "--json").stdout))
        == SEEN_BY["sam"]
    )
    report = json.loads(company.run("report", "--team", "billing", "--json").stdout)
    assert (report["calls"], report["spend"]["by_team"]) == (3, [{"name": "billing", "cost": 2}])


def test_the_metrics_of_a_teams_tools_name_it(metrics_url):
    page = httpx.get(metrics_url, trust_env=False).text
    assert 'reach_calls_total{error="",status="success",team="billing",tool="invoices.get"} 1.0' in page
    assert 'reach_tool_workers{team="support",tool="tickets.get"} 1.0' in page
    assert 'reach_tool_workers{tool="staff.find"} 1.0' in page


def test_the_console_shows_a_teams_admin_that_team(company):
    sam = Visitor(company.gateway, "sam")

    def named(path):
        return set(re.findall(r">((?:staff|invoices|tickets)\.\w+)<", sam.get(path).text)) & EVERY

    assert named("/") == {"tickets.get"}
    assert named("/audit?event=finished") == named("/trace?id=one") == SEEN_BY["sam"]
    assert named("/tools") == {"tickets.get", "staff.find", "invoices.get", "invoices.summary"}
    assert [sam.get(f"/tools/{name}").status_code for name in ("invoices.margin", "staff.salary")] == [
        404
    ] * 2
    assert "Success rate" in sam.get("/tools/tickets.get").text
    assert "Success rate" not in sam.get("/tools/invoices.get").text


def test_a_teams_admin_steers_and_borrows_only_that_teams(company):
    sam = Visitor(company.gateway, "sam")
    for name in ("invoices.get", "staff.find", "reach.read_result"):
        assert sam.submit(f"/tools/{name}/steer", action="pause").status_code in (403, 404)
        assert not company.tool_status(name).paused
    assert sam.submit("/sign-out/person", person="bea").status_code == 403
    assert [sam.attempt("invoices.get", who).status_code for who in ("you:clerk", "nobody:clerk")] == [
        403
    ] * 2
    assert sam.attempt("invoices.get", "you:helper").status_code == 200
    assert sam.submit("/tools/tickets.get/steer", action="pause").status_code == 303
    assert company.tool_status("tickets.get").paused
    assert eventually(lambda: company.audit("event = 'limits_changed'"))[0]["team"] == "support"


def test_the_chain_covers_the_team(company):
    assert company.run("audit", "verify").returncode == 0
    with closing(sqlite3.connect(company.root / ".reach" / "reach.db")) as database, database:
        database.execute(
            "UPDATE audit_events SET team = NULL, caller_team = NULL WHERE tool_name = 'tickets.get'"
        )
    assert "was edited" in company.run("audit", "verify").stderr
