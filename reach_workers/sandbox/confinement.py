"""What a sandbox may reach, and how the kernel is told to enforce it.

`confine` drops all capabilities, hands the network to a supervisor, applies Landlock rules for files, TCP
ports and signals, and limits memory. `file_rules` works out the paths for those rules.
"""

import contextlib
import ctypes
import ctypes.util
import os
import resource
import stat
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from reach_workers.errors import ConfigError
from reach_workers.proxies import Proxies
from reach_workers.sandbox.environment import prepare_for_programs
from reach_workers.sandbox.file_rules import Access, FileRules
from reach_workers.sandbox.network import seccomp
from reach_workers.sandbox.network.rules import NetworkRules
from reach_workers.sandbox.protocol import Setup
from reach_workers.sandbox.standard_library import leave_stacks_uncounted, repeat_interrupted_socket_calls

if sys.platform == "linux" or TYPE_CHECKING:
    import py_landlock as landlock
if TYPE_CHECKING:
    from reach_workers.sandbox.runtime import Runtime

_SINCE_LANDLOCK_VERSION = {"files": 1, "ports": 4, "signals": 6}
_CAPABILITY_VERSION_3 = 0x20080522
_PR_SET_NO_NEW_PRIVS = 38
_DNS_PORT = 53
_ROOM_FOR_STACKS = 8 << 30
_WITHOUT_LANDLOCK = (
    "This kernel cannot confine files (it has no Landlock), so Python tools, summary functions and "
    "stdio MCP servers are not run: they could read every secret of the worker. Use Linux 5.13 or "
    "later with Landlock allowed, or set REACH_UNCONFINED=1 to accept that risk."
)
_WITHOUT_SUPERVISOR = (
    "This kernel cannot keep tool code to the hosts in `network`, so it is not run. That needs Linux 5.14 or "
    "later on x86-64, ARM64 or RISC-V, with seccomp's user notification, and kernel.yama.ptrace_scope at 0 "
    "or 1. Set REACH_UNCONFINED=1 to accept that tools can reach other hosts."
)


class NotConfined(ConfigError):
    """Code that is not ours was about to run where the kernel cannot confine it."""

    def __init__(self, message: str = _WITHOUT_LANDLOCK) -> None:
        super().__init__(message)


def in_force() -> list[str]:
    """What this kernel confines, of: files, ports, signals, hosts, capabilities, memory."""
    if sys.platform != "linux":
        return []
    version = _landlock_version()
    by_landlock = [name for name, since in _SINCE_LANDLOCK_VERSION.items() if version >= since]
    hosts = ["hosts"] if version and seccomp.can_supervise() else []
    return [*by_landlock, *hosts, "capabilities", "memory"]


def confines_files() -> bool:
    return sys.platform == "linux" and bool(_landlock_version())


def require_confinement(setup: Setup) -> None:
    """Call this before running any code or program that the registry names."""
    if not (setup.unconfined or confines_files()):
        raise NotConfined


def confine(setup: Setup, runtime: "type[Runtime[Any]]") -> None:
    """Restricts this process and its children for good. It misses threads that already run."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold the secrets
    prepare_for_programs(setup)
    if sys.platform != "linux":
        return
    _drop_capabilities()
    if version := _landlock_version():
        files = FileRules(setup, runtime.program_paths(setup), runtime.hides_env_files)
        _confine_network(setup)
        _apply_landlock(files, setup, landlock.ABIVersion(version))
    _limit_memory(setup.spec.memory_mb << 20)


def _confine_network(setup: Setup) -> None:
    if setup.supervisor:
        writable = [os.path.realpath(each) for each in (setup.temp, *setup.spec.write)]
        seccomp.hand_over(setup.supervisor, setup.spec.network, writable)
        repeat_interrupted_socket_calls()
    elif seccomp.runs_foreign_code(setup.spec) and not setup.unconfined:
        if setup.spec.network or not seccomp.can_filter():
            raise NotConfined(_WITHOUT_SUPERVISOR)
        seccomp.close_network()


def _drop_capabilities() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    # Without NO_NEW_PRIVS, root would get its capabilities back by starting any program.
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.capset(header, none):
        raise OSError(ctypes.get_errno(), "The sandbox could not drop its capabilities")


def _limit_memory(size: int) -> None:
    # Not RLIMIT_AS: Node, Go and the JVM reserve far more address space than they use.
    ceiling, (_, inherited) = size + _ROOM_FOR_STACKS, resource.getrlimit(resource.RLIMIT_DATA)
    if inherited != resource.RLIM_INFINITY:
        ceiling = min(ceiling, inherited)
    resource.setrlimit(resource.RLIMIT_DATA, (min(size, ceiling), ceiling))
    leave_stacks_uncounted(size, ceiling)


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


def _apply_landlock(files: FileRules, setup: Setup, version: "landlock.ABIVersion") -> None:
    ports = NetworkRules(setup.spec.network).ports()
    handled = landlock.RulesetAttr()
    handled.handled_access_fs = landlock.abi.get_supported_fs(version)
    handled.handled_access_net = 0 if ports is None else landlock.abi.get_supported_net(version)
    handled.scoped = landlock.abi.get_supported_scope(version)
    ruleset = landlock.create_ruleset(handled)
    _allow_paths(ruleset, files.rules, handled.handled_access_fs)
    if setup.supervisor and handled.handled_access_net:
        # The supervisor connects, and refuses to listen. A client binds port 0 to choose its source address,
        # and urllib3 does so to learn whether there is IPv6.
        landlock.add_rule(ruleset, landlock.NetPortAttr(landlock.AccessNet.BIND_TCP, 0))
    elif ports and handled.handled_access_net:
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
