"""Databases: a model's guarded queries, the schema that it may see, and fixed statements."""

import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.connectors.sql.database import (
    Driver,
    DriverConnection,
    Rows,
    Transaction,
    TransactionPool,
    UnknownColumn,
    driver_for,
)
from reach_workers.connectors.sql.guard import check
from reach_workers.connectors.sql.masks import copied_columns
from reach_workers.connectors.sql.schema import SCHEMA_SECONDS, DatabaseSchema, allowed_tables
from reach_workers.connectors.sql.spec import Database, Task
from reach_workers.connectors.sql.statements import FixedStatement
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.protocol import Job, Setup
from reach_workers.sandbox.runtime import Outgrown, Runtime

Handler = Callable[[Transaction, dict[str, Any]], Any]


def read_schema(connection: DriverConnection, driver: Driver) -> DatabaseSchema:
    tables = allowed_tables(connection.tables(), driver.database.tables)
    connection.add_columns(tables)
    copies = copied_columns(connection, driver.database.mask, driver.dialect)
    return DatabaseSchema(driver.dialect, tables, driver.database, copies)


def _driver(setup: Setup) -> Driver:
    database = msgspec.convert(setup.spec.config, Database)
    return driver_for(setup.secrets[database.credential_env], database, setup.root)


class SqlRuntime(Runtime[Handler]):
    @staticmethod
    def grant(setup: Setup) -> SandboxSpec:
        driver = _driver(setup)
        spec = driver.grant(setup.spec)
        return replace(spec, config=spec.config | {"files": driver.file_identity()})

    async def start(self) -> None:
        logging.getLogger("sqlglot").disabled = True  # its warnings quote the query
        self._driver = _driver(self.sandbox.setup)
        self._pool = TransactionPool(self._driver)
        self._functions = {name.lower() for name in self._driver.database.functions}
        self._cached: tuple[float, DatabaseSchema] | None = None

    def prepare(self, operation: Operation) -> Handler:
        task = msgspec.convert(operation.config, Task)
        if task.action == "schema":
            return lambda transaction, given: self._schema(transaction, 0).describe(given.get("tables", ()))
        if task.action == "query":
            return lambda transaction, given: self._query(transaction, {"max_rows": task.max_rows} | given)
        statement = FixedStatement(task, self._driver, operation.tool.input_schema)
        return lambda transaction, given: statement.run(transaction, given).data()

    async def run(self, job: Job, plan: Handler, shaper: Shaper) -> Outcome:
        setup = self.sandbox.setup
        if (
            self.sandbox.secrets != setup.secrets
            or self._driver.file_identity() != setup.spec.config["files"]
        ):
            raise Outgrown
        arguments = msgspec.json.decode(job.arguments)
        running = self._pool.run(lambda transaction: plan(transaction, arguments))
        return await shaper.shape(await running, job.call_id)

    def _schema(self, transaction: Transaction, seconds: float = SCHEMA_SECONDS) -> DatabaseSchema:
        """Cached. A stale schema unmasks nothing: a table with masks shows only the columns that it lists."""
        cached = self._cached
        if not cached or time.monotonic() - cached[0] >= seconds:
            self._cached = None
            cached = self._cached = time.monotonic(), read_schema(transaction.connection, self._driver)
        return cached[1]

    def _query(self, transaction: Transaction, arguments: dict[str, Any]) -> dict[str, Any]:
        schema = self._schema(transaction)
        rows = Rows(min(int(arguments["max_rows"]), self._driver.database.max_rows))
        checked = check(arguments["query"], schema, rows.most + 1, self._functions)
        transaction.raise_if_cancelled()
        try:
            with transaction.connection.translated_errors():
                transaction.reusable = transaction.connection.read(checked.statement, (), rows)
        except UnknownColumn as error:
            self._cached = None
            raise UnknownColumn(f"{error} {schema.columns_of(checked.tables)}") from None
        return rows.data()


RUNTIME = SqlRuntime
