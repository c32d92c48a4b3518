"""Where the kernel cannot confine files, code that is not ours runs only with REACH_UNCONFINED=1."""

import json
import sys

import httpx
import pytest

from reach_workers.devstack.system import free_port
from tests.cli.commands import reach
from tests.fleet.support import outcome, read, registry, upstream
from tests.support.fleet import eventually
from tests.support.kernel import needs_landlock, without_landlock

REFUSING, ACCEPTING = {"REACH_UNCONFINED": "0"}, {"REACH_UNCONFINED": "1"}

# Importing the file, or starting the server, leaves a mark in the project folder if nothing stops it.
TOOLS = """
    import contextlib
    with contextlib.suppress(PermissionError):
        open("ran", "w").close()

    @tool(level="L1")
    def double(n: int) -> int:
        "Double a number."
        return 2 * n

    def brief(data):
        return "in brief"
"""
SERVER = """
import contextlib, mcp_server_time
with contextlib.suppress(PermissionError):
    open("ran", "w").close()
mcp_server_time.main()
"""
REGISTRY = registry(
    read("plain", upstream="api"),
    read("summarised", upstream="api", summary="tools.py:brief"),
    python=TOOLS,
    upstreams={"api": upstream(), "clock": {"mcp": {"command": [sys.executable, "-c", SERVER]}}},
)


def assert_says_why(text):
    assert "no Landlock" in text and "REACH_UNCONFINED=1" in text, text


def test_tool_code_is_refused_with_the_reason_and_declarative_tools_run(own_fleet):
    without_landlock(own_fleet.worker, env=REFUSING)
    bot = own_fleet.client()
    assert bot.call("plain").status == "success"
    eventually(
        lambda: sum("Landlock" in each for each in own_fleet.ledger("status").workers[0].problems) == 2
    )
    for tool in ("double", "summarised", "clock.get_current_time"):
        result = bot.call(tool)
        assert result.executed == "no"
        assert_says_why(result.error.message)
    assert_says_why(own_fleet.run("status").stdout)
    checked = without_landlock(own_fleet.run, "check", "--json", env=REFUSING)
    refused = [each for each in json.loads(checked.stdout)["warnings"] if "REACH_UNCONFINED=1" in each]
    assert sorted(each.partition(": ")[0] for each in refused) == ["summarised", "tools.py", "upstream:clock"]
    assert not (own_fleet.root / "ran").exists()


def test_the_setting_accepts_the_risk_in_plain_view_until_it_is_taken_back(own_fleet):
    (own_fleet.root / ".env").write_text("REACH_UNCONFINED=1")
    own_fleet.env.pop("REACH_UNCONFINED", None)
    port = free_port()
    own_fleet.spawn("keeper", "--metrics-port", str(port))
    worker, bot = without_landlock(own_fleet.worker), own_fleet.client()
    assert bot.call("double", {"n": 4}).data == 8
    assert bot.call("summarised").summary == "in brief"
    eventually(lambda: bot.call("clock.get_current_time", {"timezone": "UTC"}).status == "success", 60)
    assert (own_fleet.root / "ran").exists()
    [warning] = [
        each for each in own_fleet.ledger("status").warnings() if "unconfined" in each
    ]  # the console's
    assert warning in own_fleet.run("status").stdout and warning in worker.log.read_text()
    assert "reach_workers_unconfined 1.0" in httpx.get(f"http://127.0.0.1:{port}/metrics").text

    own_fleet.stop(worker)
    without_landlock(own_fleet.worker, env=REFUSING)
    assert_says_why(own_fleet.client().call("double", {"n": 4}).error.message)


@needs_landlock()
def test_a_worker_that_refuses_leaves_the_tools_to_one_that_confines(own_fleet):
    own_fleet.worker(env=ACCEPTING)
    without_landlock(own_fleet.worker, env=REFUSING)
    assert outcome(own_fleet.client().call("double", {"n": 4})) == ("success", "yes")
    assert not any(worker.unconfined for worker in own_fleet.ledger("status").workers)
    assert not (own_fleet.root / "ran").exists()


@pytest.mark.timeout(300)
def test_the_demo_runs_and_says_that_it_is_unconfined(tmp_path):
    done = without_landlock(reach, tmp_path, "demo", **REFUSING)
    assert "cannot confine tools" in done.stdout and "All 10 steps held" in done.stdout, (
        done.stdout + done.stderr
    )
