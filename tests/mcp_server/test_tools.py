import base64
import json

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from reach_workers.gateway.mcp.endpoint import read_plain_call
from tests.mcp_server.support import (
    BY_SDK,
    LEGACY,
    MODERN,
    call,
    error_type,
    messages,
    post,
    request,
    rpc,
    text,
)
from tests.support.gateway import Gateway

both_revisions = pytest.mark.parametrize("version", [MODERN, LEGACY])
BUILT_IN = {"reach.read_result", "reach.wait_result", "reach.search_tools"}


def listed(gateway, **options):
    return {tool["name"]: tool for tool in rpc(gateway, "tools/list", **options)["tools"]}


@pytest.mark.parametrize(("mode", "version"), [("auto", MODERN), ("legacy", LEGACY)])
async def test_the_official_client_lists_calls_and_hears_of_progress(gateway, mode, version):
    heard = []

    async def on_progress(*report):
        heard.append(report)

    async with (
        httpx2.AsyncClient(headers=gateway.headers(), trust_env=False) as http,
        Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http), mode=mode) as client,
    ):
        assert client.protocol_version == version
        assert "shop.echo" in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.call_tool("shop.echo", {"value": {"a": 1}})).structured_content == {"a": 1}
        assert (await client.call_tool("shop.region", {"region": "北京"})).content[0].text == "北京"
        slept = await client.call_tool("shop.sleep", {"seconds": 0.6}, progress_callback=on_progress)
    assert slept.content[0].text == "slept"
    assert heard == [(1, 2, "working"), (2, 2, "working")]


@both_revisions
def test_each_caller_lists_only_its_own_tools(gateway, version):
    own = listed(gateway, version=version).keys() - BUILT_IN
    assert {"shop.refund", "shop.wipe"} < own
    for options in ({"agent": "other"}, {"meta": {"user_id": "eli"}}, {"headers": {"Reach-User": "eli"}}):
        assert listed(gateway, version=version, **options).keys() - BUILT_IN == {"shop.echo"}
    assert not listed(gateway, version=version, meta={"user_id": "stranger"})


def test_annotations_follow_the_level_and_no_shared_cache_may_keep_the_list(gateway):
    tools = listed(gateway)
    hints = [tools[f"shop.{name}"]["annotations"] for name in ("echo", "refund", "wipe")]
    assert [(each["readOnlyHint"], each["destructiveHint"]) for each in hints] == [
        (True, False),
        (False, False),
        (False, True),
    ]
    assert rpc(gateway, "tools/list")["cacheScope"] == "private"


def test_portable_names_are_listed_on_request_and_can_be_called(gateway):
    assert all("." not in name for name in listed(gateway, query="?names=portable"))
    assert text(call(gateway, "shop__echo", {"value": "hi"})) == "hi"


def test_search_mode_lists_two_tools_that_reach_all_the_others(gateway):
    assert list(listed(gateway, query="?mode=search")) == ["reach.search_tools", "reach.call_tool"]
    found = call(gateway, "reach.search_tools", {"query": "repeat a value"})["structuredContent"]["tools"]
    inner = {"name": found[0]["name"], "arguments": {"value": "hi"}}
    assert (
        text(call(gateway, "reach.call_tool", inner))
        == text(call(gateway, "reach__call_tool", inner))
        == "hi"
    )
    assert error_type(call(gateway, "reach.call_tool", {"name": "shop.whoami"}, agent="other")) == "Forbidden"
    assert (
        error_type(call(gateway, "reach.call_tool", {"name": "shop.echo", "value": 1})) == "ValidationError"
    )


def test_a_misspelt_mode_is_refused(gateway):
    reply = post(gateway, "tools/list", query="?mode=serach")
    assert reply.status_code == 400
    assert "serach" in reply.json()["error"]["message"]


@both_revisions
@pytest.mark.parametrize(
    ("name", "arguments", "options", "kind", "words"),
    [
        ("shop.ecko", {}, {}, "NotFound", "shop.echo"),
        ("shop.echo", {"valeu": 1}, {}, "ValidationError", "support_fields"),
        ("shop.fail", {}, {}, "ToolError", "The shelf is empty."),
        ("shop.whoami", {}, {"agent": "other"}, "Forbidden", "scope"),
        ("shop.echo", {}, {"meta": {"user_id": "stranger"}}, "Forbidden", "acts_for"),
        ("shop.echo", {}, {"meta": {"user_id": 7}}, "ValidationError", "user_id"),
        ("shop.echo", {}, {"meta": {"wait": "long"}}, "ValidationError", "wait"),
        ("shop.echo", {}, {"headers": {"Reach-User": ""}}, "ValidationError", "user_id"),
        ("shop.echo", {}, {"headers": {"Reach-User": "José".encode("latin-1")}}, "ValidationError", "UTF-8"),
        ("shop.echo", {"value": "x" * 1_100_000}, {}, "TooLarge", "MiB"),
        (
            "shop.echo",
            {},
            {"meta": {"user_id": "dana"}, "headers": {"Reach-User": "eli"}},
            "ValidationError",
            "the same user",
        ),
    ],
)
def test_refusals_and_failures_are_results(gateway, version, name, arguments, options, kind, words):
    result = call(gateway, name, arguments, version=version, **options)
    assert error_type(result) == kind
    assert words in text(result)


