"""`reach logs`: what a call printed or logged, and its traceback."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from reach_workers.cli.audit import open_audit
from reach_workers.cli.output import AsJson, Styled, print_json, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.events import CallLog

# The keeper stores a call a moment after its caller has the result.
_WAIT_SECONDS = 2
_POLL_SECONDS = 0.1


def logs(
    call_id: Annotated[str, typer.Argument(metavar="CALL_ID", help="The call_id in the call's result.")],
    as_json: AsJson = False,
) -> None:
    """Show what a call printed or logged, and its traceback.

    With REACH_URL, it asks the gateway, and needs an admin's key in REACH_KEY.
    """
    call_id, settings = call_id.strip(), Settings.load()
    if url := settings.get("URL"):
        log = _once_stored(lambda: _from_gateway(url, settings.get("KEY"), call_id))
    else:
        with open_audit() as store:
            log = _once_stored(lambda: store.call_log(call_id))
    if not log:
        raise ReachError(
            f"There is no log of a call {call_id}. A call has one once an attempt has ended and a keeper has "
            "stored it. `reach audit list` shows recent calls."
        )
    if as_json:
        print_json(log)
    else:
        _show(log)


def _once_stored(read: Callable[[], "CallLog | None"]) -> "CallLog | None":
    deadline = time.monotonic() + _WAIT_SECONDS
    while (not (log := read()) or log.status == "pending") and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return log


def _from_gateway(url: str, key: str | None, call_id: str) -> "CallLog | None":
    import asyncio

    from reach_workers.client.http_transport import get_if_found
    from reach_workers.events import CallLog

    if not key:
        raise ReachError("Set REACH_KEY to an admin's key. `reach keys create --person NAME` makes one.")
    return asyncio.run(
        get_if_found(url, key, f"/v1/logs/{quote(call_id, safe='', errors='replace')}", CallLog)
    )


def _show(log: "CallLog") -> None:
    """The call's own lines go to standard output, and ours to standard error."""
    for each in log.attempts:
        facts = [f"attempt {each.attempt}" if each.attempt else "did not run", each.time]
        facts += [f"version {each.tool_version}"] if each.tool_version else []
        say(Styled(log.tool_name, "bold"), Styled(f" ({', '.join(facts)})", "dim"), stderr=True)
        if each.text:
            say(each.text.removesuffix("\n"))
        elif each.attempt:
            say(Styled("No output is stored for this attempt.", "dim"), stderr=True)
        if each.error:
            say(Styled("Its caller got ", "dim"), Styled(each.error, "red"), stderr=True)
    if log.status == "pending":
        say(Styled("The call has not ended yet.", "yellow"), stderr=True)
