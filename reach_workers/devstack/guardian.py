"""A process that stops our children if we die without doing so, even by SIGKILL.

It reads "stage pid" lines from a pipe that only its parent can write. The pipe closes when the parent is
gone, on any system and whichever thread started the children.
"""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from enum import IntEnum

import psutil

GRACE_SECONDS = 30  # a worker drains within 25


class Stage(IntEnum):
    """The order of stopping: each stage needs the later ones to finish its work."""

    DOORS = 0
    WORKERS = 1
    KEEPER = 2
    REDIS = 3


class Guardian:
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

    def watch(self, pid: int, stage: Stage) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # a killed guardian is no reason to stop serving
            self._process.stdin.write(b"%d %d\n" % (stage, pid))

    def close(self) -> None:
        """Call this once the children have stopped."""
        self._process.kill()
        self._process.communicate()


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
