"""Checks the JSON protocol and tool calling against llama.cpp, not the quality of the answers.

To run it, set LLAMA_MODEL to a GGUF file. SmolLM2-135M-Instruct is enough.
"""

import os
import socket
import subprocess
from contextlib import suppress

import httpx
import pytest

from reach_workers import Agent
from tests.support.fleet import Fleet, eventually
from tests.support.programs import need

MODEL = os.environ.get("LLAMA_MODEL")
pytestmark = pytest.mark.skipif(not MODEL, reason="LLAMA_MODEL does not name a GGUF file")

# One call in a reply and two steps, since a model on a CPU writes only a few tokens a second.
OPTIONS = {"json_mode": True, "context_tokens": 4096, "max_output_tokens": 200}
OPTIONS |= {"max_parallel": 1, "max_steps": 2}
TOOLS = '''
from reach_workers import tool

@tool(name="orders.get", level="L1")
async def get(order_id: str) -> dict:
    """Look up where an order is."""
    return {"order_id": order_id, "status": "shipped"}
'''


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [need("llama-server"), "-m", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "-c", "4096", "--temp", "0", "-t", "1"]) as process:

        def ready():
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            eventually(ready, 60)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.timeout(600)
def test_a_real_server_keeps_to_the_json_protocol(tmp_path, server):
    request = "Where is my order SO-2025-0003?"
    agent = {"model": "openai:local", "base_url": server, "scopes": ["orders.get"], **OPTIONS}
    with Fleet(tmp_path, {"tools.py": TOOLS, "agents.yaml": f"agents: {{bot: {agent}}}"}) as fleet:
        fleet.worker()
        run = Agent(fleet.client(), "openai:local", base_url=server, **OPTIONS).run(request)
        result = fleet.client().call("agent.bot", {"message": request})
    print(run.checkpoint, result, sep="\n")
    assert run.status in ("done", "stopped") and run.steps and run.input_tokens and run.output_tokens
    assert not any("could not be read" in step.correction for step in run.steps)
    assert all(call.status == "success" or call.error == "Conflict" for call in run.calls)
    # A small model may never come to an answer. That is a budget's stop, and no fault of the protocol.
    if result.error:
        assert result.error.type == "ToolError" and "The run stopped before" in result.error.message
    else:
        assert result.data["answer"] and result.data["tokens"]
