"""One sandbox process, from the worker's side."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.errors import ReachError
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox.protocol import Broken, Described, Learned, Message, Pipe, Ready, Setup, ToWorker
from reach_workers.settings import Settings
from reach_workers.tls import certificate_variables
from reach_workers.worker.output import Output
from reach_workers.worker.temp_folders import TempFolder

ANSWER_SECONDS = 60
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH")


class SandboxFailed(ReachError):
    """The sandbox could not start or describe itself. Secrets are masked in the message."""


class ConfinementMissing(SandboxFailed):
    """The sandbox would not run tool code, because the kernel cannot confine it."""


class Process:
    _temp: TempFolder  # once it has been started

    def __init__(
        self,
        spec: SandboxSpec,
        scrubber: Scrubber,
        on_message: Callable[[Message], None] = lambda _: None,
        on_exit: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_exit` is told how the process ended, once it and its descendants are certainly dead."""
        self._spec = spec
        self._scrubber = scrubber
        scrubber.add(*spec.masked)
        self.output = Output(spec.name, scrubber)
        self._on_message = on_message
        self._on_exit = on_exit
        self._answer: asyncio.Future[Message] | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._reaper: asyncio.Task[None] | None = None
        self._pipe = Pipe(ToWorker, self._receive, self.kill)
        self.send = self._pipe.send

    async def start(self, settings: Settings, secrets: dict[str, str], secret_files: list[str]) -> None:
        private = [str(settings.env_file), str(settings.home), *secret_files]
        try:
            await self._spawn(certificate_variables(settings.env, settings.root))
        except OSError as error:
            if hasattr(self, "_temp") and not self._child:
                self._temp.remove()
            raise SandboxFailed(f"No process could be started: {error}") from error
        await self.ask(
            Setup(self._spec, secrets, str(settings.root), private, self._temp.path, settings.unconfined)
        )

    async def ask(self, question: Message) -> Message:
        """For `Setup` and `Describe`, which have one answer each."""
        if self._reaper:
            raise SandboxFailed("Its process has ended.")
        self._answer = asyncio.get_running_loop().create_future()
        self.send(question)
        try:
            answer = await asyncio.wait_for(self._answer, ANSWER_SECONDS)
        except TimeoutError:
            raise SandboxFailed(f"It did not answer within {ANSWER_SECONDS} s.") from None
        if isinstance(answer, Broken):
            kind = ConfinementMissing if answer.not_confined else SandboxFailed
            raise kind(self._scrubber.text(answer.message)[:2000])
        return answer

    @property
    def dying(self) -> bool:
        return self._reaper is not None

    def kill(self) -> None:
        if self._child and not self._reaper:
            # The process is not reaped yet, so its id cannot belong to anyone else.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._reaper = asyncio.create_task(self._reap(self._child))

    async def close(self) -> None:
        self.kill()
        if self._reaper:
            await asyncio.shield(self._reaper)

    async def _spawn(self, certificates: dict[str, str]) -> None:
        loop = asyncio.get_running_loop()
        self._temp = TempFolder()
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | certificates
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(  # noqa: ASYNC220 (the parent-death signal follows this thread)
                [sys.executable, "-I", "-m", "reach_workers.sandbox", str(theirs.fileno())],
                env=env | {"HOME": self._temp.path, "TMPDIR": self._temp.path},
                cwd=self._temp.path,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        await loop.create_unix_connection(lambda: self._pipe, sock=ours)
        await loop.connect_read_pipe(lambda: self.output, self._child.stdout)

    def _receive(self, message: Message) -> None:
        if isinstance(message, Learned):
            self._scrubber.add(message.value)
        elif not isinstance(message, Ready | Broken | Described):
            self._on_message(message)
        elif self._answer and not self._answer.done():
            self._answer.set_result(message)

    async def _reap(self, child: subprocess.Popen[bytes]) -> None:
        while child.poll() is None:
            await asyncio.sleep(0.005)
        with suppress(AttributeError):  # it was killed before the pipe was connected
            self._pipe.close()
        status = child.returncode
        how = f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        self._receive(Broken(f"Its process {how}; the worker's log has its output."))
        self._on_exit(how)
        await asyncio.to_thread(self._temp.remove)
