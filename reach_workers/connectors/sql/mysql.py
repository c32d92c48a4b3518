"""MySQL and MariaDB, through PyMySQL."""

import math
import re
import ssl
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
import pymysql
from msgspec.structs import replace
from pymysql.constants import CLIENT
from pymysql.converters import decoders, encoders
from pymysql.cursors import SSCursor

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.connectors.sql.database import (
    CONNECT_SECONDS,
    MAX_BYTES,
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
    escape_account,
)
from reach_workers.connectors.sql.spec import Database, quote
from reach_workers.sandbox.network.rules import network_entry
from reach_workers.sandbox.runtime import Failed

# Decimals, dates and times stay in the server's own words.
_CONVERSIONS: dict[Any, Any] = {
    **encoders,
    **{k: read for k, read in decoders.items() if read in (int, float)},
}
_FILE_OPTIONS = ("ssl_ca", "ssl_cert", "ssl_key")
_OPTIONS = (*_FILE_OPTIONS, "ssl_verify_identity", "unix_socket", "charset")
# With these the server would divide a statement into other tokens than the guard did.
_OTHER_GRAMMARS = re.compile("ANSI|ANSI_QUOTES|NO_BACKSLASH_ESCAPES|ORACLE|MSSQL|DB2|MAXDB|POSTGRESQL")
# PyMySQL fills in values with `%`, so until then a placeholder is a sign that no statement holds.
_PLACEHOLDER = "\0"
_LOST = (1053, 1927, 4031)  # shut down, killed, idle for too long
_STOPPED = (1317, 1969, 3024, 1028)
_TRY_AGAIN = (1205, 1213)  # a conflict with another transaction
_BAD_FIELD = 1054

_TABLES = """
SELECT table_schema, table_name, table_schema = BINARY DATABASE(), IF(table_type = 'VIEW', '', table_comment)
FROM information_schema.tables
WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')
  AND table_type <> 'SEQUENCE'
ORDER BY 1, 2
"""
_COLUMNS = """
SELECT table_name, column_name, column_type, column_comment, column_key = 'PRI'
FROM information_schema.columns WHERE table_schema = %s ORDER BY ordinal_position
"""
_VIEWS = """
SELECT table_schema, table_name, NULL, view_definition FROM information_schema.views
WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')
"""
_GENERATED = """
SELECT table_schema, table_name, column_name, generation_expression FROM information_schema.columns
WHERE table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')
  AND generation_expression <> ''
"""
_KEYS = """
SELECT table_name, column_name, referenced_table_schema, referenced_table_name, referenced_column_name
FROM information_schema.key_column_usage WHERE table_schema = %s AND referenced_table_name IS NOT NULL
"""


class MysqlConnection(DriverConnection):
    errors = (pymysql.Error,)

    def __init__(self, options: dict[str, Any], database: Database) -> None:
        self._options = options
        self._seconds = database.timeout_seconds
        self._access = "READ WRITE" if database.writes else "READ ONLY"
        self._connection = pymysql.connect(**options)
        [(version, modes)] = self._run("SELECT version(), @@sql_mode")
        kept = ",".join(mode for mode in modes.split(",") if not _OTHER_GRAMMARS.fullmatch(mode))
        limit = f"max_execution_time = {math.ceil(self._seconds * 1000)}"
        limit = f"max_statement_time = {self._seconds}" if "mariadb" in version.lower() else limit
        # GROUP_CONCAT cuts its text silently. At this length the row is refused as too large instead.
        self._run(f"SET SESSION sql_mode = %s, {limit}, group_concat_max_len = {MAX_BYTES + 8}", kept)
        # For the session too, since DDL ends a transaction and runs outside it.
        self._run(f"SET SESSION TRANSACTION {self._access}")

    def _run(self, statement: str, *values: Any) -> Sequence[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement, values or None)
            return list(cursor.fetchall())

    def translate(self, error: pymysql.Error) -> Failed:
        code, message = error.args if len(error.args) == 2 else (0, str(error))
        if not self._connection.open or code in _LOST:
            return DatabaseUnreachable(f"The connection to the database was lost: {message}")
        if code in _STOPPED:
            return StatementTimeout(self._seconds)
        kind = UnknownColumn if code == _BAD_FIELD else DataError
        return kind(f"The database refused the statement: {message}.", transient=code in _TRY_AGAIN)

    def begin(self) -> None:
        self._run(f"START TRANSACTION {self._access}")

    def read(self, statement: str, values: Sequence[Any], into: Rows) -> bool:
        cursor, finished = self._start(statement, values, into), False
        try:
            finished = into.take(cursor)
        finally:
            with suppress(pymysql.Error):
                if not finished:
                    self.interrupt()  # or closing would read all the rest
                cursor.close()
        return finished

    def write(self, statement: str, values: Sequence[Any], into: Rows) -> None:
        with closing(self._start(statement, values, into)) as cursor:
            into.take(cursor)
            returned = cursor.rownumber + sum(1 for _ in cursor)
            into.affected = returned if into.columns else cursor.rowcount

    def _start(self, statement: str, values: Sequence[Any], into: Rows) -> SSCursor:
        cursor = self._connection.cursor(SSCursor)
        bound = [
            msgspec.json.encode(each).decode() if isinstance(each, dict | list) else each for each in values
        ]
        if bound:
            statement = statement.replace("%", "%%").replace(_PLACEHOLDER, "%s")
        cursor.execute(statement, bound or None)
        into.columns = [column[0] for column in cursor.description or ()]
        return cursor

    def commit(self) -> None:
        self._connection.commit()

    def rollback(self) -> bool:
        with self._connection.cursor() as cursor:
            cursor.execute("ROLLBACK")
            return not cursor.warning_count  # it warns of a changed table that has no transactions

    def interrupt(self) -> None:
        with pymysql.connect(**self._options) as other:
            other.cursor().execute("KILL QUERY %s", [self._connection.thread_id()])  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._connection.close()

    def tables(self) -> list[Table]:
        return [Table(schema, name, bool(own), comment) for schema, name, own, comment in self._run(_TABLES)]

    def add_columns(self, tables: list[Table]) -> None:
        for schema in {table.schema for table in tables}:
            by_name = {table.name: table for table in tables if table.schema == schema}
            keys = {row[:2]: row[2:] for row in self._run(_KEYS, schema)}
            for owner, name, kind, comment, primary in self._run(_COLUMNS, schema):
                if table := by_name.get(owner):
                    table.columns.append(Column(name, kind, comment, bool(primary), keys.get((owner, name))))

    def derived(self) -> list[Derived]:
        return [Derived(*row) for row in self._run(_VIEWS)] + [
            Derived(schema, table, column, f"SELECT {expression} FROM {quote(table, 'mysql')}")
            for schema, table, column, expression in self._run(_GENERATED)
        ]


