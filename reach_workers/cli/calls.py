"""Using the fleet from a terminal: `reach call`, `reach tools` and `reach chat`."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any
from uuid import uuid4

import typer

from reach_workers.calls import DEFAULT_MAX_WAIT, LONGEST_WAIT, MAX_ARGUMENT_BYTES, Progress, Result
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.catalog.json_text import InvalidJson, read_decimal, read_json
from reach_workers.cli.access import show_call
from reach_workers.cli.common import with_ledger
from reach_workers.cli.output import (
    AsJson,
    Styled,
    json_text,
    print_error,
    print_json,
    print_table,
    say,
    warn,
)
from reach_workers.errors import ReachError, Unavailable
from reach_workers.logs import escape_controls
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.admission import Admission
    from reach_workers.catalog.definitions import Tool
    from reach_workers.client import Reach, ToolInfo

_EXIT_STATUS = {"success": 0, "error": 1, "need_approval": 3, "pending": 3}
_MOST_INPUT = 16 * MAX_ARGUMENT_BYTES  # room for indentation; admission applies the exact limit
_EXAMPLE = """Write a JSON object in single quotes, such as '{"order_id": "SO-2025-0003"}'."""
_LEVEL_STYLES = {"L1": "green", "L2": "yellow", "L3": "red"}
_DESCRIPTION_CHARS = 120
_POLL_SECONDS = 0.3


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
    result = _call_and_wait(
        agent, tool, read_arguments(arguments), user=user, req_id=req_id, max_wait=max_wait
    )
    print_json(result.to_dict())
    if not as_json:
        _explain(result)
    raise typer.Exit(_EXIT_STATUS[result.status])


def _call_and_wait(agent: str | None, tool: str, arguments: Any, **options: Any) -> Result:
    from reach_workers.client import Reach

    with Reach(agent=agent) as reach:
        result = reach.call(tool, arguments, wait=0, **options)
        try:
            # In short waits, because one long wait would sit through an agent's pause for approval.
            while result.status == "pending":
                result = reach.wait(result.call_id, _POLL_SECONDS)
            return result
        except KeyboardInterrupt:  # left alone, the call could still run after its caller gave up
            return reach.cancel(result.call_id)


def read_arguments(arguments: str) -> Any:
    raw = sys.stdin.buffer.read(_MOST_INPUT + 1) if arguments == "-" else os.fsencode(arguments)
    if len(raw) > _MOST_INPUT:
        raise ReachError(f"The arguments are too large: the limit is {MAX_ARGUMENT_BYTES >> 20} MiB.")
    try:
        return read_json(raw, decimals=read_decimal)
    except InvalidJson as error:
        raise ReachError(f"Cannot read the arguments: {error}. {_EXAMPLE}") from None


def _explain(result: Result) -> None:
    if result.error:
        print_error(f"{result.error.type}: {result.error.message}")
        if result.attempts:
            say(
                Styled(f"For what it printed, and any traceback: reach logs {result.call_id}", "dim"),
                stderr=True,
            )
    elif result.status == "need_approval":
        warn(f"{result.so_far} {result.awaited} at {result.approval_url}")


def tools(
    query: Annotated[str | None, typer.Argument(metavar="QUERY", help="What you want done.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only what this agent may call.")] = None,
    user: Annotated[str | None, typer.Option(help="With --agent: when it acts for this user.")] = None,
    group: Annotated[str | None, typer.Option(help="Only this group.")] = None,
    limit: Annotated[int | None, typer.Option("--limit", "-k", min=1, help="At most this many.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the fleet's tools, or find the best ones for a query."""
    from reach_workers.catalog.definitions import BUILT_IN_PREFIX

    found = _find_tools(agent, user, query, limit, group)
    ambiguous = [tool.name for tool in found if tool.ambiguous]
    if not query:
        found.sort(key=lambda tool: (tool.name.startswith(BUILT_IN_PREFIX), tool.name))
    if as_json:
        print_json({"tools": found, "ambiguous": bool(ambiguous)})
    elif found:
        score = [] if found[0].score is None else ["SCORE"]
        print_table(["TOOL", *score, "LEVEL", "ARGUMENTS", "DESCRIPTION"], map(_tool_row, found))
        if ambiguous:
            say(Styled("Ambiguous: ", "yellow"), f"another tool fits about as well as {ambiguous[0]}.")
    else:
        say("No tool matches.")


def _find_tools(
    agent: str | None, user: str | None, query: str | None, k: int | None, group: str | None
) -> list["ToolInfo"]:
    import asyncio

    from reach_workers.client import Reach
    from reach_workers.client.tools import search_tools

    if Settings.load().get("URL"):
        with Reach(agent=agent) as reach:
            try:
                return reach.tools(query, k=k, user=user, group=group)
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
    if user and not agent:
        raise typer.BadParameter("--user needs --agent.")
    return asyncio.run(search_tools(_admission(agent, user), agent, user, query=query, k=k, group=group))


def _admission(agent: str | None, user: str | None) -> "Admission":
    from reach_workers.admission import Admission
    from reach_workers.admission.errors import Refusal
    from reach_workers.admission.policy import Policy

    class OperatorAdmission(Admission):
        def visible(self, *caller: object, **named: object) -> list["Tool"]:
            return [tool for tool in self.catalog.tools.values() if not tool.hidden]

    catalog = with_ledger(Settings.load().redis_url, lambda ledger: ledger.catalog())
    if not catalog:
        raise Unavailable("No worker has published a registry to this Redis yet. Start one.")
    if not agent:
        return OperatorAdmission(catalog)
    try:
        Policy(catalog).caller(agent, user, ())
    except Refusal as refusal:  # an empty list would hide a misspelt name
        raise typer.BadParameter(refusal.error.message) from None
    return Admission(catalog)


