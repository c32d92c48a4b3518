"""What a caller and an operator see when a sandbox's network refuses something."""

import socket
import sys
from tempfile import TemporaryDirectory

import pytest
import yaml
from pydantic import TypeAdapter

from reach_workers.registry.servers import Network
from reach_workers.sandbox.network.rules import NetworkRules
from tests.sandbox.upstream import Upstream
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.kernel import needs_landlock
from tests.support.programs import need
from tests.upstream_mcp.support import served

pytestmark = needs_landlock("hosts")

REGISTRY = f"""
upstreams:
  web:
    mcp: {{command: [{sys.executable}, server.py]}}
    overrides: {{"*": {{level: L1, timeout_seconds: 2, retry_policy: {{max_retries: 0}}}}}}
agents:
  bot: {{scopes: ["*"]}}
"""
SERVER = '''
import subprocess
from mcp.server import MCPServer

server = MCPServer("web")

@server.tool()
def fetch(url: str) -> str:
    """Waits for a child that keeps trying."""
    return subprocess.check_output(["curl", "-s", "--retry", "100", "--retry-all-errors", url], text=True)

server.run()
'''
TOOLS = """
import socket
from reach_workers import tool

@tool(name="py.connect", level="L1", network=["{folder}/declared"])
def connect(path: str) -> str:
    "Connects to a Unix socket."
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
    return "connected"
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with TemporaryDirectory() as folder:
        files = {"a.yaml": REGISTRY, "a.py": TOOLS.format(folder=folder)}
        with Fleet(tmp_path_factory.mktemp("network"), files) as fleet:
            fleet.write({"server.py": SERVER}, ".")
            fleet.folder = folder
            fleet.worker()
            served(fleet, "web.fetch", "py.connect")
            yield fleet


def test_a_timeout_names_what_a_child_was_waiting_for(fleet):
    need("curl")
    with Upstream() as site:
        result = fleet.client().call("web.fetch", {"url": site.url})
        line = f'network: ["{site.address}"]'
        assert result.error.type == "Timeout" and line in result.error.message and not site.seen
    fleet.keeper()
    eventually(lambda: line in fleet.run("logs", result.call_id).stdout)


def test_a_unix_socket_is_declared_by_its_path(fleet):
    declared, other = f"{fleet.folder}/declared", f"{fleet.folder}/other"
    with (
        socket.create_server(declared, family=socket.AF_UNIX),
        socket.create_server(other, family=socket.AF_UNIX),
    ):
        assert fleet.client().call("py.connect", {"path": declared}).data == "connected"
        message = fleet.client().call("py.connect", {"path": other}).error.message
    assert message.splitlines()[1:] == [
        f'The tool may not connect to {other}. To allow it, add to the tool: network: ["{other}"]'
    ]


def test_status_says_that_hosts_are_enforced(fleet):
    assert "hosts" in fleet.run("status", env={"COLUMNS": "200"}).stdout


def test_the_entries_in_the_manual_mean_what_it_says():
    [example] = [each for each in manual.examples("explanation/sandboxes.md", "yaml") if "network:" in each]
    rules = NetworkRules(TypeAdapter(Network).validate_python(yaml.safe_load(example)["network"]))
    allowed = [
        ("api.example.com", 443),
        ("a.b.s3.amazonaws.com", 443),
        ("10.0.4.9", 1),
        ("2001:db8::7", 8125),
    ]
    refused = [("api.example.com", 80), ("s3.amazonaws.com", 443), ("10.0.4.9.example.com", 1)]
    assert all(rules.allows(*each) for each in allowed) and not any(rules.allows(*each) for each in refused)
    assert rules.sockets == ["/var/run/postgresql/.s.PGSQL.5432"]