class MysqlDriver(Driver):
    dialect = "mysql"
    atomic = False  # MyISAM has no transactions, and a procedure may commit

    def __init__(self, url: str, database: Database, root: str) -> None:
        super().__init__(url, database, root)
        url = escape_account(url)
        try:
            parts = urlsplit(f"mysql://{url}")
            port = parts.port or 3306
        except ValueError:
            raise ValueError("check its host and port, and percent-encode its password") from None
        given: dict[str, Any] = dict(parse_qsl(parts.query))
        if given.keys() - _OPTIONS:
            raise ValueError(f"its options can be only {', '.join(_OPTIONS)}")
        self._verifies_host = given.get("ssl_verify_identity", "no").lower() not in (
            "false",
            "0",
            "no",
            "off",
        )
        self._files = {key: str(Path(root, given[key])) for key in _FILE_OPTIONS if key in given}
        self._options: dict[str, Any] = {
            "unix_socket": given.get("unix_socket") and str(Path(root, given["unix_socket"])),
            "host": parts.hostname,
            "port": port,
            "user": unquote(parts.username or ""),
            "password": unquote(parts.password or "").encode(),
            "database": unquote(parts.path[1:]) or None,
            "charset": "utf8mb4",
            "conv": _CONVERSIONS,
            "client_flag": CLIENT.FOUND_ROWS,  # count the rows that match, as the other servers do
            "connect_timeout": CONNECT_SECONDS,
            "read_timeout": database.timeout_seconds + CONNECT_SECONDS,
        }

    def grant(self, spec: SandboxSpec) -> SandboxSpec:
        options = self._options
        server = options["unix_socket"] or network_entry(options["host"] or "localhost", options["port"])
        return replace(spec, network=(server,), read=tuple(self._files.values()))

    @cached_property
    def _tls(self) -> ssl.SSLContext | None:
        """Built here because PyMySQL, given no `ssl_ca`, would skip the check of the host's name."""
        if not self._files and not self._verifies_host:
            return None
        context = ssl.create_default_context(cafile=self._files.get("ssl_ca"))
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which the certificates that MySQL generates fail
        context.check_hostname = self._verifies_host
        if not self._verifies_host and "ssl_ca" not in self._files:
            context.verify_mode = ssl.CERT_NONE
        if "ssl_cert" in self._files:
            context.load_cert_chain(self._files["ssl_cert"], self._files.get("ssl_key"))
        return context

    def connect(self) -> DriverConnection:
        try:
            return MysqlConnection(self._options | {"ssl": self._tls}, self.database)
        except (pymysql.Error, OSError) as error:
            raise DatabaseUnreachable(f"The database cannot be reached: {error.args[-1]}") from None

    def placeholder(self, number: int) -> str:
        return _PLACEHOLDER

    def in_nothing(self, negated: bool, width: int) -> str:
        return f"{'NOT IN' if negated else 'IN'} (SELECT {', '.join(['NULL'] * width)} FROM dual WHERE false)"


DRIVER = MysqlDriver
