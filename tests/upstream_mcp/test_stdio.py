"""A server of the oldest revision, on stdio, that misbehaves on request."""

import json
import shutil
import venv

import pytest

from tests.support.fleet import Fleet, eventually
from tests.support.kernel import needs_landlock
from tests.upstream_mcp.support import ACCESS, HERE, data, descendants, is_gone, kill, served

TOKEN = "s3cret-of-the-old-server"
REGISTRY = """
agents:
  careful: {scopes: ['*']}
upstreams:
  old:
    mcp:
      command: [python, servers/old_server.py, state]
      env: {COLOUR: green}
      secrets: {TOKEN: OLD_TOKEN}
      paths: {write: [state]}
    circuit_breaker: false
    overrides:
      spin: {timeout_seconds: 2}
      answer: {mask: [phone]}
      answer_checked: {success_when: {ok: true}, summary: 'ok is {{ ok }}'}
      answer_picked: {result_path: ok}
      flood: {timeout_seconds: 60}
  new:
    mcp: {command: [.tools/own/bin/python, servers/new_server.py]}
"""
DEFAULTS = {"type": "object", "properties": {"state": {"type": "string"}, "id": {"default": "##default"}}}
DRAFT_4 = {"ttl": {"type": "integer", "minimum": 0, "exclusiveMinimum": True}}
EITHER = {"oneOf": [{"type": "string", "pattern": "^[\\w-.]+$"}, {"type": "string", "pattern": "^#"}]}
SLUGS = {"slug": EITHER, "owner": {"$ref": "#/nowhere"}, "count": {"type": "integer", "required": True}}
ODD_TOOLS = [
    {"name": "defaults", "inputSchema": DEFAULTS},
    {"name": "answer_checked", "inputSchema": {"type": "object"}},
    {"name": "answer_picked", "inputSchema": {"type": "object"}},
    {"name": "record", "inputSchema": {"type": "object", "properties": DRAFT_4, "required": None}},
    {"name": "slug", "inputSchema": {"type": "object", "properties": SLUGS}},
    {"name": "regions", "inputSchema": {}, "outputSchema": [], "annotations": "none"},
    {"name": "wordy one", "description": "a\U000e0041\x1bb" + "c" * 9000, "inputSchema": {"type": "object"}},
    {"name": "broken", "inputSchema": {"type": "object", "properties": {"a": {"type": "wrong"}}}},
    {"name": "schemaless"},
    {"name": "listy", "inputSchema": {"type": "array"}},
    "no object",
    {"name": "huge", "inputSchema": {"type": "object", "properties": {"a": {"enum": ["x" * 70_000]}}}},
]
PERSON = {"name": "Dana", "phone": "555-0100"}
MASKED = {"name": "Dana", "phone": "[masked]"}
IMAGE = {"type": "image", "data": "aGVsbG8=", "mimeType": "image/png"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("stdio")
    with Fleet(root, {**ACCESS, "old.yaml": REGISTRY}, {"OTHER_TOKEN": "not-for-this-server"}) as fleet:
        fleet.write({".env": f"OLD_TOKEN={TOKEN}", "state/tools.json": json.dumps(ODD_TOOLS)}, ".")
        fleet.write({"servers/customers.csv": "private"}, ".")
        shutil.copy(HERE / "old_server.py", root / "servers")
        shutil.copy(HERE / "new_server.py", root / "servers")
        venv.create(root / ".tools/own", symlinks=True)
        fleet.the_worker = fleet.worker()
        served(fleet, "old.answer", "new.prefix")
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def seen(fleet, start):
    return [line for line in (fleet.root / "state/seen").read_text().splitlines() if line.startswith(start)]


def texts(*values):
    return [{"type": "text", "text": each if isinstance(each, str) else json.dumps(each)} for each in values]


def answer(reach, content, tool="answer", **more):
    return reach.call(f"old.{tool}", {"result": {"content": content, **more}})


def test_every_page_is_read_and_a_hint_lowers_no_level(fleet):
    tools = {name: each for name, each in fleet.ledger("catalog").tools.items() if each.upstream == "old"}
    assert len(tools) == 18
    assert {(tool.level, tool.idempotent) for tool in tools.values()} == {("L2", False)}
    assert tools["old.wordy_one"].description == "ab" + "c" * 1997 + "…"


def test_a_server_with_no_handshake_runs_in_a_virtual_environment_of_its_own(fleet, reach):
    assert data(reach.call("new.prefix", {})) == str(fleet.root / ".tools/own")


def test_check_names_the_tools_that_are_left_out(fleet):
    warnings = "\n".join(json.loads(fleet.run("check", "--json").stdout)["warnings"])
    assert "old.broken leaves to its server to check: `type` of a" in warnings
    assert "old.slug leaves to its server to check: `pattern` of slug, `$ref` of owner" in warnings
    assert "old.schemaless" not in warnings
    assert "old.listy is left out" in warnings
    assert "old.huge leaves to its server to check: any rule but the names and types" in warnings


def test_a_schema_that_cannot_be_checked_in_full_is_loosened(reach):
    for tool, arguments in ("record", {"ttl": 1}), ("slug", {"slug": "#a", "owner": 1}), ("regions", {}):
        assert data(reach.call(f"old.{tool}", arguments)) == arguments
    for tool, arguments in ("record", {"ttl": 0}), ("slug", {"count": "many"}):
        assert reach.call(f"old.{tool}", arguments).error.type == "ValidationError"


def test_a_default_of_the_servers_schema_is_shown_and_not_sent(fleet, reach):
    assert fleet.ledger("catalog").tools["old.defaults"].input_schema == DEFAULTS
    assert data(reach.call("old.defaults", {"state": "ACTIVE"})) == {"state": "ACTIVE"}
    waiting = fleet.client("careful").call("old.defaults", {"state": "ACTIVE"})
    assert waiting.status == "need_approval"
    assert [each.call.arguments for each in fleet.ledger("parked_page", 0)] == [{"state": "ACTIVE"}]
    fleet.client("careful").cancel(waiting.call_id)


def test_a_null_that_the_server_does_not_allow_is_not_dropped(reach):
    assert "state: cannot be null" in reach.call("old.defaults", {"state": None}).error.message


def test_text_beside_structured_content_arrives_too(reach):
    said, structured = texts("The meeting moved to Friday."), {"ok": True}
    both = {"content": said, "structuredContent": structured}
    result = answer(reach, [*said, *texts(structured)], structuredContent=structured)
    assert data(result) == both
    assert "Friday" in result.for_model() and '"ok"' in result.for_model()

    checked = answer(reach, said, "answer_checked", structuredContent=structured)
    assert (data(checked), checked.summary) == (both, "ok is True")
    assert answer(reach, said, "answer_checked", structuredContent={"ok": False}).error.type == "ToolError"
    assert data(answer(reach, said, "answer_picked", structuredContent=structured)) is True
    failed = answer(reach, texts("No."), structuredContent={"code": 7}, isError=True)
    assert failed.error.message == 'No.\n{"code":7}'


def test_the_server_gets_only_its_own_variables(reach):
    names = set(data(reach.call("old.env", {}))["names"])
    assert {"TOKEN", "COLOUR"} <= names
    assert names.isdisjoint({"OTHER_TOKEN", "OLD_TOKEN"})


@needs_landlock()
@pytest.mark.parametrize("path", [".env", ".reach/redis-url", "servers/customers.csv", "registry/old.yaml"])
def test_the_server_reads_no_file_that_is_not_declared(reach, path):
    assert data(reach.call("old.open", {"path": path})) == ["Permission denied"]


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], None, None),
        (texts("1.10"), None, "1.10"),
        (texts("cut $HALF"), None, "cut \ufffd"),
        (texts('{"a": "cut \\ud83d"}'), None, {"a": "cut \ufffd"}),
        (texts("<a><phone>555-0100</phone></a>"), None, "[masked]"),
        (texts("3"), {"result": 3}, 3),
        (texts({"a": 1}, "b"), {"result": [{"a": 1}, "b"]}, [{"a": 1}, "b"]),
        (texts("a.txt"), {"file": "a.txt", "size": 1}, {"file": "a.txt", "size": 1}),
        (texts("one", "two"), None, "one\ntwo"),
        (texts(f"\n{json.dumps(PERSON)}"), None, MASKED),
        (texts(PERSON, PERSON), None, [MASKED, MASKED]),
        (texts(f"Found: {json.dumps(PERSON)}"), None, "[masked]"),
        (texts("Dana is on 555-0100"), PERSON, MASKED),
        (texts(PERSON), {"result": json.dumps(PERSON)}, MASKED),
        (texts("555-0100"), {"phone": "555-0100"}, {"phone": "[masked]"}),
        (texts("555-0100"), {"Phone": "555-0100"}, {"Phone": "[masked]"}),
        (texts({"result": 3}), {"result": 3}, {"result": 3}),
        (texts('{"sum": 1.000000000000000001}'), None, {"sum": "1.000000000000000001"}),
        (texts('{"sum": 1.000000000000000001}'), {"sum": "$LONG"}, {"sum": "1.000000000000000001"}),
        ([*texts("On 555-0100"), IMAGE], PERSON, {"content": [IMAGE], "structuredContent": MASKED}),
    ],
)
def test_results_become_plain_data_in_which_no_masked_field_survives(reach, content, structured, expected):
    more = {} if structured is None else {"structuredContent": structured}
    assert data(answer(reach, content, **more)) == expected


