"""Host names and proxies, with real clients.

These tests need a DNS server of their own on port 53. So they run in a private network, in which nothing else
can be reached, and the one test that pytest finds here starts them there.
"""

import fcntl
import socket
import socketserver
import struct
import subprocess
import sys
import threading

import dns.message
import dns.rrset
import pytest

from tests.http_tools.test_company_network import PASSWORD, tinyproxy
from tests.sandbox.harness import python_spec
from tests.sandbox.test_auth import self_signed
from tests.sandbox.upstream import Upstream
from tests.support.kernel import needs_landlock
from tests.support.programs import missing, need

pytestmark = needs_landlock("hosts")

PRIVATE = ["unshare", "--map-root-user", "--net", "--mount"]
RECORDS = {
    ("api.shop.test.", "A"): "127.0.0.2",
    ("eu.api.shop.test.", "A"): "127.0.0.2",
    ("other.test.", "A"): "127.0.0.3",
    ("six.shop.test.", "AAAA"): "::1",
    ("dual.shop.test.", "A"): "127.0.0.2",
    ("dual.shop.test.", "AAAA"): "::1",
    ("db.corp.test.", "A"): "127.0.0.2",
    ("proxy.test.", "A"): "127.0.0.1",
    ("_db._tcp.shop.test.", "SRV"): "0 0 5432 api.shop.test.",
}
CLIENTS = """
    import json, socket, subprocess, threading
    async def t(how, url):
        if how == "requests":
            import requests
            return requests.get(url, timeout=10).json()
        if how == "aiohttp":
            import aiohttp
            async with aiohttp.ClientSession(trust_env=True) as session:
                return await (await session.get(url)).json()
        if how == "eval":
            import dns.resolver
            return eval(url)
        script = "fetch(process.argv[1]).then(each => each.text()).then(console.log)"
        command = ["curl", "-fsS", url] if how == "curl" else ["node", "-e", script, url]
        return json.loads(subprocess.check_output(command, env=os.environ if how == "curl" else {}))
"""


