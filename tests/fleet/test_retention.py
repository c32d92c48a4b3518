"""When memory is short, delivered data goes first. Data that is gone is an error through every interface."""

import pytest
from celery import Celery

from tests.fleet.support import PATIENCE, outcome, registry
from tests.mcp_server.support import rpc
from tests.support.fleet import eventually
from tests.support.gateway import Gateway

MEGABYTE = 1_000_000
REGISTRY = registry(
    python="""
    @tool(level="L1", timeout_seconds=90)
    async def text(size: int) -> str:
        "Returns this many characters."
        return "x" * size
    """
)


@pytest.fixture
def memory(fleet):
    """Sets Redis's memory, in megabytes."""
    yield lambda megabytes: fleet.redis.config_set("maxmemory", int(megabytes * MEGABYTE))
    fleet.redis.config_set("maxmemory", "1gb")


def finished(fleet, client):
    """The id of a call that has ended, and whose data nobody has fetched."""
    call_id = client.submit("text", {"size": MEGABYTE}, max_wait=PATIENCE)
    eventually(lambda: fleet.redis.exists(f"reach:done:{call_id}"), PATIENCE)
    return call_id


def test_results_that_pass_their_share_of_memory_still_wait_for_their_caller(fleet, bot, memory):
    memory(100)
    ids = [finished(fleet, bot) for _ in range(30)]
    delivered = bot.call("text", {"size": MEGABYTE}).call_id
    eventually(lambda: not fleet.redis.exists(f"reach:data:{delivered}"))
    assert outcome(bot.wait(delivered)) == ("Expired", "yes")
    assert [len(bot.wait(each).data) for each in ids] == [MEGABYTE] * 30


def test_data_that_is_gone_is_an_error_through_every_interface(fleet, bot, memory):
    gateway = Gateway(fleet)
    request = {"tool_name": "text", "arguments": {"size": MEGABYTE}, "agent_id": "bot", "req_id": "once"}
    with Celery(broker=fleet.url, backend=fleet.url, set_as_current=False) as app:
        call_id = app.send_task("reach.call", kwargs=request, queue="reach.text", ignore_result=True).id
        eventually(lambda: fleet.redis.exists(f"celery-task-meta-{call_id}"), PATIENCE)
        memory(2)
        eventually(lambda: fleet.redis.strlen(f"celery-task-meta-{call_id}") < MEGABYTE)
        memory(100)
        envelopes = [
            app.AsyncResult(call_id).get(PATIENCE),
            app.send_task("reach.call", kwargs=request, queue="reach.text").get(PATIENCE),
        ]
    results = [
        bot.wait(call_id),
        bot.call("text", {"size": MEGABYTE}, req_id="once"),
        gateway.client().wait(call_id),
    ]
    envelopes += [each.to_dict() for each in results]
    assert envelopes == [envelopes[-1]] * 5
    for each in results:
        assert (*outcome(each), each.error.retryable, each.data_expired) == ("Expired", "yes", False, True)
        assert "succeeded, but its result is no longer kept" in each.for_model()

    page = rpc(gateway, "tools/call", {"name": "reach.read_result", "arguments": {"call_id": call_id}})
    assert (page["isError"], page["_meta"]["error"]["type"], page["_meta"]["executed"]) == (
        True,
        "Expired",
        "yes",
    )
