"""Anthropic refuses a whole request over one argument named like `$filter` or `created[gt]`.

Such names travel in a spelling that can be read back without knowing the tool. Where even that is too
long, they travel inside one object, since only the outermost names are checked.
"""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from reach_workers.catalog.schemas import Schema
from reach_workers.client.formats.lowering import noted

_ACCEPTED = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_MARK = "x.."


def lowered(schema: Schema) -> Schema:
    properties: Schema = {}
    needed = schema.get("required", ())
    for name, part in schema["properties"].items():
        spelling = _spelling(name)
        if spelling == _MARK:
            nest = properties.setdefault(_MARK, {"type": "object", "properties": {}, "required": []})
            nest["properties"][name] = part
            nest["required"] += [name] if name in needed else []
        else:
            renamed = spelling != name and isinstance(part, dict)
            properties[spelling] = noted(part, f"Its real name is {name}.") if renamed else part
    required = {"required": list(dict.fromkeys(map(_spelling, needed)))} if needed else {}
    return schema | {"properties": properties} | required


def with_real_names(arguments: Any) -> Any:
    """Takes an object, or the JSON text of one."""
    if isinstance(arguments, str) and f'"{_MARK}' in arguments:
        with suppress(ValueError, RecursionError):  # admission will say what is wrong with it
            arguments = msgspec.json.decode(arguments)
    if not isinstance(arguments, dict):
        return arguments
    real: dict[str, Any] = {}
    for name, value in arguments.items():
        real |= value if name == _MARK and isinstance(value, dict) else {_real_name(name): value}
    return real


def _spelling(name: str) -> str:
    if _ACCEPTED.fullmatch(name) and not name.startswith(_MARK):
        return name
    spelling = _MARK + re.sub(r"[^A-Za-z0-9_-]+", lambda odd: "." + odd[0].encode().hex("."), name)
    return spelling if _ACCEPTED.fullmatch(spelling) else _MARK


def _real_name(name: str) -> str:
    return unquote(name.removeprefix(_MARK).replace(".", "%")) if name.startswith(_MARK) else name
