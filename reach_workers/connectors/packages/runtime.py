"""Runs npm or uv in a sandbox. It has no tools: its description is the outcome of its one step."""

import asyncio
import os
import subprocess
from pathlib import Path
from typing import NoReturn

import msgspec

from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.packages.spec import InstallStep
from reach_workers.errors import ConfigError
from reach_workers.sandbox.confinement import require_confinement
from reach_workers.sandbox.protocol import Setup
from reach_workers.sandbox.runtime import Runtime

_SHOWN_CHARS = 1200


class InstallRuntime(Runtime[None]):
    @staticmethod
    def program_paths(setup: Setup) -> set[str]:
        commands = msgspec.convert(setup.spec.config, InstallStep).commands
        return {path for command in commands for path in Program(command[:1], setup.root).needs()}

    async def describe(self) -> str:
        require_confinement(self.sandbox.setup)
        return await asyncio.to_thread(self._run, msgspec.convert(self.sandbox.spec.config, InstallStep))

    def _run(self, step: InstallStep) -> str:
        folder, npmrc = Path(step.folder), Path(self.sandbox.setup.temp, ".npmrc")
        npmrc.write_text(step.npmrc, "utf-8")
        for name, text in step.inputs.items():
            (file := folder / name).parent.mkdir(exist_ok=True)
            file.write_text(text, "utf-8")
            file.chmod(0o755 if text.startswith("#!") else 0o644)
        for command in step.commands:
            done = subprocess.run(
                command,
                cwd=folder,
                env=os.environ | step.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                umask=0o022,  # an image is built by one user and run by another
            )
            if done.returncode:
                said = self.sandbox.scrubber.text(done.stdout.decode(errors="replace")).strip()
                raise ConfigError(f"{Path(command[0]).name} failed:\n{said[-_SHOWN_CHARS:]}")
        return (folder / step.output).read_text("utf-8") if step.output else ""

    def prepare(self, operation: object) -> None:
        pass

    async def run(self, job: object, plan: None, shaper: object) -> NoReturn:
        raise ConfigError("A sandbox that installs a package has no tools.")


RUNTIME = InstallRuntime
