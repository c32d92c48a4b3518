"""Against npm's oidc-provider: single sign-on, refresh tokens that rotate, revocation and token exchange."""

import asyncio
import base64
import hashlib
import json
import re
import subprocess
import time

import httpx
import psutil
import pytest
from msgspec.structs import replace

from reach_workers.store import AuditStore
from tests.connections.support import onward, places_that_hold, wait_until_set_up
from tests.console.shop import Visitor
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.programs import NODE_MODULES, missing, need

REGISTRY = """
upstreams:
  idp:
    base_url: ${IDP}
    auth: {type: user_oauth, authorization_url: "${IDP}/auth", token_url: "${IDP}/token", client_id: reach,
           revocation_url: "${IDP}/token/revocation", credential_env: CLIENT_SECRET,
           scopes: [openid, offline_access]}
  payroll:
    base_url: ${IDP}
    auth: {type: token_exchange, token_url: "${IDP}/token", client_id: reach, credential_env: CLIENT_SECRET,
           audience: payroll}
  machine:
    base_url: ${IDP}
    auth: {type: oauth2, token_url: "${IDP}/token", client_id: reach, credential_env: CLIENT_SECRET,
           audience: payroll, resource: "urn:payroll"}
tools:
  - {name: machine.keys, upstream: machine, endpoint: /jwks}
  - {name: idp.me, upstream: idp, endpoint: /me, concurrency: 200, per_worker: 70}
  - {name: payroll.me, upstream: payroll, endpoint: /me}
agents:
  bot: {scopes: ["*"], acts_for: ["*"]}
"""
CODE = """
from reach_workers import Context, tool

@tool(name="py.secrets", upstream="idp", level="L1", calls=["payroll.me"])
async def secrets(ctx: Context) -> list:
    return [list(ctx.secrets), (await ctx.call("payroll.me")).data]
"""
CLIENT_SECRET = "secret-of-reach-4f9a"


class Provider:
    def __init__(self, url):
        self.url = url

    def state(self, **changes):
        return httpx.get(f"{self.url}/control", params={"set": json.dumps(changes)}, trust_env=False).json()

    def sign_in(self, browser, url, name):
        """Fills in the provider's own forms. Returns the address that it sends the browser back to."""
        while url.startswith(self.url):
            page = browser.get(url)
            if prompt := re.search(r'name="prompt" value="(\w+)"', page.text):
                page = browser.post(url, data={"prompt": prompt[1], "login": name, "password": "any"})
            url = str(page.url.join(page.headers["location"]))
        return url

    def agents_token(self, name):
        """What the agent `bot` gets when its user signs in to it."""
        verifier, app = (
            "v" * 43,
            {"client_id": "bot", "redirect_uri": "http://127.0.0.1/agent", "resource": "urn:reach"},
        )
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
        asked = {
            "response_type": "code",
            "scope": "tools",
            "code_challenge": challenge,
            "code_challenge_method": "S256",
        }
        with httpx.Client(trust_env=False) as browser:
            back = self.sign_in(browser, str(httpx.URL(f"{self.url}/auth", params=app | asked)), name)
            form = {
                "grant_type": "authorization_code",
                "code": httpx.URL(back).params["code"],
                "code_verifier": verifier,
            }
            answer = browser.post(f"{self.url}/token", data=app | form, auth=("bot", "secret-of-bot-4f9a"))
        return answer.json()["access_token"]


