"""The worker's side of a call's files. A sandbox sends and gets bytes, and never learns where they are kept.

The worker decides which files a call may read, whose the new ones are, and whether one holds a secret.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from reach_workers.background import BackgroundTasks
from reach_workers.calls import CallError
from reach_workers.errors import Unavailable
from reach_workers.file import FILE_ID, MOST_FILES, NOT_A_HANDLE, FileError, Handle, clean_name, ids_in
from reach_workers.file_store import FileOwner, FileStore
from reach_workers.results.masking import Scrubber, mask_result
from reach_workers.sandbox.protocol import FileReply, FileRequest
from reach_workers.worker.attempts import Attempt

# Searched again with the next chunk, so that a secret which lies across two is found.
_OVERLAP_BYTES = 1 << 16
_HOLDS_SECRET = "{} holds one of the tool's secrets, so it was not stored."
_storing = BackgroundTasks()


class CallFiles:
    """The transfers of one attempt, each under the number that its sandbox chose."""

    def __init__(self, store: FileStore, attempt: Attempt, scrubber: Scrubber) -> None:
        self._store = store
        self._scrubber = scrubber
        self._owner = FileOwner.of(attempt.call)
        self.given = set(ids_in(attempt.arguments))  # and those in the results of its nested calls
        self._transfers: dict[int, AsyncGenerator[bytes] | _Upload] = {}
        self._count = 0
        self._one_at_a_time = asyncio.Lock()
        self._closed = False

    async def answer(self, request: FileRequest) -> bytes:
        try:
            async with self._one_at_a_time:
                reply = await self._answer(request)
        except (FileError, Unavailable) as error:
            kind = error.kind if isinstance(error, FileError) else "Unavailable"
            reply = FileReply(error=CallError(kind, str(error), isinstance(error, Unavailable)))
        return msgspec.msgpack.encode(reply)

    def close(self) -> None:
        """What was not sent in full is not stored."""
        self._closed = True
        self._abandon_uploads()
        self._transfers.clear()

    def _abandon_uploads(self) -> None:
        for number, transfer in list(self._transfers.items()):
            if isinstance(transfer, _Upload):
                transfer.abandon()
                del self._transfers[number]

    async def _answer(self, request: FileRequest) -> FileReply:
        if self._closed:
            raise FileError("Cancelled", "The call has ended.")
        transfer = self._transfers.get(request.transfer)
        if transfer is None and request.action in ("open", "create"):
            self._count += 1
            if self._count > MOST_FILES:
                raise FileError("TooLarge", f"A call may read and store at most {MOST_FILES} files.")
            return await self._open(request) if request.action == "open" else self._create(request)
        if isinstance(transfer, _Upload) and request.action == "write":
            await transfer.write(request.data)
            return FileReply()
        if isinstance(transfer, _Upload) and request.action == "commit":
            handle = await transfer.commit()
            self.given.add(handle.file)
            return FileReply(handle)
        if isinstance(transfer, AsyncGenerator) and request.action == "read":
            return FileReply(data=await anext(transfer, b""))
        raise FileError("InternalError", "The sandbox asked for a transfer that is not under way.")

    async def _open(self, request: FileRequest) -> FileReply:
        if not FILE_ID.fullmatch(request.name):
            raise FileError("NotFound", NOT_A_HANDLE)
        if request.name not in self.given:
            problem = "A tool can read only the files in its arguments, or in the results of its own calls."
            raise FileError("Forbidden", problem)
        handle = await self._store.find(request.name, self._owner)
        self._transfers[request.transfer] = self._store.read(handle)
        return FileReply(handle)

    def _create(self, request: FileRequest) -> FileReply:
        self._abandon_uploads()  # each holds megabytes of the worker's memory
        # Masked before it is cleaned, which could cut a secret in two, and after, which could join one.
        name = self._masked(clean_name(self._masked(request.name)))
        upload = _Upload(self._store, self._owner, name, self._masked(request.media_type), self._scrubber)
        self._transfers[request.transfer] = upload
        return FileReply()

    def _masked(self, text: str) -> str:
        return mask_result(self._scrubber.text(text))


class _Upload:
    """Hands the chunks that a sandbox pushes to the store, which pulls them."""

    def __init__(self, store: FileStore, owner: FileOwner, name: str, type: str, scrubber: Scrubber) -> None:
        self._name = name
        self._scrubber = scrubber
        self._chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._before = b""
        self._abandoned = False
        self._stored: asyncio.Task[Handle] = _storing.start(
            store.put(owner, name, type, self._taken_chunks())
        )
        # Once the call has ended, nobody is left to ask for the error.
        self._stored.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def write(self, chunk: bytes) -> None:
        """Returns once the store has taken the chunk, so that no more than one waits in memory."""
        window = self._before + chunk
        self._before = window[-_OVERLAP_BYTES:]
        # Masking would spoil a file without a word, so one that holds a secret is refused.
        if await asyncio.to_thread(self._holds_secret, window):
            self.abandon()
            raise FileError("Forbidden", _HOLDS_SECRET.format(self._name))
        self._chunks.put_nowait(chunk)
        taken = asyncio.create_task(self._chunks.join())
        try:
            await asyncio.wait([taken, self._stored], return_when="FIRST_COMPLETED")
        finally:
            taken.cancel()
        if self._stored.done():
            self._stored.result()

    async def commit(self) -> Handle:
        self._chunks.put_nowait(None)
        return await asyncio.shield(self._stored)

    def abandon(self) -> None:
        # An error, since cancelling would leave the parts of the upload in a bucket.
        self._abandoned = True
        self._chunks.put_nowait(None)

    def _holds_secret(self, data: bytes) -> bool:
        readings = [data, data.replace(b"\0", b"")] if b"\0" in data else [data]  # the second is for UTF-16
        return any(self._scrubber.binary(each) is not each for each in readings)

    async def _taken_chunks(self) -> AsyncIterator[bytes]:
        while (chunk := await self._chunks.get()) is not None:
            self._chunks.task_done()
            yield chunk
        if self._abandoned:
            raise FileError("Cancelled", "The file was not sent in full.")
