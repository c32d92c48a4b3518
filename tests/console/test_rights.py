import html
import re

import pytest

from tests.console.shop import Visitor
from tests.support.fleet import eventually

ADMINS_ONLY = ["/audit", "/trace?id=x"]


@pytest.fixture(scope="module")
def people(shop):
    return {name: Visitor(shop, name) for name in ("root", "dana", "erin", "mona", "stranger")}


def call_view(response):
    """The part of a page that shows the person's call."""
    assert response.status_code == 200, response.text
    return html.unescape(response.text.partition('id="call-view"')[2].partition("</section>")[0])


def receipt(response):
    return re.search(r'data-live="(/calls/[^"]+)"', response.text)[1]


def links(response, prefix):
    return set(re.findall(rf'href="{prefix}([^"?]+)"', response.text))


@pytest.mark.parametrize("path", ["/", "/tools", "/tools/orders.get", "/chat", "/calls/x.y", *ADMINS_ONLY])
def test_no_page_opens_for_a_visitor_or_an_agent(shop, path):
    assert shop.http.get(path).headers["location"].startswith("/sign-in?next=")
    assert shop.http.get(path, headers=shop.headers()).status_code == 403


def test_only_an_admin_watches_and_steers_the_fleet(shop, people):
    dana = people["dana"]
    assert dana.get("/").headers["location"] == "/approvals"
    assert [dana.get(path).status_code for path in ADMINS_ONLY] == [403, 403]
    assert dana.submit("/tools/orders.get/steer", action="pause").status_code == 403
    assert people["root"].post("/tools/orders.get/steer", data={"action": "pause"}).status_code == 403
    assert not shop.fleet.tool_status("orders.get").paused
    page = dana.get("/tools/orders.get").text
    assert "Try it" in page and not re.search("Success rate|Limits|/audit", page)


def test_people_see_only_the_tools_and_agents_that_they_hold_a_scope_for(people):
    listed = {name: links(person.get("/tools"), "/tools/") for name, person in people.items()}
    assert listed["dana"] == {"orders.get", "orders.refund", "orders.credit", "agent.helper"}
    assert (listed["mona"], listed["stranger"]) == ({"orders.get"}, set())
    assert listed["root"] > {"orders.delete", "stock.check"}
    for name in ("mona", "stranger"):
        assert people[name].get("/tools/orders.refund").status_code == 404
        assert people[name].attempt("orders.refund", "you:bot", order="1", amount="1").status_code == 404
        assert people[name].submit("/chat/helper", message="Hello").status_code == 404


@pytest.mark.parametrize(
    ("person", "tool", "acting_as"),
    [
        ("dana", "orders.get", "nobody:bot"),
        ("dana", "orders.get", "you:private"),
        ("dana", "orders.get", "you:batch"),
        ("dana", "orders.get", "erin:bot"),
        ("dana", "agent.helper", "you:bot"),
        ("root", "orders.get", "dana:bot"),
        ("root", "orders.delete", "nobody:bot"),
        ("root", "agent.helper", "nobody:helper"),
        ("root", "reach.read_result", "nobody:bot"),
    ],
)
def test_nobody_borrows_an_agent_or_a_user_that_is_not_theirs(people, person, tool, acting_as):
    assert people[person].attempt(tool, acting_as, order="1").status_code == 403


def test_a_tried_call_passes_admission_runs_once_and_is_audited(shop, people):
    form = {"as": "you:private", "form_id": "twice", "user_id": "root", "argument:order": "007"}
    form |= {"argument:lines": "3", "argument:full": "true", "argument:tags": '["a"]'}
    for _ in range(2):
        shown = "".join(call_view(people["erin"].submit("/tools/orders.get", form)).split())
        assert '{"asked":["007",3,true,["a"]],"agent":"private","user":"erin"}' in shown
    assert len(shop.fleet.audit("req_id = 'console-twice' AND event = 'finished'")) == 1
    assert {row["actor"] for row in shop.fleet.audit("detail LIKE '%console-twice%'")} == {"erin"}
    refused = people["erin"].attempt("orders.get", "you:bot", order="kept", lines="many")
    assert "ValidationError" in call_view(refused) and "kept</textarea>" in refused.text
    assert '"user": null' in call_view(people["root"].attempt("orders.get", "nobody:batch", order="1"))


def test_a_change_waits_for_approval_though_the_agent_would_not_and_only_its_maker_follows_it(people):
    dana = people["dana"]
    asked = dana.attempt("orders.refund", "you:bot", order="1", amount="12.5")
    [decide] = re.findall(r'action="(/approvals/\w+)"', call_view(asked))
    assert [people[name].get(receipt(asked)).status_code for name in ("erin", "root")] == [404, 404]
    assert dana.submit(decide, decision="approve").status_code == 200
    eventually(lambda: '"refunded": 12.5' in call_view(dana.get(receipt(asked))))


@pytest.mark.parametrize(("person", "tool"), [("dana", "orders.credit"), ("root", "orders.delete")])
def test_what_takes_a_second_person_cannot_be_confirmed_alone(people, person, tool):
    shown = call_view(people[person].attempt(tool, "you:bot"))
    assert "someone else's approval" in shown and "<form" not in shown
    path = re.search(r"/approvals/\w+", shown)[0]
    assert people[person].submit(path, decision="approve").status_code == 403


def test_a_conversation_is_its_persons_own(shop, people):
    shop.model.play("It is on its way.")
    path = "/chat/helper?conversation=shared"
    people["dana"].submit(path, message="Where is my parcel?")
    eventually(lambda: "It is on its way." in people["dana"].get(path).text)
    assert all("parcel" not in people[name].get(path).text for name in ("erin", "root"))


@pytest.mark.parametrize(
    "field", [{"concurrency": "0"}, {"concurrency": "٣"}, {"rate_limit": "fast"}, {"rate_limit": "1,000/h"}]
)
def test_a_wrong_limit_is_explained_and_changes_nothing(shop, people, field):
    refused = people["root"].submit("/tools/orders.get/steer", field, action="limits")
    assert refused.status_code == 400 and re.search("whole number|not a rate", refused.text)
    assert shop.fleet.tool_status("orders.get").override is None
