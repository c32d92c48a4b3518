"""Reads a model's query for the guard: its tokens, its syntax tree, and what each name refers to."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from sqlglot import Dialect as Grammar
from sqlglot import ParseError, exp

from reach_workers.connectors.sql.database import QueryRefused, Table
from reach_workers.connectors.sql.schema import DatabaseSchema
from reach_workers.connectors.sql.spec import Dialect, Token, quote, tokens, without_trivia

N = TypeVar("N", bound=exp.Expr)

ONLY_SELECT = "Only one read-only SELECT can run here"

_SIGNS: dict[Dialect, frozenset[str]] = {
    "postgres": frozenset("(),.+-*/%<>=!~&|^:[]@#?"),
    "mysql": frozenset("(),.+-*/%<>=!~&|^"),
    "sqlite": frozenset("(),.+-*/%<>=!~&|"),
}
_EXPLAIN_OPTION = re.compile(
    "(?i)[(),=]|query|plan|verbose|extended|costs|on|off|true|false|format|text|json|yaml|xml|tree"
)
_QUOTING = re.compile(r"""['"`\\]""")
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_NODES_PER_TOKEN = 4
_DEEPEST = 300
_MOST_JOINS = 64
TOO_COMPLEX = (
    f"The query is nested too deeply or has too many parts: the most is {_MOST_JOINS} joins, and {_DEEPEST} "
    "levels or conditions in a row. Write it more simply."
)


class ParsedQuery:
    """A query as tokens and as a tree. Replacing a node changes only that node's token."""

    def __init__(self, query: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self.explain, self.tokens = _checked_tokens(query, dialect)
        self._gaps = list(_gaps(self.tokens))
        self._pieces = [_standard_text(token) for token in self.tokens]
        self._indexes: dict[int, int] = {}  # by offset in the simplified text
        self.tree = parse(self._simplified_text(), dialect)
        self.nodes = list(self.tree.bfs())
        self._by_kind: dict[type, list[Any]] = {}
        if self.nodes[-1].depth > _DEEPEST or len(self.all(exp.Join)) > _MOST_JOINS:
            raise QueryRefused(TOO_COMPLEX)
        # The parser takes `:name` for a parameter, also where PostgreSQL would read a column.
        if self.all(exp.Placeholder):
            raise QueryRefused("A parameter is not allowed. Write values as literals, and [:n] as [1:n].")
        for name in self.all(exp.Identifier):
            if name.quoted and (token := self.token(name)).kind == "name":
                name.set("this", token.value)

    def _simplified_text(self) -> str:
        """What the parser sees has no comments and no escapes, on which it and a server could disagree."""
        pieces, offset = [], 0
        for index, (gap, token) in enumerate(zip(self._gaps, self.tokens, strict=True)):
            self._indexes[offset + len(gap)] = index
            pieces.append(gap + simplified(token, self.dialect))
            offset += len(pieces[-1])
        return "".join(pieces)

    def all(self, kind: type[N]) -> list[N]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [node for node in self.nodes if isinstance(node, kind)]
        return self._by_kind[kind]

    @cached_property
    def aliases(self) -> set[str]:
        """In lower case."""
        return {each.alias.lower() for each in self.all(exp.Alias)}

    def index(self, node: exp.Expr) -> int:
        if (index := self._indexes.get(node.meta.get("start", -1))) is None:
            raise QueryRefused(
                f"The query cannot be checked at {node.name!r}. Write that part in standard SQL."
            )
        return index

    def token(self, node: exp.Expr) -> Token:
        return self.tokens[self.index(node)]

    def replace(self, node: exp.Expr, text: str) -> None:
        self._pieces[self.index(node)] = text

    def drop_qualifier(self, name: exp.Expr | None) -> None:
        if name:
            index = self.index(name)
            self._pieces[index : index + 2] = " ", ""

    def written(self) -> str:
        return "".join(gap + piece for gap, piece in zip(self._gaps, self._pieces, strict=True))


def _checked_tokens(query: str, dialect: Dialect) -> tuple[str, list[Token]]:
    """The EXPLAIN that the query begins with, if any, and the tokens of its SELECT."""
    if _NOT_TEXT.search(query):
        raise QueryRefused("The query holds a null character or half of a surrogate pair.")
    found = []
    for token in tokens(query.removeprefix("\ufeff"), dialect):
        if token.kind == "unclosed":
            raise QueryRefused(
                f"The {token.text} at character {token.start + 1} is not closed, or not {dialect}."
            )
        if token.kind == "comment" and dialect == "mysql" and re.match(r"/\*M?!", token.text):
            raise QueryRefused(
                "An executable comment (/*! ... */) is not allowed. Write its content as plain SQL."
            )
        found.append(token)
    explain, found = _split_explain(without_trivia(found))
    if next((token.word for token in found if token.text != "("), "") not in ("select", "with"):
        raise QueryRefused(f"{ONLY_SELECT}. Start the query with SELECT, WITH or EXPLAIN.")
    for token in found:
        if token.text == ";":
            raise QueryRefused(f"{ONLY_SELECT}, and this query has several statements. Send one at a time.")
        if token.kind == "parameter" or (token.kind == "sign" and token.text not in _SIGNS[dialect]):
            raise QueryRefused(
                f"{token.text!r} at character {token.start + 1} is not allowed. Write values as literals, "
                f"and put unusual names in quotes, like {quote('2nd name', dialect)}."
            )
    return explain, found


def _split_explain(found: list[Token]) -> tuple[str, list[Token]]:
    if not found or found[0].word != "explain":
        return "", found
    start = next((n for n, token in enumerate(found) if token.word in ("select", "with")), len(found))
    while found[start - 1].text == "(":
        start -= 1
    if not all(_EXPLAIN_OPTION.fullmatch(token.text) for token in found[1:start]):
        raise QueryRefused(f"{ONLY_SELECT}. EXPLAIN may stand before it, without ANALYZE.")
    return "".join(f"{token.text} " for token in found[:start]), found[start:]


def _gaps(found: list[Token]) -> Iterator[str]:
    """One space wherever there was any, and wherever a server might join two tokens into something else."""
    yield ""
    for before, token in pairwise(found):
        apart = token.start > before.start + len(before.text)
        joins = before.text == token.text == "-" or (before.text == "&" and token.kind != "sign")
        yield " " if apart or joins else ""


def _standard_text(token: Token) -> str:
    if token.kind != "dollars":
        return token.text
    mark = token.text.index("$", 1) + 1
    return " '" + token.text[mark:-mark].replace("'", "''") + "' "


def simplified(token: Token, dialect: Dialect) -> str:
    if token.kind == "name":
        return quote(_QUOTING.sub("_", token.value), dialect)
    if token.kind in ("string", "dollars"):
        return "'" + _QUOTING.sub("_", _standard_text(token).strip().lstrip("eE")[1:-1]) + "'"
    return token.text


def parse(sql: str, dialect: Dialect) -> exp.Expr:
    grammar = Grammar.get_or_raise(dialect)
    try:
        found = grammar.tokenize(sql)
        # The parser backtracks, and without a budget some short queries would keep it busy for hours.
        [tree] = grammar.parser(max_nodes=_NODES_PER_TOKEN * len(found) + 2000).parse(found, sql)
        assert tree
    except Exception as error:  # noqa: BLE001 - on odd input the parser raises more than its own errors
        fault = error.errors[0] if isinstance(error, ParseError) and error.errors else {}
        if fault.get("description", "").startswith("Maximum"):
            raise QueryRefused(TOO_COMPLEX) from None
        near = f" near {(fault['start_context'] or '')[-30:] + fault['highlight']!r}" if fault else ""
        raise QueryRefused(f"The query is not valid {dialect} SQL{near}. Check its syntax.") from None
    return tree


_ONE_COLUMN_FUNCTIONS = re.compile(
    "unnest|generate_(series|subscripts)|(regexp_split|string)_to_table|jsonb?_object_keys|jsonb_path_query"
)


class OutputColumn(NamedTuple):
    name: str  # in lower case
    masked: bool


class NameResolver:
    """Finds what each table and column refers to, and which results come from masked columns."""

    def __init__(self, text: ParsedQuery, schema: DatabaseSchema) -> None:
        self.text, self.schema = text, schema
        named = [node for node in text.all(exp.Table) if not table_function(node) and not self._is_dual(node)]
        self.references = [(node, self._with_query(node) or self._table(node)) for node in named]
        self.tables = [source for _, source in self.references if isinstance(source, Table)]
        self._sources = {id(node): source for node, source in self.references}
        self._outputs: dict[int, list[OutputColumn]] = {}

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
        named = (cte for cte in self._visible_ctes(node) if self._key_of(cte) == self._key(node.this))
        return None if node.db else next(named, None)

    def _visible_ctes(self, node: exp.Expr) -> Iterator[exp.CTE]:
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

    def origins(self, column: exp.Column) -> list[OutputColumn]:
        """Empty if no source has such a column."""
        if column.table:
            source = self.source_named(column.args["table"])
            return self._called(column.name, [source] if source else [])
        return next(filter(None, (self._called(column.name, scope) for scope in self.scopes(column))), [])

    def source_named(self, name: exp.Identifier) -> exp.Expr | None:
        every = (source for scope in self.scopes(name) for source in scope)
        return next((source for source in every if self._key_of(source) == self._key(name)), None)

    def _called(self, name: str, sources: list[exp.Expr]) -> list[OutputColumn]:
        name = name.lower()
        return [output for source in sources for output in self.outputs(source) if output.name == name]

    def outputs(self, node: exp.Expr) -> list[OutputColumn]:
        """The columns of a source or a query."""
        if id(node) not in self._outputs:
            self._outputs[id(node)] = []  # what a recursive query sees of itself
            found = self._unrenamed(node)
            renamed = [name.lower() for name in node.alias_column_names]
            found = found + [OutputColumn("", False)] * (len(renamed) - len(found))
            self._outputs[id(node)] = [
                OutputColumn(renamed[n], each.masked) if n < len(renamed) else each
                for n, each in enumerate(found)
            ]
        return self._outputs[id(node)]

    def _unrenamed(self, node: exp.Expr) -> list[OutputColumn]:
        source = self._sources.get(id(node))
        if isinstance(source, Table):
            return [
                OutputColumn(each.name.lower(), each.name.lower() in source.masked) for each in source.columns
            ]
        if source:
            return self.outputs(source)
        if function := table_function(node):
            return [OutputColumn(name, False) for name in self._function_columns(node, function)]
        if isinstance(node, exp.Select):
            return [
                OutputColumn(each.output_name.lower(), self._is_masked(each)) for each in node.expressions
            ]
        if isinstance(node, exp.SetOperation):
            masked = {n for n, each in enumerate(self.outputs(node.expression)) if each.masked}
            return [
                OutputColumn(e.name, e.masked or n in masked) for n, e in enumerate(self.outputs(node.this))
            ]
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
