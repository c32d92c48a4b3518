"""What an HTTP sandbox tells the worker about retries, holds and the breaker. See also tests/http_tools."""

import gzip
import itertools
import time
from email.utils import formatdate

import psutil
import pytest

from reach_workers.catalog.definitions import RetryPolicy, SandboxSpec
from tests.sandbox.harness import Box, http_spec
from tests.sandbox.upstream import DROP, Upstream, closed_address, reply

KEY = "s3cret/key+value"
AUTH = {"type": "header", "name": "X-Key", "credential_env": "KEY"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Upstream() as api:
        spec = http_spec(api, auth=AUTH, headers={"X-Tenant": "acme"})
        box = Box(tmp_path_factory.mktemp("project"), spec, {"KEY": KEY})
        yield box, api
        box.close()


@pytest.fixture
def api(shared):
    shared[1].seen.clear()
    shared[1].script.clear()
    return shared[1]


@pytest.fixture
def tool(shared, api):
    def tool(method, path="/", *answers, endpoint=None, **fields):
        api.script += answers
        config = {"method": method, "url": api.url + path, **(endpoint or {})}
        return shared[0].define(config=config, **{"idempotent": method == "GET", **fields})

    return tool


def test_endless_and_inflating_bodies_are_too_large(tool):
    bomb = gzip.compress(bytes(1 << 20)) * 1000
    box = tool("GET", "/", reply(itertools.repeat(b" " * 65536)), reply(bomb, Content_Encoding="gzip"))
    assert [box.run().error.type, box.run().error.type] == ["TooLarge", "TooLarge"]
    assert psutil.Process(box.process.pid).memory_info().rss < 200 << 20
    assert box.data() == {"ok": True}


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
        ("GET", 404, ("UpstreamError", "yes", False, None)),
        ("GET", 500, ("UpstreamError", "yes", False, False)),
        ("GET", 503, ("UpstreamError", "yes", True, False)),
        ("GET", 429, ("RateLimited", "no", True, None)),
        ("POST", 400, ("UpstreamError", "yes", False, None)),
        ("POST", 503, ("UpstreamError", "unknown", True, False)),
        ("POST", 429, ("RateLimited", "no", False, None)),
    ],
)
def test_a_status_says_what_is_known(tool, method, status, expected):
    got = tool(method, "/", reply({"why": "because"}, status)).run()
    assert (got.error.type, got.executed, got.transient, got.upstream_ok) == expected
    assert got.error.message == f'The upstream answered HTTP {status}: {{"why":"because"}}'


def test_retryable_codes_come_from_the_tool(tool):
    box = tool(
        "GET", "/", reply(status=500), reply(status=503), retry_policy=RetryPolicy(retryable_codes=(500,))
    )
    assert [box.run().transient, box.run().transient] == [True, False]


@pytest.mark.parametrize(
    ("status", "body", "headers", "seconds"),
    [
        (403, {}, {"Retry_After": "7"}, 7),
        (403, {}, {"x_ratelimit_remaining": "0", "x_ratelimit_reset": lambda: int(time.time()) + 90}, 90),
        (429, {}, {"RateLimit_Remaining": "0", "RateLimit_Reset": "30"}, 30),
        (403, {"message": "You have exceeded a secondary rate limit."}, {}, 60),
        (403, {"error": {"errors": [{"reason": "userRateLimitExceeded"}]}}, {}, 0),
    ],
)
def test_each_way_of_throttling_counts_as_a_429(tool, status, body, headers, seconds):
    headers = {name: value() if callable(value) else value for name, value in headers.items()}
    got = tool("POST", "/", reply(body, status, **headers)).run()
    assert (got.error.type, got.executed, got.error.retryable) == ("RateLimited", "no", True)
    assert got.hold_seconds == pytest.approx(seconds, rel=0.2)


def test_a_403_with_quota_to_spare_is_a_refusal(tool):
    got = tool("GET", "/", reply({}, 403, X_RateLimit_Remaining="12", X_RateLimit_Reset="30")).run()
    assert (got.error.type, got.hold_seconds) == ("UpstreamError", 0)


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


def test_a_refused_connection_provably_sent_nothing(start):
    unused, address = closed_address()
    config = {"auth": {"type": "query", "name": "key", "credential_env": "KEY"}}
    box = start(SandboxSpec(name="t", kind="http", config=config, network=(address,)), secrets={"KEY": KEY})
    with unused:
        got = box.define(config={"method": "POST", "url": f"http://{address}/"}).run()
    assert (got.executed, got.transient, got.upstream_ok) == ("no", True, False)
    assert "s3cret" not in repr(got) + box.output


def test_a_redirect_to_another_host_of_the_upstream_takes_no_credential_along(start, upstream, other):
    box = start(http_spec(upstream, other, auth=AUTH, headers={"X-Tenant": "acme"}), secrets={"KEY": KEY})
    upstream.script.append(reply(status=307, Location=f"{other.url}/f", Set_Cookie="id=1"))
    assert box.define(config={"method": "GET", "url": upstream.url}).data() == {"ok": True}
    assert not {"X-Key", "X-Tenant", "Cookie"} & set(other.seen[0].headers)
