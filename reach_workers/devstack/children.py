"""Child processes that are started again when they die."""

import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from reach_workers.devstack.guardian import Guardian, Stage

LONGEST_PAUSE = 30.0
STEADY_SECONDS = 10  # a child that lived this long was not failing at start

OnLine = Callable[[str, str], None]  # a child's name, and a line that it printed


@dataclass(frozen=True)
class Surroundings:
    """What all children of one stack share."""

    folder: Path
    env: Mapping[str, str]
    guardian: Guardian
    on_line: OnLine


class Child:
    """One `reach` command, running from the moment that it is made."""

    process: subprocess.Popen[bytes]
    _due: float | None  # when to start it again

    def __init__(self, name: str, arguments: list[str], stage: Stage, surroundings: Surroundings) -> None:
        self.name = name
        self.stage = stage
        self._arguments = arguments
        self._surroundings = surroundings
        self.last_lines: deque[str] = deque(maxlen=15)
        self._pause = 0.0
        self._start()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def last_words(self) -> list[str]:
        """The end of a dead child's output."""
        self._reader.join(timeout=1)
        return list(self.last_lines)

    def revive(self) -> None:
        """Call this often. A child that keeps failing at start is tried less and less often."""
        if self.running:
            return
        now = time.monotonic()
        if self._due is None:
            steady = now - self._started > STEADY_SECONDS
            self._pause = 0.5 if steady else min(self._pause * 2 or 0.5, LONGEST_PAUSE)
            self._due = now + self._pause
            self._surroundings.on_line(self.name, f"{self._ending()}; starting again in {self._pause:g} s")
        elif now >= self._due:
            self._start()

    def _ending(self) -> str:
        status = self.process.returncode
        return f"killed by signal {-status}" if status < 0 else f"ended with status {status}"

    def _start(self) -> None:
        self.process = subprocess.Popen(
            # -P: a file such as redis.py in the user's folder must not replace a library.
            [sys.executable, "-P", "-u", "-m", "reach_workers", *self._arguments],
            cwd=self._surroundings.folder,
            env=self._surroundings.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the stack, which stops its children in order
        )
        self._surroundings.guardian.watch(self.process.pid, self.stage)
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
                self._surroundings.on_line(self.name, line)
