"""Stock Celery, with no Reach code, calls tools and watches workers."""

import json
import threading
from base64 import b64encode
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from celery import Celery, group

from tests.fleet.support import PATIENCE, let_time_pass, read, registry, write
from tests.support.fleet import eventually

REGISTRY = registry(
    read("look"),
    write("pay", concurrency=1),
    write("enqueue", auth={"type": "bearer", "credential_env": "CELERY_BROKER_URL"}),
    agents={"reader": {"scopes": ["look"]}},
)
# Of a Celery app that shares the worker's environment.
ENV = {
    "CELERY_BROKER_URL": "memory://another-app",
    "CELERY_RESULT_BACKEND": "django-db",
    "CELERY_CONFIG_MODULE": "another_app.config",
    "CELERY_LOADER": "another_app.Loader",
}


@pytest.fixture
def app(fleet):
    with Celery(broker=fleet.url, backend=fleet.url, set_as_current=False) as celery:
        yield celery


def task(app, tool, arguments=None, **fields):
    request = {"tool_name": tool, "arguments": arguments or {}, "agent_id": "bot"} | fields
    return app.signature("reach.call", kwargs=request, queue=f"reach.{tool}")


def ending(result):
    envelope = result.get(PATIENCE)
    return envelope["error"]["type"] if envelope["error"] else envelope["status"], envelope["executed"]


def ask(app, command, *arguments):
    inspect = app.control.inspect(timeout=2, limit=1)
    [answer] = eventually(lambda: getattr(inspect, command)(*arguments), PATIENCE).values()
    return answer


def tell(app, command, *arguments, **options):
    ask(app, "ping")
    [reply] = getattr(app.control, command)(*arguments, reply=True, limit=1, timeout=PATIENCE, **options)
    return next(iter(reply.values()))


@pytest.mark.parametrize(
    "options",
    [{}, {"priority": 5}, {"priority": 9}, {"task_id": "any id/at all"}],
    ids=str,
)
def test_send_task_gets_the_envelope(app, options):
    request = {"tool_name": "look", "arguments": {"tag": "x"}, "agent_id": "bot"}
    envelope = app.send_task("reach.call", kwargs=request, queue="reach.look", **options).get(PATIENCE)
    assert (envelope["status"], envelope["data"], envelope["error"]) == ("success", {"tag": "x"}, None)


def test_a_uuid_as_a_task_id_stands_for_its_text(app):
    task(app, "look").apply_async(task_id=UUID(int=1))
    assert ending(app.AsyncResult(str(UUID(int=1)))) == ("success", "yes")


def test_another_celery_apps_queue_and_variables_are_left_alone(fleet, app, bot, api):
    app.send_task("another_app.work")
    assert bot.call("enqueue").status == "success"
    assert api.log[-1].headers["Authorization"] == f"Bearer {ENV['CELERY_BROKER_URL']}"
    ask(app, "ping")
    assert fleet.redis.llen("celery") == 1


@pytest.mark.parametrize("value", [Decimal("12.50"), date(2025, 3, 1), UUID(int=7)], ids=str)
def test_a_value_that_kombu_wraps_reaches_the_tool_as_from_our_client(app, value):
    assert task(app, "pay", {"tag": value}).delay().get(PATIENCE)["data"] == {"tag": str(value)}


@pytest.mark.parametrize(
    "value", [b"\xff", float("nan"), "\ud800", {"__type__": "decimal", "__value__": "much"}], ids=ascii
)
def test_a_value_that_json_cannot_hold_is_refused(app, value):
    assert ending(task(app, "pay", {"tag": value}).delay()) == ("ValidationError", "no")


@pytest.mark.parametrize("other", ['"plain"', '"__type__"'])
def test_a_long_decimal_from_another_language_keeps_its_digits(fleet, app, other):
    arguments = '{"tag": 1234567890.1234567891}'
    request = f'{{"tool_name": "pay", "agent_id": "bot", "arguments": {arguments}, "req_id": {other}}}'
    message = {
        "headers": {"task": "reach.call", "id": f"decimal-{len(other)}"},
        "body": b64encode(f"[[], {request}, null]".encode()).decode(),
        "content-type": "application/json",
    }
    fleet.redis.lpush("reach.pay", json.dumps(message))
    assert app.AsyncResult(message["headers"]["id"]).get(PATIENCE)["data"] == {"tag": "1234567890.1234567891"}


def test_message_protocol_1_is_read_too(app, api):
    app.conf.task_protocol = 1
    assert task(app, "pay", {"tag": "x"}).delay().get(PATIENCE)["data"] == {"tag": "x"}
    assert ending(task(app, "pay").apply_async(expires=-1)) == ("Expired", "no")
    assert ending(task(app, "pay").apply_async(serializer="pickle")) == ("ValidationError", "no")
    chain = task(app, "pay") | task(app, "pay") | task(app, "pay")
    assert ending(chain.delay()) == ("success", "yes")
    assert len(api.log) == 4


def test_a_large_result_comes_whole(app):
    assert task(app, "pay", {"tag": "x" * 200_000}).delay().get(PATIENCE)["data"] == {"tag": "x" * 200_000}


def test_a_task_may_hold_as_much_as_any_call_and_a_far_larger_one_is_not_decoded(app):
    assert ending(task(app, "pay", {"tag": "é" * 500_000}).delay()) == ("success", "yes")
    error = task(app, "pay", {"tag": "x" * 5_000_000}).delay().get(PATIENCE)["error"]
    assert (error["type"], "4 MiB" in error["message"]) == ("TooLarge", True)


