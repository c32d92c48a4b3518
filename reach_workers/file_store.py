"""Where files are kept between calls: a folder, or a bucket that speaks S3.

A file is two objects: its content under its id, and then its record under `ID.json`. Neither is ever
rewritten, and neither is in Redis, so files outlast an emptied one.
"""

import asyncio
import os
import re
import secrets
import shutil
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec
from msgspec import Struct

from reach_workers.calls import Call
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.events import Event
from reach_workers.file import (
    CHUNK_BYTES,
    FILE_ID,
    MOST_FILES,
    NOT_A_HANDLE,
    FileError,
    Handle,
    check_size,
    clean_name,
    clean_type,
    ids_in,
)
from reach_workers.ledger import Ledger
from reach_workers.logs import warn
from reach_workers.settings import Settings, create_once

if TYPE_CHECKING:
    from obstore.store import LocalStore, S3Store

LIFETIME_SECONDS = 86_400
_SWEEP_SECONDS = 300
_CHECKED_SECONDS = 2
_SPARE_DISK_BYTES = 256 << 20  # Redis and the audit may be on the same disk
_COUNTED_BYTES = 8 << 20  # how much of a file may be written before other processes learn of it
_BUCKET_URL = re.compile(r"(?i:s3)://(?:([^:@]+):([^@]+)@)?([\w.-]+)(?:/([^?@]*))?(?:\?([^@]*))?")
_URL_FORM = "a folder, or look like s3://KEY:SECRET@bucket/prefix?region=eu-west-1&endpoint=https://host"
_COPY_EXACTLY = " Copy the handle exactly as it was given."
_NOT_SHARED = (
    "Files cannot be passed, because the processes of this fleet do not all see the same store of files. "
    "Set REACH_FILES_URL to an S3 bucket, or to a folder that every worker, gateway and Redis client mounts."
)


class StoreUnavailable(Unavailable):
    """Its message names no host or folder, so a caller may read it."""


class FileOwner(NamedTuple):
    agent: str
    user: str | None = None

    @classmethod
    def of(cls, call: Call) -> "FileOwner":
        """Work that is handed off stays with the first agent, so files pass both ways."""
        return cls(call.chain[0] if call.chain else call.agent_id or "", call.user_id)


class _Record(Struct):
    handle: Handle
    owner: FileOwner


def expiry_of(file_id: str) -> int:
    """In seconds since 1970."""
    return int(file_id.split("_")[1], 16) + LIFETIME_SECONDS


