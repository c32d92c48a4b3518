"""Talking to Redis: its address, one connection, and the library of Lua functions."""

import asyncio
import re
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any, NoReturn, TypeVar, cast
from urllib.parse import quote, urlsplit

import hiredis
import msgspec
from redis import RedisError, exceptions
from redis.asyncio import Connection, ConnectionPool, SSLConnection
from redis.asyncio.connection import parse_url

from reach_workers.errors import ConfigError, Unavailable
from reach_workers.ledger.replicas import Replicas
from reach_workers.ledger.sentinel import Place, Sentinels

CONNECT_SECONDS = 2
_SENTINEL_PORT = 26379


class RedisAddress:
    """A plain, TLS or Unix-socket URL, or a master that Sentinels name:

        redis+sentinel://[user:password@]host:port[,host:port...]/master[/db][?sentinel_password=...]

    `rediss+sentinel://` does the same over TLS. The `ssl_*` query options are redis-py's.
    """

    def __init__(self, url: str) -> None:
        url = re.sub("^valkey", "redis", url)
        self._sentinels: list[tuple[str, int]] = []
        try:
            parts = urlsplit(url)
            self.name = parts.netloc.rpartition("@")[2] or parts.path  # without the password
            self._options: dict[str, Any] = _options(self._read_sentinels(url))
            self._sentinel_password = self._options.pop("sentinel_password", None)
            self._connection({})
        except (ValueError, TypeError, RedisError) as error:
            raise ConfigError(f"REACH_REDIS_URL is not a Redis URL: {error}") from None

    @property
    def sentinels(self) -> Sentinels | None:
        if not self._sentinels:
            return None
        return Sentinels(tuple(self._sentinels), self._master_name, tuple(self._sentinel_options().items()))

    async def connect(self, place: Place | None = None) -> Connection:
        """An authenticated connection. With Sentinels, `place` is where they say that the master is."""
        connection = self._connection({"host": place[0], "port": place[1]} if place else {})
        await connection.connect()  # type: ignore[no-untyped-call]
        return connection

    def for_celery(self, place: Place | None = None) -> dict[str, Any]:
        """The same address, as Celery's settings. With `place`, that server and not the Sentinels."""
        # Without a timeout, Celery's loop waits for ever on a connection that has gone silent.
        waits = {"socket_connect_timeout": CONNECT_SECONDS, "socket_timeout": 10}
        transport: dict[str, Any] = {"ack_emulation": False, **waits}
        if self._sentinels and not place:
            transport |= {"master_name": self._master_name, "sentinel_kwargs": self._sentinel_options()}
        return {
            "broker_url": self._plain_url(place),
            "broker_use_ssl": self._tls() or None,
            "broker_transport_options": transport,
        }

    def _plain_url(self, place: Place | None) -> str:
        """Kombu reads a URL otherwise than redis-py does, and could end up in another database."""
        options, db = self._options, self._options.get("db", 0)
        login = ":".join(quote(options.get(key) or "", safe="") for key in ("username", "password"))
        if "path" in options:
            return f"redis+socket://{login}@{quote(options['path'])}?virtual_host={db}"
        scheme = "sentinel" if self._sentinels and not place else "redis"
        stated = self._sentinels or [(options.get("host", "localhost"), options.get("port", 6379))]
        places = [place] if place else stated
        hosts = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in places)
        return ";".join(f"{scheme}://{login}@{host}/{db}" for host in hosts)

    def _read_sentinels(self, url: str) -> str:
        """Returns the URL of the master, but for its host."""
        parts = urlsplit(url)
        scheme, _, kind = parts.scheme.partition("+")
        if kind != "sentinel":
            return url
        self._master_name, _, db = parts.path.strip("/").partition("/")
        if not self._master_name:
            raise ValueError("name the master, as in redis+sentinel://host:26379/mymaster")
        for each in map(urlsplit, (f"//{host}" for host in self.name.split(","))):
            self._sentinels.append((each.hostname or "", each.port or _SENTINEL_PORT))
        return f"{scheme}://{parts.netloc.removesuffix(self.name)}master/{db}?{parts.query}"

    def _connection(self, place: dict[str, Any]) -> Connection:
        options: dict[str, Any] = {
            "driver_info": None,
            "socket_connect_timeout": CONNECT_SECONDS,
        }
        if "path" not in self._options:
            options["socket_keepalive"] = True
        connection: Connection = ConnectionPool(**options | self._options | place).make_connection()  # type: ignore[no-untyped-call]
        return connection

    def _tls(self) -> dict[str, Any]:
        if self._options.get("connection_class") is not SSLConnection:
            return {}
        stated = {key: value for key, value in self._options.items() if key.startswith("ssl_")}
        return {"ssl_cert_reqs": "required"} | stated

    def _sentinel_options(self) -> dict[str, Any]:
        waits = {"socket_timeout": CONNECT_SECONDS, "socket_connect_timeout": CONNECT_SECONDS}
        return {"password": self._sentinel_password, "ssl": bool(self._tls()), **self._tls(), **waits}


