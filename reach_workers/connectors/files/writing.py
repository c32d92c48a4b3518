"""`write`: a reader sees the old content or the new, never a part."""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from reach_workers.connectors.files.folder import Folder
from reach_workers.connectors.files.patience import Patience
from reach_workers.errors import ToolError


def write(folder: Folder, patience: Patience, path: str, content: str) -> Any:
    real, data = folder.locate(path), content.encode()
    if path.endswith("/"):
        raise ToolError(f"{path!r} names a folder. Give the path of a file.")
    mode = _mode_to_keep(folder, real)
    with folder.entered(real.parent, create=True) as parent:
        draft = f".reach-{secrets.token_hex(8)}.tmp"
        try:
            _save(data, draft, parent, mode)
            os.replace(draft, real.name, src_dir_fd=parent, dst_dir_fd=parent)
        except OSError:
            with suppress(OSError):
                os.unlink(draft, dir_fd=parent)
            raise
        with suppress(OSError):  # the file is in place, and some file systems cannot sync a folder
            os.fsync(parent)
    return {"path": folder.shown(real), "size": len(data), "created": mode is None}


def _mode_to_keep(folder: Folder, real: Path) -> int | None:
    try:
        status = real.lstat()
    except FileNotFoundError:
        return None
    folder.require_file(real, status)
    if not status.st_mode & 0o222:  # renaming over it would succeed
        raise ToolError(f"{folder.shown(real)!r} is read-only.")
    return stat.S_IMODE(status.st_mode) & 0o777


def _save(data: bytes, name: str, parent: int, mode: int | None) -> None:
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent)
    with os.fdopen(descriptor, "wb") as file:
        if mode is not None:
            os.fchmod(descriptor, mode)
        file.write(data)
        file.flush()
        os.fsync(descriptor)
