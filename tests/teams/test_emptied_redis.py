"""Pauses, and who owns a name, outlast an emptied Redis."""

import signal

from tests.fleet.support import PATIENCE, outcome
from tests.support.fleet import Fleet, eventually, freeze
from tests.support.gateway import Gateway
from tests.teams.company import Company


def registry(team):
    text = f"""
    team: {team}
    tools: [{{name: {team}.get, description: Read., method: GET, endpoint: "http://${{API}}/{team}"}}]
    agents: {{helper: {{scopes: ["*"]}}}}
    """
    return {"registry.yaml": text}


class WithoutAModel:
    url = "unused"


def test_a_team_that_is_first_on_an_emptied_redis_does_not_get_anothers_agent(tmp_path, api):
    with Company(tmp_path, api, WithoutAModel) as company:
        support = company.team("support", registry("support")).worker()
        helper = Gateway(company).client("helper")
        assert outcome(helper.call("support.get")) == ("success", "yes")
        keeper = company.keeper()
        assert company.audit()

        # The worst order: the only worker is one that has no database and has never seen the fleet.
        company.stop(keeper)
        company.stop(company.platform)
        freeze(support.pid)
        company.redis.flushall()
        sales = company.team("sales", registry("sales")).worker()
        early = helper.submit("sales.get")
        assert company.ledger("status").restoring

        support.send_signal(signal.SIGCONT)
        eventually(lambda: "A keeper must say" in support.log.read_text())
        company.keeper()
        assert sales.wait(30)
        assert "The agent 'helper' belongs to the team support" in sales.log.read_text()
        assert outcome(helper.wait(early)) == ("Unavailable", "no")
        eventually(lambda: helper.call("support.get").status == "success")
        assert company.catalog().agents["helper"].team == "support"
        assert not api.seen(path="/sales")


def test_a_teams_worker_waits_for_a_keeper_on_a_new_redis_and_on_an_emptied_one(tmp_path, api):
    with Fleet(tmp_path, registry("legal"), {"API": api.address}) as fleet:
        no_database, helper = {"REACH_REDIS_URL": fleet.url, "REACH_HOME": "own"}, fleet.client("helper")
        worker = fleet.worker(env=no_database)
        assert "No call starts until `reach keeper`" in worker.log.read_text()
        first, keeper = helper.submit("legal.get", max_wait=PATIENCE), fleet.keeper()
        assert helper.wait(first, PATIENCE).status == "success"
        fleet.ledger("override", "legal.get", "dana", paused=True)
        assert fleet.audit("event = 'limits_changed'") and not fleet.ledger("status").redis_warnings()
        assert [fleet.stop(each) for each in (keeper, worker)] == [0, 0]
        fleet.redis.flushall()

        fleet.worker(env=no_database)
        assert "no keeper has restored" in helper.call("legal.get", max_wait=0.2).error.message
        fleet.keeper()
        eventually(lambda: fleet.tool_status("legal.get").paused)
        assert len(api.seen(path="/legal")) == 1
