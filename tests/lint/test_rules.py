"""Each warning of `reach check`, and what must not set it off."""

import json
import re
import shutil
from pathlib import Path

import pytest

from reach_workers.errors import RegistryError
from reach_workers.registry.lint import RULES, lint
from reach_workers.settings import Settings
from reach_workers.worker.discovery import check_registry
from tests.cli.commands import reach
from tests.registry.registries import write
from tests.support.kernel import UNCONFINED_IF_NEEDED

ROOT = Path(__file__).parents[2]
OPEN = "agents: {bot: {scopes: ['*'], acts_for: ['*']}}"
GOOD = {
    "name": "orders.get",
    "description": "Look up the status of an order.",
    "endpoint": "https://shop.example/orders",
    "output_format": ["status"],
}


def warnings(root, *tools, access=OPEN, files=None, with_tokens=False):
    """Each tool is GOOD with some changes, and takes one line for each field."""
    fields = ([f"{key}: {json.dumps(value)}" for key, value in (GOOD | tool).items()] for tool in tools)
    text = "\n".join("- " + "\n  ".join(lines) for lines in fields)
    write(root, {"tools.yaml": text, "access.yaml": access} | (files or {}))
    report = check_registry(Settings(root, UNCONFINED_IF_NEEDED))
    return lint(report.loaded.registry, report.loaded.parts, report.catalog, with_tokens=with_tokens)


def rules(found):
    return [re.search(r"\[([\w-]+)\]$", each)[1] for each in found]


def described(count):
    return {f"p{number}": {"type": "string", "description": "A filter."} for number in range(count)}


@pytest.mark.parametrize(
    ("change", "rule", "line", "words"),
    [
        ({"description": None}, "vague-description", 1, "has no description"),
        ({"description": "Fetches data."}, "vague-description", 2, "'Fetches data.'"),
        ({"description": "A tool to handle various order stuff"}, "vague-description", 2, "`when_to_use`"),
        ({"description": "查询数据"}, "vague-description", 2, "查询数据"),
        ({"input_schema": {"ref": "string"}}, "undescribed-parameter", 5, "'ref'"),
        ({"input_schema": described(11)}, "too-many-parameters", 5, "11 parameters"),
        *(
            ({"input_schema": {"order": schema}}, "invalid-mcp-header", 5, words)
            for schema, words in [
                ({"type": "string", "x-mcp-header": "My Order"}, "'My Order'"),
                ({"type": "number", "x-mcp-header": "Order"}, "'number'"),
            ]
        ),
        ({"output_format": None}, "no-output-format", 1, "`output_format`"),
        (
            {"method": "POST", "level": "L2", "retry_policy": {"retrable_codes": [503]}},
            "useless-retry",
            7,
            "idempotent",
        ),
        (
            {"level": "L2", "retry_policy": {"retry_on_timeout": True}},
            "useless-retry",
            6,
            "`retry_on_timeout`",
        ),
        ({"retry_policy": {"max_retries": 0, "retryable_codes": [503]}}, "useless-retry", 5, "is 0"),
        ({"retry_policy": {"retryable_codes": [200]}}, "useless-retry", 5, "HTTP 200"),
        ({"name": "orders.cancel"}, "unstated-level", 1, "runs without approval"),
        ({"name": "orders.searchAll", "method": "POST"}, "unstated-level", 1, "sounds like a read"),
        ({"method": "DELETE"}, "uncallable", 1, "`dangerous_tools`"),
        ({"hidden": True}, "uncallable", 1, "`calls`"),
        ({"allowed_roles": ["finance"]}, "uncallable", 1, "`allowed_roles`"),
    ],
)
def test_a_flaw_is_reported_with_its_line_and_its_fix(tmp_path, change, rule, line, words):
    (warning,) = warnings(tmp_path, change)
    assert rules([warning]) == [rule]
    assert warning.startswith(f"tools.yaml:{line}: orders.")
    assert words in warning


@pytest.mark.parametrize(
    "change",
    [
        {"description": "查询订单的物流状态"},
        {"description": "Get data.", "when_to_use": "The user asks where a parcel is."},
        {"input_schema": described(10)},
        {"input_schema": {"status": "string", "sort": {"type": "string", "enum": ["new", "old"]}}},
        {"input_schema": {"owner": "string"}, "bind": {"owner": "user_id"}},
        {
            "name": "orders.create",
            "method": "POST",
            "output_format": None,
            "retry_policy": {"max_retries": 5},
        },
        {"method": "POST", "level": "L1", "retry_policy": {"retryable_codes": [503]}},
    ],
)
def test_a_sound_tool_gets_no_warning(tmp_path, change):
    assert warnings(tmp_path, change) == []


