"""The try-it form: a field for each of a tool's arguments, and the arguments from what was typed there."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from reach_workers.catalog.definitions import Tool
from reach_workers.catalog.json_text import InvalidJson, read_json
from reach_workers.catalog.schemas import Schema, is_closed, layers, properties, required, target
from reach_workers.errors import ReachError
from reach_workers.file import FILE_ID
from reach_workers.results.fields import bare_name

WHOLE = "arguments"  # the one field of a tool that does not list its arguments
_PREFIX = "argument:"
_MOST_FIELDS = 60
_TYPE_NAMES = {
    dict: "object",
    list: "array",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}


class FormField(NamedTuple):
    name: str
    types: tuple[str, ...]  # of JSON; none means any
    required: bool
    description: str
    choices: dict[str, Any]  # by their text
    hint: str
    secret: bool
    files: Literal["one", "several"] | None = None

    @property
    def key(self) -> str:
        return _PREFIX + self.name

    @property
    def structured(self) -> bool:
        return self.takes("object") or self.takes("array")

    @property
    def mixed(self) -> bool:
        """Whether it takes both text and other values."""
        return self.takes("string") and self.types != ("string",)

    def takes(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    def read(self, text: str) -> Any:
        """The JSON value that the text spells, if the argument takes such a value; otherwise the text."""
        if text in self.choices:
            return self.choices[text]
        if not (self.structured or self.mixed):
            return text  # admission reads a number or a boolean, and refuses one that would lose digits
        try:
            value = read_json(text)
        except InvalidJson as fault:
            if not self.structured or (self.mixed and not text.lstrip().startswith(("{", "["))):
                return text
            advice = " To send it as text, put it in double quotes." if self.mixed else ""
            raise ReachError(f"{self.name} is not valid JSON: {fault}.{advice}") from None
        return value if self.takes(_TYPE_NAMES.get(type(value), "string")) else text


def fields_of(tool: Tool) -> list[FormField] | None:
    """None when the arguments are better typed as one JSON object."""
    named, needed = properties(tool.input_schema), required(tool.input_schema)
    if len(named) > _MOST_FIELDS or not (named or is_closed(tool.input_schema)):
        return None
    return [_field(tool, name, schema, name in needed) for name, schema in named.items()]


def arguments_from(tool: Tool, form: Mapping[str, str]) -> Any:
    """A blank field is an argument that was left out. Raises `ReachError` for malformed JSON."""
    if WHOLE in form:
        return FormField("The text", ("object",), True, "", {}, "", False).read(form[WHOLE])
    # A field that the tool has lost since the page was loaded goes on, for admission to refuse.
    typed = {key.removeprefix(_PREFIX): text for key, text in form.items() if key.startswith(_PREFIX)}
    return typed | {
        each.name: each.read(form[each.key]) for each in fields_of(tool) or [] if each.key in form
    }


def _field(tool: Tool, name: str, schema: Any, needed: bool) -> FormField:
    parts = _parts(tool, schema)
    items = [each for part in parts for each in _parts(tool, part.get("items"))]
    merged = {key: value for part in reversed(parts) for key, value in part.items()}
    named = (part.get("type", []) for part in parts)
    types = tuple(
        dict.fromkeys(kind for each in named for kind in ([each] if isinstance(each, str) else each))
    )
    choices = [True, False] if set(types) - {"null"} == {"boolean"} else merged.get("enum", [])
    examples = merged.get("examples") or [merged.get("default")]
    return FormField(
        name=name,
        types=types,
        required=needed,
        description=merged.get("description", ""),
        choices={
            _as_text(each): each for each in ([*choices, None] if choices and "null" in types else choices)
        },
        hint="" if examples[0] is None else _as_text(examples[0]),
        secret=merged.get("format") == "password" or bare_name(name) in map(bare_name, tool.sensitive),
        files="one" if any(map(_is_file, parts)) else "several" if any(map(_is_file, items)) else None,
    )


def _parts(tool: Tool, schema: Any) -> list[Schema]:
    parts = list(layers(schema))
    return parts + [each for part in parts for each in layers(target(tool.input_schema, part))]


def _is_file(part: Schema) -> bool:
    """Whether it takes a handle: alone, or as an OpenAPI upload does, in place of the content."""
    is_upload = part.get("type") == ["string", "object"] and "base64" in part.get("properties", ())
    return is_upload or part.get("pattern") == f"^{FILE_ID.pattern}$"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
