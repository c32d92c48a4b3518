"""Which tools a client is shown, and under which names."""

import asyncio
import time
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from reach_workers.admission import Admission
from reach_workers.catalog.names import alias
from reach_workers.catalog.schemas import may_mirror_headers
from reach_workers.client.tools import in_format
from reach_workers.client.transport import ToolInfo
from reach_workers.errors import Unavailable
from reach_workers.gateway.mcp.wire import CALL_TOOL, Json
from reach_workers.gateway.services import Services

_FRESH_SECONDS = 1

_CALL_TOOL = ToolInfo(
    name=CALL_TOOL,
    alias=alias(CALL_TOOL),
    description="Call a tool that the search tool found, or that a result told you to call.",
    input_schema={
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": "The tool's name."},
            "arguments": {"type": "object", "description": "The tool's arguments."},
        },
        "required": ["name"],
        "additionalProperties": False,
    },
    level="L3",  # it may stand for any tool, so a client must assume the worst
)


class View(Struct, frozen=True, forbid_unknown_fields=True):
    """The query string of the server's URL."""

    mode: Literal["all", "search"] = "all"
    names: Literal["dotted", "portable"] = "dotted"

    async def entries(self, tools: list[ToolInfo]) -> list[Json]:
        if self.mode == "search" and tools:
            tools = [*(tool for tool in tools if tool.name == "reach.search_tools"), _CALL_TOOL]
        if self.names == "portable":
            tools = [msgspec.structs.replace(tool, name=tool.alias) for tool in tools]
        return await asyncio.to_thread(in_format, tools, "mcp")


class MirroredArguments:
    """Finds the tools whose arguments a client must repeat in headers, which the SDK then compares."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._admission: Admission | None = None
        self._schemas: dict[str, Json | None] = {}
        self._due = 0.0

    def is_stale(self) -> bool:
        return time.monotonic() >= self._due

    async def refresh(self) -> None:
        with suppress(Unavailable):
            if self._admission:
                self._due = time.monotonic() + _FRESH_SECONDS
            admission = await self._services.session.admission()
            if admission is not self._admission:
                self._admission, self._schemas = admission, {}

    def schema(self, name: str) -> Json | None:
        """The tool's schema, if it is such a tool."""
        if name not in self._schemas:
            if not (tool := self._admission and self._admission.find(name)):
                return None
            mirrors = not tool.hidden and may_mirror_headers(tool.input_schema)
            self._schemas[name] = tool.input_schema if mirrors else None
        return self._schemas[name]
