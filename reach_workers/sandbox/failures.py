"""From an exception to words that are masked, bounded and say what to do."""

import contextlib
import sys
import traceback
from pathlib import Path
from types import TracebackType

from msgspec.structs import replace

from reach_workers.calls import Outcome, failure
from reach_workers.errors import ReachError, ToolError
from reach_workers.results.masking import mask_tokens
from reach_workers.sandbox.blocked import advice, causes
from reach_workers.sandbox.confinement import NotConfined
from reach_workers.sandbox.connector import Failed, Sandbox
from reach_workers.sandbox.protocol import Broken

_MAX_MESSAGE_CHARS = 2000
_BLOCKED_ON_IMPORT = (
    "A file is first imported with no grants, to learn its tools. Do this inside the tool's function, and "
    "declare it in `paths` or `network`."
)
# Looked up by name, so that no library is imported just to recognise its errors.
_TRANSPORT_ERRORS = {
    "httpx": ("NetworkError", "TimeoutException", "RemoteProtocolError"),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "requests": ("ConnectionError", "Timeout"),
    "socket": ("gaierror",),
    "builtins": ("ConnectionRefusedError", "ConnectionResetError", "ConnectionAbortedError"),
}


class Explainer:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    def outcome(self, error: BaseException) -> Outcome:
        """For an exception that escaped a tool's code."""
        error = _sole(error)
        if isinstance(error, ToolError):
            return failure("ToolError", self._with_advice(_text(error) or "The tool failed.", error), "yes")
        self.print_traceback(error)
        message = self._with_advice(self._headline(error), error)
        if advice(error, self._sandbox.setup):
            return failure("ToolError", message, "yes")
        if _is_transport_error(error):
            return replace(failure("UpstreamError", message, "unknown", transient=True), upstream_ok=False)
        if (status := _http_status(error)) is not None:
            from reach_workers.connectors.http.responses import HttpResponse, with_hold

            outcome = failure("UpstreamError", message, "yes")  # the tool may have done other things first
            outcome.upstream_ok = None if status < 500 else False
            return with_hold(
                outcome, HttpResponse(status, getattr(vars(error).get("response"), "headers", {}), b"")
            )
        if self._sandbox.spec.code or isinstance(error, MemoryError):
            return failure("ToolError", message, "yes")
        return failure("InternalError", message, "unknown")  # no tool code runs here, so the fault is ours

    def broken(self, error: BaseException) -> Broken:
        return Broken(self.for_author(error), not_confined=isinstance(error, NotConfined))

    def for_author(self, error: BaseException) -> str:
        """For a failure to load or describe: it starts with the registry's file and line."""
        if isinstance(error, ReachError | Failed):
            return self._with_advice(self._place(error) + _text(error), error)
        self.print_traceback(error)
        place, headline = self._place(error), self._headline(error)
        if place and advice(error, self._sandbox.setup):
            return self._bounded(f"{place}{headline}\n{_BLOCKED_ON_IMPORT}")
        return self._with_advice(place + headline, error)

    def masked(self, outcome: Outcome) -> Outcome:
        if outcome.error:
            outcome.error = replace(outcome.error, message=self._bounded(outcome.error.message))
        return outcome

    def _headline(self, error: BaseException) -> str:
        if isinstance(error, MemoryError):
            return f"MemoryError: the tool needs more than its memory_mb of {self._sandbox.spec.memory_mb}."
        if isinstance(error, SystemExit):
            return f"SystemExit: the tool exited with {error.code!r} instead of returning a result."
        return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")

    def _with_advice(self, text: str, error: BaseException) -> str:
        hint = advice(error, self._sandbox.setup)
        return self._bounded(f"{text}\n{hint}" if hint else text)

    def _bounded(self, text: str) -> str:
        # Masked first: a secret that is cut in two would no longer be recognised.
        text = mask_tokens(self._sandbox.scrubber.text(text.encode(errors="backslashreplace").decode()))
        half = _MAX_MESSAGE_CHARS // 2
        return text if len(text) <= _MAX_MESSAGE_CHARS else f"{text[:half]} […] {text[-half:]}"

    def _place(self, error: BaseException) -> str:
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
            lines = traceback.format_exception(type(error), error, _past_our_frames(error.__traceback__))
            sys.stderr.write(self._sandbox.scrubber.text("".join(lines)))
        traceback.clear_frames(error.__traceback__)


def _past_our_frames(whole: TracebackType | None) -> TracebackType | None:
    """From the tool's own code on; all of it if the fault is ours."""
    rest = whole
    while rest and rest.tb_frame.f_globals.get("__name__", "").startswith("reach_workers."):
        rest = rest.tb_next
    return rest or whole


def _text(error: BaseException) -> str:
    try:
        return str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        return ""


def _sole(error: BaseException) -> BaseException:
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
    """Of `response.raise_for_status()`."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None
