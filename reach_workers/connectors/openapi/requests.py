"""From a call's arguments to the request of one OpenAPI operation: its parameters, then its body.

Parameters are written in the styles that OpenAPI defines. Delimiters stay bare, and data is encoded.
"""

import base64
import mimetypes
import re
import secrets
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from reach_workers.connectors.http.files import StreamedBody
from reach_workers.connectors.http.requests import (
    HttpRequest,
    UrlTemplate,
    as_text,
    header_value,
    invalid,
    items_of,
    join_items,
    path_value,
    refuse_nulls,
    with_query,
)
from reach_workers.connectors.openapi.spec import FORM, ApiEndpoint, ApiInput, RequestBody, is_json
from reach_workers.errors import Unavailable
from reach_workers.file import FileError, Handle
from reach_workers.sandbox.files import JobFiles, failed

Escape = Callable[[str], str]
Pairs = list[tuple[str, str]]  # plain names, encoded values
Pieces = list[bytes | Handle]

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}

_encoded = partial(quote, safe="")
# Never & # + = ; or %, with which a value could add a parameter or change its own meaning.
_with_reserved = partial(quote, safe=":/?@!$'()*,[]")
_for_cookie = partial(quote, safe="!#$%&'()*+/:<=>?@[]^`{|}")

_UNQUOTABLE = re.compile(r'["\\\x00-\x1f\x7f]')
# Also a handle that was copied wrongly, which would otherwise be uploaded as the text of the file.
_MEANT_AS_HANDLE = re.compile(r"\s*file_[0-9a-f]{6,10}_\w{16,32}\s*")
_BYTES = "application/octet-stream"
_ABSENT: Any = object()

# The built-in table alone: a sandbox may not read the system's, and every worker should agree.
_FILE_TYPES = mimetypes.types_map.copy()


class ApiRequestBuilder:
    def __init__(self, endpoint: ApiEndpoint) -> None:
        self._endpoint = endpoint
        self._url = UrlTemplate(endpoint.url)
        self._in_path = [each for each in endpoint.parameters if each.place == "path"]
        self._others = [each for each in endpoint.parameters if each.place != "path"]
        fixed = self._url.query_names
        named = [each.name for each in self._others if each.place in ("query", "cookie")]
        # The names that an exploded object or a next-page link may not add.
        self.taken = frozenset(name.lower() for name in (*fixed, *named, *endpoint.withheld, "_method"))
        elsewhere = [each.argument for each in endpoint.parameters]
        elsewhere += [endpoint.pagination.parameter or ""] if endpoint.pagination else []
        self._body = endpoint.body and _BodyBuilder(endpoint.body, elsewhere)

    async def build(self, arguments: dict[str, Any], files: JobFiles) -> HttpRequest:
        request = self._without_body(arguments)
        if not (self._body and (body := await self._body.write(arguments, files))):
            return request
        content_type, pieces = body
        whole = [each for each in pieces if isinstance(each, bytes)]
        request.headers["Content-Type"] = content_type
        request.body = b"".join(whole) if len(whole) == len(pieces) else StreamedBody(pieces, files)
        return request

    def _without_body(self, arguments: dict[str, Any]) -> HttpRequest:
        path = {each.name: _in_path(each, arguments.get(each.argument)) for each in self._in_path}
        request = HttpRequest(self._url.fill_encoded(path), self._endpoint.headers.copy())
        for spec in self._others:
            if (value := arguments.get(spec.argument)) is not None:
                self._add(request, spec, value)
        return request

    def _add(self, request: HttpRequest, spec: ApiInput, value: Any) -> None:
        if spec.place == "header":
            request.headers[spec.name] = _in_header(spec, value)
        elif spec.place == "cookie":
            cookies = _joined(_check_names(spec, _in_cookie(spec, value), self.taken), "; ")
            if cookies := "; ".join(filter(None, (request.headers.get("Cookie"), cookies))):
                request.headers["Cookie"] = cookies
        else:
            request.url = with_query(request.url, self._query(spec, value))

    def _query(self, spec: ApiInput, value: Any) -> str:
        if spec.place == "querystring":
            if not (isinstance(value, dict) and (spec.media_type or FORM).startswith(FORM)):
                return _encoded(_as_content(spec, value))
            spec = replace(spec, style="form", explode=True)
        return _joined(_check_names(spec, _in_query(spec, value), self.taken))


