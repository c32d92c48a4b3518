"""The template: a process that has imported what one kind of sandbox needs, and forks each sandbox from that.

A worker runs `python -I -m reach_workers.sandbox.template FD KIND`. Every sandbox gets a copy of this memory,
so nothing private may ever enter it: a request is one byte and some descriptors, which only the fork reads.
"""

import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from reach_workers.sandbox import descendants
from reach_workers.sandbox.__main__ import main as run_sandbox
from reach_workers.sandbox.confinement import in_force
from reach_workers.sandbox.runtime import runtime_for
from reach_workers.sandbox.warden import Warden

_MOST_DESCRIPTORS = 16


class Template:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._wardens: set[int] = set()

    def serve(self) -> None:
        """Returns once the worker has hung up, and the last sandbox has ended."""
        me = os.getpid()
        descendants.adopt_orphans()
        signal.signal(signal.SIGCHLD, self._reap)
        while descriptors := socket.recv_fds(self._requests, 1, _MOST_DESCRIPTORS)[1]:
            # Or `_reap` could take the new warden for a stranger.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            if not (pid := os.fork()):
                self._requests.close()
                _become_warden(me, *descriptors)
            self._wardens.add(pid)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            for each in descriptors:
                os.close(each)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        while self._wardens:
            signal.sigwait([signal.SIGCHLD])
            self._reap()

    def _reap(self, *_: object) -> None:
        self._wardens.difference_update(descendants.reap())  # in place: a handler can interrupt itself
        # Any other child is what a killed warden has left of its sandbox.
        for pid in descendants.children(os.getpid()) - self._wardens:
            descendants.kill_child(pid)


def _become_warden(template: int, lifeline: int, stdin: int, output: int, *for_sandbox: int) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for source, target in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.close(stdin)
        os.close(output)
        descendants.adopt_orphans()
        if not (pid := os.fork()):
            os.close(lifeline)
            os.setsid()
            run_sandbox(*for_sandbox)
        else:
            for each in for_sandbox:
                os.close(each)
            Warden(pid, socket.socket(fileno=lifeline), template).watch()
    except BaseException:  # noqa: BLE001 - a fork must never return into the template's loop
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _preload(kind: str) -> None:
    with suppress(Exception):  # the sandbox meets the same error, and can report it
        runtime_for(kind)
    in_force()
    # The collector writes to each object that it visits, which would copy the page into every sandbox.
    gc.freeze()


if __name__ == "__main__":
    _preload(sys.argv[2])
    Template(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)
