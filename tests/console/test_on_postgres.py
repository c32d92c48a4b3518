"""The console as a company runs it: on PostgreSQL, with two gateways and two keepers, and through outages."""

import re

import msgspec
import psycopg
import pytest

from reach_workers.calls import Call, Result
from reach_workers.events import Event
from reach_workers.store.tables import now_ms
from reach_workers.testing.model import use
from tests.console.shop import Visitor, open_shop
from tests.support.fleet import eventually
from tests.support.gateway import Gateway
from tests.support.postgres import Postgres

MINUTE = 60_000
AGES = [0, 10 * MINUTE, 11 * MINUTE, 50 * MINUTE, 180 * MINUTE, 181 * MINUTE, 1300 * MINUTE, 1600 * MINUTE]


def export_of(age):
    names = {"call_id": f"old-{age}", "tool_name": "orders.export"}
    result = Result(**names, status="success", executed="yes", attempts=1)
    call = Call(**names, agent_id="bot", digest="known")
    return Event(event="finished", at=now_ms() - age, call=call, result=result, run_ms=40)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with (
        Postgres() as postgres,
        open_shop(tmp_path_factory.mktemp("shop"), {"REACH_DATABASE_URL": postgres.url()}) as gateway,
    ):
        gateway.fleet.keeper()
        gateway.postgres, gateway.second = postgres, Gateway(gateway.fleet)
        # The first calls that a keeper stores set off its merging.
        gateway.fleet.redis.xadd("reach:events", {"e": msgspec.json.encode(list(map(export_of, AGES)))})
        stored(gateway)
        yield gateway


def stored(shop):
    eventually(lambda: shop.fleet.redis.xlen("reach:events") == 0, 60)


def on_both(shop, person):
    """One browser, whose requests a load balancer sends to either gateway."""
    first, second = Visitor(shop, person), Visitor(shop.second)
    second.cookies.update(first.cookies)
    return first, second


def ask(shop):
    arguments = {"order": "SO-1", "amount": 60}
    return shop.client().call("orders.refund", arguments, user="dana", require_confirmation=True).call_id


def test_figures_are_merged_into_hours_and_days_and_none_is_counted_twice(shop):
    for visitor in on_both(shop, "root"):
        pages = [
            visitor.get("/tools/orders.export", params={"window": each}).text for each in ("5m", "1h", "24h")
        ]
        assert [re.search(r">(\d+) ended<", each)[1] for each in pages] == ["1", "4", "7"]
        assert all(">40 ms run<" in each for each in pages)
    with psycopg.connect(shop.postgres.url()) as database:
        widths = database.execute("SELECT span, sum(calls) FROM tool_activity WHERE tool <> '' GROUP BY span")
        assert dict(widths.fetchall()) == {15_000: 1, 120_000: 3, 3_600_000: 3}


def test_either_gateway_shows_the_same_figures_and_audit(shop):
    for number, gateway in enumerate((shop, shop.second) * 2):
        gateway.post_call("stock.check", user_id=f"Wei_Zhang{number}")
    shop.post_call("orders.get", user_id="WeiXZhang")
    stored(shop)
    for visitor in on_both(shop, "root"):
        assert ">4 failed<" in visitor.get("/tools/stock.check").text
        assert "The warehouse is closed" in visitor.get("/").text
        assert visitor.get("/audit", params={"user": "wei_zhang"}).text.count('href="/trace') == 4


def test_a_chat_goes_on_across_gateways(shop):
    shop.model.play(use("orders.refund", order="SO-2", amount=5), "Paid.")
    first, second = on_both(shop, "dana")
    path = "/chat/helper?conversation=roaming"
    first.submit(path, message="Refund SO-2")
    [decide] = eventually(lambda: re.findall(r'action="(/approvals/\w+)"', second.get(path).text))
    assert [each.submit(decide, decision="approve").status_code for each in (second, first)] == [200, 200]
    eventually(lambda: re.search("Approved.*succeeded.*Paid.", first.get(path).text, re.DOTALL))


def test_a_decision_counts_while_the_database_is_away_and_is_audited_afterwards(shop):
    (dana, _), root, call_id = on_both(shop, "dana"), Visitor(shop, "root"), ask(shop)
    shop.postgres.stop()
    try:
        assert "Approved" in dana.submit(f"/approvals/{call_id}", decision="approve").text
        eventually(lambda: "It ran, and succeeded." in dana.get(f"/approvals/{call_id}").text)
        assert root.get("/audit").status_code == 503 and "The database is away" in root.get("/").text
    finally:
        shop.postgres.start()
    stored(shop)
    eventually(
        lambda: root.get("/audit", params={"id": call_id, "event": "approved"}).text.count("/trace?") == 1
    )


def test_a_decision_that_redis_missed_is_kept_and_counts_when_sent_again(shop):
    dana, call_id = Visitor(shop, "dana"), ask(shop)
    path = f"/approvals/{call_id}"
    shop.fleet.redis.save()
    shop.fleet.kill_redis()
    try:
        answer = dana.submit(path, decision="reject", reason="Paid already")
    finally:
        shop.fleet.start_redis()
    assert answer.status_code == 503 and "Send again" in answer.text
    kept = dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', answer.text))
    eventually(lambda: "Rejected" in dana.post(path, data=kept).text)
    assert "Paid already" in shop.client().wait(call_id, 60).error.message
