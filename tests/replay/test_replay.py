import json
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach_workers.store import AuditStore
from tests.support import manual
from tests.support.fleet import Fleet, eventually, freeze
from tests.support.upstream import Upstream

TOKEN = "token-of-the-shop"
TOOLS = """
    upstreams:
      shop:
        base_url: ${SHOP_URL}
        auth: {type: bearer, credential_env: SHOP_TOKEN}
        circuit_breaker: false
    tools:
      - &write
        name: messages.send
        upstream: shop
        method: POST
        endpoint: /messages
        input_schema: {tag: string, text: {type: string, required: false}, sender: string}
        bind: {sender: user_id}
        sensitive: [tag]
        retry_policy: {max_retries: 0}
      - {<<: *write, name: orders.refund}
      - {<<: *write, name: orders.get, method: GET}
"""
NESTING = """
    from reach_workers import tool

    @tool(level="L1", calls=["orders.get"])
    async def look(ctx, tag: str):
        return (await ctx.call("orders.get", {"tag": tag})).call_id
"""
ACCESS = """
    agents:
      bot: {scopes: ["*"], acts_for: ["*"], auto_approve: [messages.send]}
      newcomer: {scopes: [%s], acts_for: ["*"], auto_approve: [messages.send]}
    people:
      root: {admin: true}
      dana: {scopes: ["*"]}
"""


@pytest.fixture(scope="module")
def shop():
    with Upstream() as shop:
        yield shop


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, shop):
    files = {"tools.yaml": TOOLS, "access.yaml": ACCESS % "", "look.py": NESTING}
    env = {"SHOP_URL": f"http://{shop.address}", "SHOP_TOKEN": TOKEN}
    with Fleet(tmp_path_factory.mktemp("replay"), files, env) as fleet:
        fleet.the_keeper = fleet.keeper()
        fleet.worker()
        fleet.env["REACH_KEY"] = fleet.run("keys", "create", "--person", "root").stdout.strip()
        fleet.bot = fleet.client()
        yield fleet


@pytest.fixture
def fail(fleet, shop):
    """A 429 did not run, and a 500 may have. Each test has a user of its own, to filter by."""

    def fail(user, tag, status=429, tool="messages.send", text=None, **options):
        shop.script[tag].append((status, {"Retry-After": "0"}))
        arguments = {"tag": tag} | ({"text": text} if text else {})
        result = fleet.bot.call(tool, arguments, user=user, **options)
        assert result.error, result
        return result.call_id

    return fail


def replay(fleet, *arguments):
    """The new calls by the ids of the old, and the reasons by the ids of those left out."""
    done = fleet.run("replay", *arguments, "--yes", "--json")
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    sent = {each["call_id"]: each for each in report["replays"] if "replayed_as" in each}
    return sent, {each["call_id"]: each["reason"] for each in report["left_out"]}


def test_the_examples_of_the_page_send_the_real_arguments_once(fleet, shop, fail):
    tag = "4111 1111 1111 1111 " + "long " * 2000
    refused, unsure = fail("ann", tag), fail("ann", "unsure", 500)
    look, send, who, insist = (
        shlex.split(each.replace("CALL_ID", unsure))[1:] for each in manual.examples("how-to/replay.md", "sh")
    )
    shown = fleet.run(*look).stdout
    assert refused in shown and "4111" not in shown and "--even-if-it-ran" in shown
    assert len(shop.seen(tag)) == 1

    assert fleet.run(*send).returncode == 0
    assert "root has replayed it already" in fleet.run(*send).stdout
    assert (len(shop.seen(tag)), len(shop.seen("unsure"))) == (2, 1)
    [record] = json.loads(fleet.run(*who).stdout)
    [new] = fleet.audit("call_id = ?", record["detail"]["replayed_as"])
    assert (record["actor"], record["call_id"]) == ("root", refused)
    assert [new[name] for name in ("agent_id", "user_id", "trace_id", "status")] == [
        "bot",
        "ann",
        refused,
        "success",
    ]

    assert "Nothing was sent" in fleet.run(*insist, stdin=subprocess.DEVNULL).stderr
    assert fleet.run(*insist, input="y\n").returncode == 0
    assert len(shop.seen("unsure")) == 2
    with AuditStore.open(fleet.settings) as store:
        assert store.verify()["ok"]


