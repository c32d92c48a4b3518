"""The example of docs/how-to/browser.md, with a real Chromium."""

import sys

import pytest

from reach_workers.sandbox.confinement import in_force
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.programs import NODE_MODULES, need, node_program
from tests.upstream_mcp.support import Listener, descendants, is_gone, served

PAGE = """<!doctype html><title>Shop</title>
<button onclick="answer.textContent = 6 * 7 + ' in stock'">Check stock</button><p id="answer"></p>"""


def example(language):
    return manual.examples("how-to/browser.md", language)[0]


def website(folder):
    return Listener(
        lambda port: [sys.executable, "-m", "http.server", "-b127.0.0.1", "-d", folder, str(port)]
    )


@pytest.mark.timeout(300)
def test_an_agent_clicks_a_button_reaches_no_other_port_and_leaves_no_browser_behind(tmp_path):
    node_program("playwright-mcp")
    registry = example("yaml").replace("/usr/bin/chromium", need("chromium"))
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    with (
        website(tmp_path / "site") as site,
        website(tmp_path / "site") as other,
        Fleet(tmp_path, {"browser.yaml": registry}, {"SITE_PORT": str(site.port)}) as fleet,
    ):
        fleet.write({"index.html": PAGE}, "site")
        site.start()
        other.start()
        worker = fleet.worker()
        served(fleet, "browser.browser_click")
        names = {"reach": fleet.client("surfer"), "site": f"http://127.0.0.1:{site.port}/"}
        exec(example("python"), names)
        assert "42 in stock" in names["page"]
        assert "about:blank" in names["reach"].call("browser.browser_snapshot", user="dana").data
        assert "42 in stock" in names["reach"].call("browser.browser_snapshot").data

        if "ports" in in_force():
            refused = names["reach"].call(
                "browser.browser_navigate", {"url": f"http://127.0.0.1:{other.port}/"}
            )
            assert "ACCESS_DENIED" in refused.error.message

        browsers = descendants(worker, "--type=renderer")
        assert browsers
        worker.kill()
        eventually(lambda: all(is_gone(each.pid) for each in browsers))
