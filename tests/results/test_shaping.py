import base64
import dataclasses
import json
import subprocess
import sys
from datetime import date
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest

from reach_workers.calls import MAX_RESULT_BYTES
from reach_workers.catalog.definitions import Shaping
from reach_workers.results.content import blob, content_blocks
from reach_workers.results.masking import Scrubber
from tests.results.support import Shaper

SECRET = "open-sesame-42"
TOKEN = "ghp_" + "a1B2" * 9
ORDER = {"id": 7, "customer": {"name": "Dana", "phone": "555"}, "items": [{"sku": "a", "n": 1}, {"sku": "b"}]}


def shaper(summarise=None, max_chars=4000, **shaping):
    return Shaper(Shaping(**shaping), max_chars, Scrubber([SECRET]), summarise)


def data_of(value, **shaping):
    outcome = shaper(**shaping).shape(value)
    assert outcome.error is None
    return json.loads(outcome.data)


def test_a_small_result_passes_whole_with_real_characters():
    for outcome in (
        shaper().shape({"city": "北京"}),
        shaper().shape_json(b'\xef\xbb\xbf{"city": "\\u5317\\u4eac"}'),
    ):
        assert outcome.data.decode() == '{"city":"北京"}'
        assert (outcome.summary, outcome.oversize, outcome.upstream_ok) == (None, False, True)


def test_a_body_that_is_not_json_is_left_to_the_caller():
    with pytest.raises(msgspec.DecodeError):
        shaper().shape_json(b"<html>")


def test_python_values_are_encoded_without_loss():
    class Reading(pydantic.BaseModel):
        level: Any
        url: pydantic.AnyUrl
        key: pydantic.SecretStr

    @dataclasses.dataclass
    class Row:
        day: date
        price: Decimal
        raw: bytes

    reading = Reading(level=float("nan"), url="https://example.com/", key="hidden")
    assert data_of([reading, Row(date(2025, 3, 1), Decimal("1.10"), b"\xff"), 2**80]) == [
        {"level": "NaN", "url": "https://example.com/", "key": "**********"},
        {"day": "2025-03-01", "price": "1.10", "raw": "/w=="},
        2**80,
    ]
    assert data_of([None, float("inf"), (-float("inf"),)]) == [None, "Infinity", ["-Infinity"]]


def test_bytes_in_a_model_are_base64_once_whichever_way_they_are_declared():
    class File(pydantic.BaseModel):
        content: pydantic.Base64Bytes
        plain: bytes

    class Files(pydantic.BaseModel):
        files: list[File]
        token: pydantic.Base64UrlBytes

    files = Files(files=[File(content=b"aGk=", plain=b"aGk=")], token=b"-_8=")
    assert data_of(files) == {"files": [{"content": "aGk=", "plain": "YUdrPQ=="}], "token": "-_8="}


@pytest.mark.parametrize("value", [object(), {(1, 2): 3}])
def test_a_value_with_no_json_form_is_an_error_of_a_call_that_ran(value):
    outcome = shaper().shape(value)
    assert (outcome.error.type, outcome.executed) == ("ToolError", "yes")


def test_results_past_the_limits_are_too_large():
    assert shaper().shape("x" * MAX_RESULT_BYTES).error.type == "TooLarge"
    assert shaper().shape_json(b"[" * 100_000 + b"]" * 100_000).error.type == "TooLarge"


@pytest.mark.parametrize("success_when", [{"code": 0}, "code == `0`"])
def test_an_error_code_in_a_good_answer_is_a_failure_with_a_masked_excerpt(success_when):
    options = {"success_when": success_when, "result_path": "data", "mask": ("phone",)}
    assert data_of({"code": 0, "data": [1]}, **options) == [1]
    outcome = shaper(**options).shape({"code": 40, "msg": f"bad {SECRET}", "phone": "555", "log": "x" * 9000})
    assert (outcome.error.type, outcome.executed) == ("ToolError", "yes")
    assert '"code":40,"msg":"bad [masked]","phone":"[masked]"' in outcome.error.message
    assert len(outcome.error.message) < 600


def test_a_result_path_that_finds_nothing_is_not_passed_off_as_an_empty_result():
    assert data_of({"data": None}, result_path="data") is None
    assert data_of({"code": 0}, result_path="data", success_when={"code": 0}) is None
    assert 'no data: {"error":"down"}' in shaper(result_path="data").shape({"error": "down"}).error.message
    assert "result_path" in shaper(result_path="length(data)").shape({"data": 5}).error.message


