"""A call never starts after its deadline or after it was cancelled."""

import os
import signal
from contextlib import contextmanager

import pytest

from tests.fleet.support import PATIENCE, let_time_pass, outcome, read, registry, sandbox_pids, write
from tests.support.fleet import eventually, freeze

REGISTRY = registry(
    write("pay", concurrency=1),
    write("asks", approval_timeout_seconds=0.5),
    read("flaky", retry_policy={"backoff_seconds": 20}, circuit_breaker=False),
    read("steady"),
)


@contextmanager
def frozen(process):
    freeze(process.pid)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def assert_never_ran(bot, api):
    """A later call has gone the same way, so the earlier one has had its chance."""
    api.release()
    assert bot.call("pay", max_wait=PATIENCE).status == "success"
    assert api.seen("never") == []


@pytest.mark.parametrize("max_wait", [0, 0.3])
def test_a_call_expires_while_it_waits_on_a_limit(bot, api, max_wait):
    bot.submit("pay", {"hold": True})
    api.wait_for()
    result = bot.call("pay", {"tag": "never"}, max_wait=max_wait)
    assert outcome(result) == ("Expired", "no")
    assert "tool pay concurrency" in result.error.message
    assert_never_ran(bot, api)


def test_a_call_expires_on_its_way_to_a_worker(fleet, bot, api):
    assert bot.call("pay").status == "success"
    with frozen(fleet.processes[0]):
        call_id = bot.submit("pay", {"tag": "never"}, max_wait=0.1)
        let_time_pass(0.2)
    assert outcome(bot.wait(call_id, PATIENCE)) == ("Expired", "no")
    assert_never_ran(bot, api)


def test_a_call_expires_on_its_way_into_a_sandbox(fleet, bot, api):
    assert bot.call("pay").status == "success"
    sandboxes = sandbox_pids(fleet.processes[0])
    for pid in sandboxes:
        freeze(pid)
    call_id = bot.submit("pay", {"tag": "never"}, max_wait=0.3)
    let_time_pass(0.5)
    for pid in sandboxes:
        os.kill(pid, signal.SIGCONT)
    result = bot.wait(call_id, PATIENCE)
    assert (*outcome(result), result.attempts) == ("Expired", "no", 0)
    assert_never_ran(bot, api)


def test_a_call_expires_while_it_awaits_approval(fleet, bot, api):
    asked = bot.call("asks", {"tag": "never"}, user="dana", require_confirmation=True)
    assert outcome(bot.wait(asked.call_id, PATIENCE)) == ("Expired", "no")
    assert not fleet.ledger("decide", asked.call_id, "dana", True)[0]
    assert_never_ran(bot, api)


def test_a_retry_that_would_start_too_late_is_not_made(bot, api):
    api.script["x"] = [(503, {})]
    result = bot.call("flaky", {"tag": "x"}, max_wait=9)
    assert (result.error.type, result.attempts, len(api.log)) == ("UpstreamError", 1, 1)


def test_a_call_is_cancelled_while_it_awaits_approval(fleet, bot, api):
    asked = bot.call("pay", {"tag": "never"}, user="dana", require_confirmation=True)
    assert outcome(bot.cancel(asked.call_id)) == ("Cancelled", "no")
    assert not fleet.ledger("decide", asked.call_id, "dana", True)[0]
    assert_never_ran(bot, api)


def test_a_call_is_cancelled_while_it_waits_on_a_limit(bot, api):
    bot.submit("pay", {"hold": True})
    api.wait_for()
    assert outcome(bot.cancel(bot.submit("pay", {"tag": "never"}))) == ("Cancelled", "no")
    assert_never_ran(bot, api)


def test_a_call_is_cancelled_after_a_worker_took_its_message(fleet, bot, api):
    assert bot.call("pay").status == "success"
    with frozen(fleet.processes[0]):
        assert outcome(bot.cancel(bot.submit("pay", {"tag": "never"}))) == ("Cancelled", "no")
    assert_never_ran(bot, api)


def test_a_call_is_cancelled_between_attempts(fleet, bot, api):
    api.script["x"] = [(503, {})]
    call_id = bot.submit("flaky", {"tag": "x"}, max_wait=PATIENCE)
    eventually(lambda: fleet.events(call_id))
    result = bot.cancel(call_id)
    assert (*outcome(result), result.attempts) == ("Cancelled", "yes", 1)


def test_a_running_call_is_stopped_and_may_have_run(bot, api):
    call_id = bot.submit("pay", {"hold": True})
    api.wait_for()
    bot.cancel(call_id)
    assert outcome(bot.wait(call_id, PATIENCE)) == ("Cancelled", "unknown")


def test_cancelling_changes_neither_an_ended_call_nor_another_agents(fleet, bot, api):
    ended = bot.call("steady")
    assert bot.cancel(ended.call_id) == ended
    running = bot.submit("steady", {"tag": "x", "hold": True})
    api.wait_for("x")
    assert fleet.client("other").cancel(running).error.type == "NotFound"
    let_time_pass(0.3)
    api.release()
    assert bot.wait(running, PATIENCE).status == "success"
