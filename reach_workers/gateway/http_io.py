"""What every route shares: errors as HTTP replies, reading requests, and writing replies.

Requests are read within limits, and one that could be understood in two ways is refused.
"""

import asyncio
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from starlette.types import Receive, Scope, Send

from reach_workers.admission.errors import clip
from reach_workers.calls import (
    MAX_ARGUMENT_BYTES,
    MAX_ARGUMENT_DEPTH,
    CallError,
    ErrorType,
    Name,
    OnProgress,
    Progress,
    Result,
)
from reach_workers.catalog.json_text import (
    GivenTwice,
    InvalidJson,
    check_keys,
    once_each,
    read_decimal,
    read_json,
)
from reach_workers.client.transport import JSON_LINES, MAY_STILL_RUN, Undelivered
from reach_workers.compression import decompress
from reach_workers.errors import Denied, ReachError, Unavailable
from reach_workers.gateway.auth import Unauthenticated
from reach_workers.gateway.connection import connection_of
from reach_workers.logs import warn

# The real cause names hosts and files, which are for the gateway's log and not for its callers.
_UNAVAILABLE = "The gateway cannot reach the fleet, its database or the token issuer at the moment."

T = TypeVar("T")
Headers = dict[bytes, bytes]

# Written with \u escapes, arguments within their limit take up to three times the room.
CALL_BYTES = 3 * MAX_ARGUMENT_BYTES + 65_536
SMALL_BYTES = 32_768

_NAMING_THE_CALLER = (b"authorization", b"reach-user")
_decode = msgspec.json.Decoder(dict[str, Any], float_hook=read_decimal).decode

STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no", "x-content-type-options": "nosniff"}

_encode = msgspec.json.Encoder().encode
_JSON_HEADERS = (
    b"content-type: application/json\r\ncache-control: no-store\r\nx-content-type-options: nosniff\r\n"
)
_STATUS_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}
_BACKLOG = 100  # progress reports that wait for a slow reader


