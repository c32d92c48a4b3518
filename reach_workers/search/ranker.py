"""Ranks a catalog's tools against a request, and builds the index for that in the background."""

import asyncio
import heapq
import math
import re
import threading
import time
import unicodedata
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from reach_workers.catalog.definitions import Tool
from reach_workers.errors import ReachError, Unavailable
from reach_workers.logs import warn
from reach_workers.search.embeddings import Embedder, load_embedder
from reach_workers.search.lexical import UNIT, WordIndex, WordScores, terms, tool_purpose
from reach_workers.search.lookups import Lookups
from reach_workers.settings import Settings

if TYPE_CHECKING:
    from reach_workers.search.semantic import SemanticIndex

MAX_QUERY_CHARS = 2000

_CANDIDATES = 100
_EVEN_TERMS = 5  # in a request for which a tool's headline and its whole text count the same
_MOST_HEADLINE_SHARE = 0.8
_SENTENCE_END = re.compile(r"[.?!;]\s|[\n。？！；]")
_MAX_SENTENCES = 8
_SENTENCE_WEIGHT = 0.5
_LEXICAL_TIE = 0.1  # as a share of the best score
_HYBRID_TIE = 0.25  # in standard deviations
_HYBRID_TIE_ON_EQUAL_WORDS = 1.0
_SAME_WORDS = 0.8


class Match(NamedTuple):
    tool: Tool
    score: float
    ambiguous: bool = False


class _Ranking(NamedTuple):
    scores: dict[int, float]  # by position, best first
    close: list[int]  # the best, and those that are as good as equal to it


