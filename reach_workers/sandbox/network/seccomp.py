"""The seccomp filter that takes the network away from a sandbox, and its handover to the supervisor."""

import ctypes
import errno
import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.proxies import Proxies

_NAMES = (
    "socket socketpair connect listen bind getsockname getpeername setsockopt "
    "sendto sendmsg sendmmsg recvfrom recvmsg seccomp io_uring_setup"
)
_X86_64 = (41, 53, 42, 50, 49, 51, 52, 54, 44, 46, 307, 45, 47, 317, 425)
_GENERIC = (198, 199, 203, 201, 200, 204, 205, 208, 206, 211, 269, 207, 212, 277, 425)
_MACHINES = {
    "x86_64": (0xC000003E, _X86_64),
    "aarch64": (0xC00000B7, _GENERIC),
    "riscv64": (0xC00000F3, _GENERIC),
}
_ARCHITECTURE, _numbers = _MACHINES.get(os.uname().machine, (0, ()))
SYSTEM_CALLS = dict(zip(_NAMES.split(), _numbers, strict=False))

# A filter sees only a descriptor's number. So UDP sockets, whose calls need help, get the last 64 numbers of
# each 1,024, and the same calls on other sockets go straight to the kernel.
DATAGRAM_NUMBERS = range(960, 1024)
SOCKET_TYPE_MASK = 0xF
PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")  # above 1, no process may read its child's memory

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_PR_SET_NO_NEW_PRIVS = 38
_AF_NETLINK, _MSG_FASTOPEN, _FIRST_X32_CALL = 16, 0x2000_0000, 0x4000_0000
# These would send a connection's packets by way of a host that the tool chooses.
_SOURCE_ROUTING = {socket.IPPROTO_IP: (4,), socket.IPPROTO_IPV6: (5, 6, 57)}
_OUR_OWN_CLIENTS = ("http", "sql", "files", "agent", "mcp")

Steps = list[tuple[int, int, int, int]]
_ALLOW: Steps = [(_RETURN, 0, 0, 0x7FFF_0000)]
_ASK: Steps = [(_RETURN, 0, 0, 0x7FC0_0000)]


class Handover(msgspec.Struct):
    """What a sandbox tells its supervisor, before any tool code runs in it."""

    network: tuple[str, ...]
    proxies: dict[str, str]  # the variables
    writable: list[str]  # where it may make Unix sockets of its own; the temporary folder is first


def runs_foreign_code(spec: SandboxSpec) -> bool:
    """The others run only our own clients, which connect to nothing but their upstream."""
    return spec.code is not None or spec.kind not in _OUR_OWN_CLIENTS or "command" in spec.config


def can_filter() -> bool:
    return sys.platform == "linux" and bool(SYSTEM_CALLS) and sys.maxsize > 2**32


@cache
def can_supervise() -> bool:
    """Whether this process could be the supervisor of its descendants."""
    if not can_filter() or _kernel_version() < (5, 14):
        return False
    with suppress(FileNotFoundError):
        if int(PTRACE_SCOPE.read_text()) > 1:
            return False
    listeners = []

    def attempt() -> None:
        with suppress(OSError):  # such as in a container whose runtime holds the only listener there can be
            listeners.append(_install(_ALLOW, _NEW_LISTENER))

    thread = threading.Thread(target=attempt)  # a filter cannot be removed, but it ends with its thread
    thread.start()
    thread.join()
    for each in listeners:
        os.close(each)
    return bool(listeners)


def close_network() -> None:
    """For a sandbox that has no supervisor: only socket pairs are left to it."""
    _install(_program(supervised=False), 0)


