"""A client of the released version, which knows no budgets, on today's workers."""

import json
import subprocess

import pytest

from tests.fleet.support import pointed_at, registry, write
from tests.governing.budgets import ANY_AMOUNT, agent, budget, off_the_hour, used  # noqa: F401
from tests.support.fleet import Fleet
from tests.support.released import released_python
from tests.support.upstream import Upstream

pytestmark = pytest.mark.timeout(600)  # it may have to install the release

CLIENT = """
import json, sys
from reach_workers import Reach

bot, asks = Reach(sys.argv[1], agent="bot"), Reach(sys.argv[1], agent="asks")
results = [bot.call("pay", {"amount": 4}, req_id=name) for name in ("a", "a", "b", "c")]
results.append(asks.call("pay", {"amount": 11}, user="dana"))
print(json.dumps([(each.call_id, each.error.type if each.error else each.status) for each in results]))
"""


def test_an_old_client_is_held_to_a_budget_and_charged_once(tmp_path):
    agents = {"bot": agent(budget(10)), "asks": agent(budget(10, then="approval"))}
    files = registry(write("pay", input_schema=ANY_AMOUNT), agents=agents)
    with Upstream() as api, Fleet(tmp_path, pointed_at(api, files)) as fleet:
        fleet.worker()
        said = subprocess.check_output([released_python(), "-c", CLIENT, fleet.url], cwd=tmp_path)
        ids, endings = zip(*json.loads(said), strict=True)
        assert endings == ("success", "success", "success", "RateLimited", "need_approval")
        assert (len(api.log), used(fleet, "bot")) == (2, 8)
        assert fleet.ledger("parked", ids[-1]).call.approval == "user"
        fleet.ledger("decide", ids[-1], "dana", True)
        assert (fleet.client("asks").wait(ids[-1], 60).status, used(fleet, "asks")) == ("success", 11)
