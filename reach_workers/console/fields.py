"""A form for a tool's arguments. Values go to admission as text, which reads them by the schema."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from reach_workers.catalog.definitions import Tool
from reach_workers.catalog.schemas import is_closed, layers, properties, required

WHOLE = "arguments"  # the one field of a tool that does not list its arguments
_PREFIX = "argument:"
_MOST_FIELDS = 60


class Field(NamedTuple):
    key: str
    name: str
    kind: str
    required: bool
    description: str
    choices: list[str]
    hint: str
    secret: bool


def fields_of(tool: Tool) -> list[Field] | None:
    """None when the arguments are better typed as one JSON object."""
    named, needed = properties(tool.input_schema), required(tool.input_schema)
    if len(named) > _MOST_FIELDS or not (named or is_closed(tool.input_schema)):
        return None
    return [_field(tool, name, schema, name in needed) for name, schema in named.items()]


def arguments_from(form: Mapping[str, str]) -> Any:
    """A blank field is an argument that was left out."""
    if WHOLE in form:
        return form[WHOLE]
    return {key.removeprefix(_PREFIX): text for key, text in form.items() if key.startswith(_PREFIX)}


def _field(tool: Tool, name: str, schema: Any, needed: bool) -> Field:
    parts = list(layers(schema))
    merged = {key: value for part in reversed(parts) for key, value in part.items()}
    types = (part.get("type", []) for part in parts)
    kinds = dict.fromkeys(kind for each in types for kind in ([each] if isinstance(each, str) else each))
    kind = " or ".join(each for each in kinds if each != "null") or "any"
    choices = [True, False] if kind == "boolean" else merged.get("enum", [])
    examples = merged.get("examples") or [merged.get("default")]
    return Field(
        key=_PREFIX + name,
        name=name,
        kind=kind,
        required=needed,
        description=merged.get("description", ""),
        choices=[_as_text(each) for each in choices if each is not None],
        hint="" if examples[0] is None else _as_text(examples[0]),
        secret=name in tool.sensitive,
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
