"""The client's end of a download: where the bytes go."""

import os
import secrets
from collections.abc import AsyncIterable
from pathlib import Path
from typing import IO

from reach_workers.file import FileError, clean_name

Destination = str | os.PathLike[str] | IO[bytes]


async def save(name: str, chunks: AsyncIterable[bytes], to: Destination) -> Path | None:
    """The path holds all of the content, or what it held before."""
    if not isinstance(to, str | os.PathLike):
        async for chunk in chunks:
            to.write(chunk)
        return None
    path = _path_for(name, to)
    if not path.parent.is_dir():
        raise FileError("NotFound", f"There is no folder {path.parent}.")
    draft = path.with_name(f".reach-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            await save(name, chunks, file)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _path_for(name: str, to: str | os.PathLike[str]) -> Path:
    if not (Path(to).is_dir() or os.fspath(to).endswith("/")):
        if Path(to).exists() and not Path(to).is_file():  # renaming would replace it, not write to it
            raise FileError("Conflict", f"{os.fspath(to)} is a device or a pipe. Open it, and pass that.")
        return Path(to).resolve()
    # A tool or a model chose the name, so it must neither replace a file nor become one such as `.env`.
    path = Path(to, clean_name(name).lstrip("."))
    if os.path.lexists(path):
        raise FileError("Conflict", f"{path} exists already. To replace it, give that path in full.")
    return path
