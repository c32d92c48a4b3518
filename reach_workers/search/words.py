"""From text to search terms: English stems, and Chinese characters and their pairs."""

import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

import Stemmer

# Han, kana and Hangul: scripts in which a run of letters is not one word.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af"
_RUNS = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_JOINTS = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[a-z]{2})(?=\d)|(?<=\d)(?=[A-Z][a-z])"
)
_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")
_CONTRACTIONS = re.compile(r"(?<=[a-z])['’](?:s|m|d|t|re|ve|ll)\b", re.IGNORECASE)

# The closed word classes of English, and politeness. Particles such as "on" and "off" stay: they tell
# one action from its opposite.
_FUNCTION_WORDS = """
    a an the this that these those some any each every either neither both such other another
    i me my mine myself we us our ours ourselves you your yours yourself he him his she her hers
    it its itself they them their theirs something anything someone anyone
    am is are was were be been being do does did doing have has had having
    can could may might must shall should will would don doesn didn isn aren wasn couldn wouldn
    and or but nor so if then than because while as although whether also too very just really
    of to in at by for from with about into onto through during between within regarding
    what which who whom whose when where why how there here
    please kindly thanks thank hello hi hey
"""
STOP_WORDS = frozenset(_FUNCTION_WORDS.split())

_stemmer = Stemmer.Stemmer("english", 0)


def terms(text: str) -> list[str]:
    """The text's terms, in order and with repeats."""
    found: list[str] = []
    for unspaced, word in _RUNS.findall(_CONTRACTIONS.sub("", unicodedata.normalize("NFKC", text))):
        if word:
            found += _stems(word[:64])
        else:
            found += unspaced
            found += map("".join, pairwise(unspaced))
    return found


def spaced(identifier: str) -> str:
    """`crm.getURLStatus_v2` as `crm get URL Status v2`."""
    return " ".join(_JOINTS.sub(" ", unspaced or word) for unspaced, word in _RUNS.findall(identifier))


@lru_cache(50_000)
def _stems(word: str) -> tuple[str, ...]:
    parts = _JOINTS.sub(" ", word).casefold().split()
    if len(parts) > 1:
        parts.append(word.casefold())  # so that "youtube" finds "YouTube"
    plain = (_ACCENTS.sub("", unicodedata.normalize("NFD", part)) for part in parts)
    return tuple(_stemmer.stemWord(part) for part in plain if part not in STOP_WORDS)
