"""Waiting for a connection, who may make and use one, and what users must not share."""

import itertools
import json
import secrets
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from reach_workers.devstack.system import free_port
from reach_workers.testing.model import ScriptedModel, use
from tests.connections.support import places_that_hold, wait_until_set_up
from tests.console.shop import Visitor
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.upstream import Upstream

REGISTRY = """
upstreams:
  wiki:
    base_url: "http://${WIKI}"
    auth: {type: bearer, per_user: true}
    circuit_breaker: {failures: 1}
  remote:
    mcp: {url: "http://127.0.0.1:${NOTES_PORT}/mcp", refresh_seconds: 3}
    auth: {type: bearer, per_user: true}
    circuit_breaker: {failures: 1}
    overrides: {whoami: {level: L1}}
  local:
    mcp: {command: ["${PYTHON}", notes_server.py], token_env: NOTES_TOKEN}
    auth: {type: bearer, per_user: true}
    overrides: {whoami: {level: L1}}
tools:
  - {name: wiki.get, upstream: wiki, endpoint: /page, retry_policy: {max_retries: 0},
     input_schema: {tag: string, echo: {type: integer}, padding: {type: string}}}
  - {name: wiki.edit, upstream: wiki, method: POST, endpoint: /page, input_schema: {tag: string}}
  - {name: wiki.hurry, upstream: wiki, endpoint: /page, approval_timeout_seconds: 0.3}
agents:
  bot: {scopes: ["*"], acts_for: ["*"], auto_approve: [wiki.edit]}
  other: {scopes: ["*"], acts_for: ["*"]}
  helper: {model: "openai:any", base_url: "${MODEL}", scopes: [wiki.get], acts_for: ["*"]}
people:
  root: {admin: true, scopes: ["*"]}
"""
CODE = """
from reach_workers import Context, tool

@tool(name="py.leak", upstream="wiki", level="L1", max_chars=100)
async def leak(ctx: Context, tag: str, copies: int = 1) -> list:
    (await ctx.http.get("/page", params={"tag": tag})).raise_for_status()
    print("printed", ctx.user_token)
    return [ctx.user_token, *ctx.secrets] * copies

@tool(name="py.blocking", upstream="wiki", level="L1")
def blocking(ctx: Context, tag: str) -> int:
    return ctx.http.get("/page", params={"tag": tag}).status_code

@tool(name="py.outer", level="L1", calls=["wiki.get"])
async def outer(ctx: Context) -> str:
    return (await ctx.call("wiki.get", {"tag": "nested"})).for_model()
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    root, port = tmp_path_factory.mktemp("company"), free_port(0)
    script = shutil.copy(Path(__file__).with_name("notes_server.py"), root)
    with (
        Upstream() as wiki,
        ScriptedModel() as model,
        subprocess.Popen([sys.executable, script, str(port)]) as notes,
    ):
        env = {"WIKI": wiki.address, "NOTES_PORT": str(port), "PYTHON": sys.executable, "MODEL": model.url}
        try:
            with Fleet(root, {"registry.yaml": REGISTRY, "tools.py": CODE}, env) as fleet:
                worker = fleet.worker()
                fleet.keeper()
                gateway = Gateway(fleet)
                gateway.wiki, gateway.model, gateway.worker, gateway.tokens = wiki, model, worker, []
                wait_until_set_up(Visitor(gateway, "root"), "/connect/local?user=root&agent=bot")
                yield gateway
        finally:
            notes.kill()


class User:
    def __init__(self, company, token_start=None):
        self.company, self.name = company, f"u{next(_numbers):03}"
        self.token = f"{token_start or self.name}{secrets.token_hex(12)}"
        company.tokens.append(self.token)
        self.bot = company.client()

    def call(self, tool="wiki.get", agent="bot", **arguments):
        arguments = (
            {"tag": self.name} | arguments
            if tool.startswith(("wiki.get", "wiki.edit", "py.l", "py.b"))
            else {}
        )
        return self.company.client(agent).call(tool, arguments, user=self.name)

    def browser(self):
        return Visitor(self.company, self.name)

    def paste(self, result):
        return self.browser().submit(result.approval_url, decision="connect", token=f" {self.token}\n")

    def connect(self, upstream="wiki", agents=("bot",)):
        body = {"user": self.name, "agents": agents, "access_token": self.token}
        admin = self.company.headers(person="root")
        self.company.http.post(f"/v1/connections/{upstream}", json=body, headers=admin).raise_for_status()
        return self

    def sent(self):
        return [each.headers["Authorization"] for each in self.company.wiki.seen(self.name)]


@pytest.fixture
def dana(company):
    return User(company)


@pytest.fixture
def erin(company):
    return User(company)


def test_a_call_waits_until_its_user_has_connected_and_then_goes_on(company, dana):
    waiting = dana.call()
    assert (waiting.status, waiting.connect, waiting.executed) == ("need_approval", "wiki", "no")
    assert "must connect their own account for wiki" in waiting.for_model()
    page = dana.browser().get(waiting.approval_url).text
    assert all(each in page for each in ("<bdi>bot</bdi>", company.wiki.address, "wiki.get"))
    assert dana.sent() == []

    assert dana.paste(waiting).status_code == 200
    assert dana.bot.wait(waiting.call_id, 30).status == "success"
    assert dana.sent() == [f"Bearer {dana.token}"]
    events = [row["event"] for row in company.fleet.audit("user_id = ?", dana.name)]
    assert sorted(events) == ["connection_made", "connection_requested", "finished"]


def test_a_call_without_a_user_is_refused(company):
    result = company.client().call("wiki.get", {"tag": "nobody"})
    assert (result.error.type, company.wiki.seen("nobody")) == ("Forbidden", [])


def test_nobody_else_can_connect_or_approve_in_the_users_place(company, dana, erin):
    waiting = dana.call()
    for stranger in (erin.browser(), Visitor(company, "root")):
        assert stranger.get(waiting.approval_url).status_code == 403
        assert (
            stranger.submit(waiting.approval_url, decision="connect", token="theirs-123").status_code == 403
        )
    assert Visitor(company).get(waiting.approval_url).headers["location"].startswith("/sign-in")
    assert company.client(person="root").approvals() == []
    assert company.fleet.ledger("decide", waiting.call_id, "root", True)[0] is False

    dana.browser().submit(waiting.approval_url, decision="decline")
    assert (dana.bot.wait(waiting.call_id, 30).error.type, dana.sent()) == ("Rejected", [])


def test_a_call_that_nobody_connects_for_expires(dana):
    ended = dana.bot.wait(dana.call("wiki.hurry").call_id, 30)
    assert (ended.error.type, ended.error.message[:29]) == ("Expired", "The user did not connect wiki")


def test_a_connection_serves_only_the_agents_that_were_allowed(company, dana):
    waiting = dana.connect().call(agent="other")
    assert (waiting.status, dana.call().status) == ("need_approval", "success")
    assert 'name="token"' not in dana.browser().get(waiting.approval_url).text
    dana.browser().submit(waiting.approval_url, decision="allow")
    assert company.client("other").wait(waiting.call_id, 30).status == "success"


def test_a_write_that_is_repeated_while_it_waits_runs_once(dana):
    first, second = dana.call("wiki.edit"), dana.call("wiki.edit")
    assert second.error.type == "Conflict" and first.call_id in second.error.message
    dana.paste(first)
    assert (dana.bot.wait(first.call_id, 30).status, len(dana.sent())) == ("success", 1)


def test_connecting_does_not_stand_in_for_an_approval(company, dana):
    other, waiting = company.client("other"), dana.call("wiki.edit", "other")
    assert waiting.connect is None
    company.client(person=dana.name).approve(waiting.call_id)
    dana.paste(eventually(lambda: (now := other.wait(waiting.call_id, 0)).connect and now))
    assert other.wait(waiting.call_id, 30).status == "success"


def test_an_agents_run_waits_and_every_agent_above_it_must_be_allowed(company, dana):
    company.model.play(use("wiki.get", tag=dana.name), "Found it.")
    waiting = dana.connect(agents=["helper"]).bot.call("agent.helper", {"message": "Look."}, user=dana.name)
    assert waiting.approval_url.endswith("agent=bot&agent=helper") and waiting.connect == "wiki"
    dana.browser().submit(waiting.approval_url, decision="allow")
    assert dana.bot.wait(waiting.call_id, 30).data["answer"] == "Found it."


def test_the_chat_shows_the_link(company):
    company.model.play(use("wiki.get", tag="chat"), "Found it.")
    root, chat = Visitor(company, "root"), "/chat/helper?conversation=first"
    root.submit(chat, message="Look.")
    eventually(lambda: "/connect/wiki?user=root&amp;agent=helper" in root.get(chat).text)
    root.submit("/connect/wiki?user=root&agent=helper", decision="connect", token="root-0123456789")
    eventually(lambda: "Found it." in root.get(chat).text)


def test_a_tools_own_call_cannot_wait_so_it_gets_the_link(dana):
    error = json.loads(dana.call("py.outer").data)["error"]
    assert error["type"] == "Unauthorized" and f"/connect/wiki?user={dana.name}" in error["message"]


@pytest.mark.parametrize("tool", ["wiki.get", "py.leak", "py.blocking"])
def test_each_call_carries_its_own_users_token(dana, erin, tool):
    for user in (dana.connect(), erin.connect()) * 2:
        assert user.call(tool).status == "success"
    assert [user.sent() for user in (dana, erin)] == [[f"Bearer {user.token}"] * 2 for user in (dana, erin)]


def test_a_token_that_comes_back_is_masked(company, dana):
    assert dana.connect().call(echo=1).data["headers"]["Authorization"] == "Bearer [masked]"
    assert dana.call("py.leak").data == ["[masked]"]
    # Its summary is cut short in a thread, after which half a token could not be recognised.
    large = dana.call("py.leak", copies=50_000)
    assert "[masked]" in large.summary and dana.token[:8] not in large.summary
    eventually(lambda: "printed [masked]" in company.worker.log.read_text())


def test_a_refused_token_is_asked_for_again_but_not_for_ever(company, dana, erin):
    company.wiki.script[dana.name] = [(401, {})] * 3
    waiting = dana.connect().call("wiki.edit")
    assert "has refused your earlier token" in dana.browser().get(waiting.approval_url).text
    dana.paste(waiting)
    eventually(lambda: len(dana.sent()) == 2 and dana.bot.wait(waiting.call_id, 0).connect)
    dana.paste(waiting)
    ended = dana.bot.wait(waiting.call_id, 30)
    assert (ended.error.type, ended.executed) == ("Unauthorized", "no")
    assert erin.connect().call().status == "success"


def test_one_users_quota_holds_nobody_else_back(company, dana, erin):
    company.wiki.script[dana.name] = [(429, {"Retry-After": "600"})]
    error = dana.connect().call().error
    assert (error.type, error.retry_after) == ("RateLimited", 600)
    assert erin.connect().call().status == "success"


def test_an_admins_connection_lists_a_servers_tools_and_users_share_no_session(company, dana, erin):
    root, link = Visitor(company, "root"), "/connect/remote?user=root&agent=reach.discovery"
    assert link.replace("&", "&amp;") in root.get("/connections").text
    assert dana.browser().get(link.replace("root", dana.name)).status_code == 403
    assert dana.call("remote.whoami").error.type == "NotFound"
    root.submit(link, decision="connect", token="root-0123456789")
    eventually(lambda: dana.call("remote.whoami").status == "need_approval", 60)

    assert User(company, "dead").connect("remote").call("remote.whoami").status == "need_approval"
    for user in (dana.connect("remote"), erin.connect("remote")) * 2:
        assert user.call("remote.whoami").data == {"owner": user.name, "cookie": f"owner={user.name}"}


def test_each_user_has_a_stdio_server_in_a_sandbox_of_their_own(dana, erin):
    eventually(lambda: "local.whoami" in dana.company.fleet.ledger("catalog").tools, 60)
    answers = [user.call("local.whoami").data for user in (dana.connect("local"), erin.connect("local")) * 2]
    assert [each["owner"] for each in answers] == [dana.name, erin.name] * 2
    assert answers[0] != answers[1] == answers[3] and answers[0]["home"] != answers[1]["home"]


def test_commands_set_list_and_revoke_and_revoking_takes_effect(company, dana):
    run, waiting = company.fleet.run, dana.call()
    stored = run(
        "connections", "set", "wiki", "--user", dana.name, "--agent", "bot", input=f"\ufeff{dana.token}\r\n"
    )
    assert stored.returncode == 0, stored.stderr
    assert (dana.bot.wait(waiting.call_id, 30).status, dana.sent()) == ("success", [f"Bearer {dana.token}"])
    [listed] = json.loads(run("connections", "list", "--user", dana.name, "--json").stdout)
    assert (listed["upstream"], listed["agents"], listed["state"]) == ("wiki", ["bot"], "connected")

    assert run("connections", "revoke", "wiki", "--user", dana.name).returncode == 0
    revoked_at = time.monotonic()
    eventually(lambda: dana.call().status == "need_approval")
    assert max(each.began for each in company.wiki.seen(dana.name)) < revoked_at + 5


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        ("wiki", {"access_token": "two\nlines"}, "one line"),
        ("wiki", {"agents": ["bto"]}, "no agent 'bto'"),
        ("wiki", {"refresh_token": "abc"}, "needs `type: user_oauth`"),
        ("wiki/revoke", None, "either a `user`"),
        ("wikki", {}, "not an upstream with per-user"),
    ],
)
def test_a_connection_that_could_not_work_is_refused(company, path, change, cause):
    body = {} if change is None else {"user": "x", "agents": ["bot"], "access_token": "abc"} | change
    reply = company.http.post(f"/v1/connections/{path}", json=body, headers=company.headers(person="root"))
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_people_see_and_revoke_only_their_own(company, dana, erin):
    http, as_dana = company.http, company.headers(person=dana.connect().name)
    erin.connect()
    assert [each["user"] for each in http.get("/v1/connections", headers=as_dana).json()["connections"]] == [
        dana.name
    ]
    new = {"user": dana.name, "agents": ["bot"], "access_token": "abc"}
    for headers in (as_dana, company.headers()):
        for path, body in [
            ("wiki", new),
            ("wiki/revoke", {"user": erin.name}),
            ("wiki/revoke", {"everyone": True}),
        ]:
            assert http.post(f"/v1/connections/{path}", json=body, headers=headers).status_code == 403
    assert "You have connected no account" in dana.browser().submit("/connections", upstream="wiki").text
    assert erin.call().status == "success"


def test_a_token_that_is_moved_to_another_users_row_does_not_open(company, dana, erin):
    dana.connect(), erin.connect()
    move = (
        "UPDATE connections SET sealed = (SELECT sealed FROM connections WHERE user_id = ?) WHERE user_id = ?"
    )
    with closing(sqlite3.connect(company.fleet.root / ".reach/reach.db", 20)) as database, database:
        database.execute(move, (dana.name, erin.name))
        database.execute("UPDATE connections SET version = version + 1 WHERE user_id = ?", (erin.name,))
    assert (erin.call().error.type, erin.sent()) == ("Unavailable", [])
    erin.connect()


def test_without_the_database_no_token_is_used_for_long(company, dana):
    assert dana.connect().call().status == "success"
    with closing(sqlite3.connect(company.fleet.root / ".reach/reach.db", 20)) as database:
        database.execute("ALTER TABLE connections RENAME TO away")
        try:
            assert eventually(lambda: dana.call().error).type == "Unavailable"
        finally:
            database.execute("ALTER TABLE away RENAME TO connections")
    assert dana.call().status == "success"


def test_no_token_is_in_clear_anywhere(company):
    company.fleet.audit()
    assert company.tokens and places_that_hold(company.fleet, company.tokens) == []


def test_connections_outlast_a_new_secret_key_but_not_a_new_address(company, dana):
    fleet, old = company.fleet, company.fleet.settings.secret_key
    dana.connect()
    for process in fleet.processes:
        process.kill()
    fleet.env |= {"REACH_SECRET_KEY": "the-second-key-5c1e9b", "REACH_OLD_SECRET_KEYS": old}
    assert fleet.run("connections", "reencrypt").returncode == 0
    assert fleet.run("audit", "verify").returncode == 0
    fleet.worker("--tools", "wiki.*", env={"REACH_OLD_SECRET_KEYS": ""})
    bot = fleet.client()
    assert bot.call("wiki.get", {"tag": dana.name}, user=dana.name).status == "success"

    with Upstream() as elsewhere:
        fleet.write({"registry.yaml": REGISTRY.replace("${WIKI}", elsewhere.address)})
        eventually(lambda: bot.call("wiki.get", {"tag": "x"}, user=dana.name).status == "need_approval")
        assert elsewhere.log == []
