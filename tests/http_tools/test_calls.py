"""What a loopback API receives from a real fleet's HTTP tools, and what their callers get back."""

import base64
import gzip
import json
import time

import pytest

from tests.sandbox.upstream import Upstream, reply
from tests.support.fleet import Fleet

KEY = "s3cret/key+value"
REGISTRY = """
agents: {bot: {scopes: ["*"], acts_for: ["*"], auto_approve: ["*"]}}
upstreams:
  api:
    base_url: ${API_URL}
    auth: {type: header, name: X-Key, credential_env: KEY}
    headers: {X-Tenant: acme}
    circuit_breaker: false
tools:
  - {name: get, upstream: api, endpoint: /}
  - {name: masked, upstream: api, endpoint: /, mask: [phone]}
  - name: find
    upstream: api
    endpoint: /订单/{id}?a=1&v={v}
    bind: {user: user_id}
    request: {user: uid}
    input_schema:
      type: object
      properties: {id: {}, v: {default: ""}, tags: {type: array, default: []}}
      required: [id]
      additionalProperties: true
  - {name: file, upstream: api, endpoint: "/files/{+path}/raw", input_schema: {path: string}}
  - name: write
    upstream: api
    method: POST
    endpoint: /orders/{id}
    input_schema:
      type: object
      properties: {order: {}, id: {}, city: {}, address: {}, dry: {}, note: {}, spoof: {}, key: {}}
      required: [order]
    request:
      order: {name: id, in: path}
      id: {in: body}
      city: address.city
      address: {in: body}
      dry: {name: dry-run, in: query}
      note: {name: X-Note, in: header}
      spoof: {name: x-key, in: header}
      key: {name: idempotency-key, in: header}
  - name: form
    upstream: api
    method: POST
    endpoint: /
    headers: {content-type: application/x-www-form-urlencoded}
    idempotency_header: false
    input_schema: {to: string, n: integer, cc: {type: string, nullable: true}}
  - {name: throttled, method: POST, endpoint: "${API_URL}/throttled"}
"""


@pytest.fixture(scope="module")
def server():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def reach(tmp_path_factory, server):
    env = {"API_URL": server.url, "KEY": KEY}
    with Fleet(tmp_path_factory.mktemp("http"), {"api.yaml": REGISTRY}, env) as fleet:
        fleet.worker()
        yield fleet.client()


@pytest.fixture
def api(server):
    server.seen.clear()
    server.script.clear()
    return server


@pytest.fixture
def call(reach, api):
    """Calls a tool, for which the API has these answers ready."""

    def call(tool, /, *answers, **arguments):
        api.script += answers
        return reach.call(tool, arguments, user="dana")

    return call


@pytest.fixture
def refused(call, api):
    def refused(tool, /, **arguments):
        before, result = len(api.seen), call(tool, **arguments)
        assert (result.error.type, result.executed, len(api.seen)) == ("ValidationError", "no", before)
        return result.error.message

    return refused


def test_a_path_value_is_one_segment_and_the_fixed_query_stays(call, api):
    call("find", id="a/b c%2F?#..", v="&", q="x&y=订", on=True, many=[1, 2], none=None)
    assert api.seen[0].target == (
        "/%E8%AE%A2%E5%8D%95/a%2Fb%20c%252F%3F%23..?a=1&v=%26&q=x%26y%3D%E8%AE%A2&on=true&many=1&many=2&uid=dana"
    )
    assert "Idempotency-Key" not in api.seen[0].headers and api.seen[0].headers["X-Tenant"] == "acme"


@pytest.mark.parametrize("value", ["", None, [], ".", "..", "../admin", "a/..", "..\\a", "..;"])
def test_empty_and_dot_segments_are_refused(refused, value):
    assert "part of the address" in refused("find", id=value)


def test_a_placeholder_with_a_plus_takes_a_path(call, api, refused):
    call("file", path="docs/a b#.txt")
    assert api.seen[0].target == "/files/docs/a%20b%23.txt/raw"
    for path in ("docs/../a", "..", "/etc", "a//b"):
        assert "part of the address" in refused("file", path=path)


def test_a_list_that_would_arrive_as_another_is_refused(refused):
    assert "ids is an empty list" in refused("find", id=1, ids=[])
    assert "ids holds null" in refused("find", id=1, ids=[None])
    assert "would be split" in refused("find", id=["a,b", "c"])
    assert "would be split" in refused("write", order=1, note=["a,b"])


@pytest.mark.parametrize("name", ["uid", "a"])
def test_an_extra_argument_cannot_pose_as_a_bound_or_fixed_parameter(refused, name):
    assert f"{name} is set in another way" in refused("find", id=1, **{name: "eve"})


def test_a_write_has_a_json_body_and_the_call_id_as_its_key(call, api, refused):
    result = call(
        "write", order=1, id=10**18, city="北京", address={"zip": 1}, dry=False, note="hi", spoof="x"
    )
    [seen] = api.seen
    assert seen.target == "/orders/1?dry-run=false"
    assert json.loads(seen.body) == {"id": 10**18, "address": {"zip": 1, "city": "北京"}}
    assert [seen.headers[name] for name in ("Idempotency-Key", "X-Note")] == [result.call_id, "hi"]
    assert seen.headers.get_all("X-Key") == [KEY]
    assert "line break" in refused("write", order=1, note="a\r\nX-Admin: yes")


def test_an_idempotency_key_that_the_caller_gives_is_sent(call, api):
    call("write", order=1, key="mine")
    assert api.seen[0].headers.get_all("Idempotency-Key") == ["mine"]


def test_a_null_is_not_dropped_from_a_form(refused):
    assert "cc is null" in refused("form", to="a", n=1, cc=None)


