"""The public routing sets, and the measures of a ranking."""

import json
import math
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from reach_workers.catalog.definitions import Tool
from reach_workers.registry.loading import read_registry

REQUESTS = Path(__file__).with_name("requests")
NOWHERE = "http://api.invalid"  # the tools are ranked, and never called


class Query(NamedTuple):
    number: int
    text: str
    tools: set[str]
    any_one: bool = False  # one of the tools is enough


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
    gained = [gain for gain, match in zip(gains, found, strict=False) if match.tool.name in query.tools]
    return sum(gained[: _needed(query)]) / sum(gains[: _needed(query)])


def recall(query, found):
    return min(1, sum(match.tool.name in query.tools for match in found[:5]) / _needed(query))


def _needed(query):
    return 1 if query.any_one else len(query.tools)


def import_api(name, document):
    """The operations of an OpenAPI document, as a registry imports them."""
    with TemporaryDirectory() as folder:
        upstream = {"openapi": str(document), "base_url": NOWHERE}
        Path(folder, "api.yaml").write_text(json.dumps({"upstreams": {name: upstream}}))
        parts = read_registry(Path(folder), {}).parts.values()
        return [binding.operation for part in parts for binding in part.resolve()]


def short_requests(name):
    rows = (line.split("\t") for line in (REQUESTS / f"{name}.tsv").read_text().splitlines())
    return [
        Query(number, text, {f"{name}.{each}" for each in answers.split()}, any_one=True)
        for number, (text, answers) in enumerate(rows)
    ]


def restbench_tasks(path, operations):
    """A step that is not in the document still counts, so no ranking can be perfect on its task."""
    names = {
        f"{each.config['method']} {each.config['url'].removeprefix(NOWHERE)}": each.tool.name
        for each in operations
    }
    return [
        Query(number, task["query"], {names.get(step.strip(), step) for step in task["solution"]})
        for number, task in enumerate(json.loads(path.read_bytes()))
    ]
