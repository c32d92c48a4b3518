"""What code finds around it in a sandbox: its variables, its secrets among them, and its home folder."""

import os
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path

from reach_workers.sandbox.file_rules import within
from reach_workers.sandbox.protocol import Setup
from reach_workers.sandbox.system_files import may_read_git_config

_LONGEST_VARIABLE = 100_000  # with one over 128 KiB, Linux starts no program


def prepare_for_programs(setup: Setup) -> None:
    """Lets libraries and programs find their settings where they look for them."""
    if not may_read_git_config():
        os.environ["GIT_CONFIG_NOSYSTEM"] = "1"  # git stops at a file that it cannot open
    if "." in setup.spec.in_home:
        os.environ["HOME"] = setup.spec.home
        return
    linked: list[str] = []
    for name in sorted(setup.spec.in_home):
        if not within(name, linked):
            link = Path(setup.temp, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(setup.spec.home, name))
            linked.append(name)


class ToolEnvironment:
    """Puts a tool's `env` and secrets into `os.environ`, and notes which secrets are read from there."""

    def __init__(self, env: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._read: set[str] = set()
        _export({**env, **secrets})
        if "TZ" in env:
            time.tzset()
        if secrets:
            _note_reads(self._read)

    def follow(self, secrets: Mapping[str, str]) -> bool:
        """Exports rotated secrets. False if code has read an old value, which it may have kept."""
        if secrets is self._secrets:
            return True
        changed = {name: value for name, value in secrets.items() if value != self._secrets.get(name)}
        if not self._read.isdisjoint(changed):
            return False
        self._secrets = secrets
        _export(changed)
        return True


def _export(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if "\0" in value or len(os.fsencode(value)) > _LONGEST_VARIABLE:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _note_reads(names: set[str]) -> None:
    # The object stays the same, since modules that are loaded already hold it by `from os import environ`.
    class Environ(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            value: str = super().__getitem__(name)
            names.add(name)
            return value

    os.environ.__class__ = Environ


def variable_advice(errors: Iterable[BaseException]) -> str | None:
    """What to add to the tool, if one of the errors came from `os.environ[name]`."""
    for error in errors:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, KeyError) and frames and frames[-1].f_globals is vars(os):
            name = error.args[0]
            return (
                f'A tool gets only the variables that it declares. Add to the tool: secrets: ["{name}"], '
                f'or if it is no secret, env: {{"{name}": "${{{name}}}"}}'
            )
    return None
