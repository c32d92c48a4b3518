"""What the database receives for a call's arguments and URL, through a real fleet."""

import json
import re
import subprocess
from urllib.parse import urlsplit

import pytest
import yaml

from reach_workers.connectors.sql.database import driver_for
from reach_workers.connectors.sql.spec import Database
from reach_workers.sandbox.runtime import Failed
from tests.sql.databases import DIALECTS
from tests.support.fleet import Fleet
from tests.support.mariadb import MariaDB
from tests.support.programs import need

INTEGERS = {"type": "array", "items": {"type": "integer"}}
ARGUMENTS = {
    "ids": INTEGERS,
    "more": INTEGERS,
    "names": {"type": "array", "items": {"type": "string"}},
    "list": {"type": "array"},
    "name": {"type": "string"},
    "a": {"type": "integer"},
    "b": {"type": ["integer", "null"]},
    "data": {"type": "object"},
}
PICK = "SELECT id FROM employees WHERE {} ORDER BY id".format
# A statement, and then each set of arguments with the first column that it gives.
EVERYWHERE = {
    PICK("id IN (:ids)"): [({"ids": [1, 3]}, [1, 3]), ({"ids": []}, []), ({}, [])],
    PICK("id NOT IN (:ids) AND name LIKE '%'"): [({"ids": [1, 3]}, [2]), ({"ids": []}, [1, 2, 3])],
    PICK("id not in :ids"): [({"ids": [1]}, [2, 3]), ({"ids": []}, [1, 2, 3])],
    PICK("id IN (( :ids ))"): [({"ids": [1, 2]}, [1, 2]), ({"ids": []}, [])],
    PICK("lower(name) IN (:names)"): [({"names": ["ada", "x') OR ('1"]}, [1]), ({"names": []}, [])],
    PICK("id IN (:ids, 3)"): [({"ids": [1]}, [1, 3]), ({"ids": []}, [3])],
    PICK("id NOT IN (:ids, :more) AND id <> :a"): [
        ({"ids": [], "more": [2], "a": 3}, [1]),
        ({"ids": [1], "more": [], "a": 3}, [2]),
        ({"ids": [], "more": [], "a": 3}, [1, 2]),
    ],
    PICK("(id, name) IN (:list)"): [({"list": [[1, "Ada"], [2, "Cy"]]}, [1]), ({"list": []}, [])],
    PICK("(:ids IS NULL OR id IN (:ids))"): [({}, [1, 2, 3]), ({"ids": [2]}, [2]), ({"ids": []}, [])],
    PICK("(:name IS NULL OR name = :name)"): [({}, [1, 2, 3]), ({"name": "Bo"}, [2])],
    PICK("(:b IS NOT NULL AND id = :b)"): [({"b": None}, []), ({"b": 2}, [2])],
    "SELECT :a * :b": [({"a": 400, "b": 100}, [40_000]), ({}, [None])],
    "SELECT length(:data)": [({"data": {"base64": "AP8="}}, [2])],
}
POSTGRES = {
    PICK("(:name IS NULL OR date '2024-05-01' = :name)"): [({"name": "2024-05-01"}, [1, 2, 3])],
    PICK("name LIKE concat(:name, '%')"): [({"name": "A"}, [1]), ({}, [1, 2, 3])],
    PICK("ARRAY[id::bigint] && :ids"): [({"ids": [2]}, [2]), ({"ids": []}, [])],
    PICK("id::numeric = ANY (:list)"): [({"list": [1, 2.5]}, [1])],
    "SELECT unnest(:names)": [({"names": ["a", 'b,"']}, ["a", 'b,"']), ({"names": []}, [])],
    PICK("ARRAY[id::bigint] <> :ids::bigint[]"): [({"ids": [2]}, [1, 3])],
    "SELECT :ids": [({"ids": [1, 2]}, [[1, 2]])],
    "SELECT coalesce(:list, '1'::jsonb)": [({"list": []}, [[]]), ({"list": ["a", 1]}, [["a", 1]])],
    r"""SELECT '"cut \ud83d"'::json""": [({}, ["cut \ufffd"])],
}
MYSQL = {"SELECT length(group_concat(repeat(name, 200000) SEPARATOR '')) FROM employees": [({}, [1_400_000])]}
CASES = [(dialect, *case) for dialect in DIALECTS for case in EVERYWHERE.items()]
CASES += [("postgres", *case) for case in POSTGRES.items()]
CASES += [("mysql", *case) for case in MYSQL.items()]
PRUNE = "DELETE FROM notes WHERE id NOT IN (:ids)"


def tool(name, upstream, statement):
    used = {each: schema for each, schema in ARGUMENTS.items() if re.search(rf"(?<!:):{each}\b", statement)}
    schema = {"type": "object", "properties": used}
    return {"name": name, "upstream": upstream, "statement": statement, "input_schema": schema}


