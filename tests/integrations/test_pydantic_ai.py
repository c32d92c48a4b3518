import json

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from reach_workers.testing.model import use


async def test_the_manuals_agent_corrects_itself_and_hears_of_an_approval(example, gateway, model):
    wrong, right = (use("orders.get", order_id=each) for each in ("3", "SO-2025-0003"))
    model.play(wrong, wrong, right, use("orders.refund", order_id="SO-2025-0003", amount=23), "Done.")
    sdk_model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=model.url, api_key="none"))

    # This client gives its handshake 5 s, and on a busy machine a gateway needs more to load the MCP SDK.
    client = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "t", "version": "1"},
    }
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
    accept = {"Accept": "application/json, text/event-stream"}
    gateway.http.post("/mcp", json=hello, headers=gateway.headers("support-bot") | accept).raise_for_status()

    answer = await example("pydantic_ai").ask(
        sdk_model, "Refund it.", gateway.url, gateway.key("support-bot")
    )

    assert answer == "Done."
    assert {"orders__get", "crm__create_ticket"} < set(model.asked[0].tools)
    _, refusal, order, waiting = model.asked[-1].results
    assert "ValidationError" in refusal
    assert json.loads(order)["order_id"] == "SO-2025-0003"
    assert "need_approval" in waiting
