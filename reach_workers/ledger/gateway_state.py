"""What the gateway's processes share through Redis: API keys, console sign-ins and cancellations.

reach:keys                the API keys' hashes, signed by their writer and opaque here
reach:keys:revoked        key id -> who revoked it
reach:keys:stamp          changes with either, so that a reader polls one short value
reach:signed-in:<person>  a random mark, which each of the person's session cookies must repeat
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from reach_workers.errors import Unavailable
from reach_workers.ledger.connection import RedisConnection, retry_once

_SECONDS = 2
# A revocation must get through to a full Redis.
_REVOKE = """#!lua flags=allow-oom,no-cluster
redis.call('HSETNX', 'reach:keys:revoked', ARGV[1], ARGV[2])
redis.call('SET', 'reach:keys:stamp', ARGV[3])"""


class KeyMirror:
    """A copy of the API keys' hashes and revocations, for when the database is away."""

    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url)

    async def close(self) -> None:
        await self._redis.close()

    async def stamp(self) -> bytes | None:
        stamp: bytes | None = await self._redis.execute("GET", "reach:keys:stamp", timeout=_SECONDS)
        return stamp

    async def read(self) -> tuple[str, dict[str, str]]:
        """The signed list, and the revocations."""
        signed = await self._redis.execute("GET", "reach:keys") or b""
        flat = [each.decode() for each in await self._redis.execute("HGETALL", "reach:keys:revoked")]
        return signed.decode(errors="replace"), dict(zip(flat[::2], flat[1::2], strict=True))

    async def write(self, signed: str) -> None:
        await self._redis.execute("MSET", "reach:keys", signed, "reach:keys:stamp", secrets.token_hex(8))

    async def revoke(self, key_id: str, actor: str) -> None:
        await self._redis.execute("EVAL", _REVOKE, 0, key_id, actor, secrets.token_hex(8), replicated=True)


LONGEST_SECONDS = 12 * 3600
# An admin must get in to look at a full Redis.
_BEGIN = """#!lua flags=allow-oom,no-cluster
local mark = redis.call('GET', KEYS[1]) or ARGV[1]
redis.call('SET', KEYS[1], mark, 'EX', ARGV[2])
return mark"""


class SignIns:
    """Who is signed in to the console. A cookie can be copied, so a sign-out removes the mark."""

    def __init__(self, redis_url: str) -> None:
        self._redis = RedisConnection(redis_url)

    async def close(self) -> None:
        await self._redis.close()

    async def begin(self, person: str) -> str:
        """The mark for a new session."""
        mark: bytes = await self._run("EVAL", _BEGIN, 1, _key(person), secrets.token_hex(16), LONGEST_SECONDS)
        return mark.decode()

    async def holds(self, person: str, mark: str) -> bool:
        return bool(await self._run("GET", _key(person)) == mark.encode())

    async def end(self, person: str) -> bool:
        """All of the person's sessions. False if there was none."""
        return bool(await self._run("DEL", _key(person), replicated=True))

    async def _run(self, *command: Any, replicated: bool = False) -> Any:
        return await retry_once(lambda: self._redis.execute(*command, replicated=replicated))


def _key(person: str) -> str:
    return f"reach:signed-in:{person}"


_CHANNEL = "reach:mcp-cancellations"


class CancellationChannel:
    """On which one process tells all the others that a client has cancelled a request."""

    def __init__(self, redis_url: str) -> None:
        self._incoming = RedisConnection(redis_url)
        self._outgoing = RedisConnection(redis_url)

    async def announce(self, address: str) -> None:
        with suppress(Unavailable):
            await retry_once(lambda: self._outgoing.execute("PUBLISH", _CHANNEL, address))

    async def listen(self, heard: Callable[[str], None]) -> None:
        """Until it is cancelled, through any outage. Then the channel is closed."""
        try:
            while True:
                with suppress(Unavailable):
                    await self._incoming.subscribe(_CHANNEL, lambda address: heard(address.decode()))
                    await self._incoming.until_lost()
                await asyncio.sleep(0.2)
        finally:
            await self._incoming.close()
            await self._outgoing.close()
