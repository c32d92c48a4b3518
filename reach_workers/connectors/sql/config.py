"""SQL upstreams: their `query` and `schema` tools, and the tools that are one fixed statement."""

import re
from typing import Annotated, Any, Self

import msgspec
from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, PlainValidator, model_validator

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec, Tool
from reach_workers.catalog.names import matches
from reach_workers.connectors.base import Connector
from reach_workers.connectors.sql.spec import (
    DEFAULT_ROWS,
    DIALECTS,
    Database,
    Task,
    Token,
    tokens,
    without_trivia,
)
from reach_workers.registry.documents import Problems, advice
from reach_workers.registry.fields import (
    Entry,
    FieldPaths,
    Integer,
    Number,
    SecretAlias,
    Words,
    comma_list,
    field,
    matching,
    text,
    written_as,
)
from reach_workers.registry.models import (
    SERVER_FIELDS,
    ImportingUpstream,
    ToolEntry,
    ToolFields,
    UpstreamName,
)
from reach_workers.registry.tools import ImportFilter, Part, Project, define_tool, make_binding

_MOST_ROWS = 100_000
_LONGEST_QUERY = 20_000
_READING = {"select", "with", "values"}
_WRITING = {"insert", "update", "delete", "merge", "replace", "call"}


def _qualified(columns: tuple[str, ...]) -> tuple[str, ...]:
    """A bare column stands for that column in every table."""
    if not all(re.fullmatch(r"[^.]+(\.[^.]+){0,2}", each) for each in columns):
        raise ValueError("must be a list of columns, such as [employees.phone]")
    return tuple(each if "." in each else f"*.{each}" for each in columns)


def _statement(value: Any) -> tuple[str, list[Token]]:
    """The dialect is not known until the secret is read, so the first one that fits stands in for it."""
    for dialect in DIALECTS:
        found = without_trivia(list(tokens(text(value), dialect)))
        first = next((token.word for token in found if token.text != "("), "")
        if first in _READING | _WRITING and not any(t.kind == "unclosed" or t.text == ";" for t in found):
            return text(value), found
    raise ValueError(
        "must be one SELECT, INSERT, UPDATE, DELETE, MERGE, REPLACE or CALL, with its quotes closed"
    )


MaskedColumns = Annotated[FieldPaths, AfterValidator(_qualified)]
FunctionName = Annotated[str, matching(r"\w+", "a list of the names of functions")]
FunctionNames = Annotated[tuple[FunctionName, ...], BeforeValidator(comma_list)]
FixedStatement = Annotated[tuple[str, list[Token]], PlainValidator(_statement, json_schema_input_type=str)]


class DatabaseEntry(Entry):
    credential_env: SecretAlias = field(..., "The secret that holds the database's URL.")
    tables: Words = field(..., "Globs of the tables that a model may query.")
    mask: MaskedColumns = field((), "The columns to hide, such as employees.phone.")
    functions: FunctionNames = field((), "Functions to allow beside the safe built-in ones.")
    max_rows: Integer = field(1000, "The most rows that a query may ask for.", ge=1, le=_MOST_ROWS)
    timeout_seconds: Number = field(3, "The time after which the server stops a query.", ge=0.01, le=3600)


class SqlUpstream(ImportingUpstream):
    sql: Annotated[Database, written_as(DatabaseEntry)] = field(..., "The database, and what may be read.")

    @model_validator(mode="after")
    def _is_no_server(self) -> Self:
        self.refuse(SERVER_FIELDS, "has no meaning for a database, whose URL is in `credential_env`")
        return self


class StatementTool(ToolEntry):
    upstream: UpstreamName = field(..., "The upstream with `sql` that it runs on.")
    statement: FixedStatement = field(..., "One SQL statement, with :name for each argument.")
    max_rows: Integer = field(DEFAULT_ROWS, "The most rows to return.", ge=1, le=_MOST_ROWS)
    mask: MaskedColumns = field((), "Columns to hide, beside those of the upstream.")


class SqlConnector(Connector):
    tool_key = "statement"
    tool_model = StatementTool
    knows_levels = True

    @classmethod
    def entry_model(cls, key: str) -> type[SqlUpstream]:
        return SqlUpstream

    @classmethod
    def load_entry(cls, name: str, entry: SqlUpstream, project: Project) -> Part:
        _check_masked_tables(database := entry.sql, entry)
        part, selector = Part(), ImportFilter(name, entry, ToolFields)
        about = "" if entry.description is None else f" {entry.description}"
        for task, defaults in _guarded_tools(name, database, about) if database.tables else ():
            if (chosen := selector.choose(f"{name}.{task.action}")) is None:
                continue
            if chosen.states("mask"):
                raise chosen.problem("mask", "name the columns to hide in the `mask` of `sql`")
            defaults |= {"name": f"{name}.{task.action}", "level": "L1", "idempotent": True, "group": name}
            part.add(_bind(chosen, name, task, database, project, defaults), chosen)
        part.warnings = selector.unmatched()
        return part

    @classmethod
    def load_tools(
        cls, entries: list[StatementTool], project: Project, parts: dict[str, Part], problems: Problems
    ) -> None:
        for entry in entries:
            if upstream := project.upstreams.get(entry.upstream):  # else it has problems of its own
                with problems:
                    if not isinstance(upstream, SqlUpstream):
                        raise entry.problem(
                            "upstream", "a tool with a `statement` needs an upstream with `sql`"
                        )
                    parts[entry.source.place.file].add(_bind_statement(entry, upstream.sql, project), entry)


