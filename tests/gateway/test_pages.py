import re
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests.gateway.bank import park
from tests.support.browser import chromium, sign_in, tab
from tests.support.fleet import eventually
from tests.support.gateway import Gateway

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def form_token(response):
    return re.search(r'name="form_token" value="(\w+)"', response.text)[1]


@contextmanager
def signed_in(bank, key, wanted=""):
    with httpx.Client(base_url=bank.url, trust_env=False) as http:
        form = {"key": key, "next": wanted, "form_token": form_token(http.get("/sign-in"))}
        http.answer = http.post("/sign-in", data=form)
        yield http


def test_a_person_opens_the_link_signs_in_sees_what_will_run_and_approves(bank, browser):
    memo = "<img src=x onerror=alert(1)> invoice\u202efdp.exe\u200b\u200b\U000e0041\ufe0f\n物流"
    call_id, tag = park(bank, amount=120.5, memo=memo, details={"to\u2066": ["<b>", 1]})
    with tab(browser, viewport={"width": 360, "height": 740}) as page:
        page.goto(bank.client().wait(call_id, 0).approval_url)
        for key, complaint in (("reach_wrong", "unknown"), (bank.key(), "agent's key")):
            sign_in(page, key)
            expect(page.get_by_role("alert")).to_contain_text(complaint)
        sign_in(page, f" {bank.key(person='dana')} ")
        expect(page.get_by_role("heading", level=2)).to_contain_text("bank.pay")
        shown = page.locator(".arguments").inner_text()
        assert "<img src=x onerror=alert(1)> invoiceU+202Efdp.exeU+200B×2 U+E0041 U+FE0F↵\n物流" in shown
        assert "120.5" in shown and '"toU+2066"' in shown and '"<b>"' in shown
        assert page.evaluate("[document.cookie, document.documentElement.scrollWidth]") == ["", 360]
        page.get_by_label("Reason").press("Enter")
        assert not bank.upstream.seen(tag)
        page.get_by_role("button", name="Approve").click()
        expect(page.locator(".outcome")).to_contain_text("Approved by dana")
        assert bank.client().wait(call_id, 20).status == "success"
        page.reload()
        expect(page.locator(".outcome")).to_contain_text("It ran, and succeeded.")
        assert not page.violations
    assert len(bank.upstream.seen(tag)) == 1


def test_a_person_rejects_from_the_list_and_signs_out(bank, browser):
    call_id, _ = park(bank, "bank.lend")
    with tab(browser) as page:
        page.goto(bank.url)
        sign_in(page, bank.key(person="mona"))
        page.get_by_role("link", name="bank.lend").click()
        page.wait_for_url("**/approvals/*")
        page.get_by_label("Reason").fill("额度 <too> high")
        page.get_by_role("button", name="Reject").click()
        expect(page.locator(".outcome")).to_contain_text("Rejected by mona")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading")).to_have_text("Sign in")
        page.goto(f"{bank.url}/approvals")
        expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert "额度 <too> high" in bank.client().wait(call_id, 0).error.message


def test_the_api_page_shows_every_route_with_nothing_from_other_hosts(bank, browser):
    with tab(browser) as page:
        page.goto(f"{bank.url}/docs")
        sign_in(page, bank.key(person="erin"))
        expect(page.locator("#CallRequest")).to_contain_text("require_confirmation")
        expect(page.locator("#CallRequest code", has_text="max_chars")).to_be_visible()
        for path in bank.http.get("/openapi.json", headers=bank.headers()).json()["paths"]:
            expect(page.locator("summary", has_text=path).first).to_be_visible()
        assert all(url.startswith(bank.url) for url in page.requested) and not page.violations


def test_a_form_counts_only_with_this_sessions_token_and_from_this_site(bank):
    call_id, tag = park(bank)
    path, approve = f"/approvals/{call_id}", {"decision": "approve"}
    with signed_in(bank, bank.key(person="dana")) as dana, signed_in(bank, bank.key(person="ada")) as ada:
        own, others = form_token(dana.get(path)), form_token(ada.get(path))
        refused = [
            dana.post(path, data=approve),
            dana.post(path, data=approve | {"form_token": others}),
            dana.post(path, data=approve | {"form_token": own}, headers={"Sec-Fetch-Site": "same-site"}),
            dana.post("/sign-in", data={"key": bank.key(person="ada")}),
        ]
        assert [each.status_code for each in refused] == [403] * 4
        assert dana.post(f"/v1/approvals/{call_id}/approve").status_code == 401
        page = dana.get(path, params=approve | {"form_token": own})
    assert bank.client().wait(call_id, 0).status == "need_approval" and not bank.upstream.seen(tag)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy


def test_a_session_shows_only_its_persons_calls_and_dies_with_the_key(bank):
    key, (call_id, tag) = bank.new_key("person", "erin"), park(bank)
    with signed_in(bank, key) as erin:
        cookie = erin.answer.headers["set-cookie"]
        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and key not in cookie
        refused = erin.get(f"/approvals/{call_id}")
        assert refused.status_code == 403 and tag not in refused.text
        altered = {"Cookie": f"reach_session={erin.cookies['reach_session'][:-1]}x"}
        assert bank.http.get("/approvals", headers=altered).status_code == 303
        assert bank.fleet.run("keys", "revoke", key).returncode == 0
        eventually(lambda: erin.get("/approvals").status_code == 303)


@pytest.mark.parametrize(
    "wanted", ["//a.example", "https://a.example", "/\\a.example", "/\t/a.example", "/.//a"]
)
def test_signing_in_never_leads_to_another_site(bank, wanted):
    with signed_in(bank, bank.key(person="dana"), wanted) as dana:
        assert dana.answer.headers["location"] == "/"


def test_behind_a_tls_proxy_cookies_are_secure_and_links_keep_the_path(bank):
    proxied = Gateway(bank.fleet, env={"REACH_PUBLIC_URL": "https://bank.example/reach/"})
    form = proxied.http.get("/sign-in")
    proxied.kill()
    assert re.match(r"__Host-.*Secure", form.headers["set-cookie"])
    assert 'action="/reach/sign-in"' in form.text
