"""Running `reach` as a user does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from reach_workers.devstack.system import wait_until
from tests.support.kernel import UNCONFINED_IF_NEEDED

REACH = [sys.executable, "-m", "reach_workers"]


def environment(**extra):
    return (
        {name: value for name, value in os.environ.items() if not name.startswith(("REACH_", "SHOP_"))}
        | UNCONFINED_IF_NEEDED
        | extra
    )


def reach(folder, *arguments, stdin=None, **env):
    return subprocess.run(
        [*REACH, *arguments], cwd=folder, env=environment(**env), input=stdin, capture_output=True, text=True
    )


def reported(folder, *arguments):
    done = reach(folder, *arguments, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def soon(condition):
    assert wait_until(condition, seconds=60)


def alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Background:
    """A command that keeps running, in a process group of its own as under a terminal."""

    def __init__(self, folder, *arguments, **env):
        self._log = folder / f"{arguments[0]}-{os.urandom(4).hex()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*REACH, *arguments],
                cwd=folder,
                env=environment(**env),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None, seconds=90)
        assert text in self.output, self.output

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


@contextmanager
def running(folder, *arguments, ready="is ready", **env):
    command = Background(folder, *arguments, **env)
    try:
        command.wait_for(ready)
        yield command
    finally:
        command.process.terminate()
        command.process.wait(90)
