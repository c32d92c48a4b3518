"""One sandbox process as its worker sees it: its start and end, and its temporary folder."""

import asyncio
import fcntl
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.errors import ConfigError, ReachError
from reach_workers.proxies import Proxies
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox.network.supervisor import Supervisor, supervisor_for
from reach_workers.sandbox.protocol import (
    Described,
    MessagePipe,
    NewSecret,
    Ready,
    SandboxMessage,
    Setup,
    SetupFailed,
    ToWorker,
)
from reach_workers.sandbox.usage import free_space
from reach_workers.sandbox.warden import ALWAYS_ALLOWED_TEMP_BYTES, BUSY, BUSY_SECONDS, CANCELLED, Limits
from reach_workers.settings import Settings
from reach_workers.tls import certificate_variables
from reach_workers.worker.output import OutputLog
from reach_workers.worker.refusals import explained, with_latest
from reach_workers.worker.templates import Lifeline, fork_sandbox

ANSWER_SECONDS = 60
_TEMP_PREFIX = "reach-sandbox-"
_UNLOCKED_SECONDS = 60  # far longer than a new folder is without its lock


class SandboxFailed(ReachError):
    """The sandbox could not start or describe itself. Secrets are masked in the message."""


class ConfinementMissing(SandboxFailed):
    """The sandbox would not run tool code, because the kernel cannot confine it."""


