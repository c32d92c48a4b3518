import pytest

from tests.sandbox.upstream import DROP, reply


@pytest.fixture(params=[("async def", "await"), ("def", "")], ids=["async", "blocking"])
def box(request, python_tool, upstream, other):
    define, wait = request.param
    source = f"""
        {define} t(ctx, url, method="GET", headers=None):
            response = {wait} ctx.http.request(
                method, url, json={{"a": 1}}, headers=headers, follow_redirects=True
            )
            ctx.http.headers["X-Left-Over"] = "yes"
            return response.raise_for_status().json()
    """
    auth = {"type": "header", "name": "X-Key", "credential_env": "KEY"}
    server = {"base_url": f"{upstream.url}/v1", "headers": {"Accept": "text/csv"}, "auth": auth}
    config, network = {"function": "t", "server": server}, (upstream.address, other.address)
    return python_tool(source, config=config, network=network, secrets={"KEY": "the-secret"})


def test_the_upstream_alone_gets_its_credentials_and_nothing_carries_over(box, upstream, other):
    upstream.script.append(reply(status=302, Location=other.url, Set_Cookie="id=1"))
    assert box.data(url="/orders") == box.data(url="/orders", method="POST") == {"ok": True}
    later = upstream.seen[1]
    assert (later.target, later.body) == ("/v1/orders", b'{"a":1}')
    assert (later.headers["X-Key"], later.headers["Accept"]) == ("the-secret", "text/csv")
    assert not {"Cookie", "X-Left-Over"} & set(later.headers)
    assert "X-Key" not in other.seen[0].headers


def test_an_undeclared_name_is_refused_even_on_an_open_port(box, upstream):
    elsewhere = f"localhost:{upstream.server_port}"
    upstream.script.append(reply(status=302, Location=f"http://{elsewhere}/"))
    for url in (f"http://{elsewhere}/", "/redirects"):
        assert f'network: ["{elsewhere}"]' in box.run(url=url).error.message
    assert len(upstream.seen) == 1


def test_upstream_failures_that_escape_the_tool_count_against_the_upstream(box, upstream):
    upstream.script += [reply({}), DROP, reply(status=500), reply(status=404)]
    box.data(url="/")
    dropped = box.run(url="/", method="PUT")
    assert (dropped.error.type, dropped.executed) == ("UpstreamError", "unknown")
    assert (dropped.transient, dropped.upstream_ok, len(upstream.seen)) == (True, False, 2)
    assert "ConnectError" not in dropped.error.message
    assert [box.run(url="/").upstream_ok, box.run(url="/").upstream_ok] == [False, None]


def test_a_throttling_response_that_escapes_the_tool_holds_the_upstream(box, upstream):
    upstream.script.append(reply(status=403, Retry_After="7"))
    assert box.run(url="/").hold_seconds == 7


def test_the_query_of_a_base_url_stays_a_query_and_a_page_names_its_own_encoding(python_tool, upstream):
    config = {"function": "t", "server": {"base_url": f"{upstream.url}/v1?version=2"}}
    source = "def t(ctx): return ctx.http.get('/orders', params={'a': 1}).text"
    page = '<meta charset="gbk">黄金价格'
    upstream.script.append(reply(page.encode("gbk"), kind="text/html"))
    assert python_tool(source, config=config, network=(upstream.address,)).data() == page
    assert upstream.seen[0].target == "/v1/orders?a=1&version=2"


@pytest.mark.parametrize(("define", "wait"), [("async def", "await"), ("def", "")])
def test_a_charset_is_read_as_a_browser_would(python_tool, upstream, define, wait):
    box = python_tool(
        f"{define} t(ctx, url): return ({wait} ctx.http.get(url)).text", network=(upstream.address,)
    )
    for text, sent, named in [("朱镕基", "gbk", "gb2312"), ("“5 €”", "cp1252", "ISO-8859-1")]:
        upstream.script.append(reply(text.encode(sent), kind=f"text/plain; charset={named}"))
        assert box.data(url=upstream.url) == text


def test_a_models_text_cannot_change_the_requests_head_or_open_the_breaker(box, upstream):
    for given in (
        {"method": "GET /admin?"},
        {"headers": {"X-Role: admin, x": "1"}},
        {"headers": {"X": "\nY: 1"}},
    ):
        outcome = box.run(url="/", **given)
        assert (outcome.error.type, outcome.upstream_ok) == ("ToolError", None)
        assert "was not sent" in outcome.error.message
    assert not upstream.seen
