"""Replaces parts of the text in a JSON value, as a guard asks."""

from collections.abc import Mapping
from typing import Any

import msgspec
from ahocorasick_rs import AhoCorasick, MatchKind

from reach_workers.calls import MAX_RESULT_BYTES

# A number with a fraction stays as it was written: through a float it could lose digits.
_decode = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text.encode())).decode


class Replacer:
    """Replaces in one pass, the longest match first. Raises `ValueError` if the text grows too large."""

    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._search = AhoCorasick(list(replacements), matchkind=MatchKind.LeftmostLongest)
        self._new = list(replacements.values())
        self._room = MAX_RESULT_BYTES

    def text(self, text: str) -> str:
        pieces, done = [], 0
        for index, start, end in self._search.find_matches_as_indexes(text):
            pieces += [text[done:start], self._new[index]]
            done, self._room = end, self._room - len(self._new[index])
        if self._room < 0:
            raise ValueError("its replacements make the result too large")
        return "".join([*pieces, text[done:]]) if pieces else text

    def json(self, data: bytes) -> bytes:
        return msgspec.json.encode(self._value(_decode(data)))

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(each) for each in value]
        if isinstance(value, dict):
            replaced: dict[str, Any] = {}
            for key, each in value.items():
                name = self.text(key)
                while name in replaced:  # two keys have become one, and neither value may be lost
                    name = f"{name} ({len(replaced) + 1})"
                replaced[name] = self._value(each)
            return replaced
        if type(value) not in (str, int):
            return value
        new = self.text(text := str(value))
        return value if new is text else new
