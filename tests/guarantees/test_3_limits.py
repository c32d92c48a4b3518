"""Limits hold across the fleet, as the upstream sees them, and no caller starves another."""

import asyncio

import pytest

from reach_workers.catalog.definitions import Rate
from reach_workers.ledger import Ledger
from reach_workers.ledger.encoding import Owner
from tests.fleet.support import (
    AGENT,
    PATIENCE,
    call_all,
    let_time_pass,
    outcome,
    pointed_at,
    read,
    registry,
    upstream,
    write,
)
from tests.sandbox.upstream import Upstream, reply
from tests.support.fleet import Fleet, eventually
from tests.support.upstream import most_at_once, most_within

WORKERS = 3
REGISTRY = registry(
    *(read(name, upstream="open") for name in ("a", "b", "steered")),
    read("narrow", upstream="open", concurrency=3),
    read("paced", upstream="open", rate_limit="5/2s"),
    read("hourly", upstream="open", rate_limit=["100/s", "4/h"]),
    read("retried", upstream="open", rate_limit="2/h", retry_policy={"max_retries": 5}),
    read("per_user", upstream="open", user_rate_limit="2/h"),
    read("single", upstream="open", concurrency=1),
    read("short", upstream="open", concurrency=1, max_waiting=2),
    *(read(f"{name}.{letter}", upstream=name) for name in ("thin", "metered", "personal") for letter in "ab"),
    *(read(f"shared.{letter}", upstream="shared", concurrency=1) for letter in "ab"),
    upstreams={
        "open": upstream(),
        "thin": upstream(concurrency=3),
        "metered": upstream(rate_limit="4/h"),
        "personal": upstream(user_rate_limit="2/h"),
        "shared": upstream(concurrency=1),
    },
    agents={
        "thin": AGENT | {"concurrency": 3},
        "metered": AGENT | {"rate_limit": "4/h"},
        "personal": AGENT | {"user_rate_limit": "2/h"},
    },
)


async def cancel_all(fleet, results):
    ledger = Ledger(fleet.url)
    for each in reversed(results):
        await ledger.cancel(each.call_id, Owner())
    await ledger.close()


def spread(tools, count, arguments=None):
    return [(tools[n % len(tools)], arguments or {}) for n in range(count)]


@pytest.mark.parametrize(
    ("tools", "agent"),
    [(["narrow"], "bot"), (["thin.a", "thin.b"], "bot"), (["a", "b"], "thin")],
    ids=["tool", "upstream", "agent"],
)
def test_concurrency_is_reached_and_never_passed(fleet, api, tools, agent):
    held = call_all(fleet, spread(tools, 3, {"hold": True}), agent=agent, wait=0)
    api.wait_for(count=3)
    rest = call_all(fleet, spread(tools, 60, {"sleep": 0.01}), agent=agent, wait=0)
    let_time_pass(0.3)
    api.release()
    client = fleet.client(agent)
    assert {client.wait(each.call_id, PATIENCE).status for each in held + rest} == {"success"}
    assert (len(api.log), most_at_once(api.log)) == (63, 3)


@pytest.mark.parametrize(
    ("tools", "agent"),
    [(["hourly"], "bot"), (["metered.a", "metered.b"], "bot"), (["a", "b"], "metered")],
    ids=["tool", "upstream", "agent"],
)
def test_a_rate_limit_lets_exactly_its_count_through(fleet, api, tools, agent):
    results = call_all(fleet, spread(tools, 30), agent=agent, wait=0)
    api.wait_for(count=4)
    let_time_pass(0.5)
    refused = fleet.client(agent).call(tools[0], max_wait=PATIENCE)
    assert (*outcome(refused), len(api.log)) == ("RateLimited", "no", 4)
    assert refused.error.retry_after > 3000
    asyncio.run(cancel_all(fleet, results))


@pytest.mark.parametrize(
    ("tools", "agent"),
    [(["per_user"], "bot"), (["personal.a", "personal.b"], "bot"), (["a", "b"], "personal")],
    ids=["tool", "upstream", "agent"],
)
def test_each_user_has_a_rate_limit_of_their_own(fleet, api, tools, agent):
    users = ("dana", "omar", None)
    calls = [(*each, {"user": user}) for user in users for each in spread(tools, 6, {"tag": str(user)})]
    results = call_all(fleet, calls, agent=agent, wait=0)
    api.wait_for(count=6)
    let_time_pass(0.5)
    assert [len(api.seen(str(user))) for user in users] == [2, 2, 2]
    asyncio.run(cancel_all(fleet, results))


def test_calls_wait_for_their_rate(fleet, api):
    assert {each.status for each in call_all(fleet, spread(["paced"], 15))} == {"success"}
    # Half of the period is left for a request that a busy machine delays on its way.
    assert most_within(api.log, 1) <= 5
    assert api.log[-1].began - api.log[0].began > 3


def test_retries_count_against_the_rate(bot, api):
    api.script["x"] = [(503, {})] * 6
    result = bot.call("retried", {"tag": "x"})
    assert (result.error.type, result.attempts, len(api.log)) == ("UpstreamError", 2, 2)


