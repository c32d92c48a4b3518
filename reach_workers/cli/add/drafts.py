"""An upstream that is about to be added: its entry, its files, and its new lines of `.env`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from reach_workers.cli.common import append_lines, keep_out_of_git
from reach_workers.env_file import read_env_file
from reach_workers.errors import ConfigError, ReachError, RegistryError
from reach_workers.registry.documents import Problems, read_yaml
from reach_workers.registry.loading import read_registry
from reach_workers.settings import Settings, read_environment
from reach_workers.worker.file_watch import files_in

# In `.env` these would be settings of Reach or of its libraries, or too vague to tell whose they are.
_NOT_A_NAME = re.compile(
    r"(REACH|OTEL|VAULT|SSL|UV|PIP|NPM_CONFIG|AWS|AZURE|OPENAI|ANTHROPIC|GEMINI|MISTRAL|HF)_.*"
    r"|.*_PROXY|PG[A-Z]*|\d.*"
    r"|((API|ACCESS|AUTH|CLIENT)_?)?(KEY|TOKEN|SECRET|PASSWORD|URL|DSN|AUTH|PAT)|AUTHORIZATION|COOKIE"
)


class ExistingRegistry:
    """The names that are in use. They are read as written, since the registry may not be valid just now."""

    def __init__(self, settings: Settings) -> None:
        self.upstreams: set[str] = set()
        self.agents: list[str] = []
        self.words: set[str] = set()  # any of which may be the alias of a secret
        for path in map(Path, sorted(files_in(settings.registry))):
            if "specs" in path.relative_to(settings.registry).parts or not path.is_file():
                continue
            if path.suffix.lower() in (".yaml", ".yml", ".json", ".py"):
                self._note(path.read_bytes(), is_code=path.suffix == ".py")

    def _note(self, content: bytes, *, is_code: bool) -> None:
        self.words.update(re.findall(r"\w+", content.decode(errors="replace")))
        with (problems := Problems()):
            for document, _ in [] if is_code else read_yaml(content.replace(b"\t", b" "), "", problems):
                sections = document if isinstance(document, dict) else {}
                named = {key: value for key, value in sections.items() if isinstance(value, dict)}
                self.upstreams.update(named.get("upstreams", ()))
                self.agents += named.get("agents", ())


@dataclass
class Draft:
    name: str
    settings: Settings
    existing: ExistingRegistry
    entry: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # other new ones, by their paths in the registry
    variables: dict[str, str] = field(default_factory=dict)  # new in `.env`; a blank one is for the user
    wanted: dict[str, str] = field(default_factory=dict)  # variable -> what the user is to put there
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.name in self.existing.upstreams:
            raise ReachError(f"The registry already has an upstream {self.name!r}. Give another with --name.")
        self._env = read_environment(self.settings.env_file)

    def keep(self, name: str, value: str, about: str = "") -> str:
        """The variable that is to hold `value`. It is never one that means something else already."""
        plain = _as_variable(name)
        own = (
            plain if plain.startswith(f"{_as_variable(self.name)}_") else _as_variable(f"{self.name}_{name}")
        )
        own = f"MCP_{own}" if _NOT_A_NAME.fullmatch(own) else own
        known = self._env | self.variables
        for each in (plain, own, *(f"{own}_{number}" for number in range(2, 1000))):
            if _NOT_A_NAME.fullmatch(each):
                continue
            if each not in known and each not in self.existing.words:
                self.variables[each] = value
                self.wanted |= {} if value else {each: about}
                return each
            if value and known.get(each) == value and (each in self.variables or self._is_saved(each)):
                return each
        raise ReachError(f"No name is left in .env for {name}.")

    def refer(self, name: str) -> str:
        """For a variable that the user keeps already, or has yet to set."""
        if name.upper().startswith(("REACH_", "VAULT_")):
            raise ReachError(f"It asks for {name}, which is Reach's own. No server is given that.")
        if name in self.existing.words:  # a pasted text must not take another's
            return self.keep(name, "", f"it asks for {name}, which the registry uses for something else")
        if self._env.get(name):
            self.notes.append(f"It is given your {name}.")
        else:
            self.wanted[name] = ""
            self.variables |= {} if name in self._env else {name: ""}
        return name

    def _is_saved(self, name: str) -> bool:
        """A variable that only this shell has would be gone tomorrow."""
        path = self.settings.env_file
        return path.is_file() and bool(
            re.search(rf"(?m)^\s*(export )?{name}\s*=\s*\S", path.read_text("utf-8-sig"))
        )

    def save(self) -> Path:
        """Writes nothing unless all of it is valid, and replaces nothing. Returns the new YAML file."""
        settings, text = self.settings, self._yaml()
        self._check(text)
        if lines := [_env_line(name, value) for name, value in self.variables.items()]:
            keep_out_of_git(settings)
            append_lines(settings.env_file, lines, 0o600)
        path = settings.registry / unused_name(settings.registry, self.name, ".yaml")
        for target, content in [
            *((settings.registry / name, each) for name, each in self.files.items()),
            (path, text),
        ]:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("x", encoding="utf-8", newline="") as file:
                file.write(content)
        self.existing.upstreams.add(self.name)
        return path

    def _yaml(self) -> str:
        document = {"upstreams": {self.name: self.entry}}
        return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)

    def _check(self, text: str) -> None:
        with TemporaryDirectory() as project:
            folder = Path(project, "registry")
            for name, content in {**self.files, f"{self.name}.yaml": text}.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(content, "utf-8")
            try:
                read_registry(folder, self._env | self.variables)
            except RegistryError as error:
                lines = (
                    each.removeprefix(f"{self.name}.yaml:").lstrip("0123456789: ") for each in error.problems
                )
                raise ReachError("\n".join(lines)) from None


class _Dumper(yaml.SafeDumper):
    """It keeps a list on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)


def upstream_name(written: str) -> str:
    """A dot would make its tools' names ambiguous, and a file that starts with `_` is not read."""
    if not (name := "_".join(re.findall(r"[^\W_](?:[\w-]*[^\W_])?", written))[:60]):
        raise ReachError(f"{written!r} cannot be the name of an upstream. Give one with --name.")
    return name


def unused_name(folder: Path, stem: str, suffix: str = "") -> str:
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{suffix}" for number in range(1, 10_000))
    return next(name for name in names if not os.path.lexists(folder / name))


def literal(text: str) -> str:
    """As the registry has to spell it, since it would expand `${NAME}`."""
    return text.replace("${", "$${")


def _as_variable(name: str) -> str:
    return (
        "_".join(re.findall(r"[A-Z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()))[:100] or "KEY"
    )


def _env_line(name: str, value: str) -> str:
    """The plainest spelling that is read back as this very value."""
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    plain = [value] if re.fullmatch(r"[\w@%+=:,./-]*", value, re.ASCII) else []
    for spelling in (*plain, f"'{value}'", f'"{escaped}"'):
        if _read_back(line := f"{name}={spelling}") == {name: value}:
            return line
    raise ReachError(
        f"The value of {name} cannot be written in .env. Keep it in a file: see docs/how-to/secrets.md."
    )


def _read_back(line: str) -> Mapping[str, str]:
    with TemporaryDirectory() as folder:
        (path := Path(folder, ".env")).write_text(f"{line}\n", "utf-8")
        try:
            return read_env_file(path, {})
        except ConfigError:
            return {}
