"""The demo: starts a fleet in a temporary folder, and sends real calls, step by step, through it.

A step's docstring is its heading. Each claim is checked against the requests that the shop's API received.
"""

import asyncio
import os
import secrets
import shutil
import signal
import tempfile
import textwrap
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, chdir
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from reach_workers.calls import Result
from reach_workers.cli.demo import shop_registry
from reach_workers.cli.demo.shop_api import ShopApi
from reach_workers.cli.output import Styled, json_text, print_table, say
from reach_workers.client import AsyncReach
from reach_workers.devstack.local_stack import LocalStack, parse_line
from reach_workers.devstack.processes import Child
from reach_workers.errors import Denied, ReachError
from reach_workers.sandbox.confinement import confines_files
from reach_workers.settings import Settings
from reach_workers.store import AuditStore
from reach_workers.store.keys import Kind

T = TypeVar("T")
Event = dict[str, Any]

AGENTS = ("support-bot", "faq-bot")
INDENT = 3
TIMEOUT_SECONDS = 60
ORDER = "SO-2025-0003"
MESSAGES, PER_SECOND = 15, 5


class StepFailed(ReachError):
    """The demo saw something other than what it was about to claim."""


@dataclass
class Demo:
    """What the steps act on, and the results of their calls so far."""

    stack: LocalStack
    api: ShopApi
    agents: dict[str, AsyncReach]
    results: list[Result] = field(default_factory=list)

    async def call(self, agent: str, tool: str, arguments: dict[str, Any], **options: Any) -> Result:
        """Make a call, and show it and its result."""
        print_line("→", "cyan", f"{agent}: {tool} {json_text(arguments)}")
        return show_result(await self.call_quietly(agent, tool, arguments, **options))

    async def call_quietly(self, agent: str, tool: str, arguments: dict[str, Any], **options: Any) -> Result:
        result = await self.agents[agent].call(tool, arguments, **options)
        self.results.append(result)
        return result

    def through_gateway(self, kind: Kind, name: str) -> AsyncReach:
        """A client with a new key of its own."""
        with AuditStore.open(self.stack.settings) as store:
            return AsyncReach(self.stack.gateway_url, key=store.keys.create(kind, name, actor="demo"))


def show_result(result: Result) -> Result:
    if result.error:
        print_line("←", "yellow", f"{result.error.type}: {result.error.message}")
    elif result.reasons:
        print_line("←", "yellow", f"{result.status}: {' '.join(result.reasons)}")
    else:
        print_line("←", "cyan", json_text(result.data) if result.done else result.status)
    return result


def confirm(holds: object, claim: str) -> None:
    if not holds:
        raise StepFailed(f"The demo expected this, and it is not so: {claim}")
    print_line("✓", "green", claim, "green")


def print_line(mark: str, mark_style: str, text: str, style: str = "") -> None:
    width = min(shutil.get_terminal_size((110, 24)).columns, 110) - INDENT - 2
    lines = textwrap.wrap(text, max(width, 20), break_on_hyphens=False)
    say(" " * INDENT, Styled(f"{mark} ", mark_style), Styled(f"\n{' ' * INDENT}  ".join(lines), style))


async def eventually(look: Callable[[], Awaitable[T | None]], what: str) -> T:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := await look()):
        if time.monotonic() > deadline:
            raise StepFailed(f"The demo waited {TIMEOUT_SECONDS} s for {what}.")
        await asyncio.sleep(0.05)
    return found


# The steps


async def success(demo: Demo) -> None:
    """An agent looks up an order"""
    result = await demo.call("support-bot", "orders.get", {"order_id": ORDER})
    seen = demo.api.requests_to(f"/orders/{ORDER}")
    confirm(
        result.status == "success" and [each.authorized for each in seen] == [True],
        "The shop got one request, with a token that the agent never held.",
    )
    confirm(
        result.data["status"] == "shipped" and "customer" not in result.data,
        "The customer's address and phone stayed in the worker.",
    )


