"""Every kind of tool and each feature, by every way of calling: `python -m benchmarks.matrix`.

Each cell is the median time of calls made one after another, in milliseconds. Budgets, targets and guards
have a fleet of their own, because a registry that has targets keeps a trace for every call.
"""

import argparse
import asyncio
import json
import random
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
from reach_workers.store import AuditStore
from reach_workers.store import connections as accounts
from tests.mcp_server.support import MODERN
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway

WAITING_USERS = 1000
USER = "dana"  # the one that `benchmarks.gateway` calls for
ADDRESS = "bob@example.com"
SECRET = "a-secret-that-is-in-every-row"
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
    "1 MB of floats, to a write": ("total", {"numbers": [random.uniform(0, 100) for _ in range(50_000)]}),
    "1 MB result with 15,000 secrets": ("leak", {"count": 15_000}),
    "prints 10 lines": ("prints", {"count": 10}),
    "a user's own token": ("own.get", ORDER),
    "100 KB file out": ("file_out", {"size": 100_000}),
}
OPERATION = {
    "operationId": "getOrder",
    "parameters": [{"name": "order_id", "in": "path", "required": True, "schema": {"type": "string"}}],
}
REGISTRY = {
    "specs/api.json": json.dumps({"openapi": "3.1.0", "paths": {"/orders/{order_id}": {"get": OPERATION}}}),
    "registry.yaml": f"""
        agents:
          bot: {{scopes: ["*"], acts_for: ["*"], auto_approve: [total]}}
        upstreams:
          shop: {{base_url: "${{BENCH_API}}"}}
          own: {{base_url: "${{BENCH_API}}", auth: {{type: bearer, per_user: true}}}}
          api: {{base_url: "${{BENCH_API}}", openapi: specs/api.json}}
          db: {{sql: {{credential_env: BENCH_DB, tables: [people]}}}}
          clock:
            mcp: {{command: ["{Path(sys.executable).with_name("mcp-server-time")}"]}}
            overrides: {{"*": {{level: L1}}}}
        tools:
          - {{name: orders.get, description: Look up an order., upstream: shop, method: GET,
             endpoint: "/orders/{{order_id}}", input_schema: {{order_id: string}}}}
          - {{name: own.get, upstream: own, endpoint: "/orders/{{order_id}}",
             input_schema: {{order_id: string}}}}
    """,
    "tools.py": """
        import os
        from reach_workers import Context, File, tool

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

        @tool(level="L2")
        async def total(numbers: list[float]):
            return {"total": sum(numbers)}

        @tool(level="L1", secrets=["BENCH_SECRET"])
        async def leak(ctx: Context, count: int):
            note = f"signed in with {ctx.secrets['BENCH_SECRET']}"
            return [{"id": number, "note": note} for number in range(count)]

        @tool(level="L1")
        async def prints(count: int):
            for number in range(count):
                print("working on part", number)
            return {"count": count}

        @tool(level="L1")
        async def file_out(size: int):
            return {"made": File(os.urandom(size), "random.bin")}

        @tool(level="L1")
        async def file_in(file: File):
            return {"size": len(file.open().read())}
    """,
}
PAYMENT = {"to": ADDRESS, "amount": 0.1}
GOVERNED_CASES = {
    "a write": ("write", PAYMENT),
    "with a budget": ("budgeted", PAYMENT),
    "with targets": ("targeted", PAYMENT),
    "with a guard": ("guarded", PAYMENT),
}
NO_TRACE = ("with targets", "`reach call`")  # the command cannot name a trace, so the call would be held
GOVERNED_REGISTRY = {
    "registry.yaml": """
        agents:
          bot:
            scopes: ["*"]
            acts_for: ["*"]
            auto_approve: [write, budgeted, targeted, guarded]
            budgets: [{tools: [budgeted], of: amount, max: 1000000, per: month, each: user}]
    """,
    "tools.py": """
        from reach_workers import tool

        @tool(level="L2")
        async def write(to: str, amount: float):
            return {"paid": amount}

        @tool(level="L2")
        async def budgeted(to: str, amount: float):
            return {"paid": amount}

        @tool(level="L2", targets=["to"])
        async def targeted(to: str, amount: float):
            return {"paid": amount}

        @tool(level="L2", before=["allow"])
        async def guarded(to: str, amount: float):
            return {"paid": amount}

        @tool(level="L1", hidden=True)
        async def allow(text: str):
            return {"decision": "allow"}
    """,
}


def succeeded(status):
    assert status == "success", status