def test_names_and_proxies_in_a_private_network(tmp_path):
    for program in ("unshare", "curl", "node", "tinyproxy"):
        need(program)
    if subprocess.run([*PRIVATE, "true"], capture_output=True).returncode:
        missing("user namespaces")
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53\nsearch corp.test\noptions ndots:5\n")
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    options = ["-q", "-o", "python_functions=inside_", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/t"]
    command = [*PRIVATE, "sh", "-c", script, tmp_path / "resolv.conf", sys.executable, "-m", "pytest"]
    ran = subprocess.run([*command, *options, __file__], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.fixture(scope="module")
def asked():
    """The names that have reached the DNS server."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # brings the interface up
    names = []

    def answer(request, client, server):
        query = dns.message.from_wire(request[0])
        response, [question] = dns.message.make_response(query, recursion_available=True), query.question
        names.append(name := str(question.name).lower())
        if record := RECORDS.get((name, question.rdtype.name)):
            response.answer.append(dns.rrset.from_text(name, 60, "IN", question.rdtype, record))
        elif name not in dict(RECORDS.keys()):
            response.set_rcode(dns.rcode.NXDOMAIN)
        request[1].sendto(response.to_wire(), client)

    with socketserver.UDPServer(("127.0.0.53", 53), answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield names
        server.shutdown()


@pytest.fixture
def api(asked):
    with Upstream(host="127.0.0.2") as server:
        yield server


@pytest.mark.parametrize("declared", ["api.shop.test", "*.shop.test"])
def inside_clients_reach_a_declared_name_and_no_other(python_tool, api, asked, declared):
    port = api.server_port
    box = python_tool(CLIENTS, network=(f"{declared}:{port}",))
    assert box.run(how="curl", url=api.url).error  # no declared name has led to that address yet
    box.refusals.clear()
    for how in ("requests", "aiohttp", "curl", "node"):
        assert box.data(how=how, url=f"http://api.shop.test:{port}/") == {"ok": True}, how
    assert not box.refusals
    for how in ("requests", "aiohttp", "curl", "node"):
        box.refusals.clear()
        outcome = box.run(how=how, url=f"http://other.test:{port}/")
        assert (outcome.error.type, outcome.transient) == ("ToolError", False), how
        assert 'network: ["other.test:443"]' in box.refusals[-1]
        assert how in ("curl", "node") or f'network: ["other.test:{port}"]' in outcome.error.message
    assert box.run(how="curl", url="http://api.shop.test:1/").error
    assert 'network: ["api.shop.test:1"]' in box.refusals[-1]
    assert not any("other" in name for name in asked)


def inside_a_star_allows_any_name_on_its_port(python_tool, api):
    box = python_tool(CLIENTS, network=(f"*:{api.server_port}",))
    assert box.data(how="curl", url=f"http://eu.api.shop.test:{api.server_port}/")
    assert (
        box.run(how="requests", url=f"http://missing.test:{api.server_port}/").error.type == "UpstreamError"
    )
    assert not box.refusals


def inside_a_burst_of_lookups_asks_the_server_once(python_tool, asked):
    box = python_tool(CLIENTS, network=("api.shop.test:443",))
    asked.clear()
    threads = "[threading.Thread(target=socket.gethostbyname, args=['api.shop.test']) for _ in range(30)]"
    box.data(how="eval", url=f"[each.join() for each in [each.start() or each for each in {threads}]]")
    assert 1 <= asked.count("api.shop.test.") <= 4  # A and AAAA, and again if this took five seconds


def inside_dns_is_no_way_out(python_tool, asked):
    for network in ((), ("api.shop.test:443",), ("127.0.0.*:443",)):
        box = python_tool(CLIENTS, network=network)
        for code in (
            "socket.getaddrinfo('leak.test', 443)",
            "socket.getaddrinfo('127.0.0.1.leak.test', 443)",
            "dns.resolver.resolve('leak.test', 'TXT')",
            "dns.resolver.resolve('leak.test', 'A', tcp=True)",
        ):
            assert box.run(how="eval", url=code).error and "leak.test" in box.refusals[-1]
        other_server = "dns.resolver.resolve_at('127.0.0.54', 'leak.test', lifetime=0.1)"
        assert box.run(how="eval", url=other_server).error and "127.0.0.54:53" in box.refusals[-1]
    assert not any("leak" in name for name in asked)


def inside_other_resolvers_records_and_search_domains_work(python_tool, api):
    box = python_tool(CLIENTS, network=("*.shop.test:*", f"db:{api.server_port}"))
    srv = "str(dns.resolver.resolve('_db._tcp.shop.test', 'SRV', tcp={})[0])".format
    assert (
        box.data(how="eval", url=srv(False))
        == box.data(how="eval", url=srv(True))
        == "0 0 5432 api.shop.test."
    )
    script = "require('dns').resolve4('api.shop.test', (error, found) => console.log(error || found[0]))"
    by_c_ares = f"subprocess.check_output(['node', '-e', {script!r}], text=True)"
    assert box.data(how="eval", url=by_c_ares) == "127.0.0.2\n"
    both = "sorted({each[4][0] for each in socket.getaddrinfo('dual.shop.test', 80)})"
    assert box.data(how="eval", url=both) == ["127.0.0.2", "::1"]
    assert box.data(how="requests", url=f"http://db:{api.server_port}/")
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as six:
        connect = f"socket.create_connection(('six.shop.test', {six.getsockname()[1]})).getpeername()[0]"
        assert box.data(how="eval", url=connect) == "::1"
    assert not box.refusals


def inside_a_proxy_is_asked_only_for_declared_hosts(root, start, asked, tmp_path):
    with (
        Upstream(self_signed(tmp_path, "127.0.0.2"), "127.0.0.2") as secure,
        Upstream(host="127.0.0.2") as plain,
        tinyproxy(tmp_path, secure.server_port) as (proxy, log),
    ):
        url = f"http://reach:{PASSWORD}@{proxy.replace('127.0.0.1', 'proxy.test')}"
        env = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), str(tmp_path / "cert"))
        env |= {"http_proxy": url, "https_proxy": url}
        network = (secure.address, f"*.shop.test:{plain.server_port}")
        box = start(python_spec(root, CLIENTS, network=network), env=env).define()
        for how in ("requests", "aiohttp", "curl"):
            assert box.data(how=how, url=secure.url) == {"ok": True}, how
            assert box.data(how=how, url=f"http://api.shop.test:{plain.server_port}/") == {"ok": True}, how
            for scheme in ("https", "http"):
                box.refusals.clear()
                assert box.run(how=how, url=f"{scheme}://other.test:{secure.server_port}/").error
                assert f'network: ["other.test:{secure.server_port}"]' in box.refusals[0]
        assert all("tinyproxy" in each.headers["Via"] for each in plain.seen)
        assert f"CONNECT {secure.address}" in log.read_text() and "other.test" not in log.read_text()


def inside_the_supervisor_speaks_tls_to_a_proxy_that_wants_it(root, start, asked, tmp_path, monkeypatch):
    with Upstream(self_signed(tmp_path)) as proxy:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        spec = python_spec(root, CLIENTS, network=("api.shop.test:80",))
        box = start(spec, env={"http_proxy": proxy.url}).define()
        assert box.data(how="curl", url="http://api.shop.test/a") == {"ok": True}
        requests = "".join(
            f"GET http://{host}/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
            for host in ("api.shop.test", "other.test")
        )
        connection = f"(s := socket.create_connection({proxy.server_address}))"
        assert (
            box.data(how="eval", url=f"{connection}.send({requests.encode()}) and len(s.makefile().read())")
            >= 0
        )
        assert {each.headers["Host"] for each in proxy.seen} == {"api.shop.test"}
        assert not any("other.test" in each.target for each in proxy.seen)
