"""Converts arguments that a model sent with the wrong type, such as "5" for 5, and finds what is still wrong.

A value that its schema accepts is never touched. We walk the schema ourselves because the validator's own
list of errors cannot stop early: it takes seconds for a long array, and doubles with each level of a
recursive `anyOf`.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs
import msgspec

from reach_workers.admission.errors import MOST_PROBLEMS, ArgumentProblem
from reach_workers.admission.plain import decoded, plain_arguments
from reach_workers.catalog.schemas import Schema, compile_schema, target
from reach_workers.file import FILE_ID, id_in

Coerced = tuple[Any, list[ArgumentProblem]]
_ROOT = "urn:reach:arguments"
_LONG_DECIMAL = re.compile(r"-?(?=[\d.]{17})\d+\.\d+")
_KIND = ("type", "enum", "const")
# Keywords that hold no schema, and so cost little to explain.
_BOUNDS = (
    *("required", "dependentRequired", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class Subschema:
    """One part of a tool's schema. Its validators are compiled when a call first goes wrong there."""

    def __init__(self, schema: Schema | bool, pointer: str = "", root: "Subschema | None" = None) -> None:
        self.keywords: Schema = schema if isinstance(schema, dict) else {}
        self.forbidden = schema is False
        self._pointer = pointer
        self._root: Subschema = root or self
        self._parts: dict[tuple[str | int, ...], Subschema] = {}

    def part(self, *steps: str | int) -> "Subschema":
        if steps not in self._parts:
            schema: Any = self.keywords
            for step in steps:
                schema = schema[step]
            escaped = "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in steps)
            self._parts[steps] = Subschema(schema, self._pointer + escaped, self._root)
        return self._parts[steps]

    def branches(self, keyword: str) -> list["Subschema"]:
        return [self.part(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    def also_applying(self, value: Any) -> list["Subschema"]:
        """The subschemas that the same value must also fit, through `$ref`, `allOf` or `if`."""
        subschemas = self._always_applying
        if "if" in self.keywords:
            keyword = "then" if self.part("if").validator.is_valid(value) else "else"
            return [*subschemas, self.part(keyword)] if keyword in self.keywords else subschemas
        return subschemas

    def of_member(self, key: str | int) -> list["Subschema"]:
        """The subschemas of an object's property or an array's item."""
        if isinstance(key, int):
            return self._of_item(key)
        subschemas = [subschema for pattern, subschema in self._patterns if pattern.is_valid(key)]
        if key in self.keywords.get("properties", ()):
            subschemas.append(self.part("properties", key))
        if not subschemas and "additionalProperties" in self.keywords:
            subschemas.append(self.part("additionalProperties"))
        return subschemas

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return compile_schema({"$ref": f"{_ROOT}#{quote(self._pointer)}"}, self._root._registry)

    @cached_property
    def type_validator(self) -> jsonschema_rs.Validator:
        return self._only(_KIND)

    @cached_property
    def bounds_validator(self) -> jsonschema_rs.Validator:
        return self._only(_BOUNDS)

    def _only(self, keywords: tuple[str, ...]) -> jsonschema_rs.Validator:
        dialect = {key: value for key, value in self._root.keywords.items() if key == "$schema"}
        return compile_schema(dialect | {key: self.keywords[key] for key in keywords if key in self.keywords})

    def _of_item(self, index: int) -> list["Subschema"]:
        older = isinstance(self.keywords.get("items"), list)
        first, rest = ("items", "additionalItems") if older else ("prefixItems", "items")
        if index < len(self.keywords.get(first, ())):
            return [self.part(first, index)]
        return [self.part(rest)] if rest in self.keywords else []

    @cached_property
    def _always_applying(self) -> list["Subschema"]:
        root = self._root
        if (schema := target(root.keywords, self.keywords)) is None:
            return self.branches("allOf")
        # One for each target, or a recursive schema would grow a new one for every path through it.
        pointer = unquote(self.keywords["$ref"])[1:]
        return [
            root._parts.setdefault(("$ref", pointer), Subschema(schema, pointer, root)),
            *self.branches("allOf"),
        ]

    @cached_property
    def _patterns(self) -> list[tuple[jsonschema_rs.Validator, "Subschema"]]:
        patterns = self.keywords.get("patternProperties", ())
        return [
            (compile_schema({"pattern": each}), self.part("patternProperties", each)) for each in patterns
        ]

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        # The whole schema has compiled offline already, so there is nothing to retrieve.
        return jsonschema_rs.Registry([(_ROOT, self.keywords)], retriever=_never)


def _never(uri: str) -> Any:
    raise LookupError(f"{uri} is not fetched")


class Coercer:
    """Converts one call's arguments. It changes nothing in place, so each branch of `anyOf` can be tried."""

    def __init__(self, *, drop_nulls: bool) -> None:
        self._drop_nulls = drop_nulls  # read a null that its property does not allow as "left out"
        # Branches share subschemas, so answers are remembered. Keeping a value stops its id being reused.
        self._seen: dict[tuple[int, int], tuple[Any, Coerced]] = {}

    def coerce(self, subschema: Subschema, value: Any) -> Coerced:
        """Returns the value, converted where that helps, and the problems that remain."""
        if subschema.validator.is_valid(value):
            return value, []
        # Only the id is kept, so a caller cannot show an approver another name or size than the file's.
        if (file_id := id_in(value)) and subschema.validator.is_valid(file_id):
            return file_id, []
        if not subschema.type_validator.is_valid(value):
            other = _reinterpret(value)
            if other is value or not subschema.type_validator.is_valid(other):
                return value, [_TOO_PRECISE if _is_long_number(subschema, value) else _wrong_type(subschema)]
            return self.coerce(subschema, other)
        key = (id(subschema), id(value))
        if key not in self._seen:
            # A provisional answer, which ends the recursion if the schema refers to itself.
            self._seen[key] = (value, (value, [unexplained(subschema)]))
            self._seen[key] = (value, self._coerce_parts(subschema, value))
        return self._seen[key][1]

    def _coerce_parts(self, subschema: Subschema, value: Any) -> Coerced:
        problems: list[ArgumentProblem] = []
        if type(value) in (dict, list):
            value, problems = self._coerce_members(subschema, value)
        for other in subschema.also_applying(value):
            value, more = self.coerce(other, value)
            problems += more
        for keyword in ("anyOf", "oneOf"):
            if keyword in subschema.keywords:
                value, more = self._coerce_alternatives(subschema.branches(keyword), value)
                problems += more
        if not subschema.bounds_validator.is_valid(value):
            problems[:0] = map(_out_of_bounds, subschema.bounds_validator.iter_errors(value))
        if not problems and not subschema.validator.is_valid(value):
            problems.append(unexplained(subschema))
        return value, problems[: MOST_PROBLEMS + 1]

    def _coerce_members(self, subschema: Subschema, container: Any) -> Coerced:
        coerced, problems = container.copy(), []
        members: Iterable[tuple[Any, Any]] = (
            container.items() if type(container) is dict else enumerate(container)
        )
        for key, member in members:
            for part in subschema.of_member(key):
                coerced[key], more = self.coerce(part, coerced[key])
                # A null in a list or a free-form map is data, and dropping it would change the meaning.
                is_property = key in subschema.keywords.get("properties", ())
                if more and member is None and is_property:
                    if self._drop_nulls:
                        del coerced[key]
                        break
                    if key not in subschema.keywords.get("required", ()):
                        more = [_NOT_NULLABLE]
                problems += [problem.under(key) for problem in more]
            if len(problems) > MOST_PROBLEMS:
                break
        return coerced, problems

    def _coerce_alternatives(self, branches: list[Subschema], value: Any) -> Coerced:
        if any(branch.validator.is_valid(value) for branch in branches):
            return value, []
        tries = [self.coerce(branch, value) for branch in branches]
        if candidates := [coerced for coerced, problems in tries if not problems]:
            agreed = all(each == candidates[0] for each in candidates)
            return (candidates[0], []) if agreed else (value, [_AMBIGUOUS])
        # The branches that the caller can have meant: of this type, and not ruled out by a constant tag.
        typed = [
            each for each in tries if not any(p.keyword == "type" and not p.path for p in each[1])
        ] or tries
        meant = [each for each in typed if not any(p.keyword == "const" and p.path for p in each[1])] or typed
        return meant[0] if len(meant) == 1 else (value, [_either([each[1][0] for each in meant])])


def _reinterpret(value: Any) -> Any:
    """An integer as text, or text as the JSON that it spells. Otherwise the value itself."""
    # A float has no one text: 1.10 and 1.1 arrive as the same number.
    if type(value) is int:
        return str(value)
    if type(value) is not str:
        return value
    try:
        parsed = decoded(value.lower() if value in ("True", "False") else value)
        if type(parsed) is float:
            return _exact(parsed, value)
    except (msgspec.DecodeError, RecursionError, ArithmeticError):
        return value
    if type(parsed) in (list, dict):
        return plain_arguments({"": parsed})[""]  # for the limit on depth
    return value if type(parsed) is str else parsed


def _exact(parsed: float, text: str) -> Any:
    written = Decimal(text)
    if Decimal(repr(parsed)) != written:
        return text
    return int(written) if parsed.is_integer() else parsed


_AMBIGUOUS = ArgumentProblem(
    "anyOf", "could be read in several ways; send the exact types of one alternative"
)
_NOT_NULLABLE = ArgumentProblem("type", "cannot be null; give a value, or leave it out")
_TOO_PRECISE = ArgumentProblem("type", "has more digits than a number can carry; round it to 15")


def _is_long_number(subschema: Subschema, value: Any) -> bool:
    return (
        type(value) is str and bool(_LONG_DECIMAL.fullmatch(value)) and subschema.type_validator.is_valid(0.5)
    )


def _wrong_type(subschema: Subschema) -> ArgumentProblem:
    keywords = subschema.keywords
    if "const" in keywords:
        return ArgumentProblem("const", "must be", quote=(keywords["const"],))
    if "enum" in keywords:
        return ArgumentProblem("const", "must be one of", quote=(keywords["enum"][:50],))
    types = keywords["type"]
    return ArgumentProblem(
        "type", f"must be of type {' or '.join(types) if isinstance(types, list) else types}"
    )


def _out_of_bounds(error: jsonschema_rs.ValidationError) -> ArgumentProblem:
    kind = error.kind
    if kind.name == "pattern" and FILE_ID.pattern in error.message:
        return ArgumentProblem(kind.name, "must be a file's handle (file_...), not its name, path or content")
    demand = f"{kind.value!r} is required" if kind.name == "required" else error.message
    return ArgumentProblem(kind.name, demand.removeprefix("the value "))


def unexplained(subschema: Subschema) -> ArgumentProblem:
    """For a keyword that we have no wording for, such as `not`: it quotes the schema."""
    return (
        ArgumentProblem("", "is not allowed")
        if subschema.forbidden
        else ArgumentProblem("", "must fit", quote=(subschema.keywords,))
    )


def _either(options: list[ArgumentProblem]) -> ArgumentProblem:
    only_types = all(each.keyword == "type" and not each.path for each in options)
    return ArgumentProblem("type" if only_types else "anyOf", options=tuple(options[:6]))