def open_callers(fleet, gateway, run, tools, trace_id):
    """Each way of calling, as a blocking function of a tool and its arguments."""
    reach, async_reach = fleet.client(), fleet.async_client()
    celery = Celery(broker=fleet.url, backend=fleet.url, set_as_current=False)
    connection = run(Connection.open(gateway.port))
    trace = {"trace_id": trace_id} if trace_id else {}
    http = HttpCaller(gateway.port, gateway.headers(), trace)
    mcp = McpCaller(gateway.port, gateway.headers(), MODERN, trace, tools)

    def send_task(tool, arguments):
        request = {"tool_name": tool, "arguments": arguments, "agent_id": "bot", "user_id": USER} | trace
        succeeded(celery.send_task("reach.call", kwargs=request, queue=f"reach.{tool}").get(60)["status"])

    def command(tool, arguments):
        options = ["--agent", "bot", "--user", USER, "--json"]
        fleet.run("call", tool, "-", *options, input=json.dumps(arguments), check=True)

    return {
        "`AsyncReach`": lambda *call: succeeded(run(async_reach.call(*call, user=USER, **trace)).status),
        "`Reach`": lambda *call: succeeded(reach.call(*call, user=USER, **trace).status),
        "`send_task`": send_task,
        "HTTP": lambda *call: run(http.call(connection, *call)),
        "MCP": lambda *call: run(mcp.call(connection, *call)),
        "`reach call`": command,
    }


def cell(caller, call, seconds):
    """A call that takes longer than the cell has is timed once."""
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        began = time.perf_counter()
        caller(*call)
        times.append((time.perf_counter() - began) * 1000)
    median = statistics.median(times)
    return f"{median:.1f}" if median < 20 else f"{median:.0f}"


def print_matrix(fleet, cases, seconds, trace_id=None):
    loop, tools = uvloop.new_event_loop(), [tool for tool, _ in cases.values()]
    callers = open_callers(fleet, Gateway(fleet), loop.run_until_complete, tools, trace_id)
    for caller in callers.values():
        caller(*next(iter(cases.values())))  # opens its connections
    print("\n| |", " | ".join(callers), "|\n|---|" + "--:|" * len(callers))
    for name, call in cases.items():
        callers["`Reach`"](*call)  # starts the tool's sandbox
        cells = (
            "" if (name, way) == NO_TRACE else cell(caller, call, seconds) for way, caller in callers.items()
        )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def connect_user(fleet):
    provider = fleet.ledger("catalog").upstreams["own"].provider
    connection = accounts.Connection(
        "own", USER, provider, frozenset({"bot"}), accounts.Tokens("dana-s-token")
    )
    with AuditStore.open(fleet.settings) as store:
        store.connections.add(connection, "benchmark", keep_agents=False)


async def print_backlog(fleet, count):
    """A paused tool collects the calls; a newcomer then calls as the backlog drains."""
    used = fleet.redis.info("memory")["used_memory"]
    async with fleet.async_client() as reach:
        await asyncio.to_thread(fleet.ledger, "override", "echo", "benchmark", paused=True)
        meter = Meter({})
        for _ in range(count // WAITING_USERS):
            calls = (
                reach.submit("echo", {"text": "x"}, user=f"u{n}", max_wait=3600) for n in range(WAITING_USERS)
            )
            last = await asyncio.gather(*calls)
        print(f"submitting {count:,} calls: {meter.load(count).calls_per_second:,.0f}/s")
        print(f"a waiting call: {(fleet.redis.info('memory')['used_memory'] - used) / count:.0f} bytes")
        await asyncio.to_thread(fleet.ledger, "override", "echo", "benchmark", paused=False)
        meter, began = Meter({}), time.perf_counter()
        succeeded((await reach.call("echo", {"text": "x"}, user="newcomer")).status)
        print(f"a newcomer's call: {(time.perf_counter() - began) * 1000:.0f} ms")
        for result in await asyncio.gather(*map(reach.wait, last)):
            succeeded(result.status)
        print(f"draining them: {meter.load(count).calls_per_second:,.0f}/s")


def main(seconds, backlog):
    port = free_port()
    with server(port, "benchmarks.plain_http", str(port)), tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "people.db")
        with closing(sqlite3.connect(database)) as people:
            people.executescript("CREATE TABLE people (id, name); INSERT INTO people VALUES (1, 'Ada');")
        env = {"BENCH_API": f"http://127.0.0.1:{port}", "BENCH_DB": f"sqlite:///{database}"}
        env["BENCH_SECRET"] = SECRET
        with Fleet(Path(folder, "fleet"), REGISTRY, env) as fleet:
            fleet.keeper()
            fleet.worker()
            if backlog:
                uvloop.run(print_backlog(fleet, backlog * WAITING_USERS))
            connect_user(fleet)
            file = fleet.client().upload(random.randbytes(100_000), name="random.bin", user=USER)
            print_matrix(fleet, CASES | {"100 KB file in": ("file_in", {"file": file})}, seconds)
        with Fleet(Path(folder, "governed"), GOVERNED_REGISTRY) as fleet:
            fleet.keeper()
            fleet.worker()
            # In an untrusted trace, every target is looked up.
            trace_id = fleet.client().begin(f"Pay {ADDRESS}.", user=USER, untrusted=True)
            print_matrix(fleet, GOVERNED_CASES, seconds, trace_id)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each cell")
    parser.add_argument("--backlog", type=int, default=100, help="thousands of calls that wait")
    main(**vars(parser.parse_args()))
