"""An edit reaches every tool that imports the file, at once, and voids the approvals of those tools alone."""

import pytest

from reach_workers.registry.loading import read_registry
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.upstream_mcp.support import data

ACCESS = "{agents: {bot: {scopes: ['*'], acts_for: ['*']}}, people: {dana: {scopes: ['*']}}}"
TOOL = """
    from reach_workers import tool

    @tool(name="{0}.quote", level="L1")
    def quote():
        {1}
        return VALUE

    @tool(name="{0}.pay", level="L2")
    def pay(tag: str):
        return quote()
"""
IMPORTS = {
    "shared": "from shop.prices import VALUE",
    "helped": "from _util import VALUE",
    "alone": "VALUE = 0",
}
PROJECT = {
    "shop/__init__.py": "",
    "shop/prices.py": "from .money import CURRENCY as VALUE",
    "shop/money.py": "CURRENCY = 'EUR'",
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    files = {f"{name}.py": TOOL.format(name, line) for name, line in IMPORTS.items()}
    files |= {"access.yaml": ACCESS, "_util.py": "VALUE = 1"}
    with Fleet(tmp_path_factory.mktemp("shared"), files) as fleet:
        fleet.write(PROJECT, ".")
        fleet.the_worker, fleet.bot = fleet.worker(), fleet.client()
        key = fleet.run("keys", "create", "--person", "dana").stdout.strip()
        fleet.dana = Gateway(fleet).client(key=key)
        yield fleet


def approved_after(fleet, edit, logged="Reloaded the registry"):
    """For each tool, what came of a call that awaited approval during the edit."""
    calls = {name: fleet.bot.call(f"{name}.pay", {"tag": "a"}, user="dana").call_id for name in IMPORTS}
    before = fleet.the_worker.log.read_text().count(logged)
    fleet.write(edit, ".")
    eventually(lambda: fleet.the_worker.log.read_text().count(logged) > before)
    for call_id in calls.values():
        fleet.dana.approve(call_id)
    results = {name: fleet.bot.wait(call_id, 30) for name, call_id in calls.items()}
    return {name: each.error.type if each.error else each.data for name, each in results.items()}


def test_an_edit_to_a_module_of_the_project_reloads_its_importers_and_voids_their_approvals(fleet):
    assert data(fleet.bot.call("shared.quote")) == "EUR"
    outcomes = approved_after(fleet, {"shop/money.py": "CURRENCY = 'USD'"})
    assert outcomes == {"shared": "Conflict", "helped": 1, "alone": 0}
    assert data(fleet.bot.call("shared.quote")) == "USD"


def test_a_helper_file_voids_only_the_approvals_of_its_importers(fleet):
    assert "Conflict" not in approved_after(fleet, {"registry/other/_util.py": "VALUE = 9"}).values()
    outcomes = approved_after(fleet, {"registry/_util.py": "VALUE = 2"})
    assert [name for name, each in outcomes.items() if each == "Conflict"] == ["helped"]


def test_while_the_registry_is_refused_a_new_sandbox_runs_the_approved_code(fleet):
    current = approved_after(fleet, {"shop/money.py": "CURRENCY = 'CHF'"})
    assert current["shared"] == "Conflict"  # so no sandbox of that tool has started since
    edit = {"shop/money.py": "CURRENCY = 'GBP'", "registry/broken.yaml": "tools: ["}
    assert approved_after(fleet, edit, "Keeping the last good")["shared"] == "CHF"


@pytest.mark.parametrize(
    ("source", "edited", "counts"),
    [
        ("import shop.money as money", "shop/__init__.py", True),
        ("from shop import money", "shop/money.py", True),
        ("from shop import money", "shop/prices.py", False),
        ("import importlib; importlib.import_module('shop.prices')", "shop/money.py", True),
        ("import importlib; importlib.import_module(f'shop.{name}')", "shop/prices.py", True),
        ("import importlib; importlib.import_module(name)", "registry/_util.py", True),
        ("import sys; sys.path.append('shop'); import money", "shop/money.py", True),
        ("from .. import _util", "registry/_util.py", True),
        ("from neighbour import quote", "registry/team/neighbour.py", True),
        ("import json", "json.py", False),
    ],
)
def test_every_way_to_import_a_file_counts(tmp_path, source, edited, counts):
    files = ["registry/_util.py", "registry/team/neighbour.py", "json.py"]
    for name, text in (PROJECT | dict.fromkeys(files, "") | {"registry/team/tool.py": source}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    function = {
        "function": "f",
        "line": 1,
        "decorated": True,
        "options": {},
        "description": "",
        "is_async": True,
    }

    def version():
        part = read_registry(tmp_path / "registry", {}).parts["team/tool.py"]
        return part.resolve([function | {"input_schema": {"type": "object"}}])[0].operation.tool.version

    before = version()
    with (tmp_path / edited).open("a") as file:
        file.write("\nMORE = 1")
    assert (version() != before) == counts
