"""Masks our own secrets, in whichever encoding they come back."""

import base64
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from urllib.parse import unquote

from reach_workers.catalog.credentials import Pattern, PatternSearch, utf8, word_start
from reach_workers.results import masking

MAX_REMEMBERED = 1024

# Anything shorter turns up inside ordinary words, so it is masked only where it stands alone.
_DISTINCTIVE = 4
_HINT_CHARS = 16
_WINDOW = 1 << 18
_MOST_BYTES_PER_CHARACTER = 400  # in the longest spelling that a pattern accepts
_BACKSLASHES = r"\\\\{0,15}+"  # one escape, through up to five layers of JSON
_LINE_BREAK = rf"(?:\r|\n|{_BACKSLASHES}[rn]){{0,2}}"
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", '"': '"', "/": "/", "'": "'"}
_PASSWORD = re.compile(r"[\w+.-]+://[^:/]*:([^/]+)@.*|[^\s:/]+:(?!//)(\S{6,})|(?i:bearer|basic|token) (\S+)")

# In a secret that is a JSON document or a connection string.
_SECRET_FIELD = re.compile(
    r"""(?i)(?:key|secret|token|password|pwd)(?:"\s*:\s*"([^"\\]{6,})"|=([^\s&;]{6,}))"""
)


class Scrubber:
    """Knows the secrets that were given at first, and the latest `MAX_REMEMBERED` that were added."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._first = {value: _patterns(value) for value in values}
        self._added: dict[str, list[Pattern]] = {}
        self._find: masking.Finder | None = None
        self._lock = threading.Lock()

    def add(self, *values: str) -> None:
        """Learn secrets. Naming a known one again is cheap, and marks it as still in use."""
        with self._lock:
            for value in values:
                if value not in self._added:
                    self._find = None
                self._added[value] = self._added.pop(value, []) or _patterns(value)
            while len(self._added) > max(MAX_REMEMBERED, len(values)):
                self._forget_one(keep=set(values))

    def text(self, text: str) -> str:
        return masking.in_text(text, self._finder())

    def json(self, data: bytes) -> bytes:
        """JSON in, valid JSON out: the same object when it holds no secret."""
        return masking.in_json(data, self._finder())

    def binary(self, data: bytes) -> bytes:
        return masking.in_bytes(data, self._finder())

    def _forget_one(self, keep: set[str]) -> None:
        # One issuer's tokens share a length, so a token that rotates pushes out its own predecessors
        # rather than an older password that is still in use.
        candidates = [value for value in self._added if value not in keep]
        [(length, _)] = Counter(map(len, candidates)).most_common(1)
        del self._added[next(value for value in candidates if len(value) == length)]

    def _finder(self) -> masking.Finder:
        if finder := self._find:
            return finder
        with self._lock:
            known = self._first | self._added
            search = PatternSearch(pattern for patterns in known.values() for pattern in patterns)
            reach = _MOST_BYTES_PER_CHARACTER * max(map(len, known), default=0)
            self._find = partial(_in_windows, search.spans, reach)
            return self._find


def _in_windows(find: masking.Finder, reach: int, data: bytes) -> masking.Spans:
    """A pattern is slow beside its hints, so it should read only the part of a long text that has one."""
    size = max(_WINDOW, 16 * reach)
    if len(data) <= size:
        return find(data)
    spans = []
    for start in range(0, len(data), size):
        left = max(0, start - reach)
        found = find(data[left : start + size + reach])
        spans += [(left + at, left + end) for at, end in found if start <= left + at < start + size]
    return spans


def _patterns(secret: str) -> list[Pattern]:
    return [pattern for part in _parts(secret.strip()) for pattern in (_written(part), *_in_base64(part))]


def _parts(secret: str) -> set[str]:
    """The secret, and the pieces of it that may turn up alone."""
    parts = {secret} | {line.strip() for line in secret.splitlines() if len(line.strip()) >= _DISTINCTIVE}
    for match in filter(None, (_PASSWORD.fullmatch(secret), *_SECRET_FIELD.finditer(secret))):
        password = match[match.lastindex or 0]
        parts |= {password, unquote(password).strip()}
    return parts - {""}


def _written(secret: str) -> Pattern:
    """Encoders disagree on what to escape, so each character may come in any of its spellings."""
    source = "".join(_run(char, len(list(run))) for char, run in groupby(secret))
    if len(secret) < _DISTINCTIVE:
        source = f"{word_start()}{source}(?![A-Za-z0-9])"
    word = _longest_word(secret) or secret[0]
    unit, byte = word.encode("utf-16-be", "surrogatepass")[:2].hex(), utf8(word)[:1].hex()
    escapes = [f"\\u{unit}", f"%{byte}", f"%25{byte}"]
    return Pattern("secret", {word, *escapes, *(each[:-4] + each[-4:].upper() for each in escapes)}, source)


def _in_base64(secret: str) -> Iterator[Pattern]:
    """For each alignment, the characters that do not depend on the secret's neighbours."""
    data = utf8(secret)
    if len(data) < _DISTINCTIVE:
        yield _written(base64.b64encode(data).decode())
        return
    for shift in range(3):
        core = base64.b64encode(bytes(shift) + data).decode()[(0, 2, 3)[shift] : (shift + len(data)) * 4 // 3]
        # A line break can spoil one hint but not both.
        halves = (
            [core[:24], core[24:48]] if len(core) >= 40 else [core[: len(core) // 2], core[len(core) // 2 :]]
        )
        hints = [_longest_word(half) or half[0] for half in (halves if len(core) >= 12 else [core])]
        source = _LINE_BREAK.join(_BASE64_SIGNS.get(char, char) for char in core)
        yield Pattern("secret", hints, source)


def _longest_word(text: str) -> str:
    words: list[str] = re.findall("[A-Za-z0-9]+", text)
    return max(words, key=len, default="")[:_HINT_CHARS]


def _run(char: str, count: int) -> str:
    if char == "\\":  # as one repetition: several in a row would backtrack without end
        return rf"(?:\\|u005[cC]|%(?:25)?5[cC]){{{count},{count * 32}}}"
    return _spellings(char) * count


def _spellings(char: str) -> str:
    units = char.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [
        re.escape(char),
        "".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in units),
        "".join(f"%(?:25)?(?i:{byte:02x})" for byte in utf8(char)),
    ]
    if char in _SHORT_ESCAPES:
        forms.append(_BACKSLASHES + _SHORT_ESCAPES[char])
    if char == " ":
        forms.append(r"\+")
    return f"(?:{'|'.join(forms)})"


_BASE64_SIGNS = {"+": f"(?:-|{_spellings('+')})", "/": f"(?:_|{_spellings('/')})"}
