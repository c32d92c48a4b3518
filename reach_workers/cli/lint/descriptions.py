"""Descriptions by which a model cannot choose a tool."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import ceil

from reach_workers.cli.lint.findings import Entry, Finding
from reach_workers.search.lexical import terms

Terms = frozenset[str]

# Words that could stand in the description of any tool.
_FILLER = frozenset(
    terms(
        "get tool helper utility api endpoint use handle process manage perform operation data info "
        "information stuff thing various general generic misc useful needed related todo tbd description"
    )
)
_CHINESE_FILLER = re.compile("查询|获取|处理|数据|信息|工具|接口|相关|用于|一个|一些|的")
_GETTING = re.compile(r"\b(?:fetch(?:es)?|retrieves?|returns?|looks? up|lookup)\b", re.IGNORECASE)
_ALIKE = 0.85  # the share of their terms that two descriptions have in common
_ALIKE_IF_CONTAINED = 0.7  # where one says nothing that the other does not
_RIVALS_PER_TERM = 20  # keeps the search linear, however much the descriptions repeat each other


def vague(entries: list[Entry]) -> Iterator[Finding]:
    for entry in filter(_is_vague, entries):
        said = " ".join(entry.tool.description.split())[:60]
        problem = f"has a vague description, {said!r}" if said else "has no description"
        fix = "Say what it does and returns in `description`, and when to choose it in `when_to_use`"
        yield entry.finding("vague-description", "description", problem, fix)


def overlapping(entries: list[Entry]) -> Iterator[Finding]:
    described = [(entry, frozenset(terms(_text(entry)))) for entry in entries if not _is_vague(entry)]
    frequency = Counter(term for _, own in described for term in own)
    earlier: defaultdict[str, list[tuple[Entry, Terms]]] = defaultdict(list)
    for entry, own in described:
        # Two descriptions that are alike enough must share one of their rarest terms.
        rarest = sorted(own, key=lambda term: (frequency[term], term))
        rarest = rarest[: len(own) - ceil(len(own) * _ALIKE_IF_CONTAINED) + 1]
        rivals = (each for term in rarest for each in earlier[term][-_RIVALS_PER_TERM:])
        if twin := next((other for other, theirs in rivals if _alike(own, theirs)), None):
            problem = f"is described almost like {twin.tool.name} ({twin.place})"
            fix = "Say what sets each apart, in `description` or `when_to_use`"
            yield entry.finding("overlapping-descriptions", "description", problem, fix)
            continue
        for term in rarest:
            earlier[term].append((entry, own))


def _text(entry: Entry) -> str:
    return _GETTING.sub("get", f"{entry.tool.description} {entry.tool.when_to_use}")


def _is_vague(entry: Entry) -> bool:
    telling = {term for term in terms(_CHINESE_FILLER.sub(" ", _text(entry))) if len(term) > 1}
    return len(telling - _FILLER) < 2


def _alike(one: Terms, other: Terms) -> bool:
    shared = len(one & other)
    contained = shared == min(len(one), len(other))
    return shared >= (_ALIKE_IF_CONTAINED if contained else _ALIKE) * (len(one) + len(other) - shared)
