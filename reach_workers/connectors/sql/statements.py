"""Fixed statements: the operator's own SQL, with a call's arguments as its parameters."""

import base64
import re
import time
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from sqlglot import exp

from reach_workers.catalog import schemas
from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.database import (
    DataError,
    Driver,
    DriverConnection,
    QueryRefused,
    Rows,
    Transaction,
)
from reach_workers.connectors.sql.query import parse, simplified, table_function
from reach_workers.connectors.sql.schema import SCHEMA_SECONDS, masked_columns
from reach_workers.connectors.sql.spec import Task, Token, tokens, without_trivia
from reach_workers.errors import ConfigError
from reach_workers.results.masking import MASK

_QUOTED = re.compile(r"""['"].*['"]""", re.DOTALL)


class FixedStatement:
    def __init__(self, task: Task, driver: Driver, input_schema: dict[str, Any]) -> None:
        found = without_trivia(list(tokens(task.statement, driver.dialect)))
        self._most = task.max_rows
        self._template = StatementTemplate(task.statement, input_schema, driver)
        self._is_procedure = found[0].word == "call"
        self._masks = _ResultMasks((*driver.database.mask, *task.mask), found, driver)
        self._mask_check = _MaskCheck(driver.database.mask, () if self._is_procedure else task.mask, found)

    def run(self, transaction: Transaction, arguments: dict[str, Any]) -> Rows:
        rows = Rows(self._most)
        text, values = self._template.render(arguments)
        connection = transaction.connection
        self._mask_check.check(connection)
        transaction.raise_if_cancelled()
        if self._is_procedure:
            transaction.reusable = False  # it may commit, or change the session
        try:
            with connection.translated_errors():
                if transaction.driver.database.writes:
                    connection.write(text, values, rows)
                else:
                    transaction.reusable = connection.read(text, values, rows)
        except DataError as error:
            if not self._masks.columns:
                raise
            raise DataError(_QUOTED.sub(MASK, str(error)), transient=error.outcome.transient) from None
        self._masks.hide(rows)
        return rows


def _names_in(found: list[Token]) -> set[str]:
    return {token.value.lower() for token in found if token.kind in ("word", "name")}


class _MaskCheck:
    """Makes sure that each mask names a real column. A tool's own may also name one that it computes."""

    def __init__(self, shared: tuple[str, ...], own: tuple[str, ...], found: list[Token]) -> None:
        self._names, self._shared, self._due = _names_in(found), shared, 0.0
        self._own = [
            mask
            for mask in own
            if not any(matches((mask.lower().rpartition(".")[2],), name) for name in self._names)
        ]

    def check(self, connection: DriverConnection) -> None:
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


class _ResultMasks:
    """Hides the result columns that are named like a masked column, or are computed from one that is."""

    def __init__(self, masks: tuple[str, ...], found: list[Token], driver: Driver) -> None:
        names = _names_in(found)
        pairs = [mask.lower().split(".")[-2:] for mask in masks]
        pairs = [pair for pair in pairs if any(matches((pair[0],), name) for name in names)]
        self.columns = tuple(column for _, column in pairs)
        self._tables = tuple(table for table, _ in pairs)
        self._has_row_values = driver.dialect == "postgres"  # as in `to_json(e)`
        self._whole_rows: set[str] = set()  # the tables and subqueries whose rows hold a masked column
        self._positions: set[int] = set()
        self._all = False
        try:
            if pairs:
                self._follow(_tree(found, driver))
        except QueryRefused as error:
            if any(matches(self.columns, name) for name in names):
                raise ConfigError(f"It names a masked column, which cannot be traced. {error}") from None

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

    def hide(self, rows: Rows) -> None:
        for n, name in enumerate(rows.columns):
            if self._all or n in self._positions or matches(self.columns, name.lower()):
                for row in rows.rows:
                    row[n] = MASK


def _tree(found: list[Token], driver: Driver) -> exp.Expr:
    pieces, end = [], 0
    for token in found:
        piece = "(NULL)" if token.kind == "parameter" else simplified(token, driver.dialect)
        pieces.append(" " * (token.start > end) + piece)
        end = token.start + len(token.text)
    return parse("".join(pieces), driver.dialect)


