"""Fixtures and registries for the tests of a whole fleet.

A module states its `REGISTRY`, where @API@ is the upstream's address, and perhaps `WORKERS` and `ENV`.
"""

import asyncio
import json
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.fleet import Fleet, eventually
from tests.support.processes import sandboxes_of
from tests.support.proxy import Proxy
from tests.support.upstream import Upstream

PATIENCE = 90  # far more than anything here needs, on however busy a machine
AGENT = {"scopes": ["*"], "acts_for": ["*"], "auto_approve": ["*"]}
_ARGUMENTS = {"tag": "string", "sleep": "number", "hold": "boolean", "echo": "boolean"}
_IMPORTS = "import asyncio, os, time\nfrom reach_workers import Context, ToolError, tool\n"


def read(name, **fields):
    """An HTTP tool, whose requests arrive at /NAME."""
    endpoint = f"/{name}" if "upstream" in fields else f"http://@API@/{name}"
    schema = {argument: {"type": kind} for argument, kind in _ARGUMENTS.items()}
    tool = {"name": name, "description": name, "method": "GET", "endpoint": endpoint, "input_schema": schema}
    return tool | {"timeout_seconds": PATIENCE} | fields


def write(name, **fields):
    return read(name, method="POST", **fields)


def upstream(**fields):
    return {"base_url": "http://@API@"} | fields


def registry(*tools, python=None, agents=None, **sections):
    document = {"tools": tools, "agents": {"bot": AGENT, "other": AGENT} | (agents or {})} | sections
    files = {"registry.yaml": json.dumps(document, indent=1)}
    return files | ({"tools.py": _IMPORTS + textwrap.dedent(python)} if python else {})


def pointed_at(api, files):
    return {name: text.replace("@API@", api.address) for name, text in files.items()}


def outcome(result):
    """How a call ended, as (error type or status, executed)."""
    return result.error.type if result.error else result.status, result.executed


def call_all(fleet, calls, **options):
    """Makes the calls at once. Each is (tool, arguments), and perhaps its own options, among them `agent`."""

    async def run():
        clients = {}

        def call(tool, arguments, own=None):
            own = {"max_wait": PATIENCE} | options | (own or {})
            if (agent := own.pop("agent", "bot")) not in clients:
                clients[agent] = fleet.async_client(agent)
            return clients[agent].call(tool, arguments, **own)

        return await asyncio.gather(*(call(*each) for each in calls))

    return asyncio.run(run())


def sandbox_pids(worker):
    return [each.pid for each in sandboxes_of(worker)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def assert_settled(fleet):
    with suppress(AssertionError):
        eventually(lambda: not fleet.leftovers())
    assert not (left := fleet.leftovers()), left


def let_time_pass(seconds):
    """For showing that something does not happen; a slow machine can only make it pass."""
    time.sleep(seconds)


@pytest.fixture(scope="module")
def shared_api():
    with Upstream() as server:
        yield server


@pytest.fixture
def api(shared_api):
    shared_api.reset()
    return shared_api


@pytest.fixture(scope="module")
def shared_fleet(request, tmp_path_factory, shared_api):
    module = request.module
    files = pointed_at(shared_api, module.REGISTRY)
    with Fleet(tmp_path_factory.mktemp("fleet"), files, getattr(module, "ENV", None)) as fleet:
        fleet.workers(getattr(module, "WORKERS", 1))
        yield fleet


@pytest.fixture
def fleet(shared_fleet, api):
    yield shared_fleet
    api.release()
    assert_settled(shared_fleet)


@pytest.fixture
def bot(fleet):
    with fleet.client() as client:
        yield client


@pytest.fixture
def own_fleet(request, tmp_path, api):
    """Without workers, for a test that kills or changes things."""
    with Fleet(tmp_path, pointed_at(api, request.module.REGISTRY)) as fleet:
        yield fleet
        api.release()
        assert_settled(fleet)


@pytest.fixture
def proxy(own_fleet):
    with Proxy(own_fleet.url) as between:
        yield between
        assert_settled(own_fleet)
