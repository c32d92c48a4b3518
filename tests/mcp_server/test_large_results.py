import json

import pytest

from tests.mcp_server.support import call, text

COUNT = 52_000
ROWS = [{"id": n, "note": f"第{n}行 " + "x" * 170} for n in range(COUNT)]


def over_http(gateway, name, arguments):
    """What a model is shown, and the envelope."""
    envelope = gateway.post_call(name, arguments).json()
    assert envelope["status"] == "success"
    assert envelope.get("truncated", False) == (envelope["data"] is None)
    return envelope.get("summary") or json.dumps(envelope["data"]), envelope


def over_mcp(gateway, name, arguments):
    result = call(gateway, name, arguments)
    assert not result["isError"]
    assert result["_meta"].get("truncated", False) == ("structuredContent" not in result)
    return text(result), result["_meta"]


both_protocols = pytest.mark.parametrize("send", [over_http, over_mcp])


@both_protocols
def test_ten_megabytes_come_as_a_summary_from_which_any_row_can_be_read(gateway, send):
    assert len(json.dumps(ROWS, ensure_ascii=False).encode()) > 10_000_000
    shown, envelope = send(gateway, "shop.rows", {"count": COUNT})
    assert envelope["truncated"]
    assert len(shown) <= 4000
    assert envelope["call_id"] in shown
    page, _ = send(gateway, "reach.read_result", {"call_id": envelope["call_id"], "path": "[31000:31003]"})
    assert json.loads(page)["data"] == ROWS[31000:31003]


@both_protocols
def test_the_pages_of_ten_megabytes_add_up_to_the_original(gateway, send):
    _, envelope = send(gateway, "shop.long_pages", {"count": COUNT})
    assert envelope["truncated"]

    def page(number):
        return json.loads(
            send(gateway, "reach.read_result", {"call_id": envelope["call_id"], "page": number})[0]
        )

    assert [row for number in range(page(1)["pages"]) for row in page(number + 1)["data"]] == ROWS


def test_a_program_can_ask_for_all_of_it(gateway):
    assert json.loads(text(call(gateway, "shop.rows", {"count": COUNT}, meta={"full": True}))) == ROWS
