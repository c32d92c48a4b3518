"""BM25 over documents that are made of weighted fields, fast without numpy."""

import math
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

Field = tuple[Sequence[str], float]  # terms, and the weight of each

UNIT = 1024  # scores are whole numbers of 1/UNIT
_SATURATION = 2.5  # k1
_LENGTH_PENALTY = 0.75  # b
_COMMON_SHARE = 1 / 64


class Bm25:
    """Never changes once built, so threads can share it.

    Walking the documents of a common term would take most of a search. Such a term is kept as one long
    integer, with 32 bits for each document: a single addition then scores them all.
    """

    def __init__(self, documents: Iterable[Iterable[Field]]) -> None:
        counted = [_count(fields) for fields in documents]
        self._size = len(counted)
        self._zeros = array("I", [0]) * self._size
        self._common: dict[str, int] = {}
        self._rare: dict[str, tuple[tuple[int, int], ...]] = {}
        for term, matches in _invert(counted).items():
            self._keep(term, matches)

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
        lanes = self._zeros[:]
        for document, score in scored:
            lanes[document] = score
        self._common[term] = int.from_bytes(lanes, sys.byteorder)


def _count(fields: Iterable[Field]) -> dict[str, float]:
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