@pytest.mark.parametrize(
    ("other", "overlaps"),
    [
        ("Retrieves the current status of an order", True),
        ("Look up the status of a refund.", False),
        ("Change the status of an order.", False),
    ],
)
def test_descriptions_overlap_only_if_nothing_sets_them_apart(tmp_path, other, overlaps):
    found = warnings(tmp_path, {}, {"name": "orders.other", "description": other})
    assert rules(found) == ["overlapping-descriptions"] * overlaps
    assert all("orders.other is described almost like orders.get (tools.yaml:1)" in each for each in found)


def test_a_tool_is_callable_through_a_parent_or_by_a_users_role(tmp_path):
    tools = (
        {"calls": ["inner.*"]},
        {"name": "inner.a", "hidden": True, "calls": ["deep"]},
        {"name": "deep", "hidden": True},
        {"name": "orders.sum", "description": "Add up a month's sales.", "allowed_roles": ["finance"]},
        {"name": "stock.count", "description": "Count what is in the warehouse."},
    )
    access = "{agents: {bot: {scopes: ['orders.*'], acts_for: [dana]}}, people: {%s: {roles: [finance]}}}"
    (warning,) = warnings(tmp_path, *tools, access=access % "dana")
    assert "stock.count may be called by nobody. Add 'stock.count' to the `scopes`" in warning
    assert len(warnings(tmp_path, *tools, access=access % "lee")) == 2
    assert len(warnings(tmp_path, *tools, access=access % "lee", with_tokens=True)) == 1


def test_a_python_tool_is_placed_in_its_file(tmp_path):
    code = '''
        from reach_workers import tool

        @tool(retry_policy={"retryable_codes": [503]})
        def leave_balance(who: str, year: int):
            """Count the days of leave that are left.

            Args:
                year: Such as 2026.
            """
    '''
    found = warnings(tmp_path, files={"hr.py": code})
    assert rules(found) == ["undescribed-parameter", "useless-retry", "unstated-level"]
    assert all(re.match(r"hr.py:[34]: leave_balance ", each) for each in found)
    assert "'who'. Give each a line under `Args:`" in found[0]


def test_a_schedule_is_reported_unless_its_call_is_approved_automatically(tmp_path):
    access = """
        agents:
          bot: {scopes: ["*"], auto_approve: [{tool: orders.refund, when: {amount: {maximum: 20}}}]}
        schedules:
          small: {cron: "0 9 * * *", agent: bot, tool: orders.refund, arguments: {amount: 5}}
          large: {cron: "0 9 * * *", agent: bot, tool: orders.refund, arguments: {amount: 50}}
    """
    refund = {"name": "orders.refund", "method": "POST", "description": "Refund an amount of money."}
    refund |= {"input_schema": {"amount": "number"}, "targets": []}
    (warning,) = warnings(tmp_path, refund, access=access)
    assert warning.startswith(
        "access.yaml:5: the schedule large would wait for a person to approve orders.refund"
    )
    assert "`auto_approve` of bot" in warning


MAIL = {
    "name": "orders.notify",
    "method": "POST",
    "description": "Send a mail about an order to a customer.",
    "input_schema": {name: {"type": "string", "description": "Text."} for name in ("to", "cc", "total")},
}


def test_an_automatically_approved_write_without_targets_gets_suggestions(tmp_path):
    access = "agents: {bot: {scopes: ['*'], auto_approve: ['orders.*']}}"
    (warning,) = warnings(tmp_path, MAIL, access=access)
    assert "add `targets: [to, cc]`. [no-targets]" in warning
    assert not warnings(tmp_path, MAIL)
    assert not warnings(tmp_path, MAIL | {"targets": "to, cc", "trusted": "yes"}, access=access)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"targets": ["too"]}, "`targets` names 'too', which is no argument; did you mean 'to'"),
        ({"targets": ["to"], "fallback_targets": ["title"]}, "`fallback_targets` names 'title'"),
        ({"targets_from": "request"}, "`targets_from` needs `targets`"),
        ({"targets": ["to"], "targets_from": "user"}, "request"),
        ({"trusted": {"id": True}}, "trusted"),
        ({"known_targets": ["general"]}, "`known_targets` needs `targets`"),
        ({"targets": ["to"], "known_targets": ["x.example/../*"]}, "matches nothing"),
        *(
            ({"targets": ["to"], "known_targets": ["general", each]}, f"anybody could match {each!r}")
            for each in (
                *("*", "*@*", "*corp.example", "corp.example*", "*.com", "bob@*", "*@*corp.example"),
                *("*@corp.*", "https://*", "https://corp.example*", "ftp://*", "/*", "*/docs", "team-*"),
            )
        ),
        ({"targets": ["to"], "follows_links": ["*"]}, "`follows_links` is only for a read"),
        ({"level": "L1", "targets": [], "follows_links": ["*"]}, "`follows_links` needs `targets`"),
        (
            {"level": "L1", "targets": ["to"], "targets_from": "request", "follows_links": ["*"]},
            "`follows_links` contradicts",
        ),
    ],
)
def test_a_slip_in_targets_is_a_problem(tmp_path, change, words):
    with pytest.raises(RegistryError, match=re.escape(words)):
        warnings(tmp_path, MAIL | change)