def hand_over(address: str, network: tuple[str, ...], writable: list[str]) -> None:
    """Puts this process and its children under the supervisor that waits at `address`."""
    proxies = Proxies(os.environ)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.connect(address)
        # Without this flag, a signal makes the kernel repeat a call that the supervisor has already made.
        killable = _WAIT_KILLABLE if _kernel_version() >= (5, 19) else 0
        listener = _install(_program(supervised=True), _NEW_LISTENER | killable)
        message = msgspec.msgpack.encode(Handover(network, proxies.variables(), writable))
        socket.send_fds(channel, [message], [listener])
        os.close(listener)  # whoever holds it can answer for the supervisor
        if not channel.recv(1):
            raise OSError("The worker could not supervise the sandbox's network; its log has the cause.")
    # The supervisor has to read what is asked of a proxy, so it is the one that speaks TLS to it.
    os.environ.update(proxies.without_tls())


def _program(*, supervised: bool) -> Steps:
    ask = _ASK if supervised else _fail(errno.EACCES)
    is_datagram = [*_argument(0), (_AND, 0, 0, DATAGRAM_NUMBERS.start)]
    for_datagrams = [*is_datagram, *_when(DATAGRAM_NUMBERS.start, _ASK), *_ALLOW] if supervised else _ALLOW
    # Programs list the machine's addresses through netlink's routing protocol, whose number is 0.
    netlink = [*_argument(2), *_when(0, _ALLOW), *_fail(errno.EPROTONOSUPPORT)]
    # One end of a datagram pair can send to any other socket, by its path.
    pairs = [*_when(socket.SOCK_STREAM, _ALLOW), *_when(socket.SOCK_SEQPACKET, _ALLOW), *ask]
    routing = _argument(1)
    for level, options in _SOURCE_ROUTING.items():
        refused = [step for option in options for step in _when(option, _fail(errno.EACCES))]
        routing += _when(level, [*_argument(2), *refused, *for_datagrams])

    def sending(flags: int) -> Steps:
        # TCP Fast Open connects without connect(). Programs do without it when they get this error.
        return [*_if_flag(flags, _MSG_FASTOPEN, _fail(errno.EOPNOTSUPP)), *for_datagrams]

    calls = {
        "sendto": sending(3),
        "sendmsg": sending(2),
        "sendmmsg": sending(3),
        **dict.fromkeys(("recvfrom", "recvmsg", "bind", "getsockname", "getpeername"), for_datagrams),
        "socket": [*_argument(0), *_when(_AF_NETLINK, netlink), *ask],
        "socketpair": [*_argument(1), (_AND, 0, 0, SOCKET_TYPE_MASK), *pairs],
        "connect": ask,
        "listen": ask,
        "setsockopt": [*routing, *for_datagrams],
        # Once the supervisor has gone, a listener of the tool's own would be asked in its place.
        "seccomp": [*_if_flag(1, _NEW_LISTENER, _fail(errno.EACCES)), *_ALLOW],
        "io_uring_setup": _fail(errno.ENOSYS),  # what a ring does, no filter sees
    }
    # The same calls have other numbers in the 32-bit interfaces, so those are closed altogether.
    native = [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), *_fail(errno.ENOSYS)]
    for name, steps in calls.items():
        native += _when(SYSTEM_CALLS[name], steps)
    return [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), *_fail(errno.ENOSYS), *native, *_ALLOW]


def _argument(index: int) -> Steps:
    """Loads its lower half, which is all that the kernel reads of an `int`."""
    return [(_LOAD, 0, 0, 16 + 8 * index)]


def _when(value: int, steps: Steps) -> Steps:
    """`steps` must end in a verdict."""
    return [(_IF_EQUAL, 0, len(steps), value), *steps]


def _if_flag(index: int, flag: int, steps: Steps) -> Steps:
    return [*_argument(index), (_AND, 0, 0, flag), *_when(flag, steps)]


def _fail(number: int) -> Steps:
    return [(_RETURN, 0, 0, 0x0005_0000 | number)]


def _install(steps: Steps, flags: int) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    result: int = libc.syscall(SYSTEM_CALLS["seccomp"], _SET_MODE_FILTER, flags, program)
    if result < 0:
        raise OSError(ctypes.get_errno(), "The sandbox could not install its seccomp filter")
    return result


def _kernel_version() -> tuple[int, int]:
    major, minor = os.uname().release.partition("-")[0].split(".")[:2]
    return int(major), int(minor)
