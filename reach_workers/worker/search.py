"""`reach.search_tools`: the best few tools for a request, in a size that suits a model."""

from typing import Any

import msgspec

from reach_workers.admission import Admission
from reach_workers.calls import Call, Outcome
from reach_workers.catalog.schemas import properties, required
from reach_workers.client.tools import search_tools
from reach_workers.client.transport import ToolInfo

MAX_CHARS = 4000
_DESCRIPTION_CHARS = 500
_ASK = "The tools marked ambiguous fit about equally. Unless the user has said which, ask one question."
_NONE = "No tool matches. Try other words for what you want done."


async def search(admission: Admission, call: Call) -> Outcome:
    query = call.arguments["query"]
    found = await search_tools(
        admission, call.agent_id, call.user_id, call.token_roles, chain=call.chain, query=query
    )
    ambiguous = any(tool.ambiguous for tool in found)
    answer: dict[str, Any] = {"tools": [], "ambiguous": ambiguous}
    if ambiguous or not found:
        answer["next"] = _ASK if found else _NONE
    for tool in found:
        room = MAX_CHARS - _chars(answer) - len(",")
        entry = next((each for each in _entries(tool) if _chars(each) <= room), None)
        if entry is None:
            break
        answer["tools"].append(entry)
    return Outcome(msgspec.json.encode(answer))


def _entries(tool: ToolInfo) -> list[dict[str, Any]]:
    """Ways to show the tool, fullest first. A schema is whole or absent, never a part of one."""
    description = f"{tool.description} {tool.when_to_use}".strip()
    if len(description) > _DESCRIPTION_CHARS:
        description = f"{description[:_DESCRIPTION_CHARS]}…"
    head = {"name": tool.name, "description": description} | ({"ambiguous": True} if tool.ambiguous else {})
    outline = {"arguments": list(properties(tool.input_schema)), "required": required(tool.input_schema)}
    return [head | {"input_schema": tool.input_schema}, head | outline, head]


def _chars(value: object) -> int:
    return len(msgspec.json.encode(value).decode())
