"""`Runtime`, the part of a connector that runs in a sandbox: the `RUNTIME` of `connectors/KIND/runtime.py`.

The sandbox does the rest: confinement, deadlines, cancelling, and turning exceptions into outcomes.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from itertools import count
from typing import Any, Generic, TypeVar

import msgspec

from reach_workers.calls import Outcome, Progress, Result
from reach_workers.catalog.definitions import Operation, SandboxSpec
from reach_workers.errors import ConfigError
from reach_workers.proxies import Proxies
from reach_workers.results.masking import Scrubber
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.code import RegistryModules
from reach_workers.sandbox.confinement import require_confinement
from reach_workers.sandbox.protocol import (
    ChildCall,
    FileRequest,
    HostCall,
    Job,
    NewSecret,
    ProgressUpdate,
    SandboxMessage,
    Setup,
)

Plan = TypeVar("Plan")

_MAX_PROGRESS_CHARS = 500


class Failed(Exception):
    """Ends a job with this outcome. The sandbox masks its message."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error.message if outcome.error else "")
        self.outcome = outcome


class Outgrown(Exception):
    """Raised by `run` before it has done anything: the job needs a sandbox with a fresh `grant`."""


class Sandbox:
    """What a runtime has to work with. Use its methods on the event loop only."""

    send: Callable[[SandboxMessage], None]  # from `start()` on

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.spec = setup.spec
        self.secrets = setup.secrets  # replaced, never changed, so a running job keeps its values
        self.scrubber = Scrubber(
            [*setup.secrets.values(), *setup.spec.masked, *Proxies(os.environ).passwords()]
        )
        self.children: dict[int, asyncio.Future[bytes]] = {}
        self.next_number = count().__next__

    @cached_property
    def modules(self) -> RegistryModules:
        """The registry's Python files."""
        if self.spec.code is None:
            raise ConfigError(f"{self.spec.name} was given no code to run.")
        require_confinement(self.setup)
        return RegistryModules(self.spec.code, self.setup.root)

    def learn(self, secret: str) -> None:
        """Mask this value from now on, here and in the worker."""
        self.scrubber.add(secret)
        self.send(NewSecret(secret))

    def report(self, job: Job, progress: float, total: float | None, message: str | None) -> None:
        text = message and self.scrubber.text(message)[:_MAX_PROGRESS_CHARS]
        self.send(ProgressUpdate(job.id, Progress(job.call_id, progress, total, text)))

    async def call(self, job: Job, tool: str, arguments: bytes) -> Result:
        """A nested call, which the worker admits like any other."""
        message = ChildCall(job.id, self.next_number(), tool, arguments)
        return msgspec.json.decode(await self.request(message), type=Result)

    async def ask(self, job: Job, request: bytes) -> bytes:
        return await self.request(HostCall(job.id, self.next_number(), request))

    async def request(self, message: ChildCall | HostCall | FileRequest) -> bytes:
        self.send(message)
        self.children[message.number] = asyncio.get_running_loop().create_future()
        try:
            return await self.children[message.number]
        finally:
            del self.children[message.number]


class Runtime(ABC, Generic[Plan]):
    """Built once the process is confined, before its event loop exists."""

    # If set, this gets the main thread for good, and the event loop runs in another.
    main_thread: Callable[[], None] | None = None

    # True if it refuses .env files itself, so that confinement need not search its folders for them.
    hides_env_files = False
    # True if a cancelled job may leave threads or programs behind. The worker then replaces the process.
    replace_after_cancel = False

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    @staticmethod
    def program_paths(setup: Setup) -> set[str]:
        """The code of a program that it starts, which the sandbox may then read and execute."""
        return set()

    @staticmethod
    def grant(setup: Setup) -> SandboxSpec:
        """The spec to be confined to, for a kind whose ports or files are known only from its secrets."""
        return setup.spec

    async def start(self) -> None:
        """Get warm. `Ready` follows."""

    async def describe(self) -> Any:
        """The tools on offer, as JSON types, for kinds whose tools are not listed in the registry."""
        return []

    @abstractmethod
    def prepare(self, operation: Operation) -> Plan:
        """Work out, once per tool, whatever `run` would otherwise repeat."""

    @abstractmethod
    async def run(self, job: Job, plan: Plan, shaper: Shaper) -> Outcome:
        """One attempt: hand the raw value to `shaper`, or raise `Failed`.

        When cancelled, it must not return or raise before its work has really ended.
        """


def runtime_for(kind: str) -> type[Runtime[Any]]:
    """This runs before confinement, so importing a runtime must start no thread and no tool code."""
    runtime: type[Runtime[Any]] = import_module(f"reach_workers.connectors.{kind}.runtime").RUNTIME
    return runtime
