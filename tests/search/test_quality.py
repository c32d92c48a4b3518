"""Floors on samples of the public sets. benchmarks/search.py measures the whole sets."""

from statistics import fmean

import pytest

from reach_workers.search.ranker import ToolRanker
from tests.search.sets import (
    import_api,
    ndcg,
    read_queries,
    read_tools,
    recall,
    restbench_tasks,
    short_requests,
)
from tests.support.programs import shared_data


@pytest.mark.parametrize(
    ("name", "examples", "hybrid", "measure", "floor"),
    [
        ("routing", 0, False, ndcg, 0.5),
        ("routing", 10, False, ndcg, 0.65),
        ("routing", 0, True, ndcg, 0.67),
        ("routing", 3, True, ndcg, 0.73),
        ("routing/with-schemas", 0, False, ndcg, 0.93),
        ("routing-zh", 0, False, recall, 0.96),
    ],
)
def test_ranking_stays_above_its_floor(model, name, examples, hybrid, measure, floor):
    folder = shared_data(name)
    router = ToolRanker(read_tools(folder, examples))
    if hybrid:
        router.add_meaning(model)
    queries = read_queries(folder / "queries.jsonl")[:300]
    assert fmean(measure(query, router.search(query.text, 5)) for query in queries) >= floor


def test_imported_apis_stay_above_their_floors(model):
    folder = shared_data("restbench")
    spotify = import_api("spotify", folder / "spotify_oas.json")
    twilio = import_api("twilio", shared_data("openapi/twilio") / "twilio_messaging_v1.json")
    tasks = restbench_tasks(folder / "spotify.json", spotify)
    for operations, queries, floor in ((spotify, tasks, 0.67), (twilio, short_requests("twilio"), 0.86)):
        router = ToolRanker([each.tool for each in operations])
        router.add_meaning(model)
        assert fmean(ndcg(query, router.search(query.text, 5)) for query in queries) >= floor
