"""What the audit, logs and traces may keep of arguments and texts.

This is stricter than the masking of results: personal numbers and `sensitive` arguments go too.
"""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from reach_workers.calls import Call
from reach_workers.catalog.credentials import PREFIXED_TOKENS, utf8, word_start
from reach_workers.events import PREVIEW_CHARS
from reach_workers.results import fields
from reach_workers.results.masking import (
    MASK,
    Spans,
    mask_in_json,
    mask_in_text,
    mask_tokens,
    mask_tokens_json,
)
from reach_workers.results.summary import ELLIPSIS, cut, outline, without_unseen

MAX_ARGUMENT_CHARS = 4000
_REASON_CHARS = 1000

# Not the middle of an id such as SO-2025-0003, nor the fraction of a number.
_NUMBER_START = word_start(word=r"\w") + r"(?<![A-Za-z0-9]-)(?<!\d\.)"

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_SEPARATORS = b" ().-"
_FEWEST_DIGITS = b"0" * 9
_CARD = r"(?:[3-6]\d|2[2-7])\d\d(?:\d{9,15}|(?:[ -]\d{4}){3}(?:[ -]\d{3})?|[ -]\d{6}[ -]\d{4,5})"
_KINDS = (
    r"[1-8]\d{5}(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])\d{3}[\dXx]",  # Chinese resident ID
    f"(?P<card>{_CARD})",
    r"\d{3}-\d\d-\d{4}|\d{3} \d\d \d{4}",  # US social security number
    r"(?:(?:\+|00)?86[ -]?)?1[3-9]\d[ -]?\d{4}[ -]?\d{4}",  # Chinese mobile
    r"0[1-9]\d{1,2}-[2-9]\d{6,7}",  # Chinese landline
    r"(?:\+?1[ .-]?)?(?:\([2-9]\d\d\) ?|[2-9]\d\d[ .-])\d{3}[ .-]\d{4}",  # North American phone
    r"\+[1-9](?:[ ()-]{0,2}\d){8,14}",  # any phone with its country code
)
_PERSONAL = re.compile(
    rf"(?=[\d+(]){_NUMBER_START}(?:{'|'.join(_KINDS)})(?!\w|-[A-Za-z0-9]|\.(?!0\b)\d)".encode()
)

