"""What each table and column of a query refers to, and which results come from masked columns."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from reach_workers.connectors.sql.guard.text import Text
from reach_workers.connectors.sql.schema import Schema, Table

_ONE_COLUMN_FUNCTIONS = re.compile(
    "unnest|generate_(series|subscripts)|(regexp_split|string)_to_table|jsonb?_object_keys|jsonb_path_query"
)


class Output(NamedTuple):
    name: str  # in lower case
    masked: bool


class Names:
    def __init__(self, text: Text, schema: Schema) -> None:
        self.text, self.schema = text, schema
        named = [node for node in text.all(exp.Table) if not table_function(node) and not self._is_dual(node)]
        self.references = [(node, self._with_query(node) or self._table(node)) for node in named]
        self.tables = [source for _, source in self.references if isinstance(source, Table)]
        self._sources = {id(node): source for node, source in self.references}
        self._outputs: dict[int, list[Output]] = {}

    def _is_dual(self, node: exp.Table) -> bool:
        return self.text.dialect == "mysql" and not node.db and self.text.token(node.this).word == "dual"

    def _folded(self, name: exp.Identifier | None) -> str:
        if name is None:
            return ""
        return name.name.lower() if self.text.dialect == "postgres" and not name.quoted else name.name

    def _table(self, node: exp.Table) -> Table:
        return self.schema.find(self._folded(node.args.get("db")), self._folded(node.this))

    def _key(self, name: exp.Identifier | None) -> str:
        """Of a name that the query itself defines."""
        return self._folded(name) if self.text.dialect == "postgres" else self._folded(name).lower()

    def _key_of(self, source: exp.Expr) -> str:
        if alias := source.args.get("alias"):
            return self._key(alias.this)
        if function := table_function(source):
            return _function_name(function)
        return self._key(source.this) if isinstance(source, exp.Table) else ""

    def _with_query(self, node: exp.Table) -> exp.CTE | None:
        named = (cte for cte in self._in_reach(node) if self._key_of(cte) == self._key(node.this))
        return None if node.db else next(named, None)

    def _in_reach(self, node: exp.Expr) -> Iterator[exp.CTE]:
        """Nearest first. Inside a WITH query only the earlier ones are, unless it may be recursive."""
        for child, parent in ancestry(node):
            if isinstance(parent, exp.With):
                recursive = parent.args.get("recursive") or self.text.dialect == "sqlite"
                yield from parent.expressions[: None if recursive else child.index]
            elif (clause := parent.args.get("with_")) and clause is not child:
                yield from clause.expressions

    def table_of(self, source: exp.Expr) -> Table | None:
        found = self._sources.get(id(source))
        return found if isinstance(found, Table) else None

    def scopes(self, node: exp.Expr) -> Iterator[list[exp.Expr]]:
        """The sources that a column at this node may come from, nearest first."""
        around = {id(node)}
        for child, parent in ancestry(node):
            if not isinstance(parent, exp.Table):  # which holds the joins that follow it in parentheses
                around.add(id(parent))
            if isinstance(parent, exp.Select) and not isinstance(child, exp.With):
                sources = sources_of(parent)
                # A subquery in FROM sees its neighbours only if it is LATERAL.
                if not any(id(each) in around and isinstance(each, exp.Subquery) for each in sources):
                    yield [each for each in sources if id(each) not in around]

    def origins(self, column: exp.Column) -> list[Output]:
        """Empty if no source has such a column."""
        if column.table:
            source = self.source_named(column.args["table"])
            return self._called(column.name, [source] if source else [])
        return next(filter(None, (self._called(column.name, scope) for scope in self.scopes(column))), [])

    def source_named(self, name: exp.Identifier) -> exp.Expr | None:
        every = (source for scope in self.scopes(name) for source in scope)
        return next((source for source in every if self._key_of(source) == self._key(name)), None)

    def _called(self, name: str, sources: list[exp.Expr]) -> list[Output]:
        name = name.lower()
        return [output for source in sources for output in self.outputs(source) if output.name == name]

    def outputs(self, node: exp.Expr) -> list[Output]:
        """The columns of a source or a query."""
        if id(node) not in self._outputs:
            self._outputs[id(node)] = []  # what a recursive query sees of itself
            found = self._unrenamed(node)
            renamed = [name.lower() for name in node.alias_column_names]
            found = found + [Output("", False)] * (len(renamed) - len(found))
            self._outputs[id(node)] = [
                Output(renamed[n], each.masked) if n < len(renamed) else each for n, each in enumerate(found)
            ]
        return self._outputs[id(node)]

    def _unrenamed(self, node: exp.Expr) -> list[Output]:
        source = self._sources.get(id(node))
        if isinstance(source, Table):
            return [Output(each.name.lower(), each.name.lower() in source.masked) for each in source.columns]
        if source:
            return self.outputs(source)
        if function := table_function(node):
            return [Output(name, False) for name in self._function_columns(node, function)]
        if isinstance(node, exp.Select):
            return [Output(each.output_name.lower(), self._is_masked(each)) for each in node.expressions]
        if isinstance(node, exp.SetOperation):
            masked = {n for n, each in enumerate(self.outputs(node.expression)) if each.masked}
            return [Output(e.name, e.masked or n in masked) for n, e in enumerate(self.outputs(node.this))]
        if isinstance(node, exp.Subquery) and isinstance(node.this, exp.Table):
            return [output for source in _joined(node.this) for output in self.outputs(source)]
        return self.outputs(node.this) if isinstance(node, exp.Subquery | exp.Lateral | exp.CTE) else []

    def _function_columns(self, source: exp.Expr, function: exp.Expr) -> list[str]:
        """Only names that are surely columns, because PostgreSQL reads any other `x.f` as the call `f(x)`."""
        name = _function_name(function)
        if isinstance(function, exp.JSONTable):
            columns = [each.name for each in function.find_all(exp.JSONColumnDef)]
        elif self.text.dialect == "sqlite":
            columns = ["key", "value", "type", "atom", "id", "parent", "fullkey", "path"]
        elif re.fullmatch("jsonb?_each(_text)?", name):
            columns = ["key", "value"]
        elif re.fullmatch("jsonb?_array_elements(_text)?", name):
            columns = ["value"]
        else:
            columns = [source.alias or name] if _ONE_COLUMN_FUNCTIONS.fullmatch(name) else []
        counter = source.args.get("ordinality") or function.args.get("offset")
        if isinstance(counter, exp.Identifier):  # the parser takes it out of the alias's list of columns
            columns = [*(source.alias_column_names or columns), counter.name]
        elif counter:
            columns.append("ordinality")
        return [each.lower() for each in columns]

    def _is_masked(self, selected: exp.Expr) -> bool:
        column = selected.unalias().unnest()
        return isinstance(column, exp.Column) and any(each.masked for each in self.origins(column))


def table_function(source: exp.Expr) -> exp.Expr | None:
    """The call, if this source of rows is a function such as `unnest(...)`."""
    call = source.this if isinstance(source, exp.Table | exp.Lateral) else source
    is_source = call is not source or isinstance(source, exp.Unnest)
    return call if is_source and isinstance(call, exp.Func | exp.Unnest) else None


def _function_name(call: exp.Expr) -> str:
    if isinstance(call, exp.GenerateSeries):
        return "generate_series"
    return call.name.lower() if isinstance(call, exp.Anonymous) else call.key


def ancestry(node: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    while node.parent:
        yield node, node.parent
        node = node.parent


def sources_of(select: exp.Expr) -> list[exp.Expr]:
    clauses = [select.args.get("from_"), *(select.args.get("joins") or ())]
    return [source for clause in clauses if clause for source in _joined(clause.this)]


def _joined(source: exp.Expr) -> Iterator[exp.Expr]:
    if isinstance(source, exp.Subquery) and not source.alias and not isinstance(source.unnest(), exp.Query):
        yield from _joined(source.this)  # joins in parentheses
    else:
        yield source
    for join in source.args.get("joins") or ():
        yield from _joined(join.this)
