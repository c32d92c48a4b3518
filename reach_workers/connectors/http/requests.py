"""Arguments as parts of a request. Whatever they hold stays text."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import msgspec
from yarl import URL

from reach_workers.calls import failure
from reach_workers.connectors.http.auth import with_query
from reach_workers.sandbox.connector import Failed

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_ORIGIN = re.compile(r"[^/]*//[^/?]*")
_PLAIN = re.compile(r"[A-Za-z0-9_-]+")
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?(?:$|[/\\;])")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_URL_SYNTAX = "%/:?&=@!$'()*+,;[]"


class UrlTemplate:
    """A URL as an author types it, with {placeholders}."""

    def __init__(self, url: str) -> None:
        path, mark, query = _ORIGIN.sub(_ascii_origin, url.partition("#")[0], count=1).partition("?")
        in_path, in_query = _pieces(path), _pieces(mark + query)
        self._parts = [*in_path, "", *in_query]
        self._places = [
            (index, name, index < len(in_path))
            for index, name in enumerate(self._parts)
            if index % 2 and name
        ]
        self.names = {name for _, name, _ in self._places}

    def fill(self, values: dict[str, Any], query: str) -> str:
        parts = self._parts.copy()
        for index, name, in_path in self._places:
            value = values.get(name)
            parts[index] = segment(name, value) if in_path else quote(as_text(value), safe="")
        return with_query("".join(parts), query)

    def with_encoded(self, values: dict[str, str]) -> str:
        parts = self._parts.copy()
        for index, name, _ in self._places:
            parts[index] = values[name]
        return "".join(parts)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def segment(name: str, value: Any) -> str:
    text = _joined(value)
    if _PLAIN.fullmatch(text):
        return text
    if not text:
        raise refusal(f"{name} is part of the address, so it cannot be empty.")
    # Also between slashes, though those get encoded: some proxies decode a path before they tidy it.
    if _DOT_SEGMENT.search(text):
        raise refusal(f'{name} is part of the address, so it cannot be "." or "..", or have those as a part.')
    return quote(text, safe="")


def header_value(name: str, value: Any) -> str:
    text = _joined(value)
    if _CONTROL.search(text):
        raise refusal(f"{name} is sent as a header, so it cannot hold a line break or control character.")
    return text


def form(values: Iterable[tuple[str, Any]]) -> str:
    """For a query or a form body. A list repeats its name, an object goes as JSON, and null is left out."""
    return "&".join(
        f"{quote(name, safe='')}={quote(as_text(each), safe='')}"
        for name, value in values
        for each in (value if isinstance(value, list) else [value])
        if each is not None
    )


def escaped(url: str) -> str:
    """Spaces, other scripts and the like. What is encoded already stays as it is."""
    return quote(url, safe=_URL_SYNTAX, errors="surrogateescape")


def refusal(message: str) -> Failed:
    return Failed(failure("ValidationError", message, "no"))


def _joined(value: Any) -> str:
    return ",".join(map(as_text, value)) if isinstance(value, list) else as_text(value)


def _pieces(text: str) -> list[str]:
    """Fixed text at the even places, names at the odd ones."""
    pieces = _PLACEHOLDER.split(text)
    pieces[::2] = map(escaped, pieces[::2])
    return pieces


def _ascii_origin(origin: re.Match[str]) -> str:
    return origin[0] if "{" in origin[0] else str(URL(origin[0])).removesuffix("/")
