import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from reach_workers.testing.model import ScriptedModel
from tests.support.fleet import Fleet
from tests.support.postgres import Postgres
from tests.support.released import released_python
from tests.support.upstream import Upstream


class Deployment(Fleet):
    """A project that starts on the released version. After `upgrade()`, new processes run today's code."""

    def __init__(self, root, database_url, shop, model):
        python = released_python()
        shutil.copytree(Path(__file__).with_name("project"), root, dirs_exist_ok=True)
        self.warehouse = root / "warehouse" / "stock.db"
        self.warehouse.parent.mkdir()
        with closing(sqlite3.connect(self.warehouse)) as database:
            database.executescript("CREATE TABLE stock (item, count); INSERT INTO stock VALUES ('hat', 1)")
        env = {
            "SHOP_URL": f"http://{shop.address}",
            "SHOP_TOKEN": "token-of-the-shop",
            "MODEL_URL": model.url,
            "WAREHOUSE_URL": f"sqlite:///{self.warehouse}",
            "REACH_EMBEDDINGS": "off",
        }
        super().__init__(root, {}, env | ({"REACH_DATABASE_URL": database_url} if database_url else {}))
        self.shop, self.model, self.python = shop, model, python

    def upgrade(self):
        self.python = sys.executable

    def reach(self, *arguments):
        """The output of a command that must succeed."""
        done = self.run(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def deploy(request, tmp_path_factory):
    """Makes a `Deployment` on "sqlite" or "postgres". Use it as a context manager."""
    with Upstream() as shop, ScriptedModel() as model:

        def make(database):
            shop.reset()
            url = request.getfixturevalue("postgres").new_database() if database == "postgres" else None
            return Deployment(tmp_path_factory.mktemp("upgrade"), url, shop, model)

        yield make
