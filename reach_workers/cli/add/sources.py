"""Reads what `reach add` is given: a file, a URL or pasted text, as people really save or copy it."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from reach_workers.catalog.json_text import InvalidJson, read_json
from reach_workers.cli.output import say
from reach_workers.errors import ReachError

_MAX_BYTES = 64 << 20
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//.*|/\*[\s\S]*?(?:\*/|\Z)|[\xa0\u3000]")  # and a web page's spaces
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+(?:[}}\]]|\Z))")
_FENCE = re.compile(r"^[ \t]*```.*$", re.MULTILINE)
_API_IN_YAML = re.compile(r"""^["']?(openapi|swagger)["']?[ \t]*:""", re.MULTILINE)
_API_IN_JSON = re.compile(r'"(openapi|swagger)"\s*:\s*"?\d')


@dataclass(frozen=True)
class Source:
    text: str
    label: str  # for messages; a URL's has no password and no query
    path: Path | None = None
    url: str | None = None

    @property
    def is_json(self) -> bool:
        return self.text.lstrip().startswith("{")

    @property
    def is_api(self) -> bool:
        return bool((_API_IN_JSON if self.is_json else _API_IN_YAML).search(self.text))

    def settings(self) -> Any:
        """Its JSON as editors allow it, or a piece of it from a README. Lines keep their numbers."""
        text = _FENCE.sub("", self.text)
        for leniency in (_COMMENT, _LAST_COMMA):
            text = leniency.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)
        try:
            # A number in `args` or `env` is passed on as it was typed.
            return read_json(f"{{{text}}}" if text.lstrip().startswith('"') else text, decimals=str)
        except InvalidJson as error:
            raise ReachError(
                f"{self.label} is neither an OpenAPI document nor the JSON of an MCP client: {error}."
            ) from None


def read_source(where: str) -> Source:
    if re.match("(?i)https?://", where):
        return _download(where)
    if where.lstrip().startswith(("{", '"')):
        return Source(where, "The argument")
    if where == "-":
        if sys.stdin.isatty():
            say("Paste the JSON, and then press Enter and Ctrl-D.", stderr=True)
        return Source(_text(sys.stdin.buffer.read(_MAX_BYTES + 1), "The input"), "The input")
    with (path := Path(where).expanduser().absolute()).open("rb") as file:
        return Source(_text(file.read(_MAX_BYTES + 1), where), where, path=path)


def _download(url: str) -> Source:
    import httpx

    label, content = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url), bytearray()
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            if not response.is_success:
                raise ReachError(f"{label} answered with HTTP {response.status_code}. {_hint(url)}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > _MAX_BYTES:
                    break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ReachError(f"{label} cannot be fetched: {error or type(error).__name__}") from None
    return Source(_text(bytes(content), label), label, url=str(response.url))


def _hint(url: str) -> str:
    if urlsplit(url).path.rstrip("/").endswith(("/mcp", "/sse")):
        return """For an MCP server, give its URL as JSON: reach add '{"url": "..."}' --name NAME"""
    return "If it needs a login, save the document and give its file."


def _text(content: bytes, label: str) -> str:
    if len(content) > _MAX_BYTES:
        raise ReachError(f"{label} is larger than {_MAX_BYTES >> 20} MiB.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise ReachError(f"{label} is not UTF-8 text. Save it as UTF-8.") from None
