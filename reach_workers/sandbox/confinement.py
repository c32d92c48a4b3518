"""What a sandbox may reach, and how the kernel is told to enforce it.

`confine` drops all capabilities, applies Landlock rules for files, TCP ports and signals, and limits memory.
`FileRules` works out the paths for those rules.
"""

import contextlib
import ctypes
import ctypes.util

# This module uses os.path: pathlib is too slow for a walk of folders that every cold start waits for.
# ruff: noqa: PTH103, PTH110, PTH112, PTH113, PTH117, PTH118, PTH119, PTH120, PTH122, PTH123
import os
import resource
import site
import stat
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from os.path import realpath
from typing import TYPE_CHECKING, Any, Literal

from reach_workers.errors import ConfigError
from reach_workers.proxies import Proxies
from reach_workers.sandbox.network.rules import NetworkRules
from reach_workers.sandbox.protocol import Setup
from reach_workers.tls import CERTIFICATE_VARIABLES

if sys.platform == "linux" or TYPE_CHECKING:
    import py_landlock as landlock
if TYPE_CHECKING:
    from reach_workers.sandbox.runtime import Runtime

_SINCE_LANDLOCK_VERSION = {"files": 1, "ports": 4, "signals": 6}
_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_NO_NEW_PRIVS = 38
_DNS_PORT = 53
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


class NotConfined(ConfigError):
    """Code that is not ours was about to run where the kernel cannot confine it."""

    def __init__(self) -> None:
        super().__init__(
            "This kernel cannot confine files (it has no Landlock), so Python tools, summary functions and "
            "stdio MCP servers are not run: they could read every secret of the worker. Use Linux 5.13 or "
            "later with Landlock allowed, or set REACH_UNCONFINED=1 to accept that risk."
        )


def in_force() -> list[str]:
    """What this kernel confines, of: files, ports, signals, capabilities, memory."""
    if sys.platform != "linux":
        return []
    version = _landlock_version()
    by_landlock = [name for name, since in _SINCE_LANDLOCK_VERSION.items() if version >= since]
    return [*by_landlock, "capabilities", "memory"]


def confines_files() -> bool:
    return "files" in in_force()


def require_confinement(setup: Setup) -> None:
    """Call this before running any code or program that the registry names."""
    if not (setup.unconfined or confines_files()):
        raise NotConfined


