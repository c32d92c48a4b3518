"""Every kind of tool goes through a real proxy, to a server that asks for a client certificate."""

import json
import socket
import ssl
import subprocess
from base64 import b64encode
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

import pytest

from reach_workers.errors import ConfigError
from reach_workers.proxies import Proxies
from reach_workers.tls import CERTIFICATE_VARIABLES
from tests.http_tools.test_certificates import answer
from tests.openapi.support import document, operation
from tests.sandbox.test_auth import self_signed
from tests.sandbox.upstream import Upstream, closed_address
from tests.support.fleet import Fleet, eventually
from tests.support.kernel import needs_landlock
from tests.support.programs import need
from tests.upstream_mcp.support import data, served
from tests.upstream_mcp.test_protocol import Server

HOST = "127.0.0.2"  # on loopback, but not among the names that always bypass a proxy
PASSWORD = "pr0xy-Pa55.w0rd"
REGISTRY = """
secrets:
  CERT: {file: client/cert}
  KEY: {file: client/key}
  BOTH: {file: both.pem}
upstreams:
  web:
    base_url: ${URL}
    auth: {type: oauth2, token_url: "${URL}/token", client_id: app, credential_env: TOKEN}
    client_certificate: &certificate {certificate_env: CERT, key_env: KEY}
  api: {openapi: specs/api.json, base_url: "${URL}", client_certificate: *certificate}
  mcp: {mcp: {url: "${URL}/mcp"}, client_certificate: *certificate}
  renewing: {base_url: "${URL}", client_certificate: {certificate_env: BOTH}}
  keyless: {base_url: "${URL}", client_certificate: {certificate_env: CERT}}
tools:
  - {name: web.get, upstream: web, endpoint: /, retry_policy: {max_retries: 0}}
  - {name: renewing.get, upstream: renewing, endpoint: /}
  - {name: keyless.get, upstream: keyless, endpoint: /}
  - {name: anonymous.get, endpoint: "${URL}/", retry_policy: {max_retries: 0}}
  - {name: plain.post, endpoint: "${PLAIN}/orders?a=1", method: POST}
  - {name: direct.get, endpoint: "${DIRECT}/"}
  - {name: barred.post, endpoint: "https://${BARRED}/", method: POST, retry_policy: {max_retries: 0}}
agents:
  bot: {scopes: ["*"], auto_approve: ["*"]}
  openai: {model: "openai:any", base_url: "${URL}/model", client_certificate: *certificate}
  bedrock: {model: "bedrock:any", base_url: "${URL}/model", client_certificate: *certificate}
"""
CODE = """
import os

from reach_workers import Context, tool

@tool(name="py.blocking", level="L1", upstream="web")
def blocking(ctx: Context) -> dict:
    "Uses ctx.http."
    return ctx.http.get("/").json()

@tool(name="py.awaiting", level="L1", upstream="web")
async def awaiting(ctx: Context) -> dict:
    "Uses ctx.http, and gives the proxy's URL away in a form that no mask recognises."
    print(proxy := os.environ["https_proxy"])
    return (await ctx.http.get("/")).json() | {"backwards": proxy[::-1]}

@tool(name="py.plain", level="L1", network=["${BARRED}"])
def plain(url: str, method: str) -> int:
    "Uses a library that finds the proxy by itself."
    import requests
    return requests.request(method, url).status_code

@tool(name="py.offline", level="L1")
def offline() -> list:
    "Lists its proxy variables."
    return [name for name in os.environ if "proxy" in name.lower()]
"""