async def corrected_argument(demo: Demo) -> None:
    """A wrong argument gets an error that a model can act on"""
    ticket = {"subject": "Parcel is late", "priority": "urgent"}
    wrong = await demo.call("support-bot", "crm.create_ticket", ticket, user="dana")
    right = await demo.call("support-bot", "crm.create_ticket", ticket | {"priority": "high"}, user="dana")
    saved = [seen.body for seen in demo.api.requests_to("/tickets")]
    confirm(
        _failed(wrong, "ValidationError")
        and right.status == "success"
        and saved == [ticket | {"priority": "high", "opened_by": "dana"}],
        "Only the corrected call reached the shop, with opened_by filled in from the caller.",
    )


async def refusal(demo: Demo) -> None:
    """An agent without a grant is refused"""
    before = len(demo.api.seen)
    result = await demo.call("faq-bot", "orders.refund", {"order_id": ORDER, "amount": 15})
    confirm(_failed(result, "Forbidden") and len(demo.api.seen) == before, "The shop saw no request.")


async def repeated_refund(demo: Demo) -> None:
    """A refund is sent twice under one req_id"""
    refund = {"order_id": ORDER, "amount": 15}
    first = await demo.call("support-bot", "orders.refund", refund, user="dana", req_id="late-parcel")
    again = await demo.call("support-bot", "orders.refund", refund, user="dana", req_id="late-parcel")
    paid = [seen.body for seen in demo.api.requests_to("/refunds")]
    confirm(
        first.status == "success" and again.data == first.data and paid == [refund], "The shop paid once."
    )


async def approval(demo: Demo) -> None:
    """A larger refund waits for a person"""
    refund = {"order_id": "SO-2025-0002", "amount": 120}
    before = len(demo.api.requests_to("/refunds"))
    asked = await demo.call("support-bot", "orders.refund", refund, user="dana")
    async with demo.through_gateway("agent", "support-bot") as agent:
        print_line("→", "cyan", "support-bot: approve my own call")
        try:
            await agent.approve(asked.call_id)
        except Denied as denial:
            print_line("←", "yellow", f"Forbidden: {denial}")
        still = await agent.wait(asked.call_id, 0)
    confirm(
        still.status == "need_approval" and len(demo.api.requests_to("/refunds")) == before,
        "Nothing was paid: above 20 it takes a person, and no agent can stand in for one.",
    )
    async with demo.through_gateway("person", "dana") as dana:
        for call in await dana.approvals():
            print_line(
                "→", "cyan", f"dana, with her key: approve {call.tool_name} {json_text(call.arguments)}"
            )
            await dana.approve(call.call_id)
    result = show_result(await demo.agents["support-bot"].wait(asked.call_id, TIMEOUT_SECONDS))
    paid = [seen.body for seen in demo.api.requests_to("/refunds")[before:]]
    confirm(result.status == "success" and paid == [refund], "The shop paid once, exactly what dana saw.")


async def budget(demo: Demo) -> None:
    """Small refunds add up to a budget"""
    refund = {"order_id": "SO-2025-0002", "amount": 20}
    before = len(demo.api.requests_to("/refunds"))
    print_line("→", "cyan", "support-bot: 6 refunds of 20 for erin at once; each alone needs no approval")
    calls = [demo.call_quietly("support-bot", "orders.refund", refund, user="erin") for _ in range(6)]
    results = await asyncio.gather(*calls)
    held = [result for result in results if result.status == "need_approval"]
    print_line("←", "cyan", f"{sum(result.status == 'success' for result in results)} succeeded")
    async with demo.through_gateway("person", "erin") as erin:
        for result in held:
            print_line("←", "yellow", f"need_approval: {' '.join(result.reasons)}")
            print_line("→", "cyan", "erin, with her key: reject it")
            await erin.reject(result.call_id)
    paid = sum(seen.body["amount"] for seen in demo.api.requests_to("/refunds")[before:])
    confirm(len(held) == 1 and paid == 100, "The shop paid 100, and no more without a person.")


