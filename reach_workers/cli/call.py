"""`reach call`."""

import json
import os
import sys
from typing import Annotated, Any

import typer

from reach_workers.calls import DEFAULT_MAX_WAIT, LONGEST_WAIT, MAX_ARGUMENT_BYTES, Result
from reach_workers.catalog.json_text import GivenTwice, json_fault, once_each
from reach_workers.cli.output import AsJson, Styled, complain, print_json, say
from reach_workers.errors import ReachError
from reach_workers.settings import Settings

_EXIT_STATUS = {"success": 0, "error": 1, "need_approval": 3, "pending": 3}
_MOST_INPUT = 16 * MAX_ARGUMENT_BYTES  # room for indentation; admission applies the exact limit
_EXAMPLE = """Write a JSON object in single quotes, such as '{"order_id": "SO-2025-0003"}'."""


def call(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name or alias.")],
    arguments: Annotated[
        str, typer.Argument(metavar="JSON", help="The arguments, or - to read them from standard input.")
    ] = "{}",
    agent: Annotated[
        str | None, typer.Option(help="The agent that calls. With REACH_URL, the key in REACH_KEY says so.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="The user that the agent acts for.")] = None,
    req_id: Annotated[str | None, typer.Option(help="An idempotency key: a repeat runs nothing.")] = None,
    max_wait: Annotated[
        float, typer.Option(min=0, max=LONGEST_WAIT, help="Seconds that the call may wait to start.")
    ] = DEFAULT_MAX_WAIT,
    as_json: AsJson = False,
) -> None:
    """Call a tool and print its result.

    Exits with 1 for an error, and with 3 when the call awaits approval. Ctrl-C cancels the call.
    """
    if not agent and not Settings.load().get("URL"):
        raise typer.BadParameter("Give --agent, or set REACH_URL and REACH_KEY.")
    result = _run(agent, tool, _read(arguments), user=user, req_id=req_id, max_wait=max_wait)
    print_json(result.to_dict())
    if not as_json:
        _explain(result)
    raise typer.Exit(_EXIT_STATUS[result.status])


def _run(agent: str | None, tool: str, arguments: Any, **options: Any) -> Result:
    from reach_workers.client import Reach

    with Reach(agent=agent) as reach:
        result = reach.call(tool, arguments, wait=0, **options)
        try:
            return reach.wait(result.call_id) if result.status == "pending" else result
        except KeyboardInterrupt:  # left alone, the call could still run after its caller gave up
            return reach.cancel(result.call_id)


def _read(arguments: str) -> Any:
    raw = sys.stdin.buffer.read(_MOST_INPUT + 1) if arguments == "-" else os.fsencode(arguments)
    if len(raw) > _MOST_INPUT:
        raise ReachError(f"The arguments are too large: the limit is {MAX_ARGUMENT_BYTES >> 20} MiB.")
    try:
        return json.loads(raw, object_pairs_hook=once_each)
    except GivenTwice as error:
        raise ReachError(f"The arguments give {error}. Keep one.") from None
    except UnicodeError:
        raise ReachError("The arguments are not UTF-8 text.") from None
    except RecursionError:
        raise ReachError("The arguments are nested too deeply.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ReachError(f"Cannot read the arguments at {place}: {json_fault(error)}. {_EXAMPLE}") from None
    except ValueError:
        raise ReachError("The arguments hold an integer with too many digits.") from None


def _explain(result: Result) -> None:
    if result.error:
        complain(f"{result.error.type}: {result.error.message}")
    elif result.status == "need_approval":
        note = f"{result.so_far} A person must approve a call at {result.approval_url}"
        say(Styled(note, "yellow"), stderr=True)
