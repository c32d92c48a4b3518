"""A query as tokens and as a tree, with the way from a node back to its token."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

from sqlglot import Dialect as Grammar
from sqlglot import ParseError, exp

from reach_workers.connectors.sql.errors import Refused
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
TOO_INVOLVED = (
    f"The query is nested too deeply or has too many parts: the most is {_MOST_JOINS} joins, and {_DEEPEST} "
    "levels or conditions in a row. Write it more simply."
)


class Text:
    def __init__(self, query: str, dialect: Dialect) -> None:
        self.dialect = dialect
        self.explain, self.tokens = _checked_tokens(query, dialect)
        self._gaps = list(_gaps(self.tokens))
        self._pieces = [_portable(token) for token in self.tokens]
        self._indexes: dict[int, int] = {}  # by offset in the outline
        self.tree = parse(self._outline(), dialect)
        self.nodes = list(self.tree.bfs())
        self._by_kind: dict[type, list[Any]] = {}
        if self.nodes[-1].depth > _DEEPEST or len(self.all(exp.Join)) > _MOST_JOINS:
            raise Refused(TOO_INVOLVED)
        for name in self.all(exp.Identifier):
            if name.quoted and (token := self.token(name)).kind == "name":
                name.set("this", token.value)

    def _outline(self) -> str:
        """What the parser sees has no comments and no escapes, on which it and a server could disagree."""
        pieces, offset = [], 0
        for index, (gap, token) in enumerate(zip(self._gaps, self.tokens, strict=True)):
            self._indexes[offset + len(gap)] = index
            pieces.append(gap + outlined(token, self.dialect))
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
            raise Refused(f"The query cannot be checked at {node.name!r}. Write that part in standard SQL.")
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
        raise Refused("The query holds a null character or half of a surrogate pair.")
    found = []
    for token in tokens(query.removeprefix("\ufeff"), dialect):
        if token.kind == "unclosed":
            raise Refused(f"The {token.text} at character {token.start + 1} is not closed, or not {dialect}.")
        if token.kind == "comment" and dialect == "mysql" and re.match(r"/\*M?!", token.text):
            raise Refused(
                "An executable comment (/*! ... */) is not allowed. Write its content as plain SQL."
            )
        found.append(token)
    explain, found = _split_explain(without_trivia(found))
    if next((token.word for token in found if token.text != "("), "") not in ("select", "with"):
        raise Refused(f"{ONLY_SELECT}. Start the query with SELECT, WITH or EXPLAIN.")
    for token in found:
        if token.text == ";":
            raise Refused(f"{ONLY_SELECT}, and this query has several statements. Send one at a time.")
        if token.kind == "parameter" or (token.kind == "sign" and token.text not in _SIGNS[dialect]):
            raise Refused(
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
        raise Refused(f"{ONLY_SELECT}. EXPLAIN may stand before it, without ANALYZE.")
    return "".join(f"{token.text} " for token in found[:start]), found[start:]


def _gaps(found: list[Token]) -> Iterator[str]:
    """One space wherever there was any, and wherever a server might join two tokens into something else."""
    yield ""
    for before, token in pairwise(found):
        apart = token.start > before.start + len(before.text)
        joins = before.text == token.text == "-" or (before.text == "&" and token.kind != "sign")
        yield " " if apart or joins else ""


def _portable(token: Token) -> str:
    if token.kind != "dollars":
        return token.text
    mark = token.text.index("$", 1) + 1
    return " '" + token.text[mark:-mark].replace("'", "''") + "' "


def outlined(token: Token, dialect: Dialect) -> str:
    if token.kind == "name":
        return quote(_QUOTING.sub("_", token.value), dialect)
    if token.kind in ("string", "dollars"):
        return "'" + _QUOTING.sub("_", _portable(token).strip().lstrip("eE")[1:-1]) + "'"
    return token.text


def parse(sql: str, dialect: Dialect) -> exp.Expr:
    grammar = Grammar.get_or_raise(dialect)
    try:
        found = grammar.tokenize(sql)
        # The parser backtracks, and without a budget some short queries would keep it busy for hours.
        [tree] = grammar.parser(max_nodes=_NODES_PER_TOKEN * len(found) + 2000).parse(found, sql)
        assert tree
    except Exception as error:  # on odd input the parser raises more than its own errors
        fault = error.errors[0] if isinstance(error, ParseError) and error.errors else {}
        if fault.get("description", "").startswith("Maximum"):
            raise Refused(TOO_INVOLVED) from None
        near = f" near {(fault['start_context'] or '')[-30:] + fault['highlight']!r}" if fault else ""
        raise Refused(f"The query is not valid {dialect} SQL{near}. Check its syntax.") from None
    return tree
