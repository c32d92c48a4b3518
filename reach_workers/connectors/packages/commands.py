"""Reads an `npx` or `uvx` command: which packages it would download, and what it would run."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Literal

Launcher = Literal["npx", "uvx"]

# Options about prompts, output and caches, which mean nothing once a package is installed.
_IGNORED = {
    "npx": "-y --yes -q --quiet -s --silent --prefer-online --prefer-offline --ignore-existing",
    "uvx": "-q -qq --quiet -v --verbose -n --no-cache --refresh --isolated -U --upgrade --reinstall "
    "--no-progress --native-tls --system-certs",
}
# Options with a value, each with what it stands for. A name in capitals, or one of npm's, is a variable.
_VALUED = {
    "npx": {"-p": "from", "--package": "from", "--registry": "npm_config_registry", "--loglevel": ""},
    "uvx": {
        **{"--from": "from", "-w": "with", "--with": "with", "-p": "python", "--python": "python"},
        **{"-i": "UV_INDEX_URL", "--index-url": "UV_INDEX_URL", "--default-index": "UV_DEFAULT_INDEX"},
        **{"--index": "UV_INDEX", "--extra-index-url": "UV_EXTRA_INDEX_URL", "--prerelease": "UV_PRERELEASE"},
        **{"--exclude-newer": "UV_EXCLUDE_NEWER", "--refresh-package": "", "--upgrade-package": ""},
    },
}
_NO_DOWNLOAD = {"--no", "--no-install", "--offline", "-c", "--call"}
_NAME = re.compile(r"(?:@[\w.-]+/)?[\w.-]+")


@dataclass(frozen=True)
class PackageCommand:
    launcher: Launcher
    packages: tuple[str, ...]  # as npm or uv takes them; the first has the program
    program: str | None  # None if npm is to say which
    arguments: tuple[str, ...]
    python: str | None = None
    variables: dict[str, str] = field(default_factory=dict)  # for the installer

    @property
    def name(self) -> str:
        return package_name(self.packages[0])

    @property
    def key(self) -> str:
        """Its entry in the lock file."""
        return " ".join([self.launcher, *self.packages, *(["--python", self.python] if self.python else [])])


def package_name(package: str) -> str:
    """Without its version or extras. For an address, its last part."""
    if re.match(r"[\w+]+:", package):
        package = re.split(r"[@#?]|\.git\b", package.rstrip("/").rpartition("/")[2])[0]
    return found[0] if (found := _NAME.match(package)) else package


def read_command(command: Sequence[str], root: Path) -> PackageCommand | None:
    """None for a command that downloads nothing. Raises `ValueError` for one that cannot be followed."""
    first, words = PureWindowsPath(command[0]).stem, list(command[1:])
    if first == "uv" and words[:2] == ["tool", "run"]:
        first, words = "uvx", words[2:]
    if first not in ("npx", "uvx"):
        return None
    launcher: Launcher = "npx" if first == "npx" else "uvx"
    if (options := _take_options(launcher, words)) is None:
        return None
    if not words:
        raise ValueError(f"`{launcher}` needs the name of a package")
    target, *arguments = words
    named = options.pop("from", [])
    if launcher == "npx":
        program, packages = target if named else None, named or [target]
    else:
        program = package_name(target)
        packages = [_requirement(each) for each in (*(named or [target]), *options.pop("with", []))]
    for each in packages:
        if not each.isprintable() or each.startswith("-") or not each:
            raise ValueError(f"{each!r} is not the name of a package")
    is_local = any(each.startswith((".", "/", "~", "file:")) for each in packages)
    if is_local or (launcher == "npx" and _npx_finds(packages, root)):
        return None
    python = options.pop("python", [None])[-1]
    if python and not (python := _minor_version(python)):
        raise ValueError("`--python` must be a version, such as 3.12")
    variables = {name: " ".join(values) for name, values in options.items() if name}
    return PackageCommand(launcher, tuple(packages), program, tuple(arguments), python, variables)


def _take_options(launcher: Launcher, words: list[str]) -> dict[str, list[str]] | None:
    """Removes the launcher's own options from `words`. None if one of them rules out a download."""
    options: dict[str, list[str]] = {}
    while words and words[0].startswith("-"):
        option, has_value, value = words.pop(0).partition("=")
        if option == "--":
            break
        if option in _NO_DOWNLOAD and (launcher == "npx" or option == "--offline"):
            return None
        if option in _VALUED[launcher] and (has_value or words):
            options.setdefault(_VALUED[launcher][option], []).append(value if has_value else words.pop(0))
        elif option not in _IGNORED[launcher].split():
            raise ValueError(
                f"the option {option} of `{launcher}` is not supported; remove it, or install the package "
                "yourself and give its program as the `command`"
            )
    return options


def _requirement(package: str) -> str:
    """uvx also takes `name@1.2` and `name@latest`."""
    if found := re.fullmatch(r"([\w.-]+(?:\[.*\])?)@(latest|v?\d[\w.!+-]*)", package):
        return found[1] if found[2] == "latest" else f"{found[1]}=={found[2]}"
    return package


def _minor_version(python: str) -> str | None:
    return found[1] if (found := re.fullmatch(r"(?:c?python@?|>=|==)?(3\.\d+)(?:\.\d+)?", python)) else None


def _npx_finds(packages: list[str], root: Path) -> bool:
    """npx prefers what the project has installed, and then a program that npm has put on PATH."""

    def is_there(name: str) -> bool:
        on_path = shutil.which(name) if "/" not in name else None
        in_project = any((root / folder / name).exists() for folder in ("node_modules", "node_modules/.bin"))
        return in_project or bool(on_path and "node_modules" in Path(on_path).resolve().parts)

    return all(each == package_name(each) and is_there(each) for each in packages)
