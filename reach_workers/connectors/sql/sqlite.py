"""SQLite, through the standard library."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from reach_workers.calls import MAX_RESULT_BYTES
from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.connectors.sql.database import (
    Column,
    DatabaseUnreachable,
    DataError,
    Derived,
    Driver,
    DriverConnection,
    Rows,
    StatementTimeout,
    Table,
    UnknownColumn,
    too_large,
)
from reach_workers.connectors.sql.spec import Database, Token, quote, tokens, without_trivia
from reach_workers.sandbox.file_rules import is_env_file
from reach_workers.sandbox.runtime import Failed

_STEPS_BETWEEN_TIME_CHECKS = 20_000
_UNUSABLE = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
_TABLES = (
    "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1"
)
_DEFINITIONS = "SELECT type, name, sql FROM sqlite_master WHERE type IN ('table', 'view') AND sql LIKE '%as%'"
_COLUMNS = """
SELECT c.name, c.type, c.pk, k."table", k."to"
FROM pragma_table_xinfo(?1) c LEFT JOIN pragma_foreign_key_list(?1) k ON k."from" = c.name
WHERE c.hidden <> 1 GROUP BY c.cid ORDER BY c.cid
"""
# SQLite keeps no comments but those in the text of CREATE TABLE: the first word of a line, and its comment.
_COMMENTED_LINE = re.compile(r"""^[ \t,]*["`\[]?(\w+)(?:[^'\n-]|'[^'\n]*'|-(?!-))*+--(.*)""", re.MULTILINE)


class SqliteConnection(DriverConnection):
    errors = (sqlite3.Error, OverflowError)

    def __init__(self, path: Path, database: Database) -> None:
        self._database, self._deadline = database, float("inf")
        self._connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'rw' if database.writes else 'ro'}",
            timeout=min(database.timeout_seconds, 0.5),  # a wait for a lock cannot be interrupted
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        self._connection.text_factory = _text
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RESULT_BYTES)
        self._connection.set_progress_handler(
            lambda: time.monotonic() > self._deadline, _STEPS_BETWEEN_TIME_CHECKS
        )
        self._connection.execute("PRAGMA foreign_keys = on")

    def translate(self, error: Exception) -> Failed:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_INTERRUPT:
            return StatementTimeout(self._database.timeout_seconds)
        if code == sqlite3.SQLITE_TOOBIG:
            return too_large()
        if code in _UNUSABLE:
            return DatabaseUnreachable(f"The database file cannot be used: {error}.")
        kind = UnknownColumn if str(error).startswith("no such column") else DataError
        return kind(f"The database refused the statement: {error}.", transient=code == sqlite3.SQLITE_BUSY)

    def begin(self) -> None:
        self._deadline = float("inf")
        self._connection.execute(f"PRAGMA query_only = {not self._database.writes}")
        if self._database.writes and self._connection.execute("PRAGMA journal_mode").fetchone() == (
            "delete",
        ):
            # As safe, and the sandbox may not be allowed to delete the journal or make another.
            self._connection.execute("PRAGMA journal_mode = truncate")
        self._connection.execute("BEGIN IMMEDIATE" if self._database.writes else "BEGIN")

    def read(self, statement: str, values: Sequence[Any], into: Rows) -> bool:
        self._deadline = time.monotonic() + self._database.timeout_seconds
        with closing(self._connection.execute(statement, list(map(_adapted, values)))) as cursor:
            into.columns = [column[0] for column in cursor.description or ()]
            into.take(cursor)
        return True

    def write(self, statement: str, values: Sequence[Any], into: Rows) -> None:
        before = self._connection.total_changes
        self.read(statement, values, into)  # all changes are made before the first row is returned
        changed = self._connection.total_changes > before
        into.affected = self._connection.execute("SELECT changes()").fetchone()[0] if changed else 0

    def commit(self) -> None:
        self._deadline = float("inf")
        self._connection.commit()

    def rollback(self) -> bool:
        self._deadline = float("inf")
        self._connection.rollback()
        return True

    def interrupt(self) -> None:
        self._connection.interrupt()

    def close(self) -> None:
        self._connection.close()

    def tables(self) -> list[Table]:
        return [Table("main", name, True) for (name,) in self._connection.execute(_TABLES)]

    def add_columns(self, tables: list[Table]) -> None:
        texts = dict(self._connection.execute("SELECT name, sql FROM sqlite_master WHERE type <> 'trigger'"))
        for table in tables:
            comments = {
                word.lower(): said.strip() for word, said in _COMMENTED_LINE.findall(texts[table.name])
            }
            table.comment = comments.get("create")
            for name, kind, primary, target, key in self._columns(table):
                references = ("main", target, key or "") if target else None
                table.columns.append(
                    Column(name, kind, comments.get(name.lower()), bool(primary), references)
                )

    def derived(self) -> list[Derived]:
        found: list[Derived] = []
        for kind, name, sql in self._connection.execute(_DEFINITIONS):
            found += [_view(name, sql)] if kind == "view" else _generated(name, sql)
        return found

    def _columns(self, table: Table) -> list[Any]:
        try:
            return self._connection.execute(_COLUMNS, [table.name]).fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
                raise
            return []  # a view of a table that is gone must not take the other tables with it


