"""A mask also covers the views and generated columns that are computed from its column."""

import pytest

from reach_workers.connectors.sql.database import Rows, TransactionPool
from reach_workers.connectors.sql.guard import check
from reach_workers.connectors.sql.runtime import read_schema
from reach_workers.connectors.sql.spec import Task
from reach_workers.connectors.sql.statements import FixedStatement
from reach_workers.results.masking import MASK
from tests.sql.databases import DIALECTS

SETTINGS = {"tables": ("cards", "outer_view", "renamed", "starred", "offices"), "mask": ("cards.pan",)}
CASES = {
    "SELECT id, twice, tail FROM cards": [1, 2, MASK],
    "SELECT id, shown, ending FROM outer_view": [1, MASK, MASK],
    "SELECT b FROM renamed": [MASK],
    "SELECT id, pan, tail FROM starred": [1, MASK, MASK],
    "SELECT pan FROM offices": ["100"],
}


@pytest.fixture(scope="module", params=DIALECTS)
def company(request, new_company):
    company = new_company(request.param)
    company.admin(
        """CREATE TABLE cards (id integer, pan varchar(20), -- as (a, b
            twice integer GENERATED ALWAYS AS (id * 2) STORED,
            tail varchar(20) GENERATED ALWAYS AS (substr(pan, 2, 9)) STORED)""",
        "INSERT INTO cards (id, pan) VALUES (1, '4242')",
        "CREATE VIEW unlisted AS SELECT id, upper(pan) AS digits, tail FROM cards",
        "CREATE VIEW outer_view AS SELECT id, digits AS shown, tail AS ending FROM unlisted",
        "CREATE VIEW renamed (a, b, c, d) AS SELECT * FROM cards",
        "CREATE VIEW starred AS SELECT * FROM cards",
        "CREATE VIEW offices AS SELECT phone AS pan FROM teams WHERE id = 1",
    )
    return company


@pytest.mark.parametrize("query", CASES)
def test_a_query_sees_no_copy_of_a_masked_column(company, query):
    with company.connection(**SETTINGS) as connection:
        checked = check(query, read_schema(connection, company.server(**SETTINGS)), 10)
        connection.read(checked.statement, (), rows := Rows(10))
    assert rows.rows == [CASES[query]]


@pytest.mark.parametrize("query", CASES)
async def test_a_fixed_statement_returns_no_copy_of_a_masked_column(company, query):
    server = company.server(**SETTINGS)
    fixed = FixedStatement(Task(action="statement", statement=query), server, {})
    rows = await TransactionPool(server).run(lambda transaction: fixed.run(transaction, {}))
    assert rows.rows == [CASES[query]]


def test_a_view_whose_definition_mysql_hides_is_masked_whole(new_company):
    company = new_company("mysql")
    database = company.url.rpartition("/")[2]
    company.admin(
        "CREATE VIEW directory AS SELECT id, phone AS contact FROM employees",
        "CREATE USER reader@'127.0.0.1' IDENTIFIED BY 'reads'",
        f"INSERT INTO mysql.db (Host, Db, User, Select_priv) VALUES ('%', '{database}', 'reader', 'Y')",
        "FLUSH PRIVILEGES",
    )
    settings = {"url": f"mysql://reader:reads@{company.url.rpartition('@')[2]}", "tables": ("*",)}
    with company.connection(**settings) as connection:
        assert read_schema(connection, company.server(**settings)).find("", "directory").masked == {
            "id",
            "contact",
        }
