"""`reach chat`."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from reach_workers.calls import Progress, Result
from reach_workers.catalog.definitions import AGENT_PREFIX
from reach_workers.cli.approvals import show_call
from reach_workers.cli.output import AsJson, Styled, complain, json_text, say
from reach_workers.errors import ReachError
from reach_workers.logs import harmless
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.client import Reach

_LOOK_SECONDS = 0.3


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
            failed = _Turn(reach, as_json).take(name, arguments, user).error is not None
    raise typer.Exit(int(failed))


def _messages() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield line


class _Turn:
    def __init__(self, reach: "Reach", as_json: bool) -> None:
        self._reach = reach
        self._as_json = as_json
        self._line = ""  # the text that has been streamed since the last call
        self._call_id = ""
        self._interrupted = False

    def take(self, agent: str, arguments: dict[str, str], user: str | None) -> Result:
        send = partial(self._reach.call, AGENT_PREFIX + agent, arguments, user=user, req_id=uuid4().hex)
        try:
            result = send(on_progress=self._show)
            result = result if result.done else self._through_pauses(result)
        except (KeyboardInterrupt, typer.Abort):  # left alone, the run would go on unwatched
            self._interrupted = True
            self._reach.cancel(self._call_id or send(wait=0).call_id)
            raise
        self._conclude(result, agent)
        return result

    def _through_pauses(self, result: Result) -> Result:
        self._call_id, shown = result.call_id, None
        # One wait lasts throughout, so that no text is missed. It does not tell of a further pause.
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        while not result.done:
            if result.approval_url and result.approval_url != shown:
                self._ask(shown := result.approval_url)
            time.sleep(_LOOK_SECONDS)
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

    def _ask(self, url: str) -> None:
        self._aside(f"Waiting for approval at {url}", "yellow")
        if sys.stdin.isatty() and (key := Settings.load().get("KEY")):
            with suppress(ReachError):  # an agent's key, or no gateway: the link is the way then
                _decide_here(key, url.rpartition("/")[2])

    def _show(self, progress: Progress) -> None:
        self._call_id = progress.call_id
        if self._as_json or not progress.message:
            return
        if progress.kind == "text":
            self._line += progress.message
            print(harmless(progress.message), end="", flush=True)
        elif progress.kind in ("call", "result"):
            self._aside(f"  {'→' if progress.kind == 'call' else '←'} {progress.message}", "dim")

    def _aside(self, text: str, style: str) -> None:
        self._end_line()
        say(Styled(text, style), stderr=True)

    def _end_line(self) -> None:
        if self._line:
            print(flush=True)
        self._line = ""

    def _conclude(self, result: Result, agent: str) -> None:
        streamed = self._line
        self._end_line()
        if self._as_json:
            print(json_text(result.to_dict()), flush=True)
        elif result.error and result.error.type == "NotFound":
            raise ReachError(f"{agent} cannot chat: give it a `model` in the registry.")
        elif result.error:
            complain(f"{result.error.type}: {result.error.message}")
        elif (
            rest := (result.data["answer"] if result.data else result.for_model())
            .removeprefix(streamed)
            .strip()
        ):
            say(rest)


def _decide_here(key: str, call_id: str) -> None:
    from reach_workers.client import Reach

    with Reach(key=key) as person:
        for call in (each for each in person.approvals() if each.call_id == call_id):
            show_call(call)
            (person.approve if typer.confirm("Approve?", default=None) else person.reject)(call_id)
