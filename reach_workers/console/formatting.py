"""Text for people to read. What a model wrote must look like what it is, invisible characters included."""

import html
import json
import re
from itertools import groupby
from typing import Any

import msgspec
from markupsafe import Markup

# Letters and marks that draw nothing, though Python counts them as printable.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)

_MOST_INDENTED = 20_000  # bytes: indenting deep values multiplies their size
_LINE_CHARS = 160
_MARK = '<span class="unseen">{}</span>'


def shows(text: str) -> bool:
    return text.isprintable() and not _BLANK.search(text)


def spelled_out(text: str) -> str:
    """For a terminal: characters that are invisible, or that reorder text, become JSON escapes."""
    return "".join(each if shows(each) else json.dumps(each)[1:-1] for each in text)


def visible(value: Any) -> Markup:
    """Text as it is and other values as JSON, with whatever is invisible or reorders text spelled out."""
    text = value if isinstance(value, str) else _json(value)
    line_break = _MARK.format("↵") + "\n" if isinstance(value, str) else "\n"
    return Markup(line_break.join(map(_visible_line, text.split("\n"))))


def one_line(value: Any) -> Markup:
    """The start of what `visible` shows."""
    text = (
        value
        if isinstance(value, str)
        else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    )
    text = text.replace("\n", " ")
    return visible(text if len(text) <= _LINE_CHARS else f"{text[:_LINE_CHARS]}…")


def moment(iso_time: str) -> str:
    return f"{iso_time[:16].replace('T', ' ')} UTC"


def prose(text: str) -> Markup:
    """For our own sentences, where backticks mark code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text)))


def _json(value: Any) -> str:
    encoded = msgspec.json.encode(value)
    return msgspec.json.format(encoded, indent=2 if len(encoded) <= _MOST_INDENTED else 0).decode()


def _visible_line(line: str) -> str:
    if shows(line):
        return html.escape(line)
    runs = ((seen, "".join(run)) for seen, run in groupby(line, shows))
    return "".join(html.escape(run) if seen else _MARK.format(_code_points(run)) for seen, run in runs)


def _code_points(run: str) -> str:
    counted = ((ord(character), len(list(same))) for character, same in groupby(run))
    return " ".join(f"U+{code:04X}" + (f"×{count}" if count > 1 else "") for code, count in counted)
