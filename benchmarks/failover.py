"""What waiting for a replica costs, and a deploy during long writes: `python -m benchmarks.failover`."""

import argparse
import signal
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import uvloop

from benchmarks.measure import measure_load
from benchmarks.spine import IN_FLIGHT, async_caller, running_fleet
from reach_workers.ledger import replicas
from tests.fleet.support import pointed_at, registry, write
from tests.support.fleet import Fleet, eventually
from tests.support.upstream import Upstream

TOOLS = ("bench.echo", "bench.write")
# Nothing in the product turns the wait off, so the fleet to compare with is kept from seeing its replica.
BLIND = """
from reach_workers.ledger import replicas
replicas._SILENT_SECONDS = 0
"""


def replicated_fleet(stack, root, waits):
    (root / "blind").mkdir(parents=True)
    (root / "blind" / "sitecustomize.py").write_text(BLIND)
    env = {} if waits else {"PYTHONPATH": str(root / "blind")}
    return stack.enter_context(running_fleet(root, workers=1, replica=True, env=env))


async def calls_per_second(fleet, pids, tool, waits, seconds):
    fleet.redis.config_resetstat()
    with patch.object(replicas, "_SILENT_SECONDS", replicas._SILENT_SECONDS if waits else 0):
        async with fleet.async_client() as reach:
            load = await measure_load(async_caller(reach, tool), IN_FLIGHT, seconds, pids)
    assert ("cmdstat_wait" in fleet.redis.info("commandstats")) == waits
    print(f"{tool}, {'waiting' if waits else 'not waiting'}: {load}")
    return load.calls_per_second


def compare(root, seconds, rounds):
    with ExitStack() as stack:
        fleets = {waits: replicated_fleet(stack, root / str(waits), waits) for waits in (True, False)}
        for tool in TOOLS:
            rates = {waits: [] for waits in fleets}
            for _ in range(rounds):
                for waits, (fleet, pids) in fleets.items():
                    rates[waits].append(uvloop.run(calls_per_second(fleet, pids, tool, waits, seconds)))
            waiting, not_waiting = (statistics.median(rates[waits]) for waits in (True, False))
            print(f"{tool}: {waiting:,.0f} against {not_waiting:,.0f} calls/s, {waiting / not_waiting:.0%}")


def deploy_during_writes(root, seconds):
    files = registry(write("pay", timeout_seconds=seconds + 60))
    with Upstream() as api, Fleet(root, pointed_at(api, files)) as fleet:
        bot, ids = fleet.client(), []
        for generation in range(3):
            earlier = list(fleet.processes)
            fleet.worker()
            for worker in earlier:
                worker.send_signal(signal.SIGTERM)
                eventually(lambda worker=worker: "worker_draining" in worker.log.read_text())
            ids += [bot.submit("pay", {"tag": f"{generation}-{n}", "sleep": seconds}) for n in range(3)]
            api.wait_for(count=len(ids))
        fleet.processes[-1].send_signal(signal.SIGTERM)
        succeeded = sum(bot.wait(each).status == "success" for each in ids)
        exits = [worker.wait(30) for worker in fleet.processes]
        print(f"{succeeded} of {len(ids)} writes succeeded in {len(api.log)} requests; exit statuses {exits}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--deploy", type=float, metavar="SECONDS", help="Deploy during writes of this length."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.deploy:
            deploy_during_writes(Path(folder), options.deploy)
        else:
            compare(Path(folder), options.seconds, options.rounds)
