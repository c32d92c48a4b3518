"""What a budget and targets cost: `python -m benchmarks.governed`.

Each fleet serves the same write, in turns, so that a change in the machine's speed touches all alike.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path

import uvloop

from benchmarks.measure import measure_load
from benchmarks.spine import IN_FLIGHT, SECRETS, WORKERS
from tests.support.fleet import Fleet

GOAL = 0.8
SHAPES = {
    "bare": "an async def on one worker",
    "headline": "the write of benchmarks.spine: three workers, a req_id and a rate for each user",
    "plain": "the same as a plain def",
}
ADDRESS = "bob@example.com"
BUDGET = """
            budgets:
              - {tools: [bench.pay], of: amount, max: 1000000, per: month, each: user, then: approval}
"""
SECOND_BUDGET = """\
              - {of: cost, max: 1000000, per: month}
"""


def registry(budgets, targets, shape):
    access = """
        agents:
          bot:
            scopes: ["bench.*"]
            acts_for: ["*"]
            auto_approve: [bench.pay]
    """
    fields = 'targets=["to"], ' if targets else ""
    fields += 'user_rate_limit="1000/s", secrets=["BENCH_TOKEN"]' if shape != "bare" else ""
    tools = f'''
        from reach_workers import tool

        @tool(name="bench.pay", level="L2", concurrency=500, cost=0.001, {fields})
        {"" if shape == "plain" else "async "}def pay(to: str, amount: float, note: str) -> dict:
            """Pay someone."""
            return {{"note": note}}
    '''
    return {"access.yaml": access.rstrip() + budgets, "tools.py": tools}


SETUPS = {
    "neither": ("", False),
    "a budget": (BUDGET, False),
    "targets": ("", True),
    "both": (BUDGET, True),
    "two budgets and targets": (BUDGET + SECOND_BUDGET, True),
}


async def measure(fleet, pids, seconds, users, calls_per_trace, shape):
    """Returns the load, and how many calls were made. Beginning the traces is part of the work."""
    made, traces = 0, []
    async with fleet.async_client() as reach:

        async def call(_):
            nonlocal made
            number = made = made + 1
            user, trace, left = traces.pop() if traces else (f"user{number % users}", None, calls_per_trace)
            if not trace:
                request = f"Pay {ADDRESS} what we owe."
                trace = await reach.begin(request, user=user) if fleet.has_targets else f"trace-{number}"
            # From the second call of a trace on, it has seen an untrusted result.
            arguments = {"to": ADDRESS, "amount": 0.1, "note": f"invoice {number}"}
            req_id = f"{number}-{time.monotonic_ns()}" if shape != "bare" else None
            result = await reach.call("bench.pay", arguments, user=user, trace_id=trace, req_id=req_id)
            assert result.data == {"note": f"invoice {number}"}, result
            if left > 1:
                traces.append((user, trace, left - 1))

        return await measure_load(call, IN_FLIGHT, seconds, pids), made


def compare(seconds, rounds, users, calls_per_trace, shape):
    loads, made, running = {name: [] for name in SETUPS}, dict.fromkeys(SETUPS, 0), {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for name, (budgets, targets) in SETUPS.items():
            fleet = stack.enter_context(Fleet(Path(folder, name), registry(budgets, targets, shape), SECRETS))
            fleet.has_targets = targets
            pids = {
                "redis": fleet.server.process.pid,
                "keeper": fleet.keeper().pid,
                "worker": [each.pid for each in fleet.workers(WORKERS if shape != "bare" else 1)],
            }
            running[name] = fleet, pids
        for _ in range(rounds):
            for name, (fleet, pids) in running.items():
                load, count = uvloop.run(measure(fleet, pids, seconds, users, calls_per_trace, shape))
                loads[name].append(load)
                made[name] += count
                fleet.audit("0")  # its keeper must not work in the next fleet's turn
        for name, (fleet, _) in running.items():
            for status in (each for each in fleet.ledger("status").budgets if each.budget.of == "cost"):
                assert status.used == made[name] * Decimal("0.001"), (status, made[name])

    shares = {}
    for name, each in loads.items():
        pairs = zip(each, loads["neither"], strict=True)
        shares[name] = statistics.median(
            own.calls_per_second / plain.calls_per_second for own, plain in pairs
        )
        middle = sorted(each, key=lambda load: load.calls_per_second)[rounds // 2]
        print(f"{name}: {shares[name]:.0%}, {middle}")
    print(f"With both, calls run at {shares['both']:.0%} of their rate without. The goal is {GOAL:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="of each turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--calls-per-trace", type=int, default=10)
    shapes = "; ".join(f"{name}: {text}" for name, text in SHAPES.items())
    parser.add_argument("--shape", choices=SHAPES, default="bare", help=shapes)
    compare(**vars(parser.parse_args()))
