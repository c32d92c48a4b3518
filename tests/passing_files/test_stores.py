"""Where files are kept: a bucket, a folder that is or is not shared, and what happens after a day."""

import time

import pytest

from benchmarks.files import ENV, REGISTRY, measure
from reach_workers import FileError
from reach_workers.errors import Unavailable
from tests.support.fleet import Fleet, eventually
from tests.support.seaweedfs import BUCKET, SECRET, SeaweedFs


@pytest.fixture(scope="module", autouse=True)
def seaweed():
    with SeaweedFs() as server:
        yield server


def aged(seconds):
    return f"file_{int(time.time()) - seconds:08x}_{'0' * 24}"


def test_workers_with_a_folder_each_say_so_and_delete_what_has_expired(tmp_path, monkeypatch):
    monkeypatch.setenv("REACH_HOME", str(tmp_path / "of-the-client"))
    (folder := tmp_path / ".reach" / "files").mkdir(parents=True)
    old, kept = aged(86_401), {aged(80_000), "notes.txt"}
    for name in (old, f"{old}.json", f"{old}#1", *kept):
        (folder / name).touch()
    with Fleet(tmp_path, REGISTRY, ENV) as fleet:
        fleet.worker("--tools", "make")
        eventually(lambda: {each.name for each in folder.iterdir()} == {"mark", *kept})
        # As on another host: the same Redis, and a state folder of its own.
        fleet.worker("--tools", "check", env={"REACH_HOME": "elsewhere", "REACH_REDIS_URL": fleet.url})
        bot = fleet.client()
        error = bot.call("make", {"megabytes": 1}).error
        assert "Set REACH_FILES_URL" in error.message and not error.retryable
        with pytest.raises(FileError, match="Set REACH_FILES_URL"):
            bot.upload(b"x")
        assert bot.call("check").status == "success"
        for worker in fleet.processes:
            fleet.stop(worker)
        with pytest.raises(Unavailable, match="No worker that takes files"):
            fleet.client().upload(b"x")


@pytest.mark.parametrize("url", ["gs://key:hunter2@bucket", "s3://key:hunter2@bucket?regoin=eu"])
def test_a_wrong_address_stops_a_worker_without_showing_its_secret(fleet, url):
    ended = fleet.run("worker", env={"REACH_FILES_URL": url}, timeout=60)
    assert ended.returncode and "REACH_FILES_URL must be" in ended.stderr and "hunter2" not in ended.stderr


def test_a_bucket_that_refuses_the_keys_is_an_outage_that_gives_nothing_away(seaweed, tmp_path):
    wrong = {"REACH_FILES_URL": seaweed.url.replace(SECRET, "wrong-secret")}
    with Fleet(tmp_path, REGISTRY, ENV | wrong) as fleet:
        worker = fleet.worker()
        error = fleet.client().call("make", {"megabytes": 1}).error
        assert (error.type, error.retryable) == ("Unavailable", True) and "127.0.0.1" not in error.message
        assert "403" in (log := worker.log.read_text()) and "wrong-secret" not in log
        for url in (seaweed.url.replace("/reach?", "/other?"), ""):
            ended = fleet.run(
                "files", "upload", "-", "--name=x", "--agent=bot", env={"REACH_FILES_URL": url}, input=""
            )
            assert "same store of files" in ended.stderr


# Last, since SeaweedFS takes writes only some 15 seconds after its start.
def test_a_large_file_passes_through_a_bucket_without_filling_any_process(seaweed, tmp_path):
    expired, fresh = f"reach/{aged(86_401)}", f"reach/{aged(80_000)}"
    for name in (expired, f"{expired}.json", fresh, "reach/a-note"):
        seaweed.s3.put_object(Bucket=BUCKET, Key=name, Body=b"x")
    _, growth = measure(tmp_path, 64, {"REACH_FILES_URL": seaweed.url})
    assert max(growth.values()) < 50, growth
    names = seaweed.names()
    assert {fresh, "reach/a-note"} < set(names) and not any(each.startswith(expired) for each in names)
    assert not (tmp_path / ".reach" / "files").exists()
