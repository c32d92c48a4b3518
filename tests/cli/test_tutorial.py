"""Follows the quickstart's numbered steps, block by block, and expects what its `text` blocks show."""

import os
import re
import subprocess
import sys
from pathlib import Path

from reach_workers import Reach
from tests.cli.commands import environment, reach, reported, running
from tests.support.fleet import eventually
from tests.support.programs import REPOSITORY


def test_the_quickstart_from_init_to_an_agent(tmp_path):
    page = (REPOSITORY / "docs/tutorial/quickstart.md").read_text()
    steps = page[page.index("## 1. ") : page.index("## Where to go next")]
    first, *blocks = re.findall(r"```(\w+)\n(.*?)```", steps, re.DOTALL)
    assert first == ("sh", "reach init\nreach up\n")
    assert reach(tmp_path, "init").returncode == 0
    with running(tmp_path, "up", "--port", "0", "--metrics-port", "0"):
        output = ""
        for language, code in blocks:
            if language == "text":
                assert [line for line in code.splitlines() if line not in output] == [], output
            elif code.startswith("# registry/"):
                save(tmp_path, code)
            elif language == "sh":
                output = run_shell(tmp_path, code, output)
            else:
                output = run_python(tmp_path, code)
            if "time.monotonic" in code:  # six calls at two a second
                seconds = re.findall(r"(\d+) s: success", output)
                assert len(seconds) == 6 and int(seconds[-1]) >= 2, output
        finished = ("audit", "list", "--tool", "billing.refund", "--event", "finished")
        eventually(lambda: len(reported(tmp_path, *finished)) == 2)  # the repeated request paid nothing


def save(folder, code):
    (folder / code.split()[1]).write_text(code)
    if "agents:" in code:
        with Reach((folder / ".reach/redis-url").read_text(), agent="support") as support:
            eventually(lambda: "billing.refund" in [each.name for each in support.tools()], 60)


def run_shell(folder, code, last_output):
    if "CALL_ID" in code:
        code = code.replace("CALL_ID", re.search(r'"call_id": "(.*?)"', last_output)[1])
    env = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    done = subprocess.run(code, shell=True, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def run_python(folder, code):
    """Where the example waits for Enter, Dana approves the call whose link it printed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", code], cwd=folder, env=environment(), **pipes
    ) as script:
        line = script.stdout.readline()
        if "input(" in code:
            key = reported(folder, "keys", "create", "--person", "dana")["key"]
            assert reach(folder, "approvals", "approve", line.split()[1], REACH_KEY=key).returncode == 0
            script.stdin.write("\n")
        script.stdin.close()
        output = line + script.stdout.read()
    assert script.returncode == 0
    return output
