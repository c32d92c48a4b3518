"""Moves up the tools that supply the ids which the best tools need."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from reach_workers.catalog.definitions import Tool
from reach_workers.search.lexical import SEARCHING, terms, tool_headline, with_actions

_CHOSEN = 3  # tools whose ids are looked up
# How much of the way up to the tool that needs it a look-up moves.
_HALFWAY, _RIGHT_BEHIND = 0.5, 0.95
_LOWEST_START = 10  # the place from which it starts at worst, as it may share no word with the request


class Lookups:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._suppliers: dict[tuple[str | None, str], list[int]] = defaultdict(list)
        self._searches: set[int] = set()
        for position, tool in enumerate(tools):
            for kind in tool.supplies_ids:
                self._suppliers[tool.upstream, kind].append(position)
            if tool.supplies_ids and SEARCHING in with_actions(terms(tool_headline(tool)[0])):
                self._searches.add(position)

    def lifted(self, scores: dict[int, float], among: Sequence[int], by_name: bool) -> dict[int, float]:
        """Takes and returns scores by position, best first.

        `by_name` says that the request names something, such as a song, which only a search can find.
        """
        chosen = [each for each in list(scores)[:_CHOSEN] if self._tools[each].needs_ids]
        if not chosen:
            return scores
        allowed, lifted = set(among), dict(scores)
        lowest = min(islice(chain(scores.values(), [0]), _LOWEST_START))
        search_share = _RIGHT_BEHIND if by_name else _HALFWAY
        for position in chosen:
            for suppliers in self._for_each_id(self._tools[position], allowed):
                ranked = sorted(suppliers, key=lambda each: -scores.get(each, -math.inf))
                searches = [each for each in ranked if each in self._searches]
                shares = dict.fromkeys(ranked[:1], _HALFWAY) | dict.fromkeys(searches[:1], search_share)
                for each, share in shares.items():
                    own = max(scores.get(each, lowest), lowest)
                    lifted[each] = max(lifted.get(each, own), own + share * (scores[position] - own))
        return dict(sorted(lifted.items(), key=lambda item: -item[1]))

    def _for_each_id(self, tool: Tool, allowed: set[int]) -> Iterator[list[int]]:
        """A look-up is of no use if it needs a further id, and second best if another supplies more."""
        needed = set(tool.needs_ids)
        for kind in tool.needs_ids:
            suppliers = self._suppliers.get((tool.upstream, kind), ())
            gives = {
                each: needed.intersection(self._tools[each].supplies_ids)
                for each in suppliers
                if each in allowed and needed.issuperset(self._tools[each].needs_ids)
            }
            most = max(map(len, gives.values()), default=0)
            yield [each for each, ids in gives.items() if len(ids) == most]