def test_an_imported_upstream_gets_one_line_for_each_rule(tmp_path):
    paths = {f"/{n}": {"get": {"operationId": f"op{n}", "responses": {}}} for n in range(300)}
    files = {
        "specs/api.json": json.dumps({"openapi": "3.0.0", "info": {}, "paths": paths}),
        "api.yaml": "upstreams: {api: {openapi: specs/api.json, base_url: 'https://api.example'}}",
    }
    found = warnings(tmp_path, files=files)
    assert "no-output-format" in rules(found) and len(set(rules(found))) == len(found)
    assert all(each.startswith("api.yaml:1: 300 tools of api (") and "`overrides`" in each for each in found)


def test_the_tools_of_a_database_get_no_warning(tmp_path):
    database = "upstreams: {staff: {sql: {credential_env: STAFF_URL, tables: [employees]}}}"
    assert warnings(tmp_path, {}, files={"staff.yaml": database}) == []


def test_thousands_of_like_findings_end_in_a_count(tmp_path):
    found = warnings(tmp_path, *({"name": f"orders.t{number}"} for number in range(5000)))
    assert rules(found) == ["overlapping-descriptions"] * 11
    assert "4,989 more in this file" in found[-1]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("result_path", "data[", "JMESPath"),
        ("result_path", "items[?lenght(name) > `0`]", "no function lenght()"),
        ("success_when", "contains(codes)", "takes 2"),
        ("success_when", {"size(errors)": 0}, "no function size()"),
        ("summary", "{{ status", "not valid"),
        ("summary", "{% if status %}{{ status | shout }}{% endif %}", "no filter 'shout'"),
        ("summary", "{% include 'other' %}", "cannot load another"),
        ("summary", "{% for a in b %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
    ],
)
def test_an_expression_that_cannot_run_fails_the_registry(tmp_path, key, value, words):
    with pytest.raises(RegistryError) as raised:
        warnings(tmp_path, {key: value})
    (problem,) = raised.value.problems
    assert problem.startswith("tools.yaml:5: ") and words in problem


def test_sound_expressions_pass(tmp_path):
    sound = {"result_path": "not_null(a, b, c[0:2])", "success_when": "length(errors) == `0`"}
    assert warnings(tmp_path, sound | {"summary": "{% if a is defined %}{{ a | upper }}{% endif %}"}) == []


def test_the_shop_and_the_starter_pass_strictly(tmp_path):
    shutil.copytree(ROOT / "registry", tmp_path / "shop/registry")
    (tmp_path / "new").mkdir()
    reach(tmp_path / "new", "init")
    for name in ("shop", "new"):
        done = reach(tmp_path / name, "check", "--strict", SHOP_TOKEN="a-token-for-the-shop")
        assert (done.returncode, done.stderr) == (0, "")


def test_only_strict_makes_a_warning_fail(tmp_path):
    (warning,) = warnings(tmp_path, {"output_format": None})
    plain, strict = reach(tmp_path, "check"), reach(tmp_path, "check", "--strict", "--json")
    assert (plain.returncode, plain.stderr) == (0, f"Warning: {warning}\n")
    assert plain.stderr in (ROOT / "docs/reference/check.md").read_text()
    assert strict.returncode == reach(tmp_path, "check", "--strict").returncode == 1
    assert json.loads(strict.stdout).items() >= {"ok": False, "warnings": [warning]}.items()
    assert reach(tmp_path, "check", "--strict", "--ignore", "no-output-format").returncode == 0
    assert "did you mean 'uncallable'" in reach(tmp_path, "check", "--ignore", "uncalable").stderr


def test_the_manual_names_every_rule():
    manual = (ROOT / "docs/reference/check.md").read_text().partition("## Warnings")[2]
    assert re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE) == list(RULES)
