import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from reach_workers.devstack.system import free_port
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.memory.spaces import private
from reach_workers.search.lexical import terms
from reach_workers.store import AuditStore
from tests.store.support import SECRET, add, call_row, sql

OPEN_TOGETHER = """
import sys, alembic.command
from reach_workers.store import AuditStore
print(flush=True)
sys.stdin.read()
AuditStore(*sys.argv[1:]).keys.create("agent", "bot")
"""


def test_processes_that_start_together_migrate_once(database_url):
    command = [sys.executable, "-c", OPEN_TOGETHER, database_url, SECRET]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    with AuditStore(database_url, SECRET) as store:
        assert store.verify()["rows"] == 3


def test_a_new_sqlite_file_is_private_and_in_wal_mode(tmp_path):
    url = f"sqlite:///{tmp_path}/new folder/audit.db"
    AuditStore(url, SECRET).close()
    assert (tmp_path / "new folder" / "audit.db").stat().st_mode & 0o077 == 0
    assert sql(url, "PRAGMA journal_mode") == [("wal",)]


def test_the_short_postgres_scheme_works(postgres):
    with AuditStore(postgres.new_database().replace("postgresql:", "postgres:"), SECRET) as store:
        assert store.verify() == {"ok": True, "rows": 0, "anchor": None, "problems": []}


def test_a_database_that_cannot_hold_all_text_is_refused(postgres):
    with pytest.raises(ConfigError, match="LATIN1"):
        AuditStore(postgres.new_database("ENCODING LATIN1 TEMPLATE template0"), SECRET)


def test_a_newer_schema_is_refused(store, database_url):
    sql(database_url, "UPDATE reach_schema_version SET version_num = '9999'")
    with pytest.raises(ConfigError, match="newer"):
        AuditStore(database_url, SECRET)


def test_a_chain_that_a_newer_keeper_extended_is_not_taken_for_a_forgery(tmp_path):
    with AuditStore(url := f"sqlite:///{tmp_path}/audit.db", SECRET) as store:
        add(store, call_row(1))
        sql(url, "UPDATE audit_head SET stamp = x'0200000000', signature = x'02'")
        for use in (store.verify, store.check, lambda: add(store, call_row(2))):
            with pytest.raises(ConfigError, match="newer"):
                use()
        assert len(store.search()) == 1


def test_what_the_first_release_stored_still_opens(tmp_path):
    """The file stands for users' databases. Never regenerate it: add a migration, or a format."""
    with closing(sqlite3.connect(tmp_path / "audit.db")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8"))
    with AuditStore(f"sqlite:///{tmp_path}/audit.db", SECRET) as store:
        assert store.reveal("call-1", "root")["arguments"] == {"card": "4111 1111 1111 1111"}
        report = store.verify("2:01e3e460c5fad9b799400f6e66bea058161360f7429d6adf37648f6dcccab3919c731abd3a")
        assert (report["ok"], report["rows"]) == (True, 3)
        assert store.keys.find("a key of the first release")["name"] == "bot"
        assert store.memories.with_words([private("bot", "dana")], terms("Which sizes?"), 5) == ["note-1"]


@pytest.mark.parametrize(
    "url", ["reach.db", "mysql://me:hunter2@db/x", "sqlite://", "postgres://h:hunter2/x"]
)
def test_an_unusable_url_is_named_but_not_shown(url):
    with pytest.raises(ConfigError, match="REACH_DATABASE_URL") as caught:
        AuditStore(url, SECRET)
    assert "hunter2" not in str(caught.value)


def test_an_absent_server_is_named_without_its_password():
    with pytest.raises(Unavailable, match=r"127\.0\.0\.1") as caught:
        AuditStore(f"postgresql://me:hunter2@127.0.0.1:{free_port()}/x?password=hunter2", SECRET)
    assert "hunter2" not in str(caught.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"pip install 'psycopg\[binary\]>="):
        AuditStore("postgresql://me@127.0.0.1/x", SECRET)