def test_a_group_gets_its_results_in_order(app):
    envelopes = group([task(app, "look", {"tag": str(n)}) for n in range(30)], app=app)().get(PATIENCE)
    assert [each["data"]["tag"] for each in envelopes] == [str(n) for n in range(30)]


def test_policy_and_req_ids_apply(app, api):
    assert ending(task(app, "pay", agent_id="reader").delay()) == ("Forbidden", "no")
    assert ending(task(app, "pay", parent_approved=True).delay()) == ("ValidationError", "no")
    first, again = (task(app, "pay", req_id="once").delay().get(PATIENCE) for _ in range(2))
    assert (again, len(api.log)) == (first, 1)


def test_get_waits_through_an_approval(fleet, app):
    result = task(app, "pay", user_id="dana", require_confirmation=True).delay()
    eventually(lambda: fleet.ledger("parked", result.id))
    assert not result.ready()
    fleet.ledger("decide", result.id, "dana", True)
    assert ending(result) == ("success", "yes")


@pytest.mark.parametrize(
    "send",
    [
        lambda one: one().apply_async(args=[1, 2]),
        lambda one: one().apply_async(serializer="pickle"),
        lambda one: one().apply_async(compression="gzip"),
    ],
    ids=["args", "pickle", "gzip"],
)
def test_what_is_not_supported_gets_an_error_envelope(app, api, send):
    assert ending(send(lambda: task(app, "pay"))) == ("ValidationError", "no")
    assert api.log == []


def test_expires_and_revoke_go_through_the_ledger(fleet, app, api):
    running = task(app, "pay", {"hold": True}).delay()
    api.wait_for()
    assert ending(task(app, "pay").apply_async(expires=0.5)) == ("Expired", "no")
    assert ending(task(app, "pay").apply_async(expires=-1)) == ("Expired", "no")

    waiting = task(app, "pay").delay()
    eventually(lambda: fleet.tool_status("pay").waiting)
    tell(app, "revoke", [waiting.id, "not-sent-yet"])
    assert ending(waiting) == ("Cancelled", "no")
    eventually(lambda: fleet.redis.exists("reach:revoked:not-sent-yet"))
    assert ending(task(app, "pay").apply_async(task_id="not-sent-yet")) == ("Cancelled", "no")
    tell(app, "revoke", running.id, terminate=True)
    assert ending(running) == ("Cancelled", "unknown")
    assert len(api.log) == 1


def test_garbage_on_a_queue_harms_nothing(fleet, app, bot):
    ours = b'{"headers":{"task":"reach.run","lang":"py","id":"'
    unreadable = json.dumps({"headers": {"id": "bad-body"}, "body": "?", "content-type": "application/json"})
    for garbage in (
        b"",
        b"\xff\x00",
        b"[]",
        b"[" * 100_000,
        ours,
        ours + b'\xff"',
        ours + b'gone"',
        unreadable,
    ):
        for copies in (1, 3):
            fleet.redis.lpush("reach.look", *[garbage] * copies)
            assert bot.call("look").status == "success"
    assert ending(app.AsyncResult("bad-body")) == ("ValidationError", "no")


def test_inspect_shows_calls_but_not_their_arguments(app, bot, api):
    call_id = bot.submit("look", {"tag": "private", "hold": True})
    api.wait_for()
    active = ask(app, "active")
    assert [each["id"] for each in active] == [call_id]
    assert "private" not in repr(active)
    assert ask(app, "ping") == {"ok": "pong"}
    assert ask(app, "query_task", call_id)[call_id][0] == "active"
    assert ask(app, "registered") == ["reach.call"]
    assert ask(app, "stats")["pool"]["running"] == 1
    queues = {each["name"]: each for each in ask(app, "active_queues")}
    assert queues["reach.look"].keys() >= {"exclusive", "durable", "no_ack", "alias"}  # Flower needs them


def test_control_stops_and_resumes_a_queue_and_leaves_limits_to_reach(app, bot, api):
    assert "error" in tell(app, "rate_limit", "reach.call", "1/s")
    assert "ok" in tell(app, "cancel_consumer", "reach.look")
    eventually(lambda: "reach.look" not in repr(ask(app, "active_queues")))
    call_id = bot.submit("look")
    let_time_pass(0.3)
    assert api.log == []
    assert "ok" in tell(app, "add_consumer", "reach.look")
    assert bot.wait(call_id, PATIENCE).status == "success"


def test_events_tell_of_calls_but_not_their_arguments(app, bot):
    events = []
    tell(app, "enable_events")
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        listener = threading.Thread(target=receiver.capture, kwargs={"wakeup": False})
        listener.start()
        try:
            eventually(lambda: bot.call("look", {"tag": "private"}) and events)
            call_id = bot.call("look", {"tag": "private"}).call_id
            eventually(lambda: sum(each.get("uuid") == call_id for each in events) == 3)
            eventually(lambda: any(each.get("processed") for each in events))  # as Flower shows it
        finally:
            receiver.should_stop = True
            listener.join()
    kinds = {each["type"] for each in events if each.get("uuid") == call_id}
    assert kinds == {"task-received", "task-started", "task-succeeded"}
    assert "private" not in repr(events)
