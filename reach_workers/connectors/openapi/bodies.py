"""Request bodies: JSON, forms, multipart and files."""

import base64
import mimetypes
import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from reach_workers.connectors.http.requests import as_text, header_value, refusal
from reach_workers.connectors.openapi import styles
from reach_workers.connectors.openapi.spec import ApiInput, RequestBody, is_json

_UNQUOTABLE = re.compile(r'["\\\x00-\x1f\x7f]')
_BYTES = "application/octet-stream"
_ABSENT: Any = object()

# The built-in table alone: a sandbox may not read the system's, and every worker should agree.
_FILE_TYPES = mimetypes.types_map.copy()


class _Part(NamedTuple):
    name: str
    content: bytes
    media_type: str | None = None
    filename: str | None = None


class BodyWriter:
    def __init__(self, body: RequestBody, elsewhere: Collection[str]) -> None:
        """`elsewhere` are the arguments that parameters take."""
        self._body = body
        self._fields = {each.name: each for each in body.fields}
        self._names = frozenset(name.lower() for name in self._fields)
        self._placed = {*elsewhere, *(each.argument for each in body.fields)}

    def write(self, arguments: dict[str, Any]) -> tuple[str, bytes] | None:
        """The content type and the content, or None if there is no body to send."""
        body, value = self._body, self._value(arguments)
        if value is _ABSENT:
            return None
        if body.encoding == "json":
            return body.media_type, msgspec.json.encode(value)
        if body.encoding == "raw":
            file = _file(body.argument or "", value, body.media_type)
            return file.media_type or _BYTES, file.content
        fields = [(self._field(name), each) for name, each in value.items() if each is not None]
        if body.encoding == "multipart":
            return _multipart(body.media_type, [part for each in fields for part in self._parts(*each)])
        pairs = [styles.check_names(spec, styles.in_query(spec, each), self._names) for spec, each in fields]
        return body.media_type, styles.joined([pair for each in pairs for pair in each]).encode()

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
                raise refusal(f"Give {name} as {self._fields[name].argument}.")
            given |= others
        return given if given or body.required else _ABSENT

    def _field(self, name: str) -> ApiInput:
        return self._fields.get(name) or ApiInput(argument=name, name=name, place="body")

    def _parts(self, spec: ApiInput, value: Any) -> Iterator[_Part]:
        if spec.style and not spec.file:
            pairs = styles.check_names(spec, styles.in_part(spec, value), self._names)
            yield from (_Part(name, text.encode()) for name, text in pairs)
            return
        repeats = isinstance(value, list) and (spec.file or not is_json(spec.media_type or ""))
        for each in value if repeats else [value]:
            if spec.file:
                yield _file(spec.name, each, spec.media_type)
            elif each is not None:
                kind = spec.media_type or ("application/json" if isinstance(each, dict | list) else None)
                yield _Part(spec.name, styles.as_content(spec, each).encode(), kind)


def _file(name: str, value: Any, media_type: str | None) -> _Part:
    given = value if isinstance(value, dict) else {"text": value}
    if ("text" in given) == ("base64" in given):
        raise refusal(f"{name} is a file, so it needs either `text` or `base64`.")
    try:
        content = as_text(given["text"]).encode() if "text" in given else _decoded(as_text(given["base64"]))
    except ValueError:
        raise refusal(f"{name}.base64 is not valid base64.") from None
    filename = as_text(given.get("filename")) or name
    guessed = _FILE_TYPES.get(filename[filename.rfind(".") :].lower(), _BYTES)
    return _Part(
        name, content, header_value(name, given.get("content_type") or media_type or guessed), filename
    )


def _decoded(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)


def _multipart(media_type: str, parts: list[_Part]) -> tuple[str, bytes]:
    boundary = secrets.token_hex(16)
    pieces = []
    for part in parts:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{_quoted(part.name)}"'
        head += f'; filename="{_quoted(part.filename)}"' if part.filename else ""
        head += f"\r\nContent-Type: {part.media_type}" if part.media_type else ""
        pieces += [f"{head}\r\n\r\n".encode(), part.content, b"\r\n"]
    content = b"".join([*pieces, f"--{boundary}--\r\n".encode()])
    return f"{media_type.partition(';')[0]}; boundary={boundary}", content


def _quoted(name: str) -> str:
    return _UNQUOTABLE.sub(lambda match: styles.encoded(match[0]), name)
