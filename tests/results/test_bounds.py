import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach_workers.calls import Result
from reach_workers.catalog.definitions import Shaping
from reach_workers.errors import ToolError
from reach_workers.results.content import blob
from reach_workers.results.masking import Scrubber
from reach_workers.results.pages import read_page
from reach_workers.results.summary import CALL_ID, json_text, outline
from tests.results.support import Shaper

ROWS = {"total": 128, "rows": [{"id": number, "city": "北京", "note": "n" * 30} for number in range(128)]}
STORED = msgspec.json.encode(ROWS)

texts = st.text(max_size=8) | st.builds(str.__mul__, st.text('a"\\u\n\0北🔑', max_size=5), st.integers(0, 80))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(texts, inner)
        | st.builds(lambda item, count: [item] * count, inner, st.integers(0, 12))
        | st.builds(
            lambda item, count: dict.fromkeys(map(str, range(count)), item), inner, st.integers(0, 12)
        )
    ),
    max_leaves=8,
)
examples = settings(derandomize=True, deadline=None, max_examples=200)


def view_of(value, max_chars, call_id=""):
    outcome = Shaper(Shaping(), max_chars, Scrubber()).shape(value, call_id)
    result = Result(call_id="c", status="success", data=json.loads(outcome.data), summary=outcome.summary)
    return result.for_model(), outcome


def all_pages(data, path, max_chars):
    return [
        read_page(data, path, page + 1, max_chars)
        for page in range(read_page(data, path, 1, max_chars)["pages"])
    ]


def joined(pages):
    if "json_text" in pages[0]:
        return json.loads("".join(page["json_text"] for page in pages))
    whole = pages[0]["data"]
    for page in pages[1:]:
        whole = whole | page["data"] if isinstance(whole, dict) else whole + page["data"]
    return whole


@examples
@given(values, st.integers(1, 800))
def test_any_value_is_shown_whole_or_within_its_bound(value, max_chars):
    view, outcome = view_of(value, max_chars, "c" * 32)
    whole = value if isinstance(value, str) else json_text(value)
    assert len(view) <= max_chars
    assert outcome.oversize == (len(whole) > max_chars)
    assert outcome.oversize or view == whole
    assert json.loads(outcome.data) == value


@examples
@given(values, st.integers(3, 800))
def test_any_outline_is_valid_json(value, room):
    text = outline(value, room)
    assert len(text) <= room
    assert type(json.loads(text)) in (type(value), str)


@examples
@given(values, st.integers(60, 600))
def test_pages_fit_their_bound_and_add_up_to_the_original(value, max_chars):
    data = msgspec.json.encode(value)
    pages = all_pages(data, None, max(max_chars, len(data) // 40))
    assert all(len(json_text(page)) <= max(max_chars, len(data) // 40) for page in pages)
    assert msgspec.json.encode(joined(pages)) == data


def test_a_summary_keeps_structure_counts_and_both_ends_and_says_how_to_go_on():
    shape, note = view_of(ROWS, 1000, "abc123")[0].split("\n")
    rows = ROWS["rows"]
    assert json.loads(shape) == {"total": 128, "rows": [*rows[:3], "… 128 items, showing 5 …", *rows[-2:]]}
    assert 'reach.read_result(call_id="abc123"' in note
    assert 'path="rows[0:10]"' in note
    assert CALL_ID in view_of(ROWS, 1000)[0]


def test_a_long_text_shows_its_start_its_end_and_its_length():
    view = view_of("开始" + "文" * 9000 + "结束", 400)[0]
    assert view.startswith("开始")
    assert "(9004 characters in all)" in view
    assert "结束\n" in view


@pytest.mark.parametrize("rows", [ROWS["rows"] * 100, ["x" * 50_000] * 12, [ROWS["rows"] * 100] * 2])
def test_a_large_result_gets_the_same_summary_as_a_value_or_as_json(rows):
    shaper, value = Shaper(Shaping(), 4000, Scrubber()), {"page": {"rows": rows, "next": None}}
    assert shaper.shape(value) == shaper.shape_json(json.dumps(value).encode())


def test_deep_nesting_is_summarised():
    value = ["x" * 5000]
    for _ in range(300):
        value = {"a": value}
    assert view_of(value, 4000)[0].startswith('{"a":{"a":')


def test_a_path_selects_and_a_list_is_paged_in_whole_rows():
    pages = all_pages(STORED, "rows[?id >= `100`]", 500)
    assert [page["page"] for page in pages] == [1, 2, 3, 4]
    assert [row for page in pages for row in page["data"]] == ROWS["rows"][100:]
    assert read_page(STORED, "rows[:2].{n: id}", 1, 500) == {
        "page": 1,
        "pages": 1,
        "data": [{"n": 0}, {"n": 1}],
    }


def test_a_page_never_holds_a_blobs_base64():
    assert read_page(msgspec.json.encode([blob(bytes(2048), "image/png")]), None, 1, 500)["data"] == [
        "image/png, 2 KB"
    ]


@pytest.mark.parametrize(
    ("path", "page", "words"),
    [
        ("rows[", 1, "Use JMESPath"),
        ("rows[::0]", 1, "Use JMESPath"),
        ("abs(rows)", 1, "Use JMESPath"),
        ("rows | &[0:2]", 1, "Use JMESPath"),
        ("orders", 1, '["total","rows"]'),
        ("total", 2, "1 to 1"),
        (None, 0, "no page 0"),
        ("to_string(@)" + "|to_string([@])" * 50, 1, "too much work"),
        ("to_string(@)" + "|[@,@]" * 100, 1, "too much work"),
        ("(" * 900, 1, "Use JMESPath"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_path_or_page_gets_a_short_helpful_error(path, page, words):
    with pytest.raises(ToolError) as raised:
        read_page(STORED, path, page, 500)
    assert words in str(raised.value)
    assert len(str(raised.value)) < 500
