"""`reach report` on the audit of a real fleet."""

import json
import re
import shlex
from pathlib import Path

import pytest

from reach_workers import Agent
from reach_workers.testing.model import ScriptedModel, use
from tests.cli.commands import reach
from tests.support.fleet import Fleet
from tests.support.upstream import Upstream

REGISTRY = """
upstreams: {shop: {base_url: "http://${SHOP}"}}
tools:
  - {name: orders.get, description: Look up an order., upstream: shop, endpoint: /order, cost: 0.002,
     sensitive: [pin], input_schema: {tag: string, pin: {type: string}}}
  - {name: orders.delete, upstream: shop, method: DELETE, endpoint: /order}
agents: {bot: {scopes: ["orders.*"], acts_for: ["*"]}}
"""
PIN = "pin-734195"


def make_calls(client, shop):
    shop.script["odd"] += [(500, {}), (422, {})]
    for arguments in [{"tag": "odd"}] * 3 + [{"pin": PIN}] * 2:
        client.call("orders.get", arguments, user="dana")
    for tool in ("orders.delete", "orders.find\x1b[2J"):
        client.call(tool)
    with ScriptedModel(use("orders.get", tag=["a"]), use("orders.get", tag="a"), "No idea.") as model:
        agent = Agent(client, "openai:any", base_url=model.url, input_price=1)
        client.feedback(agent.run("Where is order 3?", user="lee").trace_id, helpful=False)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root, env = tmp_path_factory.mktemp("report"), {"REACH_EMBEDDINGS": "off"}
    with Upstream() as shop, Fleet(root, {"all.yaml": REGISTRY}, env | {"SHOP": shop.address}) as fleet:
        fleet.keeper()
        fleet.worker()
        make_calls(fleet.client(), shop)
        fleet.audit()
        yield fleet


def test_the_figures_match_what_happened(fleet):
    figures = json.loads(fleet.run("report", "--json").stdout)
    assert (figures["calls"], figures["succeeded"]) == (9, 2)
    assert [each["calls"] for each in figures["causes"].values()] == [5, 1, 1, 0, 0]
    assert figures["argument_errors"][0]["examples"] == [{"pin": "[masked]"}]
    (description,) = figures["descriptions"]
    assert (description["wrong_arguments"], description["unhelpful"]) == (4, 1)
    assert description["cases"][0]["request"] == "Where is order 3?"
    assert figures["spend"]["tools"] == 0.008 and figures["spend"]["models"] > 0


def test_the_text_has_every_section_and_nothing_unsafe(fleet):
    text = fleet.run("report").stdout
    manual = (Path(__file__).parents[2] / "docs/how-to/report.md").read_text().partition("## Causes")[0]
    sections = re.findall(r"^\| ([A-Z][^|]+) \|", manual, re.MULTILINE)[1:]
    assert len(sections) == 8 and all(f"\n{title}" in text for title in sections)
    assert re.search(r"succeeded +2 +22\.2%", text)
    assert PIN not in text and "\x1b" not in text
    for command in re.findall(r"^reach (report.*)", manual, re.MULTILINE)[1:]:
        assert fleet.run(*shlex.split(command)).returncode == 0


def test_a_period_without_calls_or_an_impossible_one_says_so(fleet, tmp_path):
    assert fleet.run("report", "--since", "2020-01-01", "--until", "2020-02-01").stdout.startswith(
        "0 calls from"
    )
    assert "is not before" in fleet.run("report", "--since", "1h", "--until", "2h").stderr
    assert "is not a time" in fleet.run("report", "--since", "lately").stderr
    assert "no audit here" in reach(tmp_path, "report").stderr
