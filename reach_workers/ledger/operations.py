"""The ledger as callers, approvers and operators use it: one typed method per operation."""

import asyncio
import secrets
from collections.abc import Container, Sequence
from contextlib import suppress
from difflib import get_close_matches
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct

from reach_workers.admission.targets import Opening
from reach_workers.calls import Call, Result
from reach_workers.catalog.definitions import Catalog, Limits, Rate, Source, Tool
from reach_workers.errors import ReachError, ToolError, Unavailable
from reach_workers.events import Event, Note, Noted
from reach_workers.ledger.budgets import BudgetLedger
from reach_workers.ledger.celery_messages import probe_tool, signal_of
from reach_workers.ledger.connection import REPLY_SECONDS, RedisConnection, run_script
from reach_workers.ledger.encoding import (
    AttemptReport,
    Owner,
    Submission,
    digest_of,
    gate_limits,
    on_one_line,
    read_result,
    read_source,
    task_key,
)
from reach_workers.ledger.requirements import check_redis
from reach_workers.ledger.sentinel import Place
from reach_workers.ledger.status import FleetStatus, WorkerStatus, read_audit_lag, read_status, read_workers
from reach_workers.logs import warn
from reach_workers.settings import DEFAULT_PUBLIC_URL

TICK_SECONDS = 0.25
_ANYONE = Owner()
_PAGE = 100
_GATE_FIELDS = {"concurrency": "concurrency", "rate_limit": "rates", "user_rate_limit": "user_rates"}
_PIECE_BYTES = 1 << 18
_STAGED_SECONDS = 900  # as long as a result is kept: its report may have to wait out an outage


class AwaitingCall(Struct):
    """A call that awaits a person. Times are milliseconds since 1970."""

    call: Call
    asked_at: int
    expires_at: int


class Decision(Struct, kw_only=True):
    """What a person decided. It outlives the call, so the arguments are masked as in the audit."""

    call: Call
    asked_at: int
    person: str
    approved: bool
    reason: str | None
    at: int


class _Record(Struct):
    request: str
    deadline: int


