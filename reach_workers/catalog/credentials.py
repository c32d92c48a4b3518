"""What credentials look like, and a search for many patterns in one pass."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from ahocorasick_rs import BytesAhoCorasick

# Hints are looked for a window at a time, so that a text made of nothing else takes little memory.
_WINDOW = 1 << 16
_LONGEST_HINT = 64


class Pattern:
    """A regular expression over UTF-8, and hints: literals, one of which is in every match.

    Where it has a group, only that part of a match is secret.
    """

    def __init__(self, kind: str, hints: Iterable[str], source: str) -> None:
        self.kind = kind
        self.hints = [utf8(hint) for hint in hints]
        self._source = source

    @cached_property
    def regex(self) -> re.Pattern[bytes]:
        return re.compile(utf8(self._source))


class PatternSearch:
    """Runs only the patterns whose hints occur, which for most texts is none."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        hints = [(hint, pattern) for pattern in patterns for hint in pattern.hints]
        self._owners = [pattern for _, pattern in hints]
        self._find = BytesAhoCorasick([hint for hint, _ in hints]).find_matches_as_indexes

    def spans(
        self, data: bytes, skip: Callable[[str, re.Match[bytes]], bool] | None = None
    ) -> list[tuple[int, int]]:
        """Where the secret parts are, in order. They may overlap. `skip` is given each kind and match."""
        if len(data) <= _WINDOW and not self._find(data):
            return []
        found = self.matches(data)
        return sorted([each.span(each.re.groups) for kind, each in found if not (skip and skip(kind, each))])

    def matches(self, data: bytes) -> Iterator[tuple[str, re.Match[bytes]]]:
        hinted: set[int] = set()
        for start in range(0, len(data), _WINDOW):
            window = data[start : start + _WINDOW + _LONGEST_HINT]
            hinted.update([hit[0] for hit in self._find(window, overlapping=True)])
        for pattern in dict.fromkeys(self._owners[index] for index in sorted(hinted)):
            for match in pattern.regex.finditer(data):
                yield pattern.kind, match


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def word_start(after: str = "", word: str = "A-Za-z0-9") -> str:
    """A regex that holds where `after`, just matched, began a word. An escape such as `\\n` is no letter."""
    escapes = (r"\\[nrtbf]", r"%[0-9A-Fa-f]{2}", r"\\u[0-9A-Fa-f]{4}")
    return f"(?:(?<![{word}]{after})|" + "|".join(f"(?<={escape}{after})" for escape in escapes) + ")"


def _tokens(kind: str, prefixes: str, rest: str, word: str = "A-Za-z0-9") -> list[Pattern]:
    # The literal comes first, because `re` then skips ahead to it.
    literals = {prefix: re.escape(prefix) for prefix in prefixes.split()}
    return [
        Pattern(kind, [prefix], each + word_start(each, word) + rest) for prefix, each in literals.items()
    ]


_PEM_BODY = r"(?:[A-Za-z0-9+/=\s\\:,.]++|-(?!-))"
_PEM_REST = (
    rf"[A-Z0-9 ]{{0,24}}PRIVATE KEY[A-Z ]{{0,8}}-----(?:{_PEM_BODY}*+-----END[A-Z0-9 ]{{0,48}}-----"
    rf"|(?=[^\"]{{0,160}}?[A-Za-z0-9+/]{{20}}){_PEM_BODY}*+)"
)
# A digit, a change of case or an endless word tells a token from prose and from YOUR_TOKEN_HERE.
_BEARER_REST = (
    r"(?: {1,4}|%20)(?=[\w.~+/-]{0,64}?(?:\d|[a-z][A-Z]|[A-Za-z]{24}))([\w~+/-][\w.~+/-]{10,}[\w~+/-]=*)"
)
# Not a port, and not a placeholder such as ${PASSWORD}, <password> or ***.
_URL_REST = r"""[^\s:/?#"]{0,128}+:(?!\d+[,;)'\\]|\$\{|\$[A-Z_]+@|[{<\[]|\*+@)([^\s/?#"]{1,256})@"""

# To stay linear, a pattern may read an unbounded run only if it then succeeds or cannot start inside it.
PREFIXED_TOKENS = [
    *_tokens("API key", "sk-", r"(?=[\w-]{0,48}?[A-Za-z0-9]{16})[\w-]{16,}"),
    *_tokens("Stripe key", "sk_live_ sk_test_ rk_live_ rk_test_ whsec_", r"[A-Za-z0-9]{16,}"),
    *_tokens("GitHub token", "ghp_ gho_ ghu_ ghs_ ghr_", r"[A-Za-z0-9]{20,}"),
    *_tokens("GitHub token", "github_pat_", r"\w{22,}"),
    *_tokens("GitLab token", "glpat-", r"[\w-]{20,}(?:\.\w{2}\.\w{9,})?"),
    *_tokens("Slack token", "xox", r"[a-z]-[A-Za-z0-9-]{10,}"),
    *_tokens("Slack token", "xapp-", r"\d-[A-Za-z0-9-]{10,}"),
    *_tokens("AWS access key", "AKIA ASIA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    *_tokens("Alibaba Cloud access key", "LTAI", r"[A-Za-z0-9]{12,20}(?![A-Za-z0-9])"),
    *_tokens("Google API key", "AIza", r"[\w-]{35,}"),
    *_tokens("Google access token", "ya29.", r"[\w.-]{20,}"),
    *_tokens("Vault token", "hvs. hvb. hvr.", r"[\w-]{20,}"),
    *_tokens("Hugging Face token", "hf_", r"[A-Za-z]{34,}"),
    *_tokens("npm token", "npm_", r"[A-Za-z0-9]{36,}"),
    *_tokens("PyPI token", "pypi-AgE", r"[\w-]{40,}"),
    *_tokens("Reach API key", "reach_", r"(?=[\w-]{0,42}[A-Z])[\w-]{43}(?![\w-])"),
    *_tokens("JWT", "eyJ", r"[\w-]{8,}+\.[\w-]*+\.[\w-]*+(?:\.[\w-]++\.[\w-]++)?", word=r"\w-"),
]
CREDENTIALS = PatternSearch(
    [
        *PREFIXED_TOKENS,
        *_tokens("bearer token", "Bearer bearer BEARER", _BEARER_REST),
        Pattern("private key", ["PRIVATE KEY"], "-----BEGIN " + _PEM_REST),
        Pattern("password in a URL", ["@"], "://" + _URL_REST),
        Pattern("password in a URL", [":\\/", ":\\\\/", ":\\\\\\/"], r":\\{1,7}/\\{1,7}/" + _URL_REST),
    ]
)


def find_credential(text: str) -> str | None:
    """The kind of a credential that is written in the text, if there is one."""
    return next((kind for kind, _ in CREDENTIALS.matches(utf8(text))), None)
