"""Searching through a real fleet: the client, the built-in tool and the command."""

import json
import subprocess
import sys

import pytest

from tests.support import manual
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway

WIDE = {f"field_{n}": {"type": "string", "description": "One column of the form. " * 5} for n in range(80)}


def http_tool(name, description, **more):
    return {
        "name": name,
        "description": description,
        "endpoint": "http://127.0.0.1:1/",
        "method": "GET",
    } | more


REGISTRY = {
    "tools": [
        http_tool("orders.track", "Find where a parcel is.", input_schema={"order_id": "string"}),
        http_tool("trips.cancel", "Cancel a trip.", method="POST"),
        http_tool("bookings.cancel", "Cancel a booking.", method="POST"),
        http_tool("forms.submit", "Submit the customs form.", input_schema=WIDE),
        http_tool("payroll.read", "Read an employee's salary.", allowed_roles=["hr"]),
    ],
    "roles": {"hr": {"scopes": ["*"]}},
    "agents": {"bot": {"scopes": ["*"], "acts_for": ["*"]}},
    "people": {"hana": {"roles": ["hr"]}},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("routing"), {"registry.yaml": json.dumps(REGISTRY)}) as fleet:
        fleet.worker(env={"REACH_EMBEDDINGS": "off"})
        yield fleet


def searched(fleet, query, user=None):
    return fleet.client().call("reach.search_tools", {"query": query}, user=user)


def test_the_client_gets_the_best_tool_first(fleet):
    best = fleet.client().tools("where are my parcels", k=1)
    assert [tool.name for tool in best] == ["orders.track"]
    assert best[0].score > 0


def test_a_model_finds_a_tool_with_its_schema(fleet):
    best = searched(fleet, "where is my parcel").data["tools"][0]
    assert (best["name"], best["input_schema"]["required"]) == ("orders.track", ["order_id"])


def test_a_model_finds_only_what_its_user_may_use(fleet):
    assert searched(fleet, "salary", "hana").data["tools"][0]["name"] == "payroll.read"
    assert searched(fleet, "salary", "sam").data["tools"] == []


def test_a_schema_too_large_for_a_model_is_outlined(fleet):
    result = searched(fleet, "customs form")
    assert len(result.for_model()) <= 4000
    assert result.data["tools"][0]["arguments"] == list(WIDE)
    assert "input_schema" not in result.data["tools"][0]


def test_a_blank_query_is_refused(fleet):
    assert searched(fleet, " ").error.type == "ValidationError"


def test_the_command_shows_scores(fleet):
    header, best, *_ = fleet.run("tools", "where is my parcel").stdout.splitlines()
    assert header.split()[:2] == ["TOOL", "SCORE"]
    assert best.split()[0] == "orders.track"
    assert float(best.split()[1]) > 0


def test_a_process_that_never_searches_loads_no_model(fleet):
    program = f"""if True:
        import sys, reach_workers.worker.process
        from reach_workers import Reach
        with Reach({fleet.url!r}, agent="bot") as reach:
            assert reach.tools()
        assert not {{"numpy", "onnxruntime"}} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_is_told_to_ask_about_a_near_tie(fleet):
    answer = searched(fleet, "cancel it").data
    assert answer["ambiguous"]
    assert "ask one question" in answer["next"]
    assert {tool["name"] for tool in answer["tools"] if tool["ambiguous"]} == {
        "trips.cancel",
        "bookings.cancel",
    }
    assert not searched(fleet, "cancel my trip").data["ambiguous"]


def test_the_example_in_the_manual_is_found_in_both_languages(tmp_path):
    example = manual.examples("explanation/search.md", "yaml")[0]
    with Fleet(tmp_path, {"tools.yaml": example}, {"REACH_EMBEDDINGS": "off"}) as fleet:
        fleet.worker()
        for query in ("was my parcel sent", "查物流"):
            assert json.loads(fleet.run("tools", query, "--json").stdout)["tools"][0]["name"] == "orders.get"


def test_the_gateway_ranks_by_meaning_and_reports_a_near_tie(fleet):
    gateway = Gateway(fleet)
    assert gateway.client().tools("has my delivery arrived")[0].name == "orders.track"
    for query, ambiguous in (("cancel it", True), ("cancel my trip", False)):
        answer = gateway.http.get("/v1/tools", params={"query": query}, headers=gateway.headers()).json()
        assert answer["ambiguous"] is ambiguous
        assert gateway.client().tools(query)[0].ambiguous is ambiguous
