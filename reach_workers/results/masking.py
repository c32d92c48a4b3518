"""Masking: replaces secrets with `[masked]` in text, bytes or JSON.

There are two ways to find a secret. `Scrubber` knows the values of our own. `mask_tokens` and `mask_result`
know what anybody's credentials look like. Fields that are hidden by name are in `fields.py`.
"""

import base64
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import groupby
from urllib.parse import unquote

import msgspec

from reach_workers.catalog.credentials import CREDENTIALS, Pattern, PatternSearch, utf8, word_start

MASK = "[masked]"

Spans = list[tuple[int, int]]
Finder = Callable[[bytes], Spans]

_MASK = MASK.encode()
_NUMBER_BYTES = b"0123456789+-.eE"
_NUMBER = re.compile(rb"-?\d[\d.eE+-]*")
_CHARACTER_ESCAPE = re.compile(rb"\\[u/]")  # such an escape may spell a part of the match
_COLON = re.compile(rb"\s*:")


# Replacing what a search finds


def mask_in_bytes(data: bytes, find: Finder) -> bytes:
    spans = find(data)
    return _replaced(data, 0, len(data), spans) if spans else data


def _replaced(data: bytes, done: int, stop: int, spans: Spans) -> bytes:
    parts: list[bytes] = []
    for start, end in spans:
        if start >= done:
            parts += (data[done:start], _MASK)
        done = max(done, end)
    return b"".join([*parts, data[done:stop]])


def mask_in_text(text: str, find: Finder) -> str:
    data = utf8(text)
    masked = mask_in_bytes(data, find)
    return text if masked is data else masked.decode("utf-8", "surrogatepass")


def mask_in_json(data: bytes, find: Finder) -> bytes:
    """Rewrites only the keys, strings and numbers that hold a match, so the JSON stays valid."""
    spans = find(data)
    if not spans:
        return data
    parts: list[bytes] = []
    done = 0
    in_place: Spans = []  # those after `done` that need no decoding
    keys: dict[bytes, int] = {}
    # With the escaped backslashes and quotes blanked, each remaining quote opens or closes a string.
    plain = data.replace(b"\\\\", b"\\\0").replace(b'\\"', b"\\\0") if b"\\" in data else data
    for start, end, inside in _scalars(plain, spans):
        is_key = _COLON.match(data, end)
        if inside and not is_key and _clear_of_escapes(plain, start, end, inside):
            in_place += inside
            continue
        old = data[start:end]
        text = _text_of(old)
        masked = mask_in_text(text, find)
        if masked is text:
            continue
        # Two masked keys must not become one, or a value would be lost.
        if is_key and (number := keys.setdefault(old, len(keys) + 1)) > 1:
            masked += f"#{number}"
        parts += (_replaced(data, done, start, in_place), msgspec.json.encode(masked))
        done, in_place = end, []
    return b"".join([*parts, _replaced(data, done, len(data), in_place)]) if parts or in_place else data


def _clear_of_escapes(plain: bytes, opening: int, stop: int, spans: Spans) -> bool:
    """Whether the spans can be replaced where they are. Decoding the string first is three times slower."""
    has_escapes = plain.find(b"\\", opening, stop) >= 0
    may_spell = has_escapes and _CHARACTER_ESCAPE.search(plain, opening, stop)
    for start, end in spans:
        if end >= stop or (has_escapes and plain.find(b"\\", start - 1, end) >= 0):
            return False
        if may_spell and _CHARACTER_ESCAPE.search(plain, max(0, start - 6), end + 2):
            return False
    return True


def _text_of(scalar: bytes) -> str:
    if not scalar.startswith(b'"'):
        return scalar.decode()
    try:
        return msgspec.json.decode(scalar, type=str)
    except msgspec.DecodeError:  # half of a surrogate pair: keep its escapes as text
        return scalar[1:-1].decode(errors="replace")


def _scalars(plain: bytes, spans: Spans) -> Iterator[tuple[int, int, Spans]]:
    """The strings and numbers in which the spans begin. A string comes with its spans."""
    done = 0  # always outside a string
    for index, (at, _) in enumerate(spans):
        if at < done:
            continue
        if plain.count(b'"', done, at) % 2:
            start, done = plain.rindex(b'"', done, at), plain.index(b'"', at) + 1
            yield start, done, spans[index : bisect_left(spans, (done,), index)]
        elif number := _NUMBER.match(plain, done + len(plain[done : at + 1].rstrip(_NUMBER_BYTES))):
            done = number.end()
            yield number.start(), done, []
        else:
            done = at


# Anybody's tokens, by their shape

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


def mask_tokens(text: str) -> str:
    """Masks whatever is shaped like a credential. For logs, errors and the audit."""
    return mask_in_text(text, CREDENTIALS.spans)


def mask_tokens_json(data: bytes) -> bytes:
    return mask_in_json(data, CREDENTIALS.spans)


def mask_result(text: str) -> str:
    """Masks tokens, but leaves the page cursors, ids and signed links that a next call needs."""
    return mask_in_text(text, _result_spans)


def mask_result_json(data: bytes) -> bytes:
    return mask_in_json(data, _result_spans)


def _result_spans(data: bytes) -> Spans:
    return CREDENTIALS.spans(data, _is_handle)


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


