"""A function as a tool: the schema and description that a model sees, and the conversion of its arguments.

Pydantic is imported only for a signature that needs it, since it would slow the start of every sandbox.
"""

import base64
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from inspect import Parameter
from itertools import chain, repeat
from types import NoneType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from reach_workers.calls import failure
from reach_workers.errors import ConfigError
from reach_workers.file import FILE_ID, HOW_TO_PASS
from reach_workers.results.encoding import encode
from reach_workers.sandbox.code import RegistryModules
from reach_workers.sandbox.runtime import Failed
from reach_workers.tool import Context, options_of

if TYPE_CHECKING:
    from pydantic import BaseModel

_JSON_TYPES = (str, int, float, bool, NoneType, list, dict, Any, object)
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", "\r\n")
_TITLES = "(?:Args|Arguments|Parameters|Params|Returns|Raises|Yields)"
# What is cut from a description. docstring-parser would also cut a closing note such as "Never call twice".
_SIGNATURE_SECTIONS = (
    r"(?m)"
    rf"^{_TITLES}: *\n(?:\n* +.*\n)+"  # Google
    rf"|^{_TITLES}\n-+\n(?:.+\n|\n+(?= ))+"  # NumPy
    r"|^:(?:param|type|returns?|rtype|raises)\b.*\n(?: +.*\n)*"  # Sphinx
)


class SignatureError(SyntaxError, ConfigError):
    """A function that cannot be a tool. Like any syntax error, it has a file and a line."""

    def __init__(self, function: Callable[..., Any], problem: str) -> None:
        super().__init__(f"{getattr(function, '__name__', 'The function')}: {problem}")
        self.filename, self.lineno = _place_of(function)


