import json
import re
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.console.shop import Visitor
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway

TOOLS = 5000


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    """Of a large fleet with two keepers, whose upstream refuses every connection."""
    usual = {"description": "Read.", "method": "GET", "retry_policy": {"max_retries": 0}}
    tools = [{"name": f"bulk.t{n:04}", "endpoint": "/", "upstream": "gone", **usual} for n in range(TOOLS)]
    tools[4321]["circuit_breaker"] = {"failures": 2, "reset_seconds": 600}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        registry = {
            "upstreams": {"gone": {"base_url": f"http://127.0.0.1:{unused.getsockname()[1]}"}},
            "agents": {"bot": {"scopes": ["*"]}},
            "people": {"root": {"admin": True}},
            "tools": tools,
        }
        with Fleet(tmp_path_factory.mktemp("bulk"), {"bulk.yaml": json.dumps(registry)}) as fleet:
            fleet.keeper(), fleet.keeper()
            gateway = Gateway(fleet)
            fleet.worker()
            visitor = Visitor(gateway, "root")
            visitor.fleet = fleet
            yield visitor


def names(response):
    return re.findall(r'href="/tools/(bulk[\w.]+)"', response.text)


@pytest.mark.parametrize("path", ["/", "/tools"])
def test_thousands_of_tools_are_paged_and_filtered(admin, path):
    assert names(admin.get(path, params={"page": 2})) == [f"bulk.t{n:04}" for n in range(40, 80)]
    assert names(admin.get(path, params={"q": " T123"})) == [f"bulk.t{n}" for n in range(1230, 1240)]
    assert names(admin.get(path, params={"q": "*999"})) == [f"bulk.t{n}999" for n in range(5)]
    assert names(admin.get(path, params={"page": 999})) == []
    assert admin.get(path, params={"page": 0}).status_code == 400


def test_the_one_broken_tool_comes_first_with_the_same_figures_in_the_terminal(admin):
    bot = admin.fleet.client()
    for _ in range(30):
        bot.call("bulk.t4321", {})
    admin.fleet.audit()
    page = admin.get("/")
    assert names(page)[0] == "bulk.t4321"
    assert all(words in page.text for words in ("breaker open", "UpstreamError: ", "30 failed"))
    watching = admin.fleet.spawn("status", "--watch", "--json")
    eventually(lambda: "\n" in watching.log.read_text(), 60)
    watching.kill()
    first = json.loads(watching.log.read_text().splitlines()[0])["tools"][0]
    assert (first["name"], first["state"], first["total"]["failed"]) == ("bulk.t4321", "failing", 30)


def test_queues_still_show_when_the_figures_cannot_be_read(admin):
    with closing(sqlite3.connect(admin.fleet.root / ".reach" / "reach.db", isolation_level=None)) as database:
        database.execute("ALTER TABLE tool_activity RENAME TO away")
        page = admin.get("/")
        database.execute("ALTER TABLE away RENAME TO tool_activity")
    assert "The database is away" in page.text and len(names(page)) == 40
