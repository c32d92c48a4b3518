"""Sending failed calls again: which of them may be sent, as what, and why the others may not.

Each call is replayed at most once, which the audit records before anything is sent. If a replay fails as
well, it is a failed call of its own.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from reach_workers.admission import Admission
from reach_workers.calls import Call, CallError, Request, Result
from reach_workers.catalog.definitions import AGENT_PREFIX, Tool
from reach_workers.client.requests import new_call
from reach_workers.client.session import LedgerClient
from reach_workers.errors import ReachError
from reach_workers.ledger.encoding import Owner
from reach_workers.results.audit import safe_text
from reach_workers.results.masking import MASK
from reach_workers.store import AuditStore, Filters
from reach_workers.store.replays import EndedCall, Row, fingerprint

FLAG = "--even-if-it-ran"

_KEEPER_SECONDS = 10
_CLOCK_STEP = 0.01  # Redis counts whole milliseconds
_MESSAGE_CHARS = 300
_LOOK_BACK_MS = 86_400_000  # for as long as the ledger remembers a req_id
_STOPPED_ON_PURPOSE = ("Rejected", "Cancelled")


class LeftOut(Exception):
    """Why a call is not sent again, in words that follow its id."""


@dataclass
class Replay:
    failed: Row  # the `finished` row, whose arguments are masked
    call: Call
    is_write: bool
    may_have_run: bool  # it is a write, and may have had its effect
    needs_approval: bool
    earlier: int  # replays that were recorded, and of which nothing is known
    history: "_History"


@dataclass
class Plan:
    replays: list[Replay]
    left_out: list[tuple[Row, str]]


@dataclass
class Replayer:
    store: AuditStore
    client: LedgerClient
    admin: str
    even_if_it_ran: bool
    max_wait: float

    async def find(self, searches: list[Filters]) -> list[Row]:
        """The `finished` rows that match any of them, oldest first."""
        await self._await_the_keeper()
        rows = {row["call_id"]: row for filters in searches for row in self.store.export(filters)}
        return sorted(rows.values(), key=lambda row: row["seq"])

    async def plan(self, rows: list[Row], *, chosen: bool) -> Plan:
        """`chosen` says that the admin has named these calls, or their error."""
        history = _History(self.store, rows)
        await self._catch_up(history, rows)
        admission, plan = await self.client.admission(), Plan([], [])
        for row in rows:
            try:
                if row["error_type"] in _STOPPED_ON_PURPOSE and not chosen:
                    raise LeftOut(f"It was stopped on purpose. Give its id, or --error {row['error_type']}.")
                plan.replays.append(await self._prepare(row, admission, history))
            except LeftOut as why:
                plan.left_out.append((row, str(why)))
        return plan

    async def send(self, replay: Replay) -> Result:
        """Returns once the new call has ended, or awaits a person. Raises `LeftOut` or `Undelivered`."""
        row, history = replay.failed, replay.history
        if replay.is_write:  # its caller may have tried again while the earlier ones were sent
            await self._catch_up(history, [row])
            replay = await self._prepare(row, await self.client.admission(), history)
        call = replay.call
        history.sent.add(call.call_id)
        if not self.store.replays.record(row, self.admin, call.call_id, replay.earlier):
            raise LeftOut("Someone else has just replayed it.")
        result = await self.client.call(call, full=False)
        # An admin who wants to see sensitive arguments asks for them, which is audited.
        if error := result.error:
            result.error = CallError(
                error.type, safe_text(error.message, call, _MESSAGE_CHARS), error.retryable
            )
        return result

    async def _catch_up(self, history: "_History", rows: list[Row]) -> None:
        # In this order, so that a call which ends meanwhile is seen in the ledger or in the audit.
        unended = await self.client.ledger.unended({row["tool_name"] for row in rows})
        await self._await_the_keeper()
        history.refresh(unended)

    async def _await_the_keeper(self) -> None:
        """The audit must know of every call that has ended, since any of them may be a successful repeat."""
        began, waited = time.monotonic(), 0.0
        while (status := await self.client.ledger.status()).audit_backlog:
            # `waited` is taken before the lag is, or an event from just before `began` could seem newer.
            if status.audit_lag_seconds + _CLOCK_STEP < waited:
                return
            if waited > _KEEPER_SECONDS:
                raise ReachError(
                    f"The audit is {status.audit_lag_seconds:.0f} s behind, so it cannot tell which calls "
                    "have succeeded since. Nothing more is sent. See that `reach keeper` is running."
                )
            await asyncio.sleep(0.1)
            waited = time.monotonic() - began

    async def _prepare(self, row: Row, admission: Admission, history: "_History") -> Replay:
        if row["status"] != "error":
            raise LeftOut("It did not fail.")
        self._check_parent(row)
        earlier = self.store.replays.replays_of(row["call_id"])
        if earlier and await self._is_known(earlier[-1]["id"]):
            raise LeftOut(f"{earlier[-1]['actor']} has replayed it already, as {earlier[-1]['id']}.")
        call = self._new_call(row, admission)
        tool, admitted = _admitted(call, admission)
        is_write = _may_write(tool)
        alike = history.alike(row, call.arguments if is_write else None)
        _check_repeats(row, alike)
        if twin := history.unended_like(row, [call.arguments, admitted.arguments] if is_write else []):
            raise LeftOut(f"It was repeated as {twin.call_id}, which has not ended yet.")
        ran = bool(earlier) or row["executed"] != "no" or any(each.may_have_run for each in alike)
        if is_write and ran and not self.even_if_it_ran:
            which = (
                "It" if row["executed"] != "no" else "An earlier replay" if earlier else "An identical call"
            )
            raise LeftOut(f"{which} may have run, and it is a write. Check its effect, then pass {FLAG}.")
        if earlier:  # should that one arrive after all, the ledger takes only one call with this id
            call.call_id = earlier[-1]["id"]
        if row["executed"] == "no" and not any(
            each.may_have_run and each.req_id == row["req_id"] for each in alike
        ):
            call.req_id = row["req_id"]  # it is free, and a caller who tries again now gets this call
        return Replay(
            row, call, is_write, is_write and ran, admitted.approval is not None, len(earlier), history
        )

    def _check_parent(self, row: Row) -> None:
        """A call from a tool, a guard or a hand-off had rights and limits that a call on its own lacks."""
        if parent_id := row["parent_id"]:
            parent = self._ended(parent_id)
            is_run = parent and parent["tool_name"] == f"{AGENT_PREFIX}{row['agent_id']}"
            if not (parent and is_run and parent["status"] == "success" and not parent["parent_id"]):
                raise LeftOut(f"It was part of the call {parent_id}, and cannot be sent on its own.")

    def _ended(self, call_id: str) -> Row | None:
        return next(iter(self.store.search(Filters(call_id=call_id, event="finished"), limit=1)), None)

    async def _is_known(self, call_id: str) -> bool:
        """False if the command that recorded this replay was cut off, or Redis has lost the call."""
        in_the_ledger = (await self.client.ledger.look([call_id], Owner(), None))[0]
        return bool(in_the_ledger or self.store.search(Filters(call_id=call_id), limit=1))

    def _new_call(self, row: Row, admission: Admission) -> Call:
        rule, user = row["rule"] or "", row["user_id"]
        request = Request(
            tool_name=row["tool_name"],
            arguments=self._real_arguments(row),
            agent_id=row["agent_id"],
            user_id=user,
            trace_id=row["trace_id"],
            require_confirmation="require_confirmation" in rule,
            max_wait=self.max_wait,
        )
        if "\\u0000" in f"{user}{row['req_id']}":
            raise LeftOut("The audit cannot keep its user or req_id exactly.")
        call, catalog = new_call(request), admission.catalog
        # A user whom no registry lists was limited only by the roles in their token. Those must still limit
        # the call, but grant it nothing, since the user may have lost them.
        if user and row["roles"] and user not in catalog.team(catalog.team_of_agent(call.agent_id)).people:
            _admitted(call, admission)
            call.token_roles = tuple(row["roles"])
        return call

    def _real_arguments(self, row: Row) -> dict[str, Any]:
        arguments = self.store.replays.arguments(row["call_id"])
        if not isinstance(arguments, dict) or row["rule"] == "malformed request":
            raise LeftOut("Its arguments were not kept, or cannot be decrypted.")
        if MASK.encode() in msgspec.json.encode(arguments):
            raise LeftOut(f"Its arguments hold {MASK} in place of a secret, which was not kept.")
        return arguments


def _admitted(call: Call, admission: Admission) -> tuple[Tool, Call]:
    """A call that today's policy refuses is not sent, so that it can be replayed once the policy allows."""
    trial = msgspec.structs.replace(call)
    if isinstance(decision := admission.admit(trial), CallError):
        raise LeftOut(f"{decision.type} today: {safe_text(decision.message, trial, _MESSAGE_CHARS)}")
    return decision, trial


