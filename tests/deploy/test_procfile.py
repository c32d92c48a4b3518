"""The Procfile under honcho, with the variables that a platform sets."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg

from reach_workers import Reach
from reach_workers.devstack.system import free_port
from tests.deploy.support import SUCCESS, Load, output
from tests.fleet.support import PATIENCE, is_alive, outcome, read, registry
from tests.support.fleet import eventually
from tests.support.postgres import Postgres
from tests.support.programs import REPOSITORY

REGISTRY = registry(read("lookup", per_worker=1))


@contextmanager
def honcho(root, env):
    shutil.copy(REPOSITORY / "Procfile", root)
    env = env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"}
    command = [sys.executable, "-m", "honcho", "start", "--concurrency", "worker=3"]
    process = subprocess.Popen(command, cwd=root, env=env)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(PATIENCE)


def page(port, path):
    with suppress(httpx.HTTPError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).raise_for_status().text
    return ""


def test_a_platforms_variables_are_enough_for_a_fleet_of_three_workers(own_fleet, api):
    fleet, port, metrics_port = own_fleet, free_port(), free_port()
    fleet.settings.local_redis_file.unlink()
    with Postgres() as postgres:
        database = postgres.new_database()
        own = {"REACH_SECRET_KEY": "a key for this test", "METRICS_PORT": str(metrics_port)}
        own["REDIS_OPTIONS"] = "client_name=from-options"
        platform = {
            "PORT": str(port),
            "REDIS_URL": fleet.url,
            "DATABASE_URL": database.replace("postgresql:", "postgres:"),
        }
        with honcho(fleet.root, fleet.env | platform | own) as manager:
            eventually(lambda: "reach_workers 3.0" in page(metrics_port, "/metrics"), PATIENCE)
            eventually(lambda: page(port, "/readyz"), PATIENCE)
            assert "from-options" in {each["name"] for each in fleet.redis.client_list()}
            created = fleet.run(
                "keys", "create", "--agent", "bot", env=own | {"REACH_DATABASE_URL": database}
            )
            with Reach(f"http://127.0.0.1:{port}", key=output(created).strip()) as bot:
                assert outcome(bot.call("lookup")) == SUCCESS
                assert outcome(bot.call("memory.remember", {"text": "Workers have the database."})) == SUCCESS
                with Load(bot, [("lookup", {"tag": "held", "hold": True})] * 3):
                    api.wait_for("held", 3)
                    api.released.set()
            with psycopg.connect(database, autocommit=True) as audit:
                workers = "SELECT count(DISTINCT worker) FROM audit_events WHERE status = 'success'"
                eventually(lambda: audit.execute(workers).fetchone() == (3,))
            started = psutil.Process(manager.pid).children(recursive=True)
        eventually(lambda: not any(is_alive(each.pid) for each in started))
