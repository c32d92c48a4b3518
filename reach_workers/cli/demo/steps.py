"""The demo's calls. A step's docstring is its heading, and each claim is checked against what the API saw."""

import asyncio
import time
from collections import Counter

from reach_workers.calls import Result
from reach_workers.cli.demo.scene import PATIENCE, Scene, confirm, eventually, show_result, tell
from reach_workers.cli.output import json_text
from reach_workers.devstack.processes import Child
from reach_workers.errors import Denied

ORDER = "SO-2025-0003"
MESSAGES, PER_SECOND = 15, 5


async def success(scene: Scene) -> None:
    """An agent looks up an order"""
    result = await scene.call("support-bot", "orders.get", {"order_id": ORDER})
    seen = scene.api.requests_to(f"/orders/{ORDER}")
    confirm(
        result.status == "success" and [each.authorized for each in seen] == [True],
        "The shop got one request, with a token that the agent never held.",
    )
    confirm(
        result.data["status"] == "shipped" and "customer" not in result.data,
        "The customer's address and phone stayed in the worker.",
    )


async def corrected_argument(scene: Scene) -> None:
    """A wrong argument gets an error that a model can act on"""
    ticket = {"subject": "Parcel is late", "priority": "urgent"}
    wrong = await scene.call("support-bot", "crm.create_ticket", ticket, user="dana")
    right = await scene.call("support-bot", "crm.create_ticket", ticket | {"priority": "high"}, user="dana")
    saved = [seen.body for seen in scene.api.requests_to("/tickets")]
    confirm(
        _failed(wrong, "ValidationError")
        and right.status == "success"
        and saved == [ticket | {"priority": "high", "opened_by": "dana"}],
        "Only the corrected call reached the shop, with opened_by filled in from the caller.",
    )


async def refusal(scene: Scene) -> None:
    """An agent without a grant is refused"""
    before = len(scene.api.seen)
    result = await scene.call("faq-bot", "orders.refund", {"order_id": ORDER, "amount": 15})
    confirm(_failed(result, "Forbidden") and len(scene.api.seen) == before, "The shop saw no request.")


async def repeated_refund(scene: Scene) -> None:
    """A refund is sent twice under one req_id"""
    refund = {"order_id": ORDER, "amount": 15}
    first = await scene.call("support-bot", "orders.refund", refund, user="dana", req_id="late-parcel")
    again = await scene.call("support-bot", "orders.refund", refund, user="dana", req_id="late-parcel")
    paid = [seen.body for seen in scene.api.requests_to("/refunds")]
    confirm(
        first.status == "success" and again.data == first.data and paid == [refund], "The shop paid once."
    )


async def approval(scene: Scene) -> None:
    """A larger refund waits for a person"""
    refund = {"order_id": "SO-2025-0002", "amount": 120}
    before = len(scene.api.requests_to("/refunds"))
    asked = await scene.call("support-bot", "orders.refund", refund, user="dana")
    async with scene.through_gateway("agent", "support-bot") as agent:
        tell("→", "cyan", "support-bot: approve my own call")
        try:
            await agent.approve(asked.call_id)
        except Denied as denial:
            tell("←", "yellow", f"Forbidden: {denial}")
        still = await agent.wait(asked.call_id, 0)
    confirm(
        still.status == "need_approval" and len(scene.api.requests_to("/refunds")) == before,
        "Nothing was paid: above 20 it takes a person, and no agent can stand in for one.",
    )
    async with scene.through_gateway("person", "dana") as dana:
        for call in await dana.approvals():
            tell("→", "cyan", f"dana, with her key: approve {call.tool_name} {json_text(call.arguments)}")
            await dana.approve(call.call_id)
    result = show_result(await scene.agents["support-bot"].wait(asked.call_id, PATIENCE))
    paid = [seen.body for seen in scene.api.requests_to("/refunds")[before:]]
    confirm(result.status == "success" and paid == [refund], "The shop paid once, exactly what dana saw.")


async def rate_limit(scene: Scene) -> None:
    """A rate limit holds across both workers"""
    tell("→", "cyan", f"support-bot: {MESSAGES} calls of messages.send at once; its limit is {PER_SECOND}/s")
    message = {"order_id": ORDER, "text": "Sorry for the delay."}
    calls = [scene.call_quietly("support-bot", "messages.send", message) for _ in range(MESSAGES)]
    results = await asyncio.gather(*calls)
    arrivals = [seen.at for seen in scene.api.requests_to("/messages")]
    for second, count in sorted(Counter(int(at - arrivals[0]) for at in arrivals).items()):
        tell("←", "cyan", f"second {second + 1}  {'■ ' * count} {count} arrived")
    busiest = max((sum(start <= at < start + 1 for at in arrivals) for start in arrivals), default=0)
    confirm(
        all(result.status == "success" for result in results)
        and len(arrivals) == MESSAGES
        and busiest <= PER_SECOND,
        f"All {MESSAGES} were sent, and the shop saw at most {PER_SECOND} in any one second.",
    )


async def killed_worker(scene: Scene) -> None:
    """A worker is killed in the middle of a call"""
    order = {"order_id": "SO-2025-0001"}
    path = f"/orders/{order['order_id']}"
    tell("→", "cyan", f"support-bot: orders.get {json_text(order)}")
    with scene.api.stalled():
        call = asyncio.create_task(scene.call_quietly("support-bot", "orders.get", order))
        victim = await eventually(lambda: _worker_waiting_on(path, scene), "a worker to take the call")
        victim.process.kill()
        killed = time.monotonic()
        await asyncio.to_thread(victim.process.wait)
    tell("×", "red", f"kill -9 {victim.name}, which was waiting for the shop. Its lease has to run out…")
    result = show_result(await call)
    seconds = time.monotonic() - killed
    confirm(
        result.status == "success" and result.attempts == len(scene.api.requests_to(path)) == 2,
        f"Answered {seconds:.1f} s later, by a second request: a read is safe to repeat.",
    )


async def _worker_waiting_on(path: str, scene: Scene) -> Child | None:
    if not scene.api.requests_to(path):
        return None
    status = await asyncio.to_thread(scene.stack.status)
    busy = {worker.pid for worker in status.workers if worker.running}
    return next((child for child in scene.stack.workers if child.process.pid in busy), None)


def _failed(result: Result, error_type: str) -> bool:
    return result.error is not None and result.error.type == error_type and result.executed == "no"
