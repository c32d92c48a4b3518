"""Which tools a person may call from the console, and under which names.

The call itself then passes admission like any other. These rules only keep a person from borrowing more from
an agent than the registry has given the person.
"""

from collections.abc import Iterator
from typing import NamedTuple

from reach_workers.admission import Admission
from reach_workers.catalog.definitions import BUILT_IN_PREFIX, Tool
from reach_workers.gateway.auth import Identity


class Guise(NamedTuple):
    agent: str
    user: str | None  # the person, or nobody: never someone else

    @property
    def key(self) -> str:
        return f"{'you' if self.user else 'nobody'}:{self.agent}"


class Rights:
    def __init__(self, admission: Admission, identity: Identity, admin: bool) -> None:
        self._admission = admission
        self._person, self._roles = identity.person or "", identity.roles
        self._admin = admin

    def guises(self, tool: Tool) -> Iterator[Guise]:
        # The built-in tools read an agent's other results.
        if tool.hidden or tool.name.startswith(BUILT_IN_PREFIX):
            return
        if not (self._admin or self._admission.holds_scope(self._person, self._roles, tool.scope)):
            return
        for user in self._users(tool):
            for agent in [tool.agent] if tool.agent else self._admission.catalog.agents:
                if self._admission.permits(tool, agent, user, self._roles if user else ()):
                    yield Guise(agent, user)

    def may_call(self, tool: Tool) -> bool:
        return any(self.guises(tool))

    def _users(self, tool: Tool) -> list[str | None]:
        # With no user on the call, an admin could approve their own dangerous call, or an agent's for them.
        alone = self._admin and tool.level != "L3" and not tool.agent
        return [self._person, None] if alone else [self._person]