class SandboxProcess:
    """Has a template fork a sandbox, and exchanges messages with it."""

    def __init__(
        self,
        spec: SandboxSpec,
        scrubber: Scrubber,
        on_message: Callable[[SandboxMessage], None] = lambda _: None,
        on_exit: Callable[[str], None] = lambda _: None,
        on_replace: Callable[[], None] = lambda: None,
        on_refusal: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`on_exit` is told how the process ended, once it and its descendants are certainly dead."""
        self._spec = spec
        self._scrubber = scrubber
        scrubber.add(*spec.masked)
        self.output = OutputLog(spec.name, scrubber)
        self._on_message = on_message
        self._on_exit = on_exit
        self._on_replace = on_replace
        self._on_refusal = on_refusal  # called in another thread
        self._refusals: list[str] = []
        self._supervisor: Supervisor | None = None
        self.dying = False
        self.exceeded: str | None = None  # if it was killed for passing a limit, the tool's error
        self._answer: asyncio.Future[SandboxMessage] | None = None
        self._lifeline: Lifeline | None = None
        self._busy_again_at = 0.0
        self._reaper: asyncio.Task[None] | None = None
        self._temp: TempFolder | None = None
        self._pipe = _AfterOutput(ToWorker, self._receive, self.kill)
        self._pipe.output = self.output
        self.send = self._pipe.send

    async def start(
        self, settings: Settings, secrets: dict[str, str], secret_files: list[str], stdin: int | None = None
    ) -> Ready:
        """Raises `SandboxFailed`."""
        private = [str(settings.env_file), str(settings.home), *secret_files]
        private += [str(settings.files_folder)] if settings.files_folder else []
        proxies = self._proxies(settings)
        try:
            self._temp = TempFolder()
            await self._spawn(self._temp, certificate_variables(settings.env, settings.root), stdin)
            if not self.dying:
                self._supervisor = supervisor_for(self._spec, self._refused, proxies)
        except OSError as error:
            raise SandboxFailed(f"No process could be started: {error}") from error
        finally:
            if self._temp and not self._lifeline:
                self._temp.remove()
        temp = self._temp.path
        # The supervisor logs in to the proxy, so that tool code never holds its password.
        env = (proxies.without_logins() if self._supervisor else proxies).variables()
        env |= {"HOME": temp, "TMPDIR": temp}
        setup = Setup(self._spec, secrets, str(settings.root), private, temp, settings.unconfined, env=env)
        setup.supervisor = self._supervisor.address if self._supervisor else None
        answer = await self.ask(setup)
        return answer if isinstance(answer, Ready) else Ready()

    async def ask(self, question: SandboxMessage, seconds: float = ANSWER_SECONDS) -> SandboxMessage:
        """For `Setup` and `Describe`, which have one answer each."""
        if self.dying:
            raise SandboxFailed("Its process has ended.")
        self.note_busy(time.monotonic())
        self._answer = asyncio.get_running_loop().create_future()
        self.send(question)
        try:
            answer = await asyncio.wait_for(self._answer, seconds)
        except TimeoutError:
            raise SandboxFailed(self._explained(f"It did not answer within {seconds} s.")) from None
        if isinstance(answer, SetupFailed):
            kind = ConfinementMissing if answer.not_confined else SandboxFailed
            raise kind(self._explained(self._scrubber.text(answer.message)[:2000]))
        return answer

    def note_busy(self, now: float) -> None:
        """Keeps the warden measuring closely. Repeat it for as long as a call runs."""
        if now > self._busy_again_at and self._lifeline:
            self._busy_again_at = now + BUSY_SECONDS / 4
            self._lifeline.tell(BUSY)

    def kill_orphans(self) -> None:
        """Those of its descendants whose parent has ended."""
        if self._lifeline:
            self._lifeline.tell(CANCELLED)

    def fills_the_disk(self) -> bool:
        """Whether the disk is all but full, with files of this sandbox on it."""
        assert self._temp
        folder = self._temp.path
        with suppress(OSError):
            return free_space(folder) < ALWAYS_ALLOWED_TEMP_BYTES and any(Path(folder).iterdir())
        return False

    def kill(self) -> None:
        if self._lifeline:
            self.dying = True
            self._lifeline.cut()

    async def close(self) -> None:
        self.kill()
        if self._reaper:
            await asyncio.shield(self._reaper)

    def _refused(self, text: str) -> None:
        self._refusals = with_latest(self._refusals, text)
        self._on_refusal(text)
        self.output.note(text)

    def _explained(self, message: str) -> str:
        return explained(message, map(self._scrubber.text, self._refusals))

    def _proxies(self, settings: Settings) -> Proxies:
        """A sandbox that has no use for the proxy gets neither its password nor a way to it."""
        proxies = Proxies(settings.env)
        if not proxies.needed_for(self._spec.network):
            return Proxies({})
        try:
            proxies.ports()
        except ConfigError as error:
            raise SandboxFailed(str(error)) from None
        self._scrubber.add(*proxies.passwords())
        return proxies

    async def _spawn(self, temp: "TempFolder", variables: dict[str, str], stdin: int | None) -> None:
        loop = asyncio.get_running_loop()
        with ExitStack() as sent, ExitStack() as kept:
            if stdin is None:
                sent.callback(os.close, stdin := os.open(os.devnull, os.O_RDONLY))
            ours, theirs = socket.socketpair()
            kept.enter_context(ours)
            sent.enter_context(theirs)
            readable, writable = os.pipe()
            kept.callback(os.close, readable)
            sent.callback(os.close, writable)
            descriptors = [stdin, writable, theirs.fileno()]
            limits = Limits(self._spec.memory_mb, temp.path)
            self._lifeline = await fork_sandbox(
                self._spec.kind, variables, limits, descriptors, self._on_replace
            )
            self._reaper = asyncio.create_task(self._reap(self._lifeline, temp))
            kept.pop_all()
        self.output.read_from(readable)
        await loop.create_unix_connection(lambda: self._pipe, sock=ours)

    def _receive(self, message: SandboxMessage) -> None:
        if isinstance(message, NewSecret):
            self._scrubber.add(message.value)
        elif not isinstance(message, Ready | SetupFailed | Described):
            self._on_message(message)
        elif self._answer and not self._answer.done():
            self._answer.set_result(message)

    async def _reap(self, lifeline: Lifeline, temp: "TempFolder") -> None:
        ended = await lifeline.ended
        self.dying, self.exceeded = True, ended.exceeded if ended else None
        if self._supervisor:
            self._supervisor.close()
        # Before any call's result, which may have to be stored on the disk that these files have filled.
        await asyncio.to_thread(temp.remove)
        with suppress(AttributeError):  # it was killed before the pipe was connected
            self._pipe.close()
        status = ended.status if ended else -signal.SIGKILL
        how = f"exited with status {status}" if status >= 0 else f"was killed ({signal.strsignal(-status)})"
        self.output.close()
        self._receive(SetupFailed(self.exceeded or f"Its process {how}; the worker's log has its output."))
        self._on_exit(how)


class _AfterOutput(MessagePipe):
    """Reads what was printed before each batch of messages, so that no answer overtakes its call's output."""

    output: OutputLog

    def data_received(self, data: bytes) -> None:
        self.output.catch_up()
        super().data_received(data)


class TempFolder:
    """A sandbox's private folder. It is locked for as long as its worker lives."""

    def __init__(self) -> None:
        # Unlike `rmtree`, this also removes what a tool has made read-only.
        self._folder = tempfile.TemporaryDirectory(prefix=_TEMP_PREFIX, ignore_cleanup_errors=True)
        self.path = self._folder.name
        self._lock = _locked(self.path)

    def remove(self) -> None:
        self._folder.cleanup()
        os.close(self._lock)


def remove_abandoned_folders() -> None:
    """A killed worker cannot remove its sandboxes' folders, so the next one does."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_TEMP_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _UNLOCKED_SECONDS:
                os.close(_locked(folder))
                shutil.rmtree(folder)


def _locked(folder: str | Path) -> int:
    """The lock ends with this process. Raises `OSError` if another holds it."""
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
