"""What commands print. Text from tools and callers stays text: never markup, never a terminal escape."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import typer

from reach_workers.logs import escape_controls

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_MOST_FITTED_ROWS = 300  # fitting thousands of rows to a terminal would take seconds
_WIDEST_PADDING = 200  # one huge cell must not widen every row


class Styled(NamedTuple):
    """A part of a line, or a table cell, in a rich style such as "bold red"."""

    text: object
    style: str


def json_text(value: Any, indent: int = 0) -> str:
    """JSON, on one line unless `indent` is given."""
    return escape_controls(
        msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=indent).decode()
    )


def print_json(value: Any) -> None:
    print(json_text(value, indent=2), flush=True)


def say(*parts: object, stderr: bool = False) -> None:
    """Print the parts as one line. A `Styled` part is coloured on a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if stream.isatty() or "FORCE_COLOR" in os.environ:
        _console(stderr).print(_text(*map(_safe, parts)), soft_wrap=True)
    else:  # in one write, since threads share the stream
        print("".join(_safe(part)[0] for part in parts) + "\n", end="", file=stream, flush=True)


def warn(message: str) -> None:
    say(Styled(message, "yellow"), stderr=True)


def print_error(message: str) -> None:
    say(Styled("Error: ", "bold red"), message, stderr=True)


def log_line(source: str, message: str, style: str = "") -> None:
    """One line of a running command's log, with the time and its source."""
    # A closed terminal or pipe must not end the thread that reads a child. Rich exits on a broken pipe.
    with suppress(OSError, SystemExit):
        now = Styled(time.strftime("%H:%M:%S "), "dim")
        say(now, Styled(f"{source:<9}", "cyan"), " ", Styled(message, style))


def print_facts(facts: Iterable[tuple[str, object]], indent: int = 2) -> None:
    """Labelled values, one to a line. Empty ones are left out."""
    print_table(("", ""), [(Styled(name, "dim"), fact) for name, fact in facts if fact], indent)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    """Cells may be any value, or `Styled`; None is blank. In a pipe, each row stays on one line."""
    cells = [[_safe(cell, one_line=True) for cell in row] for row in rows]
    if sys.stdout.isatty() and len(cells) <= _MOST_FITTED_ROWS:
        _print_fitted(columns, cells, indent)
    else:
        header = [list(columns)] if any(columns) else []
        _print_plain(header + [[text for text, _ in row] for row in cells], indent)


def _print_fitted(columns: Sequence[str], rows: list[list[tuple[str, str]]], indent: int) -> None:
    from rich.padding import Padding
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(columns))
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(Padding(table, (0, 0, 0, indent), expand=False))


def _print_plain(rows: list[list[str]], indent: int) -> None:
    from rich.cells import cell_len

    widths = [min(max(map(cell_len, column)), _WIDEST_PADDING) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False))
        print(" " * indent + "  ".join(padded).rstrip())
    sys.stdout.flush()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _safe(part: object, one_line: bool = False) -> tuple[str, str]:
    """Its text and its style."""
    value, style = part if isinstance(part, Styled) else (part, "")
    text = "" if value is None else escape_controls(str(value))
    return re.sub(r"[\n\t]+", " ", text) if one_line else text, style


def _text(*parts: tuple[str, str]) -> "Text":
    from rich.text import Text

    return Text.assemble(*parts)


def _console(stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr)
