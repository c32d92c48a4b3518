"""Seeing and deciding parked calls, for the API and the pages alike."""

import msgspec

from reach_workers.admission import Admission
from reach_workers.calls import Call, Result
from reach_workers.client.session import LedgerClient
from reach_workers.client.transport import PendingApproval
from reach_workers.errors import Denied
from reach_workers.events import Event
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.problems import Problem
from reach_workers.ledger import AwaitingCall
from reach_workers.store.rows import iso_time

MAX_REASON_CHARS = 1000
_ENOUGH = 100
_WHO_DECIDES = {
    "user": "the user that it is made for, or an admin",
    "approvers": "one of the tool's approvers other than its user, or an admin",
    "admin": "an admin other than its user",
}


class Approvals:
    """Raises `Denied`, or a `Problem` for a call that does not await a decision."""

    def __init__(self, session: LedgerClient) -> None:
        self._session = session
        self._ledger = session.ledger

    async def person(self, identity: Identity) -> str:
        if identity.person is None:
            raise Denied("This takes a person's key or token, and this one is an agent's.")
        if identity.client and identity.client in (await self._session.admission()).catalog.agents:
            raise Denied("This token was issued to a client that the registry lists as an agent.")
        return identity.person

    async def waiting(self, identity: Identity, page: int = 0) -> tuple[list[PendingApproval], int | None]:
        """What this person may decide, oldest first, and the page to go on from."""
        person, admission = await self.person(identity), await self._session.admission()
        found: list[PendingApproval] = []
        while parked := await self._ledger.parked_page(page):
            if len(found) >= _ENOUGH:
                return found, page
            mine = (each for each in parked if _may_decide(admission, each.call, person, identity))
            found += (_shown(each, admission) for each in mine)
            page += 1
        return found, None

    async def get(self, identity: Identity, call_id: str) -> PendingApproval:
        person, admission = await self.person(identity), await self._session.admission()
        parked = await self._ledger.parked(call_id)
        if not parked:
            raise _not_waiting(call_id, (await self._ledger.look([call_id]))[0])
        if not _may_decide(admission, parked.call, person, identity):
            raise Denied(
                f"You may not decide this call. It needs {_WHO_DECIDES[parked.call.approval or 'admin']}."
            )
        return _shown(parked, admission)

    async def decide(self, identity: Identity, call_id: str, approve: bool, reason: str | None) -> Result:
        """The call as the decision leaves it. Its data is for the agent alone."""
        try:
            await self.get(identity, call_id)
        except Denied as denial:
            await self._record_attempt(identity, call_id, denial)
            raise
        reason = (reason or "").strip() or None
        counted, result = await self._ledger.decide(call_id, await self.person(identity), approve, reason)
        if not counted or not result:
            raise _not_waiting(call_id, result)
        return msgspec.structs.replace(result, data=None, summary=None)

    async def _record_attempt(self, identity: Identity, call_id: str, denial: Denied) -> None:
        """Only for a call that waits, so that made-up ids cannot fill the audit."""
        if await self._ledger.parked(call_id):
            actor = identity.person or f"agent:{identity.agent}"
            detail = {"call_id": call_id, "reason": str(denial)}
            await self._ledger.record(Event(event="decision_refused", actor=actor, detail=detail))


def _may_decide(admission: Admission, call: Call, person: str, identity: Identity) -> bool:
    if identity.operator:
        return call.approval != "admin" or call.user_id != person
    return admission.may_decide(call, person, identity.roles)


def _not_waiting(call_id: str, result: Result | None) -> Problem:
    if result is None:
        return Problem(404, "NotFound", "No call with this id awaits approval.", call_id)
    kind = result.error.type if result.error else None
    fates = {"Expired": "has expired", "Cancelled": "was cancelled", "Rejected": "was rejected already"}
    fate = fates.get(kind or "", "was decided already, or needed no decision")
    return Problem(409, "Conflict", f"This call no longer awaits approval: it {fate}.", call_id)


def _shown(parked: AwaitingCall, admission: Admission) -> PendingApproval:
    call = parked.call
    tool = admission.find(call.tool_name)
    return PendingApproval(
        call_id=call.call_id,
        tool_name=call.tool_name,
        description=tool.description if tool else "",
        level=tool.level if tool else None,
        arguments=call.arguments,
        agent_id=call.agent_id or "",
        user_id=call.user_id,
        trace_id=call.trace_id,
        rule=call.rule,
        asked_at=iso_time(parked.asked_at) or "",
        expires_at=iso_time(parked.expires_at) or "",
        outdated=tool is None or tool.digest != call.digest,
    )
