"""From a caller, through a real fleet and its upstreams, to a collector."""

import json
import re
import secrets
import time
from types import SimpleNamespace

import pytest
from celery import Celery

from reach_workers import Agent
from reach_workers.testing.model import ScriptedModel, use
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples
from tests.support.upstream import Upstream
from tests.tracing.collector import Collector, outline

CALLER = "00f067aa0ba902b7"
TOKEN = "token-of-the-shop-4f9a1c"
API = {
    "openapi": "3.0.0",
    "info": {"title": "Pets", "version": "1"},
    "paths": {"/pets": {"get": {"operationId": "list", "responses": {"200": {"description": "Pets."}}}}},
}
REGISTRY = {
    "specs/pets.json": json.dumps(API),
    "tools.yaml": """
        upstreams:
          shop: {base_url: "http://${SHOP}", auth: {type: bearer, credential_env: SHOP_TOKEN}}
          pets: {openapi: specs/pets.json, base_url: "http://${SHOP}"}
          mirror: {mcp: {command: [python, servers/mirror.py]}, overrides: {"*": {level: L1}}}
        tools:
          - {name: orders.get, upstream: shop, endpoint: /order, retry_policy: {backoff_seconds: 0.1},
             input_schema: {tag: {type: string}, sleep: {type: number}}}
          - {name: orders.refund, upstream: shop, method: POST, endpoint: /refund}
          - {name: orders.one, upstream: shop, endpoint: /one, concurrency: 1,
             input_schema: {hold: {type: integer}}}
        agents:
          bot: {scopes: &all ["orders.*", "code.*", "agent.*", pets.list, mirror.meta], acts_for: ["*"]}
          front: {model: "openai:small", base_url: "${FRONT}", scopes: *all, acts_for: ["*"]}
          billing: {model: "openai:large", base_url: "${BILLING}", scopes: *all, acts_for: ["*"]}
    """,
    "code.py": """
        from reach_workers import Context, ToolError, tool

        @tool(name="code.outer", level="L1", upstream="shop", calls=["orders.get"])
        async def outer(ctx: Context):
            await ctx.http.get("/async")
            return (await ctx.call("orders.get")).status

        @tool(name="code.blocking", level="L1", upstream="shop")
        def blocking(ctx: Context):
            return ctx.http.get("/blocking").status_code

        @tool(name="code.fail", level="L1")
        async def fail(word: str):
            raise ToolError(f"No such thing as {word}.")
    """,
}
MIRROR = """
    import json, sys

    for message in map(json.loads, sys.stdin):
        params = message.get("params", {})
        hello = {"serverInfo": {"name": "mirror", "version": "1"}}
        result = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **hello},
            "tools/list": {"tools": [{"name": "meta", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [], "structuredContent": params.get("_meta", {})},
        }.get(message.get("method"))
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "No such method."}}
        if "id" in message:
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Upstream() as shop, Collector() as collector, ScriptedModel() as front, ScriptedModel() as billing:
        env = {"SHOP": shop.address, "SHOP_TOKEN": TOKEN, "FRONT": front.url, "BILLING": billing.url}
        with Fleet(tmp_path_factory.mktemp("tracing"), REGISTRY, env | {"REACH_EMBEDDINGS": "off"}) as fleet:
            settings = re.sub(r"https?://\S+", collector.url, examples("how-to/tracing.md", "ini")[0])
            fleet.write({".env": settings, "servers/mirror.py": MIRROR}, ".")
            fleet.keeper()
            fleet.worker()
            eventually(lambda: "mirror.meta" in fleet.ledger("catalog").tools, 60)
            parts = {"shop": shop, "collector": collector, "front": front, "billing": billing}
            yield SimpleNamespace(fleet=fleet, reach=fleet.client(), gateway=Gateway(fleet), **parts)


@pytest.fixture
def site(shared):
    shared.shop.reset()
    shared.trace = secrets.token_hex(16)
    shared.traceparent = f"00-{shared.trace}-{CALLER}-01"
    shared.spans = lambda last: shared.collector.trace(shared.trace, last)
    return shared


def named(spans, name):
    return [each for each in spans if each.name == name]


def passed_on(site):
    return [
        {name.lower(): value for name, value in each.headers.items()}.get("traceparent")
        for each in site.shop.log
    ]


def test_a_call_has_spans_for_its_wait_and_its_execution(site):
    before = time.time() * 1000
    result = site.reach.call("orders.get", {"sleep": 0.1})
    after = time.time() * 1000

    whole, wait, execution = site.collector.trace(result.trace_id, "execute_tool orders.get")
    assert (whole.name, wait.name) == ("call orders.get", "wait start")
    assert (whole.parent, wait.parent, execution.parent) == ("", whole.id, whole.id)
    assert before - 1 <= whole.start == wait.start <= wait.end == execution.start
    assert execution.start + 100 <= execution.end == whole.end <= after
    assert execution.attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "orders.get",
        "gen_ai.tool.type": "extension",
        "gen_ai.agent.name": "bot",
        "reach.call.id": result.call_id,
        "reach.attempt": 1,
    }
    assert passed_on(site) == [f"00-{result.trace_id}-{execution.id}-01"]


def test_the_standard_variables_are_read_from_the_env_file(site):
    result = site.reach.call("orders.get")
    span = site.collector.trace(result.trace_id, "call orders.get")[0]
    path, headers, _ = site.collector.requests[-1]
    assert (path, headers["Content-Type"], headers["X-Api-Key"]) == (
        "/v1/traces",
        "application/x-protobuf",
        "KEY",
    )
    assert (span.resource["service.name"], span.resource["deployment.environment.name"]) == (
        "reach-workers",
        "production",
    )


def test_the_wait_behind_a_limit_is_shown(site):
    site.reach.submit("orders.one", {"hold": 1})
    site.shop.wait_for(path="/one")
    site.reach.submit("orders.one", traceparent=site.traceparent)
    time.sleep(0.11)
    site.shop.release()
    (wait,) = named(site.spans("execute_tool orders.one"), "wait start")
    assert wait.end - wait.start > 100


def by_mcp(site, meta, headers):
    params = {"name": "orders.get", "arguments": {}, "_meta": meta}
    usual = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    answer = site.gateway.http.post("/mcp", json=body, headers=site.gateway.headers() | usual | headers)
    assert not answer.json()["result"].get("isError")


def by_header(site, value):
    headers = site.gateway.headers() | {"traceparent": value}
    return site.gateway.http.post("/v1/reach", json={"tool_name": "orders.get"}, headers=headers).json()


def by_celery(site, fields, headers=None):
    with Celery(broker=site.fleet.url, backend=site.fleet.url, set_as_current=False) as app:
        request = {"tool_name": "orders.get", "agent_id": "bot", **fields}
        return app.send_task("reach.call", kwargs=request, queue="reach.orders.get", headers=headers).get(30)


TRANSPORTS = {
    "client": lambda site, value: site.reach.call("orders.get", traceparent=value),
    "client over HTTP": lambda site, value: site.gateway.client().call("orders.get", traceparent=value),
    "header": by_header,
    "field": lambda site, value: site.gateway.post_call("orders.get", traceparent=value),
    "MCP _meta": lambda site, value: by_mcp(site, {"traceparent": value}, {}),
    "MCP header": lambda site, value: by_mcp(site, {}, {"traceparent": value}),
    "send_task": lambda site, value: by_celery(site, {"traceparent": value}),
    "send_task header": lambda site, value: by_celery(site, {}, {"traceparent": value}),
}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_every_transport_accepts_a_traceparent(site, transport):
    TRANSPORTS[transport](site, site.traceparent)
    spans = site.spans("execute_tool orders.get")
    assert outline(spans, CALLER) == [("call orders.get", ["execute_tool orders.get"])]
    assert passed_on(site) == [f"00-{site.trace}-{spans[-1].id}-01"]
    assert [row["status"] for row in site.fleet.audit("trace_id = ?", site.trace)] == ["success"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_malformed_traceparent_is_ignored(site, transport):
    TRANSPORTS[transport](site, f"00-{site.trace}-{'0' * 16}-01")
    (passed,) = passed_on(site)
    assert site.trace not in passed


@pytest.mark.parametrize("value", [7, ["a"], "", "x" * 5000, "00-é\r\nX: y"])
def test_a_traceparent_of_any_shape_fails_no_call(site, value):
    result = site.gateway.post_call("orders.get", traceparent=value).json()
    assert (result["status"], result["trace_id"]) == ("success", result["call_id"])


def test_an_own_trace_id_is_kept_for_the_audit(site):
    result = site.reach.call("orders.get", trace_id="ticket 12", traceparent=site.traceparent)
    assert result.trace_id == site.spans("call orders.get")[0].attributes["reach.trace.id"] == "ticket 12"


def test_an_unsampled_trace_is_passed_on_and_audited_but_not_exported(site):
    site.reach.call("code.outer", traceparent=f"00-{site.trace}-{CALLER}-00")
    assert [(each[3:35], each[-3:]) for each in passed_on(site)] == [(site.trace, "-00")] * 2
    site.collector.trace(site.reach.call("orders.get").trace_id, "call orders.get")
    assert not [each for each in site.collector.spans if each.trace == site.trace]
    assert len(site.fleet.audit("trace_id = ?", site.trace)) == 2


@pytest.mark.parametrize("tool", ["pets.list", "code.blocking", "mirror.meta"])
def test_every_kind_of_upstream_is_told_of_the_execution_span(site, tool):
    result = site.reach.call(tool, traceparent=site.traceparent)
    (execution,) = named(site.spans(f"execute_tool {tool}"), f"execute_tool {tool}")
    told = [result.data["traceparent"]] if tool == "mirror.meta" else passed_on(site)
    assert told == [f"00-{site.trace}-{execution.id}-01"]


def test_a_nested_call_lies_under_the_execution_that_made_it(site):
    site.reach.call("code.outer", traceparent=site.traceparent)
    spans = site.spans("execute_tool code.outer")
    inner = ("call orders.get", ["execute_tool orders.get"])
    assert outline(spans, CALLER) == [("call code.outer", [("execute_tool code.outer", [inner])])]
    executions = [each.id for each in spans if each.name.startswith("execute_tool")]
    assert [each.split("-")[2] for each in passed_on(site)] == executions


def test_each_attempt_has_a_span_of_its_own(site):
    site.shop.script["flaky"] += [(503, {}), (503, {})]
    site.reach.call("orders.get", {"tag": "flaky", "sleep": 0.02}, traceparent=site.traceparent)
    whole, *parts = site.spans("call orders.get")
    run = "execute_tool orders.get"
    assert [each.name for each in parts] == ["wait start", run, "wait retry", run, "wait retry", run]
    assert [each.start for each in parts] == [whole.start, *(each.end for each in parts[:-1])]
    assert [each.attributes.get("error.type") for each in parts[1::2]] == ["UpstreamError"] * 2 + [None]
    assert [each.split("-")[2] for each in passed_on(site)] == [each.id for each in parts[1::2]]
    assert not whole.failed


@pytest.mark.parametrize("approve", [True, False])
def test_the_wait_for_a_person_is_a_span(site, approve):
    parked = site.reach.call("orders.refund", user="dana", traceparent=site.traceparent)
    time.sleep(0.2)
    dana = site.gateway.client(person="dana")
    (dana.approve if approve else dana.reject)(parked.call_id)
    whole, asked, *rest = site.spans("call orders.refund")
    assert (asked.name, asked.start) == ("wait approval", whole.start)
    assert asked.end - asked.start >= 199
    assert [each.name for each in rest] == (["wait start", "execute_tool orders.refund"] if approve else [])
    assert whole.attributes.get("error.type") == (None if approve else "Rejected")


def test_spans_hold_no_arguments_results_or_messages(site):
    site.reach.call("orders.get", {"tag": "private-word"}, user="private-user", traceparent=site.traceparent)
    site.reach.call("private-name", traceparent=site.traceparent)
    site.reach.call("code.fail", {"word": "private-word"}, traceparent=site.traceparent)
    spans = site.spans("execute_tool code.fail")
    assert {each.name: each.attributes["error.type"] for each in spans if each.failed} == {
        "call (unknown)": "NotFound",
        "call code.fail": "ToolError",
        "execute_tool code.fail": "ToolError",
    }
    sent = b"".join(body for _, _, body in site.collector.requests)
    assert b"private" not in sent and TOKEN.encode() not in sent


def test_a_run_holds_its_calls_and_hand_offs_across_an_approval(site):
    site.front.play(use("orders.get"), use("agent.billing", message="Refund it."), "Done.")
    site.billing.play(use("orders.refund"), "Refunded.")
    headers = site.gateway.headers("front") | {"traceparent": site.traceparent}
    paused = site.gateway.http.post("/v1/chat", json={"message": "Help.", "user_id": "dana"}, headers=headers)
    site.gateway.client(person="dana").approve(paused.json()["approval_url"].rpartition("/")[2])

    spans = site.spans("invoke_agent front")
    refund = ("call orders.refund", ["wait approval", "execute_tool orders.refund"])
    lookup = ("call orders.get", ["execute_tool orders.get"])
    billing = ("invoke_agent billing", [refund, "wait approval"])
    assert outline(spans, CALLER) == [("invoke_agent front", [lookup, billing, "wait approval"])]
    by_id = {each.id: each for each in spans}
    assert len(by_id) == len(spans)
    assert all(
        by_id[each.parent].start <= each.start <= each.end <= by_id[each.parent].end for each in spans[1:]
    )
    run = named(spans, "invoke_agent billing")[0].attributes
    assert (run["gen_ai.agent.name"], run["gen_ai.request.model"]) == ("billing", "large")
    assert run["gen_ai.usage.input_tokens"] > run["gen_ai.usage.output_tokens"] > 0


def test_a_keeper_that_gets_only_the_last_event_of_a_run_knows_its_model(tmp_path):
    with Collector() as collector, ScriptedModel() as model:
        agents = {"bot": {"scopes": ["agent.*"]}, "front": {"model": "openai:small", "base_url": model.url}}
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "REACH_EMBEDDINGS": "off"}
        with Fleet(tmp_path, {"agents.yaml": json.dumps({"agents": agents})}, env) as fleet:
            fleet.worker()
            model.play("Hello.")
            result = fleet.client().call("agent.front", {"message": "Hi."})
            # As if another keeper had taken it.
            [note] = (key for key, entry in fleet.redis.xrange("reach:events") if "run_ended" in str(entry))
            fleet.redis.xdel("reach:events", note)
            fleet.keeper()
            [run] = named(collector.trace(result.trace_id, "invoke_agent front"), "invoke_agent front")
    assert run.attributes.get("gen_ai.request.model") == "small"
    assert run.attributes["gen_ai.usage.input_tokens"] > 0


@pytest.mark.parametrize("has_caller", [True, False])
def test_a_run_in_its_own_process_holds_its_calls(site, has_caller):
    site.front.play(use("orders.get"), "It has shipped.")
    agent = Agent(site.gateway.client(), "openai:small", base_url=site.front.url)
    run = agent.run("Where is my order?", traceparent=site.traceparent if has_caller else None)
    spans = site.collector.trace(site.trace if has_caller else run.trace_id, "invoke_agent bot")
    lookup = ("call orders.get", ["execute_tool orders.get"])
    assert outline(spans, CALLER if has_caller else "") == [("invoke_agent bot", [lookup])]
    assert spans[0].attributes["gen_ai.usage.input_tokens"] == run.input_tokens
