"""Fixed statements: the operator's own SQL, with a call's arguments as its parameters."""

import re
import time
from typing import Any

from sqlglot import exp

from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.errors import BadValue, Refused
from reach_workers.connectors.sql.guard.text import outlined, parse
from reach_workers.connectors.sql.parameters import StatementTemplate
from reach_workers.connectors.sql.pool import Transaction
from reach_workers.connectors.sql.rows import Rows
from reach_workers.connectors.sql.schema import SCHEMA_SECONDS, masked_columns
from reach_workers.connectors.sql.servers import Connection, Server
from reach_workers.connectors.sql.spec import Task, Token, tokens, without_trivia
from reach_workers.errors import ConfigError
from reach_workers.results.masking import MASK

_QUOTED = re.compile(r"""['"].*['"]""", re.DOTALL)


class Statement:
    def __init__(self, task: Task, server: Server, input_schema: dict[str, Any]) -> None:
        found = without_trivia(list(tokens(task.statement, server.dialect)))
        self._most = task.max_rows
        self._template = StatementTemplate(task.statement, input_schema, server)
        self._is_procedure = found[0].word == "call"
        self._masks = _Masks((*server.database.mask, *task.mask), found, server)
        self._spelling = _Spelling(server.database.mask, () if self._is_procedure else task.mask, found)

    def run(self, transaction: Transaction, arguments: dict[str, Any]) -> Rows:
        rows = Rows(self._most)
        text, values = self._template.render(arguments)
        connection = transaction.connection
        self._spelling.check(connection)
        transaction.go_on()
        if self._is_procedure:
            transaction.reusable = False  # it may commit, or change the session
        try:
            with connection.translating():
                if transaction.server.database.writes:
                    connection.write(text, values, rows)
                else:
                    transaction.reusable = connection.read(text, values, rows)
        except BadValue as error:
            if not self._masks.columns:
                raise
            raise BadValue(_QUOTED.sub(MASK, str(error)), transient=error.outcome.transient) from None
        self._masks.hide(rows)
        return rows


def _names_in(found: list[Token]) -> set[str]:
    return {token.value.lower() for token in found if token.kind in ("word", "name")}


class _Spelling:
    """Makes sure that each mask names a real column. A tool's own may also name one that it computes."""

    def __init__(self, shared: tuple[str, ...], own: tuple[str, ...], found: list[Token]) -> None:
        self._names, self._shared, self._due = _names_in(found), shared, 0.0
        self._own = [
            mask
            for mask in own
            if not any(matches((mask.lower().rpartition(".")[2],), name) for name in self._names)
        ]

    def check(self, connection: Connection) -> None:
        if not (self._shared or self._own) or time.monotonic() < self._due:
            return
        every = connection.tables()
        named = [table for table in every if table.name.lower() in self._names]
        globs = [mask.rpartition(".")[0] for mask in self._shared]
        tables = [table for table in every if table in named or any(map(table.is_named, globs))]
        connection.add_columns(tables)
        for mask in self._shared:
            masked_columns(mask, tables, "the database")
        for mask in self._own:
            masked_columns(mask, named, "the statement or its tables")
        self._due = time.monotonic() + SCHEMA_SECONDS


class _Masks:
    """Hides the result columns that are named like a masked column, or are computed from one that is."""

    def __init__(self, masks: tuple[str, ...], found: list[Token], server: Server) -> None:
        names = _names_in(found)
        pairs = [mask.lower().split(".")[-2:] for mask in masks]
        pairs = [pair for pair in pairs if any(matches((pair[0],), name) for name in names)]
        self.columns = tuple(column for _, column in pairs)
        self._tables = tuple(table for table, _ in pairs) if server.dialect == "postgres" else ()
        self._whole_rows: set[str] = set()  # which only PostgreSQL has, as in `to_json(e)`
        self._positions: set[int] = set()
        self._all = False
        try:
            if pairs:
                self._follow(_tree(found, server))
        except Refused as error:
            if any(matches(self.columns, name) for name in names):
                raise ConfigError(f"It names a masked column, which cannot be traced. {error}") from None

    def _follow(self, tree: exp.Expr) -> None:
        holders = (each for each in tree.find_all(exp.Table) if matches(self._tables, each.name.lower()))
        self._whole_rows = {each.alias_or_name.lower() for each in holders}
        lists = list(tree.find_all(exp.Select, exp.Returning))
        while fresh := {name for each in lists for name in self._carriers(each)}.difference(self.columns):
            self.columns += tuple(fresh)
        for each in lists:
            if not each.find_ancestor(exp.Select, exp.CTE):
                positions = self._positions_in(each)
                self._positions.update(positions)
                # After a star, only its name finds a column.
                unnamed = any(not each.expressions[n].output_name for n in positions)
                self._all |= unnamed and any(selected.is_star for selected in each.expressions)

    def _positions_in(self, listed: exp.Expr) -> list[int]:
        return [n for n, selected in enumerate(listed.expressions) if self._reads_masked(selected)]

    def _reads_masked(self, selected: exp.Expr) -> bool:
        return not selected.is_star and any(map(self._is_masked, selected.find_all(exp.Column)))

    def _is_masked(self, column: exp.Column) -> bool:
        row = column.table if column.is_star else "" if column.table else column.name
        return row.lower() in self._whole_rows or matches(self.columns, column.name.lower())

    def _carriers(self, listed: exp.Expr) -> set[str]:
        """The names under which the masked items of a select list travel on."""
        whole = listed
        while isinstance(whole.parent, exp.SetOperation | exp.Subquery | exp.CTE):
            whole = whole.parent
        first = whole.find(exp.Select, bfs=False) or listed
        namings = [[e.output_name for e in each.expressions] for each in (listed, first)]
        namings.append(whole.alias_column_names)
        carried = {names[n] for names in namings for n in self._positions_in(listed) if n < len(names)}
        return {name.lower() for name in carried} - {"", "*"}

    def hide(self, rows: Rows) -> None:
        for n, name in enumerate(rows.columns):
            if self._all or n in self._positions or matches(self.columns, name.lower()):
                for row in rows.rows:
                    row[n] = MASK


def _tree(found: list[Token], server: Server) -> exp.Expr:
    pieces, end = [], 0
    for token in found:
        piece = "(NULL)" if token.kind == "parameter" else outlined(token, server.dialect)
        pieces.append(" " * (token.start > end) + piece)
        end = token.start + len(token.text)
    return parse("".join(pieces), server.dialect)
