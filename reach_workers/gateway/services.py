"""What the HTTP API, the MCP server and the console share: who is asking, their calls, and approvals."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from multiprocessing import parent_process
from typing import TypeVar

import msgspec
from starlette.requests import HTTPConnection

from reach_workers.admission import Admission
from reach_workers.calls import Call, CallError, OnProgress, Result
from reach_workers.catalog.definitions import Catalog
from reach_workers.client.redis_transport import EventAccess
from reach_workers.client.session import LedgerClient
from reach_workers.client.tools import search_tools
from reach_workers.client.transport import PendingApproval, ToolInfo, Undelivered
from reach_workers.connections.accounts import Accounts
from reach_workers.connections.subject_tokens import seal_subject_token
from reach_workers.errors import ConfigError, Denied, Unavailable
from reach_workers.events import Event
from reach_workers.file_store import FileStore
from reach_workers.gateway.auth import Identity
from reach_workers.gateway.auth.keys import KeyIndex
from reach_workers.gateway.auth.single_sign_on import SingleSignOn
from reach_workers.gateway.auth.tokens import TokenVerifier
from reach_workers.gateway.http_io import Headers, HttpProblem, bearer
from reach_workers.ledger import AwaitingCall
from reach_workers.ledger.chats import Chats
from reach_workers.ledger.fleet import FleetIdentity
from reach_workers.ledger.gateway_state import SignIns
from reach_workers.ledger.operations import Decision
from reach_workers.ledger.replies import not_found
from reach_workers.ledger.teams import expect_names, has_keeper
from reach_workers.logs import log
from reach_workers.results.audit import mask_arguments, safe_reasons
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.keyring import Keyring
from reach_workers.store.tables import iso_time, json_value, now_ms

T = TypeVar("T")

_ANNOUNCE_SECONDS = 5

MAX_REASON_CHARS = 1000
_PAGE_SIZE = 100
_WHO_DECIDES = {
    "user": "the user that it is made for, or an admin",
    "approvers": "one of the tool's approvers other than its user, or an admin",
    "admin": "an admin other than its user",
}


class Services:
    """Reads every setting at once, so that a wrong one fails at the start. Usable within `running()`."""

    session: LedgerClient
    keys: KeyIndex
    calls: "Calls"
    approvals: "Approvals"
    events: EventAccess
    sign_ins: SignIns
    chats: Chats
    files: FileStore

    def __init__(self, settings: Settings, public_url: str) -> None:
        self.settings = settings
        self.public_url = public_url
        self.secret_key = settings.secret_key
        self._redis_url = settings.redis_url
        self._database_url = settings.database_url
        self.fleet = FleetIdentity.of(settings, self.secret_key)
        FileStore(settings)  # refuses a wrong REACH_FILES_URL
        self.tokens = TokenVerifier.from_settings(settings)
        self.single_sign_on = SingleSignOn.from_settings(settings, self.tokens, public_url)
        # The same token must give the same text, by which workers remember what they got for it.
        self._seal = lru_cache(4096)(partial(seal_subject_token, Keyring(self.secret_key)))
        self._store: AuditStore | None = None
        self._opening = threading.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.keys = KeyIndex(self._redis_url, self._database_url, self.secret_key, self.store)
        self.session = LedgerClient(self._redis_url, self.public_url, self._hold_for_names)
        self.calls = Calls(self.session)
        self.files = FileStore(self.settings, self.session.ledger)
        self.approvals = Approvals(self.session, self.files)
        self.events = EventAccess(self._redis_url, self.session.admission)
        self.sign_ins = SignIns(self._redis_url)
        self.chats = Chats(self._redis_url)
        ours = asyncio.Event()
        tasks = [asyncio.create_task(self.keys.run(ours)), asyncio.create_task(self._announce(ours))]
        tasks.append(asyncio.create_task(self.files.keep_sweeping()))  # the workers may be scaled to zero
        try:
            await self.keys.catch_up()
            log("gateway_ready", "The gateway is taking requests.")
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.calls.drain()
            await self.events.close()
            await self.sign_ins.close()
            await self.chats.close()
            await self.session.close()

    def authenticate(self, headers: Headers) -> Awaitable[Identity]:
        """Raises `Unauthenticated`, or `Unavailable` when there is no way to tell."""
        credential = bearer(headers)
        is_jwt = "." in credential
        return self._identify_token(credential) if is_jwt and self.tokens else self.keys.identify(credential)

    async def _identify_token(self, token: str) -> Identity:
        assert self.tokens
        identity = await self.tokens.identify(token)
        if not (identity.agent and identity.user):
            return identity
        return msgspec.structs.replace(
            identity, subject_token=self._seal(token, identity.agent, identity.user)
        )

    async def accounts(self) -> Accounts:
        return Accounts((await asyncio.to_thread(self.store)).connections, self.session.ledger)

    def store(self) -> AuditStore:
        """Blocks. It opens on first use, since the gateway must start while the database is away."""
        with self._opening:
            self._store = self._store or AuditStore(self._database_url, *self.settings.secret_keys)
            return self._store

    async def is_admin(self, identity: Identity, team: str = "") -> bool:
        """Of the whole fleet, or else of this team. Raises `Denied` for an agent."""
        person = await self.approvals.person(identity)
        return identity.operator or (await self.session.admission()).is_admin(person, team)

    async def teams_run_by(self, identity: Identity) -> tuple[str, ...]:
        """The teams whose own registries make this person an admin. Raises `Denied` for an agent."""
        return (await self.session.admission()).teams_run_by(await self.approvals.person(identity))

    async def read_audit(self, identity: Identity, read: Callable[[AuditStore], T]) -> T:
        """A team's admin reads only that team's rows."""
        if await self.is_admin(identity):
            return await asyncio.to_thread(lambda: read(self.store()))
        if not (teams := await self.teams_run_by(identity)):
            raise Denied("Only an admin may read the audit.")
        return await asyncio.to_thread(lambda: read(self.store().of_teams(teams)))

    async def _hold_for_names(self, catalog: Catalog) -> None:
        """A team's worker has no database, so one that is alone on an emptied Redis takes any name."""
        if not any(catalog.teams) or await has_keeper(self.session.ledger):
            return
        with suppress(Unavailable):  # a database that is away may hold some
            if "reach:owners" not in await asyncio.to_thread(lambda: self.store().recovery.load()):
                return
        await expect_names(self.session.ledger)

    async def _announce(self, ours: asyncio.Event) -> None:
        """Tells workers where approval links lead. It repeats, because Redis may have been emptied.

        Redis may also have been away at the start, so `ours` is set once it proves to be this fleet's.
        """
        try:
            while True:
                with suppress(Unavailable):
                    if not ours.is_set():
                        await self.fleet.check()
                        ours.set()
                    await self.session.ledger.announce_public_url(self.public_url)
                await asyncio.sleep(_ANNOUNCE_SECONDS if ours.is_set() else 0.2)
        except ConfigError as error:
            log("gateway_refused", str(error), logging.ERROR)
            os.kill(
                parent.pid if (parent := parent_process()) and parent.pid else os.getpid(), signal.SIGTERM
            )


