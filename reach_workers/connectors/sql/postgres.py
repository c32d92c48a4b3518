"""PostgreSQL, through psycopg."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any

import msgspec
import psycopg
from msgspec.structs import replace
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import set_json_loads
from psycopg.types.numeric import Int4
from psycopg.types.string import TextLoader

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.connectors.sql.database import (
    CONNECT_SECONDS,
    Column,
    DatabaseUnreachable,
    DataError,
    Derived,
    Driver,
    DriverConnection,
    Rows,
    StatementFailed,
    StatementTimeout,
    Table,
    UnknownColumn,
    escape_account,
    too_large,
)
from reach_workers.connectors.sql.spec import Database
from reach_workers.results.encoding import decode_json
from reach_workers.sandbox.network.rules import network_entry
from reach_workers.sandbox.runtime import Failed

# All other types stay in the server's own words: Python's have no room for `infinity`, 44 BC or `1 month`.
_DECODED = {"bool", "int2", "int4", "int8", "float4", "float8", "bytea", "json", "jsonb"}
_SOCKET_FOLDERS = ("/var/run/postgresql", "/tmp")
_FILE_OPTIONS = ("sslrootcert", "sslcert", "sslkey", "sslcrl", "passfile")
_WIDEST_FIRST = ("text", "numeric", "bigint", "integer", "boolean")
_TRY_AGAIN = ("40001", "40P01", "55P03")  # a conflict with another transaction

_TABLES = """
SELECT n.nspname, c.relname, pg_table_is_visible(c.oid), obj_description(c.oid, 'pg_class')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
  AND n.nspname !~ '^(pg_|information_schema$)'
ORDER BY 1, 2
"""
_COLUMNS = """
SELECT n.nspname, c.relname, a.attname, format_type(a.atttypid, a.atttypmod),
  col_description(c.oid, a.attnum),
  EXISTS (SELECT FROM pg_constraint k
          WHERE k.conrelid = c.oid AND k.contype = 'p' AND a.attnum = ANY (k.conkey)),
  (SELECT ARRAY[fn.nspname, f.relname, fa.attname]::text[]
   FROM pg_constraint k JOIN pg_class f ON f.oid = k.confrelid JOIN pg_namespace fn ON fn.oid = f.relnamespace
   JOIN pg_attribute fa ON fa.attrelid = f.oid AND fa.attnum = k.confkey[array_position(k.conkey, a.attnum)]
   WHERE k.conrelid = c.oid AND k.contype = 'f' LIMIT 1)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_attribute a ON a.attrelid = c.oid
WHERE c.relname = ANY ($1) AND a.attnum > 0 AND NOT a.attisdropped
ORDER BY a.attnum
"""
_DERIVED = """
SELECT n.nspname, c.relname, NULL, coalesce(pg_get_viewdef(c.oid), '')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('v', 'm') AND n.nspname !~ '^(pg_|information_schema$)'
UNION ALL
SELECT n.nspname, c.relname, a.attname::text,
  concat('SELECT ', pg_get_expr(d.adbin, d.adrelid), ' FROM ', quote_ident(c.relname))
