"""Budgets that name another team's tools, which `reach check` cannot see."""

SALES = """
team: sales
agents:
  seller:
    scopes: ["invoices.*"]
    budgets:
      - {of: calls, max: 0, per: day, tools: ["invoices.*"]}
      - {of: cost, max: 5, per: day, tools: [agent.seller]}
      - {of: calls, max: 5, per: day, tools: [invoices.list, invoices.gte]}
      - {of: amonut, max: 5, per: day}
"""


def test_status_says_what_a_budget_names_that_no_tool_matches(company):
    company.team("sales", {"registry.yaml": SALES}).worker()
    states = [each.state for each in company.ledger("status").budgets]
    assert states == ["no tool matches invoices.gte", "no tool matches amonut", "spent", ""]
    assert "no tool matches invoices.gte" in company.run("status").stdout