class FileStore:
    """Its methods raise `FileError` or `Unavailable`.

    With a `ledger`, it first checks that the live workers have the same store.
    """

    def __init__(self, settings: Settings, ledger: Ledger | None = None) -> None:
        self._folder = settings.files_folder
        self._bucket = None if self._folder else _Bucket.read(settings.get("FILES_URL") or "")
        self._bucket_mark = f"s3://{self._bucket.name}/{self._bucket.prefix}" if self._bucket else ""
        self._is_default = not settings.get("FILES_URL")
        self._ledger = ledger
        self._checked_until = 0.0

    def announcement(self) -> tuple[str, str]:
        """For a worker's status: its folder, and the random mark by which others know that they share it."""
        if not self._folder:
            return "", self._bucket_mark
        with suppress(OSError):  # a fleet that passes no files needs no folder
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if not _mark_in(self._folder):
                create_once(self._folder / "mark", secrets.token_hex(8))
        return str(self._folder), _mark_in(self._folder)

    async def put(
        self, owner: FileOwner, name: str, type: str | None, chunks: AsyncIterable[bytes]
    ) -> Handle:
        """Nothing is stored if `chunks` raises."""
        objects = await self._objects()
        file_id, size = f"file_{int(time.time()):08x}_{secrets.token_hex(12)}", 0
        refusal: Exception | None = None
        share, kept = _DiskShare(self._folder, self._ledger, owner.agent), 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size, refusal
            try:
                async for chunk in chunks:
                    check_size(size := size + len(chunk))
                    await share.grow_to(size)
                    yield chunk
            except Exception as error:  # obstore would hand it back as one of its own
                refusal = error
                raise

        try:
            with _translated():
                await objects.put_async(file_id, counted(), max_concurrency=1)
                handle = Handle(file_id, clean_name(name), clean_type(type, clean_name(name)), size)
                await objects.put_async(f"{file_id}.json", msgspec.json.encode(_Record(handle, owner)))
                kept = size
        except Unavailable as error:
            raise refusal or error from None
        finally:
            await share.settle(kept)
        return handle

    async def upload(
        self,
        owner: FileOwner,
        name: str,
        type: str | None,
        chunks: AsyncIterable[bytes],
        person: str | None = None,
    ) -> Handle:
        """`put`, for a client or a `person`. It is audited, since no call records it."""
        handle = await self.put(owner, name, type, chunks)
        await self._audit("file_uploaded", _Record(handle, owner), person)
        return handle

    async def for_download(
        self, file_id: str, owner: FileOwner | Callable[[FileOwner], bool], person: str | None = None
    ) -> Handle:
        """`find`, for a client or a `person` who will get the content. It is audited first."""
        await self._audit("file_downloaded", record := await self._record(file_id, owner), person)
        return record.handle

    async def _audit(self, event: str, record: _Record, person: str | None) -> None:
        assert self._ledger
        catalog, (agent, user) = await self._ledger.catalog(), record.owner
        detail = msgspec.structs.asdict(record.handle) | {"agent_id": agent, "user_id": user}
        team = catalog.team_of_agent(agent) if catalog else ""
        await self._ledger.record(Event(event=event, actor=person, detail=detail, team=team))

    async def find(self, file_id: str, owner: FileOwner | Callable[[FileOwner], bool]) -> Handle:
        """`owner` is whose it must be, or a test of that. Another's file counts as absent."""
        return (await self._record(file_id, owner)).handle

    async def _record(self, file_id: str, owner: FileOwner | Callable[[FileOwner], bool]) -> _Record:
        if not FILE_ID.fullmatch(file_id):
            raise FileError("NotFound", NOT_A_HANDLE)
        if expiry_of(file_id) <= time.time():
            raise FileError("Expired", f"The file {file_id} has expired: files are kept for a day.")
        objects = await self._objects()
        with _translated(file_id):
            text = await (await objects.get_async(f"{file_id}.json")).bytes_async()
            record = msgspec.json.decode(bytes(text), type=_Record)
        if not (owner(record.owner) if callable(owner) else record.owner == owner):
            raise _absent(file_id)
        return record

    async def given_to(self, call: Call) -> tuple[tuple[Handle, ...], tuple[str, ...]]:
        """For an approver: the files that the call's arguments name, and why any others cannot be shown."""
        ids = ids_in(msgspec.json.encode(call.arguments))
        files, problems = [], []
        if len(ids) > MOST_FILES:
            return (), (f"The call names {len(ids):,} files, and may read only {MOST_FILES}.",)
        for file_id in ids:
            try:
                files.append(await self.find(file_id, FileOwner.of(call)))
            except FileError as error:
                problems.append(str(error).removesuffix(_COPY_EXACTLY))
            except Unavailable as error:
                return (), (f"The call's files cannot be shown. {error}",)
        return tuple(files), tuple(dict.fromkeys(problems))

    async def read(self, handle: Handle) -> AsyncGenerator[bytes]:
        """The content of a file that `find` gave."""
        objects = await self._objects()
        with _translated(handle.file):
            found = await objects.get_async(handle.file)
            if found.meta["size"] != handle.size:  # its host lost power before the disk had all of it
                raise FileError("NotFound", f"The file {handle.file} is damaged. Make it again.")
            async for chunk in found.stream(CHUNK_BYTES):
                yield chunk

    async def keep_sweeping(self) -> None:
        """Deletes what has expired. Any number of processes may do so."""
        folder = self._folder
        while True:
            with suppress(Unavailable), _translated():
                await (asyncio.to_thread(_sweep_folder, folder) if folder else self._sweep_bucket())
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _sweep_bucket(self) -> None:
        objects = self._opened
        async for page in objects.list(offset="file_", chunk_size=500):
            paths = [each["path"] for each in page]
            if expired := list(filter(_has_expired, paths)):
                with suppress(FileNotFoundError):  # another worker was quicker
                    await objects.delete_async(expired)
            if len(expired) < len(paths):  # names begin with the time, and are listed in order
                return

    async def _objects(self) -> "LocalStore | S3Store":
        if time.monotonic() > self._checked_until:
            workers = await self._ledger.workers() if self._ledger else []
            self._agree_with([each.files for each in workers if each.files])
            self._checked_until = time.monotonic() + _CHECKED_SECONDS
        with _translated():
            return self._opened

    def _agree_with(self, announced: list[tuple[str, str]]) -> None:
        if not self._folder:  # a pool that is given no bucket refuses files itself
            if announced and ("", self._bucket_mark) not in announced:
                raise FileError("Unavailable", _NOT_SHARED)
            return
        if not self._ledger:
            self.announcement()
        elif not announced:
            if not _mark_in(self._folder):  # so no worker has ever used it
                raise StoreUnavailable("No worker that takes files is running. Start one, and try again.")
        elif self._is_default and announced[0][0] and self._folder != Path(announced[0][0]):
            # A client may run in any folder of the workers' host.
            self._folder = Path(announced[0][0])
            vars(self).pop("_opened", None)
        if not (own := _mark_in(self._folder)) or any(mark != own for _, mark in announced):
            raise FileError("Unavailable", _NOT_SHARED)

    @cached_property
    def _opened(self) -> "LocalStore | S3Store":
        from obstore.store import LocalStore  # only now: most processes never see a file

        return self._bucket.open() if self._bucket else LocalStore(self._folder)


