"""Finds out which tools a registry has, for a worker and for `reach check`.

`registry.loading` reads the files. The tools of a Python file or an MCP server are known only once a sandbox
has imported or asked it, so this starts such sandboxes. Tool code is never imported outside one.
"""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from reach_workers.catalog.definitions import PLATFORM, Binding, Catalog, SandboxSpec, Source
from reach_workers.catalog.memory import memory_tools
from reach_workers.catalog.teams import source_name, team_sources
from reach_workers.errors import ReachError, RegistryError
from reach_workers.ledger.status import WorkerStatus
from reach_workers.registry.data_files import with_data_rules
from reach_workers.registry.loading import Registry, read_registry
from reach_workers.registry.tools import Part
from reach_workers.results.masking import Scrubber, is_weak
from reach_workers.sandbox.confinement import NotConfined, confines_files
from reach_workers.sandbox.protocol import LISTING_TOKEN, Describe, Described
from reach_workers.settings import Settings, read_environment
from reach_workers.worker.builtins import BUILTINS
from reach_workers.worker.connections import token_for_listing
from reach_workers.worker.file_watch import Stamp, files_in, stamp_of
from reach_workers.worker.process import ConfinementMissing, SandboxFailed, SandboxProcess
from reach_workers.worker.secrets import MissingSecret, SecretReader

_PROBES_AT_ONCE = 4
_START_SECONDS = 5  # how long a starting worker waits for outside systems
_BUILT_IN = "(built in)"
_NOT_ASKED = "It has not answered yet."
_CONNECT_TO_LIST = "If it lists its tools only to its users, an admin connects it on the Connections page."
_NOT_WANTED = "It is not started, as this worker serves none of its tools."


@dataclass(frozen=True)
class RemoteListing:
    """What an outside system said of its tools, or why it did not."""

    spec: SandboxSpec | None
    described: Any = None
    failure: str | None = None
    not_confined: bool = False