@contextmanager
def tinyproxy(folder, tunnel_port):
    reserved, address = closed_address()
    reserved.close()
    port, log = int(address.split(":")[1]), folder / "proxy.log"
    lines = [f"Port {port}", "Listen 127.0.0.1", f"BasicAuth reach {PASSWORD}", f"ConnectPort {tunnel_port}"]
    (folder / "proxy.conf").write_text("\n".join([*lines, "LogLevel Connect", ""]))
    command = [need("tinyproxy"), "-d", "-c", folder / "proxy.conf"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output) as process:
        try:
            eventually(lambda: _listens(port))
            yield address, log
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("network")
    for name in ("server", "client", "renewed"):
        (root / name).mkdir()
    tls = self_signed(root / "server", HOST)
    tls.verify_mode = ssl.CERT_REQUIRED
    self_signed(root / "client")
    tls.load_verify_locations(root / "client/cert")
    files = {"a.yaml": REGISTRY, "a.py": CODE}
    files["specs/api.json"] = json.dumps(document({"/": {"get": operation("get")}}))
    with (
        Upstream(tls, HOST) as secure,
        Upstream(host=HOST) as plain,
        Upstream(host=HOST) as direct,
        Server("2025-11-25") as mcp,
        tinyproxy(root, secure.server_port) as (proxy, log),
    ):
        secure.answer = lambda request: answer(mcp, request)
        env = {"URL": secure.url, "PLAIN": plain.url, "DIRECT": direct.url, "BARRED": plain.address}
        with Fleet(root, files, env | {"TOKEN": "the-client-secret"}) as fleet:
            unwanted = (*CERTIFICATE_VARIABLES, "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
            fleet.env = {name: value for name, value in fleet.env.items() if name.upper() not in unwanted}
            settings = f"""
                SSL_CERT_FILE=server/cert
                HTTPS_PROXY=http://reach:{PASSWORD}@{proxy}
                HTTP_PROXY=${{HTTPS_PROXY}}
                NO_PROXY=example.com, {direct.address}
            """
            fleet.write({".env": settings}, ".")
            fleet.secure, fleet.plain, fleet.direct, fleet.proxy_log = secure, plain, direct, log
            fleet.worker_log = fleet.worker().log
            served(fleet, "mcp.refund", "py.blocking")
            yield fleet


@pytest.mark.parametrize("tool", ["web.get", "api.get", "py.blocking", "py.awaiting", "mcp.refund"])
def test_each_kind_of_tool_tunnels_through_the_proxy_and_shows_its_certificate(fleet, tool):
    def tunnels():
        return fleet.proxy_log.read_text().count(f"CONNECT {fleet.secure.address}")

    before = tunnels()
    assert data(fleet.client().call(tool, {}))
    eventually(lambda: tunnels() > before)
    assert not any("Proxy-Authorization" in each.headers for each in fleet.secure.seen)


@pytest.mark.parametrize("agent", ["openai", "bedrock"])  # whose SDKs have different HTTP clients
def test_an_agent_tunnels_to_its_model_and_shows_its_certificate(fleet, agent):
    before = fleet.proxy_log.read_text().count("CONNECT"), len(fleet.secure.seen)
    fleet.client().call(f"agent.{agent}", {"message": "Hello"})  # the server is no model, so the run fails
    assert fleet.secure.seen[before[1]].target.startswith("/model/")
    eventually(lambda: fleet.proxy_log.read_text().count("CONNECT") > before[0])


def test_plain_http_is_forwarded_unless_no_proxy_lists_it(fleet):
    reach = fleet.client()
    assert data(reach.call("plain.post", {})) == data(reach.call("direct.get", {})) == {"ok": True}
    [forwarded], [direct] = fleet.plain.seen, fleet.direct.seen
    assert forwarded.target == "/orders?a=1" and "tinyproxy" in forwarded.headers["Via"]
    assert "Via" not in direct.headers and "Proxy-Authorization" not in direct.headers


def test_a_write_that_the_proxy_refuses_did_not_run(fleet):
    result = fleet.client().call("barred.post", {})
    assert "the proxy answered HTTP 403" in result.error.message and result.executed == "no"


@needs_landlock("hosts")
def test_tool_code_uses_the_proxy_without_holding_its_password(fleet):
    reach = fleet.client()
    assert "@" not in data(reach.call("py.awaiting", {}))["backwards"]
    for method, status in (("GET", 200), ("TRACE", 407)):
        assert data(reach.call("py.plain", {"url": fleet.plain.url, "method": method})) == status
    assert data(reach.call("py.offline", {})) == []
    eventually(lambda: "[py.awaiting]" in fleet.worker_log.read_text())
    assert PASSWORD not in fleet.worker_log.read_text()


def test_a_certificate_belongs_to_its_upstream_and_needs_its_key(fleet):
    reach = fleet.client()
    assert reach.call("anonymous.get", {}).error.type == "UpstreamError"
    keyless = reach.call("keyless.get", {})
    assert "client certificate in CERT cannot be used" in keyless.error.message and keyless.executed == "no"


def test_a_changed_certificate_is_used_without_a_restart(fleet):
    reach, root = fleet.client(), fleet.root

    def install(folder):
        (root / "next.pem").write_text((folder / "key").read_text() + (folder / "cert").read_text())
        (root / "next.pem").replace(root / "both.pem")

    install(root / "client")
    assert data(reach.call("renewing.get", {}))
    self_signed(root / "renewed")  # which the server does not trust
    install(root / "renewed")
    assert eventually(lambda: reach.call("renewing.get", {}).error).type == "UpstreamError"


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "localhost", True),
        ("", "::1", True),
        ("example.com", "API.example.com", True),
        (".example.com", "example.com", True),
        ("*.example.com", "api.example.com", True),
        ("example.com", "badexample.com", False),
        ("example.com:443", "example.com", True),
        ("example.com:8443", "example.com", False),
        ("a.test, 10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("a.test,*", "example.com", True),
    ],
)
def test_no_proxy_as_people_write_it(no_proxy, host, direct):
    proxies = Proxies({"HTTPS_PROXY": " proxy.test:3128 ", "no_proxy": no_proxy})
    assert proxies.url_for("https", host, None) == (None if direct else "http://proxy.test:3128")


def test_a_login_goes_only_to_its_own_proxy():
    proxies = Proxies({"HTTP_PROXY": "me:12%2F34@proxy.test:3128", "HTTPS_PROXY": "you:5@proxy.test:3128"})
    proxy = urlsplit(proxies.without_logins().url_for("http", "example.com", None))
    assert proxy.geturl() == "http://proxy.test:3128"
    assert proxies.authorization(proxy, "http") == b"Basic " + b64encode(b"me:12/34")
    assert proxies.authorization(proxy, "https") == b"Basic " + b64encode(b"you:5")
    assert proxies.authorization(urlsplit("http://other.test:3128"), "http") is None


@pytest.mark.parametrize("url", ["socks5://proxy.test:1080", "http://me:12/34@proxy.test", "http://p:port"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(url):
    with pytest.raises(ConfigError, match="HTTPS_PROXY must be") as raised:
        Proxies({"HTTPS_PROXY": url}).ports()
    assert url not in str(raised.value)
    assert Proxies({"HTTPS_PROXY": f"http://me:{quote('12/34', '')}@proxy.test"}).passwords() == ["12/34"]
