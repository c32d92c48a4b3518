"""What the three kinds of database have in common: errors, rows, connections and transactions.

`postgres.py`, `mysql.py` and `sqlite.py` each implement `Driver` and `DriverConnection`. Their calls block,
so `TransactionPool` runs each transaction in a thread.
"""

import asyncio
import base64
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from reach_workers.calls import ErrorType, Executed, failure
from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.spec import Database, Dialect
from reach_workers.errors import ConfigError, install_command
from reach_workers.results.encoding import encode
from reach_workers.sandbox.runtime import Failed

# Errors, by who has to act


class QueryRefused(Failed):
    """The guard did not let the query through: the model rewrites it."""

    def __init__(self, message: str) -> None:
        super().__init__(failure("ValidationError", message, "no"))


class StatementFailed(Failed):
    """The statement failed on a healthy server, and the circuit breaker takes no notice."""

    def __init__(self, message: str, kind: ErrorType = "ToolError", *, transient: bool = False) -> None:
        super().__init__(failure(kind, message, "no", transient=transient))


class DataError(StatementFailed):
    """The server's message may quote stored data."""


class UnknownColumn(StatementFailed):
    pass


class StatementTimeout(StatementFailed):
    def __init__(self, seconds: float) -> None:
        advice = "Make it cheaper: filter on keys, and join or sort fewer rows."
        super().__init__(f"The database stopped the statement after {seconds:g} s. {advice}", "Timeout")


class DatabaseUnreachable(Failed):
    """There is no connection, or it was lost. This counts towards the circuit breaker."""

    def __init__(self, message: str, executed: Executed = "no") -> None:
        super().__init__(failure("UpstreamError", message, executed, transient=True))
        self.outcome.upstream_ok = False


def too_large() -> StatementFailed:
    return StatementFailed(
        "A row is too large to return. Select less of it, for example with substr().", "TooLarge"
    )


# What a database returns

MAX_BYTES = 4 << 20


@dataclass
class Rows:
    """A result, which is cut at `most` rows or `MAX_BYTES` while it is read."""

    most: int
    columns: list[str] = field(default_factory=list)
    rows: list[list[Any]] = field(default_factory=list)  # not objects: two columns may have one name
    has_more: bool = False
    affected: int | None = None
    _size: int = 0

    def take(self, source: Iterable[Sequence[Any]]) -> bool:
        """Reads at most two rows more than it keeps, and says whether the source ended."""
        for row in source:
            if self.has_more:
                return False
            self.has_more = len(self.rows) == self.most or not self._add(row)
        return True

    def _add(self, row: Sequence[Any]) -> bool:
        values = [_plain(value) for value in row]
        self._size += len(encode(values))
        if self._size > MAX_BYTES and not self.rows:
            raise too_large()
        if self._size <= MAX_BYTES:
            self.rows.append(values)
        return self._size <= MAX_BYTES

    def data(self) -> dict[str, Any]:
        counted = {} if self.affected is None else {"rows_affected": self.affected}
        return {"columns": self.columns, "rows": self.rows, "has_more": self.has_more, **counted}


