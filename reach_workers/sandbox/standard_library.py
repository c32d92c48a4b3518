"""Where confinement would make Python's own sockets and threads fail, this makes up for it."""

import errno
import resource
import socket
import threading
from contextlib import suppress
from functools import wraps
from typing import Any

_USUAL_STACK = 8 << 20
_SO_PEERNAME = 28


def repeat_interrupted_socket_calls() -> None:
    """A signal can end a call before the supervisor has seen it.

    Python expects no such end of `socket()`. After one of `connect()`, it takes the connection to be under
    way, and reports success.
    """
    create, connect, connect_ex = socket.socket.__init__, socket.socket.connect, socket.socket.connect_ex

    @wraps(create)
    def create_surely(self: socket.socket, *args: Any, **kwargs: Any) -> None:
        while True:
            with suppress(InterruptedError):
                return create(self, *args, **kwargs)

    def connect_surely(self: socket.socket, address: Any, /) -> None:
        while True:
            try:
                connect(self, address)
            except InterruptedError:
                continue
            if not _never_connected(self):
                return

    def connect_ex_surely(self: socket.socket, address: Any, /) -> int:
        while True:
            result = connect_ex(self, address)
            if result != errno.EINTR and (result or not _never_connected(self)):
                return result

    socket.socket.__init__ = create_surely  # type: ignore[method-assign]
    socket.socket.connect = connect_surely  # type: ignore[method-assign, assignment]
    socket.socket.connect_ex = connect_ex_surely  # type: ignore[method-assign, assignment]


def _never_connected(connected: socket.socket) -> bool:
    try:
        # Unlike `getpeername`, this knows the peer of a connection that has been reset since.
        connected.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, 2)
    except OSError as error:
        return error.errno == errno.ENOTCONN
    return False


def leave_stacks_uncounted(limit: int, ceiling: int) -> None:
    """The kernel counts a thread's whole stack towards `RLIMIT_DATA`, though little of it is ever used."""
    start = threading.Thread.start
    usual = max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK)
    most = 0

    @wraps(start)
    def start_with_room(self: threading.Thread) -> None:
        nonlocal most
        most = max(most, threading.active_count())  # the stacks of ended threads are kept for new ones
        with suppress(ValueError):  # the tool has set a lower limit of its own
            resource.setrlimit(resource.RLIMIT_DATA, (min(limit + most * usual, ceiling), ceiling))
        start(self)

    threading.Thread.start = start_with_room  # type: ignore[method-assign]
