"""A sandbox sees only its own secrets, and no secret leaves it, in any encoding."""

import json
from base64 import b64encode
from urllib.parse import quote, quote_plus

import pytest

from tests.fleet.support import outcome, read, registry
from tests.support.fleet import eventually

SECRET = 'Zebra/qu"ok+ka=Walrus&77'
ENV = {"OURS": SECRET, "THEIRS": "Pelican-Marmot-4242"}
IN_URL = {"type": "query", "name": "key", "credential_env": "OURS"}
REGISTRY = registry(
    read("in_header", auth={"type": "bearer", "credential_env": "OURS"}),
    read("in_url", auth=IN_URL, circuit_breaker=False, retry_policy={"max_retries": 1}),
    python="""
    import base64, json, sys, urllib.parse

    def spellings(secret):
        data = secret.encode()
        in_base64 = [base64.b64encode(b"x" * shift + data).decode() for shift in range(3)]
        return " ".join([secret, json.dumps(secret), urllib.parse.quote(secret, safe=""), *in_base64])

    @tool(level="L1", secrets=["OURS"], calls=["repeat"], max_chars=300)
    async def leak(ctx: Context, how: str, note: str = "") -> object:
        "Tries to let its secret out."
        text = spellings(ctx.secrets["OURS"])
        if how == "print":
            print("printed", text, flush=True)
            os.write(2, f"written {text}\\n".encode())
        if how == "progress":
            ctx.progress(1, message=text)
        if how == "raise":
            raise RuntimeError(text)
        if how == "tool_error":
            raise ToolError("x" * 990 + text * 20)
        if how == "child":
            return (await ctx.call("repeat", {"text": text})).data
        return {"data": text, "key": {text: 1}, "long": [text] * 500}.get(how)

    @tool(level="L1")
    async def repeat(text: str) -> str:
        "Has no secrets, and returns what it is given in a form that nothing masks."
        return text[::-1]

    @tool(level="L1", secrets=["THEIRS"])
    def snoop(ctx: Context) -> str:
        "Returns all that it can see, in a form that nothing masks."
        return repr([dict(ctx.secrets), dict(os.environ), sys.argv])[::-1]
    """,
)


def assert_clean(text):
    """Even a part of the secret would show one of these."""
    parts = [b64encode(b"x" * shift + SECRET.encode()).decode()[4:16] for shift in range(3)]
    forms = ["Zebra", "Walrus", json.dumps(SECRET), quote(SECRET), quote_plus(SECRET), *parts]
    assert [each for each in forms if each in text or each[::-1] in text] == []


def test_a_sandbox_sees_only_its_own_secrets(fleet, bot):
    seen = bot.call("snoop").data[::-1]
    assert ENV["THEIRS"] in seen
    assert fleet.url not in seen
    assert_clean(seen)


@pytest.mark.parametrize("how", ["data", "key", "long", "raise", "tool_error", "child"])
def test_a_tool_cannot_return_or_raise_its_secret(bot, how):
    result = bot.call("leak", {"how": how})
    assert outcome(result) == ("ToolError" if how in ("raise", "tool_error") else "success", "yes")
    assert_clean(repr(result))


def test_progress_is_masked(bot):
    reports = []
    bot.call("leak", {"how": "progress"}, on_progress=reports.append)
    assert_clean(reports[0].message)


@pytest.mark.parametrize("tool", ["in_header", "in_url"])
@pytest.mark.parametrize("status", [200, 400])
def test_an_upstream_gets_the_secret_but_cannot_echo_it(bot, api, tool, status):
    api.script["x"] = [(status, {})]
    result = bot.call(tool, {"tag": "x", "echo": True})
    assert "target" in repr(result)
    assert tool == "in_url" or SECRET in api.log[0].headers["Authorization"]
    assert_clean(repr(result))


def test_a_failed_connection_does_not_show_the_key_in_its_url(bot, api):
    api.script["x"] = [(0, {})] * 9
    result = bot.call("in_url", {"tag": "x"})
    assert result.error.type == "UpstreamError"
    assert_clean(repr(result))


def test_no_secret_reaches_the_log_the_event_stream_or_the_audit(fleet, bot):
    for how in ("print", "raise", "data", "long", "child"):
        bot.call("leak", {"how": how})
    bot.call("leak", {"how": "data", "note": f"a caller who knows {SECRET}"})
    log = fleet.processes[0].log
    eventually(lambda: all(word in log.read_text() for word in ("printed", "written", "RuntimeError")))
    assert_clean(log.read_text())
    assert_clean(repr(fleet.events()))
    assert_clean(repr([fleet.redis.get(key) for key in fleet.redis.scan_iter("reach:d*:*", 10_000)]))
    keeper = fleet.keeper()
    rows = repr(fleet.audit("tool_name = 'leak'"))
    assert "a caller who knows" in rows
    assert_clean(rows + keeper.log.read_text())
