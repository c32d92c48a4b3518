"""Installs the package of an `npx` or `uvx` command, once, at the version that the lock file records.

npm and uv run in sandboxes that reach only the package indexes, and that hold none of the tools' secrets.
An index's own credential goes only to steps that run no code of any package.
"""

import asyncio
import fcntl
import json
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from reach_workers.catalog.definitions import SandboxSpec
from reach_workers.connectors.mcp.config import McpTools
from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.packages.commands import Launcher, PackageCommand
from reach_workers.connectors.packages.indexes import IndexAccess, npm_access, source_hosts, uv_access
from reach_workers.connectors.packages.lock import PACKAGES_FOLDER, LockedPackage, read_lock, write_lock
from reach_workers.connectors.packages.spec import InstallStep
from reach_workers.errors import ConfigError, ReachError
from reach_workers.logs import warn
from reach_workers.registry.tools import Part
from reach_workers.results.masking import Scrubber
from reach_workers.sandbox.protocol import Describe, Described
from reach_workers.settings import Settings
from reach_workers.worker.process import ConfinementMissing, SandboxProcess

_STEP_SECONDS = 900
_MEMORY_MB = 4096
_OLDEST_PYTHON = "3.11"
_NPM_OPTIONS = ("--no-audit", "--no-fund", "--no-update-notifier", "--omit-lockfile-registry-resolved")
_NETWORK_LINE = re.compile(r'add to the \w+: network: \["(.+?)"\]')  # which would not help an install
# readabilipy, which mcp-server-fetch uses, runs `npm install` in its own folder whenever it reads a page, and
# fails if that does. Where npm does nothing, it uses its reader in Python.
_NO_NPM = "#!/bin/sh\necho 'npm is not run: a server may not install packages while it runs.' >&2\n"


async def provide_package(part: Part, settings: Settings, secret_files: Iterable[str]) -> None:
    """Call it before the part's `probe` is started. Raises `ReachError`."""
    if isinstance(part, McpTools) and part.package:
        part.use_package(await PackageInstaller(settings, secret_files).provide(part.package))


