"""From an exception in a sandbox to an outcome, with a message that is masked, short and says what to do.

If confinement caused the exception, the message names the line to add to the tool.
"""

import contextlib
import errno
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from msgspec.structs import replace

from reach_workers.calls import CallError, Outcome, failure
from reach_workers.errors import ReachError, ToolError
from reach_workers.results.masking import mask_tokens
from reach_workers.sandbox.confinement import NotConfined
from reach_workers.sandbox.environment import variable_advice
from reach_workers.sandbox.network.rules import GENERAL_ADVICE, LISTEN_ADVICE, NetworkRules, network_advice
from reach_workers.sandbox.path_advice import PathAdvice
from reach_workers.sandbox.protocol import Setup, SetupFailed
from reach_workers.sandbox.runtime import Failed, Sandbox

_MAX_MESSAGE_CHARS = 2000
_BLOCKED_ON_IMPORT = (
    "A file is first imported with no grants, to learn its tools. Do this inside the tool's function, and "
    "declare it in `paths`, `network`, `secrets` or `env`."
)
# Looked up by name, so that no library is imported just to recognise its errors.
_TRANSPORT_ERRORS = {
    "httpx": ("NetworkError", "TimeoutException", "RemoteProtocolError"),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "requests": ("ConnectionError", "Timeout"),
    "socket": ("gaierror",),
    "builtins": ("ConnectionRefusedError", "ConnectionResetError", "ConnectionAbortedError"),
}


class ErrorReporter:
    """Words the exceptions of one sandbox, and prints their tracebacks for the call's log."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._is_installed = sandbox.spec.kind == "installed"  # a connector from another package

    def outcome(self, error: BaseException) -> Outcome:
        """For an exception that escaped a tool's code."""
        error = _unwrap_group(error)
        if isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ())):
            return failure("Cancelled", "The tool stopped in a debugger, which was quit.", "unknown")
        if isinstance(error, ToolError):
            if error.__cause__ or error.__context__:
                self.print_traceback(error)
            return failure("ToolError", self._with_advice(_text(error) or "The tool failed.", error), "yes")
        self.print_traceback(error)
        message = self._with_advice(self._headline(error), error)
        if confinement_advice(error, self._sandbox.setup):
            return failure("ToolError", message, "yes")
        if _is_transport_error(error):
            return replace(failure("UpstreamError", message, "unknown", transient=True), upstream_ok=False)
        if (status := _http_status(error)) is not None:
            from reach_workers.connectors.http.responses import HttpResponse, with_hold

            outcome = Outcome(
                error=CallError("UpstreamError", message, False, upstream_status=status),
                executed="yes",  # the tool may have done other things first
                upstream_ok=None if status < 500 else False,
            )
            return with_hold(
                outcome, HttpResponse(status, getattr(vars(error).get("response"), "headers", {}), b"")
            )
        if self._sandbox.spec.code or self._is_installed or isinstance(error, MemoryError):
            return failure("ToolError", message, "yes")
        return failure("InternalError", message, "unknown")  # no tool code runs here, so the fault is ours

    def setup_failed(self, error: BaseException) -> SetupFailed:
        return SetupFailed(self.for_author(error), not_confined=isinstance(error, NotConfined))

    def for_author(self, error: BaseException) -> str:
        """For a failure to load or describe: it starts with the registry's file and line."""
        if isinstance(error, ReachError | Failed):
            return self._with_advice(self._file_and_line(error) + _text(error), error)
        self.print_traceback(error)
        place, headline = self._file_and_line(error), self._headline(error)
        is_probe = "functions" in self._sandbox.spec.config
        if place and is_probe and confinement_advice(error, self._sandbox.setup):
            return self._masked_and_cut(f"{place}{headline}\n{_BLOCKED_ON_IMPORT}")
        return self._with_advice(place + headline, error)

    def masked(self, outcome: Outcome) -> Outcome:
        if outcome.error:
            message, setup = outcome.error.message, self._sandbox.setup
            # A stdio server is confined with us, and tells of a denial only in its own words.
            if "command" in setup.spec.config and (hint := PathAdvice(setup).for_text(message)):
                message += f"\n{hint}"
            outcome.error = replace(outcome.error, message=self._masked_and_cut(message))
        return outcome

    def _headline(self, error: BaseException) -> str:
        if isinstance(error, MemoryError):
            return f"MemoryError: the tool needs more than its memory_mb of {self._sandbox.spec.memory_mb}."
        if isinstance(error, SystemExit):
            return f"SystemExit: the tool exited with {error.code!r} instead of returning a result."
        return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")

    def _with_advice(self, text: str, error: BaseException) -> str:
        hint = confinement_advice(error, self._sandbox.setup)
        if hint and self._is_installed:
            hint += "\nA connector declares such things in its needs()."
        return self._masked_and_cut(f"{text}\n{hint}" if hint else text)

    def _masked_and_cut(self, text: str) -> str:
        # Masked first: a secret that is cut in two would no longer be recognised.
        text = mask_tokens(self._sandbox.scrubber.text(text.encode(errors="backslashreplace").decode()))
        half = _MAX_MESSAGE_CHARS // 2
        return text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:half]} […] {text[-half:]}"

    def _file_and_line(self, error: BaseException) -> str:
        code = self._sandbox.spec.code
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((error.filename or "", error.lineno or 1))
        for file, line in reversed(places):
            if code and Path(file).is_relative_to(code.folder):
                name = Path(file).relative_to(code.folder).as_posix()
                if name in code.files:
                    return f"{name}:{line}: "
        return ""

    def print_traceback(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):  # the tool may have closed the stream, or used up the memory
            lines = traceback.format_exception(type(error), error, _without_our_frames(error.__traceback__))
            sys.stderr.write(self._sandbox.scrubber.text("".join(lines)))
        traceback.clear_frames(error.__traceback__)


