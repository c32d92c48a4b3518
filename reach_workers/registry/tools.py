"""The fields that every kind of tool has, and the step from them to a `Binding`."""

import hashlib
import posixpath
import re
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import jmespath
import msgspec

from reach_workers.calls import LONGEST_WAIT
from reach_workers.catalog import schemas
from reach_workers.catalog.definitions import (
    BUILT_IN_PREFIX,
    Binding,
    Level,
    Operation,
    SandboxSpec,
    Shaping,
    Tool,
)
from reach_workers.registry.expanded import with_masks
from reach_workers.registry.fields import (
    Fields,
    Readers,
    Unfit,
    choice,
    field_paths,
    flag,
    integer,
    mapping,
    matching,
    number,
    several,
    text,
    words,
)
from reach_workers.registry.limits import DAY, LIMIT_FIELDS, circuit_breaker, limits, retry_policy
from reach_workers.registry.nodes import Node, advice, near_miss
from reach_workers.registry.parts import Project
from reach_workers.registry.shorthand import input_schema, no_arguments

NAME = r"\w[\w.-]{0,199}"
NAME_RULE = "at most 200 letters, digits, '_', '.' and '-'"

_FUNCTION = re.compile(r"([^\s:{}]+\.py):(\S+)")
_well_formed_name = matching(NAME, NAME_RULE)


def _name(node: Node) -> str:
    name = _well_formed_name(node)
    refuse_built_in(name, node)
    return name


def refuse_built_in(name: str, node: Node) -> None:
    """Every agent may call a tool of such a name, whatever its scopes."""
    if name.startswith(BUILT_IN_PREFIX):
        raise node.problem(f"names that start with {BUILT_IN_PREFIX!r} are kept for the built-in tools")


def _upstream(node: Node, project: Project) -> str:
    name = text(node)
    if name not in project.upstream_names:
        raise node.problem(f"unknown upstream {name!r}; {advice(name, project.upstream_names)}")
    return name


def function_reference(node: Node, project: Project) -> tuple[str, str]:
    match = _FUNCTION.fullmatch(text(node))
    if not match:
        raise Unfit(node, "of the form file.py:function")
    file = posixpath.normpath(match[1])
    beside = posixpath.normpath(posixpath.join(posixpath.dirname(node.file), file))
    for candidate in (file, beside):
        if candidate in project.code.files:
            return candidate, match[2]
    raise node.problem(f"the registry has no file {file!r}; {advice(file, project.code.files)}")


def _summary(node: Node, project: Project) -> dict[str, str]:
    if isinstance(node.value, dict) and node.value.keys() == {"function"}:
        return {"summary_function": ":".join(function_reference(node.value["function"], project))}
    if _FUNCTION.fullmatch(text(node)):
        file, function = function_reference(node, project)
        if not re.search(rf"\b{re.escape(function)}\b", project.code.files[file]):
            raise node.problem(f"{file} has no function {function!r}")
        return {"summary_function": f"{file}:{function}"}
    if fault := _template_fault(text(node)):
        raise node.problem(f"the summary template is not valid: {fault}")
    return {"summary_template": text(node)}


@lru_cache(maxsize=256)
def _template_fault(template: str) -> str | None:
    import jinja2  # few registries have templates

    try:
        jinja2.Environment().from_string(template)
    except jinja2.TemplateSyntaxError as error:
        return error.message
    except (SyntaxError, RecursionError):
        return "it is nested too deeply"
    return None


def _success_when(node: Node) -> dict[str, Any] | str:
    if not isinstance(node.value, dict):
        return expression(node)
    for path, expected in node.value.items():
        expression(Node(path, expected.file, expected.line, path))
    return dict(node.plain())


def expression(node: Node) -> str:
    try:
        jmespath.compile(text(node))
    except (jmespath.exceptions.JMESPathError, RecursionError):
        raise Unfit(node, 'JMESPath, such as data.items[0], code == `0` or "a-key"') from None
    return text(node)


def _output_format(node: Node) -> tuple[str, ...]:
    # An empty list could mean no field or every field, and one of those readings is a leak.
    if not (paths := field_paths(node)):
        raise Unfit(node, "at least one field; leave the key out to return them all")
    return paths


