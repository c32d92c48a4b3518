"""The released version and today's code serve one fleet side by side."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.fleet import eventually
from tests.support.gateway import Gateway
from tests.support.upstream import most_at_once

pytestmark = pytest.mark.timeout(600)  # it may have to install the release


def test_a_rolling_deploy_loses_no_call_repeats_no_write_and_keeps_the_limits(deploy):
    with deploy("sqlite") as fleet, ThreadPoolExecutor(8) as callers:
        old_worker, old_keeper = fleet.worker(), fleet.keeper()
        key = fleet.reach("keys", "create", "--agent", "bot")
        gateways = [Gateway(fleet)]
        numbers, replies, stop = count(), [], threading.Event()

        def keep_calling():
            while not stop.is_set():
                number = next(numbers)
                arguments = {"tag": str(number), "sleep": 0.5}
                gateway = gateways[number % len(gateways)]
                replies.append(
                    gateway.post_call("messages.send", arguments, key=key, req_id=str(number)).json()
                )

        def serve_a_while():
            so_far = len(replies)
            eventually(lambda: len(replies) > so_far + 20, 60)

        running = [callers.submit(keep_calling) for _ in range(8)]
        try:
            serve_a_while()
            fleet.upgrade()
            fleet.keeper()
            fleet.worker()
            gateways.append(Gateway(fleet))
            serve_a_while()
            assert [fleet.stop(each) for each in (old_worker, old_keeper)] == [0, 0]
            serve_a_while()
        finally:
            stop.set()
        for each in running:
            each.result()

        assert [each for each in replies if each["status"] != "success"] == []
        assert Counter(each.tag for each in fleet.shop.log) == Counter(
            each["data"]["tag"] for each in replies
        )
        assert most_at_once(fleet.shop.log) == 4
        eventually(lambda: not fleet.events())
        rows = [
            json.loads(line) for line in fleet.reach("audit", "export", "--event", "finished").splitlines()
        ]
        assert Counter(row["call_id"] for row in rows) == Counter(each["call_id"] for each in replies)
        fleet.reach("audit", "verify")
        assert fleet.leftovers() == []
