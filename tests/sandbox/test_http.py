import base64
import gzip
import itertools
import json
import time
from email.utils import formatdate

import psutil
import pytest

from reach_workers.catalog.definitions import RetryPolicy, SandboxSpec, Shaping
from tests.sandbox.harness import Box, http_spec
from tests.sandbox.upstream import DROP, Upstream, closed_address, reply

KEY = "s3cret/key+value"
AUTH = {"type": "header", "name": "X-Key", "credential_env": "KEY"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Upstream() as api, Upstream() as other:
        spec = http_spec(api, other, auth=AUTH, headers={"X-Tenant": "acme"})
        box = Box(tmp_path_factory.mktemp("project"), spec, {"KEY": KEY})
        yield box, api, other
        box.close()


@pytest.fixture
def api(shared):
    for server in shared[1:]:
        server.seen.clear()
        server.script.clear()
    return shared[1]


@pytest.fixture
def tool(shared, api):
    def tool(method, path="/", *answers, endpoint=None, **fields):
        api.script += answers
        config = {"method": method, "url": api.url + path, **(endpoint or {})}
        return shared[0].define(config=config, **{"idempotent": method == "GET", **fields})

    return tool


def test_a_path_value_is_one_segment_and_the_fixed_query_stays(tool, api):
    box = tool("GET", "/订单/{id}?a=1&v={v}")
    box.data(id="a/b c%2F?#..", v="&", q="x&y=订", on=True, many=[1, 2], none=None)
    assert api.seen[0].target == (
        "/%E8%AE%A2%E5%8D%95/a%2Fb%20c%252F%3F%23..?a=1&v=%26&q=x%26y%3D%E8%AE%A2&on=true&many=1&many=2"
    )
    assert "Idempotency-Key" not in api.seen[0].headers and api.seen[0].headers["X-Tenant"] == "acme"


@pytest.mark.parametrize("value", ["", None, [], ".", "..", "../admin", "a/..", "..\\a", "..;"])
def test_empty_and_dot_segments_are_refused(tool, api, value):
    outcome = tool("DELETE", "/orders/{id}").run(id=value)
    assert (outcome.error.type, outcome.executed, api.seen) == ("ValidationError", "no", [])


def test_a_write_has_a_json_body_and_the_call_id_as_its_key(tool, api):
    request = {
        "order": {"name": "id", "place": "path"},
        "id": {"name": "id", "place": "body"},
        "city": {"name": "address.city", "place": "body"},
        "dry": {"name": "dry-run", "place": "query"},
        "note": {"name": "X-Note", "place": "header"},
        "spoof": {"name": "x-key", "place": "header"},
    }
    box = tool("POST", "/orders/{id}", endpoint={"request": request})
    box.send(
        job := box.job({"order": 1, "id": 10**30, "city": "北京", "dry": False, "note": "hi", "spoof": "x"})
    )
    assert box.outcome().upstream_ok
    [seen] = api.seen
    assert seen.target == "/orders/1?dry-run=false"
    assert json.loads(seen.body) == {"id": 10**30, "address": {"city": "北京"}}
    assert [seen.headers[name] for name in ("Idempotency-Key", "X-Note")] == [job.call_id, "hi"]
    assert seen.headers.get_all("X-Key") == [KEY]

    injected = box.run(order=1, note="a\r\nX-Admin: yes")
    assert (injected.error.type, injected.executed, len(api.seen)) == ("ValidationError", "no", 1)


def test_a_form_content_type_gives_a_form_body(tool, api):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    tool("POST", endpoint={"headers": headers, "idempotency_header": None}).data(to="a&b", n=1)
    assert api.seen[0].body == b"to=a%26b&n=1" and "Idempotency-Key" not in api.seen[0].headers
    assert api.seen[0].headers.get_all("Content-Type") == [headers["content-type"]]


@pytest.mark.parametrize(
    ("answer", "data"),
    [
        (reply(status=204), None),
        (reply(b"plain words", kind="text/plain"), "plain words"),
        (reply(b"123", kind="text/plain"), "123"),
        (reply(b"OK"), "OK"),
        (reply("物流".encode("gbk"), kind="text/plain; charset=gbk"), "物流"),
        (reply(b'\xef\xbb\xbf{"a": null}', kind="application/problem+json"), {"a": None}),
        (reply(gzip.compress(b"[1]"), Content_Encoding="gzip"), [1]),
        (reply(b"\x89PNG", kind="image/png"), {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}),
    ],
)
def test_each_kind_of_body_is_read_as_what_it_is(tool, answer, data):
    assert tool("GET", "/", answer).data() == data


def test_chinese_stays_characters_and_hidden_fields_stay_hidden(tool):
    body = {"state": "已发货", "phone": "555-0100"}
    answers = (
        reply(body),
        reply(body, kind="text/html"),
        reply(body, 409),
        reply(json.dumps(body)[:-1].encode()),
    )
    box = tool("GET", "/", *answers, shaping=Shaping(mask=("phone",)))
    for shown in (box.run().data.decode(), box.run().data.decode(), box.run().error.message):
        assert "已发货" in shown and "555" not in shown
    assert box.run().error.message == "The upstream's answer is not valid JSON."


def test_endless_and_inflating_bodies_are_too_large(tool):
    bomb = gzip.compress(bytes(1 << 20)) * 1000
    box = tool("GET", "/", reply(itertools.repeat(b" " * 65536)), reply(bomb, Content_Encoding="gzip"))
    assert [box.run().error.type, box.run().error.type] == ["TooLarge", "TooLarge"]
    assert psutil.Process(box.process.pid).memory_info().rss < 200 << 20
    assert box.data() == {"ok": True}


def test_a_redirect_keeps_credentials_at_home_and_cookies_nowhere(tool, api, shared):
    other = shared[2]
    hops = (
        reply(status=302, Location="/next", Set_Cookie="id=1"),
        reply(status=307, Location=f"{other.url}/f"),
    )
    box = tool("GET", "/", *hops)
    assert box.data() == box.data() == {"ok": True}
    assert [seen.headers["X-Key"] for seen in api.seen] == [KEY] * 3
    assert not {"X-Key", "X-Tenant"} & set(other.seen[0].headers)
    assert not any("Cookie" in seen.headers for seen in api.seen + other.seen)


def test_redirects_to_undeclared_hosts_or_in_circles_fail(tool, api):
    box = tool("GET", "/", reply(status=302, Location=f"http://localhost:{api.server_port}/"))
    outcome = box.run()
    assert "redirected" in outcome.error.message and "localhost" in outcome.error.message
    assert (outcome.executed, len(api.seen)) == ("yes", 1)
    api.script += [reply(status=302, Location="/")] * 6
    assert "over 5 times" in box.run().error.message


def test_a_redirected_write_is_never_sent_again(tool, api):
    box = tool("POST", "/", *(reply(status=status, Location="/new") for status in (301, 307, 303)))
    assert [box.run().executed, box.run().executed, box.data()] == ["unknown", "unknown", {"ok": True}]
    assert [seen.method for seen in api.seen] == ["POST", "POST", "POST", "GET"]
    api.script += [reply(status=303, Location="/new"), reply(status=429)]
    outcome = box.run()
    assert (outcome.executed, outcome.transient, outcome.error.retryable) == ("yes", False, False)


@pytest.mark.parametrize(
    ("method", "status", "expected"),
    [
        ("GET", 404, ("UpstreamError", "yes", False, False, None)),
        ("GET", 500, ("UpstreamError", "yes", False, False, False)),
        ("GET", 503, ("UpstreamError", "yes", True, True, False)),
        ("GET", 429, ("RateLimited", "no", True, True, None)),
        ("POST", 400, ("UpstreamError", "yes", False, False, None)),
        ("POST", 503, ("UpstreamError", "unknown", True, False, False)),
        ("POST", 429, ("RateLimited", "no", False, True, None)),
    ],
)
def test_a_status_says_what_is_known(tool, method, status, expected):
    got = tool(method, "/", reply({"why": "because"}, status)).run()
    assert (got.error.type, got.executed, got.transient, got.error.retryable, got.upstream_ok) == expected
    assert got.error.message == f'The upstream answered HTTP {status}: {{"why":"because"}}'


def test_retryable_codes_come_from_the_tool(tool):
    box = tool(
        "GET", "/", reply(status=500), reply(status=503), retry_policy=RetryPolicy(retryable_codes=(500,))
    )
    assert [box.run().transient, box.run().transient] == [True, False]


def test_retry_after_holds_the_upstream(tool):
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    for header, seconds in [
        ("7", 7),
        ("999999", 3600),
        (in_a_minute, 60),
        ("soon", 0),
        ("-5", 0),
        ("nan", 0),
    ]:
        outcome = tool("GET", "/", reply(status=429, Retry_After=header)).run()
        assert outcome.hold_seconds == (outcome.error.retry_after or 0) == pytest.approx(seconds, rel=0.2)


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_write_on_a_dropped_connection_is_sent_once_and_unknown(tool, api, method):
    box = tool(method, "/", reply({}), DROP)
    box.data()
    outcome = box.run()
    assert (outcome.executed, outcome.error.retryable, outcome.upstream_ok) == ("unknown", False, False)
    assert len(api.seen) == 2


def test_a_body_that_breaks_off_is_no_success(tool):
    outcome = tool("GET", "/", reply(iter([b"half"]), kind="text/plain", Content_Length=100)).run()
    assert (outcome.error.type, outcome.transient) == ("UpstreamError", True)


def test_an_echoed_secret_is_masked_before_the_excerpt_is_cut(tool):
    echoes = [KEY, "s3cret%2Fkey%2Bvalue", base64.b64encode(KEY.encode()).decode()]
    long = [reply(("x" * pad + KEY + "y" * 5000).encode(), 400, "text/plain") for pad in range(945, 970, 5)]
    box = tool("GET", "/", reply(echoes), reply(echoes, 403), *long)
    said = [repr(box.run()) for _ in range(2 + len(long))]
    assert not any("s3c" in each or "czNjcmV0" in each for each in said)
    assert max(map(len, said)) < 2500


def test_a_refused_connection_provably_sent_nothing(start):
    unused, address = closed_address()
    config = {"auth": {"type": "query", "name": "key", "credential_env": "KEY"}}
    box = start(SandboxSpec(name="t", kind="http", config=config, network=(address,)), secrets={"KEY": KEY})
    with unused:
        got = box.define(config={"method": "POST", "url": f"http://{address}/"}).run()
    assert (got.executed, got.transient, got.error.retryable, got.upstream_ok) == ("no", True, True, False)
    assert "s3cret" not in repr(got) + box.output
