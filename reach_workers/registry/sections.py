"""The top level of the YAML files: which entries there are, each name once."""

from functools import partial
from typing import TypeVar

from reach_workers.catalog.definitions import MAX_TOOLS
from reach_workers.errors import RegistryError
from reach_workers.registry.documents import read_documents, too_many_tools
from reach_workers.registry.fields import Reader, Readers, Unfit, checked_name, entries, record
from reach_workers.registry.nodes import Node, Problems
from reach_workers.registry.scalars import Scalars

T = TypeVar("T")

# The sections that are mappings, and the word for one of their entries.
_NAMED = {
    "upstreams": "upstream",
    "roles": "role",
    "agents": "agent",
    "people": "person",
    "secrets": "secret",
    "schedules": "schedule",
    "triggers": "trigger",
}


class Sections:
    """The entries of all YAML files, by section."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._tool_names: dict[str, Node] = {}
        self.tools: list[Node] = []
        self.named: dict[str, dict[str, Node]] = {section: {} for section in _NAMED}
        self.incomplete = False
        self._readers: Readers = {"tools": self._add_tools} | {
            section: partial(self._add_named, self.named[section], singular)
            for section, singular in _NAMED.items()
        }

    def add_file(self, content: bytes, file: str, scalars: Scalars) -> None:
        try:
            for document in read_documents(content, file, scalars, self._problems):
                with self._problems:
                    self._add_document(document)
        except RegistryError as error:
            self._problems.add(error)
            self.incomplete = True
        if len(self.tools) > MAX_TOOLS:
            raise too_many_tools(self.tools[MAX_TOOLS].place)

    def read(self, section: str, read: Reader[T]) -> dict[str, T]:
        values = {}
        for name, node in self.named[section].items():
            with self._problems:
                values[name] = read(node)
        return values

    def _add_document(self, document: Node) -> None:
        if isinstance(document.value, list):
            self._add_tools(document)
        elif document.value is None or isinstance(document.value, dict):
            record(document, self._readers)
        else:
            raise Unfit(document, f"a list of tools, or a mapping with any of {', '.join(self._readers)}")

    def _add_tools(self, node: Node) -> None:
        if not isinstance(node.value, list):
            raise Unfit(node, "a list, in which each tool starts with `- name:`")
        self.tools += node.value
        for tool in node.value:
            if isinstance(tool.value, dict) and (name := tool.value.get("name")) and name.text:
                self._claim(self._tool_names, "tool", name.text, name)

    def _add_named(self, known: dict[str, Node], singular: str, node: Node) -> None:
        for name, entry in entries(node).items():
            self._claim(known, singular, name, entry)
            with self._problems:
                checked_name(name, entry)

    def _claim(self, known: dict[str, Node], singular: str, name: str, node: Node) -> None:
        if name in known:
            self._problems.add(
                node.problem(f"the {singular} {name!r} is also defined at {known[name].place}")
            )
        known.setdefault(name, node)
