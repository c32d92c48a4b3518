"""Ranking by meaning: embeddings blended with BM25, then a second look at the best tools' examples."""

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from reach_workers.catalog.definitions import Tool
from reach_workers.search.embedders import embed_once, unit
from reach_workers.search.embeddings import Embedder, Vectors
from reach_workers.search.lexical import (
    UNIT,
    WordScores,
    tool_examples,
    tool_headline,
    tool_parameters,
    tool_purpose,
)

# Of the name, the description, the parameters and the summary: for the whole text, and for the headline.
_WEIGHTS = np.array([[0.6, 1, 0.6, 0], [1, 0, 0, 1]], np.float32)
_OWN_TEXTS = _WEIGHTS.shape[1]
_PARAMETER_CHARS = 400
_EXAMPLE_WEIGHT = 0.25  # of each, beside the tool's own texts together
_LEXICAL_SHARE = 0.2
_SHORTLIST = 250  # tools that are compared with every token of a request

# A few tools say little about the usual vector, or about the usual spread of scores. These estimates are
# made as if the catalog also held this many unrelated tools.
_IMAGINED_TOOLS = 10
_USUAL_COSINE_SPREAD = 0.07
_USUAL_BM25_SPREAD = UNIT

# On products this small, numpy's extra threads only spin, on cores that calls need. The limit is the whole
# process's, so one search at a time sets and restores it.
_blas = ThreadpoolController()
_multiplying = threading.Lock()


