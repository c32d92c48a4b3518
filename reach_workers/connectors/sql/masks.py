"""Following a masked column through the operator's own SQL: fixed statements, views and generated columns."""

import glob
import re
from functools import lru_cache

from sqlglot import exp

from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.database import DriverConnection, QueryRefused, Rows, Table
from reach_workers.connectors.sql.query import parse, simplified, table_function
from reach_workers.connectors.sql.spec import Dialect, Token, tokens, without_trivia
from reach_workers.results.masking import MASK

_DUPLICATE = re.compile(r":\d+$")  # SQLite calls a view's second `phone` column `phone:1`


def copied_columns(connection: DriverConnection, masks: tuple[str, ...], dialect: Dialect) -> tuple[str, ...]:
    """A mask for each generated column and column of a view that is computed from a masked column."""
    derived = connection.derived() if masks else []
    views: dict[tuple[str, str], Table] = {}
    copies: set[str] = set()
    known = None
    while known != (known := len(copies)):  # a view may read another
        every = (*masks, *sorted(copies))
        reading = [(each, found) for each in derived if (found := _traced(each.select, every, dialect))]
        new = {each[:2]: Table(*each[:2], False) for each, _ in reading if each[:2] not in views}
        if new:
            connection.add_columns(list(new.values()))
            views |= new
        for each, found in reading:
            names = [each.column] if each.column else [column.name for column in views[each[:2]].columns]
            copies |= {
                ".".join(glob.escape(part).replace(".", "?") for part in (each.schema, each.table, name))
                for n, name in enumerate(names)
                if not found.is_traced or found.hides(n, _DUPLICATE.sub("", name))
            }
    return tuple(sorted(copies))


@lru_cache(maxsize=1024)
def _traced(select: str, masks: tuple[str, ...], dialect: Dialect) -> "ResultMasks | None":
    """None if it reads no table that has a mask."""
    found = ResultMasks(masks, without_trivia(list(tokens(select, dialect))), dialect)
    found.is_traced &= bool(select)
    return found if found.columns or not select else None


def names_in(found: list[Token]) -> set[str]:
    return {token.value.lower() for token in found if token.kind in ("word", "name")}


class ResultMasks:
    """Hides the result columns that are named like a masked column, or are computed from one that is."""

    def __init__(self, masks: tuple[str, ...], found: list[Token], dialect: Dialect) -> None:
        names = names_in(found)
        pairs = [mask.lower().split(".")[-2:] for mask in masks]
        pairs = [pair for pair in pairs if any(matches((pair[0],), name) for name in names)]
        self.columns = tuple(column for _, column in pairs)
        self._tables = tuple(table for table, _ in pairs)
        self._has_row_values = dialect == "postgres"  # as in `to_json(e)`
        self._whole_rows: set[str] = set()  # the tables and subqueries whose rows hold a masked column
        self._positions: set[int] = set()
        self._all = False
        self.is_traced = True
        self.refusal = ""  # why its results cannot be masked
        try:
            if pairs:
                self._follow(_tree(found, dialect))
        except QueryRefused as error:
            self.is_traced = False
            if any(matches(self.columns, name) for name in names):
                self.refusal = f"It names a masked column, which cannot be traced. {error}"

    def _follow(self, tree: exp.Expr) -> None:
        lists = list(tree.find_all(exp.Select, exp.Returning))
        sources = list(tree.find_all(exp.Table, exp.Subquery, exp.CTE, exp.Lateral, exp.Unnest))
        known = None
        while known != (known := (len(self.columns), len(self._whole_rows))):  # until nothing new is found
            holders = filter(self._holds_masked, sources)
            self._whole_rows |= {each.alias_or_name.lower() for each in holders} - {""}
            self.columns += tuple(
                {n for each in lists for n in self._aliases_of_masked(each)} - {*self.columns}
            )
        self._all = any(map(self._loses_track, (*lists, *sources)))
        for each in lists:
            if not each.find_ancestor(exp.Select, exp.CTE):
                positions = self._positions_in(each)
                self._positions.update(positions)
                # After a star, only its name finds a column.
                unnamed = any(not each.expressions[n].output_name for n in positions)
                self._all |= unnamed and any(selected.is_star for selected in each.expressions)

    def _holds_masked(self, source: exp.Expr) -> bool:
        if isinstance(source, exp.Table):
            return matches(self._tables, source.name.lower()) or source.name.lower() in self._whole_rows
        select = source.find(exp.Select)
        return bool(select and (self._positions_in(select) or self._stars_masked(select)))

    def _stars_masked(self, select: exp.Expr) -> bool:
        """Whether a `*` in its select list may stand for a masked column."""
        has_star = any(each.is_star for each in select.expressions)
        return has_star and any(map(self._holds_masked, select.find_all(exp.Table)))

    def _loses_track(self, node: exp.Expr) -> bool:
        """Whether a masked column gets a name here that cannot be known without the table's definition."""
        if function := table_function(node):
            return self._reads_masked(function)
        if isinstance(node, exp.Select):
            later_branch = isinstance(node.parent, exp.SetOperation) and node.arg_key == "expression"
            return later_branch and self._stars_masked(node)
        if isinstance(node, exp.Table):
            return bool(node.alias_column_names) and self._holds_masked(node)
        return bool(node.alias_column_names) and any(map(self._stars_masked, node.find_all(exp.Select)))

    def _positions_in(self, listed: exp.Expr) -> list[int]:
        return [n for n, selected in enumerate(listed.expressions) if self._reads_masked(selected)]

    def _reads_masked(self, selected: exp.Expr) -> bool:
        return not selected.is_star and any(map(self._is_masked, selected.find_all(exp.Column)))

    def _is_masked(self, column: exp.Column) -> bool:
        row = column.table if column.is_star else "" if column.table else column.name
        is_row = self._has_row_values and row.lower() in self._whole_rows
        return is_row or matches(self.columns, column.name.lower())

    def _aliases_of_masked(self, listed: exp.Expr) -> set[str]:
        """The names by which an outer query can refer to the masked items of this select list."""
        whole = listed
        while isinstance(whole.parent, exp.SetOperation | exp.Subquery | exp.CTE):
            whole = whole.parent
        first = whole.find(exp.Select, bfs=False) or listed
        namings = [[e.output_name for e in each.expressions] for each in (listed, first)]
        namings.append(whole.alias_column_names)
        carried = {names[n] for names in namings for n in self._positions_in(listed) if n < len(names)}
        return {name.lower() for name in carried} - {"", "*"}

    def hides(self, position: int, name: str) -> bool:
        return self._all or position in self._positions or matches(self.columns, name.lower())

    def hide(self, rows: Rows) -> None:
        for n, name in enumerate(rows.columns):
            if self.hides(n, name):
                for row in rows.rows:
                    row[n] = MASK


def _tree(found: list[Token], dialect: Dialect) -> exp.Expr:
    pieces, end = [], 0
    for token in found:
        piece = "(NULL)" if token.kind == "parameter" else simplified(token, dialect)
        pieces.append(" " * (token.start > end) + piece)
        end = token.start + len(token.text)
    return parse("".join(pieces), dialect)
