"""Servers that others wrote, through a real fleet."""

import base64

import pytest

from tests.support import manual
from tests.support.fleet import Fleet
from tests.support.programs import NODE_MODULES, need, node_program
from tests.upstream_mcp.support import ACCESS, data, descendants, kill, served


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("public")
    node_program("mcp-server-everything")
    need("npx")
    (root / "node_modules").symlink_to(NODE_MODULES)
    (root / "notes").mkdir()
    example = manual.examples("how-to/mcp-upstreams.md", "yaml")[0]
    everything = "upstreams: {everything: {mcp: {command: [npx, mcp-server-everything]}}}"
    with Fleet(root, {**ACCESS, "example.yaml": example, "everything.yaml": everything}) as fleet:
        fleet.the_worker = fleet.worker()
        served(fleet, "clock.convert_time", "everything.echo", "notes.write_file")
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def test_json_text_from_the_time_server_becomes_data(reach):
    arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00" in data(reach.call("clock.convert_time", arguments))["target"]["datetime"]
    refused = reach.call("clock.get_current_time", {"timezone": "Mars/Olympus"})
    assert (refused.error.type, "Mars/Olympus" in refused.error.message) == ("ToolError", True)


def test_the_filesystem_server_writes_and_reads_its_folder(fleet, reach):
    path = fleet.root / "notes" / "a.txt"
    data(reach.call("notes.write_file", {"path": str(path), "content": "你好"}))
    assert path.read_text() == data(reach.call("notes.read_text_file", {"path": str(path)})) == "你好"
    assert reach.call("notes.move_file", {}).error.type == "NotFound"


def test_text_structured_content_images_and_links_arrive(reach):
    assert data(reach.call("everything.echo", {"message": "hi"})) == "Echo: hi"
    assert "temperature" in data(reach.call("everything.get-structured-content", {"location": "Chicago"}))
    pictured = reach.call("everything.get-tiny-image", {})
    [image] = [block for block in data(pictured)["content"] if block["type"] == "image"]
    assert base64.b64decode(image["data"]).startswith(b"\x89PNG")
    assert "image/png" in pictured.for_model() and image["data"] not in pictured.for_model()
    links = data(reach.call("everything.get-resource-links", {"count": 2}))["content"]
    assert [block["type"] for block in links].count("resource_link") == 2


@pytest.mark.parametrize(
    ("program", "tool", "arguments"),
    [
        ("mcp-server-time", "clock.get_current_time", {"timezone": "UTC"}),
        ("mcp-server-everything", "everything.get-sum", {"a": 1, "b": 2}),
        ("mcp-server-filesystem", "notes.list_allowed_directories", {}),
    ],
)
def test_a_killed_server_is_started_again(fleet, reach, program, tool, arguments):
    data(reach.call(tool, arguments))
    kill(descendants(fleet.the_worker, program))
    assert data(reach.call(tool, arguments))
