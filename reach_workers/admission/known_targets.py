"""`known_targets`: the values, and patterns of values, that an operator vouches for."""

import re
from collections.abc import Iterable

from reach_workers.admission.values import is_web_address, normalized

_DOMAIN = r"[\w-]++(?:\.[\w-]++)++"
_PATH = r"/[^*]*+\*?[^*]*+"
# A `*` stands only where the fixed text around it says who owns every match.
_has_owner = re.compile(
    rf"[\w.+-]*+\*?[\w.+-]*+@(?:\*\.)?{_DOMAIN}|\*\.{_DOMAIN}(?::\d+)?(?:{_PATH})?|[^*]*?\w{_PATH}"
).fullmatch
_SCHEME = re.compile(r"\Ahttps?://(?=\*\.)", re.I)

_IN_MAILBOX = "[A-Za-z0-9._+-]+"
_IN_HOST = "[A-Za-z0-9.-]+"  # at another mark, a chat program might end the link early
_IN_PATH = "[A-Za-z0-9._+/-]*"


def checked_pattern(pattern: str) -> str:
    """Raises `ValueError`."""
    if "*" not in pattern:
        return pattern
    if not _has_owner(_SCHEME.sub("", pattern)):
        raise ValueError(
            f"anybody could match {pattern!r} in `known_targets`; a `*` may stand once before the @ of a"
            " domain (*@corp.example), once before a domain (*.corp.example), and once in a path"
            " (corp.example/docs/*)"
        )
    if ".." in pattern:
        raise ValueError(f"{pattern!r} in `known_targets` matches nothing, since it holds both `*` and `..`")
    return pattern


class KnownTargets:
    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self._values = {normalized(each) for each in patterns if "*" not in each}
        expressions = [_expression(each) for each in patterns if "*" in each]
        self._matches = re.compile("|".join(expressions) or "(?!)").fullmatch

    def __contains__(self, text: str) -> bool:
        value = normalized(text)
        if value in self._values:
            return True
        if ".." in value:
            return False
        # A link has lost its closing slash, which `corp.example/*` asks for.
        return bool(self._matches(value) or (is_web_address(value) and self._matches(f"{value}/")))


def _expression(pattern: str) -> str:
    pattern = _SCHEME.sub("", pattern)
    pattern = f"*.{normalized(pattern[2:])}" if pattern.startswith("*.") else normalized(pattern)
    expression, *pieces = pattern.split("*")
    at, expression = len(expression), re.escape(expression)
    for piece in pieces:
        is_mailbox = "/" not in pattern and "@" in pattern[at:]
        expression += _IN_PATH if "/" in pattern[:at] else _IN_MAILBOX if is_mailbox else _IN_HOST
        expression += re.escape(piece)
        at += 1 + len(piece)
    return expression