# These take values of any type, so PostgreSQL cannot infer a parameter's type from them.
_GENERIC_FUNCTION = re.compile(
    "concat(_ws)?|format|num_(non)?nulls|pg_typeof|to_jsonb?|jsonb?_build_(object|array)"
    "|unnest|cardinality|array_(length|to_string|to_json)"
)
# After one of these words a parenthesis opens a row, and after any other the arguments of a function.
_BEFORE_A_ROW = frozenset(["", "where", "and", "or", "not", "on", "having", "when", "select"])
_CLAUSES = frozenset(["set", "update", "where", "on", "having", "select", "returning"])
_SAMPLES: dict[str, Any] = {"integer": 0, "number": 0, "boolean": False, "object": {}}


class _Parameter(NamedTuple):
    name: str
    position: int  # among the statement's tokens
    in_list: bool  # it is a whole item of `IN (...)`
    compared: bool  # it stands beside `=` or `<>` as one value, and has no cast
    needs_type: bool  # nothing around it says which type it has
    sample: Any  # a value of the type that its schema gives


class StatementTemplate:
    """Arguments only ever become driver values. They decide how many placeholders there are, no more."""

    def __init__(self, sql: str, input_schema: schemas.Schema, driver: Driver) -> None:
        self._driver = driver
        self._tokens = without_trivia(list(tokens(sql, driver.dialect)))
        ends = [0, *(token.start + len(token.text) for token in self._tokens)]
        # The spaces and comments before each token, and then those after the last.
        self._gaps = [sql[end : token.start] for end, token in zip(ends, self._tokens, strict=False)]
        self._tail = sql[ends[-1] :]
        properties = schemas.properties(input_schema)
        self._parameters = [
            self._describe(position, _sample(properties.get(token.text[1:]), input_schema))
            for position, token in enumerate(self._tokens)
            if token.kind == "parameter"
        ]

    def render(self, arguments: dict[str, Any]) -> tuple[str, list[Any]]:
        pieces = [token.text for token in self._tokens]
        values: list[Any] = []
        for parameter in self._parameters:
            value, position = arguments.get(parameter.name), parameter.position
            if parameter.in_list:
                self._expand(pieces, position, value if isinstance(value, list) else [value], values)
                continue
            if parameter.compared and isinstance(value, list):
                # As one value it would equal no row, so `<>` would match them all.
                raise QueryRefused(
                    f"{parameter.name!r} is a list, but the statement compares it as one value. "
                    f"The statement needs IN (:{parameter.name}), or a cast if it compares whole lists."
                )
            pieces[position] = self._placeholder(value, values)
            # Numbers and booleans bring their own type, and a NULL in their place must have it too.
            if parameter.needs_type or (value is None and isinstance(parameter.sample, int)):
                like = parameter.sample if value in (None, []) else value
                pieces[position] = self._driver.cast(pieces[position], like)
        return "".join(map(str.__add__, self._gaps, pieces)) + self._tail, values

    def _placeholder(self, value: Any, values: list[Any]) -> str:
        values.append(_driver_value(value))
        return self._driver.placeholder(len(values))

    def _expand(self, pieces: list[str], position: int, items: list[Any], values: list[Any]) -> None:
        """Gives each item a placeholder. An item that is itself a list is a row: `(a, b) IN (:pairs)`."""
        listed = ", ".join(
            f"({', '.join(self._placeholder(each, values) for each in item)})"
            if isinstance(item, list)
            else self._placeholder(item, values)
            for item in items
        )
        first, last = self._extent(position)
        pieces[first : last + 1] = [listed] + [""] * (last - first)
        if self._word(first - 1) == "in":
            pieces[first] = f"({listed})"
            if not items:
                self._make_empty(pieces, first - 1, last)
        elif not items:
            before = next(at for at in range(first, -1, -1) if pieces[at])
            after = next(at for at in range(last, len(pieces)) if pieces[at])
            if pieces[before] == "," or pieces[after] == ",":
                pieces[before if pieces[before] == "," else after] = ""
            else:
                self._make_empty(pieces, before - 1, after)

    def _make_empty(self, pieces: list[str], start: int, end: int) -> None:
        """Replaces the tokens from IN to the end of its list, since only SQLite accepts `IN ()`."""
        negated = self._word(start - 1) == "not"
        start -= negated
        test = self._driver.in_nothing(negated, self._row_width(start - 1))
        pieces[start : end + 1] = [f" {test} "] + [""] * (end - start)

    def _describe(self, position: int, sample: Any) -> _Parameter:
        first, last = self._extent(position)
        is_item = self._text(first - 1) in ("(", ",") and self._text(last + 1) in (")", ",")
        opener = self._opener(first)
        called = self._word(opener - 1) if is_item else ""
        is_subquery = self._word(opener + 1) in ("select", "with", "values")
        in_list = self._word(first - 1) == "in" or (called == "in" and not is_subquery)
        following = " ".join(self._word(last + step) for step in (1, 2, 3))
        tests_null = following.startswith(("is null", "is not null", "isnull", "notnull"))
        needs_type = tests_null or bool(_GENERIC_FUNCTION.fullmatch(called))
        compared = self._is_compared(first, last)
        return _Parameter(self._text(position)[1:], position, in_list, compared, needs_type, sample)

    def _is_compared(self, first: int, last: int) -> bool:
        before, after = (self._text(at) + self._text(at + 1) for at in (first - 2, last + 1))
        if after == "::" or not (before.endswith(("=", "<>")) or after.startswith(("=", "<>", "!="))):
            return False
        opener = self._opener(first)
        earlier = (self._word(at) for at in range(first, opener, -1) if self._opener(at) == opener)
        return next((word for word in earlier if word in _CLAUSES), "") not in ("set", "update")

    def _extent(self, position: int) -> tuple[int, int]:
        """The first and last token of a parameter with any parentheses that only wrap it."""
        first = last = position
        while (self._text(first - 1), self._text(last + 1)) == ("(", ")") and (
            self._word(first - 2) in _BEFORE_A_ROW | {"in"}
        ):
            first, last = first - 1, last + 1
        return first, last

    def _opener(self, position: int) -> int:
        """The parenthesis that is open at this token, or -1."""
        depth = 0
        for at in range(position - 1, -1, -1):
            depth += (self._text(at) == ")") - (self._text(at) == "(")
            if depth < 0:
                return at
        return -1

    def _row_width(self, last: int) -> int:
        """How many values there are in the operand that ends at this token."""
        if self._text(last) != ")" or self._word((opener := self._opener(last)) - 1) not in _BEFORE_A_ROW:
            return 1
        return 1 + sum(self._text(at) == "," and self._opener(at) == opener for at in range(opener, last))

    def _token(self, position: int) -> Token:
        return self._tokens[position] if 0 <= position < len(self._tokens) else Token("", "", 0)

    def _text(self, position: int) -> str:
        return self._token(position).text

    def _word(self, position: int) -> str:
        return self._token(position).word


def _sample(schema: Any, root: schemas.Schema, depth: int = 2) -> Any:
    """A value of the first type that the schema allows besides null; text if it names none."""
    if not isinstance(schema, dict):
        return ""
    for layer in schemas.layers(schemas.target(root, schema) or schema):
        kinds = layer.get("type", [])
        for kind in [kinds] if isinstance(kinds, str) else kinds:
            if kind == "array" and depth:
                return [_sample(layer.get("items"), root, depth - 1)]
            if kind != "null":
                return _SAMPLES.get(kind, "")
    return ""


def _driver_value(value: Any) -> Any:
    if isinstance(value, float):
        return Decimal(repr(value))  # as a double, 19.99 would make the sums of a money column approximate
    if isinstance(value, dict) and value.keys() == {"base64"} and isinstance(value["base64"], str):
        with suppress(ValueError):
            return base64.b64decode(value["base64"], validate=True)  # bytes, as a result gives them
    return value
