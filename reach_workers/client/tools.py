"""The tools that a caller may use: listing and searching them, and their form for a model provider."""

import asyncio
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, proxy

from reach_workers.admission import Admission
from reach_workers.calls import Result
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Tool
from reach_workers.client.formats import export
from reach_workers.client.transport import ToolInfo
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.search.ranker import Match, ToolRanker

DEFAULT_K = 5

_Caller = tuple[str | None, str | None, tuple[str, ...], tuple[str, ...]]  # as for `Admission.visible`


async def search_tools(
    admission: Admission,
    agent: str | None,
    user: str | None = None,
    token_roles: tuple[str, ...] = (),
    *,
    chain: tuple[str, ...] = (),
    query: str | None = None,
    k: int | None = None,
    group: str | None = None,
    settings: Settings | None = None,
) -> list[ToolInfo]:
    """With a `query`, the best `k` for it, best first. Without one, the first `k`, or all.

    `settings` choose the embeddings at a catalog's first search; by default they are this folder's.
    """
    if k is not None and k < 0:
        raise ValueError(f"k is how many tools to return, so it cannot be {k}.")
    caller = (agent, user, token_roles, chain)
    if not query or query.isspace():
        tools = [tool for tool in admission.visible(*caller) if group in (None, tool.group)]
        return [_info(admission, tool) for tool in tools[:k]]
    search = _searches.get(admission) or _searches.setdefault(admission, _SearchIndex(admission, settings))
    matches = await search.run(caller, query, DEFAULT_K if k is None else k, group)
    return [_info(admission, *match) for match in matches]


class _SearchIndex:
    """The index of one catalog version, and which part of it each recent caller may see."""

    def __init__(self, admission: Admission, settings: Settings | None) -> None:
        from reach_workers.search.ranker import BackgroundIndexer

        self._admission: Admission = proxy(admission)  # a strong reference would keep every version alive
        tools = [tool for tool in admission.catalog.tools.values() if not tool.hidden]
        self._built_in = [tool.name for tool in tools if tool.name.startswith(BUILT_IN_PREFIX)]
        self._indexing = BackgroundIndexer(tools, settings)
        self._allowed = lru_cache(256)(self._list_allowed)

    async def run(self, caller: _Caller, query: str, k: int, group: str | None) -> list["Match"]:
        router = await self._indexing.ranker()
        named = tuple(name for name in self._built_in if name.removeprefix(BUILT_IN_PREFIX) in query)
        return await asyncio.to_thread(
            lambda: router.search(query, k, self._allowed(router, caller, group, named))
        )

    def _list_allowed(
        self, router: "ToolRanker", caller: _Caller, group: str | None, named: tuple[str, ...]
    ) -> list[int]:
        unasked = set(self._built_in).difference(named)
        return [
            router.positions[tool.name]
            for tool in self._admission.visible(*caller)
            if group in (None, tool.group) and tool.name not in unasked
        ]


_searches: WeakKeyDictionary[Admission, _SearchIndex] = WeakKeyDictionary()


def _info(admission: Admission, tool: Tool, score: float | None = None, ambiguous: bool = False) -> ToolInfo:
    return ToolInfo(
        name=tool.name,
        alias=admission.alias(tool.name),
        description=tool.description,
        input_schema=tool.input_schema,
        level=tool.level,
        when_to_use=tool.when_to_use,
        group=tool.group,
        idempotent=tool.idempotent,
        sensitive=admission.sensitive(tool),
        score=score,
        ambiguous=ambiguous,
    )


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
