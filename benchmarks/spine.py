"""Reach beside stock Celery, and the fleet's footprint: `python -m benchmarks.spine`."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks import stock_celery
from benchmarks.measure import async_median_ms, measure_load, median_ms, pss_mb
from reach_workers.devstack.redis_server import LocalRedis
from tests.support.fleet import Fleet, eventually

IN_FLIGHT = 32
# Every check is on. The limits are counted on each call, but are too high to hold any back.
REGISTRY = {
    "access.yaml": """
        roles:
          support: {scopes: ["bench.*"]}
        agents:
          bot: {roles: [support], acts_for: ["*"], concurrency: 1000}
        people:
          dana: {roles: [support]}
    """,
    "tools.py": '''
        import asyncio
        from reach_workers import tool

        CHECKS = dict(level="L1", secrets=["BENCH_TOKEN"], concurrency=500, rate_limit="1000000/s")

        @tool(name="bench.echo", **CHECKS)
        async def echo(text: str) -> dict:
            """Return the text."""
            return {"text": text}

        @tool(name="bench.write", **CHECKS | {"idempotent": False})
        async def write(text: str) -> dict:
            """Return the text. It is never run twice, so it takes no worker's offer."""
            return {"text": text}

        @tool(name="bench.wait", **CHECKS)
        async def wait(text: str) -> dict:
            """Return the text after 50 ms."""
            await asyncio.sleep(0.05)
            return {"text": text}
    '''
    + "".join(
        f'''
        @tool(name="bench.cold{number}", **CHECKS)
        async def cold{number}(text: str) -> dict:
            """Return the text."""
            return {{"text": text}}
    '''
        for number in range(5)
    ),
}


def check(result, number):
    assert result.data == {"text": f"hello {number}"}, result


def blocking_caller(reach, tool):
    return lambda number: check(reach.call(tool, {"text": f"hello {number}"}, user="dana"), number)


def async_caller(reach, tool):
    async def call(number):
        check(await reach.call(tool, {"text": f"hello {number}"}, user="dana"), number)

    return call


async def measure_async(fleet, pids, seconds):
    async with fleet.async_client() as reach:
        echo = async_caller(reach, "bench.echo")
        round_trip = await async_median_ms(echo)
        load = await measure_load(echo, IN_FLIGHT, seconds, pids)
        write = async_caller(reach, "bench.write")
        writes = await async_median_ms(write), await measure_load(write, IN_FLIGHT, seconds, pids)
        waiting = await measure_load(async_caller(reach, "bench.wait"), 200, seconds, pids)
    return round_trip, load, writes, waiting


def seconds_of(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def bytes_per_finished_call(fleet, call, count=3000):
    def settled_memory():
        eventually(lambda: fleet.redis.xlen("reach:events") == 0)
        info = fleet.redis.info("memory")
        return info["used_memory"] - info["mem_not_counted_for_evict"]

    before = settled_memory()
    for number in range(count):
        call(number)
    return (settled_memory() - before) / count


def report_footprint(fleet, worker):
    reach = fleet.client()
    echo = blocking_caller(reach, "bench.echo")
    echo(0)
    print(f"idle worker with one warm tool: {pss_mb(worker.pid):.0f} MB PSS")
    print(f"a finished call in Redis: {bytes_per_finished_call(fleet, echo):.0f} bytes")
    cold = [seconds_of(lambda n=n: blocking_caller(reach, f"bench.cold{n}")(0)) for n in range(5)]
    print(f"a cold sandbox answers in {statistics.median(cold) * 1000:.0f} ms")
    helps = [seconds_of(lambda: fleet.run("--help", check=True)) for _ in range(5)]
    print(f"reach --help: {statistics.median(helps) * 1000:.0f} ms")


def measure_reach(root, seconds):
    with Fleet(root, REGISTRY, {"BENCH_TOKEN": "a-secret-that-every-result-is-searched-for"}) as fleet:
        keeper, worker = fleet.keeper(), fleet.worker()
        report_footprint(fleet, worker)
        blocking = median_ms(blocking_caller(fleet.client(), "bench.echo"))
        pids = {"redis": fleet.server.process.pid, "worker": worker.pid, "keeper": keeper.pid}
        round_trip, load, writes, waiting = uvloop.run(measure_async(fleet, pids, seconds))
        print(f"audit lag at the end: {fleet.ledger('status').audit_lag_seconds:.2f} s")
    print(f"Reach, echo: {load}")
    print(f"Reach, round trip: {round_trip:.2f} ms (AsyncReach), {blocking:.2f} ms (Reach)")
    print(f"Reach, echo that is not idempotent: {writes[1]}; round trip {writes[0]:.2f} ms")
    print(f"Reach, 200 in flight on a 50 ms tool: {waiting}")
    return load, round_trip, blocking


def measure_stock(root, seconds):
    server = LocalRedis(root)
    url = server.start()
    try:
        figures = []
        for pool in stock_celery.POOLS:
            figures.append(stock_celery.measure(url, server.process.pid, pool, IN_FLIGHT, seconds))
            print(f"stock Celery, {pool}: {figures[-1][0]}; round trip {figures[-1][1]:.2f} ms")
    finally:
        server.stop()
    return max(load.calls_per_second for load, _ in figures), min(ms for _, ms in figures)


def compare(seconds=8):
    """Prints every figure, and returns the calls per second of both sides."""
    with tempfile.TemporaryDirectory() as folder:
        load, round_trip, blocking = measure_reach(Path(folder, "reach"), seconds)
        rate, quickest = measure_stock(Path(folder, "stock"), seconds)
    print(f"calls/s: {load.calls_per_second / rate:.1f}x the best stock pool")
    print(f"round trip: {round_trip / quickest:.2f}x (AsyncReach), {blocking / quickest:.2f}x (Reach)")
    return {"Reach, Python client": load.calls_per_second, "Stock Celery, best pool": rate}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    compare(parser.parse_args().seconds)
