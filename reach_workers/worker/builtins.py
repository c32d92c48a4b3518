"""The trusted tools that a worker runs itself: finding tools, reading and awaiting own calls, memory."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from reach_workers.calls import Call, Outcome, Result, failure
from reach_workers.catalog.definitions import BUILT_IN_DIGEST, Breaker, Limits, Tool
from reach_workers.client.session import LedgerClient
from reach_workers.errors import ToolError, Unavailable
from reach_workers.ledger.encoding import Owner
from reach_workers.logs import log_bug
from reach_workers.results.pages import read_page
from reach_workers.worker.attempts import Attempt, Listener
from reach_workers.worker.memory import MemoryTools
from reach_workers.worker.search import search

# Under the 25 s for which the gateway holds a request.
_WAIT_SECONDS = 20
_PAGE_CHARS = 4000
_CALL_ID = {"type": "string", "maxLength": 64, "description": "The call_id of one of your own calls."}


def _builtin(name: str, description: str, properties: dict[str, Any], required: list[str]) -> Tool:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return Tool(
        name=name,
        description=description,
        input_schema=schema,
        group="reach",
        level="L1",
        scope=name,
        idempotent=True,
        timeout_seconds=_WAIT_SECONDS + 10,
        limits=Limits(concurrency=1000),
        circuit_breaker=Breaker(failures=0),
        digest=BUILT_IN_DIGEST,
    )


BUILTINS = (
    _builtin(
        "reach.read_result",
        "Read more of a result that was shown to you as a summary, a page at a time.",
        {
            "call_id": _CALL_ID,
            "path": {"type": "string", "description": "A JMESPath expression, such as items[10:20].name."},
            "page": {"type": "integer", "minimum": 1, "default": 1},
        },
        ["call_id"],
    ),
    _builtin(
        "reach.wait_result",
        f"Wait up to {_WAIT_SECONDS} seconds for the result of a call that is pending or awaits approval.",
        {"call_id": _CALL_ID},
        ["call_id"],
    ),
    _builtin(
        "reach.search_tools",
        "Find more tools that you may use. Returns the best few, with their arguments.",
        {"query": {"type": "string", "pattern": r"\S", "description": "What you want done, in plain words."}},
        ["query"],
    ),
)


class Builtins:
    def __init__(self, client: LedgerClient, listener: Listener, memory: MemoryTools) -> None:
        self._client = client
        self._listener = listener
        self._tasks: set[asyncio.Task[Outcome]] = set()
        self._tools: dict[str, Callable[[Call], Awaitable[Outcome]]] = {
            "reach.read_result": self._read_result,
            "reach.wait_result": self._wait_result,
            "reach.search_tools": self._search_tools,
            **memory.handlers,
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    def run(self, attempt: Attempt) -> None:
        def report(task: asyncio.Task[Outcome]) -> None:
            self._tasks.discard(task)
            outcome = attempt.interruption if task.cancelled() else task.result()
            self._listener.finished(attempt, outcome or failure("WorkerLost", "The worker stopped.", "no"))

        def stop(_: Attempt) -> None:
            task.cancel()

        task = asyncio.create_task(self._outcome(attempt.call))
        self._tasks.add(task)
        task.add_done_callback(report)
        attempt.stop = stop

    async def _outcome(self, call: Call) -> Outcome:
        try:
            return await self._tools[call.tool_name](call)
        except ToolError as error:
            return failure("ToolError", str(error), "yes")
        except Unavailable as error:
            return failure("Unavailable", str(error), "no", transient=True)
        except Exception as error:  # noqa: BLE001 - the attempt must still be reported
            log_bug(f"{call.tool_name} failed", call_id=call.call_id)
            return failure("InternalError", f"{type(error).__name__}: {error}"[:500], "unknown")

    async def _search_tools(self, call: Call) -> Outcome:
        return await search(await self._client.admission(), call)

    async def _own(self, call: Call, timeout: float) -> Result:
        """A model that serves one user must not read what its agent did for another."""
        owner = Owner(call.agent_id, call.user_id or "")
        return await self._client.wait(call.arguments["call_id"], owner, timeout, full=False)

    async def _wait_result(self, call: Call) -> Outcome:
        result = await self._own(call, _WAIT_SECONDS)
        if result.error:
            return Outcome(error=result.error, executed=result.executed)
        if result.done and not result.truncated:
            return Outcome(msgspec.json.encode(result.data), result.summary)
        return Outcome(msgspec.json.encode(result.to_dict()), result.for_model())

    async def _read_result(self, call: Call) -> Outcome:
        result = await self._own(call, 0)
        if result.error:
            return Outcome(error=result.error, executed=result.executed)
        if not result.done:
            raise ToolError("That call has not finished. Use reach.wait_result first.")
        data = (
            await self._client.data(result.call_id) if result.truncated else msgspec.json.encode(result.data)
        )
        if data is None:
            return Outcome(error=result.without_its_data().error)
        tool = (await self._client.admission()).find(result.tool_name)
        path, page = call.arguments.get("path"), int(call.arguments["page"])
        value = await asyncio.to_thread(read_page, data, path, page, tool.max_chars if tool else _PAGE_CHARS)
        return Outcome(msgspec.json.encode(value))
