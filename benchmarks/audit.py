"""How fast the keeper stores events, and how the audit answers once it holds many.

    python -m benchmarks.audit --events 5000000

A real keeper process drains backlogs from a real Redis, with masking, encryption, metrics and its JSON log
on. It is paused while each backlog is written, so that making the events is not counted.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import psutil

from reach_workers.devstack.redis_server import LocalRedis
from reach_workers.devstack.system import free_port
from reach_workers.ledger.streams import STREAM
from reach_workers.store import Filters
from tests.keeper.support import REACH, Site, event
from tests.support.postgres import Postgres

BACKLOG = 100_000
TOOLS, AGENTS, USERS = 50, 10, 1000
START_MS = 1_760_000_000_000
EVENTS_PER_MS = 10
SAMPLES = 50


def call_id(number: int) -> str:
    """Ordered by time and then random, like the ids that clients mint."""
    return f"{START_MS + number // EVENTS_PER_MS:012x}{number * 0x9E3779B97F4A7C15F39D % 16**20:020x}"


def trace_id(number: int) -> str:
    """In every twenty calls, the first five share a trace."""
    return call_id(number - number % 20 if number % 20 < 5 else number)


def finished(number: int):
    order = f"SO-2025-{number % 10_000:04}"
    call = {
        "tool_name": f"shop.tool_{number % TOOLS}",
        "agent_id": f"agent-{number // 7 % AGENTS}",
        "user_id": f"user-{number * 7919 % USERS}",
        "trace_id": trace_id(number),
        "roles": ("support",),
        "arguments": {"order_id": order, "include": ["tracking"]},
    }
    run = {"at": START_MS + number // EVENTS_PER_MS, "wait_ms": number % 5, "run_ms": number % 90}
    if number % 53 == 0:
        outcome = {"error": ("UpstreamError", "The shop answered HTTP 503: try again later.")}
    else:
        outcome = {"preview": f'{{"order_id":"{order}","status":"shipped"}}', "result_bytes": 46}
    return event(call_id(number), call=call, worker="worker-1@host", **run, **outcome)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def drain(site: Site, keeper: psutil.Process, numbers: range, per_entry: int) -> tuple[float, float]:
    """The seconds, and the keeper's CPU seconds, that storing these events takes."""
    keeper.send_signal(signal.SIGSTOP)
    for start in range(0, len(numbers), per_entry):
        site.publish(*map(finished, numbers[start : start + per_entry]))
    began, cpu = time.perf_counter(), cpu_seconds(keeper)
    keeper.send_signal(signal.SIGCONT)
    while site.redis.xlen(STREAM):
        if keeper.status() == psutil.STATUS_ZOMBIE:
            raise SystemExit("The keeper has ended.")
        time.sleep(0.01)
    return time.perf_counter() - began, cpu_seconds(keeper) - cpu


def fill(site: Site, count: int, per_entry: int) -> None:
    command = [REACH, "keeper", "--metrics-port", str(free_port())]
    keeper = psutil.Popen(command, cwd=site.folder, env=site.env, stdout=subprocess.DEVNULL)
    try:
        drain(site, keeper, range(1), 1)  # waits out its start
        size = min(BACKLOG, count // 10)
        backlogs = [range(start, min(start + size, count)) for start in range(1, count, size)]
        costs = [drain(site, keeper, backlogs[0], per_entry)]
        whole_audit_commands(site, backlogs[0].stop)
        costs += [drain(site, keeper, numbers, per_entry) for numbers in backlogs[1:]]
        rates = [len(numbers) / seconds for numbers, (seconds, _) in zip(backlogs, costs, strict=True)]
        seconds, cpu = map(sum, zip(*costs, strict=True))
        show("keeper", f"{count / seconds:,.0f} events/s; slowest backlog {min(rates):,.0f}")
        show("keeper's CPU", f"{cpu / count * 1e6:.1f} µs an event; {keeper.memory_info().rss >> 20} MB")
    finally:
        keeper.kill()
        keeper.wait()


def searches(site: Site, count: int) -> None:
    def moment(number: int) -> datetime:
        return datetime.fromtimestamp((START_MS + number // EVENTS_PER_MS + 1) / 1000, UTC)

    search = site.store.search
    questions = {
        "one trace": lambda n: site.store.trace(trace_id(n)),
        "latest 50": lambda n: search(),
        "a page further": lambda n: search(before=n + 2),
        "by tool": lambda n: search(Filters(tool_name=f"shop.tool_{n % TOOLS}")),
        "by agent": lambda n: search(Filters(agent_id=f"agent-{n % AGENTS}")),
        "by user": lambda n: search(Filters(user_id=f"user-{n % USERS}")),
        "by time": lambda n: search(Filters(until=moment(n))),
        "by tool and time": lambda n: search(Filters(tool_name=f"shop.tool_{n % TOOLS}", until=moment(n))),
        "errors": lambda n: search(Filters(status="error")),
    }
    chance = random.Random(1)
    for name, ask in questions.items():
        times = []
        for number in chance.choices(range(count), k=SAMPLES):
            began = time.perf_counter()
            found = ask(number)
            times.append((time.perf_counter() - began) * 1000)
            assert found, f"{name} found nothing"
        show(name, f"median {statistics.median(times):.1f} ms; slowest {max(times):.1f} ms")


def whole_audit_commands(site: Site, count: int) -> None:
    """Run at two sizes, to show whether their memory grows."""
    for name in ("verify", "export"):
        began, peak = time.perf_counter(), 0
        command = psutil.Popen(
            [REACH, "audit", name], cwd=site.folder, env=site.env, stdout=subprocess.DEVNULL
        )
        while command.poll() is None:
            peak = max(peak, command.memory_info().rss)
            time.sleep(0.02)
        assert command.returncode == 0, f"{name} failed"
        show(f"{name} {count:,}", f"{time.perf_counter() - began:.1f} s; peak {peak >> 20} MB")


def show(name: str, figures: str) -> None:
    print(f"  {name:<18}{figures}", flush=True)


def measure(database: str, count: int, per_entry: int) -> None:
    print(f"{database}: {count:,} events, {per_entry} to a stream entry, {os.cpu_count()} cores", flush=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="reach-audit-")))
        server = LocalRedis(folder / "redis")
        stack.callback(server.stop)
        url = f"sqlite:///{folder / 'audit.db'}"
        if database == "postgres":
            url = stack.enter_context(Postgres(durable=True)).url()
        site = stack.enter_context(Site(folder, server.start(), url))
        fill(site, count, per_entry)
        assert site.store.search(limit=1)[0]["seq"] == count, "events were lost or repeated"
        searches(site, count)
        whole_audit_commands(site, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=200_000, help="at least 1000")
    parser.add_argument("--per-entry", type=int, default=16, help="events in one stream entry")
    parser.add_argument("--database", choices=["sqlite", "postgres"], help="by default, both")
    options = parser.parse_args()
    if options.events < 1000 or options.per_entry < 1:
        parser.error("--events must be at least 1000, and --per-entry at least 1")
    for database in [options.database] if options.database else ["sqlite", "postgres"]:
        measure(database, options.events, options.per_entry)


if __name__ == "__main__":
    main()
