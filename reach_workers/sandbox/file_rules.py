"""Which files a sandbox may use. `confinement` hands these rules to the kernel."""

# This module uses os.path: pathlib is too slow for a walk of folders that every cold start waits for.
# ruff: noqa: PTH103, PTH110, PTH112, PTH113, PTH118, PTH119, PTH120, PTH122, PTH123, PTH202
import os
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from os.path import realpath
from typing import Literal

from reach_workers.sandbox.protocol import Setup
from reach_workers.sandbox.system_files import system_paths

Access = Literal["list", "read", "write"]

_CODE_SUFFIXES = (".py", ".pyc", ".so")
_EXAMPLE_WORDS = frozenset(("example", "sample", "template", "dist", "tmpl", "tpl"))
_CREDENTIAL_ENDINGS = (".env", ".key", ".pem", ".p12", ".pfx")
_DATABASE_ENDINGS = (".db", ".sqlite", ".sqlite3", "-wal", "-shm", "-journal")
_SQLITE_HEADER = b"SQLite format 3\0"
_SMALLEST_SQLITE_PAGE = 512
_MAX_CODE_ENTRIES = 20_000  # a project folder may be someone's whole home folder
_MAX_GRANTED_ENTRIES = 500_000


class FileRules:
    """The paths that a sandbox may use, in `rules`.

    Landlock can only allow, never deny. So a folder that holds something private is allowed piece by piece:
    it can be listed, and each of its other entries gets a rule of its own.
    """

    def __init__(self, setup: Setup, program_paths: Iterable[str], runtime_hides_env_files: bool) -> None:
        self.rules: list[tuple[str, Access]] = [("/dev/null", "write"), (realpath(setup.temp), "write")]
        spec, root = setup.spec, realpath(setup.root)
        self._root, self._private = root, private_paths(setup)
        # A tool that may write the whole project does not own it.
        self._reserved = {path for path in map(realpath, spec.reserved) if not within(root, [path])}
        self._whole: set[str] = set()  # folders of data from which nothing is withheld
        libraries = system_paths()
        # The project may well lie inside a system folder, such as /usr/src/app.
        for path in [*libraries, *program_paths]:
            self._grant(path, "read", self._private | {root} | _env_files(_entries(path)))
        is_python_tool = spec.kind == "python"
        if is_python_tool and spec.code:
            self._grant_data(realpath(spec.code.folder))
        self._grant_code(root, with_data=is_python_tool)
        in_project = [path for path in libraries - {root} if within(path, [root])]  # such as its .venv
        for path in _editable_paths():
            if path != root and not within(path, in_project if within(path, [root]) else libraries):
                self._grant_code(path, with_data=True)
        grant = self._grant_folder if runtime_hides_env_files else self._grant_tree
        for path in spec.read:
            grant(realpath(path), "read")
        for path in spec.write:
            grant(realpath(path), "write")

    def _grant_folder(self, path: str, access: Access) -> None:
        """Without a search for .env files, each of which would stop new files being made beside it."""
        self._grant(path, access, self._private)

    def _grant(self, path: str, access: Access, withheld: Collection[str]) -> None:
        """Allows `path`, except for the `withheld` paths in it."""
        if path in withheld or within(path, self._private):
            return
        prefix = os.path.join(path, "")
        if not (inside := {each for each in withheld if each.startswith(prefix)}) or os.path.isfile(path):
            self.rules.append((path, access))
            return
        self.rules.append((path, "list"))
        for entry in _entries(path):
            if not entry.is_symlink():  # what a link leads to has its own rules
                self._grant(entry.path, access, inside)

    def _grant_tree(self, path: str, access: Access, excluded: Iterable[str] = ()) -> None:
        """Allows `path`, except for the .env files at any depth in it."""
        if access == "write" and not within(path, self._private):
            _create(path)
        if not (is_env_file(os.path.basename(path)) and os.path.isfile(path)):
            self._grant(path, access, {*self._private, *excluded, *_env_files(_walk(path))})

    def _grant_data(self, top: str) -> None:
        """Allows the registry folder or a package of the project, except for what may be someone else's.

        File by file, since a rule for a folder would also allow a database that is created in it later.
        """
        withheld, folders, seen = self._private | self._reserved, deque([top]), 0
        if within(top, withheld):
            return
        files = []
        while folders and seen < _MAX_CODE_ENTRIES:
            entries = _entries(folders.popleft())
            seen += len(entries)
            withheld |= _env_files(entries)
            for entry in entries:
                if entry.path in withheld or entry.is_symlink():
                    continue
                if _is_hidden(entry.name) or entry.name == "node_modules":
                    withheld.add(entry.path)
                elif entry.is_dir():
                    folders.append(entry.path)
                elif entry.name.lower().endswith(_CREDENTIAL_ENDINGS) or is_database(entry.path):
                    withheld.add(entry.path)
                else:
                    files.append(entry.path)
        withheld.update(folders)  # those that were not searched
        self.rules.append((top, "list"))
        self.rules += ((path, "read") for path in files if path not in withheld)
        if not any(within(path, [top]) for path in withheld):
            self._whole.add(top)

    def _grant_code(self, top: str, *, with_data: bool) -> None:
        """Allows the code that `import` can reach from `top` and, `with_data`, the files of its packages."""
        self.rules.append((top, "list" if os.path.isdir(top) else "read"))
        folders, seen = deque([(top, with_data)]), 0
        while folders and seen < _MAX_CODE_ENTRIES:
            folder, wants_data = folders.popleft()
            if folder == self._root != top or within(folder, self._private):
                continue
            # A project that is itself a package would otherwise be open as a whole.
            if wants_data and folder != self._root and os.path.exists(os.path.join(folder, "__init__.py")):
                if not within(folder, [self._root]):
                    self._grant_tree(folder, "read", [self._root, *self._reserved])
                    continue
                self._grant_data(folder)
                wants_data = False
            if folder in self._whole:
                continue
            entries = _entries(folder)
            seen += len(entries)
            folders += ((entry.path, wants_data) for entry in entries if _may_hold_code(entry))
            if with_data and folder == top:
                self.rules += ((entry.path, "read") for entry in entries if _belongs_to_a_package(entry))
            self.rules += ((e.path, "read") for e in entries if _is_code(e) and e.path not in self._private)


