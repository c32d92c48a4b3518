"""Nobody approves what they have not read, and nothing that they typed or decided is lost."""

import re
import threading

import pytest
from playwright.sync_api import expect

from reach_workers.testing.model import Failure, use
from tests.console.shop import Visitor
from tests.support.browser import sign_in
from tests.support.fleet import eventually

PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}


@pytest.fixture
def dana(shop, page_of):
    """Her browser, in a new chat. Whatever she leaves waiting is rejected afterwards."""
    page = page_of("dana", **PHONE)
    page.goto(f"{shop.url}/chat")
    yield page
    admin = shop.client(person="root")
    while waiting := admin.approvals():
        for call in waiting:
            shop.client(call.agent_id).cancel(call.trace_id)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send", exact=True).click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def refund(order, amount=60):
    return use("orders.refund", order=order, amount=amount)


def ask(shop, order, user="dana", **fields):
    arguments = {"order": order, "amount": 60}
    return shop.post_call(
        "orders.refund", arguments, user_id=user, require_confirmation=True, **fields
    ).json()["call_id"]


def approved(shop, prefix):
    return [
        row["arguments"] for row in shop.fleet.audit("event = 'approved' AND arguments LIKE ?", f"%{prefix}%")
    ]


def sign_in_beside(page, key):
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Sign in, in a new tab").click()
    sign_in(opened.value, key)
    button(opened.value, "Sign out").wait_for()
    opened.value.close()


def test_a_second_tap_cannot_approve_the_next_card_and_a_decided_card_stays(shop, dana):
    shop.model.play([refund("tap-1"), refund("tap-2")], "One was paid.")
    say(dana, "Refund both")
    first = dana.locator(".confirm").first
    expect(button(first, "Approve")).to_be_enabled()
    # The worst case: the second tap lands on another card's button, the moment that there is one to hit.
    first.evaluate(
        """card => new MutationObserver((_, watcher) => {
            const buttons = [...document.querySelectorAll("[value=approve]")];
            if (!buttons.length || buttons[0].closest(".confirm").id === card.id) return;
            watcher.disconnect();
            buttons[0].click();
            document.body.dataset.tapped = "twice";
        }).observe(document.body, {childList: true, subtree: true})"""
    )
    button(first, "Approve").tap()
    expect(dana.locator("body")).to_have_attribute("data-tapped", "twice")
    expect(first).to_contain_text(re.compile("tap-1.*Approved by dana.*It ran, and succeeded.", re.DOTALL))
    dana.get_by_label("Reason").fill("Only one.")
    button(dana, "Reject").tap()
    expect(dana.locator(".bubble").last).to_have_text("One was paid.")
    assert len(approved(shop, "tap-")) == 1 and "Only one." in shop.model.asked[-1].results[-1]
    dana.reload()
    expect(dana.locator(".outcome")).to_contain_text(["Approved by dana", "Rejected by dana"])


def test_a_reload_shows_the_message_then_its_card_then_its_answer(shop, dana):
    thinking = threading.Event()
    shop.model.play(lambda _: thinking.wait(60) and refund("reload"), "Paid.")
    say(dana, "Refund it")
    expect(dana.get_by_text("Working")).to_be_visible()
    dana.reload()
    expect(dana.locator(".turn")).to_have_text(re.compile(r"Refund it\s+Working"))
    thinking.set()
    expect(button(dana, "Approve")).to_be_visible()
    dana.reload()
    button(dana, "Approve").click()
    expect(dana.locator(".turn")).to_have_text(re.compile("Refund it.*Approved by dana.*Paid.", re.DOTALL))


def test_a_typed_yes_decides_nothing_and_the_card_stays(shop, dana):
    shop.model.play(refund("yes"), "Paid.")
    say(dana, "Refund it")
    expect(button(dana, "Approve")).to_be_visible()
    say(dana, "yes, go ahead")
    expect(dana.get_by_role("alert")).to_contain_text("Press Approve or Reject on the card")
    expect(dana.locator(".mine")).to_have_text(["Refund it"])
    expect(dana.get_by_label("Message")).to_have_value("yes, go ahead")
    expect(button(dana, "Approve")).to_be_visible()
    assert len(shop.model.asked) == 1


