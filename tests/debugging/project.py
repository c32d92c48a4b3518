"""Tools that print, fail and hang in the ways that real ones do."""

import sys
from pathlib import Path

from tests.support.manual import examples

PAGE = "how-to/debug-a-tool.md"
SECRET = "tok-9f8e7d6c5b4a3210"
ENV = {"SHOP_TOKEN": SECRET, "PYTHON": sys.executable, "REACH_EMBEDDINGS": "off"}

REGISTRY = """
upstreams:
  server:
    mcp: {command: ["${PYTHON}", server.py]}
    overrides: {"*": {level: L1, retry_policy: {max_retries: 0}}}
  api: {base_url: "http://${API}"}
  own: {base_url: "http://${API}", auth: {type: bearer, per_user: true}}
tools:
  - {name: api.get, upstream: api, endpoint: /get, input_schema: {tag: string}}
  - {name: api.post, upstream: api, method: POST, endpoint: /post, input_schema: {tag: string}}
agents:
  bot: {scopes: ["*"], acts_for: ["*"]}
people:
  root: {admin: true, scopes: ["*"]}
  dana: {scopes: ["*"]}
"""

CODE = '''
import asyncio, concurrent.futures, ctypes, logging, os, subprocess, sys, threading, time
from reach_workers import Context, File, ToolError, tool

ONCE = {"level": "L1", "retry_policy": {"max_retries": 0}, "circuit_breaker": {"failures": 0}}
everyone = asyncio.Barrier(4)

def slowly(text):
    for each in text:
        sys.stdout.write(each)
        time.sleep(0.001)

@tool(secrets=["SHOP_TOKEN"], sensitive=["pin"], share=["*"], **ONCE)
def blocking(ctx: Context, code: str, pin: str = "") -> None:
    """Run code."""
    exec(code)

@tool(secrets=["SHOP_TOKEN"], sensitive=["pin"], upstream="api", **ONCE)
async def shared(ctx: Context, code: str, pin: str = "") -> None:
    """Run code."""
    names = globals() | locals()
    exec(f"async def body():\\n    {code}", names)
    await names["body"]()

@tool(**ONCE)
async def together(tag: str) -> None:
    """Print in every way, while three other calls do."""
    print(tag, end="")
    await everyone.wait()
    print(" print")
    logging.getLogger("shop").info("%s logging", tag)
    await asyncio.to_thread(print, tag, "thread")
    await asyncio.get_running_loop().run_in_executor(None, print, tag, "executor")
    await (await asyncio.create_subprocess_shell(f"echo {tag} asyncio >&2")).wait()
    subprocess.run(["echo", tag, "subprocess"])
    os.write(2, f"{tag} descriptor\\n".encode())
    await asyncio.sleep(0.2)
    await everyone.wait()
    raise ValueError(f"{tag} failed")

@tool(timeout_seconds=0.5, **ONCE)
def stuck() -> None:
    """Stop, and then hang."""
    print("before the end", end="")
    breakpoint()
    time.sleep(60)

@tool(timeout_seconds=0.5, secrets=["SHOP_TOKEN"], **ONCE)
async def waiting(ctx: Context, stop: bool = False) -> None:
    """Hang."""
    if stop:
        breakpoint()
        print("going on")
    await asyncio.sleep(60)

tries = iter(range(1, 100))

@tool(level="L1", retry_policy={"max_retries": 1, "backoff_seconds": 0.01})
async def flaky() -> None:
    """Fail once."""
    print("try", number := next(tries))
    if number == 1:
        raise ConnectionResetError

@tool(upstream="own", **ONCE)
def as_user(ctx: Context) -> None:
    """Print the user's token."""
    ctx.http.get("/own", params={"tag": "own"})
    slowly(f"token {ctx.user_token} end\\n")

@tool(**ONCE)
def join(parts: list[File] | None, title: str) -> File:
    """Join files."""
    return File(title.encode() + b"".join(each.read_bytes() for each in parts), name="joined.txt")

@tool(calls=["api.get"], **ONCE)
def relay(ctx: Context, name: str) -> object:
    """Call another tool."""
    result = ctx.call(name, {"tag": "nested"})
    return result.error.type if result.error else result.data
'''


def files():
    return {"registry.yaml": REGISTRY, "tools.py": CODE, "receipts.py": examples(PAGE, "python")[0]}


def add_server(root):
    (root / "server.py").write_text(Path(__file__).with_name("server.py").read_text())
