import random
import signal
import threading
import time
from contextlib import contextmanager

import psutil

from reach_workers.ledger.streams import STREAM
from tests.keeper.support import event
from tests.support.fleet import eventually, freeze


@contextmanager
def steady_events(site):
    """Publishes in the background, and yields the growing list of call ids."""
    sent, done = [], threading.Event()

    def publish():
        while not done.wait(0.005):
            ids = [f"call-{len(sent) + n}" for n in range(5)]
            site.publish(*map(event, ids))
            sent.extend(ids)

    thread = threading.Thread(target=publish)
    thread.start()
    try:
        yield sent
    finally:
        done.set()
        thread.join()


def test_two_keepers_store_count_and_log_each_event_once(each_site):
    keepers = [each_site.keeper(), each_site.keeper()]
    for keeper in keepers:
        freeze(keeper.ready().process.pid)
    backlog = [f"early-{n}" for n in range(20_000)]
    for start in range(0, len(backlog), 100):
        each_site.publish(*map(event, backlog[start : start + 100]))
    for keeper in keepers:  # both now read the same batch
        keeper.process.send_signal(signal.SIGCONT)
    with steady_events(each_site) as sent:
        time.sleep(0.5)

    assert each_site.stored_ids() == backlog + sent
    assert each_site.store.verify()["ok"]
    total = len(backlog + sent)
    eventually(lambda: sum(sum(keeper.metric("reach_calls_total")) for keeper in keepers) == total)
    assert [keeper.stop() for keeper in keepers] == [0, 0]
    assert sum(len(keeper.log("audit")) for keeper in keepers) == total


def test_killed_keepers_lose_and_repeat_nothing(each_site):
    chance = random.Random(1)
    with steady_events(each_site) as sent:
        for _ in range(2):
            keeper = each_site.keeper().ready()
            time.sleep(chance.uniform(0, 0.15))
            keeper.kill()
    each_site.keeper()
    assert each_site.stored_ids() == sent
    assert each_site.store.verify()["ok"]


def test_a_batch_that_was_stored_but_not_trimmed_is_not_stored_again(site):
    site.publish(event("first"), entry_id="5-0")
    keeper = site.keeper()
    assert site.stored_ids() == ["first"]
    keeper.kill()
    site.redis.delete(STREAM)
    site.publish(event("first"), entry_id="5-0")  # as a kill between commit and trim leaves it
    site.publish(event("second"), entry_id="5-1")
    site.keeper()
    assert site.stored_ids() == ["first", "second"]


def test_an_emptied_or_restarted_redis_is_followed(site, keeper_redis):
    keeper = site.keeper()
    site.publish(event("first"))
    site.stored()
    site.redis.flushall()
    site.publish(event("lower id"), entry_id="1-0")
    site.stored()

    keeper_redis.stop()
    eventually(lambda: keeper.log("keeper_waiting"))
    assert keeper.metric("reach_redis_up") == [0]
    keeper_redis.start()
    site.publish(event("after the restart"))
    assert site.stored_ids() == ["first", None, "lower id", "after the restart"]  # None is `redis_emptied`


def test_events_wait_in_redis_while_the_database_is_down(open_site, postgres):
    with open_site(postgres.new_database()) as site:
        with steady_events(site) as sent:
            running = site.keeper().ready()
            postgres.stop()
            try:
                started_meanwhile = site.keeper()
                eventually(lambda: running.log("keeper_waiting") and started_meanwhile.log("keeper_waiting"))
                assert started_meanwhile.metric("reach_audit_lag_seconds")[0] > 0
            finally:
                postgres.start()
            started_meanwhile.ready()
            eventually(lambda: running.log("keeper_resumed"))
        assert site.stored_ids() == sent
        assert site.store.verify()["ok"]


def test_a_stopping_keeper_stores_what_is_waiting(site):
    keeper = site.keeper().ready()
    freeze(keeper.process.pid)
    for batch in range(150):
        site.publish(*(event(f"{batch}-{n}") for n in range(100)))
    keeper.process.send_signal(signal.SIGINT)
    keeper.process.send_signal(signal.SIGCONT)
    assert keeper.process.wait(60) == 0
    assert site.redis.xlen(STREAM) == 0
    assert site.store.verify()["rows"] == 15_000


def test_a_backlog_of_large_arguments_is_not_held_in_memory_at_once(site):
    keeper = site.keeper().ready()
    process = psutil.Process(keeper.process.pid)
    sizes = [process.memory_info().rss]
    freeze(keeper.process.pid)
    for n in range(80):
        site.publish(event(f"large-{n}", call={"arguments": {"text": "word " * 209_000}}))
    keeper.process.send_signal(signal.SIGCONT)
    eventually(lambda: sizes.append(process.memory_info().rss) or site.redis.xlen(STREAM) == 0, 90)
    assert max(sizes) - sizes[0] < 60 << 20
    assert len(site.store.reveal("large-79", "root")["arguments"]["text"]) == 1_045_000
