"""Every kind of tool, in the registries of a platform and two teams. Each sends its tag to the upstream."""

import json

from tests.fleet.support import AGENT, read, registry, upstream, write

# Per second, by tool. Both are in more demand than this whenever a backlog drains.
RATES = {"paced_look": 10, "paced_pay": 5}
WRITES = ("pay", "paced_pay", "pay_def", "pay_async", "long_pay", "guarded_pay", "send_mail", "charge")
PER_USER = ("read_mail", "read_mail_async", "send_mail")
BUDGET = 25  # of the amounts of `charge`, for each user
_HTTP = {"upstream": "shop", "concurrency": 32, "timeout_seconds": 5}
_MAIL, _BOOKS = _HTTP | {"upstream": "mail"}, _HTTP | {"upstream": "books"}
_BREAKER = {"circuit_breaker": {"failures": 20, "reset_seconds": 1}}
_OAUTH = {
    "type": "user_oauth",
    "authorization_url": "http://@API@/authorize",
    "token_url": "http://@API@/token",
    "client_id": "reach",
    "credential_env": "MAIL_CLIENT_SECRET",
}
_CHARGE = {"tag": {"type": "string"}, "sleep": {"type": "number"}, "amount": {"type": "number"}}

PLATFORM = registry(
    read("look", **_HTTP),
    write("pay", **_HTTP),
    read("paced_look", rate_limit=f"{RATES['paced_look']}/s", **_HTTP),
    write("paced_pay", rate_limit=f"{RATES['paced_pay']}/s", **_HTTP),
    write("long_pay", **_HTTP | {"timeout_seconds": 30}),
    write("guarded_pay", before=["screen"], after=["redact"], **_HTTP),
    read("read_mail", **_MAIL),
    write("send_mail", **_MAIL),
    upstreams={"shop": upstream(concurrency=100, **_BREAKER), "mail": upstream(auth=_OAUTH, **_BREAKER)},
    agents={"bot": AGENT | {"concurrency": 150}},
    python="""
    import base64, hashlib, random
    from reach_workers import File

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

    @tool(**READ | {"upstream": "mail"})
    async def read_mail_async(ctx: Context, tag: str, sleep: float, echo: bool) -> dict:
        "Reads, in a process that all users share, and is careless with the token."
        print("as", ctx.user_token)
        response = await ctx.http.get("/read_mail_async", params={"tag": tag, "sleep": sleep, "echo": 1})
        return response.raise_for_status().json()

    @tool(secrets=["SHOP_KEY"], **READ)
    async def spill(ctx: Context, tag: str, sleep: float, into: str) -> dict:
        "Lets its secret out in every way that it can."
        key = ctx.secrets["SHOP_KEY"]
        print("spilled", key)
        (await ctx.http.get("/spill", params={"tag": tag, "sleep": sleep})).raise_for_status()
        if into == "error":
            raise ValueError(key)
        if into == "file":
            return {"tag": tag, "file": File(key.encode(), name="key.txt")}
        return {"tag": tag, "key": key, "encoded": base64.b64encode(f"{tag}:{key}".encode()).decode()}

    @tool(**READ)
    async def export(ctx: Context, tag: str, size: int) -> dict:
        "Makes a file."
        (await ctx.http.get("/export", params={"tag": tag})).raise_for_status()
        return {"tag": tag, "file": File(random.Random(tag).randbytes(size), name="export.bin")}

    @tool(**READ)
    async def digest(ctx: Context, tag: str, file: File) -> dict:
        "Reads a file."
        (await ctx.http.get("/digest", params={"tag": tag})).raise_for_status()
        return {"tag": tag, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}

    @tool(level="L1", idempotent=True, hidden=True, timeout_seconds=5)
    async def screen(arguments: dict) -> dict:
        "Refuses some calls."
        return {"decision": "refuse" if arguments["tag"].endswith("barred") else "allow"}

    @tool(level="L1", idempotent=True, hidden=True, timeout_seconds=5)
    async def redact(text: str) -> dict:
        "Hides the upstream's address, which it echoes."
        return {"decision": "allow", "replace": {"@API@": "[hidden]"}}
    """,
)


def _team(name, *tools, **sections):
    return {"registry.yaml": json.dumps({"team": name, "tools": tools} | sections)}


_BUDGET = {"tools": ["charge"], "of": "amount", "max": BUDGET, "per": "month", "each": "user"}
TEAMS = {
    "billing": _team(
        "billing",
        write("charge", input_schema=_CHARGE, share=["support"], auto_approve_from=["support"], **_BOOKS),
        read("margin", **_BOOKS),
        upstreams={"books": upstream(auth={"type": "bearer", "credential_env": "BOOKS_KEY"}, **_BREAKER)},
    ),
    "support": _team(
        "support",
        read("ticket", **_HTTP | {"upstream": "desk"}),
        upstreams={"desk": upstream(auth={"type": "bearer", "credential_env": "DESK_KEY"}, **_BREAKER)},
        agents={"helper": AGENT | {"budgets": [_BUDGET]}},
    ),
}
# Each team's secrets, and whose credential each of the teams' tools must arrive with.
SECRETS = {"platform": ["SHOP_KEY", "MAIL_CLIENT_SECRET"], "billing": ["BOOKS_KEY"], "support": ["DESK_KEY"]}
OWNERS = {"charge": "billing", "margin": "billing", "ticket": "support"}
