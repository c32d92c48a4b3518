"""Real keeper processes, and events for them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import msgspec
import redis
from prometheus_client.parser import text_string_to_metric_families

from reach_workers.calls import Call, CallError, Result
from reach_workers.devstack.system import free_port
from reach_workers.events import Event
from reach_workers.ledger.streams import STREAM
from reach_workers.store import AuditStore
from tests.store.support import SECRET
from tests.support.fleet import eventually
from tests.support.kernel import UNCONFINED_IF_NEEDED

REACH = str(Path(sys.executable).with_name("reach"))


def event(call_id, kind="finished", error=None, status="success", call=None, **fields):
    """`error` is a type and a message; `call` changes the call's fields."""
    usual = {"tool_name": "orders.get", "agent_id": "bot", "digest": "d1", "rule": "scope order.read"}
    ran = error is None or error[0] not in ("Forbidden", "NotFound")
    result = Result(
        call_id=call_id,
        status="error" if error else status,
        error=error and CallError(*error, retryable=False),
        executed="yes" if ran else "no",
        attempts=int(ran),
    )
    return Event(
        event=kind, call=Call(call_id=call_id, **usual | (call or {})), **{"result": result} | fields
    )


def scrape(port):
    return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=20).text


def metric(page, name, **labels):
    """The values of the series that have these labels."""
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]


class Keeper:
    def __init__(self, site, settings):
        self.port = free_port()
        self.log_file = site.folder / f"keeper-{len(site.keepers)}.log"
        command = [REACH, "keeper", "--metrics-port", str(self.port)]
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(command, cwd=site.folder, env=site.env | settings, stdout=log)

    def log(self, action=None):
        lines = map(json.loads, self.log_file.read_bytes().split(b"\n")[:-1])
        return [line for line in lines if action in (None, line["action"])]

    def ready(self):
        eventually(lambda: self.log("keeper_ready"))
        return self

    def metric(self, name, **labels):
        return metric(scrape(self.port), name, **labels)

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site:
    """One Redis and one database, with the keepers and commands that use them."""

    def __init__(self, folder, redis_url, database_url):
        self.folder, self.redis_url, self.database_url = folder, redis_url, database_url
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("REACH_")
        } | UNCONFINED_IF_NEEDED
        self.env |= {"REACH_REDIS_URL": redis_url, "REACH_DATABASE_URL": database_url}
        self.env |= {"REACH_SECRET_KEY": SECRET}
        self.redis = redis.Redis.from_url(redis_url)
        self.store = AuditStore(database_url, SECRET)
        self.keepers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for keeper in self.keepers:
            keeper.kill()
        self.store.close()
        self.redis.close()

    def keeper(self, **settings):
        self.keepers.append(Keeper(self, {f"REACH_{name}": value for name, value in settings.items()}))
        return self.keepers[-1]

    def reach(self, *arguments, **settings):
        env = self.env | {f"REACH_{name}": value for name, value in settings.items()}
        command = [REACH, *arguments]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=60)

    def publish(self, *events, entry_id="*"):
        """One stream entry. An event may be given as JSON bytes."""
        items = [each if isinstance(each, bytes) else msgspec.json.encode(each) for each in events]
        self.redis.xadd(STREAM, {"e": b"[" + b",".join(items) + b"]"}, id=entry_id)

    def stored(self):
        """Every audit event, once the stream is empty."""
        eventually(lambda: self.redis.xlen(STREAM) == 0, 60)
        return sorted(self.store.export(), key=lambda each: each["seq"])

    def stored_ids(self):
        return [each["call_id"] for each in self.stored()]
