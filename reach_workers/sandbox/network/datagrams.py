"""UDP for a sandbox, which never holds a real UDP socket.

Such a socket can send to any address, in a field of `sendmsg` that a seccomp filter cannot read. So the
sandbox gets one end of a socket pair in its place, and the supervisor relays what is allowed.
"""

import asyncio
import errno
import os
import socket
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any

from reach_workers.sandbox.network.hosts import Hosts, is_dns_server
from reach_workers.sandbox.network.seccomp import DATAGRAM_NUMBERS
from reach_workers.sandbox.network.system_calls import Address, SystemCall, error, family_of

_LARGEST = 0xFFFF
_MOST_PARTS = 1024
_MOST_SOURCES = 512
_MESSAGE = struct.Struct("PIPNPNi")  # struct msghdr
_NAME_SIZE_AT, _CONTROL_SIZE_AT, _SENT_SIZE_AT = 8, 40, 56
Parts = list[tuple[int, int]]  # the pointer and size of each buffer


def free_number(call: SystemCall) -> int:
    """A descriptor's number that the filter knows as a datagram socket's, far from those being handed out."""
    taken = set(map(int, os.listdir(f"{call.folder}/fd")))  # noqa: PTH208
    start = 0
    while True:
        free = [number for number in range(DATAGRAM_NUMBERS.stop) if start + number not in taken]
        if len(free) > len(DATAGRAM_NUMBERS) and free[-1] in DATAGRAM_NUMBERS:
            return start + free[-1]
        start += DATAGRAM_NUMBERS.stop