def _check_masked_tables(database: Database, entry: SqlUpstream) -> None:
    listed = [table.rpartition(".")[2].lower() for table in database.tables]
    for mask in database.mask if listed else ():
        table = mask.split(".")[-2].lower()
        if not matches(tuple(listed), table) and not any(matches((table,), each) for each in listed):
            problem = f"`mask` names {mask!r}, but {table!r} is not in `tables`; {advice(table, listed)}"
            raise entry.problem("sql", problem)


def _guarded_tools(name: str, database: Database, about: str) -> list[tuple[Task, dict[str, Any]]]:
    rows = min(DEFAULT_ROWS, database.max_rows)
    tables = tuple(table for table in database.tables if "*" not in table)
    query = {
        "description": f"Run one read-only SQL SELECT on the {name} database.{about} Call {name}.schema "
        "first, for its dialect, tables and columns. Name each column: SELECT * is refused. "
        "In the result, has_more means that further rows were left out.",
        "input_schema": _object(
            ["query"],
            query={"type": "string", "maxLength": _LONGEST_QUERY, "description": "One SELECT statement."},
            max_rows={
                "type": "integer",
                "minimum": 1,
                "maximum": database.max_rows,
                "default": rows,
                "description": "The most rows to return.",
            },
        ),
        "keywords": ("sql", *tables),
    }
    schema = {
        "description": f"Describe the tables and columns that {name}.query may read.{about}",
        "input_schema": _object(
            [], tables={"type": "array", "items": {"type": "string"}, "description": "Only these tables."}
        ),
        "keywords": ("sql", *tables),
        "max_chars": 16_000,
    }
    return [(Task(action="query", max_rows=rows), query), (Task(action="schema"), schema)]


def _object(required: list[str], **properties: Any) -> schemas.Schema:
    return {"type": "object", "properties": properties, **({"required": required} if required else {})}


def _bind(
    entry: ToolFields,
    upstream: str,
    task: Task,
    database: Database,
    project: Project,
    defaults: dict[str, Any],
) -> Binding:
    # The server's own stop must come first, since its error tells the model what to change.
    tool, shaping = define_tool(
        entry, upstream=upstream, timeout_seconds=max(15, database.timeout_seconds + 10), **defaults
    )
    sandbox = SandboxSpec(
        name=upstream,
        kind="sql",
        config=msgspec.to_builtins(database),
        code=project.code if shaping.summary_function else None,
        secrets=(database.credential_env,),
    )
    operation = Operation(tool=tool, config=msgspec.to_builtins(task), shaping=replace(shaping, mask=()))
    return make_binding(operation, sandbox, project)


def _bind_statement(entry: StatementTool, database: Database, project: Project) -> Binding:
    statement, found = entry.statement
    changes = _changes_data(found)
    # A SELECT may write through a function, which its author says by raising its level.
    database = replace(database, writes=changes or entry.level not in (None, "L1"))
    task = Task(action="statement", statement=statement, **entry.stated("max_rows", "mask"))
    defaults = {"level": "L2" if changes else "L1", "idempotent": not database.writes}
    binding = _bind(entry, entry.upstream, task, database, project, defaults)
    _check_parameters(entry, binding.operation.tool, found)
    return binding


def _changes_data(found: list[Token]) -> bool:
    later = {token.word for token in found} & {"update", "delete", "into"}
    return found[0].word in _WRITING or bool(later)


def _check_parameters(entry: StatementTool, tool: Tool, found: list[Token]) -> None:
    arguments = [*schemas.properties(tool.input_schema), *tool.bind]
    parameters = [token.text[1:] for token in found if token.kind == "parameter"]
    for name in parameters:
        if name not in arguments:
            hint = advice(name, arguments) if arguments else "add it to `input_schema`"
            raise entry.problem("statement", f"no argument fills :{name}; {hint}")
    for name in arguments:
        if name not in parameters:
            problem = f"the statement does not use the argument {name!r}; write :{name}, outside any quotes"
            raise entry.problem("statement", problem)
