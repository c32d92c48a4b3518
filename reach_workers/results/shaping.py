"""Shaping: the steps from a connector's raw value to the outcome that may leave the sandbox."""

import asyncio
import base64
import logging
import re
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import msgspec

from reach_workers.calls import MAX_RESULT_BYTES, Outcome, failure
from reach_workers.catalog.definitions import Shaping
from reach_workers.errors import ToolError
from reach_workers.results import content, expressions, fields, summary
from reach_workers.results.encoding import Document, UnstoredFiles, collector_paused, encode, well_formed
from reach_workers.results.masking import MASK, Scrubber, mask_result, mask_result_json

log = logging.getLogger(__name__)

# Stores the files that `encode` has met, and returns the JSON with their handles.
StoreFiles = Callable[[bytes, UnstoredFiles], Awaitable[bytes]]

_EXCERPT_CHARS = 500
_SMALL_BLOB = 8192

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class Shaper:
    """One tool's steps: `success_when`, `result_path`, masking, `summary`, `output_format`, the bounds."""

    def __init__(
        self,
        shaping: Shaping,
        max_chars: int,
        scrubber: Scrubber,
        summarise: Callable[[Any], str] | None = None,
    ) -> None:
        self._max_chars = max_chars
        self._scrubber = scrubber
        self._succeeded = expressions.condition(shaping.success_when) if shaping.success_when else None
        self._select = expressions.selector(shaping.result_path) if shaping.result_path else None
        self._selects_a_field = re.fullmatch(r"[\w.]+", shaping.result_path or "")
        # With no `success_when` to vouch for it, an answer that lacks the usual wrapper is an error page.
        first_key = not shaping.success_when and re.match(r"\w++(?!\()", shaping.result_path or "")
        self._wrapper = first_key[0] if first_key else None
        self._hidden = fields.tree_of(shaping.mask)
        self._kept = fields.tree_of(shaping.output_format)
        template = shaping.summary_template
        self._summarise = summarise or (expressions.template(template) if template else None)

    async def shape(self, value: Any, call_id: str = "", store: StoreFiles | None = None) -> Outcome:
        """Shapes a Python value. Keep no reference to a large one, so that it is freed once it is encoded."""
        if isinstance(value, bytes | bytearray):
            value = content.blob(bytes(value), "application/octet-stream")
        files: UnstoredFiles = {}
        try:
            data = encode(value, files if store else None)
        except Exception as error:  # noqa: BLE001 - encoding runs the tool's own serialisers
            return self._failed(f"The tool ran, but its result cannot be written as JSON: {error}")
        del value  # many times the size of its JSON, and any number of results may be waiting for the thread
        if files and store:
            data = await store(data, files)
        return await offload_if_large(len(data), self._outcome, Document(data), call_id)

    async def shape_json(self, body: bytes, call_id: str = "") -> Outcome:
        """Shapes an upstream's JSON text. Raises ValueError if it is not JSON."""
        return await offload_if_large(len(body), self._shape_json, body, call_id)

    def _shape_json(self, body: bytes, call_id: str) -> Outcome:
        try:
            result = Document.read(body)
        except RecursionError:
            return _too_deep()
        return self._outcome(result, call_id)

    def _outcome(self, result: Document, call_id: str) -> Outcome:
        try:
            if self._succeeded or self._select:
                result = self._unwrapped(result)
            if len(result.data) > MAX_RESULT_BYTES and not (self._hidden or self._kept):
                return _too_large(result)
            result = self._masked(result)
            text = self._own_summary(result) if self._summarise else None
            if self._kept:
                result = self._projected(result)
            return self._bounded(result, text, call_id)
        except ToolError as error:
            return self._failed(str(error))
        except RecursionError:
            return _too_deep()

    def _unwrapped(self, result: Document) -> Document:
        try:
            if self._succeeded and not self._succeeded(result.value):
                raise ToolError(f"The tool reported a failure: {self._excerpt(result)}")
            if self._wrapper and _lacks(result.value, self._wrapper):
                raise ToolError(
                    f"The tool ran, but its answer has no {self._wrapper}: {self._excerpt(result)}"
                )
            if not self._select:
                return result
            selected = self._select(result.value)
            # An expression may give NaN, or one object in two places.
            return Document.of(selected) if self._selects_a_field else Document(encode(selected))
        except (TypeError, ValueError):  # the library's message would quote the value, unmasked
            raise ToolError(
                "The tool ran, but its success_when or result_path does not fit the answer."
            ) from None

    def _excerpt(self, result: Document) -> str:
        return summary.outline(content.described(self._masked(result).value), _EXCERPT_CHARS)

    def _masked(self, result: Document) -> Document:
        if content.may_hold_blobs(result.data):
            result = self._masked_around_blobs(result.value)
        elif (data := self._clean_json(result.data)) is not result.data:
            result = Document(data)
        if self._hidden:
            return Document.of(fields.hidden(result.value, self._hidden))
        return result

    def _masked_around_blobs(self, value: Any) -> Document:
        """Base64 can look like a token by chance, so blobs are taken out while the rest is masked."""
        blobs = []
        for holder, key, payload in content.payloads(value):
            blobs.append(self._clean_blob(holder[key], payload))
            holder[key] = ""
        masked = _decode(self._clean_json(_encode(value)))
        places = [(holder, key) for holder, key, payload in content.payloads(masked) if not payload]
        if len(places) != len(blobs):
            raise ToolError("The tool ran, but a secret cannot be masked without breaking its result.")
        for (holder, key), blob in zip(places, blobs, strict=True):
            holder[key] = blob
        return Document.of(masked)

    def _clean_blob(self, encoded: str, payload: bytes) -> str:
        clean = self._scrubber.binary(payload)
        if clean is payload and len(encoded) < _SMALL_BLOB and self._scrubber.text(encoded) is not encoded:
            clean = MASK.encode()  # the secret itself passes for base64
        return encoded if clean is payload else base64.b64encode(clean).decode()

    def _own_summary(self, result: Document) -> str | None:
        assert self._summarise
        value = _decode(result.data)  # a copy of its own, since a function may change what it is given
        try:
            text = self._summarise(content.described(value) if content.may_hold_blobs(result.data) else value)
        except Exception as error:  # noqa: BLE001 - the call has run, so a faulty summary must not lose its result
            # Without its message, which may quote the result, and that does not belong in a log.
            trace = "".join(traceback.format_tb(error.__traceback__))
            log.warning("A `summary` raised %s; the automatic view is used.\n%s", type(error).__name__, trace)
            return None
        usable = isinstance(text, str) and text.strip()
        return summary.cut(self._clean(text), self._max_chars) if usable else None

    def _projected(self, result: Document) -> Document:
        try:
            return Document.of(fields.keep(result.value, self._kept))
        except ValueError as error:
            raise ToolError(f"The tool ran, but output_format withholds its result: {error}.") from None

    def _bounded(self, result: Document, text: str | None, call_id: str) -> Outcome:
        data = result.data
        if len(data) > MAX_RESULT_BYTES:
            return _too_large(result)
        oversize = len(data) > self._max_chars and self._too_long(result)
        if text is None and self._has_content(result):
            text = summary.summarise(content.readable(result.value), self._max_chars, call_id)
        elif text is None and oversize:
            text = summary.summarise(result.skimmed(self._max_chars), self._max_chars, call_id)
        return Outcome(data, text, oversize, upstream_ok=True)

    def _too_long(self, result: Document) -> bool:
        if result.data.startswith(b'"'):
            return len(result.data) > 12 * self._max_chars or len(result.value) > self._max_chars
        return len(result.data) > 4 * self._max_chars or len(result.data.decode()) > self._max_chars

    @staticmethod
    def _has_content(result: Document) -> bool:
        if content.may_be_blocks(result.data) and content.content_blocks(result.value) is not None:
            return True
        return content.may_hold_blobs(result.data) and any(content.payloads(result.value))

    def _clean(self, text: str) -> str:
        return mask_result(self._scrubber.text(well_formed(text)))

    def _clean_json(self, data: bytes) -> bytes:
        return mask_result_json(self._scrubber.json(data))

    def _failed(self, message: str) -> Outcome:
        return failure("ToolError", summary.cut(self._clean(message), 2 * _EXCERPT_CHARS), "yes")


