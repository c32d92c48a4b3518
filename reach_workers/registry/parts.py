"""The pieces of a registry that are resolved and published one by one, and what they share."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from reach_workers.catalog.definitions import Binding, Code, SandboxSpec
from reach_workers.connectors.http.spec import Server
from reach_workers.connectors.sql.spec import Database
from reach_workers.registry.fields import Fields
from reach_workers.registry.nodes import Node


class Part:
    """Tools that are known from the files alone. A subclass with a `probe` asks a sandbox first."""

    probe: SandboxSpec | None = None  # if set, the worker starts it and passes its description to `resolve`
    remote = (
        False  # the description comes from an outside system, so a failed probe does not fail the registry
    )

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        self.places: dict[str, str] = {}  # tool name -> "file:line", known after `resolve`
        self.written: dict[str, Fields] = {}  # tool name -> what its author stated, likewise
        self.warnings: list[str] = []  # for `reach check`, such as a tool that could not be imported

    def resolve(self, described: Any = None) -> list[Binding]:
        """Raises `RegistryError`."""
        return list(self.bindings)


@dataclass
class Project:
    """What any entry of the registry may refer to."""

    env: Mapping[str, str]
    code: Code
    upstream_names: tuple[str, ...] = ()  # faulty ones too, so that their tools are not blamed as well
    servers: dict[str, Server] = field(default_factory=dict)
    databases: dict[str, Database] = field(default_factory=dict)
    variables: dict[str, Node] = field(default_factory=dict)  # those that `${...}` has read

    def absolute(self, path: str) -> str:
        """Relative paths start beside the registry folder."""
        return os.path.normpath(Path(self.code.folder).parent / Path(os.path.expanduser(path)))  # noqa: PTH111

    def code_digest(self, *files: str) -> list[str]:
        """Covers these Python files and the helper files that they may import."""
        return [self._file_digests[file] for file in files] + [self._helpers_digest] if files else []

    @cached_property
    def _file_digests(self) -> dict[str, str]:
        return {file: _digest(f"{file}\0{source}") for file, source in self.code.files.items()}

    @cached_property
    def _helpers_digest(self) -> str:
        return _digest(
            "".join(digest for file, digest in sorted(self._file_digests.items()) if is_helper(file))
        )


def is_helper(file: str) -> bool:
    return file.startswith("_") or "/_" in file


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
