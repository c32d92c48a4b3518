"""More waiting clients than the usual limit on open files."""

import asyncio
import resource
from collections import Counter

import pytest

from tests.fleet.support import PATIENCE, outcome, pointed_at, registry, write
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.upstream import Upstream

CLIENTS = 1500


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    files = registry(write("pay", max_waiting=2 * CLIENTS))
    with Upstream() as api, Fleet(tmp_path_factory.mktemp("files"), pointed_at(api, files)) as fleet:
        fleet.worker()
        yield fleet, api
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def gateway_under(fleet, ulimit):
    script = fleet.root / "limited"
    script.write_text(f'#!/bin/sh\nulimit {ulimit}\nexec {Fleet.python} "$@"\n')
    script.chmod(0o700)
    fleet.python = str(script)
    return Gateway(fleet)


async def all_wait_at_once(gateway):
    fleet = gateway.fleet
    await asyncio.to_thread(fleet.ledger, "override", "pay", "test", paused=True)
    async with gateway.async_client() as reach, asyncio.timeout(2 * PATIENCE):
        calls = [asyncio.ensure_future(reach.call("pay", max_wait=600)) for _ in range(CLIENTS)]
        waiting = 0
        while waiting + sum(each.done() for each in calls) < CLIENTS:
            await asyncio.sleep(0.2)
            waiting = (await asyncio.to_thread(fleet.tool_status, "pay")).waiting
        await asyncio.to_thread(fleet.ledger, "override", "pay", "test", paused=False)
        return Counter(map(outcome, await asyncio.gather(*calls)))


def test_the_gateway_raises_its_soft_limit(site):
    gateway = gateway_under(site[0], "-Sn 1024")
    assert asyncio.run(all_wait_at_once(gateway)) == {("success", "yes"): CLIENTS}


def test_past_its_hard_limit_it_refuses_clearly(site):
    fleet, api = site
    api.reset()
    gateway = gateway_under(fleet, "-n 256")
    outcomes = asyncio.run(all_wait_at_once(gateway))
    assert outcomes.keys() == {("success", "yes"), ("Overloaded", "no")}
    assert outcomes["success", "yes"] == len(api.log)
    assert "gateway_full" in gateway.process.log.read_text()