def test_only_an_admin_may_replay(fleet, shop, fail):
    call_id, key = fail("bea", "denied"), fleet.run("keys", "create", "--person", "dana").stdout.strip()
    assert "Only an admin" in fleet.run("replay", call_id, "--yes", env={"REACH_KEY": key}).stderr
    assert len(shop.seen("denied")) == 1


def test_two_commands_at_once_send_a_write_once(fleet, shop, fail):
    calls = [fail("cy", f"race {n}", 500) for n in range(4)]
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: replay(fleet, *calls, "--even-if-it-ran")[0], range(2)))
    # One may catch the other between recording a replay and sending it. Both then name the same new call.
    pairs = {(call_id, each["replayed_as"]) for sent in both for call_id, each in sent.items()}
    assert sorted(call_id for call_id, _ in pairs) == sorted(calls)
    assert [len(shop.seen(f"race {n}")) for n in range(4)] == [2] * 4


def test_of_several_tries_only_the_last_is_sent_and_none_after_a_success(fleet, shop, fail):
    mended = [fail("di", "keyed", req_id="k-1"), fail("di", "plain")]
    assert fleet.bot.call("messages.send", {"tag": "keyed"}, user="di", req_id="k-1").error is None
    assert fleet.bot.call("messages.send", {"tag": "plain"}, user="di").error is None
    first, last = fail("di", "twice"), fail("di", "twice")
    separate = [fail("di", "separate", req_id=name) for name in ("s-1", "s-2")]
    sent, left_out = replay(fleet, "--user", "di", "--even-if-it-ran")
    assert list(sent) == [last, *separate]
    assert all("repeated with success" in left_out[each] for each in mended) and last in left_out[first]
    again = fleet.bot.call("messages.send", {"tag": "separate"}, user="di", req_id="s-1")
    assert again.call_id == sent[separate[0]]["replayed_as"]
    assert [len(shop.seen(tag)) for tag in ("keyed", "plain", "twice", "separate")] == [2, 2, 3, 4]


def test_only_a_write_needs_the_flag_and_a_failed_replay_can_be_replayed(fleet, shop, fail):
    fail("ed", "twin", 500)
    twin, read = fail("ed", "twin"), fail("ed", "read", 500, tool="orders.get", req_id="r-1")
    shop.script["read"].append((500, {}))
    sent, left_out = replay(fleet, "--user", "ed")
    assert list(sent) == [read] and "An identical call may have run" in left_out[twin]
    assert sent[read]["status"] == "error"
    [(second, outcome)] = replay(fleet, "--user", "ed")[0].items()
    assert (second, outcome["status"]) == (sent[read]["replayed_as"], "success")


def test_a_caller_who_succeeds_while_the_question_stands_is_not_doubled(fleet, shop, fail):
    command = [fleet.python, "-m", "reach_workers", "replay", fail("flo", "meanwhile")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=fleet.root, env=fleet.env, **pipes) as asking:
        assert "TOOL" in asking.stdout.readline()
        freeze(fleet.the_keeper.pid)  # so the audit does not know of the success when the answer comes
        try:
            assert fleet.bot.call("messages.send", {"tag": "meanwhile"}, user="flo").error is None
            print("y", file=asking.stdin, flush=True)
            with pytest.raises(subprocess.TimeoutExpired):
                asking.wait(1)
        finally:
            fleet.the_keeper.send_signal(signal.SIGCONT)
        assert "repeated with success" in asking.communicate()[0]
    assert len(shop.seen("meanwhile")) == 2


def test_a_caller_who_succeeds_while_earlier_calls_are_sent_is_not_doubled(fleet, shop, fail):
    slow, late = fail("hal", "slow", tool="orders.get"), fail("hal", "late")
    fleet.ledger("override", "orders.get", "root", paused=True)
    with ThreadPoolExecutor(1) as thread:
        try:
            replaying = thread.submit(replay, fleet, "--user", "hal")
            eventually(lambda: fleet.ledger("unended", {"orders.get"}), 60)
            assert fleet.bot.call("messages.send", {"tag": "late"}, user="hal").error is None
        finally:
            fleet.ledger("override", "orders.get", "root", paused=False)
        sent, left_out = replaying.result()
    assert len(shop.seen("late")) == 2
    assert list(sent) == [slow] and "repeated with success" in left_out[late]


