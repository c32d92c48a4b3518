"""A company's own certificate authority, named in `.env`, is trusted by every kind of tool."""

import json
import os

import pytest

from reach_workers import Reach
from reach_workers.tls import CERTIFICATE_VARIABLES
from tests.openapi.support import document, operation
from tests.sandbox.test_auth import self_signed
from tests.sandbox.upstream import Upstream, reply
from tests.support.fleet import Fleet
from tests.upstream_mcp.support import data, served
from tests.upstream_mcp.test_protocol import Server

REGISTRY = """
upstreams:
  web:
    base_url: ${URL}
    auth: {type: oauth2, token_url: "${URL}/token", client_id: app, credential_env: KEY}
  api: {openapi: specs/api.json, base_url: "${URL}"}
  mcp: {mcp: {url: "${URL}/mcp"}}
tools:
  - {name: web.get, upstream: web, endpoint: /}
agents:
  bot: {scopes: ["*"], auto_approve: ["*"]}
  greeter: {description: Greets., model: "openai:m", base_url: "${URL}/v1", credential_env: KEY}
"""
CODE = """
import os

from reach_workers import Context, tool

@tool(name="py.get", level="L1", upstream="web")
def get(ctx: Context) -> dict:
    "Uses ctx.http, and tells which file other libraries are given."
    return ctx.http.get("/").json() | {"requests": os.path.basename(os.environ["REQUESTS_CA_BUNDLE"])}
"""
COMPLETION = {
    "choices": [{"index": 0, "delta": {"role": "assistant", "content": "Hello."}, "finish_reason": "stop"}]
}


def answer(mcp, request):
    if request.target == "/mcp":
        return mcp.answer(request)
    if request.target.endswith("/chat/completions"):
        return reply(f"data: {json.dumps(COMPLETION)}\n\ndata: [DONE]\n\n".encode(), kind="text/event-stream")
    return reply({"access_token": "issued-token"} if request.target == "/token" else {"ok": True})


@pytest.fixture
def fleet(tmp_path):
    (tmp_path / "certs").mkdir()
    spec = json.dumps(document({"/": {"get": operation("get")}}))
    files = {"a.yaml": REGISTRY, "a.py": CODE, "specs/api.json": spec}
    with Upstream(tls=self_signed(tmp_path / "certs")) as server, Server("2025-11-25") as mcp:
        server.answer = lambda request: answer(mcp, request)
        with Fleet(tmp_path, files, {"URL": server.url, "KEY": "the-client-secret"}) as fleet:
            for name in CERTIFICATE_VARIABLES:
                fleet.env.pop(name, None)
            yield fleet


def test_every_kind_of_tool_trusts_the_file_that_dot_env_names(fleet):
    fleet.write({".env": "SSL_CERT_FILE=certs/missing"}, ".")
    checked = fleet.run("check")
    assert "SSL_CERT_FILE in .env names" in checked.stdout + checked.stderr

    fleet.write({".env": "SSL_CERT_FILE=certs/cert"}, ".")
    fleet.worker()
    served(fleet, "mcp.refund", "py.get")
    reach = fleet.client()
    assert data(reach.call("web.get", {})) == data(reach.call("api.get", {})) == {"ok": True}
    assert data(reach.call("py.get", {})) == {"ok": True, "requests": "cert"}
    assert data(reach.call("mcp.refund", {})) == "done"
    assert "Hello." in reach.call("agent.greeter", {"message": "Hi"}).for_model()


def test_a_client_trusts_it_too_and_leaves_its_programs_environment_alone(tmp_path, monkeypatch):
    for name in CERTIFICATE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("SSL_CERT_FILE=cert")
    with Upstream(tls=self_signed(tmp_path)) as gateway, Reach(gateway.url, key="a-key") as reach:
        gateway.answer = lambda _: reply({"status": "success", "call_id": "1", "tool_name": "t", "data": 7})
        assert reach.call("t", {}).data == 7
    assert "SSL_CERT_FILE" not in os.environ
