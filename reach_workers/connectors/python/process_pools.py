"""Makes `multiprocessing`, and so `ProcessPoolExecutor`, work in a sandbox.

Its locks and shared memory are files in /dev/shm. All programs share that folder, so a tool that could use it
could read the memory of others. Here they become files in the sandbox's temporary folder instead.

This replaces private parts of the standard library; `tests/sandbox/test_process_pools.py` is the contract.
"""

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import mmap
import os
import tempfile
from multiprocessing import heap, shared_memory, spawn, synchronize, util
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from reach_workers.catalog.definitions import Code
from reach_workers.sandbox.code import RegistryModules

_SEMAPHORE_BYTES = 256  # more than any C library's `sem_t`
_libc = ctypes.CDLL(None, use_errno=True)
_preparation_data = spawn.get_preparation_data


def enable_process_pools(code: Code, root: str, file: str) -> None:
    """`file` is the tool's. A process that is spawned rather than forked imports it again."""
    # `_multiprocessing` itself stays as it is: joblib tries it, and runs in one process if it is refused.
    vars(synchronize)["_multiprocessing"] = SimpleNamespace(SemLock=FileSemaphore)
    vars(shared_memory).update(
        _posixshmem=SimpleNamespace(
            shm_open=lambda name, flags, mode: os.open(_path(name), flags, mode),
            shm_unlink=lambda name: _path(name).unlink(),
        ),
        # What a tool forgets to unlink goes with its folder.
        resource_tracker=SimpleNamespace(register=lambda *_: None, unregister=lambda *_: None),
    )
    heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    in_child = _RunWhenUnpickled(code, root, file)
    spawn.get_preparation_data = lambda name: _preparation_data(name) | {"reach": in_child}


class _RunWhenUnpickled:
    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_child, self._arguments


def _prepare_child(code: Code, root: str, file: str) -> None:
    enable_process_pools(code, root, file)
    RegistryModules(code, root).load(file)


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"shm.{name.lstrip('/')}")


class FileSemaphore(_multiprocessing.SemLock):  # type: ignore[misc]
    """The standard library's semaphore, in a mapped file. Another process finds it by its `handle`."""

    _path: str
    _memory: mmap.mmap

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Self:
        path = _path(name)
        with path.open("xb") as file:
            file.write(bytes(_SEMAPHORE_BYTES))
        semaphore = cls._rebuild(str(path), kind, maxvalue, None)
        if unlink:  # only forks will use it
            path.unlink()
        else:
            util.Finalize(semaphore, path.unlink, kwargs={"missing_ok": True})
        if _libc.sem_init(ctypes.c_void_p(_address(semaphore._memory)), True, value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return semaphore

    @classmethod
    def _rebuild(cls, path: str, kind: int, maxvalue: int, name: None, /) -> Self:
        with Path(path).open("r+b") as file:
            memory = mmap.mmap(file.fileno(), _SEMAPHORE_BYTES)
        semaphore: Self = super()._rebuild(_address(memory), kind, maxvalue, None)
        semaphore._path, semaphore._memory = path, memory
        return semaphore

    @property
    def handle(self) -> str:
        return self._path


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
