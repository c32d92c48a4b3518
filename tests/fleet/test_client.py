"""One client, shared between threads, event loops and processes."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

from tests.fleet.support import PATIENCE, outcome, read, registry

REGISTRY = registry(read("look", concurrency=50))


def echoes(client, name, count=10):
    return all(
        client.call("look", {"tag": f"{name}-{n}"}).data == {"tag": f"{name}-{n}"} for n in range(count)
    )


def test_each_thread_gets_its_own_results(bot):
    with ThreadPoolExecutor(32) as threads:
        assert all(threads.map(lambda name: echoes(bot, name), range(32)))


def test_an_async_client_serves_one_loop_after_another_and_several_at_once(fleet):
    client = fleet.async_client()

    async def tags(name):
        results = await asyncio.gather(*(client.call("look", {"tag": f"{name}-{n}"}) for n in range(10)))
        assert not [each.error for each in results if each.error]
        return [each.data["tag"] for each in results]

    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda name: asyncio.run(tags(name)), range(9)))
    assert found == [[f"{name}-{n}" for n in range(10)] for name in range(9)]


async def test_a_program_that_stalls_while_it_connects_does_not_blame_redis(fleet):
    """A blocked loop, or a starved process, lets the timeout for connecting pass while Redis is well."""
    async with fleet.async_client() as client:
        call = asyncio.create_task(client.call("look", {"tag": "late"}))
        for _ in range(5):  # far enough to have begun connecting
            await asyncio.sleep(0)
        time.sleep(3.2)  # noqa: ASYNC251
        assert (await call).error is None


def test_a_client_works_on_both_sides_of_a_fork(bot):
    def child(name):
        assert echoes(bot, name)
        bot.close()

    assert echoes(bot, "before")
    children = [
        multiprocessing.get_context("fork").Process(target=child, args=[n], daemon=True) for n in range(3)
    ]
    for each in children:
        each.start()
    assert echoes(bot, "during")
    for each in children:
        each.join(PATIENCE)
    assert [each.exitcode for each in children] == [0] * 3
    assert echoes(bot, "after")


def test_a_call_that_outlasts_its_wait_is_pending_for_any_client_of_its_agent(fleet, bot, api):
    pending = bot.call("look", {"tag": "x", "hold": True}, wait=0.05)
    api.wait_for()
    assert (pending.status, outcome(bot.wait(pending.call_id, 0.05))) == ("pending", ("pending", "unknown"))
    with ThreadPoolExecutor(4) as threads:
        waits = [
            threads.submit(each.wait, pending.call_id) for each in (bot, bot, fleet.client(), fleet.client())
        ]
        api.release()
    assert [each.result().data for each in waits] == [{"tag": "x"}] * 4


async def test_a_task_that_is_cancelled_does_not_disturb_the_others(fleet, api):
    async with fleet.async_client() as client:
        calls = [asyncio.create_task(client.call("look", {"tag": str(n)})) for n in range(20)]
        await asyncio.sleep(0)
        for each in calls[::2]:
            each.cancel()
        results = await asyncio.gather(*calls[1::2])
    assert [each.data["tag"] for each in results] == [str(n) for n in range(1, 20, 2)]
    assert len(api.log) == 10


async def test_closing_a_client_answers_those_who_wait(fleet, api):
    client = fleet.async_client()
    call = asyncio.create_task(client.call("look", {"hold": True}))
    await asyncio.to_thread(api.wait_for)
    await client.close()
    assert outcome(await call) == ("Unavailable", "unknown")
