"""Refusals, and the messages for arguments that do not fit their schema.

A message never repeats a value, since any value may be a secret.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec

from reach_workers.calls import CallError, ErrorType
from reach_workers.catalog.definitions import Tool
from reach_workers.catalog.schemas import first_step, properties, required

MAX_MESSAGE_CHARS = 1500


class Refusal(Exception):
    """Ends admission. `rule` is for the audit, the message for the model."""

    def __init__(
        self,
        kind: ErrorType,
        rule: str,
        message: str,
        *,
        suggestions: list[str] | None = None,
        support_fields: list[str] | None = None,
    ) -> None:
        self.rule = rule
        self.error = CallError(
            kind,
            clip(message, MAX_MESSAGE_CHARS),
            False,
            suggestions=suggestions,
            support_fields=support_fields,
        )


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def quoted(name: str) -> str:
    """A caller's text, made short and printable."""
    return repr(clip(name, 80))


MOST_PROBLEMS = 5
_MOST_FIELDS = 200


class ArgumentProblem(NamedTuple):
    """One way in which the value at `path` breaks the schema."""

    keyword: str  # the JSON Schema keyword that failed
    demand: str = ""  # such as "must be of type integer"
    path: tuple[str | int, ...] = ()
    options: "tuple[ArgumentProblem, ...]" = ()  # fixing any one of these would do
    quote: tuple[Any, ...] = ()  # a piece of the schema, to follow the demand

    def under(self, key: str | int) -> "ArgumentProblem":
        return self._replace(path=(key, *self.path))


def invalid_arguments(tool: Tool, unknown: Sequence[str], problems: Sequence[ArgumentProblem]) -> Refusal:
    fields = properties(tool.input_schema)
    secrets = {*tool.sensitive, *map(first_step, tool.sensitive)}
    lines = [_unknown_argument(name, fields) for name in unknown[: MOST_PROBLEMS + 1]]
    lines += [_describe(problem, secrets) for problem in problems]
    listed = "; ".join(clip(line, 220) for line in dict.fromkeys(lines[:MOST_PROBLEMS]))
    more = "; and more" if len(lines) > MOST_PROBLEMS else ""
    example = _example(tool, fields, {problem.path[0] for problem in problems if problem.path})
    message = f"Invalid arguments for {tool.name}: {listed}{more}.{example}"
    return Refusal("ValidationError", "input_schema", message, support_fields=list(fields)[:_MOST_FIELDS])


def _unknown_argument(name: str, fields: dict[str, Any]) -> str:
    near = get_close_matches(name[:80].lower(), list(fields)[:_MOST_FIELDS], n=1)
    return f"there is no argument {quoted(name)}" + (f" (did you mean {near[0]!r}?)" if near else "")


def _describe(
    problem: ArgumentProblem, secrets: set[str], *, within_secret: bool = False, levels: int = 3
) -> str:
    steps = []
    for step in problem.path:
        # The keys inside a sensitive argument are part of its value.
        steps.append("*" if within_secret else clip(str(step), 40))
        within_secret |= step in secrets
    if problem.options:
        shown = problem.options if levels > 0 else problem.options[:1]
        words = (_describe(each, secrets, within_secret=within_secret, levels=levels - 1) for each in shown)
        demand = ", or ".join(dict.fromkeys(words))
    else:
        demand = " ".join([problem.demand, *map(_json, problem.quote)])
    return f"{'.'.join(steps)}: {demand}" if steps else demand


def _example(tool: Tool, fields: dict[str, Any], wrong: set[str | int]) -> str:
    """The schema's example of a whole call, or else its examples of the arguments that matter here."""
    whole = _examples(tool.input_schema)
    parts = {name: each[0] for name, schema in fields.items() if (each := _examples(schema))}
    needed = wrong.union(required(tool.input_schema))
    example = whole[0] if whole else {name: parts[name] for name in parts if name in needed} or parts
    return f" Example: {clip(_json(example), 300)}" if example else ""


def _examples(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    examples = [schema["example"]] if "example" in schema else schema.get("examples")
    return examples if isinstance(examples, list) else []


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