def test_a_secret_is_scrubbed_from_content_and_from_structured_content(reach):
    resource = {"type": "resource", "resource": {"uri": "memo://a", "text": "key $TOKEN"}}
    got = data(answer(reach, [resource, IMAGE], structuredContent={"key": "$TOKEN"}))
    assert (got["content"][0]["resource"]["text"], got["structuredContent"]) == (
        "key [masked]",
        {"key": "[masked]"},
    )


def test_an_error_result_is_a_masked_tool_error(reach):
    result = answer(reach, texts("No access with $TOKEN", PERSON), isError=True)
    assert (result.error.type, result.executed) == ("ToolError", "yes")
    assert result.error.message == 'No access with [masked]\n{"name":"Dana","phone":"[masked]"}'


def test_an_answer_that_is_not_mcp_fails_only_that_call(reach):
    result = answer(reach, [{"type": "text", "phone": "555-0100"}])
    assert result.error.type == "UpstreamError" and "555" not in result.error.message
    assert data(answer(reach, texts("fine"))) == "fine"


def test_a_large_result_arrives_and_one_past_the_limit_is_refused(reach):
    assert len(data(reach.call("old.flood", {"megabytes": 3}))) == (3 << 20) + 2
    assert reach.call("old.flood", {"megabytes": 50}).error.type == "TooLarge"


