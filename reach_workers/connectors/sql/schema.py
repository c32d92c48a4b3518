"""The tables that a model may read, and which of their columns are masked."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.database import Column, QueryRefused, StatementFailed, Table
from reach_workers.connectors.sql.spec import Database, Dialect, quote

SCHEMA_SECONDS = 5  # how long what was read of the tables is trusted
_MOST_LISTED = 60


def allowed_tables(every: list[Table], globs: Iterable[str]) -> list[Table]:
    """Case matters only where two tables differ in nothing else."""
    chosen: dict[tuple[str, str], Table] = {}
    for glob in globs:
        found = [table for table in every if (table.default or "." in glob) and table.is_named(glob)]
        exact = [table for table in found if table.is_named(glob, any_case=False)]
        chosen |= {(table.schema, table.name): table for table in exact or found}
    return list(chosen.values())


def masked_columns(mask: str, tables: list[Table], among: str) -> list[tuple[Table, set[str]]]:
    table_glob, _, column_glob = mask.lower().rpartition(".")
    found = [
        (table, {c.name.lower() for c in table.columns if matches((column_glob,), c.name.lower())})
        for table in tables
        if table.is_named(table_glob)
    ]
    if not any(hidden for _, hidden in found):
        # A slip, or a column that was renamed: either way the real one would be readable.
        raise StatementFailed(
            f"Nothing can run, because the mask {mask!r} matches no column of {among}. "
            "An operator must correct `mask` in the registry."
        )
    return found


def listing(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return (", ".join(every[:_MOST_LISTED]) or "none") + more


class DatabaseSchema:
    def __init__(
        self, dialect: Dialect, tables: list[Table], database: Database, copies: Iterable[str] = ()
    ) -> None:
        """`copies` are further masks, which need not match an allowed table."""
        self.dialect = dialect
        self._tables = tables
        self._absent = [glob for glob in database.tables if not any(t.is_named(glob) for t in tables)]
        self._by_name = {(self._key(t.schema), self._key(t.name)): t for t in tables}
        self._by_name |= {("", self._key(t.name)): t for t in tables if t.default}
        for mask in database.mask:
            self._apply(mask)
        for mask in copies:
            with suppress(StatementFailed):
                self._apply(mask)

    def _key(self, name: str) -> str:
        return name.lower() if self.dialect == "sqlite" else name

    def _apply(self, mask: str) -> None:
        for table, hidden in masked_columns(mask, self._tables, "the allowed tables"):
            table.masked |= hidden
            table.has_masks = True

    def find(self, schema: str, name: str) -> Table:
        """For names whose case is already folded as the server would."""
        if table := self._by_name.get((self._key(schema), self._key(name))):
            return table
        raise self._not_allowed(f"{schema}.{name}" if schema else name)

    def _not_allowed(self, name: str) -> QueryRefused:
        return QueryRefused(f"{name} is not an allowed table. Use: {listing(map(self.label, self._tables))}.")

    def as_written(self, name: str) -> str:
        """As a query has to write it."""
        bare = r"[a-z_][a-z0-9_]*" if self.dialect == "postgres" else r"[^\W\d]\w*"
        return name if re.fullmatch(bare, name) else quote(name, self.dialect)

    def label(self, table: Table) -> str:
        return ("" if table.default else f"{self.as_written(table.schema)}.") + self.as_written(table.name)

    def columns_of(self, tables: Iterable[Table]) -> str:
        lines = {self.label(t): listing(self.as_written(column.name) for column in t.columns) for t in tables}
        return " ".join(f"The columns of {label} are: {columns}." for label, columns in lines.items())

    def describe(self, only: Iterable[str] = ()) -> dict[str, Any]:
        tables = [table for name in only for table in self._called(name)] or self._tables
        described = [
            _filled(name=self.label(t), comment=t.comment, columns=[self._column(t, c) for c in t.columns])
            for t in tables
        ]
        return {"dialect": self.dialect, "tables": described, **_filled(not_found=self._absent)}

    def _called(self, name: str) -> list[Table]:
        if found := [table for table in self._tables if table.is_named(name) or self.label(table) == name]:
            return found
        raise self._not_allowed(name)

    def _column(self, table: Table, column: Column) -> dict[str, Any]:
        schema, name, key = column.references or ("", "", "")
        target = self._by_name.get((self._key(schema), self._key(name)))
        return _filled(
            name=self.as_written(column.name),
            type=column.type,
            comment=column.comment,
            primary_key=column.primary_key,
            references=target and self.label(target) + (f".{self.as_written(key)}" if key else ""),
            masked=column.name.lower() in table.masked,
        )


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
