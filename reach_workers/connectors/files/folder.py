"""The one folder that a `files` upstream may reach. These checks hold even without Landlock."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from reach_workers.errors import ConfigError, ToolError
from reach_workers.sandbox.file_rules import is_env_file, within

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder:
    def __init__(self, top: str, private: set[str]) -> None:
        self.top = Path(top).resolve()
        self._private = private
        if within(str(self.top), private):
            raise ConfigError(f"{top} belongs to Reach's own state, which no tool may reach.")
        if not self.top.is_dir():
            raise ConfigError(f"There is no folder {top}.")

    def locate(self, path: str) -> Path:
        """The real path, with every link followed. Raises `ToolError` if it is out of bounds."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        real = Path(os.path.realpath(self.top / path))
        if not real.is_relative_to(self.top):
            raise ToolError(f"{path!r} leads outside the folder. Give a path within it, such as notes/a.txt.")
        if self.is_closed(real):
            raise ToolError(f"{path!r} is closed to every tool: it may hold secrets.")
        return real

    def is_closed(self, real: Path) -> bool:
        names = real.parts[len(self.top.parts) :]
        return any(is_env_file(name.lower()) for name in names) or within(str(real), self._private)

    def shown(self, real: Path) -> str:
        """The path as a caller sees it."""
        return os.fsencode(real.relative_to(self.top)).decode(errors="replace")

    @contextmanager
    def entered(self, real: Path, *, create: bool = False) -> Iterator[int]:
        """Opens a folder that `locate` returned. No link is followed, in case one was put there since."""
        descriptor = os.open(self.top, _OPEN_FOLDER)
        try:
            for name in real.relative_to(self.top).parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=descriptor)
                above, descriptor = descriptor, os.open(name, _OPEN_FOLDER, dir_fd=descriptor)
                os.close(above)
            yield descriptor
        finally:
            os.close(descriptor)

    def open(self, real: Path) -> BinaryIO:
        """Opens a file that `locate` returned. Its type is checked first: opening a FIFO wakes its writer."""
        self.require_file(real, real.lstat())
        with self.entered(real.parent) as parent:
            descriptor = os.open(real.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            self.require_file(real, os.fstat(descriptor))
        except ToolError:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    def require_file(self, real: Path, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket, device or broken link"
            raise ToolError(f"{self.shown(real)!r} is {what}, not a file.")
        if status.st_nlink > 1 and any(_is_same(status, each) for each in self._private):
            raise ToolError(f"{self.shown(real)!r} is another name for a file that holds secrets.")


def _is_same(status: os.stat_result, path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(status, Path(path).stat())
    return False
