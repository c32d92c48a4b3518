"""Finding and killing the processes below this one.

Only a process's own children are ever signalled. Until it has reaped one, that id cannot be anyone else's.
"""

# This module uses os.path: pathlib is too slow for what runs many times a second.
# ruff: noqa: PTH123, PTH208
import ctypes
import fcntl
import os
import signal
import sys
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, so that none can leave."""
    if sys.platform == "linux" and _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "The sandbox's processes cannot be kept track of")


def _kernel_lists_children() -> bool:
    """One that was built without CONFIG_PROC_CHILDREN does not."""
    try:
        open(f"/proc/self/task/{os.getpid()}/children", "rb").close()
    except OSError as error:  # a confined process may be refused a file that exists
        return not isinstance(error, FileNotFoundError)
    return True


# Decided now, since `children` runs in a signal handler, which should not import.
_MUST_SEARCH = sys.platform == "linux" and not _kernel_lists_children()
if _MUST_SEARCH:
    import psutil


def children(pid: int) -> set[int]:
    found: set[int] = set()
    if _MUST_SEARCH:  # far slower: it reads the parent of every process
        with suppress(psutil.NoSuchProcess):
            found = {child.pid for child in psutil.Process(pid).children()}
        return found
    with suppress(OSError):  # it has ended, or there is no /proc
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as file:
                found.update(map(int, file.read().split()))
    return found


def below(pid: int) -> set[int]:
    """Children, their children, and so on."""
    found: set[int] = set()
    parents = [pid]
    while parents:
        new = children(parents.pop()) - found
        found |= new
        parents += new
    return found


def kill_child(pid: int) -> None:
    """With the group that it leads, if any: the kernel signals a whole group before any of it can fork."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def tie_group(group: int) -> list[int]:
    """Has the kernel kill the group when this process ends, even if the warden and template die with it.

    When one end of a pipe closes, the owner of the other is signalled. Only this process may hold these two.
    """
    ends = list(os.pipe())
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def reap() -> dict[int, int]:
    """The children that have ended, each with its exit code as `subprocess` gives it."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended
