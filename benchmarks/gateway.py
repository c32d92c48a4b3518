"""Calls over HTTP and MCP, compared with FastMCP, and beside a 10 MB result: `python -m benchmarks.gateway`.

Each side has one tool that GETs a loopback API. The same client makes the load and checks every reply.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import msgspec
import psutil
import uvloop

from benchmarks.measure import measure_load
from benchmarks.plain_http import Connection, order, post_head
from reach_workers.devstack.system import free_port
from tests.mcp_server.support import BY_SDK, LEGACY, MODERN, request
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway

IN_FLIGHT = 32
# Every check is on. The limits are counted on each call, but are too high to hold any back.
REGISTRY = {
    "shop.yaml": """
        agents:
          bot: {scopes: ["orders.*"], acts_for: ["*"], concurrency: 1000}
        people:
          dana: {scopes: ["orders.*"]}
        upstreams:
          shop:
            base_url: ${BENCH_API}
            auth: {type: bearer, credential_env: BENCH_TOKEN}
        tools:
          - name: orders.get
            description: Look up one order.
            upstream: shop
            method: GET
            endpoint: /orders/{order_id}
            input_schema: {order_id: string}
            concurrency: 500
            rate_limit: 1000000/s
    """,
    "large.py": '''
        from reach_workers import tool

        ROWS = [{"id": number, "note": "x" * 180} for number in range(50_000)]

        @tool(name="orders.export", level="L1")
        async def export(count: int = 50_000):
            """Give 10 MB, or fewer rows."""
            return ROWS[:count]
    ''',
}


class HttpCaller:
    def __init__(self, port, headers, fields=None):
        self.port, self._head = port, post_head(port, "/v1/reach", headers)
        self._fields = {"user_id": "dana"} | (fields or {})

    async def call(self, connection, tool, arguments):
        """The data, or the summary that stands for it."""
        body = await connection.post(self._head, {"tool_name": tool, "arguments": arguments, **self._fields})
        envelope = msgspec.json.decode(body)
        assert envelope["status"] == "success", envelope
        return envelope["data"] or envelope["summary"]


class McpCaller:
    def __init__(self, port, headers, version, meta=None, tools=("orders.get", "orders.export")):
        self.port, self._requests, self._count = port, {}, 0
        for tool in tools:
            message, needed = request("tools/call", {"name": tool}, version=version, meta=meta)
            self._requests[tool] = message, post_head(port, "/mcp", needed | headers | {"Reach-User": "dana"})

    async def call(self, connection, tool, arguments):
        message, head = self._requests[tool]
        number = self._count = self._count + 1
        params = message["params"] | {"arguments": arguments}
        body = await connection.post(head, message | {"id": number, "params": params})
        reply = msgspec.json.decode(body if body.startswith(b"{") else body.rpartition(b"data:")[2])
        assert reply["id"] == number and not reply["result"].get("isError"), reply
        return reply["result"].get("structuredContent") or reply["result"]["content"][0]["text"]


async def get_order(caller, connection, number):
    order_id = f"SO-{number}"
    assert await caller.call(connection, "orders.get", {"order_id": order_id}) == order(order_id)


@asynccontextmanager
async def connections(port, servers, count):
    """As many to each of the server's processes, or one of them might sit idle."""
    held, deadline = {pid: [] for pid in servers}, time.monotonic() + 120
    while any(len(each) < count // len(servers) for each in held.values()):
        assert time.monotonic() < deadline, "the connections did not spread over the processes"
        connection = await Connection.open(port)
        connection.transport.write(
            b"\r\n"
        )  # the gateway accepts a connection only once it has sent something
        await asyncio.sleep(0.01)
        pid = next((pid for pid in servers if _has_accepted(pid, connection)), None)
        if pid and len(held[pid]) < count // len(servers):
            held[pid].append(connection)
        else:
            connection.transport.close()
    opened = [connection for each in held.values() for connection in each]
    yield list(opened)
    for connection in opened:
        connection.transport.close()


def _has_accepted(pid, connection):
    address = connection.transport.get_extra_info("sockname")
    return any(each.raddr == address for each in psutil.Process(pid).net_connections("tcp4"))


def serving_processes(pid, port, count):
    """The children that listen, or with one process the parent itself."""

    def listeners():
        children = psutil.Process(pid).children()
        found = [
            each.pid for each in children if any(c.laddr.port == port for c in each.net_connections("tcp4"))
        ]
        return len(found) == count and found

    return [pid] if count == 1 else eventually(listeners, 60)


async def load(caller, servers, pids, seconds):
    async with connections(caller.port, servers, IN_FLIGHT) as idle:

        async def call(number):
            connection = idle.pop()
            await get_order(caller, connection, number)
            idle.append(connection)

        await asyncio.gather(*map(call, range(IN_FLIGHT)))  # whatever starts on first use
        named = {f"server({number})": pid for number, pid in enumerate(servers, 1)}
        return await measure_load(call, IN_FLIGHT, seconds, named | pids)


async def beside_a_large_result(caller, servers):
    """Times small calls, one after another, while the same gateway and sandbox give 10 MB results."""
    async with connections(caller.port, servers[:1], 2) as (small, large):

        async def export():
            summary = await caller.call(large, "orders.export", {})
            assert len(summary) <= 4000 and "reach.read_result" in summary

        await export()
        alone = await _small_calls(caller, small, asyncio.create_task(asyncio.sleep(1)))
        exports = asyncio.create_task(_times(export, 10))
        beside = await _small_calls(caller, small, exports)
    return f"{statistics.median(exports.result()):.0f} ms; small calls beside it: {beside}; alone: {alone}"


async def _small_calls(caller, connection, until):
    async def one_row():
        assert "x" * 180 in str(await caller.call(connection, "orders.export", {"count": 1}))

    times = []
    while not until.done():
        times += await _times(one_row, 1)
    return f"median {statistics.median(times):.1f} ms, slowest {max(times):.0f} ms"


async def _times(action, count):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        await action()
        times.append((time.perf_counter() - began) * 1000)
    return times


@contextmanager
def server(port, *arguments, env=None):
    process = subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | (env or {}))
    try:
        eventually(
            lambda: any(each.laddr.port == port for each in psutil.Process(process.pid).net_connections()), 60
        )
        yield process
    finally:
        process.terminate()
        process.wait()


