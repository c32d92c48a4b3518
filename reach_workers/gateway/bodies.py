"""Headers, bodies and query strings, within limits. What could be read in two ways is refused."""

import json
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar
from urllib.parse import parse_qsl

import msgspec
from starlette.types import Receive, Scope

from reach_workers.admission.refusal import clip
from reach_workers.calls import MAX_ARGUMENT_BYTES, MAX_ARGUMENT_DEPTH, Name
from reach_workers.catalog.json_text import GivenTwice, check_keys, once_each
from reach_workers.gateway.problems import Problem

T = TypeVar("T")
Headers = dict[bytes, bytes]

# Written with \u escapes, arguments within their limit take up to three times the room.
CALL_BYTES = 3 * MAX_ARGUMENT_BYTES + 65_536
SMALL_BYTES = 32_768

_NAMING_THE_CALLER = (b"authorization", b"reach-user")
_ZLIB_OR_GZIP = 47
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def read_headers(scope: Scope) -> Headers:
    headers = dict(scope["headers"])
    if len(headers) < len(scope["headers"]):
        _once_each((name.decode(), value) for name, value in scope["headers"] if name in _NAMING_THE_CALLER)
    return headers


def named_user(headers: Headers, *names: Any) -> Any:
    """The user that the `Reach-User` header and the request's own fields agree on, if they name one."""
    if (header := headers.get(b"reach-user")) is not None:
        try:
            names = (*names, msgspec.convert(header.decode(), Name))
        except ValueError:
            raise _invalid("The Reach-User header must hold a user_id, in UTF-8.") from None
    user = None
    for name in names:
        if name is not None:
            if user not in (None, name):
                raise _invalid("The request and its Reach-User header must name one and the same user.")
            user = name
    return user


def refuse_query(scope: Scope) -> None:
    """If it were ignored, `?user_id=` or `?require_confirmation=` would seem to have taken effect."""
    if scope["query_string"]:
        raise _invalid("This route takes no query string. Put its fields in the JSON body.")


async def read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    if int(headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit)
    parts, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise _invalid("The connection closed before the body was complete.")
        parts.append(message["body"])
        if (size := size + len(parts[-1])) > limit:
            raise _too_large(limit)
        if not message["more_body"]:
            body, encoding = b"".join(parts), headers.get(b"content-encoding")
            return _unpacked(body, encoding.lower(), limit) if encoding else body


def _unpacked(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding == b"identity":
        return body
    unpacker = zlib.decompressobj(_ZLIB_OR_GZIP)
    with suppress(zlib.error):
        if len(body := unpacker.decompress(body, limit + 1)) > limit:
            raise _too_large(limit)
    if not unpacker.eof or unpacker.unused_data:
        raise _invalid("With a Content-Encoding, the body must be one whole gzip or deflate stream.")
    return body


def read_object(body: bytes) -> dict[str, Any]:
    """Whatever the content type says: `curl -d` calls its JSON a form."""
    body = body.removeprefix(BOM_UTF8)
    try:
        value: dict[str, Any] = _decode(body)
        check_keys(body, value)
        return value
    except GivenTwice as error:
        raise _given_twice(error) from None
    except RecursionError:
        raise Problem(
            413, "TooLarge", f"The body is nested more than {MAX_ARGUMENT_DEPTH} levels deep."
        ) from None
    except ValueError as error:
        raise _invalid(f"The body must be a JSON object in UTF-8: {_cause(body, error)}.") from None


def _no_such_number(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _cause(body: bytes, error: ValueError) -> object:
    try:
        json.loads(body.decode(), parse_constant=_no_such_number)  # slower, but it names the line
    except ValueError as plainer:
        return plainer if body.strip() else "it is empty"
    except RecursionError:
        pass
    return error


def read_form(text: bytes) -> dict[str, str]:
    """A query string, or the body of a form. A blank field counts as absent."""
    try:
        pairs = parse_qsl(text.removeprefix(BOM_UTF8).strip().decode(), errors="strict")
    except UnicodeError:
        raise _invalid("A query string or form must be in UTF-8.") from None
    return _once_each(pairs)


def read_query(scope: Scope, kind: type[T]) -> T:
    return read_as(read_form(scope["query_string"]), kind, strict=False)


def read_as(given: Any, kind: type[T], strict: bool = True) -> T:
    try:
        return msgspec.convert(given, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise malformed(error) from None


def _once_each(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    try:
        return once_each(pairs)
    except GivenTwice as error:
        raise _given_twice(error) from None


def _given_twice(error: GivenTwice) -> Problem:
    return _invalid(f"The request gives {error}.")


def malformed(error: object) -> Problem:
    return _invalid(clip(f"The request is malformed: {error}", 500))


def _invalid(message: str) -> Problem:
    return Problem(400, "ValidationError", message)


def _too_large(limit: int) -> Problem:
    return Problem(413, "TooLarge", f"The body is larger than {limit:,} bytes. Send less at a time.")
