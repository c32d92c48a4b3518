"""Gathers the entries of a registry's files by section, before any of them is validated."""

from typing import Any

from reach_workers.catalog.definitions import (
    MAX_TOOLS,
)
from reach_workers.catalog.teams import checked_team
from reach_workers.errors import RegistryError
from reach_workers.registry.documents import (
    Place,
    Problems,
    ScalarReader,
    YamlList,
    YamlMap,
    advice,
    read_yaml,
    too_many_tools,
)
from reach_workers.registry.fields import (
    checked_name,
)

# The sections that are mappings, and the word for one of their entries.
SECTIONS = {
    "upstreams": "upstream",
    "roles": "role",
    "agents": "agent",
    "people": "person",
    "secrets": "secret",
    "schedules": "schedule",
    "triggers": "trigger",
}

MCP_CLIENT_FILE = (
    "`{}` is how an MCP client lists its servers; move that JSON out of the registry, and run "
    "`reach add FILE` to import it"
)


def mcp_client_key(document: dict[str, Any]) -> str | None:
    """The key under which the configuration of Claude Desktop, Cursor or VS Code has its servers."""

    def lists_servers(holder: Any) -> bool:
        servers = holder.get("servers") if isinstance(holder, dict) else None
        entries = servers.values() if isinstance(servers, dict) else ()
        return any(isinstance(each, dict) and ("command" in each or _is_remote(each)) for each in entries)

    if "mcpServers" in document:
        return "mcpServers"
    return "servers" if lists_servers(document) else "mcp" if lists_servers(document.get("mcp")) else None


def _is_remote(server: dict[str, Any]) -> bool:
    return "url" in server and server.get("type") in ("http", "sse")


class Sections:
    """The entries of all files as they were written, by section, with each name once."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._tool_names = YamlMap(Place("", 0))
        self._team_place: Place | None = None
        self.team = ""
        self.tools: list[YamlMap] = []
        self.named = {section: YamlMap(Place("", 0)) for section in SECTIONS}

    def add_file(self, content: bytes, file: str, reader: ScalarReader) -> bool:
        """Whether it could be read to its end."""
        try:
            documents = read_yaml(content, file, self._problems, reader.read)
        except RegistryError as error:
            self._problems.add(error)
            return False
        for document, place in documents:
            with self._problems:
                self._add_document(document, place)
        if len(self.tools) > MAX_TOOLS:
            raise too_many_tools(self.tools[MAX_TOOLS].place)
        return True

    def _add_document(self, document: Any, place: Place) -> None:
        if isinstance(document, list):
            return self._add_tools(document, place)
        if not isinstance(document, YamlMap):
            raise place.problem(
                f"expected a list of tools, or a mapping with any of tools, {', '.join(SECTIONS)}"
            )
        document.pop("$schema", None)  # for editors
        if key := mcp_client_key(document):
            raise document.places[key].problem(MCP_CLIENT_FILE.format(key))
        if document.keys() & {"name", "function"} and document.keys().isdisjoint(["tools", *SECTIONS]):
            return self._add_tool(document, place)
        for key, value in document.items():
            with self._problems:
                self._add_section(key, value, document.places[key])
        return None

    def _add_section(self, key: str, value: Any, place: Place) -> None:
        if key not in (known := ["tools", *SECTIONS, "team"]):
            raise place.problem(f"unknown key {key!r}; {advice(key, known)}")
        if key == "team":
            self._set_team(value, place)
        elif key == "tools" and value is not None:
            self._add_tools(value, place)
        elif isinstance(value, YamlMap):
            for name, entry in value.items():
                self._claim(self.named[key], SECTIONS[key], name, entry, value.places[name])
        elif value is not None:
            raise place.problem(f"`{key}` must be a mapping of keys to values")

    def _set_team(self, value: Any, place: Place) -> None:
        """An empty value is refused: it would make the registry the platform's."""
        try:
            team = checked_team(str(value).strip() if isinstance(value, str) else "")
        except ValueError as error:
            raise place.problem(str(error)) from None
        if self.team not in ("", team):
            raise place.problem(f"a registry has one team, and {self._team_place} says {self.team!r}")
        self.team, self._team_place = team, place

    def _add_tools(self, tools: Any, place: Place) -> None:
        if not isinstance(tools, YamlList):
            raise place.problem("`tools` must be a list, in which each tool starts with `- name:`")
        for tool, where in zip(tools, tools.places, strict=True):
            with self._problems:
                self._add_tool(tool, where)

    def _add_tool(self, tool: Any, place: Place) -> None:
        if not isinstance(tool, YamlMap):
            raise place.problem("a tool must be a mapping that starts with `- name:`")
        if tool.get("type") == "function" or isinstance(tool.get("function"), YamlMap):
            tool = _from_function_format(tool)
        name = tool.get("name")
        if not (name and isinstance(name, str)) or self._claim(self._tool_names, "tool", name, None, place):
            self.tools.append(tool)

    def _claim(self, known: YamlMap, singular: str, name: str, value: Any, place: Place) -> bool:
        try:
            if checked_name(name) in known:
                raise ValueError(f"the {singular} {name!r} is also defined at {known.places[name]}")
        except ValueError as error:
            self._problems.add(place.problem(str(error)))
            return False
        known[name], known.places[name] = value, place
        return True


def _from_function_format(written: YamlMap) -> YamlMap:
    """OpenAI's format wraps a tool in `function`, and has two keys that mean nothing here."""
    inner = written.get("function")
    tool = (inner if isinstance(inner, YamlMap) else YamlMap(written.place)).merged(written)
    for key in ("type", "function", "strict"):
        tool.pop(key, None)
    return tool
