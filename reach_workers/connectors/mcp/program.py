"""Where a server's program is, and which files it needs in order to run: code, never data."""

import os
import shutil
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from reach_workers.connectors.mcp.spec import InstalledPackage
from reach_workers.sandbox.system_files import conda_paths

_CODE = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_MAX_NEIGHBOURS = 5000  # a script may lie in someone's home folder
_MAX_INTERPRETERS = 4


class Program:
    def __init__(self, command: Sequence[str], root: str, package: InstalledPackage | None = None) -> None:
        self._command, self._root, self._package = command, Path(root), package
        own = [self._root / "node_modules/.bin", self._root / ".venv/bin", Path(sys.executable).parent]
        own[:0] = [self._root / package.programs] if package else []
        self.search_path = os.pathsep.join([*map(str, own), os.environ.get("PATH", os.defpath)])

    def find(self, name: str) -> str | None:
        """Links are not followed: a virtual environment is recognised by the path that Python is run by."""
        wanted = str(self._root / name) if "/" in name else name
        return shutil.which(wanted, path=self.search_path)

    def files(self) -> list[Path]:
        """The program, and the scripts among its arguments."""
        program = self.find(self._command[0])
        scripts = [self._root / word for word in self._command[1:] if word.endswith(_CODE)]
        return [path for path in [*map(Path, filter(None, [program])), *scripts] if os.path.isfile(path)]  # noqa: PTH113

    def needs(self) -> set[str]:
        """Real paths, to be read and executed."""
        if self._package:
            # Its links and `#!` lines are not followed: an install script could point one at any file.
            outside = Program([self._package.interpreter, *self._command[1:]], str(self._root))
            return outside.needs() | {str((self._root / self._package.folder).resolve())}
        paths = [*_packages(self._root)]
        for file in self.files():
            for each in islice(self._interpreters(file), _MAX_INTERPRETERS):
                paths += _surroundings(each)
        return {str(path.resolve()) for path in paths if path.exists()}

    def _interpreters(self, file: Path) -> Iterator[Path]:
        """The file, then whatever its `#!` line names, and so on."""
        found: str | None = str(file)
        while found:
            yield Path(found)
            words = [word for word in _shebang(Path(found)) if not word.startswith("-")]
            names = [word for word in words if Path(word).name != "env"]
            found = self.find(names[0]) if names else None


def _shebang(file: Path) -> list[str]:
    with suppress(OSError), file.open("rb") as opened:
        line = opened.readline(1024)
        return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return []


def _surroundings(file: Path) -> Iterator[Path]:
    real = file.resolve()
    yield real
    yield from map(Path, conda_paths(str(real.parent)))
    for prefix in (file.parent.parent, real.parent.parent):
        if (prefix / "pyvenv.cfg").is_file():
            yield prefix
    if packages := [folder for folder in real.parents if folder.name == "node_modules"]:
        yield packages[-1]
    elif real.name.endswith(_CODE):
        yield from _code_beside(real)
        for folder in real.parents:
            yield from _packages(folder)
    elif real.parent.name == "bin" and not _shebang(real):
        yield real.parent.parent / "lib"  # of a Python or Node that is installed outside /usr


def _packages(folder: Path) -> list[Path]:
    return [folder / "node_modules", folder / "package.json"]


def _code_beside(script: Path) -> Iterator[Path]:
    folders, left = deque([script.parent]), _MAX_NEIGHBOURS
    while folders and left > 0:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in islice(entries, left):
                left -= 1
                if entry.name.startswith(".") or entry.name == "node_modules" or entry.is_symlink():
                    continue
                if entry.is_dir():
                    folders.append(Path(entry.path))
                elif entry.name.endswith(_CODE):
                    yield Path(entry.path)
