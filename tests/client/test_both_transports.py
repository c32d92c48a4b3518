"""One suite for both clients: straight to Redis, and through the gateway."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest

from reach_workers.client.formats import FORMATS
from reach_workers.errors import Denied
from tests.gateway.bank import new_tag
from tests.support.fleet import eventually


@pytest.fixture(params=["redis", "http"])
def target(request, bank):
    return bank.fleet if request.param == "redis" else bank


@pytest.fixture
def reach(target):
    with target.client() as client:
        yield client


def test_a_call_gives_the_envelope(reach):
    value = {"text": "物流\n\0", "big": 2**70, "none": None, "empty": [], "fraction": 0.1}
    req_id = new_tag()
    result = reach.call("py__echo", {"value": value}, user="dana", req_id=req_id, trace_id="t", step=2)
    assert (result.status, result.data, result.executed, result.attempts) == ("success", value, "yes", 1)
    assert (result.tool_name, result.req_id, result.trace_id) == ("py.echo", req_id, "t")
    assert reach.wait(result.call_id) == reach.cancel(result.call_id) == result


def test_python_values_with_one_json_form_are_sent(reach):
    result = reach.call("py.echo", {"value": (date(2026, 3, 1), Decimal("1.10"), {1: 2})})
    assert result.data == ["2026-03-01", "1.10", {"1": 2}]


def test_data_is_whole_and_the_models_view_bounded(reach):
    rows = [{"number": number} for number in range(30_000)]
    result = reach.call("py.echo", {"value": rows})
    assert result.data == reach.wait(result.call_id).data == rows and not result.truncated
    assert len(result.for_model()) <= 500


@pytest.mark.parametrize(
    ("tool", "arguments", "options", "expected"),
    [
        ("py.ecko", {}, {}, "NotFound"),
        ("bank.review", {}, {"user": "dana"}, "Forbidden"),
        ("py.steps", {"count": "many"}, {}, "ValidationError"),
        ("py.echo", '{"value": ', {}, "ValidationError"),
        ("py.echo", [1], {}, "ValidationError"),
        ("py.echo", {"value": float("nan")}, {}, "ValidationError"),
        ("py.echo", {"value": {1}}, {}, "ValidationError"),
        ("py.echo", {"value": "\ud800"}, {}, "ValidationError"),
        ("py.echo", {}, {"user": 7}, "ValidationError"),
        ("py.echo", {}, {"max_wait": -1}, "ValidationError"),
        ("py.echo", {"value": "x" * (1 << 20)}, {}, "TooLarge"),
        ("py.echo", {"value": json.loads("[" * 70 + "]" * 70)}, {}, "TooLarge"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_refusal_is_the_same_result_through_both(bank, tool, arguments, options, expected):
    clients = bank.fleet.client(), bank.client()
    results = [client.call(tool, arguments, **options) for client in clients]
    results += [client.wait(client.submit(tool, arguments, **options)) for client in clients]
    assert results[0].error.type == expected
    assert [(each.error, each.executed) for each in results] == [(results[0].error, "no")] * 4
    for result in results:
        [row] = bank.fleet.audit("call_id = ?", result.call_id)
        assert (row["agent_id"], row["tool_name"], row["error_type"]) == ("bot", tool, expected)


def test_a_req_id_runs_a_write_once(reach, bank):
    tag = new_tag()
    first, again = (reach.call("bank.note", {"tag": tag}, req_id=tag) for _ in range(2))
    assert first == again and len(bank.upstream.seen(tag)) == 1
    assert reach.call("bank.note", {"tag": "another"}, req_id=tag).error.type == "Conflict"


def test_a_slow_call_is_pending_and_can_be_awaited_or_cancelled(reach, bank):
    awaited, cancelled = ({"tag": new_tag(), "hold": True} for _ in range(2))
    result, call_id = reach.call("bank.note", awaited, wait=0.2), reach.submit("bank.note", cancelled)
    assert result.status == reach.wait(call_id, 0.1).status == "pending"
    assert reach.cancel(call_id).error.type == "Cancelled"
    bank.upstream.wait_for(awaited["tag"])
    bank.upstream.release()
    assert reach.wait(result.call_id).status == "success"


@pytest.mark.parametrize("call_id", ["unknown", "", "..", "a/b?c#d", "物流"])
def test_an_unknown_call_is_not_found(reach, call_id):
    result = reach.wait(call_id, 1)
    assert (result.error.type, result.executed) == ("NotFound", "unknown")


def test_progress_reaches_the_caller(reach):
    reports = []
    assert reach.call("py.steps", {"count": 2}, on_progress=reports.append).data == "done"
    assert [(each.progress, each.total) for each in reports] == [(1, 2), (2, 2)]
    call_id = reach.submit("py.steps", {"count": 1000})
    eventually(lambda: reach.wait(call_id, 0.4, on_progress=reports.append) and len(reports) > 2)
    reach.cancel(call_id)


def test_an_identical_call_joins_the_one_that_awaits_approval_and_no_agent_decides(reach):
    arguments = {"tag": new_tag()}
    first, again = (reach.call("bank.pay", arguments, user="dana") for _ in range(2))
    assert first.status == "need_approval" and first == again == reach.wait(first.call_id, 0.1)
    for attempt in (
        reach.approvals,
        lambda: reach.approve(first.call_id),
        lambda: reach.reject(first.call_id),
    ):
        with pytest.raises(Denied):
            attempt()


@pytest.mark.parametrize(
    "options",
    [{}, {"user": "vic"}, {"k": 2}, {"k": 0}, {"query": "send money & 物流", "k": 3}, {"group": "reach"}]
    + [{"format": each} for each in FORMATS],
    ids=str,
)
def test_tools_are_the_same_through_both(bank, options):
    tools = bank.client().tools(**options)
    assert tools == bank.fleet.client().tools(**options)
    assert tools or options == {"k": 0}


def openai(calls):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    calls = [{"id": f"c{at}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls}


def responses(calls):
    return [
        {"type": "function_call", "call_id": f"c{at}", "name": name, "arguments": json.dumps(arguments)}
        for at, (name, arguments) in enumerate(calls)
    ]


def anthropic(calls):
    blocks = [
        {"type": "tool_use", "id": f"c{at}", "name": name, "input": arguments}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": blocks}


def gemini(calls):
    return {
        "role": "model",
        "parts": [{"function_call": {"name": name, "args": args}} for name, args in calls],
    }


@pytest.mark.parametrize("message", [openai, responses, anthropic, gemini])
def test_a_providers_tool_calls_run_and_wait_for_a_person(reach, bank, message):
    dana, (paid, lent) = bank.client(person="dana"), (new_tag(), new_tag())
    mona = bank.client(person="mona")

    def ask(result):
        if result.tool_name == "bank.pay":
            return dana.approve(result.call_id)
        return mona.reject(result.call_id, "no more loans")

    calls = [("py__echo", {"value": "echoed"}), ("bank__pay", {"tag": paid}), ("bank__lend", {"tag": lent})]
    replies = json.dumps(reach.run_tool_calls(message([*calls, ("nope", {})]), user="dana", on_approval=ask))
    places = [replies.index(text) for text in ("echoed", paid, "no more loans", "NotFound")]
    assert places == sorted(places)
    assert [len(bank.upstream.seen(tag)) for tag in (paid, lent)] == [1, 0]
    declined = reach.run_tool_calls(message(calls[1:2]), user="dana", on_approval=lambda _: False)
    assert "reach.wait_result" in json.dumps(declined)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_a_forked_child_each_get_their_own_results(reach):
    def echo(value):
        return reach.call("py.echo", {"value": value}).data

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(echo, range(200))) == list(range(200))
    if not (child := os.fork()):
        try:
            os._exit(0 if echo("child") == "child" else 1)
        finally:
            os._exit(2)
    assert eventually(lambda: (ended := os.waitpid(child, os.WNOHANG))[0] and ended)[1] == 0
    assert echo("parent") == "parent"


async def test_the_async_client_serves_many_tasks(target):
    async with target.async_client() as reach:
        results = await asyncio.gather(*(reach.call("py.echo", {"value": value}) for value in range(200)))
    assert [result.data for result in results] == list(range(200))
