"""An operator's pages say what is true, and their forms do only what was asked."""

import json
import os
import re
import signal
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.console.shop import Visitor, open_shop
from tests.support.fleet import freeze
from tests.support.upstream import Upstream

FORMS = '''
from typing import Any

from reach_workers import tool


@tool(name="form.any", level="L1")
async def show(free: Any = 0, either: dict | str = "", maybe: str | None = "unset", rows: list = []) -> str:
    """Show what arrived."""
    return repr([free, either, maybe, rows])


@tool(name="form.login", level="L2", sensitive=["password"])
async def login(password: str = "") -> int:
    """Count a password's characters."""
    return len(password)
'''


def http(name, upstream, **more):
    usual = {"description": "Read.", "method": "GET", "retry_policy": {"max_retries": 0}}
    return {"name": name, "endpoint": f"/?tag={name}", "upstream": upstream, **usual, **more}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Upstream() as api:
        address = {"base_url": f"http://{api.address}"}
        retries = {"max_retries": 2, "retry_on_timeout": True, "backoff_seconds": 0.01}
        registry = {
            "upstreams": {
                "shared": address | {"circuit_breaker": {"failures": 5, "reset_seconds": 600}},
                "limited": address | {"rate_limit": "50/s"},
            },
            "tools": [
                *(http(f"pay.{name}", "shared") for name in ("a", "b", "culprit")),
                http("lone.broken", "limited", circuit_breaker={"failures": 5, "reset_seconds": 600}),
                http("lone.mended", "limited", circuit_breaker={"failures": 1, "reset_seconds": 0.1}),
                http("lone.paused", "limited"),
                http("lone.slow", "limited", endpoint="/?sleep=1", timeout_seconds=0.3, retry_policy=retries),
            ],
        }
        more = {"http.yaml": json.dumps(registry), "forms.py": FORMS}
        with open_shop(tmp_path_factory.mktemp("shop"), more=more) as gateway:
            gateway.api = api
            yield gateway


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fail(shop, tool, times):
    shop.api.script[tool] = [(500, {})] * times
    for _ in range(times):
        shop.post_call(tool)


def row_of(shop, page, tool):
    """The tool's name, state and reasons on the overview."""
    shop.fleet.audit()
    page.goto(f"{shop.url}/?q={tool}")
    return page.locator(".health tbody th")


def test_the_culprit_comes_first_and_every_report_names_it(shop, page):
    fail(shop, "pay.culprit", 5)
    errors = [shop.post_call(tool).json()["error"] for tool in ["pay.a"] * 20 + ["pay.b"]]
    held = r"held\s+held by the breaker of upstream shared, because pay.culprit fails"
    expect(row_of(shop, page, "pay.")).to_have_text(
        [re.compile(r"pay.culprit\s+failing\s+breaker open · UpstreamError: .*500"), *[re.compile(held)] * 2]
    )
    assert "upstream shared, where pay.culprit has failed repeatedly" in errors[-1]["message"]
    assert [row["error_message"] for row in shop.fleet.audit("tool_name = 'pay.b'")] == [
        errors[-1]["message"]
    ]
    assert "because pay.culprit fails" in " ".join(shop.fleet.run("status", "pay.b").stdout.split())


def test_the_reason_is_the_upstreams_error_and_not_the_breaker(shop, page):
    fail(shop, "lone.broken", 30)
    expect(row_of(shop, page, "lone.broken")).to_contain_text(re.compile(r"failing\s+.*UpstreamError: .*500"))
    assert "CircuitOpen" not in page.content()


def test_a_half_open_breaker_with_no_recent_calls_is_not_failing(shop, page):
    fail(shop, "lone.mended", 1)
    expect(row_of(shop, page, "lone.mended")).to_contain_text("failing")
    with closing(sqlite3.connect(shop.fleet.root / ".reach" / "reach.db", isolation_level=None)) as database:
        database.execute("UPDATE tool_activity SET at = at - 300000 WHERE tool = 'lone.mended'")
    expect(row_of(shop, page, "lone.mended")).to_contain_text(re.compile(r"idle\s+breaker half open"))


def test_a_paused_tool_is_stopped_and_then_healthy_and_its_audit_says_who_paused_it(shop, page):
    page.goto(f"{shop.url}/tools/lone.paused")
    button(page, "Pause").click()
    expect(button(page, "Resume")).to_be_focused()
    for _ in range(3):
        assert shop.post_call("lone.paused", max_wait=0.6).json()["error"]["type"] == "Expired"
    expect(row_of(shop, page, "lone.paused")).to_have_text(re.compile(r"stopped\s+paused\s*$"))
    Visitor(shop, "root").submit("/tools/lone.paused/steer", action="resume")
    expect(row_of(shop, page, "lone.paused")).to_have_text(re.compile(r"\sok\s+all its calls were refused"))
    page.get_by_role("link", name="lone.paused").click()
    page.get_by_role("link", name="its calls in the audit").click()
    expect(page.locator("tbody tr").last).to_have_text(
        re.compile('limits changed.*root.*"paused": true', re.DOTALL)
    )


def test_figures_mean_what_they_say(shop, page):
    shop.post_call("orders.export", {"seconds": "soon"})
    row_of(shop, page, "orders.export")
    expect(page.locator("[data-label=Latency]")).to_have_text("–")
    assert shop.post_call("lone.slow").json()["attempts"] == 3
    expect(row_of(shop, page, "lone.slow")).to_contain_text(
        re.compile("attempts run for .* in all; each may take 300 ms")
    )

    page.goto(f"{shop.url}/tools/lone.slow")
    expect(page.locator("#limits")).to_contain_text("the limits of upstream limited: 50/s")
    page.get_by_label("Rate", exact=True).fill("1.5/s")
    button(page, "Set limits").click()
    expect(page.locator("#limits")).to_contain_text("1.5/s (override)")
    expect(page.get_by_label("Rate", exact=True)).to_have_value("1.5/s")