class HttpProblem(ReachError):
    """The request cannot be served. `call_id` names the existing call that it was about, if any."""

    def __init__(self, status: int, kind: ErrorType, message: str, call_id: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.error = CallError(kind, message, retryable=status == 503)
        self.call_id = call_id


def error_reply(error: ReachError) -> tuple[int, Result]:
    if isinstance(error, Undelivered):
        advice = "" if error.result.executed == "no" else MAY_STILL_RUN
        error.result.error = CallError("Unavailable", _UNAVAILABLE + advice, retryable=not advice)
        return 503, error.result
    problem = _as_problem(error)
    result = Result(call_id=problem.call_id, status="error", error=problem.error)
    if problem.call_id:
        result.executed = "unknown"  # refusing this request says nothing of whether that call ran
    return problem.status, result


def public_message(error: ReachError) -> str:
    """The error in words that are safe to send to a caller."""
    return _as_problem(error).error.message


def _as_problem(error: ReachError) -> HttpProblem:
    if isinstance(error, HttpProblem):
        return error
    if isinstance(error, Unauthenticated):
        return HttpProblem(401, "Unauthorized", str(error))
    if isinstance(error, Denied):
        return HttpProblem(403, "Forbidden", str(error))
    if not isinstance(error, Unavailable):  # an outage is logged where it is noticed
        warn("request_failed", f"{type(error).__name__}: {error}")
    return HttpProblem(503, "Unavailable", _UNAVAILABLE)


def malformed(error: object) -> HttpProblem:
    return _invalid(clip(f"The request is malformed: {error}", 500))


def _invalid(message: str) -> HttpProblem:
    return HttpProblem(400, "ValidationError", message)


def _too_large(limit: int) -> HttpProblem:
    return HttpProblem(413, "TooLarge", f"The body is larger than {limit:,} bytes. Send less at a time.")


def _given_twice(error: GivenTwice) -> HttpProblem:
    return _invalid(f"The request gives {error}.")


def read_headers(scope: Scope) -> Headers:
    headers = dict(scope["headers"])
    if len(headers) < len(scope["headers"]):
        _once_each((name.decode(), value) for name, value in scope["headers"] if name in _NAMING_THE_CALLER)
    return headers


def bearer(headers: Headers) -> str:
    words = headers.get(b"authorization", b"").split()
    if len(words) != 2 or words[0].lower() != b"bearer":
        raise Unauthenticated("Send a key or token in the header `Authorization: Bearer ...`.")
    return words[1].decode("latin-1")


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
            return _decompressed(body, encoding, limit) if encoding else body


def _decompressed(body: bytes, encoding: bytes, limit: int) -> bytes:
    try:
        body = decompress(body, encoding.decode("latin-1"), limit)
    except ValueError:
        raise _invalid(
            "With a Content-Encoding, the body must be one whole gzip or deflate stream."
        ) from None
    if len(body) > limit:
        raise _too_large(limit)
    return body


def read_object(body: bytes) -> dict[str, Any]:
    """The body as JSON, whatever its content type says: `curl -d` labels JSON as a form."""
    body = body.removeprefix(BOM_UTF8)
    try:
        value: dict[str, Any] = _decode(body)
        check_keys(body, value)
        return value
    except GivenTwice as error:
        raise _given_twice(error) from None
    except RecursionError:
        raise HttpProblem(
            413, "TooLarge", f"The body is nested more than {MAX_ARGUMENT_DEPTH} levels deep."
        ) from None
    except ValueError as error:
        cause = error
    try:
        read_json(body.decode())  # slower, but it names the line and the usual slips
    except (InvalidJson, UnicodeError) as clearer:
        cause = clearer
    raise _invalid(f"The body must be a JSON object in UTF-8: {cause}.")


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


def send_json(scope: Scope, status: int, value: Any, headers: bytes = b"") -> Awaitable[None]:
    return connection_of(scope).answer(
        status, _JSON_HEADERS + (headers or _STATUS_HEADERS.get(status, b"")), _json(value)
    )


class JsonReply:
    """`send_json` as an ASGI response, for Starlette's router."""

    def __init__(self, status: int, value: Any, headers: bytes = b"") -> None:
        self._parts = status, value, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send_json(scope, *self._parts)


class StreamingReply:
    """Sends its headers with the first part, so that until then an ordinary reply is still possible."""

    def __init__(self, send: Send, media_type: str) -> None:
        self.started = False
        self._send = send
        self._media_type = media_type

    async def write(self, part: bytes, last: bool = False) -> None:
        if not self.started:
            self.started = True
            named = STREAM_HEADERS | {"content-type": self._media_type}
            headers = [(name.encode(), value.encode()) for name, value in named.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": part, "more_body": not last})


class ProgressRelay:
    """Sends progress reports in order. A call that makes none costs no task."""

    def __init__(self, send: Callable[[Progress], Awaitable[None]]) -> None:
        self._send = send
        self._waiting: deque[Progress] = deque(maxlen=_BACKLOG)
        self._sender: asyncio.Task[None] | None = None
        self._open = True

    def report(self, progress: Progress) -> None:
        if self._open:
            self._waiting.append(progress)
            if not self._sender or self._sender.done():
                self._sender = asyncio.create_task(self._send_all())

    async def finish(self) -> None:
        """Sends the reports that wait, and drops later ones: none may follow the result."""
        self._open = False
        if self._sender:
            await self._sender

    async def _send_all(self) -> None:
        while self._waiting:
            await self._send(self._waiting.popleft())


def sse(event: str, data: Any, position: str | None = None) -> bytes:
    """One server-sent event."""
    mark = f"id: {position}\n" if position else ""
    return b"%bdata: %b\n\n" % (f"event: {event}\n{mark}".encode(), _encode(data))


async def send_with_progress(
    work: Callable[[OnProgress], Awaitable[tuple[int, Result]]], scope: Scope, receive: Receive, send: Send
) -> None:
    """A line for each progress report, then the envelope. With no report, it is an ordinary reply."""
    stream = StreamingReply(send, JSON_LINES)
    relay = ProgressRelay(lambda progress: stream.write(_json(progress) + b"\n"))
    try:
        status, result = await work(relay.report)
    except ReachError as error:
        status, result = error_reply(error)
    await relay.finish()
    if stream.started:
        await stream.write(_json(result) + b"\n", last=True)
    else:
        await send_json(scope, status, result)


def _json(value: Any) -> bytes:
    return _encode(value.to_dict() if type(value) is Result else value)
