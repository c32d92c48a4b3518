"""Which files a sandbox may use.

Landlock has no deny rules. A granted folder with something private in it is therefore granted piece by
piece: it can be listed, and each of its other entries gets a rule of its own.
"""

# pathlib is too slow for a walk that every start waits for.
# ruff: noqa: PTH103, PTH110, PTH112, PTH113, PTH117, PTH118, PTH119, PTH120, PTH122, PTH123

import os
import site
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from os.path import realpath
from typing import Literal

from reach_workers.sandbox.protocol import Setup
from reach_workers.tls import CERTIFICATE_VARIABLES

Access = Literal["list", "read", "write"]

# Named one by one, because /etc and /proc as a whole hold other programs' credentials.
_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store /etc/alternatives /etc/ld.so.cache /etc/os-release
    /etc/hosts /etc/host.conf /etc/resolv.conf /etc/nsswitch.conf /etc/gai.conf /etc/services /etc/protocols
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/openssl.cnf
    /etc/localtime /etc/timezone /etc/locale.alias /etc/passwd /etc/group /etc/fonts /etc/mime.types
    /etc/httpd/mime.types /etc/httpd/conf/mime.types /etc/apache/mime.types /etc/apache2/mime.types
    /dev/random /dev/urandom /dev/zero /proc/self /proc/cpuinfo /proc/meminfo /proc/stat
    /sys/devices/system/cpu /sys/fs/cgroup
"""
_CODE_SUFFIXES = (".py", ".pyc", ".so")
_MAX_CODE_ENTRIES = 20_000  # a project folder may be someone's whole home folder
_MAX_GRANTED_ENTRIES = 500_000


class Grants:
    def __init__(self, setup: Setup) -> None:
        self.rules: list[tuple[str, Access]] = [("/dev/null", "write"), (realpath(setup.temp), "write")]
        self._private = private_paths(setup)
        root = realpath(setup.root)
        libraries = _library_folders()
        # The project may well lie inside a system folder, such as /usr/src/app.
        for path in libraries:
            self._grant(path, "read", self._private | {root} | _env_files(_entries(path)))
        self._grant_code(root, whole_packages=False)
        for path in _editable_paths():
            if path != root and (within(path, [root]) or not within(path, libraries)):
                self._grant_code(path, whole_packages=True, apart=root)
        for path in _program_paths(setup):
            self._grant(path, "read", self._private | {root} | _env_files(_entries(path)))
        grant = self._grant_folder if setup.spec.kind == "files" else self._grant_tree
        for path in setup.spec.read:
            grant(realpath(path), "read")
        for path in setup.spec.write:
            grant(realpath(path), "write")

    def _grant_folder(self, path: str, access: Access) -> None:
        """The connector of a `files` upstream refuses other .env files itself, so its folder stays whole."""
        self._grant(path, access, self._private)

    def _grant(self, path: str, access: Access, withheld: set[str]) -> None:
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

    def _grant_tree(self, path: str, access: Access, apart: Iterable[str] = ()) -> None:
        if access == "write" and not within(path, self._private):
            _create(path)
        if not (is_env_file(os.path.basename(path)) and os.path.isfile(path)):
            self._grant(path, access, {*self._private, *apart, *_env_files(self._walk(path))})

    def _walk(self, top: str) -> Iterator[os.DirEntry[str]]:
        folders, seen = [top], 0
        while folders:
            entries = _entries(folders.pop())
            if (seen := seen + len(entries)) > _MAX_GRANTED_ENTRIES:
                raise OSError(
                    f"{top} holds over {_MAX_GRANTED_ENTRIES:,} files, too many to search for .env files. "
                    "Name smaller folders in `paths`."
                )
            folders += (e.path for e in entries if e.is_dir(follow_symlinks=False))
            yield from entries

    def _grant_code(self, top: str, *, whole_packages: bool, apart: str = "") -> None:
        """What `import` can reach from `top`, nearest first. An installed package gets its data files too."""
        self.rules.append((top, "list" if os.path.isdir(top) else "read"))
        folders, seen = deque([top]), 0
        while folders and seen < _MAX_CODE_ENTRIES:
            folder = folders.popleft()
            if folder == apart or within(folder, self._private):
                continue
            if whole_packages and os.path.exists(os.path.join(folder, "__init__.py")):
                self._grant_tree(folder, "read", [apart])
                continue
            entries = _entries(folder)
            seen += len(entries)
            folders += (entry.path for entry in entries if _may_hold_code(entry))
            if whole_packages and folder == top:
                self.rules += ((entry.path, "read") for entry in entries if _belongs_to_a_package(entry))
            self.rules += ((e.path, "read") for e in entries if _is_code(e) and e.path not in self._private)


def private_paths(setup: Setup) -> set[str]:
    paths = [*setup.private, os.path.join(setup.root, ".env")]
    # Some people call their virtual environment ".env".
    return {realpath(path) for path in paths} - {realpath(sys.prefix)}


def is_env_file(name: str) -> bool:
    return name == ".env" or name.startswith(".env.")


def _env_files(entries: Iterable[os.DirEntry[str]]) -> set[str]:
    return {realpath(entry.path) for entry in entries if is_env_file(entry.name) and entry.is_file()}


def _library_folders() -> set[str]:
    python = [sys.prefix, sys.base_prefix, os.path.join(sys.prefix, "pyvenv.cfg"), *site.getsitepackages()]
    named = [os.environ.get(name, "") for name in ("PATH", *CERTIFICATE_VARIABLES)]
    paths = [*_SYSTEM.split(), *python, *os.pathsep.join(named).split(os.pathsep)]
    return {realpath(path) for path in paths if os.path.isabs(path)} - {"/"}


def _program_paths(setup: Setup) -> set[str]:
    """What the command of an MCP server needs in order to run."""
    if setup.spec.kind != "mcp" or "command" not in setup.spec.config:
        return set()
    from reach_workers.connectors.mcp.program import Program

    return Program(setup.spec.config["command"], setup.root).needs()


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
    """A rule needs something to hold on to. A missing path with a suffix is taken for a file."""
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


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)