def test_a_chat_is_found_again_from_the_list_and_from_its_approval(shop, dana):
    shop.model.play(refund("back"), "Paid at last.")
    say(dana, "Where is my money?")
    expect(button(dana, "Approve")).to_be_visible()
    dana.get_by_role("link", name="Chat", exact=True).click()
    expect(dana.get_by_role("link", name="Where is my money?")).to_contain_text("needs approval")
    dana.get_by_role("link", name="Approvals").click()
    dana.get_by_role("link", name="back").click()
    button(dana, "Approve").click()
    expect(dana.locator(".outcome")).to_contain_text("It ran, and succeeded.")
    # She comes back when the run's result is no longer kept, and the agent has forgotten the conversation.
    [run] = eventually(lambda: shop.fleet.audit("event = 'finished' AND preview LIKE '%Paid at last%'"))
    assert shop.fleet.redis.delete(f"reach:done:{run['call_id']}")
    assert shop.fleet.redis.delete(*shop.fleet.redis.keys("reach:conversation:*"))
    assert shop.fleet.redis.ttl(answer := f"reach:answer:{run['call_id']}") > 6 * 86_400
    dana.get_by_role("link", name="Back to the chat").click()
    expect(dana.locator(".turn")).to_have_text(
        re.compile("money.*Approved by dana.*Paid at last.", re.DOTALL)
    )
    assert not shop.fleet.redis.exists(answer)


def test_an_answer_is_safe_markdown_that_opens_at_its_start(shop, dana):
    links = (
        "[docs](https://a.example/x) [run](javascript:alert(1)) [here](/sign-out) ![spy](https://b.example/i)"
    )
    shop.model.play(
        f"**Bold** {links}\n\n|a|\n|-:|\n|<b>1</b>|\n\n" + "\n".join(f"- line {n}" for n in range(90))
    )
    say(dana, "Tell me everything")
    answer = dana.locator("#answer-0")
    expect(answer.locator("strong")).to_be_in_viewport()
    expect(answer.locator("td")).to_have_text("<b>1</b>")
    expect(answer.locator("li")).to_have_count(90)
    assert answer.locator("a, img").evaluate_all("all => all.map(each => each.dataset.host)") == [
        "a.example",
        "b.example",
    ]


def test_a_long_paste_is_sent_whole_or_not_at_all_and_a_double_send_is_one_message(shop, dana):
    shop.model.play("Read.")
    say(dana, "长" * 32_001)
    assert "32,001 characters" in dana.get_by_label("Message").evaluate("field => field.validationMessage")
    visitor, path = Visitor(shop, "erin"), "/chat/helper?conversation=twice"
    assert "32,001 characters" in visitor.submit(path, message="长" * 32_001).text
    for _ in range(2):
        assert visitor.submit(path, message="长" * 4000, form_id="same").status_code == 303
    eventually(lambda: "Read." in visitor.get(path).text)
    assert visitor.get(path).text.count("长" * 4000) == 1 == len(shop.model.asked)


def test_a_failed_model_is_explained_in_plain_words(shop, dana):
    shop.model.play(Failure(400))
    say(dana, "Hello")
    notice = dana.locator("#answer-0")
    expect(notice).to_have_text(
        "helper could not answer. Its model failed. Nothing has run. Details", use_inner_text=True
    )


def test_the_inbox_tells_calls_apart_marks_twins_and_rejects_several(shop, dana):
    twins = [ask(shop, "twin", req_id=name) for name in ("first", "second")]
    for number in range(28):
        ask(shop, f"SO-{number}")
    dana.goto(f"{shop.url}/approvals")
    expect(dana.locator("#count")).to_have_text("30 calls")
    expect(dana.get_by_role("link", name="identical to another")).to_contain_text(["order twin"] * 2)
    dana.get_by_role("link", name="identical to another").first.click()
    expect(dana.get_by_text("If both are approved, it runs twice.")).to_be_visible()
    dana.get_by_role("link", name="Next (29 waiting)").click()
    dana.wait_for_url(f"**/{twins[1]}")

    dana.get_by_role("link", name="All approvals").click()
    button(dana, "Select all").click()
    dana.locator("li", has_text="SO-27").get_by_role("checkbox").uncheck()
    dana.get_by_label("Reason").fill("Not today.")
    ask(shop, "late")
    expect(dana.locator("#count")).to_have_text("31 calls")
    button(dana, "Reject selected").click()
    expect(dana.get_by_role("status")).to_have_text("Rejected 29 calls.")
    expect(dana.locator(".inbox li")).to_contain_text(["SO-27", "late"])
    assert "Not today." in shop.client().wait(twins[0], 0).error.message