@pytest.fixture(scope="module")
def own(new_company):
    return {dialect: new_company(dialect) for dialect in DIALECTS}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, for the address 127.0.0.1 and no name."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=db -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([need("openssl"), *request.split(), *files], check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def urls(own, certificate):
    postgres = own["postgres"]
    postgres.admin(
        "CREATE USER odd SUPERUSER PASSWORD 'p@ss!x9#?'",
        "CREATE USER weak SUPERUSER PASSWORD 'postgres'",
        "CREATE TABLE books AS SELECT 'postgres tuning' AS title, 15 AS postgres_version",
    )
    address = postgres.url.rpartition("@")[2]
    with MariaDB(f"--ssl-cert={certificate}", f"--ssl-key={certificate.with_suffix('.key')}") as server:
        secure = server.new_database() + "?ssl_verify_identity=true"
        misnamed = secure.replace(urlsplit(secure).hostname, "localhost")
        yield {dialect: company.url for dialect, company in own.items()} | {
            "at": f"postgresql://odd:p@ss!x9#?@{address}",
            "slash": f"postgresql://odd:p@ss!x9/q@{address}",
            "weak": f"postgresql://weak:postgres@{address}",
            "trusted": f"{secure}&ssl_ca={certificate}",
            "untrusted": secure,
            "misnamed": f"{misnamed}&ssl_ca={certificate}",
        }


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, urls):
    tables = {"tables": ["employees", "books"], "mask": ["employees.phone"]}
    registry = {
        "agents": {"bot": {"scopes": ["*"], "acts_for": ["*"], "auto_approve": ["*.prune", "rename"]}},
        "upstreams": {
            name: {
                "sql": {
                    "credential_env": f"{name}_URL",
                    **(tables if name in DIALECTS else {"tables": ["*"]}),
                }
            }
            for name in urls
        },
        "tools": [tool(f"case{n}", dialect, statement) for n, (dialect, statement, _) in enumerate(CASES)]
        + [tool(f"{dialect}.prune", dialect, PRUNE) for dialect in DIALECTS]
        + [tool(f"{dialect}.others", dialect, PICK("name <> :names")) for dialect in DIALECTS]
        + [tool("rename", "sqlite", "UPDATE employees SET name = :names WHERE id = :a")],
    }
    env = {f"{name}_URL": url for name, url in urls.items()}
    with Fleet(
        tmp_path_factory.mktemp("fleet"), {"db.yaml": yaml.dump(json.loads(json.dumps(registry)))}, env
    ) as fleet:
        fleet.worker()
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def query(reach, upstream, sql):
    result = reach.call(f"{upstream}.query", {"query": sql})
    return result.error.message if result.error else result.data["rows"]


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{case[0]}: {case[1]}" for case in CASES])
def test_a_statement_gets_the_arguments_that_were_sent(reach, number):
    for arguments, expected in CASES[number][2]:
        result = reach.call(f"case{number}", arguments)
        assert result.error is None, arguments
        assert [row[0] for row in result.data["rows"]] == expected, arguments


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_delete_spares_the_rows_in_its_list(reach, own, dialect):
    own[dialect].admin("INSERT INTO notes (id) VALUES (1), (2), (3)")
    assert reach.call(f"{dialect}.prune", {"ids": [1, 2]}, user="dana").data["rows_affected"] == 1
    assert own[dialect].admin("SELECT id FROM notes ORDER BY id") == [[1], [2]]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_list_is_not_compared_as_one_value(reach, dialect):
    result = reach.call(f"{dialect}.others", {"names": ["Ada", "Bo"]})
    assert (result.error.type, result.executed) == ("ValidationError", "no")
    assert "IN (:names)" in result.error.message


def test_a_list_can_be_assigned(reach):
    assert reach.call("rename", {"names": ["Ada"], "a": 99}, user="dana").data["rows_affected"] == 0


@pytest.mark.parametrize("dialect", DIALECTS)
def test_explain_gives_a_plan_under_the_same_rules(reach, dialect):
    explain = "EXPLAIN QUERY PLAN" if dialect == "sqlite" else "EXPLAIN"
    plan = query(reach, dialect, f"{explain} SELECT name, phone FROM employees")
    assert isinstance(plan, list)
    assert "employees" in str(plan)
    assert "is masked" in query(reach, dialect, f"{explain} SELECT id FROM employees WHERE phone > '5'")


def test_functions_that_only_read_run_under_the_same_masks_and_limits(reach):
    assert query(reach, "mysql", "SELECT quote(name) FROM employees WHERE id = 1") == [["'Ada'"]]
    each = "SELECT phone, value FROM employees e, json_each('[7]') WHERE e.id = 1"
    assert query(reach, "sqlite", each) == [["[masked]", 7]]
    assert query(reach, "postgres", "SELECT g FROM generate_series(1, 500) g") == [[n] for n in range(1, 101)]


def test_a_password_with_an_at_sign_connects_or_is_named_without_being_quoted(reach):
    assert query(reach, "at", "SELECT 1") == [[1]]
    message = query(reach, "slash", "SELECT 1")
    assert "percent-encode" in message
    assert "x9" not in message


def test_a_password_that_is_a_word_garbles_nothing_and_is_warned_of(fleet, reach):
    data = reach.call("weak.query", {"query": "SELECT title, postgres_version FROM books"}).data
    assert (data["columns"], data["rows"]) == (["title", "postgres_version"], [["postgres tuning", 15]])
    assert reach.call("weak.schema", {}).data["dialect"] == "postgres"
    assert re.findall(r"The secret (\w+) has a weak password", fleet.run("check").stderr) == ["weak_URL"]


def test_mysql_checks_the_server_s_certificate(reach):
    assert query(reach, "trusted", "SELECT 1") == [[1]]
    assert "CERTIFICATE_VERIFY_FAILED" in query(reach, "untrusted", "SELECT 1")
    assert "mismatch" in query(reach, "misnamed", "SELECT 1")


def test_mysql_checks_the_host_s_name_also_with_the_system_s_authorities(urls, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    database = Database(credential_env="URL")
    driver_for(urls["untrusted"], database, "/").connect().close()
    with pytest.raises(Failed, match="mismatch"):
        driver_for(urls["misnamed"].partition("&")[0], database, "/").connect()