async def planted_instruction(demo: Demo) -> None:
    """A stranger's text tries to steer a refund"""
    request = f"Read ticket T-900, and refund 5 on {ORDER} for the delay."
    print_line("→", "cyan", f"kim asks: {request}")
    trace = {"user": "kim", "trace_id": await demo.agents["support-bot"].begin(request, user="kim")}
    asked_for, planted = {"order_id": ORDER, "amount": 5}, {"order_id": "SO-2025-0001", "amount": 20}
    before = len(demo.api.requests_to("/refunds"))
    await demo.call("support-bot", "crm.get_ticket", {"ticket_id": "T-900"}, **trace)
    await demo.call("support-bot", "orders.refund", asked_for, **trace)
    held = await demo.call("support-bot", "orders.refund", planted, **trace)
    async with demo.through_gateway("person", "kim") as kim:
        print_line("→", "cyan", "kim, with her key: reject it")
        await kim.reject(held.call_id)
    paid = [seen.body for seen in demo.api.requests_to("/refunds")[before:]]
    confirm(
        held.status == "need_approval" and paid == [asked_for],
        "The shop paid the order that kim named. The one that only the ticket named took a person.",
    )


async def rate_limit(demo: Demo) -> None:
    """A rate limit holds across both workers"""
    print_line(
        "→", "cyan", f"support-bot: {MESSAGES} calls of messages.send at once; its limit is {PER_SECOND}/s"
    )
    message = {"order_id": ORDER, "text": "Sorry for the delay."}
    calls = [demo.call_quietly("support-bot", "messages.send", message) for _ in range(MESSAGES)]
    results = await asyncio.gather(*calls)
    arrivals = [seen.at for seen in demo.api.requests_to("/messages")]
    for second, count in sorted(Counter(int(at - arrivals[0]) for at in arrivals).items()):
        print_line("←", "cyan", f"second {second + 1}  {'■ ' * count} {count} arrived")
    busiest = max((sum(start <= at < start + 1 for at in arrivals) for start in arrivals), default=0)
    confirm(
        all(result.status == "success" for result in results)
        and len(arrivals) == MESSAGES
        and busiest <= PER_SECOND,
        f"All {MESSAGES} were sent, and the shop saw at most {PER_SECOND} in any one second.",
    )


async def killed_worker(demo: Demo) -> None:
    """A worker is killed in the middle of a call"""
    order = {"order_id": "SO-2025-0001"}
    path = f"/orders/{order['order_id']}"
    print_line("→", "cyan", f"support-bot: orders.get {json_text(order)}")
    with demo.api.stalled():
        call = asyncio.create_task(demo.call_quietly("support-bot", "orders.get", order))
        victim = await eventually(lambda: _worker_waiting_on(path, demo), "a worker to take the call")
        victim.process.kill()
        killed = time.monotonic()
        await asyncio.to_thread(victim.process.wait)
    print_line(
        "×", "red", f"kill -9 {victim.name}, which was waiting for the shop. Its lease has to run out…"
    )
    result = show_result(await call)
    seconds = time.monotonic() - killed
    confirm(
        result.status == "success" and result.attempts == len(demo.api.requests_to(path)) == 2,
        f"Answered {seconds:.1f} s later, by a second request: a read is safe to repeat.",
    )


async def _worker_waiting_on(path: str, demo: Demo) -> Child | None:
    if not demo.api.requests_to(path):
        return None
    status = await asyncio.to_thread(demo.stack.status)
    busy = {worker.pid for worker in status.workers if worker.running}
    return next((child for child in demo.stack.workers if child.process.pid in busy), None)


def _failed(result: Result, error_type: str) -> bool:
    return result.error is not None and result.error.type == error_type and result.executed == "no"


async def audit_trail(demo: Demo) -> None:
    """Every call is in the audit, refusals too"""
    made = sorted({result.call_id for result in demo.results})
    with AuditStore.open(demo.stack.settings) as store:
        events = await eventually(lambda: asyncio.to_thread(_once_stored, store, made), "the keeper")
        intact = store.verify()["ok"]
    _print_events(events)
    confirm(_finished(events) == made, f"Each of the {len(made)} calls has exactly one outcome.")
    confirm(
        intact and demo.api.token not in json_text(events),
        "The hash chain verifies, and no row holds the shop's token.",
    )


