"""How well tools are ranked on the public sets in ../shared/data, and how fast.

    python -m benchmarks.search [quality | apis | speed] [--gitea FILE]

Every query is ranked against every tool of its set. The constants of the ranking were chosen on the
even-numbered queries ("tuning"); the odd-numbered ones are "held out". Of the imported APIs, all of Slack is
held out, and none of the others. FILE is /swagger.v1.json from a Gitea server.
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

from msgspec.structs import replace

from reach_workers.admission import Admission
from reach_workers.catalog.definitions import AgentPolicy, Catalog, Source
from reach_workers.client.tools import search_tools
from reach_workers.search.embeddings import load_embedder
from reach_workers.search.ranker import ToolRanker
from reach_workers.settings import Settings
from tests.search.sets import (
    import_api,
    ndcg,
    read_queries,
    read_tools,
    recall,
    restbench_tasks,
    short_requests,
)

DATA = Path(__file__).parents[2] / "shared" / "data"
TOOLE, SCHEMAS, CHINESE = DATA / "routing", DATA / "routing" / "with-schemas", DATA / "routing-zh"
DOCUMENTS = {
    "discord": DATA / "openapi" / "discord" / "openapi.json",
    "twilio": DATA / "openapi" / "twilio" / "twilio_messaging_v1.json",
    "slack": DATA / "openapi" / "slack" / "slack_web_openapi_v2_without_examples.json",
}
LARGE = 5000


def cases():
    toole = read_queries(TOOLE / "queries.jsonl")
    plain, taught = read_tools(TOOLE), read_tools(TOOLE, examples=10)
    yield "ToolE", plain, toole
    yield "ToolE, single-tool queries", plain, [each for each in toole if len(each.tools) == 1]
    yield "ToolE, 10 examples", taught, toole
    half = [pair[position % 2] for position, pair in enumerate(zip(taught, plain, strict=True))]
    yield "ToolE, examples on half the tools", half, toole
    bare = {tool.name for tool in half if not tool.examples}
    others = [each for each in toole if each.tools <= bare]
    yield "  queries for the other half", half, others
    yield "  the same, with no examples at all", plain, others
    yield "ACEBench English", read_tools(SCHEMAS), read_queries(SCHEMAS / "queries.jsonl")
    yield "ACEBench Chinese", read_tools(CHINESE), read_queries(CHINESE / "queries.jsonl")
    yield "Chinese queries, English tools", plain, read_queries(CHINESE / "cross-lingual-queries.jsonl")


def api_cases(gitea):
    for name, document in (({"gitea": gitea.resolve()} if gitea else {}) | DOCUMENTS).items():
        tools = [each.tool for each in import_api(name, document)]
        yield f"Short requests, {name}", tools, short_requests(name)
    operations = import_api("spotify", DATA / "restbench" / "spotify_oas.json")
    tasks = restbench_tasks(DATA / "restbench" / "spotify.json", operations)
    yield "RestBench Spotify", [each.tool for each in operations], tasks


def routers(tools, embedder):
    router = ToolRanker(tools)
    yield "base", router
    if embedder:
        router.add_meaning(embedder)
        yield "hybrid", router


def mean(values):
    values = list(values)
    return f"{statistics.fmean(values):.3f}" if values else "    -"


def by_half(measure, answers):
    halves = [[pair for pair in answers if pair[0].number % 2 == half] for half in (0, 1)]
    return " ".join(mean(measure(*pair) for pair in part) for part in [*halves, answers])


def ambiguity(answers):
    """On single-tool queries with an answer: a query for two tools is rightly a tie."""
    firsts = [(query, found[0]) for query, found in answers if found and len(query.tools) == 1]
    wrong = (
        mean(best.tool.name not in query.tools for query, best in firsts if best.ambiguous == flagged)
        for flagged in (True, False)
    )
    return " ".join([mean(best.ambiguous for _, best in firsts), *wrong])


def quality(embedder, cases):
    print("nDCG@5 and recall@5: tuning, held out, all.")
    print("Ambiguous: how often it is set; the first choice is wrong when it is; and when it is not.")
    print(f"{'':49} | {'nDCG@5':17} | {'recall@5':17} | ambiguous")
    for title, tools, queries in cases:
        for kind, router in routers(tools, embedder):
            answers = [(query, router.search(query.text, 5)) for query in queries]
            figures = (by_half(ndcg, answers), by_half(recall, answers), ambiguity(answers))
            print(f"{title:36} {kind:6} {len(queries):5}", *figures, sep=" | ", flush=True)


def large_catalog():
    """The English tools, repeated under new names. The agent may use nine in ten."""
    english = read_tools(SCHEMAS) + read_tools(TOOLE)
    tools = [
        replace(tool, name=f"v{n // len(english)}.{tool.name}", scope="open" if n % 10 else "closed")
        for n, tool in zip(range(LARGE), english * 3, strict=False)
    ]
    return Catalog([Source(tools=tuple(tools), agents={"bot": AgentPolicy(scopes=("open",))})])


async def timed(admission, query, settings):
    began = time.perf_counter()
    await search_tools(admission, "bot", query=query, settings=settings)
    return (time.perf_counter() - began) * 1000


async def speed(settings, embedder):
    catalog = large_catalog()
    kinds = {"base": Settings(settings.root, {"REACH_EMBEDDINGS": "off"})}
    if embedder:
        # So that no search below is answered by words alone while vectors are still being made.
        ToolRanker(list(catalog.tools.values())).add_meaning(embedder)
        kinds["hybrid"] = settings
    print(f"search_tools at {len(catalog.tools):,} tools, from the event loop and back:")
    for kind, chosen in kinds.items():
        admission = Admission(catalog)
        print(f"{kind:6} first search, vectors on disk: {await timed(admission, 'weather', chosen):.0f} ms")
        for title, folder in (("ToolE", TOOLE), ("ACEBench English", SCHEMAS)):
            queries = read_queries(folder / "queries.jsonl")
            times = sorted([await timed(admission, query.text, chosen) for query in queries])
            median, slow = statistics.median(times), times[len(times) * 95 // 100]
            print(f"{kind:6} {title} queries: median {median:.2f} ms, 95th percentile {slow:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["quality", "apis", "speed"])
    parser.add_argument("--gitea", type=Path)
    options = parser.parse_args()
    settings = Settings.load()
    embedder = load_embedder(settings)
    print(f"Embeddings: {embedder.name if embedder else 'none'}")
    if options.only in (None, "quality"):
        quality(embedder, cases())
    if options.only in (None, "apis"):
        quality(embedder, api_cases(options.gitea))
    if options.only in (None, "speed"):
        asyncio.run(speed(settings, embedder))


if __name__ == "__main__":
    main()
