"""The two streams: audit events for the keeper, and events from outside. See `lua/events.lua`."""

import secrets
from typing import Any, NamedTuple

import msgspec

from reach_workers.errors import Unavailable
from reach_workers.inbox import MAX_EVENT_BYTES, EventConflict, EventTooLarge, OutsideEvent, Receipt
from reach_workers.ledger.connection import RedisConnection, run_script
from reach_workers.ledger.encoding import digest_of

STREAM = "reach:events"
# Names this life of the stream. An emptied or replaced Redis gets a new one, since its ids may start lower.
EPOCH = "reach:events-epoch"
BATCH_BYTES = 2 << 20

EntryId = tuple[int, int]

# XRANGE can only count entries, and one entry may hold megabytes.
_READ = """#!lua flags=allow-oom
local epoch = redis.call('SET', KEYS[2], ARGV[1], 'NX', 'GET') or ARGV[1]
local reply, room, start = {epoch}, tonumber(ARGV[2]), '-'
while true do
  local entries = redis.call('XRANGE', KEYS[1], start, '+', 'COUNT', 4)
  if #entries == 0 then return reply end
  for _, entry in ipairs(entries) do
    local payload = entry[2][2]
    reply[#reply + 1] = entry[1]
    reply[#reply + 1] = payload
    room = room - #payload
    if room <= 0 then return reply end
  end
  start = '(' .. entries[#entries][1]
end
"""
_TRIM = """#!lua flags=allow-oom
if redis.call('GET', KEYS[2]) == ARGV[1] then redis.call('XTRIM', KEYS[1], 'MINID', ARGV[2]) end
"""


class EventBatch(NamedTuple):
    epoch: str
    entries: list[tuple[EntryId, bytes]]
    full: bool  # more may be waiting


class EventStream:
    """The audit stream. It is always read from its start, and trimmed once that has been stored."""

    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url)

    async def read(self) -> EventBatch:
        """The oldest entries: at most BATCH_BYTES, plus the one entry that crosses that line."""
        command = ("EVAL", _READ, 2, STREAM, EPOCH, secrets.token_hex(16), BATCH_BYTES)
        # An event that a failover took back would happen again, and be stored twice.
        reply = await self._redis.execute(*command, replicated=True)
        payloads = reply[2::2]
        entries = list(zip(map(_entry_id, reply[1::2]), payloads, strict=True))
        return EventBatch(reply[0].decode(), entries, sum(map(len, payloads)) >= BATCH_BYTES)

    async def trim(self, batch: EventBatch) -> None:
        ms, number = batch.entries[-1][0]
        await self._redis.execute("EVAL", _TRIM, 2, STREAM, EPOCH, batch.epoch, f"{ms}-{number + 1}")

    async def close(self) -> None:
        await self._redis.close()


def _entry_id(text: bytes) -> EntryId:
    ms, _, number = text.partition(b"-")
    return int(ms), int(number)


_json = msgspec.json.Encoder().encode
_read_event = msgspec.json.Decoder(OutsideEvent).decode


class InboxFull(Unavailable):
    """Try again shortly."""


class InboxSlice(NamedTuple):
    epoch: str
    dropped: int  # the number of the last event that is no longer kept
    last: int
    events: list[OutsideEvent]


class Inbox:
    """The stream of events from outside. It has one connection, which `wait` blocks."""

    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url)

    async def close(self) -> None:
        await self._redis.close()

    async def add(self, event: OutsideEvent) -> Receipt:
        """Safe to repeat. The caller has checked that the sender may send it."""
        body = _json(event)
        if len(body) > MAX_EVENT_BYTES:
            raise EventTooLarge(
                f"An event may have {MAX_EVENT_BYTES:,} bytes, and this one has {len(body):,}."
            )
        facts = {"actor": event.sender, "detail": {"type": event.type, "id": event.id}}
        audited = _json(facts | ({"team": event.team} if event.team else {}))
        sent, content = digest_of([event.sender, event.id]), digest_of([event.type, event.data])
        fields = {"event": body.decode(), "audit": f",{audited[1:-1].decode()}"}
        fate, position = await self._run(sent=sent, print=content, **fields)
        if fate == b"conflict":
            raise EventConflict("This id was used for an event with another type or data. Use a new id.")
        if fate == b"full":
            raise InboxFull("There is no room for more events: is a keeper running? Try again shortly.")
        return Receipt(position.decode(), fate == b"again")

    async def read(self, after: int | None) -> InboxSlice:
        """The first few that are kept after that number; with None, only where the stream stands."""
        epoch, dropped, last, entries = await self._run(after=-1 if after is None else after)
        return InboxSlice(epoch.decode(), dropped, last, [_event(epoch.decode(), *each) for each in entries])

    async def wait(self, after: int, seconds: float) -> None:
        """Returns when there is an event after that number, or the time is up."""
        block = max(1, round(seconds * 1000))
        await self._redis.execute("XREAD", "COUNT", 1, "BLOCK", block, "STREAMS", "reach:inbox", f"{after}-0")

    async def _run(self, **arguments: object) -> Any:
        return await run_script(self._redis, "inbox", arguments | {"epoch": secrets.token_hex(4)})


def number_of(position: str) -> int:
    return int(position.rpartition("-")[2])


def _event(epoch: str, entry_id: bytes, fields: list[bytes]) -> OutsideEvent:
    position = f"{epoch}-{int(entry_id.partition(b'-')[0])}"
    return msgspec.structs.replace(_read_event(fields[3]), at=int(fields[1]), position=position)
