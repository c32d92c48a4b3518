"""Databases: a model's guarded queries, the schema that it may see, and fixed statements."""

import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from reach_workers.calls import Outcome
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.connectors.sql.errors import UnknownColumn
from reach_workers.connectors.sql.guard import check
from reach_workers.connectors.sql.pool import Pool, Transaction
from reach_workers.connectors.sql.rows import Rows
from reach_workers.connectors.sql.schema import SCHEMA_SECONDS, Schema, allowed_tables
from reach_workers.connectors.sql.servers import Connection, Server, server_for
from reach_workers.connectors.sql.spec import Database, Task
from reach_workers.connectors.sql.statements import Statement
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Outgrown, Runtime
from reach_workers.sandbox.protocol import Job, Setup

Plan = Callable[[Transaction, dict[str, Any]], Any]


def read_schema(connection: Connection, server: Server) -> Schema:
    tables = allowed_tables(connection.tables(), server.database.tables)
    connection.add_columns(tables)
    return Schema(server.dialect, tables, server.database)


def _server(setup: Setup) -> Server:
    database = msgspec.convert(setup.spec.config, Database)
    return server_for(setup.secrets[database.credential_env], database, setup.root)


class Sql(Runtime[Plan]):
    @staticmethod
    def grant(setup: Setup) -> SandboxSpec:
        server = _server(setup)
        spec = server.grant(setup.spec)
        return replace(spec, config=spec.config | {"stamp": server.stamp()})

    async def start(self) -> None:
        logging.getLogger("sqlglot").disabled = True  # its warnings quote the query
        self._server = _server(self.sandbox.setup)
        self._pool = Pool(self._server)
        self._functions = {name.lower() for name in self._server.database.functions}
        self._cached: tuple[float, Schema] | None = None

    def prepare(self, operation: Operation) -> Plan:
        task = msgspec.convert(operation.config, Task)
        if task.action == "schema":
            return lambda transaction, given: self._schema(transaction, 0).describe(given.get("tables", ()))
        if task.action == "query":
            return lambda transaction, given: self._query(transaction, {"max_rows": task.max_rows} | given)
        statement = Statement(task, self._server, operation.tool.input_schema)
        return lambda transaction, given: statement.run(transaction, given).data()

    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        setup = self.sandbox.setup
        if self.sandbox.secrets != setup.secrets or self._server.stamp() != setup.spec.config["stamp"]:
            raise Outgrown
        arguments = msgspec.json.decode(job.arguments)
        running = self._pool.run(lambda transaction: plan(transaction, arguments))
        return await shaper.shape(await running, job.call_id)

    def _schema(self, transaction: Transaction, seconds: float = SCHEMA_SECONDS) -> Schema:
        """An old one hides too much at worst: a table with masks shows only the columns that it lists."""
        cached = self._cached
        if not cached or time.monotonic() - cached[0] >= seconds:
            self._cached = None
            cached = self._cached = time.monotonic(), read_schema(transaction.connection, self._server)
        return cached[1]

    def _query(self, transaction: Transaction, arguments: dict[str, Any]) -> dict[str, Any]:
        schema = self._schema(transaction)
        rows = Rows(min(int(arguments["max_rows"]), self._server.database.max_rows))
        checked = check(arguments["query"], schema, rows.most + 1, self._functions)
        transaction.go_on()
        try:
            with transaction.connection.translating():
                transaction.reusable = transaction.connection.read(checked.statement, (), rows)
        except UnknownColumn as error:
            self._cached = None
            raise UnknownColumn(f"{error} {schema.columns_of(checked.tables)}") from None
        return rows.data()


CONNECTOR = Sql
