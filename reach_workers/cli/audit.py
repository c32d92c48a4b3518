"""`reach audit`: search, export and verify the record."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from reach_workers import calls
from reach_workers.cli.common import TIME_FORMS, read_time, with_ledger
from reach_workers.cli.output import (
    AsJson,
    Styled,
    counted,
    json_text,
    print_facts,
    print_json,
    print_table,
    say,
)
from reach_workers.errors import ConfigError, Denied, ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.store import AuditStore, Filters

app = typer.Typer(help="Search, export and verify the audit.", no_args_is_help=True)

Tool = Annotated[str | None, typer.Option(help="Only this tool.")]
Agent = Annotated[str | None, typer.Option(help="Only this agent.")]
User = Annotated[str | None, typer.Option(help="Only this user.")]
Call = Annotated[str | None, typer.Option(help="Only this call id.")]
Kind = Annotated[str | None, typer.Option(help="Only this event, such as finished or approved.")]
Status = Annotated[str | None, typer.Option(help="Only success, or only error.")]
Error = Annotated[str | None, typer.Option(help="Only this error type, such as Forbidden.")]
Team = Annotated[str | None, typer.Option(help="Only what this team owns or calls.")]
Since = Annotated[str | None, typer.Option(help=f"From this time on: {TIME_FORMS}.")]
Until = Annotated[str | None, typer.Option(help="Up to this time.")]


@app.command("list")
def list_events(
    tool: Tool = None,
    agent: Agent = None,
    user: User = None,
    call: Call = None,
    event: Kind = None,
    status: Status = None,
    error: Error = None,
    since: Since = None,
    until: Until = None,
    team: Team = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many events.")] = 50,
    before: Annotated[int | None, typer.Option(metavar="ROW", help="Continue after this row.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the latest events, newest first."""
    filters = read_filters(tool, agent, user, call, event, status, error, since, until, team)
    with open_audit() as store:
        events = store.search(filters, before, limit)
    if as_json:
        print_json(events)
    elif events:
        columns = ("ROW", "TIME (UTC)", "EVENT", "TOOL", "BY", "OUTCOME", "TRACE")
        print_table(columns, map(_listed, events))
    else:
        say("No events match.")


@app.command()
def trace(
    trace_id: Annotated[str, typer.Argument(metavar="ID", help="A trace id, or the id of one of its calls.")],
    as_json: AsJson = False,
) -> None:
    """Show everything that happened in one trace, in order."""
    from reach_workers.store import Filters

    with open_audit() as store:
        events = store.trace(trace_id.strip())
        if not events and (of_call := store.search(Filters(call_id=trace_id.strip()), limit=1)):
            events = store.trace(of_call[0]["trace_id"])
    if not events:
        raise ReachError(f"The audit has no trace or call {trace_id}. `reach audit list` shows recent ones.")
    if as_json:
        print_json(events)
        return
    say(Styled(f"Trace {events[0]['trace_id']}", "bold"), f", from {events[0]['time']}")
    for event in events:
        _show_step(event, events[0]["at"])


