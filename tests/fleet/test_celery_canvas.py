"""Delays, links, chains and chords, with the caller's own tasks on a stock worker, and workers that die."""

import os
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery, chord, group
from celery.exceptions import ChordError, TaskError

from tests.fleet.support import PATIENCE, let_time_pass, read, registry, write
from tests.fleet.test_celery import ending, task, tell
from tests.support.fleet import eventually, freeze

REGISTRY = registry(read("look"), write("pay"), agents={"reader": {"scopes": ["look"]}})
OWN_APP = """
from celery import Celery

app = Celery()

@app.task(name="tag_of")
def tag_of(envelope):
    return envelope["data"]["tag"]

@app.task(name="tags_of")
def tags_of(envelopes):
    return [each["data"]["tag"] for each in envelopes]

@app.task(name="arguments")
def arguments(tag):
    return {"tag": tag}

@app.task(name="on_error")
def on_error(task_id):
    return task_id
"""


def celery_app(fleet):
    return Celery(broker=fleet.url, backend=fleet.url, set_as_current=False)


@pytest.fixture(scope="module")
def stock_worker(shared_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.py").write_text(OWN_APP)
    env = os.environ | dict.fromkeys(("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"), shared_fleet.url)
    options = ["--pool", "solo", "--without-mingle", "--without-gossip"]
    command = [sys.executable, "-m", "celery", "-A", "own", "worker", *options]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
        yield
        process.kill()


@pytest.fixture
def app(fleet, stock_worker):
    with celery_app(fleet) as celery:
        yield celery


def tags(api):
    return [each.tag for each in api.log]


def test_countdown_and_eta_hold_a_task_back(app, api):
    sent = time.monotonic()
    first = task(app, "pay").apply_async(countdown=1)
    second = task(app, "pay").apply_async(eta=datetime.now(UTC) + timedelta(seconds=1))
    assert ending(first) == ending(second) == ("success", "yes")
    assert min(each.began for each in api.log) >= sent + 0.99


def test_a_link_gets_the_envelope(app):
    callback = app.signature("tag_of", task_id="linked")
    assert ending(task(app, "pay", {"tag": "x"}).apply_async(link=callback)) == ("success", "yes")
    assert app.AsyncResult("linked").get(PATIENCE) == "x"


def test_a_chain_passes_results_between_calls_and_own_tasks(app, api):
    pay = app.signature("reach.call", kwargs={"tool_name": "pay", "agent_id": "bot"}, queue="reach.pay")
    own = app.signature("tag_of") | app.signature("arguments")
    chain = task(app, "look", {"tag": "a"}) | own | pay | task(app, "look", {"tag": "b"})
    assert chain.delay().get(PATIENCE)["data"] == {"tag": "b"}
    assert tags(api) == ["a", "a", "b"]


def test_a_failed_call_stops_its_chain_and_runs_link_error(app, api):
    refused = task(app, "pay", agent_id="reader").set(task_id="refused")
    refused.link_error(app.signature("on_error", task_id="handler"))
    with pytest.raises(TaskError, match="Forbidden") as raised:
        (refused | task(app, "pay")).delay().get(PATIENCE)
    assert raised.value.args[1]["executed"] == "no"
    assert app.AsyncResult("handler").get(PATIENCE) == "refused"
    assert api.log == []


def test_a_chord_gathers_its_calls_in_order(app):
    header = [task(app, "look", {"tag": str(n), "sleep": (5 - n) / 50}) for n in range(5)]
    assert chord(header, app.signature("tags_of"), app=app).delay().get(PATIENCE) == list("01234")


def test_groups_and_chains_nest(app, api):
    def branch(tag):
        return task(app, "look", {"tag": "first"}) | task(app, "look", {"tag": tag})

    middle = group([branch("x"), branch("y")], app=app)
    flow = task(app, "pay", {"tag": "start"}) | middle | app.signature("tags_of")
    assert flow.delay().get(PATIENCE) == ["x", "y"]
    assert Counter(tags(api)) == {"start": 1, "first": 2, "x": 1, "y": 1}


def test_a_failed_call_fails_its_chord(app, api):
    header = [task(app, "look", {"tag": "x"}), task(app, "pay", agent_id="reader")]
    with pytest.raises((ChordError, TaskError), match="Forbidden"):
        chord(header, task(app, "pay"), app=app).delay().get(PATIENCE)
    assert tags(api) == ["x"]


def test_results_stay_out_of_the_workers_log(fleet, app):
    assert (task(app, "look", {"tag": "private"}) | app.signature("tag_of")).delay().get(
        PATIENCE
    ) == "private"
    assert "private" not in fleet.processes[0].log.read_text()


def test_a_chord_and_a_countdown_outlast_an_approval_and_every_worker(own_fleet, api):
    first = own_fleet.worker()
    with celery_app(own_fleet) as app:
        asking = task(app, "pay", {"tag": "asked"}, user_id="dana", require_confirmation=True)
        header = [asking.set(task_id="asking"), task(app, "look", {"tag": "looked"})]
        result = chord(header, task(app, "pay", {"tag": "last"}), app=app).delay()
        eventually(lambda: own_fleet.ledger("parked", "asking"))
        revoked = task(app, "pay", {"tag": "never"}).apply_async(countdown=86400)
        eventually(lambda: own_fleet.redis.exists(f"reach:eta:{revoked.id}"))
        tell(app, "revoke", revoked.id)
        assert ending(revoked) == ("Cancelled", "no")
        later = task(app, "pay", {"tag": "later"}).apply_async(countdown=2)
        eventually(lambda: own_fleet.redis.exists(f"reach:eta:{later.id}") or later.ready())
        first.kill()
        own_fleet.worker()
        assert not result.ready()
        own_fleet.ledger("decide", "asking", "dana", True)
        assert ending(result) == ending(later) == ("success", "yes")
    assert [tag for tag in tags(api) if tag not in ("looked", "later")] == ["asked", "last"]


def test_no_message_is_lost_with_a_worker_and_each_counts_as_work_for_a_pool(own_fleet, api):
    frozen = own_fleet.worker()
    eventually(lambda: own_fleet.redis.info("clients")["blocked_clients"])
    freeze(frozen.pid)  # it is still blocked in Redis, as the worker of a dead host would be
    with celery_app(own_fleet) as app:
        signatures = [task(app, "pay", {"tag": str(n)}, max_wait=PATIENCE) for n in range(600)]
        sent = [each.apply_async(priority=n % 2 * 9, ignore_result=True) for n, each in enumerate(signatures)]
        frozen.kill()
        assert own_fleet.tool_status("pay").released == len(sent)

        killed = own_fleet.spawn("worker")
        deadline = time.monotonic() + PATIENCE
        while not own_fleet.redis.exists("reach:messages", f"reach:done:{sent[0].id}"):
            assert time.monotonic() < deadline
            let_time_pass(0.001)
        killed.kill()
        own_fleet.worker()
        keys = [f"celery-task-meta-{each.id}" for each in sent]
        eventually(lambda: own_fleet.redis.exists(*keys) == len(sent), PATIENCE)
    finished = [each["call"]["call_id"] for each in own_fleet.events() if each["event"] == "finished"]
    assert sorted(finished) == sorted(each.id for each in sent)
    assert max(Counter(tags(api)).values()) == 1