FROM pg_attrdef d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.adrelid, d.adnum)
JOIN pg_class c ON c.oid = d.adrelid JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE a.attgenerated <> ''
"""


class PostgresConnection(DriverConnection):
    errors = (psycopg.Error,)

    def __init__(self, options: dict[str, Any], database: Database) -> None:
        self._seconds = database.timeout_seconds
        self._connection = psycopg.connect(
            **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        )
        for kind in self._connection.adapters.types:
            if kind.name not in _DECODED:
                self._connection.adapters.register_loader(kind.oid, TextLoader)
        set_json_loads(decode_json, self._connection)
        # Set for each transaction, so that a pooler such as PgBouncer cannot lose or pass on the settings.
        self._begin = (
            f"BEGIN {'READ WRITE' if database.writes else 'READ ONLY'};"
            f"SET LOCAL statement_timeout = {math.ceil(self._seconds * 1000)};"
            "SET LOCAL standard_conforming_strings = on; SET LOCAL DateStyle = ISO"
        )

    def translate(self, error: psycopg.Error) -> Failed:
        state = error.sqlstate or ""
        # Not the detail line, which quotes whole rows.
        message = error.diag.message_primary or str(error).strip()
        if not state and "memory" in message:
            return too_large()
        if self._connection.closed or state.startswith(("08", "57P")):
            return DatabaseUnreachable(f"The connection to the database was lost: {message}")
        if state == "57014":
            return StatementTimeout(self._seconds)
        kind = {"22": DataError}.get(state[:2], UnknownColumn if state == "42703" else StatementFailed)
        hint = error.diag.message_hint or ""
        return kind(
            f"The database refused the statement: {message}. {hint}".strip(), transient=state in _TRY_AGAIN
        )

    def begin(self) -> None:
        self._connection.execute(self._begin)

    def read(self, statement: str, values: Sequence[Any], into: Rows) -> bool:
        # Streaming uses the extended protocol, in which the server takes only one statement.
        cursor = self._connection.cursor()
        with closing(cursor.stream(statement, self._adapt(statement, values))) as stream:  # type: ignore[type-var]
            finished = into.take(stream)
        shape = cursor.pgresult or self._connection.pgconn.describe_prepared(b"")  # no row came to show it
        into.columns = [(shape.fname(n) or b"").decode() for n in range(shape.nfields)]
        return finished

    def write(self, statement: str, values: Sequence[Any], into: Rows) -> None:
        cursor = self._connection.execute(statement, self._adapt(statement, values))
        into.affected = cursor.rowcount if cursor.rowcount >= 0 else None
        if cursor.description:
            into.columns = [column.name for column in cursor.description]
            into.take(cursor)

    def _adapt(self, statement: str, values: Sequence[Any]) -> list[Any]:
        """A list can be an array of any type or JSON, so the server is asked which it expects."""
        scalars = [None if isinstance(each, list) else _scalar(each) for each in values]
        if not any(isinstance(each, list) for each in values):
            return scalars
        expected = self._parameter_types(statement, scalars)
        return [
            self._list(value, expected.get(n, 0)) if isinstance(value, list) else scalars[n]
            for n, value in enumerate(values)
        ]

    def _parameter_types(self, statement: str, values: list[Any]) -> dict[int, int]:
        """By position. Empty if the server cannot tell; running the statement then reports any fault."""
        transformer, libpq = Transformer(self._connection), self._connection.pgconn
        transformer.dump_sequence(values, [PyFormat.TEXT] * len(values))
        with self._connection.transaction(
            force_rollback=True
        ):  # a savepoint, as a failure ends the transaction
            prepared = libpq.prepare(b"", statement.encode(), transformer.types)
            if prepared.status != psycopg.pq.ExecStatus.COMMAND_OK:
                return {}
            described = libpq.describe_prepared(b"")
        return {n: described.param_type(n) for n in range(described.nparams)}

    def _list(self, items: list[Any], expected: int) -> Any:
        known = self._connection.adapters.types.get(expected)
        if known and known.array_oid == expected:
            return _map_items(items, _as_text)  # which the server reads as that array's element type
        if _holds_object(items) or (known and known.name in ("json", "jsonb")):
            return _as_text(items)
        mixes_numbers = {int, float} <= set(map(type, items))  # which psycopg refuses
        return _map_items(items, lambda each: Decimal(repr(each))) if mixes_numbers else items

    def commit(self) -> None:
        self._connection.commit()

    def rollback(self) -> bool:
        self._connection.rollback()
        return True

    def interrupt(self) -> None:
        self._connection.cancel_safe(timeout=CONNECT_SECONDS)

    def close(self) -> None:
        self._connection.close()

    def tables(self) -> list[Table]:
        return [Table(*row) for row in self._connection.execute(_TABLES)]

    def add_columns(self, tables: list[Table]) -> None:
        by_name = {(table.schema, table.name): table for table in tables}
        for schema, name, *column in self._connection.execute(_COLUMNS, [[table.name for table in tables]]):
            if table := by_name.get((schema, name)):
                table.columns.append(Column(*column))

    def derived(self) -> list[Derived]:
        return [Derived(*row) for row in self._connection.execute(_DERIVED)]


def _scalar(value: Any) -> Any:
    """Text and JSON go without a type, and the server gives them the one that it needs."""
    if type(value) is int and abs(value) < 2**31:
        return Int4(value)  # as a literal would be; psycopg's smallint makes `:page * :size` overflow
    return _as_text(value) if isinstance(value, dict) else value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _map_items(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_map_items(each, convert) for each in value]
    return None if value is None else convert(value)


def _holds_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_holds_object, value)))


def _type_of(value: Any) -> str:
    if _holds_object(value):
        return "jsonb"
    if isinstance(value, list):
        kinds = {_type_of(each).removesuffix("[]") for each in value if each is not None}
        return next((kind for kind in _WIDEST_FIRST if kind in kinds), "text") + "[]"
    if type(value) is int:
        return "integer" if abs(value) < 2**31 else "bigint" if abs(value) < 2**63 else "numeric"
    return {bool: "boolean", float: "numeric"}.get(type(value), "text")


class PostgresDriver(Driver):
    dialect = "postgres"

    def __init__(self, url: str, database: Database, root: str) -> None:
        super().__init__(url, database, root)
        url = escape_account(url)
        try:
            given = conninfo_to_dict(f"postgresql://{url}")
            self._ports = [int(port or 5432) for port in str(given.get("port", "")).split(",")]
        except (psycopg.Error, ValueError):
            raise ValueError("check its port and options, and percent-encode its password") from None
        defaults = {"connect_timeout": CONNECT_SECONDS, "application_name": "reach-workers"}
        self._options: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}

    def grant(self, spec: SandboxSpec) -> SandboxSpec:
        files = tuple(self._options[key] for key in _FILE_OPTIONS if key in self._options)
        named = ",".join(str(self._options[key]) for key in ("host", "hostaddr") if key in self._options)
        hosts = {host for each in named.split(",") for host in ([each] if each else _SOCKET_FOLDERS)}
        network = (
            f"{host}/.s.PGSQL.{port}" if host.startswith("/") else network_entry(host, port)
            for host in sorted(hosts)
            for port in self._ports
        )
        return replace(spec, network=tuple(network), read=files)

    def connect(self) -> DriverConnection:
        try:
            return PostgresConnection(self._options, self.database)
        except psycopg.Error as error:
            raise DatabaseUnreachable(f"The database cannot be reached: {error}") from None

    def placeholder(self, number: int) -> str:
        return f"${number}"

    def cast(self, placeholder: str, like: Any) -> str:
        return f"CAST({placeholder} AS {_type_of(like)})"

    def in_nothing(self, negated: bool, width: int) -> str:
        return "<> ALL ('{}')" if negated else "= ANY ('{}')"


DRIVER = PostgresDriver
