"""`reach connections`: users' own tokens, for an admin who has the database and the secret key."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from reach_workers.cli.common import operator, project_settings, with_ledger
from reach_workers.cli.output import AsJson, print_json, print_table, say
from reach_workers.errors import ReachError

if TYPE_CHECKING:
    from reach_workers.connections.accounts import ConnectionInfo
    from reach_workers.ledger import Ledger
    from reach_workers.store.connections import Tokens

app = typer.Typer(help="Store, list and revoke users' own tokens for upstreams.", no_args_is_help=True)

Upstream = Annotated[str, typer.Argument(metavar="UPSTREAM", help="Its name in the registry.")]
_MAX_INPUT_BYTES = 1 << 16


@app.command("set")
def set_connection(
    upstream: Upstream,
    user: Annotated[str, typer.Option(help="Whose token it is.")],
    agent: Annotated[list[str], typer.Option(help="An agent that may use it. Repeat this for more.")],
    as_json: AsJson = False,
) -> None:
    """Store a user's token from standard input: the token alone, or an OAuth server's JSON answer."""
    from reach_workers.connections.accounts import Accounts
    from reach_workers.store import AuditStore

    settings, tokens = project_settings(), _read_tokens()
    user, agents = user.strip(), frozenset(each.strip() for each in agent)

    async def store_it(ledger: "Ledger") -> "ConnectionInfo":
        accounts = Accounts(store.connections, ledger)
        provider = await accounts.provider(upstream, user, agents)
        return await accounts.set(provider, user, agents, tokens, operator())

    with AuditStore.open(settings) as store:
        stored = with_ledger(settings.redis_url, store_it)
    if as_json:
        print_json(stored)
    else:
        say(f"Connected {user} to {upstream}, for {', '.join(stored.agents)}.")


@app.command("list")
def list_them(
    upstream: Annotated[
        str | None, typer.Argument(metavar="UPSTREAM", help="Only those to this one.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who has connected to what, and for which agents."""
    from reach_workers.connections.accounts import list_connections
    from reach_workers.store import AuditStore

    with AuditStore.open(project_settings()) as store:
        found = list_connections(store.connections, upstream, user)
    if as_json:
        print_json(found)
    elif found:
        print_table(("UPSTREAM", "USER", "AGENTS", "STATE", "SINCE (UTC)"), map(_row, found))
    else:
        say("There is no such connection." if upstream or user else "Nobody has connected an account.")


@app.command()
def revoke(
    upstream: Upstream,
    user: Annotated[str | None, typer.Option(help="Only this user's. Without it, everyone's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Delete tokens, and tell their provider where it can be told."""
    from reach_workers.connections.accounts import revoke_connections
    from reach_workers.store import AuditStore

    with AuditStore.open(project_settings()) as store:
        result = revoke_connections(store.connections, upstream, user and user.strip(), operator())
    if not result.revoked:
        raise ReachError("There is no such connection. `reach connections list` shows them.")
    if as_json:
        print_json(result)
    else:
        say(f"Revoked: {result.revoked:,}. Confirmed by the provider: {result.provider_told:,}.")


@app.command()
def reencrypt() -> None:
    """Move every connection to the present secret key, after you have replaced it."""
    from reach_workers.store import AuditStore

    with AuditStore.open(project_settings()) as store:
        moved = store.connections.reencrypt()
    say(f"Moved to the present key: {moved:,}. No connection needs an old one now.")


def _read_tokens() -> "Tokens":
    from json import detect_encoding

    import msgspec

    from reach_workers.connections.oauth import TokenAnswer, new_tokens

    if sys.stdin.isatty():
        return new_tokens(typer.prompt("Token", hide_input=True).strip())
    raw = sys.stdin.buffer.read(_MAX_INPUT_BYTES)
    try:
        text = raw.decode(detect_encoding(raw)).strip()
        if not text.startswith("{"):
            return new_tokens(text)
        answer = msgspec.json.decode(text, type=TokenAnswer, strict=False)
    except ValueError:
        raise ReachError("Standard input must hold a token, or JSON with an `access_token`.") from None
    return new_tokens(answer.access_token, answer.refresh_token, answer.expires_in)


def _row(connection: "ConnectionInfo") -> list[object]:
    since = (connection.connected_at or "")[:16].replace("T", " ")
    return [connection.upstream, connection.user, ", ".join(connection.agents), connection.state, since]
