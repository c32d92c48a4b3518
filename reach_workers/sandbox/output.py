"""A sandbox's standard streams: it labels what each job prints, so that the worker can tell calls apart.

All output goes through one pipe, at once and unbuffered, since what a tool printed last matters most when it
is killed. Where jobs share the process, a job's writes go as frames. Whatever else reaches the pipe, such as
the output of a C library, has no label. `worker/output.py` reads both.
"""

import faulthandler
import io
import logging
import os
import select
import selectors
import stat
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.sandbox.protocol import Job

FRAME_MARK = b"\0\xffreach\xfe"  # not valid in UTF-8 text
FRAME_HEADER = struct.Struct(">qHH")  # the job's id, and the sizes of its call's id and of the output
WANTS_INPUT = -1  # in place of a job's id: the sandbox waits for a line on its standard input

# They log every request at INFO, so no call through `ctx.http` would be a silent one.
_CHATTY_LOGGERS = ("httpx", "httpx2", "mcp")
_PIPE_BYTES = 1 << 20  # all that a pipe can hold
_NO_DEBUGGER = "breakpoint() was skipped. It stops only under `reach run`."

current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)


def open_streams() -> None:
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        raw = _Output(descriptor, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    faulthandler.enable(2, all_threads=False)
    if not stat.S_ISFIFO(os.fstat(0).st_mode):
        sys.breakpointhook = lambda *_, **__: print(_NO_DEBUGGER, file=sys.stderr)
        return
    # `reach run` passes on what its user types. Programs get no input, as under a worker.
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Input(os.dup(0))), "utf-8", "replace")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def capture_tool_code(spec: SandboxSpec) -> None:
    """Lets through what it logs, and has the thread pools of a job print under its label."""
    # With no handler of ours in the way, a tool's own `logging.basicConfig` still takes effect.
    logging.root.setLevel(logging.INFO)
    logging.lastResort = logging.StreamHandler(sys.stderr)
    logging.lastResort.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    if not spec.exclusive:
        _label_thread_pools()
        # A forked process may go on to serve other jobs, as that of a pool does.
        os.register_at_fork(after_in_child=_leave_job)


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        content = bytes(data)
        if job := current_job.get():
            program_pipes.flush()  # so that what a program has printed comes first
            _write_frames(job, content)
        else:
            _write(self.fileno(), content)
        return len(content)


class _Input(io.FileIO):
    def readinto(self, buffer: Any) -> int | None:
        _write(1, FRAME_MARK + FRAME_HEADER.pack(WANTS_INPUT, 0, 0))
        return super().readinto(buffer)

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)  # which goes through `read`

    def read(self, size: int | None = -1, /) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size) or b""


def _write_frames(job: Job, content: bytes) -> None:
    # The kernel never mixes a write of at most PIPE_BUF bytes with another.
    call_id = job.call_id.encode()[:256]
    room = select.PIPE_BUF - len(FRAME_MARK) - FRAME_HEADER.size - len(call_id)
    for start in range(0, len(content), room):
        piece = content[start : start + room]
        _write(2, FRAME_MARK + FRAME_HEADER.pack(job.id, len(call_id), len(piece)) + call_id + piece)


def _write(descriptor: int, content: bytes) -> None:
    while content:
        try:
            content = content[os.write(descriptor, content) :]
        except BlockingIOError:  # a program that shares the pipe, such as Node, has made it non-blocking
            select.select([], [descriptor], [])


class _ProgramPipes:
    """A pipe for each program that a job starts. One thread copies them to ours, under their labels."""

    def __init__(self) -> None:
        self._pipes: selectors.BaseSelector | None = None
        self._lock = threading.RLock()

    def open(self, job: Job) -> int:
        """Returns the end for the program to write to."""
        with self._lock:
            self.flush()  # pipes that are ready together are read in any order
            if self._pipes is None:
                pipes = selectors.DefaultSelector()
                # Not on the event loop, which a tool may block while it waits for the program.
                threading.Thread(target=self._follow, args=[pipes], daemon=True).start()
                self._pipes = pipes
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            self._pipes.register(reader, selectors.EVENT_READ, job)
        return writer

    def flush(self) -> None:
        """Passes on what programs have printed so far."""
        if self._pipes is None:
            return
        with self._lock, suppress(OSError):  # a signal handler that prints may have read the pipe first
            for pipe, _ in self._pipes.select(0):
                if content := os.read(pipe.fd, _PIPE_BYTES):
                    _write_frames(pipe.data, content)
                else:
                    self._pipes.unregister(pipe.fd)
                    os.close(pipe.fd)

    def forget(self) -> None:
        """In a fork, which has neither the thread nor a right to its parent's pipes."""
        self._pipes, self._lock = None, threading.RLock()

    def _follow(self, pipes: selectors.BaseSelector) -> None:
        while True:
            pipes.select()
            self.flush()


program_pipes = _ProgramPipes()


@contextmanager
def labelled_streams(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The options with which to start a program, so that what it prints counts as the current job's."""
    ours = (None, 1, 2, sys.stdout, sys.stderr)
    inherited = [name for name in ("stdout", "stderr") if options.get(name) in ours]
    if not (inherited and (job := current_job.get())):
        yield options
        return
    writer = program_pipes.open(job)
    try:
        yield options | dict.fromkeys(inherited, writer)
    finally:
        os.close(writer)


def _label_thread_pools() -> None:
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(submit)
    def submit_labelled(self: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        return submit(self, _run_for, current_job.get(), function, *arguments, **options)

    ThreadPoolExecutor.submit = submit_labelled  # type: ignore[method-assign]


def _run_for(job: Job | None, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    current_job.set(job)
    return function(*arguments, **options)


def _leave_job() -> None:
    current_job.set(None)
    program_pipes.forget()
