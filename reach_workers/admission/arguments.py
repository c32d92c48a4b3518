"""Checks one tool's arguments: fills in defaults and bound values, converts types and validates."""

from copy import deepcopy
from typing import Any

import msgspec

from reach_workers.admission.coercion import Coercer, Subschema, unexplained
from reach_workers.admission.errors import Refusal, invalid_arguments, quoted
from reach_workers.admission.lookalikes import holds_lookalike
from reach_workers.admission.plain import check_size, plain_arguments, too_deep
from reach_workers.calls import Call
from reach_workers.catalog import schemas
from reach_workers.catalog.credentials import Pattern, PatternSearch
from reach_workers.catalog.definitions import Tool

# What stands in a result for something that was hidden or left out: `[masked]` as text, URL-encoded and
# in the three alignments of base64, and the gaps in a shortened view.
_PLACEHOLDER = Pattern(
    "placeholder",
    ["masked", "W21hc2tlZF", "ttYXNrZWRd", "bbWFza2VkX", "…"],
    r"\[masked\]|%5[Bb]masked%5[Dd]|W21hc2tlZF|ttYXNrZWRd|bbWFza2VkX"
    r"|…\(\d+ characters in all\)…|… \d+ items, showing \d+ …|…\":\"\d+ keys, showing ",
)
_find_placeholders = PatternSearch([_PLACEHOLDER]).spans


class ArgumentCheck:
    """Built once per tool, so that its schema is compiled once."""

    def __init__(self, tool: Tool) -> None:
        schema = tool.input_schema
        try:
            self._validator = schemas.compile_schema(schema)
        except ValueError:
            message = f"The input schema of {tool.name} is not valid; `reach check` says why."
            raise Refusal("InternalError", "input_schema", message) from None
        self._tool = tool
        is_read = tool.level == "L1" and tool.idempotent
        self._writes = not tool.agent and (tool.writes or not is_read)
        # To a write, null means "clear it". Dropped, it would leave the field as it was and report success.
        self._drop_nulls = bool(tool.agent) or (is_read and not tool.null_clears)
        self._root = Subschema(schema)
        named = [*schemas.properties(schema), *schemas.required(schema, always=False)]
        self._known = frozenset(named) if schemas.is_closed(schema) else None
        fields = schemas.properties(schema, always=True)
        self._integers = [name for name, each in fields.items() if type(each) is dict and _is_integer(each)]
        # A schema may give a default that it rejects itself; that must not fail every call.
        defaults = () if tool.upstream_defaults else schemas.defaults(schema).items()
        self._defaults = {
            name: value for name, value in defaults if schemas.accepts(self._validator, name, value)
        }

    def apply(self, call: Call) -> None:
        """Completes `call.arguments`, which is already a private copy, or raises `Refusal`."""
        bound = self._take_bound(call) if self._tool.bind else None
        given = len(call.arguments)
        valid = self._complete(call.arguments)
        if not valid:
            self._coerce(call)
        if self._writes:
            _refuse_placeholders(call.arguments)
        if bound:
            call.arguments.update(bound)
        if not valid or len(call.arguments) > given:  # otherwise its size was checked as it was copied
            check_size(call.arguments)

    def _take_bound(self, call: Call) -> dict[str, Any]:
        """Removes the `bind` arguments, which the schema does not list, and returns their true values."""
        bound = {name: getattr(call, source) for name, source in self._tool.bind.items()}
        for name, own in bound.items():
            # The caller's own value passes, because the worker checks an admitted call again.
            if call.arguments.get(name) not in (None, own) or holds_lookalike(call.arguments, name):
                message = (
                    f"{name!r} is filled in from the caller's identity and cannot be chosen. Leave it out."
                )
                raise Refusal("Forbidden", f"bind {name}", message)
        for name in bound:
            call.arguments.pop(name, None)
        return bound

    def _complete(self, arguments: dict[str, Any]) -> bool:
        """Fills in the defaults, and says whether the arguments are then valid."""
        for name, default in self._defaults.items():
            if name not in arguments:
                arguments[name] = deepcopy(default) if type(default) in (list, dict) else default
        for name in self._integers:
            # JSON Schema counts 5.0 as an integer; a URL or `range()` does not.
            if type(value := arguments.get(name)) is float and value.is_integer() and abs(value) <= 2**53:
                arguments[name] = int(value)
        return (self._known is None or self._known.issuperset(arguments)) and self._validator.is_valid(
            arguments
        )

    def _coerce(self, call: Call) -> None:
        # JSON sent as text may turn out too deep once parsed. The audit then gets no arguments.
        given, call.arguments = call.arguments, None
        known = {name: value for name, value in given.items() if self._known is None or name in self._known}
        unknown = [name for name in given if name not in known]
        try:
            coerced, problems = Coercer(drop_nulls=self._drop_nulls).coerce(self._root, known)
        except RecursionError:
            raise too_deep() from None
        except ValueError:  # a part of the schema that does not compile away from the rest
            coerced, problems = known, []
        call.arguments = plain_arguments(coerced | {name: given[name] for name in unknown})
        if not self._complete(call.arguments):
            raise invalid_arguments(
                self._tool, unknown, problems or ([] if unknown else [unexplained(self._root)])
            )


def _refuse_placeholders(arguments: dict[str, Any]) -> None:
    """A caller that reads, edits and writes back would replace the real value with our placeholder."""
    if not _find_placeholders(msgspec.json.encode(arguments)):
        return
    for name, value in arguments.items():
        if found := _find_placeholders(text := msgspec.json.encode(value)):
            if text.startswith("…".encode(), found[0][0]):
                what, advice = "a gap from a shortened result", "Read all of it with reach.read_result first."
            else:
                what, advice = "[masked]", "Use a tool that changes only the other parts, or ask a person."
            message = (
                f"{quoted(name)} holds {what}, which stands for data that you were not shown. "
                f"Writing it would overwrite the real data, so nothing was run. {advice}"
            )
            raise Refusal("ValidationError", "a write holds a mask", message)


def _is_integer(schema: dict[str, Any]) -> bool:
    types = [each.get("type") for each in schema.get("anyOf", [schema]) if type(each) is dict]
    return types in (["integer"], ["integer", "null"], [["integer", "null"]])
