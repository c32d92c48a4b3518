"""A worker's throughput with one tool and with 5,000: `python -m benchmarks.many_tools`."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.measure import measure_load
from benchmarks.plain_http import order
from reach_workers.devstack.system import free_port
from tests.support.fleet import Fleet

IN_FLIGHT = 32
HEAD = """\
agents:
  bot: {{scopes: ["*"]}}
upstreams:
  shop: {{base_url: "http://127.0.0.1:{port}"}}
tools:
"""
TOOL = """\
  - {{name: shop.get{number}, description: Look up an order., upstream: shop, method: GET, concurrency: 100,
     endpoint: "/orders/{{order_id}}", input_schema: {{order_id: string}}}}
"""


async def load(fleet, pids, tools_called, seconds):
    async with fleet.async_client() as reach:

        async def call(number):
            result = await reach.call(f"shop.get{number * 7 % tools_called}", {"order_id": str(number)})
            assert result.data == order(str(number)), result

        # Each tool's first call compiles its checks.
        for first in range(0, tools_called, 100):
            await asyncio.gather(*map(call, range(first, min(first + 100, tools_called))))
        return await measure_load(call, IN_FLIGHT, seconds, pids)


def measure(port, served, called, seconds):
    registry = HEAD.format(port=port) + "".join(TOOL.format(number=number) for number in range(served))
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), {"shop.yaml": registry}) as fleet:
        began = time.perf_counter()
        keeper, worker = fleet.keeper(), fleet.worker()
        print(f"{served:,} tools: the worker is ready in {time.perf_counter() - began:.1f} s")
        pids = {"redis": fleet.server.process.pid, "worker": worker.pid, "keeper": keeper.pid}
        loads = [uvloop.run(load(fleet, pids, count, seconds)) for count in called]
    for count, each in zip(called, loads, strict=True):
        print(f"  calls spread over {count:,}: {each}")
    return [each.calls_per_second for each in loads]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    seconds, port = parser.parse_args().seconds, free_port(0)
    api = subprocess.Popen([sys.executable, "-m", "benchmarks.plain_http", str(port)])
    try:
        (alone,) = measure(port, 1, [1], seconds)
        rates = measure(port, 5000, [1, 20, 5000], seconds)
    finally:
        api.kill()
    print("share of the one-tool rate:", ", ".join(f"{rate / alone:.0%}" for rate in rates))


if __name__ == "__main__":
    main()