def _options(url: str) -> dict[str, Any]:
    options: dict[str, Any] = {**parse_url(url), "protocol": 2}  # replies are read in that one's shapes
    if not options.keys() & {"path", "db"} and urlsplit(url).path.strip("/"):
        raise ValueError("its path must be a database's number, as in redis://host:6379/0")
    if "ssl_cert_reqs" in options:  # Celery's manual spells it CERT_REQUIRED
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    return options


T = TypeVar("T")

REPLY_SECONDS = 10.0
_INCOMPLETE = object()
_MOVED = "the Sentinels have named another master"
# The errors with which Redis turns a command away before running it; MISCONF means that its disk is full.
_REFUSALS = ("MISCONF", "LOADING", "BUSY ", "NOREPLICAS", "READONLY", "MASTERDOWN", "NOAUTH")


class NotRun(Unavailable):
    """The command certainly had no effect: it was never sent, or Redis turned it away."""


class UnknownScript(Exception):
    """Redis has not been given this release's library yet."""


async def retry_once(action: Callable[[], Awaitable[T]]) -> T:
    """For what is safe to repeat: the first try may meet a connection that died while it was idle."""
    try:
        return await action()
    except Unavailable:
        return await action()


class RedisConnection:
    """One connection, which is opened again on the first use after a failure. Its errors are `Unavailable`.

    It never resends by itself: only the caller knows whether a command is safe to repeat.
    """

    def __init__(self, url: str) -> None:
        self.measured_at = 0.0  # when Redis's memory was last measured through it
        self._address = RedisAddress(url)
        self._protocol: _RedisProtocol | None = None
        self._connecting: asyncio.Task[_RedisProtocol] | None = None

    async def execute(
        self, *command: Any, timeout: float | None = REPLY_SECONDS, replicated: bool = False
    ) -> Any:
        """With `replicated`, it returns only once the replicas have all that the command wrote or saw."""
        protocol = self._protocol if self._protocol and not self._protocol.ended else await self._connected()
        reply = protocol.send(command)
        if timeout is None:
            return await reply
        timer = protocol.loop.call_later(timeout, protocol.end, "no answer")
        try:
            answer = await reply
        finally:
            timer.cancel()
        if replicated and not protocol.replicas.are_absent:
            await protocol.until_replicated()
        return answer

    @property
    def has_replicas(self) -> bool:
        return bool(self._protocol and self._protocol.replicas.count)

    @property
    def place(self) -> Place | None:
        """With Sentinels, the master that it last connected to."""
        return self._protocol.place if self._protocol else None

    @property
    def through_sentinels(self) -> bool:
        return self._address.sentinels is not None

    async def subscribe(self, channel: str, on_message: Callable[[bytes], object]) -> None:
        """Lasts as long as this connection. Commands can go on beside it."""
        protocol = self._protocol if self._protocol and not self._protocol.ended else await self._connected()
        timer = protocol.loop.call_later(REPLY_SECONDS, protocol.end, "no answer")
        try:
            await protocol.send(("HELLO", 3))
            protocol.on_message = on_message
            await protocol.send(("SUBSCRIBE", channel))
        except BaseException:
            protocol.end("could not subscribe")
            raise
        finally:
            timer.cancel()

    @property
    def subscribed(self) -> bool:
        return bool(self._protocol and self._protocol.on_message and not self._protocol.ended)

    async def until_lost(self) -> NoReturn:
        """Raises `Unavailable` when the connection ends."""
        assert self._protocol
        await self._protocol.has_ended.wait()
        raise _unavailable(self._address.name, self._protocol.ended)

    async def close(self) -> None:
        if self._connecting:
            await asyncio.wait([self._connecting])
        if protocol := self._protocol:
            protocol.end("the connection was closed")
            await protocol.connection.disconnect(nowait=True)

    async def _connected(self) -> "_RedisProtocol":
        # One try serves all who wait, or an outage would cost each of them a timeout in turn.
        if not self._connecting:
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(self._on_connect_done)
        await asyncio.wait([attempt := self._connecting])  # a waiter that leaves must not cancel it
        return attempt.result()

    def _on_connect_done(self, task: "asyncio.Task[_RedisProtocol]") -> None:
        self._connecting = None
        if not task.cancelled():
            task.exception()  # those who waited may all have left

    async def _connect(self) -> "_RedisProtocol":
        name, sentinels = self._address.name, self._address.sentinels
        if self._protocol:
            await self._protocol.connection.disconnect(nowait=True)
        try:
            place = await sentinels.primary() if sentinels else None
            self._protocol = _RedisProtocol(await self._address.connect(place), name, sentinels, place)
        except exceptions.AuthenticationError as error:
            raise NotRun(f"Redis at {name} refused the password in its URL.") from error
        except (exceptions.RedisError, OSError) as error:
            raise _unavailable(name, str(error) or "no answer", NotRun) from error
        return self._protocol