class SemanticIndex:
    """Two vectors for each tool: of its whole text, and of its headline. Making them blocks."""

    def __init__(self, tools: Sequence[Tool], embedder: Embedder) -> None:
        self.embedder = embedder
        wanted = (text for tool in tools for text in _texts(tool) if embedder.suits(text))
        # One more text, so that the vectors' size is known even if the model suits no tool.
        known = embed_once(embedder, ["tool", *wanted])
        absent = np.zeros_like(known["tool"])
        rows = [np.array([known.get(text, absent) for text in _texts(tool)]) for tool in tools]
        asked = [row[_OWN_TEXTS:] for row in rows]
        own = unit(_WEIGHTS @ np.array([row[:_OWN_TEXTS] for row in rows]))
        self._whole, self._headlines = (_with_examples(each, asked) for each in own.swapaxes(0, 1))
        self._sample = np.arange(0, len(tools), -(-len(tools) // _SHORTLIST))
        self._reranker = ExampleReranker([row[1] for row in rows], asked)

    def best(self, query: str, bm25: WordScores, among: Sequence[int], count: int) -> dict[int, float]:
        """The best tools' positions and scores, best first. A score counts standard deviations."""
        parts = self.embedder.embed_parts(query)
        headline_share = bm25.headline_share
        words = np.asarray(bm25.whole, np.float32)
        words += headline_share * (np.asarray(bm25.headline, np.float32) - words)
        shared = _LEXICAL_SHARE * _standard(words, words, _USUAL_BM25_SPREAD)
        allowed = np.asarray(among)
        with _multiplying, _blas.limit(limits=1, user_api="blas"):
            headlines = headline_share * (self._headlines @ parts[0])

            def scored(parts: Vectors, tools: NDArray[np.intp] | slice) -> Vectors:
                near, usual = (
                    headlines[each] + (1 - headline_share) * _cosines(parts, self._whole[each])
                    for each in (tools, self._sample)
                )
                return (1 - _LEXICAL_SHARE) * _standard(near, usual, _USUAL_COSINE_SPREAD) + shared[tools]

            short = allowed[_highest(scored(parts[:1], slice(None))[allowed], max(count, _SHORTLIST))]
            scores = scored(parts, short)
            ranked = {int(short[each]): float(scores[each]) for each in _highest(scores, count)}
            return self._reranker.reorder(parts[0], ranked)


def _with_examples(own: Vectors, asked: list[Vectors]) -> Vectors:
    # Without centring, a tool whose text is vague, or which has examples, is near every request.
    usual = own.sum(axis=0) / (len(own) + _IMAGINED_TOOLS)
    examples = np.array([_centred(each, usual).sum(axis=0) for each in asked])
    return unit(_centred(own, usual) + _EXAMPLE_WEIGHT * examples)


def _highest(scores: Vectors, count: int) -> NDArray[np.intp]:
    """Their positions, best first and equals in order, without sorting the rest."""
    cut = max(len(scores) - count, 0)
    kept = np.flatnonzero(~(scores < np.partition(scores, cut)[cut]))
    return kept[np.argsort(-scores[kept], stable=True)[:count]]


def _cosines(parts: Vectors, tools: Vectors) -> Vectors:
    """The nearest token counts too: in a long request, the mean drowns the few words that matter."""
    cosines = parts @ tools.T
    return np.asarray((cosines[0] + cosines.max(axis=0)) / 2, np.float32)


def _texts(tool: Tool) -> list[str]:
    name, summary = tool_headline(tool)
    return [name, tool_purpose(tool), tool_parameters(tool)[:_PARAMETER_CHARS], summary, *tool_examples(tool)]


def _centred(vectors: Vectors, usual: Vectors) -> Vectors:
    return np.where(vectors.any(axis=1, keepdims=True), vectors - usual, 0)


def _standard(scores: Vectors, sample: Vectors, usual_spread: float) -> Vectors:
    squares = float(sample.var()) * len(sample) + _IMAGINED_TOOLS * usual_spread**2
    spread = (squares / (len(sample) + _IMAGINED_TOOLS)) ** 0.5
    return np.asarray((scores - sample.mean()) / spread, np.float32)


_RERANKED = 5
_MAX_EXAMPLES = 20  # fitting takes the cube of their number
_SHARPNESS = 2
_RIDGE = 0.2
_VOTE_WEIGHT = 6  # standard deviations, for a request that is surely the tool's


class ExampleReranker:
    """Reorders the best few tools with a classifier that is fitted to their examples at each search.

    A tool's one vector is an average, which blurs what sets it apart from its neighbours. In the arguments,
    a zero vector stands for an absent text.
    """

    def __init__(self, purposes: Sequence[Vectors], examples: Sequence[Vectors]) -> None:
        self._training = {
            position: _present(np.vstack([purpose, asked[:_MAX_EXAMPLES]])).astype(np.float16)
            for position, (purpose, asked) in enumerate(zip(purposes, examples, strict=True))
            if asked[:_MAX_EXAMPLES].any()
        }

    def reorder(self, request: Vectors, ranked: dict[int, float]) -> dict[int, float]:
        """Tools with examples trade places, scores included, so one without never loses its place."""
        candidates = [each for each in list(ranked)[:_RERANKED] if each in self._training]
        if len(candidates) < 2:
            return ranked
        votes = _votes(request, [self._training[each] for each in candidates])
        merit = {
            each: ranked[each] + _VOTE_WEIGHT * vote for each, vote in zip(candidates, votes, strict=True)
        }
        successor = dict(zip(candidates, sorted(candidates, key=lambda each: -merit[each]), strict=True))
        return {successor.get(each, each): score for each, score in ranked.items()}


def _votes(request: Vectors, training: Sequence[NDArray[np.float16]]) -> list[float]:
    """Kernel ridge regression: about 1 for the tool whose texts the request is like, and 0 for the rest."""
    known = np.vstack(training, dtype=np.float32)
    alike = _kernel(known @ known.T) + _RIDGE * np.eye(len(known))
    shares = np.linalg.solve(alike, _kernel(known @ request))
    owners = np.repeat(range(len(training)), [len(each) for each in training])
    return list(np.bincount(owners, shares))


def _kernel(cosines: Vectors) -> Vectors:
    return np.exp(_SHARPNESS * (cosines - 1))


def _present(vectors: Vectors) -> Vectors:
    return vectors[vectors.any(axis=1)]
