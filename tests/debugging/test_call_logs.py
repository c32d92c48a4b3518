"""What a call prints or raises, as its log keeps it, and who may read that."""

import copy
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from reach_workers.store import AuditStore
from tests.console.shop import Visitor
from tests.debugging import project
from tests.debugging.project import PAGE, SECRET
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples
from tests.support.upstream import Upstream

TEAM = "{team: support, agents: {helper: {scopes: ['*']}}, people: {sam: {admin: true}}}"
TEAM_CODE = '''
from reach_workers import tool

@tool(name="tickets.count", level="L1")
def count() -> None:
    """Print."""
    print("counting tickets")
'''


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    with Upstream() as api, Fleet(root, project.files(), project.ENV | {"API": api.address}) as fleet:
        project.add_server(root)
        with AuditStore.open(fleet.settings) as fleet.store:
            fleet.keeper()
            fleet.platform, fleet.bot = fleet.worker(), fleet.client()
            fleet.gateway = Gateway(fleet)
            yield fleet


def stored(fleet, result):
    return eventually(
        lambda: (log := fleet.store.call_log(result.call_id)) and log.status != "pending" and log
    )


def printed(fleet, tool, **arguments):
    [attempt] = stored(fleet, fleet.bot.call(tool, arguments)).attempts
    return attempt.text


def worker_lines(fleet, call_id):
    lines = map(json.loads, fleet.platform.log.read_text().splitlines())
    return [each for each in lines if call_id in (each.get("call_id"), *each.get("call_ids", ()))]


def test_the_manuals_failed_call_leads_to_its_traceback(fleet):
    call = fleet.run(*shlex.split(examples(PAGE, "sh")[0].splitlines()[0])[1:])
    assert "Traceback" not in call.stdout + call.stderr
    logs = fleet.run(*re.search(r"reach (logs \w+)$", call.stderr)[1].split())
    heading, *lines, error = examples(PAGE, "text")[0].splitlines()
    shown = logs.stdout.replace(str(fleet.root), "/srv/shop").splitlines()
    assert [line for line in shown if line.strip(" ~^")] == lines
    [row] = fleet.audit("call_id = ?", json.loads(call.stdout)["call_id"])
    assert logs.stderr.startswith(heading[:27]) and logs.stderr.endswith(f"{row['tool_version']})\n{error}\n")


@pytest.mark.parametrize("tool", ["blocking", "shared"])
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("logging.info('hello'); logging.debug('no')", "INFO:root:hello\n"),
        ("subprocess.run('echo child >&2', shell=True); print('own')", "child\nown\n"),
        ("os.system('echo shell')", "shell\n"),
        ("sys.stdout.buffer.write(b'\\0\\xff\\x1b[31mred\\r\\n')", "\\u0000\ufffdred\n"),
        ("slowly('key ' + ctx.secrets['SHOP_TOKEN'] + ' end')", "key [masked] end\n"),
        ("slowly('pin ' + pin + ' end')", "pin [masked] end\n"),
        ("print('x' * 3985, ctx.secrets['SHOP_TOKEN'] * 9)", "x" * 3985 + " [masked][mask…\n"),
        ("slowly('cut ' + ctx.secrets['SHOP_TOKEN'][:-3]); os._exit(1)", "cut [masked]\n"),
        ("print('card 4111 1111 1111 1111')", "card [masked]\n"),
        ("raise ToolError('No such order.')", ""),
    ],
)
def test_a_log_has_what_was_printed_without_secrets(fleet, tool, code, expected):
    assert printed(fleet, tool, code=code, pin="zebra-unicorn") == expected
    assert not re.search(f"{SECRET[:8]}|unicorn", fleet.platform.log.read_text())


def test_a_users_token_is_masked(fleet):
    token = "danas-own-1f2e3d4c5b"
    store = ["connections", "set", "own", "--user", "dana", "--agent", "bot"]
    eventually(lambda: fleet.run(*store, input=token).returncode == 0)
    assert stored(fleet, fleet.bot.call("as_user", user="dana")).attempts[0].text == "token [masked] end\n"
    here = fleet.run("run", "as_user", "--user", "dana", "--agent", "bot")
    assert here.returncode == 0 and "token [masked] end" in here.stderr
    assert "needs the user's own account" in fleet.run("run", "as_user", "--user", "bo").stderr


def test_calls_that_share_a_process_get_only_their_own_lines(fleet):
    tags = ["alpha", "beta", "gamma", "delta"]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda tag: fleet.bot.call("together", {"tag": tag}), tags))
    for tag, result in zip(tags, results, strict=True):
        text = stored(fleet, result).attempts[0].text
        ways = ["print", "logging", "thread", "executor", "asyncio", "subprocess", "failed"]
        assert re.findall(f"({'|'.join(tags)}) (\\w+)", text) == [(tag, way) for way in ways]
        assert "only in the worker's log" in text
        lines = worker_lines(fleet, result.call_id)
        assert any(each["message"].endswith(f"{tag} descriptor") and each["call_ids"] for each in lines)
        assert any(each["message"].endswith(f"{tag} print") and each["call_id"] for each in lines)


