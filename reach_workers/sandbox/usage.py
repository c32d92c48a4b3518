"""How much memory and temporary space a sandbox's processes use together.

The kernel bounds these for a group of processes only in a cgroup, which a worker without root seldom has.
"""

# This module uses os.path: pathlib is too slow for what runs many times a second.
# ruff: noqa: PTH101, PTH116, PTH123
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

_RESIDENT = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
_OWN_SHARE = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)
_SMALLEST_FILE = 4096  # or empty files could use up the disk's inodes


def memory(pids: Collection[int], limit: int) -> int:
    """In bytes, without mapped files, which the kernel can drop. Exact only if it is near `limit`."""
    resident = {pid: _total(_RESIDENT, f"/proc/{pid}/status") for pid in pids}
    if sum(resident.values()) <= limit:
        return sum(resident.values())
    # That counted a page once for each fork that shares it. This is far slower, and a process can hide it.
    return sum(
        _total(_OWN_SHARE, f"/proc/{pid}/smaps_rollup") or _total(_RESIDENT, f"/proc/{pid}/status")
        for pid in pids
    )


def _total(lines: re.Pattern[bytes], path: str) -> int:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return sum(map(int, lines.findall(file.read()))) << 10
    return 0


def temp_space(folder: str, pids: Collection[int]) -> int:
    """In bytes: what is in `folder`, and the open files that have no name, such as a `TemporaryFile`."""
    files = {(each.st_dev, each.st_ino): each.st_blocks for each in (*_files_in(folder), *_nameless(pids))}
    return sum(max(blocks * 512, _SMALLEST_FILE) for blocks in files.values())


def free_space(folder: str) -> int:
    """On the disk that holds `folder`, in bytes."""
    disk = os.statvfs(os.path.dirname(folder))  # noqa: PTH120
    return disk.f_bavail * disk.f_frsize


def _files_in(top: str) -> Iterator[os.stat_result]:
    folders = [top]
    while folders:
        folder = folders.pop()
        with suppress(OSError):  # the tool has just removed it
            if not os.access(folder, os.R_OK | os.X_OK):
                os.chmod(folder, stat.S_IRWXU)
            for entry in list(os.scandir(folder)):
                with suppress(OSError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def _nameless(pids: Collection[int]) -> Iterator[os.stat_result]:
    for pid in pids:
        with suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):  # noqa: PTH208
                with suppress(OSError):
                    file = os.stat(f"/proc/{pid}/fd/{descriptor}")
                    # Opened to write: a large file that is replaced while the tool reads it is not its doing.
                    nameless = stat.S_ISREG(file.st_mode) and not file.st_nlink
                    if nameless and os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & stat.S_IWUSR:
                        yield file
