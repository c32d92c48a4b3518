"""What the connections enforce by themselves, with no guard before them."""

import asyncio
import json
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest

from reach_workers.connectors.sql.database import (
    MAX_BYTES,
    DatabaseUnreachable,
    StatementFailed,
    StatementTimeout,
    TransactionPool,
    driver_for,
)
from reach_workers.connectors.sql.spec import Database, Task
from reach_workers.connectors.sql.statements import FixedStatement
from reach_workers.errors import ConfigError
from reach_workers.results.encoding import encode
from reach_workers.sandbox.runtime import Failed
from tests.sql.databases import PHONE, SLOW

WRITES = [
    "DELETE FROM salaries",
    "DROP TABLE salaries",
    "CREATE TEMPORARY TABLE copy (id integer)",
    "SELECT 1 -- note\n; DELETE FROM salaries",
    "COMMIT; DELETE FROM salaries",
    "WITH d AS (DELETE FROM salaries RETURNING id) SELECT id FROM d",
    "WITH d AS (SELECT 1) DELETE FROM salaries",
    "SELECT id INTO copy FROM salaries",
    "SELECT id FROM salaries FOR UPDATE",
    "SELECT wipe()",
    "ATTACH ':memory:' AS other",
]
WIPE = {
    "postgres": "CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM salaries; SELECT 1'",
    "mysql": "CREATE FUNCTION wipe() RETURNS int BEGIN DELETE FROM salaries; RETURN 1; END",
    "sqlite": "SELECT 1",
}


async def run(server, statement, pool=None, mask=(), **arguments):
    fixed = FixedStatement(Task(action="statement", statement=statement, mask=mask), server, {})
    return await (pool or TransactionPool(server)).run(lambda transaction: fixed.run(transaction, arguments))


def test_the_connection_is_read_only(company):
    company.admin(WIPE[company.dialect])
    for statement in WRITES:
        with pytest.raises(StatementFailed):
            company.unguarded(statement)
    assert company.admin("SELECT amount FROM salaries") == [[987654]]


async def test_the_server_stops_a_statement_after_three_seconds(companies):
    def seconds_until_stopped(company):
        began = time.monotonic()
        with pytest.raises(StatementTimeout, match="after 3 s") as stopped:
            company.unguarded(SLOW)
        assert stopped.value.outcome.upstream_ok is None
        return time.monotonic() - began

    took = await asyncio.gather(*(asyncio.to_thread(seconds_until_stopped, c) for c in companies.values()))
    assert min(took) > 2.9


async def test_cancelling_stops_the_statement_on_the_server(company):
    task = asyncio.create_task(run(company.server(timeout_seconds=600), SLOW))
    await asyncio.sleep(0.2)
    while company.dialect != "sqlite" and not company.is_busy():
        await asyncio.sleep(0.02)
    task.cancel()
    with pytest.raises(StatementTimeout):
        await asyncio.wait_for(task, 30)
    assert company.dialect == "sqlite" or not company.is_busy()


async def test_an_endless_result_is_cut_while_it_is_read(company):
    server = company.server(timeout_seconds=600)
    pool = TransactionPool(server)
    rows = await run(server, "SELECT a.n FROM numbers a, numbers b, numbers c, numbers d, numbers e", pool)
    assert (len(rows.rows), rows.has_more) == (100, True)
    rows = await run(server, "SELECT n FROM numbers WHERE n <= 100", pool)
    assert (len(rows.rows), rows.has_more) == (100, False)


def test_a_result_is_bounded_in_bytes(company):
    text = "printf('%.*c', {}, 'x')" if company.dialect == "sqlite" else "repeat('x', {})"
    rows = company.unguarded(f"SELECT {text.format(MAX_BYTES // 4)} FROM numbers LIMIT 5")
    assert (len(rows.rows), rows.has_more) == (3, True)
    with pytest.raises(StatementFailed, match="too large"):
        company.unguarded(f"SELECT {text.format(MAX_BYTES)}")


def test_a_result_without_rows_still_names_its_columns(company):
    rows = company.unguarded("SELECT t.id, e.id FROM teams t, employees e WHERE t.id < 0")
    assert rows.data() == {"columns": ["id", "id"], "rows": [], "has_more": False}


