"""A function's parameters, and the conversion of JSON arguments to what they are annotated as."""

import inspect
from collections.abc import Callable
from functools import cached_property
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from reach_workers.calls import failure
from reach_workers.errors import ConfigError
from reach_workers.sandbox.connector import Failed
from reach_workers.tool import Context

if TYPE_CHECKING:
    from pydantic import BaseModel

_JSON_TYPES = (str, int, float, bool, NoneType, list, dict, Any, object)


class SignatureError(SyntaxError, ConfigError):
    """A function that cannot be a tool. Like any syntax error, it has a file and a line."""

    def __init__(self, function: Callable[..., Any], problem: str) -> None:
        super().__init__(f"{getattr(function, '__name__', 'The function')}: {problem}")
        self.filename, self.lineno = place_of(function)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        inner = inspect.unwrap(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
        self.context: str | None = None  # the parameter that takes it
        self.parameters: dict[str, Parameter] = {}
        self.open_ended = False
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise SignatureError(function, "a tool returns one result; report with ctx.progress, not yield")
        for parameter in inspect.signature(function).parameters.values():
            self._add(parameter, getattr(inner, "__globals__", {}))
        self._numbers = {n: p.annotation for n, p in self.parameters.items() if p.annotation in (int, float)}
        self._model = None if all(map(_takes_json, self.parameters.values())) else self.model

    def _add(self, parameter: Parameter, names: dict[str, Any]) -> None:
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise SignatureError(
                self.function, f"arguments come by name, so remove the / after {parameter.name}"
            )
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            self.open_ended |= parameter.kind is Parameter.VAR_KEYWORD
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
        except Exception as error:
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

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments have passed the schema already."""
        if self._model:
            return arguments | self._validated(self._model, arguments)
        for name, kind in self._numbers.items():
            # To JSON, 5 and 5.0 are one number.
            value: Any = arguments.get(name)
            if type(value) in (int, float) and abs(value) < 1e300 and kind(value) == value:
                arguments[name] = kind(value)
        return arguments

    def _validated(self, model: "type[BaseModel]", arguments: dict[str, Any]) -> dict[str, Any]:
        from pydantic import ValidationError

        try:
            values = vars(model.model_validate(arguments)).values()
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise Failed(failure("ValidationError", "; ".join(problems), "no")) from None
        return dict(zip(self.parameters, values, strict=True))


def place_of(function: Callable[..., Any]) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 1)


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
