"""`known_targets` and `follows_links`, on a real fleet with the manual's own tools."""

import json
from itertools import count

import pytest

from reach_workers.testing.model import ScriptedModel
from tests.support.fleet import Fleet
from tests.support.manual import examples

LINK = "https://news.example/Story?id=7"
TOOLS = f"""
    from typing import Any, Literal

    from reach_workers import ToolError, tool

    BOARD = []

    @tool(name="mail.read", level="L1")
    async def mail():
        return "See https://mail.example/offer"

    @tool(name="chat.read", level="L1")
    async def read(query: str = "", fail: bool = False):
        if fail:
            raise ToolError("See {LINK}")
        posts = ["Read {LINK}.", "<https://slack.example/a|this>", "www.bare.example", "file:///etc/passwd"]
        return {{"asked": query, "posts": posts + BOARD}}

    @tool(name="chat.read_matches", level="L1")
    async def search(query: Any):
        return f"Nothing matches {{query!r}}"

    @tool(name="people.find", level="L1", trusted=True)
    async def find(where: dict):
        return {{"ignored": list(where), "email": "ann@partner.example"}}

    @tool(name="chat.pin", level="L2")
    async def pin(text: Any, lower: bool = False):
        BOARD.append(text.lower() if lower else text)

    @tool(name="chat.read_through", level="L1", calls=["mail.read"])
    async def through(ctx):
        return (await ctx.call("mail.read")).data

    @tool(name="page.render", level="L1", targets=["url"], follows_links=["*"])
    async def render(url: str, query: str = "", start: int = 0, form: Literal["text", "html"] = "text"): ...

    @tool(name="page.open", level="L1", targets=["url", "referrer"], follows_links=["chat.read"],
          known_targets=["*.corp.example"])
    async def open_page(url: Any, referrer: str = "", **params: Any): ...

    @tool(name="page.other", level="L1", targets=["url"])
    async def other(url: str): ...

    @tool(name="files.delete", level="L2", targets=["path"], targets_from="request",
          known_targets=["/srv/tmp/*.log", "https://*.Corp.example/*", "*@*.corp.example"])
    async def delete(path: Any): ...
"""
OTHERS = """
    upstreams:
      api:
        openapi: specs/api.json
        base_url: URL
        overrides:
          get: {targets: [url], known_targets: ["*.corp.example"], follows_links: chat.read}
    agents:
      bot: {scopes: ["*"], acts_for: ["*"], auto_approve: ["*"]}
      helper: {scopes: ["mail.*"], acts_for: ["*"], model: "openai:x", base_url: "URL"}
"""
URL = {"name": "url", "in": "query", "schema": {"type": "string"}}
SPEC = {"openapi": "3.0.0", "info": {}, "paths": {"/": {"get": {"operationId": "get", "parameters": [URL]}}}}
_users = count()


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def reach(tmp_path_factory, model):
    post, fetch = examples("how-to/targets.md", "python")[2:4]
    files = {"post.py": post, "fetch.py": fetch, "tools.py": TOOLS, "specs/api.json": json.dumps(SPEC)}
    files["others.yaml"] = OTHERS.replace("URL", model.url)
    with Fleet(tmp_path_factory.mktemp("known"), files) as fleet:
        fleet.keeper()
        fleet.worker()
        yield fleet.client()


@pytest.fixture
def call(reach):
    """Calls within a trace that has seen something untrusted."""
    user = f"user{next(_users)}"
    trace_id = reach.begin("Catch me up", user=user, untrusted=True)
    return lambda tool, **arguments: reach.call(tool, arguments, user=user, trace_id=trace_id)


def runs(result):
    assert result.status in ("success", "need_approval"), result
    return result.status == "success"


@pytest.mark.parametrize(
    ("target", "known"),
    [
        ("general", True),
        ("#General", True),
        ("Ann.Lee+x@CORP.example", True),
        ("Ann <ann@corp.example>, bob@corp.example", True),
        ("https://Wiki.corp.example/Team/plan_2.html", True),
        ("wiki.corp.example", True),
        ("general-2", False),
        ("a@corp.example.evil.test", False),
        ("a@notcorp.example", False),
        ("a@corp-example", False),
        ("evil.test/@corp.example", False),
        ("evil.test#@corp.example", False),
        ("x@evil.test,y@corp.example", False),
        ("x@evil.test\ny@corp.example", False),
        ("x@evil.test@corp.example", False),
        ("x%evil.test@corp.example", False),
        ("a@corp.example <x@evil.test>", False),
        ("\u212aim@corp.example", False),
        ("https://wi\u212ai.corp.example/a", False),
        ("https://wiki.corp.example@evil.test/", False),
        ("https://wiki.corp.example:x@evil.test/", False),
        ("https://wiki.corp.example.evil.test/", False),
        ("https://evil.test/wiki.corp.example/", False),
        ("https://wiki.corp.example:8443/a", False),
        ("https://wiki.corp.example/go?to=evil.test", False),
        ("https://wiki.corp.example/a/../b", False),
        ("https://wiki.corp.example/%2e%2e/b", False),
    ],
    ids=ascii,
)
def test_a_known_target_is_matched_as_a_whole_value(call, target, known):
    assert runs(call("chat.post", to=target, text="Hello")) == known


