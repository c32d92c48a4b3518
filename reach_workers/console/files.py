"""Downloading a file in the console: one that a waiting call would use, or one of the person's own."""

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
    found = []
    for file_id in list(dict.fromkeys(FILE_ID.findall(text)))[:_MOST_LINKS]:
        with suppress(FileError, Unavailable):
            found.append(await _own_file(request, file_id))
    return found


async def _own_file(request: PageRequest, file_id: str) -> Handle:
    """A file without a user is for the admins of its agent, who alone can make such a call here."""
    catalog = (await request.services.session.admission()).catalog

    def is_own(owner: FileOwner) -> bool:
        if owner.user is None:
            return request.runs(catalog.team_of_agent(owner.agent))
        return owner.user == request.identity.person

    return await request.services.files.find(file_id, is_own)


async def download_own(request: PageRequest) -> Response:
    with file_errors():
        handle = await _own_file(request, request.http.path_params["file"])
        return await attachment(request.services.files, handle)


async def download_for_approval(request: PageRequest) -> Response:
    approvals, wanted = request.services.approvals, request.http.path_params
    pending = await approvals.get(request.identity, wanted["call_id"])
    if not (handle := next((each for each in pending.files if each.file == wanted["file"]), None)):
        raise HttpProblem(404, "NotFound", "The call has no such file, or the file has expired.")
    with file_errors():
        return await attachment(request.services.files, handle)


ROUTES = [
    page("/files/{file}", get=download_own),
    page("/approvals/{call_id}/files/{file}", get=download_for_approval),
]