class Signature:
    """The parameters of a tool's function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        inner = inspect.unwrap(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
        self.context: str | None = None  # the parameter that takes it
        self.parameters: dict[str, Parameter] = {}
        self.takes_any_keyword = False  # it has **kwargs
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise SignatureError(function, "a tool returns one result; report with ctx.progress, not yield")
        for parameter in inspect.signature(function).parameters.values():
            self._add(parameter, getattr(inner, "__globals__", {}))
        self._numbers = {n: p.annotation for n, p in self.parameters.items() if p.annotation in (int, float)}
        self._model = None if all(map(_takes_json, self.parameters.values())) else self.model
        nodes = list(_objects_in(self._model.__pydantic_core_schema__)) if self._model else []
        self.takes_files = any(node.get("reach_file") is True for node in nodes)
        is_misread = any(node.get("type") in ("bytes", "date", "datetime") for node in nodes)
        self._texts = _TextArguments(self.schema()) if is_misread else None

    def _add(self, parameter: Parameter, names: dict[str, Any]) -> None:
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise SignatureError(
                self.function, f"arguments come by name, so remove the / after {parameter.name}"
            )
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            self.takes_any_keyword |= parameter.kind is Parameter.VAR_KEYWORD
            return
        annotation = Context if parameter.name == "ctx" else self._resolve(parameter, names)
        if Context in (annotation, *get_args(annotation)):
            self.context = parameter.name
        else:
            self.parameters[parameter.name] = parameter.replace(annotation=annotation)

    def _resolve(self, parameter: Parameter, names: dict[str, Any]) -> Any:
        # One at a time, because the return type may name something that only a type checker imports.
        if parameter.annotation is Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return get_type_hints(holder, names, include_extras=True)["it"]
        except Exception as error:  # noqa: BLE001 - an annotation may be any expression
            raise SignatureError(self.function, f"the type of {parameter.name} is unknown: {error}") from None

    @cached_property
    def model(self) -> "type[BaseModel]":
        """Fields have made-up names and an alias, since pydantic reserves names such as `json` and `copy`."""
        import pydantic

        fields: dict[str, Any] = {
            f"field{number}": (
                Annotated[parameter.annotation, pydantic.Field(alias=name)],
                ... if parameter.default is Parameter.empty else parameter.default,
            )
            for number, (name, parameter) in enumerate(self.parameters.items())
        }
        try:
            return pydantic.create_model("Arguments", __module__=self.function.__module__, **fields)
        except (TypeError, pydantic.PydanticUserError) as error:
            reason = str(error).split(". Set `")[0].splitlines()[0]
            raise SignatureError(self.function, f"a parameter cannot be given as JSON: {reason}") from None

    def schema(self) -> dict[str, Any]:
        """As pydantic writes it, but without titles: they repeat the names, and cost a model tokens."""
        from pydantic import PydanticUserError
        from pydantic.json_schema import GenerateJsonSchema

        class Untitled(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: Any) -> bool:
                return False

        try:
            schema = self.model.model_json_schema(schema_generator=Untitled)
        except PydanticUserError as error:
            raise SignatureError(self.function, f"a parameter has no JSON Schema: {error.message}") from None
        for each in (schema, *schema.get("$defs", {}).values()):
            each.pop("title", None)
        for node in _objects_in(schema):
            if node.get("type") == "string" and node.get("format") == "binary":
                # Lengths count bytes, not base64 characters, so they are left to pydantic.
                for key in ("format", "minLength", "maxLength"):
                    node.pop(key, None)
                node["contentEncoding"] = "base64"
        return schema

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """From JSON values, which have passed the schema, to the annotated types."""
        if self._model:
            arguments = self.read_texts(arguments)
            return (arguments if self.takes_any_keyword else {}) | self._validated(self._model, arguments)
        for name, kind in self._numbers.items():
            # To JSON, 5 and 5.0 are one number.
            value: Any = arguments.get(name)
            if type(value) in (int, float) and abs(value) < 1e300 and kind(value) == value:
                arguments[name] = kind(value)
        return arguments

    def read_texts(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._texts.decoded(arguments) if self._texts else arguments

    def _validated(self, model: "type[BaseModel]", arguments: dict[str, Any]) -> dict[str, Any]:
        from pydantic import ValidationError

        try:
            values = vars(model.model_validate(arguments)).values()
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise Failed(failure("ValidationError", "; ".join(problems), "no")) from None
        return dict(zip(self.parameters, values, strict=True))


def _takes_json(parameter: Parameter) -> bool:
    return _is_json(parameter.annotation) and not type(parameter.default).__module__.startswith("pydantic")


def _is_json(annotation: Any) -> bool:
    """Whether a decoded argument is of this type already, which spares the sandbox pydantic."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_json(parts[0]) and all(isinstance(note, str) for note in parts[1:])
    if origin is Literal:
        return all(type(part) in _JSON_TYPES for part in parts)
    if origin is dict and parts and parts[0] not in (str, Any):
        return False
    if origin in (list, dict, Union, UnionType):
        return all(map(_is_json, parts))
    return annotation in _JSON_TYPES


