"""How long each console page takes with a large audit and many tools. The target is 300 ms.

    python -m benchmarks.console --events 5000000 --tools 5000

A real gateway and worker answer over HTTP. In the last five minutes each tool was called every 15 seconds,
which is the most that the overview can have to add up. To fill the store quickly, older events are copies
made in SQL, with their own ids and times. Their hashes are not valid; no page reads those.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import psutil

from benchmarks.audit import EVENTS_PER_MS, call_id, cpu_seconds, finished, show
from reach_workers.keeper.rows import prepare
from reach_workers.store import AuditStore
from reach_workers.store.activity import RECENT, ActivityWriter
from reach_workers.store.database import StoreDatabase
from reach_workers.store.tables import events, now_ms
from tests.console.shop import Visitor
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.postgres import Postgres

SEED = 50_000
BATCH = 4000  # events: about what a busy keeper stores at once
SAMPLES = 15
PARKED = 100
INDEXES = {
    "sqlite": "SELECT name, sql FROM sqlite_master WHERE name LIKE 'audit_events_%'",
    "postgresql": "SELECT indexname, indexdef FROM pg_indexes"
    " WHERE tablename = 'audit_events' AND indexname <> 'audit_events_pkey'",
}


def registry(tools: int) -> dict[str, str]:
    usual = {"description": "Look up one order.", "upstream": "shop", "method": "GET", "endpoint": "/orders"}
    usual["input_schema"] = {"order_id": "string"}
    thinking = {"model": "openai:any", "base_url": "http://127.0.0.1", "acts_for": ["*"]}
    content = {
        "upstreams": {"shop": {"base_url": "http://127.0.0.1"}},  # no call runs
        "tools": [{"name": f"shop.tool_{number}", **usual} for number in range(tools)],
        "agents": {"bot": {"scopes": ["*"], "acts_for": ["*"]}, "helper": thinking},
        "people": {"root": {"admin": True, "scopes": ["*"]}, "dana": {"scopes": ["*"]}},
    }
    return {"shop.yaml": json.dumps(content)}


def batches(numbers: range, tools: int, since: int | None = None):
    """As the keeper prepares them. With `since`, they are spread evenly over the overview's window."""
    for start in range(0, len(numbers), BATCH):
        made = []
        for place, number in enumerate(numbers[start : start + BATCH], start):
            made.append(each := finished(number))
            each.call.tool_name = f"shop.tool_{number % tools}"
            if since:
                each.at = since + place * RECENT.step_ms * RECENT.steps // len(numbers)
        yield [prepare((numbers[start] + 1, 0), msgspec.json.encode(made), with_webhooks=False)]


def copy_until(database: StoreDatabase, seed: int, count: int) -> None:
    """Building the indexes afterwards is several times quicker than keeping them up."""
    with database.write() as connection:
        run = connection.connection.driver_connection.execute
        indexes, last = run(INDEXES[connection.dialect.name]).fetchall(), seed
        for name, _ in indexes:
            run(f"DROP INDEX {name}")
        names = events.c.keys()
        insert = f"INSERT INTO audit_events ({', '.join(names)})"
        while last < count:
            moved = {"seq": f"seq + {last}", "at": f"at + {last // EVENTS_PER_MS}"}
            moved |= {name: f"'{last:08x}' || substr({name}, 9)" for name in ("call_id", "trace_id")}
            columns = ", ".join(moved.get(name, name) for name in names)
            rows = min(seed, count - last)
            run(f"{insert} SELECT {columns} FROM audit_events WHERE seq <= {rows}")
            last += rows
        for _, definition in indexes:
            run(definition)
        if connection.dialect.name == "postgresql":
            run("ANALYZE")  # as autovacuum would have by now


def fill_history(store: AuditStore, database: StoreDatabase, count: int, tools: int) -> None:
    seed = min(SEED, count)
    for batch in batches(range(seed), tools):
        store.append("benchmark", batch)
    copy_until(database, seed, count)


def counting_cost(database: StoreDatabase, tools: int) -> str:
    """The keeper's CPU time for the buckets. It grows with the number of different tools in a batch."""
    buckets, costs = ActivityWriter(), []
    for batch in batches(range(10 * BATCH), tools, now_ms()):
        with database.write() as connection:
            began = time.process_time()
            buckets.add(connection, batch)
            costs.append((time.process_time() - began) / BATCH * 1e6)
            connection.connection.rollback()
    return f"{statistics.median(costs):.1f} µs an event, with {min(tools, BATCH):,} tools in a batch"