def _in_path(spec: ApiInput, value: Any) -> str:
    if spec.media_type:
        value = _as_content(spec, value)
    if value in (None, [], {}):
        raise invalid(f"{spec.argument} is part of the address, so it cannot be empty.")
    # Google's documents write {+name} for a value with slashes, and Amazon's {name+}.
    slashes = spec.allow_reserved or spec.name != spec.name.strip("+")
    escape, name = partial(path_value, spec.argument, slashes=slashes), _encoded(spec.name)
    if spec.style == "matrix":
        return (
            "".join(f";{_encoded(key)}={text}" for key, text in _form(spec, value, escape, ",")) or f";{name}"
        )
    if spec.style == "label":
        return "." + _listed(spec, value, escape, "." if spec.explode else ",")
    return _listed(spec, value, escape, quote(_delimiter(spec), safe=","))


def _in_header(spec: ApiInput, value: Any) -> str:
    text = _as_content(spec, value) if spec.media_type else _listed(spec, value, str, _delimiter(spec))
    return header_value(spec.argument, text)


def _in_query(spec: ApiInput, value: Any) -> Pairs:
    """Also for a form."""
    return _pairs(
        spec, value, _with_reserved if spec.allow_reserved else _encoded, quote(_delimiter(spec), safe=",")
    )


def _in_cookie(spec: ApiInput, value: Any) -> Pairs:
    return _pairs(spec, value, _for_cookie if spec.style == "cookie" else _encoded, ",")


def _in_part(spec: ApiInput, value: Any) -> Pairs:
    return _pairs(spec, value, str, _delimiter(spec))


def _joined(pairs: Pairs, separator: str = "&") -> str:
    return separator.join([f"{_encoded(name)}={text}" for name, text in pairs])


def _as_content(spec: ApiInput, value: Any) -> str:
    return msgspec.json.encode(value).decode() if is_json(spec.media_type or "") else as_text(value)


def _check_names(spec: ApiInput, pairs: Pairs, taken: frozenset[str]) -> Pairs:
    """An exploded object's keys become names, and must not pose as other inputs, such as a bound one."""
    for name, _ in pairs:
        if name != spec.name and name.lower() in taken:
            raise invalid(f"{_label(spec)} cannot hold {name!r}, which is set in another way.")
    return pairs


