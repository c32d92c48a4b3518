"""SQL upstreams: their `query` and `schema` tools, and the tools that are one fixed statement."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec, Tool
from reach_workers.catalog.names import matches
from reach_workers.connectors.sql.spec import (
    DEFAULT_ROWS,
    DIALECTS,
    Database,
    Task,
    Token,
    tokens,
    without_trivia,
)
from reach_workers.registry.fields import (
    Fields,
    Readers,
    Unfit,
    field_paths,
    integer,
    matching,
    number,
    record,
    secret_alias,
    several,
    text,
    words,
)
from reach_workers.registry.imported import Selection, import_readers
from reach_workers.registry.nodes import Node, advice
from reach_workers.registry.parts import Part, Project
from reach_workers.registry.servers import SERVER_FIELDS
from reach_workers.registry.tools import define_tool, make_binding, tool_readers

_MOST_ROWS = 100_000
_LONGEST_QUERY = 20_000
_READING = {"select", "with", "values"}
_WRITING = {"insert", "update", "delete", "merge", "replace", "call"}


def _masks(node: Node) -> tuple[str, ...]:
    """A bare column stands for that column in every table."""
    columns = field_paths(node)
    if not all(re.fullmatch(r"[^.]+(\.[^.]+){0,2}", each) for each in columns):
        raise Unfit(node, "a list of columns, such as [employees.phone]")
    return tuple(each if "." in each else f"*.{each}" for each in columns)


def _database(node: Node) -> Database:
    readers: Readers = {
        "credential_env": secret_alias,
        "tables": words,
        "mask": _masks,
        "functions": several(matching(r"\w+", "a list of the names of functions")),
        "max_rows": integer(1, _MOST_ROWS),
        "timeout_seconds": number(0.01, 3600),
    }
    return Database(**record(node, readers, required=("credential_env", "tables")).values)


def sql_readers(project: Project) -> Readers:
    return {"sql": _database, **import_readers(project)}


def sql_part(name: str, fields: Fields, project: Project) -> Part:
    if "sql" not in fields:
        raise fields.node.problem("`sql` needs `credential_env` and `tables`")
    for key in fields.pick(*SERVER_FIELDS):
        raise fields.problem(key, f"`{key}` has no meaning for a database, whose URL is in `credential_env`")
    database = project.databases[name] = fields["sql"]
    _check_masked_tables(database, fields)
    part, selection = Part(), Selection(name, fields)
    about = f" {fields['description']}" if "description" in fields else ""
    for task, defaults in _guarded_tools(name, database, about) if database.tables else ():
        if (chosen := selection.choose(f"{name}.{task.action}")) is None:
            continue
        if "mask" in chosen:
            raise chosen.problem("mask", "name the columns to hide in the `mask` of `sql`")
        defaults |= {"name": f"{name}.{task.action}", "level": "L1", "idempotent": True, "group": name}
        _add(part, chosen, _bind(chosen, task, database, project, defaults))
    part.warnings = selection.unmatched()
    return part


def _check_masked_tables(database: Database, fields: Fields) -> None:
    listed = [table.rpartition(".")[2].lower() for table in database.tables]
    for mask in database.mask if listed else ():
        table = mask.split(".")[-2].lower()
        if not matches(tuple(listed), table) and not any(matches((table,), each) for each in listed):
            problem = f"`mask` names {mask!r}, but {table!r} is not in `tables`; {advice(table, listed)}"
            raise fields.problem("sql", problem)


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
    fields: Fields, task: Task, database: Database, project: Project, defaults: dict[str, Any]
) -> Binding:
    # The server's own stop must come first, since its error tells the model what to change.
    tool, shaping = define_tool(fields, timeout_seconds=max(15, database.timeout_seconds + 10), **defaults)
    sandbox = SandboxSpec(
        name=fields["upstream"],
        kind="sql",
        config=msgspec.to_builtins(database),
        code=project.code if shaping.summary_function else None,
        secrets=(database.credential_env,),
    )
    operation = Operation(tool=tool, config=msgspec.to_builtins(task), shaping=replace(shaping, mask=()))
    return make_binding(operation, sandbox, project)


def _add(part: Part, fields: Fields, binding: Binding) -> None:
    part.bindings.append(binding)
    part.places[binding.operation.tool.name] = fields.node.place
    part.written[binding.operation.tool.name] = fields


def add_statement(node: Node, part: Part, project: Project) -> None:
    readers: Readers = {"statement": _statement, "max_rows": integer(1, _MOST_ROWS), "mask": _masks}
    fields = record(node, {**tool_readers(project), **readers}, required=("name", "upstream", "statement"))
    if fields["upstream"] not in project.databases:
        if fields["upstream"] in project.servers:
            raise fields.problem("upstream", "a tool with a `statement` needs an upstream with `sql`")
        return  # the upstream has problems of its own
    statement, found = fields["statement"]
    changes = _changes_data(found)
    # A SELECT may write through a function, which its author says by raising its level.
    database = replace(
        project.databases[fields["upstream"]], writes=changes or fields.get("level", "L1") != "L1"
    )
    task = Task(action="statement", statement=statement, **fields.pick("max_rows", "mask"))
    defaults = {"level": "L2" if changes else "L1", "idempotent": not database.writes}
    binding = _bind(fields, task, database, project, defaults)
    _check_parameters(fields, binding.operation.tool, found)
    _add(part, fields, binding)


def _statement(node: Node) -> tuple[str, list[Token]]:
    """The dialect is not known until the secret is read, so the first one that fits stands in for it."""
    for dialect in DIALECTS:
        found = without_trivia(list(tokens(text(node), dialect)))
        first = next((token.word for token in found if token.text != "("), "")
        if first in _READING | _WRITING and not any(t.kind == "unclosed" or t.text == ";" for t in found):
            return text(node), found
    raise Unfit(node, "one SELECT, INSERT, UPDATE, DELETE, MERGE, REPLACE or CALL, with its quotes closed")


def _changes_data(found: list[Token]) -> bool:
    later = {token.word for token in found} & {"update", "delete", "into"}
    return found[0].word in _WRITING or bool(later)


def _check_parameters(fields: Fields, tool: Tool, found: list[Token]) -> None:
    arguments = [*schemas.properties(tool.input_schema), *tool.bind]
    parameters = [token.text[1:] for token in found if token.kind == "parameter"]
    for name in parameters:
        if name not in arguments:
            hint = advice(name, arguments) if arguments else "add it to `input_schema`"
            raise fields.problem("statement", f"no argument fills :{name}; {hint}")
    for name in arguments:
        if name not in parameters:
            problem = f"the statement does not use the argument {name!r}; write :{name}, outside any quotes"
            raise fields.problem("statement", problem)
