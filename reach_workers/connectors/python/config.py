"""Tools that are Python functions, from what a sandbox has read out of their file."""

from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec, Tool
from reach_workers.connectors.http.spec import Server
from reach_workers.errors import RegistryError
from reach_workers.registry import servers
from reach_workers.registry.fields import Fields, Readers, integer, record, secret_alias, several
from reach_workers.registry.nodes import Node, Problems, advice
from reach_workers.registry.parts import Part, Project, is_helper
from reach_workers.registry.scalars import Scalars
from reach_workers.registry.shorthand import compiled
from reach_workers.registry.tools import define_tool, function_reference, make_binding, tool_readers

_PLAIN_DEF_PER_WORKER = 4

_FIELDS: Readers = {"secrets": several(secret_alias), "memory_mb": integer(1), **servers.GRANT_FIELDS}


class _Function(Struct):
    """One entry of the probe's description."""

    function: str
    line: int
    decorated: bool
    options: dict[str, Any]
    description: str
    input_schema: dict[str, Any]
    is_async: bool


def read_handler_tool(node: Node, project: Project) -> Fields:
    readers: Readers = {
        **tool_readers(project),
        **_FIELDS,
        "handler": partial(function_reference, project=project),
    }
    return record(node, readers, required=("name", "handler"))


class PythonFile(Part):
    """A file's `@tool` functions, and the YAML tools whose `handler` is in it."""

    def __init__(self, file: str, handled: list[Fields], project: Project) -> None:
        super().__init__()
        self._file = file
        self._handled = handled
        self._project = project
        self._readers = {**tool_readers(project), **_FIELDS}
        config = {"file": file, "functions": sorted({fields["handler"][1] for fields in handled})}
        self.probe = SandboxSpec(name=file, kind="python", config=config, code=project.code)

    def resolve(self, described: Any = None) -> list[Binding]:
        problems = Problems()
        scalars = Scalars(self._project.env, problems, self._project.variables)
        functions = self._functions(described)
        bindings, self.places = [], {}
        for function in functions:
            with problems:
                for fields in self._tools_of(function, scalars):
                    bindings.append(self._bind(function, fields))
                    self._claim_name(fields)
        self._check_handlers([each.function for each in functions], problems)
        problems.report()
        return bindings

    def _functions(self, described: Any) -> list[_Function]:
        try:
            return msgspec.convert(described, list[_Function])
        except msgspec.ValidationError as error:
            raise RegistryError(
                [f"{self._file}:1: its sandbox gave no usable description: {error}"]
            ) from None

    def _check_handlers(self, found: list[str], problems: Problems) -> None:
        for fields in self._handled:
            if (name := fields["handler"][1]) not in found:
                problems.add(fields.problem("handler", f"{self._file} has no function {name!r}"))

    def _tools_of(self, function: _Function, scalars: Scalars) -> list[Fields]:
        own = record(scalars.wrap(function.options, self._file, function.line), self._readers)
        # For the search for credentials alone: a docstring's `${...}` is just text.
        scalars.wrap([function.description, function.input_schema], self._file, function.line, expand=False)
        tools = [own | fields for fields in self._handled if fields["handler"][1] == function.function]
        # A YAML entry replaces the function's own tool, which would otherwise be a way around its rules.
        # Only a name of its own keeps that tool.
        replaced = tools and ("name" not in own or any(each["name"] == own["name"] for each in tools))
        if function.decorated and not replaced and not is_helper(self._file):
            own.values.setdefault("name", function.function)
            tools.append(own)
        return tools

    def _claim_name(self, fields: Fields) -> None:
        if fields["name"] in self.places:
            raise fields.node.problem(
                f"the tool {fields['name']!r} is also defined at {self.places[fields['name']]}"
            )
        self.places[fields["name"]], self.written[fields["name"]] = fields.node.place, fields

    def _bind(self, function: _Function, fields: Fields) -> Binding:
        _check_signature(function, fields)
        tool, shaping = define_tool(
            fields,
            description=function.description,
            input_schema=function.input_schema,
            per_worker=None if function.is_async else _PLAIN_DEF_PER_WORKER,
        )
        sandbox = self._sandbox(function, fields, tool)
        reach = (sandbox.network, fields.get("paths"), sandbox.memory_mb)
        return make_binding(
            Operation(tool=tool, shaping=shaping), sandbox, self._project, reach, files=[self._file]
        )

    def _sandbox(self, function: _Function, fields: Fields, tool: Tool) -> SandboxSpec:
        config = {"file": self._file, "function": function.function}
        server = self._project.servers[tool.upstream] if tool.upstream else Server()
        if tool.upstream:
            config["server"] = msgspec.to_builtins(server)
        paths = fields.get("paths", {})
        return SandboxSpec(
            name=tool.name,
            kind="python",
            config=config,
            code=self._project.code,
            exclusive=not function.is_async,
            secrets=tuple(sorted({*fields.get("secrets", ()), *servers.secrets_of(server)})),
            network=tuple(sorted({*fields.get("network", ()), *servers.addresses_of(server)})),
            read=tuple(map(self._project.absolute, paths.get("read", ()))),
            write=tuple(map(self._project.absolute, paths.get("write", ()))),
            **fields.pick("memory_mb"),
        )


def _check_signature(function: _Function, fields: Fields) -> None:
    """What would otherwise fail every call with a `TypeError`."""
    signature = function.input_schema
    compiled(signature, fields.node)
    parameters = schemas.properties(signature)
    passed = {
        "bind": fields.get("bind", {}),
        "input_schema": schemas.properties(fields.get("input_schema", {})),
    }
    for key, names in passed.items():
        for name in names.keys() - parameters.keys() if schemas.is_closed(signature) else ():
            raise fields.problem(
                key, f"{function.function}() has no parameter {name!r}; {advice(name, parameters)}"
            )
    if "input_schema" in fields and schemas.is_closed(fields["input_schema"]):
        for name in set(schemas.required(signature)).difference(*passed.values()):
            raise fields.problem(
                "input_schema", f"{function.function}() needs {name!r}, which `input_schema` lacks"
            )
