"""Throughput with 1,000 connected users, and with one credential: `python -m benchmarks.connections`."""

import argparse
import secrets
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks.measure import closed_loop, measure_load
from benchmarks.plain_http import order
from reach_workers.devstack.system import free_port
from reach_workers.store import AuditStore
from reach_workers.store.connections import Connection, Tokens
from tests.support.fleet import Fleet

USERS, IN_FLIGHT, ROUNDS = 1000, 32, 3
REGISTRY = """\
agents:
  bot: {scopes: ["*"], acts_for: ["*"]}
upstreams:
  shared: {base_url: "${API}", auth: {type: bearer, credential_env: SHARED_TOKEN}}
  own: {base_url: "${API}", auth: {type: bearer, per_user: true}}
tools:
  - {name: shared.get, upstream: shared, endpoint: "/o/{id}", input_schema: {id: string}, concurrency: 100}
  - {name: own.get, upstream: own, endpoint: "/o/{id}", input_schema: {id: string}, concurrency: 100}
"""
# Each is a tool, and the number of users that its calls are spread over.
CASES = {
    "one shared credential, one user": ("shared.get", 1),
    f"one shared credential, {USERS:,} users": ("shared.get", USERS),
    f"{USERS:,} connected users": ("own.get", USERS),
}


def connect_users(fleet):
    provider = fleet.ledger("catalog").upstreams["own"].provider
    with AuditStore.open(fleet.settings) as store:
        for number in range(USERS):
            new = Connection(
                "own", f"user{number}", provider, frozenset({"bot"}), Tokens(secrets.token_urlsafe(32))
            )
            store.connections.add(new, "benchmark", keep_agents=False)


async def measure(fleet, pids, seconds):
    """The cases take turns, so that a change in the machine's speed meets them all."""
    async with fleet.async_client() as reach:

        def calling(tool, users):
            async def call(number):
                result = await reach.call(tool, {"id": str(number)}, user=f"user{number % users}")
                assert result.data == order(str(number)), result

            return call

        while await closed_loop(calling("own.get", USERS), IN_FLIGHT, 2) < USERS:
            pass  # until each user has made a first call
        loads = {name: [] for name in CASES}
        for _ in range(ROUNDS):
            for name, case in CASES.items():
                loads[name].append(await measure_load(calling(*case), IN_FLIGHT, seconds, pids))
    return loads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    seconds, port = parser.parse_args().seconds, free_port(0)
    api = subprocess.Popen([sys.executable, "-m", "benchmarks.plain_http", str(port)])
    env = {"API": f"http://127.0.0.1:{port}", "SHARED_TOKEN": secrets.token_urlsafe(32)}
    try:
        with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), {"r.yaml": REGISTRY}, env) as fleet:
            keeper, worker = fleet.keeper(), fleet.worker()
            connect_users(fleet)
            pids = {"redis": fleet.server.process.pid, "worker": worker.pid, "keeper": keeper.pid}
            loads = uvloop.run(measure(fleet, pids, seconds))
    finally:
        api.kill()
    rates = {name: statistics.median(load.calls_per_second for load in each) for name, each in loads.items()}
    *shared, connected = CASES
    for name, each in loads.items():
        print(f"{name}:", *each, sep="\n  ")
    for name in shared:
        print(f"{connected} against {name}: {rates[connected] / rates[name]:.0%}")


if __name__ == "__main__":
    main()
