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

_DISTINCTIVE = 4  # anything shorter turns up by chance
_LONGEST_WORD = 11
_HINT_CHARS = 16
_WINDOW = 1 << 18
_MOST_BYTES_PER_CHARACTER = 400  # in the longest spelling that a pattern accepts
_BACKSLASHES = r"\\\\{0,15}+"  # one escape, through up to five layers of JSON
_LINE_BREAK = rf"(?:\r|\n|{_BACKSLASHES}[rn]){{0,2}}"
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", '"': '"', "/": "/", "'": "'"}
_PASSWORD = re.compile(r"[\w+.-]+://[^:/]*:(.+)@.*|[^\s:/]+:(?!//)(\S{6,})")
_AUTHORIZATION = re.compile(r"(?i:bearer|basic|token) (\S+)")
_URL_NAMES = re.compile(r"([\w+.-]+)://([^:/]*):.+@[^/]*/?([^?]*).*")  # its scheme, user and database
_PASSWORD_LABEL = r"""(?i:(?:password|passwd|pwd|secret)[\\"']{0,8} ?[:=]|(?:key|token)=)[ \\"']{0,8}"""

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


def is_weak(secret: str) -> bool:
    """Whether the secret is, or holds, a password that cannot be told from ordinary text."""
    secret = secret.strip()
    return _is_word(secret) or any(_is_weak_password(each, secret) for each in _passwords(secret))


def _is_word(text: str) -> bool:
    is_word = text.isalpha() and text.isascii() and text in (text.lower(), text.upper(), text.title())
    return len(text) < _DISTINCTIVE or (len(text) <= _LONGEST_WORD and (is_word or text.isdigit()))


def _is_weak_password(password: str, secret: str) -> bool:
    names = _URL_NAMES.fullmatch(secret)
    return _is_word(password) or bool(names and password in names.groups())


def _passwords(secret: str) -> set[str]:
    """The passwords inside a URL, a `user:password` pair, a JSON document or a connection string."""
    matches = filter(None, (_PASSWORD.fullmatch(secret), *_SECRET_FIELD.finditer(secret)))
    written = {match[match.lastindex or 0] for match in matches}
    return (written | {unquote(each).strip() for each in written}) - {""}


def _patterns(secret: str) -> list[Pattern]:
    """Patterns for the secret, and for the pieces of it that may turn up alone."""
    secret = secret.strip()
    parts = {secret} | {line.strip() for line in secret.splitlines() if len(line.strip()) >= _DISTINCTIVE}
    if header := _AUTHORIZATION.fullmatch(secret):
        parts.add(header[1])
    patterns = []
    for password in _passwords(secret):
        if _is_weak_password(password, secret):
            # Masking `postgres` everywhere would garble results, and give the password away by its gaps.
            patterns += [_written(password, before=_PASSWORD_LABEL), *_in_base64(f":{password}")]
            patterns.append(_written(password, before="(?::|%3[Aa])", after="(?=@|%40)"))
        else:
            parts.add(password)
    for part in parts - {""}:
        alone = word_start(word=r"\w") if _is_word(part) else ""  # or `shop` would be masked in `workshop`
        patterns += [_written(part, before=alone), *_in_base64(part)]
    return patterns


def _written(secret: str, before: str = "", after: str = r"(?!\w)") -> Pattern:
    """Encoders disagree on what to escape, so each character may come in any of its spellings.

    With `before`, the secret counts only between the regular expressions `before` and `after`.
    """
    source = "".join(_run(char, len(list(run))) for char, run in groupby(secret))
    if before:
        source = f"{before}({source}){after}"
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
