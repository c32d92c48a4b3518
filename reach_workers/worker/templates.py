"""A worker's template processes, one for each kind of sandbox in use, and its link to each sandbox's warden.

    worker -> template -> warden -> sandbox -> the tool's programs

A template is a new program, not a fork of the worker, so it has none of the worker's memory or variables.
"""

import asyncio
import errno
import os
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from reach_workers.sandbox.warden import Ended, Limits, Replace, Started

_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH")
_FORK_SECONDS = 30
_decode_report = msgspec.json.Decoder(Started | Replace | Ended).decode


class Lifeline(asyncio.Protocol):
    """The socket to one warden."""

    def __init__(self, on_replace: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self.started: asyncio.Future[bool] = loop.create_future()
        self.ended: asyncio.Future[Ended | None] = loop.create_future()  # None if the warden was killed
        self._on_replace = on_replace
        self._partial = b""
        self._socket, self.theirs = socket.socketpair()

    async def connect(self, limits: Limits) -> None:
        self._socket.sendall(msgspec.json.encode(limits) + b"\n")
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._socket)

    def tell(self, order: bytes) -> None:
        with suppress(OSError):  # the warden has ended
            self._socket.send(order)

    def cut(self) -> None:
        """Has the warden kill the sandbox. It can still say when that is done."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def data_received(self, data: bytes) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for report in map(_decode_report, lines):
            if isinstance(report, Replace):
                self._on_replace()
            elif isinstance(report, Ended):
                self.ended.set_result(report)
            else:
                self.started.set_result(True)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.started.done():
            self.started.set_result(False)
        if not self.ended.done():
            self.ended.set_result(None)


class TemplateProcess:
    """It outlives any one event loop, since a worker learns its tools on another than it runs them on."""

    def __init__(self, kind: str, env: dict[str, str]) -> None:
        self._made_with = env, _installed_at()
        self.used_at = time.monotonic()
        self._requests, theirs = socket.socketpair()
        self._requests.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-m", "reach_workers.sandbox.template", str(theirs.fileno()), kind],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, name="reach-template", daemon=True).start()

    def is_current(self, env: dict[str, str]) -> bool:
        serves = self._requests.fileno() != -1 and self._process.poll() is None
        return serves and self._made_with == (env, _installed_at())

    async def request(self, descriptors: list[int]) -> None:
        self.used_at = time.monotonic()
        while True:
            try:
                socket.send_fds(self._requests, [b"f"], descriptors)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
            await asyncio.sleep(0.01)  # the kernel holds only so many requests for a template that is busy

    def retire(self) -> None:
        """It forks no more, and ends with its last sandbox."""
        self._requests.close()

    def kill(self) -> None:
        self._process.kill()


_templates: dict[str, TemplateProcess] = {}


async def fork_sandbox(
    kind: str,
    variables: dict[str, str],
    limits: Limits,
    descriptors: list[int],
    on_replace: Callable[[], None],
) -> Lifeline:
    """Every sandbox of the kind can read `variables`. `descriptors` are stdin, output and `main`'s arguments.

    Raises `OSError`.
    """
    env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ} | variables
    for _ in range(2):  # a template may have been killed just now
        template, lifeline = _template_for(kind, env), Lifeline(on_replace)
        try:
            async with asyncio.timeout(_FORK_SECONDS):
                with lifeline.theirs:
                    await lifeline.connect(limits)
                    await template.request([lifeline.theirs.fileno(), *descriptors])
                if await asyncio.shield(lifeline.started):
                    return lifeline
        except TimeoutError:
            template.kill()
        except OSError:  # it is dead
            pass
        except BaseException:
            lifeline.cut()
            raise
        lifeline.cut()
        template.retire()
    raise OSError("its template could not fork one; the worker's log has any output.")


def _template_for(kind: str, env: dict[str, str]) -> TemplateProcess:
    if template := _templates.get(kind):
        if template.is_current(env):
            return template
        template.retire()
    _templates[kind] = TemplateProcess(kind, env)
    return _templates[kind]


def retire_templates(kept: Collection[str], unused_seconds: float) -> None:
    for kind, template in list(_templates.items()):
        if kind not in kept and time.monotonic() - template.used_at >= unused_seconds:
            _templates.pop(kind).retire()


def _installed_at() -> list[int]:
    """Changes when a package is installed, which a running Python may not see, or only in part."""
    return [folder.stat().st_mtime_ns for folder in map(Path, site.getsitepackages()) if folder.exists()]
