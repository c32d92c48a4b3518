"""What the framework adapters share: which tools an agent gets, and how one is called.

Each adapter is a module beside this one, and imports only its own framework.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from reach_workers.calls import DEFAULT_MAX_WAIT, Result
from reach_workers.client import AsyncReach, Reach
from reach_workers.client.formats.provider_schemas import with_real_names
from reach_workers.client.requests import new_call_id
from reach_workers.client.tools import OnApproval, in_format, wants_to_wait
from reach_workers.traces import trace_id_in, unnamed_trace

T = TypeVar("T")
Function = dict[str, Any]  # name, description and input_schema, in the form that every provider accepts

# Results tell a model to use these, so it has them whatever the query found.
_ALWAYS = ("reach.read_result", "reach.wait_result")


class ToolkitOptions(TypedDict, total=False):
    request: str | None
    untrusted: bool
    user: str | None
    query: str | None
    k: int | None
    group: str | None
    trace_id: str | None
    traceparent: str | None
    max_wait: float
    on_approval: OnApproval | None
    approval_wait: float


@dataclass(frozen=True)
class Toolkit:
    """One caller's tools. The options are those of `Reach.begin`, `tools` and `run_tool_calls`."""

    reach: Reach | AsyncReach
    user: str | None = None
    query: str | None = None
    k: int | None = None
    group: str | None = None
    trace_id: str | None = None
    traceparent: str | None = None
    max_wait: float = DEFAULT_MAX_WAIT
    on_approval: OnApproval | None = None
    approval_wait: float = 300
    request: str | None = None
    untrusted: bool = False

    async def begun(self) -> "Toolkit":
        """With a `request`, the same tools in a trace that is begun for it."""
        if self.request is None:
            return self
        options = {"untrusted": self.untrusted, "trace_id": self.trace_id or trace_id_in(self.traceparent)}
        trace_id = await self._request(self.reach.begin, self.request, user=self.user, **options)
        return replace(self, trace_id=trace_id)

    async def functions(self) -> list[Function]:
        found = await self._request(self.reach.tools, self.query, k=self.k, user=self.user, group=self.group)
        built_in = await self._request(self.reach.tools, user=self.user, group="reach")
        tools = {tool.name: tool for tool in (*found, *(each for each in built_in if each.name in _ALWAYS))}
        # The framework may pass them to any provider, and Anthropic is the strictest about names.
        return in_format(list(tools.values()), "anthropic")

    async def call(self, name: str, arguments: Any) -> Result:
        arguments = with_real_names(arguments)
        trace_id = self.trace_id or trace_id_in(self.traceparent) or unnamed_trace(new_call_id())
        trace = {"trace_id": trace_id, "traceparent": self.traceparent}
        result: Result = await self._request(
            self.reach.call, name, arguments, user=self.user, max_wait=self.max_wait, **trace
        )
        asks = self.on_approval if result.status == "need_approval" else None
        if asks and await wants_to_wait(asks, result):
            result = await self._request(self.reach.wait, result.call_id, self.approval_wait)
        return result

    def call_blocking(self, name: str, arguments: Any) -> Result:
        if isinstance(self.reach, AsyncReach):
            raise TypeError("These tools come from an AsyncReach. Invoke them asynchronously, or use Reach.")
        return _run_blocking(self.call(name, arguments))

    async def _request(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if isinstance(self.reach, AsyncReach):
            return await method(*arguments, **options)
        # A thread of its own: a few calls that await approval would fill the loop's shared pool.
        thread = ThreadPoolExecutor(1)
        answer = thread.submit(method, *arguments, **options)
        thread.shutdown(wait=False)
        return await asyncio.wrap_future(answer)


class Adapter(Generic[T]):
    """Gives a framework's tools: at once for a `Reach`, and to await for an `AsyncReach`."""

    def __init__(self, wrap: Callable[[Toolkit, Function], T]) -> None:
        self._wrap = wrap

    @overload
    def __call__(self, reach: Reach, **options: Unpack[ToolkitOptions]) -> list[T]: ...

    @overload
    def __call__(self, reach: AsyncReach, **options: Unpack[ToolkitOptions]) -> Awaitable[list[T]]: ...

    def __call__(
        self, reach: Reach | AsyncReach, **options: Unpack[ToolkitOptions]
    ) -> list[T] | Awaitable[list[T]]:
        tools = self._tools(Toolkit(reach, **options))
        return tools if isinstance(reach, AsyncReach) else _run_blocking(tools)

    async def _tools(self, toolkit: Toolkit) -> list[T]:
        toolkit = await toolkit.begun()
        return [self._wrap(toolkit, function) for function in await toolkit.functions()]


def _run_blocking(work: Coroutine[Any, Any, T]) -> T:
    with ThreadPoolExecutor(1) as thread:  # in a notebook, the caller's thread is running an event loop
        return thread.submit(asyncio.run, work).result()
