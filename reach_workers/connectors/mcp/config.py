"""Upstreams that are MCP servers. What a server says about its tools is untrusted."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Struct
from pydantic import BeforeValidator, model_validator

from reach_workers.catalog.connections import AccountProvider
from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec
from reach_workers.connectors.base import Connector
from reach_workers.connectors.http.spec import Auth, Server
from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.mcp.schemas import usable_schema, visible_text
from reach_workers.connectors.mcp.spec import InstalledPackage, RemoteServer, StdioServer
from reach_workers.connectors.packages.commands import PackageCommand, read_command
from reach_workers.connectors.packages.lock import LockedPackage, read_lock
from reach_workers.errors import RegistryError
from reach_workers.registry import servers
from reach_workers.registry.fields import (
    Flag,
    Key,
    Number,
    SecretAlias,
    Texts,
    any_case,
    as_list,
    comma_list,
    field,
    invalid,
    text,
)
from reach_workers.registry.models import SERVER_FIELDS, ImportingUpstream, ToolFields
from reach_workers.registry.tools import (
    ImportFilter,
    Part,
    Project,
    define_tool,
    json_digest,
    make_binding,
    tool_names,
    with_masks,
)
from reach_workers.registry.variables import Variables


class _Listed(Struct):
    """One entry of the probe's description."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = msgspec.field(default_factory=dict)
    fault: str | None = None  # why it cannot be served


def _command(value: Any) -> list[str]:
    words = [text(each) for each in as_list(value)]
    is_line = not isinstance(value, list) and " " in words[0]
    if is_line or not words or not words[0] or "\0" in "".join(words):
        raise ValueError("must be a list of the program and its arguments, such as [node, server.js]")
    return words


def _by_variable(secrets: Any) -> Any:
    return secrets if isinstance(secrets, dict) else {text(alias): alias for alias in comma_list(secrets)}


CommandLine = Annotated[tuple[str, ...], BeforeValidator(_command)]
SecretVariables = Annotated[
    dict[Key, SecretAlias],
    BeforeValidator(_by_variable, json_schema_input_type=dict[str, str] | tuple[str, ...]),
]


