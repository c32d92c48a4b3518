"""The official suite, against tools that run on a real fleet."""

import asyncio
import json
import re
from fnmatch import fnmatch

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import RawTestServer

from tests.mcp_server.conformance_registry import REGISTRY
from tests.mcp_server.support import LEGACY, MODERN, rpc
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.programs import REPOSITORY, need, node_program

# The manual's tables are the only excuses: scenarios, and single checks of scenarios that do apply.
_TABLES = (REPOSITORY / "docs" / "reference/mcp.md").read_text().partition("## Conformance")[2]
EXCUSED = [
    name for cell in re.findall(r"^\|([^|]*)\|", _TABLES, re.M) for name in re.findall(r"`(.*?)`", cell)
]
# The suite allows these only a few hundred milliseconds, which is no time to start a sandbox.
WARM = {"greet": {"name": "a"}, "slow_compute": {"seconds": 0}}
WARM |= {"test_logging_tool": {}, "test_streaming_elicitation": {}}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("conformance"), REGISTRY) as fleet:
        fleet.worker()
        gateway = Gateway(fleet)
        for name, arguments in WARM.items():
            assert not rpc(gateway, "tools/call", {"name": name, "arguments": arguments})["isError"]
        rpc(gateway, "tools/list")
        yield gateway


@pytest.fixture
async def url(gateway):
    """A proxy that adds the key, which the suite cannot send."""

    async def forward(request):
        headers = [*request.headers.items(), *gateway.headers().items()]
        target = gateway.url + request.path_qs
        async with http.request(request.method, target, headers=headers, data=await request.read()) as reply:
            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            return response

    async with (
        ClientSession(skip_auto_headers=["Accept", "Content-Type"]) as http,
        RawTestServer(forward) as proxy,
    ):
        yield str(proxy.make_url("/mcp"))


def is_excused(name):
    return any(fnmatch(name, pattern) for pattern in EXCUSED)


@pytest.mark.parametrize(("revision", "applicable"), [(LEGACY, 14), (MODERN, 21)])
async def test_every_scenario_that_applies_to_a_tools_server_passes(url, tmp_path, revision, applicable):
    arguments = ["server", "--url", url, "--requirements", revision, "--output-dir", tmp_path]
    suite = await asyncio.create_subprocess_exec(need("node24"), node_program("conformance"), *arguments)
    await suite.wait()

    scenarios = {
        re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", path.parent.name)[1]: json.loads(path.read_text())
        for path in tmp_path.glob("*/checks.json")
    }
    scenarios = {name: checks for name, checks in scenarios.items() if not is_excused(name)}
    faults = [
        (name, check["id"], check.get("errorMessage"))
        for name, checks in scenarios.items()
        for check in checks
        if check["status"] in ("FAILURE", "WARNING") and not is_excused(check["id"])
    ]
    assert not faults
    passed = [
        name for name, checks in scenarios.items() if any(each["status"] == "SUCCESS" for each in checks)
    ]
    assert len(passed) == len(scenarios) == applicable, sorted(passed)