def test_a_form_changes_only_what_was_changed_in_it(shop, page):
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{shop.url}/tools/orders.get")
    for tab, field, text, shown in (
        (page, "At once", "3", "3 at once (override)."),
        (other, "Rate", "5/s", "3 at once (override), 5/s (override)."),
        (page, "At once", "", "10 at once, 5/s (override)."),
    ):
        tab.get_by_label(field, exact=True).fill(text)
        button(tab, "Set limits").click()
        expect(tab.locator("#limits")).to_contain_text(shown)


def test_pausing_loses_nothing_that_was_typed_even_when_the_session_has_ended(shop, page):
    page.goto(f"{shop.url}/tools/web.echo")
    page.get_by_label("text").fill("half an argument")
    page.get_by_label("Rate", exact=True).fill("7/s")
    shop.fleet.redis.delete("reach:signed-in:root")
    button(page, "Pause").click()
    expect(page.get_by_text("Your session has ended.")).to_be_visible()
    Visitor(shop, "root").share_session(page)
    button(page, "Pause").click()
    expect(page.get_by_role("alert")).to_contain_text("not set yet")
    expect(page.locator("#health")).to_contain_text("stopped")
    expect(page.get_by_label("text")).to_have_value("half an argument")
    button(page, "Set limits").click()
    expect(page.locator("#limits")).to_contain_text("7/s (override)")


def test_try_it_sends_json_as_a_value_and_quoted_text_as_text(shop, page):
    page.goto(f"{shop.url}/tools/form.any")
    for typed, shown in (
        (['{"a": 1}', '{"b": [2]}', "null"], "[{'a': 1}, {'b': [2]}, None, []]"),
        (['"12"', "12", '"null"'], "['12', '12', 'null', []]"),
        (["plain", '{"b": 2,}', "[x]"], "either is not valid JSON: "),
        (["plain", "words", "[x]"], "['plain', 'words', '[x]', []]"),
        (["1", "a", "长" * 4000], "[1, 'a', '长长"),
    ):
        for name, text in zip(("free", "either", "maybe"), typed, strict=True):
            page.get_by_label(name).fill(text)
        button(page, "Call").click()
        expect(page.locator("#tried")).to_contain_text(shown)
    page.get_by_label("rows").press_sequentially("[\n1 2]")
    expect(page.get_by_label("rows")).to_have_value("[\n1 2]")
    button(page, "Call").click()
    expect(page.get_by_role("alert")).to_contain_text("at line 2, column 3")


@pytest.mark.parametrize("scripts", [True, False])
def test_a_sensitive_field_is_kept_for_the_next_call_and_not_shown(shop, page_of, scripts):
    page = page_of("root", java_script_enabled=scripts)
    page.goto(f"{shop.url}/tools/form.login")
    page.get_by_label("password").fill("hunter2")
    seen = []
    for _ in range(2):
        button(page, "Call").click()
        card = page.locator(".confirm" + "".join(f":not(#{each})" for each in seen))
        seen.append(card.get_attribute("id"))
        assert "hunter2" not in page.locator("main").inner_text()
    waiting = [call for call in shop.client(person="root").approvals() if f"card-{call.call_id}" in seen]
    assert [call.arguments for call in waiting] == [{"password": "hunter2"}] * 2


@pytest.mark.parametrize(
    ("field", "text", "found"),
    [
        ("User", "Dana", "dana"),
        ("User", "zhang", "Wei.Zhang"),
        ("User", "éMILE", "Émile"),
        ("User", '"dana"', "dana"),
        ("Tool", "STOCK.*", "stock.check"),
        ("Event", "catalog changed", "catalog changed"),
    ],
)
def test_the_audit_is_searched_in_any_case_by_a_part_or_a_glob(shop, page, field, text, found):
    for user in ("dana", "Wei.Zhang", "Émile"):
        shop.post_call("stock.check", user_id=user)
    shop.post_call("orders.get", user_id="nobody")
    shop.fleet.audit()
    page.goto(f"{shop.url}/audit")
    page.get_by_label(field).fill(text)
    with page.expect_navigation():
        button(page, "Search").click()
    rows = page.locator("tbody tr").all_inner_texts()
    assert rows and all(found in row for row in rows)


def test_the_audit_page_says_when_it_is_behind(shop, page):
    keeper = shop.fleet.processes[0]
    freeze(keeper.pid)
    try:
        for _ in range(2):  # the first may be on its way to the keeper already
            shop.post_call("orders.get")
        page.goto(f"{shop.url}/audit")
        expect(page.get_by_text(re.compile(r"the audit are \d+ s behind"))).to_be_visible()
    finally:
        os.kill(keeper.pid, signal.SIGCONT)


def test_a_mistyped_address_is_a_page_for_a_browser_and_json_for_a_program(shop, page):
    for path in ("/aprovals", "/tools/orders.get/steer"):
        assert page.goto(shop.url + path).status == 404
        expect(page.get_by_role("heading")).to_have_text("Not found")
    assert page.goto(f"{shop.url}/audit/").status == 200
    assert shop.http.get("/aprovals").json()["error"]["type"] == "NotFound"
