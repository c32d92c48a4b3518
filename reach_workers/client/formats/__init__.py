"""Tools in the formats of the model providers' SDKs: the value of each one's `tools=` parameter."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from reach_workers.catalog.definitions import AGENT_PREFIX, Tool
from reach_workers.client.formats.messages import ToolCall, ToolCalls, read_tool_calls
from reach_workers.client.formats.provider_schemas import for_anthropic, for_gemini, portable

__all__ = ["FORMATS", "ToolCall", "ToolCalls", "export", "read_tool_calls"]

Entry = dict[str, Any]


def export(tools: Sequence[tuple[str, Tool]], format: str) -> list[Entry]:
    """Takes (alias, tool) pairs. Only "mcp" uses the tools' real names."""
    if format not in _ENTRIES:
        raise ValueError(f"Unknown format {format!r}. Use one of: {', '.join(FORMATS)}.")
    entries = [_ENTRIES[format](alias, tool) for alias, tool in tools]
    return [{"function_declarations": entries}] if format == "gemini" and entries else entries


def _named(name: str, tool: Tool) -> Entry:
    when = tool.when_to_use and f"When to use: {tool.when_to_use}"
    return {"name": name, "description": "\n\n".join(filter(None, (tool.description, when))) or tool.name}


def _openai(alias: str, tool: Tool) -> Entry:
    return {"type": "function", "function": _named(alias, tool) | {"parameters": portable(tool.input_schema)}}


def _openai_responses(alias: str, tool: Tool) -> Entry:
    # `strict` is on by default in this API, and the model then fills every optional argument with something.
    return {"type": "function", **_openai(alias, tool)["function"], "strict": False}


def _anthropic(alias: str, tool: Tool) -> Entry:
    return _named(alias, tool) | {"input_schema": for_anthropic(portable(tool.input_schema))}


def _gemini(alias: str, tool: Tool) -> Entry:
    return _named(alias, tool) | {"parameters_json_schema": for_gemini(portable(tool.input_schema))}


def _mcp(alias: str, tool: Tool) -> Entry:
    return _named(tool.name, tool) | {
        "inputSchema": deepcopy(tool.input_schema) | {"type": "object"},
        "annotations": {
            "readOnlyHint": tool.level == "L1" and not tool.name.startswith(AGENT_PREFIX),
            "destructiveHint": tool.level == "L3",
            "idempotentHint": tool.idempotent,
        },
    }


_ENTRIES: dict[str, Callable[[str, Tool], Entry]] = {
    "openai": _openai,
    "openai-responses": _openai_responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
    "mcp": _mcp,
}
FORMATS: tuple[str, ...] = tuple(_ENTRIES)
