"""`reach run`, in a project that has no fleet and no Redis."""

import json
import multiprocessing.connection
import os
import shlex
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from reach_workers.sandbox.confinement import confines_files
from reach_workers.testing.model import ScriptedModel, use
from tests.debugging import project
from tests.debugging.project import PAGE, SECRET
from tests.support.kernel import UNCONFINED_IF_NEEDED
from tests.support.manual import examples
from tests.support.upstream import Upstream

MORE = """
upstreams:
  books: {sql: {credential_env: BOOKS_URL, tables: [books]}}
agents:
  helper: {model: "openai:any", base_url: "${MODEL}", scopes: ["api.*"], auto_approve: ["*"]}
"""


class Project:
    def __init__(self, root, api, model):
        self.root, self.api, self.model = root, api, model
        (root / "registry").mkdir()
        for name, text in (project.files() | {"more.yaml": MORE, "broken.py": "import absent"}).items():
            (root / "registry" / name).write_text(text)
        project.add_server(root)
        with closing(sqlite3.connect(root / "books.db")) as database:
            database.execute("CREATE TABLE books AS SELECT 'Emma' AS title")
        own = {"API": api.address, "MODEL": model.url, "BOOKS_URL": f"sqlite:///{root}/books.db"}
        (root / ".env").write_text(
            "".join(f"{name}={value}\n" for name, value in (project.ENV | own).items())
        )
        env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
        self.options = {"cwd": root, "env": env | UNCONFINED_IF_NEEDED | {"TERM": "dumb"}}

    def command(self, tool, arguments):
        return [sys.executable, "-m", "reach_workers", "run", tool, json.dumps(arguments)]

    def run(self, tool, typed="", **arguments):
        command = self.command(tool, arguments)
        done = subprocess.run(command, input=typed, capture_output=True, text=True, **self.options)
        done.result = json.loads(done.stdout or "null")
        return done

    @contextmanager
    def on_a_terminal(self, tool, **arguments):
        ours, theirs = os.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with subprocess.Popen(self.command(tool, arguments), **streams, **self.options) as process:
            try:
                yield Screen(ours, process)
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)


class Screen:
    def __init__(self, descriptor, process):
        self._descriptor, self.process, self._unread = descriptor, process, ""

    def until(self, text):
        deadline = time.monotonic() + 60
        while text not in self._unread:
            ended = self.process.poll() is not None
            if multiprocessing.connection.wait([self._descriptor], 0.1):
                self._unread += os.read(self._descriptor, 65536).decode(errors="replace")
            else:
                assert not ended and time.monotonic() < deadline, self._unread
        before, _, self._unread = self._unread.partition(text)
        return before

    def type(self, line):
        os.write(self._descriptor, f"{line}\n".encode())


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    with Upstream() as api, ScriptedModel() as model:
        yield Project(tmp_path_factory.mktemp("run"), api, model)


def test_the_manuals_tool_runs_and_leaves_no_state(here):
    *_, tool, arguments = shlex.split(examples(PAGE, "sh")[1])
    done = here.run(tool, **json.loads(arguments))
    assert (done.returncode, done.result["data"]) == (0, "Ada paid 30")
    assert "INFO:root:order 7" in done.stderr and not (here.root / ".reach").exists()


def test_the_manuals_debugging_session_works_on_a_terminal(here):
    stopping = examples(PAGE, "python")[0].replace("    return", "    breakpoint()\n    return")
    (here.root / "registry/stopping.py").write_text(stopping.replace("receipts.write", "receipts.stop"))
    command, logged, *session = examples(PAGE, "console")[0].splitlines()
    with here.on_a_terminal("receipts.stop", **json.loads(shlex.split(command)[-1])) as screen:
        screen.until(logged)
        for line in session:
            screen.until("(Pdb) " if line.startswith("(Pdb)") else line)
            if line.startswith("(Pdb)"):
                screen.type(line.removeprefix("(Pdb) "))
        screen.until("Bo paid 12")
        assert screen.process.wait(30) == 0


def test_an_async_tool_stops_too_with_its_secrets_masked_and_no_timeout(here):
    with here.on_a_terminal("waiting", stop=True) as screen:
        screen.until("(Pdb) ")
        time.sleep(0.7)  # longer than its timeout
        screen.type("p ctx.secrets['SHOP_TOKEN']")
        assert "'[masked]'" in screen.until("(Pdb) ")
        screen.type("continue")
        screen.until("going on")
        screen.process.send_signal(signal.SIGINT)
        screen.until('"Cancelled"')
        assert screen.process.wait(30) == 1


def test_the_debugger_quits_at_the_end_of_piped_input(here):
    done = here.run("blocking", "p 6 * 7\n", code="breakpoint(); print('went on')")
    assert "(Pdb) 42\n" in done.stderr and done.result["error"]["type"] == "Cancelled"


def test_a_failure_shows_its_traceback_without_secrets(here):
    done = here.run(
        "blocking", code="raise KeyError(ctx.secrets['SHOP_TOKEN'] + ' ' + pin)", pin="zebra-unicorn"
    )
    assert done.returncode == 1 and "Traceback" not in done.stdout and SECRET not in done.stdout + done.stderr
    assert 'tools.py", line' in done.stderr and "\nKeyError: '[masked] [masked]'" in done.stderr


@pytest.mark.skipif(not confines_files(), reason="needs Landlock")
def test_the_tool_is_confined(here):
    assert "closed to every tool" in here.run("blocking", code="open('.env')").result["error"]["message"]


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("books.query", {"query": "SELECT title FROM books"}, "Emma"),
        ("server.say", {"text": "hello"}, "the server heard hello"),
        ("relay", {"name": "api.get"}, '"tag": "nested"'),
        ("relay", {"name": "api.post"}, '"data": "Forbidden"'),
        ("waiting", {}, "Timeout: waiting was stopped after 0.5 s"),
        ("receipts.write", {"order_id": "many"}, "ValidationError"),
        ("receipts.wrte", {}, "Did you mean receipts.write"),
        ("in_the_broken_file", {}, 'broken.py", line 1'),
    ],
)
def test_each_kind_of_tool_and_of_mistake(here, tool, arguments, expected):
    done = here.run(tool, **arguments)
    assert expected in done.stdout + done.stderr


def test_local_files_go_in_and_come_out(here, tmp_path):
    (here.root / "part.txt").write_text(" and a part")
    here.options["env"]["TMPDIR"] = str(tmp_path)
    done = here.run("join", parts=["part.txt", "./part.txt"], title="part.txt")
    saved = Path(done.stderr.rpartition("Saved ")[2].strip())
    assert (saved.name, saved.read_text()) == ("joined.txt", "part.txt and a part and a part")
    assert "Cannot read the file 'none.txt'" in here.run("join", parts=["none.txt"], title="").stderr


def test_a_models_write_runs_only_if_the_person_agrees(here):
    writes = [use("api.post", tag=tag) for tag in ("refused", "agreed")]
    here.model.play(use("api.get", tag="read"), *writes, "Done.")
    with here.on_a_terminal("agent.helper", message="Go.") as screen:
        for answer in ("", "y"):
            screen.until("[y/N]")
            screen.type(answer)
        screen.until('"answer": "Done."')
    assert [each.tag for each in here.api.log if each.tag != "nested"] == ["read", "agreed"]
