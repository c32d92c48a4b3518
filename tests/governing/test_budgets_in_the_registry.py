"""What `reach check` makes of a budget."""

from decimal import Decimal

import pytest

from reach_workers.errors import RegistryError
from reach_workers.settings import Settings
from reach_workers.worker.discovery import check_registry
from tests.registry.registries import write

TOOLS = """
tools:
  - name: orders.refund
    endpoint: https://shop.example/refund
    method: POST
    input_schema:
      type: object
      properties:
        order_id: {type: string}
        amount: {type: [number, "null"]}
        fee: {$ref: "#/$defs/Fee"}
      $defs:
        Fee: {type: object, properties: {cents: {type: integer}}}
  - {name: orders.get, endpoint: "https://shop.example/get", method: GET}
"""


def check(root, *budgets, head="", agent="scopes: ['*']"):
    """The first budget is on line 5."""
    listed = "".join(f"\n      - {{{each}}}" for each in budgets)
    write(
        root,
        {"tools.yaml": head + TOOLS, "access.yaml": f"agents:\n  bot:\n    {agent}\n    budgets:{listed}"},
    )
    return check_registry(Settings(root, {}))


@pytest.mark.parametrize(
    ("budget", "problem"),
    [
        ("of: calls, per: day", "`max` is missing"),
        ("of: calls, max: 5", "`per` is missing"),
        ("of: calls, max: 5, per: year", "`per` must be one of minute, hour, day, week, month"),
        ("of: calls, max: 5, per: day, each: team", "`each` must be one of agent, user"),
        ("of: calls, max: 5, per: day, then: warn", "`then` must be one of refuse, approval"),
        ("of: calls, max: 5, per: day, tool: orders.get", "did you mean 'tools'?"),
        ("of: calls, max: 2.5, per: day", "`max` must be a whole number"),
        ("of: cost, max: -1, per: day", "`max` must be a number that is not negative"),
        ("of: cost, max: $400, per: day", "`max` must be a number"),
        ("of: cost, max: .nan, per: day", "`max` must be a number"),
        ("of: cost, max: '1,000', per: day", "`max` must be a number"),
        ("of: cost, max: 1.000, per: day", "may mean thousands"),
        ("of: cost, max: 1e13, per: day", "`max` must be at most"),
        ("of: cost, max: -1e300, per: day", "`max` must be a number that is not negative"),
        ("of: cost, max: 0.0000000000001, per: day", "at most 12 decimal places"),
        ("of: calls, max: 5, per: day, tools: []", "`tools` is empty"),
        ("of: calls, max: 5, per: day, tools: [order.refund]", "did you mean 'orders.refund'?"),
        ("of: calls, max: 5, per: day, tools: ['crm.*']", "'crm.*' matches no tool"),
        ("of: calls, max: 5, per: day, tools: [reach.wait_result]", "no budget counts the built-in tools"),
        ("of: cost, max: 5, per: day, tools: [orders.get]", "none of the budget's tools has a `cost`"),
        ("of: costs, max: 5, per: day", "did you mean 'cost'?"),
        ("of: amonut, max: 5, per: day, tools: [orders.refund]", "did you mean 'amount'?"),
        ("of: amount, max: 5, per: day, tools: ['orders.*']", "orders.get has no argument 'amount'"),
        ("of: order_id, max: 5, per: day", "'order_id' of orders.refund is not a number"),
        ("of: fee, max: 5, per: day", "'fee' of orders.refund is not a number"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_at_its_line(tmp_path, budget, problem):
    with pytest.raises(RegistryError) as raised:
        check(tmp_path, "of: calls, max: 9, per: minute", budget)
    (found,) = raised.value.problems
    assert found.startswith("access.yaml:6: ") and problem in found


@pytest.mark.parametrize(("second", "problem"), [("max: 9", "keep one"), ("max: 9, then: approval", "lower")])
def test_two_budgets_of_one_sum_must_differ_in_what_follows(tmp_path, second, problem):
    with pytest.raises(RegistryError, match=f"access.yaml:6: .*{problem}"):
        check(tmp_path, "of: calls, per: day, max: 5", f"of: calls, per: day, {second}")


def test_budgets_as_people_write_them(tmp_path):
    report = check(
        tmp_path,
        "of: amount, max: 123456789012.123456789012, per: Daily, each: USER",
        "of: fee.cents, max: 10_000, per: week, tools: orders.refund",
        "of: cost, max: '0.50', per: monthly",
        "of: calls, max: 0, per: hour, then: Approval",
    )
    assert [(each.max, each.per) for each in report.catalog.agents["bot"].budgets] == [
        (Decimal("123456789012.123456789012"), "day"),
        (10_000, "week"),
        (Decimal("0.5"), "month"),
        (0, "hour"),
    ]


@pytest.mark.parametrize("where", [{"head": "team: support"}, {"agent": "scopes: ['invoices.*']"}])
def test_a_budget_may_name_another_teams_tool(tmp_path, where):
    report = check(tmp_path, "of: total, max: 5, per: day, tools: [invoices.pay]", **where)
    assert report.catalog.agents["bot"].budgets[0].tools == ("invoices.pay",)


def test_a_model_without_prices_gets_a_warning(tmp_path):
    report = check(tmp_path, "of: cost, max: 5, per: day", agent="model: 'ollama:small'")
    assert any("does not count its model" in each for each in report.warnings)