def test_a_task_that_outlives_its_call_does_not_print_into_the_next(fleet):
    first = fleet.bot.call("shared", {"code": "asyncio.get_running_loop().call_later(0.2, print, 'late')"})
    assert printed(fleet, "shared", code="await asyncio.sleep(0.4)") == ""
    assert eventually(lambda: worker_lines(fleet, first.call_id))[0]["message"] == "[shared] late"


def test_a_call_that_is_stopped_or_crashes_keeps_its_log(fleet):
    assert printed(fleet, "stuck").startswith("before the endbreakpoint() was skipped")
    assert "await asyncio.sleep(60)" in printed(fleet, "waiting")
    crashed = fleet.bot.call("blocking", {"code": "print('about to'); ctypes.string_at(0)"})
    assert re.search(
        r"about to\n.*Segmentation fault.*in blocking", stored(fleet, crashed).attempts[0].text, re.S
    )
    assert "sandbox_died" in [each["action"] for each in worker_lines(fleet, crashed.call_id)]


def test_a_tool_error_shows_the_exception_that_led_to_it(fleet):
    assert "KeyError: 'id'" in printed(fleet, "blocking", code="raise ToolError('No.') from KeyError('id')")


def test_each_attempt_has_its_own_log(fleet):
    first, second = stored(fleet, fleet.bot.call("flaky")).attempts
    assert first.text.startswith("try 1\nTraceback") and first.error.startswith("UpstreamError")
    assert (second.attempt, second.text, second.error) == (2, "try 2\n", None)


def test_an_mcp_servers_errors_reach_the_call_also_after_it_has_restarted(fleet):
    for text in ("one", "die", "two", "three"):
        assert printed(fleet, "server.say", text=text) == f"the server heard {text}\n"


def test_a_flood_keeps_its_beginning_and_its_end(fleet):
    text = printed(fleet, "blocking", code="os.system('seq 200000'); raise ValueError('last')")
    lines = text.splitlines()
    assert (lines[0], lines[-1]) == ("1", "ValueError: last") and len(lines) <= 1001 and len(text) < 32_000
    left_out = int(re.search(r"left out: ([\d,]+)", text)[1].replace(",", ""))
    assert left_out + sum(map(str.isdigit, lines)) == 200_000


def test_a_silent_call_stores_nothing_and_old_logs_go(fleet):
    loud = fleet.bot.call("blocking", {"code": "print('old')"})
    assert stored(fleet, loud).attempts[0].text
    assert fleet.store.prune_logs(datetime.now(UTC) - timedelta(hours=1)) == 0
    assert fleet.store.prune_logs(datetime.now(UTC) + timedelta(hours=1))
    assert not stored(fleet, loud).attempts[0].text and fleet.store.verify()["ok"]
    assert printed(fleet, "api.get") == printed(fleet, "shared", code="await ctx.http.get('/get')") == ""
    assert fleet.store.prune_logs(datetime.now(UTC) + timedelta(hours=1)) == 0


def test_a_log_gives_way_when_redis_is_short_of_memory(fleet):
    fleet.redis.config_set("maxmemory", int(fleet.redis.info("memory")["used_memory"] / 0.65))
    try:
        eventually(lambda: "short of memory" in printed(fleet, "blocking", code="print('kept')"))
    finally:
        fleet.redis.config_set("maxmemory", 0)
    eventually(lambda: printed(fleet, "blocking", code="print('kept')") == "kept\n")


def test_a_tool_that_is_tried_in_the_console_shows_its_log_to_an_admin_as_text(fleet):
    def settled(person):
        visitor = Visitor(fleet.gateway, person)
        page = visitor.attempt("blocking", "you:bot", code="print(chr(60) + 'b>'); 1 / 0").text
        if live := re.search('data-live="(/calls/[^"]+)"', page):
            return eventually(lambda: "data-live" not in (text := visitor.get(live[1]).text) and text)
        return page

    assert "&lt;b&gt;\nTraceback" in settled("root")
    assert "ZeroDivisionError" in (page := settled("dana")) and "Traceback" not in page


def test_only_the_admins_of_a_tools_owner_read_its_log(fleet):
    team = copy.copy(fleet)
    team.root, team.env = fleet.root / "support", fleet.env | {"REACH_REDIS_URL": fleet.url}
    team.write({"registry.yaml": TEAM, "tools.py": TEAM_CODE})
    team.worker()
    helper, gateway = fleet.client("helper"), fleet.gateway
    own = helper.call("tickets.count", trace_id="both")
    called = helper.call("blocking", {"code": "print('PLATFORM'.lower(), 'work')"}, trace_id="both")
    stored(fleet, called)

    def status(call, **who):
        return gateway.http.get(f"/v1/logs/{call.call_id}", headers=gateway.headers(**who)).status_code

    assert [status(own, person=name) for name in ("root", "sam", "dana")] == [200, 200, 403]
    assert [status(called, person=name) for name in ("root", "sam")] == [200, 404]
    assert status(own, agent="helper") == 403
    sams, roots = (Visitor(gateway, name).get("/trace?id=both").text for name in ("sam", "root"))
    assert "counting tickets" in sams and "platform work" not in sams and "platform work" in roots
    remote = {"REACH_URL": gateway.url, "REACH_KEY": gateway.key(person="sam")}
    assert fleet.run("logs", own.call_id, env=remote).stdout == "counting tickets\n"
    assert "There is no log" in fleet.run("logs", called.call_id, env=remote).stderr