class _RedisProtocol(asyncio.Protocol):
    """Takes over a socket that redis-py has connected and authenticated, and speaks through hiredis.

    That spares each command a stream reader and a lock (24 µs against 102), and lets several be under way at
    once. It needs redis-py's private `_writer`.
    """

    def __init__(
        self, connection: Connection, name: str, sentinels: Sentinels | None, place: Place | None
    ) -> None:
        self.connection = connection
        self.loop = asyncio.get_running_loop()
        self.ended: str | None = None
        self.has_ended = asyncio.Event()
        self.on_message: Callable[[bytes], object] | None = None
        self.replicas = Replicas(self.send, self._require_primary)
        self._name, self._sentinels, self.place = name, sentinels, place
        self._stop_watching = (
            sentinels.watch(place, lambda: self.end(_MOVED)) if sentinels and place else None
        )
        # Named, because hiredis makes new classes if it is imported again, as a Temporal workflow can do.
        self._reader = hiredis.Reader(
            protocolError=hiredis.ProtocolError, replyError=hiredis.ReplyError, notEnoughData=_INCOMPLETE
        )
        self._expected: deque[asyncio.Future[Any]] = deque()
        self._transport = cast(asyncio.Transport, cast(asyncio.StreamWriter, connection._writer).transport)
        self._transport.set_protocol(self)

    def send(self, command: tuple[Any, ...]) -> "asyncio.Future[Any]":
        if self.ended or self._transport.is_closing():
            self.end("the connection was lost")
            raise _unavailable(self._name, self.ended, NotRun)
        self._transport.write(hiredis.pack_command(command))
        self._expected.append(future := self.loop.create_future())
        return future

    async def until_replicated(self) -> None:
        timer = self.loop.call_later(REPLY_SECONDS, self.end, "no answer")
        try:
            await self.replicas.caught_up()
        except Unavailable as error:
            self.end(str(error))  # the master may be elsewhere now
            raise Unavailable(str(error)) from error  # never `NotRun`: the command itself has run
        finally:
            timer.cancel()

    async def _require_primary(self) -> None:
        try:
            if self._sentinels and await self._sentinels.primary() != self.place:
                raise RedisError(_MOVED)
        except RedisError as error:
            raise _unavailable(self._name, str(error)) from error

    def end(self, cause: str) -> None:
        if self._stop_watching:
            self._stop_watching()
        self.ended = self.ended or cause
        self.has_ended.set()
        self._transport.abort()
        while self._expected:
            if not (future := self._expected.popleft()).done():
                future.set_exception(_unavailable(self._name, cause))

    def connection_lost(self, exc: Exception | None) -> None:
        self.end(str(exc or "") or "the connection was lost")

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not _INCOMPLETE:
                self._deliver(reply)
        except hiredis.ProtocolError as error:
            self.end(str(error))

    def _deliver(self, reply: Any) -> None:
        if self.on_message and isinstance(reply, hiredis.PushNotification) and reply[0] == b"message":
            self.on_message(reply[2])
        elif not self._expected:
            self.end(str(reply))  # Redis says why before it hangs up
        elif (future := self._expected.popleft()).done():
            pass  # its caller has left
        elif not isinstance(reply, hiredis.ReplyError):
            future.set_result(reply)
        elif str(reply).startswith("ERR Function not found"):
            future.set_exception(UnknownScript())
        else:
            kind = NotRun if str(reply).startswith(_REFUSALS) else Unavailable
            future.set_exception(_unavailable(self._name, str(reply), kind))
            if str(reply).startswith(("READONLY", "MASTERDOWN", "UNBLOCKED", "NOAUTH")):
                self.end(str(reply))  # after a failover, the master is elsewhere


