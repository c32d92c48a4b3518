"""Every kind of tool, called through both clients. A call's tag finds it again in the upstream's log."""

import random
from dataclasses import dataclass, field

from tests.fleet.support import AGENT, read, registry, upstream, write

# Per second, by tool. Both are in more demand than this whenever a backlog drains.
RATES = {"paced_look": 10, "paced_pay": 5}
WRITES = ("pay", "paced_pay", "pay_def", "pay_async")
_SHARES = {
    "look": 42,
    "pay": 25,
    "paced_look": 2,
    "paced_pay": 1,
    "look_def": 4,
    "pay_def": 4,
    "look_async": 8,
    "pay_async": 10,
    "order": 4,
}
_HTTP = {"upstream": "shop", "concurrency": 32, "timeout_seconds": 5}
_USERS = [None, *(f"user-{number}" for number in range(20))]

REGISTRY = registry(
    read("look", **_HTTP),
    write("pay", **_HTTP),
    read("paced_look", rate_limit=f"{RATES['paced_look']}/s", **_HTTP),
    write("paced_pay", rate_limit=f"{RATES['paced_pay']}/s", **_HTTP),
    upstreams={"shop": upstream(concurrency=100, circuit_breaker={"failures": 20, "reset_seconds": 1})},
    agents={"bot": AGENT | {"concurrency": 150}},
    python="""
    READ = dict(level="L1", idempotent=True, upstream="shop", timeout_seconds=5)
    WRITE = dict(level="L2", upstream="shop", timeout_seconds=5)

    @tool(concurrency=2, **READ)
    def look_def(ctx: Context, tag: str, sleep: float) -> dict:
        "Reads."
        return ctx.http.get("/look_def", params={"tag": tag, "sleep": sleep}).raise_for_status().json()

    @tool(concurrency=2, **WRITE)
    def pay_def(ctx: Context, tag: str, sleep: float) -> dict:
        "Writes."
        return ctx.http.post("/pay_def", json={"tag": tag, "sleep": sleep}).raise_for_status().json()

    @tool(**READ)
    async def look_async(ctx: Context, tag: str, sleep: float) -> dict:
        "Reads."
        response = await ctx.http.get("/look_async", params={"tag": tag, "sleep": sleep})
        return response.raise_for_status().json()

    @tool(**WRITE)
    async def pay_async(ctx: Context, tag: str, sleep: float) -> dict:
        "Writes."
        response = await ctx.http.post("/pay_async", json={"tag": tag, "sleep": sleep})
        return response.raise_for_status().json()

    @tool(level="L2", idempotent=True, calls=["look", "pay"], timeout_seconds=20)
    async def order(ctx: Context, tag: str, sleep: float) -> dict:
        "Writes, then reads. It is retried after a fault, and the write must not be."
        for name in ("pay", "look"):
            result = await ctx.call(name, {"tag": tag, "sleep": sleep})
            if result.error:
                raise ToolError(result.error.message)
        return {"tag": tag}
    """,
)


@dataclass(slots=True)
class Job:
    """One thing that a caller wants done, and every answer that it got."""

    tag: str
    tool: str
    results: list = field(default_factory=list)


async def run_job(seed, number, clients, api, req_id_share=0.3):
    choose = random.Random(f"{seed}/{number}")
    job = Job(str(number), choose.choices(list(_SHARES), list(_SHARES.values()))[0])
    arguments = {"tag": job.tag, "sleep": 0.2 if choose.random() < 0.02 else 0}
    req_id = job.tag if choose.random() < req_id_share else None
    user, sends = choose.choice(_USERS), 2 if req_id and choose.random() < 0.2 else 1
    if choose.random() < 0.01:
        api.script[job.tag] = [(choose.choice([503, 0]), {})]
    # Only a req_id makes it safe to send a write again, also through the other client.
    while len(job.results) < sends:
        result = await choose.choice(clients).call(job.tool, arguments, user=user, req_id=req_id)
        job.results.append(result)
        if req_id and sends < 4 and result.error and result.error.type in ("Unavailable", "WorkerLost"):
            sends += 1
    return job
