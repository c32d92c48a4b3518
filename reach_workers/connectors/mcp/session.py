"""One connection to a server, from its handshake to its end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from time import monotonic
from typing import Any, Protocol

import anyio
import mcp_types as types
from mcp.client import Client
from mcp.shared.exceptions import MCPError

from reach_workers.calls import failure
from reach_workers.connectors.mcp.listing import Listing, undeclared
from reach_workers.connectors.mcp.troubles import HANDSHAKE_SECONDS, NotDelivered, general, outage, with_fate
from reach_workers.errors import ConfigError
from reach_workers.sandbox.blocked import causes
from reach_workers.sandbox.connector import Failed

Transport = AbstractAsyncContextManager[Any]
Report = Callable[[float, float | None, str | None], None]

_CLOSING_SECONDS = 0.8  # the worker kills a sandbox whose cancelled job lasts a second
_LIST_LASTS_SECONDS = 30
_LIST_CHANGED = "notifications/tools/list_changed"
_NEEDS_INPUT = "The tool stopped to ask for input, which Reach does not pass on."
_US = types.Implementation(name="reach-workers", version="1")

# Its records quote pieces of answers, with `mask` fields and halves of secrets. Failures reach the call.
for _name in ("mcp", "client"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Dialer(Protocol):
    is_local: bool  # the server is a process of this sandbox
    modes: tuple[str, ...]  # the SDK's ways to agree on a protocol revision, in the order to try them

    def transport(self) -> Transport: ...

    def explain(self, error: BaseException) -> Failed | None:
        """For an error of its own transport."""


class Session:
    """It lives in a task of its own, since the SDK's contexts must end in the task that entered them."""

    def __init__(self, dialer: Dialer) -> None:
        self.retired = False  # takes no new calls, and closes after its last one
        self._dialer = dialer
        self._calls = 0
        self._hung_up = False
        self._client: Client | None = None
        self._listing: Listing | None = None
        self._schemas: dict[str, Any] = {}
        self._listed_until = 0.0
        self._relisting = asyncio.Lock()
        self._failure: Failed | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def settled(self, seconds: float | None) -> None:
        """Waits until the handshake has succeeded or failed."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), seconds)

    def retire(self) -> None:
        self.retired = True
        if not self._calls:
            self._closing.set()

    async def close(self) -> None:
        self.retire()
        if self._closing.is_set():
            await asyncio.wait([self._life], timeout=_CLOSING_SECONDS)

    async def tools(self) -> list[dict[str, Any]]:
        client = await self._connected(None)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                return await self._read_list(client)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"Its tools cannot be listed. {self._explained(error)}") from None

    async def call(
        self, name: str, arguments: Any, report: Report, connect_seconds: float, traceparent: str | None
    ) -> dict[str, Any]:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            report(progress, total, message)

        give_up = monotonic() + connect_seconds
        client = await self._connected(connect_seconds)
        if arguments and not self.retired:
            await self._check_arguments(client, name, arguments, give_up - monotonic())
        if self.retired:
            raise NotDelivered("The connection to the MCP server ended.")
        meta = {"traceparent": traceparent} if traceparent else None
        try:
            result = await self._rounds(client, name, arguments, progress_callback=on_progress, meta=meta)
        except asyncio.CancelledError:
            # The SDK has told the server, but only the end of a process is sure to stop its work.
            if self._dialer.is_local:
                await self.close()
            raise
        blocks = [block.model_dump(by_alias=True, mode="json", exclude_none=True) for block in result.content]
        return {"content": blocks, "structuredContent": result.structured_content, "isError": result.is_error}

    async def _rounds(
        self, client: Client, name: str, arguments: Any, **options: Any
    ) -> types.CallToolResult:
        """A server may do a part of the work, and ask to be called again with its state."""
        begun = False
        self._calls += 1
        try:
            result = await client.session.call_tool(name, arguments, allow_input_required=True, **options)
            if isinstance(result, types.CallToolResult):
                return result
            begun = True
            if result.input_requests:
                raise Failed(failure("ToolError", _NEEDS_INPUT, "unknown"))
            return await client.call_tool(name, arguments, request_state=result.request_state, **options)
        except Exception as error:
            failed = self._call_failure(error)
            raise (with_fate(failed, "unknown") if begun else failed) from None
        finally:
            self._calls -= 1
            if self.retired:
                self.retire()

    async def _check_arguments(self, client: Client, name: str, arguments: Any, seconds: float) -> None:
        """The catalog may be minutes old, and a tool that has since lost its `dry_run` would run for real."""
        try:
            async with asyncio.timeout(seconds), self._relisting:
                if monotonic() >= self._listed_until:
                    await self._relist(client)
        except TimeoutError:
            raise outage("The MCP server has not listed its tools in time.", "no") from None
        except Exception as error:
            failed = self._call_failure(error)
            raise (NotDelivered(str(failed)) if self.retired else with_fate(failed, "no")) from None
        if lost := undeclared(arguments, self._schemas.get(name, {})):
            problem = f"The server's tool does not take {', '.join(lost)} any more, so it was not run."
            raise Failed(failure("UpstreamError", f"{problem} Its new definition will be served soon.", "no"))

    async def _relist(self, client: Client) -> None:
        self._listed_until = monotonic() + _LIST_LASTS_SECONDS  # first, so that word of a change undoes it
        try:
            self._schemas = {
                each["name"]: each.get("input_schema", {}) for each in await self._read_list(client)
            }
        except BaseException:
            self._listed_until = 0
            raise

    async def _read_list(self, client: Client) -> list[dict[str, Any]]:
        self._listing = Listing(client)
        try:
            return await self._listing.read()
        finally:
            self._listing = None

    async def _connected(self, seconds: float | None) -> Client:
        if not self._settled.is_set():
            await self.settled(seconds)
        if self._client is None:
            raise outage(str(self._failure or "The MCP server has not answered the handshake yet."), "no")
        return self._client

    async def _live(self) -> None:
        try:
            for mode in self._dialer.modes:
                try:
                    return await self._hold(mode)
                except Exception as error:
                    self._failure = self._explained(error)
                    if self._client or not any(type(each) is MCPError for each in causes(error)):
                        return None
        finally:
            self.retired = True
            self._settled.set()

    async def _hold(self, mode: str) -> None:
        # Results are masked and summarised on their way, so the server's output schemas are not passed on.
        client = Client(self._watched(), mode=mode, client_info=_US, cache=None, validate_tool_results=False)
        async with asyncio.timeout(HANDSHAKE_SECONDS) as handshake, client:
            handshake.reschedule(None)
            self._client = client
            if self._hung_up:
                self.retire()
            self._settled.set()
            await self._closing.wait()

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[Any]:
        """The SDK does not say when a connection ends. A write sent after that would have an unknown fate."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    if self._listing:
                        self._listing.sift(message)
                    if getattr(getattr(message, "message", None), "method", None) == _LIST_CHANGED:
                        self._listed_until = 0
                    await inlet.send(message)
                self._hung_up = True
                if self._client:
                    self.retire()

        async with self._dialer.transport() as (incoming, outgoing):
            relaying, self._hung_up = asyncio.create_task(relay(incoming)), False
            try:
                yield outlet, outgoing
            finally:
                relaying.cancel()

    def _call_failure(self, error: Exception) -> Failed:
        failed = self._explained(error)
        if isinstance(error, MCPError) and error.code == types.HEADER_MISMATCH:
            failed = NotDelivered(str(failed))  # the next session lists the tool, and learns its headers
        # After a restart, the server may speak another revision than the one that was agreed.
        confused = isinstance(error, MCPError) and error.code in (
            types.INVALID_REQUEST,
            types.UNSUPPORTED_PROTOCOL_VERSION,
        )
        if isinstance(failed, NotDelivered) or (confused and not self._dialer.is_local):
            self.retire()
        return failed

    def _explained(self, error: BaseException) -> Failed:
        chain = [each for each in causes(error, explicit=True) if not isinstance(each, BaseExceptionGroup)]
        for each in chain:
            if failed := each if isinstance(each, Failed) else self._dialer.explain(each):
                return failed
        return general(chain[0])