# Our own secrets, in whichever encoding they come back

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
_BEFORE_KEY_ID = (b"X-Amz-Credential=", b"AWSAccessKeyId=", b"x-oss-credential=", b"OSSAccessKeyId=")

# In a secret that is a JSON document or a connection string.
_SECRET_FIELD = re.compile(
    r"""(?i)(?:key|secret|token|password|pwd)(?:"\s*:\s*"([^"\\]{6,})"|=([^\s&;]{6,}))"""
)


# The user's own token, for the call at hand. Thousands of those would make one search for them all slow.
call_token: ContextVar[str | None] = ContextVar("call_token", default=None)


class Scrubber:
    """Knows the secrets that were given at first, the latest `MAX_REMEMBERED` added, and `call_token`."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._first = {value: _patterns(value) for value in values}
        self._added: dict[str, list[Pattern]] = {}
        self._find: Finder | None = None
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
        return mask_in_text(text, self._finder())

    def json(self, data: bytes) -> bytes:
        """JSON in, valid JSON out: the same object when it holds no secret."""
        return mask_in_json(data, self._finder())

    def binary(self, data: bytes) -> bytes:
        return mask_in_bytes(data, self._finder())

    def unfinished(self, text: str) -> str:
        """For a text that may break off inside a secret: it also masks an end that begins like one."""
        text = self.text(text)
        secrets = [each.strip() for each in self._first | self._added]
        parts = (part for each in secrets for part in (*each.splitlines(), *_passwords(each)))
        start = min((_cut_at(text, part) for part in parts), default=len(text))
        return text if start == len(text) else text[:start] + MASK

    def _forget_one(self, keep: set[str]) -> None:
        # One issuer's tokens share a length, so a token that rotates pushes out its own predecessors
        # rather than an older password that is still in use.
        candidates = [value for value in self._added if value not in keep]
        [(length, _)] = Counter(map(len, candidates)).most_common(1)
        del self._added[next(value for value in candidates if len(value) == length)]

    def _finder(self) -> Finder:
        find, token = self._find or self._new_finder(), call_token.get()
        return partial(_with_token, find, token) if token else find

    def _new_finder(self) -> Finder:
        with self._lock:
            known = self._first | self._added
            search = PatternSearch(pattern for patterns in known.values() for pattern in patterns)
            overlap = _MOST_BYTES_PER_CHARACTER * max(map(len, known), default=0)
            self._find = partial(_secret_spans, search.spans, overlap)
            return self._find


def _cut_at(text: str, secret: str) -> int:
    """Where the text's end starts to spell the secret; its length if it does not."""
    at = max(0, len(text) - len(secret))
    while len(secret) >= _DISTINCTIVE and (at := text.find(secret[:_DISTINCTIVE], at)) >= 0:
        if secret.startswith(text[at:]):
            return at
        at += 1
    return len(text)


def _secret_spans(find: Finder, overlap: int, data: bytes) -> Spans:
    """Leaves the id of our access key in a signed link, which is of no use without it."""
    spans = _in_windows(find, overlap, data)
    return [span for span in spans if not data.endswith(_BEFORE_KEY_ID, 0, span[0])] if spans else spans


def _with_token(find: Finder, token: str, data: bytes) -> Spans:
    for hint in _token_hints(token):
        if hint in data:
            return sorted(find(data) + _token_finder(token)(data))
    return find(data)


@lru_cache(16_384)
def _token_hints(token: str) -> tuple[bytes, ...]:
    """All that is kept for most tokens: their patterns are large, and few results need them."""
    return tuple({hint for pattern in _patterns(token) for hint in pattern.hints})


@lru_cache(64)
def _token_finder(token: str) -> Finder:
    overlap = _MOST_BYTES_PER_CHARACTER * len(token)
    return partial(_in_windows, PatternSearch(_patterns(token)).spans, overlap)


def _in_windows(find: Finder, overlap: int, data: bytes) -> Spans:
    """Searches a long text in pieces, so that a slow pattern reads only the pieces that hold its hint."""
    size = max(_WINDOW, 16 * overlap)
    if len(data) <= size:
        return find(data)
    spans = []
    for start in range(0, len(data), size):
        left = max(0, start - overlap)
        found = find(data[left : start + size + overlap])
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
            patterns += [_in_any_spelling(password, before=_PASSWORD_LABEL), *_in_base64(f":{password}")]
            patterns.append(_in_any_spelling(password, before="(?::|%3[Aa])", after="(?=@|%40)"))
        else:
            parts.add(password)
    for part in parts - {""}:
        alone = word_start(word=r"\w") if _is_word(part) else ""  # or `shop` would be masked in `workshop`
        patterns += [_in_any_spelling(part, before=alone), *_in_base64(part)]
    return patterns


def _in_any_spelling(secret: str, before: str = "", after: str = r"(?!\w)") -> Pattern:
    """Encoders disagree on what to escape, so each character may come in any of its spellings.

    With `before`, the secret counts only between the regular expressions `before` and `after`.
    """
    first, *others = (_run(char, len(list(run))) for char, run in groupby(secret))
    rest = "".join(others)
    if "\\" not in secret:  # the usual spelling, tried as one literal, spares a branch for each character
        rest = f"(?:{re.escape(secret.lstrip(secret[0]))}|{rest})"
    source = first + rest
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
        yield _in_any_spelling(base64.b64encode(data).decode())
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
