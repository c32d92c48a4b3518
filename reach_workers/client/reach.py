"""The clients: `AsyncReach`, and `Reach`, which runs one on a thread of its own."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import aclosing
from functools import wraps
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from urllib.parse import urlsplit

import msgspec
import uvloop

from reach_workers.admission.targets import bounded_request
from reach_workers.calls import DEFAULT_MAX_WAIT, OnProgress, Result
from reach_workers.catalog.budgets import Allowance, Reservation
from reach_workers.client.files import Destination, save
from reach_workers.client.formats import read_tool_calls
from reach_workers.client.requests import new_call_id, new_event
from reach_workers.client.tools import OnApproval, in_format, wants_to_wait
from reach_workers.client.transport import NewTrace, PendingApproval, Transport, Undelivered
from reach_workers.errors import ConfigError, Denied, Unavailable
from reach_workers.events import Feedback, Note
from reach_workers.file import NOT_A_HANDLE, File, FileError, Source, check_size, id_in
from reach_workers.inbox import EventPage, EventsMissed, OutsideEvent, Position, Receipt
from reach_workers.settings import Settings
from reach_workers.tls import guest_redis_url
from reach_workers.traces import clean_traceparent, trace_id_in, unnamed_trace


class AsyncReach:
    """Calls tools. Safe to share between tasks and threads.

    With an http(s) `url` or a `key`, or with REACH_URL set, it goes through the gateway. Otherwise it goes
    straight to Redis: `REACH_REDIS_URL`, else the `reach up` of this folder.
    """

    def __init__(self, url: str | None = None, *, agent: str | None = None, key: str | None = None) -> None:
        self._connect = transport_factory(url, agent, key)
        self._transports: dict[asyncio.AbstractEventLoop, Transport] = {}

    async def begin(
        self, request: str, *, user: str | None = None, untrusted: bool = False, trace_id: str | None = None
    ) -> str:
        """States what the user has asked for, and returns the `trace_id` for the calls that serve it.

        `untrusted` says that the model also gets other text, such as earlier turns or an attachment.
        Raises `Denied` or `Unavailable`.
        """
        given = {"request": request, "user_id": user, "untrusted": untrusted, "trace_id": trace_id}
        trace = msgspec.convert(given, NewTrace)
        trace.request = bounded_request(trace.request)
        return await self._transport().begin(trace)

    async def call(
        self,
        tool: str,
        arguments: Any = None,
        *,
        user: str | None = None,
        req_id: str | None = None,
        trace_id: str | None = None,
        traceparent: str | None = None,
        step: int | None = None,
        max_wait: float = DEFAULT_MAX_WAIT,
        require_confirmation: bool = False,
        wait: float | None = None,
        on_progress: OnProgress | None = None,
    ) -> Result:
        """Runs a tool, by its name or alias. A failure is a result, not an exception.

        It returns at once with `need_approval`, and with `pending` once `wait` seconds have passed.
        """
        fields = {
            "tool_name": tool,
            "arguments": arguments,
            "user_id": user,
            "req_id": req_id,
            "trace_id": trace_id,
            "step": step,
            "max_wait": max_wait,
            "require_confirmation": require_confirmation,
        }
        if traceparent:
            fields["traceparent"] = clean_traceparent(traceparent)
        try:
            return await self._transport().call(fields, wait, on_progress)
        except Undelivered as failure:
            return failure.result

    async def submit(self, /, tool: str, arguments: Any = None, **options: Any) -> str:
        """Records a call, with the options of `call`, and returns its id.

        A refusal is that call's result. Raises `Unavailable` or `Denied` when nothing could be recorded.
        """
        result = await self.call(tool, arguments, wait=0, **options)
        if result.error and result.error.type == "Unavailable" and not result.attempts:
            raise Unavailable(f"{result.error.message} (call_id {result.call_id})")
        if result.error and not result.call_id:  # the gateway did not accept the key
            raise Denied(result.error.message)
        return result.call_id

    async def wait(
        self, call_id: str, timeout: float | None = None, *, on_progress: OnProgress | None = None
    ) -> Result:
        """The final result; at the timeout, `pending` or `need_approval`."""
        try:
            return await self._transport().wait(call_id, timeout, on_progress)
        except Undelivered as failure:
            return failure.result

    async def cancel(self, call_id: str) -> Result:
        """Stops a call, and returns its result: `Cancelled`, unless it ended first."""
        try:
            return await self._transport().cancel(call_id)
        except Undelivered as failure:
            return failure.result

    async def tools(
        self,
        query: str | None = None,
        *,
        k: int | None = None,
        user: str | None = None,
        group: str | None = None,
        format: str | None = None,
    ) -> list[Any]:
        """The tools that this caller may use, as `ToolInfo` or in a provider's `format`.

        With a `query`, the best `k` for it, best first.
        """
        found = await self._transport().tools(user, query, k, group)
        return in_format(found, format) if format else found

    async def run_tool_calls(
        self,
        message: Any,
        *,
        user: str | None = None,
        trace_id: str | None = None,
        traceparent: str | None = None,
        max_wait: float = DEFAULT_MAX_WAIT,
        on_approval: OnApproval | None = None,
        approval_wait: float = 300,
    ) -> list[dict[str, Any]]:
        """Runs the tool calls in a model's message side by side, and returns the messages to append.

        `on_approval` gets each `need_approval` result. Unless it returns False, the decision is then
        awaited for `approval_wait` seconds. Otherwise the model is told how to continue.
        """
        trace_id = trace_id or trace_id_in(traceparent) or unnamed_trace(new_call_id())

        async def run(name: str, arguments: Any) -> Result:
            result = await self.call(
                name, arguments, user=user, trace_id=trace_id, traceparent=traceparent, max_wait=max_wait
            )
            if result.status == "need_approval" and on_approval and await wants_to_wait(on_approval, result):
                return await self.wait(result.call_id, approval_wait)
            return result

        asked = read_tool_calls(message)
        return asked.replies(await asyncio.gather(*(run(each.name, each.arguments) for each in asked.calls)))

    async def feedback(
        self, trace_id: str, helpful: bool, comment: str | None = None, *, user: str | None = None
    ) -> None:
        """Attaches a user's verdict on an answer to its trace. Raises `Denied` or `Unavailable`."""
        given = {"trace_id": trace_id, "helpful": helpful, "comment": comment, "user_id": user}
        await self.annotate([msgspec.convert(given, Feedback).note()])

    async def annotate(self, notes: list[Note]) -> None:
        """Adds the steps of an agent's loop to their trace. Raises like `feedback`."""
        # Checked here, since the keeper could only file a malformed note as unreadable.
        await self._transport().annotate(msgspec.json.decode(msgspec.json.encode(notes), type=list[Note]))

    async def reserve(
        self, id: str, most: float, *, least: float | None = None, user: str | None = None
    ) -> Allowance:
        """Takes room in the cost budgets for a request to a model. Raises like `feedback`."""
        given = {"id": id, "least": most if least is None else least, "most": most, "user_id": user}
        return await self._transport().reserve(msgspec.convert(given, Reservation))

    async def send_event(
        self, type: str, data: Mapping[str, Any] | None = None, *, id: str | None = None
    ) -> Receipt:
        """Safe to repeat under the same `id`. Raises `Denied`, `Unavailable` or `ValueError`."""
        return await self._transport().send_event(new_event(new_call_id() if id is None else id, type, data))

    def events(
        self, types: str | Sequence[str] = (), *, after: str | None = None
    ) -> AsyncGenerator[OutsideEvent]:
        """Follows events: after a `position`, after "start", or from the first wait for one.

        It connects again by itself. Raises `EventsMissed` where some are no longer kept, `Denied`, and
        `Unavailable` after a minute's outage.
        """
        globs = types if isinstance(types, str) else ",".join(types)
        return follow(lambda position: self._transport().follow(position, globs), after)

    async def upload(
        self, source: Source, *, name: str | None = None, type: str | None = None, user: str | None = None
    ) -> dict[str, Any]:
        """Stores a path, bytes or an open file for a day, and returns the handle to give to a tool.

        Raises `FileError`, `Denied` or `Unavailable`.
        """
        file = (
            source
            if isinstance(source, File) and not (name or type)
            else await asyncio.to_thread(File, source, name, type)
        )
        check_size(file.size)
        return msgspec.structs.asdict(await self._transport().upload(file, user))

    async def download(self, handle: Any, to: Destination, *, user: str | None = None) -> Path | None:
        """Writes a file to a path, into a folder or to an open file, and returns the path if there is one.

        `user` is the one that the file was made for. Raises like `upload`.
        """
        if not (file_id := id_in(handle)):
            raise FileError("NotFound", NOT_A_HANDLE)
        async with self._transport().download(file_id, user) as (name, chunks):
            return await save(name, chunks, to)

    async def approvals(self) -> list[PendingApproval]:
        """The calls that this person may decide, oldest first. Raises `Denied` without a person's key."""
        return await self._transport().approvals()

    async def approve(self, call_id: str, reason: str | None = None) -> Result:
        """Lets a call run, and returns its envelope, without data. Raises `Denied`.

        The error is `Conflict` if the call no longer awaits a decision, or if its tool has changed.
        """
        return await self._transport().decide(call_id, True, reason)

    async def reject(self, call_id: str, reason: str | None = None) -> Result:
        """Ends a call as `Rejected`, with a `reason` that the model reads. Otherwise like `approve`."""
        return await self._transport().decide(call_id, False, reason)

    async def close(self) -> None:
        if transport := self._transports.pop(asyncio.get_running_loop(), None):
            await transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _transport(self) -> Transport:
        # Connections belong to a loop, and each thread, `asyncio.run` and forked child has its own.
        loop = asyncio.get_running_loop()
        if (transport := self._transports.get(loop)) is None:
            for ended in [each for each in list(self._transports) if each.is_closed()]:
                self._transports.pop(ended, None)
            transport = self._transports[loop] = self._connect()
        return transport