@app.command()
def export(
    tool: Tool = None,
    agent: Agent = None,
    user: User = None,
    call: Call = None,
    event: Kind = None,
    status: Status = None,
    error: Error = None,
    since: Since = None,
    until: Until = None,
    team: Team = None,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Write events to standard output as JSON Lines, oldest first."""
    filters = read_filters(tool, agent, user, call, event, status, error, since, until, team)
    with open_audit() as store:
        sys.stdout.buffer.writelines(f"{json_text(each)}\n".encode() for each in store.export(filters))
    sys.stdout.buffer.flush()


@app.command()
def verify(
    anchor: Annotated[str | None, typer.Option(help="An anchor that an earlier run printed.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check that no row was edited, removed or reordered."""
    with open_audit() as store:
        report = store.verify(anchor)
    if as_json:
        print_json(report)
    if not report["ok"]:
        raise ReachError(
            "\n".join(["The audit does not verify.", *(p["message"] for p in report["problems"])])
        )
    if not as_json:
        say(Styled("The audit is intact", "green"), f": {counted(report['rows'], 'row')}.")
        if report["anchor"]:
            say(f"Anchor: {report['anchor']}")
            say("Keep it away from this database, and pass it to a later run with --anchor.")


@app.command()
def reveal(call_id: str, as_json: AsJson = False) -> None:
    """Show a call's unmasked arguments. Needs an admin's key in REACH_KEY, and is itself audited."""
    with open_audit() as store:
        revealed = store.reveal(call_id.strip(), admin_name(store, "read unmasked arguments"))
    if revealed is None:
        raise ReachError(f"The audit has no call {call_id}.")
    print_json(revealed if as_json else revealed["arguments"])


def open_audit() -> "AuditStore":
    from reach_workers.store import AuditStore

    settings = Settings.load()
    # In the wrong folder, a new and empty audit would pass for an intact one.
    if not settings.get("DATABASE_URL") and not (settings.home / "reach.db").exists():
        raise ConfigError(
            "There is no audit here. Go to the folder of `reach up`, or set REACH_DATABASE_URL."
        )
    return AuditStore.open(settings)


def admin_name(store: "AuditStore", deed: str) -> str:
    """Whose key is in REACH_KEY. Raises `Denied` unless that is an admin's."""
    settings = Settings.load()
    key = settings.get("KEY")
    if not key:
        raise Denied("Set REACH_KEY to an admin's key. `reach keys create --person NAME` makes one.")
    record = store.keys.find(key)
    if not record:
        raise Denied("The key in REACH_KEY is unknown, expired or revoked.")
    catalog = with_ledger(settings.redis_url, lambda ledger: ledger.catalog())
    if catalog is None:
        raise ReachError("No worker has published the registry, which says who is an admin. Start one.")
    person = catalog.team("").people.get(record["name"]) if record["kind"] == "person" else None
    if not (person and person.admin):
        raise Denied(f"Only an admin may {deed}, and {record['name']} is not one.")
    return str(record["name"])


def read_filters(*options: str | None) -> "Filters":
    from reach_workers.store import Filters

    tool, agent, user, call, event, status, error, since, until, team = options
    return Filters(
        tool_name=tool,
        agent_id=agent,
        user_id=user,
        call_id=call,
        team=team_name(team),
        event=event and event.strip().lower(),
        status=_one_of("--status", status, get_args(calls.Status)),
        error_type=_one_of("--error", error, get_args(calls.ErrorType)),
        since=None if since is None else read_time(since),
        until=None if until is None else read_time(until),
    )


def team_name(typed: str | None) -> str | None:
    from reach_workers.catalog.teams import checked_team

    try:
        return None if typed is None else checked_team(typed.strip().lower())
    except ValueError:
        raise ReachError(f"--team takes the name of a team, not {typed!r}. See `reach teams list`.") from None


def _one_of(option: str, typed: str | None, choices: tuple[str, ...]) -> str | None:
    """A typo is refused: it would match no row, and look like "it never happened"."""
    known = {each.lower(): each for each in choices}
    if typed is not None and typed.strip().lower() not in known:
        raise ReachError(f"{option} takes one of {', '.join(choices)}, not {typed!r}.")
    return typed and known[typed.strip().lower()]


def _listed(event: dict[str, Any]) -> tuple[object, ...]:
    time = event["time"][:19].replace("T", " ")
    return (
        event["seq"],
        time,
        event["event"],
        event["tool_name"],
        _by(event),
        _outcome(event),
        event["trace_id"],
    )


def _by(event: dict[str, Any]) -> str:
    if event["actor"] and event["event"] != "finished":
        return str(event["actor"])
    return " for ".join(filter(None, (event["agent_id"], event["user_id"])))


def _outcome(event: dict[str, Any]) -> Styled:
    if event["error_type"]:
        return Styled(event["error_type"], "red")
    return Styled(event["status"], "green" if event["status"] == "success" else "yellow")


def _show_step(event: dict[str, Any], start: int) -> None:
    offset = Styled(f"\n+{(event['at'] - start) / 1000:.3f}s ", "dim")
    say(offset, Styled(event["event"], "bold"), " ", event["tool_name"], " ", _outcome(event))
    timing = "waited {wait_ms} ms, ran {run_ms} ms, attempts {attempts}, executed {executed}"
    facts = {
        "call": event["call_id"],
        "inside": event["parent_id"],
        "by": _by(event),
        "team": event["team"],
        "decision": ": ".join(filter(None, (event["decision"], event["rule"]))),
        "decided by": event["event"] == "finished" and event["actor"],
        "arguments": event["arguments"] is not None and json_text(event["arguments"]),
        "result": event["preview"],
        "error": event["error_message"],
        "run": event["attempts"] and timing.format_map(event),
        "detail": event["detail"] and json_text(event["detail"]),
    }
    print_facts(facts.items())
