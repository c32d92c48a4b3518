"""The three kinds of server, behind one blocking interface. Each module exports its class as `SERVER`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar
from urllib.parse import quote

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.connectors.sql.rows import Rows
from reach_workers.connectors.sql.schema import Table
from reach_workers.connectors.sql.spec import Database, Dialect
from reach_workers.errors import ConfigError, install_command
from reach_workers.sandbox.connector import Failed

CONNECT_SECONDS = 5

_SCHEMES = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


class Connection(ABC):
    """One thread uses it at a time, apart from `interrupt`."""

    errors: ClassVar[tuple[type[Exception], ...]]  # the driver's

    @contextmanager
    def translating(self) -> Iterator[None]:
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


class Server(ABC):
    dialect: ClassVar[Dialect]
    atomic: ClassVar[bool] = True  # a write that was not committed leaves no trace

    def __init__(self, url: str, database: Database, root: str) -> None:
        """Raises `ValueError`, in words that do not repeat the URL."""
        self.database = database

    @abstractmethod
    def grant(self, spec: SandboxSpec) -> SandboxSpec:
        """With the port or files that connecting needs."""

    def stamp(self) -> list[int]:
        """Changes when the grant has to be made again."""
        return []

    @abstractmethod
    def connect(self) -> Connection:
        """Raises `Unreachable`."""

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


def server_for(url: str, database: Database, root: str) -> Server:
    scheme, _, rest = url.partition("://")
    secret = f"The secret {database.credential_env}"
    # SQLAlchemy's `postgresql+psycopg://` names a driver too.
    if not rest or not (module := _SCHEMES.get(scheme.lower().partition("+")[0])):
        raise ConfigError(f"{secret} must be a URL that starts with postgresql://, mysql:// or sqlite:///.")
    try:
        server: Server = import_module(f"{__name__}.{module}").SERVER(rest, database, root)
    except ImportError:
        raise ConfigError(f"The driver is not installed. Run: {install_command(module)}") from None
    except ValueError as error:
        raise ConfigError(f"{secret} is not a usable URL: {error}.") from None
    return server