class Ledger:
    def __init__(self, url: str, public_url: str | None = None) -> None:
        """`public_url` is for approval links until a gateway has announced its own."""
        self._url = url
        self._redis = RedisConnection(url)
        self._public_url = (public_url or DEFAULT_PUBLIC_URL).rstrip("/")
        self._catalog: Catalog | None = None
        self.budgets = BudgetLedger(self._redis)

    async def close(self) -> None:
        await self._redis.close()

    async def check(self) -> None:
        """Refuses a Redis that lacks something, and logs what else is wrong with it."""
        for name, warning in (await check_redis(self._url)).warnings.items():
            warn(name, warning)

    @property
    def has_replicas(self) -> bool:
        return self._redis.has_replicas

    async def catalog(self) -> Catalog | None:
        """The current catalog; the same object for as long as it has not changed."""
        version = await self._redis.execute("GET", "reach:catalog")
        if not version:
            return None
        if not self._catalog or self._catalog.version != version.decode():
            self._catalog = await self._read_catalog()
        return self._catalog

    async def _read_catalog(self) -> Catalog | None:
        if not (reply := await run_script(self._redis, "read_catalog", replicated=False)):
            return None
        version, bodies = reply
        return Catalog([read_source(body) for body in bodies], version.decode())

    async def teams_version(self) -> str:
        """The catalog's version if any team has published to it, and otherwise empty."""
        version: bytes = await self._redis.execute("GET", "reach:teams") or b""
        return version.decode()

    async def sources(self) -> dict[str, Source]:
        """The current catalog's parts, by name."""
        flat = await self._redis.execute("HGETALL", "reach:current")
        found = {}
        for name, version in zip(flat[::2], flat[1::2], strict=True):
            if body := await self._redis.execute("HGET", b"reach:source:%b@%b" % (name, version), "body"):
                found[name.decode()] = read_source(body)
        return found

    async def submit(
        self, calls: list[Submission], catalog_version: str, move: tuple[str, str, str] | None = None
    ) -> list[Result | None] | None:
        """Per call None when it is on its way, else its envelope. None for all if the catalog has changed.

        With `move`, a mark's name, value and next value, it is None too unless that mark moves as well.
        """
        arguments = {"calls": calls, "catalog": catalog_version, "public_url": self._public_url, "move": move}
        reply = await run_script(self._redis, "submit", arguments)
        return None if reply is None else [read_result(each) if each else None for each in reply]

    async def marks(self) -> tuple[float, dict[str, str]]:
        """Redis's time, and how far each schedule and the triggers have got."""
        flat = [each.decode() for each in await self._redis.execute("HGETALL", "reach:marks")]
        return await self.time(), dict(zip(flat[::2], flat[1::2], strict=True))

    async def time(self) -> float:
        """Seconds since 1970 on Redis's clock, which stamps every event."""
        seconds, micros = await self._redis.execute("TIME")
        return int(seconds) + int(micros) / 1e6

    async def look(
        self, ids: list[str], owner: Owner = _ANYONE, waiter: str | None = None
    ) -> list[Result | None]:
        """Each call's envelope as it stands; None for one that is unknown, or someone else's."""
        reply = await self.operate("look", ids=ids, agent=owner.agent, user=owner.user, waiter=waiter)
        return [read_result(each) if each else None for each in reply]

    async def data(self, call_id: str) -> bytes | None:
        """The JSON of a result whose envelope came without it. The caller has checked whose call it is."""
        data: bytes | None = await self._redis.execute("GET", f"reach:data:{call_id}")
        return data

    async def deliver_data(self, call_id: str) -> bytes | None:
        """Like `data`, for a caller that gets all of it. It is then the first to go when memory is short."""
        delivered = run_script(self._redis, "delivered", {"id": call_id}, replicated=False)
        data: bytes | None = (await asyncio.gather(self.data(call_id), delivered))[0]
        return data

    async def stage(self, report: AttemptReport, data: bytes) -> None:
        """Stores a large result in pieces, and points the report at it.

        Redis serves nobody else while it takes in one command, and Lua hashes every byte that it is given.
        """
        key = f"reach:staged:{report.id}:{report.fence}"
        try:
            await self._redis.execute("SET", key, "", "EX", _STAGED_SECONDS)
            for first in range(0, len(data), _PIECE_BYTES):
                piece, is_last = data[first : first + _PIECE_BYTES], first + _PIECE_BYTES >= len(data)
                await self._redis.execute("SETRANGE", key, first, piece, replicated=is_last)
            report.data, report.staged = "", key
        except Unavailable:
            # A full Redis refuses these commands, but not a step, which is also sent until it arrives.
            report.data = on_one_line(data)

    async def cancel(self, call_id: str, owner: Owner) -> None:
        await self.operate("cancel", id=call_id, agent=owner.agent, user=owner.user, interrupt=True)

    async def revoke(self, call_id: str, interrupt: bool) -> None:
        """Like `cancel`, for a Celery task that may not have been admitted yet."""
        await self.operate("cancel", id=call_id, interrupt=interrupt, revoke=True)

    async def linked_result(self, key: str) -> bytes | None:
        """The envelope that a linked Celery task has come back for."""
        envelope: bytes | None = await self._redis.execute("HGET", f"reach:message:{key}", "envelope")
        return envelope

    @property
    def primary(self) -> Place | None:
        """With Sentinels, the server that last answered."""
        return self._redis.place

    async def until_replicated(self) -> None:
        """Returns once the replicas have all that the primary has been sent, on any connection."""
        await self._redis.execute("PING", replicated=True)

    async def parked(self, call_id: str) -> AwaitingCall | None:
        asked_at = await self._redis.execute("ZSCORE", "reach:approvals", call_id)
        found = await self._read_parked([call_id.encode(), asked_at] if asked_at else [])
        return found[0] if found else None

    async def parked_page(self, page: int) -> list[AwaitingCall]:
        """The calls that await a person, oldest first, a page at a time from 0."""
        first = page * _PAGE
        flat = await self._redis.execute("ZRANGE", "reach:approvals", first, first + _PAGE - 1, "WITHSCORES")
        return await self._read_parked(flat)

    async def _read_parked(self, flat: list[bytes]) -> list[AwaitingCall]:
        ids, times = flat[::2], flat[1::2]
        packed = await self._redis.execute("MGET", *(b"reach:call:" + each for each in ids)) if ids else []
        records = [msgspec.msgpack.decode(each, type=_Record) if each else None for each in packed]
        return [
            AwaitingCall(
                msgspec.json.decode(record.request, type=Call), int(float(asked_at)), record.deadline
            )
            for record, asked_at in zip(records, times, strict=True)
            if record
        ]

    async def unended(self, tools: Container[str]) -> list[Call]:
        """The calls of these tools that wait or run. It reads every call, so it is only for an operator."""
        cursor, found = b"0", []
        while True:
            cursor, keys = await self._redis.execute("SCAN", cursor, "MATCH", "reach:call:*", "COUNT", _PAGE)
            for packed in filter(None, await self._redis.execute("MGET", *keys) if keys else ()):
                call = msgspec.json.decode(msgspec.msgpack.decode(packed, type=_Record).request, type=Call)
                if call.tool_name in tools:
                    found.append(call)
            if cursor == b"0":
                return found

    async def decide(
        self,
        call_id: str,
        person: str,
        approve: bool,
        reason: str | None = None,
        record: Decision | None = None,
    ) -> tuple[bool, Result | None]:
        """Whether this decision counted, and the call's envelope. The caller has checked who may decide."""
        counted, envelope = await self.operate(
            "decide",
            id=call_id,
            person=person,
            approve=approve,
            reason=reason,
            record=record and _json(record),
        )
        return bool(counted), read_result(envelope) if envelope else None

    async def decision(self, call_id: str) -> Decision | None:
        """The `record` of the decision that counted, for 7 days."""
        record = await self._redis.execute("GET", f"reach:decision:{call_id}")
        return msgspec.json.decode(record, type=Decision) if record else None

    async def approvals_of(self, run_id: str) -> list[str]:
        """The calls for which an agent's run has asked approval, oldest first."""
        ids = await self._redis.execute("LRANGE", f"reach:run-approvals:{run_id}", 0, -1)
        return [each.decode() for each in ids]

    async def announce_public_url(self, url: str) -> None:
        await self._redis.execute("SET", "reach:public-url", url.rstrip("/"))

    async def leave_once(self, name: str, value: str, seconds: int) -> None:
        """Stores a value that `take_once` gives out a single time."""
        await self._redis.execute("SET", f"reach:once:{name}", value, "EX", seconds)

    async def holds_once(self, name: str) -> bool:
        return bool(await self._redis.execute("EXISTS", f"reach:once:{name}"))

    async def take_once(self, name: str) -> str | None:
        value: bytes | None = await self._redis.execute("GETDEL", f"reach:once:{name}")
        return value.decode() if value else None

    async def count_file_bytes(self, agent: str, more: int, lifetime: int) -> int:
        """Adds to what the agent has stored, and gives the sum of the hours whose files may still be kept."""
        hour, hours = int(await self.time()) // 3600, lifetime // 3600 + 1
        keys = [f"reach:file-bytes:{hour - back}:{agent}" for back in range(hours)]
        await self._redis.execute("SET", keys[0], 0, "NX", "EX", hours * 3600)
        await self._redis.execute("INCRBY", keys[0], more)
        return sum(int(each or 0) for each in await self._redis.execute("MGET", *keys))

    async def turns(self, conversation: str) -> list[bytes]:
        """A conversation's requests and answers, oldest first."""
        return list(
            reversed(await self._redis.execute("LRANGE", f"reach:conversation:{conversation}", 0, -1))
        )

    async def override(
        self,
        tool: str,
        actor: str,
        *,
        concurrency: int | None = None,
        rate_limit: tuple[Rate, ...] | None = None,
        user_rate_limit: tuple[Rate, ...] | None = None,
        paused: bool | None = None,
        reset: bool = False,
        restore: tuple[str, ...] = (),
    ) -> None:
        """Changes a tool's limits for the whole fleet. Those in `restore` first go back to the registry's."""
        team = _team_field((await self._require_tool(tool)).team)
        limits = Limits(
            concurrency=concurrency, rate_limit=rate_limit or (), user_rate_limit=user_rate_limit or ()
        )
        pause = {} if paused is None else {"paused": paused}
        detail = {"tool": tool, **msgspec.to_builtins(limits), **pause} | ({"reset": True} if reset else {})
        if restored := [name for name in restore if name not in detail]:
            detail["restored"] = restored
        changes, cleared = _json(gate_limits(limits) | pause), [_GATE_FIELDS[name] for name in restore]
        await self.operate(
            "override",
            tool=tool,
            actor=actor,
            reset=reset,
            cleared=cleared,
            changes=changes,
            detail=_json(detail),
            team=team,
        )

    async def _require_tool(self, tool: str) -> Tool:
        catalog = await self.catalog()
        if not catalog or tool not in catalog.tools:
            near = get_close_matches(tool, catalog.tools if catalog else [], n=1)
            raise ReachError(f"There is no tool {tool!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
        return catalog.tools[tool]

    async def record(self, event: Event) -> None:
        """Appends an audit event that is not about a call."""
        fields = _json({"actor": event.actor, "detail": event.detail})
        await self.operate("record", event=event.event, fields=f",{fields[1:-1]}{_team_field(event.team)}")

    async def annotate(self, agent: str, notes: list[Note], run: Call | None = None) -> None:
        """When memory is short, only a `run` in the fleet, which was accepted, may still add to its trace."""
        catalog, parent_id = await self.catalog(), run.call_id if run else None
        if catalog:
            await self.budgets.settle(catalog, agent, notes, run)
        team = _team_field(catalog.team_of_agent(agent) if catalog else "")
        entries = [(note.event, f',"noted":{_json(Noted(note, agent, parent_id))}{team}') for note in notes]
        # A run that ended in an error can be resumed.
        over = (each for each in notes if each.event == "run_ended" and each.detail.get("status") != "error")
        ended = [task_key(agent, each.user_id, each.trace_id) for each in over]
        facts = [(parent_id, _json(each.run)) for each in notes if parent_id and each.run]
        if not await self.operate("annotate", notes=entries, ended=ended, facts=facts, bounded=not run):
            raise Unavailable("The fleet is short of memory. Try again shortly.")

    async def begin(self, agent: str, user: str | None, trace_id: str, opening: Opening) -> None:
        if not await self.operate("begin", agent=agent, user=user, trace=trace_id, opening=opening):
            raise Unavailable("The fleet is short of memory. Try again shortly.")

    async def back_up(self, epoch: str) -> dict[str, dict[str, str]] | None:
        """The hashes that `lua/recovery.lua` lists. None if Redis has been emptied since that epoch."""
        reply = await run_script(self._redis, "back_up", {"epoch": epoch}, replicated=False)
        if reply is None:
            return None
        texts = {key.decode(): [each.decode() for each in flat] for key, flat in reply}
        return {key: dict(zip(flat[::2], flat[1::2], strict=True)) for key, flat in texts.items() if flat}

    async def restore(self, saved: dict[str, dict[str, str]] | None, budgets: Sequence[object] = ()) -> None:
        """Puts a backup into an emptied Redis, once. None says that there is nothing to put back."""
        await self.operate("restore", saved=saved, budgets=budgets)

    async def status(self, only: str | None = None) -> FleetStatus:
        """Of every tool, or only the one with this name."""
        catalog = await self.catalog()
        if catalog and only in catalog.tools:
            catalog = Catalog(
                [Source(tools=(catalog.tools[only],), upstreams=catalog.upstreams)], catalog.version
            )
        return await read_status(self._redis, catalog)

    async def workers(self) -> list[WorkerStatus]:
        return await read_workers(self._redis, int(await self.time() * 1000))

    async def audit_lag(self) -> float:
        return await read_audit_lag(self._redis)

    async def consumes(self, worker_id: str, seconds: float = 5) -> bool:
        """Whether this worker takes messages and reaches the ledger. Blocks the other methods meanwhile."""
        token, queue = secrets.token_hex(8), signal_of(probe_tool(worker_id))
        await run_script(self._redis, "signal", {"key": queue, "token": token, "seconds": int(seconds) + 60})
        try:
            answer = ("BLPOP", f"reach:probe:{token}", seconds)
            return bool(await self._redis.execute(*answer, timeout=seconds + REPLY_SECONDS))
        finally:
            await self._redis.execute("LREM", queue, 0, token)

    async def tick(self) -> None:
        await run_script(self._redis, "tick", replicated=False)

    async def keep_time(self) -> None:
        """Advances timers and leases for ever, so that calls end even when no worker is left."""
        writes: list[int] | None = None  # confirmed by the replicas; see `lua/recovery.lua`
        while True:
            with suppress(Unavailable):
                writes = await self.operate("keep_time", writes=writes)
            await asyncio.sleep(TICK_SECONDS)

    async def operate(self, operation: str, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return await run_script(self._redis, operation, given | {"public_url": self._public_url})


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _team_field(team: str) -> str:
    """For the JSON of an audit event."""
    return f',"team":{_json(team)}' if team else ""


class RunCheckpoint:
    """A running agent's checkpoint and conversation, for one attempt. A later attempt fences it out."""

    def __init__(self, ledger: Ledger, call: Call, fence: int) -> None:
        self._ledger = ledger
        self._ids = {"id": call.call_id, "fence": fence, "conversation": conversation_of(call)}

    async def load(self) -> tuple[str | None, list[bytes]]:
        """The checkpoint, if there is one; otherwise the conversation's turns, oldest first."""
        checkpoint, turns = await self._run()
        return checkpoint and checkpoint.decode(), turns

    async def save(self, checkpoint: bytes, turn: bytes | None) -> None:
        await self._run(checkpoint=checkpoint.decode(), turn=turn and turn.decode())

    async def _run(self, **arguments: object) -> list[Any]:
        if not (reply := await self._ledger.operate("checkpoint", **self._ids, **arguments)):
            raise Unavailable("This attempt at the run is over.")
        return list(reply)


def conversation_of(call: Call) -> str | None:
    """The caller chooses only the last part, so nobody can name another's conversation."""
    name = call.arguments.get("conversation_id")
    owner = [call.chain, call.agent_id, call.user_id, call.tool_name, name]
    return sha256(msgspec.json.encode(owner)).hexdigest()[:32] if name else None


ALL = "working"  # and the start of each note's id
MOST_BYTES = 8000  # all of them come with every search


class WorkingMemory:
    """The notes of one task, which is an agent's work for one user under one trace id."""

    def __init__(self, ledger: Ledger, call: Call) -> None:
        self._ledger = ledger
        self._task = {"key": task_key(call.agent_id, call.user_id, call.trace_id), "parent": call.parent_id}

    async def add(self, text: str) -> tuple[str, bool]:
        """The note's id, and whether it was there already."""
        note_id = f"{ALL}-{digest_of(text)[:12]}"
        before = await self._run(add=(note_id, text), most_bytes=MOST_BYTES)
        if before == b"overloaded":
            raise Unavailable("The fleet is short of memory. Try again shortly.")
        if before == b"full":
            raise ToolError(f"A task's working notes may have {MOST_BYTES:,} bytes. Forget some first.")
        return note_id, note_id.encode() in before[::2]

    async def notes(self) -> list[dict[str, str]]:
        flat = [each.decode() for each in await self._run()]
        return [{"id": name, "text": text} for name, text in zip(flat[::2], flat[1::2], strict=True)]

    async def forget(self, note_id: str) -> int:
        if note_id == ALL:
            return len(await self._run(clear=True)) // 2
        return int(note_id.encode() in (await self._run(forget=note_id))[::2])

    async def _run(self, **arguments: object) -> Any:
        return await self._ledger.operate("working", **self._task, **arguments)
