"""Who is asking. An `Identity` comes from an API key (`keys`), a JWT (`tokens`) or `single_sign_on`."""

from msgspec import Struct

from reach_workers.admission.errors import quoted
from reach_workers.errors import Denied
from reach_workers.ledger.encoding import Owner


class Unauthenticated(Denied):
    """There is no credential, or it is not valid."""


class Identity(Struct, frozen=True, kw_only=True):
    """An agent, which calls, or a person, who decides. No credential is both."""

    agent: str | None = None
    user: str | None = None  # the only user that the agent may act for
    person: str | None = None
    roles: tuple[str, ...] = ()  # of the user or person, from a token
    operator: bool = False  # signed in with a one-time link, and so counts as an admin
    key_id: str | None = None
    client: str | None = None  # the application that a token was issued to
    subject_token: str | None = None  # the token itself, encrypted, if it is an agent's for a user
    expires_at: float = float("inf")  # seconds since 1970

    @property
    def owner(self) -> Owner:
        """Whose calls the holder may read and cancel."""
        if self.agent is None:
            raise Denied(self.mismatch(None, None))
        return Owner(self.agent, self.user)

    def mismatch(self, agent_id: str | None, user_id: str | None) -> str | None:
        """Why the holder may not act as this agent and user, if it may not. None means its own."""
        if self.agent is None:
            return "This credential is a person's. Calling tools takes an agent's key or token."
        if agent_id is not None and agent_id != self.agent:
            return f"This credential is for the agent {quoted(self.agent)}, not {quoted(agent_id)}."
        if user_id is not None and self.user is not None and user_id != self.user:
            return f"This token is for the user {quoted(self.user)}, not {quoted(user_id)}."
        return None
