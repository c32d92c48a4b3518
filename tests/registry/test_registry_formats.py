"""The shapes in which people write a registry, through a real fleet."""

import json

import pytest

from tests.registry.registries import load, one_tool, problems
from tests.support.fleet import Fleet
from tests.support.upstream import Upstream

TOOL = {"name": "t", "description": "开关 😀 a/b\u2028", "endpoint": "https://a.example/x", "cost": 1.5}
ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": ARGUMENTS, "strict": True}
READS_DATA = """
    import json
    from reach_workers import tool

    @tool(level="L1", paths={"read": ["registry/staff.json"]})
    async def staff() -> dict:
        with open("registry/staff.json") as file:
            return json.load(file)
"""
STAFF = {"people": {"dana": {"age": 41, "city": "Oslo"}}, "tools": [{"name": "hammer", "weight": 2}]}


@pytest.fixture(scope="module")
def api():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def bot(tmp_path_factory, api):
    url = f"http://{api.address}"
    files = {
        "access.json": json.dumps({"agents": {"bot": {"scopes": ["*"]}}}, indent="\t"),
        "tools.json": json.dumps([{"name": "from_json", "endpoint": f"{url}/json"}]),
        "one.yaml": f"name: alone\nendpoint: {url}/alone",
        "slow.yaml": f"name: slow\nendpoint: {url}/slow?hold=1\ntimeout_ms: 300",
        "openai.json": json.dumps({"type": "function", "function": FUNCTION, "endpoint": f"{url}/weather"}),
        "staff.py": READS_DATA,
        "staff.json": json.dumps(STAFF),
    }
    with Fleet(tmp_path_factory.mktemp("formats"), files) as fleet:
        fleet.worker()
        yield fleet.client()


@pytest.mark.parametrize(
    ("tool", "arguments", "path"),
    [("from_json", {}, "/json"), ("alone", {}, "/alone"), ("weather", {"city": "Oslo"}, "/weather")],
)
def test_a_tool_in_any_shape_of_file_is_served(bot, api, tool, arguments, path):
    result = bot.call(tool, arguments)
    assert result.status == "success", result.error
    assert len(api.seen(path=path)) == 1


def test_a_functions_parameters_are_checked(bot):
    assert "city" in bot.call("weather", {}).error.message


def test_a_timeout_in_milliseconds_holds(bot):
    error = bot.call("slow").error
    assert error.type == "Timeout" and "0.3" in error.message


def test_data_beside_a_tool_stays_data(bot):
    assert bot.call("staff").data == STAFF


AS_JSON = {
    "one tool": json.dumps(TOOL),
    "a list": json.dumps([TOOL], ensure_ascii=False),
    "tabs": json.dumps({"$schema": "../registry.schema.json", "tools": [TOOL]}, indent="\t"),
    "no spaces": json.dumps([TOOL], separators=(",", ":")).replace("/", "\\/"),
    "a colon on the next line": json.dumps([TOOL], separators=(",", "\n:")),
    "a byte-order mark": json.dumps([TOOL]).encode("utf-8-sig"),
    "UTF-16": json.dumps([TOOL], ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("case", AS_JSON)
def test_json_as_people_save_it_reads_like_yaml(tmp_path, case):
    as_yaml = one_tool('description: "开关 😀 a/b\\L"', "cost: 1.5", endpoint=TOOL["endpoint"])
    assert load(tmp_path / "a", {"t.json": AS_JSON[case]}) == load(tmp_path / "b", as_yaml)


@pytest.mark.parametrize(
    "data",
    [
        '[{"name": "Ada", "age": 36}]',
        '{"name": "run 7", "parameters": {"rate": 0.1}}',
        '{"openapi": "3.0.0", "paths": {}}',
        '[{"name": "eu", "endpoint": "db.example", "port": 1, "zone": "a"}]',
        '{"a": NaN}\n{"a": 2}',
        "",
    ],
)
def test_other_json_is_left_alone(tmp_path, data):
    assert load(tmp_path, {"data.json": data, "t.yaml": one_tool()}).keys() == {"t"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps([TOOL | {"levle": "L1"}], indent=1), "t.json:7: unknown key 'levle'; did you mean"),
        ('{"tools": [\n{"name": "t"},\n]}', "t.json:3: not valid JSON"),
        ('{"mcpServers": {"time": {"command": "mcp-server-time"}}}', "t.json:1: `mcpServers` is how"),
    ],
)
def test_a_fault_in_json_has_its_line_and_the_way_to_mark_data(tmp_path, text, expected):
    problem, hint = problems(tmp_path, {"t.json": text})
    assert problem.startswith(expected)
    assert "if it is data" in hint


@pytest.mark.parametrize("written", [FUNCTION, [FUNCTION], [{"type": "function", "function": FUNCTION}]])
def test_a_function_with_nothing_to_run_gets_one_message(tmp_path, written):
    assert problems(tmp_path, json.dumps(written)) == [
        "tools.yaml:1: weather needs an `endpoint` to call, or a `handler` such as file.py:function"
    ]


@pytest.mark.parametrize(
    ("other", "usual"),
    [
        ("timeout_ms: 5000", "timeout_seconds: 5"),
        ("retry_policy: {backoff_ms: 250}", "retry_policy: {backoff_seconds: 0.25}"),
        ("inputSchema: {a: string}", "input_schema: {a: string}"),
    ],
)
def test_other_spellings_give_the_same_tool(tmp_path, other, usual):
    assert load(tmp_path / "a", one_tool(other)) == load(tmp_path / "b", one_tool(usual))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["timeout_seconds: 1", "timeout_ms: 5"], "keep one"),
        (["timeout_ms: soon"], "`timeout_ms` must be a number"),
        (["timeout_ms: 5.000"], "`timeout_ms` must be a number"),
    ],
)
def test_an_unclear_time_is_refused(tmp_path, lines, words):
    [problem] = problems(tmp_path, one_tool(*lines))
    assert words in problem


def test_an_mcp_servers_args_follow_its_command(tmp_path):
    files = "upstreams: {time: {mcp: {command: mcp-server-time, args: [--local-timezone, UTC]}}}"
    sandbox = load(tmp_path, files, {"upstream:time": [{"name": "now"}]})["time.now"].sandbox
    assert list(sandbox.config["command"]) == ["mcp-server-time", "--local-timezone", "UTC"]
