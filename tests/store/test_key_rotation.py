from datetime import UTC, datetime

import pytest

from reach_workers.errors import ConfigError
from reach_workers.store import AuditStore
from tests.store.support import SECRET, START, add, call_row, sql

NEW = "the key that replaces it"


@pytest.fixture
def rotated(store, database_url):
    """Rows 1 and 2 have the first key. Row 3 records the change, and row 4 has the new key."""
    add(store, call_row(1, sealed=b'{"n":1}'), call_row(2))
    with AuditStore(database_url, NEW, SECRET) as opened:
        opened.check()
        assert opened.verify()["ok"]
        add(opened, call_row(3, sealed=b'{"n":3}'))
        yield opened


def problems(store):
    return [(each["row"], each["kind"]) for each in store.verify()["problems"]]


def test_the_audit_goes_on_under_a_new_key_and_stays_verifiable(rotated):
    assert [row["event"] for row in rotated.search()].count("secret_key_rotated") == 1
    assert [rotated.reveal(f"call-{n}", "lee")["arguments"] for n in (1, 3)] == [{"n": 1}, {"n": 3}]
    assert problems(rotated) == []


def test_an_old_row_that_is_edited_still_shows(rotated, database_url):
    sql(database_url, "UPDATE audit_events SET status = 'error' WHERE seq = 2")
    assert problems(rotated) == [(2, "changed")]


def test_the_old_key_is_needed_until_retention_has_removed_its_rows(rotated, database_url):
    with AuditStore(database_url, NEW) as alone:
        assert problems(alone) == [(3, "wrong_key")]
        assert rotated.prune(datetime.fromtimestamp(START / 1000 + 10, UTC)) == 2
        assert problems(alone) == []


def test_the_audit_never_returns_to_a_key_that_it_has_left(rotated, store, database_url):
    with pytest.raises(ConfigError, match="REACH_OLD_SECRET_KEYS"):
        add(store, call_row(4))
    with AuditStore(database_url, SECRET, NEW) as swapped, pytest.raises(ConfigError, match="cannot return"):
        add(swapped, call_row(4))


def test_rows_that_are_added_with_the_old_key_are_reported(rotated, store, database_url):
    sql(database_url, "DELETE FROM audit_head")
    add(store, call_row(4))
    assert {(5, "added"), (6, "added"), (None, "head")} <= set(problems(rotated))