def private_paths(setup: Setup) -> set[str]:
    """What no tool may read: the project's `.env`, the state folder and the files of secrets."""
    paths = [*setup.private, os.path.join(setup.root, ".env")]
    # Some people call their virtual environment ".env".
    return {realpath(path) for path in paths} - {realpath(sys.prefix)}


def is_env_file(name: str) -> bool:
    """Not one such as `.env.example`, which is written to be shared."""
    return name == ".env" or (name.startswith(".env.") and _EXAMPLE_WORDS.isdisjoint(name.lower().split(".")))


def is_database(path: str) -> bool:
    """Whether it is SQLite's. An upstream names its database in a secret, so any one may be an upstream's."""
    if path.endswith(_CODE_SUFFIXES):
        return False
    if path.lower().endswith(_DATABASE_ENDINGS):
        return True
    try:
        if (size := os.path.getsize(path)) == 0 or size % _SMALLEST_SQLITE_PAGE:
            return False
        with open(path, "rb") as file:
            return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    except OSError:
        return True


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder.rstrip('/')}/") for folder in folders)


def _is_hidden(name: str) -> bool:
    # Kubernetes keeps the files of a ConfigMap in a folder whose name starts with two dots.
    is_ordinary = name.startswith("..") or name == ".libs" or name.startswith(".env.")
    return is_env_file(name) or (name.startswith(".") and not is_ordinary)


def _walk(top: str) -> Iterator[os.DirEntry[str]]:
    # Nobody can put a file in /proc, and the folders of a process that has ended cannot be listed.
    folders, seen = [] if within(top, ["/proc"]) else [top], 0
    while folders:
        entries = _entries(folders.pop())
        if (seen := seen + len(entries)) > _MAX_GRANTED_ENTRIES:
            raise OSError(
                f"{top} holds over {_MAX_GRANTED_ENTRIES:,} files, too many to search for .env files. "
                "Name smaller folders in `paths`."
            )
        folders += (e.path for e in entries if e.is_dir(follow_symlinks=False))
        yield from entries


def _env_files(entries: Iterable[os.DirEntry[str]]) -> set[str]:
    return {realpath(entry.path) for entry in entries if is_env_file(entry.name) and entry.is_file()}


def _editable_paths() -> set[str]:
    # Most build tools add a folder to `sys.path`; setuptools may install a finder with a map instead.
    finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
    mapped = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
    paths = [*sys.path, *mapped, *(f"{path}.py" for path in mapped)]
    return {realpath(path) for path in paths if os.path.exists(path)}


def _may_hold_code(entry: os.DirEntry[str]) -> bool:
    importable = entry.name.isidentifier() and entry.name != "node_modules"
    return (
        importable
        and entry.is_dir(follow_symlinks=False)
        and not os.path.exists(os.path.join(entry.path, "pyvenv.cfg"))
    )


def _belongs_to_a_package(entry: os.DirEntry[str]) -> bool:
    """Libraries read their own version as they are imported, and wheels keep C libraries beside them."""
    return entry.name.endswith((".dist-info", ".egg-info", ".libs")) and not entry.is_symlink()


def _is_code(entry: os.DirEntry[str]) -> bool:
    named_as_code = entry.name.endswith(_CODE_SUFFIXES) and not entry.name.startswith(".")
    return named_as_code and entry.is_file(follow_symlinks=False)


def _create(path: str) -> None:
    """Landlock can allow only a path that exists. A missing one with a suffix is taken for a file."""
    if os.path.exists(path):
        return
    is_file = bool(os.path.splitext(path)[1])
    os.makedirs(os.path.dirname(path) if is_file else path, exist_ok=True)
    if is_file:
        open(path, "a").close()


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []  # on any other error the start fails, or a .env file could go unnoticed and be granted
