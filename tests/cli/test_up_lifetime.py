import json

import psutil

from reach_workers.devstack.redis_server import LocalRedis
from tests.cli.commands import Background, alive, reach, reported, running, soon

UP = ("up", "--metrics-port", "0", "--port", "0")
GREET = ("call", "hello.greet", '{"name": "Ada"}', "--agent", "assistant")


def start_nap(project, seconds):
    call = Background(project, "call", "hello.nap", json.dumps({"seconds": seconds}), "--agent", "assistant")
    soon(lambda: reported(project, "status", "hello.nap")["tools"][0]["running"])
    return call


def outcomes(project):
    events = map(json.loads, reach(project, "audit", "export").stdout.splitlines())
    return [(event["tool_name"], event["status"]) for event in events if event["event"] == "finished"]


def test_ctrl_c_finishes_calls_stores_their_audit_and_leaves_nothing(project):
    with running(project, *UP) as up:
        call = start_nap(project, 3)
        children = up.descendants()
        up.ctrl_c()
        assert up.process.wait(60) == 0
    assert call.process.wait(60) == 0, call.output
    assert outcomes(project) == [("hello.nap", "success")]
    assert not list(filter(alive, children))
    assert "reach up" in reach(project, "status").stderr
    assert '"action"' not in up.output


def test_a_second_ctrl_c_does_not_wait(project):
    with running(project, *UP) as up:
        call = start_nap(project, 14)
        children = up.descendants()
        up.ctrl_c()
        up.wait_for("Ctrl-C stops them now")
        up.wait_for("Waiting for hello.nap, for at most")
        up.ctrl_c()
        assert up.process.wait(60) == 0
    call.process.kill()
    call.process.wait()
    assert outcomes(project) == []
    soon(lambda: not any(map(alive, children)))


def test_a_killed_up_leaves_nothing_and_the_next_has_its_data(project):
    with running(project, *UP) as up:
        first = reported(project, *GREET, "--req-id", "kept")
        children = up.descendants()
        up.process.kill()
    with running(project, *UP) as again:
        assert not list(filter(alive, children))
        assert reported(project, *GREET, "--req-id", "kept")["call_id"] == first["call_id"]
    assert again.process.returncode == 0


def test_children_that_die_are_started_again(project):
    with running(project, *UP) as up:
        for child in psutil.Process(up.process.pid).children():
            if "guardian" not in child.cmdline()[-1]:
                child.kill()
        up.wait_for("killed by signal 9")
        soon(lambda: reach(project, *GREET).returncode == 0)
        soon(lambda: ("hello.greet", "success") in outcomes(project))


def test_an_outside_redis_is_used_and_left_running(project, tmp_path_factory):
    outside = LocalRedis(tmp_path_factory.mktemp("outside"))
    try:
        env = {"REACH_REDIS_URL": outside.start()}
        refused = reach(project, *UP, **env)
        assert refused.returncode == 1
        assert refused.stderr.startswith("Error: Set REACH_DATABASE_URL")
        assert "worker" not in refused.stdout
        env |= {"REACH_DATABASE_URL": f"sqlite:///{project}/own.db", "REACH_SECRET_KEY": "k" * 40}
        with running(project, *UP, **env):
            assert reach(project, *GREET, **env).returncode == 0
        assert outside.running
        assert not (project / ".reach" / "redis").exists()
    finally:
        outside.stop()
