"""From a call's arguments to an HTTP request. Whatever a value holds, it stays in its own part.

A value that a request cannot express is refused, since sending something else would be a wrong result.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote

import msgspec
from yarl import URL

from reach_workers.calls import failure
from reach_workers.connectors.http.spec import HttpEndpoint, Server
from reach_workers.sandbox.runtime import Failed

if TYPE_CHECKING:
    from reach_workers.connectors.http.files import StreamedBody

_WITHOUT_BODY = ("GET", "HEAD", "DELETE", "OPTIONS")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_ORIGIN = re.compile(r"[^/]*//[^/?]*")
_PLAIN = re.compile(r"[A-Za-z0-9_-]+")
_DOT_SEGMENT = re.compile(r"(?:^|[/\\])\.\.?(?:$|[/\\;])")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_URL_SYNTAX = "%/:?&=@!$'()*+,;[]"


class HttpRequest(msgspec.Struct):
    url: str  # percent-encoded already, without a fragment
    headers: dict[str, str]
    body: "bytes | StreamedBody | None" = None


class RequestBuilder:
    """Builds the requests of one tool that is declared in YAML."""

    def __init__(self, endpoint: HttpEndpoint, server: Server, input_schema: dict[str, Any]) -> None:
        self._headers = endpoint.headers
        # Outer fields first, so that `customer` cannot overwrite a bound `customer.id`.
        self._placed = dict(sorted(endpoint.request.items(), key=lambda item: item[1].name.count(".")))
        self._url = UrlTemplate(endpoint.url)
        self._in_url = {name.removeprefix("+") for name in self._url.names}
        self._has_body = endpoint.method.upper() not in _WITHOUT_BODY
        given = {name.lower(): value for name, value in (server.headers | endpoint.headers).items()}
        self._content_type = given.get("content-type", "application/json")
        self._is_form = self._content_type.lower().startswith("application/x-www-form-urlencoded")
        declared = input_schema.get("properties", {})
        usual = "body" if self._has_body else "query"
        taken = {to.name for to in self._placed.values() if to.place == usual}
        taken.update(() if self._has_body else self._url.query_names)
        # A schema that allows other arguments must not let one pose as a bound or fixed parameter.
        self._taken = taken - declared.keys()
        self._empty_by_default = {
            self._placed[name].name if name in self._placed else name
            for name, schema in declared.items()
            if isinstance(schema, dict) and schema.get("default") == []
        }

    def build(self, arguments: dict[str, Any]) -> HttpRequest:
        placed, in_url = self._placed, self._in_url
        path = {name: arguments.get(name) for name in in_url}
        rest = {name: value for name, value in arguments.items() if name not in placed and name not in in_url}
        if self._taken and (posing := self._taken & rest.keys()):
            raise invalid(f"{min(posing)} is set in another way, so leave it out.")
        query, body = ([], rest) if self._has_body else (list(rest.items()), {})
        headers = self._headers.copy()
        for name in filter(arguments.__contains__, placed):
            to, value = placed[name], arguments[name]
            if to.place == "path":
                path[to.name] = value
            elif to.place == "query":
                query.append((to.name, value))
            elif to.place == "body":
                _nest(body, to.name, value)
            elif value is not None:
                headers[to.name] = header_value(name, value)
        request = HttpRequest(with_query(self._url.fill(path), self._form(query) if query else ""), headers)
        if body or self._has_body:
            headers.setdefault("Content-Type", self._content_type)
            if self._is_form:
                refuse_nulls(body)
            request.body = self._form(body.items()).encode() if self._is_form else msgspec.json.encode(body)
        return request

    def _form(self, values: Iterable[tuple[str, Any]]) -> str:
        """For a query or a form. A list repeats its name, an object goes as JSON, and null is left out."""
        return "&".join(
            f"{quote(name, safe='')}={quote(as_text(each), safe='')}"
            for name, value in values
            if value is not None and not (value == [] and name in self._empty_by_default)
            for each in items_of(name, value)
        )


class UrlTemplate:
    """A URL as an author types it, with {placeholders}."""

    def __init__(self, url: str) -> None:
        path, mark, query = _ORIGIN.sub(_ascii_origin, url.partition("#")[0], count=1).partition("?")
        in_path, in_query = _pieces(path), _pieces(mark + query)
        self._parts = [*in_path, "", *in_query]  # fixed text at the even places, names at the odd ones
        self._places = [
            (index, name, index < len(in_path))
            for index, name in enumerate(self._parts)
            if index % 2 and name
        ]
        self.names = {name for _, name, _ in self._places}
        self.query_names = [name for name, _ in parse_qsl(query, keep_blank_values=True)]

    def fill(self, values: dict[str, Any]) -> str:
        parts = self._parts.copy()
        for index, written, in_path in self._places:
            value = values.get(name := written.removeprefix("+"))
            if in_path:
                parts[index] = path_value(name, value, slashes=name != written)
            else:
                parts[index] = quote(as_text(value), safe="")
        return "".join(parts)

    def fill_encoded(self, values: dict[str, str]) -> str:
        parts = self._parts.copy()
        for index, name, _ in self._places:
            parts[index] = values[name]
        return "".join(parts)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def items_of(name: str, value: Any) -> list[Any]:
    """The items of a list, or else the one value, for a part of a request that is not JSON."""
    if not isinstance(value, list):
        return [value]
    # Either would be written as nothing, and a filter that is left out matches everything.
    if not value or None in value:
        problem = "holds null" if value else "is an empty list"
        raise invalid(f"{name} {problem}, which this request cannot express. Give values, or leave it out.")
    return value


def refuse_nulls(form: dict[str, Any]) -> None:
    """Left out, a null that was to clear a field would leave it as it is."""
    for name, value in form.items():
        if value is None:
            raise invalid(f"{name} is null, which a form cannot express. Give a value, or leave it out.")


def join_items(name: str, items: list[str], delimiter: str) -> str:
    if any(delimiter in item for item in items):
        raise invalid(
            f"An item of {name} holds the character that separates its items, so it would be split."
        )
    return delimiter.join(items)


def path_value(name: str, value: Any, *, slashes: bool = False) -> str:
    """Percent-encoded as one segment or, with `slashes`, as several."""
    text = "" if value == [] else _with_commas(name, value)
    if _PLAIN.fullmatch(text):
        return text
    if not text:
        raise invalid(f"{name} is part of the address, so it cannot be empty.")
    # Also between slashes that get encoded: some proxies decode a path before they tidy it.
    if _DOT_SEGMENT.search(text):
        raise invalid(f'{name} is part of the address, so it cannot be "." or "..", or have those as a part.')
    if slashes and "//" in f"/{text}":
        raise invalid(f"{name} is part of the address, so it cannot start with a slash or have two in a row.")
    return quote(text, safe="/" if slashes else "")


def header_value(name: str, value: Any) -> str:
    text = _with_commas(name, value)
    if _CONTROL.search(text):
        raise invalid(f"{name} is sent as a header, so it cannot hold a line break or control character.")
    return text


def with_query(url: str, query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url


def escape_url(url: str) -> str:
    """Encodes spaces, other scripts and the like. What is encoded already stays as it is."""
    return quote(url, safe=_URL_SYNTAX, errors="surrogateescape")


def invalid(message: str) -> Failed:
    return Failed(failure("ValidationError", message, "no"))


def _with_commas(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value)
    return join_items(name, [as_text(each) for each in value and items_of(name, value)], ",")


def _nest(body: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for parent in parents:
        body = body.setdefault(parent, {})
        if not isinstance(body, dict):
            raise invalid(f"{parent} must be an object, since {dotted} goes inside it.")
    body[last] = value


def _pieces(text: str) -> list[str]:
    pieces = _PLACEHOLDER.split(text)
    pieces[::2] = map(escape_url, pieces[::2])
    return pieces


def _ascii_origin(origin: re.Match[str]) -> str:
    return origin[0] if "{" in origin[0] else str(URL(origin[0])).removesuffix("/")
