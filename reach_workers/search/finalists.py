"""Telling the best few tools apart by their examples.

A tool's one vector is an average, which blurs what sets it apart from its neighbours. A classifier sees
that. It is fitted at each search to the finalists alone, so its cost does not grow with the catalog.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reach_workers.search.embeddings import Vectors

_FINALISTS = 5
_MAX_EXAMPLES = 20  # fitting takes the cube of their number
_SHARPNESS = 2
_RIDGE = 0.2
_VOTE_WEIGHT = 6  # standard deviations, for a request that is surely the tool's


class Finalists:
    """Made from the vectors of each tool's purpose and examples. A zero vector is an absent text."""

    def __init__(self, purposes: Sequence[Vectors], examples: Sequence[Vectors]) -> None:
        self._lessons = {
            position: _present(np.vstack([purpose, asked[:_MAX_EXAMPLES]])).astype(np.float16)
            for position, (purpose, asked) in enumerate(zip(purposes, examples, strict=True))
            if asked[:_MAX_EXAMPLES].any()
        }

    def reorder(self, request: Vectors, ranked: dict[int, float]) -> dict[int, float]:
        """Tools with examples trade places, scores included, so one without never loses its place."""
        rivals = [each for each in list(ranked)[:_FINALISTS] if each in self._lessons]
        if len(rivals) < 2:
            return ranked
        votes = _votes(request, [self._lessons[each] for each in rivals])
        merit = {each: ranked[each] + _VOTE_WEIGHT * vote for each, vote in zip(rivals, votes, strict=True)}
        successor = dict(zip(rivals, sorted(rivals, key=lambda each: -merit[each]), strict=True))
        return {successor.get(each, each): score for each, score in ranked.items()}


def _votes(request: Vectors, lessons: Sequence[NDArray[np.float16]]) -> list[float]:
    """Kernel ridge regression: about 1 for the tool whose texts the request is like, and 0 for the rest."""
    known = np.vstack(lessons, dtype=np.float32)
    alike = _kernel(known @ known.T) + _RIDGE * np.eye(len(known))
    shares = np.linalg.solve(alike, _kernel(known @ request))
    owners = np.repeat(range(len(lessons)), [len(each) for each in lessons])
    return list(np.bincount(owners, shares))


def _kernel(cosines: Vectors) -> Vectors:
    return np.exp(_SHARPNESS * (cosines - 1))


def _present(vectors: Vectors) -> Vectors:
    return vectors[vectors.any(axis=1)]
