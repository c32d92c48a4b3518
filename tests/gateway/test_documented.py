"""The pages' examples, and `reach health`, on a real `reach up` of the shop."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reach_workers.devstack.system import free_port
from tests.cli.commands import environment, reach, reported, running
from tests.support import manual
from tests.support.fleet import freeze
from tests.support.programs import REPOSITORY, need


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("shop"), free_port()
    shutil.copytree(REPOSITORY / "registry", folder / "registry")
    (folder / ".env").write_text(f"SHOP_URL=http://127.0.0.1:{free_port()}")
    up = ("up", "--port", str(port), "--metrics-port", "0")
    with running(folder, "demo", "--serve"), running(folder, *up) as fleet:
        assert f"Gateway  http://127.0.0.1:{port}" in fleet.output
        yield folder


def run_example(shop, page, language, marker=None, **env):
    """The first example that holds the marker or, without one, all of them in turn."""
    blocks = manual.examples(page, language)
    code = next(block for block in blocks if marker in block) if marker else "echo\n".join(blocks)
    code = code.replace("http://127.0.0.1:8000", (shop / ".reach" / "gateway-url").read_text())
    env = environment(NO_PROXY="127.0.0.1", **env)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    program = ["sh", "-e"] if language == "sh" else [sys.executable]
    done = subprocess.run([*program, "-c", code], cwd=shop, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_curl_examples_work(shop):
    need("curl")
    assert (
        json.loads(run_example(shop, "reference/gateway.md", "sh", "/v1/reach"))["data"]["status"]
        == "shipped"
    )
    printed = run_example(shop, "tutorial/quickstart.md", "sh", "/v1/reach")
    assert '"need_approval"' in printed and "support-bot for dana" in printed


def test_the_guide_to_http_and_mcp_works_from_top_to_bottom(shop):
    need("curl")
    printed = run_example(shop, "how-to/http-and-mcp.md", "sh").replace("}{", "}\n{")
    called, fetched, cancelled, listed, over_mcp = map(json.loads, printed.splitlines())
    assert called["data"]["status"] == over_mcp["result"]["structuredContent"]["status"] == "shipped"
    assert (fetched["status"], cancelled["error"]["type"]) == ("need_approval", "Cancelled")
    assert "orders__refund" in [tool["function"]["name"] for tool in listed["tools"]]


def test_the_python_examples_work(shop):
    assert "Being packed" in run_example(shop, "reference/client.md", "python", "run_tool_calls")
    key = reported(shop, "keys", "create", "--person", "dana")["key"]
    assert "'amount': 60" in run_example(shop, "how-to/approvals.md", "python", "approve", DANA_KEY=key)


def test_making_a_key_explains_mistakes(shop, tmp_path):
    assert reach(shop, "keys", "create").returncode == 2
    assert "not a time" in reach(shop, "keys", "create", "--agent", "faq-bot", "--expires", "soon").stderr
    assert "no agent 'fak-bot'" in reach(shop, "keys", "create", "--agent", "fak-bot").stderr
    assert "no project here" in reach(tmp_path, "keys", "create", "--agent", "faq-bot").stderr


def test_health_needs_redis_and_a_worker_that_consumes(shop):
    assert reported(shop, "health")["ok"] and reported(shop, "health", "--worker", "worker-1")["ok"]
    assert "no worker named 'other'" in reach(shop, "health", "--worker", "other").stderr
    assert reach(shop, "health", REACH_REDIS_URL=f"redis://127.0.0.1:{free_port()}").returncode == 1
    worker = psutil.Process(reported(shop, "status")["workers"][0]["pid"])
    freeze(worker.pid)
    try:
        assert reach(shop, "health", "--timeout", "1").returncode == 1
    finally:
        worker.send_signal(signal.SIGCONT)
