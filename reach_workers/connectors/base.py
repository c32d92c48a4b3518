"""`Connector`, the class that adds a kind of tool, and the entry points through which each one is found.

Only a worker, `reach check` and the sandbox of an installed connector import this. The built-in connectors
run in a `sandbox.runtime.Runtime` that loads no pydantic.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any, ClassVar, Self

import msgspec
from msgspec.structs import replace
from pydantic import create_model, model_validator

from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec
from reach_workers.connectors.http.spec import Server
from reach_workers.errors import ConfigError, RegistryError
from reach_workers.registry import servers
from reach_workers.registry.documents import Place, Problems, QuotedScalar, Scalar, as_written, plain
from reach_workers.registry.fields import SecretAliases, YamlModel, field, read_entry
from reach_workers.registry.models import ImportingUpstream, ToolEntry, ToolFields
from reach_workers.registry.tools import ImportFilter, Part, Project, define_tool, make_binding, tool_names
from reach_workers.tool import Context

ENTRY_POINT_GROUP = "reach_workers.connectors"

_SCALARS = {"'": QuotedScalar, " ": Scalar}  # by the mark that `_texts` puts in front


class ConnectorConfig(YamlModel):
    """The base of a connector's pydantic model. A mistake in it is reported with its file and line."""

    @model_validator(mode="after")
    def _type_untyped_values(self) -> Self:
        # The registry hands every scalar over as text, and a field of type `Any` would keep it so.
        self.__dict__.update({name: plain(value) for name, value in self.__dict__.items()})
        return self


class Connector:
    """A kind of upstream. The name of its entry point is the key under which a registry configures it.

    Give a subclass a `Config`, `tools` and `call`. See docs/how-to/add-a-connector.md.
    """

    Config: ClassVar[type[ConnectorConfig]] = ConnectorConfig

    def __init__(self, config: Any) -> None:
        """This runs in the worker, to list the tools, and in each sandbox. It should not connect."""
        self.config = config

    def tools(self) -> Mapping[str, Mapping[str, Any]]:
        """Each tool's name, without the upstream's, and the fields that it would have in a registry."""
        raise NotImplementedError(f"{type(self).__name__} has no tools() method")

    def needs(self) -> Mapping[str, Any]:
        """What the sandbox may use: `secrets`, `network`, `paths` and `memory_mb`, as for a Python tool."""
        return {}

    async def call(self, tool: str, arguments: dict[str, Any], ctx: Context) -> Any:
        """Runs one attempt in the sandbox. Return a JSON value, or raise `ToolError`."""
        raise NotImplementedError(f"{type(self).__name__} has no call() method")

    # The rest is how the registry talks to a connector. The defaults serve the three methods above. The
    # built-in connectors override them, to read tools from files and servers and to run in their own runtime.

    section: ClassVar[str | None] = "upstreams"  # where its entries are written, if not only among `tools`
    tool_key: ClassVar[str | None] = None  # the key that marks an item of `tools` as this connector's
    tool_model: ClassVar[type[ToolEntry]] = ToolEntry
    sends_http: ClassVar[bool] = False  # its results and status codes come straight from an API
    knows_levels: ClassVar[bool] = False  # it can tell a read from a write by itself

    @classmethod
    def entry_model(cls, key: str) -> type[Any]:
        """The model of a whole entry of its section, in which its configuration is under `key`."""
        return _upstream_model(cls, key)

    @classmethod
    def load_entry(cls, name: str, entry: Any, project: Project) -> Part:
        """The tools of one entry of its section. Raises `RegistryError`."""
        place = entry.source.place
        try:
            connector = cls(entry.connector)
            tools, asked = dict(connector.tools()), dict(connector.needs())
        except Exception as error:  # another package's code, reported at the entry that uses it
            raise place.problem(f"the connector of {name} failed: {type(error).__name__}: {error}") from error
        needs = project.read(_Needs, as_written(asked, place), place)
        sandbox = _sandbox(cls, name, entry, needs, project)
        part, selector = Part(), ImportFilter(name, entry, ToolFields)
        for whole, action in zip(tool_names(name, zip(tools, tools, strict=True)), tools, strict=True):
            if (overrides := selector.choose(whole, action)) is None:
                continue
            try:
                written = project.read(ToolFields, as_written(dict(tools[action]), place), place).merged(
                    overrides
                )
            except RegistryError as error:
                raise RegistryError(
                    f"{each} (in the connector's tool {action!r})" for each in error.problems
                ) from None
            tool, shaping = define_tool(written, name=whole, upstream=name, group=name)
            operation = Operation(tool=tool, config={"action": action}, shaping=shaping)
            spec = replace(sandbox, code=project.code) if written.runs_code else sandbox
            also = (sandbox.network, needs.stated_paths, _version(sandbox.config["connector"]))
            part.add(make_binding(operation, spec, project, *also), written, place)
        part.warnings, part.foreign_code = selector.unmatched(), True
        return part

    @classmethod
    def load_tools(
        cls, entries: list[Any], project: Project, parts: dict[str, Part], problems: Problems
    ) -> None:
        """Adds the items of `tools` that have its `tool_key` to `parts`, which has one for each file."""


