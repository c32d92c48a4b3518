"""One connection to an MCP server: the handshake, the tool list, calls, and what the SDK's errors mean."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from time import monotonic
from typing import Any, Protocol

import anyio
import mcp_types as types
from mcp.client import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.methods import validate_server_result
from msgspec.structs import replace
from pydantic import ValidationError

from reach_workers.calls import MAX_RESULT_BYTES, ErrorType, Executed, failure
from reach_workers.catalog.definitions import MAX_TOOLS
from reach_workers.errors import ConfigError
from reach_workers.sandbox.failures import causes
from reach_workers.sandbox.output import current_job
from reach_workers.sandbox.runtime import Failed

ReportProgress = Callable[[float, float | None, str | None], None]

HANDSHAKE_SECONDS = 30
# A result may come twice over: as text and as structured content.
LARGEST_MESSAGE = 3 * MAX_RESULT_BYTES
UNREADABLE = "Failed to parse"  # how the SDK begins its message for an answer that it cannot read

_MAX_PAGES = 1000
_OPENING = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")
_CLOSING_SECONDS = 0.8  # the worker kills a sandbox whose cancelled job lasts a second
_LIST_LASTS_SECONDS = 30
_LIST_CHANGED = "notifications/tools/list_changed"
_NEEDS_INPUT = "The tool stopped to ask for input, which Reach does not pass on."
_CLIENT_INFO = types.Implementation(name="reach-workers", version="1")

# The SDK's log quotes pieces of answers, with `mask` fields and halves of secrets. A failure reaches its call
# without the log.
for _name in ("mcp", "client"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class McpTransport(Protocol):
    """A way to reach a server. `transports` has the two."""

    is_local: bool  # the server is a process of this sandbox
    modes: tuple[str, ...]  # the SDK's ways to agree on a protocol revision, in the order to try them

    def use_token(self, token: str) -> bool:
        """Takes its user's present token. False if only a new session would send it."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        """Connects, and gives the SDK its pair of message streams."""

    def explain(self, error: BaseException) -> Failed | None:
        """What the error means for the call, or None if it is not an error of this transport."""