_encode = msgspec.json.Encoder(enc_hook=str).encode
_PREFIXES = "|".join(re.escape(pattern.hints[0].decode()) for pattern in PREFIXED_TOKENS)
# A text that was shortened before it got here may end in half a secret, which no other pattern matches.
_CUT_SECRET = re.compile(
    rf"(?:{word_start()}(?:{_PREFIXES}|[Bb]earer )[\w.~+/=-]*+"
    r"""|(?<=://)[^\s:/?#"]*+:(?!\d+$)[^\s/?#"@]++"""
    r"|(?<=PRIVATE KEY-----)[^-]++"
    rf"|{_NUMBER_START}(?P<number>[+(]?\d[\d ().-]*+))\Z",
    re.ASCII,
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d\.?")
_LONGEST_NUMBER = 24
_ENDS = tuple('}]"')


def mask_arguments(arguments: Any, sensitive: tuple[str, ...]) -> str:
    """JSON text of at most `MAX_ARGUMENT_CHARS`, without sensitive fields, tokens or personal numbers."""
    try:
        data = _encode(shown := _without(arguments, sensitive) if sensitive else arguments)
        if len(data) > MAX_ARGUMENT_CHARS:
            data = _encode(without_unseen(shown, MAX_ARGUMENT_CHARS))
        data = mask_personal_json(mask_tokens_json(data))
        if len(data) <= MAX_ARGUMENT_CHARS:
            return data.decode()
        return outline(msgspec.json.decode(data), MAX_ARGUMENT_CHARS)
    except (TypeError, ValueError, RecursionError):  # a refused call may carry anything, and is audited too
        return '"[not valid JSON]"'


def _without(arguments: Any, sensitive: tuple[str, ...]) -> Any:
    if not isinstance(arguments, dict):
        return MASK  # there is no telling which part is the sensitive one
    return fields.hidden(msgspec.json.decode(_encode(arguments)), fields.tree_of(sensitive))


def mask_text(text: str, limit: int) -> str:
    """At most `limit` characters, without tokens or personal numbers, whole or cut short."""
    masked = mask_personal(mask_tokens(text))
    if not text.endswith(_ENDS) and (tail := _cut_secret(masked, limit)):
        number = tail["number"]
        if not number or _may_be_cut(number, text, limit):
            masked = masked[: tail.start()] + ELLIPSIS
    return cut(masked, limit)


def _cut_secret(text: str, limit: int) -> re.Match[str] | None:
    # It lies within the last word, but for a number written in groups.
    start = max(text.rfind('"') + 1, text.rfind(" ") - _LONGEST_NUMBER, len(text) - 4 * limit)
    return _CUT_SECRET.search(text, start)


def _may_be_cut(number: str, text: str, limit: int) -> bool:
    """A whole message such as "The API answered 503" keeps its number."""
    if _DATE.fullmatch(number):
        return False
    seems_cut = text[0] in '{["' or len(utf8(text)) >= min(limit, PREVIEW_CHARS)
    return seems_cut or sum(map(str.isdigit, number)) >= 7


def mask_personal(text: str) -> str:
    """Phone, national ID and card numbers. For the audit only: a result may exist to deliver them."""
    return mask_in_text(text, _personal_spans)


def mask_personal_json(data: bytes) -> bytes:
    return mask_in_json(data, _personal_spans)


def _personal_spans(data: bytes) -> Spans:
    if _FEWEST_DIGITS not in data.translate(_DIGITS_AS_ZEROS, _SEPARATORS):
        return []
    return [match.span() for match in _PERSONAL.finditer(data) if not match["card"] or _is_card(match[0])]


def _is_card(number: bytes) -> bool:
    # A last group of three may be the security code rather than part of the number.
    return _passes_luhn(number) or (number[-4] in b" -" and _passes_luhn(number[:-4]))


def _passes_luhn(number: bytes) -> bool:
    digits = [byte - ord("0") for byte in reversed(number.translate(None, b" -"))]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


_FRAGMENT = 6  # bytes in a row that a text may not share with a value
_MOST_BYTES = 8000  # of values; beyond it, searching costs too much and the text is withheld


Spellings = frozenset[bytes] | None  # None when the values cannot be searched for


class SensitiveValues:
    """Masks the `sensitive` arguments of running calls in texts that repeat them, whole or in part.

    It indexes short fragments of the values, so a search costs the same however many calls there are.
    """

    def __init__(self) -> None:
        self._pieces: Counter[bytes] = Counter()  # every fragment, and each spelling's shorter beginnings
        self._short: Counter[bytes] = Counter()
        self._unsearchable = 0
        self._changes: Counter[Spellings] = (
            Counter()
        )  # indexed at the next search, as most calls print nothing

    def add(self, call: Call) -> Spellings:
        """Returns what `remove` takes."""
        spellings = _spellings_in(call)
        _tally(self._changes, spellings, 1)
        return spellings

    def remove(self, spellings: Spellings) -> None:
        _tally(self._changes, spellings, -1)

    def hidden_in(self, text: str) -> str:
        while self._changes:
            self._count(*self._changes.popitem())
        if self._unsearchable:
            return MASK
        if not self._pieces:
            return text
        return mask_in_text(text, lambda data: sorted(self._spans(data.lower())))

    def _count(self, spellings: Spellings, change: int) -> None:
        self._unsearchable += change * (spellings is None)
        for spelling in spellings or ():
            if len(spelling) < _FRAGMENT:
                _tally(self._short, spelling, change)
            for size in range(1, min(len(spelling), _FRAGMENT - 1) + 1):
                _tally(self._pieces, spelling[:size], change)
            for at in range(len(spelling) - _FRAGMENT + 1):
                _tally(self._pieces, spelling[at : at + _FRAGMENT], change)

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        # A long text may have been cut within a value's first fragment.
        for at in range(len(data) if len(data) >= PREVIEW_CHARS else len(data) - _FRAGMENT + 1):
            if data[at : at + _FRAGMENT] in self._pieces:
                yield _whole_characters(data, at, at + _FRAGMENT)
        for spelling in self._short:
            if spelling in data:
                yield from (found.span() for found in re.finditer(re.escape(spelling), data))


def safe_text(text: str, call: Call, limit: int) -> str:
    """Like `mask_text`, and also without the call's `sensitive` arguments."""
    if call.sensitive:
        values = SensitiveValues()
        values.add(call)
        text = values.hidden_in(text[: 4 * limit])
    return mask_text(text, limit)


def safe_reasons(call: Call) -> tuple[str, ...]:
    return tuple(safe_text(each, call, _REASON_CHARS) for each in call.reasons)


def _tally(counts: Counter[Any], key: bytes | Spellings, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]


def _spellings_in(call: Call) -> Spellings:
    try:
        values = set(_sensitive_values(call)) - {""}
    except (ValueError, RecursionError):
        return None
    if sum(map(len, values)) > _MOST_BYTES:
        return None
    return frozenset(spelling.encode().lower() for value in values for spelling in _spellings(value))


def _sensitive_values(call: Call) -> Iterator[str]:
    if not isinstance(call.arguments, dict):
        return _changed(call.arguments, None)
    copy = msgspec.json.decode(msgspec.json.encode(call.arguments))
    return _changed(call.arguments, fields.hidden(copy, fields.tree_of(call.sensitive)))


def _changed(value: Any, masked: Any) -> Iterator[str]:
    """The strings and numbers of `value` that `masked` does not show."""
    if value == masked or value is None or isinstance(value, bool):
        return
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _changed(child, masked[key] if isinstance(masked, dict) else None)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _changed(child, masked[index] if isinstance(masked, list) else None)
    elif isinstance(value, str) and isinstance(inner := _as_json(value), dict | list):
        yield from _changed(inner, masked and _as_json(masked))
    else:
        yield str(value).removesuffix(".0")


def _as_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None


def _spellings(value: str) -> set[str]:
    escaped = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value))
    encoded = (quote(value, safe=""), quote_plus(value), b64encode(value.encode()).decode())
    lines = filter(None, map(str.strip, value.splitlines()))  # a log is searched a line at a time
    return {value, *lines, *(each[1:-1] for each in escaped), *encoded}


def _whole_characters(data: bytes, start: int, end: int) -> tuple[int, int]:
    while data[start] & 0xC0 == 0x80:
        start -= 1
    while end < len(data) and data[end] & 0xC0 == 0x80:
        end += 1
    return start, end
