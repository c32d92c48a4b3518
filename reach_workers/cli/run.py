"""`reach run`: one tool in the foreground, with its output and its debugger on this terminal."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_workers.calls import Call, Result
from reach_workers.cli.calls import read_arguments
from reach_workers.cli.output import AsJson, Styled, json_text, print_error, print_json, say, warn
from reach_workers.errors import ReachError
from reach_workers.logs import escape_controls
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.worker.foreground import Foreground, LazyRegistry


_LONGEST_INPUT = 4095  # with its line break, it fits any pipe at once


def run(
    tool: Annotated[str, typer.Argument(metavar="TOOL", help="The tool's name or alias.")],
    arguments: Annotated[
        str, typer.Argument(metavar="JSON", help="The arguments, or - to read them from standard input.")
    ] = "{}",
    agent: Annotated[str, typer.Option(help="The agent that the tool is told is calling.")] = "reach-run",
    user: Annotated[str | None, typer.Option(help="The user that the agent acts for.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run one tool here, with no fleet, to debug it.

    The tool is confined as under a worker, and its effects are real. No policy, approval or audit applies.
    Its output and traceback go to standard error, and breakpoint() stops in the debugger.
    """
    import uvloop

    request = {"tool_name": tool, "arguments": read_arguments(arguments), "agent_id": agent, "user_id": user}
    result = uvloop.run(_run(Settings.load(), request))
    print_json(result.to_dict())
    if result.error and not as_json:
        print_error(f"{result.error.type}: {result.error.message}")
    raise typer.Exit(1 if result.error else 0)


async def _run(settings: Settings, request: dict[str, Any]) -> Result:
    import asyncio

    from reach_workers.client.requests import read_request
    from reach_workers.worker.foreground import Foreground, LazyRegistry

    call, refusal = read_request(request)
    if refusal:
        raise ReachError(refusal.message)
    registry, person = LazyRegistry(settings), _Person()
    await _load(registry, call.tool_name, person)
    foreground = Foreground(settings, registry, person)
    try:
        with _on_ctrl_c(_canceller(foreground)):
            return await foreground.run(call)
    except asyncio.CancelledError:  # Ctrl-C before the tool had begun
        raise typer.Abort from None
    finally:
        await foreground.close()


async def _load(registry: "LazyRegistry", name: str, person: "_Person") -> None:
    logger, log = logging.getLogger("reach"), _WorkerLog()
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    await registry.open()
    if tool := await registry.find(name):
        person.tell(f"Running {tool.name}, version {tool.version}, with no policy, approval or audit.")
    elif problems := registry.loaded.problems:
        for line in log.printed:
            say(line, stderr=True)
        warn("\n".join(["These parts of the registry could not be loaded:", *problems]))


def _canceller(foreground: "Foreground") -> Callable[..., object]:
    import asyncio

    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def cancel() -> None:
        if not foreground.cancel() and task:
            task.cancel()

    return lambda *_: loop.call_soon_threadsafe(cancel)


@contextmanager
def _on_ctrl_c(handler: Callable[..., Any]) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class _WorkerLog(logging.Handler):
    """Shows what a worker would log. What files print as their tools are listed is kept for a failure."""

    def __init__(self) -> None:
        super().__init__()
        self.printed: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "action", "") == "tool_output":
            self.printed.append(record.getMessage())
        else:
            warn(self.format(record))


class _Person:
    def terminal(self, on_input: Callable[[], None]) -> "_SandboxTerminal":
        return _SandboxTerminal(on_input)

    def tell(self, text: str) -> None:
        say(Styled(text, "dim"), stderr=True)

    def allows(self, call: Call) -> bool:
        warn(f"The model wants to call {call.tool_name} with {json_text(call.arguments)}")
        if not sys.stdin.isatty():
            return False
        return (_read_line("Run it? [y/N] ") or "").strip().lower() in ("y", "yes")


class _SandboxTerminal:
    """Stands between a sandbox and the terminal, so output is masked and tool code cannot read keys."""

    def __init__(self, on_input: Callable[[], None]) -> None:
        self.keyboard, writer = os.pipe()
        self._typed = os.fdopen(writer, "wb")
        self._on_input = on_input

    def show(self, line: str) -> None:
        say(line, stderr=True)

    def ask(self, prompt: str) -> None:
        if self._typed.closed:
            return
        self._on_input()
        if (line := _read_line(escape_controls(prompt))) is None:
            self._typed.close()
        else:
            self._typed.write(os.fsencode(line)[:_LONGEST_INPUT] + b"\n")
            self._typed.flush()


def _read_line(prompt: str) -> str | None:
    """None at the end of the input. As in pdb, Ctrl-C only discards what has been typed."""
    while True:
        try:
            with _on_ctrl_c(signal.default_int_handler):
                return _prompt(prompt)
        except KeyboardInterrupt:
            say(stderr=True)
        except EOFError:
            return None


def _prompt(prompt: str) -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - gives `input` its history and editing
        return input(prompt)
    # `input` would write the prompt to standard output, which is for the result.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()