class _TextArguments:
    """Text that pydantic would misread: base64 as its own UTF-8, and the date 20240531 as seconds since 1970.

    Its settings for this do not reach into a tool's own models, so the schema is followed here.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema
        self._checks: dict[int, Callable[[Any], bool]] = {}  # by the id of a union's branch

    def decoded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(self._decoded(arguments, self._schema, ()))

    def _decoded(self, value: Any, schema: Any, path: tuple[Any, ...]) -> Any:
        if not (isinstance(value, str | list | dict) and isinstance(schema, dict)):
            return value
        if "$ref" in schema:
            return self._decoded(
                value, self._schema.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), path
            )
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            # Text that `str | bytes` receives stays text.
            fitting = (each for each in sorted(branches, key=_is_base64) if self._fits(value, each))
            return self._decoded(value, next(fitting, None), path)
        if isinstance(value, dict):
            fields = schema.get("properties", {})
            other = next(
                iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties")
            )
            return {
                key: self._decoded(item, fields.get(key, other), (*path, key)) for key, item in value.items()
            }
        if isinstance(value, list):
            schemas = chain(schema.get("prefixItems", ()), repeat(schema.get("items")))
            return [self._decoded(item, next(schemas), (*path, at)) for at, item in enumerate(value)]
        if schema.get("format") in ("date", "date-time") and value.replace(".", "", 1).isdigit():
            problem = f"{'.'.join(map(str, path))}: Write the date with dashes, as in 2024-05-31."
            raise Failed(failure("ValidationError", problem, "no"))
        return _from_base64(value, path) if _is_base64(schema) else value

    def _fits(self, value: Any, branch: dict[str, Any]) -> bool:
        if id(branch) not in self._checks:
            from jsonschema_rs import Draft202012Validator

            self._checks[id(branch)] = Draft202012Validator(
                branch | {"$defs": self._schema.get("$defs", {})}
            ).is_valid
        return self._checks[id(branch)](value)


def _is_base64(schema: dict[str, Any]) -> bool:
    return schema.get("contentEncoding") == "base64" and schema.get("type") == "string"


def _from_base64(text: str, path: tuple[Any, ...]) -> bytes:
    """Line breaks and the URL-safe alphabet are accepted. Most plain text fails on its padding."""
    try:
        return base64.b64decode(text.translate(_TO_STANDARD_BASE64), validate=True)
    except ValueError:
        problem = f"{'.'.join(map(str, path))}: Bytes are given as base64, and this is not base64."
        raise Failed(failure("ValidationError", problem, "no")) from None


def describe(modules: RegistryModules, file: str, named: Iterable[str]) -> list[dict[str, Any]]:
    """The file's `@tool` functions, and the `named` ones that YAML tools have as their `handler`."""
    module = modules.load(file)
    marked = {
        id(value): name  # one entry for a function that has two names
        for name, value in reversed(vars(module).items())
        if options_of(value) is not None and value.__module__ == module.__name__
    }
    names = dict.fromkeys([*reversed(marked.values()), *named])
    return [_describe(modules, name, modules.function(file, name)) for name in names]


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every dict at any depth of a schema."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(item)


def _place_of(function: Callable[..., Any]) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 1)


def _describe(modules: RegistryModules, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    import docstring_parser

    signature, options = Signature(function), options_of(function)
    docstring = inspect.getdoc(function) or ""
    notes = {each.arg_name: each.description for each in docstring_parser.parse(docstring).params}
    return {
        "function": name,
        "line": _place_of(function)[1],
        "decorated": options is not None,
        "options": {key: _option(modules, function, key, value) for key, value in (options or {}).items()},
        "description": re.sub(r"\n{3,}", "\n\n", re.sub(_SIGNATURE_SECTIONS, "", f"{docstring}\n")).strip(),
        "input_schema": _schema(signature, notes),
        "is_async": signature.is_async,
    }


def _option(modules: RegistryModules, function: Callable[..., Any], key: str, value: Any) -> Any:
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
    for node in _objects_in(schema):
        if _is_base64(node):  # in words too, since some providers drop `contentEncoding`
            node["description"] = f"{node.get('description', '')} Bytes, in base64.".strip()
        if node.get("pattern") == f"^{FILE_ID.pattern}$":
            node["description"] = f"{node.get('description', '')} {HOW_TO_PASS}".strip()
    return schema | {"additionalProperties": signature.takes_any_keyword}


def _default_survives_json(signature: Signature, parameter: inspect.Parameter, written: Any) -> bool:
    """Admission fills in the schema's default. Infinity would then arrive as None, and a secret as stars."""
    from pydantic import TypeAdapter
    from pydantic.fields import FieldInfo

    own = parameter.default.default if isinstance(parameter.default, FieldInfo) else parameter.default
    sent = msgspec.json.decode(msgspec.json.encode(written))
    if own is parameter.empty or own == sent:
        return True
    try:
        sent = signature.read_texts({parameter.name: sent})[parameter.name]
        arrived = TypeAdapter(parameter.annotation).validate_python(sent)
    except (ValueError, Failed):
        return False
    return bool(arrived == own or (isinstance(own, tuple) and arrived == list(own)))


def _annotated_note(annotation: Any) -> str | None:
    notes = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return next((note for note in notes if isinstance(note, str)), None)
