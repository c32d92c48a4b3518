"""The official MCP suite's `auth/*` scenarios for clients. Each is an upstream of one real fleet.

Every sign-in goes through the gateway's pages. A sandbox with the MCP SDK takes seconds to start, so a worker
calls only the servers in `CALLED`. To the others, the test itself sends the token that the gateway stored.
"""

import json
import re
import subprocess

import httpx

from reach_workers.store import AuditStore
from tests.connections.support import onward, wait_until_set_up
from tests.console.shop import Visitor
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.programs import REPOSITORY, need, node_program

EXCUSED = re.findall(r"`auth/([\w-]+)`", (REPOSITORY / "docs/how-to/connections.md").read_text())
CALLED = ("scope-step-up", "scope-retry-limit", "authorization-server-migration", "client-credentials-basic")
MUST_REFUSE = {"resource-mismatch", "metadata-issuer-mismatch"}
MUST_REFUSE |= {"iss-supported-missing", "iss-wrong-issuer", "iss-unexpected", "iss-normalized"}
# The suite's "client": it notes its server, which stays up until the test lets the client end.
CLIENT = """
case $MCP_CONFORMANCE_SCENARIO in auth/*) ;; *) exit ;; esac
printf '%s\\n%s\\n' "$1" "$MCP_CONFORMANCE_CONTEXT" > "${MCP_CONFORMANCE_SCENARIO#auth/}.new"
mv "${MCP_CONFORMANCE_SCENARIO#auth/}.new" "$MCP_CONFORMANCE_SCENARIO"
read -r _ < ended || true
"""


def upstream(name, url, context):
    """What an operator would write for this server."""
    auth = {"type": "user_oauth"}
    if name == "basic-cimd":  # a gateway's own document needs an https address
        auth["client_id"] = "https://conformance-test.local/client-metadata.json"
    if "client_secret" in context:
        with httpx.Client(trust_env=False) as http:
            about = http.get(httpx.URL(url).join("/.well-known/oauth-protected-resource/mcp")).json()
            issuer = http.get(f"{about['authorization_servers'][0]}/.well-known/oauth-authorization-server")
        auth |= {"client_id": context["client_id"], "token_url": issuer.json()["token_endpoint"]}
        auth |= {"credential_env": variable(name), "type": "user_oauth" if "pre-" in name else "oauth2"}
    return {"mcp": {"url": url}, "auth": auth, "overrides": {"*": {"level": "L1"}}}


def variable(name):
    return name.upper().replace("-", "_")


def connect(admin, link):
    """Whether the gateway ends up with a token. The suite's servers ask for no password."""
    page = admin.submit(link, decision="connect")
    return page.is_success and admin.get(admin.get(onward(page)).headers["location"]).is_success


def link(name):
    return f"/connect/s-{name}?user=root&agent=bot&agent=reach.discovery"


def play(fleet, servers):
    fleet.worker("--exclude", "s-*")
    gateway = Gateway(fleet)
    admin, bot = Visitor(gateway, "root"), gateway.client()
    for name in servers.keys() - {"client-credentials-basic"}:
        wait_until_set_up(admin, link(name))
        assert connect(admin, link(name)) == (name not in MUST_REFUSE), name
        if name not in (*CALLED, *MUST_REFUSE):
            with AuditStore.open(fleet.settings) as store:
                bearer = {
                    "Authorization": f"Bearer {store.connections.get(f's-{name}', 'root').tokens.access}"
                }
            ask = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            assert admin.post(servers[name][0], json=ask, headers=bearer).status_code not in (401, 403), name

    fleet.worker("--tools", ",".join(f"s-{name}.*" for name in CALLED))
    for name in CALLED:

        def listing(name=name):
            problems = [each for worker in fleet.ledger("status").workers for each in worker.problems]
            refused = any(f"s-{name}:" in each and "HTTP 40" in each for each in problems)
            return (
                "listed" if f"s-{name}.test-tool" in fleet.ledger("catalog").tools else refused and "refused"
            )

        if eventually(listing, 90) == "refused":
            if name == "scope-retry-limit":  # it refuses every token
                continue
            assert connect(admin, link(name))
            eventually(lambda: listing() == "listed", 90)
        result = bot.call(f"s-{name}.test-tool", user="root")
        if result.connect:
            assert connect(admin, result.approval_url)
        assert bot.wait(result.call_id, 60).status == "success", name


def test_every_auth_scenario_that_applies_passes(tmp_path):
    conformance = [need("node24"), node_program("conformance")]
    listed = subprocess.run([*conformance, "list", "--client"], capture_output=True, text=True, check=True)
    names = set(re.findall(r"- auth/([\w-]+)", listed.stdout))
    (tmp_path / "auth").mkdir()
    (tmp_path / "client.sh").write_text(CLIENT)
    subprocess.run(["mkfifo", tmp_path / "ended"], check=True)
    options = ["--suite", "all", "--command", "sh client.sh", "--timeout", "600000", "--output-dir", "out"]
    with (
        subprocess.Popen(
            [*conformance, "client", *options], cwd=tmp_path, stdout=subprocess.DEVNULL
        ) as suite,
        (tmp_path / "ended").open("r+b", buffering=0),
    ):
        eventually(
            lambda: suite.poll() is None and {each.name for each in (tmp_path / "auth").iterdir()} == names,
            60,
        )
        servers = {name: (tmp_path / "auth" / name).read_text().split("\n") for name in names - set(EXCUSED)}
        contexts = {name: json.loads(lines[1] or "{}") for name, lines in servers.items()}
        registry = {
            "upstreams": {f"s-{name}": upstream(name, servers[name][0], contexts[name]) for name in servers},
            "agents": {"bot": {"scopes": ["*"], "acts_for": ["*"]}},
            "people": {"root": {"admin": True, "scopes": ["*"]}},
        }
        env = {
            variable(name): each["client_secret"]
            for name, each in contexts.items()
            if "client_secret" in each
        }
        with Fleet(tmp_path / "fleet", {"registry.json": json.dumps(registry)}, env) as fleet:
            play(fleet, servers)

    checks = {
        re.sub(r"-\d{4}-\d\d-\d\dT.*", "", path.parent.name): json.loads(path.read_text())
        for path in tmp_path.glob("out/auth/*/checks.json")
    }
    faults = [
        (name, check["id"], check["description"])
        for name in servers
        for check in checks[name]
        if check["status"] in ("FAILURE", "WARNING")
    ]
    assert not faults
    assert (
        sum(any(each["status"] == "SUCCESS" for each in checks[name]) for name in servers)
        == len(servers)
        == 28
    )
