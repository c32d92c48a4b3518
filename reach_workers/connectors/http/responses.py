"""From an HTTP response, or the lack of one, to an outcome."""

import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from reach_workers.calls import MAX_RESULT_BYTES, CallError, Executed, Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.connectors.http.connections import Broke, Response
from reach_workers.connectors.http.retry_after import seconds_in
from reach_workers.results import fields
from reach_workers.results.content import blob
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.connector import Failed

_MAX_ERROR_BYTES = 1 << 16
_TEXT_TYPE = re.compile(r"^text/|json|[/+]xml\b|yaml|javascript|x-www-form-urlencoded|^$")
_CHARSET = re.compile(r';\s*charset="?([\w.:-]+)')
_JSON_START = re.compile(r"[\s\ufeff]*[\[{]")


class Reader:
    """Returns what `Shaper` made of a good response, and raises `Failed` for any other."""

    def __init__(self, operation: Operation, *, writes: bool) -> None:
        self._tool = operation.tool
        self._writes = writes or not operation.tool.idempotent
        self._checks_success = bool(operation.shaping.success_when)
        self._hidden = fields.tree_of(operation.shaping.mask)

    async def read(self, response: Response, call_id: str, shaper: Shaper) -> Outcome:
        try:
            if response.status >= 300:
                raise Failed(self._refusal(response, await self._error_text(response)))
            body = await response.read_up_to(MAX_RESULT_BYTES)
        finally:
            response.release()
        if len(body) > MAX_RESULT_BYTES:
            problem = f"The response is over the limit of {MAX_RESULT_BYTES >> 20} MiB. Ask for less."
            raise Failed(failure("TooLarge", problem, "yes"))
        if not body and (response.status == 204 or not self._checks_success):
            return Outcome(upstream_ok=True)
        return await _shaped(response, body, call_id, shaper)

    def broken(self, error: Broke) -> Failed:
        what = "The connection to the upstream broke" if error.sent else "The upstream could not be reached"
        outcome = self._error(f"{what}: {error}", "unknown" if error.sent else "no", transient=True)
        return Failed(replace(outcome, upstream_ok=False))

    def after_redirect(self, outcome: Outcome) -> Outcome:
        """The first request did arrive, whatever became of the later ones."""
        if outcome.error and self._writes:
            message = f"The request was accepted, but its redirect failed. {outcome.error.message}"
            return replace(
                outcome, error=CallError("UpstreamError", message, False), executed="yes", transient=False
            )
        return replace(outcome, executed="yes")

    def _refusal(self, response: Response, text: str) -> Outcome:
        status = response.status
        message = f"The upstream answered HTTP {status}: {text}".removesuffix(": ")
        transient = status in self._tool.retry_policy.retryable_codes
        wait = seconds_in(response.headers.get("Retry-After", "")) if status in (429, 503) else None
        if status == 429:
            error = CallError("RateLimited", message, True, wait)
            transient = transient and self._tool.idempotent
            return Outcome(error=error, executed="no", transient=transient, hold_seconds=wait or 0)
        executed: Executed = "unknown" if status >= 500 and self._writes else "yes"
        outcome = self._error(message, executed, transient=transient, retry_after=wait)
        return replace(outcome, upstream_ok=False if status >= 500 else None, hold_seconds=wait or 0)

    def _error(
        self,
        message: str,
        executed: Executed,
        *,
        transient: bool,
        retry_after: float | None = None,
    ) -> Outcome:
        retryable = transient and (executed == "no" or self._tool.idempotent)
        return Outcome(
            error=CallError("UpstreamError", message, retryable, retry_after),
            executed=executed,
            transient=transient,
        )

    async def _error_text(self, response: Response) -> str:
        """Whole, or nothing: the sandbox shortens it after masking, and half a secret cannot be masked."""
        try:
            body = await response.read_up_to(_MAX_ERROR_BYTES)
        except Broke:
            return ""
        if len(body) > _MAX_ERROR_BYTES or not _TEXT_TYPE.search(_type_of(response)):
            return ""
        text = _text(response, body)
        with suppress(ValueError, RecursionError):
            value = fields.hidden(msgspec.json.decode(text), self._hidden)
            return msgspec.json.encode(value).decode()  # which also turns \u escapes into characters
        return text.strip()


async def _shaped(response: Response, body: bytes, call_id: str, shaper: Shaper) -> Outcome:
    kind = _type_of(response)
    if kind in ("application/json", "application/json; charset=utf-8"):
        with suppress(ValueError):
            return await shaper.shape_json(body, call_id)
    if not _TEXT_TYPE.search(kind):
        return await shaper.shape(blob(body, kind), call_id)
    text = _text(response, body)
    # JSON under another label is still JSON, or `mask` would miss its fields.
    if (structured := _JSON_START.match(text)) or "json" in kind:
        with suppress(ValueError):
            return await shaper.shape_json(text.encode(), call_id)
    if structured and kind.partition(";")[0].endswith(("/json", "+json")):
        raise Failed(failure("UpstreamError", "The upstream's answer is not valid JSON.", "yes"))
    return await shaper.shape(text, call_id)


def _type_of(response: Response) -> str:
    return response.headers.get("Content-Type", "").lower()


def _text(response: Response, body: bytes) -> str:
    charset = _CHARSET.search(_type_of(response))
    try:
        return body.decode(charset[1] if charset else "utf-8", "replace")
    except (LookupError, UnicodeError):
        return body.decode(errors="replace")