def _without_our_frames(whole: TracebackType | None) -> TracebackType | None:
    """The traceback from the tool's first frame on, or all of it if the fault is in our code."""
    rest = whole
    while rest and rest.tb_frame.f_globals.get("__name__", "").startswith("reach_workers."):
        rest = rest.tb_next
    return rest or whole


def _text(error: BaseException) -> str:
    try:
        return str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:  # noqa: BLE001 - a tool's exception may have a faulty __str__
        return ""


def _unwrap_group(error: BaseException) -> BaseException:
    """A task group wraps even one exception, and its own message says nothing."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _is_transport_error(error: BaseException) -> bool:
    kinds = tuple(
        getattr(sys.modules[module], name, ())
        for module, names in _TRANSPORT_ERRORS.items()
        if module in sys.modules
        for name in names
    )
    return any(isinstance(each, kinds) for each in causes(error, explicit=True))


def _http_status(error: BaseException) -> int | None:
    """The status in an error that `raise_for_status()` raised."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def causes(error: BaseException, *, explicit: bool = False) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first. `explicit` skips what was only being handled."""
    found = [error]
    for each in found:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else each.args
        for inner in (each.__cause__, None if explicit else each.__context__, *members):
            if isinstance(inner, BaseException) and not any(inner is seen for seen in found):
                found.append(inner)


def confinement_advice(error: BaseException, setup: Setup) -> str | None:
    """What to add to the tool, if the error came from its confinement."""
    chain = list(causes(error))
    denials = [each for each in chain if isinstance(each, OSError) and each.errno == errno.EACCES]
    if advice := PathAdvice(setup).for_errors(chain) or variable_advice(chain):
        return advice
    functions = {
        frame.f_code.co_name for each in denials for frame, _ in traceback.walk_tb(each.__traceback__)
    }
    if functions & {
        "create_server",
        "server_bind",
    }:  # Landlock refuses the port before the supervisor is asked
        return LISTEN_ADVICE
    if denials and (address := _address(chain)):
        return None if NetworkRules(setup.spec.network).allows(*address) else network_advice(*address)
    unresolved = any(isinstance(each, socket.gaierror) for each in chain)
    if unresolved and setup.supervisor and (address := _address(chain)):
        return None if NetworkRules(setup.spec.network).allows(address[0]) else network_advice(*address)
    if denials or any(_mentions_denial(each) for each in chain):
        return GENERAL_ADVICE
    return None


def _address(chain: list[BaseException]) -> tuple[str, int] | None:
    """A refused `connect` does not say where to, but the frames that called it still hold the address."""
    frames = [frame for each in chain for frame, _ in traceback.walk_tb(each.__traceback__)]
    for frame in reversed(frames):
        names = frame.f_locals
        for found in ((names.get("host"), names.get("port")), names.get("address")):
            if isinstance(found, tuple) and [type(part) for part in found[:2]] == [str, int]:
                return found[0], found[1]
    return None


def _mentions_denial(error: BaseException) -> bool:
    """C libraries, such as database drivers, report a denial only in the text of their error."""
    words = [text for text in error.args if isinstance(text, str)]
    phrases = ("failed: Permission denied", "[Errno 13]")
    return any(phrase in text for text in words for phrase in phrases)