# These become the `Tool` fields of the same names.
_PUBLIC: Readers = {
    "name": _name,
    "description": text,
    "input_schema": input_schema,
    "when_to_use": lambda node: "\n".join(several(text, commas=False)(node)),
    "keywords": several(text),
    "examples": several(text, commas=False),
    "group": text,
    "level": choice("L1", "L2", "L3"),
    "scope": matching(r"\S+", "one scope, such as order.read"),
    "approvers": words,
    "approval_timeout_seconds": number(0.001, LONGEST_WAIT),
    "allowed_roles": words,
    "bind": mapping(choice("user_id", "agent_id")),
    "calls": words,
    "hidden": flag,
    "idempotent": flag,
    "timeout_seconds": number(0.001, DAY),
    "per_worker": integer(1),
    "max_waiting": integer(1),
    "retry_policy": retry_policy,
    "circuit_breaker": circuit_breaker,
    "max_chars": integer(1),
    "sensitive": field_paths,
    "cost": number(0),
}
_SHAPING: Readers = {
    "success_when": _success_when,
    "result_path": expression,
    "mask": field_paths,
    "output_format": _output_format,
}


def tool_readers(project: Project) -> Readers:
    late: Readers = {
        "upstream": partial(_upstream, project=project),
        "summary": partial(_summary, project=project),
    }
    return {**_PUBLIC, **LIMIT_FIELDS, **_SHAPING, **late}


def define_tool(fields: Fields, **defaults: Any) -> tuple[Tool, Shaping]:
    """`defaults` are `Tool` fields that the kind of tool implies, such as the level of an HTTP method."""
    values = defaults | fields.pick(*_PUBLIC, "upstream")
    level: Level = values.setdefault("level", "L2")
    values.setdefault("writes", defaults.get("level", "L1") != "L1")
    values.setdefault("scope", values["name"])
    values.setdefault("idempotent", level == "L1")
    schema = values.get("input_schema") or no_arguments()
    _check_argument_names(fields, schema)
    values["input_schema"] = without_arguments(schema, values["bind"]) if values.get("bind") else schema
    shaping = Shaping(**fields.pick(*_SHAPING), **fields.get("summary", {}))
    return Tool(limits=limits(fields, concurrency=10), **values), shaping


def _check_argument_names(fields: Fields, schema: schemas.Schema) -> None:
    """A slip in `bind` or `sensitive` would leave the real argument unprotected, with nothing to show it."""
    if "bind" not in fields and "sensitive" not in fields:
        return
    named, bound = schemas.properties(schema).keys(), fields.get("bind", {}).keys()
    for name in bound - named:
        if near := near_miss(name, named - bound, 0.9):
            raise fields.problem(
                "bind", f"`bind` names {name!r}, which is no argument; did you mean {near!r}?"
            )
    for name in fields.get("sensitive", ()):
        if {name, schemas.first_step(name)}.isdisjoint(named | bound) and schemas.is_closed(schema):
            raise fields.problem(
                "sensitive", f"`sensitive` names {name!r}, which is no argument; {advice(name, named)}"
            )


def without_arguments(schema: schemas.Schema, names: dict[str, str]) -> schemas.Schema:
    schema = deepcopy(schema)
    for layer in schemas.layers(schema):
        if "properties" in layer:
            layer["properties"] = {
                name: each for name, each in layer["properties"].items() if name not in names
            }
        if still_required := [name for name in layer.pop("required", ()) if name not in names]:
            layer["required"] = still_required
    return schema


def make_binding(
    operation: Operation, sandbox: SandboxSpec, project: Project, *also: Any, files: Sequence[str] = ()
) -> Binding:
    """Seals the tool with its digest.

    `files` are its own Python files, and `also` is whatever else decides what a call does. Neither may hold
    an absolute path or anything that belongs to a neighbouring tool.
    """
    if function := operation.shaping.summary_function:
        files = [*files, function.partition(":")[0]]
    # These fields stay out of the digest, so that approvals which predate them still hold.
    hashed = msgspec.structs.replace(
        operation, tool=msgspec.structs.replace(operation.tool, upstream_defaults=False, writes=False)
    )
    facts = (hashed, sandbox.kind, sandbox.config, sandbox.secrets, project.code_digest(*files), also)
    digest = hashlib.sha256(msgspec.json.encode(facts, order="deterministic")).hexdigest()[:16]
    tool = msgspec.structs.replace(operation.tool, digest=digest)
    sandbox = with_masks(sandbox, project, operation.config)
    return Binding(operation=msgspec.structs.replace(operation, tool=tool), sandbox=sandbox)
