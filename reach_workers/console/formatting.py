"""Text for people to read. What a model wrote must look like what it is, invisible characters included."""

import html
import json
import re
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markupsafe import Markup

from reach_workers.store.tables import iso_time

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


def moment(time: str | int) -> str:
    """From ISO 8601, or from milliseconds since 1970."""
    text = time if isinstance(time, str) else iso_time(time) or ""
    return f"{text[:16].replace('T', ' ')} UTC"


def markdown(text: str) -> Markup:
    """A model's answer. It can hold no HTML and load nothing, and each link shows where it leads."""
    return Markup(_markdown().render(text))


@cache
def _markdown() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"breaks": True}).disable("image")
    parser.core.ruler.push("restrict", _restrict)
    return parser


def _restrict(state: StateCore) -> None:
    for block in state.tokens:
        block.attrs.pop("style", None)  # a column's alignment, which the content security policy forbids
        if block.type.startswith("heading"):
            block.tag = "h2"  # under the page's own title
        host = None
        for token in block.children or ():
            if token.type == "link_open":
                host = _host(str(token.attrs["href"]))
                token.attrs = (
                    {"href": token.attrs["href"], "rel": "noreferrer", "data-host": host} if host else {}
                )
            if token.type in ("link_open", "link_close") and not host:
                token.tag = "span"


def _host(address: str) -> str | None:
    """None unless the address is one on the web."""
    with suppress(ValueError):
        parts = urlsplit(address)
        return parts.hostname if parts.scheme in ("http", "https") else None
    return None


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