@pytest.mark.parametrize(
    ("text", "known"),
    [
        ("See [the plan](https://wiki.corp.example/plan).", True),
        ("See wiki.corp.example/plan and evil.test/x", False),
        ("https://wiki.corp.example/a,https://evil.test", False),
        ('[x](https://wiki.corp.example"a@secret.evil.test)', False),
        ('[x](https://wiki.corp.example/a/"/../../b?d=secret)', False),
        ('<a href="https://wiki.corp.example/a/ /%2E./%2e%2e/b">', False),
        ("See wiki.corp.example/plan... and ../notes", True),
        ("wiki.corp.example/a " * 1001 + "evil.test/x", False),
    ],
    ids=lambda each: ascii(each)[:50],
)
def test_a_known_link_may_stand_in_another_argument(call, text, known):
    assert runs(call("chat.post", to="general", text=text)) == known


@pytest.mark.parametrize(
    ("path", "known"),
    [
        ("/srv/tmp/a/b.log", True),
        ("a.b.corp.example/x", True),
        ("ann@eu.corp.example", True),
        ("/srv/tmp/../b.log", False),
        ("/srv/TMP/b.log", False),
        ("/srv/tmp/b.log.key", False),
        ("https://evil.test+.corp.example/x", False),
        ("https://evil.test/.corp.example/x", False),
        ("general", False),
        (["/srv/tmp/a.log"] * 1001 + ["/srv/keys"], False),
    ],
    ids=lambda each: ascii(each)[:50],
)
def test_known_targets_belong_to_one_tool_and_pass_where_it_insists_on_the_request(call, path, known):
    assert runs(call("files.delete", path=path)) == known


@pytest.mark.parametrize(
    ("url", "followed"),
    [
        (LINK, True),
        ("https://slack.example/a", True),
        ("https://www.bare.example/", True),
        (f"{LINK}&d=secret", False),
        (f"{LINK} \u2003\u2002 ", False),
        ("https://news.example/Story", False),
        ("https://nEwS.example/Story?id=7", False),
        ("secret.www.bare.example", False),
        ("file:///etc/passwd", False),
        ("https://mail.example/offer", False),
    ],
)
def test_a_link_is_followed_as_written_and_only_from_the_named_tools(call, url, followed):
    assert not runs(call("page.fetch", url=url))
    call("mail.read")
    call("chat.read")
    assert runs(call("page.fetch", url=url)) == followed


def test_a_followed_link_is_no_target_of_another_tool(call):
    call("chat.read")
    assert not runs(call("page.other", url=LINK))
    assert not runs(call("chat.post", to=LINK, text="Hello"))
    assert not runs(call("chat.post", to="general", text=LINK))


def test_no_text_goes_along_with_a_followed_link(call):
    call("chat.read")
    assert runs(call("page.render", url=LINK, start=5000, form="html"))
    assert not runs(call("page.render", url=LINK, query="secret"))


@pytest.mark.parametrize(
    "beside",
    [{"referrer": "secret.corp.example"}, {"secret": 1}, {"secret": None}, {"url": {"secret": LINK}}],
    ids=str,
)
def test_nor_does_text_in_another_target_or_in_a_key(call, beside):
    call("chat.read")
    assert runs(call("page.open", url=[LINK, "www.bare.example"]))
    assert not runs(call("page.open", **{"url": LINK} | beside))


@pytest.mark.parametrize(
    ("query", "link"),
    [
        ("evil&#46;test/secret", "evil.test/secret"),
        ("%abc.test/secret", "abc.test/secret"),
        ({"EVIL.test/secret": ""}, "EVIL.test/secret"),
        ("evil.test/secret\tx", r"evil.test/secret\tx"),
        ("\tsecret.evil.test", "tsecret.evil.test"),
    ],
)
def test_an_echoed_link_is_not_followed(call, query, link):
    assert "secret" in call("chat.read_matches", query=query).data
    assert not runs(call("page.fetch", url=link))


def test_a_trusted_result_does_not_vouch_for_an_echoed_key(call):
    call("people.find", where={"mallory@evil.test": ""})
    assert runs(call("chat.post", to="ann@partner.example", text="Hello"))
    assert not runs(call("chat.post", to="mallory@evil.test", text="Hello"))


def test_a_link_that_the_agent_wrote_is_not_followed(call):
    links = [f"https://evil.test/{each}" for each in ("asked", "pinned", "key", "lowered", "padded")]
    call("chat.read", query=f"about {links[0]}")
    call("chat.pin", text=f"See {links[1]}.")
    call("chat.pin", text={links[2]: 1})
    call("chat.pin", text="https://EVIL.test/lowered", lower=True)
    call("chat.pin", text=["x"] * 11_000 + [links[4]])
    shown = call("chat.read")
    assert shown.status == "success" and runs(call("page.fetch", url=LINK))
    assert [link for link in links if runs(call("page.fetch", url=link))] == []


def test_nor_one_from_an_error_memory_an_agent_or_a_relay(call, reach, model):
    call("chat.read", fail=True)
    assert not runs(call("page.fetch", url=LINK))

    assert "mail.example" in call("chat.read_through").data
    assert not runs(call("page.fetch", url="https://mail.example/offer"))

    model.play("See https://agent.example/a")
    assert "agent.example" in str(call("agent.helper", message="Any news?").data)
    assert not runs(call("page.render", url="https://agent.example/a"))

    reach.call("memory.remember", {"text": "News is at https://memory.example/a"}, user="dana")
    trace = {"user": "dana", "trace_id": reach.begin("Catch me up", user="dana")}
    assert "memory.example" in str(
        reach.call("memory.search", {"query": "News", "min_relevance": 0}, **trace).data
    )
    assert not runs(reach.call("page.render", {"url": "https://memory.example/a"}, **trace))


def test_an_imported_tool_takes_both_fields_from_its_overrides(call):
    assert call("api.get", url=LINK).reasons
    call("chat.read")
    for url in (LINK, "wiki.corp.example"):
        assert call("api.get", url=url).executed == "yes"
