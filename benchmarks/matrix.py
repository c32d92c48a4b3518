"""Every kind of tool by every way of calling, at several sizes: `python -m benchmarks.matrix`.

Each cell is the median time of calls made one after another, in milliseconds.
"""

import asyncio
import json
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import uvloop
from celery import Celery

from benchmarks.gateway import HttpCaller, McpCaller, server
from benchmarks.measure import Meter
from benchmarks.plain_http import Connection
from reach_workers.devstack.system import free_port
from tests.mcp_server.support import MODERN
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway

CELL_SECONDS = 0.7
WAITING_CALLS, WAITING_USERS = 100_000, 1000
ORDER = {"order_id": "SO-1"}
CASES = {
    "`async def`": ("echo", {"text": "x" * 100}),
    "plain `def`": ("plain", {"text": "x" * 100}),
    "HTTP": ("orders.get", ORDER),
    "OpenAPI": ("api.getOrder", ORDER),
    "SQL": ("db.query", {"query": "SELECT id, name FROM people WHERE id = 1"}),
    "MCP server": ("clock.get_current_time", {"timezone": "UTC"}),
    "nested": ("nested", {"text": "x" * 100}),
    "10 KB result": ("rows", {"count": 50}),
    "1 MB result": ("rows", {"count": 5000}),
    "10 MB result": ("rows", {"count": 50_000}),
    "1 MB argument": ("length", {"text": "x" * 1_000_000}),
}
OPERATION = {
    "operationId": "getOrder",
    "parameters": [{"name": "order_id", "in": "path", "required": True, "schema": {"type": "string"}}],
}
REGISTRY = {
    "specs/api.json": json.dumps({"openapi": "3.1.0", "paths": {"/orders/{order_id}": {"get": OPERATION}}}),
    "registry.yaml": f"""
        agents:
          bot: {{scopes: ["*"], acts_for: ["*"]}}
        upstreams:
          shop: {{base_url: "${{BENCH_API}}"}}
          api: {{base_url: "${{BENCH_API}}", openapi: specs/api.json}}
          db: {{sql: {{credential_env: BENCH_DB, tables: [people]}}}}
          clock:
            mcp: {{command: ["{Path(sys.executable).with_name("mcp-server-time")}"]}}
            overrides: {{"*": {{level: L1}}}}
        tools:
          - {{name: orders.get, description: Look up an order., upstream: shop, method: GET,
             endpoint: "/orders/{{order_id}}", input_schema: {{order_id: string}}}}
    """,
    "tools.py": """
        from reach_workers import Context, tool

        ROWS = [{"id": number, "note": "x" * 180} for number in range(50_000)]

        @tool(level="L1", concurrency=200)
        async def echo(text: str):
            return {"text": text}

        @tool(level="L1")
        def plain(text: str):
            return {"text": text}

        @tool(level="L1", calls=["echo"])
        async def nested(ctx: Context, text: str):
            return (await ctx.call("echo", {"text": text})).data

        @tool(level="L1")
        async def rows(count: int):
            return ROWS[:count]

        @tool(level="L1")
        async def length(text: str):
            return {"length": len(text)}
    """,
}


def succeeded(status):
    assert status == "success", status


def open_callers(fleet, gateway, run):
    """Each way of calling, as a blocking function of a tool and its arguments."""
    reach, async_reach = fleet.client(), fleet.async_client()
    celery = Celery(broker=fleet.url, backend=fleet.url, set_as_current=False)
    connection = run(Connection.open(gateway.port))
    http = HttpCaller(gateway.port, gateway.headers())
    mcp = McpCaller(gateway.port, gateway.headers(), MODERN, tools=[tool for tool, _ in CASES.values()])

    def send_task(tool, arguments):
        request = {"tool_name": tool, "arguments": arguments, "agent_id": "bot"}
        succeeded(celery.send_task("reach.call", kwargs=request, queue=f"reach.{tool}").get(60)["status"])

    def command(tool, arguments):
        fleet.run("call", tool, "-", "--agent", "bot", "--json", input=json.dumps(arguments), check=True)

    return {
        "`AsyncReach`": lambda *call: succeeded(run(async_reach.call(*call)).status),
        "`Reach`": lambda *call: succeeded(reach.call(*call).status),
        "`send_task`": send_task,
        "HTTP": lambda *call: run(http.call(connection, *call)),
        "MCP": lambda *call: run(mcp.call(connection, *call)),
        "`reach call`": command,
    }


def cell(caller, call):
    caller(*call)
    times, end = [], time.perf_counter() + CELL_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        caller(*call)
        times.append((time.perf_counter() - began) * 1000)
    median = statistics.median(times)
    return f"{median:.1f}" if median < 20 else f"{median:.0f}"


def print_matrix(fleet):
    loop = uvloop.new_event_loop()
    callers = open_callers(fleet, Gateway(fleet), loop.run_until_complete)
    print("| |", " | ".join(callers), "|\n|---|" + "--:|" * len(callers))
    for name, call in CASES.items():
        print(f"| {name} |", " | ".join(cell(caller, call) for caller in callers.values()), "|", flush=True)


async def print_backlog(fleet):
    """A paused tool collects the calls; a newcomer then calls as the backlog drains."""
    used = fleet.redis.info("memory")["used_memory"]
    async with fleet.async_client() as reach:
        await asyncio.to_thread(fleet.ledger, "override", "echo", "benchmark", paused=True)
        meter = Meter({})
        for _ in range(WAITING_CALLS // WAITING_USERS):
            calls = (
                reach.submit("echo", {"text": "x"}, user=f"u{n}", max_wait=3600) for n in range(WAITING_USERS)
            )
            last = await asyncio.gather(*calls)
        print(f"submitting {WAITING_CALLS:,} calls: {meter.load(WAITING_CALLS).calls_per_second:,.0f}/s")
        print(
            f"a waiting call: {(fleet.redis.info('memory')['used_memory'] - used) / WAITING_CALLS:.0f} bytes"
        )
        await asyncio.to_thread(fleet.ledger, "override", "echo", "benchmark", paused=False)
        meter, began = Meter({}), time.perf_counter()
        succeeded((await reach.call("echo", {"text": "x"}, user="newcomer")).status)
        print(f"a newcomer's call: {(time.perf_counter() - began) * 1000:.0f} ms")
        for result in await asyncio.gather(*map(reach.wait, last)):
            succeeded(result.status)
        print(f"draining them: {meter.load(WAITING_CALLS).calls_per_second:,.0f}/s")


def main():
    port = free_port()
    with server(port, "benchmarks.plain_http", str(port)), tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "people.db")
        with closing(sqlite3.connect(database)) as people:
            people.executescript("CREATE TABLE people (id, name); INSERT INTO people VALUES (1, 'Ada');")
        env = {"BENCH_API": f"http://127.0.0.1:{port}", "BENCH_DB": f"sqlite:///{database}"}
        with Fleet(Path(folder, "fleet"), REGISTRY, env) as fleet:
            fleet.keeper()
            fleet.worker()
            uvloop.run(print_backlog(fleet))
            print_matrix(fleet)


if __name__ == "__main__":
    main()
