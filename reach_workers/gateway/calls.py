"""Calls on behalf of an identity, for every door of the gateway."""

import asyncio
from collections.abc import Awaitable

from reach_workers.calls import Call, CallError, OnProgress, Result
from reach_workers.client.session import LedgerClient
from reach_workers.client.tools import search_tools
from reach_workers.client.transport import ToolInfo, Undelivered
from reach_workers.errors import Denied, Unavailable
from reach_workers.gateway.auth import Identity
from reach_workers.ledger.encoding import Owner
from reach_workers.ledger.replies import not_found


class Calls:
    """The methods that give a `Result` raise `Undelivered` when Redis is away."""

    def __init__(self, session: LedgerClient) -> None:
        self._session = session
        self._last_looks: set[asyncio.Task[Result]] = set()

    def make(
        self,
        identity: Identity,
        call: Call,
        refusal: CallError | None = None,
        *,
        wait: float | None = None,
        full: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Awaitable[Result]:
        """The call is recorded under the credential's names, whatever it claimed."""
        objection = identity.objection(call.agent_id, call.user_id)
        call.agent_id, call.token_roles = identity.agent, identity.roles
        call.user_id = identity.user or identity.person or call.user_id
        if objection and not refusal:
            return self._refuse(call, objection)
        return self._session.call(call, refusal, wait=wait, full=full, on_progress=on_progress)

    async def wait(
        self,
        identity: Identity,
        call_id: str,
        seconds: float | None,
        *,
        full: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Result:
        if identity.agent is None:
            return not_found(call_id)
        return await self._session.wait(call_id, identity.owner, seconds, full, on_progress)

    async def cancel(self, identity: Identity, call_id: str, *, full: bool = False) -> Result:
        if identity.agent is None:
            return not_found(call_id)
        return await self._session.cancel(call_id, identity.owner, full)

    async def tools(
        self,
        identity: Identity,
        user: str | None = None,
        *,
        query: str | None = None,
        k: int | None = None,
        group: str | None = None,
    ) -> list[ToolInfo]:
        if objection := identity.objection(None, user):
            raise Denied(objection)
        admission = await self._session.admission()
        user = identity.user or user
        return await search_tools(
            admission, identity.agent, user, identity.roles, query=query, k=k, group=group
        )

    async def last_look(self, owner: Owner, call_id: str, full: bool) -> Result:
        """For a request that a stopping gateway cuts short: the call as it stands."""
        look = asyncio.create_task(self._session.wait(call_id, owner, 0, full))
        self._last_looks.add(look)
        result = await look
        if result.error and result.error.type == "NotFound":
            raise Undelivered(Unavailable("The gateway is stopping."), call_id, "unknown")
        return result

    async def drain(self) -> None:
        if self._last_looks:
            await asyncio.wait(self._last_looks, timeout=2)

    async def _refuse(self, call: Call, objection: str) -> Result:
        try:
            # Only for its labels: without them the audit would not know which arguments to hide.
            (await self._session.admission()).admit(call)
        except Unavailable as error:
            raise Undelivered(error, call.call_id, "no", call) from error
        call.rule, call.approval = "contradicts the credential", None
        return await self._session.call(call, CallError("Forbidden", objection, False))