class PackageInstaller:
    def __init__(
        self, settings: Settings, secret_files: Iterable[str] = (), hosts: Iterable[str] = ()
    ) -> None:
        """`hosts` are those that an installation may reach beside the indexes."""
        self._settings, self._secret_files, self._hosts = settings, list(secret_files), set(hosts)
        self._root = settings.registry.parent

    async def provide(self, command: PackageCommand, *, upgrade: bool = False) -> LockedPackage:
        """Records a version if there is none, and installs it if it is not there. Raises `ReachError`."""
        locked = None if upgrade else read_lock(self._settings.registry).get(command.key)
        if locked and self._is_installed(locked):
            return locked
        async with self._turn(command.name) as work:
            work.variables = command.variables
            lock = read_lock(self._settings.registry)
            if upgrade or not (locked := lock.get(command.key)):
                locked = await work.resolve(command)
            await self._install(locked, work)
            if lock.get(command.key) != locked:
                write_lock(self._settings.registry, lock | {command.key: locked})
        return locked

    async def install(self, locked: LockedPackage) -> None:
        if not self._is_installed(locked):
            async with self._turn(locked.name) as work:
                await self._install(locked, work)

    async def forget_all_but(self, keys: Collection[str]) -> None:
        """Only in the lock file. A folder stays, since a server may have kept data in it."""
        if read_lock(self._settings.registry).keys() - keys:
            async with self._turn("The lock file"):
                lock = read_lock(self._settings.registry)
                write_lock(self._settings.registry, {key: lock[key] for key in lock if key in keys})

    def _is_installed(self, locked: LockedPackage) -> bool:
        """An environment's `python` is a link, which breaks when that Python is removed."""
        return (self._root / locked.folder / ("node_modules" if locked.npm else "bin/python")).exists()

    async def _install(self, locked: LockedPackage, work: "_Installation") -> None:
        if not self._is_installed(locked):
            warn("package_installing", f"Installing {locked.name} {locked.version}", package=locked.name)
            await work.install(locked)
            if (target := self._root / locked.folder).exists():
                target.rename(f"{target}-broken-{os.urandom(3).hex()}")
            work.folder.rename(target)

    @asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator["_Installation"]:
        """One at a time in a project. A folder gets its name only once it is complete."""
        packages = self._root / PACKAGES_FOLDER
        try:
            packages.mkdir(exist_ok=True)
            with (packages / ".gitignore").open("a") as guard:
                while not _try_to_lock(guard.fileno()):
                    await asyncio.sleep(0.2)
                if not os.fstat(guard.fileno()).st_size:
                    print("*", file=guard, flush=True)
                scratch = packages / ".unfinished"
                shutil.rmtree(scratch, ignore_errors=True)
                try:
                    (scratch / "package").mkdir(parents=True)
                    yield _Installation(scratch, self._settings, self._secret_files, self._hosts)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        except OSError as error:
            cure = "Run `reach install` where the project can be written, as when its image is built."
            raise ConfigError(
                f"{name} is not installed. {error.filename}: {error.strerror}. {cure}"
            ) from None
        except ConfinementMissing:
            raise
        except ReachError as error:
            said = _NETWORK_LINE.sub(r"run `reach install --allow \1`", str(error))
            raise ConfigError(f"{name} cannot be installed. {said}") from None


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Installation:
    """The steps for one package, in a folder that no server uses yet."""

    def __init__(self, scratch: Path, settings: Settings, secret_files: list[str], hosts: set[str]) -> None:
        self._scratch, self._settings, self._secret_files = scratch, settings, secret_files
        self._hosts = set(hosts)
        self._access = IndexAccess()
        self._installer = ""
        self.folder = scratch / "package"
        self.variables: dict[str, str] = {}  # what the command's own options set

    async def resolve(self, command: PackageCommand) -> LockedPackage:
        await self._read_settings(command.launcher, command.name)
        self._hosts |= source_hosts(command.packages)
        return await (self._resolve_with_npm if command.launcher == "npx" else self._resolve_with_uv)(command)

    async def install(self, locked: LockedPackage) -> None:
        await self._read_settings(locked.launcher, locked.name)
        sources = [each.get("resolved", "") for each in locked.npm.get("packages", {}).values()]
        self._hosts |= source_hosts([*sources, *locked.requirements])
        await (self._install_with_npm if locked.launcher == "npx" else self._install_with_uv)(locked)

    async def _read_settings(self, launcher: Launcher, name: str) -> None:
        if self._installer:
            return
        env = {**self._settings.env, **self.variables}
        if launcher == "npx":
            self._installer = self._find("npm", "Node.js")
            self._access = await asyncio.to_thread(
                npm_access, self._installer, name, self._settings.root, env
            )
        else:
            from uv import find_uv_bin

            self._installer = find_uv_bin()
            self._access = await asyncio.to_thread(uv_access, self._installer, name, env)

    def _find(self, program: str, product: str) -> str:
        if not (path := Program([program], str(self._settings.root)).find(program)):
            raise ConfigError(f"There is no {program} on PATH. Install {product}.")
        return path

    async def _resolve_with_npm(self, command: PackageCommand) -> LockedPackage:
        options = ("--package-lock-only", "--save-exact", "--ignore-scripts", "--", *command.packages)
        inputs = {"package.json": "{}"}
        lock = json.loads(await self._run([self._npm("install", *options)], inputs, "package-lock.json"))
        for each in lock["packages"].values():
            each.pop("funding", None)
        asked = lock["packages"][""]["dependencies"]
        name = command.name if command.name in asked else next(iter(asked))
        version = lock["packages"][f"node_modules/{name}"].get("version", "")
        return LockedPackage(launcher="npx", name=name, version=version, npm=lock)

    async def _install_with_npm(self, locked: LockedPackage) -> None:
        packages = locked.npm["packages"]
        inputs = {"package.json": json.dumps(packages[""]), "package-lock.json": json.dumps(locked.npm)}
        await self._run([self._npm("ci", "--ignore-scripts")], inputs)
        if any(each.get("hasInstallScript") for each in packages.values()):
            await self._run([self._npm("rebuild")], {}, with_credentials=False)

    def _npm(self, verb: str, *words: str) -> tuple[str, ...]:
        return self._installer, verb, *_NPM_OPTIONS, f"--prefix={self.folder}", *words

    async def _resolve_with_uv(self, command: PackageCommand) -> LockedPackage:
        """For every platform, and for the oldest Python that the package allows of those that may run it."""
        options = ("--universal", "--generate-hashes", "--no-header", "--no-annotate", "--quiet")
        compiling = self._uv_pip("compile", "asked.in", "-o", "locked.txt", *options)
        compiling += ("--python", self._python(command.python))
        inputs = {"asked.in": "\n".join(command.packages)}
        try:
            oldest = (*compiling, "--python-version", command.python or _OLDEST_PYTHON)
            text = await self._run([oldest], inputs, "locked.txt")
        except ReachError:
            if command.python or sys.version.startswith(_OLDEST_PYTHON):
                raise
            text = await self._run([compiling], inputs, "locked.txt")
        lines = [" ".join(line.split()) for line in text.replace("\\\n", " ").splitlines()]
        # A uv.toml may have uv write its indexes too.
        requirements = tuple(line for line in lines if line[:1].isalnum())
        name = re.sub(r"[-_.]+", "-", command.name).lower()
        pins = (re.split(r"[= ]+", line)[1] for line in requirements if line.startswith(f"{name}=="))
        version = next(pins, "from its source")
        return LockedPackage(
            launcher="uvx", name=name, version=version, python=command.python, requirements=requirements
        )

    async def _install_with_uv(self, locked: LockedPackage) -> None:
        python, inputs = self._python(locked.python), {"locked.txt": "\n".join(locked.requirements)}
        making = (
            self._installer,
            "venv",
            "--relocatable",
            "--allow-existing",
            "--no-project",
            "-p",
            python,
            ".",
        )
        # The server cannot write bytecode itself. uv's own compiling would run the packages' .pth files.
        compiling = (python, "-I", "-S", "-c", "import compileall; compileall.compile_dir('lib', quiet=2)")
        commands = [making, self._uv_pip("sync", "locked.txt", "-p", "bin/python"), compiling]
        if any(line.startswith("readabilipy==") for line in locked.requirements):
            inputs["bin/npm"] = _NO_NPM
        await self._run(commands, inputs)

    def _uv_pip(self, *words: str) -> tuple[str, ...]:
        # Building a package from source runs its code, which could read the index's password.
        only_wheels = ["--no-build"] if self._access.credentials else []
        return self._installer, "pip", *words, *self._access.options, *only_wheels

    def _python(self, version: str | None) -> str:
        is_ours = not version or sys.version.startswith(f"{version}.")
        return sys.executable if is_ours else self._find(f"python{version}", f"Python {version}")

    async def _run(
        self,
        commands: list[tuple[str, ...]],
        inputs: dict[str, str],
        output: str | None = None,
        *,
        with_credentials: bool = True,
    ) -> str:
        access = self._access
        own = {"UV_CACHE_DIR": str(self._scratch / "cache"), "UV_PYTHON_DOWNLOADS": "never"}
        # uv would read the settings of any project that it finds above its folder.
        own |= {"UV_PROJECT": "/", "NO_COLOR": "1"}
        step = InstallStep(
            folder=str(self.folder),
            commands=tuple(commands),
            env=access.env | own,
            inputs=inputs,
            output=output,
            npmrc=access.npmrc(with_credentials=with_credentials),
        )
        spec = SandboxSpec(
            name="install",
            kind="packages",
            config=msgspec.to_builtins(step),
            masked=tuple(access.credentials) if with_credentials else (),
            network=tuple(sorted(access.network | self._hosts)),
            read=tuple(sorted(access.read)),
            write=(str(self._scratch),),
            memory_mb=_MEMORY_MB,
        )
        process = SandboxProcess(spec, Scrubber(access.credentials))
        try:
            await process.start(self._settings, {}, self._secret_files)
            answer = await process.ask(Describe(), _STEP_SECONDS)
        finally:
            await process.close()
        return msgspec.json.decode(answer.description, type=str) if isinstance(answer, Described) else ""
