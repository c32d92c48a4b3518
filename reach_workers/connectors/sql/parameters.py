"""Turns a fixed statement's `:name` parameters and a call's arguments into SQL text and driver values."""

import base64
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from reach_workers.catalog import schemas
from reach_workers.connectors.sql.servers import Server
from reach_workers.connectors.sql.spec import Token, tokens, without_trivia

# These take values of any type, so PostgreSQL cannot infer a parameter's type from them.
_GENERIC_FUNCTION = re.compile(
    "concat(_ws)?|format|num_(non)?nulls|pg_typeof|to_jsonb?|jsonb?_build_(object|array)"
    "|unnest|cardinality|array_(length|to_string|to_json)"
)
# After one of these words a parenthesis opens a row, and after any other the arguments of a function.
_BEFORE_A_ROW = frozenset(["", "where", "and", "or", "not", "on", "having", "when", "select"])
_SAMPLES: dict[str, Any] = {"integer": 0, "number": 0, "boolean": False, "object": {}}


class _Parameter(NamedTuple):
    name: str
    position: int  # among the statement's tokens
    in_list: bool  # it is a whole item of `IN (...)`
    needs_type: bool  # nothing around it says which type it has
    sample: Any  # a value of the type that its schema gives


class StatementTemplate:
    """Arguments only ever become driver values. They decide how many placeholders there are, no more."""

    def __init__(self, sql: str, input_schema: schemas.Schema, server: Server) -> None:
        self._server = server
        self._tokens = without_trivia(list(tokens(sql, server.dialect)))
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
            pieces[position] = self._placeholder(value, values)
            # Numbers and booleans bring their own type, and a NULL in their place must have it too.
            if parameter.needs_type or (value is None and isinstance(parameter.sample, int)):
                like = parameter.sample if value in (None, []) else value
                pieces[position] = self._server.cast(pieces[position], like)
        return "".join(map(str.__add__, self._gaps, pieces)) + self._tail, values

    def _placeholder(self, value: Any, values: list[Any]) -> str:
        values.append(_driver_value(value))
        return self._server.placeholder(len(values))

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
        test = self._server.in_nothing(negated, self._row_width(start - 1))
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
        return _Parameter(self._text(position)[1:], position, in_list, needs_type, sample)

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
