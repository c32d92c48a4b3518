"""The console's chats, kept in Redis so that any gateway can show any of them. Their content is opaque here.

reach:chat:<hash>     one chat's messages, by their number from 0
reach:chats:<person>  a summary of each of the person's chats, by its hash
reach:answer:<call>   room for the turn of a message's run, which `checkpoint` in nesting.lua fills
"""

from hashlib import sha256
from typing import Any

import msgspec

from reach_workers.ledger.connection import RedisConnection, retry_once

KEPT_SECONDS = 7 * 86_400  # after the last message

_ADD = """#!lua flags=no-cluster
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 0 then
  return redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] -- sent again after a lost reply
end
redis.call('HSET', KEYS[2], ARGV[3], ARGV[4])
redis.call('SET', KEYS[3], '')
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, ARGV[5]) end
return 1"""
# A chat that has just expired must not come back without a lifetime.
_REPLACE = """#!lua flags=allow-oom,no-cluster
redis.call('UNLINK', KEYS[2])
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end"""


def chat_key(person: str, agent: str, conversation: str) -> str:
    """It includes the person, so nobody can name another's chat."""
    return sha256(msgspec.json.encode([person, agent, conversation])).hexdigest()[:32]


class Chats:
    def __init__(self, redis_url: str) -> None:
        self._redis = RedisConnection(redis_url)

    async def close(self) -> None:
        await self._redis.close()

    async def messages(self, key: str) -> list[bytes]:
        flat = await self._run("HGETALL", f"reach:chat:{key}")
        return [message for _, message in sorted(zip(map(int, flat[::2]), flat[1::2], strict=True))]

    async def add(
        self, person: str, key: str, number: int, call_id: str, message: bytes, summary: bytes
    ) -> bool:
        """False if another message has taken this number."""
        keys = (f"reach:chat:{key}", f"reach:chats:{person}", f"reach:answer:{call_id}")
        return bool(await self._run("EVAL", _ADD, 3, *keys, number, message, key, summary, KEPT_SECONDS))

    async def answer(self, call_id: str) -> bytes | None:
        """It outlasts the call's result and the agent's conversation, until `replace` has it in the chat."""
        return await self._run("GET", f"reach:answer:{call_id}") or None

    async def replace(self, key: str, number: int, call_id: str, message: bytes) -> None:
        await self._run("EVAL", _REPLACE, 2, f"reach:chat:{key}", f"reach:answer:{call_id}", number, message)

    async def summaries(self, person: str) -> list[bytes]:
        summaries: list[bytes] = await self._run("HVALS", f"reach:chats:{person}")
        return summaries

    async def forget(self, person: str, key: str) -> None:
        await self._run("UNLINK", f"reach:chat:{key}")
        await self._run("HDEL", f"reach:chats:{person}", key)

    async def _run(self, *command: Any) -> Any:
        return await retry_once(lambda: self._redis.execute(*command))