def test_a_caller_may_have_only_so_many_calls_waiting(fleet, bot, api):
    bot.submit("short", {"hold": True})
    api.wait_for()
    calls = [*spread(["short"], 3), ("short", {}, {"user": "dana"})]
    endings = [outcome(each)[0] for each in call_all(fleet, calls, wait=0)]
    assert endings == ["pending", "pending", "Overloaded", "pending"]


def test_a_caller_with_10000_waiting_calls_does_not_starve_one_with_one(fleet, bot, api):
    bot.submit("single", {"hold": True})
    api.wait_for()
    flood = call_all(fleet, spread(["single"], 10_000, {"tag": "flood", "hold": True}), wait=0)
    assert fleet.tool_status("single").waiting == 10_000
    by_user, by_agent = bot.submit("single", user="dana"), fleet.client("other").submit("single")
    api.release()
    api.wait_for("flood")
    api.release()
    assert bot.wait(by_user, PATIENCE).status == "success"
    assert fleet.client("other").wait(by_agent, PATIENCE).status == "success"
    assert len(api.seen("flood")) <= 2
    asyncio.run(cancel_all(fleet, flood))


@pytest.mark.parametrize(("busy", "quiet"), ["ab", "ba"])
def test_tools_that_share_an_upstream_take_turns(fleet, bot, api, busy, quiet):
    for letter in "ab":
        assert bot.call(f"shared.{letter}").status == "success"
    api.reset()
    bot.submit(f"shared.{busy}", {"hold": True})
    api.wait_for()
    results = call_all(fleet, spread([f"shared.{busy}"], 60) + spread([f"shared.{quiet}"], 20), wait=0)
    api.release()
    assert {bot.wait(each.call_id, PATIENCE).status for each in results} == {"success"}
    assert most_at_once(api.log) == 1
    # One in two, but for a turn that a slow worker misses.
    assert [each.path for each in api.log[:46]].count(f"/shared.{quiet}") == 20


def test_a_tool_without_workers_does_not_block_its_neighbours(own_fleet, api):
    everything, bot = own_fleet.worker(), own_fleet.client("thin")
    assert bot.call("thin.a").status == "success"
    own_fleet.worker("--exclude", "thin.a")
    own_fleet.stop(everything)
    stuck = [bot.submit("thin.a", max_wait=PATIENCE) for _ in range(20)]
    assert {each.status for each in call_all(own_fleet, spread(["thin.b"], 30), agent="thin")} == {"success"}
    assert {outcome(bot.cancel(each)) for each in stuck} == {("Cancelled", "no")}


def test_an_operator_pauses_resumes_and_overrides_a_tool_for_the_whole_fleet(fleet, bot, api):
    fleet.ledger("override", "steered", "root", paused=True, concurrency=1)
    waiting = call_all(fleet, spread(["steered"], 4, {"hold": True}), wait=0)
    assert "paused" in bot.call("steered", max_wait=0.3).error.message
    assert (api.log, fleet.tool_status("steered").waiting) == ([], 4)

    fleet.ledger("override", "steered", "root", paused=False)
    api.wait_for()
    let_time_pass(0.3)
    assert (len(api.log), fleet.tool_status("steered").binding) == (1, "tool steered concurrency")
    fleet.ledger("override", "steered", "root", reset=True)
    api.wait_for(count=4)
    api.release()
    assert {bot.wait(each.call_id, PATIENCE).status for each in waiting} == {"success"}

    fleet.ledger("override", "steered", "root", rate_limit=(Rate(count=1, seconds=3600),))
    assert [outcome(bot.call("steered"))[0] for _ in range(2)] == ["success", "RateLimited"]


def test_calls_that_expire_on_a_paused_tool_leave_nothing_behind(fleet):
    fleet.ledger("override", "b", "root", paused=True)
    try:
        results = call_all(fleet, [("b", {}, {"user": f"user-{n}"}) for n in range(5)], max_wait=0.2)
        assert {outcome(each) for each in results} == {("Expired", "no")}
        assert eventually(lambda: not fleet.leftovers(), 5)
    finally:
        fleet.ledger("override", "b", "root", paused=False)


def token(seconds=3600):
    return reply({"access_token": "issued-token", "expires_in": seconds})


@pytest.fixture
def issuer():
    with Upstream() as server:
        server.answer = lambda _: token(seconds=0.001)
        yield server


@pytest.fixture
def signing_fleet(tmp_path, api, issuer):
    """`pay` has a warm sandbox with a stale token."""
    auth = {"type": "oauth2", "token_url": issuer.url, "client_id": "app", "credential_env": "KEY"}
    tools = write("pay", upstream="signed", rate_limit="1/10s"), read("ping", upstream="signed")
    files = pointed_at(api, registry(*tools, upstreams={"signed": upstream(auth=auth)}))
    with Fleet(tmp_path, files, {"KEY": "client-secret"}) as fleet:
        fleet.worker()
        assert fleet.client().call("ping", max_wait=PATIENCE).status == "success"
        api.reset()
        issuer.seen.clear()
        yield fleet


def test_waiting_for_a_token_does_not_use_up_max_wait(signing_fleet, api, issuer):
    issuer.answer = lambda _: let_time_pass(1.1) or token()
    result = signing_fleet.client().call("pay", max_wait=0)
    assert (*outcome(result), result.attempts, len(api.log)) == ("success", "yes", 1, 1)
