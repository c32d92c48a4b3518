import json

import pytest
from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

from reach_workers.integrations.openai_agents import reach_tools
from reach_workers.testing.model import ToolUse, use

set_tracing_disabled(True)


@pytest.fixture
async def sdk_model(model):
    async with AsyncOpenAI(base_url=model.url, api_key="none") as client:
        yield OpenAIChatCompletionsModel("scripted", client)


async def test_the_manuals_agent_looks_an_order_up(example, model, sdk_model):
    model.play(use("orders.get", order_id="SO-2025-0003"), lambda asked: asked.results[0])
    answer = await example("agents").ask(sdk_model, "Where is it?")
    assert json.loads(answer)["order_id"] == "SO-2025-0003"
    assert not any(tool["function"]["strict"] for tool in model.asked[0].body["tools"])


async def test_the_model_reads_of_broken_arguments_and_of_approvals(gateway, model, sdk_model):
    calls = [
        ToolUse("orders__get", '{"order_id": '),
        use("orders.refund", order_id="SO-2025-0003", amount=22),
    ]
    model.play(calls, "I see.")
    tools = reach_tools(gateway.client("support-bot"), user="dana")
    await Runner.run(Agent(name="Support", model=sdk_model, tools=tools), "Go.")
    broken, waiting = map(json.loads, model.asked[1].results)
    assert broken["error"]["type"] == "ValidationError"
    assert waiting["status"] == "need_approval"
