"""What a tool says about itself, as text to search."""

from collections.abc import Iterator
from typing import Any

from reach_workers.catalog.definitions import Tool
from reach_workers.search.bm25 import Field
from reach_workers.search.words import spaced, terms

MAX_FIELD_CHARS = 4000
MAX_EXAMPLES = 50

_NAME_WEIGHT = 2.0
_KEYWORD_WEIGHT = 2.0
_PARAMETER_WEIGHT = 0.5
_EXAMPLE_WEIGHT = 0.3  # any more, and tools with examples take requests from tools without


def fields(tool: Tool) -> list[Field]:
    weighted = [
        (tool.name, _NAME_WEIGHT),
        (" ".join(tool.keywords), _KEYWORD_WEIGHT),
        (tool.description, 1.0),
        (tool.when_to_use, 1.0),
        (tool.group or "", 1.0),
        (parameters(tool), _PARAMETER_WEIGHT),
        ("\n".join(examples(tool)), _EXAMPLE_WEIGHT),
    ]
    return [(terms(text[:MAX_FIELD_CHARS]), weight) for text, weight in weighted]


def purpose(tool: Tool) -> str:
    parts = (tool.description, tool.when_to_use, ", ".join(tool.keywords))
    return " ".join(filter(None, parts))[:MAX_FIELD_CHARS]


def examples(tool: Tool) -> list[str]:
    return [example[:MAX_FIELD_CHARS] for example in tool.examples[:MAX_EXAMPLES]]


def parameters(tool: Tool) -> str:
    """The names, descriptions and choices of the arguments, outermost first."""
    return " ".join(_phrases(tool.input_schema))[:MAX_FIELD_CHARS]


def _phrases(schema: dict[str, Any]) -> Iterator[str]:
    pending: list[Any] = [schema]
    for part in pending:
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            for keyword, value in part.items():
                if keyword == "description" and isinstance(value, str):
                    yield value
                elif keyword == "enum" and isinstance(value, list):
                    yield from (choice for choice in value if isinstance(choice, str))
                elif keyword == "properties" and isinstance(value, dict):
                    yield from map(spaced, value)
                    pending += value.values()
                else:
                    pending.append(value)
