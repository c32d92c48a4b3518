"""A whole registry: its files read as one, and the checks that span them."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from reach_workers.catalog.definitions import MAX_TOOLS, Binding, SecretSource, Source, Tool
from reach_workers.connectors.http.config import HttpTools
from reach_workers.connectors.python.config import PythonFile, read_handler_tool
from reach_workers.connectors.sql.config import add_statement
from reach_workers.errors import RegistryError
from reach_workers.registry import access, starts
from reach_workers.registry.documents import too_many_tools
from reach_workers.registry.fields import Fields, entries
from reach_workers.registry.files import read_files
from reach_workers.registry.nodes import Node, Problems, near_miss
from reach_workers.registry.parts import Part, Project, is_helper
from reach_workers.registry.scalars import Scalars
from reach_workers.registry.sections import Sections
from reach_workers.registry.upstreams import read_upstream
from reach_workers.secret_stores import secret_variables

T = TypeVar("T")


@dataclass
class Registry:
    access: Source  # all but the tools
    secrets: dict[str, SecretSource]
    parts: dict[str, Part]  # by a name that is the same on every machine
    _project: Project
    _sections: Sections

    def check(self, bindings: Mapping[str, Sequence[Binding]]) -> None:
        """Checks across the parts that are resolved, by their names. Raises `RegistryError`."""
        every = [binding for each in bindings.values() for binding in each]
        if len(every) > MAX_TOOLS:
            raise too_many_tools(f"{max(bindings, key=lambda name: len(bindings[name]))}:1")
        problems = Problems()
        self._check_names(bindings, problems)
        self._check_expansions(every, problems)
        if bindings.keys() >= self.parts.keys():
            self._check_roles([binding.operation.tool for binding in every], problems)
        problems.report()

    def place(self, section: str, name: str) -> str:
        return self._sections.named[section][name].place

    def _check_names(self, bindings: Mapping[str, Sequence[Binding]], problems: Problems) -> None:
        seen: dict[str, str] = {}
        for source, each in bindings.items():
            places = self.parts[source].places if source in self.parts else {}
            for name in (binding.operation.tool.name for binding in each):
                place = places.get(name, source)
                if name in seen:
                    problems.add(
                        RegistryError([f"{place}: the tool {name!r} is also defined at {seen[name]}"])
                    )
                seen.setdefault(name, place)

    def _check_expansions(self, bindings: list[Binding], problems: Problems) -> None:
        """Expanded text is published, logged and shared between sandboxes like any other."""
        aliases = {alias for binding in bindings for alias in binding.sandbox.secrets} - self.secrets.keys()
        variables = aliases | secret_variables(self.secrets.values())
        for name, node in self._project.variables.items():
            if name in variables:
                problems.add(node.problem(f"{name} is a secret, and ${{{name}}} would expose it; use `auth`"))

    def _check_roles(self, tools: list[Tool], problems: Problems) -> None:
        """A role that grants no scope needs no definition, so only near misses are refused."""
        known = {
            role for tool in tools for role in tool.approvers + tool.allowed_roles
        } | self.access.roles.keys()
        for section, holders in (("agents", self.access.agents), ("people", self.access.people)):
            for name, holder in holders.items():
                for role in set(holder.roles) - known:
                    if near := near_miss(role, sorted(known)):
                        node = self._sections.named[section][name].value["roles"]
                        problems.add(node.problem(f"unknown role {role!r}; did you mean {near!r}?"))


def read_registry(folder: Path, env: Mapping[str, str]) -> Registry:
    """Raises `RegistryError`, with every problem that can be seen without running tool code."""
    problems = Problems()
    documents, code = read_files(Path(os.path.abspath(folder)), problems)  # noqa: PTH100
    project = Project(dict(env), code)
    sections = Sections(problems)
    scalars = Scalars(project.env, problems, project.variables)
    for file, content in documents.items():
        sections.add_file(content, file, scalars)
    if sections.incomplete:
        # Whatever the unread file defines would be reported as missing.
        problems.report()
    project.upstream_names = tuple(sections.named["upstreams"])
    upstreams, parts = _read_with_parts("upstream", read_upstream, sections, project, problems)
    agents, agent_parts = _read_with_parts("agent", access.agent, sections, project, problems)
    rules = Source(
        upstreams=upstreams,
        roles=sections.read("roles", access.role),
        agents=agents,
        people=sections.read("people", access.person),
        schedules=sections.read("schedules", starts.schedule),
        triggers=sections.read("triggers", starts.trigger),
    )
    secrets = sections.read("secrets", partial(access.secret, project=project))
    parts |= agent_parts | _read_tools(sections.tools, project, problems)
    problems.report()
    return Registry(rules, secrets, parts, project, sections)


def _read_with_parts(
    kind: str,
    read: Callable[[str, Node, Project], tuple[T, Part | None]],
    sections: Sections,
    project: Project,
    problems: Problems,
) -> tuple[dict[str, T], dict[str, Part]]:
    """A section whose entries may bring tools."""
    values, parts = {}, {}
    for name, node in sections.named[f"{kind}s"].items():
        with problems:
            values[name], part = read(name, node, project)
            if part:
                parts[f"{kind}:{name}"] = part
    return values, parts


def _read_tools(nodes: list[Node], project: Project, problems: Problems) -> dict[str, Part]:
    parts: dict[str, Part] = defaultdict(Part)
    http = HttpTools(project)
    handled: dict[str, list[Fields]] = {file: [] for file in project.code.files if not is_helper(file)}
    for node in nodes:
        with problems:
            if "handler" in entries(node):
                fields = read_handler_tool(node, project)
                handled.setdefault(fields["handler"][0], []).append(fields)
            elif "statement" in entries(node):
                add_statement(node, parts[node.file], project)
            else:
                http.add(node, parts[node.file])
    http.finish(problems)
    return dict(parts) | {file: PythonFile(file, tools, project) for file, tools in handled.items()}
