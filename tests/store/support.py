"""Fixtures and helpers that the store's and the keeper's tests share."""

import itertools
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, text

from reach_workers.store import AuditStore
from reach_workers.store.tables import AuditRow
from tests.support.postgres import Postgres

SECRET = "the secret key of these tests"
START = 1_760_000_000_000

_entry_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'audit.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(database_url):
    with AuditStore(database_url, SECRET) as opened:
        yield opened


def call_row(number, **columns):
    usual = {"at": START + number * 1000, "event": "finished", "tool_name": "orders.get", "status": "success"}
    return AuditRow(**usual | {"call_id": f"call-{number}", "trace_id": f"call-{number}"} | columns)


def entry(entry_id, *rows):
    return SimpleNamespace(id=entry_id, rows=list(rows), webhooks=[], tools=[row.tool_name for row in rows])


def add(store, *rows):
    store.append("epoch", [entry((next(_entry_numbers), 0), *rows)])


def sql(database_url, *statements):
    """Goes around the store, as someone with access to the database could. Returns the last one's rows."""
    engine = create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    try:
        with engine.begin() as connection:
            for statement in statements:
                result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()