_OUTAGE_SECONDS = 60
_PAUSE = 0.2


async def follow(
    connect: Callable[[str | None], AsyncGenerator[EventPage]], after: str | None
) -> AsyncGenerator[OutsideEvent]:
    """Yields events from outside, and after a break connects again from where it was."""
    after = msgspec.convert(after, Position | None)
    failing_since: float | None = None
    while True:
        try:
            async with aclosing(connect(after)) as pages:
                async for page in pages:
                    if page.gap_until:
                        raise EventsMissed(page.gap_until)
                    for event in page.events:
                        yield event
                    after, failing_since = page.position, None
        except Unavailable:
            failing_since = failing_since or time.monotonic()
            if after is None or time.monotonic() - failing_since > _OUTAGE_SECONDS:
                raise
        await asyncio.sleep(_PAUSE)


P = ParamSpec("P")
T = TypeVar("T")

# A forked child shares its parent's sockets and poller; collecting them there would break the parent.
_inherited: list[object] = []
_clients: "weakref.WeakSet[Reach]" = weakref.WeakSet()


def _blocking(
    method: Callable[Concatenate[AsyncReach, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Reach", P], T]:
    @wraps(method)
    def run(self: "Reach", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.complete(method(self.asynchronous, *args, **kwargs))

    return run


class Reach:
    """The same methods as `AsyncReach`, blocking. Safe to share between threads, and across a fork."""

    _background: "_Background | None"

    def __init__(self, url: str | None = None, *, agent: str | None = None, key: str | None = None) -> None:
        self.asynchronous = AsyncReach(url, agent=agent, key=key)
        self._reset()
        _clients.add(self)

    begin = _blocking(AsyncReach.begin)
    call = _blocking(AsyncReach.call)
    submit = _blocking(AsyncReach.submit)
    wait = _blocking(AsyncReach.wait)
    cancel = _blocking(AsyncReach.cancel)
    tools = _blocking(AsyncReach.tools)
    run_tool_calls = _blocking(AsyncReach.run_tool_calls)
    feedback = _blocking(AsyncReach.feedback)
    annotate = _blocking(AsyncReach.annotate)
    reserve = _blocking(AsyncReach.reserve)
    send_event = _blocking(AsyncReach.send_event)
    upload = _blocking(AsyncReach.upload)
    download = _blocking(AsyncReach.download)
    approvals = _blocking(AsyncReach.approvals)
    approve = _blocking(AsyncReach.approve)
    reject = _blocking(AsyncReach.reject)

    def events(self, types: str | Sequence[str] = (), *, after: str | None = None) -> Generator[OutsideEvent]:
        """As `AsyncReach.events`."""
        stream = self.asynchronous.events(types, after=after)

        async def take() -> OutsideEvent:
            return await anext(stream)

        # When the generator is dropped, the loop that runs the stream closes it.
        while True:
            yield self.complete(take())

    def complete(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine that uses `asynchronous` on the client's thread."""
        # Lighter than `run_coroutine_threadsafe`, whose two futures and condition a lone call would feel.
        loop, tasks, ended = self._running_loop(), list[asyncio.Task[T]](), SimpleQueue[asyncio.Task[T]]()

        def begin() -> None:
            tasks.append(loop.create_task(work))
            tasks[0].add_done_callback(ended.put)

        loop.call_soon_threadsafe(begin)
        try:
            task = ended.get()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            raise
        if task.cancelled():
            raise Unavailable("The client was closed.")
        return task.result()

    def close(self) -> None:
        with self._lock:
            background, self._background = self._background, None
        if background:
            background.stop()
            background.thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._background = None

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._background:
                self._background = _Background(self.asynchronous)
                # A client that is dropped without `close` must not leave its thread and sockets behind.
                weakref.finalize(self, self._background.stop).atexit = False
            return self._background.loop


class _Background:
    def __init__(self, client: AsyncReach) -> None:
        self.loop = uvloop.new_event_loop()
        self._pid = os.getpid()
        self._stopping = self.loop.create_future()
        self.thread = threading.Thread(target=self._run, args=(client,), name="reach-client", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        if self._pid == os.getpid() and not self._stopping.done():
            self.loop.call_soon_threadsafe(self._stopping.cancel)

    def _run(self, client: AsyncReach) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve(client))

    async def _serve(self, client: AsyncReach) -> None:
        await asyncio.wait([self._stopping])
        await client.close()


def _reset_after_fork() -> None:
    for client in _clients:
        _inherited.append(client._background)
        client._reset()


os.register_at_fork(after_in_child=_reset_after_fork)


def transport_factory(url: str | None, agent: str | None, key: str | None) -> Callable[[], Transport]:
    """Chooses between the gateway and Redis. Only the chosen transport's libraries are imported."""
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

    url = guest_redis_url(url, settings.env, settings.root)
    return lambda: RedisTransport(url, agent, settings)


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
