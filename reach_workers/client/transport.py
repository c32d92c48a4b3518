"""How a client reaches the fleet: the interface of a transport, the choice of one, and what HTTP adds to it.

A transport's libraries are imported only when it is chosen.
"""

from collections.abc import AsyncGenerator, Callable
from hashlib import sha256
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from msgspec import Struct

from reach_workers.calls import Call, CallError, Executed, OnProgress, Result
from reach_workers.catalog.definitions import Level
from reach_workers.errors import ConfigError, Unavailable
from reach_workers.events import Note
from reach_workers.inbox import EventPage, NewEvent, Receipt
from reach_workers.settings import Settings

MAY_STILL_RUN = " The call may still run: wait for it by its call_id."


class ToolInfo(Struct, frozen=True, kw_only=True):
    """A tool as a caller sees it."""

    name: str
    alias: str  # the name for model providers; `call` accepts it too
    description: str
    input_schema: dict[str, Any]
    level: Level
    when_to_use: str = ""
    group: str | None = None
    idempotent: bool = False
    score: float | None = None  # only in answer to a query
    ambiguous: bool = False  # nearly tied for first place with a tool that does something else


class PendingApproval(Struct, frozen=True, kw_only=True):
    """A call that awaits a person, with the arguments that it will run with."""

    call_id: str
    tool_name: str
    description: str
    level: Level | None  # None: the tool has been removed
    arguments: dict[str, Any]
    agent_id: str
    user_id: str | None
    trace_id: str | None
    rule: str
    asked_at: str
    expires_at: str
    outdated: bool  # the tool's definition has changed since, so approving gives `Conflict`


class Undelivered(Unavailable):
    """Redis or the gateway was away. `result` says so, and whether the call may have run."""

    def __init__(self, cause: Exception, call_id: str, executed: Executed, call: Call | None = None) -> None:
        # A gateway's answer has the advice already.
        super().__init__(str(cause).removesuffix(MAY_STILL_RUN) + ("" if executed == "no" else MAY_STILL_RUN))
        error = CallError("Unavailable", str(self), retryable=executed == "no")
        self.result = Result(call_id=call_id, status="error", error=error, executed=executed)
        if call:
            self.result.req_id, self.result.trace_id = call.req_id, call.trace_id
            self.result.tool_name = call.tool_name


class Transport(Protocol):
    """Bound to one event loop and one identity. The methods that give a `Result` may raise `Undelivered`."""

    async def call(
        self, fields: dict[str, Any], wait: float | None, on_progress: OnProgress | None
    ) -> Result:
        """`fields` are those of `calls.Request`. With a `wait` of 0, it returns once the call is recorded."""

    async def wait(self, call_id: str, timeout: float | None, on_progress: OnProgress | None) -> Result: ...

    async def cancel(self, call_id: str) -> Result: ...

    async def tools(
        self, user: str | None, query: str | None, k: int | None, group: str | None
    ) -> list[ToolInfo]: ...

    async def annotate(self, notes: list[Note]) -> None: ...

    async def send_event(self, event: NewEvent) -> Receipt: ...

    def follow(self, after: str | None, types: str | None) -> AsyncGenerator[EventPage]:
        """One connection's worth of events."""

    async def approvals(self) -> list[PendingApproval]: ...

    async def decide(self, call_id: str, approve: bool, reason: str | None) -> Result: ...

    async def close(self) -> None: ...


POLL_SECONDS = 25.0  # under common proxy timeouts
JSON_LINES = "application/x-ndjson"
EVENT_STREAM = "text/event-stream"
NONCE_HEADER = "Reach-Nonce"


class ApprovalList(Struct):
    approvals: list[PendingApproval]
    next_page: int | None


class Notes(Struct, forbid_unknown_fields=True):
    notes: list[Note]


def call_id_of(nonce: str, credential: str, body: bytes) -> str:
    """Both ends can work it out, so a client knows the id of a call whose reply it never got.

    A caller cannot choose it: that would let it join another's call, or put other arguments under an id
    that a person is about to approve. The nonce starts with the time, for the sake of the audit's indexes.
    """
    return nonce[:12] + sha256(f"{nonce} {credential} ".encode() + body).hexdigest()[:32]


def transport_factory(url: str | None, agent: str | None, key: str | None) -> Callable[[], Transport]:
    settings = Settings.load(as_guest=True)
    if url and not url.strip().lower().startswith(("http:", "https:")) and key is None:
        return _to_redis(url, agent, settings)
    if url or key is not None or settings.get("URL"):
        return _to_gateway(url or gateway_url(settings), agent, settings.get("KEY") if key is None else key)
    return _to_redis(settings.redis_url, agent, settings)


def gateway_url(settings: Settings) -> str:
    """REACH_URL, else the gateway of this folder's `reach up`."""
    if url := settings.get("URL"):
        return url
    if not local_gateway_file(settings).exists():
        raise ConfigError("No gateway to talk to. Run `reach up` in this folder, or set REACH_URL.")
    return local_gateway_file(settings).read_text()


def local_gateway_file(settings: Settings) -> Path:
    return settings.home / "gateway-url"


def _to_redis(url: str, agent: str | None, settings: Settings) -> Callable[[], Transport]:
    from reach_workers.client.redis_transport import RedisTransport

    return lambda: RedisTransport(url, agent, settings.get("PUBLIC_URL"))


def _to_gateway(url: str, agent: str | None, key: str | None) -> Callable[[], Transport]:
    from reach_workers.client.http_transport import HttpTransport

    address, credential = url.strip(), (key or "").strip()
    if not _is_gateway_url(address):
        raise ConfigError("A key is for the gateway, whose URL looks like http://127.0.0.1:8000.")
    if not credential:
        raise ConfigError(
            "The gateway needs a key: pass key=... or set REACH_KEY. `reach keys create` makes one."
        )
    if not (credential.isascii() and credential.isprintable()) or " " in credential:
        raise ConfigError("The key holds a space or another character that no key has. Give the key alone.")
    return lambda: HttpTransport(address, credential, agent)


def _is_gateway_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        plain = parts.port != 0 and not (parts.query or parts.fragment or "@" in parts.netloc)
    except ValueError:
        return False
    return plain and parts.scheme in ("http", "https") and bool(parts.hostname)