@dataclass
class LoadedRegistry:
    """A registry that passed its checks."""

    registry: Registry
    stamp: Stamp
    parts: dict[str, list[Binding]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # source -> why it is not loaded
    refused: frozenset[str] = frozenset()  # those of `missing` whose code this kernel cannot confine
    answers: dict[str, RemoteListing] = field(
        default_factory=dict
    )  # the last good one of each outside system

    @property
    def bindings(self) -> dict[str, Binding]:
        return {each.operation.tool.name: each for part in self.parts.values() for each in part}

    @property
    def problems(self) -> list[str]:
        """A source that this worker leaves to others on purpose is missing, but no problem."""
        return [why for why in self.missing.values() if not why.endswith(_NOT_WANTED)]

    @property
    def sources(self) -> dict[str, Source]:
        tools = {name: tuple(each.operation.tool for each in part) for name, part in self.parts.items()}
        built_in = BUILTINS + memory_tools(
            self.registry.access, [tool for each in tools.values() for tool in each]
        )
        fixed = {"(access)": self.registry.access, _BUILT_IN: Source(tools=built_in)}
        fixed |= {name: Source(refusal=self.missing[name]) for name in self.refused & self.missing.keys()}
        own = fixed | {name: Source(tools=each) for name, each in tools.items()}
        return team_sources(self.registry.team, own)

    @property
    def missing_sources(self) -> list[str]:
        """Those of `missing`, named as in `sources`."""
        return [source_name(self.registry.team, name) for name in self.missing]

    def check_uses(self) -> None:
        """Of the tools, by budgets, schedules and triggers."""
        complete = self.parts.keys() >= self.registry.parts.keys()
        sources = list(self.sources.values())
        self.registry.check_budgets(sources, complete)
        self.registry.check_starts(sources, complete)


@dataclass
class CheckReport:
    catalog: Catalog
    warnings: list[str]
    loaded: LoadedRegistry
    unchecked: frozenset[str]  # the tools of `catalog` that the globs leave out


def check_registry(settings: Settings, tools: Sequence[str] = (), exclude: Sequence[str] = ()) -> CheckReport:
    """Loads the registry as a worker with these globs would, without Redis. Raises `RegistryError`."""
    worker = WorkerStatus(id="", name="", pid=0, tools=list(tools), exclude=list(exclude), confinement=[])
    return asyncio.run(Discovery(settings, worker, checking=True).report())


class Discovery:
    def __init__(
        self, settings: Settings, worker: WorkerStatus | None = None, *, checking: bool = False
    ) -> None:
        self._settings = settings
        self._worker = worker
        self._checking = checking or not worker  # it waits for outside systems, and forgives less
        self._modules: set[str] = set()  # where the registry's code imports from the project folder
        # A worker for some tools may lack the libraries that the others import.
        self._partial = bool(worker and (worker.tools or worker.exclude))

    def program_stamp(self, part: Part) -> Stamp:
        """Changes when the program behind a remote part is installed, upgraded or edited."""
        return stamp_of(part.program_files(self._settings.root))

    def stamp(self) -> Stamp:
        """Changes whenever a file that the registry may read does."""
        return stamp_of([self._settings.env_file, *files_in(self._settings.registry), *self._modules])

    async def load(self, previous: LoadedRegistry | None = None) -> LoadedRegistry:
        """Raises `RegistryError`. A reload waits for no outside system: `Reloader` asks those afterwards."""
        loaded = await asyncio.to_thread(self._read)
        self._check_team(loaded.registry.team or PLATFORM, previous)
        remote = {name: part for name, part in loaded.registry.parts.items() if part.remote}
        wanted = [name for name, part in remote.items() if self.wants(part)]
        await self._resolve(loaded, previous)
        answers = _recalled(previous, remote) if previous else await self._ask_all(loaded.registry, wanted)
        for name in wanted:
            answer = answers.get(name, RemoteListing(None, failure=_NOT_ASKED))
            # If an answer that passed before fails now, the edited files are at fault.
            loaded = await self.with_answer(loaded, name, answer, strict=bool(previous or self._checking))
            if previous and name in answers and name in previous.missing:
                loaded.missing.setdefault(name, previous.missing[name])
        # A worker with nothing to serve or to wait for has a mistyped glob, which `missing` would hide.
        if previous or loaded.missing or not self._serves_nothing(loaded):
            loaded.missing |= {name: f"{name}: {_NOT_WANTED}" for name in remote if name not in wanted}
        return loaded

    def _read(self) -> LoadedRegistry:
        """The stamp must be older than every text, so files that it did not cover mean another reading."""
        settings = self._settings
        while True:
            stamp, stamped = self.stamp(), self._modules
            registry = read_registry(settings.registry, read_environment(settings.env_file), settings.root)
            self._modules = registry.imports.watched
            if self._modules == stamped or self._checking:
                return LoadedRegistry(registry, stamp)

    def _check_team(self, team: str, previous: LoadedRegistry | None) -> None:
        """An edit must not turn a team's worker into the platform's, or into another team's."""
        expected = previous.registry.team or PLATFORM if previous else self._settings.get("TEAM") or team
        if team != expected:
            why = "this worker was started for" if previous else "REACH_TEAM is"
            cure = "Remove its `team`" if expected == PLATFORM else f"Write `team: {expected}` in it"
            raise RegistryError([f"The registry is that of {team!r}, but {why} {expected!r}. {cure}."])

    def wants(self, part: Part) -> bool:
        """Whether this worker may serve any tool of an outside system."""
        if not (self._worker and part.probe):
            return True
        prefix, only, never = f"{part.probe.name}.", self._worker.tools, self._worker.exclude
        starts = [re.split(r"[*?[]", glob)[0] for glob in only] or [""]
        included = any(start.startswith(prefix) or prefix.startswith(start) for start in starts)
        excluded = any(glob.endswith("*") and fnmatchcase(prefix, glob) for glob in never)
        return (included and not excluded) or any(map(self._worker.serves, part.renamed))

    async def ask(self, registry: Registry, name: str) -> RemoteListing:
        from reach_workers.worker.packages import provide_package  # few registries have such a system

        part = registry.parts[name]
        try:
            await provide_package(part, self._settings, self._secrets(registry).files)
        except ReachError as error:
            return RemoteListing(part.probe, None, str(error), isinstance(error, ConfinementMissing))
        spec = part.probe
        provider = registry.providers.get(spec.name) if spec else None
        try:
            secrets = self._secrets(registry)
            token = await token_for_listing(self._settings, provider, secrets) if provider else None
            return RemoteListing(spec, spec and await self._describe(spec, registry, token))
        except ReachError as error:
            failure = f"{error} {_CONNECT_TO_LIST}" if provider else str(error)
            return RemoteListing(spec, failure=failure, not_confined=isinstance(error, ConfinementMissing))

    async def with_answer(
        self, loaded: LoadedRegistry, name: str, answer: RemoteListing, *, strict: bool = False
    ) -> LoadedRegistry:
        """A copy. Unless `strict`, an answer that fails the checks leaves the last good tools in place."""
        failure = answer.failure
        if failure is None:
            try:
                tools = await asyncio.to_thread(loaded.registry.parts[name].resolve, answer.described)
                parts = dict(sorted((loaded.parts | {name: tools}).items()))
                loaded.registry.check(parts)
            except RegistryError as error:
                if strict:
                    raise
                failure = str(error)
            else:
                missing = {each: why for each, why in loaded.missing.items() if each != name}
                return replace(loaded, parts=parts, missing=missing, answers=loaded.answers | {name: answer})
        refused = loaded.refused | {name} if answer.not_confined and not self._partial else loaded.refused
        return replace(loaded, missing=loaded.missing | {name: f"{name}: {failure}"}, refused=refused)

    async def report(self) -> CheckReport:
        loaded = await self.load()
        loaded.check_uses()  # now with the tools of outside systems
        secrets = self._secrets(loaded.registry)
        checked = {name: each for name, each in loaded.bindings.items() if self._serves(name)}
        parts = loaded.registry.parts
        warnings = [why for name, why in loaded.missing.items() if self._concerns(parts[name])]
        if self._worker and self._worker.tools and not (checked or warnings):
            raise RegistryError([f"No tool matches --tools {' '.join(self._worker.tools)}."])
        warnings += (warning for part in parts.values() if self._concerns(part) for warning in part.warnings)
        if not (self._settings.unconfined or confines_files()):
            warnings += (
                f"{binding.operation.tool.name}: {NotConfined()}"
                for source, bindings in loaded.parts.items()
                for binding in bindings
                if binding.operation.shaping.summary_function or loaded.registry.parts[source].foreign_code
            )
        for alias in sorted(loaded.registry.aliases(checked.values())):
            try:
                if is_weak((await secrets.values([alias], Scrubber()))[alias]):
                    warnings.append(
                        f"The secret {alias} has a weak password: a plain word or number is easy to guess, "
                        "and cannot be told from ordinary text when results are masked. Use a random one."
                    )
            except MissingSecret as error:
                warnings.append(str(error))
        built_in = source_name(loaded.registry.team, _BUILT_IN)
        sources = [source for name, source in loaded.sources.items() if name != built_in]
        return CheckReport(Catalog(sources), warnings, loaded, frozenset(loaded.bindings.keys() - checked))

    def _serves(self, tool: str) -> bool:
        return not self._worker or self._worker.serves(tool)

    def _concerns(self, part: Part) -> bool:
        """Whether this worker may serve any of its tools, as far as is known without running its code."""
        if part.remote:
            return self.wants(part)
        names = [*part.places] or part.expected_names
        return not names or any(map(self._serves, names))

    def _serves_nothing(self, loaded: LoadedRegistry) -> bool:
        worker = self._worker
        return bool(worker and worker.tools and not any(map(worker.serves, loaded.bindings)))

    async def _ask_all(self, registry: Registry, names: list[str]) -> dict[str, RemoteListing]:
        answers: dict[str, RemoteListing] = {}

        async def ask(name: str) -> None:
            answers[name] = await self.ask(registry, name)

        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if self._checking else _START_SECONDS),
                asyncio.TaskGroup() as group,
            ):
                for name in names:
                    group.create_task(ask(name))
        return answers

    async def _resolve(self, loaded: LoadedRegistry, previous: LoadedRegistry | None) -> None:
        """The parts that depend on no outside system."""
        problems: list[str] = []
        slots = asyncio.Semaphore(_PROBES_AT_ONCE)

        async def resolve(name: str, part: Part) -> None:
            try:
                async with slots:
                    described = part.probe and await self._describe(part.probe, loaded.registry)
                loaded.parts[name] = await asyncio.to_thread(part.resolve, described)
            except ConfinementMissing as error:
                loaded.missing[name] = f"{name}: {error}"
                if not self._partial:  # or the tools may belong to a pool that is scaled to zero
                    loaded.refused |= {name}
            except (SandboxFailed, MissingSecret) as error:
                served_before = previous is not None and name in previous.parts
                # A check must fail for a tool that it was asked about, where a worker can go on without.
                asked_about = self._checking and any(map(self._serves, part.expected_names))
                if self._partial and not (served_before or asked_about):
                    loaded.missing[name] = f"{name}: {error}"
                else:
                    problems.append(str(error) if str(error).startswith(name) else f"{name}: {error}")
            except RegistryError as error:
                problems.extend(error.problems)

        parts = loaded.registry.parts.items()
        await asyncio.gather(*(resolve(name, part) for name, part in parts if not part.remote))
        if problems:
            raise RegistryError(sorted(problems))
        loaded.parts = await asyncio.to_thread(with_data_rules, dict(sorted(loaded.parts.items())))
        loaded.registry.check(loaded.parts)
        loaded.check_uses()

    async def _describe(self, spec: SandboxSpec, registry: Registry, token: str | None = None) -> Any:
        listing = {LISTING_TOKEN: token} if token else {}
        scrubber, secrets = Scrubber(listing.values()), self._secrets(registry)
        values = await secrets.values(spec.secrets, scrubber) | listing
        process = SandboxProcess(spec, scrubber)
        try:
            await process.start(self._settings, values, secrets.files)
            answer = await process.ask(Describe())
        finally:
            await process.close()
        try:
            return msgspec.json.decode(
                scrubber.json(answer.description if isinstance(answer, Described) else b"")
            )
        except (ValueError, RecursionError) as error:
            raise SandboxFailed(f"Its description cannot be read: {error}") from None

    def _secrets(self, registry: Registry) -> SecretReader:
        secrets = SecretReader(Settings.load(self._settings.root))
        secrets.sources = registry.secrets
        return secrets


def _recalled(previous: LoadedRegistry, parts: dict[str, Part]) -> dict[str, RemoteListing]:
    """The earlier answers of the systems that are still reached in the same way."""
    earlier = previous.answers.items()
    return {name: each for name, each in earlier if name in parts and each.spec == parts[name].probe}
