"""200 Python tools, each called once on one worker: `python -m benchmarks.cold_tools`.

It gives the time of each first call as the client sees it, and the memory of all the worker's processes.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.fleet import Fleet
from tests.support.processes import sandboxes_of

ACCESS = 'agents: {bot: {scopes: ["*"]}}'
TOOL = '''\
from reach_workers import tool


@tool(level="L1")
{define} add{number}(x: int) -> int:
    """Adds {number}."""
    return x + {number}
'''
SETTLE_SECONDS = 3


def megabytes(worker):
    """PSS, which counts a page that processes share once in all."""
    total, top = 0, psutil.Process(worker.pid)
    for process in [top, *top.children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=int, default=200)
    count = parser.parse_args().tools
    files = {
        f"add{number}.py": TOOL.format(number=number, define="async def" if number % 2 else "def")
        for number in range(count)
    }
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), files | {"bot.yaml": ACCESS}) as fleet:
        began = time.perf_counter()
        worker, reach = fleet.worker(), fleet.client()
        print(f"{count} tools, a file each: the worker is ready in {time.perf_counter() - began:.1f} s")
        print(f"before any call: {megabytes(worker):,.0f} MB")
        reach.tools()  # connects
        times = []
        for number in range(count):
            began = time.perf_counter()
            result = reach.call(f"add{number}", {"x": 1})
            times.append((time.perf_counter() - began) * 1000)
            assert result.data == 1 + number, result
        print(f"after the last call: {len(sandboxes_of(worker))} sandboxes, {megabytes(worker):,.0f} MB")
        time.sleep(SETTLE_SECONDS)
        print(f"{SETTLE_SECONDS} s later: {len(sandboxes_of(worker))} sandboxes, {megabytes(worker):,.0f} MB")
    median, high = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(f"a cold call: median {median:.0f} ms, 95th percentile {high:.0f} ms, slowest {max(times):.0f} ms")


if __name__ == "__main__":
    main()