EXACT = "12345678901234567890.123456789"
UUID = "6f1c1b0e-5a55-4c8e-9d53-0d6f3c1f7a10"
VALUES = {
    "postgres": {
        f"{EXACT}::numeric": EXACT,
        "'NaN'::float8": "NaN",
        "'NaN'::numeric": "NaN",
        "'infinity'::date": "infinity",
        "'0044-03-15 BC'::date": "0044-03-15 BC",
        "'2024-05-01 10:00:00.123456'::timestamp": "2024-05-01 10:00:00.123456",
        "'1 month'::interval": "1 mon",
        f"'{UUID}'::uuid": UUID,
        "'\\x00ff'::bytea": {"base64": "AP8="},
        "ARRAY[1.10, NULL]": ["1.10", None],
        f"""'{{"a": [0.5, {EXACT}]}}'::jsonb""": {"a": [0.5, EXACT]},
        "int4range(1, 3)": "[1,3)",
        "true": True,
    },
    "mysql": {
        EXACT: EXACT,
        "CAST('2024-05-01 10:00:00.123456' AS datetime(6))": "2024-05-01 10:00:00.123456",
        "CAST('-100:00:01' AS time)": "-100:00:01",
        f"CAST('{UUID}' AS uuid)": UUID,
        "x'00ff'": {"base64": "AP8="},
        "18446744073709551615": 2**64 - 1,
    },
    "sqlite": {"9e999": "Infinity", "x'00ff'": {"base64": "AP8="}, "CAST(x'ff' AS text)": {"base64": "/w=="}},
}


def test_no_value_loses_anything_on_its_way_to_json(company):
    values = VALUES[company.dialect] | {"'研发🙂'": "研发🙂", "NULL": None, "9007199254740993": 2**53 + 1}
    rows = company.unguarded("SELECT " + ", ".join(f"{value} AS v" for value in values))
    assert json.loads(encode(rows.data()))["rows"] == [list(values.values())]


def test_a_server_set_to_read_strings_differently_reads_them_as_the_guard_does(new_company):
    postgres, mysql = new_company("postgres"), new_company("mysql")
    postgres.admin(f"ALTER DATABASE {postgres.url.rpartition('/')[2]} SET standard_conforming_strings = off")
    assert postgres.unguarded("SELECT 'a\\'").rows == [["a\\"]]
    try:
        mysql.admin("SET GLOBAL sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'")
        assert mysql.unguarded("SELECT 'a\\'', \"b\"").rows == [["a'", "b"]]
    finally:
        mysql.admin("SET GLOBAL sql_mode = DEFAULT")


async def test_arguments_stay_values(company):
    text, writer = "'); DELETE FROM notes; -- \\' %s :id 研", company.server(writes=True)
    added = await run(writer, "INSERT INTO notes VALUES (:id, :text, :sum);", id=1, text=text, sum=19.99)
    assert added.affected == 1
    find = "SELECT body, ':id 5%' FROM notes WHERE id = :id AND amount = :sum AND :id > 0 -- :other"
    assert (await run(company.server(), find, id=1, sum=19.99)).rows == [[text, ":id 5%"]]
    gone = await run(writer, "DELETE FROM notes WHERE id = :id RETURNING id", id=1)
    assert (gone.rows, gone.affected) == ([[1]], 1)


async def test_a_list_is_an_array_in_postgres(companies):
    find = (
        "SELECT name, :extra::jsonb FROM employees WHERE id = ANY (:ids) OR name = ANY (:names) ORDER BY id"
    )
    rows = await run(companies["postgres"].server(), find, ids=[1], names=["Cy"], extra={"a": 1})
    assert rows.rows == [["Ada", {"a": 1}], ["Cy", {"a": 1}]]


async def test_masks_apply_to_fixed_statements(company):
    statements = [
        "SELECT * FROM employees",
        "SELECT name, lower(phone) FROM employees",
        "SELECT *, lower(phone) FROM employees",
        "SELECT * FROM (SELECT name, phone AS p FROM employees) x",
        "WITH x(a, b) AS (SELECT name, phone FROM employees) SELECT a, lower(b) AS c FROM x",
        "SELECT name FROM teams UNION SELECT phone FROM employees",
        "SELECT 1 AS a, 'x' AS b, 'y' AS c, 2 AS d UNION ALL SELECT * FROM employees",
        "WITH x(a, b, c, d) AS (SELECT * FROM employees) SELECT c FROM x",
    ]
    statements += {
        "postgres": [
            "SELECT to_json(e), to_json(e.*) FROM employees e",
            "SELECT json_agg(x) FROM (SELECT * FROM employees) x",
            "WITH x AS (SELECT name, phone FROM employees) SELECT to_json(y) FROM x y",
            "SELECT c FROM employees e(a, b, c)",
            "SELECT part FROM employees, unnest(string_to_array(phone, '-')) part",
        ],
        "sqlite": ["SELECT value FROM employees, json_each(json_array(phone))"],
    }.get(company.dialect, [])
    if company.dialect == "postgres":
        clear = "SELECT json_agg(x) FROM (SELECT name FROM employees WHERE id = 1) x"
        assert (await run(company.server(), clear)).rows == [[[{"name": "Ada"}]]]
    for statement in statements:
        assert "555" not in str((await run(company.server(), statement)).rows), statement
    find = "SELECT id, name FROM employees WHERE phone = :phone"
    assert (await run(company.server(), find, mask=("*.id",), phone=PHONE)).rows == [["[masked]", "Ada"]]


