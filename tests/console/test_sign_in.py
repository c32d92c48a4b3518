import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from tests.cli.commands import reach, running
from tests.console.provider import Provider
from tests.console.shop import Visitor, open_shop
from tests.support.browser import chromium, tab
from tests.support.fleet import eventually
from tests.support.gateway import Gateway


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Provider() as provider, open_shop(tmp_path_factory.mktemp("shop"), provider.env) as gateway:
        gateway.provider = provider
        yield gateway


def way_back(shop, visitor, signing=None, **claims):
    """Goes to the provider, and returns the address that it sends the browser back to."""
    shop.provider.claims, shop.provider.signing = {"sub": "dana"} | claims, signing or {}
    return httpx.URL(visitor.get(visitor.get("/sign-in/oidc").headers["location"]).headers["location"])


def new_code(shop):
    return shop.fleet.run("console", env={"REACH_PUBLIC_URL": shop.url}).stdout.strip().partition("code=")[2]


def test_a_newcomer_opens_the_link_from_reach_up_and_tries_the_starter_tool(tmp_path):
    reach(tmp_path, "init")
    arguments = ("up", "--port", "0", "--metrics-port", "0")
    with running(tmp_path, *arguments, ready="Ctrl-C") as up, chromium() as browser, tab(browser) as page:
        page.goto(re.search(r"Console +(\S+)", up.output)[1])
        page.get_by_role("button", name="Open the console").press("Enter")
        page.get_by_role("link", name="hello.greet").click()
        page.get_by_label("name").fill("Ada")
        page.get_by_label("name").press("Enter")
        expect(page.locator("#call-view")).to_contain_text("Hello, Ada!", timeout=60_000)
        expect(page.locator("#health")).to_contain_text("1 ended", timeout=60_000)


def test_a_link_works_once_across_gateways_and_opening_it_does_not_spend_it(shop):
    second, code = Gateway(shop.fleet), new_code(shop)
    visitors = [Visitor(gateway) for gateway in (shop, second) * 3]
    assert all(each.get("/sign-in/link", params={"code": code}).status_code == 200 for each in visitors)
    with ThreadPoolExecutor(len(visitors)) as threads:
        answers = list(threads.map(lambda each: each.submit("/sign-in/link", code=code), visitors))
    assert sorted(each.status_code for each in answers) == [303] + [401] * 5
    assert Visitor(shop).get("/sign-in/link", params={"code": code}).status_code == 401
    [admin] = [each for each in visitors if each.name]
    assert admin.name.startswith("cli:") and admin.get("/audit").status_code == 200
    assert [row["actor"] for row in shop.fleet.audit("event = 'link_used'")] == [admin.name]

    others = shop.post_call("orders.credit", user_id="dana").json()["call_id"]
    own = shop.post_call("orders.delete", user_id=admin.name).json()["call_id"]
    decided = [admin.submit(f"/approvals/{each}", decision="approve").status_code for each in (others, own)]
    assert decided == [200, 403]


def test_a_link_expires_and_cannot_be_read_or_made_in_redis(shop):
    code, redis, visitor = new_code(shop), shop.fleet.redis, Visitor(shop)
    [key] = redis.keys("reach:once:*")
    assert 500 < redis.ttl(key) <= 600
    redis.set("reach:once:planted", "cli:eve")
    for guess in ("planted", key.decode().rpartition(":")[2], ""):
        assert visitor.submit("/sign-in/link", code=guess).status_code == 401
    redis.expire(key, 0)
    assert "reach console" in visitor.submit("/sign-in/link", code=code).text and not visitor.name


def signed_in(shop, way):
    visitor = Visitor(shop, "dana" if way == "key" else None)
    if way == "link":
        visitor.submit("/sign-in/link", code=new_code(shop))
    elif way == "issuer":
        visitor.get(way_back(shop, visitor))
    assert visitor.name
    return visitor


def copy_of(shop, visitor):
    copy = Visitor(shop)
    copy.cookies.update(visitor.cookies)
    assert copy.name == visitor.name
    return copy


@pytest.mark.parametrize("way", ["key", "link", "issuer"])
def test_signing_out_ends_a_copied_cookie_for_good(shop, way):
    visitor, bystander = signed_in(shop, way), Visitor(shop, "mona")
    copy = copy_of(shop, visitor)
    visitor.submit("/sign-out")
    assert not copy.name and bystander.name
    again = signed_in(shop, way)
    assert not copy.name
    copy.submit("/sign-out")
    assert again.name