@pytest.fixture(scope="module")
def provider():
    if not (NODE_MODULES / "oidc-provider").exists():
        missing("tests/node")
    command = [need("node24"), NODE_MODULES.parent / "provider.mjs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Provider(next(line for line in process.stdout if line.startswith("http")).strip())
        finally:
            process.kill()


@pytest.fixture(scope="module")
def company(tmp_path_factory, provider):
    env = {"IDP": provider.url, "CLIENT_SECRET": CLIENT_SECRET}
    sso = {
        "ISSUER": provider.url,
        "AUDIENCE": "reach",
        "CLIENT_ID": "console",
        "CLIENT_SECRET": "secret-of-console-4f9a",
    }
    with Fleet(tmp_path_factory.mktemp("oidc"), {"registry.yaml": REGISTRY, "tools.py": CODE}, env) as fleet:
        workers = fleet.workers(3)
        gateway = Gateway(fleet, env={f"REACH_OIDC_{name}": value for name, value in sso.items()})
        gateway.provider, gateway.workers = provider, workers
        wait_until_set_up(signed_in(gateway, "first"), link("first"))
        yield gateway


def link(name):
    return f"/connect/idp?user={name}&agent=bot"


def signed_in(company, name):
    browser = Visitor(company)
    browser.get(company.provider.sign_in(browser, browser.get("/sign-in/oidc").headers["location"], name))
    return browser


def way_back(company, browser, name):
    return company.provider.sign_in(browser, onward(browser.submit(link(name), decision="connect")), name)


def connected(company, name, *, expired=False):
    browser = signed_in(company, name)
    company.provider.state(lifetime=1 if expired else 3600)
    assert "is connected" in browser.get(way_back(company, browser, name)).text
    company.provider.state(lifetime=3600, log=[], heldPort=0)
    time.sleep(1 if expired else 0)
    return browser


def me(company, name):
    return company.client().call("idp.me", user=name)


def test_a_person_signs_in_with_single_sign_on_and_connects(company):
    waiting, browser = me(company, "dana"), signed_in(company, "dana")
    assert browser.name == "dana" and waiting.approval_url.endswith(link("dana"))
    back = way_back(company, browser, "dana")
    for stranger in (signed_in(company, "erin"), Visitor(company, "dana")):
        assert "began in another browser" in stranger.get(back).text
    assert [browser.get(back).status_code for _ in range(2)] == [200, 400]
    assert company.client().wait(waiting.call_id, 30).data == {"sub": "dana"}


def test_two_hundred_calls_on_three_workers_cause_one_refresh(company):
    async def call_at_once(name):
        async with company.fleet.async_client() as reach:
            return await asyncio.gather(*(reach.call("idp.me", user=name) for _ in range(200)))

    def workers_of(results):
        ids = {each.call_id for each in results}
        return {
            each.get("worker")
            for each in company.fleet.events()
            if each.get("call", {}).get("call_id") in ids
        }

    connected(company, "warm")
    eventually(lambda: len(workers_of(asyncio.run(call_at_once("warm")))) == 3, 60)
    connected(company, "busy", expired=True)
    results = asyncio.run(call_at_once("busy"))
    assert [each.data for each in results] == [{"sub": "busy"}] * 200
    assert company.provider.state()["log"] == [["refresh_token", 200]]
    assert len(workers_of(results)) > 1


def test_a_token_that_is_refused_early_is_refreshed_and_the_call_is_retried(company):
    connected(company, "early")
    with AuditStore.open(company.fleet.settings) as store:
        stored = store.connections.get("idp", "early")
        aged = replace(stored.tokens, access="never-issued-0123", obtained_at=0)
        store.connections.add(replace(stored, tokens=aged), "test", keep_agents=False)
    company.provider.state(hold="a moment")
    result = me(company, "early")
    assert (result.data, result.attempts) == ({"sub": "early"}, 2)
    assert company.provider.state()["log"] == [["refresh_token", 200]]


def test_client_credentials_name_their_audience_and_resource(company):
    assert company.client().call("machine.keys").status == "success"
    assert company.provider.state()["asked"] == {"audience": "payroll", "resource": "urn:payroll"}


def test_revoking_tells_the_provider(company):
    browser = connected(company, "leaver")
    access, _ = company.provider.state()["issued"][-2:]
    assert "remove it there too" not in browser.submit("/connections", upstream="idp").text
    assert (
        browser.get(f"{company.provider.url}/me", headers={"Authorization": f"Bearer {access}"}).status_code
        == 401
    )


def test_the_callers_own_token_is_exchanged_and_a_key_is_refused(company):
    connected(company, "fay")
    clients = {name: company.client(key=company.provider.agents_token(name)) for name in ("fay", "gus")}
    for name, client in [*clients.items()] * 2:
        assert client.call("payroll.me").data == {"sub": name}
    assert clients["fay"].call("py.secrets").data == [[], {"sub": "fay"}]
    refused = company.client().call("payroll.me", user="fay").error
    assert refused.type == "Unauthorized" and "not with an API key" in refused.message


@pytest.mark.parametrize(("lost", "outcome"), [("request", "success"), ("answer", "need_approval")])
def test_a_worker_that_is_killed_in_a_refresh_blocks_nobody(company, lost, outcome):
    """If the answer is lost, so is the only copy of the next refresh token."""
    connected(company, "bystander")
    connected(company, lost, expired=True)
    company.provider.state(hold=lost)
    bot = company.client()
    calls = [bot.call("idp.me", user=lost, wait=0) for _ in range(20)]
    port = eventually(lambda: company.provider.state()["heldPort"])
    assert me(company, "bystander").data == {"sub": "bystander"}
    [holder] = [
        each
        for each in company.workers
        if each.poll() is None and any(port in c.laddr for c in psutil.Process(each.pid).net_connections())
    ]
    holder.kill()
    eventually(lambda: {bot.wait(each.call_id, 0).status for each in calls} == {outcome}, 60)
    assert me(company, "bystander").data == {"sub": "bystander"}


def test_no_token_or_client_secret_is_in_clear_anywhere(company):
    assert places_that_hold(company.fleet, [CLIENT_SECRET, *company.provider.state()["issued"]]) == []
