import pytest

from tests.registry.registries import SHOP, load, problems

DB = "upstreams:\n  db:\n    sql: {credential_env: DB_URL, tables: [people], mask: [people.phone]}\n"


def statement(sql, *lines, upstream="db"):
    return "\n    ".join(["tools:\n  - name: t", f"upstream: {upstream}", f"statement: {sql}", *lines])


def test_one_line_gives_two_reading_tools_in_one_sandbox(tmp_path):
    tools = load(tmp_path, DB)
    assert {name: each.operation.tool.level for name, each in tools.items()} == {
        "db.query": "L1",
        "db.schema": "L1",
    }
    assert tools["db.query"].sandbox == tools["db.schema"].sandbox
    assert tools["db.query"].sandbox.secrets == ("DB_URL",)


def test_the_tools_can_be_left_out_or_changed(tmp_path):
    tools = load(tmp_path, DB + "    exclude: [schema]\n    overrides: {query: {level: L2}}")
    assert [(name, each.operation.tool.level) for name, each in tools.items()] == [("db.query", "L2")]
    assert load(tmp_path, DB.replace("[people]", "[]") + statement("SELECT 1")).keys() == {"t"}


@pytest.mark.parametrize(
    ("sql", "lines", "level", "writes"),
    [
        ("select replace(a, 'update', 'x')::text from p -- delete", [], "L1", False),
        (r"SELECT 'it\'s'", [], "L1", False),
        ("DELETE FROM p;", [], "L2", True),
        ("WITH d AS (DELETE FROM p RETURNING a) SELECT a FROM d", [], "L2", True),
        ("SELECT refund()", ["level: L2"], "L2", True),
        ("INSERT INTO p VALUES (1)", ["level: L1"], "L1", True),
    ],
)
def test_a_statement_that_writes_needs_approval_and_is_never_repeated(tmp_path, sql, lines, level, writes):
    binding = load(tmp_path, DB + statement(sql, *lines))["t"]
    tool = binding.operation.tool
    assert (tool.level, tool.idempotent, "writes" in binding.sandbox.config) == (level, not writes, writes)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (DB.replace("people.phone", "poeple.phone"), "did you mean 'people'"),
        (DB.replace(" tables: [people],", ""), "`tables` is missing"),
        (DB + "    base_url: https://a.example", "no meaning for a database"),
        (DB + "    overrides: {query: {mask: [name]}}", "in the `mask` of `sql`"),
        (DB + statement("SELECT 1; SELECT 2"), "must be one SELECT"),
        (DB + statement("DROP TABLE people"), "must be one SELECT"),
        (DB + statement("SELECT :nmae", "input_schema: {name: string}"), "did you mean 'name'"),
        (DB + statement("SELECT ':name'", "input_schema: {name: string}"), "outside any quotes"),
        (DB + statement("SELECT 1", "bind: {owner: user_id}"), "does not use the argument 'owner'"),
        (SHOP + statement("SELECT 1", upstream="shop"), "needs an upstream with `sql`"),
    ],
)
def test_a_slip_is_named(tmp_path, text, problem):
    [found] = problems(tmp_path, text)
    assert problem in found
