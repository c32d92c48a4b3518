"""Reading a server's list of tools."""

from typing import Any

import mcp_types as types
from mcp.client import Client
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from reach_workers.catalog.definitions import MAX_TOOLS
from reach_workers.errors import ConfigError

_MAX_PAGES = 1000
_OPENING = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")


class Listing:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._tools: list[dict[str, Any]] = []

    async def read(self) -> list[dict[str, Any]]:
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            self._tools += map(_listed, page.tools)
            if len(self._tools) > MAX_TOOLS:
                raise ConfigError(f"It lists over {MAX_TOOLS:,} tools.")
            if not (cursor := page.next_cursor):
                return self._tools
        raise ConfigError(f"Its list of tools has not ended after {_MAX_PAGES:,} pages.")

    def sift(self, incoming: Any) -> None:
        """Takes faulty entries out of a page on its way to the SDK, which would refuse the whole page."""
        page = getattr(getattr(incoming, "message", None), "result", None)
        if isinstance(page, dict) and isinstance(page.get("tools"), list):
            page["tools"] = [entry for entry in map(_essentials, page["tools"]) if self._admit(entry, page)]

    def _admit(self, entry: Any, page: dict[str, Any]) -> bool:
        alone = page | {"tools": [entry]}
        try:
            validate_server_result("tools/list", self._client.protocol_version, alone)
        except ValidationError as error:
            if error.errors()[0]["loc"][:1] == ("tools",):
                name = entry.get("name") if isinstance(entry, dict) else None
                fault = f"its entry is not valid MCP. {first_problem(error, skip=2)}"
                self._tools.append({"name": name if isinstance(name, str) else "unnamed", "fault": fault})
                return False
        return True


def _essentials(entry: Any) -> Any:
    """The parts of an entry that we use, so that a fault in another part does not cost the tool."""
    if not isinstance(entry, dict):
        return entry
    kept = {key: entry[key] for key in ("name", "title", "description", "execution") if entry.get(key)}
    schema = entry.get("inputSchema") or {}
    if isinstance(schema, dict):
        # Servers in Go and PHP write an empty `properties` or `required` as null, or as the wrong container.
        for key, kind in (("properties", dict), ("required", list)):
            if not isinstance(schema.get(key, kind()), kind):
                del schema[key]
        if schema.get("type") is None or (isinstance(schema["type"], list) and "object" in schema["type"]):
            schema["type"] = "object"
    return kept | {"inputSchema": schema}


def undeclared(arguments: dict[str, Any], schema: dict[str, Any]) -> list[str]:
    """The arguments that a tool with this schema does not know. Most servers drop those without a word."""
    known = schema.get("properties")
    is_open = any(schema.get(keyword, False) is not False for keyword in _OPENING)
    return [name for name in arguments if name not in known] if known and not is_open else []


def first_problem(error: ValidationError, skip: int = 0) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'][skip:]))}: {first['msg']}".removeprefix(": ")


def _listed(tool: types.Tool) -> dict[str, Any]:
    """Without the server's hints, such as `readOnlyHint`: only the registry sets a level."""
    needs_tasks = tool.execution and tool.execution.task_support == "required"
    return {
        "name": tool.name,
        "description": tool.description or tool.title or "",
        "input_schema": tool.input_schema,
        "fault": "it runs only as an MCP task, which Reach does not start" if needs_tasks else None,
    }
