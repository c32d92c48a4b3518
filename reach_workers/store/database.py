"""Connections, transactions and migrations, and all that differs between SQLite and PostgreSQL."""

import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, TableClause, create_engine, event, exc, inspect, make_url

from reach_workers.errors import ConfigError, Unavailable, install_command

NEWER = "A newer release of Reach Workers has written to this database. Upgrade this one."

_MIGRATIONS = Path(__file__).with_name("migrations")
_VERSION_TABLE = "reach_schema_version"
_LOCK_SECONDS = 20
_GROUP = 20  # rows in one statement of SQLite's
# A writer that froze or lost its network must not hold the lock for ever.
_POSTGRES_LOCK = (
    "SET LOCAL idle_in_transaction_session_timeout = '15s'; "
    f"SET LOCAL lock_timeout = '{_LOCK_SECONDS}s'; SELECT pg_advisory_xact_lock(491327808360)"
)
_migrating = threading.Lock()  # Alembic keeps its context in a global


class StoreDatabase:
    """One database, migrated to the current schema. Safe to share between threads."""

    def __init__(self, url: str) -> None:
        self._engine = _engine(url)
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A transaction that sees one moment of the database."""
        snapshot = "BEGIN" if self.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        with self._transaction(snapshot) as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that holds the one write lock, across all processes."""
        with self._transaction("BEGIN IMMEDIATE" if self.is_sqlite else _POSTGRES_LOCK) as connection:
            yield connection

    @contextmanager
    def _transaction(self, opening: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(opening)
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, self._engine.dialect.loaded_dbapi.Error) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            place = self._engine.url.set(query={})  # the query may hold a password too
            raise Unavailable(f"The database at {place} cannot be used: {cause}") from error

    def _migrate(self) -> None:
        latest = max(path.name[:4] for path in _MIGRATIONS.glob("versions/[0-9]*.py"))
        with self.read() as connection:
            current = _version(connection)
        if current > latest:
            raise ConfigError(NEWER)
        if current < latest:
            with _migrating, self.write() as connection:
                _upgrade(connection)


def run(connection: Connection, sql: str, *values: Any) -> Any:
    """Runs SQL through the driver. For each batch's statements, SQLAlchemy would take ten times as long."""
    driver: Any = connection.connection.driver_connection
    return driver.execute(sql if connection.dialect.name == "sqlite" else sql.replace("?", "%s"), values)


def insert_many(connection: Connection, table: TableClause, rows: Iterable[tuple[Any, ...]]) -> None:
    """Insert through the driver: SQLAlchemy's work per row would cost more than the database's."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        _insert_in_groups(driver, table, rows)
        return
    target = f"{table.name} ({', '.join(table.c.keys())})"
    with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def _insert_in_groups(
    driver: sqlite3.Connection, table: TableClause, rows: Iterable[tuple[Any, ...]]
) -> None:
    """Columns that no row fills are left out, since a None is the slowest value to bind."""
    columns = zip(table.c.keys(), zip(*rows, strict=True), strict=False)
    filled = {name: values for name, values in columns if values.count(None) < len(values)}
    if not (flat := list(chain.from_iterable(zip(*filled.values(), strict=True)))):
        return
    # OR FAIL spares a journal for each statement; an error rolls the transaction back anyway.
    start, width = f"INSERT OR FAIL INTO {table.name} ({', '.join(filled)}) VALUES ", len(filled)
    marks, grouped = f"({','.join('?' * width)})", len(flat) - len(flat) % (_GROUP * width)
    for count, first, end in ((_GROUP, 0, grouped), (1, grouped, len(flat))):
        if groups := [flat[at : at + count * width] for at in range(first, end, count * width)]:
            driver.executemany(start + ",".join([marks] * count), groups)


def _version(connection: Connection) -> str:
    if not inspect(connection).has_table(_VERSION_TABLE):
        return ""
    return connection.exec_driver_sql(f"SELECT version_num FROM {_VERSION_TABLE}").scalar() or ""


def _upgrade(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        _require_unicode(connection)
    config = Config(attributes={"connection": connection, "version_table": _VERSION_TABLE})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def _require_unicode(connection: Connection) -> None:
    encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(f"The database's encoding, {encoding}, cannot hold all text. Create it as UTF8.")


def _engine(text: str) -> Engine:
    expected = "REACH_DATABASE_URL must look like sqlite:///path/reach.db or postgresql://user@host/name."
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise ConfigError(expected) from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return _postgres_engine(url)
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise ConfigError(expected)
    return _sqlite_engine(Path(str(url.database)).expanduser())


def _postgres_engine(url: URL) -> Engine:
    if not find_spec("psycopg"):
        raise ConfigError(f"PostgreSQL needs its driver: {install_command('postgres')}")
    timeouts = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "10"}
    return create_engine(
        url.set(drivername="postgresql+psycopg", query=timeouts | dict(url.query)),
        # A prepared statement's generic plan would ignore the partial indexes.
        connect_args={"prepare_threshold": None, "client_encoding": "utf8"},
        pool_pre_ping=True,
        hide_parameters=True,
    )


def _sqlite_engine(path: Path) -> Engine:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
    except OSError as error:
        raise ConfigError(f"Cannot create the database {path}: {error.strerror}.") from error
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _LOCK_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )
    event.listen(engine, "connect", _tune_sqlite)
    return engine


def _tune_sqlite(connection: sqlite3.Connection, _: object) -> None:
    _use_wal(connection)
    # FULL, because events leave Redis as soon as their commit returns.
    connection.executescript(
        "PRAGMA synchronous = FULL; PRAGMA cache_size = -12000;"
        "PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 67108864"
    )


def _use_wal(connection: sqlite3.Connection) -> None:
    """When processes race to switch a new file over, SQLite fails the losers rather than wait."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").close()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