class DatagramSocket:
    """Each public method answers the system call of its name."""

    def __init__(self, family: int, hosts: Hosts, spawn: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        # Unlike a datagram pair, this kind ignores any address that comes with a message.
        self._ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._family, self._hosts, self._spawn = family, hosts, spawn
        self._peer: Address | None = None
        self._local = Address("0.0.0.0" if family == socket.AF_INET else "::", 0)
        self._contacted: set[tuple[str, int]] = set()
        self._sources: dict[int, Address] = {}  # by the hash of what came from there
        self._arrived = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._opened = [self._ours]
        self._loop.add_reader(self._ours, self._relay_written)

    def close(self) -> None:
        for each in self._opened:
            self._loop.remove_reader(each)
            each.close()
        self._opened.clear()
        self.theirs.close()
        self._arrived.set()

    async def connect(self, call: SystemCall) -> None:
        raw = call.read_address(call.arguments[1], call.integer(2))
        self._relay_written()
        self._peer = None
        if family_of(raw) != socket.AF_UNSPEC:
            peer = Address.parse(raw)
            # This sends nothing, so it needs no check. Programs do it to learn which routes there are.
            with socket.socket(self._family, socket.SOCK_DGRAM) as probe:
                probe.connect(peer.for_family(self._family))
                self._local, self._peer = Address(*probe.getsockname()[:2]), peer
        call.succeed()

    async def bind(self, call: SystemCall) -> None:
        if Address.parse(call.read_address(call.arguments[1], call.integer(2))).port:
            raise error(errno.EACCES)
        call.succeed()

    async def setsockopt(self, call: SystemCall) -> None:
        if call.integer(1) == socket.SOL_SOCKET:
            return call.carry_on()
        return call.succeed()

    async def getsockname(self, call: SystemCall) -> None:
        call.write_address(call.arguments[1], call.arguments[2], self._local.pack(self._family))
        call.succeed()

    async def getpeername(self, call: SystemCall) -> None:
        if not self._peer:
            raise error(errno.ENOTCONN)
        call.write_address(call.arguments[1], call.arguments[2], self._peer.pack(self._family))
        call.succeed()

    async def sendto(self, call: SystemCall) -> None:
        _, buffer, size, _, name, _ = call.arguments
        call.succeed(self._send(call, [(buffer, size)], name, call.integer(5)))

    async def sendmsg(self, call: SystemCall) -> None:
        call.succeed(self._send(call, *_message(call)))

    async def sendmmsg(self, call: SystemCall) -> None:
        """Only the first message. The caller is told so, and calls again for the others."""
        call.write(call.arguments[1] + _SENT_SIZE_AT, struct.pack("I", self._send(call, *_message(call))))
        call.succeed(1)

    async def recvfrom(self, call: SystemCall) -> None:
        _, buffer, size, _, name, size_pointer = call.arguments
        data = await self._receive(call, call.integer(3), name, size_pointer)
        call.write(buffer, data[:size])
        call.succeed(len(data if call.integer(3) & socket.MSG_TRUNC else data[:size]))

    async def recvmsg(self, call: SystemCall) -> None:
        message, (parts, name, _) = call.arguments[1], _message(call)
        rest = data = await self._receive(call, call.integer(2), name, message + _NAME_SIZE_AT)
        for buffer, size in parts:
            call.write(buffer, rest[:size])
            rest = rest[size:]
        call.write(message + _CONTROL_SIZE_AT, struct.pack("Ni", 0, socket.MSG_TRUNC if rest else 0))
        call.succeed(len(data) - len(rest))

    def _send(self, call: SystemCall, parts: Parts, name: int, name_size: int) -> int:
        if sum(size for _, size in parts) > _LARGEST:
            raise error(errno.EMSGSIZE)
        data = b"".join(call.read(*part) for part in parts)
        self._relay(data, Address.parse(call.read_address(name, name_size)) if name else self._peer)
        return len(data)

    def _relay_written(self) -> None:
        """What the sandbox sent with `write`, which the filter lets through."""
        with suppress(OSError):
            if data := self._ours.recv(_LARGEST):
                self._relay(data, self._peer)
            else:
                self._loop.remove_reader(self._ours)

    def _relay(self, data: bytes, to: Address | None) -> None:
        if not to:
            raise error(errno.EDESTADDRREQ)
        if is_dns_server(to):
            return self._spawn(self._answer_query(data, to))
        if to[:2] not in self._contacted and not self._hosts.check(to.host, to.port):
            raise error(errno.EACCES)
        if len(self._contacted) > _MOST_SOURCES:
            self._contacted.pop()
        self._contacted.add(to[:2])
        self._real.sendto(data, to.for_family(self._family))
        return None

    async def _answer_query(self, query: bytes, server: Address) -> None:
        if reply := await self._hosts.answer(query):
            self._deliver(reply, server)

    @cached_property
    def _real(self) -> socket.socket:
        real = socket.socket(self._family, socket.SOCK_DGRAM)
        real.setblocking(False)
        self._opened.append(real)
        self._loop.add_reader(real, self._relay_reply)
        return real

    def _relay_reply(self) -> None:
        with suppress(OSError):
            data, (host, port, *_) = self._real.recvfrom(_LARGEST)
            if (source := Address(host.removeprefix("::ffff:"), port))[:2] in self._contacted:
                self._deliver(data, source)

    def _deliver(self, data: bytes, source: Address) -> None:
        with suppress(OSError):  # a full or closed socket loses the datagram, as a real one would
            self._ours.send(data)
            self._sources.pop(hash(data), None)
            self._sources[hash(data)] = source
            if len(self._sources) > _MOST_SOURCES:
                del self._sources[next(iter(self._sources))]
            self._arrived.set()

    async def _receive(self, call: SystemCall, flags: int, name: int, size_pointer: int) -> bytes:
        waits = os.get_blocking(self.theirs.fileno()) and not flags & socket.MSG_DONTWAIT
        async with asyncio.timeout(timeout_of(self.theirs, socket.SO_RCVTIMEO)):
            while True:
                self._arrived.clear()
                try:
                    data = self.theirs.recv(_LARGEST, flags & socket.MSG_PEEK | socket.MSG_DONTWAIT)
                    break
                except BlockingIOError:
                    if not waits:
                        raise
                await call.wait_for(self._arrived.wait())
                call.check_waiting()
        if name:
            call.write_address(
                name, size_pointer, self._sources.get(hash(data), self._local).pack(self._family)
            )
        return data


def timeout_of(held: socket.socket, option: int) -> float | None:
    seconds, microseconds = struct.unpack("ll", held.getsockopt(socket.SOL_SOCKET, option, 16))
    return float(seconds + microseconds / 1e6) or None


def _message(call: SystemCall) -> tuple[Parts, int, int]:
    name, name_size, parts, count, *_ = _MESSAGE.unpack(call.read(call.arguments[1], _MESSAGE.size))
    if count > _MOST_PARTS:
        raise error(errno.EMSGSIZE)
    return list(struct.iter_unpack("PN", call.read(parts, 16 * count))), name, name_size
