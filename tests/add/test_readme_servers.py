"""Three public servers, pasted as their READMEs give them, do real work."""

import json
import re
import subprocess

import pytest

from tests.add.support import Site, registry_text
from tests.cli.commands import reach
from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.programs import need
from tests.upstream_mcp.support import ACCESS, data, descendants, kill, served

pytestmark = pytest.mark.timeout(420)

GIT = '"mcpServers": {"git": {"command": "uvx", "args": ["mcp-server-git", "--repository", "%s"]}}'
# The server itself refuses loopback without this argument.
FETCH = {
    "mcp": {"servers": {"fetch": {"command": "uvx", "args": ["mcp-server-fetch", "--allow-private-ips"]}}}
}
PAGE = b"<html><body><article><h1>Hours</h1><p>We open at nine.</p></article></body></html>"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    need("npm")
    root, repository = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("repository")
    subprocess.run([need("git"), "init", "--quiet", repository], check=True)
    with Fleet(root, ACCESS) as fleet:
        fleet.repository, fleet.said = repository, {}
        memory = manual.examples("how-to/mcp-upstreams.md", "json")[0]
        for name, pasted in {"git": GIT % repository, "memory": memory}.items():
            done = reach(root, "add", stdin=pasted)
            assert done.returncode == 0, done.stdout + done.stderr
            fleet.said[name] = done.stdout
        fleet.the_worker = fleet.worker()
        # This one comes while the worker runs, so that both want to install it.
        fleet.said["fetch"] = reach(root, "add", stdin=json.dumps(FETCH)).stdout
        served(fleet, "git.git_commit", "memory.read_graph", "fetch.fetch")
        yield fleet


def test_it_shows_the_tools_and_what_to_grant_and_records_each_version(fleet):
    assert "git.git_status" in fleet.said["git"] and 'scopes: ["git.*"]' in fleet.said["git"]
    assert "It has 1 tool: fetch.fetch" in fleet.said["fetch"]
    assert (fleet.root / "registry/memory.yaml").read_text() in manual.examples(
        "how-to/mcp-upstreams.md", "yaml"
    )
    lock = json.loads((fleet.root / "registry/packages.lock").read_text())
    assert list(lock) == [
        "npx @modelcontextprotocol/server-memory",
        "uvx mcp-server-fetch",
        "uvx mcp-server-git",
    ]
    assert all(re.match(r"\d+\.\d+", each["version"]) for each in lock.values())
    assert "://" not in registry_text(fleet.root)


def test_the_git_server_commits(fleet):
    (fleet.repository / "a.txt").write_text("a")
    client, where = fleet.client(), {"repo_path": str(fleet.repository)}
    assert "a.txt" in data(client.call("git.git_status", where))
    data(client.call("git.git_add", where | {"files": ["a.txt"]}))
    data(client.call("git.git_commit", where | {"message": "Add a"}))
    log = subprocess.run(["git", "log", "--format=%s"], cwd=fleet.repository, capture_output=True, text=True)
    assert log.stdout == "Add a\n"


def test_the_memory_server_remembers_across_a_restart(fleet):
    client, entity = fleet.client(), {"name": "Ada", "entityType": "person", "observations": ["likes tea"]}
    data(client.call("memory.create_entities", {"entities": [entity]}))
    kill(descendants(fleet.the_worker, "mcp-server-memory"))
    assert data(client.call("memory.read_graph", {}))["entities"] == [entity]
    assert "likes tea" in (fleet.root / "data/memory/memory.jsonl").read_text()


def test_the_fetch_server_reads_a_page_once_the_line_that_it_asks_for_is_added(fleet):
    client, file = fleet.client(), fleet.root / "registry/fetch.yaml"
    with Site() as site:
        site.pages["/hours"] = "text/html", PAGE
        arguments = {"url": f"{site.url}/hours"}
        line = f'network: ["{site.address}"]'
        assert line in client.call("fetch.fetch", arguments).error.message
        file.write_text(f"{file.read_text()}      {line}\n")
        page = eventually(lambda: client.call("fetch.fetch", arguments).data, 90)
    assert "We open at nine." in page and "<p>" not in page


def test_a_command_that_is_written_by_hand_is_installed_by_reach_check(fleet, tmp_path):
    (tmp_path / "registry").mkdir()
    command = '[npx, -y, "@modelcontextprotocol/server-memory@latest"]'
    (tmp_path / "registry/r.yaml").write_text(f"upstreams: {{mem: {{mcp: {{command: {command}}}}}}}")
    done = reach(tmp_path, "check", "--json")
    assert "mem.read_graph" in json.loads(done.stdout)["tools"]
    assert (tmp_path / "registry/packages.lock").exists()
