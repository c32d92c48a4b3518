"""The ungoverned server that `benchmarks.gateway` compares with: no key, queue, limits or audit."""

import os
from contextlib import asynccontextmanager

import aiohttp
from fastmcp import FastMCP

API = os.environ["BENCH_API"]
_shared = {}


@asynccontextmanager
async def _lifespan(_):
    async with aiohttp.ClientSession() as _shared["http"]:
        yield


server = FastMCP("orders", lifespan=_lifespan)


@server.tool(name="orders.get")
async def get_order(order_id: str) -> dict:
    """Look up one order."""
    async with _shared["http"].get(f"{API}/orders/{order_id}", raise_for_status=True) as reply:
        return await reply.json()


app = server.http_app(stateless_http=True, json_response=True)
