"""`packages.lock`, which records what each command installs, and the folders that it is installed in."""

import hashlib
import re
from pathlib import Path
from typing import Any

import msgspec

from reach_workers.connectors.packages.commands import Launcher
from reach_workers.errors import RegistryError

LOCK_FILE = "packages.lock"  # in the registry folder, so that it is deployed and reloaded with it
PACKAGES_FOLDER = ".reach-packages"  # beside the registry folder, since no sandbox may read the state folder


class LockedPackage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A package and all that it depends on, with their versions and hashes, but no index's address."""

    launcher: Launcher
    name: str
    version: str
    python: str | None = None  # if the command asks for one
    requirements: tuple[str, ...] = ()  # for uvx
    npm: dict[str, Any] = msgspec.field(default_factory=dict)  # for npx: a package-lock.json

    @property
    def folder(self) -> str:
        """From the project folder. Another version gets another, so a running server keeps its files."""
        digest = hashlib.sha256(msgspec.json.encode(self, order="deterministic")).hexdigest()[:12]
        return f"{PACKAGES_FOLDER}/{re.sub(r'[^A-Za-z0-9]+', '-', self.name).strip('-')}-{digest}"

    @property
    def programs(self) -> str:
        return f"{self.folder}/{'node_modules/.bin' if self.launcher == 'npx' else 'bin'}"

    @property
    def interpreter(self) -> str:
        return "node" if self.launcher == "npx" else f"python{self.python or ''}"

    def usual_program(self) -> str:
        """As npx chooses: the package's only program, or else the one that is named after it."""
        programs = self.npm.get("packages", {}).get(f"node_modules/{self.name}", {}).get("bin", {})
        return str(next(iter(programs))) if len(set(programs.values())) == 1 else self.name.rpartition("/")[2]


def read_lock(registry: Path) -> dict[str, LockedPackage]:
    """By the `key` of each command. Raises `RegistryError`."""
    path = registry / LOCK_FILE
    try:
        text = path.read_text("utf-8-sig") if path.exists() else "{}"
        return msgspec.json.decode(text, type=dict[str, LockedPackage])
    except (OSError, ValueError) as error:
        cure = "restore it, or delete it and run `reach install` to record the latest versions"
        raise RegistryError([f"{LOCK_FILE}:1: cannot be read ({error}); {cure}"]) from None


def write_lock(registry: Path, packages: dict[str, LockedPackage]) -> None:
    """In one step, since workers watch the file."""
    draft = registry / f".{LOCK_FILE}.new"
    draft.write_bytes(
        msgspec.json.format(msgspec.json.encode(dict(sorted(packages.items()))), indent=1) + b"\n"
    )
    draft.replace(registry / LOCK_FILE)
