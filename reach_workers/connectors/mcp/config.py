"""Upstreams that are MCP servers. What a server says about its tools is untrusted."""

import hashlib
import re
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec
from reach_workers.connectors.mcp.schemas import usable_schema, visible_text
from reach_workers.connectors.mcp.spec import RemoteServer, StdioServer
from reach_workers.errors import RegistryError
from reach_workers.registry import servers
from reach_workers.registry.expanded import SECRET_VARIABLE, with_masks
from reach_workers.registry.fields import (
    Fields,
    Readers,
    Unfit,
    choice,
    entries,
    integer,
    mapping,
    number,
    record,
    secret_alias,
    several,
    text,
)
from reach_workers.registry.imported import Selection, import_readers, tool_names
from reach_workers.registry.nodes import Node
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.tools import define_tool, make_binding


class _Listed(Struct):
    """One entry of the probe's description."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = msgspec.field(default_factory=dict)
    fault: str | None = None  # why it cannot be served


def _command(node: Node) -> tuple[str, ...]:
    words = several(text, commas=False)(node)
    is_line = not isinstance(node.value, list) and " " in words[0]
    if is_line or not words or not words[0] or "\0" in "".join(words):
        raise Unfit(node, "a list of the program and its arguments, such as [node, server.js]")
    return words


def _env(node: Node) -> dict[str, str]:
    for name, child in entries(node).items():
        if not re.fullmatch(r"[^=\0]+", name):
            raise child.problem(f"{name!r} is not the name of a variable")
        # A value in `env` would be masked nowhere.
        if SECRET_VARIABLE.search(name):
            raise child.problem(f"{name} looks like a credential; list it under `secrets`, not `env`")
    return mapping(text)(node)


def _secrets(node: Node) -> dict[str, str]:
    if isinstance(node.value, dict):
        return mapping(secret_alias)(node)
    return {alias: alias for alias in several(secret_alias)(node)}


_COMMAND_FIELDS: Readers = {"command": _command, "env": _env, "secrets": _secrets, **servers.GRANT_FIELDS}
_URL_FIELDS: Readers = {"url": servers.url, "transport": choice("http", "sse")}
_SHARED_FIELDS: Readers = {"memory_mb": integer(1), "refresh_seconds": number(1)}


def _settings(node: Node) -> Fields:
    fields = record(node, {**_COMMAND_FIELDS, **_URL_FIELDS, **_SHARED_FIELDS})
    if ("command" in fields) == ("url" in fields):
        raise node.problem("`mcp` needs either `command` or `url`")
    kind, others = ("command", _URL_FIELDS) if "command" in fields else ("url", _COMMAND_FIELDS)
    for key in fields.pick(*others):
        raise fields.problem(key, f"`{key}` has no meaning for an MCP server with a `{kind}`")
    return fields


def mcp_readers(project: Project) -> Readers:
    return {"mcp": _settings, **import_readers(project)}


class McpServer(Part):
    probe: SandboxSpec
    remote = True

    def __init__(self, name: str, fields: Fields, project: Project) -> None:
        super().__init__()
        if "mcp" not in fields:
            raise fields.node.problem("`mcp` needs either `command` or `url`")
        self._name, self._fields, self._project = name, fields, project
        self._settings: Fields = fields["mcp"]
        self.refresh_seconds: float | None = self._settings.get("refresh_seconds")
        self.renamed = [each["name"] for each in fields.get("overrides", {}).values() if "name" in each]
        spec = self._over_stdio() if "command" in self._settings else self._over_http()
        probe = SandboxSpec(name=name, kind="mcp", **spec, **self._settings.pick("memory_mb"))
        self.probe = with_masks(probe, project)

    def _over_stdio(self) -> dict[str, Any]:
        for key in self._fields.pick(*servers.SERVER_FIELDS):
            raise self._fields.problem(key, f"`{key}` has no meaning for a `command`; use `mcp.secrets`")
        settings = self._settings
        secrets, paths = settings.get("secrets", {}), settings.get("paths", {})
        command = StdioServer(command=settings["command"], env=settings.get("env", {}), secrets=secrets)
        return {
            "config": msgspec.to_builtins(command),
            "secrets": tuple(sorted(set(secrets.values()))),
            "network": settings.get("network", ()),
            **{access: tuple(map(self._project.absolute, each)) for access, each in paths.items()},
        }

    def _over_http(self) -> dict[str, Any]:
        if "base_url" in self._fields:
            raise self._fields.problem("base_url", "an MCP server's address goes in `mcp.url` alone")
        url, server = self._settings["url"], self._project.servers[self._name]
        usual = "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
        address = RemoteServer(url=url, transport=self._settings.get("transport", usual), server=server)
        return {
            "config": msgspec.to_builtins(address),
            "secrets": servers.secrets_of(server),
            "network": tuple(sorted({servers.address(url), *servers.addresses_of(server)})),
        }

    def resolve(self, described: Any = None) -> list[Binding]:
        """A tool that cannot be imported is left out, so that it takes no other with it."""
        listed = sorted({each.name: each for each in msgspec.convert(described, list[_Listed])}.items())
        names = tool_names(self._name, [(outside, outside) for outside, _ in listed])
        selection, warnings = Selection(self._name, self._fields), []
        bindings: dict[str, Binding] = {}
        for name, (outside, each) in zip(names, listed, strict=True):
            try:
                if (fields := selection.choose(name, outside)) is not None:
                    binding = self._bind(name, each, fields, warnings)
                    if bindings.setdefault(taken := binding.operation.tool.name, binding) is not binding:
                        raise ValueError(f"another tool is already named {taken}")
                    self.written[taken] = fields
            except (RegistryError, ValueError, RecursionError) as error:
                warnings.append(
                    f"{self._fields.node.place}: {name} is left out: {visible_text(str(error))[:300]}"
                )
        self.warnings = warnings + selection.unmatched(remote=True)
        self.places = dict.fromkeys(bindings, self._fields.node.place)
        sandbox = self._sandbox(listed)
        return [msgspec.structs.replace(each, sandbox=sandbox) for each in bindings.values()]

    def _bind(self, name: str, listed: _Listed, fields: Fields, warnings: list[str]) -> Binding:
        if listed.fault:
            raise ValueError(listed.fault)
        if not (schema := fields.get("input_schema")):
            schema, unchecked = usable_schema(listed.input_schema)
            if unchecked:
                rules = visible_text(", ".join(unchecked))[:300]
                warnings.append(f"{self._fields.node.place}: {name} leaves to its server to check: {rules}")
        tool, shaping = define_tool(
            fields,
            name=name,
            description=visible_text(listed.description),
            input_schema=schema,
            group=self._name,
            writes=True,  # we cannot know what a server's tool does
            upstream_defaults="input_schema" not in fields,
        )
        operation = Operation(tool=tool, config={"name": listed.name}, shaping=shaping)
        # Of all that the server said, so that a change shows also where its words are cut or overridden.
        said = _digest(listed)
        reach = self._settings.pick("network", "paths", "memory_mb")
        return make_binding(operation, self.probe, self._project, said, reach)

    def _sandbox(self, listed: Any) -> SandboxSpec:
        """A new list gives a new spec, and so replaces a process that still has the old tools."""
        overrides = self._fields.get("overrides", {}).values()
        has_code = any("summary_function" in each.get("summary", {}) for each in overrides)
        config = self.probe.config | {"listing": _digest(listed)}
        return msgspec.structs.replace(
            self.probe, config=config, code=self._project.code if has_code else None
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()