def test_one_replay_is_not_taken_for_a_repeat_of_the_next(fleet, shop, fail):
    separate = [fail("ivy", "alike", 500, req_id=name) for name in ("i-1", "i-2")]
    assert list(replay(fleet, "--user", "ivy", "--even-if-it-ran")[0]) == separate


def test_a_write_whose_twin_has_not_ended_is_not_doubled(fleet, shop, fail):
    failed, other = fail("fay", "waits"), fail("fay", "another")
    fleet.ledger("override", "messages.send", "root", paused=True)
    try:
        twin = fleet.bot.call("messages.send", {"tag": "waits"}, user="fay", wait=0.2).call_id
        report = json.loads(fleet.run("replay", "--user", "fay", "--dry-run", "--json").stdout)
    finally:
        fleet.ledger("override", "messages.send", "root", paused=False)
    assert [each["call_id"] for each in report["replays"]] == [other]
    assert report["left_out"] == [
        {"call_id": failed, "reason": f"It was repeated as {twin}, which has not ended yet."}
    ]
    assert fleet.bot.wait(twin).status == "success"


def test_what_the_audit_does_not_hold_whole_or_on_its_own_is_never_sent(fleet, shop, fail):
    secret = fail("gus", "secret", tool="orders.get", text=f"It is {TOKEN}.")
    large = fail("gus", "large", text="x" * (2 << 20))
    shop.script["nested"].append((500, {}))
    nested = fleet.bot.call("look", {"tag": "nested"}, user="gus").data
    sent, left_out = replay(fleet, "--user", "gus", "--even-if-it-ran")
    assert not sent
    assert "in place of a secret" in left_out[secret] and "not kept" in left_out[large]
    assert "part of the call" in left_out[nested]


def test_todays_policy_decides_and_a_person_is_asked_again(fleet, shop):
    newcomer = fleet.client("newcomer")
    forbidden = newcomer.call("messages.send", {"tag": "granted"}, user="hal").call_id
    careful = newcomer.call(
        "messages.send", {"tag": "careful"}, user="hal", require_confirmation=True
    ).call_id
    cancelled = fleet.bot.call("orders.refund", {"tag": "cancelled"}, user="hal").call_id
    fleet.bot.cancel(cancelled)
    sent, left_out = replay(fleet, "--user", "hal")
    assert not sent and "Forbidden today" in left_out[forbidden] and "on purpose" in left_out[cancelled]

    fleet.write({"access.yaml": ACCESS % "messages.send"})
    eventually(lambda: fleet.ledger("catalog").agents["newcomer"].scopes)
    sent, _ = replay(fleet, forbidden, careful, cancelled)
    assert [each["status"] for each in sent.values()] == ["success", "need_approval", "need_approval"]
    assert [len(shop.seen(tag)) for tag in ("granted", "careful", "cancelled")] == [1, 0, 0]


def test_a_replay_that_was_recorded_but_left_no_trace_counts_as_possibly_run(fleet, shop, fail):
    call_id = fail("ida", "cut off")
    [row] = fleet.audit("call_id = ?", call_id)
    with AuditStore.open(fleet.settings) as store:
        assert store.replays.record(row, "root", "0" * 32, 0)
    assert "An earlier replay may have run" in replay(fleet, call_id)[1][call_id]
    assert replay(fleet, call_id, "--even-if-it-ran")[0][call_id]["replayed_as"] == "0" * 32
    assert len(shop.seen("cut off")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "Give a call's id"), (("nothing",), "no finished call"), (("--status", "success"), "Only calls")],
)
def test_a_mistake_is_explained(fleet, arguments, message):
    done = fleet.run("replay", *arguments, "--yes")
    assert done.returncode == 1 and message in done.stderr