def report(name, caller, servers, pids, seconds):
    measured = uvloop.run(load(caller, servers, pids, seconds))
    print(f"{name}: {measured}", flush=True)
    return measured.calls_per_second


def measure_fastmcp(env, pids, seconds):
    port = free_port()
    options = f"--port {port} --workers 2 --loop uvloop --http httptools --no-access-log --log-level warning"
    options += " --no-proxy-headers --timeout-keep-alive 75 --timeout-worker-healthcheck 60"
    env = env | {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "WARNING"}
    with server(port, "uvicorn", "benchmarks.stock_fastmcp:app", *options.split(), env=env) as process:
        servers = serving_processes(process.pid, port, 2)
        return {
            version: report(f"FastMCP, {version}", McpCaller(port, {}, version), servers, pids, seconds)
            for version in (MODERN, LEGACY)
        }


def measure_reach(fleet, pids, seconds, processes):
    keeper, worker = fleet.keeper(), fleet.worker()
    gateway = Gateway(fleet, "--processes", str(processes))
    port, headers = gateway.port, gateway.headers()
    servers = serving_processes(gateway.process.pid, port, processes)
    pids = pids | {"redis": fleet.server.process.pid, "worker": worker.pid, "keeper": keeper.pid}
    callers = {"/v1/reach": HttpCaller(port, headers)}
    callers |= {f"MCP {version}": McpCaller(port, headers, version) for version in (MODERN, LEGACY)}
    callers |= {
        f"MCP {version} with a progress token": McpCaller(port, headers, version, {"progressToken": 1})
        for version in (MODERN, LEGACY)
    }
    callers |= {
        f"MCP {each}, left to the SDK": McpCaller(port, headers | BY_SDK, each) for each in (MODERN, LEGACY)
    }
    rates = {}
    for name, caller in callers.items():
        rates[name] = report(f"Reach, {name}", caller, servers, pids, seconds)
        print(f"  audit lag at the end: {fleet.ledger('status').audit_lag_seconds:.2f} s")
    for name in ("/v1/reach", f"MCP {MODERN}"):
        print(f"a 10 MB result over {name}: {uvloop.run(beside_a_large_result(callers[name], servers))}")
    return rates


def compare(seconds=8, processes=1):
    """Prints every figure, and returns the calls per second over HTTP, over MCP and of FastMCP."""
    port = free_port()
    env = {
        "BENCH_API": f"http://127.0.0.1:{port}",
        "BENCH_TOKEN": "a-secret-that-every-result-is-searched-for",
    }
    with server(port, "benchmarks.plain_http", str(port)) as api, tempfile.TemporaryDirectory() as folder:
        with Fleet(Path(folder), REGISTRY, env) as fleet:
            rates = measure_reach(fleet, {"api": api.pid}, seconds, processes)
        best = max(measure_fastmcp(env, {"api": api.pid}, seconds).values())
    for name, rate in rates.items():
        print(f"{name}: {rate / best:.2f}x FastMCP's better revision")
    return {"Reach, HTTP": rates["/v1/reach"], "Reach, MCP": rates[f"MCP {MODERN}"], "FastMCP": best}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--processes", type=int, default=1, help="of the gateway; FastMCP always has two")
    compare(**vars(parser.parse_args()))
