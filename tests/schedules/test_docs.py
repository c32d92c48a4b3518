import json

from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.manual import examples

NO_MODEL = {"OPENAI_API_KEY": "", "OPENAI_BASE_URL": "http://127.0.0.1:9"}  # should the briefing fall due
TOOLS = '''
from reach_workers import tool

@tool(name="orders.get", level="L1", scope="order.read")
async def get(order_id: str) -> str:
    """Look up an order."""
    return "shipped"
'''


def test_the_examples_in_the_manual_run(tmp_path, monkeypatch, capsys):
    with Fleet(
        tmp_path, {"starts.yaml": examples("how-to/schedules.md", "yaml")[0], "tools.py": TOOLS}, NO_MODEL
    ) as fleet:
        fleet.keeper()
        fleet.worker()
        monkeypatch.chdir(tmp_path)
        exec(examples("how-to/schedules.md", "python")[0], {})
        assert capsys.readouterr().out == "shop order.paid 120\n"
        gateway = Gateway(fleet)
        sent = gateway.http.post(
            "/v1/events",
            json=json.loads(examples("how-to/schedules.md", "json")[0]),
            headers=gateway.headers("shop"),
        )
        assert sent.json()["duplicate"]
        (row,) = eventually(lambda: fleet.audit("tool_name = 'orders.get'"))
        assert (row["req_id"], row["status"]) == ("trigger:large-order:shop:payment-81", "success")
