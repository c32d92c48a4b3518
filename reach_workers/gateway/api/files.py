"""Uploading and downloading files. Both are streamed."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from reach_workers.calls import Name
from reach_workers.errors import Denied, ReachError
from reach_workers.file import ANY_TYPE, FileError, Handle, check_size
from reach_workers.file_store import FileOwner, FileStore, StoreUnavailable
from reach_workers.gateway.api.routing import ApiRequest, ApiRoute
from reach_workers.gateway.connection import connection_of
from reach_workers.gateway.http_io import HttpProblem, error_reply, named_user, send_json

_STATUSES = {"NotFound": 404, "Expired": 404, "TooLarge": 413}
_FORM = b"application/x-www-form-urlencoded"  # what curl calls any body


class OwnerQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    user: Annotated[Name, Meta(description="The user that the file belongs to.")] | None = None
    agent: Annotated[Name, Meta(description="If given, it must be the credential's agent.")] | None = None


class UploadQuery(OwnerQuery, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=1024, description="Such as report.csv.")]


async def upload_file(request: ApiRequest) -> ASGIApp:
    """Upload a file

    The body is the content, of up to 1 GiB, and `Content-Type` is its type. For a day, the handle can be
    given to the tools that this agent calls for this user.
    """
    owner, headers = await _owner(request), request.headers
    media_type = headers.get(b"content-type", _FORM)
    if media_type.startswith(b"multipart/form-data") or headers.get(b"content-encoding"):
        problem = "Send the file's own bytes as the body, as `curl --data-binary @FILE` does."
        raise HttpProblem(400, "ValidationError", f"{problem} A form or a Content-Encoding is not unpacked.")
    with file_errors():
        check_size(int(headers.get(b"content-length", 0)))

    async def store(scope: Scope, receive: Receive, send: Send) -> None:
        given = None if media_type.startswith(_FORM) else media_type.decode("latin-1")
        try:
            with file_errors():
                handle = await request.services.files.upload(
                    owner, request.query.name, given, streamed_body(scope, receive)
                )
        except ReachError as error:
            return await send_json(scope, *error_reply(error))
        return await send_json(scope, 200, handle)

    return store


async def streamed_body(scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
    more = True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise HttpProblem(400, "ValidationError", "The connection closed before the file was complete.")
        connection_of(scope).note_progress()
        more = message["more_body"]
        yield message["body"]


async def download_file(request: ApiRequest) -> Response:
    """Download a file

    Name the same user as the call or the upload that made it. Another's file is `NotFound`.
    """
    files, owner = request.services.files, await _owner(request)
    with file_errors():
        return await attachment(files, await files.for_download(request.path["file"], owner))


async def attachment(files: FileStore, handle: Handle) -> Response:
    """A browser saves this whatever it holds. It neither shows it, nor runs it as a script or a style."""
    rest = files.read(handle)
    first = await anext(rest, b"")  # while an error can still be a reply

    async def chunks() -> AsyncIterator[bytes]:
        yield first
        async for chunk in rest:
            yield chunk

    headers = {
        "Content-Length": str(handle.size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(handle.name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
        "X-Content-Type-Options": "nosniff",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
    return StreamingResponse(chunks(), headers=headers, media_type=ANY_TYPE)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except FileError as error:
        problem = HttpProblem(_STATUSES.get(error.kind, 409), error.kind, str(error))
        raise problem from None
    except StoreUnavailable as error:
        raise HttpProblem(503, "Unavailable", str(error)) from None


async def _owner(request: ApiRequest) -> FileOwner:
    identity, user = request.identity, named_user(request.headers, request.query.user)
    if mismatch := identity.mismatch(request.query.agent, user):
        raise Denied(mismatch)
    owner = FileOwner(identity.agent or "", identity.user or user)
    if objection := (await request.services.session.admission()).objection(*owner, identity.roles):
        raise Denied(objection)
    return owner


ROUTES = [
    ApiRoute("POST", "/v1/files", upload_file, Handle, UploadQuery, errors=(403, 409, 413), takes_bytes=True),
    ApiRoute("GET", "/v1/files/{file}", download_file, bytes, OwnerQuery, errors=(403, 409)),
]