class McpSession:
    """It lives in a task of its own, since the SDK's contexts must end in the task that entered them."""

    def __init__(self, transport: McpTransport) -> None:
        self.retired = False  # takes no new calls, and closes after its last one
        self._transport = transport
        self._calls = 0
        self._hung_up = False
        self._client: Client | None = None
        self._listing: _ToolList | None = None
        self._schemas: dict[str, Any] = {}
        self._listed_until = 0.0
        self._relisting = asyncio.Lock()
        self._failure: Failed | None = None
        self._handshake_over, self._closing = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def wait_for_handshake(self, seconds: float | None) -> None:
        """Waits until the handshake has succeeded or failed."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._handshake_over.wait(), seconds)

    def retire(self) -> None:
        self.retired = True
        if not self._calls:
            self._closing.set()

    async def close(self) -> None:
        self.retire()
        if self._closing.is_set():
            await asyncio.wait([self._task], timeout=_CLOSING_SECONDS)

    async def tools(self) -> list[dict[str, Any]]:
        client = await self._connected(None)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                return await self._read_list(client)
        except ConfigError:
            raise
        except Exception as error:  # noqa: BLE001 - the MCP SDK's errors share no base class
            raise ConfigError(f"Its tools cannot be listed. {self._explained(error)}") from None

    async def call(
        self,
        name: str,
        arguments: Any,
        report: ReportProgress,
        connect_seconds: float,
        traceparent: str | None,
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
            result = await self._call_in_rounds(
                client, name, arguments, progress_callback=on_progress, meta=meta
            )
        except asyncio.CancelledError:
            # The SDK has told the server, but only the end of a process is sure to stop its work.
            if self._transport.is_local:
                await self.close()
            raise
        blocks = [block.model_dump(by_alias=True, mode="json", exclude_none=True) for block in result.content]
        return {"content": blocks, "structuredContent": result.structured_content, "isError": result.is_error}

    async def _call_in_rounds(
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
        except Exception as error:  # noqa: BLE001 - the MCP SDK's errors share no base class
            failed = self._call_failure(error)
            raise (with_executed(failed, "unknown") if begun else failed) from None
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
        except Exception as error:  # noqa: BLE001 - the MCP SDK's errors share no base class
            failed = self._call_failure(error)
            raise (NotDelivered(str(failed)) if self.retired else with_executed(failed, "no")) from None
        if lost := _undeclared(arguments, self._schemas.get(name, {})):
            problem = f"The server's tool does not take {', '.join(lost)} any more, so it was not run."
            raise Failed(failure("UpstreamError", f"{problem} Its new definition will be served soon.", "no"))

    async def _relist(self, client: Client) -> None:
        self._listed_until = monotonic() + _LIST_LASTS_SECONDS  # first, so that a change meanwhile resets it
        try:
            self._schemas = {
                each["name"]: each.get("input_schema", {}) for each in await self._read_list(client)
            }
        except BaseException:
            self._listed_until = 0
            raise

    async def _read_list(self, client: Client) -> list[dict[str, Any]]:
        self._listing = _ToolList(client)
        try:
            return await self._listing.read()
        finally:
            self._listing = None

    async def _connected(self, seconds: float | None) -> Client:
        if not self._handshake_over.is_set():
            await self.wait_for_handshake(seconds)
        if self._client is None:
            # A credential that is refused, or over its quota, says nothing of the server's health.
            if (
                self._failure
                and (error := self._failure.outcome.error)
                and error.upstream_status in (401, 403, 429)
            ):
                raise with_executed(self._failure, "no")
            raise outage(str(self._failure or "The MCP server has not answered the handshake yet."), "no")
        return self._client

    async def _run(self) -> None:
        """Tries the next way to agree on a revision only if the server refused this one."""
        current_job.set(None)  # the session, and its server's output, outlast the call that opened it
        try:
            for mode in self._transport.modes:
                try:
                    return await self._connect_and_serve(mode)
                except Exception as error:  # noqa: BLE001 - the MCP SDK's errors share no base class
                    self._failure = self._explained(error)
                    if self._client or not any(type(each) is MCPError for each in causes(error)):
                        return None
        finally:
            self.retired = True
            self._handshake_over.set()

    async def _connect_and_serve(self, mode: str) -> None:
        # Results are masked and summarised on their way, so the server's output schemas are not passed on.
        client = Client(
            self._watched_streams(),
            mode=mode,
            client_info=_CLIENT_INFO,
            cache=None,
            validate_tool_results=False,
        )
        async with asyncio.timeout(HANDSHAKE_SECONDS) as handshake, client:
            handshake.reschedule(None)
            self._client = client
            if self._hung_up:
                self.retire()
            self._handshake_over.set()
            await self._closing.wait()

    @asynccontextmanager
    async def _watched_streams(self) -> AsyncIterator[Any]:
        """The SDK does not say when a connection ends. A write sent after that would have an unknown fate."""
        inlet, outlet = anyio.create_memory_object_stream[Any]()

        async def relay(incoming: Any) -> None:
            with inlet, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in incoming:
                    if self._listing:
                        self._listing.remove_invalid(message)
                    if getattr(getattr(message, "message", None), "method", None) == _LIST_CHANGED:
                        self._listed_until = 0
                    await inlet.send(message)
                self._hung_up = True
                if self._client:
                    self.retire()

        async with self._transport.open() as (incoming, outgoing):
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
        if isinstance(failed, NotDelivered) or (confused and not self._transport.is_local):
            self.retire()
        return failed

    def _explained(self, error: BaseException) -> Failed:
        chain = [each for each in causes(error, explicit=True) if not isinstance(each, BaseExceptionGroup)]
        for each in chain:
            if failed := each if isinstance(each, Failed) else self._transport.explain(each):
                return failed
        return _sdk_failure(chain[0])


class _ToolList:
    """One reading of all the pages of a server's tools."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._tools: list[dict[str, Any]] = []

    async def read(self) -> list[dict[str, Any]]:
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            self._tools += map(_tool_entry, page.tools)
            if len(self._tools) > MAX_TOOLS:
                raise ConfigError(f"It lists over {MAX_TOOLS:,} tools.")
            if not (cursor := page.next_cursor):
                return self._tools
        raise ConfigError(f"Its list of tools has not ended after {_MAX_PAGES:,} pages.")

    def remove_invalid(self, incoming: Any) -> None:
        """Takes faulty entries out of a page on its way to the SDK, which would refuse the whole page."""
        page = getattr(getattr(incoming, "message", None), "result", None)
        if isinstance(page, dict) and isinstance(page.get("tools"), list):
            page["tools"] = [
                entry for entry in map(_essentials, page["tools"]) if self._is_valid(entry, page)
            ]

    def _is_valid(self, entry: Any, page: dict[str, Any]) -> bool:
        alone = page | {"tools": [entry]}
        try:
            validate_server_result("tools/list", self._client.protocol_version, alone)
        except ValidationError as error:
            if error.errors()[0]["loc"][:1] == ("tools",):
                name = entry.get("name") if isinstance(entry, dict) else None
                fault = f"its entry is not valid MCP. {_first_problem(error, skip=2)}"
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


