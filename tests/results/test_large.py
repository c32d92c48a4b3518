"""A large result is not decoded whole. That must not show in what comes out."""

import json

import pytest

from reach_workers.catalog.definitions import Shaping
from reach_workers.results.masking import Scrubber
from reach_workers.results.summary import summarise
from tests.results.support import Shaper

ROWS = [{"id": number, "tags": ["订单", None]} for number in range(4000)]
SHAPES = {
    "rows": ROWS,
    "wrapped": {"code": 0, "data": {"page": {"items": ROWS}}},
    "numbers": list(range(30_000)),
    "wide": {f"k{number}": {"n": [number] * 9} for number in range(4000)},
    "tables": {f"t{number}": ROWS[:20] for number in range(250)},
    "typed rows": [{"type": kind, "n": 1} for kind in ("text", "image") * 3000],
}


def shaper(max_chars=4000):
    return Shaper(Shaping(), max_chars, Scrubber())


@pytest.mark.parametrize("max_chars", [4000, 30_000])
@pytest.mark.parametrize("name", SHAPES)
def test_the_summary_is_that_of_the_whole_value(name, max_chars):
    value = SHAPES[name]
    for ascii_only in (True, False):
        outcome = shaper(max_chars).shape_json(json.dumps(value, ensure_ascii=ascii_only).encode(), "c1")
        assert outcome.data.decode() == json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        assert outcome.summary == summarise(value, max_chars, "c1")


@pytest.mark.parametrize("fault", [b"1e999", b"9" * 5000, b'"\xff"', b'"\x01"', b"NaN", b"[1,]"])
def test_a_fault_in_a_part_that_is_not_shown_is_noticed(fault):
    rows = b'{"a":1},' * 10_000
    with pytest.raises(ValueError):
        shaper().shape_json(b"[%b%b,%b0]" % (rows, fault, rows))


def test_one_nan_among_many_rows_is_spelled_out():
    data = json.loads(shaper().shape([*ROWS[:700], {"x": float("nan"), None: 1}, *ROWS[:700]]).data)
    assert data == [*ROWS[:700], {"x": "NaN", "null": 1}, *ROWS[:700]]


def test_a_masked_field_is_found_though_its_name_is_escaped_inside_a_string():
    masking = Shaper(Shaping(mask=("电话",)), 4000, Scrubber())
    assert json.loads(masking.shape([json.dumps({"电话": "555-0100"})]).data) == ['{"电话":"[masked]"}']
