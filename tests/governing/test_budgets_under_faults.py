"""Budgets while a worker dies, and when Redis loses its data."""

import asyncio
import shutil
from collections import Counter
from decimal import Decimal

import pytest

from tests.fleet.support import (
    PATIENCE,
    outcome,
    registry,
    write,
)
from tests.governing.budgets import ANY_AMOUNT, agent, budget, off_the_hour, used  # noqa: F401
from tests.support.fleet import eventually
from tests.support.postgres import Postgres

REGISTRY = registry(
    write("pay", input_schema=ANY_AMOUNT, concurrency=60, per_worker=20, circuit_breaker=False),
    agents={"many": agent(budget(42), budget(5, each="user")), "bot": agent(budget(10, each="user"))},
)


def test_a_thousand_calls_at_once_on_three_workers_with_one_killed_never_pass_a_budget(own_fleet, api):
    fleet = own_fleet
    victim, *_ = fleet.workers(3)

    async def call_and_kill():
        clients = [fleet.async_client("many") for _ in range(4)]
        # Four users want twice their own budgets, and all together want more than the shared one.
        users = [f"user{number % 4 if number < 400 else 4 + number % 20}" for number in range(1000)]
        calls = asyncio.gather(
            *(
                clients[number % 4].call(
                    "pay", {"amount": 0.1, "tag": user, "hold": number < 400}, user=user, max_wait=PATIENCE
                )
                for number, user in enumerate(users)
            )
        )
        await asyncio.to_thread(
            eventually, lambda: sum(each.ended > 1e100 for each in api.log) == 60, PATIENCE
        )
        victim.kill()
        while not calls.done():
            api.release()
            await asyncio.wait([calls], timeout=0.02)
        return calls.result()

    endings = Counter(map(outcome, asyncio.run(call_and_kill())))
    assert endings == {("success", "yes"): 400, ("WorkerLost", "unknown"): 20, ("OverBudget", "no"): 580}
    assert len(api.log) == 420 and max(Counter(each.tag for each in api.log).values()) <= 50
    assert {
        each.budget.each: each.used for each in fleet.ledger("status").budgets if each.agent == "many"
    } == {
        "agent": 42,
        "user": 5,
    }


@pytest.fixture
def postgres():
    with Postgres() as server:
        yield server


def empty_redis(fleet):
    fleet.kill_redis()
    shutil.rmtree(fleet.root / ".reach" / "redis" / "appendonlydir")
    fleet.start_redis()


@pytest.mark.parametrize(
    "new_worker", [None, "with PostgreSQL", "without a database"], ids=lambda each: each or "the same worker"
)
def test_budgets_outlast_an_emptied_redis_and_no_call_slips_in_before(own_fleet, api, request, new_worker):
    fleet, bot, user = own_fleet, own_fleet.client(), "dana:\0"
    if new_worker == "with PostgreSQL":
        fleet.env["REACH_DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
    keeper, worker = fleet.keeper(), fleet.worker()
    assert bot.call("pay", {"amount": 7.1}, user=user, max_wait=PATIENCE).status == "success"
    eventually(lambda: not fleet.redis.exists("reach:budgets-unsaved"), PATIENCE)
    fleet.stop(keeper)

    if new_worker:
        fleet.stop(worker)
    empty_redis(fleet)
    if new_worker:
        fleet.worker(env={"REACH_REDIS_URL": fleet.url, "REACH_HOME": "own"})
    eventually(lambda: fleet.redis.exists("reach:catalog"))
    # This one goes first: behind waiting calls, so short a max_wait could be refused as Overloaded.
    assert "no keeper has restored" in bot.call("pay", {"amount": 1}, user=user, max_wait=0.2).error.message
    early = [bot.submit("pay", {"amount": each}, user=user, max_wait=PATIENCE) for each in (3, 2.9)]

    fleet.keeper()
    fleet.keeper()
    assert [outcome(bot.wait(each, PATIENCE))[0] for each in early] == ["OverBudget", "success"]
    assert (len(api.log), used(fleet, "bot")) == (2, Decimal(10))
