"""The settings of an SQL upstream and its tools, and SQL text as each server divides it into tokens."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from reach_workers.catalog.definitions import Definition

Dialect = Literal["postgres", "mysql", "sqlite"]

DEFAULT_ROWS = 100


class Database(Definition, frozen=True, kw_only=True):
    """`SandboxSpec.config`."""

    credential_env: str
    tables: tuple[str, ...] = ()  # globs of `table` or `schema.table`
    mask: tuple[str, ...] = ()  # such a glob, a dot, and a glob of a column
    functions: tuple[str, ...] = ()  # allowed besides the safe built-in ones
    max_rows: int = 1000
    timeout_seconds: float = 3
    writes: bool = False  # statements that write have a sandbox of their own


class Task(Definition, frozen=True, kw_only=True):
    """`Operation.config`."""

    action: Literal["query", "schema", "statement"]
    statement: str = ""
    max_rows: int = DEFAULT_ROWS
    mask: tuple[str, ...] = ()


class Token(NamedTuple):
    kind: str  # comment, string, dollars, name (quoted), parameter, number, word, unclosed or sign
    text: str
    start: int

    @property
    def word(self) -> str:
        return self.text.lower() if self.kind == "word" else ""

    @property
    def value(self) -> str:
        """The identifier that it spells."""
        if self.kind != "name":
            return self.text
        return self.text[1:-1].replace(self.text[-1] * 2, self.text[-1])


def _quoted(mark: str, backslashes: bool = False) -> str:
    inside = rf"[^{mark}\\]++|\\." if backslashes else f"[^{mark}]++"
    return f"{mark}(?:{inside}|{mark}{mark})*+{mark}"


def _grammar(**kinds: str) -> re.Pattern[str]:
    rest = {
        "parameter": r"(?<![\w:]):[^\W\d]\w*",
        "number": r"(?:0[xX][0-9a-fA-F]++|(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+)(?![\w$.])",
        "word": r"[^\W\d][\w$]*",
        "unclosed": r"""['"`]|/\*""",
        "sign": r"\d[\w$.]*|\S",
    }
    return re.compile("|".join(f"(?P<{kind}>{each})" for kind, each in (kinds | rest).items()), re.DOTALL)


_GRAMMARS: dict[Dialect, re.Pattern[str]] = {
    "postgres": _grammar(
        comment=r"--[^\r\n]*|/\*(?:(?!/\*).)*?\*/",  # it would nest, so one that does is `unclosed`
        string=_quoted("'") + "|[eE]" + _quoted("'", backslashes=True),
        dollars=r"\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
        name=_quoted('"'),
    ),
    "mysql": _grammar(
        comment=r"(?:--(?!\S)|#)[^\n]*|/\*.*?\*/",
        string=_quoted("'", backslashes=True) + "|" + _quoted('"', backslashes=True),
        name=_quoted("`"),
    ),
    "sqlite": _grammar(
        comment=r"--[^\n]*|/\*.*?\*/",
        string=_quoted("'"),
        name="|".join([_quoted('"'), _quoted("`"), r"\[[^\]]*+\]"]),
    ),
}
DIALECTS = tuple(_GRAMMARS)


def tokens(sql: str, dialect: Dialect) -> Iterator[Token]:
    for match in _GRAMMARS[dialect].finditer(sql):
        yield Token(match.lastgroup or "", match[0], match.start())


def without_trivia(found: list[Token]) -> list[Token]:
    """No comments, and no semicolon at the end."""
    kept = [token for token in found if token.kind != "comment"]
    while kept and kept[-1].text == ";":
        kept.pop()
    return kept


def quote(name: str, dialect: Dialect) -> str:
    # SQLite takes an unknown name in double quotes for a string, but never one in backticks.
    mark = '"' if dialect == "postgres" else "`"
    return mark + name.replace(mark, mark * 2) + mark