def _pairs(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> Pairs:
    if spec.style == "deepObject":
        return [(name, escape(as_text(each))) for name, each in _nested(spec.name, value)]
    if spec.style:
        return _form(spec, value, escape, delimiter)
    repeats = isinstance(value, list) and spec.place == "body" and not is_json(spec.media_type or "")
    values = items_of(_label(spec), value) if repeats else [value]
    return [(spec.name, escape(_as_content(spec, each))) for each in values if each is not None]


def _form(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> Pairs:
    if not isinstance(value, list | dict):
        return [(spec.name, escape(as_text(value)))]
    if not spec.explode:
        return [(spec.name, _listed(spec, value, escape, delimiter))] if value != {} else []
    members = value.items() if isinstance(value, dict) else [(spec.name, value)]
    return [
        (name, escape(as_text(each)))
        for name, member in members
        for each in items_of(_label(spec), member)
        if each is not None
    ]


def _listed(spec: ApiInput, value: Any, escape: Escape, delimiter: str) -> str:
    if isinstance(value, dict):
        members = ((key, each) for key, each in value.items() if each is not None)
        pairs = ([escape(key), escape(as_text(each))] for key, each in members)
        items = (
            ["=".join(pair) for pair in pairs] if spec.explode else [each for pair in pairs for each in pair]
        )
        return join_items(_label(spec), items, delimiter)
    if isinstance(value, list):
        return join_items(
            _label(spec), [escape(as_text(each)) for each in items_of(_label(spec), value)], delimiter
        )
    return escape(as_text(value))


def _nested(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(items_of(name, value)):
            yield from _nested(f"{name}[{key}]", each)
    elif value is not None:
        yield name, value


def _label(spec: ApiInput) -> str:
    """The name by which the caller knows it."""
    return spec.argument or spec.name


def _delimiter(spec: ApiInput) -> str:
    return _DELIMITERS.get(spec.style or "", ",")


class _FormPart(NamedTuple):
    name: str
    content: bytes | Handle
    media_type: str | None = None
    filename: str | None = None


class _BodyBuilder:
    def __init__(self, body: RequestBody, elsewhere: Collection[str]) -> None:
        """`elsewhere` are the arguments that parameters take."""
        self._body = body
        self._fields = {each.name: each for each in body.fields}
        self._names = frozenset(name.lower() for name in self._fields)
        self._placed = {*elsewhere, *(each.argument for each in body.fields)}

    async def write(self, arguments: dict[str, Any], files: JobFiles) -> tuple[str, Pieces] | None:
        """The content type and the content, or None if there is no body to send."""
        body, value = self._body, self._value(arguments)
        if value is _ABSENT:
            return None
        if body.encoding == "json":
            return body.media_type, [msgspec.json.encode(value)]
        if body.encoding == "raw":
            file = await _file(body.argument or "", value, body.media_type, files)
            return file.media_type or _BYTES, [file.content]
        refuse_nulls(value)
        fields = [(self._field(name), each) for name, each in value.items()]
        if body.encoding == "multipart":
            parts = [part for spec, each in fields async for part in self._parts(spec, each, files)]
            return _multipart(body.media_type, parts)
        pairs = [_check_names(spec, _in_query(spec, each), self._names) for spec, each in fields]
        return body.media_type, [_joined([pair for each in pairs for pair in each]).encode()]

    def _value(self, arguments: dict[str, Any]) -> Any:
        body = self._body
        given = {
            each.name: arguments[each.argument]
            for each in body.fields
            if each.argument and each.argument in arguments
        }
        if body.argument:
            whole = arguments.get(body.argument, _ABSENT)
            return whole | given if given and isinstance(whole, dict) else whole
        if body.open:
            others = {name: each for name, each in arguments.items() if name not in self._placed}
            for name in others.keys() & self._fields:
                raise invalid(f"Give {name} as {self._fields[name].argument}.")
            given |= others
        return given if given or body.required else _ABSENT

    def _field(self, name: str) -> ApiInput:
        return self._fields.get(name) or ApiInput(argument=name, name=name, place="body")

    async def _parts(self, spec: ApiInput, value: Any, files: JobFiles) -> AsyncIterator[_FormPart]:
        if spec.style and not spec.file:
            for name, text in _check_names(spec, _in_part(spec, value), self._names):
                yield _FormPart(name, text.encode())
            return
        repeats = isinstance(value, list) and (spec.file or not is_json(spec.media_type or ""))
        if repeats and not spec.file:  # an empty list of files is simply no file
            value = items_of(_label(spec), value)
        for each in value if repeats else [value]:
            if spec.file:
                yield await _file(spec.name, each, spec.media_type, files)
            elif each is not None:
                kind = spec.media_type or ("application/json" if isinstance(each, dict | list) else None)
                yield _FormPart(spec.name, _as_content(spec, each).encode(), kind)


async def _file(name: str, value: Any, media_type: str | None, files: JobFiles) -> _FormPart:
    if isinstance(value, str) and _MEANT_AS_HANDLE.fullmatch(value):
        try:
            handle, _ = await files.open(value)
        except (FileError, Unavailable) as error:
            raise failed(error, "no") from None
        return _FormPart(name, handle, media_type or handle.type, handle.name)
    given = value if isinstance(value, dict) else {"text": value}
    if ("text" in given) == ("base64" in given):
        raise invalid(f"{name} is a file, so it needs either `text` or `base64`.")
    try:
        content = as_text(given["text"]).encode() if "text" in given else _decoded(as_text(given["base64"]))
    except ValueError:
        raise invalid(f"{name}.base64 is not valid base64.") from None
    filename = as_text(given.get("filename")) or name
    guessed = _FILE_TYPES.get(filename[filename.rfind(".") :].lower(), _BYTES)
    return _FormPart(
        name, content, header_value(name, given.get("content_type") or media_type or guessed), filename
    )


def _decoded(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)


def _multipart(media_type: str, parts: list[_FormPart]) -> tuple[str, Pieces]:
    boundary = secrets.token_hex(16)
    pieces: Pieces = []
    for part in parts:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{_quoted(part.name)}"'
        head += f'; filename="{_quoted(part.filename)}"' if part.filename else ""
        head += f"\r\nContent-Type: {part.media_type}" if part.media_type else ""
        pieces += [f"{head}\r\n\r\n".encode(), part.content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return f"{media_type.partition(';')[0]}; boundary={boundary}", pieces


def _quoted(name: str) -> str:
    return _UNQUOTABLE.sub(lambda match: _encoded(match[0]), name)
