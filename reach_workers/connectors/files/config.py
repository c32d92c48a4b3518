"""Upstreams that are a folder, with tools to list, read, search and write its files."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import model_validator

from reach_workers.catalog.definitions import Binding, Operation, SandboxSpec
from reach_workers.connectors.base import Connector, with_schema
from reach_workers.file import FILE_ID, HOW_TO_PASS
from reach_workers.registry.fields import field, matching
from reach_workers.registry.models import SERVER_FIELDS, ImportingUpstream, ToolFields
from reach_workers.registry.tools import ImportFilter, Part, Project, define_tool, make_binding

_MAX_CHARS = 20_000  # room for one usual range of `read`


def _text(description: str, **more: Any) -> dict[str, Any]:
    return {"type": "string", "description": description, "maxLength": 1024} | more


def _count(description: str, least: int, most: int = 2**53) -> dict[str, Any]:
    return {"type": "integer", "description": description, "minimum": least, "maximum": most}


def _arguments(*required: str, **properties: Any) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": list(required)} if required else {})


_FILE = _text("The file's path within the folder, such as notes/plan.md.", minLength=1)
_GLOB = _text("Only names that match, such as *.md.", minLength=1, maxLength=200)
_AS_FILE = {"type": "boolean", "description": "Get all of it as a handle for another tool, and not as text."}
_HANDLE = _text(f"In place of content. {HOW_TO_PASS}", pattern=f"^{FILE_ID.pattern}$")
_CONTENT_OR_FILE = {"if": {"required": ["file"]}, "else": {"required": ["content"]}}
_TOOLS: dict[str, dict[str, Any]] = {
    "list": {
        "description": "List the files and folders in one folder of {}, by name.",
        "level": "L1",
        "input_schema": _arguments(
            path=_text("A sub-folder; the top by default."),
            glob=_GLOB,
            after=_text("To go on after has_more: the last name listed."),
            max_entries=_count("100 by default.", 1, 5000),
        ),
    },
    "read": {
        "description": "Read a file of {}, or a range of it. After has_more, pass next_offset as offset.",
        "level": "L1",
        "input_schema": _arguments(
            "path",
            path=_FILE,
            start_line=_count("The first line to read, counting from 1.", 1),
            max_lines=_count("The most lines to read.", 1, 1_000_000),
            offset=_count("The first byte to read, in place of start_line.", 0),
            max_bytes=_count("The most bytes to read; 16,000 by default.", 1, 2 << 20),
        ),
    },
    "search": {
        "description": "Find the lines that contain some text, in the files of {}.",
        "level": "L1",
        "input_schema": _arguments(
            "query",
            query=_text(
                "Plain text within one line, in any case; not a pattern.", minLength=1, maxLength=500
            ),
            path=_text("A sub-folder or one file; everything by default."),
            glob=_GLOB,
            max_results=_count("50 by default.", 1, 1000),
        ),
    },
    "write": {
        "description": "Create a text file in {}, or replace all that is in it.",
        "level": "L2",
        "input_schema": _arguments(
            "path", "content", path=_FILE, content={"type": "string", "description": "The whole new text."}
        ),
    },
}


class FilesUpstream(ImportingUpstream):
    files: Annotated[str, matching(r"[^\0]+", "the path of a folder")] = field(..., "The folder to serve.")

    @model_validator(mode="after")
    def _is_no_server(self) -> Self:
        self.refuse(SERVER_FIELDS, "has no meaning for a folder")
        return self


class FilesConnector(Connector):
    knows_levels = True

    @classmethod
    def entry_model(cls, key: str) -> type[FilesUpstream]:
        return FilesUpstream

    @classmethod
    def load_entry(cls, name: str, entry: FilesUpstream, project: Project) -> Part:
        part, selector = Part(), ImportFilter(name, entry, ToolFields)
        chosen = {action: each for action in _TOOLS if (each := selector.choose(f"{name}.{action}"))}
        part.warnings = selector.unmatched()
        sandbox = _sandbox(name, entry, project, chosen)
        if not Path(project.absolute(entry.files)).is_dir():  # a worker for other tools may well lack it
            part.warnings += entry.problem("files", f"there is no folder {entry.files}").problems
        subject = name if entry.description is None else f"{name} ({entry.description.rstrip('.')})"
        for action, overrides in chosen.items():
            own = _TOOLS[action] | {"description": _TOOLS[action]["description"].format(subject)}
            tool, shaping = define_tool(
                overrides, name=f"{name}.{action}", upstream=name, group=name, max_chars=_MAX_CHARS, **own
            )
            operation = Operation(tool=tool, config={"action": action}, shaping=shaping)
            binding = make_binding(operation, sandbox, project, entry.files)
            part.add(_offering_handles(action, binding, overrides), overrides, entry.source.place)
        return part


def _offering_handles(action: str, binding: Binding, overrides: ToolFields) -> Binding:
    """Adds the arguments only after the digest is made, so that approvals which predate them still hold."""
    schema = binding.operation.tool.input_schema
    if overrides.stated("input_schema", "mask", "output_format") or "content" in overrides.bind:
        return binding  # a handle would be a way around these
    if action == "read":
        return with_schema(binding, schema | {"properties": schema["properties"] | {"as_file": _AS_FILE}})
    if action == "write":
        required = [name for name in schema["required"] if name != "content"]
        properties = schema["properties"] | {"file": _HANDLE}
        return with_schema(
            binding, schema | {"properties": properties, "required": required} | _CONTENT_OR_FILE
        )
    return binding


def _sandbox(name: str, entry: FilesUpstream, project: Project, chosen: dict[str, ToolFields]) -> SandboxSpec:
    top = project.absolute(entry.files)
    has_code = any(each.runs_code for each in chosen.values())
    code = project.code if has_code else None
    if "write" not in chosen:
        return SandboxSpec(name=name, kind="files", code=code, read=(top,))
    folder, registry = Path(top).resolve(), Path(project.code.folder).resolve()
    if folder.is_relative_to(registry) or registry.is_relative_to(folder):
        raise entry.problem(
            "files",
            "this folder overlaps the registry, so an agent could write its own rules; "
            "name another, or add `exclude: [write]`",
        )
    return SandboxSpec(name=name, kind="files", code=code, write=(top,))