def test_only_an_admin_ends_someone_elses_sessions(shop):
    dana, root = signed_in(shop, "issuer"), Visitor(shop, "root")
    assert dana.submit("/sign-out/person", person="root").status_code == 403 and root.name
    assert root.submit("/sign-out/person", person=" dana ").status_code == 200 and not dana.name
    assert root.submit("/sign-out/person", person="dana").status_code == 404
    assert [row["actor"] for row in shop.fleet.audit("event = 'signed_out'")] == ["root"]


def test_removing_a_person_from_the_registry_ends_their_sessions(shop):
    erin, access = Visitor(shop), shop.fleet.root / "registry" / "access.yaml"
    erin.get(way_back(shop, erin, sub="erin", roles=["manager"]))
    assert erin.name == "erin"
    shop.fleet.write({"access.yaml": re.sub(r" +erin:.*\n", "", access.read_text())})
    eventually(lambda: not erin.name, 60)


def test_single_sign_on_leads_back_to_the_page_that_was_wanted(shop):
    shop.provider.claims = {"sub": "root"}
    with chromium() as browser, tab(browser) as page:
        page.goto(f"{shop.url}/audit?tool=orders.get")
        page.get_by_role("link", name="Use single sign-on").click()
        expect(page.get_by_label("Tool")).to_have_value("orders.get")
        assert not page.violations


def test_roles_from_the_provider_count_but_make_no_admin(shop):
    visitor, groups = Visitor(shop), [f"group-{number}" for number in range(400)]
    answer = visitor.get(way_back(shop, visitor, sub="newcomer", roles=[*groups, "manager", "admin"]))
    assert all(len(cookie) < 1000 for cookie in answer.headers.get_list("set-cookie"))
    assert visitor.name == "newcomer"
    paths = ("/tools/orders.get", "/tools/orders.refund", "/audit")
    assert [visitor.get(path).status_code for path in paths] == [200, 404, 403]


@pytest.mark.parametrize("mark", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}], ids=str)
def test_a_person_whose_groups_entra_left_out_is_told_why_they_cannot_sign_in(shop, mark):
    visitor = Visitor(shop)
    answer = visitor.get(way_back(shop, visitor, **mark))
    assert answer.status_code == 401 and "left out its groups" in answer.text and not visitor.name


def test_with_okta_a_person_confirms_the_call_that_their_agent_made_for_them(shop, monkeypatch):
    token = shop.provider.token({"cid": "bot", "sub": "dana", "uid": "00u1"})
    parked = shop.client(key=token).call(
        "orders.refund", {"order": "A", "amount": 1}, require_confirmation=True
    )
    own = shop.provider.token({"cid": "console", "sub": "dana", "uid": "00u1"})
    monkeypatch.setitem(shop.provider.granted, "access_token", own)
    dana, other = Visitor(shop), Visitor(shop)
    dana.get(way_back(shop, dana, sub="00u1"))
    other.get(way_back(shop, other, sub="00u2"))
    assert (dana.name, other.name) == ("dana", "00u2")
    assert dana.submit(f"/approvals/{parked.call_id}", decision="approve").status_code == 200
    assert shop.client(key=token).wait(parked.call_id, 60).data == {"refunded": 1}


@pytest.mark.parametrize(
    "fault",
    [
        {"nonce": "another"},
        {"nonce": None},
        {"aud": "reach"},
        {"azp": "bot"},
        {"iss": "https://elsewhere.example"},
        {"exp": 1},
        {"reach_agent": "bot"},
        {"sub": None, "preferred_username": "dana"},
        {"roles": {"manager": True}},
        {"signing": {"algorithm": "none"}},
    ],
    ids=str,
)
def test_a_token_that_is_not_for_this_sign_in_opens_nothing(shop, fault):
    visitor = Visitor(shop)
    answer = visitor.get(way_back(shop, visitor, **fault))
    assert answer.status_code == 401 and "token is not valid" in answer.text and not visitor.name


def test_a_code_counts_only_once_and_in_the_browser_that_asked_for_it(shop):
    dana, other = Visitor(shop), Visitor(shop)
    hers = way_back(shop, dana)
    assert "another browser" in other.get(hers).text
    own = way_back(shop, other)
    assert "another browser" in other.get(hers).text
    assert "did not sign you in" in other.get(own.copy_remove_param("code")).text
    # With the right state, only PKCE and the nonce stand between a stolen code and a session.
    assert "refused" in other.get(own.copy_set_param("code", hers.params["code"])).text and not other.name
    again = way_back(shop, dana)
    assert [dana.get(again).status_code for _ in range(2)] == [303, 401]
