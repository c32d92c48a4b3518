"""From an HTTP response to an outcome: the data, or an error that says whether the request took effect."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import msgspec

from reach_workers.calls import MAX_RESULT_BYTES, CallError, Executed, Outcome, failure
from reach_workers.catalog.definitions import Operation
from reach_workers.catalog.json_text import read_decimal
from reach_workers.results import fields
from reach_workers.results.content import blob
from reach_workers.results.encoding import decode_json
from reach_workers.results.shaping import Shaper
from reach_workers.sandbox.runtime import Failed

MAX_ERROR_BYTES = 1 << 16

_PLAIN_JSON = ("application/json", "application/json; charset=utf-8")
_TEXT_TYPE = re.compile(r"^text/|json|[/+]xml\b|yaml|javascript|x-www-form-urlencoded")
_JSON_START = re.compile(r"[\s\ufeff]*[\[{]")
_KEY = re.compile(r'"([^"\\<=]{1,200})\\*(?=")|<(?:\w++:)?([\w-]++)|(?<![\w-])([\w-]++)=')
_LONGEST_HOLD_SECONDS = 3600
# The words of GitHub and of Google, whose 403 may come with no header about it.
_RATE_LIMIT_WORDS = re.compile(rb"secondary rate limit|rate ?limit ?exceeded", re.IGNORECASE)


class HttpResponse(msgspec.Struct):
    status: int
    headers: Mapping[str, str]  # whatever the letter case of a name
    body: bytes  # decompressed; cut short, or empty, if it is over its limit or an error's body broke off
    download: Any = None  # the result, if the body was stored as a file

    def text(self) -> str | None:
        """None for a binary body."""
        content_type = self.headers.get("Content-Type", "").lower()
        media_type = content_type.partition(";")[0]
        if not (_TEXT_TYPE.search(media_type) or (not media_type and is_utf8(self.body))):
            return None
        from w3lib.encoding import html_to_unicode  # most responses are JSON in UTF-8, and never get here

        # Only markup declares its own encoding. In any other text, a <meta> tag is a quotation.
        if not media_type.endswith(("html", "xml")) and ("json" in media_type or is_utf8(self.body)):
            content_type += "; charset=utf-8"  # an earlier charset wins
        return html_to_unicode(content_type, self.body)[1]


class ResponseReader:
    """Reads the responses of one tool."""

    def __init__(self, operation: Operation, *, writes: bool) -> None:
        self._tool = operation.tool
        self.writes = writes or not operation.tool.idempotent
        self._checks_success = bool(operation.shaping.success_when)
        self._mask = operation.shaping.mask

    async def outcome(self, response: HttpResponse, shaper: Shaper, call_id: str) -> Outcome:
        """What the shaper makes of a good response. Any other raises `Failed`, which the sandbox masks."""
        if response.status >= 300:
            raise Failed(self.error(response))
        if response.download is not None:
            return await shaper.shape(response.download, call_id)
        if len(response.body) > MAX_RESULT_BYTES:
            problem = f"The response is over the limit of {MAX_RESULT_BYTES >> 20} MiB. Ask for less."
            raise Failed(failure("TooLarge", problem, "yes"))
        if not response.body and (response.status == 204 or not self._checks_success):
            return Outcome(upstream_ok=True)
        content_type = response.headers.get("Content-Type", "").lower()
        if content_type in _PLAIN_JSON:
            with suppress(ValueError):
                return await shaper.shape_json(response.body, call_id)
        if (text := response.text()) is None:
            return await shaper.shape(blob(response.body, content_type), call_id)
        return await self._text_outcome(text, content_type.partition(";")[0], shaper, call_id)

    async def _text_outcome(self, text: str, media_type: str, shaper: Shaper, call_id: str) -> Outcome:
        # JSON under another label is still JSON, or `mask` would miss its fields.
        if (looks_like_json := _JSON_START.match(text)) or "json" in media_type:
            with suppress(ValueError):
                return await shaper.shape_json(text.encode(), call_id)
        if looks_like_json and ("NaN" in text or "Infinity" in text):  # not JSON, but Python servers write it
            with suppress(ValueError, RecursionError):
                return await shaper.shape(json.loads(text, parse_float=read_decimal), call_id)
        if looks_like_json and media_type.endswith(("/json", "+json")):
            raise Failed(failure("UpstreamError", "The upstream's answer is not valid JSON.", "yes"))
        if name := masked_field_in(text, self._mask):
            problem = (
                f"The answer is withheld: it holds the field {name}, and `mask` can hide that only in JSON."
            )
            raise Failed(failure("UpstreamError", problem, "yes"))
        return await shaper.shape(text, call_id)

    def error(self, response: HttpResponse) -> Outcome:
        status, retryable_codes = response.status, self._tool.retry_policy.retryable_codes
        message = f"The upstream answered HTTP {status}: {self._quotation(response)}".removesuffix(": ")
        if limited := rate_limited(response, message):
            limited.transient = 429 in retryable_codes and self._tool.idempotent
            return limited
        executed: Executed = "unknown" if status >= 500 and self.writes else "yes"
        outcome = Outcome(
            error=CallError("UpstreamError", message, False, upstream_status=status),
            executed=executed,
            transient=status in retryable_codes,
            upstream_ok=False if status >= 500 else None,
        )
        return with_hold(outcome, response)

    def _quotation(self, response: HttpResponse) -> str:
        """Whole, or nothing: the sandbox shortens it after masking, and half a secret cannot be masked."""
        if len(response.body) > MAX_ERROR_BYTES or not (text := response.text()):
            return ""
        try:
            value = decode_json(text)
        except (ValueError, RecursionError):
            return "" if masked_field_in(text, self._mask) else text.strip()
        # Encoding it anew also turns \u escapes into characters.
        return msgspec.json.encode(fields.hidden(value, fields.tree_of(self._mask))).decode()


def masked_field_in(text: str, mask: tuple[str, ...]) -> str | None:
    """A field of `mask` that the text has as a quoted key, in XML, in a form or as a column."""
    if not mask:
        return None
    columns = re.split(r"[,;\t]", text[:10_000].partition("\n")[0])
    keys = {*columns, *("".join(groups) for groups in _KEY.findall(text))}
    found = {fields.bare_name(key.strip()) for key in keys}
    names = (re.sub(r"\[\*?\]", "", path).rpartition(".")[2] for path in mask)
    return next((name for name in names if fields.bare_name(name) in found), None)


def rate_limited(response: HttpResponse, message: str) -> Outcome | None:
    """The outcome, if the upstream has turned the request away for its rate. Some say so with a 403."""
    if response.status == 429 or (response.status == 403 and _is_throttling(response)):
        error = CallError("RateLimited", message, True, upstream_status=response.status)
        return with_hold(Outcome(error=error, executed="no"), response)
    return None


def with_hold(outcome: Outcome, response: HttpResponse) -> Outcome:
    """Keeps the fleet away from the upstream for as long as a failed response asks."""
    if (
        outcome.error
        and response.status in (403, 429, 503)
        and (wait := _seconds_to_wait(response)) is not None
    ):
        outcome.hold_seconds = min(max(0.0, wait), _LONGEST_HOLD_SECONDS)
        outcome.error = msgspec.structs.replace(outcome.error, retry_after=outcome.hold_seconds)
    return outcome


def _is_throttling(response: HttpResponse) -> bool:
    return (
        "Retry-After" in response.headers
        or _quota_header(response, "Remaining") == "0"
        or _RATE_LIMIT_WORDS.search(response.body) is not None
    )


def _seconds_to_wait(response: HttpResponse) -> float | None:
    with suppress(ValueError, OverflowError):
        if after := response.headers.get("Retry-After", "").strip():
            date = None if re.fullmatch(r"[\d.]+", after) else parsedate_tz(after)
            return mktime_tz(date) - time.time() if date else float(after)
        if _quota_header(response, "Remaining") == "0":
            reset = float(_quota_header(response, "Reset"))  # seconds to wait, or a Unix time in s or ms
            return reset if reset < 1e9 else (reset if reset < 1e12 else reset / 1000) - time.time()
    # GitHub asks for a minute when it names no time.
    return 60 if b"secondary rate limit" in response.body else None


def _quota_header(response: HttpResponse, name: str) -> str:
    prefixes = ("X-RateLimit-", "X-Rate-Limit-", "RateLimit-")
    return next(filter(None, (response.headers.get(prefix + name) for prefix in prefixes)), "").strip()


def is_binary(content_type: str) -> bool:
    return bool(content_type) and not _TEXT_TYPE.search(content_type.partition(";")[0].lower())


def is_utf8(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeError:
        return False
    return True