def test_a_form_content_type_gives_a_form_body(call, api):
    call("form", to="a&b", n=1)
    assert api.seen[0].body == b"to=a%26b&n=1" and "Idempotency-Key" not in api.seen[0].headers
    assert api.seen[0].headers.get_all("Content-Type") == ["application/x-www-form-urlencoded"]


XML, HTML = '<?xml version="1.0" encoding="GBK"?><t>黄金价格</t>', '<meta charset="gbk"><p>黄金价格</p>'
BINARY = {"uri": "reach://blob", "mimeType": "application/octet-stream", "blob": "iVBORw=="}


@pytest.mark.parametrize(
    ("answer", "data"),
    [
        (reply(status=204), None),
        (reply(b"plain words", kind="text/plain"), "plain words"),
        (reply(b"123", kind="text/plain"), "123"),
        (reply(b"OK"), "OK"),
        (reply({"mean": float("nan")}), {"mean": "NaN"}),
        (reply([1], Content_Encoding="aws-chunked"), [1]),
        (reply("物流".encode("gbk"), kind="text/plain; charset=gbk"), "物流"),
        (reply(XML.encode("gbk"), kind="text/xml"), XML),
        (reply(HTML.encode("gbk"), kind="text/html"), HTML),
        (reply(HTML.encode(), kind="text/markdown"), HTML),
        (reply("name\nJosé Müller".encode("cp1252"), kind="text/csv"), "name\nJosé Müller"),
        (reply('["物流"]'.encode("utf-16")), ["物流"]),
        (reply('["物流"]'.encode("gbk"), kind="application/json; charset=GBK"), ["物流"]),
        (reply(b'\xef\xbb\xbf{"a": null}', kind="application/problem+json"), {"a": None}),
        (reply(rb'{"snippet": "cut \ud83d"}'), {"snippet": "cut \ufffd"}),
        (reply(b'["\xe7\x89\xa9", "\xe6\xb5"]'), ["物", "\ufffd"]),
        (reply(gzip.compress(b"[1]"), Content_Encoding="gzip"), [1]),
        (reply(gzip.compress(b"[1]"), Content_Encoding="x-gzip"), [1]),
        (reply(b"\x89PNG", kind="image/png"), {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}),
        (reply(b"\x89PNG", kind=""), {"type": "resource", "resource": BINARY}),
    ],
)
def test_each_kind_of_body_is_read_as_what_it_is(call, answer, data):
    result = call("get", answer)
    assert (result.error, result.data) == (None, data)


def test_chinese_stays_characters_and_a_masked_field_stays_hidden(call):
    body = {"state": "已发货 \ud83d", "phone": "555-0100"}
    for answer in reply(body), reply(body, kind="text/html"), reply(body, 409):
        shown = call("masked", answer).for_model()
        assert "已发货" in shown and "555" not in shown
    cut = json.dumps(body)[:-1].encode()
    assert call("masked", reply(cut)).error.message == "The upstream's answer is not valid JSON."
    assert call("masked", reply(cut, 409)).error.message == "The upstream answered HTTP 409"


@pytest.mark.parametrize(
    "text",
    [
        "<a><x:Phone>555</x:Phone></a>",
        '<a id="1" phone="555"/>',
        '{"phone": "555"}\n{}',
        "a=1&phone=555",
        "name,phone\nDana,555",
    ],
)
def test_text_in_which_a_field_cannot_be_masked_is_withheld(call, text):
    result = call("masked", reply(text.encode(), kind="text/plain"))
    assert "holds the field phone" in result.error.message and "555" not in result.error.message
    assert call("masked", reply(b"Please phone us.", kind="text/plain")).data == "Please phone us."


def test_an_echoed_secret_is_masked_before_the_excerpt_is_cut(call):
    echoes = [KEY, "s3cret%2Fkey%2Bvalue", base64.b64encode(KEY.encode()).decode()]
    long = [reply(("x" * pad + KEY + "y" * 5000).encode(), 400, "text/plain") for pad in range(945, 970, 5)]
    said = [call("get", answer).for_model() for answer in (reply(echoes), reply(echoes, 403), *long)]
    assert not any("s3c" in each or "czNjcmV0" in each for each in said)
    assert max(map(len, said)) < 2500


def test_a_redirect_at_home_keeps_the_credential_and_no_cookie(call, api):
    assert call("get", reply(status=302, Location="/next", Set_Cookie="id=1")).data == {"ok": True}
    assert [(seen.headers["X-Key"], seen.headers["Cookie"]) for seen in api.seen] == [(KEY, None)] * 2


def test_redirects_to_undeclared_hosts_or_in_circles_fail(call, api):
    result = call("get", reply(status=302, Location=f"http://localhost:{api.server_port}/"))
    assert "redirected to localhost" in result.error.message
    assert (result.executed, len(api.seen)) == ("yes", 1)
    assert "over 5 times" in call("get", *[reply(status=302, Location="/")] * 6).error.message


def test_only_a_read_is_sent_again_after_a_503(call, api):
    assert call("get", reply(status=503)).attempts == 2
    result = call("write", reply(status=503), order=1)
    assert (result.attempts, result.executed, result.error.retryable) == (1, "unknown", False)


def test_a_403_with_retry_after_is_a_rate_limit_that_holds_the_fleet_back(call, api):
    arrivals, usual = [], api.answer
    answers = [reply(status=403, Retry_After="1"), reply({})]
    api.answer = lambda _: arrivals.append(time.monotonic()) or answers.pop(0)
    try:
        error = (result := call("throttled")).error
        assert (error.type, result.executed, error.retryable, error.retry_after) == (
            "RateLimited",
            "no",
            True,
            1,
        )
        assert call("throttled").status == "success"
        assert arrivals[1] - arrivals[0] >= 1
    finally:
        api.answer = usual