def _view(name: str, sql: str) -> Derived:
    parts = _nested(sql)
    at = next(n for n, part in enumerate(parts) if part.word == "as")
    select, before = sql[parts[at + 1].start :], parts[at - 1]
    if before.kind == "parentheses":  # it names its columns
        select = f"WITH `its rows` {before.text} AS ({select}\n) SELECT * FROM `its rows`"
    return Derived("main", name, None, select)


def _generated(table: str, sql: str) -> Iterator[Derived]:
    """SQLite keeps a generated column's expression only in the text of CREATE TABLE."""
    body = next((part.text[1:-1] for part in _nested(sql) if part.kind == "parentheses"), "")
    column = ""
    for before, part in pairwise([Token("sign", ",", 0), *_nested(body)]):
        if before.text == ",":
            column = part.text[1:-1] if part.kind == "string" else part.value
        elif before.word == "as" and part.kind == "parentheses":
            yield Derived("main", table, column, f"SELECT {part.text} FROM {quote(table, 'sqlite')}")


def _nested(sql: str) -> list[Token]:
    """Its tokens, without comments. All that a pair of parentheses holds is one token."""
    parts, opened = [], []
    for token in without_trivia(list(tokens(sql, "sqlite"))):
        if token.text == "(":
            opened.append(token.start)
        elif token.text == ")":
            start = opened.pop()
            token = Token("parentheses", sql[start : token.start + 1], start)
        if not opened:
            parts.append(token)
    return parts


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeError:  # SQLite stores whatever it was given
        return data


def _adapted(value: Any) -> Any:
    if isinstance(value, dict | list):
        return msgspec.json.encode(value).decode()
    return float(value) if isinstance(value, Decimal) else value


class SqliteDriver(Driver):
    dialect = "sqlite"

    def __init__(self, url: str, database: Database, root: str) -> None:
        super().__init__(url, database, root)
        if not url.startswith("/") or "?" in url or url in ("/", "/:memory:"):
            raise ValueError(
                "write sqlite:///relative/file.db or sqlite:////absolute/file.db, with no options"
            )
        self._path = Path(root, unquote(url[1:])).resolve()
        self._journal, self._log, self._index = (
            Path(f"{self._path}-{end}") for end in ("journal", "wal", "shm")
        )

    def grant(self, spec: SandboxSpec) -> SandboxSpec:
        """SQLite keeps further files beside the database, and the kernel can grant only files that exist."""
        if not self._path.is_file():
            return spec
        if self.database.writes and self._has_own_folder():
            return replace(spec, write=(str(self._path.parent),))
        with self._path.open("rb") as file:
            uses_log = file.read(19).endswith(b"\x02")
        beside = [self._log, self._index] if uses_log else [self._journal] * self.database.writes
        present = tuple(str(path) for path in beside if self._create_if_missing(path))
        if self.database.writes:
            return replace(spec, write=(str(self._path), *present))
        return replace(spec, read=(str(self._path), str(self._journal)), write=present)

    def _has_own_folder(self) -> bool:
        return not any(entry.is_dir() or is_env_file(entry.name) for entry in self._path.parent.iterdir())

    def _create_if_missing(self, path: Path) -> bool:
        """An empty one means the same as none. It gets the database's owner, who has to use it too."""
        status = self._path.stat()
        with suppress(OSError):
            path.touch(exist_ok=False)
            path.chmod(status.st_mode & 0o666)
            os.chown(path, status.st_uid, status.st_gid)
        return path.exists()

    def file_identity(self) -> list[int]:
        watched = [self._path, self._log, self._index, *[self._journal] * self.database.writes]
        return [_inode(path) for path in watched]

    def connect(self) -> DriverConnection:
        try:
            return SqliteConnection(self._path, self.database)
        except sqlite3.Error as error:
            cause = error if self._path.exists() else "there is no such file"
            raise DatabaseUnreachable(f"The database {self._path.name} cannot be opened: {cause}.") from None

    def placeholder(self, number: int) -> str:
        return "?"

    def in_nothing(self, negated: bool, width: int) -> str:
        return "NOT IN ()" if negated else "IN ()"


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except OSError:
        return 0


DRIVER = SqliteDriver
