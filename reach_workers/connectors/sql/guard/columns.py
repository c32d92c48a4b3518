"""How a query may use columns.

A masked column reaches the server as a constant, so no query can learn from it. One that filters, sorts or
computes on it would get a wrong answer, which is why those are refused.
"""

import re
from collections import Counter

from sqlglot import exp

from reach_workers.connectors.sql.errors import Refused
from reach_workers.connectors.sql.guard.functions import SAFE
from reach_workers.connectors.sql.guard.names import Names, ancestry, sources_of, table_function

_ROW_IDS = {"rowid", "oid", "_rowid_"}


def check_columns(names: Names) -> None:
    text = names.text
    for star in text.all(exp.Star):
        _check_star(star, names)
    for column in text.all(exp.Column):
        if not column.is_star and not names.origins(column):
            _check_unknown(column, names)
    if any(table.masked for table in names.tables):
        for node in text.nodes:
            if name := _misused(node, names):
                raise Refused(
                    f"{name} is masked. It can be selected, and then shows as [masked], but it cannot be "
                    "used in an expression, filter, join, sort, group, DISTINCT or recursion, or in a set "
                    "operation other than UNION ALL."
                )


def _check_star(star: exp.Star, names: Names) -> None:
    select = star.parent_select
    in_exists = select and star.parent is select and isinstance(select.parent, exp.Exists)
    item = star.parent if isinstance(star.parent, exp.Column) else star
    if not isinstance(item.parent, exp.Count) and not in_exists:
        raise _name_the_columns("SELECT * is not allowed: name the columns that you need.", star, names)


def _name_the_columns(problem: str, node: exp.Expr, names: Names) -> Refused:
    near = [table for source in next(names.scopes(node), []) if (table := names.table_of(source))]
    return Refused(f"{problem} {names.schema.columns_of(near or names.tables)}".strip())


def _check_unknown(column: exp.Column, names: Names) -> None:
    """Those that pass are aliases, or get the server's own error."""
    text, name = names.text, column.name.lower()
    if text.dialect == "sqlite" and name in _ROW_IDS and not any(table.shielded for table in names.tables):
        return
    if column.table:
        _check_unknown_in_source(column, names)
    elif (source := names.source_named(column.this)) and not _is_sort_alias(column):
        if table_function(source):
            return  # its alias stands for the value that it gives
        raise _name_the_columns(
            f"{column.name} is a whole row: name the columns that you need.", column, names
        )
    elif text.dialect == "sqlite" and name not in text.aliases:
        # SQLite reads an unknown "name" as a string: meant in a comparison, a silent slip anywhere else.
        as_string = text.token(column.this).text.startswith('"') and _is_value(column)
        if name in _ROW_IDS or (column.this.quoted and not as_string):
            problem = f"There is no column {column.name}; a string goes in single quotes."
            raise _name_the_columns(problem, column, names)


def _check_unknown_in_source(column: exp.Column, names: Names) -> None:
    """PostgreSQL would try `e.f` as the call `f(e)`."""
    source = names.source_named(column.args["table"])
    problem, name = f"{column.table} has no column {column.name}.", column.name.lower()
    if source and (table := names.table_of(source)):
        raise Refused(f"{problem} {names.schema.columns_of([table])}")
    # It names a subquery's unnamed columns after their functions, or by number.
    automatic = name in SAFE["postgres"] or re.fullmatch(r"column\d+", name)
    if source and names.text.dialect == "postgres" and not automatic:
        raise Refused(f"{problem} In its query, give the column that name with AS.")


def _is_sort_alias(column: exp.Column) -> bool:
    query = column.find_ancestor(exp.Query)
    named = query and column.name.lower() in map(str.lower, query.named_selects)
    return bool(named and column.find_ancestor(exp.Order, exp.Group, exp.Having))


def _is_value(column: exp.Column) -> bool:
    parent = column.parent
    if isinstance(parent, exp.Predicate):
        return column.arg_key != "this" or isinstance(parent.expression, exp.Column)
    return not isinstance(
        parent, exp.Select | exp.Alias | exp.Ordered | exp.Group | exp.Distinct | exp.AggFunc
    )


def _misused(node: exp.Expr, names: Names) -> str | None:
    """The name of a masked column on whose values this node depends."""
    if isinstance(node, exp.Column):
        return _misused_column(node, names)
    if isinstance(node, exp.Join):
        return _misused_in_join(node, names)
    if isinstance(node, exp.Literal) and node.is_int and (query := _sorted_or_grouped(node)):
        numbered = enumerate(names.outputs(query), 1)
        return next((each.name for n, each in numbered if each.masked and str(n) == node.name), None)
    if isinstance(node, exp.Query) and _compares_rows(node):
        return next((each.name for each in names.outputs(node) if each.masked), None)
    return None


def _misused_column(column: exp.Column, names: Names) -> str | None:
    place, holder = next(pair for pair in ancestry(column) if not isinstance(pair[1], exp.Alias | exp.Paren))
    if isinstance(holder, exp.Select) and place.arg_key == "expressions":
        return None
    found = names.origins(column)
    if not column.table and (not found or _sorted_or_grouped(column)):
        query = column.find_ancestor(exp.Query)
        aliased = [each for each in names.outputs(query) if each.name == column.name.lower()] if query else []
        found = aliased or found
    return column.name if any(each.masked for each in found) else None


def _sorted_or_grouped(node: exp.Expr) -> exp.Expr | None:
    """The query whose ORDER BY, GROUP BY or DISTINCT ON has this node as a whole term."""
    wrappers = (exp.Ordered, exp.Paren, exp.Collate, exp.Tuple, exp.Rollup, exp.Cube, exp.GroupingSets)
    clause = next(parent for _, parent in ancestry(node) if not isinstance(parent, wrappers))
    is_term = isinstance(clause, exp.Order | exp.Group | exp.Distinct)
    return clause.parent if is_term and isinstance(clause.parent, exp.Query) else None


def _misused_in_join(join: exp.Join, names: Names) -> str | None:
    keys = {each.name.lower() for each in join.args.get("using") or ()}
    if not (select := join.parent_select) or not (keys or join.method == "NATURAL"):
        return None
    every = [output for source in sources_of(select) for output in names.outputs(source)]
    keys = keys or {name for name, count in Counter(each.name for each in every).items() if count > 1}
    return next((each.name for each in every if each.masked and each.name in keys), None)


def _compares_rows(query: exp.Query) -> bool:
    """Whether its rows are compared or computed with, rather than only passed on."""
    distinct = query.args.get("distinct")
    if isinstance(query, exp.Intersect | exp.Except) or distinct is True:
        return True
    if distinct and not distinct.args.get("on"):
        return True
    if isinstance(query.parent, exp.CTE) and isinstance(query, exp.Union):
        return any(table.name.lower() == query.parent.alias.lower() for table in query.find_all(exp.Table))
    passes_on = (exp.From, exp.Lateral, exp.CTE, exp.Subquery, exp.SetOperation, exp.Exists, exp.Join)
    return bool(query.parent) and not (
        isinstance(query.parent, passes_on) and query.arg_key in ("this", "expression")
    )
