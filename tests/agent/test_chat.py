"""`/v1/chat` and `reach chat`."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from reach_workers.testing.model import use
from tests.support.fleet import eventually

REFUND = use("orders.refund", tag="a", amount=90)


def post(world, path="/v1/chat", agent="openai", **body):
    return world.gateway.http.post(path, json=body, headers=world.gateway.headers(agent))


def events_in(lines):
    for line in lines:
        if line.startswith("event: "):
            yield line.removeprefix("event: "), json.loads(next(lines).removeprefix("data: "))


def test_a_reply_names_its_conversation_and_the_next_message_continues_it(world):
    model = world.models["openai"]
    model.play("Which order?", "Shipped.")
    first = post(world, message="Where is it?", user_id="dana").json()
    second = post(world, message="Order a.", user_id="dana", conversation_id=first["conversation_id"]).json()
    assert (first["data"]["answer"], second["data"]["answer"]) == ("Which order?", "Shipped.")
    assert model.asked[1].said == ["Where is it?", "Order a."]


def test_a_message_sent_again_under_its_req_id_is_the_same_run(world):
    world.models["openai"].play("Hello.")
    first, second = (post(world, message="Hello", req_id="once").json() for _ in range(2))
    assert first == second and first["status"] == "success"


def test_a_stream_stays_open_through_every_pause(world):
    answer = "Both are paid.\n\nevent: done\ndata: 好"
    world.models["openai"].play(REFUND, use("orders.refund", tag="b", amount=90), answer)
    gateway, seen = world.gateway, []
    headers = gateway.headers("openai") | {"Accept": "text/event-stream"}
    with gateway.http.stream(
        "POST", "/v1/chat", json={"message": "Pay.", "user_id": "dana"}, headers=headers
    ) as reply:
        for name, data in events_in(reply.iter_lines()):
            seen.append((name, data))
            if name == "approval":
                gateway.client(person="dana").approve(data["approval_url"].rpartition("/")[2])
    names = [name for name, _ in seen if name != "text"]
    assert names == ["started", *["call", "approval", "result"] * 2, "done"]
    assert "".join(data["message"] for name, data in seen if name == "text") == answer
    assert seen[-1][1]["data"]["answer"] == answer and seen[0][1]["call_id"] == seen[-1][1]["call_id"]


@pytest.mark.parametrize(
    ("agent", "body", "status", "error"),
    [
        ("openai", {}, 400, "ValidationError"),
        ("openai", {"message": " "}, 200, "ValidationError"),
        ("openai", {"message": "x" * 400_000}, 413, "TooLarge"),
        ("stranger", {"message": "Hello"}, 200, "NotFound"),
    ],
)
def test_a_bad_message_gets_an_envelope(world, agent, body, status, error):
    reply = post(world, agent=agent, **body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, error)


def test_a_key_cannot_chat_with_an_agent_beyond_its_scopes(world):
    body, headers = (
        {"message": "Hello", "agent": "billing", "stream": True},
        world.gateway.headers("stranger"),
    )
    ((name, envelope),) = events_in(
        world.gateway.http.post("/v1/chat", json=body, headers=headers).iter_lines()
    )
    assert (name, envelope["error"]["type"]) == ("done", "Forbidden")


def test_feedback_is_recorded_under_the_keys_agent(world):
    feedback = {"agent": "small", "trace_id": "praised", "helpful": True}
    assert post(world, "/v1/feedback", user_id="lee", **feedback).status_code == 403
    assert post(world, "/v1/feedback", user_id="dana", **feedback).status_code == 200
    forged = {"event": "approved", "trace_id": "praised", "detail": {}}
    assert post(world, "/v1/notes", notes=[forged]).status_code == 400
    (row,) = world.trace("praised")
    assert (row["event"], row["agent_id"], row["user_id"]) == ("feedback", "small", "dana")


def test_the_command_holds_a_conversation_and_keeps_text_as_text(world):
    model = world.models["openai"]
    model.play("Which \x1b[2Jorder?", use("orders.get", tag="a"), "Shipped.")
    ended = world.fleet.run("chat", "openai", input="Where is it?\n\nOrder a.\n")
    assert (ended.returncode, ended.stdout) == (0, "Which \\u001b[2Jorder?\nShipped.\n")
    assert "orders.get: success" in ended.stderr and len(model.asked[1].said) == 2


def test_the_command_names_an_agent_without_a_model(world):
    ended = world.fleet.run("chat", "stranger", "Hello")
    assert ended.returncode == 1 and "give it a `model`" in ended.stderr


def test_the_command_asks_for_approval_on_a_terminal(world):
    world.models["openai"].play(REFUND, "Refunded.")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    env = {"REACH_KEY": world.gateway.key(person="dana")}
    (world.fleet.root / ".reach" / "gateway-url").write_text(world.gateway.url)
    ended = world.fleet.run("chat", "openai", "Pay.", "--user", "dana", env=env, stdin=terminal, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert '"amount": 90' in ended.stdout and ended.stdout.endswith("Refunded.\n")
    assert world.paths() == ["/refund"]


def test_ctrl_c_in_the_command_cancels_a_paused_run(world):
    world.models["openai"].play(REFUND)
    command = [sys.executable, "-m", "reach_workers", "chat", "openai", "Pay.", "--user", "dana"]
    options = {"cwd": world.fleet.root, "env": world.fleet.env, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as chat:
        eventually(lambda: "Waiting for approval at" in chat.stderr.readline())
        chat.send_signal(signal.SIGINT)
        assert chat.wait(30) != 0
    world.assert_nothing_is_left()


def test_reach_call_ends_with_3_when_the_agent_pauses_for_approval(world):
    world.models["openai"].play(REFUND, "Paid.")
    arguments = ("agent.openai", '{"message": "Refund it."}', "--agent", "openai", "--user", "dana")
    done = world.fleet.run("call", *arguments, timeout=60)
    envelope = json.loads(done.stdout)
    world.fleet.client("openai").cancel(envelope["call_id"])
    assert (done.returncode, envelope["status"]) == (3, "need_approval")
