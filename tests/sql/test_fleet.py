"""Databases through a real worker and its confined sandboxes."""

import json
import sqlite3
from contextlib import closing

import pytest
from dotenv import set_key

from reach_workers.devstack.system import free_port
from tests.sql.databases import SLOW, Company
from tests.support import manual
from tests.support.fleet import Fleet, eventually

ACCESS = "agents: {bot: {scopes: ['*'], acts_for: ['*'], auto_approve: [{tool: '*.note'}]}}"
UPSTREAM = """
upstreams:
  NAME:
    sql: {credential_env: NAME_URL, tables: [employees, numbers, notes], timeout_seconds: 600}
    circuit_breaker: {failures: 3}
    overrides: {query: {timeout_seconds: 60}}
tools:
  - name: NAME.note
    upstream: NAME
    statement: INSERT INTO notes (id, body) VALUES (:id, :author)
    input_schema: {id: integer}
    bind: {author: user_id}
"""
NAMES = ("postgres", "mysql", "sqlite", "moving", "down", "beside", "logged")


def example(language):
    return manual.examples("how-to/sql.md", language)[0]


def set_urls(fleet, **urls):
    for name, url in urls.items():
        set_key(fleet.root / ".env", f"{name}_URL", url)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, companies):
    files = {f"{name}.yaml": UPSTREAM.replace("NAME", name) for name in NAMES}
    documented = {f"doc{n}.yaml": text for n, text in enumerate(manual.examples("how-to/sql.md", "yaml"))}
    with Fleet(tmp_path_factory.mktemp("fleet"), files | documented | {"a.yaml": ACCESS}) as fleet:
        urls = {dialect: company.url for dialect, company in companies.items()}
        set_urls(
            fleet, **urls, WAREHOUSE=urls["postgres"], beside="sqlite:///beside.db", logged="sqlite:///log.db"
        )
        fleet.worker()
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def rows(reach, name, query):
    result = reach.call(f"{name}.query", {"query": query})
    return result.data["rows"] if result.status == "success" else result.error


def test_the_example_in_the_docs(reach):
    assert reach.call("warehouse.query", {"query": example("sql"), "max_rows": 2}).data == json.loads(
        example("json")
    )
    described = reach.call("warehouse.schema", {"tables": ["teams"]}).data
    assert [table["name"] for table in described["tables"]] == ["teams"]
    assert reach.call("employees.find", {"ids": [1, 2], "name": "Bo"}).data["rows"] == [[2, "Bo"]]
    assert reach.call("employees.move", {"id": 1, "team": 2}, user="dana").status == "need_approval"


def test_a_query_gets_a_hundred_rows_and_a_declared_cut(reach, company):
    data = reach.call(f"{company.dialect}.query", {"query": "SELECT n FROM numbers ORDER BY n"}).data
    assert data == {"columns": ["n"], "rows": [[n] for n in range(1, 101)], "has_more": True}


def test_a_fixed_statement_writes_with_a_bound_argument(reach, company):
    result = reach.call(f"{company.dialect}.note", {"id": 7}, user="dana")
    assert (result.error, result.executed, result.data["rows_affected"]) == (None, "yes", 1)
    assert company.admin("SELECT body FROM notes WHERE id = 7") == [["dana"]]


def test_bad_sql_is_explained_and_leaves_the_breaker_closed(reach, company):
    for _ in range(4):
        error = rows(reach, company.dialect, "SELECT nmae FROM employees")
        assert error.type == "ToolError"
        assert "nmae" in error.message
        assert "id, name, phone, team_id" in error.message
    assert rows(reach, company.dialect, "SELECT * FROM employees").type == "ValidationError"
    assert rows(reach, company.dialect, "SELECT count(*) FROM employees") == [[3]]


def test_a_database_that_is_down_opens_the_breaker(fleet, reach):
    set_urls(fleet, down=f"postgresql://reach:a-long-password@127.0.0.1:{free_port()}/gone")
    first = reach.call("down.query", {"query": "SELECT 1"})
    assert (first.error.type, first.executed, first.attempts) == ("UpstreamError", "no", 3)
    assert rows(reach, "down", "SELECT 1").type == "CircuitOpen"


@pytest.mark.parametrize("dialect", ["postgres", "mysql"])
def test_cancelling_a_call_stops_its_statement(reach, companies, dialect):
    call_id = reach.submit(f"{dialect}.query", {"query": SLOW})
    eventually(companies[dialect].is_busy)
    reach.cancel(call_id)
    assert reach.wait(call_id).error.type == "Cancelled"
    eventually(lambda: not companies[dialect].is_busy())


def test_the_secret_can_move_to_another_port_or_file(fleet, reach, companies):
    for company in companies.values():
        set_urls(fleet, moving=company.url)
        eventually(lambda: (reach.call("moving.schema", {}).data or {}).get("dialect") == company.dialect)  # noqa: B023
        assert rows(reach, "moving", "SELECT count(*) FROM employees") == [[3]]


@pytest.mark.parametrize(
    ("name", "file", "journal"), [("beside", "beside.db", "delete"), ("logged", "log.db", "wal")]
)
def test_a_file_in_the_project_folder_is_shared_with_other_programs(fleet, reach, name, file, journal):
    company = Company.in_file(fleet.root / file)
    company.admin(f"PRAGMA journal_mode = {journal}")
    assert rows(reach, name, "SELECT count(*) FROM notes") == [[0]]
    for turn in (1, 3):
        assert reach.call(f"{name}.note", {"id": turn}, user="dana").error is None
        company.admin(f"INSERT INTO notes (id) VALUES ({turn + 1})")
        assert rows(reach, name, "SELECT count(*) FROM notes") == [[turn + 1]]


def test_a_file_that_is_replaced_is_read_afresh(fleet, reach):
    for number in (1, 2):
        with closing(sqlite3.connect(fleet.root / "next.db")) as database:
            database.execute(f"CREATE TABLE numbers AS SELECT {number} AS n")
        (fleet.root / "next.db").replace(fleet.root / "export.db")
        if number == 1:
            set_urls(fleet, moving="sqlite:///export.db")
            eventually(lambda: rows(reach, "moving", "SELECT n FROM numbers") == [[1]])
    assert rows(reach, "moving", "SELECT n FROM numbers") == [[2]]
