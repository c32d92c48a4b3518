"""Ranking by words: splitting English and Chinese text into terms, a tool's searchable text, and BM25."""

import math
import re
import sys
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import Stemmer

from reach_workers.catalog.definitions import Tool

WeightedTerms = tuple[Sequence[str], float]  # terms, and the weight of each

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


MAX_FIELD_CHARS = 4000
MAX_EXAMPLES = 50

_NAME_WEIGHT = 2.0
_KEYWORD_WEIGHT = 2.0
_PARAMETER_WEIGHT = 0.5
_EXAMPLE_WEIGHT = 0.3  # any more, and tools with examples take requests from tools without


_SUMMARY_END = re.compile(r"(?<!^Deprecated\.)(?<=[.?!])\s|[\n。]")
_ONLY_A_ROUTE = re.compile(r"[A-Z]+ /")  # the description of an operation that has none
SEARCHING = "#search"
_ACTIONS = {
    "#create": "create add new make post register submit",
    "#read": "get fetch retrieve show read view list",
    "#update": "update edit change modify rename set patch",
    "#delete": "delete remove",
    SEARCHING: "search find lookup query",
}
_ACTION_OF = {term: action for action, verbs in _ACTIONS.items() for term in terms(verbs)}


def tool_fields(tool: Tool) -> list[WeightedTerms]:
    weighted = [
        (tool.name, _NAME_WEIGHT),
        (" ".join(tool.keywords), _KEYWORD_WEIGHT),
        (tool.description, 1.0),
        (tool.when_to_use, 1.0),
        (tool.group or "", 1.0),
        (tool_parameters(tool), _PARAMETER_WEIGHT),
        ("\n".join(tool_examples(tool)), _EXAMPLE_WEIGHT),
    ]
    return [(terms(text[:MAX_FIELD_CHARS]), weight) for text, weight in weighted]


def tool_headline(tool: Tool) -> tuple[str, str]:
    """What a tool does, in the fewest words: its own name, and the first sentence of its description."""
    name = spaced(tool.name.removeprefix(f"{tool.upstream}."))
    summary = _SUMMARY_END.split(tool.description[:MAX_FIELD_CHARS], 1)[0]
    return name, "" if _ONLY_A_ROUTE.match(summary) else summary


def with_actions(found: list[str]) -> list[str]:
    """Adds a term for the kind of each common verb, so that "edit" finds `update_message`."""
    return found + [_ACTION_OF[term] for term in found if term in _ACTION_OF]


def tool_purpose(tool: Tool) -> str:
    parts = (tool.description, tool.when_to_use, ", ".join(tool.keywords))
    return " ".join(filter(None, parts))[:MAX_FIELD_CHARS]


def tool_examples(tool: Tool) -> list[str]:
    return [example[:MAX_FIELD_CHARS] for example in tool.examples[:MAX_EXAMPLES]]


def tool_parameters(tool: Tool) -> str:
    """The names, descriptions and choices of the arguments, outermost first."""
    return " ".join(_phrases(tool.input_schema))[:MAX_FIELD_CHARS]


def _phrases(schema: dict[str, Any]) -> Iterator[str]:
    pending: list[Any] = [schema]
    for part in pending:
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            for keyword, value in part.items():
                if keyword == "description" and isinstance(value, str):
                    yield value
                elif keyword == "enum" and isinstance(value, list):
                    yield from (choice for choice in value if isinstance(choice, str))
                elif keyword == "properties" and isinstance(value, dict):
                    yield from map(spaced, value)
                    pending += value.values()
                else:
                    pending.append(value)


UNIT = 1024  # scores are whole numbers of 1/UNIT
_SATURATION = 2.5  # k1
_LENGTH_PENALTY = 0.75  # b
_COMMON_SHARE = 1 / 64


class Bm25:
    """Never changes once built, so threads can share it.

    Walking the documents of a common term would take most of a search. Such a term is kept as one long
    integer, with 32 bits for each document: a single addition then scores them all.
    """

    def __init__(self, documents: Iterable[Iterable[WeightedTerms]]) -> None:
        counted = [_count(fields) for fields in documents]
        self._size = len(counted)
        self._zeros = array("I", [0]) * self._size
        self._common: dict[str, int] = {}
        self._rare: dict[str, tuple[tuple[int, int], ...]] = {}
        for term, matches in _invert(counted).items():
            self._keep(term, matches)

    def __contains__(self, term: str) -> bool:
        return term in self._common or term in self._rare

    def scores(self, terms: Iterable[str]) -> "array[int]":
        """Each document's score, in `UNIT`s. A repeated term counts once."""
        wanted = set(terms)
        packed = sum(self._common[term] for term in wanted if term in self._common)
        scores = array("I", packed.to_bytes(self._size * self._zeros.itemsize, sys.byteorder))
        for term in wanted:
            for document, score in self._rare.get(term, ()):
                scores[document] += score
        return scores

    def _keep(self, term: str, matches: list[tuple[int, float]]) -> None:
        rarity = math.log(1 + (self._size - len(matches) + 0.5) / (len(matches) + 0.5))
        scored = tuple((document, math.ceil(UNIT * rarity * strength)) for document, strength in matches)
        if len(matches) <= self._size * _COMMON_SHARE:
            self._rare[term] = scored
            return
        scores = self._zeros[:]
        for document, score in scored:
            scores[document] = score
        self._common[term] = int.from_bytes(scores, sys.byteorder)


def _count(fields: Iterable[WeightedTerms]) -> dict[str, float]:
    counts: dict[str, float] = defaultdict(float)
    for terms, weight in fields:
        for term, count in Counter(terms).items():
            counts[term] += count * weight
    return counts


def _invert(documents: list[dict[str, float]]) -> dict[str, list[tuple[int, float]]]:
    lengths = [sum(counts.values()) for counts in documents]
    usual = sum(lengths) / len(lengths) if any(lengths) else 1
    matches = defaultdict(list)
    for document, (counts, length) in enumerate(zip(documents, lengths, strict=True)):
        damping = _SATURATION * (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * length / usual)
        for term, count in counts.items():
            matches[term].append((document, count * (_SATURATION + 1) / (count + damping)))
    return matches


class WordScores(NamedTuple):
    """Each tool's two scores, in `UNIT`s. They are kept apart, as numpy blends them far faster."""

    headline: "array[int]"
    whole: "array[int]"
    headline_share: float

    def of(self, position: int) -> float:
        return self.whole[position] + self.headline_share * (self.headline[position] - self.whole[position])

    def blended(self) -> list[float]:
        share = self.headline_share
        return [whole + share * (head - whole) for head, whole in zip(self.headline, self.whole, strict=True)]


class WordIndex:
    """Scores each tool's headline and its whole text apart.

    In one text, the many arguments of "create an issue" would count against the two words that matter.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        headlines = (" ".join((*tool_headline(tool), *tool.keywords))[:MAX_FIELD_CHARS] for tool in tools)
        self._headlines = Bm25([(with_actions(terms(each)), 1)] for each in headlines)
        self.whole = Bm25(map(tool_fields, tools))

    def scores(self, wanted: list[str], headline_share: float) -> WordScores:
        headline = self._headlines.scores(with_actions(wanted))
        return WordScores(headline, self.whole.scores(wanted), headline_share)
