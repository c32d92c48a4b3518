"""The audit commands and the metrics, over what real calls leave behind."""

import json
import re
import shlex
import subprocess
from types import SimpleNamespace

import pytest

from reach_workers.devstack.system import free_port
from reach_workers.store import AuditStore
from tests.keeper.support import metric, scrape
from tests.store.support import sql
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.programs import REPOSITORY, need

FILES = {
    "access.yaml": """
        agents:
          support-bot: {scopes: ["orders.*"], acts_for: ["*"]}
        people:
          root: {admin: true}
          dana: {}
    """,
    "tools.py": '''
        from reach_workers import tool

        @tool(name="orders.get", level="L1", sensitive=["pin"], cost=0.5)
        async def get(note: str, pin: str) -> dict:
            """Look up an order."""
            return {"note": note, "pin": pin}

        @tool(name="orders.refund", level="L2")
        async def refund() -> str:
            """Refund an order."""

        @tool(name="orders.count", level="L1", rate_limit="1/h")
        async def count() -> int:
            """Count the orders."""
            return 3

        @tool(name="orders.unused", level="L1")
        async def unused() -> None:
            """Do nothing."""
    ''',
}
HOSTILE = "[bold red]\x1b[2J\x9b2J\u202e"
ARGUMENTS = {"note": HOSTILE, "pin": "swordfish"}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("shop"), FILES) as fleet, AuditStore.open(fleet.settings) as store:
        port = free_port()
        fleet.spawn("keeper", "--metrics-port", str(port))
        fleet.worker()
        reach = fleet.client("support-bot")
        call = reach.call("orders.get", ARGUMENTS, user=HOSTILE)
        assert call.status == "success"
        assert reach.call(HOSTILE, {}).error.type == "NotFound"
        assert reach.call("orders.refund", {}, user="lee").status == "need_approval"
        assert reach.call("orders.count", {}).data == 3
        reach.submit("orders.count", {}, max_wait=7200)
        fleet.audit()
        yield SimpleNamespace(fleet=fleet, store=store, port=port, call=call)


def audit(shop, *arguments, key=""):
    return shop.fleet.run("audit", *arguments, env={"REACH_KEY": key})


def documented(page, language):
    blocks = manual.examples(page, language)
    return "".join(blocks).splitlines()


def test_a_real_call_is_shown_as_masked_text(shop):
    listing, trace = audit(shop, "list").stdout, audit(shop, "trace", shop.call.call_id).stdout
    for shown in (listing, trace):
        assert r"support-bot for [bold red]\u001b[2J" in shown
        assert not set(shown) & set("\x1b\x9b\u202e")
    assert "[masked]" in trace
    assert "swordfish" not in trace

    exported = [
        json.loads(line) for line in audit(shop, "export", "--tool", "orders.get").stdout.splitlines()
    ]
    [call] = [each for each in exported if each["event"] == "finished"]
    assert (call["call_id"], call["decision"], call["cost"]) == (shop.call.call_id, "allow", 0.5)
    assert call["arguments"] == {"note": HOSTILE, "pin": "[masked]"}
    [unknown] = json.loads(audit(shop, "list", "--error", "NotFound", "--json").stdout)
    assert (unknown["tool_name"], unknown["decision"]) == (HOSTILE, None)


def test_only_an_admin_reveals_arguments(shop):
    keys = shop.store.keys
    for key in ("", keys.create("person", "dana"), keys.create("agent", "root"), "reach_made-up"):
        refused = audit(shop, "reveal", shop.call.call_id, key=key)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "Traceback" not in refused.stderr
    revealed = audit(shop, "reveal", shop.call.call_id, key=keys.create("person", "root"))
    assert json.loads(revealed.stdout) == ARGUMENTS
    assert shop.store.trace(shop.call.trace_id)[-1]["actor"] == "root"


def test_the_documented_commands_run(shop):
    key = shop.store.keys.create("person", "root")
    values = {"TRACE_ID": shop.call.trace_id, "CALL_ID": shop.call.call_id}
    values["ANCHOR"] = shop.store.verify()["anchor"]
    for line in documented("reference/audit.md", "sh"):
        if line.startswith("export "):  # the settings for a new key, which have tests of their own
            continue
        words = [values.get(word, word) for word in shlex.split(line.partition(">")[0])]
        ended = audit(shop, *words[2:], key=key)
        assert (ended.returncode, ended.stderr) == (0, ""), line


def test_verify_fails_and_names_an_edited_row(site):
    site.store.keys.create("agent", "bot")
    sql(site.database_url, "UPDATE audit_events SET actor = 'nobody'")
    ended = site.reach("audit", "verify", "--json")
    assert (ended.returncode, json.loads(ended.stdout)["ok"]) == (1, False)
    assert "Row 1 was edited" in ended.stderr


def test_a_folder_without_an_audit_does_not_pass_for_an_intact_one(site):
    ended = site.reach("audit", "verify", DATABASE_URL="", REDIS_URL="")
    assert ended.returncode == 1
    assert "no audit here" in ended.stderr


def test_gauges_show_what_calls_wait_for(shop):
    eventually(lambda: metric(scrape(shop.port), "reach_limit_binding"))
    page = scrape(shop.port)
    assert metric(page, "reach_limit_binding", tool="orders.count", of="tool", limit="rate_limit") == [1]
    assert metric(page, "reach_queue_depth", tool="orders.count", state="waiting") == [1]
    assert metric(page, "reach_queue_depth", tool="orders.refund", state="awaiting_approval") == [1]
    assert metric(page, "reach_breaker_state", tool="orders.get", state="closed") == [1]
    assert metric(page, "reach_calls_total", tool="orders.unused", status="success") == [0]
    assert metric(page, "reach_calls_total", tool="(unknown)") == [1]
    assert metric(page, "reach_workers") == [1]


def test_the_manual_lists_exactly_the_metrics_that_are_served(shop):
    listed = re.findall(
        r"^\| `(reach_\w+)`", (REPOSITORY / "docs" / "reference/metrics.md").read_text(), re.MULTILINE
    )
    assert set(listed) == set(re.findall(r"# TYPE (reach_\w+)", scrape(shop.port)))


def test_promtool_accepts_the_metrics_and_the_documented_queries(shop, tmp_path):
    queries = documented("reference/metrics.md", "promql")
    rules = [{"record": f"example:{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "manual", "rules": rules}]}))
    for what in (["metrics"], ["rules", tmp_path / "rules.yaml"]):
        command = [need("promtool"), "check", *what]
        checked = subprocess.run(command, input=scrape(shop.port), text=True, capture_output=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr
