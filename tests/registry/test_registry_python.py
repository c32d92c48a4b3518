import pytest

from reach_workers.registry.loading import read_registry
from tests.registry.registries import SHOP, load, one_tool, problems, write

FILES = {
    "hr.py": "raise SystemExit('never imported')",
    "_dates.py": "DAYS = 20",
    "other.py": "",
    "shop.yaml": SHOP,
}
SIGNATURE = {
    "type": "object",
    "properties": {"employee": {"type": "string"}, "year": {"type": "integer"}},
    "required": ["employee"],
    "additionalProperties": False,
}


def described(*, decorated=True, is_async=False, description="Days left.", file="hr.py", **options):
    facts = {"decorated": decorated, "is_async": is_async, "description": description, "options": options}
    return {file: [{"function": "leave", "line": 7, "input_schema": SIGNATURE, **facts}]}


def test_each_python_file_is_probed_with_all_code_and_nothing_else(tmp_path):
    files = FILES | {
        "a.yaml": "- {name: a, handler: '_dates.py:today'}",
        "_lib/x.py": b"\xef\xbb\xbfx = 1\r\n",
    }
    parts = read_registry(write(tmp_path, files), {}).parts
    assert {name: part.probe.config["functions"] for name, part in parts.items()} == {
        "hr.py": [],
        "other.py": [],
        "_dates.py": ["today"],
    }
    probe = parts["hr.py"].probe
    assert (probe.kind, probe.config["file"], probe.secrets, probe.network) == ("python", "hr.py", (), ())
    assert probe.code.files.keys() == {"hr.py", "other.py", "_dates.py", "_lib/x.py"}
    assert probe.code.files["_lib/x.py"] == "x = 1\n"


@pytest.mark.parametrize(("is_async", "per_worker"), [(False, 4), (True, None)])
def test_a_bare_tool_takes_everything_from_its_function(tmp_path, is_async, per_worker):
    binding = load(tmp_path, FILES, described(is_async=is_async))["leave"]
    tool, sandbox = binding.operation.tool, binding.sandbox
    assert (tool.level, tool.scope, tool.description, tool.input_schema) == (
        "L2",
        "leave",
        "Days left.",
        SIGNATURE,
    )
    assert (tool.per_worker, sandbox.exclusive) == (per_worker, not is_async)
    assert (sandbox.name, sandbox.config) == ("leave", {"file": "hr.py", "function": "leave"})
    assert (sandbox.secrets, sandbox.network, sandbox.read, sandbox.write) == ((), (), (), ())


def test_a_tool_reaches_what_it_declares_and_its_upstream(tmp_path):
    options = {
        "upstream": "shop",
        "secrets": ["HR_KEY"],
        "network": ["hr.example", "${DB}", "http://b.example/x", "*.c.example:*"],
        "paths": {"read": ["data", "/srv/hr"], "write": "out"},
        "memory_mb": 256,
        "summary": {"function": "hr.py:brief"},
    }
    binding = load(tmp_path, FILES, described(**options), DB="db:5432")["leave"]
    sandbox = binding.sandbox
    assert (sandbox.secrets, sandbox.memory_mb) == (("HR_KEY", "SHOP_TOKEN"), 256)
    assert sandbox.network == (
        "*.c.example:*",
        "b.example:80",
        "db:5432",
        "hr.example:443",
        "shop.example:443",
    )
    assert (sandbox.read, sandbox.write) == ((str(tmp_path / "data"), "/srv/hr"), (str(tmp_path / "out"),))
    assert sandbox.config["server"]["base_url"] == "https://shop.example/api/"
    assert binding.operation.shaping.summary_function == "hr.py:brief"


def test_a_bound_parameter_is_hidden_from_the_model(tmp_path):
    schema = load(tmp_path, FILES, described(bind={"employee": "user_id"}))[
        "leave"
    ].operation.tool.input_schema
    assert (list(schema["properties"]), schema.get("required")) == (["year"], None)


HANDLED = FILES | {"a.yaml": "- name: hr.leave\n  handler: hr.py:leave\n  level: L3"}


def test_a_yaml_entry_wins_over_its_function_and_replaces_its_tool(tmp_path):
    (binding,) = load(tmp_path, HANDLED, described(level="L1", cost=2)).values()
    tool = binding.operation.tool
    assert (tool.name, tool.level, tool.cost, tool.description) == ("hr.leave", "L3", 2, "Days left.")


def test_a_function_with_a_name_of_its_own_stays_a_tool(tmp_path):
    assert load(tmp_path, HANDLED, described(name="hr.days")).keys() == {"hr.leave", "hr.days"}


@pytest.mark.parametrize(
    ("files", "description", "expected"),
    [
        (FILES, described(levle="L1"), "hr.py:7: unknown key 'levle'; did you mean 'level'?"),
        (FILES, described(bind={"employe": "user_id"}), "hr.py:7: leave() has no parameter 'employe'"),
        (FILES, described(input_schema={"year": "integer"}), "hr.py:7: leave() needs 'employee'"),
        (FILES, described(description="Use ghp_" + "a1B2" * 9), "hr.py:7: this looks like a credential"),
        (FILES, {"hr.py": "nonsense"}, "hr.py:1: its sandbox gave no usable description"),
        (
            FILES | {"a.yaml": one_tool()},
            described(name="t"),
            "hr.py:7: the tool 't' is also defined at a.yaml:1",
        ),
        (HANDLED, {}, "a.yaml:2: hr.py has no function 'leave'"),
        (FILES | {"a.yaml": "- {name: a, handler: 'hrr.py:f'}"}, {}, "a.yaml:1: the registry has no file"),
    ],
)
def test_problems_point_at_the_function_or_its_entry(tmp_path, files, description, expected):
    (problem,) = problems(tmp_path, files, description)
    assert problem.startswith(expected)


@pytest.mark.parametrize(
    ("edits", "options", "changes"),
    [
        ({}, {}, False),
        ({"other.py": "x = 1"}, {}, False),
        ({"hr.py": "x = 1"}, {}, True),
        ({"_dates.py": "DAYS = 30"}, {}, True),
        ({}, {"paths": {"write": ["data"]}}, True),
        ({}, {"network": ["a.example:443"]}, True),
        ({}, {"secrets": ["KEY"]}, True),
    ],
)
def test_the_digest_covers_code_and_grants_but_not_the_folders_place(tmp_path, edits, options, changes):
    usual = {"paths": {"read": ["data"]}}
    here = load(tmp_path / "here", FILES, described(**usual))["leave"]
    there = load(tmp_path / "there", FILES | edits, described(**usual | options))["leave"]
    assert (here.operation.tool.digest != there.operation.tool.digest) == changes
