"""The transport of an agent or a person who holds a key, and goes through the gateway."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
from yarl import URL

from reach_workers.admission.errors import Refusal
from reach_workers.admission.plain import plain_arguments
from reach_workers.calls import Call, CallError, OnProgress, Progress, Request, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.client.requests import new_call_id, read_request
from reach_workers.client.transport import (
    EVENT_STREAM,
    JSON_LINES,
    NONCE_HEADER,
    POLL_SECONDS,
    ApprovalList,
    BegunTrace,
    Download,
    NewTrace,
    Notes,
    PendingApproval,
    ToolInfo,
    Undelivered,
    call_id_of,
)
from reach_workers.errors import Denied, Unavailable
from reach_workers.events import Note
from reach_workers.file import File, FileError, Handle
from reach_workers.inbox import EventConflict, EventPage, EventTooLarge, NewEvent, OutsideEvent, Receipt
from reach_workers.settings import Settings
from reach_workers.tls import guest_tls_context

T = TypeVar("T")

CONNECT_SECONDS = 3
_SILENCE_SECONDS = POLL_SECONDS + 15
_read_result = msgspec.json.Decoder(Result).decode


class NoResponse(Unavailable):
    """No answer from the gateway. Unless `unsent`, it may have acted on the request."""

    def __init__(self, message: str, unsent: bool = False) -> None:
        super().__init__(message)
        self.unsent = unsent


class GatewayResponse(NamedTuple):
    status: int
    value: Any  # of the type that was asked for; the envelope for any status but 200

    def exception(self) -> Exception:
        kind = {401: Denied, 403: Denied, 400: ValueError, 413: ValueError}.get(self.status, Unavailable)
        return kind(self.value.error.message if self.value.error else f"Status {self.status}.")


class _HttpSender:
    """Sends single requests. aiohttp's errors are translated here, once."""

    def __init__(self, url: str, key: str) -> None:
        self._url = str(URL(url)).rstrip("/")
        settings = Settings.load(as_guest=True) if self._url.startswith("https:") else None
        trusted = guest_tls_context(settings.env, settings.root) if settings else True
        self._http = aiohttp.ClientSession(
            # No cap: calls that wait must not keep others from being sent.
            connector=aiohttp.TCPConnector(limit=0, ssl=trusted),
            headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._http.close()

    async def get(self, path: str, kind: type[T]) -> T:
        response = await self.send("GET", path, kind=kind)
        if response.status != 200:
            raise response.exception()
        value: T = response.value
        return value

    async def send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        kind: type | None = None,
        nonce: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> GatewayResponse:
        headers = {NONCE_HEADER: nonce} if nonce else {}
        if on_progress:
            headers["Accept"] = f"{JSON_LINES}, application/json"
        url = URL(self._url + path, encoded=True)
        try:
            async with self._http.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as reply:
                if on_progress and reply.content_type == JSON_LINES:
                    text = await _last_line(reply, on_progress)
                else:
                    text = await reply.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            cause = str(error) or type(error).__name__
            raise NoResponse(f"The gateway at {self._url} did not answer: {cause}.", unsent) from error
        return self._read(reply.status, text, kind)

    @asynccontextmanager
    async def lines(self, path: str) -> AsyncIterator[AsyncIterable[bytes]]:
        """A reply that does not end."""
        try:
            async with self._http.get(URL(self._url + path, encoded=True), allow_redirects=False) as reply:
                if reply.status != 200 or reply.content_type != EVENT_STREAM:
                    raise self._read(reply.status, await reply.read(), None).exception()
                yield reply.content
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoResponse(f"The gateway at {self._url} broke off: {error!r}.") from error

    @asynccontextmanager
    async def transfer(self, path: str, file: File | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Uploads `file`, or else begins a download."""
        method, url = "POST" if file else "GET", URL(self._url + path, encoded=True)
        headers = {"Content-Type": file.type, "Content-Length": str(file.size)} if file else {}
        try:
            async with self._http.request(
                method, url, data=file and file.stream(), headers=headers, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    refusal = self._read(reply.status, await reply.read(), None)
                    if reply.status in (404, 409, 413) and (problem := refusal.value.error):
                        raise FileError(problem.type, problem.message)
                    raise refusal.exception()
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoResponse(f"The gateway at {self._url} broke off: {error!r}.") from error

    def _read(self, status: int, text: bytes, kind: type | None) -> GatewayResponse:
        try:
            value = msgspec.json.decode(text, type=kind) if kind and status == 200 else _read_result(text)
        except (ValueError, RecursionError):
            # A proxy's own page. With a 5xx, it may have passed the request on.
            problem = f"{self._url} answered with status {status}, and not as a Reach gateway does."
            raise NoResponse(problem, unsent=300 <= status < 500 and status not in (408, 499)) from None
        return GatewayResponse(status, value)


async def get_if_found(url: str, key: str, path: str, kind: type[T]) -> T | None:
    """One request on a connection of its own, for a command."""
    sender = _HttpSender(url, key)
    try:
        response = await sender.send("GET", path, kind=kind)
    finally:
        await sender.close()
    if response.status not in (200, 404):
        raise response.exception()
    return response.value if response.status == 200 else None


async def _last_line(reply: aiohttp.ClientResponse, on_progress: OnProgress) -> bytes:
    """Every line before the envelope is a progress report."""
    line = bytearray()
    async for chunk in reply.content.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line += end
            if b'"status":' in line:  # in a report's message, the quotes would be escaped
                await reply.read()
                return bytes(line)
            asyncio.get_running_loop().call_soon(on_progress, msgspec.json.decode(line, type=Progress))
            line.clear()
        line += rest
    raise ValueError("the reply ended early")


async def read_frames(lines: AsyncIterable[bytes]) -> AsyncGenerator[EventPage]:
    """The gateway's server-sent events. A frame that was cut short is left out."""
    frame: dict[bytes, bytes] = {}
    async for line in lines:
        if line != b"\n":
            name, _, value = line.partition(b": ")
            frame[name] = value.strip()
            continue
        position, kind = frame[b"id"].decode(), frame.get(b"event")
        events = [msgspec.json.decode(frame[b"data"], type=OutsideEvent)] if kind == b"message" else []
        yield EventPage(events, position, position if kind == b"gap" else None)
        frame = {}


# With the gateway's own 20 s of resending, under the 30 s for which the ledger surely knows an ended call.
_RESEND_SECONDS = 5
_SEARCH_SECONDS = 30
_OUTAGE_SECONDS = 60
_PAUSE = 0.1

_encode = msgspec.json.Encoder().encode


class _Tools(msgspec.Struct):
    tools: list[ToolInfo]


class HttpTransport:
    def __init__(self, url: str, key: str, agent: str | None) -> None:
        self._http = _HttpSender(url, key)
        self._key = key
        self._agent = agent

    async def call(
        self, fields: dict[str, Any], wait: float | None, on_progress: OnProgress | None
    ) -> Result:
        fields["agent_id"] = self._agent
        call, refusal = read_request(fields)
        if refusal := refusal or _make_plain(call):
            fields, call.arguments = _unsendable(call, refusal), None
        deadline = _deadline(wait)
        body = _encode(fields | {"arguments": call.arguments, "wait": _poll(deadline), "full": True})
        result = await self._deliver(call, body, deadline, on_progress)
        if result.status == "pending" and _poll(deadline):
            return await self._follow(result.call_id, deadline, on_progress, through_approval=False)
        return result

    async def wait(self, call_id: str, timeout: float | None, on_progress: OnProgress | None) -> Result:
        return await self._follow(call_id, _deadline(timeout), on_progress)

    async def cancel(self, call_id: str) -> Result:
        path = f"/v1/calls/{_segment(call_id)}?full=true"
        return await self._request_about(call_id, "DELETE", path, CONNECT_SECONDS)

    async def tools(
        self, user: str | None, query: str | None, k: int | None, group: str | None
    ) -> list[ToolInfo]:
        wanted = self._query(user=user, query=query, k=k, group=group)
        return (await self._http.get(f"/v1/tools?{wanted}", _Tools)).tools

    async def begin(self, trace: NewTrace) -> str:
        response = await self._http.send("POST", "/v1/traces", _encode(trace), kind=BegunTrace)
        if response.status != 200:
            raise response.exception()
        trace_id: str = response.value.trace_id
        return trace_id

    async def annotate(self, notes: list[Note]) -> None:
        response = await self._http.send("POST", "/v1/notes", _encode(Notes(notes)), kind=dict)
        if response.status != 200:
            raise response.exception()

    async def reserve(self, wanted: Reservation) -> Allowance:
        response = await self._http.send("POST", "/v1/reservations", _encode(wanted), kind=Allowance)
        if response.status == 404:  # a gateway of a release without budgets
            return Allowance(wanted.most)
        if response.status != 200:
            raise response.exception()
        allowance: Allowance = response.value
        return allowance

    async def send_event(self, event: NewEvent) -> Receipt:
        response = await self._http.send("POST", "/v1/events", _encode(event), kind=Receipt)
        if fault := {409: EventConflict, 413: EventTooLarge}.get(response.status):
            raise fault(str(response.exception()))
        if response.status != 200:
            raise response.exception()
        receipt: Receipt = response.value
        return receipt

    async def follow(self, after: str | None, types: str | None) -> AsyncGenerator[EventPage]:
        wanted = urlencode({"after": after or "", "types": types or ""})
        async with self._http.lines(f"/v1/events?{wanted}") as lines:
            async for page in read_frames(lines):
                yield page

    async def upload(self, file: File, user: str | None) -> Handle:
        async with self._http.transfer(f"/v1/files?{self._query(user=user, name=file.name)}", file) as reply:
            return msgspec.json.decode(await reply.read(), type=Handle)

    @asynccontextmanager
    async def download(self, file_id: str, user: str | None) -> AsyncIterator[Download]:
        async with self._http.transfer(f"/v1/files/{file_id}?{self._query(user=user)}") as reply:
            if not (reply.content_disposition and reply.content_disposition.filename):
                raise NoResponse("The answer is not a file, so it did not come from a Reach gateway.")
            yield reply.content_disposition.filename, reply.content.iter_any()

    def _query(self, **given: Any) -> str:
        named = {"agent": self._agent} | given
        return urlencode({name: value for name, value in named.items() if value is not None})

    async def approvals(self) -> list[PendingApproval]:
        found: dict[str, PendingApproval] = {}
        page: int | None = 0
        while page is not None:
            listed = await self._http.get(f"/v1/approvals?page={page}", ApprovalList)
            found |= {each.call_id: each for each in listed.approvals}
            page = listed.next_page
        return list(found.values())

    async def decide(self, call_id: str, approve: bool, reason: str | None) -> Result:
        path = f"/v1/approvals/{_segment(call_id)}/{'approve' if approve else 'reject'}"
        response = await self._http.send("POST", path, _encode({"reason": reason}))
        result: Result = response.value
        if response.status not in (200, 404, 409):
            raise response.exception()
        return result

    async def close(self) -> None:
        await self._http.close()

    async def _deliver(
        self, call: Call, body: bytes, deadline: float, on_progress: OnProgress | None
    ) -> Result:
        """Sends the call until it is answered. Under one nonce, every copy is the same call."""
        nonce, began, maybe_sent = new_call_id(), time.monotonic(), False
        stop_connecting = 0.0
        while True:
            try:
                response = await self._http.send(
                    "POST", "/v1/reach", body, nonce=nonce, on_progress=on_progress
                )
                result: Result = response.value
                if response.status == 200 or not (maybe_sent or result.executed == "unknown"):
                    return result
                # This copy was turned away, which says nothing about an earlier one.
                cause = NoResponse(result.error.message if result.error else "")
            except NoResponse as error:
                cause = error
            maybe_sent = maybe_sent or not cause.unsent
            # The first failure to connect may have been a stall of our own process, so count from it.
            stop_connecting = stop_connecting or time.monotonic() + CONNECT_SECONDS
            await asyncio.sleep(_PAUSE)
            if time.monotonic() > (began + _RESEND_SECONDS if maybe_sent else stop_connecting):
                call_id = call_id_of(nonce, self._key, body)
                if maybe_sent and (found := await self._find(call_id, deadline)):
                    return found
                raise Undelivered(cause, call_id, "unknown" if maybe_sent else "no", call)

    async def _find(self, call_id: str, deadline: float) -> Result | None:
        """Too late to send it again, but the call may be on record."""
        retry_for = min(_SEARCH_SECONDS, deadline - time.monotonic())
        try:
            result = await self._request_about(call_id, "GET", f"/v1/calls/{call_id}?full=true", retry_for)
        except Undelivered:
            return None
        return result if result.tool_name else None

    async def _follow(
        self, call_id: str, deadline: float, on_progress: OnProgress | None, through_approval: bool = True
    ) -> Result:
        while True:
            retry_for = min(_OUTAGE_SECONDS, deadline - time.monotonic())
            path = f"/v1/calls/{_segment(call_id)}?full=true"
            result = await self._request_about(call_id, "GET", path, retry_for, deadline, on_progress)
            awaits_person = result.status == "need_approval" and not through_approval
            if result.done or awaits_person or not _poll(deadline):
                return result

    async def _request_about(
        self,
        call_id: str,
        method: str,
        path: str,
        retry_for: float,
        deadline: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> Result:
        """A request about an existing call, which is safe to repeat for `retry_for` seconds."""
        give_up = time.monotonic() + retry_for
        while True:
            waiting = "" if deadline is None else f"&wait={_poll(deadline):.3f}"
            try:
                response = await self._http.send(method, path + waiting, on_progress=on_progress)
                if response.status != 503:
                    return _of_call(response, call_id)
                raise response.exception()
            except Unavailable as error:
                if time.monotonic() >= give_up:
                    raise Undelivered(error, call_id, "unknown") from error
            await asyncio.sleep(_PAUSE)


def _make_plain(call: Call) -> CallError | None:
    """An encoder alone would send NaN as null, and the tool would run with that."""
    try:
        if isinstance(call.arguments, str):
            # A model's own JSON text: the gateway judges it, and audits the refusal.
            call.arguments = plain_arguments({"": call.arguments})[""]
        else:
            call.arguments = plain_arguments(call.arguments)
    except Refusal as refusal:
        return refusal.error
    return None


def _unsendable(call: Call, error: CallError) -> dict[str, Any]:
    """Stands for a call that JSON cannot carry, so that its refusal is audited like any other."""
    names = {name: getattr(call, name) for name in Request.__struct_fields__}
    return names | {"unsendable": {"type": error.type, "message": error.message}}


def _of_call(response: GatewayResponse, call_id: str) -> Result:
    """A request that was turned away says nothing of whether the call ran."""
    result: Result = response.value
    if response.status != 200:
        result.call_id, result.executed = call_id, "unknown"
    return result


def _deadline(seconds: float | None) -> float:
    return float("inf") if seconds is None else time.monotonic() + seconds


def _poll(deadline: float) -> float:
    return max(0, min(deadline - time.monotonic(), POLL_SECONDS))


def _segment(text: str) -> str:
    return quote(text, safe="", errors="replace").replace(".", "%2E")