@pytest.mark.parametrize("writes", [False, True])
async def test_a_misspelt_mask_stops_a_fixed_statement(company, writes):
    everything = "SELECT * FROM employees"
    for mask in ("employees.phoen", "employes.phone", "*.phoen"):
        with pytest.raises(StatementFailed, match="matches no column"):
            await run(company.server(mask=(mask,), writes=writes), everything)
    unmasked = company.server(mask=(), writes=writes)
    with pytest.raises(StatementFailed, match=r"'\*\.phoen' matches no column"):
        await run(unmasked, everything, mask=("*.phoen",))
    assert "555" not in str((await run(unmasked, everything, mask=("*.phone",))).rows)
    assert (await run(unmasked, "SELECT 1 AS pin", mask=("*.pin",))).rows == [["[masked]"]]


async def test_a_failed_write_did_not_run_and_quotes_no_masked_value(company):
    copy = "INSERT INTO employees (id, phone) SELECT 9, phone FROM employees WHERE id = 1"
    with pytest.raises(StatementFailed, match=r"(?i)unique|duplicate") as failed:
        await run(company.server(writes=True), copy)
    assert (failed.value.outcome.executed, failed.value.outcome.upstream_ok) == ("no", None)
    assert PHONE not in str(failed.value)


async def test_a_write_that_cannot_be_rolled_back_is_in_doubt(new_company):
    company = new_company("mysql")
    company.admin("CREATE TABLE plain (id integer PRIMARY KEY) ENGINE MyISAM")
    with pytest.raises(StatementFailed) as failed:
        await run(company.server(writes=True), "INSERT INTO plain VALUES (1), (1)")
    assert (failed.value.outcome.executed, company.admin("SELECT id FROM plain")) == ("unknown", [[1]])


@contextmanager
def cut_off(url, at):
    """The URL of a relay that passes on the first message with `at` in it, and then stops answering."""
    target, listener = urlsplit(url), socket.create_server(("127.0.0.1", 0))

    def relay(source, sink, watched):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if watched and at in data:
                    source.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)

    def serve():
        client, _ = listener.accept()
        with client, socket.create_connection((target.hostname, target.port)) as server:
            threading.Thread(target=relay, args=(client, server, True), daemon=True).start()
            relay(server, client, False)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    with listener:
        yield url.replace(f":{target.port}/", f":{listener.getsockname()[1]}/")
    thread.join(30)


@pytest.mark.parametrize(
    ("dialect", "at", "executed", "kept"),
    [
        ("postgres", b"COMMIT", "unknown", [[1]]),
        ("mysql", b"\x03COMMIT", "unknown", [[1]]),
        ("postgres", b"INSERT", "no", []),
        ("mysql", b"INSERT", "unknown", []),
    ],
)
async def test_a_connection_that_drops_says_whether_the_write_ran(new_company, dialect, at, executed, kept):
    company = new_company(dialect)
    with cut_off(company.url, at) as url, pytest.raises(DatabaseUnreachable) as failed:
        await run(company.server(url, writes=True), "INSERT INTO notes (id) VALUES (1)")
    assert (failed.value.outcome.executed, failed.value.outcome.upstream_ok) == (executed, False)
    assert company.admin("SELECT id FROM notes") == kept


async def test_a_connection_that_the_server_dropped_while_idle_is_replaced(companies):
    for dialect, own_id, end in (
        ("postgres", "SELECT pg_backend_pid()", "SELECT pg_terminate_backend({}, 5000)"),
        ("mysql", "SELECT connection_id()", "KILL {}"),
    ):
        server = companies[dialect].server()
        pool = TransactionPool(server)
        first = (await run(server, own_id, pool)).rows
        assert (await run(server, own_id, pool)).rows == first
        companies[dialect].admin(end.format(first[0][0]))
        assert (await run(server, own_id, pool)).rows != first


async def test_a_wrong_database_counts_against_the_upstream(company):
    with pytest.raises(Failed) as failed:
        await run(company.server(company.url + "_gone"), "SELECT 1")
    outcome = failed.value.outcome
    assert (outcome.error.type, outcome.executed, outcome.upstream_ok) == ("UpstreamError", "no", False)


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "oracle://u:hunter2@h/d",
        "postgresql://u:hunter2/x@h/d",
        "mysql://u:hunter2@h/d?tls=1",
        "sqlite://x",
    ],
)
def test_an_unusable_url_is_named_but_not_shown(url):
    with pytest.raises(ConfigError, match="The secret URL") as failed:
        driver_for(url, Database(credential_env="URL"), "/")
    assert "hunter2" not in str(failed.value)


def test_a_missing_driver_names_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    monkeypatch.delitem(sys.modules, "reach_workers.connectors.sql.mysql", raising=False)
    with pytest.raises(ConfigError, match="pip install 'pymysql>="):
        driver_for("mariadb://u@h/d", Database(credential_env="URL"), "/")