def confine(setup: Setup, runtime: "type[Runtime[Any]]") -> None:
    """Restricts this process and its children for good. It misses threads that already run."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold the secrets
    if sys.platform != "linux":
        return
    _drop_capabilities()
    if version := _landlock_version():
        files = FileRules(setup, runtime.program_paths(setup), runtime.hides_env_files)
        _apply_landlock(files, NetworkRules(setup.spec.network), landlock.ABIVersion(version))
    _limit_memory(setup.spec.memory_mb << 20)


def _drop_capabilities() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    # Without NO_NEW_PRIVS, root would get its capabilities back by starting any program.
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.capset(header, none):
        raise OSError(ctypes.get_errno(), "The sandbox could not drop its capabilities")


def _limit_memory(size: int) -> None:
    # Not RLIMIT_AS: Node, Go and the JVM reserve far more address space than they use.
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling != resource.RLIM_INFINITY:
        size = min(size, ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))


@cache
def _landlock_version() -> int:
    """0 if the kernel has none."""
    # py-landlock finds libc by running a program. Where that fails, as in a slim image, it reports that there
    # is no Landlock. So it is given the library's name, which musl answers to as well.
    lookup, ctypes.util.find_library = ctypes.util.find_library, lambda name: "libc.so.6"
    try:
        return landlock.get_abi_version()
    except landlock.LandlockError:
        return 0
    finally:
        ctypes.util.find_library = lookup


def _apply_landlock(files: "FileRules", network: NetworkRules, version: "landlock.ABIVersion") -> None:
    ports = network.ports()
    handled = landlock.RulesetAttr()
    handled.handled_access_fs = landlock.abi.get_supported_fs(version)
    handled.handled_access_net = 0 if ports is None else landlock.abi.get_supported_net(version)
    handled.scoped = landlock.abi.get_supported_scope(version)
    ruleset = landlock.create_ruleset(handled)
    _allow_paths(ruleset, files.rules, handled.handled_access_fs)
    if ports and handled.handled_access_net:
        # A long DNS answer comes over TCP.
        for port in {*ports, *Proxies(os.environ).ports(), _DNS_PORT}:
            landlock.add_rule(ruleset, landlock.NetPortAttr(landlock.AccessNet.CONNECT_TCP, port))
    landlock.restrict_self(ruleset, None)
    os.close(ruleset)


def _allow_paths(ruleset: "landlock.RulesetFd", rules: list[tuple[str, Access]], handled: int) -> None:
    fs = landlock.AccessFs
    rights = {
        "list": int(fs.READ_DIR),
        "read": int(fs.READ_DIR | fs.READ_FILE | fs.EXECUTE),
        "write": handled & ~int(fs.MAKE_CHAR | fs.MAKE_BLOCK | fs.IOCTL_DEV),
    }
    for_files = int(fs.READ_FILE | fs.WRITE_FILE | fs.EXECUTE | fs.TRUNCATE)
    for path, access in rules:
        with contextlib.suppress(OSError):  # what is missing or closed to this user needs no rule
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            if allowed := rights[access] & (handled if is_folder else for_files):
                landlock.add_rule(ruleset, landlock.PathBeneathAttr(allowed, descriptor))
            os.close(descriptor)


class FileRules:
    """The paths that a sandbox may use, in `rules`.

    Landlock can only allow, never deny. So a folder that holds something private is allowed piece by piece:
    it can be listed, and each of its other entries gets a rule of its own.
    """

    def __init__(self, setup: Setup, program_paths: Iterable[str], runtime_hides_env_files: bool) -> None:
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
                self._grant_code(path, whole_packages=True, excluded=root)
        for path in program_paths:
            self._grant(path, "read", self._private | {root} | _env_files(_entries(path)))
        grant = self._grant_folder if runtime_hides_env_files else self._grant_tree
        for path in setup.spec.read:
            grant(realpath(path), "read")
        for path in setup.spec.write:
            grant(realpath(path), "write")

    def _grant_folder(self, path: str, access: Access) -> None:
        """Without a search for .env files, each of which would stop new files being made beside it."""
        self._grant(path, access, self._private)

    def _grant(self, path: str, access: Access, withheld: set[str]) -> None:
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
            self._grant(path, access, {*self._private, *excluded, *_env_files(self._walk(path))})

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

    def _grant_code(self, top: str, *, whole_packages: bool, excluded: str = "") -> None:
        """Allows the code that `import` can reach from `top` and, with `whole_packages`, its data files."""
        self.rules.append((top, "list" if os.path.isdir(top) else "read"))
        folders, seen = deque([top]), 0
        while folders and seen < _MAX_CODE_ENTRIES:
            folder = folders.popleft()
            if folder == excluded or within(folder, self._private):
                continue
            if whole_packages and os.path.exists(os.path.join(folder, "__init__.py")):
                self._grant_tree(folder, "read", [excluded])
                continue
            entries = _entries(folder)
            seen += len(entries)
            folders += (entry.path for entry in entries if _may_hold_code(entry))
            if whole_packages and folder == top:
                self.rules += ((entry.path, "read") for entry in entries if _belongs_to_a_package(entry))
            self.rules += ((e.path, "read") for e in entries if _is_code(e) and e.path not in self._private)


def private_paths(setup: Setup) -> set[str]:
    """What no tool may read: the project's `.env`, the state folder and the files of secrets."""
    paths = [*setup.private, os.path.join(setup.root, ".env")]
    # Some people call their virtual environment ".env".
    return {realpath(path) for path in paths} - {realpath(sys.prefix)}


def is_env_file(name: str) -> bool:
    return name == ".env" or name.startswith(".env.")


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)


def _env_files(entries: Iterable[os.DirEntry[str]]) -> set[str]:
    return {realpath(entry.path) for entry in entries if is_env_file(entry.name) and entry.is_file()}


def _library_folders() -> set[str]:
    python = [sys.prefix, sys.base_prefix, os.path.join(sys.prefix, "pyvenv.cfg"), *site.getsitepackages()]
    named = [os.environ.get(name, "") for name in ("PATH", *CERTIFICATE_VARIABLES)]
    paths = [*_SYSTEM.split(), *python, *os.pathsep.join(named).split(os.pathsep)]
    return {realpath(path) for path in paths if os.path.isabs(path)} - {"/"}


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