def test_a_late_decision_is_told_who_was_first_and_so_is_the_link_for_good(shop, dana, page_of):
    call_id = ask(shop, "race")
    dana.route("**/*card=true", lambda route: route.abort())  # she presses before the page has heard
    dana.goto(f"{shop.url}/approvals/{call_id}")
    shop.client(person="root").approve(call_id)
    assert shop.client().wait(call_id, 60).status == "success"
    button(dana, "Reject").click()
    expect(dana.get_by_role("alert")).to_contain_text("did not count")
    story = re.compile(r"Approved by root\s+at \d{4}-.* UTC\s+It ran, and succeeded.")
    expect(dana.locator(".outcome")).to_have_text(story)
    erin = Visitor(shop, "erin")
    for _ in ("from Redis", "from the audit"):
        dana.reload()
        expect(dana.locator(".outcome")).to_have_text(story)
        refused = erin.get(dana.url)
        assert refused.status_code == 403 and not re.search("root|race", refused.text.partition("<main")[2])
        shop.fleet.audit()
        shop.fleet.redis.delete(f"reach:decision:{call_id}", f"reach:done:{call_id}")


def test_a_call_that_will_not_run_has_a_warning_before_and_its_true_outcome_after(shop, dana):
    root = Visitor(shop, "root")
    root.submit("/tools/orders.refund/steer", action="pause")
    dana.goto(f"{shop.url}/approvals/{ask(shop, 'paused', max_wait=1)}")
    expect(dana.get_by_text("not running calls (paused)")).to_be_visible()
    button(dana, "Approve").click()
    expect(dana.locator(".outcome")).to_contain_text(
        re.compile("It did not run.*has paused the tool", re.DOTALL)
    )
    root.submit("/tools/orders.refund/steer", action="resume")

    call_id = ask(shop, "scope", user="erin", key=shop.key("private"))
    access = (shop.fleet.root / "registry" / "access.yaml").read_text()
    shop.fleet.write(
        {"access.yaml": access.replace('private: {scopes: ["*"]', "private: {scopes: [orders.get]")}
    )
    dana.goto(f"{shop.url}/sign-in?next=/approvals/{call_id}")
    sign_in(dana, shop.key(person="erin"))
    expect(dana.get_by_text("The policy now refuses this call")).to_be_visible()
    button(dana, "Approve").click()
    expect(dana.locator(".outcome")).to_contain_text(re.compile("It did not run.*lacks", re.DOTALL))


def test_nothing_typed_is_lost_to_an_ended_session(shop, dana):
    def end_session():
        assert shop.fleet.redis.delete("reach:signed-in:dana")

    shop.model.play(refund("session"), "As you wish.")
    end_session()
    say(dana, "A long, careful message")
    expect(dana.get_by_role("heading")).to_have_text("Your session has ended")
    sign_in_beside(dana, shop.key(person="dana"))
    button(dana, "Send again").click()
    expect(dana.locator(".mine")).to_have_text("A long, careful message")

    dana.get_by_label("Reason").fill("A long, careful reason")
    end_session()
    button(dana, "Reject").click()
    sign_in_beside(dana, shop.key(person="dana"))
    button(dana, "Reject").click()
    expect(dana.locator(".outcome")).to_contain_text("A long, careful reason")
    expect(dana.locator(".bubble").last).to_have_text("As you wish.")


def test_tabs_that_were_opened_before_a_sign_in_still_work_but_not_for_another_person(shop, dana, page_of):
    first = page_of(None)
    tabs = [first, first.context.new_page()]
    for tab, order in zip(tabs, ("tab-1", "tab-2"), strict=True):
        tab.goto(f"{shop.url}/approvals/{ask(shop, order)}")
    for tab, order in zip(tabs, ("tab-1", "tab-2"), strict=True):
        sign_in(tab, shop.key(person="dana"))
        expect(tab.locator(".arguments")).to_contain_text(order)
    tabs[1].route("**/*card=true", lambda route: route.abort())
    button(first, "Sign out").click()
    sign_in(first, shop.key(person="root"))
    expect(first.get_by_role("heading", name="Overview")).to_be_visible()
    button(tabs[1], "Approve").click()
    expect(tabs[1].get_by_role("alert")).to_contain_text("opened by someone else")
    assert not approved(shop, "tab-")
    button(first, "Sign out").click()
    button(tabs[1], "Sign out").click()
    expect(tabs[1].get_by_role("heading")).to_have_text("Sign in")