def _tool_row(tool: "ToolInfo") -> list[object]:
    from reach_workers.catalog.schemas import properties, required

    needed = required(tool.input_schema)
    arguments = [name if name in needed else f"[{name}]" for name in properties(tool.input_schema)]
    description = tool.description.strip().partition("\n\n")[0]
    if len(description) > _DESCRIPTION_CHARS:
        description = f"{description[:_DESCRIPTION_CHARS]}…"
    level = Styled(tool.level, _LEVEL_STYLES[tool.level])
    score = [] if tool.score is None else [f"{tool.score:.2f}"]
    return [Styled(tool.name, "bold"), *score, level, " ".join(arguments), description]


def chat(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="An agent with a `model` in the registry.")],
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Without it, each line of input is a message.")
    ] = None,
    user: Annotated[str | None, typer.Option(help="The user that the agent acts for.")] = None,
    conversation: Annotated[str | None, typer.Option(help="Continue the conversation of this name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Talk to an agent.

    When a call needs approval, the chat shows its link and waits. On a terminal, with a person's key in
    REACH_KEY, it asks you instead. Ctrl-C cancels the run.
    """
    from reach_workers.client import Reach

    name, conversation, failed = agent.removeprefix(AGENT_PREFIX), conversation or uuid4().hex, False
    with Reach(agent=name) as reach:
        for each in _messages() if message is None else [message]:
            arguments = {"message": each, "conversation_id": conversation}
            failed = _TerminalChat(reach, as_json).send(name, arguments, user).error is not None
    raise typer.Exit(int(failed))


def _messages() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield line


class _TerminalChat:
    """One message and its answer. Text is printed as it streams in, and calls are noted on stderr."""

    def __init__(self, reach: "Reach", as_json: bool) -> None:
        self._reach = reach
        self._as_json = as_json
        self._line = ""  # the text that has been streamed since the last call
        self._call_id = ""
        self._interrupted = False

    def send(self, agent: str, arguments: dict[str, str], user: str | None) -> Result:
        trace_id = None
        with suppress(ReachError):  # the call's own result says what is wrong
            trace_id = self._reach.begin(arguments["message"], user=user)
        call = partial(self._reach.call, AGENT_PREFIX + agent, arguments, user=user)
        start = partial(call, req_id=uuid4().hex, trace_id=trace_id)
        try:
            result = start(on_progress=self._show)
            result = result if result.done else self._wait_through_approvals(result)
        except (KeyboardInterrupt, typer.Abort):  # left alone, the run would go on unwatched
            self._interrupted = True
            self._reach.cancel(self._call_id or start(wait=0).call_id)
            raise
        self._show_result(result, agent)
        return result

    def _wait_through_approvals(self, result: Result) -> Result:
        self._call_id, shown = result.call_id, None
        # One long wait streams the text. It would not report a second approval, so this thread polls too.
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        while not result.done:
            if result.approval_url and result.approval_url != shown:
                self._ask(shown := result.approval_url, result.connect)
            time.sleep(_POLL_SECONDS)
            result = self._reach.wait(self._call_id, 0)
        listener.join(1)
        return result

    def _listen(self) -> None:
        try:
            self._reach.wait(self._call_id, on_progress=self._show)
        except ReachError:
            pass  # the main thread asks about the same call, and reports this
        except Exception:
            if not self._interrupted:  # after Ctrl-C, the client is closed while this still waits
                raise

    def _ask(self, url: str, connect: str | None) -> None:
        awaited = f"you to connect {connect}" if connect else "approval"
        self._show_note(f"Waiting for {awaited} at {url}", "yellow")
        if not connect and sys.stdin.isatty() and (key := Settings.load().get("KEY")):
            with suppress(ReachError):  # with an agent's key, or no gateway, the link still works
                _ask_in_terminal(key, url.rpartition("/")[2])

    def _show(self, progress: Progress) -> None:
        self._call_id = progress.call_id
        if self._as_json or not progress.message:
            return
        if progress.kind == "text":
            self._line += progress.message
            print(escape_controls(progress.message), end="", flush=True)
        elif progress.kind in ("call", "result"):
            self._show_note(f"  {'→' if progress.kind == 'call' else '←'} {progress.message}", "dim")

    def _show_note(self, text: str, style: str) -> None:
        self._end_line()
        say(Styled(text, style), stderr=True)

    def _end_line(self) -> None:
        if self._line:
            print(flush=True)
        self._line = ""

    def _show_result(self, result: Result, agent: str) -> None:
        streamed = self._line
        self._end_line()
        if self._as_json:
            print(json_text(result.to_dict()), flush=True)
        elif result.error and result.error.type == "NotFound":
            raise ReachError(f"{agent} cannot chat: give it a `model` in the registry.")
        elif result.error:
            print_error(f"{result.error.type}: {result.error.message}")
        else:
            answer = result.data["answer"] if result.data else result.for_model()
            if rest := answer.removeprefix(streamed).strip():
                say(rest)


def _ask_in_terminal(key: str, call_id: str) -> None:
    from reach_workers.client import Reach

    with Reach(key=key) as person:
        for call in (each for each in person.approvals() if each.call_id == call_id):
            show_call(call)
            (person.approve if typer.confirm("Approve?", default=None) else person.reject)(call_id)
