"""Fixed statements: the operator's own SQL, with a call's arguments as its parameters."""

import base64
import re
import time
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from reach_workers.catalog import schemas
from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.database import (
    DataError,
    Driver,
    DriverConnection,
    QueryRefused,
    Rows,
    StatementFailed,
    Transaction,
)
from reach_workers.connectors.sql.masks import ResultMasks, copied_columns, names_in
from reach_workers.connectors.sql.schema import SCHEMA_SECONDS, masked_columns
from reach_workers.connectors.sql.spec import Dialect, Task, Token, tokens, without_trivia
from reach_workers.errors import ConfigError
from reach_workers.results.masking import MASK

_QUOTED = re.compile(r"""['"].*['"]""", re.DOTALL)


class FixedStatement:
    def __init__(self, task: Task, driver: Driver, input_schema: dict[str, Any]) -> None:
        found = without_trivia(list(tokens(task.statement, driver.dialect)))
        self._most = task.max_rows
        self._template = StatementTemplate(task.statement, input_schema, driver)
        self._is_procedure = found[0].word == "call"
        self._tokens, self._stated = found, (*driver.database.mask, *task.mask)
        self._masks = ResultMasks(self._stated, found, driver.dialect)
        if self._masks.refusal:
            raise ConfigError(self._masks.refusal)
        self._due = 0.0
        self._mask_check = _MaskCheck(driver.database.mask, () if self._is_procedure else task.mask, found)

    def run(self, transaction: Transaction, arguments: dict[str, Any]) -> Rows:
        rows = Rows(self._most)
        text, values = self._template.render(arguments)
        connection = transaction.connection
        if self._stated and time.monotonic() >= self._due:
            self._read_masks(connection, transaction.driver.dialect)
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

    def _read_masks(self, connection: DriverConnection, dialect: Dialect) -> None:
        self._mask_check.check(connection)
        copies = copied_columns(connection, self._stated, dialect)
        masks = ResultMasks((*self._stated, *copies), self._tokens, dialect)
        if masks.refusal:
            raise StatementFailed(f"The statement cannot run. {masks.refusal}")
        self._masks, self._due = masks, time.monotonic() + SCHEMA_SECONDS


class _MaskCheck:
    """Makes sure that each mask names a real column. A tool's own may also name one that it computes."""

    def __init__(self, shared: tuple[str, ...], own: tuple[str, ...], found: list[Token]) -> None:
        self._names, self._shared = names_in(found), shared
        self._own = [
            mask
            for mask in own
            if not any(matches((mask.lower().rpartition(".")[2],), name) for name in self._names)
        ]

    def check(self, connection: DriverConnection) -> None:
        if not (self._shared or self._own):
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
