"""Between a model provider's messages and calls."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from reach_workers.calls import Result
from reach_workers.catalog.definitions import Tool
from reach_workers.client.formats import export
from reach_workers.client.transport import ToolInfo

OnApproval = Callable[[Result], Any]


def in_format(tools: list[ToolInfo], format: str) -> list[dict[str, Any]]:
    return export([(info.alias, _as_tool(info)) for info in tools], format)


def _as_tool(info: ToolInfo) -> Tool:
    return Tool(
        name=info.name,
        description=info.description,
        input_schema=info.input_schema,
        when_to_use=info.when_to_use,
        level=info.level,
        scope=info.name,
        idempotent=info.idempotent,
    )


async def wants_to_wait(on_approval: OnApproval, result: Result) -> bool:
    """A plain callback gets a thread: it may prompt a person, or use a blocking client."""
    if inspect.iscoroutinefunction(on_approval):
        return await on_approval(result) is not False
    answer = await asyncio.to_thread(on_approval, result)
    return (await answer if inspect.isawaitable(answer) else answer) is not False
