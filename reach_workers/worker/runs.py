"""Answers the requests of an agent's sandbox: for its checkpoint, for tools, and to make calls."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from reach_workers.agent.host import (
    AnyHostRequest,
    FindTools,
    HostReply,
    LoadedRun,
    LoadRun,
    MakeCall,
    ReserveCost,
    SaveRun,
)
from reach_workers.agent.runs import ConversationTurn
from reach_workers.calls import Call, CallError, Result
from reach_workers.client.requests import read_request
from reach_workers.client.session import LedgerClient
from reach_workers.client.tools import search_tools
from reach_workers.errors import ReachError
from reach_workers.ledger.operations import RunCheckpoint
from reach_workers.worker.attempts import Attempt

_read = msgspec.json.Decoder(AnyHostRequest).decode
_json = msgspec.json.Encoder().encode

Submit = Callable[[Attempt, Call, CallError | None], Awaitable[Result]]


class RunHost:
    """Serves one attempt at `agent.<name>`. The caller comes from the call's record, never from a request."""

    def __init__(self, session: LedgerClient, attempt: Attempt, submit: Submit) -> None:
        self._session = session
        self._attempt = attempt
        self._submit = submit
        self._call = call = attempt.call
        self._agent = attempt.tool.agent or ""
        self._chain = (*call.chain, call.agent_id or "")
        self._runs = RunCheckpoint(session.ledger, call, attempt.fence)

    async def answer(self, request: bytes) -> bytes:
        try:
            return _json(HostReply(msgspec.Raw(_json(await self._do(_read(request))))))
        except (ReachError, ValueError, RecursionError) as error:
            return _json(HostReply(problem=str(error) or type(error).__name__))

    async def _do(self, request: AnyHostRequest) -> Any:
        call = self._call
        match request:
            case LoadRun():
                checkpoint, turns = await self._runs.load()
                return LoadedRun(
                    checkpoint, [msgspec.json.decode(each, type=ConversationTurn) for each in turns]
                )
            case FindTools(query, k):
                caller = (self._agent, call.user_id, call.token_roles)
                admission = await self._session.admission()
                return await search_tools(admission, *caller, chain=self._chain, query=query, k=k)
            case MakeCall():
                return await self._submit(self._attempt, *self._child(request))
            case ReserveCost(wanted):
                wanted.user_id = call.user_id
                catalog = (await self._session.admission()).catalog
                return await self._session.ledger.budgets.reserve(catalog, self._agent, wanted, call)
            case SaveRun(checkpoint, notes, exchange):
                for note in notes:
                    note.trace_id, note.user_id = call.trace_id or call.call_id, call.user_id
                # By the id, a chat tells this turn from those that the first release stored.
                turn = (
                    _json(msgspec.structs.asdict(exchange) | {"call_id": call.call_id}) if exchange else None
                )
                (await self._session.admission()).withhold_request(self._agent, notes)
                await self._runs.save(bytes(checkpoint), turn)
                return await self._session.ledger.annotate(self._agent, notes, call) if notes else None

    def _child(self, act: MakeCall) -> tuple[Call, CallError | None]:
        """The agent's own call, which every agent above it must be allowed too. It inherits no approval."""
        above = self._call
        who = {"agent_id": self._agent, "user_id": above.user_id, "trace_id": above.trace_id}
        call, refusal = read_request(
            {"tool_name": act.tool, "arguments": act.arguments, "step": act.step, **who}
        )
        call.token_roles, call.parent_id, call.chain = above.token_roles, above.call_id, self._chain
        call.trace_id, call.traceparent, call.run_key = above.trace_id, above.traceparent, act.key
        call.subject_token, call.under_guard = above.subject_token, above.under_guard
        call.under_tool = above.under_tool or bool(above.via)
        return call, refusal