def _lacks(value: Any, key: str) -> bool:
    return key not in value if isinstance(value, dict) else value is not None


def _too_large(result: Document) -> Outcome:
    sizes = f"{len(result.data) / (1 << 20):.1f} MiB, and the limit is {MAX_RESULT_BYTES >> 20} MiB"
    return failure("TooLarge", f"The tool ran, but its result is {sizes}. Ask for less.", "yes")


def _too_deep() -> Outcome:
    return failure("TooLarge", "The tool ran, but its result is nested too deeply.", "yes")


T = TypeVar("T")

_SLOW_BYTES = 1 << 18
# Well before the worker kills a sandbox, with all of its calls, for a job that does not stop.
_GRACE_SECONDS = 0.25


@cache
def _thread() -> ThreadPoolExecutor:
    """Only one thread: a decoded result takes many times its size, and more would only share the GIL."""
    executor = ThreadPoolExecutor(1, "reach-results")
    executor.submit(int)  # starts the thread, or raises before any real work is left in its queue
    return executor


async def offload_if_large(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Runs work on a large result in a thread, so that the sandbox's other calls go on meanwhile."""
    if size < _SLOW_BYTES:
        return work(*arguments)
    try:
        thread = _thread()
    except RuntimeError:  # the sandbox has no memory left for a thread's stack
        return work(*arguments)
    # The context holds the user's token, which the work must mask.
    return await _result(thread.submit(copy_context().run, collector_paused()(work), *arguments))


async def _result(queued: Future[T]) -> T:
    """The tool has run, so a cancellation loses its result only if that is stuck behind others."""
    ended = asyncio.wrap_future(queued)
    while not ended.done():
        try:
            await asyncio.wait([ended])
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, queued.cancel)
    return ended.result()
