"""What a query may be made of."""

from collections.abc import Collection
from difflib import get_close_matches

from sqlglot import exp

from reach_workers.connectors.sql.errors import Refused
from reach_workers.connectors.sql.guard.functions import KEYWORDS, SAFE
from reach_workers.connectors.sql.guard.names import table_function
from reach_workers.connectors.sql.guard.text import ONLY_SELECT, Text
from reach_workers.connectors.sql.spec import Dialect

_WRITES = (exp.DML, exp.DDL, exp.Command, exp.Into, exp.Lock, exp.NextValueFor)
# Reserved words that the parser can mistake for a column, where a server would not.
_REFUSED_WORDS = {"into", "table", "current_user", "session_user", "current_role", "current_catalog"}
_TABLE_PARTS = {"this", "db", "alias", "joins", "ordinality"}
_TABLE_FUNCTIONS = {
    "postgres": "a function such as unnest()",
    "mysql": "JSON_TABLE()",
    "sqlite": "json_each() or json_tree()",
}


def check_structure(text: Text) -> None:
    for node in text.nodes:
        if isinstance(node, _WRITES):
            raise Refused(
                f"{ONLY_SELECT}: no writes, no INTO, no sequences, and no FOR UPDATE or other lock."
            )
        if isinstance(node, exp.From | exp.Join | exp.Lateral | exp.Table):
            _check_source(node, text.dialect)
        elif isinstance(node, exp.In) and (node.args.get("field") or node.args.get("unnest")):
            raise Refused("After IN, write a list or a SELECT in parentheses.")
        elif isinstance(node, exp.Dot):  # PostgreSQL reads `(x).f` as the call `f(x)`
            raise Refused("A dot may stand only between a table and its column, or a schema and its table.")
        elif isinstance(node, exp.ObjectIdentifier) or _is_own_type(node):
            raise Refused("Cast only to built-in types, such as text, numeric or date.")
    _check_words(text)


def _is_own_type(node: exp.Expr) -> bool:
    return isinstance(node, exp.DataType) and node.this == exp.DataType.Type.USERDEFINED


def _check_source(node: exp.Expr, dialect: Dialect) -> None:
    if function := table_function(node):
        allowed = _may_stand_in_from(function, dialect) and not node.args.get("db")
    elif isinstance(node, exp.Table):
        allowed = isinstance(node.this, exp.Identifier)
    else:
        allowed = isinstance(node.this, exp.Table | exp.Subquery | exp.Lateral | exp.Values | exp.Unnest)
    parts = {key for key, value in node.args.items() if value} if isinstance(node, exp.Table) else set()
    if not allowed or not parts <= _TABLE_PARTS:
        raise Refused(
            "FROM and JOIN take a table, as `name` or `schema.name`, a subquery, "
            f"or {_TABLE_FUNCTIONS[dialect]}. Hints and samples are not allowed."
        )


def _may_stand_in_from(function: exp.Expr, dialect: Dialect) -> bool:
    if dialect == "sqlite":  # where `name(...)` reads the table of that name, even one called `log` or `date`
        return isinstance(function, exp.Anonymous) and function.name.lower() in ("json_each", "json_tree")
    return dialect == "postgres" or isinstance(function, exp.JSONTable)  # `check_functions` checks its name


def _check_words(text: Text) -> None:
    words = [
        t.word for n, t in enumerate(text.tokens) if t.word and (not n or text.tokens[n - 1].text != ".")
    ]
    for word in _REFUSED_WORDS.intersection(words):
        raise Refused(f"{word.upper()} is not allowed. If it is the name of a column, put it in quotes.")
    # Whatever the server takes for a subquery has to be one in the tree too, or its tables go unchecked.
    if not isinstance(text.tree, exp.Query) or words.count("select") != len(text.all(exp.Select)):
        raise Refused("The query cannot be checked as it is written. Write it in plainer SQL.")


def check_functions(text: Text, also: Collection[str]) -> None:
    """By the names as written, since the parser gives several functions one node."""
    safe = SAFE[text.dialect]
    aliases = {text.index(each.this) for each in text.all(exp.TableAlias) if each.this and each.columns}
    for index, token in enumerate(text.tokens[:-1]):
        if token.kind not in ("word", "name") or text.tokens[index + 1].text != "(" or index in aliases:
            continue
        if token.kind == "name" or (index and text.tokens[index - 1].text == "."):
            raise Refused(f"Call {token.value}() by its plain name, with no quotes and no schema.")
        if token.word not in safe and token.word not in KEYWORDS and token.word not in also:
            near = get_close_matches(token.word, safe, n=3, cutoff=0.7)
            hint = f" Similar ones that are: {', '.join(near)}." if near else ""
            raise Refused(f"{token.text}() is not among the {text.dialect} functions that are allowed.{hint}")
