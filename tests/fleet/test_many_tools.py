"""Calls spread over more tools than a worker's blocking pops follow one by one."""

import asyncio

from celery import Celery

from tests.support.fleet import Fleet, eventually
from tests.support.upstream import Upstream

COUNT = 600
TOOL = "  - {{name: t{0}, description: Read., upstream: api, method: GET, endpoint: /t{0}}}\n"


async def test_every_tool_is_served_during_and_after_a_spread_load(tmp_path):
    with Upstream() as api:
        head = (
            f"agents: {{bot: {{scopes: ['*']}}}}\nupstreams: {{api: {{base_url: 'http://{api.address}'}}}}\n"
        )
        registry = head + "tools:\n" + "".join(map(TOOL.format, range(COUNT)))
        with Fleet(tmp_path, {"tools.yaml": registry}) as fleet:
            fleet.worker()
            fleet.worker("--tools", "t1")
            slots = asyncio.Semaphore(32)

            async def call(number):
                async with slots:
                    return (await reach.call(f"t{number}")).status

            async with fleet.async_client() as reach:
                assert set(await asyncio.gather(*map(call, range(COUNT)))) == {"success"}
                with Celery(broker=fleet.url, backend=fleet.url, set_as_current=False) as app:
                    task = app.send_task(
                        "reach.call", kwargs={"tool_name": "t7", "agent_id": "bot"}, queue="reach.t7"
                    )
                    assert task.get(30)["status"] == "success"
                eventually(lambda: fleet.redis.info("clients")["blocked_clients"] >= 4)
                assert await call(300) == await call(COUNT - 1) == "success"
            assert len(api.seen()) == COUNT + 3
