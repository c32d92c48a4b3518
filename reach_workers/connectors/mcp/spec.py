"""The connector settings of MCP upstreams: what the registry hands to the sandbox."""

from reach_workers.catalog.definitions import Definition
from reach_workers.connectors.http.spec import Server


class InstalledPackage(Definition, frozen=True, kw_only=True):
    """Where the package of an `npx` or `uvx` command is. The paths start in the project folder."""

    folder: str
    programs: str  # the folder that has them
    interpreter: str


class StdioServer(Definition, frozen=True, kw_only=True):
    """`SandboxSpec.config` of a server on stdio."""

    command: tuple[str, ...]
    env: dict[str, str]
    secrets: dict[str, str]  # variable -> alias
    token_env: str | None = None  # the variable that gets the user's own token
    package: InstalledPackage | None = None


class RemoteServer(Definition, frozen=True, kw_only=True):
    """`SandboxSpec.config` of a server over HTTP."""

    url: str
    transport: str  # "http", or the older "sse"
    server: Server
