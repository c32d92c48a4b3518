"""What a search returns, by words alone and with the default model."""

import math

import pytest

from reach_workers.search.lexical import UNIT, Bm25, terms
from reach_workers.search.ranker import MAX_QUERY_CHARS
from tests.search.sets import tool

POSTCODE = {"properties": {"address": {"properties": {"postCode": {"enum": ["Ireland"]}}}}}
TOOLS = [
    tool("orders.track", "Find where a parcel is.", keywords=("物流",), group="orders"),
    tool(
        "orders.refund", "Give money back.", when_to_use="Goods arrived damaged.", level="L2", group="orders"
    ),
    tool("weather.getForecast", "Rain, wind and temperature for the coming days."),
    tool("geo.locate", "Turn a place into coordinates.", input_schema=POSTCODE),
    tool("hr.leave", "查询员工的剩余年假。", examples=("Can I take Friday off?",)),
    tool("vault.open", "Find a parcel's secret.", hidden=True),
    tool("reach.read_result", "Read more of a parcel or any other result."),
]

both = pytest.mark.parametrize("embeddings", ["off", ""], ids=["base", "hybrid"])


def names(found):
    return [each.name for each in found]


@both
@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("Where are my PARCELS?", "orders.track"),
        ("ｐａｒｃｅｌ", "orders.track"),
        ("parcel \ud83d", "orders.track"),
        ("帮我看看物流", "orders.track"),
        ("it came damaged", "orders.refund"),
        ("forecast", "weather.getForecast"),
        ("post code in Ireland", "geo.locate"),
        ("我还有几天年假", "hr.leave"),
        ("I want Friday off", "hr.leave"),
        ("orders.refund", "orders.refund"),
        ("reach.read_result", "reach.read_result"),
    ],
)
def test_every_part_of_a_definition_is_searched(searcher, embeddings, query, best):
    assert searcher(TOOLS, embeddings)(query)[0].name == best


@both
def test_only_what_the_caller_may_use_is_ranked(searcher, embeddings):
    search = searcher(TOOLS, embeddings)
    assert names(search("rain on my parcel", "clerk"))[0] == "orders.track"
    assert "weather.getForecast" in names(search("rain on my parcel"))
    assert set(names(search("weather.getForecast", "clerk"))) <= {"orders.track", "orders.refund"}
    assert search("parcel", "stranger") == []
    assert {"vault.open", "reach.read_result"}.isdisjoint(names(search("parcel secret result", k=99)))
    assert "weather.getForecast" not in names(search("rain", group="orders"))


@both
def test_k_is_five_unless_given(searcher, embeddings):
    search = searcher([tool(f"report.n{n}", "Build a report." + " Fast." * n) for n in range(40)], embeddings)
    assert [len(search("report", k=k)) for k in (None, 0, 1, 30, 99)] == [5, 0, 1, 30, 40]
    scores = [each.score for each in search("report", k=40)]
    assert scores == sorted(scores, reverse=True)
    with pytest.raises(ValueError, match="cannot be -1"):
        search("report", k=-1)


@both
def test_an_empty_catalog_has_no_answer(searcher, embeddings):
    assert searcher([], embeddings)("parcel") == []


@pytest.mark.parametrize("query", [None, "", "  "])
def test_no_query_gives_the_plain_list(searcher, query):
    found = searcher(TOOLS)(query)
    assert names(found) == [each.name for each in TOOLS if not each.hidden]
    assert {each.score for each in found} == {None}


def test_only_the_model_finds_a_tool_that_shares_no_word(searcher):
    assert searcher(TOOLS)("will I need an umbrella") == []
    assert searcher(TOOLS, "")("will I need an umbrella")[0].name == "weather.getForecast"


def test_an_english_model_sits_out_for_chinese(searcher):
    assert searcher(TOOLS, "")("我还有几天年假") == searcher(TOOLS)("我还有几天年假")


def test_a_long_query_is_cut(searcher):
    search = searcher(TOOLS)
    assert names(search("rain " + "x" * MAX_QUERY_CHARS + " parcel" * 1_000_000)) == ["weather.getForecast"]


@both
def test_a_near_tie_between_different_actions_is_ambiguous(searcher, embeddings):
    rivals = [tool(f"{what}s.cancel", f"Cancel a {what}.", level="L2") for what in ("booking", "payment")]
    search = searcher(TOOLS + rivals, embeddings)
    assert {each.name for each in search("cancel it") if each.ambiguous} == set(names(rivals))
    assert search("cancel it", k=1)[0].ambiguous
    assert not any(each.ambiguous for each in search("cancel my booking"))
    assert not any(each.ambiguous for each in search("bookings.cancel"))


@pytest.mark.parametrize(("level", "ambiguous"), [("L1", False), ("L2", True)])
def test_twins_are_ambiguous_only_if_they_change_something(searcher, level, ambiguous):
    twins = [tool(f"{site}.sync", "Compare the stock levels.", level=level) for site in ("east", "west")]
    assert [each.ambiguous for each in searcher(twins)("stock levels")] == [ambiguous] * 2


def test_terms_are_stems_parts_of_identifiers_and_chinese_pairs():
    assert terms("The user's getHTTPStatus") == ["user", "get", "http", "status", *terms("gethttpstatus")]
    assert terms("Cafés refunded") == terms("cafe refunds")
    assert terms("查订单") == ["查", "订", "单", "查订", "订单"]


def test_common_and_rare_terms_add_up_as_bm25_says():
    index = Bm25([[(["common" if n % 2 else "other", f"rare{n}"], 1)] for n in range(200)])
    common, rare = (math.log(1 + (200 - count + 0.5) / (count + 0.5)) for count in (100, 1))
    scores = [score / UNIT for score in index.scores(["common", "rare1", "rare2", "unknown"])]
    assert scores[:4] == pytest.approx([0, common + rare, rare, common], abs=0.01)
