"""The headline: three kinds of call on three workers, beside stock Celery. `python -m benchmarks.spine`"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from benchmarks import stock_celery
from benchmarks.measure import async_median_ms, measure_load, median_ms, pss_mb
from reach_workers.devstack.redis_server import LocalRedis
from tests.support.fleet import Fleet, eventually

IN_FLIGHT, WORKERS, USERS = 32, 3, 500
ROWS = {"bench.echo": "async def read", "bench.write": "write with a req_id", "bench.plain": "plain def read"}
SECRETS = {"BENCH_TOKEN": "a-secret-that-every-result-is-searched-for"}
# Every check is on. The limits are counted on each call, but are too high to hold any back.
REGISTRY = {
    "access.yaml": """
        roles:
          support: {scopes: ["bench.*"]}
        agents:
          bot: {roles: [support], acts_for: ["*"], concurrency: 1000, auto_approve: [bench.write]}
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

        @tool(name="bench.write", **CHECKS | {"level": "L2", "rate_limit": [], "user_rate_limit": "1000/s"})
        async def write(text: str) -> dict:
            """Return the text, and never run twice."""
            return {"text": text}

        @tool(name="bench.plain", **CHECKS)
        def plain(text: str) -> dict:
            """Return the text."""
            return {"text": text}

        @tool(name="bench.wait", **CHECKS)
        async def wait(text: str) -> dict:
            """Return the text after 50 ms."""
            await asyncio.sleep(0.05)
            return {"text": text}
    ''',
}


def request(tool, number):
    arguments = {"text": f"hello {number}"}
    if tool == "bench.write":
        return arguments, {"user": f"user-{number % USERS}", "req_id": f"{number}-{time.monotonic_ns()}"}
    return arguments, {"user": "dana"}


def blocking_caller(reach, tool):
    def call(number):
        arguments, who = request(tool, number)
        assert (result := reach.call(tool, arguments, **who)).data == arguments, result

    return call


def async_caller(reach, tool):
    async def call(number):
        arguments, who = request(tool, number)
        assert (result := await reach.call(tool, arguments, **who)).data == arguments, result

    return call


@contextmanager
def running_fleet(root, workers=WORKERS, redis_args=(), replica=False, env=None):
    """Gives the fleet, and the ids of its processes by kind."""
    with ExitStack() as stack:
        arguments = ["--repl-diskless-sync-delay", "0", *redis_args]
        fleet = stack.enter_context(Fleet(root, REGISTRY, SECRETS | (env or {}), arguments))
        pids = {"redis": fleet.server.process.pid}
        if replica:
            primary = urlsplit(fleet.url)
            follow = ["--replicaof", "127.0.0.1", str(primary.port), "--masterauth", primary.password]
            (server := LocalRedis(root / "replica", *follow)).start()
            stack.callback(server.stop)
            eventually(lambda: "online" in str(fleet.redis.info("replication")))
            pids["replica"] = server.process.pid
        pids["keeper"] = fleet.keeper().pid
        yield fleet, pids | {"worker": [each.pid for each in fleet.workers(workers)]}


async def measure_row(fleet, pids, tool, seconds):
    async with fleet.async_client() as reach:
        call = async_caller(reach, tool)
        round_trip = await async_median_ms(call)
        return await measure_load(call, IN_FLIGHT, seconds, pids), round_trip


def measure_reach(root, seconds, tools=ROWS, title="Reach", **options):
    """Per tool: its calls per second, and its round trips with `AsyncReach` and with `Reach`."""
    rows = {}
    with running_fleet(root, **options) as (fleet, pids):
        for tool in tools:
            blocking = median_ms(blocking_caller(fleet.client(), tool))
            load, round_trip = uvloop.run(measure_row(fleet, pids, tool, seconds))
            lag = fleet.ledger("status").audit_lag_seconds
            trips = f"{round_trip:.3f} ms (AsyncReach), {blocking:.3f} ms (Reach)"
            print(f"{title}, {ROWS[tool]}: {load}; round trip {trips}; audit lag {lag:.2f} s")
            rows[tool] = load.calls_per_second, round_trip, blocking
    return rows


def measure_stock(root, seconds):
    """The most calls per second and the shortest round trip, of any pool with one worker or with three."""
    server = LocalRedis(root)
    url, figures = server.start(), []
    try:
        for pool, workers in [("solo", 1), *((pool, WORKERS) for pool in stock_celery.POOLS)]:
            load, ms = stock_celery.measure(url, server.process.pid, pool, workers, IN_FLIGHT, seconds)
            print(f"stock Celery, {workers} x {pool}: {load}; round trip {ms:.3f} ms")
            figures.append((load.calls_per_second, ms))
    finally:
        server.stop()
    return max(rate for rate, _ in figures), min(ms for _, ms in figures)


def compare(seconds=5, durable=True):
    """Prints every figure, and returns the calls per second of both sides."""
    setups = {"Reach": {}}
    if durable:
        setups["with appendfsync always"] = {"redis_args": ["--appendfsync", "always"]}
        setups["with a replica"] = {"replica": True}
    with tempfile.TemporaryDirectory() as folder:
        measured = {
            title: measure_reach(Path(folder, str(number)), seconds, title=title, **options)
            for number, (title, options) in enumerate(setups.items())
        }
        stock, quickest = measure_stock(Path(folder, "stock"), seconds)
    for title, rows in measured.items():
        for tool, (rate, *trips) in rows.items():
            trip = "round trip {:.2f}x (AsyncReach), {:.2f}x (Reach)".format(*(ms / quickest for ms in trips))
            print(f"{title}, {ROWS[tool]}: {rate / stock:.1f}x stock's calls/s; {trip}")
    rates = {f"Reach, {ROWS[tool]}": figures[0] for tool, figures in measured["Reach"].items()}
    return rates | {"Stock Celery, best pool": stock}


def bytes_per_finished_call(fleet, call, count=3000):
    def settled_memory():
        eventually(lambda: fleet.redis.xlen("reach:events") == 0)
        info = fleet.redis.info("memory")
        return info["used_memory"] - info["mem_not_counted_for_evict"]

    before = settled_memory()
    for number in range(count):
        call(number)
    return (settled_memory() - before) / count


def report_footprint(root, seconds):
    async def many_waiting():
        async with fleet.async_client() as reach:
            return await measure_load(async_caller(reach, "bench.wait"), 200, seconds, pids)

    def help_ms():
        began = time.perf_counter()
        fleet.run("--help", check=True)
        return (time.perf_counter() - began) * 1000

    with running_fleet(root, workers=1) as (fleet, pids):
        echo = blocking_caller(fleet.client(), "bench.echo")
        echo(0)
        print(f"idle worker with one warm tool: {pss_mb(pids['worker'][0]):.0f} MB PSS")
        print(f"a finished call in Redis: {bytes_per_finished_call(fleet, echo):.0f} bytes")
        print(f"reach --help: {statistics.median(help_ms() for _ in range(5)):.0f} ms")
        print(f"200 in flight on a 50 ms tool: {uvloop.run(many_waiting())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--quick", action="store_true", help="Leave out appendfsync always and the replica.")
    parser.add_argument("--footprint", action="store_true", help="Measure one worker's memory instead.")
    options = parser.parse_args()
    if options.footprint:
        with tempfile.TemporaryDirectory() as folder:
            report_footprint(Path(folder), options.seconds)
    else:
        compare(options.seconds, not options.quick)
