"""Checks the JSON protocol and a job with an approval against llama.cpp, not the quality of the answers.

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
from tests.support.gateway import Gateway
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
REFUND = '''
from typing import Literal

from reach_workers import tool

@tool(name="orders.refund", level="L2")
async def refund(order_id: Literal["SO-3"]) -> str:
    """Refund an order."""
    return "refunded"
'''


@pytest.fixture(scope="module")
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


def only(calls):
    """Settings with which the server's grammar allows these calls, and a short text of the model's own."""
    answer = {"type": "string", "minLength": 1, "maxLength": 40}
    properties = {"calls": {"const": calls}, "answer": answer}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"extra_body": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}}


@pytest.mark.timeout(600)
def test_a_real_server_runs_a_job_with_an_approval(tmp_path, server):
    """So small a model does the right thing only if it is made to, so each step's calls are prescribed."""
    access = "{agents: {bot: {scopes: ['*'], acts_for: [dana]}}, people: {dana: {scopes: ['*']}}}"
    with Fleet(tmp_path, {"tools.py": REFUND, "access.yaml": access}, {"REACH_EMBEDDINGS": "off"}) as fleet:
        fleet.worker()

        def agent(**settings):
            options = {"base_url": server, "recall": False, "max_seconds": 500, "model_settings": settings}
            return Agent(fleet.client(), "openai:local", **OPTIONS | options)

        paused = agent(**only(calls=[{"tool": "orders__refund", "arguments": {"order_id": "SO-3"}}])).run(
            "Refund order SO-3.", user="dana"
        )
        assert paused.status == "need_approval", paused.checkpoint
        Gateway(fleet).client(person="dana").approve(paused.approval_url.rpartition("/")[2])
        run = agent(**only(calls=[])).resume(paused.checkpoint, approval_wait=60)
    print(run.checkpoint)
    assert (run.status, len(run.steps)) == ("done", 2) and run.answer
    assert [(each.tool, each.text) for each in run.calls] == [("orders.refund", "refunded")]