def _unavailable(name: str, cause: str | None, kind: type[Unavailable] = Unavailable) -> Unavailable:
    return kind(f"Redis at {name} is unavailable: {cause}")


_SLOWEST_BYTES_PER_SECOND = 4 << 20
_MEASURE_SECONDS = 0.1
_MEMORY_FIGURES = re.compile(
    rb"\n(used_memory|maxmemory|total_system_memory|mem_not_counted_for_evict):(\d+)"
)
_encode = msgspec.msgpack.Encoder().encode


async def run_script(
    redis: RedisConnection,
    operation: str,
    arguments: Any = 0,
    seconds: float = REPLY_SECONDS,
    replicated: bool = True,
) -> Any:
    """Calls an operation of the Lua library, and loads the library if Redis does not have it.

    It waits for the replicas, unless nothing depends on the operation outlasting a failover.
    """
    name, source = lua_library()
    packed = _encode(arguments)
    call = ("FCALL", f"{name}_{operation}", 0, packed, *await _measure_memory(redis, seconds))
    timeout = seconds + len(packed) / _SLOWEST_BYTES_PER_SECOND
    try:
        return await redis.execute(*call, timeout=timeout, replicated=replicated)
    except UnknownScript:
        await redis.execute("FUNCTION", "LOAD", "REPLACE", source)
        return await redis.execute(*call, timeout=timeout, replicated=replicated)


async def _measure_memory(redis: RedisConnection, seconds: float) -> tuple[int, ...]:
    """Now and then, the bytes in use and the most that may be. Hosted services forbid INFO in a script."""
    if (now := time.monotonic()) - redis.measured_at < _MEASURE_SECONDS:
        return ()
    redis.measured_at = now
    try:
        info = await redis.execute("INFO", "memory", timeout=seconds)
    except Unavailable as error:
        raise NotRun(str(error)) from error
    figures = Counter({name.decode(): int(value) for name, value in _MEMORY_FIGURES.findall(info)})
    ceiling = figures["maxmemory"] or figures["total_system_memory"] // 2 or 1 << 30
    # Like Redis, leave out the buffers of replicas and the append-only file, or a slow one refuses calls.
    return figures["used_memory"] - figures["mem_not_counted_for_evict"], ceiling


@cache
def lua_library() -> tuple[str, str]:
    """Its name and text. The name is a hash of the text, so two releases can share one Redis."""
    found = sorted((files("reach_workers.ledger") / "lua").iterdir(), key=lambda each: each.name)
    texts = {each.name: each.read_text("utf-8") for each in found if each.name.endswith(".lua")}
    # Each file but the first is a block of its own, so that its locals stay private.
    body = "\n".join([texts.pop("base.lua"), *(f"do\n{text}end" for text in texts.values())])
    name = f"reach_{sha256(body.encode()).hexdigest()[:12]}"
    return name, f"#!lua name={name}\nlocal LIBRARY = '{name}'\n{body}"