def _undeclared(arguments: dict[str, Any], schema: dict[str, Any]) -> list[str]:
    """The arguments that a tool with this schema does not know. Most servers drop those without a word."""
    known = schema.get("properties")
    is_open = any(schema.get(keyword, False) is not False for keyword in _OPENING)
    return [name for name in arguments if name not in known] if known and not is_open else []


def _first_problem(error: ValidationError, skip: int = 0) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'][skip:]))}: {first['msg']}".removeprefix(": ")


def _tool_entry(tool: types.Tool) -> dict[str, Any]:
    """Without the server's hints, such as `readOnlyHint`: only the registry sets a level."""
    needs_tasks = tool.execution and tool.execution.task_support == "required"
    return {
        "name": tool.name,
        "description": tool.description or tool.title or "",
        "input_schema": tool.input_schema,
        "fault": "it runs only as an MCP task, which Reach does not start" if needs_tasks else None,
    }


class NotDelivered(Failed):
    """The session was over before the request, so a new one may take it at once."""

    def __init__(self, message: str) -> None:
        super().__init__(outage(message, "no").outcome)


def with_executed(failed: Failed, executed: Executed) -> Failed:
    """For the failure of a request that came before, or after, the one that runs the tool."""
    return Failed(replace(failed.outcome, executed=executed))


def outage(message: str, executed: Executed) -> Failed:
    """A failure that may pass, and that counts toward the circuit breaker."""
    return Failed(replace(failure("UpstreamError", message, executed, transient=True), upstream_ok=False))


def too_large() -> Failed:
    problem = f"The MCP server sent a message of over {LARGEST_MESSAGE >> 20} MiB. Ask for less."
    return Failed(failure("TooLarge", problem, "unknown"))


def _sdk_failure(error: BaseException) -> Failed:
    if isinstance(error, TimeoutError):
        return outage(f"The MCP server did not answer within {HANDSHAKE_SECONDS} s.", "unknown")
    if isinstance(error, MCPError) and f"exceeded the {LARGEST_MESSAGE} byte limit" in str(error):
        return too_large()
    if isinstance(error, ConnectionClosedError):
        return outage(f"The connection to the MCP server broke: {error}", "unknown")
    if isinstance(error, MCPError) and error.code == types.PARSE_ERROR and str(error).startswith(UNREADABLE):
        return Failed(failure("UpstreamError", "The server's answer is not valid MCP.", "unknown"))
    if isinstance(error, MCPError):
        # Some servers give these codes after a tool has run, so not even they prove that it has not.
        at_fault = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
        executed: Executed = "yes" if at_fault else "unknown"
        message = f"The MCP server answered with error {error.code}: {error}"
        return Failed(failure("ToolError" if at_fault else "UpstreamError", message, executed))
    if isinstance(error, ValidationError):  # its own message would quote the answer, unmasked
        problem = _first_problem(error)
        return Failed(failure("UpstreamError", f"The server's answer is not valid MCP. {problem}", "unknown"))
    frames = traceback.extract_tb(error.__traceback__)
    traceback.print_tb(error.__traceback__)  # without the message, which may quote a `mask` field
    is_our_bug = (
        frames and "/reach_workers/" in frames[-1].filename and not isinstance(error, OSError | ConfigError)
    )
    kind: ErrorType = "InternalError" if is_our_bug else "UpstreamError"
    return Failed(failure(kind, f"{type(error).__name__}: {error}", "unknown"))