def test_a_write_in_flight_when_the_server_dies_is_unknown_and_not_repeated(fleet, reach):
    result = reach.call("old.die", {})
    assert (result.error.type, result.executed, result.attempts) == ("UpstreamError", "unknown", 1)
    assert data(reach.call("old.pid", {}))
    assert len(seen(fleet, "dying")) == 1


def test_a_write_that_a_dead_server_never_read_goes_to_the_next_one(fleet, reach):
    [first] = data(reach.call("old.pid", {}))
    [server] = [each for each in descendants(fleet.the_worker, "old_server") if each.pid == first]
    server.suspend()
    call_id = reach.submit("old.pid", {})
    eventually(lambda: fleet.tool_status("old.pid").running)
    assert reach.wait(call_id, timeout=0.3).status == "pending"
    kill([server])
    assert data(reach.wait(call_id, timeout=30)) != [first]


def test_a_timeout_stops_a_busy_server_and_its_children(fleet, reach):
    data(reach.call("old.pid", {}))
    assert reach.call("old.spin", {}).error.type == "Timeout"
    pids = seen(fleet, "spinning")[-1].split()[1:]
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))
    assert data(reach.call("old.pid", {}))


def test_a_busy_server_dies_with_its_sandbox(fleet, reach):
    data(reach.call("old.pid", {}))
    before = len(seen(fleet, "spinning"))
    call_id = reach.submit("old.spin", {})
    pids = eventually(lambda: seen(fleet, "spinning")[before:])[0].split()[1:]
    kill(descendants(fleet.the_worker, "reach_workers.sandbox"))
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))
    assert reach.wait(call_id, timeout=30).executed == "unknown"


def test_the_server_is_told_of_a_cancellation(fleet, reach):
    call_id = reach.submit("old.wait", {})
    eventually(lambda: seen(fleet, "waiting"))
    reach.cancel(call_id)
    assert reach.wait(call_id, timeout=30).error.type == "Cancelled"
    eventually(lambda: seen(fleet, "notifications/cancelled"))


def test_a_rotated_secret_reaches_a_new_process(fleet, reach):
    assert data(reach.call("old.env", {}))["length"] == len(TOKEN)
    fleet.write({".env": f"OLD_TOKEN={TOKEN}-2"}, ".")
    eventually(lambda: data(reach.call("old.env", {}))["length"] == len(TOKEN) + 2)


def test_an_answer_that_is_not_valid_mcp_fails_its_call_at_once(reach):

    result = reach.call("old.answer", {"result": "no object"})
    assert (result.error.type, result.executed) == ("UpstreamError", "unknown")
    assert "not valid MCP" in result.error.message
