"""The warden: a sandbox's parent, which holds it to its limits and leaves none of its processes behind.

It is outside the sandbox's confinement, and runs no tool code. Its one link to the worker is a socket, the
lifeline. When that closes, because the worker wants it so or has died, the sandbox ends.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from time import monotonic, process_time

import msgspec

from reach_workers.sandbox import descendants, usage

# The worker sends a line of `Limits`, and then these bytes.
BUSY = b"b"  # a call is running; it holds for `BUSY_SECONDS`
CANCELLED = b"c"  # a call was stopped: kill the processes that have lost their parent
BUSY_SECONDS = 1.0

TEMP_BYTES = 4 << 30  # room for a few of the largest files that tools can pass to each other
ALWAYS_ALLOWED_TEMP_BYTES = 8 << 20
_FASTEST_GROWTH = 4 << 30  # in bytes a second
_SHORTEST_PAUSE, _LONGEST_BUSY_PAUSE, _IDLE_PAUSE = 0.01, 0.25, 2.0
_PAUSE_PER_WORK = 10  # so that measuring a large sandbox takes at most a tenth of a core


class Limits(msgspec.Struct, array_like=True):
    memory_mb: int
    temp: str


class Report(msgspec.Struct, tag=True):
    """What a warden tells the worker, one a line."""


class Started(Report):
    pass


class Replace(Report):
    """The sandbox should take no more calls: its leftover files could fail one, or its template is dead."""


class Ended(Report):
    """Every process of the sandbox is dead."""

    status: int
    exceeded: str | None = None  # the limit for which it was killed, as the tool's error


class Warden:
    def __init__(self, sandbox: int, lifeline: socket.socket, template: int) -> None:
        self._sandbox = sandbox
        self._lifeline = lifeline
        self._template = template
        self._status: int | None = None
        self._exceeded: str | None = None
        self._replaced = False
        self._busy_until = self._sweep_until = self._measure_at = 0.0

    def watch(self) -> None:
        try:
            with suppress(ConnectionError):
                self._wait_for_the_end()
        finally:
            status = self._kill_all()
        with suppress(ConnectionError):
            self._report(Ended(status, self._exceeded))

    def _wait_for_the_end(self) -> None:
        line, whole, _ = self._lifeline.recv(1 << 16).partition(b"\n")
        if not whole:
            return
        limits, signals = msgspec.json.decode(line, type=Limits), _signal_pipe()
        self._report(Started())
        self._measure_at = monotonic() + _IDLE_PAUSE
        events = select.poll()
        for each in (signals, self._lifeline.fileno()):
            events.register(each, select.POLLIN)
        while self._sandbox_lives() and not self._exceeded:
            for ready, _ in events.poll(max(0, self._measure_at - monotonic()) * 1000):
                if not (orders := os.read(ready, 4096)):
                    return
                if ready != signals:
                    self._obey(orders)
            if monotonic() < self._sweep_until:
                for pid in descendants.children(os.getpid()) - {self._sandbox}:
                    descendants.kill_child(pid)
            if monotonic() >= self._measure_at:
                self._measure(limits)

    def _obey(self, orders: bytes) -> None:
        now = monotonic()
        self._busy_until = now + BUSY_SECONDS
        self._measure_at = min(self._measure_at, now + _SHORTEST_PAUSE)
        if CANCELLED in orders:
            self._sweep_until = self._busy_until  # their parents may still be dying

    def _measure(self, limits: Limits) -> None:
        began, pids = process_time(), descendants.below(os.getpid())
        most_memory = limits.memory_mb << 20
        memory, temp = usage.memory(pids, most_memory), usage.temp_space(limits.temp, pids)
        half_of_the_disk = (temp + usage.free_space(limits.temp)) // 2
        most_temp = max(ALWAYS_ALLOWED_TEMP_BYTES, min(TEMP_BYTES, half_of_the_disk))
        if memory > most_memory:
            self._exceeded = (
                f"The tool was stopped: with its child processes, it needs more than its memory_mb of "
                f"{limits.memory_mb}."
            )
        elif temp > most_temp:
            self._exceeded = out_of_temp_space(most_temp)
        # Without the template, the worker is no longer an ancestor, which it must be to supervise sockets.
        elif (temp > most_temp // 2 or os.getppid() != self._template) and not self._replaced:
            self._replaced = True
            self._report(Replace())
        pause = _IDLE_PAUSE
        if monotonic() < self._busy_until:
            room = min(most_memory - memory, most_temp - temp)
            pause = min(max(room / _FASTEST_GROWTH, _SHORTEST_PAUSE), _LONGEST_BUSY_PAUSE)
        self._measure_at = monotonic() + max(pause, (process_time() - began) * _PAUSE_PER_WORK)

    def _sandbox_lives(self) -> bool:
        self._status = descendants.reap().get(self._sandbox)
        return self._status is None

    def _kill_all(self) -> int:
        """The sandbox's exit code. Each round's deaths make the next generation this process's children."""
        if self._status is None:
            descendants.kill_child(self._sandbox)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._sandbox, 0)[1])
        while orphans := descendants.children(os.getpid()):
            for pid in orphans:
                descendants.kill_child(pid)
            # Not for one in particular, whose end may wait on another's, as a traced process's does.
            os.wait()
            descendants.reap()
        return self._status

    def _report(self, report: Report) -> None:
        self._lifeline.sendall(msgspec.json.encode(report) + b"\n")


def out_of_temp_space(most: int) -> str:
    return (
        f"The tool was stopped: its temporary files took more than {most >> 20:,} MB. They may take "
        f"{TEMP_BYTES >> 20:,} MB, and at most half of the disk's free space. For more, use a folder in "
        "`paths: {write: [...]}`."
    )


def _signal_pipe() -> int:
    """Readable once a child has ended. A signal that is meant for a whole service leaves the warden alive."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return readable
