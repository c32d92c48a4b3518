"""A real, throwaway MariaDB."""

import itertools
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pymysql

from reach_workers.devstack.system import free_port, wait_until
from tests.support.programs import need

_SMALL = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=16M", "--innodb-flush-log-at-trx-commit=0"]
_AS_ROOT = ["--user=root"] if os.geteuid() == 0 else []


class MariaDB:
    """A context manager. `options` are added to the server's command line."""

    def __init__(self, *options):
        self._options = options
        # Debian keeps the server in a folder that only root has on PATH.
        self._program = shutil.which("mariadbd", path="/usr/sbin") or need("mariadbd")
        self._password = secrets.token_hex(12)
        self._port = free_port()
        self._numbers = itertools.count(1)
        self._process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="reach-mariadb-"))
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder)

    def connect(self, database=None):
        account = {"user": "reach", "password": self._password, "ssl_disabled": True}
        return pymysql.connect(
            host="127.0.0.1", port=self._port, database=database, autocommit=True, **account
        )

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        with self.connect() as connection:
            connection.cursor().execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        return f"mysql://reach:{self._password}@127.0.0.1:{self._port}/{name}"

    def _start(self):
        common = ["--no-defaults", f"--datadir={self._folder / 'data'}", *_SMALL, *_AS_ROOT]
        subprocess.run(
            [need("mariadb-install-db"), *common, "--skip-test-db"], check=True, capture_output=True
        )
        account, log = self._folder / "account.sql", self._folder / "log"
        account.write_text(f"GRANT ALL ON *.* TO reach@'127.0.0.1' IDENTIFIED BY '{self._password}';\n")
        address = ["--bind-address=127.0.0.1", f"--port={self._port}", f"--socket={self._folder / 'socket'}"]
        command = [
            self._program,
            *common,
            *address,
            *self._options,
            "--skip-name-resolve",
            f"--init-file={account}",
        ]
        with log.open("w") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        wait_until(lambda: self._process.poll() is not None or self._answers(), 60)
        if not self._answers():
            raise RuntimeError(f"MariaDB did not start:\n{log.read_text()}")

    def _answers(self):
        try:
            self.connect().close()
        except pymysql.OperationalError:
            return False
        return True
