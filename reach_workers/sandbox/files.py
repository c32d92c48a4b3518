"""A job's files, as its sandbox sees them: bytes that come from the worker, or go to it, in chunks."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterable, AsyncIterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from reach_workers.calls import Executed, failure
from reach_workers.errors import Unavailable
from reach_workers.file import File, FileError, Handle, check_size, ids_in
from reach_workers.results.encoding import UnstoredFiles, well_formed
from reach_workers.sandbox.protocol import FileReply, FileRequest, Job
from reach_workers.sandbox.runtime import Failed, Sandbox

_transfers = count()


class JobFiles:
    """Its methods raise `FileError` or `Unavailable`. Use them on the event loop only."""

    __slots__ = ("_folders", "_job", "_sandbox", "_storing")

    def __init__(self, sandbox: Sandbox, job: Job) -> None:
        self._sandbox = sandbox
        self._job = job
        self._folders: list[str] = []
        self._storing: asyncio.Lock | None = None  # the worker takes one file at a time

    async def open(self, file_id: str) -> tuple[Handle, AsyncIterator[bytes]]:
        transfer = next(_transfers)
        handle = (await self._ask(transfer, "open", file_id)).handle
        assert handle

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := (await self._ask(transfer, "read")).data:
                yield chunk

        return handle, chunks()

    async def fetch(self, file_id: str) -> File:
        """A copy in the sandbox's temporary folder, since many libraries and programs want a path."""
        handle, chunks = await self.open(file_id)
        try:
            self._folders.append(tempfile.mkdtemp(dir=self._sandbox.setup.temp))
            path = Path(self._folders[-1], handle.name)
            with path.open("wb") as copy:  # noqa: ASYNC230 - each write is short, and goes to the page cache
                async for chunk in chunks:
                    copy.write(chunk)
            path.chmod(0o400)  # noqa: ASYNC240 - returned as it is, it stands for the stored file
        except OSError as error:
            problem = f"{handle.name} cannot be put in the tool's temporary folder: {error.strerror}."
            raise FileError("TooLarge", problem) from None
        file = File(path, type=handle.type)
        file.handle = handle
        return file

    async def fetch_arguments(self) -> dict[str, File | Exception]:
        """An id that is no file of the caller's is an error only if it turns out to be for a `File`."""
        found: dict[str, File | Exception] = {}
        for file_id in ids_in(self._job.arguments):
            try:
                found[file_id] = await self.fetch(file_id)
            except (FileError, Unavailable) as error:
                if not isinstance(error, FileError) or error.kind not in ("NotFound", "Expired"):
                    raise failed(error, "no") from None
                found[file_id] = error
        return found

    def remove_copies(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    async def put(self, name: str, type: str, chunks: AsyncIterable[bytes]) -> Handle:
        transfer = next(_transfers)
        self._storing = self._storing or asyncio.Lock()
        async with self._storing:
            await self._ask(transfer, "create", well_formed(name), well_formed(type))
            async for chunk in chunks:
                await self._ask(transfer, "write", data=chunk)
            handle = (await self._ask(transfer, "commit")).handle
        assert handle
        return handle

    async def store(self, data: bytes, files: UnstoredFiles) -> bytes:
        """Stores the files that `encode` has met, and puts their handles into its JSON."""
        for file in files.values():
            check_size(file.size)
        for placeholder, file in files.items():
            handle = file.handle
            # The handle on a File that the tool has kept from an earlier call may be another user's.
            if not (handle and handle.name == file.name and handle.file.encode() in self._job.arguments):
                handle = await self.put(file.given_name, file.type, file.stream())
            data = data.replace(f'"{placeholder}"'.encode(), msgspec.json.encode(handle))
        return data

    async def store_result(self, data: bytes, files: UnstoredFiles) -> bytes:
        try:
            return await self.store(data, files)
        except (FileError, Unavailable) as error:
            raise failed(error, "yes") from None

    async def _ask(
        self, transfer: int, action: Any, name: str = "", type: str = "", data: bytes = b""
    ) -> FileReply:
        request = FileRequest(self._job.id, self._sandbox.next_number(), transfer, action, name, type, data)
        reply = msgspec.msgpack.decode(await self._sandbox.request(request), type=FileReply)
        if error := reply.error:
            raise Unavailable(error.message) if error.retryable else FileError(error.type, error.message)
        return reply


def failed(error: FileError | Unavailable, executed: Executed) -> Failed:
    message = f"The tool ran, but its file is lost. {error}" if executed == "yes" else str(error)
    if isinstance(error, FileError):
        return Failed(failure(error.kind, message, executed))
    return Failed(failure("Unavailable", message, executed, transient=True))