class ToolRanker:
    """Ranks by words and, once it has vectors, by meaning too. Safe to share between threads."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self.positions = {tool.name: position for position, tool in enumerate(tools)}
        self._words = WordIndex(tools)
        self._lookups = Lookups(tools)
        self._meaning: SemanticIndex | None = None

    def add_meaning(self, embedder: Embedder) -> None:
        """Blocks until the tools are embedded. Searches go on meanwhile."""
        from reach_workers.search.semantic import SemanticIndex

        self._meaning = SemanticIndex(self._tools, embedder) if self._tools else None

    def search(self, query: str, k: int, among: Sequence[int] | None = None) -> list[Match]:
        """The best `k` of the tools at the positions `among`, best first."""
        query = query[:MAX_QUERY_CHARS].encode(errors="replace").decode().strip()
        among = range(len(self._tools)) if among is None else among
        count = max(k, _CANDIDATES)
        wanted = terms(query)
        # A short request reads like a headline. A long one also mentions arguments and details.
        share = min(_MOST_HEADLINE_SHARE, _EVEN_TERMS**2 / (_EVEN_TERMS**2 + len(set(wanted)) ** 2))
        request = query, self._words.scores(wanted, share), among, count
        scores, close = self._by_meaning(*request) or self._by_words(*request)
        names_something = any(term not in self._words.whole and not term.isdigit() for term in wanted)
        scores = self._lookups.lifted(scores, among, names_something)
        named = self.positions.get(query)
        if named is not None and named in among:
            scores.pop(named, None)
            scores, tied = {named: max(scores.values(), default=0) + 1} | scores, set[int]()
        else:
            tied = self._tied(close)
        return [Match(self._tools[each], round(scores[each], 3), each in tied) for each in list(scores)[:k]]

    def _by_meaning(self, query: str, bm25: WordScores, among: Sequence[int], count: int) -> _Ranking | None:
        meaning, text = self._meaning, unicodedata.normalize("NFKC", query)
        if not (among and meaning and meaning.embedder.suits(text)):
            return None
        try:
            scores = meaning.best(text, bm25, among, count)
        except (Unavailable, ValueError) as error:  # a server may begin to give vectors of another size
            warn_words_only(error)
            return None
        return _Ranking(scores, _close_by_meaning(scores, bm25))

    def _by_words(self, query: str, bm25: WordScores, among: Sequence[int], count: int) -> _Ranking:
        sentences = list(filter(None, map(terms, _SENTENCE_END.split(query, _MAX_SENTENCES - 1))))
        whole = bm25.blended()
        # Words that match within one sentence say more than words scattered over a long request.
        parts = list(map(self._words.whole.scores, sentences)) if len(sentences) > 1 else [whole]
        scores = {
            each: (whole[each] + _SENTENCE_WEIGHT * max(part[each] for part in parts)) / UNIT
            for each in heapq.nlargest(count, among, whole.__getitem__)
            if whole[each]
        }
        ranked = dict(sorted(scores.items(), key=lambda item: -item[1]))
        lowest = (1 - _LEXICAL_TIE) * max(scores.values(), default=0)
        return _Ranking(ranked, [each for each in ranked if scores[each] >= lowest])

    def _tied(self, close: list[int]) -> set[int]:
        differ = any(not _interchangeable(self._tools[close[0]], self._tools[each]) for each in close[1:])
        return set(close) if differ else set()


def _close_by_meaning(scores: dict[int, float], bm25: WordScores) -> list[int]:
    """A model leans one way even on "cancel it", so where the words are no help it must lean further."""
    best = next(iter(scores))

    def margin(rival: int) -> float:
        equal_words = abs(bm25.of(best) - bm25.of(rival)) < _LEXICAL_TIE * bm25.of(best)
        return _HYBRID_TIE_ON_EQUAL_WORDS if equal_words else _HYBRID_TIE

    near = (each for each, score in scores.items() if scores[best] - score <= _HYBRID_TIE_ON_EQUAL_WORDS)
    return [each for each in near if scores[best] - scores[each] <= margin(each)]


def _interchangeable(one: Tool, other: Tool) -> bool:
    """Two writes never are, however alike they read: they may change different systems."""
    if not (one.level == other.level == "L1" and one.upstream == other.upstream):
        return False
    ours, theirs = set(terms(tool_purpose(one))), set(terms(tool_purpose(other)))
    return len(ours & theirs) > _SAME_WORDS * len(ours | theirs)


def warn_words_only(error: Exception) -> None:
    """Says that embeddings are out of use, once for each cause."""
    _warn_once(f"{str(error).rstrip('.')}. Tools are ranked by their words alone until that is put right.")


@cache
def _warn_once(message: str) -> None:
    warn("routing.lexical_only", message)


# Under the 25 s for which the gateway holds a request.
VECTOR_WAIT_SECONDS = 15
_RETRY_SECONDS = 60


class BackgroundIndexer:
    """Builds a catalog's ranker on a thread, starting at once. Any thread's event loop may ask for it."""

    def __init__(self, tools: Sequence[Tool], settings: Settings | None = None) -> None:
        self._settings = settings
        self._wait_until = time.monotonic() + VECTOR_WAIT_SECONDS
        self._retry_at = math.inf
        self._by_words: Future[ToolRanker] = Future()
        self._by_meaning: Future[None] = Future()
        for future in (self._by_words, self._by_meaning):
            future.set_running_or_notify_cancel()  # so that one caller's timeout cannot cancel it for all
        # A daemon, so that a command need not wait for a download before it exits.
        threading.Thread(target=self._build, args=[tools], daemon=True).start()

    async def ranker(self) -> ToolRanker:
        """Where the vectors take too long, it ranks by words until they are ready."""
        if not self._by_meaning.done() and (seconds := self._wait_until - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._by_meaning), seconds)
        ranker = (
            self._by_words.result() if self._by_words.done() else await asyncio.wrap_future(self._by_words)
        )
        if time.monotonic() > self._retry_at:
            self._retry_at = math.inf
            threading.Thread(target=self._add_meaning, args=[ranker], daemon=True).start()
        return ranker

    def _build(self, tools: Sequence[Tool]) -> None:
        try:
            ranker = ToolRanker(tools)
        except Exception as error:  # noqa: BLE001 - raised again in each search that waits for the ranker
            self._by_words.set_exception(error)
        else:
            self._by_words.set_result(ranker)
            self._add_meaning(ranker)
        finally:
            self._by_meaning.set_result(None)

    def _add_meaning(self, ranker: ToolRanker) -> None:
        try:
            if embedder := load_embedder(self._settings or Settings.load(as_guest=True)):
                ranker.add_meaning(embedder)
        except (ReachError, ValueError) as error:  # ValueError: vectors of different sizes
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            warn_words_only(error)