def services_of(request: HTTPConnection) -> Services:
    services: Services = request.app.state.services
    return services


class Calls:
    """Calls on behalf of an identity. Methods that give a `Result` raise `Undelivered` if Redis is down."""

    def __init__(self, session: LedgerClient) -> None:
        self._session = session
        self._final_reads: set[asyncio.Task[Result]] = set()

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
        mismatch = identity.mismatch(call.agent_id, call.user_id)
        call.agent_id, call.token_roles = identity.agent, identity.roles
        call.subject_token = identity.subject_token
        call.user_id = identity.user or identity.person or call.user_id
        if mismatch and not refusal:
            return self._refuse(call, mismatch)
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
        if mismatch := identity.mismatch(None, user):
            raise Denied(mismatch)
        admission = await self._session.admission()
        user = identity.user or user
        return await search_tools(
            admission, identity.agent, user, identity.roles, query=query, k=k, group=group
        )

    async def unless_stopping(
        self, work: Awaitable[Result], identity: Identity, call_id: str, full: bool
    ) -> Result:
        """The result of `work` or, if the gateway is told to stop meanwhile, the call as it stands."""
        try:
            return await work
        except asyncio.CancelledError:  # only a stopping server cancels a request, and it would answer 500
            look = asyncio.create_task(self._session.wait(call_id, identity.owner, 0, full))
        self._final_reads.add(look)
        result = await look
        if result.error and result.error.type == "NotFound":
            raise Undelivered(Unavailable("The gateway is stopping."), call_id, "unknown")
        return result

    async def drain(self) -> None:
        """Lets `unless_stopping` finish before the connection to Redis closes."""
        if self._final_reads:
            await asyncio.wait(self._final_reads, timeout=2)

    async def _refuse(self, call: Call, mismatch: str) -> Result:
        try:
            # Admission marks which arguments are sensitive, and the audit needs that to mask them.
            (await self._session.admission()).admit(call)
        except Unavailable as error:
            raise Undelivered(error, call.call_id, "no", call) from error
        call.rule, call.approval = "contradicts the credential", None
        return await self._session.call(call, CallError("Forbidden", mismatch, False))