def test_the_user_is_named_in_meta_or_a_header(gateway):
    for options in ({"meta": {"user_id": "王芳"}}, {"headers": {"Reach-User": "王芳".encode()}}):
        caller = call(gateway, "shop.whoami", **options)["structuredContent"]
        assert (caller["agent"], caller["user"]) == ("bot", "王芳")


def test_a_persons_key_lists_and_calls_nothing(gateway):
    person = gateway.headers(person="dana")
    assert error_type(call(gateway, "shop.echo", headers=person)) == "Forbidden"
    assert "a person's" in post(gateway, "tools/list", headers=person).json()["error"]["message"]


def test_a_req_id_gives_the_first_call_on_any_replica_and_over_plain_http(gateways):
    first, second = (call(each, "shop.whoami", meta={"req_id": "once"}) for each in gateways)
    assert first["structuredContent"] == second["structuredContent"]
    assert gateways[0].post_call("shop.whoami", req_id="once").json()["data"] == first["structuredContent"]


@both_revisions
def test_a_model_is_told_how_to_continue_after_an_approval(gateways, version):
    options = {"version": version, "meta": {"user_id": "dana"}}
    note = json.loads(text(call(gateways[0], "shop.refund", {"amount": 5}, **options)))
    assert note["status"] == "need_approval"
    assert "reach.wait_result" in note["next"]
    gateways[0].client(person="dana").approve(note["call_id"])

    asked = {"call_id": note["call_id"]}
    result = call(gateways[1], "reach.wait_result", asked, **options)
    assert [block["type"] for block in result["content"]] == ["text", "image"]
    assert text(result) == "Refunded 5."
    assert error_type(call(gateways[1], "reach.wait_result", asked, meta={"user_id": "eli"})) == "NotFound"


def test_a_slow_call_is_pending_and_goes_on(gateway):
    note = json.loads(text(call(gateway, "shop.sleep", {"seconds": 0.3}, meta={"wait": 0})))
    assert note["status"] == "pending"
    assert text(call(gateway, "reach.wait_result", {"call_id": note["call_id"]})) == "slept"


