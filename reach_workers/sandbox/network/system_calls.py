"""A system call that waits for the supervisor: its arguments, its process's memory, and its answer."""

import asyncio
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reach_workers.sandbox.network.rules import canonical
from reach_workers.sandbox.network.seccomp import SYSTEM_CALLS

_RECEIVE, _SEND, _IS_WAITING, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE, _AT_NUMBER, _AS_RESULT = 1, 1, 2
_NAMES = {number: name for name, number in SYSTEM_CALLS.items()}
_LONGEST_ADDRESS = 128
_SIGNAL_CHECK_SECONDS = 0.1
_ERESTARTSYS = 512  # the kernel runs the handler, and then repeats the call or fails it with EINTR
CLOSE_ON_EXEC, NONBLOCKING = os.O_CLOEXEC, os.O_NONBLOCK  # as flags of socket(), they have the same values


def error(number: int) -> OSError:
    """Raising it makes the call fail with that number."""
    return OSError(number, os.strerror(number))


class Address(NamedTuple):
    host: str  # an IP address, in its canonical spelling
    port: int
    scope: int = 0  # the interface of a link-local address

    @classmethod
    def parse(cls, raw: bytes) -> "Address":
        family, port = family_of(raw), int.from_bytes(raw[2:4])
        if family == socket.AF_INET and len(raw) >= 8:
            return cls(canonical(socket.inet_ntop(family, raw[4:8])), port)
        if family == socket.AF_INET6 and len(raw) >= 28:
            return cls(canonical(socket.inet_ntop(family, raw[8:24])), port, *struct.unpack("I", raw[24:28]))
        raise error(errno.EAFNOSUPPORT)

    def for_family(self, family: int) -> tuple[str, int] | tuple[str, int, int, int]:
        """As Python's sockets take it."""
        if family == socket.AF_INET6:
            return self.host if ":" in self.host else f"::ffff:{self.host}", self.port, 0, self.scope
        if ":" in self.host:
            raise error(errno.EAFNOSUPPORT)
        return self.host, self.port

    def pack(self, family: int) -> bytes:
        start = struct.pack("H", family) + self.port.to_bytes(2)
        host = socket.inet_pton(family, self.for_family(family)[0])
        return start + (
            host + bytes(8) if family == socket.AF_INET else bytes(4) + host + struct.pack("I", self.scope)
        )


def family_of(raw: bytes) -> int:
    return int.from_bytes(raw[:2], "little")


class SystemCall:
    """Another thread can change the caller's memory and descriptors at any time.

    So the supervisor reads an address once, and connects its own copy of the socket to its own copy of that
    address. It never lets the kernel carry on with a call that it had to check.
    """

    def __init__(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener, _RECEIVE, notification)
        self._id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        self._listener = listener
        self.name = _NAMES[number]
        self.arguments: list[int] = arguments
        self.folder = f"/proc/{thread}"

    def integer(self, index: int) -> int:
        """An argument whose type is `int`. The upper half of its register may hold anything."""
        return self.arguments[index] & 0xFFFF_FFFF

    def socket_name(self) -> str:
        """What /proc calls the descriptor in the first argument."""
        try:
            return os.readlink(f"{self.folder}/fd/{self.integer(0)}")  # noqa: PTH115
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def process_folder(self) -> str:
        """Unlike `folder`, it outlasts the calling thread."""
        return "/proc/" + self._status("Tgid")[0]

    async def wait_for(self, event: Awaitable[object]) -> None:
        """As in the kernel, a signal for the caller ends the wait. Nothing tells of one, so this looks."""
        waiting, had_signal = asyncio.ensure_future(event), False
        try:
            while not (await asyncio.wait([waiting], timeout=_SIGNAL_CHECK_SECONDS))[0]:
                self.check_waiting()
                # Twice, since a signal for the whole process may be on its way to another thread.
                if (has_signal := self._has_signal()) and had_signal:
                    raise OSError(_ERESTARTSYS, "A signal is waiting")
                had_signal = has_signal
            waiting.result()
        finally:
            waiting.cancel()

    def read(self, pointer: int, size: int) -> bytes:
        memory = self._open_memory()
        try:
            return os.pread(memory, size, pointer)
        finally:
            os.close(memory)

    def write(self, pointer: int, data: bytes) -> None:
        memory = self._open_memory()
        try:
            os.pwrite(memory, data, pointer)
        finally:
            os.close(memory)

    def read_address(self, pointer: int, size: int) -> bytes:
        if not 2 <= size <= _LONGEST_ADDRESS:
            raise error(errno.EINVAL)
        return self.read(pointer, size)

    def write_address(self, pointer: int, size_pointer: int, raw: bytes) -> None:
        (room,) = struct.unpack("I", self.read(size_pointer, 4))
        self.write(pointer, raw[:room])
        self.write(size_pointer, struct.pack("I", len(raw)))

    def check_waiting(self) -> None:
        fcntl.ioctl(self._listener, _IS_WAITING, struct.pack("Q", self._id))

    def give(self, given: socket.socket, flags: int, number: int = 0, *, as_result: bool = True) -> int:
        """Adds the socket to the caller's descriptors, at `number` or else at the lowest that is free."""
        how = (_AT_NUMBER if number else 0) | (_AS_RESULT if as_result else 0)
        request = struct.pack("QIIII", self._id, how, given.fileno(), number, flags & CLOSE_ON_EXEC)
        return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))

    def succeed(self, result: int = 0) -> None:
        self._answer(result, 0, 0)

    def fail(self, number: int) -> None:
        self._answer(0, -number, 0)

    def carry_on(self) -> None:
        """Only for a call that is harmless whatever its arguments are."""
        self._answer(0, 0, _CONTINUE)

    def _answer(self, result: int, failure: int, flags: int) -> None:
        with suppress(FileNotFoundError):  # the caller was killed
            fcntl.ioctl(self._listener, _SEND, struct.pack("QqiI", self._id, result, failure, flags))

    def _has_signal(self) -> bool:
        thread, process, own, shared, blocked = self._status("Pid", "Tgid", "SigPnd", "ShdPnd", "SigBlk")
        return bool((int(own, 16) | (int(shared, 16) if thread == process else 0)) & ~int(blocked, 16))

    def _status(self, *fields: str) -> list[str]:
        status = Path(self.folder, "status").read_bytes()
        return [status.partition(f"\n{each}:".encode())[2].split(None, 1)[0].decode() for each in fields]

    def _open_memory(self) -> int:
        memory = os.open(f"{self.folder}/mem", os.O_RDWR)
        try:
            self.check_waiting()  # or its id may by now be that of another process
        except OSError:
            os.close(memory)
            raise
        return memory
