import re

import pytest

from reach_workers.errors import RegistryError
from reach_workers.settings import Settings
from reach_workers.worker.discovery import check_registry
from tests.support.kernel import UNCONFINED_IF_NEEDED

BASE = """
tools:
  - {name: orders.get, description: Look up., method: GET, endpoint: "http://127.0.0.1:9/o",
     input_schema: {order_id: string, lines: {type: integer}}}
agents:
  bot: {scopes: [orders.get], acts_for: [dana]}
  idle: {}
"""
CALL = "agent: bot, tool: orders.get, arguments: {order_id: a}"
DAILY = "cron: '@daily'"
TRIGGER = "event: e, agent: bot, tool: orders.get"


def check(folder, section, entry):
    (folder / "registry").mkdir()
    (folder / "registry" / "base.yaml").write_text(BASE)
    (folder / "registry" / "starts.yaml").write_text(f"{section}:\n  one: {{{entry}}}\n")
    return check_registry(Settings(folder, UNCONFINED_IF_NEEDED)).catalog


@pytest.mark.parametrize(
    ("section", "entry", "said"),
    [
        ("schedules", f"cron: '0 8 * *', {CALL}", "has 4 fields"),
        ("schedules", f"cron: '0 25 * * *', {CALL}", "25 > 23"),
        ("schedules", f"cron: 'mon 8 * * *', {CALL}", "'mon' is no minute"),
        ("schedules", f"cron: '*/0 8 * * *', {CALL}", "is no minute"),
        ("schedules", f"cron: '0 1-5-7 * * *', {CALL}", "is no hour"),
        ("schedules", f"cron: '0 8 30 2 *', {CALL}", "is not valid"),
        ("schedules", f"cron: '0 8 1 * mon', {CALL}", "limits both"),
        ("schedules", f"{DAILY}, timezone: Europe/Berln, {CALL}", "such as 'Europe/Berlin'"),
        ("schedules", f"{DAILY}, agent: bto, tool: orders.get", "unknown agent 'bto'"),
        ("schedules", f"{DAILY}, agent: bot, tool: order.get", "did you mean 'orders.get'"),
        ("schedules", f"{DAILY}, agent: bot, tool: orders.get", "order_id"),
        ("schedules", f"{DAILY}, agent: idle, tool: orders.get", "needs scope"),
        ("schedules", f"{DAILY}, user: lee, {CALL}", "may not act for"),
        ("schedules", f"{DAILY}, agent: bot, prompt: Hello", "has no `model`"),
        ("schedules", f"{DAILY}, agent: bot", "either a `tool`"),
        ("triggers", f"{TRIGGER}, from_event: {{order: data.id}}", "did you mean 'order_id'"),
        ("triggers", f"{TRIGGER}, from_event: {{lines: data.n}}", "order_id"),
        ("triggers", f"{TRIGGER}, from_event: {{order_id: 'data.['}}", "JMESPath"),
        ("triggers", f"{TRIGGER}, arguments: {{order_id: '{{{{ data.id }}}}'}}", "never pasted"),
        ("triggers", f"event: e, when: {{total: {{minimun: 5}}}}, {CALL}", "minimun"),
    ],
)
def test_a_faulty_entry_is_refused_with_its_place(tmp_path, section, entry, said):
    with pytest.raises(RegistryError, match=rf"starts\.yaml:2: .*{re.escape(said)}"):
        check(tmp_path, section, entry)


def test_spacing_and_case_do_not_matter(tmp_path):
    entry = f"cron: ' 0  8 * * Mon', timezone: america/new york, {CALL}"
    schedule = check(tmp_path, "schedules", entry).schedules["one"]
    assert (schedule.cron, schedule.timezone) == ("0 8 * * Mon", "America/New_York")
