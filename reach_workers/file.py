"""`File`, which a tool takes or returns, and the `Handle` that stands for one in arguments and results."""

import os
import re
import stat
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, BinaryIO, Self

from msgspec import Struct

from reach_workers.calls import ErrorType
from reach_workers.errors import ToolError

MAX_FILE_BYTES = 1 << 30
MOST_FILES = 500  # that one call may read and store
CHUNK_BYTES = 1 << 19
ANY_TYPE = "application/octet-stream"
# The time at which it was stored, then 96 random bits.
FILE_ID = re.compile(r"file_[0-9a-f]{8}_[0-9a-f]{24}")
# In the `_meta` of a blob whose bytes have also been stored as a file.
META_KEY = "reach/file"
HOW_TO_PASS = "A file's handle, as a tool or an upload gave it: the text that begins with file_."
NOT_A_HANDLE = "That is not a file's handle. Copy the text that begins with file_ exactly as it was given."

_QUOTED_ID = re.compile(f'"({FILE_ID.pattern})"'.encode())
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,63}/[a-z0-9][a-z0-9.+_-]{0,126}")
_NAME_BYTES = 200

Source = bytes | bytearray | str | os.PathLike[str] | IO[Any] | Iterable[bytes] | Iterable[str]


class FileError(ToolError):
    """A file cannot be stored or read, and trying again will not help."""

    def __init__(self, kind: ErrorType, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Handle(Struct, frozen=True):
    """A stored file. `file` is its id, which is all that an argument needs."""

    file: str
    name: str
    type: str
    size: int


# The files of the call whose arguments are being converted, by id, or why one could not be fetched.
received: ContextVar[Mapping[str, "File | Exception"]] = ContextVar("received")


class File:
    """Content with a name and a media type, which goes from tool to tool without passing through a model.

    `source` is a path, bytes, an open file or an iterable of chunks. It may be closed or deleted afterwards.
    """

    handle: Handle | None = None  # once it is stored

    def __init__(self, source: Source, name: str | None = None, type: str | None = None) -> None:
        self._path: Path | None = None
        self._content: bytes | int  # or a descriptor
        if isinstance(source, bytes | bytearray | memoryview):
            self._content = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self._path = Path(source).absolute()
            self._content = _opened(self._path)
        else:
            self._content = _spooled(source)
        if isinstance(self._content, int):
            weakref.finalize(self, os.close, self._content)
        own_name = getattr(self._path or source, "name", None)
        # Kept for masking, which would miss a secret that cleaning has cut at a slash.
        self.given_name = name or (own_name if isinstance(own_name, str) else "")
        self.type = clean_type(type or getattr(source, "type", None), self.name)

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.type}, {size_text(self.size)}>"

    @property
    def name(self) -> str:
        return clean_name(self.given_name)

    @name.setter
    def name(self, name: str) -> None:
        self.given_name = name

    @property
    def size(self) -> int:
        return len(self._content) if isinstance(self._content, bytes) else os.fstat(self._content).st_size

    @property
    def path(self) -> Path:
        """Where a program can read it. The copy that a tool was given goes when its call ends."""
        if self._path is None:
            raise ValueError("This File was not made from a path, so it has none. Use read_bytes().")
        return self._path

    def __fspath__(self) -> str:
        return str(self.path)

    def open(self) -> BinaryIO:
        from io import BytesIO

        return self._path.open("rb") if self._path else BytesIO(self.read_bytes())

    def read_bytes(self) -> bytes:
        return b"".join(self.chunks())

    def read_text(self, encoding: str | None = None) -> str:
        """UTF-8, unless a byte-order mark says UTF-16. Every line ends in a line feed."""
        data = self.read_bytes()
        encoding = encoding or ("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        try:
            return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError as error:
            problem = f"{self.name} is not text in {error.encoding}: see byte {error.start}."
            raise FileError("ToolError", problem) from None

    def chunks(self) -> Iterator[bytes]:
        content, at = self._content, 0
        while chunk := (
            content[at : at + CHUNK_BYTES]
            if isinstance(content, bytes)
            else os.pread(content, CHUNK_BYTES, at)
        ):
            at += len(chunk)
            yield chunk

    async def stream(self) -> AsyncIterator[bytes]:
        """The chunks, for an asynchronous client to send."""
        for chunk in self.chunks():
            yield chunk

    def __deepcopy__(self, memo: Any) -> Self:
        """A copy would outlive the descriptor, and then read whatever was opened next under its number."""
        return self

    def __copy__(self) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        as_it_is = core_schema.plain_serializer_function_ser_schema(lambda file: file)
        return core_schema.no_info_plain_validator_function(
            _received_file, metadata={"reach_file": True}, serialization=as_it_is
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": f"^{FILE_ID.pattern}$"}


def _received_file(value: Any) -> File:
    found = value if isinstance(value, File) else received.get({}).get(id_in(value) or "")
    if not isinstance(found, File):
        raise ValueError(str(found or HOW_TO_PASS))
    return found


def _opened(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileError("ToolError", f"{path.name!r} is a folder, a pipe or a device, not a file.")
    return descriptor


def _spooled(source: Any) -> int:
    """Copied at once, since a `with` block will have closed the source by the time the file is stored."""
    from tempfile import TemporaryFile

    if hasattr(source, "read"):
        with suppress(AttributeError, OSError):  # such as a pipe
            source.seek(0)
        read = source.read
        source = iter(lambda: read(CHUNK_BYTES) or None, None)
    with TemporaryFile() as spool:
        for chunk in source:
            spool.write(chunk.encode() if isinstance(chunk, str) else chunk)
            check_size(spool.tell())
        return os.dup(spool.fileno())


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise FileError(
            "TooLarge", f"A file may have at most {MAX_FILE_BYTES >> 30} GiB, and this is larger."
        )


def clean_name(name: str) -> str:
    """One part of a path, without the characters that could disguise it in a page or a terminal."""
    last = re.split(r"[/\\]", name[-4096:])[-1]
    visible = "".join(each for each in " ".join(last.split()) if each.isprintable()).strip()
    if len(visible.encode()) > _NAME_BYTES:
        ending = Path(visible).suffix[:12]
        visible = visible.encode()[: _NAME_BYTES - len(ending.encode())].decode(errors="ignore") + ending
    return visible if visible.strip(".") else "file"


def clean_type(given: str | None, name: str) -> str:
    """Without parameters. Where none is given, or it says nothing, the name's ending decides."""
    from mimetypes import types_map  # the built-in table alone, so that every process agrees

    media_type = (given or "").partition(";")[0].strip().lower()
    if media_type != ANY_TYPE and _MEDIA_TYPE.fullmatch(media_type):
        return media_type
    ending = Path(name).suffix.lower()
    return _OTHER_TYPES.get(ending) or types_map.get(ending, ANY_TYPE)


_OFFICE = "application/vnd.openxmlformats-officedocument"
# Common ones that some versions of Python lack.
_OTHER_TYPES = {
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".gz": "application/gzip",
    ".md": "text/markdown",
    ".webp": "image/webp",
}


def id_in(value: Any) -> str | None:
    """The id, given it alone, a handle, or a blob that was also stored as a file."""
    if isinstance(value, dict) and isinstance(meta := value.get("_meta"), dict):
        value = meta.get(META_KEY)
    if isinstance(value, dict) and value.keys() <= set(Handle.__struct_fields__):
        value = value.get("file")
    return value if isinstance(value, str) and FILE_ID.fullmatch(value) else None


def ids_in(json: bytes) -> list[str]:
    """The ids that are whole strings in the JSON. These are the files that a call was given."""
    return [each.decode() for each in dict.fromkeys(_QUOTED_ID.findall(json))]


def size_text(count: int) -> str:
    if count < 1024:
        return f"{count} bytes"
    return f"{count / 1024:.0f} KB" if count < 1 << 20 else f"{count / (1 << 20):.1f} MB"
