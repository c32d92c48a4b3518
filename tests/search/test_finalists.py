"""Examples settle the order of the best few tools."""

import numpy as np

from reach_workers.search.semantic import ExampleReranker
from tests.search.sets import tool

AXES = np.eye(8, dtype=np.float32)
ABSENT = np.zeros(8, np.float32)
REQUEST = AXES[0]
LIKE, UNLIKE, NONE = AXES[:2], AXES[2:4], AXES[:0]


def reordered(examples, scores):
    finalists = ExampleReranker([ABSENT] * len(examples), examples)
    return list(finalists.reorder(REQUEST, dict(enumerate(scores))).items())


def test_the_tool_with_an_example_like_the_request_moves_up():
    assert reordered([UNLIKE, LIKE], [3, 2]) == [(1, 3), (0, 2)]


def test_a_tool_without_usable_examples_keeps_its_place():
    found = reordered([NONE, UNLIKE, np.array([ABSENT]), LIKE], [4, 3, 2, 1])
    assert found == [(0, 4), (3, 3), (2, 2), (1, 1)]


def test_examples_do_not_overturn_a_wide_lead():
    assert reordered([UNLIKE, LIKE], [9, 1]) == [(0, 9), (1, 1)]


def test_repeated_and_shared_examples_leave_the_order_alone():
    repeated = np.array([REQUEST] * 50)
    assert reordered([repeated, repeated], [3, 2]) == [(0, 3), (1, 2)]


def test_one_close_example_beats_a_neighbour_that_is_near_on_average(searcher):
    parcels = ("Where is my parcel?", "Has my parcel been sent?", "When will my parcel arrive?")
    troubles = ("I was charged twice", "I cannot log in", "The app crashes", "My parcel arrived broken")
    tools = [
        tool("parcels.track", "Track a parcel.", examples=parcels),
        tool("tickets.open", "Open a support ticket.", examples=troubles),
    ]
    search = searcher(tools, "")
    assert search("the parcel arrived broken")[0].name == "tickets.open"
    assert search("has my parcel arrived")[0].name == "parcels.track"
