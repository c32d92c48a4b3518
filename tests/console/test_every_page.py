"""Every page passes axe-core, fits a phone and can be walked by keyboard.

A new page needs its address in `PAGES`. With SCREENSHOTS=FOLDER, the test also leaves pictures to look at.
"""

import os
import re
from urllib.parse import urlsplit

import pytest

from reach_workers.console import site
from reach_workers.gateway.services import Services
from reach_workers.testing.model import use
from tests.console.shop import Visitor
from tests.support.fleet import eventually
from tests.support.programs import NODE_MODULES, missing

# An admin opens each. The names in braces come from the fixture `names`.
PAGES = [
    "/",
    "/tools",
    "/tools/orders.get",
    "/tools/stock.check",
    "/calls/{receipt}",
    "/approvals",
    "/approvals/{waiting}",
    "/approvals/{decided}",
    "/connections",
    "/audit",
    "/trace?id={decided}",
    "/chat/helper",
    "/chat/helper?conversation=busy",
    "/docs",
    "/sign-in",
    "/sign-in/link?code={code}",
    "/no-such-page",
]
NOT_PAGES = {"/chat", "/openapi.json", "/sign-in/oidc", "/sign-in/callback"}  # redirects and downloads
# tests/connections has an upstream to connect to, and checks these pages in the same way.
NOT_PAGES |= {"/connect/{upstream}", "/connect/{upstream}/callback", "/client-metadata.json"}
NOT_PAGES |= {"/files/{file}", "/approvals/{call_id}/files/{file}"}
SIZES = {"phone": {"width": 360, "height": 740}, "desktop": {"width": 1280, "height": 800}}

ANSWER = "I refunded **SO-1**:\n\n| order | amount |\n|---|--:|\n| SO-1 | 60 |\n\nSee [the terms](https://a.example)."
VIOLATIONS = """async () => (await axe.run({
    rules: {"target-size": {enabled: true}}, resultTypes: ["violations"]
})).violations
    .filter(each => ["serious", "critical"].includes(each.impact))
    .flatMap(each => each.nodes.map(node => `${each.id}: ${node.html.slice(0, 200)}`))"""
# Notes the controls that Tab has yet to reach, and those that it reached with no visible sign.
WATCH_FOCUS = """() => {
    const controls = document.querySelectorAll("a[href], button:enabled, input, select, textarea, summary");
    window.unreached = new Set([...controls].filter(each => each.checkVisibility()));
    window.unmarked = [];
    addEventListener("focusin", ({target}) => {
        unreached.delete(target);
        const marked = getComputedStyle(target).outlineStyle !== "none" || target.type === "datetime-local";
        if (!marked) unmarked.push(target);
    });
}"""
FOCUS_FAULTS = "[...unreached, ...unmarked].filter(each => each.isConnected).map(each => each.outerHTML)"


@pytest.fixture(scope="module")
def names(shop):
    """Gives the pages something to show."""
    root, chat = Visitor(shop, "root"), "/chat/helper?conversation=busy"
    refunds = [use("orders.refund", order=f"SO-{number}", amount=60) for number in (1, 2)]
    shop.model.play(refunds[0], ANSWER, refunds[1])

    def card():
        return eventually(lambda: re.search(r'action="/approvals/(\w+)"', root.get(chat).text))[1]

    root.submit(chat, message="Please refund order SO-1.")
    root.submit(f"/approvals/{(decided := card())}", decision="approve", reason="The parcel was lost.")
    eventually(lambda: "I refunded" in root.get(chat).text)
    root.submit(chat, message="And SO-2, please.")
    waiting = card()
    tried = root.attempt("orders.refund", "you:bot", order="SO-3", amount="12.5").text
    for tool, arguments in [("stock.check", {}), ("orders.get", {"order": "SO-1"}), ("orders.get", {})]:
        shop.post_call(tool, arguments, user_id="pat")
    shop.fleet.audit()
    link = shop.fleet.run("console", env={"REACH_PUBLIC_URL": shop.url}).stdout.strip()
    receipt = re.search(r'data-live="/calls/([^"]+)"', tried)[1]
    return {"waiting": waiting, "decided": decided, "receipt": receipt, "code": link.partition("code=")[2]}


@pytest.fixture(scope="module")
def axe():
    script = NODE_MODULES / "axe-core" / "axe.min.js"
    return script.read_text() if script.exists() else missing("tests/node")


def faults_of(page, axe, name):
    """In light and dark at both sizes. axe takes long, so it sees each size and each colour scheme once."""
    page.evaluate(axe)
    faults = []
    for size, scheme, judged in (
        ("phone", "dark", True),
        ("phone", "light", False),
        ("desktop", "dark", False),
        ("desktop", "light", True),
    ):
        page.set_viewport_size(SIZES[size])
        page.emulate_media(color_scheme=scheme)
        if page.evaluate("document.documentElement.scrollWidth") > SIZES[size]["width"]:
            faults.append(f"wider than a {size}")
        faults += page.evaluate(VIOLATIONS) if judged else []
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(
                path=f"{folder}/{re.sub(r'[^a-z]+', '-', name)}-{size}-{scheme}.png", full_page=True
            )
    return faults


def keyboard_faults(page):
    page.evaluate(WATCH_FOCUS)
    for _ in range(8):  # a field for a time takes several presses
        for _ in range(page.evaluate("unreached.size && unreached.size + 2")):
            page.keyboard.press("Tab")
    return page.evaluate(FOCUS_FAULTS)


@pytest.mark.parametrize("address", PAGES)
def test_a_page_is_accessible(shop, names, page, axe, address):
    status = page.goto(shop.url + address.format(**names)).status
    assert status == (404 if address == "/no-such-page" else 200)
    assert faults_of(page, axe, address) + keyboard_faults(page) == []


def test_the_pages_that_answer_a_form_are_accessible(shop, names, page, axe):
    old = page.context.new_page()
    old.goto(f"{shop.url}/chat/helper")
    page.goto(shop.url)
    page.get_by_text("End someone's sessions").click()
    page.get_by_label("Person").fill("root")
    page.get_by_role("button", name="End sessions").click()
    page.get_by_role("heading", name="Signed out").wait_for()
    assert faults_of(page, axe, "signed out") == []
    old.get_by_label("Message").press_sequentially("Where is my parcel?\n")
    old.get_by_role("button", name="Send again").wait_for()
    assert faults_of(old, axe, "send again") == []


def test_no_page_is_left_out(shop):
    routes = [
        each for each in site.routes(Services(shop.fleet.settings, shop.url)) if hasattr(each, "methods")
    ]
    paths = [urlsplit(each).path for each in PAGES]
    pages = [each for each in routes if "GET" in each.methods and each.path not in NOT_PAGES]
    assert [each.path for each in pages if not any(map(each.path_regex.match, paths))] == []