class _DiskShare:
    """An agent may hold no more of a disk than is still free, so it always leaves room for the others."""

    def __init__(self, folder: Path | None, ledger: Ledger | None, agent: str) -> None:
        self._folder, self._ledger, self._agent = folder, ledger, agent
        self._counted = self._held = self._next_count = 0  # `_held` is of all its files, `_counted` of this

    async def grow_to(self, size: int) -> None:
        if not self._folder:  # a bucket does not fill
            return
        if size >= self._next_count:
            await self.settle(size)
            self._next_count = size + _COUNTED_BYTES
        room = shutil.disk_usage(self._folder).free - _SPARE_DISK_BYTES
        if room < 0:
            raise StoreUnavailable("The disk that holds the fleet's files is nearly full.")
        if self._held - self._counted + size > room:
            raise FileError(
                "TooLarge",
                f"The files of the agent {self._agent!r} would take more of the disk than is left for "
                "others. There is room again as its files expire, a day after they were made.",
            )

    async def settle(self, size: int) -> None:
        if self._folder and self._ledger and size != self._counted:
            with suppress(Unavailable):  # a tool's finished work is not thrown away for want of a count
                more, self._counted = size - self._counted, size
                self._held = await self._ledger.count_file_bytes(self._agent, more, LIFETIME_SECONDS)


class _Bucket(NamedTuple):
    key: str
    secret: str
    name: str
    prefix: str
    options: dict[str, str]

    @classmethod
    def read(cls, url: str) -> "_Bucket":
        found = _BUCKET_URL.fullmatch(url)
        options = dict(parse_qsl(found[5] or "")) if found else {}
        endpoint = options.get("endpoint", "https://")
        if not found or options.keys() - {"region", "endpoint"} or not re.match("https?://", endpoint):
            raise ConfigError(f"REACH_FILES_URL must be {_URL_FORM}.")
        key, secret, name, prefix = (unquote(each or "") for each in found.groups()[:4])
        return cls(key, secret, name, prefix.strip("/"), options)

    def open(self) -> "S3Store":
        from obstore.store import S3Store

        def keys() -> dict[str, str | None]:
            return {"access_key_id": self.key, "secret_access_key": self.secret, "expires_at": None}

        return S3Store(
            self.name,
            prefix=self.prefix or None,
            config=self.options,  # type: ignore[arg-type]
            # As settings, the keys would be combined with an AWS_SESSION_TOKEN that is meant for a tool.
            credential_provider=keys if self.key else None,  # type: ignore[arg-type]
            client_options={
                "allow_http": self.options.get("endpoint", "").startswith("http:"),
                "timeout": timedelta(days=1),  # a download lasts as long as its reader takes
                "read_timeout": timedelta(seconds=60),
            },
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )


@contextmanager
def _translated(file_id: str | None = None) -> Iterator[None]:
    try:
        yield
    except (FileError, Unavailable):
        raise
    except Exception as error:  # noqa: BLE001 - obstore raises built-in errors of several kinds beside its own
        if file_id and isinstance(error, FileNotFoundError):
            raise _absent(file_id) from None
        warn(
            "file_store_failed", f"The store of files failed: {str(error).partition('Debug source')[0][:500]}"
        )
        raise StoreUnavailable(
            "The store of files cannot be used at the moment. The log has the cause."
        ) from None


def _absent(file_id: str) -> FileError:
    return FileError(
        "NotFound",
        f"There is no file {file_id} for this agent and user.{_COPY_EXACTLY}",
    )


def _mark_in(folder: Path) -> str:
    with suppress(OSError):
        return (folder / "mark").read_text()
    return ""


def _has_expired(name: str) -> bool:
    found = FILE_ID.match(name)
    return found is not None and expiry_of(found[0]) <= time.time()


def _sweep_folder(folder: Path) -> None:
    """Not through obstore, whose listing hides the drafts that a killed process has left."""
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if _has_expired(entry.name):
                Path(entry).unlink(missing_ok=True)