class _Needs(servers.SandboxFields):
    secrets: SecretAliases = field((), "The secrets in ctx.secrets.")


def _upstream_model(connector: type[Connector], key: str) -> type[ImportingUpstream]:
    about = (connector.__doc__ or f"The settings of the {key} connector.").strip().partition("\n")[0]
    config = (connector.Config, field(..., about, alias=key))
    return create_model(f"{connector.__name__}Upstream", __base__=ImportingUpstream, connector=config)


def _sandbox(
    connector: type[Connector], name: str, entry: Any, needs: _Needs, project: Project
) -> SandboxSpec:
    """The sandbox validates the configuration again from its text, so a model may hold any type."""
    key, server = type(entry).model_fields["connector"].alias, entry.build(Server)
    config = {"connector": key, "written": _texts(entry.source[key]), "server": msgspec.to_builtins(server)}
    return SandboxSpec(
        name=name,
        kind="installed",
        config=config,
        secrets=tuple(sorted({*needs.secrets, *servers.secrets_of(server)})),
        network=tuple(sorted({*needs.network, *servers.addresses_of(server)})),
        **project.resources(needs),
    )


@cache
def _version(connector: str) -> str | None:
    """Of its package: another version may do something else with a call that a person has approved."""
    package = _installed()[connector].dist
    return package.version if package else None


def _texts(value: Any) -> Any:
    """As JSON, with each scalar's spelling and quotes kept: `restored_connector` reads it back."""
    if isinstance(value, dict):
        return {key: _texts(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_texts(each) for each in value]
    return None if value is None else ("'" if value.quoted else " ") + value


def restored_connector(spec: SandboxSpec) -> Connector:
    """In the sandbox: the connector that `Connector.load_entry` described."""
    connector, place = connector_named(spec.config["connector"]), Place(spec.name, 1)
    written = as_written(spec.config["written"], place, lambda text, *_: _SCALARS[text[0]](text[1:]))
    return connector(read_entry(connector.Config, written, place))


def connector_names() -> list[str]:
    return sorted(_installed().names)


@cache
def connector_named(name: str) -> type[Connector]:
    """Raises `ConfigError`."""
    points = {point.value: point for point in _installed().select(name=name)}
    if len(points) != 1:
        found = f"is claimed by both {' and '.join(points)}" if points else "is not installed"
        raise ConfigError(f"the connector {name!r} {found}")
    try:
        connector = next(iter(points.values())).load()
    except Exception as error:  # another package's code, reported where the registry names it
        raise ConfigError(
            f"the connector {name!r} cannot be loaded: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(connector, type) and issubclass(connector, Connector)):
        raise ConfigError(f"the connector {name!r} is not a subclass of {__name__}.Connector")
    if not issubclass(connector.Config, ConnectorConfig):
        raise ConfigError(
            f"the Config of the connector {name!r} is not a subclass of {__name__}.ConnectorConfig"
        )
    return connector


@cache
def usable_connectors() -> dict[str, type[Connector]]:
    """A broken package harms only the registries that name it. A fault in one of ours is never hidden."""
    usable = {}
    for point in _installed():
        with suppress(*() if point.module.startswith("reach_workers.") else (ConfigError,)):
            usable[point.name] = connector_named(point.name)
    return usable


@cache
def _installed() -> EntryPoints:
    if not (points := entry_points(group=ENTRY_POINT_GROUP)):
        raise ConfigError("No connector is installed. Install the package reach-workers again.")
    return points


def with_schema(binding: Binding, input_schema: dict[str, Any]) -> Binding:
    """The digest stays as it is, so every call that the earlier schema allowed must still do the same."""
    tool = replace(binding.operation.tool, input_schema=input_schema)
    return replace(binding, operation=replace(binding.operation, tool=tool))