def test_output_format_keeps_nesting_and_maps_over_lists():
    kept = {"id": 7, "customer": {"name": "Dana"}, "items": [{"sku": "a"}, {"sku": "b"}]}
    paths = ("id", "customer.name", "items.sku", "missing", "id.deeper")
    assert data_of(ORDER, output_format=paths) == kept
    assert data_of([ORDER, "stray"], output_format=paths) == [kept]
    assert data_of({"customer": "Dana, 555", "@odata.count": 2}, output_format=(*paths, "@odata.count")) == {
        "@odata.count": 2
    }


@pytest.mark.parametrize("value", ["private", ["private"], [["private"]], 5])
def test_a_result_without_fields_does_not_slip_past_output_format(value):
    outcome = shaper(output_format=("id",)).shape(value)
    assert "output_format" in outcome.error.message
    assert "private" not in repr(outcome)


def test_masked_fields_are_hidden_at_any_depth_and_the_tools_own_value_is_untouched():
    value = {"orders": [ORDER], "phone": "shop"}
    masked = data_of(value, mask=("customer.phone",))
    assert (masked["orders"][0]["customer"], masked["phone"]) == (
        {"name": "Dana", "phone": "[masked]"},
        "shop",
    )
    assert ORDER["customer"]["phone"] == "555"


@pytest.mark.parametrize("start", ["\n", "  ", "\r\n\t", "\ufeff"])
def test_json_in_a_string_is_masked_also_after_blank_space(start):
    assert "555" not in data_of({"text": start + '{"phone": "555"}'}, mask=("phone",))["text"]


def test_both_halves_of_an_mcp_result_are_masked():
    fields = {"phone": "555", "key": SECRET}
    value = {"content": [{"type": "text", "text": json.dumps(fields)}], "structuredContent": fields}
    outcome = shaper(mask=("phone",)).shape(value)
    assert json.loads(outcome.summary) == {"phone": "[masked]", "key": "[masked]"}
    assert json.loads(outcome.data)["structuredContent"] == json.loads(outcome.summary)


def test_a_template_sees_the_masked_value_before_output_format():
    template = "{{ customer.name }} ({{ customer.phone }}): {{ data.items | length }} items"
    outcome = shaper(summary_template=template, mask=("phone",), output_format=("id",)).shape(ORDER)
    assert (outcome.summary, outcome.data, outcome.oversize) == (
        "Dana ([masked]): 2 items",
        b'{"id":7}',
        False,
    )


def test_a_summary_function_is_masked_and_bounded_and_cannot_change_the_data():
    outcome = shaper(lambda value: f"{value.pop('id')} {SECRET} {TOKEN}" + " x" * 99, max_chars=30).shape(
        ORDER
    )
    assert outcome.summary.startswith("7 [masked] [masked] x")
    assert (len(outcome.summary), outcome.oversize, json.loads(outcome.data)) == (30, True, ORDER)


@pytest.mark.parametrize("template", ["{{ absent }}", "{{ data.__class__.__mro__ }}", "{{ 1 / 0 }}"])
def test_a_failing_template_falls_back_to_the_view_of_the_output(template):
    outcome = shaper(summary_template=template, output_format=("id",)).shape(ORDER)
    assert (outcome.error, outcome.summary, outcome.data) == (None, None, b'{"id":7}')


def test_a_blob_is_described_to_a_model_and_kept_whole_for_mcp():
    # Its base64 holds something shaped like an AWS key.
    image = base64.b64decode("AAA/AKIA" + "A1B2" * 4 + "/AAA") + bytes(12_000)
    block = blob(image, "Image/PNG; x=y")
    outcome = shaper().shape(block)
    assert (outcome.summary, outcome.oversize) == ("image/png, 12 KB", True)
    assert content_blocks(json.loads(outcome.data)) == [block]

    outcome = shaper().shape({"chart": block, "note": TOKEN})
    assert outcome.summary == '{"chart":"image/png, 12 KB","note":"[masked]"}'
    assert json.loads(outcome.data)["chart"] == block


def test_a_secret_inside_a_blob_is_masked_and_the_blob_stays_base64():
    assert data_of(blob(f"a {SECRET}".encode(), "application/pdf")) == blob(b"a [masked]", "application/pdf")
    assert data_of({"type": "image", "mimeType": "x", "data": TOKEN})["data"] == "[masked]"


@pytest.mark.parametrize(
    "data",
    [
        [],
        {"content": []},
        {"type": "text", "text": "a", "id": 1},
        {"id": 1, "content": [{"type": "text", "text": ""}]},
    ],
)
def test_ordinary_json_is_not_taken_for_content(data):
    assert content_blocks(data) is None
    assert shaper().shape(data).summary is None


def test_a_sandbox_does_not_load_libraries_that_its_tool_has_no_use_for():
    heavy = {"jmespath", "jinja2", "pydantic"}
    check = f"import sys, reach_workers.results.shaping; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "set()"
