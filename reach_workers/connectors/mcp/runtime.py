"""Runs the tools of an MCP server in a sandbox, and turns their results into plain data where it can."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from reach_workers.calls import Outcome, failure
from reach_workers.catalog.definitions import Operation, Shaping
from reach_workers.connectors.http.responses import masked_field_in
from reach_workers.connectors.mcp.program import Program
from reach_workers.connectors.mcp.session import McpSession, McpTransport, NotDelivered
from reach_workers.connectors.mcp.spec import RemoteServer, StdioServer
from reach_workers.connectors.mcp.transports import RemoteTransport, StdioTransport
from reach_workers.results import fields
from reach_workers.results.encoding import decode_json
from reach_workers.results.masking import MASK
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.protocol import LISTING_TOKEN, Job, Setup
from reach_workers.sandbox.runtime import Failed, Runtime, Sandbox

Block = dict[str, Any]  # one item of a result's `content`

_WARMING_SECONDS = 5
_MOST_SESSIONS = 256  # each holds a connection open
# Connecting gives up before the tool's timeout, after which nobody could say that nothing was sent.
_CONNECTING_SHARE = 0.8

_canonical = msgspec.json.Encoder(order="sorted").encode


class McpRuntime(Runtime["McpTool"]):
    @staticmethod
    def program_paths(setup: Setup) -> set[str]:
        if "command" not in setup.spec.config:
            return set()
        server = msgspec.convert(setup.spec.config, StdioServer)
        return Program(server.command, setup.root, server.package).needs()

    async def start(self) -> None:
        """A server that is down does not fail the start: each call then reports it, and tries again."""
        config = self.sandbox.spec.config
        self._is_program = "command" in config
        auth = None if self._is_program else msgspec.convert(config, RemoteServer).server.auth
        self._per_user = self.sandbox.spec.per_user or bool(auth and auth.user_kind)
        self._exchanges = bool(auth and auth.user_kind == "token_exchange")
        self._links: dict[str | None, _Link] = {}  # by user, least recently used first; None if it is shared
        if not self._per_user:
            await self._session(None, None).wait_for_handshake(_WARMING_SECONDS)

    async def describe(self) -> Any:
        if self._per_user:
            token = self.sandbox.secrets.get(LISTING_TOKEN)
            # Some servers list their tools to anyone.
            session = _Link(self.sandbox, self._transport(anonymous=not token)).session(token)
        else:
            session = self._links[None].latest
        try:
            return await session.tools()
        finally:
            await session.close()

    def prepare(self, operation: Operation) -> "McpTool":
        return McpTool(operation, self.sandbox)

    async def run(self, job: Job, plan: "McpTool", shaper: Shaper) -> Outcome:
        try:
            try:
                result = await self._call(job, plan)
            except NotDelivered:
                result = await self._call(job, plan)
        except Failed as failed:
            if self.sandbox.spec.per_user:  # one user's program may have ended over that user's token
                failed.outcome.upstream_ok = None
            raise
        return await plan.outcome(result, shaper, job.call_id)

    async def _call(self, job: Job, tool: "McpTool") -> dict[str, Any]:
        # A user has one connection, but each of their agents exchanges a token of its own.
        user = job.token if self._exchanges else job.user_id
        session = self._session(user if self._per_user else None, job.token)
        arguments, report = msgspec.json.decode(job.arguments), partial(self.sandbox.report, job)
        return await session.call(tool.name, arguments, report, tool.connect_seconds, job.traceparent)

    def _session(self, user: str | None, token: str | None) -> McpSession:
        link = self._links.pop(user) if user in self._links else _Link(self.sandbox, self._transport())
        self._links[user] = link
        if len(self._links) > _MOST_SESSIONS:
            self._links.pop(next(iter(self._links))).latest.retire()
        return link.session(token)

    def _transport(self, *, anonymous: bool = False) -> McpTransport:
        if self._is_program:
            return StdioTransport(self.sandbox)
        return RemoteTransport(self.sandbox, anonymous=anonymous)


class _Link:
    """One user's way to the server, or everyone's: a session, and another whenever that has ended."""

    latest: McpSession

    def __init__(self, sandbox: Sandbox, transport: McpTransport) -> None:
        self._sandbox, self._transport = sandbox, transport
        self._secrets: dict[str, str] | None = None  # those that the latest session began with

    def session(self, token: str | None) -> McpSession:
        has_token = not token or self._transport.use_token(token)
        # A process got its secrets when it started.
        outdated = not has_token or (self._transport.is_local and self._secrets is not self._sandbox.secrets)
        if self._secrets is not None and outdated:
            self.latest.retire()
        if self._secrets is None or self.latest.retired:
            self._secrets, self.latest = self._sandbox.secrets, McpSession(self._transport)
        return self.latest


class McpTool:
    """One tool of the server, and how its results are read."""

    def __init__(self, operation: Operation, sandbox: Sandbox) -> None:
        self.name: str = operation.config["name"]  # the server's own
        self.connect_seconds = operation.tool.timeout_seconds * _CONNECTING_SHARE
        self._shaping = shaping = operation.shaping
        self._hidden = fields.tree_of(shaping.mask)
        self._mask_only = Shaper(Shaping(mask=shaping.mask), operation.tool.max_chars, sandbox.scrubber)

    async def outcome(self, result: dict[str, Any], shaper: Shaper, call_id: str) -> Outcome:
        blocks, structured = result["content"], result["structuredContent"]
        texts = _texts(blocks)
        if structured == {} and texts:
            structured = None
        if structured is not None:
            blocks = self._beside(structured, blocks)
        if result["isError"]:
            raise Failed(failure("ToolError", self._error_message(_texts(blocks), structured), "yes"))
        if any(block["type"] != "text" for block in blocks):
            return await shaper.shape(self._as_content(blocks, structured), call_id)
        if structured is None:
            return await shaper.shape(self._from_texts(texts), call_id)
        shaping, value = self._shaping, self._unwrapped(structured, texts)
        if not blocks or shaping.result_path or shaping.output_format:
            return await shaper.shape(value, call_id)
        # The data is both. `success_when` and `summary` are written for the structured content alone.
        has_summary = shaping.summary_template or shaping.summary_function
        checked = await shaper.shape(value, call_id) if shaping.success_when or has_summary else Outcome()
        if checked.error:
            return checked
        both = await self._mask_only.shape(self._as_content(blocks, structured), call_id)
        if has_summary and checked.summary and not both.error:
            both.summary = checked.summary
        return both

    def _beside(self, structured: Any, blocks: list[Block]) -> list[Block]:
        """The blocks that add something to the structured content, and are safe to show with it."""
        if self._hidden and self._masked_json(structured).encode() != msgspec.json.encode(structured):
            # Text may tell a masked field's value in any words.
            return [block for block in blocks if block["type"] != "text"]
        texts = {text for text in _texts(blocks) if text.strip() and _parsed(text) != structured}
        if texts:
            parts = _parts_of(structured)
            texts = {text for text in texts if parts.isdisjoint(_readings(text))}
        return [block for block in blocks if block["type"] != "text" or block["text"] in texts]

    def _unwrapped(self, structured: Any, texts: list[str]) -> Any:
        """Older revisions allow only objects, so servers put anything else under one key."""
        if not isinstance(structured, dict) or len(structured) != 1:
            return structured
        [(key, value)] = structured.items()
        is_wrapper = (
            [_parsed(text) for text in texts] != [structured] if key == "result" else texts == [value]
        )
        # Without its key, a masked field would not be found.
        if not is_wrapper or fields.bare_name(key) in map(fields.bare_name, self._hidden):
            return structured
        return self._from_text(value) if isinstance(value, str) else value

    def _from_texts(self, texts: list[str]) -> Any:
        values = [self._from_text(text) for text in texts]
        if len(values) <= 1:
            return values[0] if values else None
        return "\n".join(values) if all(isinstance(each, str) for each in values) else values

    def _from_text(self, text: str) -> Any:
        value = _parsed(text)
        # Only JSON can be masked field by field.
        return MASK if value is text and masked_field_in(text, self._shaping.mask) else value

    def _as_content(self, blocks: list[Block], structured: Any) -> dict[str, Any]:
        for holder in (block.get("resource", block) for block in blocks if self._hidden):
            if "text" in holder:
                holder["text"] = self._masked_text(holder["text"])
        return {"content": blocks} | ({} if structured is None else {"structuredContent": structured})

    def _error_message(self, texts: list[str], structured: Any) -> str:
        lines = [*map(self._masked_text, texts), *([self._masked_json(structured)] if structured else [])]
        return "\n".join(lines) or "The tool failed, and its server gave no reason."

    def _masked_text(self, text: str) -> str:
        value = self._from_text(text)
        return value if isinstance(value, str) else self._masked_json(value)

    def _masked_json(self, value: Any) -> str:
        copy = msgspec.json.decode(msgspec.json.encode(value))  # `hidden` changes what it is given
        return msgspec.json.encode(fields.hidden(copy, self._hidden)).decode()


def _texts(blocks: list[Block]) -> list[str]:
    return [block["text"] for block in blocks if block["type"] == "text"]


def _parsed(text: str) -> Any:
    """Only objects and lists: "1.10" or "true" may well be meant as text."""
    if (stripped := text.lstrip("\ufeff \t\r\n")).startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return decode_json(stripped)
    return text


def _parts_of(structured: Any) -> set[bytes]:
    """What servers repeat as text: the whole, one of its fields, or each item of a list in it."""
    parts = [structured, *(structured.values() if isinstance(structured, dict) else ())]
    parts += [item for part in parts if isinstance(part, list) for item in part]
    parts += [part["text"] for part in parts if isinstance(part, dict) and "text" in part]
    return set(map(_canonical, parts))


def _readings(text: str) -> list[bytes]:
    """The text as a string, as the JSON that it holds, and as a number or the like."""
    return [_canonical(text), _canonical(_parsed(text)), text.strip().encode()]


RUNTIME = McpRuntime