def _plain(value: Any) -> Any:
    return {"base64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value


class Column(NamedTuple):
    name: str
    type: str
    comment: str | None = None
    primary_key: bool = False
    references: tuple[str, str, str] | None = None  # schema, table, column


class Derived(NamedTuple):
    """A view, or one generated column of a table."""

    schema: str
    table: str
    column: str | None
    select: str  # the query that computes it; empty if the account may not see that


@dataclass
class Table:
    schema: str
    name: str
    default: bool  # it can be named without its schema
    comment: str | None = None
    columns: list[Column] = field(default_factory=list)
    masked: set[str] = field(default_factory=set)  # in lower case
    # A mask may apply to it, if only to a column that was added since the schema was read.
    has_masks: bool = False

    def is_named(self, glob: str, *, any_case: bool = True) -> bool:
        name = f"{self.schema}.{self.name}" if "." in glob else self.name
        return matches((glob.lower(),), name.lower()) if any_case else matches((glob,), name)


# The interface of a driver

CONNECT_SECONDS = 5

_SCHEMES = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


class DriverConnection(ABC):
    """One thread uses it at a time, apart from `interrupt`."""

    errors: ClassVar[tuple[type[Exception], ...]]  # the driver's

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except self.errors as error:
            raise self.translate(error) from None

    @abstractmethod
    def translate(self, error: Any) -> Failed: ...

    @abstractmethod
    def begin(self) -> None:
        """A transaction with the time limit, read-only unless the database's `writes` is set."""

    @abstractmethod
    def read(self, statement: str, values: Sequence[Any], into: Rows) -> bool:
        """Whether the result was read to its end. If not, the connection must be closed."""

    @abstractmethod
    def write(self, statement: str, values: Sequence[Any], into: Rows) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> bool:
        """Whether that undid everything."""

    @abstractmethod
    def interrupt(self) -> None:
        """Stops the running statement on the server."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tables(self) -> list[Table]:
        """All but the server's own, without their columns."""

    @abstractmethod
    def add_columns(self, tables: list[Table]) -> None: ...

    @abstractmethod
    def derived(self) -> list[Derived]: ...


class Driver(ABC):
    """Knows one database's URL and dialect, and opens connections to it."""

    dialect: ClassVar[Dialect]
    atomic: ClassVar[bool] = True  # a write that was not committed leaves no trace

    def __init__(self, url: str, database: Database, root: str) -> None:
        """Raises `ValueError`, in words that do not repeat the URL."""
        self.database = database

    @abstractmethod
    def grant(self, spec: SandboxSpec) -> SandboxSpec:
        """With the port or files that connecting needs."""

    def file_identity(self) -> list[int]:
        """Changes when a granted file is replaced, after which the sandbox cannot reach it."""
        return []

    @abstractmethod
    def connect(self) -> DriverConnection:
        """Raises `DatabaseUnreachable`."""

    @abstractmethod
    def placeholder(self, number: int) -> str: ...

    def cast(self, placeholder: str, like: Any) -> str:
        """Gives a placeholder the type of the value `like`, on a server that needs to be told."""
        return placeholder

    @abstractmethod
    def in_nothing(self, negated: bool, width: int) -> str:
        """What stands for `IN ()`, or `NOT IN ()`, after a row of `width` values."""


def escape_account(url: str) -> str:
    """Percent-encodes the signs that people leave as they are in a user name or password, such as `@`.

    A driver would take the rest of such a password for the host, and quote it in its error.
    """
    authority, slash, rest = url.partition("/")
    if "@" in rest.partition("?")[0]:
        raise ValueError("percent-encode the / in its password as %2F, or the @ in its database as %40")
    account, at, hosts = authority.rpartition("@")
    return quote(account, safe=":%") + at + hosts + slash + rest


def driver_for(url: str, database: Database, root: str) -> Driver:
    scheme, _, rest = url.partition("://")
    secret = f"The secret {database.credential_env}"
    # SQLAlchemy's `postgresql+psycopg://` names a driver too.
    if not rest or not (module := _SCHEMES.get(scheme.lower().partition("+")[0])):
        raise ConfigError(f"{secret} must be a URL that starts with postgresql://, mysql:// or sqlite:///.")
    try:
        driver: Driver = import_module(f"{__package__}.{module}").DRIVER(rest, database, root)
    except ImportError:
        raise ConfigError(f"The driver is not installed. Run: {install_command(module)}") from None
    except ValueError as error:
        raise ConfigError(f"{secret} is not a usable URL: {error}.") from None
    return driver


# Transactions

T = TypeVar("T")

_MOST_CONNECTIONS = 32
_GRACE_SECONDS = 1  # past the server's own limit, which MySQL does not apply to writes
_INTERRUPT_AGAIN_SECONDS = 0.1


class Transaction:
    """One call's work on a connection. It commits only if the database's `writes` is set."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.connection: DriverConnection
        self.reusable = True
        self.stopping = False
        self._in_use = False
        self._lock = threading.Lock()  # an interruption must not reach the connection's next user

    def begin(self, connection: DriverConnection) -> None:
        try:
            with connection.translated_errors():
                connection.begin()
        except Failed:
            _close(connection)
            raise
        self.connection, self._in_use = connection, True

    def run(self, work: Callable[["Transaction"], T]) -> T:
        try:
            with self.connection.translated_errors():
                self.raise_if_cancelled()
                value = work(self)
                self.raise_if_cancelled()
        except Failed as failed:
            if not self._undo() and self.driver.database.writes:
                _mark_unknown(failed)
            raise
        except BaseException:
            self.reusable = False
            raise
        self._commit() if self.driver.database.writes else self._undo()
        return value

    def raise_if_cancelled(self) -> None:
        if self.stopping:
            raise StatementTimeout(self.driver.database.timeout_seconds)

    def _undo(self) -> bool:
        """Rolls back, and says whether it is certain that nothing was kept."""
        if self.reusable:
            with suppress(*self.connection.errors):
                return self.connection.rollback()
        self.reusable = False
        return self.driver.atomic

    def _commit(self) -> None:
        try:
            with self.connection.translated_errors():
                self.connection.commit()
        except Failed as failed:
            # Only a refusal, such as by a deferred constraint, says that nothing was kept.
            if (
                not self._undo()
                or not isinstance(failed, StatementFailed)
                or isinstance(failed, StatementTimeout)
            ):
                _mark_unknown(failed)
            raise

    def interrupt(self) -> None:
        self.stopping = True
        with self._lock:
            if self._in_use:
                with suppress(*self.connection.errors, OSError):
                    self.connection.interrupt()

    def release(self) -> bool:
        """Whether the connection can serve another transaction."""
        with self._lock:
            self._in_use = False
            return self.reusable and not self.stopping


def _mark_unknown(failed: Failed) -> None:
    outcome = failed.outcome
    assert outcome.error
    message = (
        f"{outcome.error.message.rstrip('.')}. The change may have been kept: check before you repeat it."
    )
    outcome.executed, outcome.error = "unknown", replace(outcome.error, message=message)


def _close(connection: DriverConnection) -> None:
    with suppress(*connection.errors):
        connection.close()


class TransactionPool:
    """Runs transactions on reused connections, and stops them on the server when a call is cancelled."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._idle: list[DriverConnection] = []
        self._threads = ThreadPoolExecutor(_MOST_CONNECTIONS)

    async def run(self, work: Callable[[Transaction], T]) -> T:
        """When cancelled, it still ends as the work did: a commit that got through is a success."""
        transaction = Transaction(self._driver)
        running = asyncio.wrap_future(self._threads.submit(self._transact, transaction, work))
        with suppress(asyncio.CancelledError):
            await asyncio.wait([running], timeout=self._client_timeout())
        while not running.done():
            # Repeated, since an interruption that arrives between two statements stops nothing.
            await asyncio.to_thread(transaction.interrupt)
            await asyncio.wait([running], timeout=_INTERRUPT_AGAIN_SECONDS)
        return running.result()

    def _client_timeout(self) -> float | None:
        database = self._driver.database
        return (
            database.timeout_seconds + _GRACE_SECONDS if database.writes and not self._driver.atomic else None
        )

    def _transact(self, transaction: Transaction, work: Callable[[Transaction], T]) -> T:
        self._begin(transaction)
        try:
            return transaction.run(work)
        finally:
            if transaction.release():
                self._idle.append(transaction.connection)
            else:
                _close(transaction.connection)

    def _begin(self, transaction: Transaction) -> None:
        # The server may have dropped an idle connection, which says nothing about its health now.
        with suppress(IndexError):
            while True:
                with suppress(DatabaseUnreachable):
                    return transaction.begin(self._idle.pop())
        return transaction.begin(self._driver.connect())
