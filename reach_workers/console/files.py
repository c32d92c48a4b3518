"""Downloading a file in the console: one that a waiting call would use, or one of the person's own."""

from collections.abc import Callable
from contextlib import suppress

from starlette.responses import Response

from reach_workers.console.pages import PageRequest, page
from reach_workers.errors import Unavailable
from reach_workers.file import FILE_ID, FileError, Handle
from reach_workers.file_store import FileOwner
from reach_workers.gateway.api.files import attachment, file_errors
from reach_workers.gateway.http_io import HttpProblem

_MOST_LINKS = 50


async def own_files_in(request: PageRequest, text: str) -> list[Handle]:
    """The files that a result or an answer names, and that the person may download."""
    found, is_own = [], await _ownership(request)
    for file_id in list(dict.fromkeys(FILE_ID.findall(text)))[:_MOST_LINKS]:
        with suppress(FileError, Unavailable):
            found.append(await request.services.files.find(file_id, is_own))
    return found


async def _ownership(request: PageRequest) -> Callable[[FileOwner], bool]:
    """A file without a user is for the admins of its agent, who alone can make such a call here."""
    catalog = (await request.services.session.admission()).catalog

    def is_own(owner: FileOwner) -> bool:
        if owner.user is None:
            return request.runs(catalog.team_of_agent(owner.agent))
        return owner.user == request.identity.person

    return is_own


async def _download(request: PageRequest, may_read: Callable[[FileOwner], bool]) -> Response:
    files, file_id = request.services.files, request.http.path_params["file"]
    with file_errors():
        return await attachment(files, await files.for_download(file_id, may_read, request.identity.person))


async def download_own(request: PageRequest) -> Response:
    return await _download(request, await _ownership(request))


async def download_for_approval(request: PageRequest) -> Response:
    approvals, wanted = request.services.approvals, request.http.path_params
    pending = await approvals.get(request.identity, wanted["call_id"])
    if wanted["file"] not in (each.file for each in pending.files):
        raise HttpProblem(404, "NotFound", "The call has no such file, or the file has expired.")
    return await _download(request, lambda _: True)  # the call lists only files that are its caller's


ROUTES = [
    page("/files/{file}", get=download_own),
    page("/approvals/{call_id}/files/{file}", get=download_for_approval),
]
