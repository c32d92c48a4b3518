"""A large file from one tool to another, on two workers: `python -m benchmarks.files`.

It also goes out and back in through the gateway. Growth is each process's peak of resident memory, over what
it held after a call without a file, so it includes loading the store's library.
"""

import argparse
import hashlib
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.fleet import Fleet
from tests.support.gateway import Gateway
from tests.support.processes import sandboxes_of
from tests.support.seaweedfs import SeaweedFs

REGISTRY = {
    "access.yaml": 'agents: {bot: {scopes: ["*"]}}',
    "tools.py": '''
        import hashlib, os
        from reach_workers import File, tool

        @tool(name="make", level="L1", timeout_seconds=600, secrets=["API_TOKEN"])
        def make(megabytes: int) -> dict:
            """Random bytes, which the worker searches for the tool's secret."""
            digest = hashlib.sha256()

            def chunks():
                for _ in range(megabytes):
                    digest.update(chunk := os.urandom(1_000_000))
                    yield chunk

            return {"made": File(chunks(), "random.bin") if megabytes else None, "sha256": digest.hexdigest()}

        @tool(name="check", level="L1", timeout_seconds=600)
        def check(file: File | None = None) -> str | None:
            """The file's SHA-256."""
            return file and hashlib.file_digest(file.open(), "sha256").hexdigest()
    ''',
}
ENV = {"API_TOKEN": "a-secret-that-is-in-no-file"}


def memory_mb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(folder, megabytes, env):
    """The seconds of each step, and the growth of each process in MB."""
    with Fleet(folder, REGISTRY, ENV | env) as fleet:
        workers = {tool: fleet.worker("--tools", tool) for tool in ("make", "check")}
        gateway = Gateway(fleet)
        bot = gateway.client()
        assert bot.call("make", {"megabytes": 0}).status == bot.call("check").status == "success"
        pids = {
            "gateway": gateway.process.pid,
            "Redis": fleet.server.process.pid,
            "client": psutil.Process().pid,
        }
        for tool, worker in workers.items():
            pids[f"worker of {tool}"] = worker.pid
            pids |= {f"sandbox {n} of {tool}": each.pid for n, each in enumerate(sandboxes_of(worker), 1)}
        for pid in pids.values():
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
        before = {name: memory_mb(pid, "VmRSS") for name, pid in pids.items()}
        seconds = {}

        def timed(step, work, *arguments):
            began = time.perf_counter()
            value = work(*arguments)
            seconds[step] = time.perf_counter() - began
            return value

        made = timed("make and store", bot.call, "make", {"megabytes": megabytes})
        assert made.data and made.data["made"]["size"] == megabytes * 1_000_000, made
        checked = timed("fetch and check", bot.call, "check", {"file": made.data["made"]})
        with timed("download", bot.download, made.data["made"], folder).open("rb") as copy:
            assert checked.data == made.data["sha256"] == hashlib.file_digest(copy, "sha256").hexdigest()
        assert timed("upload", bot.upload, folder / "random.bin")["size"] == made.data["made"]["size"]
        return seconds, {name: memory_mb(pid, "VmHWM") - before[name] for name, pid in pids.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--store", choices=["folder", "s3"], action="append")
    options = parser.parse_args()
    for store in options.store or ["folder", "s3"]:
        with ExitStack() as stack:
            env = {}
            if store == "s3":
                (server := stack.enter_context(SeaweedFs())).wait_for_writes()
                env["REACH_FILES_URL"] = server.url
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            seconds, growth = measure(folder, options.megabytes, env)
        print(f"{options.megabytes} MB, {store}")
        for step, took in seconds.items():
            print(f"  {step:<22}{took:6.2f} s")
        for name, megabytes in growth.items():
            print(f"  {name:<22}{megabytes:+6.1f} MB")


if __name__ == "__main__":
    main()