def time_pages(gateway: Gateway, parked: str, tools: int) -> None:
    admin, dana = Visitor(gateway, "root"), Visitor(gateway, "dana")
    pages = {
        "overview": (admin, "/", "shop.tool_"),
        "  last page": (admin, f"/?page={max(1, tools // 40)}", "shop.tool_"),
        "  filtered": (admin, "/?q=tool_1", "shop.tool_1"),
        "tool": (admin, "/tools/shop.tool_1", " ended"),
        "  24 hours": (admin, "/tools/shop.tool_1?window=24h", " ended"),
        "tool list": (admin, "/tools", "shop.tool_"),
        "  not as admin": (dana, "/tools", "shop.tool_"),
        "inbox": (admin, "/approvals", parked),
        "approval": (admin, f"/approvals/{parked}", "Approve"),
        "chat": (dana, "/chat/helper", "Send"),
        "trace": (admin, f"/trace?id={call_id(22)}", "5 calls"),
        "audit": (admin, "/audit", "Older events"),
        "  far back": (admin, "/audit?before=500", "Older events"),
        "  by tool": (admin, "/audit?tool=shop.tool_1", "shop.tool_1<"),
        "  by agent": (admin, '/audit?agent="agent-3"', "Older events"),
        "  by user": (admin, '/audit?user="user-7"', "user-7<"),
        "  by part of a user": (admin, "/audit?user=SER-7", "user-7"),
        "  errors": (admin, "/audit?outcome=error", "HTTP 503"),
        "  no such error": (admin, "/audit?outcome=Timeout", "Audit"),
        "  no such pair": (admin, '/audit?agent="agent-3"&outcome=Timeout', "Audit"),
    }
    process = psutil.Process(gateway.process.pid)
    for name, (visitor, path, expected) in pages.items():
        before = cpu_seconds(process)
        answers = [visitor.get(path) for _ in range(SAMPLES)]
        cpu = (cpu_seconds(process) - before) / SAMPLES * 1000
        assert all(each.status_code == 200 and expected in each.text for each in answers), name
        times = [each.elapsed.total_seconds() * 1000 for each in answers]
        show(name, f"median {statistics.median(times):.0f} ms; slowest {max(times):.0f} ms; CPU {cpu:.0f} ms")


def measure(kind: str, count: int, tools: int) -> None:
    print(f"{kind}: {count:,} events, {tools:,} tools, {os.cpu_count()} cores", flush=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-console-")))
        env = {"REACH_DATABASE_URL": stack.enter_context(Postgres()).url()} if kind == "postgres" else {}
        fleet = stack.enter_context(Fleet(folder, registry(tools), env))
        store = stack.enter_context(AuditStore.open(fleet.settings))
        database = stack.enter_context(closing(StoreDatabase(fleet.settings.database_url)))
        for different in (50, tools):
            show("keeper's buckets", counting_cost(database, different))
        began, older = time.perf_counter(), count - tools * RECENT.steps
        fill_history(store, database, older, tools)
        show("filled in", f"{time.perf_counter() - began:.0f} s")
        gateway = Gateway(fleet)
        fleet.worker()
        for number in range(PARKED):
            asked = gateway.post_call("shop.tool_0", {"order_id": str(number)}, require_confirmation=True)
        # A step ahead, so that the window is still full while the overview is timed.
        for batch in batches(range(older, count), tools, RECENT.start(now_ms()) + RECENT.step_ms):
            store.append("benchmark", batch)
        assert store.search(limit=1)[0]["seq"] >= count, "events are missing"
        time_pages(gateway, asked.json()["call_id"], tools)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=200_000, help="at least 1000, plus 20 for each tool")
    parser.add_argument("--tools", type=int, default=5000, help="from 2 to 9000")
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="by default, both")
    options = parser.parse_args()
    if not 2 <= options.tools <= 9000 or options.events < 1000 + options.tools * RECENT.steps:
        parser.error("--tools must be from 2 to 9000, and --events at least 1000 plus 20 for each tool")
    for kind in [options.database] if options.database else ["sqlite", "postgres"]:
        measure(kind, options.events, options.tools)


if __name__ == "__main__":
    main()
