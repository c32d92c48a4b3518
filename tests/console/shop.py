"""A fleet with healthy, failing and limited tools, an agent, and people with different rights."""

import re
from contextlib import contextmanager

import httpx

from reach_workers.testing.model import ScriptedModel
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway

HOSTILE = "<img src=x onerror=alert(1)></textarea></option><script>alert(2)</script>\"'"

REGISTRY = """
roles:
  support: {scopes: [orders.get, orders.refund, orders.credit, agent.helper]}
  manager: {scopes: [orders.get]}
agents:
  bot: {scopes: ["*"], acts_for: ["*"], auto_approve: [orders.refund], dangerous_tools: [orders.delete]}
  batch: {scopes: ["*"]}
  private: {scopes: ["*"], acts_for: [erin]}
  helper: {model: "openai:any", base_url: "MODEL", description: Helps with orders., scopes: ["orders.*"],
           acts_for: ["*"]}
people:
  dana: {roles: [support]}
  erin: {roles: [support]}
  mona: {roles: [manager]}
  root: {admin: true, scopes: ["*"]}
"""

CODE = f'''
import asyncio
from typing import Annotated, Literal

from pydantic import Field

from reach_workers import Context, ToolError, tool

HOSTILE = {HOSTILE!r}


@tool(name="orders.get", level="L1")
async def get(
    ctx: Context, order: str, lines: int = 1, full: bool = False, tags: list[str] | None = None
) -> dict:
    """Look up an order."""
    return {{"asked": [order, lines, full, tags], "agent": ctx.agent_id, "user": ctx.user_id}}


@tool(name="orders.refund", level="L2")
async def refund(order: str, amount: float) -> dict:
    """Refund an order."""
    return {{"refunded": amount}}


@tool(name="orders.credit", level="L2", approvers=["manager"])
async def credit() -> str:
    """Grant store credit."""
    return "granted"


@tool(name="orders.delete", level="L3")
async def delete() -> str:
    """Delete an order."""
    return "deleted"


@tool(name="orders.export", level="L1", concurrency=1)
async def export(seconds: float) -> str:
    """Export orders."""
    await asyncio.sleep(seconds)
    return "exported"


@tool(name="stock.check", level="L1")
async def check() -> str:
    """Check the stock."""
    raise ToolError("The warehouse is closed.")


@tool(name="web.echo", level="L1", description=HOSTILE)
async def echo(
    text: Annotated[str, Field(description=HOSTILE, examples=[HOSTILE])],
    mode: Literal["fail", HOSTILE] = HOSTILE,
) -> str:
    if mode == "fail":
        raise ToolError(text)
    return text
'''


@contextmanager
def open_shop(folder, env=None, more=None):
    """A `Gateway`; `.model` is the script behind the agent `helper`. `more` are further registry files."""
    with ScriptedModel() as model:
        files = {"access.yaml": REGISTRY.replace("MODEL", model.url), "code.py": CODE, **(more or {})}
        with Fleet(folder, files, env) as fleet:
            fleet.keeper()
            gateway = Gateway(fleet)
            gateway.model, gateway.worker = model, fleet.worker()
            yield gateway


class Visitor(httpx.Client):
    """A browser without scripts."""

    def __init__(self, gateway, person=None):
        super().__init__(base_url=gateway.url, trust_env=False, timeout=60)
        gateway.fleet._clients.append(self)
        if person:
            assert self.submit("/sign-in", key=gateway.key(person=person)).status_code == 303

    def submit(self, path, fields=None, **more):
        token = re.search(r'name="form_token" value="(\w+)"', self.get("/sign-in").text)[1]
        return self.post(path, data={"form_token": token, **(fields or {}), **more})

    def share_session(self, page):
        """Signs a real browser in as the same person, which is quicker than its going through the form."""
        cookie = {"name": "reach_session", "value": self.cookies["reach_session"], "url": str(self.base_url)}
        page.context.add_cookies([cookie])

    def attempt(self, tool, acting_as, **arguments):
        fields = {f"argument:{name}": value for name, value in arguments.items()}
        return self.submit(f"/tools/{tool}", fields | {"as": acting_as})

    @property
    def name(self):
        """Who the console says that this is."""
        found = re.search(r"<bdi>(.*)</bdi>\s*<button[^>]*>Sign out", self.get("/approvals").text)
        return found and found[1]
