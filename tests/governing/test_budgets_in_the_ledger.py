"""The ledger's own arithmetic and calendar, with the test in the place of its clock and of workers."""

import calendar
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from reach_workers.admission import Admission
from reach_workers.calls import Call
from reach_workers.catalog.budgets import Budget
from reach_workers.catalog.definitions import AgentPolicy, Limits, Tool
from reach_workers.ledger.connection import lua_library
from reach_workers.ledger.encoding import submission
from tests.ledger.bench import DIGEST, Bench
from tests.ledger.conftest import bare_fleet  # noqa: F401

PAY = Tool(
    name="pay", level="L1", scope="pay", input_schema={"type": "object"}, digest=DIGEST, limits=Limits()
)


class BudgetBench(Bench):
    def __init__(self, fleet, **fields):
        budget = Budget(of="amount", tools=("pay",), **fields)
        super().__init__(
            fleet,
            tools=(PAY,),
            agents={"bot": AgentPolicy(scopes=("*",), acts_for=("*",), budgets=(budget,))},
        )
        self.join("worker")
        self.catalog, self.made = self.run(self.ledger.catalog()), 0

    def set_clock(self, moment):
        _, source = lua_library()
        assert "command('TIME')" in source
        source = source.replace("command('TIME')", f"{{ {int(moment.timestamp())}, 0 }}")
        self.redis.function_load(source, replace=True)

    def pay(self, *amounts, users=None):
        """The calls' errors. The calls that have none stay on their queue."""
        entries, admission = [], Admission(self.catalog)
        for amount, user in zip(amounts, users or [None] * len(amounts), strict=True):
            self.made += 1
            call = Call(call_id=str(self.made), tool_name="pay", agent_id="bot", user_id=user)
            call.arguments = {"amount": amount}
            admission.admit(call)
            entries.append(submission(call, None))
        return [each and each.error for each in self.run(self.ledger.submit(entries, self.catalog.version))]

    def cancel(self, number):
        self.run(self.ledger.operate("cancel", id=str(number)))

    @property
    def status(self):
        return self.run(self.ledger.budgets.status(self.catalog))[0]


@pytest.fixture
def bench(bare_fleet):  # noqa: F811
    benches = []
    yield lambda **fields: benches.append(BudgetBench(bare_fleet, **fields)) or benches[-1]
    for each in benches:
        each.close()
    bare_fleet.redis.function_flush()


def test_sums_equal_those_of_decimal_arithmetic(bench):
    chance, most = random.Random(1), Decimal("999999999999.999999999999")
    ledger = bench(max=most, per="month")
    amounts = [Decimal(chance.randrange(10 ** chance.randrange(1, 22))).scaleb(-12) for _ in range(500)]
    assert not any(ledger.pay(*(f"{each:f}" for each in amounts)))
    for number in range(1, 501, 3):
        ledger.cancel(number)
    used = sum(amounts) - sum(amounts[::3])
    assert ledger.status.used == used
    fits, over = ledger.pay(f"{most - used:f}", "0.000000000001")
    assert (fits, over.type, ledger.status.used) == (None, "OverBudget", most)


def test_each_month_ends_when_the_calendar_says(bench):
    ledger = bench(max=Decimal(1), per="month")
    for year, month in ((year, month) for year in (2027, 2028) for month in range(1, 13)):
        last = datetime(year, month, calendar.monthrange(year, month)[1], 23, 59, 59, tzinfo=UTC)
        ledger.set_clock(last.replace(day=1, hour=0, minute=0, second=0))
        assert ledger.pay(1) == [None]
        ledger.set_clock(last)
        (error,) = ledger.pay(1)
        assert (error.retry_after, f"{last + timedelta(seconds=1):%Y-%m-%d} 00:00" in error.message) == (
            1,
            True,
        )


def test_a_call_of_yesterday_gives_nothing_back_to_today(bench):
    ledger, noon = bench(max=Decimal(10), per="day"), datetime(2030, 5, 5, 12, tzinfo=UTC)
    for moment in (noon, noon + timedelta(days=1)):
        ledger.set_clock(moment)
        assert ledger.pay(10) == [None]
    ledger.cancel(1)
    assert ledger.status.used == 10


def test_the_keeper_is_given_every_changed_amount_once(bench):
    ledger, users = (
        bench(max=Decimal(10_000), per="month", each="user"),
        [f"user:{n}" for n in range(1, 4501)],
    )
    ledger.pay(*range(1, 4501), users=users)
    ledger.redis.set("reach:events-epoch", "first")
    copied, saved, more = [], [], True
    while more:
        saved, more = ledger.run(ledger.ledger.budgets.unsaved("first", saved))
        copied += saved
    assert sorted((Decimal(each.amount), each.user) for each in copied) == list(enumerate(users, 1))
    ledger.pay(1, users=[saved[0].user])  # while the keeper stores the last ones
    (changed,), _ = ledger.run(ledger.ledger.budgets.unsaved("first", saved))
    assert Decimal(changed.amount) == Decimal(saved[0].amount) + 1
    assert (ledger.status.users, len(ledger.status.top_users), ledger.status.used >= 4500) == (4500, 5, True)
