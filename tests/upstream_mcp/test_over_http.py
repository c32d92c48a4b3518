import sys

import pytest

from tests.support import manual
from tests.support.fleet import Fleet, eventually
from tests.support.programs import node_program
from tests.upstream_mcp.support import ACCESS, HERE, Listener, data, served


@pytest.fixture(scope="module")
def server():
    with Listener(lambda port: [sys.executable, HERE / "http_server.py", str(port)]) as server:
        server.start()
        yield server


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, server):
    example = manual.examples("how-to/mcp-upstreams.md", "yaml")[1]
    env = {"CRM_URL": f"http://127.0.0.1:{server.port}/mcp"}
    with Fleet(tmp_path_factory.mktemp("http"), {**ACCESS, "crm.yaml": example}, env) as fleet:
        fleet.write({".env": "CRM_TOKEN=the-right-token"}, ".")
        fleet.worker()
        served(fleet, "crm.customer")
        yield fleet


@pytest.fixture(scope="module")
def reach(fleet):
    return fleet.client()


def test_a_masked_result_of_the_newest_revision_breaks_no_advertised_schema(reach):
    assert data(reach.call("crm.customer", {})) == {"name": "Dana", "phone": "[masked]"}
    assert data(reach.call("crm.report", {}))["revision"] >= "2026"
    assert not any("outputSchema" in tool for tool in reach.tools(format="mcp"))


def test_a_result_of_megabytes_is_whole_and_summarised(reach):
    result = reach.call("crm.repeat", {"times": 1_000_000})
    assert data(result) == "ab " * 1_000_000
    assert len(result.for_model()) <= 4200


async def test_progress_is_forwarded(fleet):
    reports = []
    async with fleet.async_client() as reach:
        data(await reach.call("crm.work", {"seconds": 1}, on_progress=reports.append))
    assert [(each.progress, each.total, each.message) for each in reports] == [(1, 2, "half way")]


def test_cancellation_is_forwarded(reach):
    begun = data(reach.call("crm.report", {}))["begun"]
    call_id = reach.submit("crm.work", {"seconds": 60})
    eventually(lambda: data(reach.call("crm.report", {}))["begun"] > begun)
    reach.cancel(call_id)
    eventually(lambda: data(reach.call("crm.report", {}))["cancelled"])


@pytest.mark.parametrize(
    ("status", "kind", "executed"),
    [(401, "UpstreamError", "no"), (429, "RateLimited", "no"), (503, "UpstreamError", "unknown")],
)
def test_a_status_says_whether_a_write_ran(reach, status, kind, executed):
    data(reach.call("crm.fail_next", {"status": status}))
    result = reach.call("crm.work", {"seconds": 0})
    assert (result.error.type, result.executed, result.attempts) == (kind, executed, 1)
    assert f"HTTP {status}" in result.error.message


def test_a_read_is_retried(reach):
    data(reach.call("crm.fail_next", {"status": 503}))
    result = reach.call("crm.customer", {})
    assert (result.status, result.attempts) == ("success", 2)


def test_a_write_in_flight_is_unknown_and_one_that_found_no_server_has_not_run(server, reach):
    begun = data(reach.call("crm.report", {}))["begun"]
    call_id = reach.submit("crm.work", {"seconds": 60})
    eventually(lambda: data(reach.call("crm.report", {}))["begun"] > begun)
    server.stop()
    lost = reach.wait(call_id, timeout=30)
    assert (lost.error.type, lost.executed, lost.attempts) == ("UpstreamError", "unknown", 1)
    assert reach.call("crm.work", {"seconds": 0}).executed == "no"
    server.start()
    assert data(reach.call("crm.work", {"seconds": 0})) == "done"


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
def test_an_older_server_that_restarts_loses_no_later_call_and_repeats_no_write(
    fleet, reach, transport, path
):
    program = node_program("mcp-server-everything")
    with Listener(lambda port: ["env", f"PORT={port}", program, transport]) as server:
        server.start()
        url = f"http://127.0.0.1:{server.port}/{path}"
        fleet.write({f"{path}.yaml": f"upstreams: {{{path}: {{mcp: {{url: '{url}'}}}}}}"})
        served(fleet, f"{path}.echo")
        eventually(lambda: reach.call(f"{path}.echo", {"message": "one"}).data == "Echo: one")
        slow = {"duration": 60, "steps": 300}
        lost = reach.call(f"{path}.trigger-long-running-operation", slow, on_progress=lambda _: server.stop())
        assert (lost.error.type, lost.executed, lost.attempts) == ("UpstreamError", "unknown", 1)
        server.start()
        result = reach.call(f"{path}.echo", {"message": "two"})
        assert (data(result), result.attempts) == ("Echo: two", 1)
