"""Who may do what: `reach keys`, `reach approvals` and `reach console`."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from reach_workers.calls import Result
from reach_workers.cli.common import operator, project_settings, read_time, with_ledger
from reach_workers.cli.output import (
    AsJson,
    Styled,
    json_text,
    print_facts,
    print_json,
    print_table,
    say,
    warn,
)
from reach_workers.errors import ConfigError, Denied, ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.client import PendingApproval, Reach
    from reach_workers.gateway.auth.keys import KeyAdmin
    from reach_workers.store.keys import Kind


keys_app = typer.Typer(help="Make, list and revoke keys for the gateway.", no_args_is_help=True)


@keys_app.command()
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
    key = _key_admin(settings).create(kind, name, None if expires is None else read_time(expires, ahead=True))
    record = _record_of(key, settings)
    if as_json:
        print_json({"key": key, **record})
    else:
        print(key)
        say(f"Key {record['id']} for the {kind} {name}. It is not shown again.", stderr=True)
    if kind == "agent":
        _warn_if_unknown(name, settings)


@keys_app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """Show every key's id, holder and state."""
    from reach_workers.store import AuditStore

    with AuditStore.open(project_settings()) as store:
        keys = store.keys.list()
    if as_json:
        print_json(keys)
    elif keys:
        print_table(("ID", "KIND", "NAME", "STATE", "CREATED (UTC)", "EXPIRES (UTC)"), map(_key_row, keys))
    else:
        say("There are no keys. `reach keys create` makes one.")


@keys_app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="From `reach keys list`; or the key itself.")],
    as_json: AsJson = False,
) -> None:
    """End a key, and the sessions opened with it, on every gateway."""
    settings, key_id = project_settings(), key_id.strip()
    if key_id.startswith("reach_"):
        key_id = _record_of(key_id, settings)["id"]
    record = _key_admin(settings).revoke(key_id)
    if as_json:
        print_json(record)
    else:
        say(f"Revoked key {record['id']} of the {record['kind']} {record['name']}.")


def _key_admin(settings: Settings) -> "KeyAdmin":
    from reach_workers.gateway.auth.keys import KeyAdmin

    return KeyAdmin(settings, operator(), warn)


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
            warn(f"The registry has no agent {agent!r}. Its calls are refused until you add it.")


def _key_row(key: dict[str, Any]) -> list[object]:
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


approvals_app = typer.Typer(
    help="Decide the calls that wait for you. Needs a person's key in REACH_KEY.", no_args_is_help=True
)

CallId = Annotated[str, typer.Argument(metavar="ID", help="The call's id, or its approval_url.")]
Reason = Annotated[str | None, typer.Option(help="For the audit. The model reads that of a rejection.")]


@approvals_app.command("list")
def list_approvals(as_json: AsJson = False) -> None:
    """Show the calls that you may decide, oldest first."""
    with _person_client() as reach:
        waiting = reach.approvals()
    if as_json:
        print_json(waiting)
    elif waiting:
        for call in waiting:
            show_call(call)
    else:
        say("No call is waiting for your decision.")


@approvals_app.command()
def approve(call_id: CallId, reason: Reason = None, as_json: AsJson = False) -> None:
    """Let a call run."""
    result = _decide(call_id, True, reason)
    _report_decision(result, result.error is None, f"Approved: {result.tool_name} may now run.", as_json)


@approvals_app.command()
def reject(call_id: CallId, reason: Reason = None, as_json: AsJson = False) -> None:
    """End a call without running it."""
    result = _decide(call_id, False, reason)
    rejected = result.error is not None and result.error.type == "Rejected"
    _report_decision(result, rejected, f"Rejected: {result.tool_name} did not run.", as_json)


def _person_client() -> "Reach":
    from reach_workers.client import Reach

    if not (key := Settings.load().get("KEY")):
        raise Denied("Set REACH_KEY to a person's key. `reach keys create --person NAME` makes one.")
    return Reach(key=key)


def _decide(id_or_url: str, approved: bool, reason: str | None) -> Result:
    with _person_client() as reach:
        try:
            return (reach.approve if approved else reach.reject)(_call_id(id_or_url), reason)
        except ValueError as error:
            raise ReachError(str(error)) from None


def _call_id(id_or_url: str) -> str:
    """Mail and chat programs add a query or a slash to the links that pass through them."""
    if call_id := urlsplit(id_or_url.strip()).path.rstrip("/").rpartition("/")[2]:
        return call_id
    raise ReachError("Give the call's id or its approval_url. `reach approvals list` shows the ids.")


def _report_decision(result: Result, as_wanted: bool, note: str, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    if result.error and not as_wanted:
        raise ReachError(result.error.message)
    if not as_json:
        say(note)


def show_call(call: "PendingApproval") -> None:
    from reach_workers.console.formatting import spelled_out
    from reach_workers.file import size_text

    say(Styled(call.call_id, "bold"), "  ", Styled(call.tool_name, "bold"), " ", call.level)
    facts = {
        "by": spelled_out(" for ".join(filter(None, (call.agent_id, call.user_id)))),
        "arguments": spelled_out(json_text(call.arguments)),
        "files": spelled_out(
            ", ".join(f"{each.name} ({each.type}, {size_text(each.size)})" for each in call.files)
        ),
        "warning": " ".join(call.file_problems),
        "why": spelled_out(" ".join(call.reasons)),
        "expires": call.expires_at,
        "note": call.outdated and "The tool has changed since, so this call cannot run.",
    }
    print_facts(facts.items())


def console() -> None:
    """Print a one-time link that signs you in to the console."""
    print(sign_in_link(Settings.load()))
    say("It signs you in as an admin, once, within 10 minutes.", stderr=True)


def sign_in_link(settings: Settings) -> str:
    from reach_workers.client.reach import local_gateway_file
    from reach_workers.gateway.signing import SignInLinks

    redis_url, local = settings.redis_url, local_gateway_file(settings)
    url = settings.get("PUBLIC_URL") or (local.read_text() if local.exists() else None)
    if not url:
        raise ConfigError("Set REACH_PUBLIC_URL to the gateway's address, or run `reach up` in this folder.")
    return with_ledger(
        redis_url, lambda ledger: SignInLinks(ledger, settings.secret_key).make(url, operator())
    )