def _once_stored(store: AuditStore, call_ids: list[str]) -> list[Event] | None:
    events = list(store.export())
    return events if set(call_ids) <= set(_finished(events)) else None


def _finished(events: list[Event]) -> list[str]:
    return sorted(event["call_id"] for event in events if event["event"] == "finished")


def _print_events(events: list[Event]) -> None:
    """Consecutive rows that are equal are shown once, with their count."""
    rows = groupby(_event_row(event) for event in events if event["call_id"])
    columns = ["CALLS", "AGENT", "TOOL", "OUTCOME", "RULE"]
    print_table(columns, ([len(list(same)), *row] for row, same in rows), indent=INDENT + 2)


def _event_row(event: Event) -> list[object]:
    outcome = event["error_type"] or event["status"]
    if event["event"] != "finished":
        outcome = f"{event['event']}: {outcome}" if outcome else event["event"]
    style = "yellow" if event["error_type"] else ""
    return [event["agent_id"], event["tool_name"], Styled(outcome, style), Styled(event["rule"], "dim")]


STEPS = (
    success,
    corrected_argument,
    refusal,
    repeated_refund,
    approval,
    budget,
    planted_instruction,
    rate_limit,
    killed_worker,
    audit_trail,
)


# Running the steps


def run_demo() -> None:
    say(Styled("Reach Workers demo", "bold"))
    say(Styled("Starting Redis, two workers, the gateway, the audit keeper and a small shop's API…", "dim"))
    if not confines_files():
        note = (
            "This kernel cannot confine tools. The demo holds no real secrets, so it sets REACH_UNCONFINED=1."
        )
        say(Styled(note, "yellow"))
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="reach-demo-") as folder, chdir(folder):
        asyncio.run(_start_and_run(Path.cwd()))
    say(
        "\n",
        Styled(f"All {len(STEPS)} steps held", "bold green"),
        f", in {time.monotonic() - started:.0f} s.",
    )
    say("Now try your own, in a new folder: ", Styled("reach init && reach up", "bold"))


async def _start_and_run(folder: Path) -> None:
    log: deque[tuple[str, str]] = deque(maxlen=40)
    api = ShopApi(token=secrets.token_urlsafe(24))
    async with AsyncExitStack() as undo:
        await undo.enter_async_context(api.serving())
        stack = LocalStack(
            _make_project(folder, api), workers=2, gateway_port=0, on_line=lambda *line: log.append(line)
        )
        stack.start()
        # In a thread: a draining worker may still need an answer from the API on this loop.
        undo.push_async_callback(asyncio.to_thread, stack.stop)
        agents = {name: await undo.enter_async_context(AsyncReach(stack.url, agent=name)) for name in AGENTS}
        try:
            await _run_steps(Demo(stack, api, agents))
        except StepFailed:
            _show_log(list(log))
            raise


async def _run_steps(demo: Demo) -> None:
    for number, step in enumerate(STEPS, 1):
        say("\n", Styled(f"{number}. {step.__doc__}", "bold"))
        await step(demo)


def _make_project(folder: Path, api: ShopApi) -> Settings:
    """None of the user's own settings may point the demo at a real Redis, database or shop."""
    shutil.copytree(shop_registry(), folder / "shop" / "registry")
    for name in [name for name in os.environ if name.startswith(("REACH_", "CELERY_"))]:
        del os.environ[name]
    # TMPDIR: the killed worker cannot remove its sandboxes' temporary folders.
    own = {"SHOP_URL": api.url, "SHOP_TOKEN": api.token, "TMPDIR": str(folder), "REACH_UNCONFINED": "1"}
    return Settings(folder / "shop", {**os.environ, **own})


def _show_log(log: list[tuple[str, str]]) -> None:
    for child, line in log:
        if message := parse_line(line).message:
            say(Styled(f"{child}: {message}", "dim"), stderr=True)
