"""Who owns a name outlasts an emptied Redis."""

import signal

from tests.fleet.support import outcome
from tests.support.fleet import eventually, freeze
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
        assert outcome(helper.call("support.get")) == ("success", "yes")  # no keeper has run yet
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
