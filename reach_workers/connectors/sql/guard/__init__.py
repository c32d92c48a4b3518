"""From a model's query to the statement that runs.

The statement is the query's own tokens, so that it means what it would mean to the server, with three
changes. Each table is replaced by its full name, or by a subquery in which its masked columns are
constants. Each WITH query gets a name that no table has. A row limit is added. So the masks and the list of
tables hold even where this code and the server would resolve a name differently.
"""

from collections.abc import Collection
from typing import NamedTuple

from sqlglot import exp

from reach_workers.connectors.sql.errors import Refused
from reach_workers.connectors.sql.guard import columns, rules
from reach_workers.connectors.sql.guard.names import Names
from reach_workers.connectors.sql.guard.text import TOO_INVOLVED, Text
from reach_workers.connectors.sql.schema import Schema, Table
from reach_workers.connectors.sql.spec import quote
from reach_workers.results.masking import MASK


class Checked(NamedTuple):
    statement: str
    tables: list[Table]


def check(query: str, schema: Schema, limit: int, functions: Collection[str] = ()) -> Checked:
    """Raises `Refused`. `functions` are allowed besides the safe ones, and are in lower case."""
    try:
        text = Text(query, schema.dialect)
        rules.check_structure(text)
        rules.check_functions(text, functions)
        names = Names(text, schema)
        columns.check_columns(names)
    except RecursionError:
        raise Refused(TOO_INVOLVED) from None
    _pin_tables(names)
    # With a limit of ours, EXPLAIN would show the plan of another query.
    return Checked(text.explain + text.written() if text.explain else _limited(text, limit), names.tables)


def _pin_tables(names: Names) -> None:
    text, dialect = names.text, names.schema.dialect
    numbered = {id(cte): quote(f"with query {n}", dialect) for n, cte in enumerate(text.all(exp.CTE), 1)}
    for cte in text.all(exp.CTE):
        text.replace(cte.args["alias"].this, numbered[id(cte)])
    for node, source in names.references:
        pinned = _shielded(source, names.schema) if isinstance(source, Table) else numbered[id(source)]
        alias = "" if node.args.get("alias") else f" AS {text.token(node.this).text}"
        text.replace(node.this, f" {pinned}{alias} ")
        text.drop_qualifier(node.args.get("db"))
    for column in text.all(exp.Column):
        text.drop_qualifier(column.args.get("db"))


def _shielded(table: Table, schema: Schema) -> str:
    name = f"{quote(table.schema, schema.dialect)}.{quote(table.name, schema.dialect)}"
    if not table.shielded:
        return name
    listed = (
        (f"'{MASK}' AS " if column.name.lower() in table.masked else "") + quote(column.name, schema.dialect)
        for column in table.columns
    )
    return f"(SELECT {', '.join(listed)} FROM {name})"


def _limited(text: Text, limit: int) -> str:
    """Where the query has a limit in some other form, reading stops at ours all the same."""
    own = text.tree.args.get("limit")
    if not own and not text.tree.args.get("offset") and not isinstance(text.tree, exp.Subquery):
        return f"{text.written()} LIMIT {limit}"
    count = own and own.expression
    if isinstance(count, exp.Literal) and count.is_int and count.meta and float(count.name) > limit:
        text.replace(count, str(limit))
    return text.written()