class Approvals:
    """Seeing and deciding calls. Raises `Denied`, or `HttpProblem` for one that awaits no decision."""

    def __init__(self, session: LedgerClient, files: FileStore) -> None:
        self._session = session
        self._ledger = session.ledger
        self._files = files

    async def person(self, identity: Identity) -> str:
        if identity.person is None:
            raise Denied("This takes a person's key or token, and this one is an agent's.")
        if identity.client:
            agent = (await self._session.admission()).catalog.agents.get(identity.client)
            # Only the platform's count, or a team could lock everyone out by the name of its agent.
            if agent and not agent.team:
                raise Denied("This token was issued to a client that the registry lists as an agent.")
        return identity.person

    async def waiting(self, identity: Identity, page: int = 0) -> tuple[list[PendingApproval], int | None]:
        """What this person may decide, oldest first, and the page to go on from."""
        person, admission = await self.person(identity), await self._session.admission()
        found: list[PendingApproval] = []
        while parked := await self._ledger.parked_page(page):
            if len(found) >= _PAGE_SIZE:
                return found, page
            mine = (each for each in parked if may_decide(admission, each.call, person, identity))
            found += await asyncio.gather(*(self.describe(each, admission) for each in mine))
            page += 1
        return found, None

    async def awaiting(self, identity: Identity, call_id: str) -> AwaitingCall | None:
        """The call, if it awaits a decision."""
        person, admission = await self.person(identity), await self._session.admission()
        parked = await self._ledger.parked(call_id)
        if parked and not may_decide(admission, parked.call, person, identity):
            raise Denied(
                f"You may not decide this call. It needs {_WHO_DECIDES[parked.call.approval or 'admin']}."
            )
        return parked

    async def get(self, identity: Identity, call_id: str) -> PendingApproval:
        return await self.describe(await self._require(identity, call_id), await self._session.admission())

    async def describe(self, parked: AwaitingCall, admission: Admission) -> PendingApproval:
        files, problems = await self._files.given_to(parked.call)
        return msgspec.structs.replace(_as_pending(parked, admission), files=files, file_problems=problems)

    async def decide(self, identity: Identity, call_id: str, approve: bool, reason: str | None) -> Result:
        """The call as the decision leaves it. Its data is for the agent alone."""
        try:
            parked = await self._require(identity, call_id)
        except Denied as denial:
            await self._record_attempt(identity, call_id, denial)
            raise
        person, reason = await self.person(identity), (reason or "").strip() or None
        masked = json_value(mask_arguments(parked.call.arguments, parked.call.sensitive))
        record = Decision(
            call=msgspec.structs.replace(parked.call, arguments=masked, reasons=safe_reasons(parked.call)),
            asked_at=parked.asked_at,
            person=person,
            approved=approve,
            reason=reason,
            at=now_ms(),
        )
        counted, result = await self._ledger.decide(call_id, person, approve, reason, record)
        if not counted or not result:
            raise not_waiting(call_id, result)
        return msgspec.structs.replace(result, data=None, summary=None)

    async def _require(self, identity: Identity, call_id: str) -> AwaitingCall:
        if parked := await self.awaiting(identity, call_id):
            return parked
        raise not_waiting(call_id, (await self._ledger.look([call_id]))[0])

    async def _record_attempt(self, identity: Identity, call_id: str, denial: Denied) -> None:
        """Audits a refused decision. Only for a call that waits, made-up ids cannot fill it."""
        if parked := await self._ledger.parked(call_id):
            actor = identity.person or f"agent:{identity.agent}"
            detail = {"call_id": call_id, "reason": str(denial)}
            event = Event(event="decision_refused", actor=actor, detail=detail, team=parked.call.team)
            await self._ledger.record(event)


def may_decide(admission: Admission, call: Call, person: str, identity: Identity) -> bool:
    if identity.operator:
        return call.approval != "admin" or call.user_id != person
    return admission.may_decide(call, person, identity.roles)


def not_waiting(call_id: str, result: Result | None) -> HttpProblem:
    if result is None:
        return HttpProblem(404, "NotFound", "No call with this id awaits approval.", call_id)
    kind = result.error.type if result.error else None
    fates = {"Expired": "has expired", "Cancelled": "was cancelled", "Rejected": "was rejected already"}
    fate = fates.get(kind or "", "was decided already, or needed no decision")
    return HttpProblem(409, "Conflict", f"This call no longer awaits approval: it {fate}.", call_id)


def _as_pending(parked: AwaitingCall, admission: Admission) -> PendingApproval:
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
        reasons=call.reasons,
        asked_at=iso_time(parked.asked_at) or "",
        expires_at=iso_time(parked.expires_at) or "",
        outdated=tool is None or not tool.is_version(call.digest),
    )
