"""`reach keys`: API keys for agents and people."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.cli.fleet import operator, with_ledger
from reach_workers.cli.moments import read_moment
from reach_workers.cli.output import AsJson, Styled, print_json, print_table, say
from reach_workers.cli.project import project_settings
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.gateway.auth.key_admin import KeyAdmin
    from reach_workers.store.keys import Kind

app = typer.Typer(help="Make, list and revoke keys for the gateway.", no_args_is_help=True)


@app.command()
def create(
    agent: Annotated[str | None, typer.Option(help="For this agent, to call tools.")] = None,
    person: Annotated[str | None, typer.Option(help="For this person, to approve calls.")] = None,
    expires: Annotated[
        str | None, typer.Option(help="When it ends: a span such as 90d or 12h, or a date (UTC).")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key. Only the key goes to standard output, and it cannot be shown again."""
    if (agent is None) == (person is None):
        raise typer.BadParameter("Give either --agent or --person.")
    kind: Kind = "person" if agent is None else "agent"
    name, settings = (agent or person or "").strip(), project_settings()
    key = _admin(settings).create(kind, name, None if expires is None else read_moment(expires, ahead=True))
    record = _record_of(key, settings)
    if as_json:
        print_json({"key": key, **record})
    else:
        print(key)
        say(f"Key {record['id']} for the {kind} {name}. It is not shown again.", stderr=True)
    if kind == "agent":
        _warn_if_unknown(name, settings)


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """Show every key's id, holder and state."""
    from reach_workers.store import AuditStore

    with AuditStore.open(project_settings()) as store:
        keys = store.keys.list()
    if as_json:
        print_json(keys)
    elif keys:
        print_table(("ID", "KIND", "NAME", "STATE", "CREATED (UTC)", "EXPIRES (UTC)"), map(_row, keys))
    else:
        say("There are no keys. `reach keys create` makes one.")


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="From `reach keys list`; or the key itself.")],
    as_json: AsJson = False,
) -> None:
    """End a key, and the sessions opened with it, on every gateway."""
    settings, key_id = project_settings(), key_id.strip()
    if key_id.startswith("reach_"):
        key_id = _record_of(key_id, settings)["id"]
    record = _admin(settings).revoke(key_id)
    if as_json:
        print_json(record)
    else:
        say(f"Revoked key {record['id']} of the {record['kind']} {record['name']}.")


def _admin(settings: Settings) -> "KeyAdmin":
    from reach_workers.gateway.auth.key_admin import KeyAdmin

    return KeyAdmin(settings, operator(), _warn)


def _record_of(key: str, settings: Settings) -> dict[str, Any]:
    from reach_workers.store import AuditStore

    with AuditStore.open(settings) as store:
        if record := store.keys.find(key):
            return record
    raise ReachError("The key is unknown, expired or revoked.")


def _warn_if_unknown(agent: str, settings: Settings) -> None:
    with suppress(ReachError):
        catalog = with_ledger(settings.redis_url, lambda ledger: ledger.catalog())
        if catalog and agent not in catalog.agents:
            _warn(f"The registry has no agent {agent!r}. Its calls are refused until you add it.")


def _warn(message: str) -> None:
    say(Styled(message, "yellow"), stderr=True)


def _row(key: dict[str, Any]) -> list[object]:
    expired = key["expires_at"] and datetime.fromisoformat(key["expires_at"]) <= datetime.now(UTC)
    state = "revoked" if key["revoked_at"] else "expired" if expired else "valid"
    times = [(key[name] or "never")[:16].replace("T", " ") for name in ("created_at", "expires_at")]
    return [
        key["id"],
        key["kind"],
        key["name"],
        Styled(state, "green" if state == "valid" else "dim"),
        *times,
    ]