class McpSettings(servers.SandboxFields):
    command: CommandLine = field((), "The program and its arguments, for a server on stdio.")
    args: Texts = field((), "More arguments, as the configuration of an MCP client lists them.")
    env: Variables = field({}, "Environment variables for the program.")
    secrets: SecretVariables = field({}, "Secrets for the program, as a list or as {VARIABLE: alias}.")
    token_env: Key | None = field(None, "The variable that gets the user's token, if `auth` is per user.")
    per_user: Flag = field(False, "Whether each user gets a process of their own, as a browser needs.")
    url: servers.Url | None = field(None, "The address of a server over HTTP.")
    transport: Annotated[Literal["http", "sse"], any_case()] | None = field(None, "sse for an older server.")
    refresh_seconds: Number | None = field(None, "How often to ask for its tools.", ge=1)

    @model_validator(mode="after")
    def _is_local_or_remote(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("`mcp` needs either `command` or `url`")
        local = ("args", "env", "secrets", "token_env", "per_user", "network", "paths")
        others = ("transport",) if self.command else local
        self.refuse(
            others, f"has no meaning for an MCP server with a `{'command' if self.command else 'url'}`"
        )
        return self


class McpUpstream(ImportingUpstream):
    mcp: McpSettings = field(..., "The MCP server whose tools it brings.")

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if self.mcp.command:
            per_user = bool(self.auth and self.auth.user_kind)
            unused = [name for name in SERVER_FIELDS if not (name == "auth" and per_user)]
            self.refuse(unused, "has no meaning for a `command`; use `mcp.secrets`")
            if per_user != bool(self.mcp.token_env):
                raise invalid("a `command` gets its user's token with both `token_env` and `auth`", "mcp")
        if self.base_url:
            raise invalid("an MCP server's address goes in `mcp.url` alone", "base_url")
        return self

    def account_provider(self, name: str, auth: Auth) -> AccountProvider:
        if url := self.mcp.url:
            return servers.account_provider(name, auth, servers.origin(url), is_mcp=True, mcp_url=url)
        if auth.type == "user_oauth" and not auth.authorization_url:
            raise self.problem("auth", "user_oauth needs `authorization_url`, `token_url` and `client_id`")
        return servers.account_provider(name, auth, " ".join(self.mcp.command + self.mcp.args), is_mcp=True)


class McpConnector(Connector):
    @classmethod
    def entry_model(cls, key: str) -> type[McpUpstream]:
        return McpUpstream

    @classmethod
    def load_entry(cls, name: str, entry: McpUpstream, project: Project) -> Part:
        return McpTools(name, entry, project)


class McpTools(Part):
    probe: SandboxSpec
    remote = True
    package: PackageCommand | None = None  # what has to be installed before the server can start

    def __init__(self, name: str, entry: McpUpstream, project: Project) -> None:
        super().__init__()
        self._name, self._entry, self._project = name, entry, project
        self.refresh_seconds = entry.mcp.refresh_seconds
        self.renamed = [each.name for each in entry.overrides.values() if each.name]
        if entry.mcp.url:
            self._set_probe(self._over_http(entry.mcp.url))
            return
        command, folder = entry.mcp.command + entry.mcp.args, Path(project.code.folder)
        try:
            self.package = read_command(command, folder.parent)
        except ValueError as error:
            raise entry.mcp.problem("command", str(error)) from None
        if self.package and (locked := read_lock(folder).get(self.package.key)):
            self.use_package(locked)
        else:
            self._set_probe(self._over_stdio(command))

    def use_package(self, locked: LockedPackage) -> None:
        """The installed program runs in place of `npx` or `uvx`."""
        assert self.package
        program = f"{locked.programs}/{self.package.program or locked.usual_program()}"
        where = InstalledPackage(
            folder=locked.folder, programs=locked.programs, interpreter=locked.interpreter
        )
        self._set_probe(self._over_stdio((program, *self.package.arguments), where))

    def _set_probe(self, reach: dict[str, Any]) -> None:
        spec = SandboxSpec(name=self._name, kind="mcp", **reach, **self._project.resources(self._entry.mcp))
        self.probe = with_masks(spec, self._project)

    def _over_stdio(
        self, command: tuple[str, ...], package: InstalledPackage | None = None
    ) -> dict[str, Any]:
        mcp = self._entry.mcp
        server = StdioServer(
            command=command, env=mcp.env, secrets=mcp.secrets, token_env=mcp.token_env, package=package
        )
        return {
            "config": msgspec.to_builtins(server),
            "per_user": mcp.per_user or bool(mcp.token_env),
            "secrets": tuple(sorted(set(mcp.secrets.values()))),
            "network": mcp.network,
        }

    def _over_http(self, url: str) -> dict[str, Any]:
        server = self._entry.build(Server)
        usual = "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
        remote = RemoteServer(url=url, transport=self._entry.mcp.transport or usual, server=server)
        return {
            "config": msgspec.to_builtins(remote),
            "secrets": servers.secrets_of(server),
            "network": tuple(sorted({servers.address(url), *servers.addresses_of(server)})),
        }

    def program_files(self, root: Path) -> Iterable[str | Path]:
        command = self.probe.config.get("command")
        return Program(command, str(root)).files() if command else ()

    def resolve(self, described: Any = None) -> list[Binding]:
        """A tool that cannot be imported is left out, so that it takes no other with it."""
        listed = sorted({each.name: each for each in msgspec.convert(described, list[_Listed])}.items())
        names = tool_names(self._name, [(outside, outside) for outside, _ in listed])
        selector, found = ImportFilter(self._name, self._entry, ToolFields), Part()
        place = self._entry.source.place
        for name, (outside, each) in zip(names, listed, strict=True):
            try:
                if overrides := selector.choose(name, outside):
                    found.add(self._bind(name, each, overrides, found.warnings), overrides, place)
            except (RegistryError, ValueError, RecursionError) as error:
                found.warnings.append(f"{place}: {name} is left out: {visible_text(str(error))[:300]}")
        self.places, self.entries = found.places, found.entries
        self.warnings = found.warnings + selector.unmatched(remote=True)
        # A new list gives a new spec, and so replaces a process that still has the old tools.
        config = self.probe.config | {"listing": json_digest(listed)}
        runs_code = any(each.runs_code for each in self._entry.overrides.values())
        sandbox = msgspec.structs.replace(
            self.probe, config=config, code=self._project.code if runs_code else None
        )
        return [msgspec.structs.replace(each, sandbox=sandbox) for each in found.bindings]

    def _bind(self, name: str, listed: _Listed, entry: ToolFields, warnings: list[str]) -> Binding:
        if listed.fault:
            raise ValueError(listed.fault)
        if not (schema := entry.input_schema):
            schema, unchecked = usable_schema(listed.input_schema)
            if unchecked:
                rules = visible_text(", ".join(unchecked))[:300]
                warnings.append(f"{self._entry.source.place}: {name} leaves to its server to check: {rules}")
        tool, shaping = define_tool(
            entry,
            upstream=self._name,
            name=name,
            description=visible_text(listed.description),
            input_schema=schema,
            group=self._name,
            writes=True,  # we cannot know what a server's tool does
            upstream_defaults=not entry.states("input_schema"),
        )
        operation = Operation(tool=tool, config={"name": listed.name}, shaping=shaping)
        # Of all that the server said, so that a change shows also where its words are cut or overridden.
        said = json_digest(listed)
        reach = self._entry.mcp.stated("network", "memory_mb")
        if self._entry.mcp.paths:
            reach["paths"] = self._entry.mcp.stated_paths
        return make_binding(operation, self.probe, self._project, said, reach)
