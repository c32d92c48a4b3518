"""Child processes that are restarted when they die, and that never outlive their parent.

Run as a script, this file is the guardian: a process that stops the children if the parent dies without
doing so, even by SIGKILL. It reads "stage pid" lines from a pipe that only the parent can write, and acts
when that pipe closes.
"""

import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import psutil

GRACE_SECONDS = 30  # between asking a process to stop and killing it
LONGEST_PAUSE = 30.0
STEADY_SECONDS = 10  # a child that lived this long was not failing at start

OnLine = Callable[[str, str], None]  # a child's name, and a line that it printed


class StopOrder(IntEnum):
    """The order of stopping: each stage needs the later ones to finish its work."""

    GATEWAY = 0
    WORKERS = 1
    KEEPER = 2
    REDIS = 3


class Guardian:
    """The parent's handle on the guardian process."""

    def __init__(self, *held_files: int) -> None:
        """`held_files` stay open, and so locked, until the last child is gone."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=held_files,
            start_new_session=True,
        )

    def watch(self, pid: int, stage: StopOrder) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # a killed guardian is no reason to stop serving
            self._process.stdin.write(b"%d %d\n" % (stage, pid))

    def close(self) -> None:
        """Call this once the children have stopped."""
        self._process.kill()
        self._process.communicate()


@dataclass(frozen=True)
class ChildContext:
    """What all children of one stack share."""

    folder: Path
    env: Mapping[str, str]
    guardian: Guardian
    on_line: OnLine


class Child:
    """One `reach` command, running from the moment that it is made."""

    process: subprocess.Popen[bytes]
    _due: float | None  # when to start it again

    def __init__(self, name: str, arguments: list[str], stage: StopOrder, context: ChildContext) -> None:
        self.name = name
        self.stage = stage
        self._arguments = arguments
        self._context = context
        self.last_lines: deque[str] = deque(maxlen=15)
        self._pause = 0.0
        self._start()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def final_output(self) -> list[str]:
        """The end of a dead child's output."""
        self._reader.join(timeout=1)
        return list(self.last_lines)

    def restart_if_dead(self) -> None:
        """Call this often. A child that keeps failing at start is tried less and less often."""
        if self.running:
            return
        now = time.monotonic()
        if self._due is None:
            steady = now - self._started > STEADY_SECONDS
            self._pause = 0.5 if steady else min(self._pause * 2 or 0.5, LONGEST_PAUSE)
            self._due = now + self._pause
            self._context.on_line(self.name, f"{self._ending()}; starting again in {self._pause:g} s")
        elif now >= self._due:
            self._start()

    def _ending(self) -> str:
        status = self.process.returncode
        return f"killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def _start(self) -> None:
        self.process = subprocess.Popen(
            # -P: a file such as redis.py in the user's folder must not replace a library.
            [sys.executable, "-P", "-u", "-m", "reach_workers", *self._arguments],
            cwd=self._context.folder,
            env=self._context.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the stack, which stops its children in order
        )
        self._context.guardian.watch(self.process.pid, self.stage)
        self._started = time.monotonic()
        self._due = None
        self._reader = threading.Thread(target=self._read, args=[self.process], daemon=True)
        self._reader.start()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for raw in process.stdout:
                line = raw.decode(errors="replace").rstrip()
                self.last_lines.append(line)
                self._context.on_line(self.name, line)


def _guard() -> None:
    stages: dict[int, list[psutil.Process]] = defaultdict(list)
    for line in sys.stdin:
        stage, pid = map(int, line.split())
        with suppress(psutil.Error):
            # A psutil.Process knows its start time, so it never signals a later owner of the same pid.
            stages[stage] = [*filter(_alive, stages[stage]), psutil.Process(pid)]
    for stage in sorted(stages):
        _stop(stages[stage])


def _stop(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


if __name__ == "__main__":
    _guard()
