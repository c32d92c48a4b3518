"""What the demo's steps act on, and how they tell what happens."""

import asyncio
import shutil
import textwrap
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from reach_workers.calls import Result
from reach_workers.cli.demo.shop_api import ShopApi
from reach_workers.cli.output import Styled, json_text, say
from reach_workers.client import AsyncReach
from reach_workers.devstack.local_stack import LocalStack
from reach_workers.errors import ReachError
from reach_workers.store import AuditStore
from reach_workers.store.keys import Kind

T = TypeVar("T")

INDENT = 3
PATIENCE = 60


class StepFailed(ReachError):
    """The demo saw something other than what it was about to claim."""


@dataclass
class Scene:
    stack: LocalStack
    api: ShopApi
    agents: dict[str, AsyncReach]
    results: list[Result] = field(default_factory=list)

    async def call(self, agent: str, tool: str, arguments: dict[str, Any], **options: Any) -> Result:
        """Make a call, and show it and its result."""
        tell("→", "cyan", f"{agent}: {tool} {json_text(arguments)}")
        return show_result(await self.call_quietly(agent, tool, arguments, **options))

    async def call_quietly(self, agent: str, tool: str, arguments: dict[str, Any], **options: Any) -> Result:
        result = await self.agents[agent].call(tool, arguments, **options)
        self.results.append(result)
        return result

    def through_gateway(self, kind: Kind, name: str) -> AsyncReach:
        """A client with a new key of its own."""
        with AuditStore.open(self.stack.settings) as store:
            return AsyncReach(self.stack.gateway_url, key=store.keys.create(kind, name, actor="demo"))


def show_result(result: Result) -> Result:
    if result.error:
        tell("←", "yellow", f"{result.error.type}: {result.error.message}")
    else:
        tell("←", "cyan", json_text(result.data) if result.done else result.status)
    return result


def confirm(holds: object, claim: str) -> None:
    if not holds:
        raise StepFailed(f"The demo expected this, and it is not so: {claim}")
    tell("✓", "green", claim, "green")


def tell(mark: str, mark_style: str, text: str, style: str = "") -> None:
    width = min(shutil.get_terminal_size((110, 24)).columns, 110) - INDENT - 2
    lines = textwrap.wrap(text, max(width, 20), break_on_hyphens=False)
    say(" " * INDENT, Styled(f"{mark} ", mark_style), Styled(f"\n{' ' * INDENT}  ".join(lines), style))


async def eventually(look: Callable[[], Awaitable[T | None]], what: str) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (found := await look()):
        if time.monotonic() > deadline:
            raise StepFailed(f"The demo waited {PATIENCE} s for {what}.")
        await asyncio.sleep(0.05)
    return found
