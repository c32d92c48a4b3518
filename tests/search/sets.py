"""The public routing sets, and the measures of a ranking."""

import json
import math
from collections import defaultdict
from typing import NamedTuple

from reach_workers.catalog.definitions import Tool


class Query(NamedTuple):
    number: int
    text: str
    tools: set[str]


def tool(name, description="", **fields):
    usual = {"input_schema": {"type": "object"}, "level": "L1", "scope": name}
    return Tool(name=name, description=description, **usual | fields)


def _rows(path):
    return map(json.loads, path.read_bytes().splitlines())


def read_queries(path):
    return [Query(number, row["query"], set(row["tools"])) for number, row in enumerate(_rows(path))]


def read_tools(folder, examples=0):
    asked = defaultdict(tuple)
    for example in read_queries(folder / "examples.jsonl") if examples else ():
        for name in example.tools:
            asked[name] += (example.text,)
    return [
        tool(
            row["name"],
            row["description"],
            input_schema=row["parameters"],
            examples=asked[row["name"]][:examples],
        )
        for row in _rows(folder / "tools.jsonl")
    ]


def ndcg(query, found):
    gains = [1 / math.log2(rank + 2) for rank in range(5)]
    gained = sum(gain for gain, match in zip(gains, found, strict=False) if match.tool.name in query.tools)
    return gained / sum(gains[: len(query.tools)])


def recall(query, found):
    return sum(match.tool.name in query.tools for match in found[:5]) / len(query.tools)
