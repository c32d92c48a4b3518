"""Masks what only looks private: anybody's tokens, and numbers that identify a person."""

import re

from reach_workers.catalog.credentials import CREDENTIALS, word_start
from reach_workers.results import masking

# Not the middle of an id such as SO-2025-0003, nor the fraction of a number.
NUMBER_START = word_start(word=r"\w") + r"(?<![A-Za-z0-9]-)(?<!\d\.)"

_MANY_DIGITS = re.compile(rb"\d(?:[ ().-]{0,2}\d){8}")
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
    rf"(?=[\d+(]){NUMBER_START}(?:{'|'.join(_KINDS)})(?!\w|-[A-Za-z0-9]|\.(?!0\b)\d)".encode()
)

# Shapes that cursors, ids and signed links share with credentials.
_KEY_IDS = ("AWS access key", "Alibaba Cloud access key")  # useless without their secret half
_SHORTEST_REAL_API_KEY = 35
_LONGEST_LINK = 4096
_INSIDE_LINK = re.compile(rb"""(?:[^\s"'<>(),\\]|\\+(?:/|u00(?:26|3[dD])))*(?:[=/]|%3[dD]|u003[dD])""")
_FIELD_BEFORE = re.compile(rb"""(?<![\w-])([\w-]++)[\\"']*+ ?[:=][ \\"'\[]*+(?:[\w-]*[_-])?\Z""")
_WORD = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HANDLE_WORDS = frozenset(
    b"cursor page paging pagination next prev previous continuation continue marker offset after before "
    b"scroll bookmark sync delta skip skiptoken deltatoken pagetoken nexttoken resume".split()
)
_ID_WORDS = frozenset(b"id ids uuid sku ref reference slug etag".split())
_CREDENTIAL_WORDS = frozenset(b"access refresh session secret auth authorization password api apikey".split())


def mask_result(text: str) -> str:
    """Masks tokens, but leaves the page cursors, ids and signed links that a next call needs."""
    return masking.in_text(text, _result_spans)


def mask_result_json(data: bytes) -> bytes:
    return masking.in_json(data, _result_spans)


def _result_spans(data: bytes) -> masking.Spans:
    if not CREDENTIALS.spans(data):
        return []
    found = CREDENTIALS.matches(data)
    return sorted(match.span(match.re.groups) for kind, match in found if not _is_handle(kind, match))


def _is_handle(kind: str, match: re.Match[bytes]) -> bool:
    """Whether a token is, by the field or link that holds it, something to pass on and not a login."""
    short_key = kind == "API key" and len(match[0]) < _SHORTEST_REAL_API_KEY
    if kind != "JWT" and kind not in _KEY_IDS and not short_key:
        return False
    data, start = match.string, match.start()
    field = _FIELD_BEFORE.search(data[max(0, start - 80) : start])
    words = [word.lower() for word in _WORD.findall(field[1])] if field else []
    is_login = not _CREDENTIAL_WORDS.isdisjoint(words) or words == [b"id", b"token"]
    if _in_link(data, start):
        return kind in _KEY_IDS or not (is_login or b"key" in words)
    return bool(words) and not is_login and (words[-1] in _ID_WORDS or not _HANDLE_WORDS.isdisjoint(words))


def _in_link(data: bytes, start: int) -> bool:
    """Whether a path segment or a query value of a web address begins here."""
    earliest = max(0, start - _LONGEST_LINK)
    scheme = max(data.rfind(each, earliest, start) for each in (b"https:", b"http:"))
    return scheme >= 0 and bool(_INSIDE_LINK.fullmatch(data, scheme, start))


def mask_tokens(text: str) -> str:
    return masking.in_text(text, CREDENTIALS.spans)


def mask_tokens_json(data: bytes) -> bytes:
    return masking.in_json(data, CREDENTIALS.spans)


def mask_personal(text: str) -> str:
    """Phone, national ID and card numbers. For the audit only: a result may exist to deliver them."""
    return masking.in_text(text, _personal_spans)


def mask_personal_json(data: bytes) -> bytes:
    return masking.in_json(data, _personal_spans)


def _personal_spans(data: bytes) -> masking.Spans:
    if not _MANY_DIGITS.search(data):
        return []
    return [match.span() for match in _PERSONAL.finditer(data) if not match["card"] or _is_card(match[0])]


def _is_card(number: bytes) -> bool:
    # A last group of three may be the security code rather than part of the number.
    return _passes_luhn(number) or (number[-4] in b" -" and _passes_luhn(number[:-4]))


def _passes_luhn(number: bytes) -> bool:
    digits = [byte - ord("0") for byte in reversed(number.translate(None, b" -"))]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
