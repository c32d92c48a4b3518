import json
import shlex

from reach_workers.testing.model import use
from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.manual import examples

TOOLS = '''
from reach_workers import tool

@tool(name="orders.get", level="L1", scope="order.read")
async def get(order_id: str) -> str:
    """Look up an order."""
    return "shipped"
'''


def test_the_examples_in_the_manual_run(tmp_path, model, monkeypatch, capsys):
    env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "key-for-a-test", "REACH_EMBEDDINGS": "off"}
    with Fleet(
        tmp_path, {"agents.yaml": examples("how-to/agents.md", "yaml")[0], "tools.py": TOOLS}, env
    ) as fleet:
        fleet.worker()
        monkeypatch.chdir(tmp_path)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        model.play(*[use("orders.get", order_id="SO-2025-0003"), "It has shipped."] * 3)

        for example in examples("how-to/agents.md", "python"):
            exec(example, {})
        assert capsys.readouterr().out == "It has shipped.\n"
        assert (
            fleet.run(*shlex.split(examples("how-to/agents.md", "sh")[0])[1:]).stdout == "It has shipped.\n"
        )
        gateway = Gateway(fleet)
        body = json.loads(examples("how-to/agents.md", "json")[0])
        assert (
            "It has shipped."
            in gateway.http.post("/v1/chat", json=body, headers=gateway.headers("support")).text
        )
