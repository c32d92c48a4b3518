"""A real, throwaway PostgreSQL."""

import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from reach_workers.devstack.system import free_port, wait_until
from tests.support.programs import REPOSITORY, missing, need

# PostgreSQL refuses to run as root.
_ACCOUNT = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def _programs():
    """Debian keeps the server's programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
    return debian[-1] if debian else Path(need("initdb")).resolve().parent


def _with_pgvector():
    """Debian has no package of it, so .ci/run installs a second server from conda-forge."""
    folder = REPOSITORY / ".tools" / "postgres" / "bin"
    return folder if folder.is_dir() else missing("PostgreSQL with pgvector")


class Postgres:
    """A context manager. `stop()` and `start()` keep the data and the port."""

    def __init__(self, durable=False, pgvector=False):
        self._programs = _with_pgvector() if pgvector else _programs()
        self._options = [] if durable else ["-c", "fsync=off"]
        self._password = secrets.token_hex(12)
        self._port = free_port()
        self._numbers = itertools.count(1)
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="reach-postgres-"))
        try:
            self._initialise()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url(self, database="postgres"):
        return f"postgresql://reach:{self._password}@127.0.0.1:{self._port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def start(self):
        if self._process:
            return
        command = [
            self._programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self._port),
            "-k",
            "",
        ]
        log = self._folder / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command + self._options, cwd=self._folder, stdout=output, stderr=output, **_ACCOUNT
            )
        wait_until(lambda: self._process.poll() is not None or self._answers(), 60)
        if not self._answers():
            raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")

    def stop(self):
        if self._process:
            self._process.send_signal(signal.SIGINT)  # its fast shutdown, which drops the connections
            self._process.wait(60)
            self._process = None

    def _initialise(self):
        (self._folder / "password").write_text(self._password)
        if _ACCOUNT:
            for path in (self._folder, self._folder / "password"):
                os.chown(path, _ACCOUNT["user"], _ACCOUNT["group"])
        options = "-D data -U reach -A password --pwfile password -E UTF8 --no-locale --no-sync"
        command = [self._programs / "initdb", *options.split()]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **_ACCOUNT)

    def _answers(self):
        try:
            psycopg.connect(self.url(), connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True
