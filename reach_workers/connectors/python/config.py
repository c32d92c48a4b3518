"""Tools that are Python functions, from what a sandbox has read out of their file."""

from typing import Annotated, Any

import msgspec
from msgspec import Struct
from pydantic import PlainValidator

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec, Tool
from reach_workers.connectors.base import Connector
from reach_workers.connectors.http.spec import Server
from reach_workers.registry import servers
from reach_workers.registry.data_files import reserved_by_upstreams
from reach_workers.registry.documents import Place, Problems, ScalarReader, advice, as_written
from reach_workers.registry.fields import SecretAliases, field
from reach_workers.registry.input_schema import schema_fault
from reach_workers.registry.models import ToolEntry, function_reference
from reach_workers.registry.tools import Part, Project, define_tool, is_helper, make_binding
from reach_workers.registry.variables import Variables, for_first_import

_PLAIN_DEF_PER_WORKER = 4

Handler = Annotated[tuple[str, str], PlainValidator(function_reference, json_schema_input_type=str)]


class FunctionTool(ToolEntry, servers.SandboxFields):
    """The keywords of `@tool`."""

    secrets: SecretAliases = field((), "The secrets in ctx.secrets and in its environment.")
    env: Variables = field({}, "Environment variables that are no secrets.")


class HandlerTool(FunctionTool):
    handler: Handler = field(..., "The function that runs it, as file.py:function.")


class PythonConnector(Connector):
    section = None
    tool_key = "handler"
    tool_model = HandlerTool

    @classmethod
    def load_tools(
        cls, entries: list[HandlerTool], project: Project, parts: dict[str, Part], problems: Problems
    ) -> None:
        handled: dict[str, list[HandlerTool]] = {
            file: [] for file in project.code.files if not is_helper(file)
        }
        for entry in entries:
            handled.setdefault(entry.handler[0], []).append(entry)
        reserved = reserved_by_upstreams(parts.values())
        parts.update({file: PythonFile(file, tools, project, reserved) for file, tools in handled.items()})


class _Function(Struct):
    """One entry of the probe's description."""

    function: str
    line: int
    decorated: bool
    options: dict[str, Any]
    description: str
    input_schema: dict[str, Any]
    is_async: bool


class PythonFile(Part):
    """A file's `@tool` functions, and the YAML tools whose `handler` is in it."""

    def __init__(
        self, file: str, handled: list[HandlerTool], project: Project, reserved: tuple[str, ...]
    ) -> None:
        super().__init__()
        self._file, self._handled, self._project = file, handled, project
        config = {"file": file, "functions": sorted({entry.handler[1] for entry in handled})}
        self._reserved = reserved
        marked = project.imports.facts(f"{project.code.folder}/{file}").tools
        if None not in marked:
            self.expected_names = [*filter(None, marked), *(entry.name for entry in handled)]
        self.probe = SandboxSpec(
            name=file,
            kind="python",
            config=config,
            code=project.code_for(file),
            reserved=reserved,
            env=for_first_import(file, project, [(entry.secrets, entry.env) for entry in handled]),
        )

    def resolve(self, described: Any = None) -> list[Binding]:
        try:
            functions = msgspec.convert(described, list[_Function])
        except msgspec.ValidationError as error:
            raise Place(self._file, 1).problem(f"its sandbox gave no usable description: {error}") from None
        problems = Problems()
        reader = ScalarReader(self._project.env, problems, self._project.variables)
        self.bindings, self.places = [], {}
        for function in functions:
            with problems:
                for entry in self._tools_of(function, reader):
                    self.add(self._bind(function, entry), entry)
        for entry in self._handled:
            if not any(each.function == entry.handler[1] for each in functions):
                problems.add(entry.problem("handler", f"{self._file} has no function {entry.handler[1]!r}"))
        problems.raise_any()
        return list(self.bindings)

    def _tools_of(self, function: _Function, reader: ScalarReader) -> list[FunctionTool]:
        place, named = Place(self._file, function.line), function.options.get("name") is not None
        # Any name that Python allows will do for a function, so it is set after the check.
        options = as_written(function.options | ({} if named else {"name": "unnamed"}), place, reader.read)
        own = self._project.read(FunctionTool, options, place)
        own.name = own.name if named else function.function
        reader.holds_credential([function.description, function.input_schema], place)
        tools = [own.merged(entry) for entry in self._handled if entry.handler[1] == function.function]
        # A YAML entry replaces the function's own tool, which would otherwise be a way around its rules.
        # Only a name of its own keeps that tool.
        replaced = tools and (not named or any(each.name == own.name for each in tools))
        return [*tools, own] if function.decorated and not replaced and not is_helper(self._file) else tools

    def _bind(self, function: _Function, entry: FunctionTool) -> Binding:
        _check_signature(function, entry)
        tool, shaping = define_tool(
            entry,
            description=function.description,
            input_schema=function.input_schema,
            # Its level may have been lowered only to spare an approval.
            writes=bool(entry.network or entry.upstream or (entry.stated_paths or {}).get("write")),
            per_worker=None if function.is_async else _PLAIN_DEF_PER_WORKER,
        )
        sandbox = self._sandbox(function, entry, tool)
        reach = (sandbox.network, entry.stated_paths, sandbox.memory_mb, *filter(None, [entry.env]))
        operation = Operation(tool=tool, shaping=shaping)
        return make_binding(operation, sandbox, self._project, reach, files=[self._file])

    def _sandbox(self, function: _Function, entry: FunctionTool, tool: Tool) -> SandboxSpec:
        config = {"file": self._file, "function": function.function}
        server = self._project.upstreams[tool.upstream].build(Server) if tool.upstream else Server()
        if tool.upstream:
            config["server"] = msgspec.to_builtins(server)
        summary = entry.summary.get("summary_function", self._file).partition(":")[0]
        return SandboxSpec(
            name=tool.name,
            kind="python",
            config=config,
            code=self._project.code_for(self._file, summary),
            reserved=self._reserved,
            env=entry.env,
            exclusive=not function.is_async,
            secrets=tuple(sorted({*entry.secrets, *servers.secrets_of(server)})),
            network=tuple(sorted({*entry.network, *servers.addresses_of(server)})),
            **self._project.resources(entry),
        )


def _check_signature(function: _Function, entry: FunctionTool) -> None:
    """What would otherwise fail every call with a `TypeError`."""
    signature = function.input_schema
    try:
        schemas.compile_schema(signature)
    except ValueError as error:
        raise entry.source.place.problem(schema_fault(error)) from None
    parameters = schemas.properties(signature)
    passed: dict[str, dict[str, Any]] = {
        "bind": entry.bind,
        "input_schema": schemas.properties(entry.input_schema or {}),
    }
    for key, names in passed.items():
        for name in names.keys() - parameters.keys() if schemas.is_closed(signature) else ():
            raise entry.problem(
                key, f"{function.function}() has no parameter {name!r}; {advice(name, parameters)}"
            )
    if entry.input_schema and schemas.is_closed(entry.input_schema):
        for name in set(schemas.required(signature)).difference(*passed.values()):
            raise entry.problem(
                "input_schema", f"{function.function}() needs {name!r}, which `input_schema` lacks"
            )
