"""What a file's tools look like to a model, from their signatures and docstrings."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, get_args, get_origin

import docstring_parser
import msgspec

from reach_workers.connectors.python.signature import (
    Signature,
    SignatureError,
    is_base64,
    objects_in,
    place_of,
)
from reach_workers.results.encoding import encode
from reach_workers.sandbox.code import Modules
from reach_workers.sandbox.connector import Failed
from reach_workers.tool import options_of

_TITLES = "(?:Args|Arguments|Parameters|Params|Returns|Raises|Yields)"
# Only these go. The parser's own description would also drop a closing note such as "Never call this twice".
_SIGNATURE_SECTIONS = re.compile(
    rf"^{_TITLES}: *\n(?:\n* +.*\n)+"  # Google
    rf"|^{_TITLES}\n-+\n(?:.+\n|\n+(?= ))+"  # NumPy
    r"|^:(?:param|type|returns?|rtype|raises)\b.*\n(?: +.*\n)*",  # Sphinx
    re.MULTILINE,
)


def describe(modules: Modules, file: str, named: Iterable[str]) -> list[dict[str, Any]]:
    module = modules.load(file)
    marked = {
        id(value): name  # one entry for a function that has two names
        for name, value in reversed(vars(module).items())
        if options_of(value) is not None and value.__module__ == module.__name__
    }
    names = dict.fromkeys([*reversed(marked.values()), *named])
    return [_describe(modules, name, modules.function(file, name)) for name in names]


def _describe(modules: Modules, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    signature, options = Signature(function), options_of(function)
    docstring = inspect.getdoc(function) or ""
    notes = {each.arg_name: each.description for each in docstring_parser.parse(docstring).params}
    return {
        "function": name,
        "line": place_of(function)[1],
        "decorated": options is not None,
        "options": {key: _option(modules, function, key, value) for key, value in (options or {}).items()},
        "description": re.sub(r"\n{3,}", "\n\n", _SIGNATURE_SECTIONS.sub("", f"{docstring}\n")).strip(),
        "input_schema": _schema(signature, notes),
        "is_async": signature.is_async,
    }


def _option(modules: Modules, function: Callable[..., Any], key: str, value: Any) -> Any:
    if key == "summary" and callable(value):
        file, name = modules.file_of(value.__module__), getattr(value, "__qualname__", "")
        if not file or not name.isidentifier():
            raise SignatureError(function, "summary must be a template, or a top-level def in the registry")
        return {"function": f"{file}:{name}"}
    try:
        return msgspec.Raw(encode(value))
    except (TypeError, ValueError) as error:
        raise SignatureError(function, f"{key} is not JSON: {error}") from None


def _schema(signature: Signature, notes: dict[str, str | None]) -> dict[str, Any]:
    schema = signature.schema()
    for name, parameter in signature.parameters.items():
        field = schema["properties"].get(name, {})
        if note := _annotated_note(parameter.annotation) or notes.get(name):
            field.setdefault("description", " ".join(note.split()))
        if "default" in field and not _default_survives_json(signature, parameter, field["default"]):
            del field["default"]
    for node in objects_in(schema):
        if is_base64(node):  # in words too, since some providers drop `contentEncoding`
            node["description"] = f"{node.get('description', '')} Bytes, in base64.".strip()
    return schema | {"additionalProperties": signature.open_ended}


def _default_survives_json(signature: Signature, parameter: inspect.Parameter, written: Any) -> bool:
    """Admission fills in the schema's default. Infinity would then arrive as None, and a secret as stars."""
    from pydantic import TypeAdapter
    from pydantic.fields import FieldInfo

    own = parameter.default.default if isinstance(parameter.default, FieldInfo) else parameter.default
    sent = msgspec.json.decode(msgspec.json.encode(written))
    if own is parameter.empty or own == sent:
        return True
    try:
        sent = signature.with_bytes({parameter.name: sent})[parameter.name]
        arrived = TypeAdapter(parameter.annotation).validate_python(sent)
    except (ValueError, Failed):
        return False
    return bool(arrived == own or (isinstance(own, tuple) and arrived == list(own)))


def _annotated_note(annotation: Any) -> str | None:
    notes = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((note for note in notes if isinstance(note, str)), None)
