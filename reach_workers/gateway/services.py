"""What the routes of one gateway process share."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from starlette.requests import HTTPConnection

from reach_workers.client.redis_transport import EventAccess
from reach_workers.client.session import LedgerClient
from reach_workers.errors import Denied, Unavailable
from reach_workers.gateway.approvals import Approvals
from reach_workers.gateway.auth import Authenticator, Identity
from reach_workers.gateway.auth.keys import KeyIndex
from reach_workers.gateway.auth.single_sign_on import SingleSignOn
from reach_workers.gateway.auth.tokens import TokenVerifier
from reach_workers.gateway.calls import Calls
from reach_workers.ledger.gateway_state import SignIns
from reach_workers.logs import log
from reach_workers.settings import Settings
from reach_workers.store import AuditStore

T = TypeVar("T")

_ANNOUNCE_SECONDS = 5


class Services:
    """Reads every setting at once, so that a wrong one fails at the start. Usable within `running()`."""

    session: LedgerClient
    authenticator: Authenticator
    calls: Calls
    approvals: Approvals
    events: EventAccess
    sign_ins: SignIns

    def __init__(self, settings: Settings, public_url: str) -> None:
        self.settings = settings
        self.public_url = public_url
        self.secret_key = settings.secret_key
        self._redis_url = settings.redis_url
        self._database_url = settings.database_url
        self.tokens = TokenVerifier.from_settings(settings)
        self.single_sign_on = SingleSignOn.from_settings(settings, self.tokens, public_url)
        self._store: AuditStore | None = None
        self._opening = threading.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        keys = KeyIndex(self._redis_url, self._database_url, self.secret_key, self.store)
        self.session = LedgerClient(self._redis_url, self.public_url)
        self.authenticator = Authenticator(keys, self.tokens)
        self.calls = Calls(self.session)
        self.approvals = Approvals(self.session)
        self.events = EventAccess(self._redis_url, self.session.admission)
        self.sign_ins = SignIns(self._redis_url)
        tasks = [asyncio.create_task(keys.run()), asyncio.create_task(self._announce())]
        try:
            await keys.catch_up()
            log("gateway_ready", "The gateway is taking requests.")
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.calls.drain()
            await self.events.close()
            await self.sign_ins.close()
            await self.session.close()

    def store(self) -> AuditStore:
        """Blocks. It opens on first use, since the gateway must start while the database is away."""
        with self._opening:
            self._store = self._store or AuditStore(self._database_url, self.secret_key)
            return self._store

    async def is_admin(self, identity: Identity) -> bool:
        """Raises `Denied` for an agent."""
        person = await self.approvals.person(identity)
        return identity.operator or (await self.session.admission()).is_admin(person)

    async def read_audit(self, identity: Identity, read: Callable[[AuditStore], T]) -> T:
        if not await self.is_admin(identity):
            raise Denied("Only an admin may read the audit.")
        return await asyncio.to_thread(lambda: read(self.store()))

    async def _announce(self) -> None:
        """Again and again, because Redis may have been emptied."""
        while True:
            with suppress(Unavailable):
                await self.session.ledger.announce_public_url(self.public_url)
            await asyncio.sleep(_ANNOUNCE_SECONDS)


def services_of(request: HTTPConnection) -> Services:
    services: Services = request.app.state.services
    return services