def _may_write(tool: Tool) -> bool:
    return tool.level != "L1" or not tool.idempotent or bool(tool.agent or tool.calls)


def _check_repeats(row: Row, alike: list[EndedCall]) -> None:
    """Of the tries at one call, only the last is replayed, and none if the call has succeeded."""
    for each in alike:
        same_request = row["req_id"] is not None and each.req_id == row["req_id"]
        if each.succeeded and (same_request or each.seq > row["seq"]):
            raise LeftOut(f"It was repeated with success, as {each.call_id}.")
    if (last := max(alike, default=None)) and last.seq > row["seq"]:
        raise LeftOut(f"It was repeated as {last.call_id}, which counts in its place.")


class _History:
    """The other calls of each caller and tool. Each row of the audit is read once."""

    def __init__(self, store: AuditStore, rows: Iterable[Row]) -> None:
        self.sent: set[str] = set()  # the ids of this command's own replays, which are no caller's repeats
        self._store = store
        self._unended: dict[tuple[str | None, ...], list[Call]] = defaultdict(list)
        self._since = min((row["at"] for row in rows), default=0) - _LOOK_BACK_MS
        self._by_caller: dict[tuple[str, ...], dict[str | bytes, list[EndedCall]]] = {}
        self._read_to: dict[tuple[str, ...], int] = {}
        self._current: set[tuple[str, ...]] = set()

    def refresh(self, unended: list[Call]) -> None:
        self._current.clear()
        self._unended.clear()
        for call in unended:
            if call.call_id not in self.sent:
                self._unended[call.tool_name, call.agent_id, call.user_id].append(call)

    def alike(self, row: Row, arguments: Any) -> list[EndedCall]:
        """Those with its req_id, or with these arguments. Two req_ids that differ mean two calls."""
        if arguments is None and row["req_id"] is None:
            return []
        index = self._index(row)
        found = set(index.get(row["req_id"], ()))
        if arguments is not None:
            same = index.get(fingerprint(arguments), ())
            found.update(each for each in same if None in (each.req_id, row["req_id"]))
        return [each for each in found if each.seq != row["seq"] and each.at >= row["at"] - _LOOK_BACK_MS]

    def unended_like(self, row: Row, arguments: list[Any]) -> Call | None:
        """By the same rule, a call that waits or runs, of which the audit knows nothing yet."""
        for each in self._unended[row["tool_name"], row["agent_id"], row["user_id"]]:
            has_both = None not in (each.req_id, row["req_id"])
            if each.req_id == row["req_id"] if has_both else each.arguments in arguments:
                return each
        return None

    def _index(self, row: Row) -> dict[str | bytes, list[EndedCall]]:
        key = row["tool_name"], row["agent_id"], row["user_id"]
        index = self._by_caller.setdefault(key, defaultdict(list))
        if key not in self._current:
            self._current.add(key)
            for each in self._store.replays.ended_like(row, self._since, self._read_to.get(key, -1)):
                self._read_to[key] = max(each.seq, self._read_to.get(key, -1))
                if each.call_id not in self.sent:
                    index[each.fingerprint].append(each)
                    if each.req_id:
                        index[each.req_id].append(each)
        return index
