from tests.deploy.support import DEPLOY, RULES, output, read_yaml, run
from tests.support.programs import REPOSITORY

CASES = REPOSITORY / "tests" / "deploy" / "rule_cases.yaml"


def test_the_rules_pass_their_cases():
    output(run("promtool", "test", "rules", CASES))


def test_each_alert_has_a_case_that_fires_one_that_does_not_and_a_line_in_the_manual():
    rules = (rule for group in read_yaml(RULES)["groups"] for rule in group["rules"])
    alerts = {rule["alert"] for rule in rules if "alert" in rule}
    cases = [case for test in read_yaml(CASES)["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == alerts
    assert {case["alertname"] for case in cases if not case.get("exp_alerts")} == alerts
    manual = (DEPLOY.parent / "docs" / "how-to/deploy.md").read_text()
    assert {alert for alert in alerts if f"`{alert}`" not in manual} == set()
