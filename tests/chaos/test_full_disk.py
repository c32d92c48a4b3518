"""A full disk, under Redis or under the audit store, loses nothing and heals when there is room again."""

import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

from reach_workers.store import AuditStore
from tests.fleet.support import PATIENCE, call_all, outcome, pointed_at, registry, write
from tests.support.fleet import Fleet, eventually
from tests.support.gateway import Gateway
from tests.support.programs import need
from tests.support.upstream import Upstream

REGISTRY = registry(write("pay"))
FILLER = """
    import tempfile

    @tool(level="L1")
    def fill(megabytes: int) -> None:
        "Leaves a temporary file."
        with tempfile.NamedTemporaryFile(delete=False) as file:
            file.write(bytes(megabytes << 20))
"""


@pytest.fixture
def disk(tmp_path):
    """A small file system of the test's own."""
    path = tmp_path / "disk"
    path.mkdir()
    mounted = subprocess.run(
        [need("mount"), "-t", "tmpfs", "-o", "size=16m", "tmpfs", path], capture_output=True
    )
    if re.search(rb"permission denied|not permitted|superuser|only root", mounted.stderr, re.IGNORECASE):
        pytest.skip("mounting a small file system needs root")
    assert mounted.returncode == 0, mounted.stderr
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@contextmanager
def filled(disk):
    with suppress(OSError):
        (disk / "filler").write_bytes(bytes(17 << 20))
    yield
    (disk / "filler").unlink()


def audited_ids(fleet):
    eventually(lambda: fleet.redis.xlen("reach:events") == 0, PATIENCE)
    with AuditStore.open(fleet.settings) as store:
        assert store.verify()["ok"]
        return sorted(row["call_id"] for row in store.export() if row["event"] == "finished")


def test_when_redis_cannot_write_new_calls_are_told_that_they_did_not_run(tmp_path, disk):
    (tmp_path / ".reach").mkdir()
    (tmp_path / ".reach" / "redis").symlink_to(disk)
    with Upstream() as api, Fleet(tmp_path, pointed_at(api, REGISTRY)) as fleet:
        fleet.keeper()
        fleet.worker()
        clients = [fleet.client(), Gateway(fleet).client()]
        accepted = [client.submit("pay", {"hold": True}) for client in clients]
        api.wait_for(count=2)
        with filled(disk):
            eventually(lambda: fleet.redis.info("persistence")["aof_last_write_status"] == "err", PATIENCE)
            api.release()
            for client in clients:
                refused = client.call("pay")
                assert (*outcome(refused), refused.error.retryable) == ("Unavailable", "no", True)
        assert {outcome(clients[0].wait(each, PATIENCE)) for each in accepted} == {("success", "yes")}
        assert (len(api.log), audited_ids(fleet)) == (2, sorted(accepted))
        assert clients[1].call("pay").status == "success"


def test_a_tool_that_fills_the_disk_of_redis_fails_alone(tmp_path, disk):
    (tmp_path / ".reach").mkdir()
    (disk / "redis").mkdir()
    (tmp_path / ".reach" / "redis").symlink_to(disk / "redis")
    with Fleet(tmp_path, registry(python=FILLER)) as fleet:
        fleet.worker(env={"TMPDIR": str(disk)})
        bot = fleet.client()
        for _ in range(3):
            error = bot.call("fill", {"megabytes": 100}).error
            assert error.type == "ToolError" and re.search("No space left|temporary files", error.message)
            assert shutil.disk_usage(disk).used < 1 << 20
            assert bot.call("fill", {"megabytes": 0}).status == "success"


def test_when_the_audit_store_cannot_write_its_events_wait_in_redis(tmp_path, disk):
    env = {"REACH_DATABASE_URL": f"sqlite:///{disk}/audit.db"}
    with Upstream() as api, Fleet(tmp_path, pointed_at(api, REGISTRY), env) as fleet:
        keeper = fleet.keeper()
        fleet.worker()
        eventually(lambda: "keeper_ready" in keeper.log.read_text(), PATIENCE)
        with filled(disk):
            results = call_all(fleet, [("pay", {"tag": str(number)}) for number in range(200)])
            eventually(lambda: "disk is full" in keeper.log.read_text(), PATIENCE)
        assert {each.status for each in results} == {"success"}
        assert audited_ids(fleet) == sorted(each.call_id for each in results)