@both_revisions
@pytest.mark.parametrize(
    "shape",
    [{"size": 256}, {"size": 2 << 20}, {"size": 256, "nested": True}, {"size": 512, "caption": 50_000}],
)
def test_an_image_passes_whole_and_the_text_beside_it_stays_bounded(gateway, version, shape):
    result = call(gateway, "shop.photo", shape, version=version)
    (image,) = (block for block in result["content"] if block["type"] == "image")
    assert base64.b64decode(image["data"]) == bytes(range(256)) * (shape["size"] // 256)
    assert "xxxxx" in text(result)
    assert len(text(result)) <= 4000
    assert "structuredContent" not in result


def test_a_tools_own_summary_is_all_that_a_model_sees(gateway):
    result = call(gateway, "shop.count")
    assert text(result) == "7 in stock"
    assert "not for the model" not in json.dumps(result)


def is_plain(sent):
    headers = {name.lower(): value for name, value in sent.headers.raw}
    return read_plain_call(headers, json.loads(sent.content)) is not None


CASES = [
    ("shop.echo", {"value": value})
    for value in ({"a": None, "b": [1.5, 2**70, "物流\u2028"]}, {}, [1], "text", "", None)
] + [
    ("shop.echo", {"value": {"content": [], "structuredContent": {"a": 1}}}),
    ("shop.echo", {"value": {"type": "resource_link", "uri": "file:///a", "name": "a"}}),
    ("shop.echo", {"value": {"type": "text", "text": "a", "annotations": []}}),
    ("shop.photo", {"size": 20_480}),
    ("shop.rows", {"count": 100}),
    ("shop.fail", {}),
    ("shop.refund", {"amount": 77}),
]


@pytest.mark.parametrize("version", [MODERN, LEGACY, "2025-06-18"])
def test_the_direct_answer_is_the_one_that_the_sdk_gives(gateway, version):
    for number, (name, arguments) in enumerate(CASES):
        # The req_id makes both requests one call.
        meta = {"req_id": f"{version} {number}"}
        message, headers = request(
            "tools/call", {"name": name, "arguments": arguments}, version=version, meta=meta
        )
        direct = gateway.http.post("/mcp", json=message, headers=headers | gateway.headers())
        by_sdk = gateway.http.post("/mcp", json=message, headers=headers | gateway.headers() | BY_SDK)
        assert is_plain(direct.request) and not is_plain(by_sdk.request)
        assert direct.json() == by_sdk.json()


@both_revisions
def test_direct_progress_is_the_same_as_the_sdks(gateway, version):
    params, options = {"name": "shop.sleep", "arguments": {"seconds": 0.6}}, {"meta": {"progressToken": "t"}}
    direct, by_sdk = (
        messages(post(gateway, "tools/call", params, version=version, headers=way, **options))
        for way in ({}, BY_SDK)
    )
    assert len(direct) == 3
    assert direct[:-1] == by_sdk[:-1]
    assert text(direct[-1]["result"]) == text(by_sdk[-1]["result"]) == "slept"


@pytest.mark.parametrize(
    ("name", "arguments", "headers"),
    [
        ("shop.echo", {}, {"Mcp-Name": "shop.wipe"}),
        ("shop.echo", {}, {"Mcp-Method": "tools/list"}),
        ("shop.region", {"region": "west"}, {"Mcp-Param-Region": "east"}),
        ("shop.region", {"region": "west"}, {}),
    ],
)
def test_headers_that_contradict_the_body_are_refused(gateway, name, arguments, headers):
    reply = post(gateway, "tools/call", {"name": name, "arguments": arguments}, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, -32020)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "line 1"),
        (b'{"params": {"name": "shop.echo", "name": "shop.wipe"}}', 400, "twice"),
        (b'{"a":' * 100_000, 413, "64 levels"),
        (b" " * (4 << 20), 413, "larger than"),
    ],
    ids=["cut", "ambiguous", "deep", "long"],
)
def test_a_body_that_cannot_be_read_is_a_protocol_error(gateway, body, status, cause):
    reply = gateway.http.post("/mcp", content=body, headers=request("tools/call")[1] | gateway.headers())
    assert reply.status_code == status
    assert cause in messages(reply)[0]["error"]["message"]


@both_revisions
@pytest.mark.parametrize("method", ["tools/list", "tools/call"])
def test_a_request_works_with_the_headers_that_curl_gives_it(gateway, version, method):
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "*/*"}
    assert not rpc(gateway, method, {"name": "shop.echo"}, version=version, headers=headers).get("isError")


def test_a_page_of_another_origin_is_refused(gateway):
    assert post(gateway, "tools/list", headers={"Origin": "http://localhost.example"}).status_code == 403
    assert post(gateway, "tools/list", headers={"Origin": "http://localhost:6274"}).status_code == 200


def test_a_client_without_a_token_is_led_to_the_issuer(gateway):
    env = {"REACH_OIDC_ISSUER": "http://127.0.0.1:1/shop", "REACH_OIDC_AUDIENCE": "reach"}
    with_issuer = Gateway(gateway.fleet, env=env)
    reply = with_issuer.http.post("/mcp", json={})
    assert reply.status_code == 401
    metadata = with_issuer.http.get(reply.headers["www-authenticate"].split('"')[1]).json()
    assert metadata["resource"] == f"{with_issuer.url}/mcp"
    assert metadata["authorization_servers"] == [env["REACH_OIDC_ISSUER"]]
    gateway.fleet.stop(with_issuer.process)


@both_revisions
@pytest.mark.parametrize("headers", [{}, BY_SDK], ids=["direct", "SDK"])
def test_no_part_of_an_argument_or_a_result_is_lost(gateway, version, headers):
    def echoed(value):
        return call(gateway, "shop.echo", {"value": value}, version=version, headers=headers)

    plain = {"none": None, "large": 2**70 + 1, "whole": 1.0, "empty": [{}, "", None], "text": "null"}
    assert repr(echoed(plain)["structuredContent"]) == repr(plain)
    note = [{"type": "text", "text": "Only the first two."}]
    result = echoed({"content": note, "structuredContent": [1, 2], "_meta": {"page": 1, "status": "odd"}})
    assert [block["text"] for block in result["content"]] == ["Only the first two.", "[1,2]"]
    assert (result["_meta"]["page"], result["_meta"]["status"]) == (1, "success")
    assert echoed({"content": [{"type": "text", "text": "x " * 50_000}], "isError": True})["isError"]
