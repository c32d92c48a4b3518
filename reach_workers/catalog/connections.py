"""How an upstream gets each user's own credential."""

from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from urllib.parse import quote, urlencode

import msgspec

from reach_workers.catalog.definitions import Definition, UserAuthKind

# Stands in for an agent where a worker asks an MCP server for its tools, which it does for no caller.
LISTING_AGENT = "reach.discovery"


class AccountProvider(Definition, frozen=True, kw_only=True, dict=True):
    """An upstream's `auth`, where that is per user. Workers store it, encrypted, for the gateway."""

    upstream: str
    kind: UserAuthKind
    address: str  # where tokens are sent: an origin, or the command of an MCP server
    team: str = ""
    is_mcp: bool = False
    mcp_url: str | None = None
    takes_pair: bool = False  # the token is "user:password"
    authorization_url: str | None = None  # without it, the MCP server is asked
    token_url: str | None = None
    revocation_url: str | None = None
    client_id: str | None = None
    credential_env: str | None = None
    client_secret: str | None = None  # the value of `credential_env`, once a worker has read it
    scopes: tuple[str, ...] = ()
    audience: str | None = None
    resource: str | None = None

    @cached_property
    def id(self) -> str:
        """A connection is tied to this, so that no edit of the registry can send its tokens elsewhere."""
        places = (self.address, self.mcp_url, self.token_url, self.revocation_url, self.client_id)
        return sha256(msgspec.json.encode((self.team, self.upstream, self.kind, *places))).hexdigest()[:32]


def connect_path(upstream: str, user: str, agents: Iterable[str]) -> str:
    """The console's page on which `user` connects, and allows these agents."""
    query = urlencode({"user": user, "agent": sorted(agents)}, doseq=True)
    return f"/connect/{quote(upstream)}?{query}"
