"""The worker's thread that creates and connects one sandbox's sockets, as far as its `network` allows."""

import asyncio
import errno
import os
import resource
import secrets
import select
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import h11
import msgspec

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.logs import log_bug
from reach_workers.proxies import Proxies
from reach_workers.sandbox.confinement import confines_files
from reach_workers.sandbox.file_rules import within
from reach_workers.sandbox.network.datagrams import DatagramSocket, free_number, timeout_of
from reach_workers.sandbox.network.hosts import Hosts, is_dns_server
from reach_workers.sandbox.network.proxy import ProxyRelay
from reach_workers.sandbox.network.rules import LISTEN_ADVICE, NetworkRules, canonical, entry_advice
from reach_workers.sandbox.network.seccomp import SOCKET_TYPE_MASK, Handover, can_supervise, runs_foreign_code
from reach_workers.sandbox.network.system_calls import NONBLOCKING, Address, SystemCall, error, family_of

# What one sandbox may take of the worker's descriptors and memory.
_MOST_UNCONNECTED = 512
_MOST_TASKS = 2048
_SWEEP_SECONDS = 2
_INTERNET = (socket.AF_INET, socket.AF_INET6)
# The C library tries these on its own, and does without them.
_OPTIONAL_SOCKETS = ("/run/nscd", "/var/run/nscd", "/run/systemd", "/dev/log", "/var/lib/sss")
StreamHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Supervisor:
    """Waits at `address` for the sandbox's `hand_over`, and serves it until it ends or `close` is called.

    It has a thread and a loop of its own, since a sandbox shares its sockets' flags and can make them block.
    """

    def __init__(self, on_refusal: Callable[[str], None], logins: Proxies | None) -> None:
        """`on_refusal` is called in that thread, before the sandbox learns of the refusal."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.address = f"\0reach-supervisor-{secrets.token_hex(16)}"
        self._on_refusal, self._logins = on_refusal, logins
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | NONBLOCKING)
        self._server.bind(self.address)
        self._server.listen()
        self._loop = asyncio.SelectorEventLoop()
        # These wait for DNS. With the default of a few, some slow names would hold up all the others.
        self._loop.set_default_executor(ThreadPoolExecutor(64))
        self._ended = self._loop.create_future()
        threading.Thread(target=self._run, name="network supervisor", daemon=True).start()

    def close(self) -> None:
        with suppress(RuntimeError):  # it has ended by itself
            self._loop.call_soon_threadsafe(self._ended.cancel)

    def _run(self) -> None:
        with closing(self._loop), self._server:
            self._loop.create_task(self._serve()).add_done_callback(lambda _: self._ended.cancel())
            self._loop.run_until_complete(asyncio.wait([self._ended]))
            while tasks := asyncio.all_tasks(self._loop):
                for task in tasks:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(tasks))

    async def _serve(self) -> None:
        try:
            if handed := await self._accept():
                listener, handover = handed
                with closing(Sockets(listener, handover, self._on_refusal, self._logins)) as sockets:
                    await sockets.serve()
        except Exception:  # noqa: BLE001 - without its supervisor, a sandbox has no network
            log_bug("The supervisor of a sandbox's network failed")

    async def _accept(self) -> tuple[int, Handover] | None:
        while True:
            with (await self._loop.sock_accept(self._server))[0] as channel:
                peer, user, _ = struct.unpack(
                    "3I", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                )
                if user != os.geteuid():
                    continue
                self._server.close()
                await _ready(channel, writing=False)
                message, listeners, *_ = socket.recv_fds(channel, 1 << 18, 1)
                if not listeners:
                    return None
                try:
                    os.set_inheritable(listeners[0], False)
                    os.close(os.open(f"/proc/{peer}/mem", os.O_RDWR))
                    channel.send(b"!")
                except OSError:
                    os.close(listeners[0])
                    raise
                return listeners[0], msgspec.msgpack.decode(message, type=Handover)


def supervisor_for(
    spec: SandboxSpec, on_refusal: Callable[[str], None], logins: Proxies | None = None
) -> Supervisor | None:
    wanted = runs_foreign_code(spec) and confines_files() and can_supervise()
    return Supervisor(on_refusal, logins) if wanted else None


class _Held(NamedTuple):
    socket: socket.socket | DatagramSocket
    process: str  # the folder in /proc of the one that asked for it


class Sockets:
    """Answers a sandbox's system calls.

    It creates each socket and keeps a copy until that is connected. Taking a copy only when it is needed
    would take `pidfd_getfd`, which Docker forbids.
    """

    def __init__(
        self, listener: int, handover: Handover, refuse: Callable[[str], None], logins: Proxies | None
    ) -> None:
        self._listener, self._writable, self._refuse = listener, handover.writable, refuse
        self._rules = NetworkRules(handover.network)
        urls = Proxies(handover.proxies).urls()
        self._proxies = [ProxyRelay(urlsplit(url), self._rules, refuse, logins) for url in urls]
        self._hosts = Hosts(self._rules, (canonical(each.host) for each in self._proxies), refuse)
        self._held: dict[str, _Held] = {}  # by their names in /proc
        self._listening: dict[str, str] = {}  # the addresses of its own Unix sockets, by the same names
        self._servers: dict[StreamHandler, asyncio.Task[asyncio.Server]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._sweeping: asyncio.TimerHandle | None = None

    async def serve(self) -> None:
        """Until the last process under the filter has gone."""
        events = select.poll()
        events.register(self._listener, select.POLLIN)
        ended = asyncio.Event()

        def receive() -> None:
            for _, event in events.poll(0):
                if not event & select.POLLIN:
                    return ended.set()
                with suppress(OSError):  # the caller was interrupted
                    call = SystemCall(self._listener)
                    if len(self._tasks) >= _MOST_TASKS:
                        return call.fail(errno.ENOBUFS)
                    self._spawn(self._answer(call))
            return None

        self._loop.add_reader(self._listener, receive)
        await ended.wait()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for server in self._servers.values():
            if server.done() and not server.cancelled() and not server.exception():
                server.result().close()
        for each in self._held.values():
            each.socket.close()
        self._held.clear()
        self._loop.remove_reader(self._listener)
        os.close(self._listener)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if len(self._tasks) >= _MOST_TASKS:
            return work.close()
        self._tasks.add(task := self._loop.create_task(work))
        return task.add_done_callback(self._tasks.discard)

    async def _answer(self, call: SystemCall) -> None:
        try:
            await self._dispatch(call)
        except OSError as failure:
            call.fail(failure.errno or errno.EAGAIN)  # a timeout has no number
        except (ValueError, OverflowError, struct.error):
            call.fail(errno.EINVAL)

    async def _dispatch(self, call: SystemCall) -> None:
        if call.name == "socket":
            return self._create(call)
        if call.name == "socketpair":
            return self._create_pair(call)
        name = call.socket_name()
        held = self._held[name].socket if name in self._held else None
        if isinstance(held, DatagramSocket) and call.name != "listen":
            answer: Callable[[SystemCall], Awaitable[None]] = getattr(held, call.name)
            return await answer(call)
        if call.name == "listen":
            return self._listen(call, name, held)
        if call.name != "connect":
            return call.carry_on()  # on a socket that happens to have a datagram socket's number
        if not isinstance(held, socket.socket):
            raise error(errno.EISCONN if name.startswith("socket:") else errno.ENOTSOCK)
        return await self._connect(call, name, held)

    def _create(self, call: SystemCall) -> None:
        family, flags, protocol = map(call.integer, range(3))
        kind, number = flags & SOCKET_TYPE_MASK, 0
        if len(self._held) >= _MOST_UNCONNECTED:
            self._sweep()
        if len(self._held) >= _MOST_UNCONNECTED:
            raise error(errno.EMFILE)
        process = call.process_folder()
        held: socket.socket | DatagramSocket
        if family == socket.AF_UNIX:
            held = theirs = socket.socket(
                family, kind if kind == socket.SOCK_STREAM else socket.SOCK_SEQPACKET
            )
        elif family in _INTERNET and kind == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP):
            held = theirs = socket.socket(family, kind)
        elif family in _INTERNET and kind == socket.SOCK_DGRAM and protocol in (0, socket.IPPROTO_UDP):
            number = free_number(call)
            held = DatagramSocket(family, self._hosts, self._spawn)
            theirs = held.theirs
        else:
            what = f"family {family}, type {kind}, protocol {protocol}"
            self._refuse(f"The tool may use only TCP, UDP and Unix sockets, and asked for another ({what}).")
            raise error(errno.EPROTONOSUPPORT)  # on which programs fall back from MPTCP to TCP
        self._held[f"socket:[{os.fstat(theirs.fileno()).st_ino}]"] = _Held(held, process)
        self._sweeping = self._sweeping or self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        os.set_blocking(theirs.fileno(), not flags & NONBLOCKING)
        call.give(theirs, flags, number)

    def _create_pair(self, call: SystemCall) -> None:
        """In place of a datagram pair, one that keeps messages apart too but can reach nothing else."""
        flags = call.integer(1)
        first, second = socket.socketpair(call.integer(0), socket.SOCK_SEQPACKET | flags & NONBLOCKING)
        with first, second:
            numbers = [call.give(each, flags, as_result=False) for each in (first, second)]
        call.write(call.arguments[3], struct.pack("2i", *numbers))
        call.succeed()

    def _sweep(self) -> None:
        """Drops our copies of the sockets that the sandbox has closed, which it does without telling us."""
        if self._sweeping:
            self._sweeping.cancel()
        still_open = set[str]().union(*map(_descriptors, {each.process for each in self._held.values()}))
        for name in self._held.keys() - still_open:
            self._held.pop(name).socket.close()
        self._sweeping = self._loop.call_later(_SWEEP_SECONDS, self._sweep) if self._held else None

    def _listen(self, call: SystemCall, name: str, held: socket.socket | DatagramSocket | None) -> None:
        if isinstance(held, socket.socket) and held.family == socket.AF_UNIX:
            held.listen(min(call.integer(1), socket.SOMAXCONN))
            address = os.fsdecode(held.getsockname())
            if not address.startswith("\0"):
                address = os.path.realpath(os.path.join(f"{call.folder}/cwd", address))  # noqa: PTH118
            self._listening[name] = address
            if len(self._listening) > _MOST_UNCONNECTED:
                del self._listening[next(iter(self._listening))]
            self._held.pop(name).socket.close()
        elif name not in self._listening:
            self._refuse(LISTEN_ADVICE)
            raise error(errno.EACCES)
        call.succeed()

    async def _connect(self, call: SystemCall, name: str, held: socket.socket) -> None:
        raw = call.read_address(call.arguments[1], call.integer(2))
        waits = os.get_blocking(held.fileno())
        if held.family == socket.AF_UNIX:
            while (result := self._connect_unix(call, held, raw)) == errno.EAGAIN and waits:
                await asyncio.sleep(0.01)  # the server's backlog is full, and no event tells when it has room
                call.check_waiting()
        else:
            address = (await self._route(Address.parse(raw))).for_family(held.family)
            result = _start_connecting(held, address)
            if result in (errno.EINPROGRESS, errno.EALREADY) and waits:  # the second, after a signal
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout_of(held, socket.SO_SNDTIMEO)):
                        await call.wait_for(_ready(held, writing=True))
                    result = _start_connecting(held, address)  # this one tells how the first ended
        if result in (0, errno.EINPROGRESS) and name in self._held:
            # From here on, our copy would keep the connection open after the sandbox has closed it.
            self._held.pop(name).socket.close()
        call.fail(result) if result else call.succeed()

    async def _route(self, wanted: Address) -> Address:
        for proxy in self._proxies:
            if proxy.port == wanted.port and canonical(proxy.host) in self._hosts.names_of(wanted.host):
                return await self._local_server(proxy.serve_stream)
        if is_dns_server(wanted):
            return await self._local_server(self._hosts.serve_stream)
        if not self._hosts.check(wanted.host, wanted.port):
            raise error(errno.EACCES)
        return wanted

    async def _local_server(self, handler: StreamHandler) -> Address:
        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with (
                closing(writer),
                suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError, h11.ProtocolError),
            ):
                await handler(reader, writer)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(serve(reader, writer)) if len(self._tasks) < _MOST_TASKS else writer.close()

        if handler not in self._servers:
            self._servers[handler] = self._loop.create_task(
                asyncio.start_server(accept, "127.0.0.1", 0, backlog=1024)
            )
        return Address(*(await self._servers[handler]).sockets[0].getsockname())

    def _connect_unix(self, call: SystemCall, held: socket.socket, raw: bytes) -> int:
        if family_of(raw) != socket.AF_UNIX:
            return errno.EINVAL
        if (path := os.fsdecode(raw[2:])).startswith("\0"):
            if path in self._listening.values():
                return _start_connecting(held, path)
            self._refuse(f"The tool may not connect to the abstract Unix socket {path[1:].rstrip(chr(0))!r}.")
            return errno.EACCES
        path = path.partition("\0")[0]
        # It is opened first, so that no link can be swapped in between the check and the connection.
        opened = os.open(f"{call.folder}/{'root' if path.startswith('/') else 'cwd'}/{path}", os.O_PATH)
        try:
            real = os.readlink(link := f"/proc/self/fd/{opened}")  # noqa: PTH115
            listens = real in self._listening.values() and within(real, self._writable)
            if listens or within(real, [self._writable[0], *map(os.path.realpath, self._rules.sockets)]):
                return _start_connecting(held, link)
        finally:
            os.close(opened)
        if not within(path, _OPTIONAL_SOCKETS):
            self._refuse(entry_advice(real))
        return errno.EACCES


def _start_connecting(held: socket.socket, address: Any) -> int:
    """Returns the error's number. It does not wait, even on a socket that the sandbox made blocking."""
    waits = os.get_blocking(held.fileno())
    os.set_blocking(held.fileno(), False)
    try:
        return held.connect_ex(address)
    finally:
        os.set_blocking(held.fileno(), waits)


async def _ready(watched: socket.socket, *, writing: bool) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    own = os.dup(watched.fileno())  # a sweep may close the other meanwhile
    (loop.add_writer if writing else loop.add_reader)(own, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(own)
        os.close(own)


def _descriptors(process: str) -> set[str]:
    names = set()
    with suppress(OSError), os.scandir(f"{process}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                names.add(os.readlink(entry.path))  # noqa: PTH115
    return names
