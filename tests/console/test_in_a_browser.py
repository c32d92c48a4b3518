import json
import re
from urllib.parse import urlencode

from playwright.sync_api import expect

from reach_workers.testing.model import use
from tests.console.shop import HOSTILE
from tests.support.fleet import eventually

SOON = {"timeout": 60_000}


def test_trouble_rises_to_the_top_with_its_reason_while_focus_and_typing_stay(shop, page):
    bot, rows = shop.client(), page.locator(".health tbody tr")
    page.goto(shop.url)
    page.keyboard.press("/")
    page.keyboard.type("half a na")
    page.get_by_role("link", name="orders.get").focus()
    for _ in range(3):
        bot.call("stock.check", {})
        bot.call("orders.get", {})
    held = [bot.submit("orders.export", {"seconds": 14}, max_wait=120) for _ in range(8)]
    expect(rows.nth(0)).to_contain_text(
        re.compile(r"stock.check\s+failing\s+ToolError: The warehouse"), **SOON
    )
    expect(rows.nth(1)).to_contain_text(
        re.compile(r"export\s+slow\s+waits on tool orders.export concurrency")
    )
    expect(rows.filter(has_text="orders.get")).to_have_class(
        "ok", **SOON
    )  # a caller's mistakes are not its fault
    expect(rows.nth(0).locator("path.failed")).to_be_visible()
    expect(page.get_by_role("link", name="orders.get")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("half a na")

    for call_id in reversed(held):
        bot.cancel(call_id)
    watching = shop.fleet.spawn("status", "--watch")
    eventually(lambda: watching.log.read_text().count("in trouble") >= 2, 60)
    assert re.search(
        r"WORKERS\nstock.check +failing .* 100% .*\n  ToolError: The wareh", watching.log.read_text()
    )
    watching.kill()


def test_an_admin_pauses_a_tool_and_sets_and_resets_its_limits(shop, page):
    def status():
        return json.loads(shop.fleet.run("status", "orders.refund", "--json").stdout)["tools"][0]

    page.goto(f"{shop.url}/tools/orders.refund")
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.locator("#health")).to_contain_text(re.compile(r"stopped\s+paused"))
    page.get_by_label("At once").fill(" 3")
    page.get_by_label("Rate", exact=True).fill("5/s,100 per hour")
    page.keyboard.press("Enter")
    expect(page.locator("#limits")).to_contain_text("3 at once (override), 5/s 100/h (override)")
    page.get_by_label("At once").fill("")
    page.get_by_role("button", name="Set limits").click()
    expect(page.locator("#limits")).to_contain_text("10 at once, 5/s 100/h (override)")
    assert status()["paused"]
    page.get_by_role("button", name="Reset").click()
    expect(page.get_by_role("button", name="Reset")).to_be_hidden()
    page.get_by_role("button", name="Resume", exact=True).click()
    expect(page.get_by_role("button", name="Pause", exact=True)).to_be_visible()
    assert (now := status())["override"] is None and not now["paused"]
    assert {row["actor"] for row in shop.fleet.audit("event = 'limits_changed'")} == {"root"}


def test_a_chat_is_confirmed_by_keyboard_and_its_trace_runs_from_request_to_answer(shop, page):
    shop.model.play(use("orders.refund", order="SO-1", amount=60), f"Refunded. {HOSTILE}", "You are welcome.")
    page.goto(f"{shop.url}/chat")
    page.get_by_label("Message").fill("Refund SO-1")
    page.keyboard.press("Enter")
    expect(page.locator(".confirm")).to_contain_text("SO-1", **SOON)
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Approve")).to_be_focused()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(page.locator(".bubble").last).to_have_text(f"Refunded. {HOSTILE}", **SOON)
    trace = page.get_by_role("link", name="Trace").get_attribute("href")
    for _ in range(2):
        page.keyboard.press("Tab")
    page.keyboard.type("Thanks\n")
    expect(page.locator(".bubble").last).to_have_text("You are welcome.", **SOON)
    page.reload()
    expect(page.locator(".bubble")).to_have_count(4)

    shop.fleet.audit()
    page.goto(shop.url + trace)
    steps = ["agent.helper", "Request", "Tools offered", "Model", "orders.refund", "Model", "Answer"]
    expect(page.locator("summary .label")).to_contain_text(steps)
    expect(page.locator(".said dd")).to_have_text(["Refund SO-1", f"Refunded. {HOSTILE}"])
    refund = page.locator("details", has=page.locator("code", has_text="orders.refund"))
    bars = (page.locator("details rect.run").first, refund.locator(".person"), refund.locator(".run"))
    whole, asked, ran = (each.bounding_box() for each in bars)
    assert whole["x"] <= asked["x"] < ran["x"] <= whole["x"] + whole["width"]
    refund.locator("summary").press("Enter")
    expect(refund.get_by_text("by root")).to_be_visible()


def test_the_audit_is_filtered_and_paged(shop, page):
    bot = shop.client()
    for number in range(55):
        bot.call("orders.get", {"order": f"paged-{number}"}, user="pat")
    bot.call("stock.check", {}, user="pat")
    shop.fleet.audit()
    page.goto(f"{shop.url}/audit")
    page.get_by_label("User").fill(" pat ")
    page.get_by_label("Outcome").select_option("success")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Older events").click()
    expect(page.locator("tbody tr")).to_contain_text([f'"paged-{number}"' for number in range(4, -1, -1)])
    page.get_by_label("Outcome").select_option("ToolError")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_text([re.compile("The warehouse is closed")])
    page.get_by_label("Before").fill("2020-01-01T00:00")
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_text("No event matches.")).to_be_visible()


def test_hostile_text_stays_text_and_every_page_fits_a_phone(shop, page):
    long = HOSTILE + "w" * 150
    for tool, mode in (("web.echo", "fail"), ("web.echo", HOSTILE), (long, "fail")):
        shop.post_call(tool, {"text": long, "mode": mode}, user_id=long, trace_id=long)
    shop.post_call("orders.credit", user_id=long)
    shop.fleet.audit()
    page.set_viewport_size({"width": 360, "height": 740})

    def check():
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.locator("main img, main script").count() == 0, page.url
        assert page.evaluate("document.documentElement.scrollWidth") == 360, page.url

    named = urlencode({"id": long})
    for path in ("/", "/tools", "/approvals", f"/audit?{named}", f"/trace?{named}", "/tools/web.echo"):
        page.goto(shop.url + path)
        check()
    page.get_by_label("text").fill(HOSTILE)
    page.get_by_label("mode").select_option(HOSTILE)
    page.get_by_role("button", name="Call").click()
    expect(page.locator("#call-view")).to_contain_text(HOSTILE, **SOON)
    expect(page.get_by_label("text")).to_have_value(HOSTILE)
    check()


def test_a_page_says_when_it_is_no_longer_live(shop, page):
    page.goto(shop.url)
    expect(page.get_by_role("button", name="Live")).to_be_visible()
    page.context.clear_cookies()
    expect(page.get_by_role("button", name="Not live")).to_be_visible(**SOON)
    expect(page.get_by_text("Your session has ended.")).to_be_visible()
    expect(page.locator(".health")).to_be_visible()
