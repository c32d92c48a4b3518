"""What the registry refuses, and the lease on a refresh, in both databases."""

import jwt
import pytest
from msgspec.structs import replace

from reach_workers.calls import Call
from reach_workers.catalog.connections import AccountProvider
from reach_workers.connections.mcp_discovery import discover
from reach_workers.connections.oauth import ProviderError
from reach_workers.connections.subject_tokens import seal_subject_token
from reach_workers.connections.tokens import TokenSource
from reach_workers.errors import Denied, RegistryError
from reach_workers.registry.loading import read_registry
from reach_workers.store import AuditStore
from reach_workers.store.connections import Connection, Tokens
from tests.store.support import database_url, postgres, store  # noqa: F401
from tests.support.manual import examples
from tests.support.upstream import Upstream

API, MCP = "base_url: 'https://a.example'", "mcp: {url: 'https://a.example/mcp'}"


def read(folder, text):
    (folder / "registry.yaml").write_text(text)
    return read_registry(folder, {})


@pytest.mark.parametrize("example", examples("how-to/connections.md", "yaml")[1:])
def test_the_manuals_examples_load(tmp_path, example):
    registry = read(tmp_path, example)
    assert registry.providers.keys() == registry.access.upstreams.keys()


@pytest.mark.parametrize(
    ("upstream", "words"),
    [
        (f"{API}, auth: {{type: bearer, per_user: true, credential_env: BOT}}", "no call falls back"),
        ("auth: {type: bearer, per_user: true}", "need a `base_url`"),
        (f"{API}, auth: {{type: user_oauth}}", "needs `authorization_url`"),
        (f"{API}, auth: {{type: token_exchange, client_id: a}}", "needs `token_url`"),
        (f"{MCP}, auth: {{type: user_oauth, client_id: a, credential_env: S}}", "needs a `token_url`"),
        ("mcp: {command: [notes]}, auth: {type: bearer, per_user: true}", "`token_env`"),
        ("mcp: {command: [notes], token_env: T}", "`token_env`"),
    ],
)
def test_auth_that_could_not_work_is_refused(tmp_path, upstream, words):
    with pytest.raises(RegistryError, match=words):
        read(tmp_path, f"upstreams: {{a: {{{upstream}}}}}")


def test_a_tool_without_an_upstream_cannot_be_connected_to(tmp_path):
    tool = "{name: a, endpoint: 'https://a.example', auth: {type: bearer, per_user: true}}"
    with pytest.raises(RegistryError, match="connect to an upstream"):
        read(tmp_path, f"tools: [{tool}]")


def test_an_mcp_server_cannot_send_the_gateway_to_a_bare_address():
    with Upstream() as server, Upstream() as other:
        named = f'Bearer resource_metadata="https://{other.address}/about"'
        server.script[""] = [(401, {"WWW-Authenticate": named})]
        url = f"http://{server.address}/mcp"
        provider = AccountProvider(upstream="a", kind="user_oauth", address=url, mcp_url=url)
        with pytest.raises(ProviderError, match="not an https:// URL with a host's name"):
            discover(provider, "https://reach.example", "https://reach.example/back", ())


async def test_a_team_gets_no_callers_token_at_a_server_of_its_own(tmp_path):
    with AuditStore(f"sqlite:///{tmp_path}/reach.db", "a key") as opened, Upstream() as theirs:
        token = jwt.encode({"iss": "https://login.example"}, "k" * 32)
        sealed = seal_subject_token(opened.connections.keyring, token, "bot", "dana")
        call = Call(call_id="1", tool_name="a.get", agent_id="bot", user_id="dana", subject_token=sealed)
        client = {"client_id": "a", "token_url": f"http://{theirs.address}/token"}
        provider = AccountProvider(upstream="a", kind="token_exchange", address="", team="sales", **client)
        with pytest.raises(Denied, match="not at the issuer"):
            await TokenSource(opened.connections).get(provider, call)
        assert theirs.log == []


def test_one_claim_wins_a_refresh_and_a_revocation_is_not_undone_by_it(store):  # noqa: F811
    connections, new = store.connections, Tokens("second", "r2")
    stale = Connection("a", "丹娜", "provider", frozenset({"bot"}), Tokens("first", "r1"))
    stale = connections.add(stale, "lee", keep_agents=False)
    assert connections.claim_refresh(stale, -1)[0]  # this lease has run out at once
    assert [connections.claim_refresh(stale, 60_000)[0] for _ in range(2)] == [True, False]
    fresh = connections.end_refresh(stale, new)
    assert connections.claim_refresh(stale, 60_000) == (False, replace(stale, tokens=new))

    [seen] = connections.changes(0)
    assert connections.claim_refresh(fresh, 60_000)[0]
    connections.revoke("a", None, "lee")
    assert connections.end_refresh(fresh, Tokens("third", "r3")) is None
    assert [row.sealed for row in connections.changes(seen.version)] == [None]
    assert store.verify()["ok"]
